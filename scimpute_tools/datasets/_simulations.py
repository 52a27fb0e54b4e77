"""Simulated counts, and the scISR paper's log values. Each keeps its truth in a layer."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from scipy.special import expit

from .._anndata import keys
from .._anndata.options import Seed
from .._docs import documented
from .._engine.memory import require_memory
from .._numerics.workers import slices
from .._problems import check_count, check_number

_BASE = 3.0  # the paper's base of 1 would give negative values
_NOISE = 0.15
_CELL_SHIFTS = np.array([-1, 0, 1, 1.5], np.float32)
_GENE_SHIFTS = np.array([-1, 0, 1], np.float32)
_AFFECTED = 0.4  # the share of genes that have dropouts


@documented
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
    {rng}

    Returns
    -------
    Sparse counts in `X`, the counts before dropout in `layers["truth"]`, `obs["label"]`, and each type's fold changes
    in `varm["fold_change"]`.
    """
    _check_size(n_cells, n_genes, bytes_per_entry=24)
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
    label = _equal_groups(n_cells, n_types)
    depths = depth * rng.lognormal(0, 0.2, n_cells)
    truth, observed = [], []
    # Not the engine's blocks, which are tuned for speed: other pieces would draw other data from the same seed.
    for part in slices(n_cells, int(np.clip(2**23 // n_genes, 1, 2048))):
        expected = np.maximum(profiles[label[part]] * depths[part, None], 1e-12)
        dispersion = ((bcv + 1 / np.sqrt(expected)) * gene_spread) ** 2
        rates = rng.gamma(1 / dispersion, expected * dispersion)
        counts = rng.poisson(rates).astype(np.float32)
        truth.append(sp.csr_matrix(counts))
        if dropout_mid is not None:
            is_detected = counts > 0
            lost = expit(dropout_shape * (np.log(rates[is_detected]) - dropout_mid))
            counts[is_detected] *= rng.random(len(lost)) >= lost
        observed.append(sp.csr_matrix(counts))
    values, complete = (sp.vstack(blocks, format="csr") for blocks in (observed, truth))
    return _assemble(values, complete, label, varm={"fold_change": fold_change.T})


@documented
def simulate_uniform_dropout(
    n_cells: int = 1000, n_genes: int = 3000, *, dropout: float = 0.3, rng: Seed = 0
) -> AnnData:
    """The scISR paper's simulation: four cell types, three gene groups, and one dropout rate in 40% of the genes.

    Parameters
    ----------
    n_cells, n_genes
        The size.
    dropout
        The probability that a value of an affected gene becomes zero.
    {rng}

    Returns
    -------
    Dense values on a log2 scale in `X`, the same before dropout in `layers["truth"]`, `obs["label"]`, `var["group"]`
    and `var["dropout_rate"]`.
    """
    return _simulate_shifts(n_cells, n_genes, dropout, 0.0, 0.0, rng)


@documented
def simulate_normal_dropout(
    n_cells: int = 1000, n_genes: int = 3000, *, dropout: float = 0.6, dropout_sd: float = 0.1, rng: Seed = 0
) -> AnnData:
    """Like :func:`simulate_uniform_dropout`, but each affected gene draws its rate from a normal distribution.

    Parameters
    ----------
    n_cells, n_genes
        The size.
    dropout, dropout_sd
        The mean and the standard deviation of the rates, which are then clipped to lie between 0 and 1.
    {rng}

    Returns
    -------
    The same slots as :func:`simulate_uniform_dropout`.
    """
    return _simulate_shifts(n_cells, n_genes, dropout, dropout_sd, 0.0, rng)


@documented
def simulate_correlated_groups(
    n_cells: int = 1000, n_genes: int = 3000, *, dropout: float = 0.6, dropout_sd: float = 0.0, rng: Seed = 0
) -> AnnData:
    """Like :func:`simulate_normal_dropout`, but cells correlate more within their type than between types.

    Each type raises each gene by an amount of its own, uniform between 0 and 2.

    Parameters
    ----------
    n_cells, n_genes
        The size.
    dropout, dropout_sd
        The mean and the standard deviation of the affected genes' dropout rates.
    {rng}

    Returns
    -------
    The same slots as :func:`simulate_uniform_dropout`.
    """
    return _simulate_shifts(n_cells, n_genes, dropout, dropout_sd, 2.0, rng)


def _simulate_shifts(
    n_cells: int, n_genes: int, dropout: float, dropout_sd: float, type_effect: float, seed: Seed
) -> AnnData:
    _check_size(n_cells, n_genes, bytes_per_entry=13)
    check_number("dropout", dropout, 0, 1)
    check_number("dropout_sd", dropout_sd, 0, 1)
    rng = np.random.default_rng(seed)
    label, group = _equal_groups(n_cells, len(_CELL_SHIFTS)), _equal_groups(n_genes, len(_GENE_SHIFTS))
    profiles = _BASE + _CELL_SHIFTS[:, None] + _GENE_SHIFTS[group]
    profiles += type_effect * rng.random(profiles.shape, np.float32)
    truth = profiles[label]
    truth += _NOISE * rng.standard_normal(truth.shape, np.float32)
    np.maximum(truth, 0, out=truth)
    affected = rng.permutation(n_genes) < round(_AFFECTED * n_genes)
    rates = affected * rng.normal(dropout, dropout_sd, n_genes).clip(0, 1)
    adata = _assemble(
        np.where(rng.random(truth.shape, np.float32) >= rates, truth, 0), truth, label, uns={"log1p": {"base": 2}}
    )
    adata.var["group"] = pd.Categorical(group.astype(str))
    adata.var["dropout_rate"] = rates
    return adata


def _equal_groups(size: int, n_groups: int) -> np.ndarray:
    return np.arange(size) * n_groups // size


def _assemble(values: Any, truth: Any, label: np.ndarray, **slots: Any) -> AnnData:
    obs = pd.DataFrame({"label": pd.Categorical(label.astype(str))}, index=[f"cell{i}" for i in range(len(label))])
    var = pd.DataFrame(index=[f"gene{i}" for i in range(values.shape[1])])
    return AnnData(values, obs=obs, var=var, layers={keys.TRUTH: truth}, **slots)


def _check_size(n_cells: int, n_genes: int, bytes_per_entry: int) -> None:
    check_count("n_cells", n_cells)
    check_count("n_genes", n_genes)
    needed = int(n_cells) * int(n_genes) * bytes_per_entry
    require_memory(needed, f"{n_cells:,} cells × {n_genes:,} genes", "Simulate fewer.")
