"""Markers and co-expression, from the factor model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata import keys, store
from .._anndata.arguments import Seed, check_adata, gene_names, seed_of
from .._anndata.factors.answers import CellMask, Comparisons, cell_mask, find_markers, rates_of
from .._anndata.factors.values import source_of
from .._docs import documented
from .._engine.workers import Workers, serial_libraries
from .._problems import check_count, check_number
from ._fit_factors import fit_factors


@documented
def markers(
    adata: AnnData,
    groupby: str,
    *,
    groups: str | Sequence[str] | None = None,
    reference: str = "rest",
    batch_key: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    key_added: str = keys.MARKERS,
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Find each group's markers, ranked by the factor model and tested on the measured values.

    The error rate covers cells and not donors, and groups that were not found by clustering these same genes.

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
        A column of `obs`. Cells are compared only with cells of their own batch.
    {fitted: layer, fitted: use_raw, gene_symbols, key_added, n_jobs, rng, copy}

    Returns
    -------
    None, or a copy if `copy`. Sets `uns[key_added]` as :func:`scanpy.tl.rank_genes_groups` does: `names`, `scores`,
    `logfoldchanges` (shrunk, of log2), `pvals` and `pvals_adj`. It also has the changes' `standard_errors`.
    """
    params = {name: value for name, value in locals().items() if name not in ("adata", "n_jobs", "copy")}
    check_adata(adata)
    store.check_key(adata, key_added, None)
    comparisons, seed = Comparisons(adata, groupby, groups, reference, batch_key), seed_of(rng)
    with_model = _with_model(adata, copy, layer, use_raw, batch_key=batch_key, n_jobs=n_jobs, rng=rng)
    source = source_of(with_model, layer, use_raw, n_jobs, prefer_raw=True)
    tables = find_markers(source, comparisons, gene_names(source.data, gene_symbols), seed)
    params |= {"method": "factors", "corr_method": "benjamini-hochberg", "use_raw": source.data is not with_model}
    record = store.record("markers", params | {"reference": str(reference)}) | tables
    result = store.store(with_model, copy and with_model is adata, uns={key_added: record})
    return with_model if copy and result is None else result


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
    params = {name: value for name, value in locals().items() if name not in ("adata", "n_jobs", "copy")}
    check_adata(adata)
    store.check_key(adata, key_added, None)
    if key_added in adata.varp and key_added not in adata.uns:
        raise ValueError(f"varp[{key_added!r}] exists and is not a result of scimpute-tools. Choose another key_added.")
    check_count("n_partners", n_partners, most=1000)
    check_number("min_correlation", min_correlation, most=1)
    mask, workers = cell_mask(adata, mask_obs), Workers(n_jobs)
    with_model = _with_model(adata, copy, layer, use_raw, n_jobs=n_jobs, rng=rng)
    rates = rates_of(with_model, adata.var_names, np.arange(adata.n_vars), mask, workers)
    with serial_libraries():
        partners = rates.partners(n_partners, min_correlation, np.random.default_rng(seed_of(rng)))
    params["mask_obs"] = mask_obs if isinstance(mask_obs, str | None) else "<mask>"
    slots = {"varp": {key_added: partners}, "uns": {key_added: store.record("coexpression", params)}}
    result = store.store(with_model, copy and with_model is adata, **slots)
    return with_model if copy and result is None else result


def _with_model(adata: AnnData, copy: bool, layer: str | None, use_raw: bool | None, **options: Any) -> AnnData:
    """`adata` if it has a model. Otherwise it gets one, or with `copy` its copy does."""
    if keys.FACTORS in adata.uns:
        return adata
    if use_raw is None:  # as in scanpy's own test
        use_raw = layer is None and adata.raw is not None
    fitted = fit_factors(adata, layer=layer, use_raw=use_raw, copy=copy, **options)
    return adata if fitted is None else fitted
