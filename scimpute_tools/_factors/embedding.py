"""The map of cells: principal components of their damped counts, from a chosen set of genes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.components import leading_subspace, principal_rotation
from .._numerics.elementary import log
from .._numerics.products import rows_of
from .._numerics.sparse import with_data
from .._numerics.workers import Workers
from .signal import Signal

N_COMPONENTS = 32
#: Counts are damped from about this many standard deviations on, so that single cells do not take over components.
DAMPING = 3.0


def feature_scales(totals: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Per gene, the factor that puts its share of a cell's molecules in units of its Poisson noise."""
    typical = np.median(size)
    return (typical / np.sqrt(np.maximum(totals, 1) * typical / size.sum()) / DAMPING).astype(np.float32)


def features_of(signal: Signal, gene_scale: np.ndarray) -> sp.csr_matrix:
    """What the map is drawn from. Zeros stay zeros, and logarithms serve as they are."""
    return damped(signal.values, 1 / signal.exposure, gene_scale) if signal.umi else signal.values


def damped(values: sp.csr_matrix, per_row: np.ndarray, per_column: np.ndarray) -> sp.csr_matrix:
    """log(1 + value × its row's factor × its column's factor)."""
    out = np.empty(values.nnz, np.float32)
    _damp(*rows_of(values), per_row, per_column, out)
    return with_data(values, out)


@kernel
def _damp(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    per_row: np.ndarray,
    per_column: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(per_row)):
        span, factor = slice(indptr[row], indptr[row + 1]), per_row[row]
        values, columns, own = data[span], indices[span], out[span]
        for at in range(len(own)):  # apart from the next loop, which then vectorises
            own[at] = per_column[columns[at]]
        for at in range(len(own)):
            own[at] = log(np.float32(1) + values[at] * factor * own[at])


@dataclass(frozen=True)
class Features:
    """One matrix, by cells and by genes, since each product is fastest along rows."""

    by_cell: sp.csr_matrix
    by_gene: sp.csr_matrix

    def components(
        self, weights: np.ndarray, start: np.ndarray, n_rounds: int, workers: Workers | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Axes and uncentred points of the genes times their `weights`, by subspace iteration from points `start`."""
        return leading_subspace(self.by_cell, self.by_gene, start, n_rounds, workers, weights)


def principal_axes(axes: np.ndarray, points: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The leading components within a subspace, and the share of each that is above the noise of the weakest."""
    squares, rotation = principal_rotation(points)
    rank = max(1, min(most, int((squares > 1e-6 * squares[0]).sum())))
    squares, rotation = squares[:rank], rotation[:, :rank]
    signal = 1 - 0.95 * squares[-1] / squares if rank > 1 else np.ones(1)
    return axes @ rotation.astype(np.float32), signal.astype(np.float32)
