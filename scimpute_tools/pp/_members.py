"""The published methods that ADImpute's ensemble chooses among, besides its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from anndata import AnnData

from .._boundary import keys
from .._boundary.arguments import GeneMask, Seed
from .._boundary.call import Call
from .._boundary.groupwise import groupwise_layer
from .._boundary.imputation import run_method
from .._boundary.options import GeneValues, gene_values, mixture_labels
from .._detectors.guard import Calibrate, Dropouts, guarded, is_calibrated, is_named
from .._detectors.mixture import fit_mixture_detector, mixture_threshold
from .._docs import documented
from .._engine.cells import Cells
from .._engine.model import Fit
from .._engine.population import Population
from .._estimators.drimpute import fit_drimpute
from .._estimators.knn_smoothing import fit_knn_smoothing
from .._estimators.saver import fit_saver
from .._estimators.scimpute import fit_scimpute
from .._estimators.scrabble import fit_scrabble
from .._problems import check_count, check_number

_ADVICE = "With dropouts='all', every zero is a candidate."


@documented
def scimpute(
    adata: AnnData,
    *,
    layer: str | None = None,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    key_added: str = "scimpute",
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
    {adata, layer, scale, batch_key, mask_var, key_added, n_jobs, rng, copy, umi}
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
    if isinstance(dropouts, str) and dropouts.startswith("mixture:"):
        dropouts, threshold = "mixture", mixture_threshold(dropouts)
    check_number("threshold", threshold, most=1)
    check_count("max_donors", max_donors)
    labels = mixture_labels(adata, labels_key, n_clusters)
    model: dict[str, Any] = {"labels": labels, "n_clusters": n_clusters, "threshold": threshold}
    by_mixture = is_named(dropouts, "mixture")
    calibrated = is_calibrated(calibrate, call.scale.umi)
    fitter = partial(fit_scimpute, **model, max_donors=max_donors, valid_only=by_mixture, if_detected=calibrated)
    detector = partial(fit_mixture_detector, **model) if by_mixture else dropouts
    # The mixture takes nearly every zero for a dropout, and filling them would make markers of genes that are noise.
    safe = guarded(fitter, detector, calibrate, keep_measured, needs_evidence=by_mixture and bool(calibrate))
    return run_method(call, safe, keep_measured=keep_measured, advice="Try a lower threshold, or fewer clusters.")


@documented
def drimpute(
    adata: AnnData,
    *,
    layer: str | None = None,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    key_added: str = "drimpute",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    dropouts: Dropouts = "neighbors",
    calibrate: Calibrate = "auto",
    ks: Sequence[int] = (10, 11, 12, 13, 14, 15),
) -> AnnData | None:
    """DrImpute (Gong et al. 2018): fill a zero with the gene's mean in the cell's cluster, over many clusterings.

    `dropouts="all", calibrate=False` gives the published result.

    Parameters
    ----------
    {adata, layer, scale, batch_key, mask_var, key_added, n_jobs, rng, copy, umi}
    {dropouts}
    calibrate
        Average the counts, not their logarithms. A mean of logarithms, once unlogged, is far too low for UMI data.
        `"auto"` does so for UMI data that are not logged. False gives the published behaviour.
    ks
        The numbers of clusters. Each is used with Spearman's and with Pearson's correlation between cells.

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `var[f"{key_added}_status"]` and `uns[key_added]`.
    """
    call = Call("drimpute", locals())
    if np.ndim(ks) != 1 or not len(ks):
        raise ValueError(f"ks must list one or more numbers of clusters, not {ks!r}.")
    for k in ks:
        check_count("Each of ks", k)
    linear = is_calibrated(calibrate, call.scale.umi and call.scale.kind != "log")

    def fitter(population: Population) -> Fit:
        fit = guarded(partial(fit_drimpute, ks=ks, linear=linear), dropouts)(population)
        return replace(fit, chosen={**fit.chosen, "calibrated": linear})

    return run_method(call, fitter, fills_all=is_named(dropouts, "all"), advice=_ADVICE)


@documented
def saver(
    adata: AnnData,
    *,
    layer: str | None = None,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    key_added: str = "saver",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    dropouts: Dropouts = "neighbors",
    keep_measured: bool = True,
    standard_errors: bool = False,
) -> AnnData | None:
    """SAVER (Huang et al. 2018): weigh each count against what the other genes predict for it.

    `dropouts="all", keep_measured=False` gives the published result, at each cell's own depth.

    Parameters
    ----------
    {adata, layer, scale, batch_key, mask_var, key_added, n_jobs, rng, copy, umi}
    {dropouts, keep_measured}
    standard_errors
        Also store the posterior standard deviation of every entry, as a dense layer on the scale of the input.

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `var[f"{key_added}_status"]` and `uns[key_added]`,
    and with `standard_errors`, `layers[f"{key_added}_se"]`.
    """
    call = Call("saver", locals())
    errors: dict[int, Callable[[Cells], np.ndarray]] = {}

    def fitter(population: Population) -> Fit:
        fit, errors[call.group_of[population.rows[0]]] = fit_saver(population)
        return fit

    def error_layer(key: str, fits: object) -> dict[str, Any]:
        return {key: groupwise_layer(call, errors, 0)}

    if standard_errors:
        call.check_room(adata.n_obs * adata.n_vars * call.dtype.itemsize)
    return run_method(
        call,
        guarded(fitter, dropouts, zeros_only=keep_measured and not standard_errors),
        keep_measured=keep_measured,
        fills_all=is_named(dropouts, "all"),
        extra_layers={keys.STANDARD_ERRORS: error_layer} if standard_errors else None,
        advice=_ADVICE,
    )


@documented
def scrabble(
    adata: AnnData,
    *,
    layer: str | None = None,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    key_added: str = "scrabble",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    dropouts: Dropouts = "neighbors",
    calibrate: Calibrate = "auto",
    keep_measured: bool = True,
    bulk: GeneValues | None = None,
    alpha: float = 1.0,
    beta: float = 1e-6,
    gamma: float = 1e-4,
    n_iter: int = 20,
    max_cells: int = 500,
) -> AnnData | None:
    """SCRABBLE (Peng et al. 2019): complete the matrix at a low rank, optionally guided by a bulk profile.

    `dropouts="all", calibrate=False, keep_measured=False` gives the published result, up to `max_cells` cells.
    It works on counts per million, holds a dense estimate in memory, and refuses dask arrays.

    Parameters
    ----------
    {adata, layer, scale, batch_key, mask_var, key_added, n_jobs, rng, copy, umi}
    {dropouts, calibrate, keep_measured}
    bulk
        Each gene's unlogged mean per cell, by a bulk measurement: a column of `var`, a Series or an array; NaN where
        unknown. If its total is more than 5 times above or below a cell's, it is rescaled to match.
    alpha
        The weight of the nuclear norm.
    beta
        The weight of the bulk profile.
    gamma
        The step size. Singular values shrink by `alpha / gamma` in each round.
    n_iter
        The number of rounds.
    max_cells
        More cells than this are dealt at random into parts, each completed on its own. Time grows in proportion.

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `var[f"{key_added}_status"]` and `uns[key_added]`.
    """
    call = Call("scrabble", locals())
    check_number("alpha", alpha, positive=True)
    check_number("beta", beta)
    check_number("gamma", gamma, positive=True)
    check_count("n_iter", n_iter)
    check_count("max_cells", max_cells, 10)
    profile = None if bulk is None else gene_values(adata, bulk, "bulk")
    if profile is not None and not (profile > 0).any():
        raise ValueError("bulk has no positive value.")
    call.check_room(4 * int(np.bincount(call.group_of) @ call.wanted.sum(axis=1)) * 2)  # the estimate and the result
    fitter = partial(
        fit_scrabble, bulk=profile, alpha=alpha, beta=beta, gamma=gamma, n_iter=n_iter, max_cells=max_cells
    )
    return run_method(
        call, guarded(fitter, dropouts, calibrate, keep_measured), keep_measured=keep_measured, advice=_ADVICE
    )


@documented
def knn_smoothing(
    adata: AnnData,
    *,
    layer: str | None = None,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    key_added: str = "knn_smoothing",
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
    {adata, layer, scale, batch_key, mask_var, key_added, n_jobs, rng, copy, umi}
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
    fitter = guarded(partial(fit_knn_smoothing, k=k, n_comps=n_comps, dither=dither), dropouts, False, keep_measured)
    return run_method(call, fitter, keep_measured=keep_measured, advice="Try a larger k, or dropouts='all'.")
