"""Any gene on demand, from a stored model."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.arguments import check_adata, gene_columns, gene_names
from .._anndata.factors.coexpression import CellMask, cell_mask, rates_of
from .._anndata.factors.values import Columns, gene_list, source_of
from .._anndata.prediction import is_for_plots
from .._anndata.raw import raw_data
from .._docs import documented
from .._numerics.workers import Workers, serial_libraries

#: More genes than this are for `tl.coexpression`, which keeps only each gene's partners.
MAX_GENES = 5000


@documented
def imputed(
    adata: AnnData,
    genes: str | Sequence[str],
    *,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    output_scale: str = "input",
    keep_ambient: bool = False,
    n_jobs: int | None = None,
) -> AnnData:
    """Get some genes with their zeros filled, to see where they are on.

    The values are those of :func:`~scimpute_tools.pp.impute`, but no layer is needed.

    Parameters
    ----------
    {fitted: adata, genes, fitted: layer, fitted: use_raw, gene_symbols, output_scale, keep_ambient, n_jobs}

    Returns
    -------
    An AnnData of these genes, with the cells' `obs` and `obsm`, ready for scanpy's plots. `var["status"]`
    says whether each gene was imputed, or why not.
    """
    columns = columns_of(adata, gene_list(genes), layer, use_raw, gene_symbols, n_jobs)
    return _as_data(adata, columns, *columns.estimated(False, output_scale, keep_ambient))


@documented
def denoised(
    adata: AnnData,
    genes: str | Sequence[str],
    *,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    output_scale: str = "input",
    keep_ambient: bool = False,
    n_jobs: int | None = None,
) -> AnnData:
    """Get some genes with every value estimated, for scatter plots and trends.

    The values are those of :func:`~scimpute_tools.pp.denoise`, but no layer is needed.

    Parameters
    ----------
    {fitted: adata, genes, fitted: layer, fitted: use_raw, gene_symbols, output_scale, keep_ambient, n_jobs}

    Returns
    -------
    An AnnData of these genes, as from :func:`imputed`.
    """
    columns = columns_of(adata, gene_list(genes), layer, use_raw, gene_symbols, n_jobs)
    return _as_data(adata, columns, *columns.estimated(True, output_scale, keep_ambient))


def _as_data(adata: AnnData, columns: Columns, values: np.ndarray, status: np.ndarray) -> AnnData:
    return AnnData(values, var=columns.var.assign(status=pd.Categorical(status)), **for_plots(adata))


def for_plots(adata: AnnData) -> dict[str, Any]:
    """Copies of what scanpy's plots need to know of the cells."""
    uns = {name: deepcopy(value) for name, value in adata.uns.items() if is_for_plots(name)}
    return {"obs": adata.obs.copy(), "obsm": {name: value.copy() for name, value in adata.obsm.items()}, "uns": uns}


def columns_of(
    adata: AnnData, genes: list[str], layer: str | None, use_raw: bool | None, symbols: str | None, n_jobs: int | None
) -> Columns:
    """Those genes' measured values, with the stored model."""
    return Columns.of(source_of(adata, layer, use_raw, n_jobs, genes, symbols), genes, symbols)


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
