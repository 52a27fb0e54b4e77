"""The factor model, fitted and stored. It stands alone, since the tests of `_answers` are slow to import."""

from anndata import AnnData

from .._anndata.batches import BatchKey
from .._anndata.factors.placing import in_new_model, in_reference, with_reference_defaults
from .._anndata.factors.stored import store_model
from .._anndata.options import Seed, split_arguments
from .._anndata.output import start
from .._docs import documented


@documented
def fit_factors(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = "auto",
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
    options, params = split_arguments(locals())
    options = with_reference_defaults(adata, options, reference, subspaces, places_anew=True)
    data, output = start(adata, "fit_factors", options, params)
    model = in_new_model(data, subspaces) if reference is None else in_reference(data, reference, output.key)
    return store_model(data, model, output)
