"""What the model holds for each gene, and the expected values that follow."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from .._jit import kernel
from .._numerics.elementary import exp
from .._numerics.sparse import take_rows


@dataclass(frozen=True)
class GeneModel:
    """rate = level × exp(factors · loadings) for molecules, and level × (1 + factors · loadings) for logarithms."""

    loadings: np.ndarray  # genes × factors; zero without evidence
    level: np.ndarray  # common to all groups; zero for a gene that is too rare to be modelled
    ceiling: np.ndarray  # of factors · loadings, so that an odd cell is not extrapolated to
    dispersion: np.ndarray  # φ: a count's variance is (1 + φ) × its mean, and a logarithm's φ × its mean
    usual_count: np.ndarray  # the expected count at which φ holds; zero if it holds at any
    linear_factor: np.ndarray  # for logarithms: by which unlogged denoised values keep the gene's total
    off_below: np.ndarray  # the rate under which a zero is a true one
    evidence: np.ndarray
    reliability: np.ndarray
    prior_variance: np.ndarray  # of the loadings
    share: np.ndarray  # of all counts
    is_known: np.ndarray  # False for a gene that the fitted data did not have as a column

    def __getitem__(self, genes: np.ndarray | slice) -> GeneModel:
        return GeneModel(*(getattr(self, field.name)[genes] for field in fields(self)))

    def with_genes(self, places: np.ndarray) -> GeneModel:
        """Other genes, each with its place among these, or -1 for one that is not modelled."""
        return GeneModel(*(take_rows(getattr(self, field.name), places) for field in fields(self)))

    @cached_property
    def table(self) -> np.ndarray:
        """The loadings as factors × genes."""
        return np.ascontiguousarray(self.loadings.T)


@kernel
def _multiple(score: np.float32, umi: bool) -> np.float32:
    return exp(max(score, np.float32(-30))) if umi else max(np.float32(1) + score, np.float32(0))


@kernel
def multiples(scores: np.ndarray, ceiling: np.ndarray, umi: bool) -> np.ndarray:
    """From factors · loadings to the rate over the level, in place. Each row has its own `ceiling`."""
    for row in range(len(scores)):
        values = scores[row]
        highest = ceiling[row]
        for at in range(len(values)):
            values[at] = _multiple(min(values[at], highest), umi)
    return scores


@kernel
def to_rates(scores: np.ndarray, ceiling: np.ndarray, level: np.ndarray, umi: bool) -> None:
    """From factors · loadings, cells × genes, to the global rates, in place."""
    for cell in range(len(scores)):
        row = scores[cell]
        for gene in range(len(row)):
            row[gene] = _multiple(min(row[gene], ceiling[gene]), umi) * level[gene]


@kernel
def multiply_by_exp(
    rates: np.ndarray, cells: np.ndarray, genes: np.ndarray, scores: np.ndarray, design: np.ndarray, ceiling: np.ndarray
) -> None:
    """rates[cells, genes] *= exp(scores), where no score counts above the gene's ceiling × the cell's membership."""
    for at in range(len(cells)):
        row = rates[cells[at]]
        ratios = scores[at]
        membership = design[at, 0]
        for gene in range(len(ratios)):
            ratios[gene] = _multiple(min(ratios[gene], membership * ceiling[gene]), True)
        for gene in range(len(ratios)):
            row[genes[gene]] *= ratios[gene]


@kernel
def scale_rates(rates: np.ndarray, per_cell: np.ndarray, per_gene: np.ndarray, limit: np.ndarray) -> None:
    """In place. A rate under its gene's limit becomes zero."""
    for cell in range(len(rates)):
        row = rates[cell]
        size = per_cell[cell]
        for gene in range(len(row)):
            row[gene] = row[gene] * size * per_gene[gene] if row[gene] >= limit[gene] else np.float32(0)
