"""Measures per gene. They take the values as they are: the papers use logarithms."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from .._anndata.arguments import groups_of, open_matrix
from .._docs import documented
from .._engine.matrix import block_rows
from .._numerics.sparse import column_sums, membership
from .._numerics.workers import Workers, slices

_QUARTILES = ["Q1", "Q2", "Q3", "Q4"]


@documented
def dispersion(adata: AnnData, groupby: str, *, layer: str | None = None, n_jobs: int | None = None) -> pd.Series:
    """Each gene's pooled standard deviation within cell types, divided by its standard deviation in all cells.

    It runs from 0, where the types explain everything, to 1. Smoothing lowers it whether or not it is right.

    Parameters
    ----------
    {adata}
    groupby
        A column of `obs` with the cell types.
    {layer, n_jobs}

    Returns
    -------
    A value for each gene; NaN for a constant one.
    """
    matrix, (groups, names) = open_matrix(adata, layer), groups_of(adata, groupby, "groupby")
    sums, squares = np.zeros((len(names), adata.n_vars)), np.zeros(adata.n_vars)
    add_up = partial(_group_sums, membership(groups).tocsc())
    for own_sums, own_squares in matrix.map(add_up, np.arange(adata.n_obs), Workers(n_jobs), "Dispersion"):
        sums += own_sums
        squares += own_squares
    within = squares - (sums**2 / np.bincount(groups)[:, None]).sum(axis=0)
    overall = squares - sums.sum(axis=0) ** 2 / adata.n_obs
    ratio = within.clip(0) / np.where(overall > 1e-12 * squares, overall, np.nan)
    return pd.Series(np.sqrt(ratio), adata.var_names, name="dispersion")


def _group_sums(member: sp.csc_matrix, block: sp.csr_matrix, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    block = block.astype(np.float64)
    return (member[:, rows] @ block).toarray(), np.bincount(block.indices, block.data**2, block.shape[1])


def gene_errors(
    adata: AnnData,
    *,
    truth: str | None = "truth",
    imputed: str | None = "imputed",
    layer: str | None = None,
    filled_only: bool = True,
    min_values: int = 10,
) -> pd.DataFrame:
    """Per gene, how close imputed values are to the true ones, at the entries that were lost or masked.

    Parameters
    ----------
    adata
        Cells × genes.
    truth, imputed, layer
        The layers with the true values, the method's result and the method's input; None for `X`. An entry is scored
        if it is zero in the input and not in the truth.
    filled_only
        Score only the entries that the method filled, as the ADImpute paper does. With False, a zero that was left
        counts as an estimate of zero.
    min_values
        Genes with fewer scored entries get NaN.

    Returns
    -------
    For each gene: `n_values`, `mse`, Pearson's `correlation`, and the `quartile` of its mean in the input among the
    detected genes, from `"Q1"` (lowest) to `"Q4"`.
    """
    matrices = [open_matrix(adata, name) for name in (layer, truth, imputed)]
    totals, sums = np.zeros(adata.n_vars), np.zeros((6, adata.n_vars))
    for part in slices(adata.n_obs, block_rows(adata.n_vars)):
        given, true, filled = (matrix.take(np.arange(part.start, part.stop)) for matrix in matrices)
        totals += column_sums(given)
        scored = (true != 0) > (given != 0)
        cell, gene = (scored.multiply(filled != 0) if filled_only else scored).nonzero()
        x, y = (values.toarray()[cell, gene].astype(np.float64) for values in (true, filled))
        sums += [np.bincount(gene, term, adata.n_vars) for term in (None, x, y, x * x, y * y, x * y)]
    x, y, xx, yy, xy = sums[1:] / np.where(sums[0] >= max(min_values, 1), sums[0], np.nan)
    spread_x, spread_y = (np.where(s - m**2 > 1e-12 * s, s - m**2, np.nan) for m, s in [(x, xx), (y, yy)])
    rank = pd.Series(np.where(totals != 0, totals, np.nan)).rank(pct=True).to_numpy()
    columns = {
        "n_values": sums[0].astype(np.int64),
        "mse": (xx - 2 * xy + yy).clip(0),
        "correlation": ((xy - x * y) / np.sqrt(spread_x * spread_y)).clip(-1, 1),
        "quartile": pd.cut(rank, np.linspace(0, 1, 5), labels=_QUARTILES),
    }
    return pd.DataFrame(columns, index=adata.var_names)


def errors_by_quartile(errors: pd.DataFrame) -> pd.DataFrame:
    """For each expression quartile, the number of scored genes and their median `mse` and `correlation`.

    Parameters
    ----------
    errors
        The result of :func:`gene_errors`.
    """
    return errors.groupby("quartile", observed=False).agg(
        n_genes=("mse", "count"), mse=("mse", "median"), correlation=("correlation", "median")
    )
