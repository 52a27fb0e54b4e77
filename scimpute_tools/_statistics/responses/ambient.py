"""How much of each total is ambient RNA, judged from the totals of the other cell types.

    ambient[type, sample, gene] = molecules[type, sample] × dose[sample] × uptake[type] × soup[arm, gene]

The doses come from the markers of other types, and the soup is what the arm's cells hold. A soup also has RNA of cells
that burst and are not in the data. Those genes are found in foreign.py.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._numerics.sparse import membership
from .foreign import foreign_soup

#: The markers of other types are the genes that a type lacks most, up to this share of the soup.
MARKER_SHARE = 0.02
#: None may be more than so many times as high as the sharpest, which make this share of the soup.
MAX_RISE, SHARPEST_SHARE = 2, 0.002
#: If they reach this multiple of their share in the soup, they are its own: the types are too alike to show a dose.
MAX_FLOOR = 0.3
#: A type tells the dose if its cells hold at most this many times the strays of the cleanest type.
MAX_UPTAKE = 3
#: So much of the lowest dose may be the markers' own expression, and not soup.
OWN_FLOOR = 0.9


@dataclass(frozen=True)
class Ambient:
    """A row is the total of one type in one sample."""

    totals: np.ndarray  # rows × genes
    kind: np.ndarray  # per row: its cell type
    arm: np.ndarray  # per row
    molecules: np.ndarray  # per row: the ambient ones
    excess: np.ndarray  # per row: those beyond the dose of the cleanest samples
    tissue: np.ndarray  # arms × genes: the counts of all types
    foreign: np.ndarray  # per gene: how much larger a share it has in the excess than in the tissue

    @classmethod
    def of(
        cls, totals: np.ndarray, kind: np.ndarray, sample: np.ndarray, arm: np.ndarray, n_cells: np.ndarray
    ) -> Ambient | None:
        """None if the types show no ambient RNA. `kind`, `sample` and `arm` are codes without gaps."""
        tissue = membership(arm) @ totals
        depth = totals.sum(axis=1)
        observed, expected = _strays(totals, kind, arm, tissue / tissue.sum(axis=1, keepdims=True))
        cell_depth = np.bincount(kind, depth) / np.bincount(kind, n_cells)
        is_telling = _are_telling(observed, expected, kind, cell_depth)
        if not is_telling.any():
            return None
        observed, expected = observed * is_telling[kind], expected * is_telling[kind]
        uptake = _uptakes(observed, expected, kind, sample, cell_depth)[kind]
        dose = _doses(observed, expected * uptake, sample, arm)
        molecules, excess = (
            (depth * np.minimum(uptake * doses, 0.5)).astype(np.float32)
            for doses in (dose, dose - OWN_FLOOR * dose.min())
        )
        return cls(totals, kind, arm, molecules, excess, tissue, foreign_soup(totals, kind, arm, excess / depth))

    def factors(self, rows: np.ndarray, is_compared: np.ndarray) -> np.ndarray:
        """Rows × genes: each total's expectation over that without ambient RNA, if the cells do not respond."""
        factors = np.empty((len(rows), self.totals.shape[1]), np.float32)
        # A further condition has rates of its own.
        part = np.where(is_compared, -1, self.arm[rows])
        for kind, each in np.unique([self.kind[rows], part], axis=1).T:
            chosen = (self.kind[rows] == kind) & (part == each)
            factors[chosen] = self._of_one_type(kind, rows[chosen])
        return factors

    def _of_one_type(self, kind: int, rows: np.ndarray) -> np.ndarray:
        arms, arm = np.unique(self.arm[rows], return_inverse=True)
        # A type's own part of the soup only scales its expression, and allowing for it would hide its response.
        own = [self.totals[(self.kind == kind) & (self.arm == each)].sum(axis=0) for each in arms]
        soup = (self.tissue[arms] - own).clip(0) / self.tissue[arms].sum(axis=1, keepdims=True)
        ambient = self.molecules[rows, None] * soup[arm] + self.excess[rows, None] * self.foreign
        depth = self.totals[rows].sum(axis=1, keepdims=True)
        cellular = depth - self.molecules[rows, None]
        observed = self.totals[rows].sum(axis=0) + 1
        # The cells keep a tenth of what is seen, since a soup that is known roughly cannot show that they have none.
        rate = np.maximum(observed - ambient.sum(axis=0), observed / 10) / cellular.sum()
        return (cellular + ambient / rate) / depth


def _strays(totals: np.ndarray, kind: np.ndarray, arm: np.ndarray, soup: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Per row: its count of the other types' markers, and what it would be if the cells held nothing but soup."""
    depth = totals.sum(axis=1)
    observed = np.zeros(len(totals))
    expected = np.zeros(len(totals))
    for each, seen in enumerate(membership(kind) @ totals):
        rows = np.flatnonzero(kind == each)
        as_soup = np.bincount(arm[rows], depth[rows], len(soup)) @ soup
        markers = _lacking(seen, as_soup)
        if seen[markers].sum() < MAX_FLOOR * as_soup[markers].sum():
            observed[rows] = totals[np.ix_(rows, markers)].sum(axis=1)
            expected[rows] = depth[rows] * soup[:, markers].sum(axis=1)[arm[rows]]
    return observed, expected


def _lacking(seen: np.ndarray, as_soup: np.ndarray) -> np.ndarray:
    """The genes that a type lacks. Soup leaves the same floor in all of them, so one far above that is its own."""
    order = np.argsort(_upper_limit(seen) / (as_soup + 1e-9))
    share = np.cumsum(as_soup[order]) / as_soup.sum()
    sharpest, markers = (order[: 1 + np.searchsorted(share, limit)] for limit in (SHARPEST_SHARE, MARKER_SHARE))
    floor = seen[sharpest].sum() / as_soup[sharpest].sum()
    return markers[seen[markers] <= _upper_limit(MAX_RISE * floor * as_soup[markers])]


def _are_telling(observed: np.ndarray, expected: np.ndarray, kind: np.ndarray, cell_depth: np.ndarray) -> np.ndarray:
    """Per type: whether its strays show a sample's dose.

    All droplets hold about as much soup. A type that seems to hold far more has those markers itself, and one that
    makes most of the soup lacks too little of it.
    """
    seen, as_soup = np.bincount(kind, observed), np.bincount(kind, expected) + 1e-9
    lowest = (cell_depth * _upper_limit(seen) / as_soup).min()
    return (seen > 0) & (cell_depth * seen / as_soup < MAX_UPTAKE * lowest)


def _uptakes(
    observed: np.ndarray, expected: np.ndarray, kind: np.ndarray, sample: np.ndarray, cell_depth: np.ndarray
) -> np.ndarray:
    """Per type: its ambient share over the sample's dose. One without strays gets the others' molecules per cell."""
    uptake = np.ones(len(cell_depth))
    for _ in range(5):  # iterative proportional fitting
        dose = np.bincount(sample, observed) / (np.bincount(sample, expected * uptake[kind]) + 1e-9)
        uptake = np.bincount(kind, observed) / (np.bincount(kind, expected * dose[sample]) + 1e-9)
    per_cell = np.bincount(kind, expected) @ (uptake * cell_depth) / expected.sum()
    return np.where(uptake > 0, uptake, per_cell / cell_depth)


def _doses(observed: np.ndarray, expected: np.ndarray, sample: np.ndarray, arm: np.ndarray) -> np.ndarray:
    """Per row, its sample's dose. A sample that lacks the telling types takes its arm's, and an arm that of all."""
    dose = np.full(len(observed), observed.sum() / expected.sum())
    for level in (arm, sample):  # the coarser dose counts as one molecule
        dose = (np.bincount(level, observed)[level] + 1) / (np.bincount(level, expected)[level] + 1 / dose)
    return dose


def _upper_limit(count: np.ndarray) -> np.ndarray:
    """Of a count's interval, so that nothing is chosen for its luck."""
    return count + 2 * np.sqrt(count) + 3
