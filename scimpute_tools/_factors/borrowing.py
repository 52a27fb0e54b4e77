"""Deciding, gene by gene, how far a reference is believed beside the cells' own model.

The two expectations are stacked: a rate is their weighted mean, with the weight that best foretells counts which
neither has seen. The reference has seen none of these. What the own model gains by having seen them is its degrees of
freedom, as in Akaike's criterion. Those are taken off, so that it need not be fitted a second time on fewer molecules.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._engine.dataset import Dataset
from .._numerics.products import sparse_product
from .._numerics.sparse import membership
from .._numerics.workers import spaced
from .comparison import WEIGHTS, Comparison
from .genes import GeneModel
from .groups import shrunk_ratios
from .model import FactorModel, FittedModel
from .prior import Prior, WithPrior, with_prior
from .sample import MIN_CELLS, exposure_of, sample_size
from .shrinkage import posterior
from .transfer import Clusters, ClusterTotals, unlikely_clusters

#: The most cells in which the two models are compared.
SAMPLE_CELLS = 5000
#: A gene for which the cells give no evidence takes the reference's only with at least this weight.
LEAST_WEIGHT = 0.3
#: A gene that is flat in the reference stays so, unless the own model's log-likelihood is higher by this much.
DECISIVE = 18.0
#: A gene that no cell detects is still estimated if the reference expects fewer detections than this in all of them.
FEW_DETECTIONS = 3.0
#: About the log2(CPM + 1) of a gene that reads detect.
DETECTED_LOGARITHM = 5.0


def with_reference(own: FittedModel, reference: FittedModel, dataset: Dataset, is_new_batch: np.ndarray) -> WithPrior:
    """Both models know all cells. `is_new_batch` says of each group that its shifts from the reference are no fault."""
    cells = replace(dataset, samples={}).sample(min(sample_size(dataset), SAMPLE_CELLS))
    sample = own.known[cells.rows]
    clusters = Clusters.of(sample, is_new_batch, own.umi, dataset.rng())
    compared = Comparison.of(own, reference, cells, clusters, dataset.workers)
    totals = ClusterTotals.of(clusters, compared.signal.values, compared.unshifted)
    is_unlikely = unlikely_clusters(totals, clusters, sample.group, reference.genes.is_known)
    is_unlike = is_unlikely[clusters.of_cells(own.known, is_new_batch)] & own.usable

    kinds = _Kinds(compared, clusters, is_unlikely)
    ratio = kinds.level_ratios(own.variance_ratio)
    rare_level = _levels_of_rare_genes(own, reference, kinds, ratio, dataset)
    optimism = _degrees_of_freedom(own, dataset.rows) / len(dataset)
    fits = kinds.held_out_log_likelihoods(rare_level, ratio, own.variance_ratio, optimism)

    shifted = _shifted(reference, ratio)
    ours = _with_rare_genes(own.genes, rare_level, shifted.genes)
    weights = np.array([_weights(each, ours, shifted.genes) for each in fits])
    # Only where the reference is of these cells' kind, and no rare type can have escaped the comparison.
    if len(cells) == len(dataset) and kinds.n_cells[0] > kinds.n_cells[1]:
        ours, weights = _without_slight_evidence(ours, shifted.genes, fits, weights)
    genes, weights = _mixed_genes(ours, shifted.genes, weights, kinds.n_cells)
    return with_prior(replace(own, genes=genes), Prior(shifted, reference.known, is_unlike, weights))


class _Kinds:
    """The compared cells as two kinds, each with weights of its own: those like the reference, and the others."""

    def __init__(self, compared: Comparison, clusters: Clusters, is_unlikely: np.ndarray) -> None:
        of_cluster = is_unlikely.astype(np.int64)
        self.compared = compared
        self.of_cell = of_cluster[clusters.nearest]
        self.n_cells = np.bincount(self.of_cell, minlength=2)
        self.exposure = np.bincount(self.of_cell, compared.signal.exposure, 2)
        self.observed = sparse_product(membership(self.of_cell, 2), compared.signal.values)
        self.own = membership(of_cluster, 2) @ compared.own.totals
        self.borrowed = membership(of_cluster, 2) @ compared.borrowed.totals

    def level_ratios(self, noise: np.ndarray) -> np.ndarray:
        """Each gene's level over the reference's: in the cells that are like it, if there are enough."""
        telling = slice(1 if self.n_cells[0] >= MIN_CELLS else 2)
        return shrunk_ratios(self.observed[telling].sum(axis=0), self.borrowed[telling].sum(axis=0), noise)

    def held_out_log_likelihoods(
        self, rare_level: np.ndarray, ratio: np.ndarray, noise: np.ndarray, optimism: np.ndarray
    ) -> np.ndarray:
        """Kinds × genes × WEIGHTS. `optimism` is what the own model gains in one cell by having seen it."""
        own = self.own + np.outer(self.exposure, rare_level)
        totals = own[:, :, None] * (1 - WEIGHTS) + (self.borrowed * ratio)[:, :, None] * WEIGHTS
        seen = (self.compared.log_likelihoods(self.of_cell, rare_level, ratio) - totals) / (noise[:, None] + 1e-3)
        return seen - np.outer(self.n_cells, optimism)[:, :, None] * (1 - WEIGHTS)


def _levels_of_rare_genes(
    own: FittedModel, reference: FittedModel, kinds: _Kinds, ratio: np.ndarray, dataset: Dataset
) -> np.ndarray:
    """The reference's mean rate in these cells, for genes that are too rare in them to have a level of their own."""
    expected = kinds.borrowed.sum(axis=0)
    of_all_cells = expected * len(dataset) / kinds.n_cells.sum()
    is_estimated = (dataset.cells_per_gene > 0) | may_be_unseen(reference.genes, of_all_cells, own.umi)
    level = expected * ratio / kinds.exposure.sum()
    return np.where((own.genes.level == 0) & is_estimated, level, 0).astype(np.float32)


def may_be_unseen(genes: GeneModel, expected: np.ndarray, umi: bool) -> np.ndarray:
    """Whether a gene that no cell detects is estimated all the same. `expected` is its total by the reference."""
    detections = expected if umi else expected / DETECTED_LOGARITHM
    return genes.evidence & (detections < FEW_DETECTIONS)


def _degrees_of_freedom(own: FittedModel, rows: np.ndarray) -> np.ndarray:
    """Per gene, of its global loadings. Those of the compartments are left out, which errs towards the own model."""
    genes, placed = own.genes, own.known[spaced(rows, SAMPLE_CELLS)]
    exposure = exposure_of(placed.size, own.umi) * (len(rows) / len(placed))
    centred = placed.factors - np.average(placed.factors, axis=0, weights=exposure)
    information = np.linalg.eigvalsh((centred.T * exposure) @ centred).clip(0)
    # The prior of logarithms is on the scale of their standard deviation.
    variance = genes.prior_variance * genes.level if own.umi else genes.prior_variance
    signal = np.outer(variance[genes.evidence], information)
    freedom = np.zeros(len(variance))
    freedom[genes.evidence] = (signal / (1 + signal)).sum(axis=1)
    return freedom


def _shifted(reference: FittedModel, ratio: np.ndarray) -> FactorModel:
    """The reference at the cells' levels, and for their sizes, which its own may count over other genes."""
    if reference.umi:
        ratio = ratio * np.float32(reference.size_factor)
    genes = replace(reference.genes, level=reference.genes.level * ratio, off_below=reference.genes.off_below * ratio)
    return replace(reference.pooled().without_cells(), genes=genes, size_factor=1.0)


def _with_rare_genes(ours: GeneModel, rare_level: np.ndarray, theirs: GeneModel) -> GeneModel:
    dispersion = np.where(rare_level > 0, theirs.dispersion, ours.dispersion)
    return replace(ours, level=ours.level + rare_level, dispersion=dispersion)


def _weights(fits: np.ndarray, ours: GeneModel, theirs: GeneModel) -> np.ndarray:
    """Each gene's posterior mean. Its prior is learned from the genes that have evidence in the same models."""
    weights = np.zeros(len(fits), np.float32)
    is_shared = (ours.level > 0) & (theirs.level > 0)
    category = 2 * ours.evidence + theirs.evidence
    for each in np.unique(category[is_shared]):
        genes = np.flatnonzero(is_shared & (category == each))
        weights[genes] = WEIGHTS @ posterior(np.ascontiguousarray(fits[genes].T, np.float32))
    return weights


def _without_slight_evidence(
    ours: GeneModel, theirs: GeneModel, fits: np.ndarray, weights: np.ndarray
) -> tuple[GeneModel, np.ndarray]:
    """That the reference found no pattern in a gene is evidence too. So its samples get about the same genes filled."""
    gain = (fits[:, :, 0] - fits[:, :, -1]).sum(axis=0)
    is_flat = ours.evidence & ~theirs.evidence & (theirs.level > 0) & (gain < DECISIVE)
    return replace(ours, evidence=ours.evidence & ~is_flat), np.where(is_flat, np.float32(1), weights)


def _mixed_genes(
    ours: GeneModel, theirs: GeneModel, weights: np.ndarray, n_cells: np.ndarray
) -> tuple[GeneModel, np.ndarray]:
    """The genes of the mixed model, and the weights that are kept. A gene without evidence must stay flat."""
    weight = (n_cells / n_cells.sum()).astype(np.float32) @ weights
    is_added = ~ours.evidence & theirs.evidence & (weight >= LEAST_WEIGHT)
    evidence = ours.evidence | is_added
    is_mixed = evidence | ~theirs.evidence
    # A part that is flat only lifts the rates, so the threshold is lifted with them.
    our_limit = np.where(ours.evidence, ours.off_below, ours.level)
    their_limit = np.where(theirs.evidence, theirs.off_below, theirs.level)
    mixed = replace(
        ours,
        evidence=evidence,
        off_below=((1 - weight) * our_limit + weight * their_limit) * evidence,
        usual_count=np.where(is_added, theirs.usual_count, ours.usual_count) * evidence,
        reliability=np.maximum(ours.reliability, weight * theirs.reliability) * evidence,
    )
    return mixed, weights * is_mixed
