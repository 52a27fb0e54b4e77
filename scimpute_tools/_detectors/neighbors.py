"""A zero stays where the gene is off among similar cells."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.matrix import with_data
from .._engine.population import Population


@dataclass(frozen=True)
class NeighborDetector:
    axes: np.ndarray
    points: np.ndarray
    detected: sp.csr_matrix
    off_below: np.ndarray

    def detection_rate(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        """Cells × `genes`: the share of similar cells that detect the gene."""
        points = cells.logged(1e4 / cells.depth) @ self.axes
        k = min(50, len(self.points) // 4)
        distances = (self.points**2).sum(1) - 2 * points @ self.points.T
        nearest = np.argpartition(distances, k, axis=1)[:, :k].ravel()
        parts = np.full(nearest.size, 1 / k, np.float32), nearest, np.arange(len(cells) + 1) * k
        return (sp.csr_matrix(parts, shape=distances.shape) @ self.detected).toarray()[:, genes]

    def dropouts(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        return self.detection_rate(cells, genes) > self.off_below[genes]


def fit_neighbor_detector(population: Population) -> NeighborDetector:
    from sklearn.utils.extmath import randomized_svd

    population.require(20, 20)
    if "neighbor detector" not in population.memo:
        cells = population.sample()
        logged = cells.logged(1e4 / cells.depth)
        axes = randomized_svd(logged, 20, n_iter=3, random_state=population.seed)[2].T
        genes = np.arange(logged.shape[1])
        parts = axes, logged @ axes, with_data(logged, np.ones_like(logged.data))
        rates = NeighborDetector(*parts, genes).detection_rate(cells[:: 1 + len(cells) // 500], genes)
        population.memo["neighbor detector"] = NeighborDetector(*parts, 0.15 * np.quantile(rates, 0.97, axis=0))
    return population.memo["neighbor detector"]
