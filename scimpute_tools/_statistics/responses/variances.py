"""How much samples, donors and covariates vary in each gene: its own data, under priors learned from all genes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..changes import typical_genes
from .design import Design
from .glm import Fit, Regression, Variances
from .priors import GENES_PER_PRIOR, learned_priors, likelihoods, posteriors

#: The variances at which a gene is fitted: of its samples or donors, and of a covariate's effects.
DISPERSIONS = np.geomspace(1e-3, 16, 8, dtype=np.float32)
EFFECT_VARIANCES = np.geomspace(1e-4, 10, 6, dtype=np.float32)
#: Donors and covariates start with this variance, which leaves their effects nearly free.
WIDE = 2.0
#: One residual counts for at most this many standard deviations towards the scatter of its arm.
MAX_RESIDUAL = 3


@dataclass(frozen=True)
class Totals:
    """Samples × genes, in units in which the scatter between cells is Poisson's. Genes rise in abundance."""

    counts: np.ndarray
    exposure: np.ndarray
    design: Design

    def regression(self, genes: np.ndarray | slice = slice(None), odd: np.ndarray | None = None) -> Regression:
        return Regression(self.counts[:, genes], self.exposure[:, genes], self.design.columns, self.design.donor, odd)


class Learned(NamedTuple):
    variances: Variances  # each gene's own
    usual: Variances  # the same, but at most what is usual among genes
    surprise: np.ndarray  # per gene: minus the log of the prior odds of its own covariates' variances


def along_dispersions(regression: Regression, variances: Variances, without_change: bool = False) -> Fit:
    """Fits at each of the `DISPERSIONS`, as arrays of dispersions × genes."""
    settings = _at_dispersions(variances)
    return Fit(*np.stack([regression.fit(setting, 0.3, without_change) for setting in settings], axis=1))


def learn_variances(totals: Totals, regression: Regression) -> Learned:
    """One kind after another, each given those before it."""
    design, n_genes = totals.design, regression.n_genes
    wide = np.full(n_genes, WIDE, np.float32)
    columns = np.where(design.term[:, None] < 0, np.inf, wide)
    variances = Variances(wide, np.zeros(len(design.donor)), wide, columns)

    posterior, prior = _posterior(regression, _at_dispersions(variances))
    variances = variances._replace(dispersion=np.exp(np.log(DISPERSIONS) @ posterior))
    usual_dispersion = np.minimum(variances.dispersion, np.exp(np.log(DISPERSIONS) @ prior))

    if regression.has_pairs:
        posterior = _posterior(regression, (variances._replace(donor=np.full(n_genes, v)) for v in DISPERSIONS))[0]
        variances = variances._replace(donor=DISPERSIONS @ posterior)

    usual_columns, surprise = columns.copy(), np.zeros(n_genes, np.float32)
    for term in range(len(design.covariates)):
        rows = design.term == term
        settings = (variances._replace(columns=np.where(rows[:, None], v, columns)) for v in EFFECT_VARIANCES)
        posterior, prior = _posterior(regression, settings, genes_per_prior=n_genes)
        columns[rows] = (np.sqrt(EFFECT_VARIANCES) @ posterior) ** 2
        usual_columns[rows] = np.minimum(columns[rows], (np.sqrt(EFFECT_VARIANCES) @ prior) ** 2)
        surprise += (posterior * np.log(posterior / prior)).sum(axis=0)

    variances = variances._replace(sample=_arm_variances(totals, variances))
    return Learned(variances, variances._replace(dispersion=usual_dispersion, columns=usual_columns), surprise)


def _at_dispersions(variances: Variances) -> list[Variances]:
    return [variances._replace(dispersion=np.full_like(variances.dispersion, value)) for value in DISPERSIONS]


def _posterior(
    regression: Regression, settings: Iterable[Variances], genes_per_prior: int = GENES_PER_PRIOR
) -> tuple[np.ndarray, np.ndarray]:
    """Settings × genes: the posterior, and the prior."""
    likelihood = likelihoods(np.array([regression.fit(setting).log_likelihood for setting in settings]))
    prior = learned_priors(likelihood, genes_per_prior)
    return posteriors(likelihood, prior), prior


def _arm_variances(totals: Totals, variances: Variances) -> np.ndarray:
    """Per sample: how much more its arm varies in all genes than the quietest, as patients do than controls."""
    genes, arm = typical_genes(totals.counts.sum(axis=0)), totals.design.arm
    regression, variances = totals.regression(genes), variances.of_genes(genes)
    for _ in range(4):  # Fisher's scoring, damped since the residuals of one arm are not independent
        residuals, precision = regression.residuals(variances)
        excess = (precision * (np.minimum(residuals**2, MAX_RESIDUAL**2) - 1)).sum(axis=1)
        step = np.bincount(arm, excess) / np.bincount(arm, (precision**2).sum(axis=1))
        added = variances.sample + 0.7 * step[arm]
        dispersion = np.maximum(variances.dispersion + added.min(), variances.dispersion / 3)
        variances = variances._replace(sample=added - added.min(), dispersion=dispersion)
    return variances.sample
