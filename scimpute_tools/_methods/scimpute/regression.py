"""scImpute (Li & Li 2018): regress each cell on the others of its group, over the genes that are not dropouts."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..._dropouts.mixture.em import PSEUDOCOUNT, ZERO
from ..._dropouts.mixture.fit import Mixture, log_excess, mixture_sample
from ..._dropouts.mixture.groups import Clusters, Embedding, embed
from ..._engine.cells import Cells, places_in
from ..._engine.dataset import Dataset
from ..._engine.fill import add_columns
from ..._engine.model import Estimate, Fit, status_of
from ..._jit import kernel
from ..._numerics.neighbors import nearest
from ..._numerics.products import rows_of
from ..._numerics.sparse import keep_columns, per_entry, with_data
from .nnls import Csr, Predictors

_SMALLEST = 0.005  # the original rounds to two decimals, and so leaves a zero wherever no neighbour has the gene


@dataclass(frozen=True)
class _Group:
    """The sampled cells of one group."""

    rows: np.ndarray
    embedding: Embedding
    predictors: Predictors  # without the genes that have no mixture
    wanted: Csr  # log excess of the genes to estimate
    ceiling: np.ndarray  # the largest of each gene


@dataclass(frozen=True)
class Regressions:
    genes: np.ndarray
    mixture: Mixture
    groups: dict[int, _Group]
    threshold: float
    max_neighbors: int
    if_detected: bool
    capped: bool

    def predict(self, cells: Cells) -> Estimate:
        excess = log_excess(cells)
        groups = self.mixture.groups_of(excess, cells.rows)
        measured = per_entry(excess, np.arange(len(cells))), excess.indices
        probabilities = self.mixture.at_measured(excess, groups, self.threshold)
        reliable = (self.mixture.at_zero <= self.threshold)[groups]
        reliable[measured] = probabilities <= self.threshold
        values = np.zeros((len(cells), len(self.genes)), np.float32)
        for label in self.groups.keys() & set(groups):
            group, own = self.groups[label], np.flatnonzero(groups == label)
            neighbors, weights = self._regress(group, excess[own], reliable[own], cells.rows[own])
            values[own] = _combine(group.wanted, neighbors, weights, group.ceiling, self.if_detected, self.capped)
        values *= np.float32(np.log(10))
        np.expm1(values, out=values)
        values *= (cells.depth * PSEUDOCOUNT / 1e6).astype(np.float32)[:, None]
        values *= values >= _SMALLEST
        trusted = with_data(cells.counts, cells.counts.data * ~(probabilities > self.threshold)).copy()
        trusted.eliminate_zeros()
        add_columns(values, trusted, self.genes, np.ones(len(self.genes), np.float32), kept=0)
        return Estimate(values, {"n_cells_without_group": int(np.isin(groups, list(self.groups), invert=True).sum())})

    def _regress(
        self, group: _Group, excess: sp.csr_matrix, reliable: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cells' neighbours in their group, and the weights of those."""
        places, n_reliable = places_in(group.rows, rows), np.array([np.count_nonzero(own) for own in reliable])
        n_others, most = len(group.rows) - 1, self.max_neighbors
        points = group.embedding.components.scores(excess)
        neighbors = nearest(points, group.embedding.points, min(n_others, most), own=places)[0]
        # There must be fewer neighbours than genes to fit them on.
        limit = np.where(n_reliable > most, most, np.rint(2 * n_reliable / 3))
        n_used = np.where(n_others >= np.minimum(most, n_reliable), limit, n_others).astype(np.int64)
        return neighbors, group.predictors.weights(excess, reliable, neighbors, n_used).astype(np.float32)


@kernel
def _combine(
    excess: Csr, neighbors: np.ndarray, weights: np.ndarray, ceiling: np.ndarray, if_detected: bool, capped: bool
) -> np.ndarray:
    """Cells × genes: the neighbours' weighted sum, or their weighted mean where they detect the gene."""
    (data, indices, indptr), out = excess, np.empty((len(neighbors), len(ceiling)), np.float32)
    sums, zero = np.zeros((len(ceiling), 2), np.float32), np.float32(0)
    for cell in range(len(out)):
        total, row = zero, out[cell]
        for place in range(neighbors.shape[1]):
            neighbor, weight = neighbors[cell, place], weights[cell, place]
            if weight > 0:
                total += weight
                for entry in range(np.uint64(indptr[neighbor]), np.uint64(indptr[neighbor + 1])):
                    gene, term = indices[entry], weight * data[entry]
                    sums[gene, 0], sums[gene, 1] = sums[gene, 0] + term, sums[gene, 1] + weight
        shift, flat = np.float32(ZERO * (total - 1)), sums.reshape(-1)
        for at in range(len(row)):
            detected, summed = flat[2 * at] / max(flat[2 * at + 1], np.float32(1e-20)), flat[2 * at] + shift
            value = detected if if_detected or (capped and summed > detected) else summed
            row[at], flat[2 * at], flat[2 * at + 1] = min(max(value, zero), ceiling[at]), zero, zero
    return out


def fit_scimpute(
    dataset: Dataset,
    labels: np.ndarray | None,
    mixture: Mixture,
    threshold: float,
    max_donors: int,
    if_detected: bool,
    capped: bool,
) -> Fit:
    """`mixture` is that of all groups.

    With `if_detected`, the estimate is what the gene would read had it been detected, as calibration expects: the mean
    over the neighbours that detect it. The published sum of logarithms counts their zeros, and is too low already.
    With `capped`, that sum is at most this mean. Weights that add up to over 1 would raise a value to their power.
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
        predictors, wanted = Predictors.of(keep_columns(values, is_valid[group])), values[:, genes]
        ceiling = np.zeros(len(genes), np.float32)
        np.maximum.at(ceiling, wanted.indices, wanted.data)
        return _Group(sample.rows[own], embedding, predictors, rows_of(wanted), ceiling)

    usable = [group for group in mixture.fitted_groups if np.count_nonzero(sampled_groups == group) > 1]
    groups = dict(zip(usable, dataset.workers.map(describe, usable), strict=True))
    model = Regressions(genes, mixture, groups, threshold, max_donors, if_detected, capped)
    return Fit(model, status_of(genes, dataset.wanted, "no mixture"), chosen={"n_groups": len(groups)})
