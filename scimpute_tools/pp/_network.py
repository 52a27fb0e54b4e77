"""ADImpute's Network and Baseline."""

from __future__ import annotations

from functools import partial

from anndata import AnnData

from .._anndata.arguments import GeneMask, Seed
from .._anndata.call import Call
from .._anndata.imputation import ALL_ZEROS_ADVICE, run_method
from .._anndata.network import attached_network
from .._docs import documented
from .._dropouts.guard import Calibrate, Dropouts, guarded, is_named
from .._methods.baseline import fit_baseline
from .._methods.network import SOLVERS, fit_network
from .._problems import check_choice, check_count, warn


@documented
def network(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "network",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    dropouts: Dropouts = "neighbors",
    calibrate: Calibrate = "auto",
    solver: str = "iterative",
    max_iter: int = 50,
) -> AnnData | None:
    """Fill zeros from the cell's measured genes, through a gene network (ADImpute; Leote, Wu & Beyer 2022).

    The network comes from :func:`~scimpute_tools.tl.add_network` or :func:`~scimpute_tools.tl.learn_network`.
    `dropouts="all", calibrate=False` is the published method.

    Parameters
    ----------
    {adata, layer, use_raw, scale, batch_key, mask_var, gene_symbols, key_added, output_scale}
    {n_jobs, rng, copy, umi, dropouts, calibrate}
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
    call = Call("network", locals())
    check_choice("solver", solver, SOLVERS)
    check_count("max_iter", max_iter)
    attached = attached_network(call.adata)
    fitter = partial(fit_network, network=attached, solver=solver, max_iter=max_iter)
    fills_all = is_named(dropouts, "all") and (call.wanted & attached.is_target).mean() > 0.5
    result = run_method(call, guarded(fitter, call.dropouts, calibrate), fills_all=fills_all, advice=ALL_ZEROS_ADVICE)
    if n_diverged := (adata if result is None else result).uns[call.key].get("n_diverged"):
        warn(
            f"The iteration diverged in {n_diverged} of {adata.n_obs} cells. There, the genes that did not settle were "
            "predicted from measured genes alone. solver='pinv' cannot diverge."
        )
    return result


@documented
def baseline(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "baseline",
    output_scale: str = "input",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    dropouts: Dropouts = "neighbors",
    calibrate: Calibrate = "auto",
    cell_offset: bool = False,
) -> AnnData | None:
    """Fill zeros with the mean of the gene's non-zero log values (ADImpute; Leote, Wu & Beyer 2022).

    `dropouts="all", calibrate=False` is the published method.

    Parameters
    ----------
    {adata, layer, use_raw, scale, batch_key, mask_var, gene_symbols, key_added, output_scale}
    {n_jobs, rng, copy, umi, dropouts, calibrate}
    cell_offset
        Add the cell's mean deviation from those means, over its measured genes.

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `var[f"{key_added}_status"]` and `uns[key_added]`.
    """
    call = Call("baseline", locals())
    fitter = guarded(partial(fit_baseline, cell_offset=cell_offset), call.dropouts, calibrate)
    return run_method(call, fitter, fills_all=is_named(dropouts, "all"), advice=ALL_ZEROS_ADVICE)
