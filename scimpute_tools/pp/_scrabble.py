"""SCRABBLE."""

from __future__ import annotations

from functools import partial

import numpy as np
from anndata import AnnData

from .._anndata.arguments import GeneMask, Seed
from .._anndata.call import Call
from .._anndata.imputation import ALL_ZEROS_ADVICE, run_method
from .._anndata.options import GeneValues, gene_values
from .._docs import documented
from .._dropouts.guard import Calibrate, Dropouts, guarded
from .._methods.scrabble import fit_scrabble
from .._problems import check_count, check_number


@documented
def scrabble(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    gene_symbols: str | None = None,
    key_added: str = "scrabble",
    output_scale: str = "input",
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
    {adata, layer, use_raw, scale, batch_key, mask_var, gene_symbols, key_added, output_scale}
    {n_jobs, rng, copy, umi}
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
    profile = None if bulk is None else gene_values(call.adata, bulk, "bulk", gene_symbols)
    if profile is not None and not (profile > 0).any():
        raise ValueError("bulk has no positive value.")
    call.check_room(4 * int(np.bincount(call.group_of) @ call.wanted.sum(axis=1)) * 2)  # the estimate and the result
    fitter = partial(
        fit_scrabble, bulk=profile, alpha=alpha, beta=beta, gamma=gamma, n_iter=n_iter, max_cells=max_cells
    )
    return run_method(
        call,
        guarded(fitter, call.dropouts, calibrate, keep_measured),
        keep_measured=keep_measured,
        advice=ALL_ZEROS_ADVICE,
    )
