"""The chance that a cell shows a gene at another depth.

A deeper cell is thinned, which is exact. In a shallower one, the rate behind a zero is unknown, and its mean follows
the model. Its distribution is calibrated as by Good and Turing: the rates behind the zeros sum to the number of ones,
their squares to twice the number of twos, and their cubes to six times the number of threes. Higher counts, whose
outliers inflate the model's dispersion, say little about the zeros.

The distribution is a mixture of two with the same mean and variance: a gamma distribution, and a switch that is either
off or at one rate. Deeper sequencing keeps finding cells of the first kind, and soon has found all of the second.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from .._factors.molecules import AMBIENT_ERROR
from .._factors.shrinkage import posterior
from .._jit import kernel
from .donors import TAILS, Z

#: The options for a gene's spread: each scale of the distribution, as a multiple of the model's, with each weight of
#: the switch. A negative weight stands for a tail that is heavier than the gamma distribution's.
SCALE_RATIOS, SWITCHING = (
    grid.reshape(-1, 1) for grid in np.meshgrid(np.geomspace(1 / 16, 16, 49), np.linspace(-0.5, 1, 7))
)
#: The prior chance that a gene is unlike the usual ones, so that all of those options are equally likely.
UNUSUAL = 0.1
#: Options for the variance of the factor by which the model is off in some cells, all equally likely.
FACTOR_VARIANCES = np.geomspace(0.004, 4, 6)


class Spread(NamedTuple):
    """How the rates behind a gene's zeros differ."""

    scale_ratio: np.ndarray  # to the model's scale
    switching: np.ndarray  # the weight of the switch in the mixture


class Tally(NamedTuple):
    """Groups × genes: sums over the cells. The mean rate behind a zero is m, and its variance is m × s."""

    ones: np.ndarray  # the cells with so many molecules, less those that ambient RNA accounts for
    twos: np.ndarray
    threes: np.ndarray
    ambient_ones: np.ndarray
    m: np.ndarray
    mm: np.ndarray
    ms: np.ndarray
    mmm: np.ndarray
    mms: np.ndarray
    mss: np.ndarray

    def pooled(self) -> Tally:
        return Tally(*(sums.sum(axis=0, keepdims=True) for sums in self))

    def factor(self, prior_mean: np.ndarray | float = 1.0) -> np.ndarray:
        """By which the rates behind the zeros are to be multiplied: its posterior mean, under gamma priors."""
        shape, weight = 1 / FACTOR_VARIANCES[:, None], self._weight(prior_mean)
        ones = (weight * self.ones.clip(0)).ravel() + shape
        missed = (weight * self.m * prior_mean).ravel() + shape
        fits = special.gammaln(ones) - special.gammaln(shape) + shape * np.log(shape) - ones * np.log(missed)
        ratio = (posterior(fits, np.ones(len(shape))) * ones / missed).sum(axis=0)
        return prior_mean * ratio.reshape(self.ones.shape)

    def factor_limits(self) -> np.ndarray:
        """2 × groups × genes: Jeffreys' interval for that factor, which holds however wrong the model is."""
        all_ones = np.maximum(self.ones + self.ambient_ones, 0)
        errors = special.gammaincinv(all_ones + 0.5, TAILS[:, None, None]) - all_ones
        errors = np.sign(errors) * np.hypot(errors, Z * AMBIENT_ERROR * self.ambient_ones)
        return np.maximum(self.ones.clip(0) + errors, 0) / (self.m + 1e-20)

    def calibrated(self, factor: np.ndarray) -> Tally:
        """With the rates behind the zeros multiplied by `factor`, and every sum by its weight as evidence."""
        powers, weight = {"m": 1, "ms": 1, "mss": 1, "mm": 2, "mms": 2, "mmm": 3}, self._weight(factor)
        return Tally(*(weight * factor ** powers.get(name, 0) * sums for name, sums in self._asdict().items()))

    def spread_likelihoods(self, group: int) -> np.ndarray:
        """Options × genes, for a calibrated tally: the log-likelihood of a group's ratio of ones, twos and threes."""
        ones, twos, threes, _, m, mm, ms, mmm, mms, mss = (sums[group] for sums in self)
        squares = mm + SCALE_RATIOS * ms
        cubes = mmm + (3 - SWITCHING) * SCALE_RATIOS * mms + (2 - SWITCHING) * SCALE_RATIOS**2 * mss
        expected = np.array(np.broadcast_arrays(m, squares / 2, cubes / 6)) + 1e-30
        observed = np.array([ones, twos, threes]).clip(0)
        return (observed[:, None] * np.log(expected / expected.sum(axis=0))).sum(axis=0)

    def _weight(self, factor: np.ndarray | float) -> np.ndarray:
        """What the counts are worth as evidence: the share of their variance that does not come from ambient RNA."""
        own = np.maximum(self.ones, factor * self.m) + 1e-30
        return own / (own + self.ambient_ones + (AMBIENT_ERROR * self.ambient_ones) ** 2)


def estimated_spread(tally: Tally, usual_prior: np.ndarray) -> Spread:
    """Per gene, from a calibrated tally: the posterior mean, under a prior that is learned from the usual genes."""
    prior = (1 - UNUSUAL) * usual_prior + UNUSUAL / len(usual_prior)
    weights = posterior(tally.pooled().spread_likelihoods(0), prior)
    return Spread(np.exp((weights * np.log(SCALE_RATIOS)).sum(axis=0)), (weights * SWITCHING).sum(axis=0))


def spread_limits(tally: Tally) -> Spread:
    """Each is 2 × groups × genes, from a calibrated tally.

    They are to hold for any gene and group. So they owe nothing to the usual genes, and a group is taken to be as
    likely to have a spread of its own as to share the gene's.
    """
    flat = np.full(len(SCALE_RATIOS), 1 / len(SCALE_RATIOS))
    log_prior = np.log(posterior(tally.pooled().spread_likelihoods(0), flat) + flat[:, None])
    ratios, switching = [], []
    for group in range(len(tally.ones)):
        weights = posterior(tally.spread_likelihoods(group) + log_prior, flat)
        ratios.append(np.exp(_limits(np.log(SCALE_RATIOS), weights)))
        switching.append(_limits(SWITCHING, weights).clip(SWITCHING.min(), 1))
    return Spread(np.stack(ratios, axis=1), np.stack(switching, axis=1))


def _limits(options: np.ndarray, weights: np.ndarray) -> np.ndarray:
    mean = (weights * options).sum(axis=0)
    deviation = np.sqrt((weights * (options - mean) ** 2).sum(axis=0))
    return np.array([mean - Z * deviation, mean + Z * deviation])


@dataclass(frozen=True)
class Block:
    """Some cells × some genes."""

    counts: np.ndarray  # whole numbers
    missed: np.ndarray  # the mean of the rate at the cell's own depth, given that none of its molecules was seen
    scale: np.ndarray  # that rate's variance over its mean
    ambient: np.ndarray  # the expected molecules that do not count as the gene's
    own_depth: np.ndarray

    @classmethod
    def of(
        cls, counts: np.ndarray, expected: np.ndarray, ambient: np.ndarray, dispersion: np.ndarray, depth: np.ndarray
    ) -> Block:
        whole = np.maximum(np.rint(counts), counts > 0)
        scale = np.maximum(dispersion / (1 + dispersion), 1e-3)
        return cls(whole, expected / (1 + dispersion), scale, ambient, depth)

    def terms(self) -> list[np.ndarray]:
        """Each cell's part in a `Tally`."""
        zero, one, two, three = ((self.counts == count).astype(np.float32) for count in range(4))
        m, s, a = self.missed, self.scale, self.ambient
        m = m * zero
        # Ambient molecules add a Poisson count, which these alternating sums take away again.
        ones = one - a * zero
        twos = two - a * (one - a / 2 * zero)
        threes = three - a * (two - a / 2 * (one - a / 3 * zero))
        return [ones, twos, threes, a * zero, m, m * m, m * s, m * m * m, m * m * s, m * s * s]

    def chances(self, depth: np.ndarray, factor: np.ndarray, spread: Spread) -> np.ndarray:
        """Of at least one molecule that is not ambient, among `depth` of each cell."""
        missed = (self.missed * factor).astype(np.float32) + np.float32(1e-30)
        scale = (self.scale * spread.scale_ratio).astype(np.float32)
        further = np.maximum(depth / self.own_depth - 1, 0).astype(np.float32)[:, None]
        if_gamma = -np.expm1(-missed * np.log1p(further * scale) / scale)
        rate_when_on = missed + scale
        if_switch = -np.expm1(-further * rate_when_on) * missed / rate_when_on
        chances = np.minimum(if_gamma + spread.switching.astype(np.float32) * (if_switch - if_gamma), 1)
        _set_detected(chances, self.counts, missed, scale, self.ambient, self.own_depth, depth)
        return chances


@kernel
def _set_detected(
    chances: np.ndarray,
    counts: np.ndarray,
    missed: np.ndarray,
    scale: np.ndarray,
    ambient: np.ndarray,
    own_depth: np.ndarray,
    depth: np.ndarray,
) -> None:
    """Replace the chances of the non-zero counts, which hold those of a zero."""
    for cell in range(counts.shape[0]):
        total, left_out = own_depth[cell], own_depth[cell] - depth[cell]
        for gene in range(counts.shape[1]):
            count, stray = int(counts[cell, gene]), np.float64(ambient[cell, gene])
            if count == 0:
                continue
            # For each number of the cell's own molecules: its odds, and the chance that thinning leaves none of them.
            odds = all_odds = none_left = 1.0
            unseen = 1.0 - chances[cell, gene]
            for own in range(count):
                strays = count - own
                fewer_strays = strays * (1 + stray * AMBIENT_ERROR**2) / (1 + (strays - 1) * AMBIENT_ERROR**2)
                odds *= fewer_strays / (stray + 1e-60) * (missed[cell, gene] + own * scale[cell, gene]) / (own + 1)
                none_left *= max(left_out - own, 0.0) / max(total - own, 1e-9)
                all_odds += odds
                unseen = (unseen + odds * none_left) / all_odds
                odds, all_odds = odds / all_odds, 1.0
                if unseen < 1e-9 and none_left < 1e-9:
                    break
            chances[cell, gene] = 1 - unseen
