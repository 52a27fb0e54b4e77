"""kNN-smoothing."""

from __future__ import annotations

from functools import partial

from anndata import AnnData

from .._anndata.arguments import GeneMask, Seed
from .._anndata.call import Call
from .._anndata.imputation import run_method
from .._docs import documented
from .._dropouts.guard import Dropouts, guarded
from .._methods.knn_smoothing import fit_knn_smoothing
from .._problems import check_count, check_number


@documented
def knn_smoothing(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "knn_smoothing",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    dropouts: Dropouts = "neighbors",
    keep_measured: bool = True,
    k: int = 16,
    n_comps: int = 10,
    dither: float = 0.03,
) -> AnnData | None:
    """kNN-smoothing (Wagner, Yan & Yanai 2018): pool each cell's counts with those of its nearest neighbours.

    `dropouts="all", keep_measured=False` gives the published result, at each cell's own depth.

    Parameters
    ----------
    {adata, layer, use_raw, scale, batch_key, mask_var, gene_symbols, key_added, output_scale}
    {n_jobs, rng, copy, umi}
    {dropouts, keep_measured}
    k
        The number of cells to pool, the cell itself included.
    n_comps
        The number of principal components in which to look for neighbours.
    dither
        The noise added to each component, as a share of its range. It keeps cells from clumping.

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `var[f"{key_added}_status"]` and `uns[key_added]`.
    """
    call = Call("knn_smoothing", locals())
    check_count("k", k)
    check_count("n_comps", n_comps)
    check_number("dither", dither)
    fitter = guarded(
        partial(fit_knn_smoothing, k=k, n_comps=n_comps, dither=dither), call.dropouts, False, keep_measured
    )
    return run_method(call, fitter, keep_measured=keep_measured, advice="Try a larger k, or dropouts='all'.")
