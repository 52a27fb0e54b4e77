"""SAVER's prior means: which genes get a lasso, and under what penalty."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._numerics.workers import Workers, slices
from .lasso import N_FOLDS, cross_validate, fit_at
from .predictors import Predictors

_N_VALIDATED = 100
_MIN_DETECTIONS = 2 * N_FOLDS  # a rarer gene correlates with some predictor by chance, and cannot be validated


class Coefficients(NamedTuple):
    """Those of one gene's lasso that are not zero."""

    places: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class Design:
    """The sampled cells, as the lassos see them."""

    counts: sp.csr_matrix  # genes × cells
    sizes: np.ndarray
    predictors: Predictors
    own: np.ndarray  # per gene: its place among the predictors, or -1

    @classmethod
    def of(cls, counts: sp.csr_matrix, sizes: np.ndarray) -> Design:
        counts, sizes = counts.T.tocsr(), sizes.astype(np.float32)
        predictors, own = Predictors.of(counts, sizes), np.full(counts.shape[0], -1)
        own[predictors.genes] = np.arange(len(predictors.genes))
        return cls(counts, sizes, predictors, own)

    def responses(self, genes: np.ndarray) -> np.ndarray:
        return self.counts[genes].toarray() / self.sizes

    def strongest(self, genes: np.ndarray) -> np.ndarray:
        """2 × genes: the largest covariance with a predictor, which is the largest penalty; and that correlation."""
        responses = self.responses(genes)
        means, deviations = responses.mean(axis=1), responses.std(axis=1)
        products = np.abs(self.predictors.products(responses - means[:, None]))
        products[np.arange(len(genes)), self.own[genes]] = 0
        largest = products.max(axis=1) / len(self.sizes)
        return np.array([largest, largest / np.where(deviations > 1e-5 * means, deviations, np.inf)])


def fit_lassos(
    design: Design, wanted: np.ndarray, rng: np.random.Generator, workers: Workers
) -> tuple[dict[int, Coefficients], dict[str, float]]:
    """The coefficients of each `wanted` gene that the others predict, and what the shortcut chose.

    About 200 random genes are cross-validated, whichever are wanted. They tell how well a gene must correlate with a
    predictor to gain from a lasso, and which penalty suits each correlation.
    """
    if len(design.predictors.genes) < 2:
        return {}, {}
    order = rng.permutation(np.flatnonzero(np.diff(design.counts.indptr) >= _MIN_DETECTIONS))
    folds = rng.permutation(len(design.sizes)) % N_FOLDS
    largest, correlation, share, gain = np.full((4, len(wanted)), np.nan)
    rows: dict[int, Coefficients] = {}

    def correlate(genes: np.ndarray) -> np.ndarray:
        unknown = genes[np.isnan(correlation[genes])]
        if len(unknown):
            largest[unknown], correlation[unknown] = np.hstack(workers.map(design.strongest, _batches(unknown, 128)))
        return correlation[genes]

    def validate(genes: np.ndarray) -> None:
        responses, own = design.responses(genes), design.own[genes]
        share[genes], gain[genes] = cross_validate(design.predictors, responses, own, folds, largest[genes])

    def fit(genes: np.ndarray) -> None:
        coefficients = fit_at(design.predictors, design.responses(genes), design.own[genes], share[genes])
        for gene, row in zip(genes.tolist(), coefficients, strict=True):
            if row[:-1].any():
                rows[gene] = Coefficients(places := np.flatnonzero(row), row[places])

    first, rest = order[:_N_VALIDATED], order[_N_VALIDATED:]
    first = first[correlate(first) > 0]
    workers.map(validate, _batches(first, 25), "Cross-validating")
    intercept, slope = _line(correlation[first], np.sqrt(gain[first]))
    if slope > 0:
        cutoff = max((0.5 - intercept) / slope, 0.0)
    else:  # the gain does not rise with the correlation, so it decides for all genes alike
        cutoff = 0.0 if np.sqrt(gain[first]).sum() > len(first) / 2 else 1.0
    n_above = int(np.count_nonzero(correlation[first] > cutoff))
    second, rest = np.split(rest, [int(np.ceil(_N_VALIDATED**2 / max(n_above, 1)))])
    second = second[correlate(second) > cutoff]
    workers.map(validate, _batches(second, 25), "Cross-validating")

    above = np.flatnonzero(np.isfinite(share) & (correlation > cutoff))
    intercept, slope = _line(correlation[above], np.log(share[above]) ** 2)
    rest = rest[wanted[rest]]
    rest = rest[(correlate(rest) > cutoff) & (intercept + slope * correlation[rest] > 0)]
    # The line is not followed below the penalties that any validated gene chose.
    share[rest] = np.maximum(np.exp(-np.sqrt(intercept + slope * correlation[rest])), share[above].min(initial=1))
    workers.map(fit, _batches(np.flatnonzero(wanted & (share < 1)), 128), "Fitting lassos")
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
