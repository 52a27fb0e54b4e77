"""What the model holds for each gene, and the expected values that follow."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from .._engine.products import product
from .._jit import kernel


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
        values = multiples(product(factors, self.loadings.T), self.ceiling, umi)
        groups, group = np.unique(group, return_inverse=True)
        per_gene = np.ones_like(self.level) if per_gene is None else per_gene
        limit = self.off_below if keep_off else np.zeros_like(self.level)
        _scale(values, np.ascontiguousarray(self.group_levels[:, groups].T), group, exposure, per_gene, limit)
        return values


def multiples(scores: np.ndarray, ceiling: np.ndarray, umi: bool) -> np.ndarray:
    """From factors · loadings to the rate over the level, in place."""
    np.minimum(scores, ceiling, out=scores)
    if umi:
        return np.exp(scores, out=scores)
    scores += 1
    return np.maximum(scores, 0, out=scores)


@kernel
def _scale(
    values: np.ndarray,
    levels: np.ndarray,
    group: np.ndarray,
    exposure: np.ndarray,
    per_gene: np.ndarray,
    limit: np.ndarray,
) -> None:
    for cell in range(len(values)):
        row, level, size = values[cell], levels[group[cell]], exposure[cell]
        for gene in range(len(row)):
            rate = row[gene] * level[gene]
            row[gene] = rate * size * per_gene[gene] if rate >= limit[gene] else np.float32(0)
