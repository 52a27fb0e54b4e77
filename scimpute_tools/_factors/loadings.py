"""Each gene's regression on the global factors, under a prior whose width is learned from all genes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._numerics.products import product
from .._numerics.sparse import row_sums, with_data
from .._numerics.workers import Workers, slices
from .metacells import CONSTANT, Metacells
from .sample import GeneSample
from .shrinkage import prior_variances

PRIOR_VARIANCES = np.array([0.005, 0.03, 0.1, 0.25, 0.6, 1.5])
#: How far a gene's log rate may rise above its highest value in a metacell.
HEADROOM = 0.5


@dataclass(frozen=True)
class Regression:
    weights: np.ndarray  # genes × factors
    prior_variance: np.ndarray
    freedom: np.ndarray  # effective degrees of freedom, per gene


@dataclass(frozen=True)
class Loadings(Regression):
    """Of all genes. They are zero in a gene without evidence."""

    ceiling: np.ndarray  # of factors · weights


def fit_loadings(
    sample: GeneSample,
    evidence: np.ndarray,
    metacells: Metacells,
    missed: sp.csr_matrix,
    network: sp.csr_matrix | None,
    workers: Workers,
) -> Loadings:
    """`missed` marks the genes that each group did not measure. `network`, targets × predictors, gives the prior."""
    weights = np.zeros((len(evidence), metacells.centres.shape[1]), np.float32)
    prior_variance, freedom, ceiling = np.zeros((3, len(evidence)), np.float32)
    genes = np.flatnonzero(evidence)
    if not len(genes):
        return Loadings(weights, prior_variance, freedom, ceiling)
    measured = metacells.measured_exposure(missed[genes], sample.group, sample.exposure) if missed[genes].nnz else None

    def regress(prior_mean: np.ndarray) -> Regression:
        if sample.umi:
            return poisson_loadings(sample.by_gene, genes, metacells, measured, prior_mean, workers)
        return normal_loadings(sample.by_gene, genes, metacells, measured, prior_mean)

    fitted = regress(weights[genes])
    if network is not None:
        fitted = regress(network_prior(network[genes][:, genes], fitted.weights, fitted.freedom))
    weights[genes] = fitted.weights
    prior_variance[genes] = fitted.prior_variance
    freedom[genes] = fitted.freedom
    for part in slices(len(genes), 1024):
        highest = (metacells.centres @ weights[genes[part]].T).max(axis=0)
        ceiling[genes[part]] = highest + HEADROOM if sample.umi else highest
    return Loadings(weights, prior_variance, freedom, ceiling)


def poisson_loadings(
    by_gene: sp.csr_matrix,
    genes: np.ndarray,
    metacells: Metacells,
    measured: np.ndarray | None,
    prior_mean: np.ndarray,
    workers: Workers,
) -> Regression:
    """`measured`, genes × metacells, replaces the metacells' exposure where some cells did not measure a gene."""
    unit_information, rotation = metacells.axes
    shape = len(genes), len(metacells.exposure)
    exposure = np.broadcast_to(metacells.exposure, shape) if measured is None else measured
    observed = product(by_gene, metacells.design[metacells.assignment], workers, genes)
    rate = observed[:, 0] / np.float32(CONSTANT) / exposure.sum(axis=1)
    no_intercept = np.zeros(len(genes), np.float32)
    start = np.c_[no_intercept, prior_mean @ rotation]
    information = np.outer(rate, unit_information).astype(np.float32)
    scores = observed[:, 1:] - rate[:, None] * (exposure @ metacells.design[:, 1:]) - information * start[:, 1:]
    variance, freedom = prior_variances(scores, information, PRIOR_VARIANCES)
    # At a flat rate the directions are independent, so the first step needs no solver.
    first_step = np.c_[no_intercept, scores / (information + 1 / variance[:, None])]

    def fit(part: slice) -> np.ndarray:
        offsets = rate[part, None] * exposure[part]
        return metacells.posterior_mode(observed[part], offsets, start[part], variance[part], first_step[part])

    metacells.squares  # noqa: B018  (worked out once, before the threads need it)
    weights = np.vstack(workers.map(fit, slices(len(genes), 512), "Fitting"))
    return Regression(weights[:, 1:] @ rotation.T, variance, freedom)


def normal_loadings(
    by_gene: sp.csr_matrix, genes: np.ndarray, cells: Metacells, measured: np.ndarray | None, prior_mean: np.ndarray
) -> Regression:
    """For logarithms: ridge regression, as a share of the gene's mean. Each metacell is one cell.

    `measured`, genes × cells, is zero where a cell did not measure a gene.
    """
    unit_information, rotation = cells.axes
    design = cells.design[:, 1:]
    values = by_gene[genes]
    n_cells = np.full(len(genes), len(design)) if measured is None else measured.sum(axis=1)
    mean = row_sums(values) / n_cells
    deviation = np.sqrt(np.maximum(row_sums(with_data(values, values.data**2)) / n_cells - mean**2, 1e-6))
    information = np.outer(n_cells / len(design), unit_information)
    start = prior_mean @ rotation * (mean / deviation)[:, None]
    scores = product(values, design)
    if measured is not None:
        scores = scores - mean[:, None] * (measured @ design)
    scores = scores / deviation[:, None] - information * start
    variance, freedom = prior_variances(scores, information, 10 * PRIOR_VARIANCES)
    weights = (start + scores / (information + 1 / variance[:, None])) * (deviation / mean)[:, None]
    return Regression((weights @ rotation.T).astype(np.float32), variance, freedom)


def network_prior(network: sp.csr_matrix, weights: np.ndarray, trust: np.ndarray) -> np.ndarray:
    """The loadings that each gene's predictors suggest, scaled by how well that holds for the genes that we `trust`."""
    suggested = network @ weights
    slope = trust @ (suggested * weights).sum(axis=1) / max(trust @ (suggested**2).sum(axis=1), 1e-12)
    return (max(slope, 0) * suggested).astype(np.float32)
