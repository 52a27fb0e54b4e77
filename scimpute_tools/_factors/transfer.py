"""Using a fitted model on other data: adapting it to their genes, and finding the cells that it explains badly.

One cell has too few molecules to tell. So the new cells are clustered by their own model, and each cluster is searched
for genes that it clearly expresses and the model does not expect.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from .._engine.cells import Cells
from .._numerics.kmeans import nearest_centre
from .._numerics.products import sparse_product
from .._numerics.sparse import column_sums, non_zeros
from .landmarks import fit_landmarks
from .model import FittedModel
from .placement import Placement
from .sample import MIN_CELLS, common_size, sizes_of

MAX_CLUSTERS = 100
#: The fewest cells in a cluster, for molecules and for reads.
CLUSTER_CELLS = {True: 40, False: 10}
#: A gene is unexpected from this many times the model's value on.
FOLD = 4.0
#: Shares of a cluster's detections that may be of unexpected genes: of those that are so in it alone, and of all.
OWN_LIMIT, ANY_LIMIT = 0.0015, 0.003
#: The limits for a new batch, measured on blood from four laboratories against one another and against other tissues.
#: Where a batch shifts genes in all types, each type's own shifts are up to this many times as frequent.
TYPE_SHIFTS = 5
#: Shares of the detections that no batch explains: of unexpected genes, and of genes far outside its scatter.
FOREIGN_LIMIT, OUTLIER_LIMIT = 0.04, 0.005


def adapted(model: FittedModel, cells: Cells) -> FittedModel:
    """A model that may have lost genes, for data of which `cells` are a fair sample."""
    common = common_size(cells)
    # A total over other genes is another measure of size. The shared genes tell how the two compare.
    share = model.genes.share
    factor = column_sums(cells.counts)[share > 0].sum() / sizes_of(cells, common).sum() / share.sum()
    return replace(model.restored(), common_size=common, size_factor=1.0 if abs(factor - 1) < 0.03 else float(factor))


@dataclass(frozen=True)
class Clusters:
    """Similar cells of a sample, by the factors of their own model. New batches are clustered apart from the rest."""

    centres: np.ndarray
    is_new_batch: np.ndarray  # per cluster
    nearest: np.ndarray  # per cell of the sample
    members: sp.csr_matrix  # clusters × those cells. A small cluster is filled up with the cells around it

    def __len__(self) -> int:
        return len(self.centres)

    @classmethod
    def of(cls, sample: Placement, is_new_batch: np.ndarray, umi: bool, rng: np.random.Generator) -> Clusters:
        """`is_new_batch` is per group."""
        size, is_new = CLUSTER_CELLS[umi], is_new_batch[sample.group]
        centres, kinds, members = [], [], []
        for kind in np.unique(is_new):
            points = sample.factors[is_new == kind]
            found = fit_landmarks(points, int(np.clip(len(points) // size, 1, MAX_CLUSTERS)), rng)
            distances = (points**2).sum(axis=1) - 2 * found @ points.T
            last = min(size, len(points)) - 1
            is_near = np.zeros((len(found), len(sample)), bool)
            is_near[:, is_new == kind] = distances <= np.partition(distances, last, axis=1)[:, [last]]
            centres.append(found)
            kinds.append(np.full(len(found), kind))
            members.append(is_near)
        nearest = _nearest(sample, is_new_batch, np.vstack(centres), np.concatenate(kinds))
        is_member = np.vstack(members)
        is_member[nearest, np.arange(len(sample))] = True
        return cls(np.vstack(centres), np.concatenate(kinds), nearest, sp.csr_matrix(is_member, dtype=np.float32))

    def of_cells(self, placed: Placement, is_new_batch: np.ndarray) -> np.ndarray:
        """The cluster of any cells of the matrix."""
        return _nearest(placed, is_new_batch, self.centres, self.is_new_batch)


def _nearest(placed: Placement, is_new_batch: np.ndarray, centres: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    nearest, is_new = np.zeros(len(placed), np.int64), is_new_batch[placed.group]
    for kind in np.unique(kinds):
        numbers = np.flatnonzero(kinds == kind)
        nearest[is_new == kind] = numbers[nearest_centre(placed.factors[is_new == kind], centres[numbers])]
    return nearest


class ClusterTotals(NamedTuple):
    """Clusters × genes."""

    observed: np.ndarray
    detected: np.ndarray
    expected: np.ndarray

    @classmethod
    def of(cls, clusters: Clusters, values: sp.csr_matrix, expected: np.ndarray) -> ClusterTotals:
        members = clusters.members
        return cls(sparse_product(members, values), sparse_product(members, non_zeros(values)), expected)


def unlikely_clusters(totals: ClusterTotals, clusters: Clusters, group: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Per cluster: the reference explains it badly, in the genes that it knows. `group` is per cell of the sample."""
    is_unlikely = np.zeros(len(clusters), bool)
    for is_new in np.unique(clusters.is_new_batch):
        chosen = np.flatnonzero(clusters.is_new_batch == is_new)
        members = clusters.members[chosen]
        if len(np.unique(members.indices)) >= MIN_CELLS:
            part = ClusterTotals(*(table[chosen].compress(is_known, axis=1) for table in totals))
            is_unlikely[chosen] = _are_unlikely(part, members, group, is_new)
    return is_unlikely


def _are_unlikely(totals: ClusterTotals, members: sp.csr_matrix, group: np.ndarray, is_new_batch: bool) -> np.ndarray:
    """The shifts of a new batch are no fault."""
    observed, detected, expected = totals.observed, totals.detected, totals.expected + 0.5
    n_detections = np.maximum(detected.sum(axis=1), 1)
    scatter = np.exp(_scatter(observed + 0.5, expected))[:, None] if is_new_batch else 1
    # Only a gene that is surely unexpected in some cluster can count against any.
    sure = np.maximum(detected - 2 * np.sqrt(detected), 0)  # two standard errors under the count
    suspects = (observed * sure > FOLD * expected * detected).any(axis=0)
    observed, detected, expected, sure = (table[:, suspects] for table in (observed, detected, expected, sure))

    def unexpected(limit: np.ndarray) -> np.ndarray:
        return (sure * (observed * sure > FOLD * limit * detected)).sum(axis=1) / n_detections

    shift = np.maximum(np.quantile((observed + 0.5) / expected, 0.25, axis=0), 1)
    overall = unexpected(expected)
    if not is_new_batch:
        return (unexpected(expected * shift) > OWN_LIMIT) | (overall > ANY_LIMIT)
    usual = _usual_in_batch(overall, members, group)
    is_new_type = unexpected(expected * shift * scatter) > OWN_LIMIT + TYPE_SHIFTS * usual
    return is_new_type | (unexpected(expected * scatter**3) > OUTLIER_LIMIT) | ((overall + usual) / 2 > FOREIGN_LIMIT)


def _scatter(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Per cluster, a robust standard deviation of the log ratios of well-measured genes."""
    scatter = np.zeros(len(observed))
    for cluster, is_measured in enumerate(observed + expected >= 40):
        if is_measured.any():
            ratios = np.log(observed[cluster, is_measured] / expected[cluster, is_measured])
            scatter[cluster] = 1.48 * np.median(abs(ratios - np.median(ratios)))
    return scatter


def _usual_in_batch(values: np.ndarray, clusters: sp.csr_matrix, group: np.ndarray) -> np.ndarray:
    """From a value per cluster: its lower quartile among each batch's cells, averaged over each cluster's cells."""
    cluster, cell = clusters.nonzero()
    quartiles = pd.Series(values[cluster]).groupby(group[cell]).transform("quantile", 0.25)
    return np.bincount(cluster, quartiles) / np.bincount(cluster)
