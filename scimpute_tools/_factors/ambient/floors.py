"""Floors: a marker's level in the cells that lack it. Soup gives it the same floor in all of them, however unlike.

Arrays are states × genes, where a state is a few dozen similar cells or more. `scale` is what each state would hold
if the gene were ambient alone, up to one factor for each gene.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..._jit import kernel

#: The relative error of a state's dose.
DOSE_ERROR = 0.2
#: The standard deviation of a gene's log share in the soup, around what the cells' profiles foretell.
GENE_ERROR = 0.25
#: A marker is this many times above its floor somewhere, and lies on its floor in this share of the cells.
SHARP, WIDE = 12, 0.4
#: By which a floor exceeds the soup if the gene is truly a little on everywhere.
LEAKS = 2.0 ** np.arange(1, 7)


@dataclass(frozen=True)
class Floors:
    level: np.ndarray  # per gene, as a multiple of the scale
    on_floor: np.ndarray  # states × genes
    at_peak: np.ndarray  # states × genes: far above the floor
    width: np.ndarray  # per gene: the share of the cells that are on its floor
    height: np.ndarray  # per gene: how many times as high as its floor it gets

    @classmethod
    def of(cls, totals: np.ndarray, scale: np.ndarray, share_of_cells: np.ndarray) -> Floors:
        """Starts from the lowest states that hold three tenths of the scale, and takes in all that agree with them."""
        on_floor = _weight_below((totals + 0.5) / scale, scale) < 0.3 * scale.sum(axis=0)
        for _ in range(3):
            level = (sum_where(totals, on_floor) + 0.5) / (sum_where(scale, on_floor) + 1e-9)
            expected = scale * level
            on_floor = totals <= expected + 1 + 2 * deviation(expected)
        heights = totals / (expected + 1)
        return cls(level, on_floor, heights > SHARP / 2, share_of_cells @ on_floor, heights.max(axis=0))

    def with_foreign(self, is_foreign: np.ndarray) -> Floors:
        """Markers of cells that the data lack have no peak to be seen, and are surely off in the others."""
        return replace(self, height=np.where(is_foreign, np.inf, self.height))

    @property
    def is_marker(self) -> np.ndarray:
        return (self.width > WIDE) & (self.height > SHARP)

    @property
    def is_candidate(self) -> np.ndarray:
        """Also the markers of a type that makes up most of the cells, whose floors cannot be wide."""
        return (self.width > WIDE / 2) & (self.height > SHARP)


def sum_where(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Per gene, the sum over the states of the mask."""
    return (values * mask).sum(axis=0)


def _weight_below(keys: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each state and gene, the summed weight of the states whose key is lower."""
    return _sum_below(np.ascontiguousarray(keys, np.float32), np.ascontiguousarray(weights, np.float32))


@kernel
def _sum_below(keys: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # With so few states, comparing all pairs on vectors is faster than sorting.
    sums = np.zeros(keys.shape, np.float32)
    for state in range(len(keys)):
        total, own_keys = sums[state], keys[state]
        for other in range(len(keys)):
            other_keys, other_weights = keys[other], weights[other]
            for gene in range(len(total)):
                total[gene] += other_weights[gene] * np.float32(other_keys[gene] < own_keys[gene])
    return sums


def deviation(expected: np.ndarray) -> np.ndarray:
    """The standard deviation of a state's ambient count."""
    return np.sqrt(expected + (DOSE_ERROR * expected) ** 2)


def log_likelihood(observed: np.ndarray, expected: np.ndarray, error: float | np.ndarray) -> np.ndarray:
    """The negative binomial's, without the terms that do not depend on the mean. `error` is relative to that mean."""
    shape = 1 / error**2
    expected = expected + 1e-9
    return observed * np.log(expected / (expected + shape)) - shape * np.log1p(expected / shape)


def purity(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The chance that each floor is the `expected` soup and nothing else. Beforehand, it is a little above a half."""
    fits = log_likelihood(observed, np.outer([1, *LEAKS], expected), GENE_ERROR)
    likelihoods = np.exp(fits - fits.max(axis=0))
    pure = 0.6 * likelihoods[0]
    return pure / (pure + 0.4 * likelihoods[1:].mean(axis=0))


def deepest_floors(totals: np.ndarray, scale: np.ndarray, source: np.ndarray, n_genes: int) -> np.ndarray:
    """States × genes: where the `n_genes` sharpest markers of each kind of cell are clearly on their floors.

    Most markers are truly a little on everywhere, so only the sharpest tell how much of their kind is in the soup.
    `source` is the kind that holds most of each gene.
    """
    floors = Floors.of(totals, scale, np.zeros(len(totals)))
    expected = scale * floors.level
    is_clear = totals <= expected + 0.5 + deviation(expected)
    upper_limit = floors.level * (1 + 2 / np.sqrt(sum_where(totals, is_clear) + 0.5))
    is_chosen = np.zeros(len(source), bool)
    for kind in np.unique(source):
        markers = np.flatnonzero(source == kind)
        count = min(n_genes, -(-len(markers) // 3))
        is_chosen[markers[np.argsort(upper_limit[markers], kind="stable")[:count]]] = True
    return is_clear & is_chosen


def slope_of_floors(
    totals: np.ndarray, scale: np.ndarray, on_floor: np.ndarray, distances: np.ndarray, weights: np.ndarray
) -> float:
    """How many times as high floors are near the cells that express their genes as far from them.

    It is 1 for soup. The foot of a gradient along a continuum also looks like a floor, but it keeps falling.
    `distances` is states × states, and `weights` is per gene.
    """
    observed = totals * on_floor
    expected = scale * on_floor
    expected *= observed.sum(axis=0) / (expected.sum(axis=0) + 1e-9)
    is_near = _weight_below(distances @ (totals - observed), expected) + expected / 2 < expected.sum(axis=0) / 2
    near, far = (
        (weights @ sum_where(observed, side) + 1) / (weights @ sum_where(expected, side) + 1)
        for side in (is_near, ~is_near)
    )
    return float(near / far)
