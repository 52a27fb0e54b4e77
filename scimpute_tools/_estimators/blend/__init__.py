"""The default method: for each gene with evidence, a blend of predictors, each judged on values that it did not see."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..._atlas import Fold, Placed, fit_atlas
from ..._atlas.off import off_below
from ..._engine.model import IMPUTED, Fit
from ..._engine.population import Population
from ..._engine.sparse import per_entry, row_sums, with_data
from ..._engine.workers import slices
from .from_genes import fit_network_predictor, fit_subspace_predictor
from .model import Blend, FoldBlend, predictions
from .predictors import Family, LowRank, Neighbors
from .weights import dispersions, mixture_weights


@dataclass(frozen=True)
class _Fitted:
    blend: FoldBlend
    weights: np.ndarray  # predictors × genes, summing to one
    reliability: np.ndarray


def fit_blend(
    population: Population, *, denoise: bool, keep_off: bool, network: sp.csr_matrix | None, subspaces: bool
) -> Fit:
    """With `denoise`, estimate all entries of all genes. With `keep_off`, estimate zero where a gene is off."""
    atlas, sample = fit_atlas(population)

    def fit_fold(pair: tuple[Fold, Placed]) -> _Fitted:
        fold, placed = pair
        further: list[Family] = []
        if network is not None:
            further.append(fit_network_predictor(network[fold.genes], placed))
        if subspaces:
            further.append(fit_subspace_predictor(fold.genes, placed, population.rng()))
        return _fit_fold(fold, placed, further, population.scale.umi, keep_off)

    fitted = population.workers.map(fit_fold, list(zip(atlas.folds, sample, strict=True)), "Fitting")
    reliability = np.zeros(len(atlas.tested), np.float32)
    for fold, found in zip(atlas.folds, fitted, strict=True):
        reliability[fold.genes] = found.reliability
    status = np.where(atlas.tested, "no evidence", "too rare").astype(object)
    genes, flat = atlas.genes, None
    if denoise:
        genes = np.flatnonzero(atlas.means)
        flat = atlas.means[genes]
        status[genes] = "flat"
    status[atlas.genes] = IMPUTED
    weights = np.hstack([found.weights for found in fitted])
    chosen = {
        "n_cells_fitted": len(atlas.sample_rows),
        "predictors": [name for family in fitted[0].blend.families for name in family.names] + ["gene mean"],
        "mean_weights": weights.sum(axis=1) / max(weights.shape[1], 1),
    }
    model = Blend(atlas, [found.blend for found in fitted], genes, flat)
    return Fit(model, status, scores={"reliability": reliability}, chosen=chosen)


def _fit_fold(fold: Fold, sample: Placed, further: list[Family], umi: bool, keep_off: bool) -> _Fitted:
    order = with_data(sample.own, np.arange(sample.own.nnz, dtype=np.int32)).T.tocsr()
    by_gene = with_data(order, sample.own.data[order.data])
    totals, total_size = row_sums(by_gene), sample.size.sum(dtype=np.float64)
    mean = (totals / total_size).astype(np.float32)
    families: list[Family] = [Neighbors.fit(fold.landmarks, sample, by_gene), LowRank.fit(sample, by_gene), *further]

    shares, predicted_totals = _held_out(families, mean, sample)
    for row, predicted in zip(shares, predicted_totals, strict=False):
        row[:] = row[order.data] / per_entry(by_gene, predicted)
    shares[-1] = flat_share = (sample.size / total_size).astype(np.float32)[by_gene.indices]
    weights, blended = mixture_weights(shares, by_gene.data, by_gene.indptr)
    scaled = (weights * np.vstack([totals / predicted_totals, np.ones_like(totals)])).astype(np.float32)

    gene_total = per_entry(by_gene, totals.astype(np.float32))
    # Logarithms have no model of their noise that would tell it from a cell's own signal.
    phi = dispersions(blended * gene_total, by_gene.data, by_gene.indptr) if umi and len(mean) else np.zeros_like(mean)
    limit = _off_limit(by_gene, blended * gene_total, sample.size, umi) if keep_off else np.zeros_like(mean)
    reliability = _explained(by_gene, blended / flat_share, by_gene.data / (flat_share * gene_total))
    return _Fitted(FoldBlend(families, scaled, mean, phi / (1 + phi), limit), weights, reliability)


def _held_out(families: list[Family], mean: np.ndarray, sample: Placed) -> tuple[np.ndarray, np.ndarray]:
    """What each predictor expects at the sample's non-zeros, and in total for each gene.

    The first array has a spare row, for the gene's mean.
    """
    n_predictors = sum(len(family.names) for family in families)
    at_values, totals = np.empty((n_predictors + 1, sample.own.nnz), np.float32), np.zeros((n_predictors, len(mean)))
    for part in slices(len(sample.size), 2048):
        block = sample[part]
        entries = slice(sample.own.indptr[part.start], sample.own.indptr[part.stop])
        for row, linear in enumerate(predictions(families, block)):
            totals[row] += linear.expected(mean, block, at_values[row, entries])
    return at_values, totals.astype(np.float32)


def _off_limit(by_gene: sp.csr_matrix, expected: np.ndarray, size: np.ndarray, umi: bool) -> np.ndarray:
    """The rate under which each gene is off. `expected` is the blend at the non-zeros."""
    typical = np.median(size)
    to_typical = (typical / size)[by_gene.indices]
    # The values are unbiased for the blend, so sums over the non-zeros stand in for sums over all cells.
    terms = [by_gene.data * to_typical * (expected * to_typical) ** power for power in range(3)]
    return off_below(np.array([row_sums(with_data(by_gene, term)) for term in terms]), umi) / typical


def _explained(by_gene: sp.csr_matrix, predicted: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Per gene, the share of Poisson deviance explained. The arguments are ratios to the flat prediction."""
    gained, possible = (row_sums(with_data(by_gene, by_gene.data * np.log(ratio))) for ratio in (predicted, observed))
    return np.clip(gained / np.maximum(possible, 1e-12), 0, 1)
