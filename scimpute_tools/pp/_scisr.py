"""scISR."""

from __future__ import annotations

from functools import partial

from anndata import AnnData

from .._anndata.arguments import GeneMask, Seed
from .._anndata.call import Call
from .._anndata.imputation import run_method
from .._docs import documented
from .._dropouts.guard import Calibrate, Dropouts, guarded, is_named
from .._dropouts.hypergeometric import check_alpha, fit_hypergeometric_detector
from .._methods.scisr import MAX_PREDICTORS, bounded, fit_scisr
from .._methods.scisr.subspaces import ks_of
from .._problems import check_count


@documented
def scisr(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "scisr",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    dropouts: Dropouts = "hypergeometric",
    calibrate: Calibrate = "auto",
    alpha: float = 0.01,
    n_predictors: int = 10,
    k_range: tuple[int, int] = (2, 5),
    force: bool = False,
) -> AnnData | None:
    """Impute by subspace regression (scISR, Tran et al. 2022).

    A hypergeometric test finds the dropouts, and the training genes, which have none. Each gene with dropouts is then
    regressed on the training genes of its subspace that correlate best with it. Data with few training genes, as most
    small droplet data sets are, pass through with a warning.

    Parameters
    ----------
    {adata, layer, use_raw, scale, batch_key, mask_var, gene_symbols, key_added, output_scale}
    {n_jobs, rng, copy, umi, dropouts, calibrate}
    alpha
        The significance level of the test.
    n_predictors
        The number of training genes that each gene is regressed on, at most 100.
    k_range
        The smallest and the largest number of subspaces to try.
    force
        Run however few training genes there are, and also impute genes that are faint, that are dropouts in most
        cells, or whose UMI counts show nothing but depth and chance.

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `uns[key_added]` and, under `f"{key_added}_{name}"`,
    the `var` columns `status`, `class`, `subspace` and `intercept`, and `weights` in `varp`, whose entry `[i, j]` is
    the weight of predictor `j` for gene `i`, on log2(x + 1).
    """
    call = Call("scisr", locals())
    check_alpha(alpha)
    check_count("n_predictors", n_predictors, most=MAX_PREDICTORS)
    own_test = is_named(dropouts, "hypergeometric")
    detector = partial(fit_hypergeometric_detector, alpha=alpha, force=force) if own_test else call.dropouts
    cautious = own_test and bool(calibrate) and not force
    fitter = partial(
        fit_scisr,
        alpha=alpha,
        n_predictors=n_predictors,
        ks=ks_of(k_range),
        force=force,
        own_test=own_test,
        cautious=cautious,
    )
    fit = guarded(fitter, detector, calibrate)
    return run_method(call, lambda population: fit(bounded(population)), advice="Try pp.impute, or another `dropouts`.")
