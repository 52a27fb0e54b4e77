"""ADImpute's Network: a cell's missing deviations from the gene means follow from its measured ones.

The solvers work on tiles of genes × cells, so that each edge is applied to many cells at once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.model import Estimate, Fit, status_of
from .._engine.population import Population
from .._engine.products import STRIP, strip_product
from .._engine.workers import slices
from .._jit import kernel
from .._network.graph import Network
from .baseline import Levels, fit_levels

SOLVERS = ("iterative", "pinv")
_TILE = 2 * STRIP  # cells; the kernel needs whole strips
_SETTLED = 1e-3  # a cell stops once no gene moves by more, in log2
_MOVING = 0.01  # in a diverging cell, genes that move by more are not trusted
_RUNAWAY = 1e3  # no converging step or deviation is this large
_LIMIT = 1e6  # keeps diverging values finite
_LEAST_SQUARES_STEPS = 2000

#: From the deviations (0 where unknown) and which are unknown, to all deviations, which cells diverged, and which
#: did not converge.
Solver = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class _NetworkModel:
    genes: np.ndarray
    levels: Levels
    linked: np.ndarray  # the genes that the solver sees
    is_target: np.ndarray  # for each of those
    solver: Solver

    def predict(self, cells: Cells) -> Estimate:
        deviations = self.levels.deviations(cells)[:, self.linked]
        values = np.zeros((len(cells), len(self.genes)), np.float32)
        _, columns, rows = np.intersect1d(self.genes, self.linked, assume_unique=True, return_indices=True)
        tallies: Counter[str] = Counter()
        for part in slices(len(cells), _TILE):
            measured = deviations[part].tocoo()
            known = np.zeros((len(self.linked), _TILE), np.float32)
            known[measured.col, measured.row] = measured.data
            unknown = np.repeat(self.is_target[:, None], _TILE, axis=1)
            unknown[measured.col, measured.row] = False
            solved, diverged, unconverged = self.solver(known, unknown)
            _transpose_into(solved, rows, columns, values[part])
            tallies.update(n_diverged=int(diverged.sum()), n_unconverged=int(unconverged.sum()))
        return Estimate(self.levels.as_counts(values, self.genes, cells), dict(tallies))


def fit_network(population: Population, network: Network, solver: str, max_iter: int) -> Fit:
    detected = population.cells_per_gene > 0
    linked = np.flatnonzero(detected)
    weights = network.weights[linked][:, linked]
    has_edges = np.flatnonzero(weights.getnnz(axis=0) + weights.getnnz(axis=1))
    linked, weights = linked[has_edges], weights[has_edges][:, has_edges]
    solve = partial(iterate, weights, max_iter) if solver == "iterative" else partial(least_squares, weights)
    genes = np.flatnonzero(network.is_target & population.wanted)
    model = _NetworkModel(genes, fit_levels(population), linked, network.is_target[linked], solve)
    return Fit(model, status_of(genes, len(detected), "not in the network"), chosen={"n_edges": weights.nnz})


def iterate(
    weights: sp.csr_matrix, max_iter: int, known: np.ndarray, unknown: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Repeat Y ← A·Y at the unknown entries, in place (Gauss–Seidel), which takes fewer steps to the same answer.

    A cell diverges if its steps have stopped shrinking. Its genes that still move get A_um·Y_m, which rests on
    measured values alone.
    """
    step = partial(_step, weights.data, weights.indices.astype(np.uint32), weights.indptr.astype(np.uint32), unknown)
    values, moving = known.copy(), np.ones(known.shape[1], bool)
    steps: list[np.ndarray] = []
    while moving.any() and len(steps) < max_iter:
        steps.append(step(moving, values))
        moving = steps[-1] > _SETTLED
    diverged = np.max(steps, axis=0) > _RUNAWAY
    # Each quarter's largest step, since an oscillation's single steps rise and fall.
    if (quarter := len(steps) // 4) > 1:
        late, earlier = np.max(steps[-quarter:], axis=0), np.max(steps[-2 * quarter : -quarter], axis=0)
        diverged |= moving & (late > 0.99 * earlier)
    if diverged.any():
        further = values.copy()
        step(diverged, further)
        untrusted = diverged & ((np.abs(further - values) > _MOVING) | (np.abs(values) > _RUNAWAY))
        np.copyto(values, weights @ known, where=untrusted & unknown)
    return values, diverged, moving | diverged


def least_squares(
    weights: sp.csr_matrix, known: np.ndarray, unknown: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Y_u = (I − A_uu)⁺·A_um·Y_m, with no decomposition.

    Conjugate gradients on the normal equations, started at zero, converge to the least-squares solution of least norm,
    which is what the pseudoinverse gives.
    """
    system = sp.identity(len(known), format="csr") - weights.astype(np.float64)
    transposed = system.T.tocsr()
    result, unconverged = known.copy(), np.zeros(known.shape[1], bool)
    for part in slices(known.shape[1], 8):  # narrow enough to stay in the cache
        mask = unknown[:, part].astype(np.float64)
        solution, unconverged[part] = _conjugate_gradients(system, transposed, mask, (weights @ known[:, part]) * mask)
        result[:, part] += solution
    return result, np.zeros_like(unconverged), unconverged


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
        before, size = size, squares(gradient, gradient)
        direction *= np.divide(size, before, out=np.zeros_like(size), where=moving)
        direction += gradient
    return solution, size > goal


@kernel
def _step(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    unknown: np.ndarray,
    moving: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    """Update the unknown entries of the moving cells. Returns each cell's largest change."""
    n_cells, limit = values.shape[1], np.float32(_LIMIT)
    change, total = np.zeros(n_cells, np.float32), np.zeros(n_cells, np.float32)
    for gene in range(len(values)):
        if indptr[gene] == indptr[gene + 1]:
            continue
        weights, predictors = data[indptr[gene] : indptr[gene + 1]], indices[indptr[gene] : indptr[gene + 1]]
        for first in range(0, n_cells, STRIP):
            strip_product(weights, predictors, values, first, total)
        for cell in range(n_cells):
            old, new = values[gene, cell], min(max(total[cell], -limit), limit)
            new = new if unknown[gene, cell] & moving[cell] else old
            values[gene, cell] = new
            change[cell] = max(change[cell], abs(new - old))
    return change


@kernel
def _transpose_into(tile: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    for start in range(0, len(rows), 128):
        for cell in range(len(out)):
            for at in range(start, min(start + 128, len(rows))):
                out[cell, columns[at]] = tile[rows[at], cell]
