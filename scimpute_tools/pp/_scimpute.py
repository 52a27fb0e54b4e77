"""scImpute."""

from __future__ import annotations

from functools import partial
from typing import Any

from anndata import AnnData

from .._anndata.arguments import GeneMask, Seed
from .._anndata.call import Call
from .._anndata.imputation import run_method
from .._anndata.options import mixture_labels
from .._docs import documented
from .._dropouts.guard import Calibrate, Dropouts, guarded, is_calibrated, is_named
from .._dropouts.mixture import fit_mixture_detector, mixture_threshold
from .._engine.model import Fit
from .._engine.population import Population
from .._methods.scimpute import fit_scimpute
from .._problems import check_count, check_number


@documented
def scimpute(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "scimpute",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    dropouts: Dropouts = "mixture",
    calibrate: Calibrate = "auto",
    keep_measured: bool = True,
    labels_key: str | None = None,
    n_clusters: int | None = None,
    threshold: float = 0.5,
    max_donors: int = 500,
) -> AnnData | None:
    """scImpute (Li & Li 2018): predict a cell's likely dropouts from the similar cells of its type.

    `calibrate=False, keep_measured=False` gives the published result.

    Parameters
    ----------
    {adata, layer, use_raw, scale, batch_key, mask_var, gene_symbols, key_added, output_scale}
    {n_jobs, rng, copy, umi}
    {dropouts, calibrate, keep_measured}
    labels_key
        A column of `obs` with cell types. Without it, the cells are clustered.
    n_clusters
        The number of clusters. By default one for every 50 cells, and at most 10.
    threshold
        The dropout probability above which a value is imputed, rather than used to weigh the other cells.
    max_donors
        The most cells that one cell borrows from. Fewer are faster.

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `var[f"{key_added}_status"]` and `uns[key_added]`.
    """
    call = Call("scimpute", locals())
    if (named := mixture_threshold(dropouts)) is not None:
        dropouts, threshold = "mixture", named
    check_number("threshold", threshold, most=1)
    check_count("max_donors", max_donors)
    labels = mixture_labels(adata, labels_key, n_clusters)
    model: dict[str, Any] = {"labels": labels, "n_clusters": n_clusters, "threshold": threshold}
    by_mixture = is_named(dropouts, "mixture")

    def fitter(population: Population) -> Fit:
        calibrated = is_calibrated(calibrate, population.scale.umi)
        return fit_scimpute(population, **model, max_donors=max_donors, valid_only=by_mixture, if_detected=calibrated)

    detector = partial(fit_mixture_detector, **model) if by_mixture else call.dropouts
    # The mixture takes nearly every zero for a dropout, and filling them would make markers of genes that are noise.
    safe = guarded(fitter, detector, calibrate, keep_measured, needs_evidence=by_mixture and bool(calibrate))
    return run_method(call, safe, keep_measured=keep_measured, advice="Try a lower threshold, or fewer clusters.")
