"""SAVER."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import GeneMask, Seed
from .._anndata.call import Call
from .._anndata.groupwise import groupwise_layer
from .._anndata.imputation import ALL_ZEROS_ADVICE, run_method
from .._docs import documented
from .._dropouts.guard import Dropouts, guarded, is_named
from .._engine.cells import Cells
from .._engine.model import Fit
from .._engine.population import Population
from .._methods.saver import fit_saver


@documented
def saver(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "saver",
    output_scale: str = "input",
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
    {adata, layer, use_raw, scale, batch_key, mask_var, gene_symbols, key_added, output_scale}
    {n_jobs, rng, copy, umi}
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

    def error_layer() -> dict[str, Any]:
        return {keys.of(call.key, keys.STANDARD_ERRORS): groupwise_layer(call, errors, 0, call.dtype)}

    if standard_errors:
        call.check_room(call.dense_bytes)
    return run_method(
        call,
        guarded(fitter, call.dropouts, zeros_only=keep_measured and not standard_errors),
        keep_measured=keep_measured,
        fills_all=is_named(dropouts, "all"),
        extra_layers=error_layer if standard_errors else dict,
        advice=ALL_ZEROS_ADVICE,
    )
