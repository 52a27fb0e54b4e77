"""Correlations between genes."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd
from anndata import AnnData

from .._anndata.arguments import check_adata, gene_columns, gene_names
from .._anndata.factors.coexpression import CellMask, cell_mask, rates_of
from .._anndata.factors.values import gene_list
from .._anndata.raw import raw_data
from .._docs import documented
from .._numerics.workers import Workers, serial_libraries

#: More genes than this are for `tl.coexpression`, which keeps only each gene's partners.
MAX_GENES = 5000


@documented
def coexpression(
    adata: AnnData,
    genes: Sequence[str],
    *,
    mask_obs: CellMask = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Estimate how strongly genes go together, neither weakened by counting noise nor inflated by smoothing.

    These are correlations of the cells' true expression, on a linear scale. They come from the stored model, and from
    the measured values where two genes agree far beyond it.

    Parameters
    ----------
    {fitted: adata}
    genes
        Up to 5,000 genes, of `adata` or of its `raw`.
    {mask_obs, gene_symbols, n_jobs}

    Returns
    -------
    A table of genes × genes.
    """
    check_adata(adata)
    if len(names := gene_list(genes)) > MAX_GENES:
        raise ValueError(f"{len(names):,} genes are more than {MAX_GENES:,}. tl.coexpression takes any number.")
    in_raw = adata.raw is not None and not pd.Index(names).isin(gene_names(adata, gene_symbols)).all()
    data = raw_data(adata) if in_raw else adata
    columns = gene_columns(gene_names(data, gene_symbols), names)
    rates, residual = rates_of(adata, data.var_names, columns, cell_mask(adata, mask_obs), Workers(n_jobs))
    with serial_libraries():
        return pd.DataFrame(rates.correlations(residual), names, names)
