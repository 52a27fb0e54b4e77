"""DrImpute."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from anndata import AnnData

from .._anndata.arguments import GeneMask, Seed
from .._anndata.call import Call
from .._anndata.imputation import ALL_ZEROS_ADVICE, run_method
from .._docs import documented
from .._dropouts.guard import Calibrate, Dropouts, guarded, is_calibrated, is_named
from .._engine.model import Fit
from .._engine.population import Population
from .._methods.drimpute import fit_drimpute
from .._problems import check_count


@documented
def drimpute(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "drimpute",
    output_scale: str = "input",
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
    {adata, layer, use_raw, scale, batch_key, mask_var, gene_symbols, key_added, output_scale}
    {n_jobs, rng, copy, umi}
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
    is_calibrated(calibrate, False)

    def fitter(population: Population) -> Fit:
        linear = is_calibrated(calibrate, population.scale.umi and population.scale.kind != "log")
        fit = guarded(partial(fit_drimpute, ks=ks, linear=linear), call.dropouts)(population)
        return replace(fit, chosen={**fit.chosen, "calibrated": linear})

    return run_method(call, fitter, fills_all=is_named(dropouts, "all"), advice=ALL_ZEROS_ADVICE)
