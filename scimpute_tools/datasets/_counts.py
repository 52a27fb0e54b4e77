"""Simulated counts."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp
from anndata import AnnData
from scipy.special import expit

from .._anndata.options import Seed
from .._numerics.workers import slices
from .._problems import check_count, check_number
from ._simulation import assemble, check_size, equal_groups


def simulate_counts(
    n_cells: int = 1000,
    n_genes: int = 3000,
    *,
    n_types: int = 3,
    depth: float = 12_000,
    de_share: float = 0.1,
    de_strength: float = 0.5,
    bcv: float = 0.1,
    dropout_mid: float | None = 2.5,
    dropout_shape: float = -1.0,
    rng: Seed = 0,
) -> AnnData:
    """Negative binomial counts with logistic dropout, in the manner of Splatter.

    Parameters
    ----------
    n_cells, n_genes
        The size.
    n_types
        The number of cell types, which are equally large.
    depth
        The median total count of a cell before dropout.
    de_share
        The share of genes that each type turns up or down.
    de_strength
        The mean natural logarithm of those fold changes.
    bcv
        The biological coefficient of variation of highly expressed genes. It is larger for the others.
    dropout_mid
        The natural logarithm of the mean at which half of the values drop out. None gives no dropout.
    dropout_shape
        The slope of the log odds of dropout against the logarithm of the mean.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    Sparse counts in `X`, the counts before dropout in `layers["truth"]`, `obs["label"]`, and each type's fold changes
    in `varm["fold_change"]`.
    """
    check_size(n_cells, n_genes, bytes_per_entry=24)
    check_count("n_types", n_types)
    check_number("de_share", de_share, 0, 1)
    check_number("depth", depth, 1, 1e7)
    check_number("bcv", bcv, 0, 10)
    check_number("de_strength", de_strength, 0, 10)
    check_number("dropout_mid", dropout_mid or 0, -100, 100)
    check_number("dropout_shape", dropout_shape, -100, 100)
    rng = np.random.default_rng(rng)
    means = rng.gamma(0.6, 1 / 0.3, n_genes)
    means = np.where(rng.random(n_genes) < 0.05, np.median(means) * rng.lognormal(4, 0.5, n_genes), means)
    shape = n_types, n_genes
    direction = rng.choice([-1, 0, 1], shape, p=[de_share / 2, 1 - de_share, de_share / 2])
    fold_change = np.exp(direction * rng.normal(de_strength, 0.4, shape))
    profiles = means * fold_change
    profiles /= profiles.sum(axis=1, keepdims=True)
    gene_spread = np.sqrt(60 / rng.chisquare(60, n_genes))
    label, depths = equal_groups(n_cells, n_types), depth * rng.lognormal(0, 0.2, n_cells)
    truth, observed = [], []
    # Not the engine's blocks, which are tuned for speed: other pieces would draw other data from the same seed.
    for part in slices(n_cells, int(np.clip(2**23 // n_genes, 1, 2048))):
        expected = np.maximum(profiles[label[part]] * depths[part, None], 1e-12)
        dispersion = ((bcv + 1 / np.sqrt(expected)) * gene_spread) ** 2
        rates = rng.gamma(1 / dispersion, expected * dispersion)
        counts = rng.poisson(rates).astype(np.float32)
        truth.append(sp.csr_matrix(counts))
        if dropout_mid is not None:
            seen = counts > 0
            lost = expit(dropout_shape * (np.log(rates[seen]) - dropout_mid))
            counts[seen] *= rng.random(len(lost)) >= lost
        observed.append(sp.csr_matrix(counts))
    values, complete = (sp.vstack(blocks, format="csr") for blocks in (observed, truth))
    return assemble(values, complete, label, varm={"fold_change": fold_change.T})
