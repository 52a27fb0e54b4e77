"""SCRABBLE (Peng et al. 2019): complete the matrix at a low nuclear norm, with gene totals held near a bulk profile."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._engine.model import NOT_SELECTED, Estimate, Fit, status_of
from .._jit import kernel
from .._numerics.products import STRIP, aligned_zeros, product
from .._numerics.sparse import column_sums, scale_rows
from .._numerics.workers import slices

#: A bulk profile whose total is further than this factor from a cell's is taken to be in other units.
SAME_UNITS = 5
_BLOCK_GENES = 384  # stay in the cache between their product and their update
#: Up to this many cells, `product` is as fast as BLAS, and twice as fast where that leaves AVX-512 unused.
_CACHED_CELLS = 512


@dataclass(frozen=True)
class Completed:
    genes: np.ndarray
    rows: np.ndarray
    values: np.ndarray  # `rows` × `genes`

    def predict(self, cells: Cells) -> Estimate:
        return Estimate(self.values[np.searchsorted(self.rows, cells.rows)])


def fit_scrabble(
    dataset: Dataset, bulk: np.ndarray | None, alpha: float, beta: float, gamma: float, n_iter: int, max_cells: int
) -> Fit:
    """An exact round costs cells² × genes, so the cells are split at random into parts, each completed on its own."""
    genes = np.flatnonzero(dataset.wanted)
    n_genes = len(dataset.wanted)
    missing, bulk_factor = (np.full(n_genes, np.nan), None) if bulk is None else _missing_cpm(dataset, bulk)
    values = np.zeros((len(dataset), len(genes)), np.float32)

    def complete_part(places: np.ndarray) -> None:
        cells = dataset.take(dataset.rows[places])
        to_cpm = (1e6 / cells.depth).astype(np.float32)
        measured = scale_rows(cells.counts, to_cpm).T.tocsr()
        basis, lacking = _row_basis(measured, missing * len(cells))
        # With this weight, the bulk term pulls on each cell as hard as it would in the whole matrix.
        weight = beta * len(dataset) / len(cells)
        completed = complete((basis.T @ measured).toarray(order="C"), lacking, alpha, weight, gamma, n_iter)
        values[places] = (basis[genes] @ completed / to_cpm).T

    parts = np.array_split(dataset.rng().permutation(len(dataset)), -(-len(dataset) // max_cells))
    dataset.workers.map(complete_part, [np.sort(part) for part in parts if len(genes)], "Completing")
    chosen = {"n_parts": len(parts), "bulk_factor": bulk_factor}
    return Fit(Completed(genes, dataset.rows, values), status_of(genes, dataset.wanted, NOT_SELECTED), chosen=chosen)


def _row_basis(measured: sp.csr_matrix, missing: np.ndarray) -> tuple[sp.csr_matrix, np.ndarray]:
    """Genes × the rows to complete, with orthonormal columns; and what each of those rows lacks.

    Without a bulk value, the genes that only one and the same cell detects stay proportional, and so share a row.
    """
    n_cells = np.diff(measured.indptr)
    used = np.flatnonzero((n_cells > 0) | (missing > 0))
    is_single = (n_cells[used] == 1) & np.isnan(missing[used])
    singles = measured[used[is_single]]
    keys = used + measured.shape[1]
    weights = np.ones(len(used), np.float32)
    keys[is_single] = singles.indices
    weights[is_single] = singles.data / np.sqrt(column_sums(singles.power(2)))[singles.indices]
    _, first, row = np.unique(keys, return_index=True, return_inverse=True)
    return sp.csr_matrix((weights, (used, row)), shape=(len(missing), len(first))), missing[used[first]]


def _missing_cpm(dataset: Dataset, bulk: np.ndarray) -> tuple[np.ndarray, float]:
    """How far each gene's mean CPM falls short of the bulk's, and the factor by which that was rescaled."""
    cpm, total = (sum(parts) / len(dataset) for parts in zip(*dataset.map(_totals), strict=True))
    bulk = np.where(dataset.cells_per_gene > 0, bulk, np.nan) * 1e6 / total
    factor = float(np.sum(cpm, where=bulk >= 0) / np.nansum(bulk)) if np.nansum(bulk) > 0 else 1.0
    factor = 1.0 if 1 / SAME_UNITS < factor < SAME_UNITS else factor
    return bulk * factor - cpm, factor


def _totals(cells: Cells) -> tuple[np.ndarray, float]:
    return column_sums(scale_rows(cells.counts, 1e6 / cells.depth)), float(cells.depth @ cells.unit)


def complete(
    measured: np.ndarray, missing: np.ndarray, alpha: float, beta: float, gamma: float, n_iter: int
) -> np.ndarray:
    """ADMM on genes × cells. `missing` is what the bulk says each gene's total lacks, or NaN.

    On CPM most singular values exceed the threshold, so a partial SVD would not help. Nor would stopping early: the
    authors' 20 rounds are far from converged.
    """
    target = measured.copy()
    n_cells = measured.shape[1]
    capping = aligned_zeros((n_cells, n_cells + -n_cells % STRIP))
    multiply = product if n_cells <= _CACHED_CELLS else np.matmul
    for done in range(n_iter):
        if done:
            squares, vectors = _eigh(target.T @ target)
            capped = np.minimum(1, alpha / gamma / np.sqrt(np.maximum(squares, 1e-12)))
            capping[:, :n_cells] = (vectors * capped) @ vectors.T
        for genes in slices(len(target), _BLOCK_GENES):
            # Soft-thresholding leaves target - dual, where dual is the target with its singular values capped.
            dual = multiply(target[genes], capping) if done else np.zeros_like(target[genes])
            _update_entries(measured[genes], missing[genes], beta, gamma, target[genes], dual, done == n_iter - 1)
    return target


@kernel
def _eigh(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In single precision, which numpy's own would widen, and without the GIL, which scipy's would hold."""
    return np.linalg.eigh(gram)


@kernel
def _update_entries(
    measured: np.ndarray,
    missing: np.ndarray,
    beta: float,
    gamma: float,
    target: np.ndarray,
    dual: np.ndarray,
    is_last: bool,
) -> None:
    """Make `target` the exact minimum over the entries. But for the last round, add `dual`, ready for thresholding."""
    share = np.float32(gamma / (1 + gamma))
    zero = np.float32(0)
    pulled = np.empty(measured.shape[1], np.float32)
    for gene in range(len(measured)):
        given = measured[gene]
        out = target[gene]
        step = dual[gene]
        for cell in range(len(given)):
            pulled[cell] = out[cell] - (step[cell] + step[cell])
        # The bulk term moves all of a gene's zeros by one shift. Newton's method finds it in a few steps.
        shift = 0.0
        for _ in range(30):
            added = slope = zero
            for cell in range(len(given)):
                weight = share if given[cell] > 0 else np.float32(1)
                change = weight * (pulled[cell] + np.float32(shift) - given[cell])
                out[cell] = max(given[cell] + change, zero)
                added += max(change, -given[cell])
                slope += weight if change > -given[cell] else zero
            move = (beta * (missing[gene] - added) - gamma * shift) / (gamma + beta * slope)
            if not abs(move) > 1e-5 * (1 + abs(shift)):  # also ends at NaN, where there is no bulk value
                break
            shift += move
        for cell in range(0 if is_last else len(given)):
            out[cell] += step[cell]
