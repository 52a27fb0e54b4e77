"""How much samples, donors and covariates vary in each gene: its own data, under priors learned from all genes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..changes import typical_genes
from .design import Design
from .glm import Fit, Regression, Variances
from .priors import learned_priors, likelihoods, posteriors

#: The variances at which a gene is fitted: of its samples or donors, and of a covariate's effects.
DISPERSIONS = np.geomspace(1e-3, 16, 8, dtype=np.float32)
EFFECT_VARIANCES = np.geomspace(1e-4, 10, 6, dtype=np.float32)
#: Donors and covariates start with this variance, which leaves their effects nearly free.
WIDE = 2.0
#: A covariate's variance counts only beyond this multiple of what the scatter between samples would feign.
CHANCE = 2
#: The prior odds that a gene responds, and the variance of its log change if it does.
RESPONSE_ODDS, RESPONSE_VARIANCE = 0.1, 2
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
    """Each covariate is judged by itself.

    With all of them free at once, a small study has nothing left to tell them from the scatter between its samples.
    """
    design, n_genes = totals.design, regression.n_genes
    wide = np.full(n_genes, WIDE, np.float32)
    unused = np.where(design.term[:, None] < 0, np.inf, np.full(n_genes, EFFECT_VARIANCES[0]))
    start = Variances(wide, np.zeros(len(design.donor)), wide, unused)

    columns, usual_columns, surprise = unused.copy(), unused.copy(), np.zeros(n_genes, np.float32)
    for term in range(len(design.covariates)):
        rows = design.term == term
        variances, usual_dispersion = _of_samples(
            regression, start._replace(columns=np.where(rows[:, None], WIDE, unused))
        )
        posterior, prior = _of_covariate(regression, variances, rows)
        by_chance = CHANCE * variances.dispersion / (len(design.donor) * design.covariates[term].var(axis=0).mean())
        columns[rows] = np.maximum((np.sqrt(EFFECT_VARIANCES) @ posterior) ** 2 - by_chance, EFFECT_VARIANCES[0])
        usual_columns[rows] = np.minimum(columns[rows], (np.sqrt(EFFECT_VARIANCES) @ prior) ** 2)
        surprise += (posterior * np.log(posterior / prior)).sum(axis=0)
    if len(design.covariates) != 1:
        variances, usual_dispersion = _of_samples(regression, start._replace(columns=columns))

    variances = variances._replace(columns=columns)
    variances = variances._replace(sample=_arm_variances(totals, variances))
    return Learned(variances, variances._replace(dispersion=usual_dispersion, columns=usual_columns), surprise)


def _of_samples(regression: Regression, variances: Variances) -> tuple[Variances, np.ndarray]:
    """With each gene's dispersion and variance between donors; and that dispersion, but at most the usual one."""
    posterior, prior = _posterior(regression, _at_dispersions(variances))
    variances = variances._replace(dispersion=np.exp(np.log(DISPERSIONS) @ posterior))
    if regression.has_pairs:
        settings = (variances._replace(donor=np.full(regression.n_genes, value)) for value in DISPERSIONS)
        variances = variances._replace(donor=DISPERSIONS @ _posterior(regression, settings)[0])
    return variances, np.minimum(variances.dispersion, np.exp(np.log(DISPERSIONS) @ prior))


def _of_covariate(regression: Regression, variances: Variances, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`EFFECT_VARIANCES` × genes: the posterior and the prior of the covariate whose columns are these `rows`.

    Most genes do not respond. So a variance that explains a gene's difference between the conditions gains by that.
    """
    settings = (variances._replace(columns=np.where(rows[:, None], v, variances.columns)) for v in EFFECT_VARIANCES)
    fits = Fit(*np.stack([regression.fit(setting) for setting in settings], axis=1))
    prior = learned_priors(likelihoods(fits.log_likelihood), regression.n_genes)
    if_none, if_some = (
        -(fits.change**2 / (fits.variance + added) + np.log(fits.variance + added)) / 2
        for added in (0, RESPONSE_VARIANCE)
    )
    of_change = np.logaddexp(if_none, if_some + np.float32(np.log(RESPONSE_ODDS)))
    return posteriors(likelihoods(fits.log_likelihood + of_change), prior), prior


def _at_dispersions(variances: Variances) -> list[Variances]:
    return [variances._replace(dispersion=np.full_like(variances.dispersion, value)) for value in DISPERSIONS]


def _posterior(regression: Regression, settings: Iterable[Variances]) -> tuple[np.ndarray, np.ndarray]:
    """Settings × genes: the posterior, and the prior."""
    likelihood = likelihoods(np.array([regression.fit(setting).log_likelihood for setting in settings]))
    prior = learned_priors(likelihood)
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
