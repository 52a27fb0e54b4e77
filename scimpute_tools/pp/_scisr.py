"""scISR."""

from dataclasses import replace
from functools import partial

from anndata import AnnData

from .._anndata.batches import BatchKey
from .._anndata.imputation import run_method
from .._anndata.options import GeneMask, Seed, split_arguments
from .._anndata.output import start
from .._anndata.prepared import Input
from .._docs import documented
from .._dropouts.detectors import LEAST_GAP, Dropouts, InflatedZeros, fit_neighbor_detector, gap_above_zero, is_named
from .._dropouts.hypergeometric import check_alpha, fit_hypergeometric_detector
from .._dropouts.rule import Calibrate, is_calibrated, restricted
from .._engine.dataset import Dataset
from .._engine.model import Estimator, Method
from .._methods.scisr import MAX_PREDICTORS, bounded, check_applicable, fit_scisr
from .._methods.subspaces import ks_of
from .._problems import check_count
from ._shared import Params, as_published, fill_rule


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
        neighbors = fit_neighbor_detector(joint)
        detector = InflatedZeros(neighbors, test) if gap_above_zero(joint, test) > LEAST_GAP else neighbors
        return replace(rule, dropouts=detector).fit(estimator, joint)

    return method
