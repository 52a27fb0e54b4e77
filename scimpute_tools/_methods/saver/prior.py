"""SAVER's prior means: which genes get a lasso, and under what penalty."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..._numerics.workers import Workers, slices
from .lasso import N_FOLDS, cross_validate, fit_at

_MIN_MEAN_COUNT = 0.1  # of a predictor
_N_VALIDATED = 100
_MIN_DETECTIONS = 2 * N_FOLDS  # a rarer gene correlates with some predictor by chance, and cannot be validated


@dataclass(frozen=True)
class Design:
    """The sampled cells, as the lassos see them."""

    counts: sp.csr_matrix  # genes × cells
    sizes: np.ndarray
    predictor_genes: np.ndarray
    centres: np.ndarray
    deviations: np.ndarray
    predictors: np.ndarray  # standardised, and a last row of ones
    own: np.ndarray  # per gene: its row of `predictors`, or -1

    @classmethod
    def of(cls, counts: sp.csr_matrix, sizes: np.ndarray) -> Design:
        counts, sizes = counts.T.tocsr(), sizes.astype(np.float32)
        genes = np.flatnonzero(np.asarray(counts.sum(axis=1)).ravel() >= _MIN_MEAN_COUNT * len(sizes))
        logged = np.log1p(counts[genes].toarray()) - np.log(sizes)
        varies = np.ptp(logged, axis=1) > 1e-4
        genes, logged = genes[varies], logged[varies]
        centres, deviations = logged.mean(axis=1), logged.std(axis=1)
        predictors = np.vstack([(logged - centres[:, None]) / deviations[:, None], np.ones_like(sizes)])
        own = np.full(counts.shape[0], -1)
        own[genes] = np.arange(len(genes))
        return cls(counts, sizes, genes, centres, deviations, predictors, own)

    def responses(self, genes: np.ndarray) -> np.ndarray:
        return self.counts[genes].toarray() / self.sizes

    def largest_correlations(self, genes: np.ndarray) -> np.ndarray:
        responses = self.responses(genes)
        means, deviations = responses.mean(axis=1), responses.std(axis=1)
        products = np.abs((responses - means[:, None]) @ self.predictors.T)
        products[np.arange(len(genes)), self.own[genes]] = 0
        return products.max(axis=1) / np.where(deviations > 1e-5 * means, deviations * len(self.sizes), np.inf)


def fit_lassos(
    design: Design, wanted: np.ndarray, rng: np.random.Generator, workers: Workers
) -> tuple[dict[int, sp.csr_matrix], dict[str, float]]:
    """A row of coefficients for each `wanted` gene that the others predict, and what the shortcut chose.

    About 200 random genes are cross-validated, whichever are wanted. They tell how well a gene must correlate with a
    predictor to gain from a lasso, and which penalty suits each correlation.
    """
    if len(design.predictor_genes) < 2:
        return {}, {}
    order = rng.permutation(np.flatnonzero(np.diff(design.counts.indptr) >= _MIN_DETECTIONS))
    folds = rng.permutation(len(design.sizes)) % N_FOLDS
    correlation, share, gain = np.full((3, len(wanted)), np.nan)
    rows: dict[int, sp.csr_matrix] = {}

    def correlate(genes: np.ndarray) -> np.ndarray:
        unknown = genes[np.isnan(correlation[genes])]
        batches = _batches(unknown, 256)
        correlation[unknown] = np.concatenate([[], *workers.map(design.largest_correlations, batches)])
        return correlation[genes]

    def validate(genes: np.ndarray) -> None:
        found = cross_validate(design.predictors, design.responses(genes), design.own[genes], folds)
        share[genes], gain[genes] = found.penalty_share, found.gain
        keep(genes, found.coefficients)

    def shortcut(genes: np.ndarray) -> None:
        keep(genes, fit_at(design.predictors, design.responses(genes), design.own[genes], share[genes]))

    def keep(genes: np.ndarray, coefficients: np.ndarray) -> None:
        for gene, row in zip(genes.tolist(), coefficients, strict=True):
            if wanted[gene] and row[:-1].any():
                rows[gene] = sp.csr_matrix(row)

    first, rest = order[:_N_VALIDATED], order[_N_VALIDATED:]
    first = first[correlate(first) > 0]
    workers.map(validate, _batches(first, 16), "Cross-validating")
    intercept, slope = _line(correlation[first], np.sqrt(gain[first]))
    if slope > 0:
        cutoff = max((0.5 - intercept) / slope, 0.0)
    else:  # the gain does not rise with the correlation, so it decides for all genes alike
        cutoff = 0.0 if np.sqrt(gain[first]).sum() > len(first) / 2 else 1.0
    n_above = int(np.count_nonzero(correlation[first] > cutoff))
    second, rest = np.split(rest, [int(np.ceil(_N_VALIDATED**2 / max(n_above, 1)))])
    second = second[correlate(second) > cutoff]
    workers.map(validate, _batches(second, 16), "Cross-validating")

    above = np.flatnonzero(np.isfinite(share) & (correlation > cutoff))
    intercept, slope = _line(correlation[above], np.log(share[above]) ** 2)
    rest = rest[wanted[rest]]
    rest = rest[(correlate(rest) > cutoff) & (intercept + slope * correlation[rest] > 0)]
    # The line is not followed below the penalties that any validated gene chose.
    share[rest] = np.maximum(np.exp(-np.sqrt(intercept + slope * correlation[rest])), share[above].min(initial=1))
    workers.map(shortcut, _batches(rest, 96), "Fitting lassos")
    return rows, {"correlation_cutoff": cutoff, "penalty_intercept": intercept, "penalty_slope": slope}


def _batches(genes: np.ndarray, size: int) -> list[np.ndarray]:
    return [genes[part] for part in slices(len(genes), size)]


def _line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Intercept and slope by least squares."""
    if not len(x):
        return 0.0, 0.0
    centred = x - x.mean()
    slope = centred @ y / (centred @ centred) if np.ptp(x) > 1e-6 else 0.0
    return float(y.mean() - slope * x.mean()), float(slope)
