"""The papers' methods that predict a gene from its own mean, or from other genes."""

from dataclasses import replace
from functools import partial

import numpy as np
from anndata import AnnData

from .._anndata.arguments import GeneValues, gene_values
from .._anndata.batches import BatchKey
from .._anndata.imputation import run_method
from .._anndata.network.attached import attached_network
from .._anndata.options import GeneMask, Seed, split_arguments
from .._anndata.output import start
from .._anndata.prepared import Input
from .._anndata.sinks import check_memory
from .._docs import documented
from .._dropouts.detectors import LEAST_GAP, Dropouts, InflatedZeros, gap_above_zero, is_named
from .._dropouts.hypergeometric import check_alpha, fit_hypergeometric_detector
from .._dropouts.rule import Calibrate, is_calibrated, restricted
from .._engine.dataset import Dataset
from .._engine.model import Estimator, Fit, Method
from .._methods.baseline import fit_baseline
from .._methods.network import SOLVERS, fit_network
from .._methods.saver import fit_saver
from .._methods.scisr import MAX_PREDICTORS, bounded, check_applicable, fit_scisr
from .._methods.scrabble import fit_scrabble
from .._methods.subspaces import ks_of
from .._problems import check_choice, check_count, check_number, warn
from ._shared import Params, as_published, fill_rule


@as_published
@documented
def baseline(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "baseline",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    published: bool = False,
    dropouts: Dropouts = "neighbors",
    calibrate: Calibrate = "auto",
    cell_offset: bool = False,
) -> AnnData | None:
    """Fill zeros with the mean of the gene's non-zero log values (ADImpute; Leote, Wu & Beyer 2022).

    {imputing}
    {published, dropouts, calibrate}
    cell_offset
        Add the cell's mean deviation from those means, over its measured genes.

    {returns a layer}
    """
    options, params = split_arguments(locals())
    data, output = start(adata, "baseline", options, params)
    return run_method(data, baseline_method(data, params), output, fills_all=is_named(dropouts, "all"))


def baseline_method(data: Input, params: Params) -> Method:
    return fill_rule(data, params).around(partial(fit_baseline, cell_offset=params["cell_offset"]))


@as_published
@documented
def network(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "network",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    published: bool = False,
    dropouts: Dropouts = "neighbors",
    calibrate: Calibrate = "auto",
    solver: str = "iterative",
    max_iter: int = 50,
) -> AnnData | None:
    """Fill zeros from the cell's measured genes, through a gene network (ADImpute; Leote, Wu & Beyer 2022).

    The network comes from :func:`~scimpute_tools.tl.add_network` or :func:`~scimpute_tools.tl.learn_network`.

    {imputing}
    {published, dropouts, calibrate}
    solver
        `"iterative"` applies the network again and again. `"pinv"` gives the pseudoinverse's solution, which is the
        same where the iteration converges, and takes longer.
    max_iter
        The most steps of the iterative solver.

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `var[f"{key_added}_status"]` and `uns[key_added]`, where
    `n_unconverged` counts the cells that ran out of steps, and `n_diverged` those of them whose steps did not shrink.
    """
    options, params = split_arguments(locals())
    check_choice("solver", solver, SOLVERS)
    check_count("max_iter", max_iter)
    data, output = start(adata, "network", options, params)
    fills_all = is_named(dropouts, "all") and (data.wanted & attached_network(data.adata).is_target).mean() > 0.5
    result = run_method(data, network_method(data, params), output, fills_all=fills_all)
    if n_diverged := (adata if result is None else result).uns[output.key].get("n_diverged"):
        warn(
            f"The iteration diverged in {n_diverged} of {adata.n_obs} cells. There, the genes that did not settle were "
            "predicted from measured genes alone. solver='pinv' cannot diverge."
        )
    return result


def network_method(data: Input, params: Params) -> Method:
    attached = attached_network(data.adata)
    estimator = partial(fit_network, network=attached, solver=params["solver"], max_iter=params["max_iter"])
    return fill_rule(data, params).around(estimator)


@as_published
@documented
def saver(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "saver",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    published: bool = False,
    dropouts: Dropouts = "neighbors",
    keep_measured: bool = True,
    standard_errors: bool = False,
) -> AnnData | None:
    """SAVER (Huang et al. 2018): weigh each count against what the other genes predict for it.

    The result is at each cell's own depth.

    {imputing}
    {published, dropouts, keep_measured}
    standard_errors
        Also store the posterior standard deviation of every entry, as a dense layer on the scale of the input.

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `var[f"{key_added}_status"]` and `uns[key_added]`,
    and with `standard_errors`, `layers[f"{key_added}_se"]`.
    """
    options, params = split_arguments(locals())
    data, output = start(adata, "saver", options, params)
    output.sink.check_room(data.dense_bytes * standard_errors)
    method = saver_method(data, params)
    return run_method(data, method, output, keep_measured=keep_measured, fills_all=is_named(dropouts, "all"))


def saver_method(data: Input, params: Params) -> Method:
    def for_errors(dataset: Dataset) -> Fit:
        # A gene that is not filled has a standard error too.
        return fit_saver(replace(dataset, wanted=data.selected & (dataset.cells_per_gene > 0)))

    return fill_rule(data, params).around(for_errors if params["standard_errors"] else fit_saver)


@as_published
@documented
def scrabble(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "scrabble",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    published: bool = False,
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

    It works on counts per million, and holds a dense estimate in memory.

    {imputing}
    {published, dropouts, calibrate, keep_measured}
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

    {returns a layer}
    """
    options, params = split_arguments(locals())
    check_number("alpha", alpha, positive=True)
    check_number("beta", beta)
    check_number("gamma", gamma, positive=True)
    check_count("n_iter", n_iter)
    check_count("max_cells", max_cells, 10)
    data, output = start(adata, "scrabble", options, params)
    return run_method(data, scrabble_method(data, params), output, keep_measured=keep_measured)


def scrabble_method(data: Input, params: Params) -> Method:
    bulk, max_cells = params["bulk"], params["max_cells"]
    if params["published"] and (sizes := np.bincount(data.group_of, data.usable)).max() > max_cells:
        raise ValueError(
            f"As published, SCRABBLE completes all cells at once, which takes hours for more than {max_cells:,}. These "
            f"are {sizes.max():,.0f}. Take fewer cells, or work in parts with dropouts='all', calibrate=False and "
            "keep_measured=False."
        )
    profile = None if bulk is None else gene_values(data.adata, bulk, "bulk", data.options.gene_symbols)
    if profile is not None and not (profile > 0).any():
        raise ValueError("bulk has no positive value.")
    check_memory(2 * 4 * int(np.bincount(data.group_of) @ data.wanted.sum(axis=1)))  # the estimate and the result
    settings = {name: params[name] for name in ("alpha", "beta", "gamma", "n_iter", "max_cells")}
    return fill_rule(data, params).around(partial(fit_scrabble, bulk=profile, **settings))


@as_published
@documented
def scisr(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: BatchKey = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "scisr",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    published: bool = False,
    dropouts: Dropouts = "hypergeometric",
    calibrate: Calibrate = "auto",
    alpha: float = 0.01,
    n_predictors: int = 10,
    k_range: tuple[int, int] = (2, 5),
    force: bool = False,
) -> AnnData | None:
    """Impute by subspace regression (scISR, Tran et al. 2022).

    A hypergeometric test finds the genes with dropouts, and the training genes, which have none. Each gene with
    dropouts is then regressed on the training genes of its subspace that correlate best with it. Data with few training
    genes, as most small droplet data sets are, pass through with a warning.

    By default, such a gene is filled wherever similar cells express it, provided that it varies between cells by more
    than chance. With `published=True`, `calibrate=False` or `force=True`, the test alone decides which zeros to fill.

    {imputing}
    {published, dropouts, calibrate}
    alpha
        The significance level of the test.
    n_predictors
        The number of training genes that each gene is regressed on, at most 100.
    {k_range}
    force
        Run however few training genes there are, and fill every zero that the test takes for a dropout, even in genes
        that are faint or are dropouts in most cells. This can blur cell types and make false markers.

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `uns[key_added]` and, under `f"{key_added}_{name}"`,
    the `var` columns `status`, `class`, `subspace` and `intercept`, and `weights` in `varp`, whose entry `[i, j]` is
    the weight of predictor `j` for gene `i`, on log2(x + 1).
    """
    options, params = split_arguments(locals())
    check_alpha(alpha)
    check_count("n_predictors", n_predictors, most=MAX_PREDICTORS)
    ks_of(k_range)
    data, output = start(adata, "scisr", options, params)
    advice = "Try pp.impute, or published=True for the authors' behaviour."
    return run_method(data, scisr_method(data, params), output, advice=advice)


def scisr_method(data: Input, params: Params) -> Method:
    rule, force, ks = fill_rule(data, params), params["force"], ks_of(params["k_range"])

    def method(joint: Dataset) -> Estimator:
        joint = bounded(joint)
        test = fit_hypergeometric_detector(joint, params["alpha"], force)
        check_applicable(test, force)
        calibrated, n_zeros = is_calibrated(rule.calibrate, joint.scale.umi), len(joint) - joint.cells_per_gene
        fit = partial(fit_scisr, n_predictors=params["n_predictors"], ks=ks, calibrated=calibrated)
        if not is_named(rule.dropouts, "hypergeometric"):
            return rule.fit(partial(fit, test=test, n_dropouts=n_zeros), joint)
        if force or not rule.calibrate:
            n_dropouts = n_zeros if test.by_gene else test.n_imputable
            return replace(rule, dropouts=test).fit(partial(fit, test=test, n_dropouts=n_dropouts), joint)
        # The test knows nothing of cell types, and picks its zeros by the cell's depth. So it only chooses the genes.
        test = replace(test, by_gene=True)
        estimator = restricted(partial(fit, test=test, n_dropouts=n_zeros), test.status)
        neighbors = rule.neighbors_of(joint)
        detector = InflatedZeros(neighbors, test) if gap_above_zero(joint, test) > LEAST_GAP else neighbors
        return replace(rule, dropouts=detector).fit(estimator, joint)

    return method
