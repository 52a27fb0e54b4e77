"""The cells that the model is fitted on."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._numerics.sparse import row_sums, transposed
from .._numerics.workers import Workers
from .._problems import Declined
from .embedding import Features, damped, feature_scales, features_of
from .signal import Signal, common_size, sizes_of

MIN_CELLS = 20
MIN_GENES = 20
MIN_DETECTIONS = 3
SAMPLE_CELLS = 20_000
#: Deep data get a smaller sample, so that it holds about this many non-zeros at most.
SAMPLE_ENTRIES = 20_000_000


@dataclass(frozen=True)
class Sample:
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
        steps = [
            lambda: features_of(signal, gene_scale),
            lambda: damped(by_gene, gene_scale, 1 / signal.exposure) if signal.umi else by_gene,
        ]
        features = Features(*workers.map(lambda step: step(), steps))
        means = (row_sums(features.by_gene) / len(cells)).astype(np.float32)
        return cls(cells, group, signal, by_gene, totals, gene_scale, features, means)

    def by_gene_alone(self) -> Sample:
        """Without the three other forms of its values, which only the map needs."""
        nothing = sp.csr_matrix((0, 0))
        cells, signal = replace(self.cells, counts=nothing), replace(self.signal, values=nothing)
        return replace(self, cells=cells, signal=signal, features=Features(nothing, nothing))

    @property
    def tested(self) -> np.ndarray:
        return np.diff(self.by_gene.indptr) >= MIN_DETECTIONS


def draw_sample(dataset: Dataset) -> Sample:
    dataset.require(MIN_CELLS, MIN_GENES)
    size = int(np.clip(SAMPLE_ENTRIES / dataset.genes_per_cell.mean(), 2000, SAMPLE_CELLS))
    cells = _distinct(replace(dataset, samples=dict(dataset.samples)).sample(size))  # too large to be kept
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
