"""kNN-smoothing (Wagner, Yan & Yanai 2018): pool each cell with ever more neighbours, found among the pooled cells."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells, places_in
from .._engine.dataset import SAMPLE_SIZE, Dataset
from .._engine.model import Estimate, Fit, status_of
from .._numerics.components import Components, principal_components
from .._numerics.neighbors import nearest, weighted_sums
from .._numerics.sparse import row_sums, scale_rows, with_data


@dataclass(frozen=True)
class _Round:
    total: float  # to which cells are rescaled
    components: Components
    points: np.ndarray  # of the sampled cells
    n_others: int


@dataclass(frozen=True)
class Smoother:
    genes: np.ndarray
    sample: Cells
    poolable: sp.csr_matrix  # the sample's counts of `genes`
    neighbors: np.ndarray  # of the sampled cells
    rounds: list[_Round]

    def predict(self, cells: Cells) -> Estimate:
        places = places_in(self.sample.rows, cells.rows)
        neighbors = self.neighbors[places]
        if (unseen := places < 0).any():
            neighbors[unseen] = self._replay(cells.counts[unseen])
        pooled = weighted_sums(self.poolable, neighbors, np.ones(neighbors.shape, np.float32))
        own = cells.counts[:, self.genes].tocoo()
        pooled[own.row, own.col] += own.data
        pooled *= (cells.depth / (cells.depth + self.sample.depth[neighbors].sum(axis=1))).astype(np.float32)[:, None]
        return Estimate(pooled)

    def _replay(self, counts: sp.csr_matrix) -> np.ndarray:
        """Take further cells through the sample's rounds."""
        neighbors = np.empty((counts.shape[0], 0), np.int32)
        for step in self.rounds:
            stabilised = _freeman_tukey(_pool(counts, self.sample.counts, neighbors), step.total)
            neighbors = nearest(step.components.scores(stabilised), step.points, step.n_others)
        return neighbors


def fit_knn_smoothing(dataset: Dataset, k: int, n_comps: int, dither: float) -> Fit:
    dataset.require(k, 2)
    sample, rng = dataset.sample(max(SAMPLE_SIZE, 2 * k)), dataset.rng()
    neighbors, scores, rounds = np.empty((len(sample), 0), np.int32), None, []
    while (size := neighbors.shape[1] + 1) < k:
        pooled = _pool(sample.counts, sample.counts, neighbors)
        total = float(np.median(row_sums(pooled)))
        n_iter = 6 if scores is None else 2  # later rounds start close to their answer
        components, scores = principal_components(_freeman_tukey(pooled, total), n_comps, rng, n_iter, scores)
        points = scores + dither * np.ptp(scores, axis=0) * rng.uniform(-0.5, 0.5, scores.shape)
        rounds.append(_Round(total, components, points, min(2 * size, k) - 1))
        neighbors = nearest(points, points, rounds[-1].n_others, own=np.arange(len(sample)))
    genes = np.flatnonzero(dataset.wanted)
    model = Smoother(genes, sample, sample.counts[:, genes], neighbors, rounds)
    return Fit(model, status_of(genes, dataset.wanted, "not selected"))


def _pool(counts: sp.csr_matrix, donors: sp.csr_matrix, neighbors: np.ndarray) -> sp.csr_matrix:
    n, n_others = neighbors.shape
    if not n_others:
        return counts
    parts = np.ones(neighbors.size, np.float32), neighbors.ravel(), np.arange(n + 1) * n_others
    return counts + sp.csr_matrix(parts, shape=(n, donors.shape[0])) @ donors


def _freeman_tukey(pooled: sp.csr_matrix, total: float) -> sp.csr_matrix:
    """Less 1, which keeps the zeros and leaves the components as they are."""
    scaled = scale_rows(pooled, total / row_sums(pooled)).data
    return with_data(pooled, np.sqrt(scaled) + np.sqrt(scaled + 1) - 1)
