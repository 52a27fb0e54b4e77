"""Genes of the soup that come from cells which burst, and are not in the data.

Such a gene rises with the dose of ambient RNA by the same amount in every cell type, whereas a response is in
proportion to each type's own level. Both explanations are weighed for each gene, under a prior that is learned from all
genes. The samples' rates are taken to be normal, so that the likelihoods need only a few sums.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import special

from ..._numerics.sparse import membership
from .priors import learned_priors, likelihoods, posteriors

#: A foreign gene's possible levels in the soup, as shares of that which would explain all its counts in some type.
LEVELS = np.array([0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 1, 1.2], np.float32)
#: The variances of a response over the squared rate: of a part that all types share, and of each type's. None is first.
RESPONSE_VARIANCES = list(product([0, 0.1, 1], [0, 0.1, 1]))
#: A gene is taken for foreign at less than even odds, since to miss one makes a false response.
PLAUSIBLE = 0.4
#: Added to the learned share of foreign genes, most of which are too weak to show in it.
LEAST_FOREIGN = 0.01
#: The dispersion between samples is at least this.
LEAST_DISPERSION = 0.01


class Quadratic(NamedTuple):
    """Per gene, a log-likelihood of its level x in the soup: constant + slope × x - curvature × x² / 2."""

    constant: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray

    def at(self, levels: np.ndarray) -> np.ndarray:
        return self.constant + levels * (self.slope - levels * self.curvature / 2)


class Contrast(NamedTuple):
    """One arm less the reference, as types × genes."""

    difference: np.ndarray  # of the rates
    dose: np.ndarray  # its difference
    rate: np.ndarray  # the mean of both arms
    noise: np.ndarray  # the variance of the difference
    between_donors: np.ndarray  # per gene: the relative variance that all types share, since their donors are the same

    def likelihood(self, shared: float, of_each: float) -> np.ndarray:
        """The terms of a `Quadratic`. The covariance is a diagonal plus rank one, so Sherman and Morrison invert it."""
        precision = 1 / (self.noise + of_each * self.rate**2)
        common = self.rate * np.sqrt(shared + self.between_donors)
        gain = 1 + (precision * common**2).sum(axis=0)

        def inner(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            along = (precision * common * left).sum(axis=0) * (precision * common * right).sum(axis=0)
            return (precision * left * right).sum(axis=0) - along / gain

        log_determinant = np.log(gain) - np.log(precision).sum(axis=0)
        constant = -(inner(self.difference, self.difference) + log_determinant) / 2
        return np.array([constant, inner(self.difference, self.dose), inner(self.dose, self.dose)])


def foreign_soup(totals: np.ndarray, kind: np.ndarray, arm: np.ndarray, dose: np.ndarray) -> np.ndarray:
    """Per gene: how much larger a share it has in the soup than in the tissue. `dose` is each row's ambient share."""
    genes = np.flatnonzero(totals.any(axis=0))
    depth = totals.sum(axis=1)
    counts = totals.take(genes, axis=1)
    within, contrasts = _contrasts(counts, depth, kind, arm, dose)
    ceiling = ((membership(kind) @ counts + 1) / np.bincount(kind, dose * depth)[:, None]).min(axis=0)
    in_tissue = counts.sum(axis=0) / depth.sum()
    levels = LEVELS[:, None] * (ceiling - in_tissue).clip(0).astype(np.float32)

    options = [
        Quadratic(*sum((contrast.likelihood(*variances) for contrast in contrasts), within))
        for variances in RESPONSE_VARIANCES
    ]
    if_usual = np.array([option.constant for option in options])
    at_levels = np.array([option.at(levels) for option in options])
    if_foreign = special.logsumexp(at_levels, axis=1) - np.log(len(LEVELS))
    likelihood = likelihoods(np.vstack([if_usual, if_foreign]))
    prior = learned_priors(likelihood, len(genes))
    prior[len(options)] += LEAST_FOREIGN
    usual, foreign = np.split(posteriors(likelihood, prior), 2)

    # Only a gene that differs can be called, so the rival explanation is a response, and not that nothing happened.
    chance = foreign.sum(axis=0) / (foreign.sum(axis=0) + usual[1:].sum(axis=0))
    level = (foreign * (special.softmax(at_levels, axis=1) * levels).sum(axis=1)).sum(axis=0) / foreign.sum(axis=0)
    found = np.zeros(totals.shape[1], np.float32)
    found[genes] = np.where(chance > PLAUSIBLE, level, 0)
    return found


def _contrasts(
    counts: np.ndarray, depth: np.ndarray, kind: np.ndarray, arm: np.ndarray, dose: np.ndarray
) -> tuple[np.ndarray, list[Contrast]]:
    """The terms of a `Quadratic` from the samples within each type and arm, and each arm's contrast with the first."""
    (kind_of, arm_of), group = np.unique([kind, arm], axis=1, return_inverse=True)
    group = group.ravel()
    summing, depth, dose = membership(group), depth[:, None], dose[:, None].astype(np.float32)
    mean = (summing @ counts + np.float32(0.5)) / (summing @ depth)
    # What the tissue's own soup explains is taken away.
    rates = counts / depth - dose * (counts.sum(axis=0) / depth.sum() - mean[group])
    counting, squares = mean[group] / depth, mean[group] ** 2

    dispersion = np.full(counts.shape[1], LEAST_DISPERSION, np.float32)
    freedom = max(len(group) - len(kind_of) - 1, 1)
    for _ in range(3):  # until the weighted residuals are as many as their degrees of freedom
        weights = 1 / (counting + dispersion * squares)
        total = summing @ weights
        mean_rate, mean_dose = summing @ (weights * rates) / total, summing @ (weights * dose) / total
        residuals, spread = rates - mean_rate[group], dose - mean_dose[group]
        slope, curvature = (weights * spread * residuals).sum(axis=0), (weights * spread**2).sum(axis=0)
        scatter = (weights * residuals**2).sum(axis=0) - slope.clip(0) ** 2 / (curvature + 1e-20)
        step = (scatter - freedom) / np.maximum((weights * squares).sum(axis=0), 1)
        dispersion = np.maximum(dispersion + step, LEAST_DISPERSION)

    contrasts, n_samples = [], np.bincount(group)
    for each in np.unique(arm_of)[1:]:
        sides = np.flatnonzero(arm_of == each), np.flatnonzero(arm_of == arm_of.min())
        _, here, there = np.intersect1d(kind_of[sides[0]], kind_of[sides[1]], return_indices=True)
        tested, reference = sides[0][here], sides[1][there]
        if len(tested):
            contrasts.append(
                Contrast(
                    difference=mean_rate[tested] - mean_rate[reference],
                    dose=mean_dose[tested] - mean_dose[reference],
                    rate=(mean[tested] + mean[reference]) / 2,
                    noise=1 / total[tested] + 1 / total[reference],
                    between_donors=dispersion
                    * np.float32(np.mean(1 / n_samples[tested] + 1 / n_samples[reference]) / 2),
                )
            )
    return np.array([np.zeros_like(slope), slope, curvature]), contrasts
