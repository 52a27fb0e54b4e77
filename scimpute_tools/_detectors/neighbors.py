"""A zero stays where the gene is off among similar cells, and where nothing shows how the gene varies."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._atlas import Atlas, Fold, Placed, fit_atlas
from .._atlas.off import off_below
from .._engine.cells import Cells
from .._engine.population import Population
from .._engine.products import product
from .._engine.sparse import non_zeros

#: Landmarks that a cell reads from, and that it adds its detections to: together, some fifty to a hundred cells.
WIDTHS = (6, 8)


@dataclass(frozen=True)
class NeighborDetector:
    atlas: Atlas
    tables: list[np.ndarray]  # per fold, landmarks × its genes: detection rates
    overall: np.ndarray  # per gene, the detection rate in all cells
    limit: np.ndarray  # per gene, the rate under which it is off; infinite without evidence

    @property
    def has_evidence(self) -> np.ndarray:
        return np.isfinite(self.limit)

    def detection_rate(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        """Cells × `genes`: the share of similar cells that detect the gene.

        A gene without evidence has one rate everywhere, since its noise, smoothed, would look like a marker.
        """
        parts: list[np.ndarray] = []
        source = np.full(len(self.overall), -1)  # each gene's column in the joined parts; the last one is zero
        for fold, table, placed in zip(self.atlas.folds, self.tables, self.atlas.place(cells), strict=True):
            source[fold.genes] = sum(part.shape[1] for part in parts) + np.arange(len(fold.genes))
            parts.append(product(fold.landmarks.memberships(placed.points, WIDTHS[:1])[0], table))
        local = np.hstack([*parts, np.zeros((len(cells), 1), np.float32)]).take(source[genes], axis=1)
        local += np.where(source[genes] < 0, self.overall[genes], 0)
        return local

    def dropouts(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        return self.detection_rate(cells, genes) > self.limit[genes]


def fit_neighbor_detector(population: Population) -> NeighborDetector:
    if "neighbor detector" not in population.memo:
        atlas, sample = fit_atlas(population)
        limit = np.full(len(atlas.tested), np.inf, np.float32)
        tables = []
        for fold, placed in zip(atlas.folds, sample, strict=True):
            table, sums = _landmark_rates(fold, placed)
            tables.append(table)
            limit[fold.genes] = off_below(sums, population.scale.umi)
        overall = (population.cells_per_gene / len(population)).astype(np.float32)
        population.memo["neighbor detector"] = NeighborDetector(atlas, tables, overall, limit)
    return population.memo["neighbor detector"]


def _landmark_rates(fold: Fold, placed: Placed) -> tuple[np.ndarray, np.ndarray]:
    """Detection rates at each landmark, and the sums of their powers over the cells."""
    shares = fold.landmarks.memberships(placed.points, WIDTHS[1:])[0]
    n_cells = np.asarray(shares.sum(axis=0)).ravel() + 1e-9
    detected = non_zeros(placed.own).T.tocsr()
    table = np.ascontiguousarray(product(detected, shares.toarray()).T / n_cells[:, None], np.float32)
    return table, np.array([n_cells @ table**power for power in (1, 2, 3)])
