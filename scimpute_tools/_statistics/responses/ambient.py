"""How much of each total is ambient RNA, judged from the totals of the other cell types.

    ambient[type, sample, gene] = molecules[type, sample] × dose[sample] × uptake[type] × soup[arm, gene]

The doses come from the markers of other types, and the soup is what the arm's cells hold. A soup also has RNA of cells
that burst and are not in the data. Such a gene shows itself by following the doses, by the same amount in every type.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy import special

#: The markers of other types are the genes that a type lacks most, up to this share of the soup.
MARKER_SHARE = 0.05
#: If they reach this multiple of their share in the soup, they are its own: the types are too alike to show a dose.
MAX_FLOOR = 0.3
#: A gene's possible levels in the soup, as multiples of that which would explain all its counts in some type.
LEVELS = np.array([0.3, 0.6, 0.8, 1, 1.2], np.float32)
#: Their prior: log-normal about the gene's share of the tissue, with this deviation, plus this much for any level.
LEVEL_DEVIATION, ANY_LEVEL = 0.6, 0.01
#: The highest level with so much posterior weight is allowed for, since too low a one makes a false response.
PLAUSIBLE = 0.1
#: Between samples, in the likelihood of the levels.
DISPERSION = 0.01
#: Minus the log of the prior odds that a gene responds at all, and of Occam's factor for each mean that this frees.
RESPONSE_COST, MEAN_COST = 3, 2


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
    def of(cls, totals: np.ndarray, kind: np.ndarray, sample: np.ndarray, arm: np.ndarray) -> Ambient | None:
        """None if the types show no ambient RNA. `kind`, `sample` and `arm` are codes without gaps."""
        tissue = _sums(totals, arm)
        dose, uptake = _doses(totals, kind, sample, arm, tissue / tissue.sum(axis=1, keepdims=True))
        if not dose.any():
            return None
        depth = totals.sum(axis=1)
        molecules, excess = (
            (depth * np.minimum(uptake[kind] * doses[sample], 0.5)).astype(np.float32)
            for doses in (dose, dose - 0.9 * dose.min())
        )
        return cls(totals, kind, arm, molecules, excess, tissue, _foreign_soup(totals, kind, arm, excess))

    def factors(self, rows: np.ndarray) -> np.ndarray:
        """Rows × genes: each total's expectation over that without ambient RNA, if the cells do not respond."""
        factors = np.empty((len(rows), self.totals.shape[1]), np.float32)
        for kind in np.unique(self.kind[rows]):
            factors[self.kind[rows] == kind] = self._of_one_type(kind, rows[self.kind[rows] == kind])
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


def _sums(values: np.ndarray, group: np.ndarray) -> np.ndarray:
    return sp.csr_matrix((np.ones(len(group), values.dtype), (group, np.arange(len(group))))) @ values


def _doses(
    totals: np.ndarray, kind: np.ndarray, sample: np.ndarray, arm: np.ndarray, soup: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Per sample and per type: their product is the share of a total that is ambient."""
    depth = totals.sum(axis=1)
    observed = np.zeros(len(totals))  # of the other types' markers
    expected = np.zeros(len(totals))  # if the cells held nothing but soup
    for each, seen in enumerate(_sums(totals, kind)):
        rows = np.flatnonzero(kind == each)
        as_soup = np.bincount(arm[rows], depth[rows], len(soup)) @ soup
        # The upper end of a count's interval, so that no rare gene is chosen for its luck.
        order = np.argsort((seen + 2 * np.sqrt(seen) + 3) / (as_soup + 1e-9))
        markers = order[: 1 + np.searchsorted(np.cumsum(as_soup[order]), MARKER_SHARE * as_soup.sum())]
        if seen[markers].sum() < MAX_FLOOR * as_soup[markers].sum():
            observed[rows] = totals[np.ix_(rows, markers)].sum(axis=1)
            expected[rows] = depth[rows] * soup[:, markers].sum(axis=1)[arm[rows]]
    uptake = np.ones(kind.max() + 1)
    for _ in range(5):  # iterative proportional fitting
        dose = np.bincount(sample, observed) / (np.bincount(sample, expected * uptake[kind]) + 1e-9)
        uptake = np.bincount(kind, observed) / (np.bincount(kind, expected * dose[sample]) + 1e-9)
    return dose, uptake


def _foreign_soup(totals: np.ndarray, kind: np.ndarray, arm: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Weighs each level of a gene in the soup, both if its cells respond and if they do not."""
    in_tissue = totals.sum(axis=0) / totals.sum() + np.float32(1e-12)
    by_kind = np.bincount(kind, excess).astype(np.float32)[:, None]
    ceiling = ((_sums(totals, kind) + 1) / (by_kind + np.float32(1e-9))).min(axis=0)
    levels = np.vstack([np.minimum(in_tissue, ceiling), LEVELS[:, None] * ceiling])
    beyond = np.log(np.maximum(levels / in_tissue, 1)) / LEVEL_DEVIATION
    log_prior = np.log(ANY_LEVEL + np.exp(-(beyond**2) / 2))

    group = np.unique([kind, arm], axis=1, return_inverse=True)[1].ravel()
    cost = RESPONSE_COST + MEAN_COST * (group.max() - kind.max())
    constant, responding = (_log_likelihoods(totals, codes, excess, levels) for codes in (kind, group))
    posterior = special.softmax(log_prior + np.logaddexp(constant, responding - cost), axis=0)
    return (np.where(posterior > PLAUSIBLE, levels, 0).max(axis=0) - in_tissue).clip(0)


def _log_likelihoods(totals: np.ndarray, group: np.ndarray, excess: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Levels × genes, if the cells of each group have one rate. It is negative binomial, up to a constant."""
    found = np.zeros(levels.shape)
    for rows in (np.flatnonzero(group == each) for each in range(group.max() + 1)):
        counts, ambient = totals[rows], excess[rows, None]
        cellular = counts.sum(axis=1, keepdims=True) - ambient
        observed = counts.sum(axis=0)
        for place, level in enumerate(levels):
            rate = np.maximum(observed - ambient.sum() * level, 0) / cellular.sum()
            mean = cellular * rate + ambient * level + np.float32(1e-3)
            terms = counts * np.log(mean / (mean + 1 / DISPERSION)) - np.log(mean + 1 / DISPERSION) / DISPERSION
            found[place] += terms.sum(axis=0, dtype=float)
    return found
