"""The papers' methods that borrow from similar cells."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from anndata import AnnData

from .._anndata.arguments import mixture_labels
from .._anndata.batches import BatchKey
from .._anndata.imputation import run_method
from .._anndata.options import GeneMask, Seed, split_arguments
from .._anndata.output import start
from .._anndata.prepared import Input
from .._docs import documented
from .._dropouts.detectors import Dropouts, is_named, mixture_threshold
from .._dropouts.mixture import MixtureDetector, fit_mixture
from .._dropouts.rule import Calibrate, is_calibrated, restricted
from .._engine.dataset import Dataset
from .._engine.model import Estimator, Fit, Method
from .._methods.drimpute import fit_drimpute
from .._methods.knn_smoothing import fit_knn_smoothing
from .._methods.scimpute import fit_scimpute
from .._problems import check_count, check_number
from ._shared import Params, as_published, fill_rule


@as_published
@documented
def drimpute(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "drimpute",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    published: bool = False,
    dropouts: Dropouts = "neighbors",
    calibrate: Calibrate = "auto",
    ks: Sequence[int] = (10, 11, 12, 13, 14, 15),
) -> AnnData | None:
    """DrImpute (Gong et al. 2018): fill a zero with the gene's mean in the cell's cluster, over many clusterings.

    {imputing}
    {published, dropouts}
    calibrate
        Estimate the count that is expected behind a zero. Here that takes averaging the counts, since a mean of
        logarithms is far too low. `"auto"` does so for UMI data that are not logged.
    ks
        The numbers of clusters. Each is used with Spearman's and with Pearson's correlation between cells.

    {returns a layer}
    """
    options, params = split_arguments(locals())
    if np.ndim(ks) != 1 or not len(ks):
        raise ValueError(f"ks must list one or more numbers of clusters, not {ks!r}.")
    for k in ks:
        check_count("Each of ks", k)
    data, output = start(adata, "drimpute", options, params)
    return run_method(data, drimpute_method(data, params), output, fills_all=is_named(dropouts, "all"))


def drimpute_method(data: Input, params: Params) -> Method:
    def estimator(dataset: Dataset) -> Fit:
        linear = is_calibrated(params["calibrate"], dataset.scale.umi and dataset.scale.kind != "log")
        fit = fit_drimpute(dataset, params["ks"], linear)
        return replace(fit, chosen={**fit.chosen, "calibrated": linear})

    # A cluster's mean counts its zeros, so it is calibrated without the rule's detection rate.
    return replace(fill_rule(data, params), calibrate=False).around(estimator)


@as_published
@documented
def knn_smoothing(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "knn_smoothing",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    published: bool = False,
    dropouts: Dropouts = "neighbors",
    keep_measured: bool = True,
    k: int = 16,
    n_comps: int = 10,
    dither: float = 0.03,
) -> AnnData | None:
    """kNN-smoothing (Wagner, Yan & Yanai 2018): pool each cell's counts with those of its nearest neighbours.

    The result is at each cell's own depth.

    {imputing}
    {published, dropouts, keep_measured}
    k
        The number of cells to pool, the cell itself included.
    n_comps
        The number of principal components in which to look for neighbours.
    dither
        The noise added to each component, as a share of its range. It keeps cells from clumping.

    {returns a layer}
    """
    options, params = split_arguments(locals())
    check_count("k", k)
    check_count("n_comps", n_comps)
    check_number("dither", dither)
    data, output = start(adata, "knn_smoothing", options, params)
    advice = "Try a larger k, or dropouts='all'."
    return run_method(data, knn_smoothing_method(data, params), output, keep_measured=keep_measured, advice=advice)


def knn_smoothing_method(data: Input, params: Params) -> Method:
    estimator = partial(fit_knn_smoothing, k=params["k"], n_comps=params["n_comps"], dither=params["dither"])
    return fill_rule(data, params).around(estimator)


@as_published
@documented
def scimpute(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "scimpute",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    published: bool = False,
    dropouts: Dropouts = "mixture",
    calibrate: Calibrate = "auto",
    keep_measured: bool = True,
    labels_key: str | None = None,
    n_clusters: int | None = None,
    threshold: float = 0.5,
    max_donors: int = 500,
) -> AnnData | None:
    """scImpute (Li & Li 2018): predict a cell's likely dropouts from the similar cells of its type.

    {imputing}
    {published, dropouts, calibrate, keep_measured, labels_key, n_clusters}
    threshold
        The dropout probability above which a value is imputed, rather than used to weigh the other cells.
    max_donors
        The most cells that one cell borrows from. Fewer are faster.

    {returns a layer}
    """
    options, params = split_arguments(locals())
    params["threshold"] = _threshold(params)
    check_number("threshold", params["threshold"], most=1)
    check_count("max_donors", max_donors)
    data, output = start(adata, "scimpute", options, params)
    advice = "Try a lower threshold, or fewer clusters."
    return run_method(data, scimpute_method(data, params), output, keep_measured=keep_measured, advice=advice)


def _threshold(params: Params) -> float:
    named = mixture_threshold(params["dropouts"])
    return params["threshold"] if named is None else named


def scimpute_method(data: Input, params: Params) -> Method:
    labels = mixture_labels(data.adata, params["labels_key"], params["n_clusters"])
    rule, threshold = fill_rule(data, params), _threshold(params)

    def method(joint: Dataset) -> Estimator:
        mixture = fit_mixture(joint, labels, params["n_clusters"])
        estimator = partial(
            fit_scimpute,
            labels=labels,
            mixture=mixture,
            threshold=threshold,
            max_donors=params["max_donors"],
            if_detected=is_calibrated(rule.calibrate, joint.scale.umi),
            capped=bool(rule.calibrate),
        )
        if mixture_threshold(rule.dropouts) is None and not is_named(rule.dropouts, "mixture"):
            return rule.fit(estimator, joint)
        # The mixture takes nearly every zero for a dropout, in genes that are only noise too.
        own = MixtureDetector(mixture, threshold)
        guarded = replace(rule, dropouts=own, needs_evidence=bool(rule.calibrate))
        return guarded.fit(restricted(estimator, own.status), joint)

    return method
