"""Markers and co-expression."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import gene_names, seed_of
from .._anndata.batches import AUTO, BatchKey
from .._anndata.factors.answers import Comparisons, find_markers
from .._anndata.factors.coexpression import CellMask, cell_mask, rates_of
from .._anndata.factors.values import source_of
from .._anndata.options import Seed
from .._anndata.output import record_in, reserve
from .._anndata.rankings import grouping_for_scanpy, refuse_estimates
from .._docs import documented
from .._numerics.workers import Workers, serial_libraries
from .._problems import check_count, check_number
from ._with_model import model_details, with_model


@documented
def markers(
    adata: AnnData,
    groupby: str,
    *,
    groups: str | Sequence[str] | None = None,
    reference: str = "rest",
    batch_key: BatchKey = AUTO,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    key_added: str = keys.MARKERS,
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Find each group's markers, ranked by the factor model and tested on the measured values.

    P-values treat cells as replicates, and do not hold for clusters that were found from these same genes.

    Parameters
    ----------
    adata
        Cells × genes. If it holds no model, :func:`fit_factors` is run first.
    groupby
        A column of `obs` with the groups, such as cell types.
    groups
        The groups to find markers of. By default, all.
    reference
        The group to compare with, or `"rest"` for all other cells.
    batch_key
        One column of `obs` or several. Cells are compared only with cells of their own batch. `"auto"` takes the usual
        columns of samples and conditions, and warns of groups that cannot be told from them. None pools all cells.
    {fitted: layer, fitted: use_raw}
    gene_symbols
        A column of `var`, which is only recorded. The table holds `var_names`, which scanpy's functions translate if
        you give them the same argument.
    {key_added, n_jobs, rng, copy}

    Returns
    -------
    None, or a copy if `copy`. Sets `uns[key_added]` as :func:`scanpy.tl.rank_genes_groups` does: `names`, `scores`,
    `logfoldchanges` (shrunk, of log2), `pvals`, `pvals_adj`, `pts` and `pts_rest`. It also has the changes'
    `standard_errors`, and `study` names the columns of samples that were used. If a group's name has a slash,
    `pts_table` holds the shares in place of `pts` and `pts_rest`. If the groups are numbers,
    `obs[f"{key_added}_groups"]` gets them as text, which scanpy needs.
    """
    params: dict[str, Any] = {"groupby": groupby, "groups": groups, "reference": str(reference), "batch_key": batch_key}
    params |= {"layer": layer, "gene_symbols": gene_symbols, "key_added": key_added, "rng": rng}
    output = reserve(adata, "markers", key_added, params, copy)
    comparisons = Comparisons(adata, groupby, groups, reference, batch_key)
    refuse_estimates(adata, _fitted_layer(adata) if layer is None and not use_raw else layer, use_raw)
    samples = AUTO if batch_key is None else batch_key
    with with_model(adata, copy, layer, use_raw, batch_key=samples, n_jobs=n_jobs, rng=rng) as fitted:
        source = source_of(fitted, layer, use_raw, n_jobs, prefer_raw=True)
        gene_names(source.data, gene_symbols)
        tables = find_markers(source, comparisons)
    params["groupby"], obs = grouping_for_scanpy(adata, groupby, key_added)
    params |= {"method": "factors", "corr_method": "benjamini-hochberg", "use_raw": source.data is not fitted}
    params["reference"] = comparisons.reference
    if layer is None and not params["use_raw"]:
        params["layer"] = _fitted_layer(fitted)
    return replace(output, params=params).store_in(fitted, tables | model_details(fitted), obs=obs)


@documented
def coexpression(
    adata: AnnData,
    *,
    n_partners: int = 30,
    min_correlation: float = 0.1,
    mask_obs: CellMask = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    key_added: str = keys.COEXPRESSION,
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Find each gene's closest partners, by the correlations of :func:`~scimpute_tools.get.coexpression`.

    Parameters
    ----------
    adata
        Cells × genes. If it holds no model, :func:`fit_factors` is run first, with `layer` and `use_raw`.
    n_partners
        The most partners of a gene: those of the largest correlations, of either sign.
    min_correlation
        Weaker partners are left out.
    {mask_obs, layer, use_raw, key_added, n_jobs, rng, copy}

    Returns
    -------
    None, or a copy if `copy`. Sets `uns[key_added]` and the sparse `varp[key_added]`, where row `i` holds the
    correlations of gene `i` with its partners.
    """
    check_count("n_partners", n_partners, most=1000)
    check_number("min_correlation", min_correlation, most=1)
    params: dict[str, Any] = {"n_partners": n_partners, "min_correlation": min_correlation, "key_added": key_added}
    params |= {"layer": layer, "use_raw": use_raw, "rng": rng}
    params["mask_obs"] = mask_obs if isinstance(mask_obs, str | None) else "<mask>"
    output = reserve(adata, "coexpression", key_added, params, copy)
    mask, workers = cell_mask(adata, mask_obs), Workers(n_jobs)
    with with_model(adata, copy, layer, use_raw, n_jobs=n_jobs, rng=rng) as fitted:
        rates, residual = rates_of(fitted, adata.var_names, np.arange(adata.n_vars), mask, workers)
        with serial_libraries():
            partners = rates.partners(residual, n_partners, min_correlation, np.random.default_rng(seed_of(rng)))
    return output.store_in(fitted, model_details(fitted), varp={key_added: partners})


def _fitted_layer(adata: AnnData) -> str | None:
    """The layer that the model was fitted on, if both are there."""
    layer = record_in(adata, keys.FACTORS).get("params", {}).get("layer")
    return layer if layer in adata.layers else None
