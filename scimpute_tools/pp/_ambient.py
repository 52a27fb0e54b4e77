"""The measured values without ambient RNA, for other tools."""

from anndata import AnnData

from .._anndata.batches import BatchKey
from .._anndata.factors.cleaning import run_cleaning
from .._anndata.factors.placing import with_reference_defaults
from .._anndata.options import Seed, split_arguments
from .._anndata.output import start
from .._docs import documented


@documented
def remove_ambient(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = "auto",
    gene_symbols: str | None = None,
    key_added: str = "cleaned",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    reference: AnnData | None = None,
) -> AnnData | None:
    """Take out the molecules that came from other cells, and add nothing.

    Each run's soup is learned from the markers that turn up in cells that lack them, so it takes neither labels nor
    empty droplets. A model that :func:`~scimpute_tools.tl.fit_factors` has stored for these values is used as it
    is, with the empty droplets that it was given. Reads and TPM pass through. See :doc:`/methods/ambient`.

    Parameters
    ----------
    {adata, layer, use_raw, scale}
    batch_key
        A column of `obs` with the runs, each of which has a soup of its own, or a list of columns. `"auto"` takes the
        usual columns of libraries, or else of samples. With None, all cells are one run.
    {gene_symbols, key_added, n_jobs, rng, copy, umi, reference}

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, which is sparse, never above the input, and whole where the
    input is. `obs[f"{key_added}_ambient"]` is the share of each cell's molecules that are ambient, and
    `uns[key_added]["ambient"]` has each run's share and leading genes.
    """
    options, params = split_arguments(locals())
    data, output = start(adata, "remove_ambient", with_reference_defaults(adata, options, reference), params)
    return run_cleaning(data, output, options, reference)
