"""Priors on a grid of values, learned from genes of similar abundance. The genes must rise in abundance."""

from __future__ import annotations

import numpy as np

from ..._jit import kernel

GENES_PER_PRIOR = 1000
N_ROUNDS = 50


def likelihoods(log_likelihood: np.ndarray, largest: np.ndarray | None = None) -> np.ndarray:
    """Values × genes, relative to each gene's `largest`. The floor keeps out denormal numbers, which are slow."""
    largest = log_likelihood.max(axis=0) if largest is None else largest
    return np.exp(np.maximum(log_likelihood - largest, -50), dtype=np.float32)


def learned_priors(likelihood: np.ndarray, genes_per_prior: int = GENES_PER_PRIOR) -> np.ndarray:
    """Values × genes: each gene's prior, by maximum likelihood (EM) among the genes beside it.

    It counts one further gene that could be anything, so that no value is ruled out.
    """
    n_values, n_genes = likelihood.shape
    n_bins = max(n_genes // genes_per_prior, 1)
    size = n_genes // n_bins
    binned = np.ascontiguousarray(likelihood[:, : n_bins * size].reshape(n_values, n_bins, size).swapaxes(0, 1))
    priors = np.array([_most_likely(genes) for genes in binned]).T + np.float32(1 / (n_values * size))
    return np.repeat(priors / priors.sum(axis=0), np.diff([*range(0, n_bins * size, size), n_genes]), axis=1)


def posteriors(likelihood: np.ndarray, prior: np.ndarray) -> np.ndarray:
    joint = likelihood * prior
    return joint / joint.sum(axis=0)


@kernel
def _most_likely(likelihood: np.ndarray) -> np.ndarray:
    n_values, n_genes = likelihood.shape
    prior = np.full(n_values, 1 / n_values, np.float32)
    total = np.empty(n_genes, np.float32)
    for _ in range(N_ROUNDS):
        total[:] = 0
        for value in range(n_values):
            share = prior[value]
            for gene in range(n_genes):
                total[gene] += share * likelihood[value, gene]
        for gene in range(n_genes):
            total[gene] = np.float32(1) / total[gene]
        for value in range(n_values):
            support = np.float32(0)
            for gene in range(n_genes):
                support += likelihood[value, gene] * total[gene]
            prior[value] = prior[value] * support / n_genes + 1e-7
    return prior
