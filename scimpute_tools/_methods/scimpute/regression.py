"""scImpute (Li & Li 2018): regress each cell on the others of its group, over the genes that are not dropouts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..._dropouts.mixture.em import PSEUDOCOUNT, ZERO
from ..._dropouts.mixture.fit import Mixture, log_excess, mixture_sample
from ..._dropouts.mixture.groups import Clusters, Embedding, embed
from ..._engine.cells import Cells, places_in
from ..._engine.dataset import Dataset
from ..._engine.model import Estimate, Fit, status_of
from ..._numerics.neighbors import nearest, weighted_sums
from ..._numerics.sparse import keep_columns, non_zeros, per_entry
from .nnls import donor_weights

_SMALLEST = 0.005  # the original rounds to two decimals, and so leaves a zero wherever no donor has the gene


@dataclass(frozen=True)
class _Group:
    """The sampled cells of one group."""

    rows: np.ndarray
    embedding: Embedding
    valid: sp.csr_matrix  # log excess, without the genes that have no mixture
    wanted: sp.csr_matrix  # log excess of the genes to estimate
    ceiling: np.ndarray  # the largest of each of those


@dataclass(frozen=True)
class Regressions:
    genes: np.ndarray
    mixture: Mixture
    groups: dict[int, _Group]
    threshold: float
    max_donors: int
    if_detected: bool

    def predict(self, cells: Cells) -> Estimate:
        excess = log_excess(cells)
        groups = self.mixture.groups_of(excess, cells.rows)
        measured = per_entry(excess, np.arange(len(cells))), excess.indices
        probabilities = self.mixture.at_measured(excess, groups, self.threshold)
        reliable = (self.mixture.at_zero <= self.threshold)[groups]
        reliable[measured] = probabilities <= self.threshold
        values = np.zeros((len(cells), len(self.genes)), np.float32)
        for group in self.groups.keys() & set(groups):
            own = groups == group
            values[own] = self._regress(self.groups[group], excess[own], reliable[own], cells.rows[own])
        values *= np.float32(np.log(10))
        np.expm1(values, out=values)
        values *= (cells.depth * PSEUDOCOUNT / 1e6).astype(np.float32)[:, None]
        values *= values >= _SMALLEST
        trusted = cells.counts.copy()
        trusted.data[probabilities > self.threshold] = 0
        trusted.eliminate_zeros()
        trusted = trusted[:, self.genes].tocoo()
        values[trusted.row, trusted.col] = trusted.data
        return Estimate(values, {"n_cells_without_group": int(np.isin(groups, list(self.groups), invert=True).sum())})

    def _regress(self, group: _Group, excess: sp.csr_matrix, reliable: np.ndarray, rows: np.ndarray) -> np.ndarray:
        places, n_reliable = places_in(group.rows, rows), reliable.sum(axis=1)
        n_mates = len(group.rows) - 1
        points = group.embedding.components.scores(excess)
        donors = nearest(points, group.embedding.points, min(n_mates, self.max_donors), own=places)
        # There must be fewer donors than genes to fit them on.
        limit = np.where(n_reliable > self.max_donors, self.max_donors, np.rint(2 * n_reliable / 3))
        n_donors = np.where(n_mates >= np.minimum(self.max_donors, n_reliable), limit, n_mates).astype(np.int64)
        weights = donor_weights(excess.toarray(), reliable, group.valid, donors, n_donors)
        predicted = weighted_sums(group.wanted, donors, weights)
        if self.if_detected:
            detected = non_zeros(group.wanted)
            predicted /= np.maximum(weighted_sums(detected, donors, weights), np.float32(1e-20))
        else:
            predicted += np.float32(ZERO) * (weights.sum(axis=1, keepdims=True) - 1)
        return np.clip(predicted, 0, group.ceiling, out=predicted)


def fit_scimpute(
    dataset: Dataset,
    labels: np.ndarray | None,
    mixture: Mixture,
    threshold: float,
    max_donors: int,
    if_detected: bool,
) -> Fit:
    """`mixture` is that of all groups.

    With `if_detected`, the estimate is what the gene would read had it been detected, as calibration expects: the mean
    over the donors that detect it. The published sum of logarithms counts the donors' zeros, and is too low already.
    """
    sample = mixture_sample(dataset, labels)
    excess, is_valid = log_excess(sample), np.isfinite(mixture.at_zero)
    genes = np.flatnonzero(dataset.wanted)
    sampled_groups = mixture.groups_of(excess, sample.rows)

    def describe(group: int) -> _Group:
        own = sampled_groups == group
        values = excess[own]
        if isinstance(clusters := mixture.groups_of, Clusters):
            components = clusters.embedding.components
            is_same = dataset.parent is None
            embedding = Embedding(components, clusters.embedding.points[own] if is_same else components.scores(values))
        else:
            embedding = embed(values, 3, dataset.rng())
        ceiling = values.max(axis=0).toarray().ravel()[genes]
        return _Group(sample.rows[own], embedding, keep_columns(values, is_valid[group]), values[:, genes], ceiling)

    usable = [group for group in mixture.fitted_groups if np.count_nonzero(sampled_groups == group) > 1]
    groups = dict(zip(usable, dataset.workers.map(describe, usable), strict=True))
    status = status_of(genes, dataset.wanted, "no mixture")
    return Fit(
        Regressions(genes, mixture, groups, threshold, max_donors, if_detected),
        status,
        chosen={"n_groups": len(groups)},
    )
