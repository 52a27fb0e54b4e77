"""The factor model, fitted and stored."""

from __future__ import annotations

from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import Seed
from .._anndata.call import Call
from .._anndata.factors.placing import in_new_model, in_reference, with_reference_defaults
from .._anndata.factors.stored import check_keys, store_model
from .._docs import documented


@documented
def fit_factors(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    reference: AnnData | None = None,
    use_rep: str | None = None,
    subspaces: bool = False,
) -> AnnData | None:
    """Fit the model behind :func:`~scimpute_tools.pp.impute`, and store it in place of a layer.

    :func:`~scimpute_tools.get.imputed` and :func:`~scimpute_tools.get.denoised` then give any gene at once, and other
    data can take this object as their `reference`.

    Parameters
    ----------
    {adata, layer, use_raw, scale, batch_key, gene_symbols, n_jobs, rng, copy, umi, reference, use_rep, subspaces}

    Returns
    -------
    None, or a copy if `copy`. Sets `obsm["X_factors"]`, `varm["factors"]`, `uns["factors"]`, and the entries of `obs`,
    `var` and `varm` whose names start with `factors_`. `var["factors_evidence"]` marks the genes that are imputed, and
    `obs["factors_unexplained"]` the cells that are not.
    """
    given = with_reference_defaults(locals())
    check_keys(adata)
    call = Call("fit_factors", given, key=keys.FACTORS)
    return store_model(call, in_new_model(call) if reference is None else in_reference(call, reference))
