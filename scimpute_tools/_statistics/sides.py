"""The two sides of each comparison of cells, a group and its reference, summed at one mix of samples.

Samples are weighted as in the test of Mantel and Haenszel. The weights are known before any gene is read, so the sums
take memory for each group and for each sample, and not for each pair of them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._jit import kernel
from .._numerics.sparse import membership
from .changes import Sums

#: A difference of two sums that is below this share of them is rounding.
ROUNDING = 1e-11


@dataclass(frozen=True)
class Strata:
    """A stratum is the cells of one group in one sample."""

    of_cell: np.ndarray
    group: np.ndarray  # per stratum; `n_groups` for the cells that are in no group to be tested
    sample: np.ndarray
    is_reference: np.ndarray  # for all groups but its own
    n_groups: int
    n_samples: int

    @classmethod
    def of(cls, group: np.ndarray, sample: np.ndarray, n_groups: int, n_samples: int, against_rest: bool) -> Strata:
        """From each cell's group and sample."""
        found, of_cell = np.unique(group * n_samples + sample, return_inverse=True)
        group, sample = np.divmod(found, n_samples)
        return cls(of_cell, group, sample, against_rest | (group == n_groups), n_groups, n_samples)

    def by_side(self, per_cell: np.ndarray) -> np.ndarray:
        """2 × groups × samples: the sums over each group, and over its reference."""
        sums = np.zeros((2, self.n_groups + 1, self.n_samples))
        totals = np.bincount(self.of_cell, per_cell)
        sums[0, self.group, self.sample] = totals
        sums[1, self.group, self.sample] = np.where(self.is_reference, totals, 0)
        sums[1] = sums[1].sum(axis=0) - sums[1]
        return sums[:, :-1]


def information(sizes: np.ndarray) -> np.ndarray:
    """How well two sides of these sizes, along the first axis, can be compared: the inverse of 1 / a + 1 / b."""
    return sizes.prod(axis=0) / np.maximum(sizes.sum(axis=0), 1e-300)


def in_blocks(sizes: np.ndarray, block: np.ndarray) -> np.ndarray:
    """From 2 × samples, the same for the blocks of samples. `block` has each sample's."""
    return np.array([np.bincount(block, side) for side in sizes])


def side_weights(exposure: np.ndarray, block: np.ndarray) -> np.ndarray:
    """2 × samples: the weights of cells that give both sides' rates at one mix of the blocks."""
    totals = in_blocks(exposure, block)
    mix = information(totals) / information(totals).sum()
    return np.divide(mix, totals, out=np.zeros_like(totals), where=totals > 0)[:, block]


class Tally:
    """Weighted sums over both sides of all comparisons. `weights` is 2 × groups × samples.

    A reference is all the reference cells of each sample, less those of the group itself. So a stratum adds to three
    rows: its group's, what is to be taken from that group's reference, and its sample's.
    """

    def __init__(self, strata: Strata, weights: np.ndarray, n_columns: int) -> None:
        first_sample = 2 * (strata.n_groups + 1)
        own, other = np.pad(weights, [(0, 0), (0, 1), (0, 0)])[:, strata.group, strata.sample]
        self._of_reference = weights[1]
        self._rows = np.c_[2 * strata.group, 2 * strata.group + 1, first_sample + strata.sample]
        self._weights = np.c_[own, np.where(strata.is_reference, other, 0), strata.is_reference]
        self._sums = np.zeros((first_sample + strata.n_samples, n_columns))

    def add(self, strata: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        _add_weighted(self._sums, self._rows, self._weights, strata, columns, values)

    def add_table(self, strata: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        """`values` is these strata × these columns."""
        self.add(np.repeat(strata, len(columns)), np.tile(columns, len(strata)), values.ravel())

    def __getitem__(self, group: int) -> np.ndarray:
        """2 × columns."""
        weights = self._of_reference[group]
        whole = weights @ self._sums[-len(weights) :]
        other = whole - self._sums[2 * group + 1]
        return np.array([self._sums[2 * group], np.where(np.abs(other) > ROUNDING * np.abs(whole), other, 0)])


@kernel
def _add_weighted(
    sums: np.ndarray, rows: np.ndarray, weights: np.ndarray, strata: np.ndarray, columns: np.ndarray, values: np.ndarray
) -> None:
    for entry in range(len(values)):
        stratum = strata[entry]
        for at in range(3):
            sums[rows[stratum, at], columns[entry]] += weights[stratum, at] * values[entry]


class Sides(NamedTuple):
    """A group and its reference, along the first axis."""

    rate: np.ndarray
    scatter: np.ndarray  # the variance of `rate`, from how the cells really scatter
    size: np.ndarray  # this and the next are effective: what one sample would need for the same precision
    n_cells: np.ndarray
    expected: np.ndarray  # the rate by the model; zero for reads, and for genes without evidence
    centre: np.ndarray  # in the whitened factors
    detected: np.ndarray  # the share of all the side's cells, unweighted, that detect each gene


class Totals:
    """All that the comparisons need of the cells. Indexing by a group gives its `Sides`."""

    def __init__(self, strata: Strata, weights: np.ndarray, exposure: np.ndarray, n_genes: int) -> None:
        self._strata, self._weights, self._exposure = strata, weights, exposure
        self._moments = np.array([strata.by_side(exposure**power) for power in range(3)])
        self._detections = Tally(strata, np.ones_like(weights), n_genes)
        self._values = Tally(strata, weights, n_genes)
        self._crossed = Tally(strata, weights**2, n_genes)
        self._squares = Tally(strata, weights**2, n_genes)
        self._expected = Tally(strata, weights, n_genes)

    def add_measured(self, blocks: Iterable[Sums]) -> None:
        for block in blocks:
            self._detections.add(block.stratum, block.gene, block.detections)
            self._values.add(block.stratum, block.gene, block.values)
            self._crossed.add(block.stratum, block.gene, block.crossed)
            self._squares.add(block.stratum, block.gene, block.squares)

    def add_factors(self, whitened: np.ndarray) -> None:
        by_stratum = membership(self._strata.of_cell) @ (whitened * self._exposure[:, None])
        self._factors = Tally(self._strata, self._weights, whitened.shape[1])
        self._factors.add_table(np.arange(len(by_stratum)), np.arange(whitened.shape[1]), by_stratum)

    def add_expected(self, genes: np.ndarray, blocks: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """Each block has some strata, and parts of their totals of these genes by the model."""
        for strata, totals in blocks:
            self._expected.add_table(strata, genes, totals)

    def __getitem__(self, group: int) -> Sides:
        counted, exposure, squared_exposure = self._moments[:, :, group]
        squared_weights = self._weights[:, group] ** 2

        def total(by_sample: np.ndarray) -> np.ndarray:
            return np.sum(squared_weights * by_sample, axis=1, keepdims=True)

        rate, n_cells = self._values[group], 1 / total(exposure**2 / np.maximum(counted, 1))
        scatter = self._squares[group] - 2 * rate * self._crossed[group] + rate**2 * total(squared_exposure)
        return Sides(
            rate=rate,
            scatter=np.where(rate > 0, scatter.clip(0), 0) * n_cells / np.maximum(n_cells - 1, 0.5),
            size=1 / total(exposure),
            n_cells=n_cells,
            expected=self._expected[group].clip(0),
            centre=self._factors[group],
            detected=self._detections[group] / counted.sum(axis=1, keepdims=True),
        )
