"""The factor model, fitted and stored. It stands alone, since the tests of `_answers` are slow to import."""

from os import PathLike
from pathlib import Path

from anndata import AnnData

from .._anndata import keys
from .._anndata.batches import BatchKey
from .._anndata.factors.ambient import runs_of
from .._anndata.factors.placing import in_new_model, in_reference, reference_record, with_reference_defaults
from .._anndata.factors.stored import store_model
from .._anndata.options import Seed, split_arguments
from .._anndata.output import start
from .._anndata.prepared import Input
from .._docs import documented
from .._factors.ambient.fit import Runs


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
    empty_droplets: AnnData | str | PathLike[str] | None = None,
) -> AnnData | None:
    """Fit the model behind :func:`~scimpute_tools.pp.impute`, and store it in place of a layer.

    :func:`~scimpute_tools.get.imputed` and :func:`~scimpute_tools.get.denoised` then give any gene at once, and other
    data can take this object as their `reference`.

    Parameters
    ----------
    {adata, layer, use_raw, scale, batch_key, gene_symbols, n_jobs, rng, copy, umi, reference, use_rep, subspaces}
    empty_droplets
        The unfiltered matrix of the same run, as an AnnData or a file. Its empty droplets also show ambient RNA from
        cells that `adata` lacks, such as red cells. With several runs, give it the same column of `obs` as `adata`.

    Returns
    -------
    None, or a copy if `copy`. Sets `obsm["X_factors"]`, `varm["factors"]`, `uns["factors"]`, and the entries of `obs`,
    `var` and `varm` whose names start with `factors_`. `var["factors_evidence"]` marks the genes that are imputed, and
    `obs["factors_unexplained"]` the cells that are empty, or unlike the reference. `uns["factors"]["ambient"]` says how
    much ambient RNA was found, and `uns["factors"]["reference"]` how much a reference added.
    """
    options, params = split_arguments(locals())
    options = with_reference_defaults(adata, options, reference, subspaces)
    data, output = start(adata, "fit_factors", options, params)
    runs = _runs(data, empty_droplets)
    if reference is None:
        return store_model(data, in_new_model(data, subspaces, runs), output)
    model = in_reference(data, reference, output.key, runs)
    return store_model(data, model, output, {keys.REFERENCE: reference_record(model, reference)})


def _runs(data: Input, empty_droplets: AnnData | str | PathLike[str] | None) -> Runs:
    if not isinstance(empty_droplets, str | PathLike):
        return runs_of(data, empty_droplets)
    from .._io.opening import opened

    with opened(Path(empty_droplets).expanduser()) as file:
        return runs_of(data, file.data({"batch_key": data.options.batch_key}))
