"""ADImpute's Baseline: a zero becomes the mean of the gene's non-zero log values."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells, unlogged
from .._engine.dataset import Dataset
from .._engine.model import Estimate, Fit, status_of
from .._numerics.sparse import column_sums, row_sums, with_data


@dataclass(frozen=True)
class Levels:
    """What genes read when they are detected, in log2(CPM + 1) for counts and otherwise log2(x + 1)."""

    means: np.ndarray  # per gene
    highest: float  # of all values

    def deviations(self, cells: Cells) -> sp.csr_matrix:
        """Of the measured values from their genes' means. A deviation of zero stays stored."""
        logged = cells.log_normalized()
        return with_data(logged, logged.data - self.means.take(logged.indices))

    def as_counts(self, deviations: np.ndarray, genes: np.ndarray, cells: Cells) -> np.ndarray:
        """From cells × `genes`, in place. No answer exceeds the highest value that was measured."""
        return unlogged(deviations, cells.to_normalized, self.means[genes], self.highest)


def fit_levels(dataset: Dataset) -> Levels:
    totals = np.zeros(len(dataset.cells_per_gene))
    highest = 0.0
    for block_totals, block_highest in dataset.map(_summarize, "Gene means"):
        totals += block_totals
        highest = max(highest, block_highest)
    return Levels((totals / np.maximum(dataset.cells_per_gene, 1)).astype(np.float32), highest)


def _summarize(cells: Cells) -> tuple[np.ndarray, float]:
    logged = cells.log_normalized()
    return column_sums(logged), float(logged.data.max())


@dataclass(frozen=True)
class _Baseline:
    genes: np.ndarray
    levels: Levels
    cell_offset: bool

    def predict(self, cells: Cells) -> Estimate:
        if not self.cell_offset:  # all cells have the same logarithms
            normalized = unlogged(self.levels.means[None, self.genes], np.ones(1))
            return Estimate(normalized * (1 / cells.to_normalized[:, None]).astype(np.float32))
        deviations = self.levels.deviations(cells)
        values = np.empty((len(cells), len(self.genes)), np.float32)
        values[:] = (row_sums(deviations) / np.diff(deviations.indptr))[:, None]
        return Estimate(self.levels.as_counts(values, self.genes, cells))


def fit_baseline(dataset: Dataset, cell_offset: bool) -> Fit:
    genes = np.flatnonzero(dataset.wanted)
    model = _Baseline(genes, fit_levels(dataset), cell_offset)
    return Fit(model, status_of(genes, dataset.wanted, "not detected"))
