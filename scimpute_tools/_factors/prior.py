"""A model of some cells' own counts, mixed gene by gene with what a reference expects of those cells."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from .._jit import kernel
from .genes import scale_rates
from .model import FactorModel, FittedModel
from .placement import Placement


@dataclass(frozen=True)
class Prior:
    """A reference, as far as the counts of one matrix bear it out."""

    model: FactorModel  # over the genes of the matrix, at their levels there, and without groups
    cells: Placement  # all cells of the matrix, in the reference's factors
    is_unlike: np.ndarray  # per cell: the reference explains it badly
    weights: np.ndarray  # 2 × genes: the reference's share of a rate, in the cells that are like it and in the others

    def with_genes(self, places: np.ndarray) -> Prior:
        weights = np.ascontiguousarray(self.weights[:, places] * (places >= 0), np.float32)
        return replace(self, model=self.model.with_genes(places), weights=weights)


@dataclass(frozen=True, kw_only=True)
class WithPrior(FittedModel):
    """The inherited fields are the cells' own model, which knows them all. Its groups' effects hold for both parts."""

    prior: Prior

    def rates(
        self,
        placed: Placement,
        per_cell: np.ndarray | None = None,
        per_gene: np.ndarray | None = None,
        keep_off: bool = False,
    ) -> np.ndarray:
        prior, genes = self.prior, self.genes
        rates = super().rates(placed)
        borrowed = prior.model.rates(prior.cells[placed.rows])
        self.effects.apply(borrowed, placed)
        _mix(rates, borrowed, prior.weights, prior.is_unlike[placed.rows].astype(np.int64))
        per_cell = np.ones(len(placed), np.float32) if per_cell is None else per_cell
        per_gene = np.ones_like(genes.level) if per_gene is None else per_gene
        scale_rates(rates, per_cell, per_gene, genes.off_below if keep_off else np.zeros_like(genes.off_below))
        return rates

    def with_genes(self, places: np.ndarray) -> WithPrior:
        return with_prior(super().with_genes(places), self.prior.with_genes(places))


def with_prior(model: FittedModel, prior: Prior) -> WithPrior:
    return WithPrior(**{name: getattr(model, name) for name in FittedModel.__dataclass_fields__}, prior=prior)


def unexplained_cells(model: FittedModel) -> np.ndarray:
    """Per cell: it is empty, or unlike the reference."""
    return ~model.usable | model.prior.is_unlike if isinstance(model, WithPrior) else ~model.usable


@kernel
def _mix(rates: np.ndarray, borrowed: np.ndarray, weights: np.ndarray, kind: np.ndarray) -> None:
    for cell in range(len(rates)):
        row, other, weight = rates[cell], borrowed[cell], weights[kind[cell]]
        for gene in range(len(row)):
            row[gene] = (np.float32(1) - weight[gene]) * row[gene] + weight[gene] * other[gene]
