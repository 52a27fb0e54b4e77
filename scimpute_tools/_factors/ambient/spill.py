"""How much each source has spilled into each run's soup, from the floors of a few hundred markers.

A run's soup is a weighted sum of its sources, which are its kinds of cells. A weight is the product of a common
factor and of factors for the source, for the run and for the two together. Each has a gamma prior around 1, so that
a small run, or a kind without sharp markers, borrows from the others. They are fitted in turns, as in EM.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .floors import DOSE_ERROR, GENE_ERROR, purity

#: The shapes of the priors: sources and runs differ about twofold, and states' doses by about a third.
SOURCE_SHAPE, RUN_SHAPE, PAIR_SHAPE, STATE_SHAPE = 2.0, 2.0, 4.0, 10.0
#: Markers of one kind err together, so however many there are, they count at most this many times the prior.
MOST_EVIDENCE = 8
#: The most ambient molecules of one source, for each molecule that its cells hold.
MAX_WEIGHT = 0.6
N_ROUNDS = 15


@dataclass(frozen=True)
class FloorCounts:
    """The chosen markers' floors. The cells are in two halves, and each half has chosen the floors of the other."""

    on_floor: np.ndarray  # halves × states × genes
    by_run: np.ndarray  # runs × genes: the molecules on the floors
    by_state: np.ndarray  # states × genes: the same
    exposure: np.ndarray  # halves × runs × states: the cells' doses, up to a factor for each run and each state
    sources: np.ndarray  # runs × sources × genes: their molecules


@dataclass(frozen=True)
class Spill:
    common: float
    of_source: np.ndarray
    of_run: np.ndarray
    of_pair: np.ndarray  # runs × sources
    of_state: np.ndarray  # a state's dose over the usual one for its cells' sizes

    @classmethod
    def even(cls, n_runs: int, n_sources: int, n_states: int) -> Spill:
        return cls(1.0, np.ones(n_sources), np.ones(n_runs), np.ones((n_runs, n_sources)), np.ones(n_states))

    @property
    def weights(self) -> np.ndarray:
        """Runs × sources: the ambient molecules for each molecule of the source."""
        return np.minimum(self.common * self.of_source * self.of_run[:, None] * self.of_pair, MAX_WEIGHT)

    def doses(self, exposure: np.ndarray) -> np.ndarray:
        """Halves × runs × states: the share of its run's soup that each stratum holds."""
        doses = exposure * self.of_state
        return doses / (doses.sum(axis=(0, 2))[:, None] + 1e-9)


def fit_spill(floors: FloorCounts, spill: Spill) -> tuple[Spill, np.ndarray]:
    """Improves `spill`. Also returns each gene's weight, which is low if it is truly a little on everywhere."""
    observed = floors.by_run.sum(axis=0)
    for _ in range(N_ROUNDS):
        doses = spill.doses(floors.exposure)
        soup = np.einsum("rk,rkg->rg", spill.weights, floors.sources) + 1e-9
        share_on_floor = (doses @ floors.on_floor).sum(axis=0)
        expected = (share_on_floor * soup).sum(axis=0)
        is_pure = purity(observed, expected)
        # Each gene deviates from the soup in its own way, which limits what its molecules can say about the sources.
        gene_weights = is_pure / (1 + GENE_ERROR**2 * expected)
        common, of_source = _source_factors(floors, spill, soup, share_on_floor, gene_weights)
        # That deviation is the same in all runs and states, which can therefore be compared by all molecules.
        enrichment = (observed + GENE_ERROR**-2) / (expected + GENE_ERROR**-2)
        of_run, of_pair = _run_factors(floors, spill, soup, share_on_floor * enrichment, is_pure)
        by_state = ((doses.swapaxes(1, 2) @ soup) * floors.on_floor).sum(axis=0) * enrichment
        of_state = _state_factors(floors.by_state, by_state, spill.of_state, is_pure)
        spill = Spill(common, of_source, of_run, of_pair, of_state)
    return spill, gene_weights


def _attributed(
    floors: FloorCounts, spill: Spill, soup: np.ndarray, share_on_floor: np.ndarray, gene_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Runs × sources: the molecules on the floors that fall to each source, and those that `spill` expects of it."""
    observed = np.einsum("rg,rkg->rk", gene_weights * floors.by_run / soup, floors.sources)
    expected = np.einsum("rg,rkg->rk", gene_weights * share_on_floor, floors.sources)
    return observed * spill.weights, expected * spill.weights


def _source_factors(
    floors: FloorCounts, spill: Spill, soup: np.ndarray, share_on_floor: np.ndarray, gene_weights: np.ndarray
) -> tuple[float, np.ndarray]:
    observed, expected = (own.sum(axis=0) for own in _attributed(floors, spill, soup, share_on_floor, gene_weights))
    expected = expected / spill.of_source
    factors = _posterior_mean(observed, expected, SOURCE_SHAPE)
    certainty = expected / (expected + SOURCE_SHAPE) + 1e-9
    middle = np.exp(np.average(np.log(factors), weights=certainty))
    return float(spill.common * middle), factors / middle


def _run_factors(
    floors: FloorCounts, spill: Spill, soup: np.ndarray, share_on_floor: np.ndarray, is_pure: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    gene_weights = is_pure / (1 + DOSE_ERROR**2 * share_on_floor * soup)
    observed, expected = _attributed(floors, spill, soup, share_on_floor, gene_weights)
    expected = expected / spill.of_pair / spill.of_run[:, None]
    of_run = _centred((observed.sum(axis=1) + RUN_SHAPE) / (expected.sum(axis=1) + RUN_SHAPE))
    return of_run, _centred((observed + PAIR_SHAPE) / (expected * of_run[:, None] + PAIR_SHAPE))


def _state_factors(observed: np.ndarray, expected: np.ndarray, earlier: np.ndarray, is_pure: np.ndarray) -> np.ndarray:
    weights = is_pure / (1 + DOSE_ERROR**2 * expected)
    totals = (weights * observed).sum(axis=1)
    return _centred(_posterior_mean(totals, (weights * expected).sum(axis=1) / earlier, STATE_SHAPE))


def _posterior_mean(observed: np.ndarray, expected: np.ndarray, shape: float) -> np.ndarray:
    """Of a Poisson count over its expectation, under a gamma prior of mean one."""
    discount = 1 / (1 + observed / (MOST_EVIDENCE * shape))
    return (observed * discount + shape) / (expected * discount + shape)


def _centred(factors: np.ndarray) -> np.ndarray:
    """With a geometric mean of one along the first axis."""
    return factors / np.exp(np.log(factors).mean(axis=0))
