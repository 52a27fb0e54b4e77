"""The cells that the model is fitted on: their modelled values, and the features that go into a PCA.

The values are molecules where there are any, and otherwise log2(CPM + 1).
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._jit import kernel
from .._numerics.components import leading_subspace, principal_rotation
from .._numerics.elementary import log
from .._numerics.products import rows_of
from .._numerics.sparse import column_sums, row_sums, transposed, with_data
from .._numerics.workers import SERIAL, Workers
from .._problems import Declined

N_COMPONENTS = 32
#: Counts are damped from about this many standard deviations on, so that single cells do not take over components.
DAMPING = 3.0

MIN_CELLS = 20
MIN_GENES = 20
MIN_DETECTIONS = 3
SAMPLE_CELLS = 20_000
#: Deep data get a smaller sample, so that it holds about this many non-zeros at most.
SAMPLE_ENTRIES = 20_000_000


@dataclass(frozen=True)
class Signal:
    """A value is expected to be its gene's rate in that cell, times the cell's exposure."""

    values: sp.csr_matrix
    size: np.ndarray  # the cell's total count
    umi: bool

    @classmethod
    def of(cls, cells: Cells, size: np.ndarray, umi: bool) -> Signal:
        return cls(cells.counts if umi else cells.logged(1e6 / size), size, umi)

    @property
    def exposure(self) -> np.ndarray:
        return exposure_of(self.size, self.umi)


def exposure_of(size: np.ndarray, umi: bool) -> np.ndarray:
    """The size for molecules, and 1 for logarithms, which are normalised already."""
    return size.astype(np.float32) if umi else np.ones(len(size), np.float32)


def common_size(cells: Cells) -> float | None:
    """One size for all cells, if their totals mislead: whoever logged them has normalised, perhaps over more genes."""
    scale = cells.scale
    return float(np.median(cells.depth)) if scale.kind == "log" and not (scale.recovered or scale.umi) else None


def sizes_of(cells: Cells, common: float | None) -> np.ndarray:
    return cells.depth if common is None else np.full(len(cells), common)


def feature_scales(totals: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Per gene, the factor that puts its share of a cell's molecules in units of its Poisson noise."""
    typical = np.median(size)
    return (typical / np.sqrt(np.maximum(totals, 1) * typical / size.sum()) / DAMPING).astype(np.float32)


def features_of(signal: Signal, gene_scale: np.ndarray) -> sp.csr_matrix:
    """What a PCA is fitted to. Zeros stay zeros, and logarithms serve as they are."""
    return damped(signal.values, 1 / signal.exposure, gene_scale) if signal.umi else signal.values


def damped(
    values: sp.csr_matrix, per_row: np.ndarray, per_column: np.ndarray, workers: Workers = SERIAL
) -> sp.csr_matrix:
    """log(1 + value × its row's factor × its column's factor)."""
    out = np.empty(values.nnz, np.float32)
    data, indices, indptr = rows_of(values)

    def damp(rows: slice) -> None:
        _damp(data, indices, indptr[rows.start :], per_row[rows], per_column, out)

    workers.map(damp, workers.shares(len(per_row)))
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
        span = slice(indptr[row], indptr[row + 1])
        values, columns, results = data[span], indices[span], out[span]
        factor = per_row[row]
        for at in range(len(results)):  # apart from the next loop, which then vectorises
            results[at] = per_column[columns[at]]
        for at in range(len(results)):
            results[at] = log(np.float32(1) + values[at] * factor * results[at])


@dataclass(frozen=True)
class Features:
    """One matrix, by cells and by genes, since each product is fastest along rows."""

    by_cell: sp.csr_matrix
    by_gene: sp.csr_matrix
    excluded: np.ndarray | None = None  # genes × directions that no component may follow

    def components(
        self, genes: np.ndarray, start: np.ndarray, n_rounds: int, workers: Workers | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Axes and uncentred points of these `genes`, a mask, by subspace iteration from points `start`."""
        return leading_subspace(self.by_cell, self.by_gene, start, n_rounds, workers, genes, self.excluded)


def principal_axes(axes: np.ndarray, points: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The leading components within a subspace, and the share of each that is above the noise of the weakest."""
    squares, rotation = principal_rotation(points)
    rank = max(1, min(most, int((squares > 1e-6 * squares[0]).sum())))
    squares, rotation = squares[:rank], rotation[:, :rank]
    signal = 1 - 0.95 * squares[-1] / squares if rank > 1 else np.ones(1)
    return axes @ rotation.astype(np.float32), signal.astype(np.float32)


@dataclass(frozen=True)
class GeneSample:
    """All that the genes' regressions need of a `Sample`."""

    by_gene: sp.csr_matrix  # the signal, transposed
    totals: np.ndarray  # of the signal, per gene
    share: np.ndarray  # per gene, of all counts
    tested: np.ndarray  # per gene: it is detected often enough to be modelled
    exposure: np.ndarray  # per cell
    group: np.ndarray  # per cell
    umi: bool


@dataclass(frozen=True)
class Sample:
    """Cells in the forms that a PCA needs."""

    cells: Cells
    group: np.ndarray  # per cell
    signal: Signal
    by_gene: sp.csr_matrix  # the signal, transposed
    totals: np.ndarray  # of the signal, per gene
    gene_scale: np.ndarray
    features: Features
    feature_means: np.ndarray

    @classmethod
    def of(cls, cells: Cells, group: np.ndarray, signal: Signal, workers: Workers) -> Sample:
        by_gene = transposed(signal.values, workers)
        totals = row_sums(by_gene)
        gene_scale = feature_scales(totals, signal.size)
        features = Features(signal.values, by_gene)
        if signal.umi:
            per_cell = 1 / signal.exposure
            features = Features(
                damped(signal.values, per_cell, gene_scale, workers), damped(by_gene, gene_scale, per_cell, workers)
            )
        means = (row_sums(features.by_gene) / len(cells)).astype(np.float32)
        return cls(cells, group, signal, by_gene, totals, gene_scale, features, means)

    def by_gene_alone(self) -> GeneSample:
        signal = self.signal
        counts = self.totals if signal.umi else column_sums(self.cells.counts)
        share = (counts / signal.size.sum()).astype(np.float32)
        return GeneSample(self.by_gene, self.totals, share, self.tested, signal.exposure, self.group, signal.umi)

    @property
    def tested(self) -> np.ndarray:
        return np.diff(self.by_gene.indptr) >= MIN_DETECTIONS


def sample_size(dataset: Dataset) -> int:
    return int(np.clip(SAMPLE_ENTRIES / dataset.genes_per_cell.mean(), 2000, SAMPLE_CELLS))


def draw_sample(dataset: Dataset) -> Sample:
    dataset.require(MIN_CELLS, MIN_GENES)
    cells = _distinct(replace(dataset, samples=dict(dataset.samples)).sample(sample_size(dataset)))  # too large to keep
    signal = Signal.of(cells, sizes_of(cells, common_size(cells)), cells.scale.umi)
    return Sample.of(cells, dataset.groups.of_cell[cells.rows], signal, dataset.workers)


def _distinct(cells: Cells) -> Cells:
    """Without copies of cells, which would vouch for each other's noise. Nearly empty cells can be equal by chance."""
    digest = cells.counts @ np.random.default_rng(0).random(cells.counts.shape[1], np.float32)
    keep = np.diff(cells.counts.indptr) < MIN_GENES
    keep[np.unique(np.c_[digest, np.diff(cells.counts.indptr)].view(complex), return_index=True)[1]] = True
    if keep.sum() < MIN_CELLS:
        raise Declined(f"too few distinct cells to learn from ({keep.sum()}).", "too few cells")
    return cells if keep.all() else cells[np.flatnonzero(keep)]
