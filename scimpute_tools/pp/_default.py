"""The default method: the factor model, at the zeros or at every entry."""

from anndata import AnnData

from .._anndata.batches import BatchKey
from .._anndata.factors.placing import with_reference_defaults
from .._anndata.factors.views import run_view
from .._anndata.options import GeneMask, Seed, split_arguments
from .._anndata.output import start
from .._docs import documented
from .._dropouts.detectors import Dropouts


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
) -> AnnData | None:
    """Fill the zeros for which the data give evidence, and keep every measured value.

    A zero gets the count that the factor model expects there. It stays zero where the gene is off, and in every gene
    that does not vary with the other genes. For a few genes, :func:`~scimpute_tools.get.imputed` needs no layer.

    {imputing}
    {reference, use_rep, subspaces, dropouts}

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `uns[key_added]`, `var[f"{key_added}_status"]` and
    `var[f"{key_added}_reliability"]`: the share of the gene's deviance that the model explains. With `reference`, it
    also sets `obs[f"{key_added}_unexplained"]`.
    """
    options, params = split_arguments(locals())
    options = with_reference_defaults(adata, options, reference, subspaces)
    data, output = start(adata, "impute", options, params)
    return run_view(data, output, reference, subspaces, dropouts)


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
) -> AnnData | None:
    """Estimate every entry, measured ones too, with the model of :func:`impute`.

    A gene that other genes cannot predict only loses its counting noise. In reads or TPM, it stays as it was measured.

    {imputing}
    {reference, use_rep, subspaces}

    Returns
    -------
    None, or a copy if `copy`. Sets what :func:`impute` sets. The layer is dense, unless `mask_var` chooses few genes.
    """
    options, params = split_arguments(locals())
    options = with_reference_defaults(adata, options, reference, subspaces)
    data, output = start(adata, "denoise", options, params)
    return run_view(data, output, reference, subspaces, dropouts="all", denoise=True)
