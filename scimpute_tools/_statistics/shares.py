"""From the cells' chances of detection to the share of a group, with its interval."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy import special

from .._numerics.sparse import membership
from .detection import Spread, Tally, estimated_spread, spread_limits
from .donors import TAILS, Z, donor_weights, widened


@dataclass(frozen=True)
class Strata:
    """A stratum is the cells of one donor in one group. Without donors, each group is one stratum."""

    of_cell: np.ndarray
    group: np.ndarray  # per stratum

    @classmethod
    def of(cls, group: np.ndarray, donor: np.ndarray) -> Strata:
        """From each cell's codes. The cells without a donor, whose code is -1, count as one more."""
        n_codes = donor.max() + 2
        found, of_cell = np.unique(group.astype(np.int64) * n_codes + donor + 1, return_inverse=True)
        return cls(of_cell, found // n_codes)

    @cached_property
    def n_cells(self) -> np.ndarray:
        return np.bincount(self.of_cell)

    @cached_property
    def n_donors(self) -> np.ndarray:
        """Per group."""
        return np.bincount(self.group)

    @cached_property
    def weights(self) -> np.ndarray:
        """Per stratum. They sum to one in each group."""
        weights = donor_weights(self.n_cells)
        return weights / np.bincount(self.group, weights)[self.group]

    @cached_property
    def effective_cells(self) -> np.ndarray:
        """Per group: as many independent cells of equal weight would give as sure a mean."""
        return 1 / np.bincount(self.group, self.weights**2 / self.n_cells)

    def summed(self, values: np.ndarray) -> np.ndarray:
        """From strata × genes to groups × genes."""
        return membership(self.group) @ values

    def merged(self, tally: Tally) -> Tally:
        """From strata to groups, in which no donor outweighs the others."""
        evidence = (self.weights / self.n_cells * self.effective_cells[self.group])[:, None]
        return Tally(*(self.summed(evidence * sums) for sums in tally))

    def averaging(self) -> sp.csr_matrix:
        """Groups × cells. A product with it gives each group's mean over its donors."""
        weights, cells = (self.weights / self.n_cells)[self.of_cell], np.arange(len(self.of_cell))
        return sp.csr_matrix((weights, (self.group[self.of_cell], cells)))


@dataclass(frozen=True)
class Calibration:
    """What the counts of some strata say of the rates behind their zeros."""

    strata: Strata
    factors: np.ndarray  # 3 × strata × genes: the estimate, and what the limits of its group's factor make of it
    shrinkage: np.ndarray  # strata × genes: from that estimate to the factor that the stratum's counts alone give
    spread: Spread
    spread_limits: Spread
    correlation: np.ndarray  # groups × genes: of the errors from the factor and the scale, which both rest on the ones

    @classmethod
    def of(cls, tally: Tally, strata: Strata, usual_prior: np.ndarray) -> Calibration:
        """A group's factor leans on that of all cells, and a donor's on that of the group."""
        by_group = strata.merged(tally)
        of_group = by_group.factor(by_group.pooled().factor())[strata.group]
        factor = np.where(strata.n_donors[strata.group, None] > 1, tally.factor(of_group), of_group)
        limits = by_group.factor_limits()[:, strata.group] * factor / of_group
        calibrated = strata.merged(tally.calibrated(factor))
        spread = estimated_spread(calibrated, usual_prior)
        shrinkage = tally.ones / (tally.m + 1e-20) - factor
        ones, twos = calibrated.ones.clip(0), calibrated.twos.clip(0)
        correlation = np.sqrt(twos / (ones + twos + 1e-30))
        return cls(strata, np.array([factor, *limits]), shrinkage, spread, spread_limits(calibrated), correlation)

    def options(self, cells: slice, counts: np.ndarray) -> list[tuple[np.ndarray, Spread]]:
        """The factor and spread of these cells: as estimated, and then with each limit in turn."""
        stratum = self.strata.of_cell[cells]
        factors = self.factors[:, stratum]
        # A lack of ones does not make higher counts ambient: a gene that is high in every cell has no ones either.
        factors[1] = np.where(counts > 1, factors[0], factors[1])
        ratios, switching = (limits[:, self.strata.group[stratum]] for limits in self.spread_limits)
        return [
            *((factor, self.spread) for factor in factors),
            *((factors[0], self.spread._replace(scale_ratio=limit)) for limit in ratios),
            *((factors[0], self.spread._replace(switching=limit)) for limit in switching),
        ]


def share_terms(chances: list[np.ndarray], together: bool) -> list[np.ndarray]:
    """Each cell's variance, and its `chances` under each of `Calibration.options`.

    With `together`, a chance is that of all genes, which are independent given the model. A limit is still one gene's.
    """
    if together:
        logs = np.log(chances[0].astype(np.float64).clip(1e-30))
        of_other_genes = np.exp(logs.sum(axis=1, keepdims=True) - logs)
        chances = [of_gene * of_other_genes for of_gene in chances]
    return [chances[0] * (1 - chances[0]), *chances]


def share_intervals(sums: np.ndarray, calibration: Calibration, together: bool) -> np.ndarray:
    """3 × groups × genes: the share and its limits, from each stratum's sums of `share_terms`.

    The errors from each source are added in squares.
    """
    strata, factors = calibration.strata, calibration.factors
    weights, n_cells = strata.weights[:, None], strata.n_cells[:, None]
    variance, of_donors, *at_limits = sums / n_cells
    shifts = np.array([strata.summed(weights * (at_limit - of_donors)) for at_limit in at_limits])
    squares = np.array([shifts.clip(None, 0), shifts.clip(0)]) ** 2
    from_factor, from_spread = squares[:, :2].sum(axis=1), squares[:, 2:].sum(axis=1)
    from_spread += 2 * calibration.correlation * np.sqrt(from_factor * squares[:, 2:4].sum(axis=1))
    # Donors look more alike than they are when each leans on the group, so that is undone to first order.
    slope = (at_limits[1] - at_limits[0]) / np.maximum(factors[2] - factors[1], 1e-30)
    undone = slope * calibration.shrinkage
    if together:
        variance, of_donors = variance[:, :1], of_donors[:, :1]
        from_factor, from_spread, undone = (part.sum(-1, keepdims=True) for part in (from_factor, from_spread, undone))
    share = strata.summed(weights * of_donors)
    from_molecules = Z**2 * strata.summed(weights**2 * variance / n_cells).clip(0)
    from_donors = (_limits_for_other_donors(share, of_donors + undone, strata) - share) ** 2
    # The donors' shares differ by the luck of their counts too, so that must not be added again.
    has_donors = strata.n_donors[:, None] > 1
    from_counts = np.where(has_donors, np.maximum(from_donors, from_factor), from_molecules + from_factor)
    below, above = np.sqrt(from_counts + from_spread)
    return np.array([share, share - below, share + above]).clip(0, 1)


def _limits_for_other_donors(share: np.ndarray, of_donors: np.ndarray, strata: Strata) -> np.ndarray:
    """2 × groups × genes: the interval of Korn and Graubard for a share in a survey of clusters.

    It is the binomial interval for as many independent cells as would give the variance that the donors show.
    """
    weights, share = strata.weights[:, None], share.clip(1e-12, 1 - 1e-12)
    # A donor draws the mean towards itself, so its deviation is too small by a factor that its weight gives.
    squares = (of_donors - strata.summed(weights * of_donors)[strata.group]) ** 2 / np.maximum(1 - weights, 1e-9)
    variance = widened(strata.summed(weights**2 * squares), 1 / strata.summed(weights**2))
    n_cells = 1 / np.maximum(variance / (share * (1 - share)), 1 / strata.effective_cells[:, None])
    positive, negative = n_cells * share, n_cells * (1 - share)
    return np.array(
        [special.betaincinv(positive, negative + 1, TAILS[0]), special.betaincinv(positive + 1, negative, TAILS[1])]
    )
