"""ADImpute's Network: a cell's missing deviations from the gene means follow from its measured ones.

The solvers work on tiles of genes × cells, so that an edge serves many cells at once.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import dijkstra

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._engine.model import Estimate, Fit, status_of
from .._jit import kernel
from .._network.graph import Network
from .._numerics.products import aligned_zeros, rows_of
from .._numerics.simd import LANES, gauss_seidel
from .._numerics.workers import slices
from .baseline import Levels, fit_levels

SOLVERS = ("iterative", "pinv")

_SETTLED = 1e-3  # a cell stops once no gene moves by more, in log2
_MOVING = 0.01  # in a diverging cell, genes that move by more are not trusted
_RUNAWAY = 1e3  # no converging step or deviation is this large
_LEAST_SQUARES_STEPS = 2000

#: Given the deviations (0 where unknown) and which are unknown, fills those in. Returns which cells diverged, and
#: which did not converge.
Solver = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class _NetworkModel:
    genes: np.ndarray
    levels: Levels
    place: np.ndarray  # of each gene among those that the solver sees, or -1
    is_target: np.ndarray  # for each of those
    solver: Solver

    def predict(self, cells: Cells) -> Estimate:
        data, indices, indptr = rows_of(self.levels.deviations(cells))
        values = np.empty((len(cells), len(self.genes)), np.float32)
        rows = self.place[self.genes].view(np.uint32)
        tile = aligned_zeros((len(self.is_target), LANES))
        unknown = np.empty((len(self.is_target), LANES), bool)
        tallies: Counter[str] = Counter()
        for part in slices(len(cells), LANES):
            _load_tile(data, indices, indptr[part.start : part.stop + 1], self.place, self.is_target, tile, unknown)
            diverged, unconverged = self.solver(tile, unknown)
            _transpose_into(tile, rows, values[part])
            tallies.update(n_diverged=int(diverged.sum()), n_unconverged=int(unconverged.sum()))
        return Estimate(self.levels.as_counts(values, self.genes, cells), dict(tallies))


def fit_network(dataset: Dataset, network: Network, solver: str, max_iter: int) -> Fit:
    detected = np.flatnonzero(dataset.cells_per_gene)
    weights = network.weights[detected][:, detected]
    genes = np.flatnonzero(network.is_target & dataset.wanted)
    needed = needed_genes(weights, np.searchsorted(detected, genes))
    system = weights[needed][:, needed]
    place = np.full(len(dataset.wanted), -1, np.int32)
    place[detected[needed]] = np.arange(len(needed))
    solve = partial(iterate, system, max_iter) if solver == "iterative" else partial(least_squares, system)
    model = _NetworkModel(genes, fit_levels(dataset), place, network.is_target[detected[needed]], solve)
    status = status_of(genes, dataset.wanted, "not in the network")
    return Fit(model, status, chosen={"n_edges": weights.nnz})


@kernel
def _load_tile(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    place: np.ndarray,
    is_target: np.ndarray,
    tile: np.ndarray,
    unknown: np.ndarray,
) -> None:
    """From some cells' measured deviations, in CSR, to the arguments of a `Solver`."""
    for gene in range(len(tile)):
        flag = is_target[gene]
        for cell in range(tile.shape[1]):
            unknown[gene, cell] = flag
    tile.fill(0)
    for cell in range(len(indptr) - 1):
        for entry in range(indptr[cell], indptr[cell + 1]):
            row = place[indices[entry]]
            if row >= 0:
                tile[row, cell] = data[entry]
                unknown[row, cell] = False


@kernel
def _transpose_into(tile: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for start in range(0, len(rows), 128):
        some = rows[start : start + 128]
        for cell in range(len(out)):
            stretch = out[cell, start : start + 128]
            for at in range(len(some)):
                stretch[at] = tile[some[at], cell]


def needed_genes(weights: sp.csr_matrix, targets: np.ndarray) -> np.ndarray:
    """The `targets` and all genes that they depend on, in the order in which to solve for them.

    Of two linked genes the earlier stays so, which leaves each step's result as it is. Otherwise genes with equally
    many predictors come together, so that the processor foresees where a sum ends.
    """
    genes = np.flatnonzero(np.isfinite(dijkstra(weights != 0, indices=targets, unweighted=True, min_only=True)))
    weights = weights[genes][:, genes] != 0
    earlier = sp.tril(weights + weights.T, -1, "csr")
    return genes[np.lexsort((weights.getnnz(axis=1), _depths(earlier.indices, earlier.indptr)))]


@kernel
def _depths(indices: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    """The longest path from each row of a lower triangle."""
    depths = np.zeros(len(indptr) - 1, np.int64)
    for row in range(len(depths)):
        for entry in range(indptr[row], indptr[row + 1]):
            depths[row] = max(depths[row], depths[indices[entry]] + 1)
    return depths


def iterate(
    weights: sp.csr_matrix, max_iter: int, values: np.ndarray, unknown: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Repeat Y ← A·Y at the unknown entries, in place (Gauss–Seidel), which takes fewer steps to the same answer.

    A cell diverges if its steps have stopped shrinking. Its genes that still move get A_um·Y_m, which rests on
    measured values alone.
    """
    run = partial(gauss_seidel, *rows_of(weights), unknown)
    steps = run(values, int(max_iter), _SETTLED)
    moving, diverged = steps[-1] > _SETTLED, steps.max(axis=0) > _RUNAWAY
    # Each quarter's largest step, since an oscillation's single steps rise and fall.
    if (quarter := len(steps) // 4) > 1:
        late, earlier = np.max(steps[-quarter:], axis=0), np.max(steps[-2 * quarter : -quarter], axis=0)
        diverged |= moving & (late > 0.99 * earlier)
    if diverged.any():
        further = values.copy()
        run(further, 1, _SETTLED)
        untrusted = diverged & ((np.abs(further - values) > _MOVING) | (np.abs(values) > _RUNAWAY))
        np.copyto(values, weights @ (np.where(unknown, 0, values)), where=untrusted & unknown)
    return diverged, moving | diverged


def least_squares(weights: sp.csr_matrix, values: np.ndarray, unknown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Y_u = (I − A_uu)⁺·A_um·Y_m, with no decomposition.

    Conjugate gradients on the normal equations, started at zero, converge to the least-squares solution of least norm,
    which is what the pseudoinverse gives.
    """
    system = sp.identity(len(values), format="csr") - weights.astype(np.float64)
    transposed = system.T.tocsr()
    unconverged = np.zeros(values.shape[1], bool)
    for part in slices(values.shape[1], 8):  # narrow enough to stay in the cache
        mask = unknown[:, part].astype(np.float64)
        solution, unconverged[part] = _conjugate_gradients(system, transposed, mask, (weights @ values[:, part]) * mask)
        values[:, part] += solution
    return np.zeros_like(unconverged), unconverged


def _conjugate_gradients(
    system: sp.csr_matrix, transposed: sp.csr_matrix, mask: np.ndarray, residual: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    squares = partial(np.einsum, "ij,ij->j")
    solution = np.zeros_like(residual)
    direction = (transposed @ residual) * mask
    size = squares(direction, direction)
    goal = 1e-14 * np.maximum(size, squares(residual, residual))
    for _ in range(_LEAST_SQUARES_STEPS):
        if not (moving := size > goal).any():
            break
        image = system @ direction
        image *= mask
        length = np.divide(size, squares(image, image), out=np.zeros_like(size), where=moving)
        solution += length * direction
        residual -= length * image
        gradient = transposed @ residual
        gradient *= mask
        before = size
        size = squares(gradient, gradient)
        direction *= np.divide(size, before, out=np.zeros_like(size), where=moving)
        direction += gradient
    return solution, size > goal
