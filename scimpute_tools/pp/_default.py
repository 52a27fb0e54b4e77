"""The default method: the factor model, at the zeros or at every entry."""

from anndata import AnnData

from .._anndata import keys
from .._anndata.batches import BatchKey
from .._anndata.factors.views import filling, run_view, view_method
from .._anndata.options import GeneMask, Seed, split_arguments
from .._anndata.prepared import Input
from .._docs import documented
from .._dropouts.detectors import Dropouts
from .._engine.model import IMPUTED, Method
from .._methods.factors import View
from .._problems import warn
from ._shared import Params

#: So few imputed genes, among a hundred times as many without evidence, may have passed the test by chance.
_BY_CHANCE = 5


@documented
def impute(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = "auto",
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "imputed",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    reference: AnnData | None = None,
    use_rep: str | None = None,
    subspaces: bool = False,
    dropouts: Dropouts = "neighbors",
    keep_ambient: bool = False,
) -> AnnData | None:
    """Fill the zeros for which the data give evidence, and keep every measured value.

    A zero gets the count that the factor model expects there. It stays zero where the gene is off or only ambient,
    and in every gene that does not vary with the other genes. For a few genes, :func:`~scimpute_tools.get.imputed`
    needs no layer. A model that :func:`~scimpute_tools.tl.fit_factors` has stored for these values is used as it is.

    {imputing}
    {reference, use_rep, subspaces, dropouts, keep_ambient}

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `uns[key_added]`, `var[f"{key_added}_status"]` and
    `var[f"{key_added}_reliability"]`: the share of the gene's deviance that the model explains. With `reference`, it
    also sets `obs[f"{key_added}_unexplained"]`, and `uns[key_added]["reference"]` says how much that added.
    """
    options, params = split_arguments(locals())
    result = run_view(adata, "impute", options, params, dropouts, filling(dropouts, keep_ambient))
    stored = adata if result is None else result
    key = key_added or "imputed"
    n_imputed, n_without = ((stored.var[keys.status(key)] == own).sum() for own in (IMPUTED, "no evidence"))
    if 0 < n_imputed <= min(_BY_CHANCE, n_without / 100) and stored.uns[key]["n_filled"] != 0:
        warn(
            f"impute filled next to nothing: of {n_imputed + n_without:,} genes with zeros, the others predict only "
            f"{n_imputed}. If the zeros were set at random, as in a simulation, pp.scisr(adata, force=True) fills them."
        )
    return result


@documented
def denoise(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = "auto",
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "denoised",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    reference: AnnData | None = None,
    use_rep: str | None = None,
    subspaces: bool = False,
    keep_ambient: bool = False,
) -> AnnData | None:
    """Estimate every entry, measured ones too, with the model of :func:`impute`.

    A gene that other genes cannot predict only loses its counting noise. In reads or TPM, it stays as it was measured.

    {imputing}
    {reference, use_rep, subspaces, keep_ambient}

    Returns
    -------
    None, or a copy if `copy`. Sets what :func:`impute` sets. The layer is dense, unless `mask_var` chooses few genes.
    """
    options, params = split_arguments(locals())
    return run_view(adata, "denoise", options, params, "all", View(denoises=True, keep_ambient=keep_ambient))


def impute_method(data: Input, params: Params) -> Method:
    return view_method(data, params["dropouts"], filling(params["dropouts"], params["keep_ambient"]))


def denoise_method(data: Input, params: Params) -> Method:
    return view_method(data, "all", View(denoises=True, keep_ambient=params["keep_ambient"]))
