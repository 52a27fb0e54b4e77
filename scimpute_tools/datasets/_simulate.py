"""Simulated data, each with its truth in `layers["truth"]`."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData
from scipy.special import expit

from .._boundary import keys
from .._boundary.arguments import Seed
from .._engine.collect import available_memory
from .._engine.matrix import block_rows
from .._engine.workers import slices

_BASE = 3.0  # the paper's base of 1 would give negative values
_NOISE = 0.15
_CELL_SHIFTS = np.array([-1, 0, 1, 1.5], np.float32)
_GENE_SHIFTS = np.array([-1, 0, 1], np.float32)
_AFFECTED = 0.4  # the share of genes that have dropouts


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
    rng
        A seed or a NumPy generator.

    Returns
    -------
    Dense values on a log2 scale in `X`, the same before dropout in `layers["truth"]`, `obs["label"]`, `var["group"]`
    and `var["dropout_rate"]`.
    """
    return _simulate_shifts(n_cells, n_genes, dropout, 0.0, 0.0, rng)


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
    rng
        A seed or a NumPy generator.

    Returns
    -------
    The same slots as :func:`simulate_uniform_dropout`.
    """
    return _simulate_shifts(n_cells, n_genes, dropout, dropout_sd, 0.0, rng)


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
    rng
        A seed or a NumPy generator.

    Returns
    -------
    The same slots as :func:`simulate_uniform_dropout`.
    """
    return _simulate_shifts(n_cells, n_genes, dropout, dropout_sd, 2.0, rng)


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
    _check_size(n_cells, n_genes, bytes_per_entry=24)
    _check_count("n_types", n_types)
    _check_range(de_share=(de_share, 0, 1), depth=(depth, 1, 1e7), bcv=(bcv, 0, 10), de_strength=(de_strength, 0, 10))
    _check_range(dropout_mid=(dropout_mid or 0, -100, 100), dropout_shape=(dropout_shape, -100, 100))
    rng = np.random.default_rng(rng)
    means = rng.gamma(0.6, 1 / 0.3, n_genes)
    means = np.where(rng.random(n_genes) < 0.05, np.median(means) * rng.lognormal(4, 0.5, n_genes), means)
    shape = n_types, n_genes
    direction = rng.choice([-1, 0, 1], shape, p=[de_share / 2, 1 - de_share, de_share / 2])
    fold_change = np.exp(direction * rng.normal(de_strength, 0.4, shape))
    profiles = means * fold_change
    profiles /= profiles.sum(axis=1, keepdims=True)
    gene_spread = np.sqrt(60 / rng.chisquare(60, n_genes))
    label, depths = _equal_groups(n_cells, n_types), depth * rng.lognormal(0, 0.2, n_cells)
    truth, observed = [], []
    for part in slices(n_cells, block_rows(n_genes)):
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
    return _assemble(values, complete, label, varm={"fold_change": fold_change.T})


def _simulate_shifts(
    n_cells: int, n_genes: int, dropout: float, dropout_sd: float, type_effect: float, seed: Seed
) -> AnnData:
    _check_size(n_cells, n_genes, bytes_per_entry=13)
    _check_range(dropout=(dropout, 0, 1), dropout_sd=(dropout_sd, 0, 1))
    rng = np.random.default_rng(seed)
    label, group = _equal_groups(n_cells, len(_CELL_SHIFTS)), _equal_groups(n_genes, len(_GENE_SHIFTS))
    profiles = _BASE + _CELL_SHIFTS[:, None] + _GENE_SHIFTS[group]
    profiles += type_effect * rng.random(profiles.shape, np.float32)
    truth = profiles[label]
    truth += _NOISE * rng.standard_normal(truth.shape, np.float32)
    np.maximum(truth, 0, out=truth)
    affected = rng.permutation(n_genes) < round(_AFFECTED * n_genes)
    rates = affected * rng.normal(dropout, dropout_sd, n_genes).clip(0, 1)
    adata = _assemble(truth * (rng.random(truth.shape, np.float32) >= rates), truth, label, uns={"log1p": {"base": 2}})
    adata.var["group"], adata.var["dropout_rate"] = pd.Categorical(group.astype(str)), rates
    return adata


def _equal_groups(size: int, n_groups: int) -> np.ndarray:
    return np.arange(size) * n_groups // size


def _assemble(values: Any, truth: Any, label: np.ndarray, **slots: Any) -> AnnData:
    obs = pd.DataFrame({"label": pd.Categorical(label.astype(str))}, index=[f"cell{i}" for i in range(len(label))])
    var = pd.DataFrame(index=[f"gene{i}" for i in range(values.shape[1])])
    return AnnData(values, obs=obs, var=var, layers={keys.TRUTH: truth}, **slots)


def _check_size(n_cells: int, n_genes: int, bytes_per_entry: int) -> None:
    _check_count("n_cells", n_cells)
    _check_count("n_genes", n_genes)
    if (needed := int(n_cells) * int(n_genes) * bytes_per_entry) > (available := available_memory()):
        raise MemoryError(
            f"{n_cells:,} cells × {n_genes:,} genes would take about {needed / 1e9:.1f} GB, and "
            f"{available / 1e9:.1f} GB of memory is free. Simulate fewer."
        )


def _check_count(name: str, value: int) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise ValueError(f"{name} must be a positive whole number, not {value!r}.")


def _check_range(**arguments: tuple[float, float, float]) -> None:
    for name, (value, low, high) in arguments.items():
        if not low <= value <= high:
            raise ValueError(f"{name} must lie between {low:g} and {high:g}, not {value!r}.")
