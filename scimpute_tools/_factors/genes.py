"""What the model holds for each gene, and the expected values that follow."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from .._jit import kernel
from .._numerics.products import product


@dataclass(frozen=True)
class GeneModel:
    """rate = level × exp(factors · loadings) for molecules, and level × (1 + factors · loadings) for logarithms."""

    loadings: np.ndarray  # genes × factors; zero without evidence
    level: np.ndarray  # common to all groups; zero for a gene that is too rare to be modelled
    group_levels: np.ndarray  # genes × groups
    ceiling: np.ndarray  # of factors · loadings, so that an odd cell is not extrapolated to
    dispersion: np.ndarray  # φ: a count's variance is (1 + φ) × its mean, and a logarithm's φ × its mean
    off_below: np.ndarray  # the rate under which a zero is a true one
    evidence: np.ndarray
    reliability: np.ndarray
    prior_variance: np.ndarray  # of the loadings
    share: np.ndarray  # of all counts
    is_known: np.ndarray  # False for a gene that the fitted data did not have as a column

    def __getitem__(self, genes: np.ndarray | slice) -> GeneModel:
        return GeneModel(*(getattr(self, field.name)[genes] for field in fields(self)))

    @cached_property
    def table(self) -> np.ndarray:
        """The loadings as factors × genes."""
        return np.ascontiguousarray(self.loadings.T)

    def expected(
        self,
        factors: np.ndarray,
        group: np.ndarray,
        exposure: np.ndarray,
        umi: bool,
        *,
        per_gene: np.ndarray | None = None,
        keep_off: bool = False,
    ) -> np.ndarray:
        """Cells × genes: rate × exposure × `per_gene`. With `keep_off`, zero where the gene is off."""
        values = product(factors, self.table)
        groups, group = np.unique(group, return_inverse=True)
        per_gene = np.ones_like(self.level) if per_gene is None else per_gene
        limit = self.off_below if keep_off else np.zeros_like(self.level)
        levels = np.ascontiguousarray(self.group_levels[:, groups].T)
        _expected(values, self.ceiling, umi, levels, group, exposure, per_gene, limit)
        return values


def multiples(scores: np.ndarray, ceiling: np.ndarray, umi: bool) -> np.ndarray:
    """From factors · loadings to the rate over the level, in place. `ceiling` is a row or a column."""
    (_by_column if ceiling.ndim == 1 else _by_row)(scores, np.ascontiguousarray(ceiling).ravel(), umi)
    return scores


@kernel
def _multiple(score: np.float32, umi: bool) -> np.float32:
    """The exponential is a series, squared five times: it vectorises, and is good to five digits."""
    if not umi:
        return max(np.float32(1) + score, np.float32(0))
    x = max(score, np.float32(-30)) * np.float32(1 / 32)
    tail = np.float32(1 / 120) + x * (np.float32(1 / 720) + x * (np.float32(1 / 5040) + x * np.float32(1 / 40320)))
    less_one = x * (
        np.float32(1) + x * (np.float32(1 / 2) + x * (np.float32(1 / 6) + x * (np.float32(1 / 24) + x * tail)))
    )
    value = np.float32(1) + less_one
    for _ in range(5):
        value *= value
    return value


@kernel
def _by_column(scores: np.ndarray, ceiling: np.ndarray, umi: bool) -> None:
    for row in range(len(scores)):
        own = scores[row]
        for at in range(len(own)):
            own[at] = _multiple(min(own[at], ceiling[at]), umi)


@kernel
def _by_row(scores: np.ndarray, ceiling: np.ndarray, umi: bool) -> None:
    for row in range(len(scores)):
        own, highest = scores[row], ceiling[row]
        for at in range(len(own)):
            own[at] = _multiple(min(own[at], highest), umi)


@kernel
def _expected(
    scores: np.ndarray,
    ceiling: np.ndarray,
    umi: bool,
    levels: np.ndarray,
    group: np.ndarray,
    exposure: np.ndarray,
    per_gene: np.ndarray,
    limit: np.ndarray,
) -> None:
    for cell in range(len(scores)):
        row, level, size = scores[cell], levels[group[cell]], exposure[cell]
        for gene in range(len(row)):
            rate = _multiple(min(row[gene], ceiling[gene]), umi) * level[gene]
            value = rate * size * per_gene[gene]
            row[gene] = value if rate >= limit[gene] else np.float32(0)
