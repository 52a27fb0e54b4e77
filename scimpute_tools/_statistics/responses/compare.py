"""Which genes change, with samples as the replicates: a likelihood-ratio test on each sample's totals.

A total varies because its cells do, which the cells themselves tell, and because samples do. That second variance, the
dispersion, is poorly known from a few samples, and so is whether one sample is odd in a gene. The p-value is therefore
averaged over the posterior of both, under a prior that is learned from genes of similar abundance.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.interpolate import CubicSpline

from ..._factors.shrinkage import trusted_share
from ..changes import Changes, typical_genes
from .counting import size_factors
from .design import Design
from .glm import Regression, Variances
from .priors import learned_priors, likelihoods
from .variances import DISPERSIONS, Learned, Totals, along_dispersions, learn_variances

#: Added to a total of average size, as in edgeR, so that a change from none is finite.
PRIOR_COUNT = 0.125
#: The prior chance that a sample is odd in a gene, and the residual from which that is considered.
ODD_CHANCE, ODD_RESIDUAL = 0.003, 2.5
#: Among many samples, a mild outlier moves nothing. So the limit rises until a gene has so many suspects by chance.
CHANCE_SUSPECTS = 0.25
#: All genes share the same few samples, so the dispersions that they show are jointly off by about this (natural log).
SHARED_ERROR = 0.5
#: Of the true log changes.
CHANGE_VARIANCES = np.geomspace(1e-3, 16, 8)
#: The correction for ambient RNA has a standard error of this share of itself.
AMBIENT_ERROR = 0.5


class _Tests(NamedTuple):
    """Dispersions × genes."""

    log_likelihood: np.ndarray
    z: np.ndarray
    change: np.ndarray
    variance: np.ndarray


def compare_samples(
    totals: np.ndarray, between_cells: np.ndarray, design: Design, ambient: np.ndarray | None = None
) -> Changes:
    """`totals` is samples × genes, and every gene must have a count.

    `between_cells` is each gene's variance over its mean. `ambient` is the factor by which ambient RNA raises a total.
    """
    order = np.argsort(totals.sum(axis=0), kind="stable")
    totals = totals.take(order, axis=1)
    size = size_factors(totals)
    counts = (totals / between_cells[order] + PRIOR_COUNT * size).astype(np.float32)
    exposure = np.broadcast_to(size, counts.shape) if ambient is None else size * ambient.take(order, axis=1)
    data = Totals(counts, exposure.astype(np.float32), design)
    regression = data.regression()
    learned = learn_variances(data, regression)
    shift = _commonest_change(data, learned.variances)
    data = replace(data, exposure=data.exposure * np.exp(shift * design.fixed[:, -1:], dtype=np.float32))
    correction = np.linalg.pinv(design.fixed)[-1] @ np.log(exposure / size)
    doubt = (AMBIENT_ERROR * (correction - np.median(correction))).astype(np.float32) ** 2
    found = np.empty((3, len(order)))
    found[:, order] = _averaged_tests(data, learned, doubt)
    pvalue, change, error = found
    return Changes(-np.sign(change) * special.ndtri(pvalue / 2), change, error, pvalue)


def shrunk(found: Changes) -> np.ndarray:
    """The posterior means of the changes, under a mixture of normal priors that is learned from all genes."""
    return found.change * trusted_share(found.change, found.standard_error**2, CHANGE_VARIANCES)


def _commonest_change(data: Totals, variances: Variances) -> float:
    """The mode of the abundant genes' changes, which is taken for none. Their mean would follow a large response."""
    genes = typical_genes(data.counts.sum(axis=0))
    fit = data.regression(genes).fit(variances.of_genes(genes))
    mode = np.median(fit.change)
    for _ in range(20):
        weights = likelihoods(-((fit.change - mode) ** 2) / (2 * fit.variance)) / fit.variance
        mode = weights @ fit.change / weights.sum()
    return float(mode)


def _averaged_tests(data: Totals, learned: Learned, doubt: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each gene's p-value, change and standard error."""
    regression = data.regression()
    n_genes, grid = regression.n_genes, _grid(len(data.counts))
    genes, samples = _suspects(regression, learned.usual)
    plain = _tests(regression, learned.variances, doubt, grid)
    with_odd = _tests(data.regression(genes, samples), learned.usual.of_genes(genes), doubt[genes], grid)

    odd_likelihood = with_odd.log_likelihood + np.float32(np.log(ODD_CHANCE)) + learned.surprise[genes]
    largest = plain.log_likelihood.max(axis=0)
    blur = np.exp(-((grid[:, None] - grid) ** 2) / (2 * SHARED_ERROR**2), dtype=np.float32)
    likelihood = likelihoods(plain.log_likelihood, largest)
    prior = (blur / blur.sum(axis=0)) @ learned_priors(likelihood)

    log_odds = odd_likelihood.max(axis=0) - largest[genes]
    odd_weights = likelihoods(odd_likelihood) * prior[:, genes]
    sums = _weighted_sums(plain, likelihood * prior)
    odd_sums = _weighted_sums(with_odd, odd_weights) * np.exp(log_odds.astype(float).clip(max=600))
    total, pvalue, change, square = sums + [np.bincount(genes, row, n_genes) for row in odd_sums]
    change /= total
    return (pvalue / total).clip(1e-300, 1), change, np.sqrt(square / total - change**2)


def _grid(n_samples: int) -> np.ndarray:
    """Logarithms of dispersions, in steps no wider than the posterior that so many samples give."""
    low, high = np.log(DISPERSIONS[[0, -1]])
    return np.linspace(low, high, int((high - low) / min(2 / np.sqrt(n_samples), 0.5)) + 1)


def _suspects(regression: Regression, usual: Variances) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of a gene and a sample that may be odd in it: its highest and its lowest, if they stand out."""
    residuals = regression.residuals(usual)[0]
    limit = max(ODD_RESIDUAL, -special.ndtri(CHANCE_SUSPECTS / 2 / len(residuals)))
    high = np.flatnonzero(residuals.max(axis=0) > limit)
    low = np.flatnonzero(residuals.min(axis=0) < -limit)
    return np.r_[high, low], np.r_[residuals[:, high].argmax(axis=0), residuals[:, low].argmin(axis=0)]


def _tests(regression: Regression, variances: Variances, doubt: np.ndarray, grid: np.ndarray) -> _Tests:
    """Fit at a few dispersions, and interpolate to the `grid` what is smooth in their logarithm."""
    full = along_dispersions(regression, variances)
    null = along_dispersions(regression, variances, without_change=True)
    spline = CubicSpline(np.log(DISPERSIONS), np.eye(len(DISPERSIONS)))(grid).astype(np.float32)
    deviance = np.exp(spline @ np.log(full.deviance.clip(0) + np.float32(0.1)))
    z = spline @ np.sqrt((null.deviance - full.deviance).clip(0) * full.variance / (full.variance + doubt))
    variance = np.exp(spline @ np.log(full.variance + doubt))
    return _Tests(-(deviance + spline @ full.log_determinant) / 2, z, spline @ full.change, variance)


def _weighted_sums(tests: _Tests, weights: np.ndarray) -> np.ndarray:
    """Per gene, over the dispersions: of one, of the p-value, and of the change's first and second moments."""
    pvalues = special.erfc(np.abs(tests.z) / np.sqrt(2))
    terms = weights, weights * pvalues, weights * tests.change, weights * (tests.change**2 + tests.variance)
    return np.array([term.sum(axis=0) for term in terms], float)
