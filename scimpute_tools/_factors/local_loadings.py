"""The refining step: each gene's regression on a compartment's factors, with the model so far as the offset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .._numerics.workers import Workers, slices
from .genes import multiples
from .loadings import HEADROOM
from .metacells import CONSTANT, Metacells
from .refinement import LocalLoadings
from .shrinkage import gamma_ratios, prior_variances

PRIOR_VARIANCES = np.array([1e-3, 0.01, 0.05, 0.2, 0.6, 2, 8, 40])
#: A change of a gene's log rate is not stored if it is less than this.
NEGLIGIBLE = 0.05
#: Nor are slopes that explain less deviance than this.
LEAST_GAIN = 1.0
#: Genes are binned by the signed variance of their log rate, and each bin has its own prior for the intercepts.
VARIATION_BINS = np.array([-3, -1, -0.15, 0.15, 1])
N_BINS = len(VARIATION_BINS) + 1


@dataclass(frozen=True)
class LocalRegression:
    """One compartment's regressions, before its intercepts are shrunk. Totals are divided by their overdispersion."""

    genes: np.ndarray  # that have slopes
    table: np.ndarray  # those genes × (ceiling, intercept, slopes), which keep the expected total
    observed: np.ndarray  # per gene
    expected: np.ndarray
    bin: np.ndarray  # per gene, its bin of VARIATION_BINS, or -1 if nothing is expected


def regress_locally(
    totals: np.ndarray,
    flat: np.ndarray,
    variance_ratio: np.ndarray,
    varying: np.ndarray,
    observed: np.ndarray,
    expected: np.ndarray,
    metacells: Metacells,
) -> LocalRegression:
    """Quasi-Poisson regression of `observed`, metacells × the `varying` genes, with `expected` as the offset.

    The first three arguments have all genes. `flat` is the totals that their levels alone would give.
    """
    noise = np.maximum(variance_ratio, 1e-3)
    observed_total = totals / noise
    expected_total = (flat / noise).astype(np.float32)
    expected_total[varying] = expected.sum(axis=0) / noise[varying]
    n_factors = metacells.centres.shape[1]
    table = np.zeros((len(noise), 2 + n_factors), np.float32)
    spread = np.zeros(len(noise))
    columns = np.flatnonzero((observed_total[varying] >= 3) & (expected_total[varying] > 0))
    if n_factors and len(columns):
        genes = varying[columns]
        offsets = expected.take(columns, axis=1)
        offsets *= observed_total[genes] / expected_total[genes] / noise[genes]
        sums = (observed.T @ metacells.design)[columns] / noise[genes, None]
        table[genes], spread[genes] = _slopes(sums, offsets, metacells)
    # The model so far errs most in the genes that it moves most, or that vary most here, so they get their own prior.
    moved = np.log((expected_total + 0.1) / (flat / noise + 0.1))
    bins = np.where(expected_total > 0, np.digitize((moved**2 + spread) * np.sign(moved), VARIATION_BINS), -1)
    sloped = np.flatnonzero(spread)
    return LocalRegression(sloped, table[sloped], observed_total, expected_total, bins.astype(np.int8))


def _slopes(observed: np.ndarray, offsets: np.ndarray, metacells: Metacells) -> tuple[np.ndarray, np.ndarray]:
    """Genes × (ceiling, intercept, slopes) that keep the offsets' totals, and the variance of each gene's exponent.

    `observed` is the genes' totals times the design, and `offsets` is metacells × genes.
    """
    design = metacells.design
    expected = offsets.T @ design
    totals = expected[:, 0] / np.float32(CONSTANT)
    scores = (observed - expected)[:, 1:]
    information = np.maximum(offsets.T @ design[:, 1:] ** 2 - expected[:, 1:] ** 2 / (CONSTANT * expected[:, :1]), 0)
    variance = prior_variances(scores, information, PRIOR_VARIANCES)[0]
    first_step = scores / (information + 1 / variance[:, None])
    spread = (first_step**2 * information).sum(axis=1) / totals
    spread[(spread <= NEGLIGIBLE**2) | (spread * totals <= LEAST_GAIN)] = 0
    first_step = np.c_[-(first_step * expected[:, 1:]).sum(axis=1) / expected[:, 0], first_step]
    table = np.zeros((len(observed), 1 + design.shape[1]), np.float32)
    sloped = np.flatnonzero(spread)
    for part in slices(len(sloped), 1024):
        genes = sloped[part]
        offset = offsets.take(genes, axis=1)
        prior_mean = np.zeros_like(first_step[genes])
        weights = metacells.posterior_mode(observed[genes], offset.T, prior_mean, variance[genes], first_step[genes])
        slopes = weights[:, 1:] @ metacells.axes[1].T
        exponents = metacells.centres @ slopes.T
        highest = exponents.max(axis=0)
        ratios = multiples(exponents - highest, np.zeros(len(exponents), np.float32), True)
        top = -np.log(np.einsum("ij,ij->j", ratios, offset) / totals[genes] + 1e-20)
        table[genes] = np.c_[top + HEADROOM, top - highest, slopes]
    return table, spread


def shrunk_loadings(fits: Sequence[LocalRegression], evidence: np.ndarray, workers: Workers) -> list[LocalLoadings]:
    """Each compartment's loadings, with intercepts for the genes that have `evidence`, a mask."""

    def shrunk_ratios(fit: LocalRegression) -> np.ndarray:
        ratio = np.ones(len(evidence), np.float32)
        for number in range(N_BINS):
            genes = np.flatnonzero((fit.bin == number) & evidence)
            ratio[genes] = gamma_ratios(fit.observed[genes], fit.expected[genes])
        return ratio

    ratios = _with_joint_totals(np.array(workers.map(shrunk_ratios, fits)), fits, evidence)
    return workers.map(lambda number: _loadings(fits[number], np.log(ratios[number])), range(len(fits)))


def _with_joint_totals(ratios: np.ndarray, fits: Sequence[LocalRegression], evidence: np.ndarray) -> np.ndarray:
    """Scales the compartments in which a gene is in one bin to their joint total, which has the counts to be trusted.

    Shrinkage alone adds a little to a marker wherever it is off, and takes that from the cells that express it.
    """
    observed = np.array([fit.observed for fit in fits])
    expected = np.array([fit.expected for fit in fits])
    bins = np.array([fit.bin for fit in fits])
    for number in range(N_BINS):
        alike = (bins == number) & evidence
        correction = (observed.sum(axis=0, where=alike) + 0.2) / ((expected * ratios).sum(axis=0, where=alike) + 0.2)
        np.multiply(ratios, correction, out=ratios, where=alike, casting="same_kind")
    return ratios


def _loadings(fit: LocalRegression, intercept: np.ndarray) -> LocalLoadings:
    table = np.zeros((len(intercept), fit.table.shape[1]), np.float32)
    table[fit.genes] = fit.table
    table[:, :2] += intercept[:, None]
    is_kept = np.abs(table[:, 1]) > NEGLIGIBLE
    is_kept[fit.genes] = True
    genes = np.flatnonzero(is_kept)
    return LocalLoadings(genes, table[genes, 0], np.ascontiguousarray(table[genes, 1:].T))
