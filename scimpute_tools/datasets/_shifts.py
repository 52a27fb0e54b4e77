"""The scISR paper's simulations: log values, shifted by cell type and by gene group."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.options import Seed
from .._problems import check_number
from ._simulation import assemble, check_size, equal_groups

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


def _simulate_shifts(
    n_cells: int, n_genes: int, dropout: float, dropout_sd: float, type_effect: float, seed: Seed
) -> AnnData:
    check_size(n_cells, n_genes, bytes_per_entry=13)
    check_number("dropout", dropout, 0, 1)
    check_number("dropout_sd", dropout_sd, 0, 1)
    rng = np.random.default_rng(seed)
    label, group = equal_groups(n_cells, len(_CELL_SHIFTS)), equal_groups(n_genes, len(_GENE_SHIFTS))
    profiles = _BASE + _CELL_SHIFTS[:, None] + _GENE_SHIFTS[group]
    profiles += type_effect * rng.random(profiles.shape, np.float32)
    truth = profiles[label]
    truth += _NOISE * rng.standard_normal(truth.shape, np.float32)
    np.maximum(truth, 0, out=truth)
    affected = rng.permutation(n_genes) < round(_AFFECTED * n_genes)
    rates = affected * rng.normal(dropout, dropout_sd, n_genes).clip(0, 1)
    adata = assemble(truth * (rng.random(truth.shape, np.float32) >= rates), truth, label, uns={"log1p": {"base": 2}})
    adata.var["group"], adata.var["dropout_rate"] = pd.Categorical(group.astype(str)), rates
    return adata
