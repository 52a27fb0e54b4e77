"""The default method."""

from __future__ import annotations

from functools import partial

from anndata import AnnData

from .._boundary.arguments import GeneMask, Seed
from .._boundary.call import Call
from .._boundary.imputation import run_method
from .._boundary.network import attached_weights
from .._detectors.guard import Dropouts, guarded, is_named
from .._docs import documented
from .._estimators.blend import fit_blend

_ADVICE = "Only zeros of genes that the other genes predict are filled. More cells or more genes may help."


@documented
def impute(
    adata: AnnData,
    *,
    layer: str | None = None,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    key_added: str = "imputed",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    use_rep: str | None = None,
    subspaces: bool = False,
    dropouts: Dropouts = "neighbors",
) -> AnnData | None:
    """Fill the zeros for which the data give evidence, and keep every measured value.

    Each gene that varies with the other genes gets a blend of predictors (similar cells, low-rank regression, its mean,
    and the gene network if one is attached), weighted by how well they predict values that they did not see. A zero
    stays where the gene is off, and in every gene without such evidence.

    Parameters
    ----------
    {adata, layer, scale, batch_key, mask_var, key_added, n_jobs, rng, copy, umi, use_rep, subspaces, dropouts}

    Returns
    -------
    None, or a copy if `copy`. Sets `layers[key_added]`, `uns[key_added]`, `var[f"{key_added}_status"]` and
    `var[f"{key_added}_reliability"]`: the share of the gene's deviance that its held-out predictions explain.
    """
    call = Call("impute", locals())
    own_detector = is_named(dropouts, "neighbors")  # the blend knows best where a gene is off
    fitter = partial(
        fit_blend, denoise=False, keep_off=own_detector, network=attached_weights(adata), subspaces=subspaces
    )
    return run_method(call, fitter if own_detector else guarded(fitter, dropouts), advice=_ADVICE)


@documented
def denoise(
    adata: AnnData,
    *,
    layer: str | None = None,
    scale: str = "auto",
    batch_key: str | None = None,
    mask_var: GeneMask = None,
    key_added: str = "denoised",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
    umi: bool | None = None,
    use_rep: str | None = None,
    subspaces: bool = False,
) -> AnnData | None:
    """Estimate every entry, measured ones too, with the model of :func:`impute`.

    A gene without evidence becomes flat: its mean in every cell, at that cell's depth.

    Parameters
    ----------
    {adata, layer, scale, batch_key, mask_var, key_added, n_jobs, rng, copy, umi, use_rep, subspaces}

    Returns
    -------
    None, or a copy if `copy`. Sets what :func:`impute` sets. The layer is dense, unless `mask_var` chooses few genes.
    """
    call = Call("denoise", locals())
    fitter = partial(fit_blend, denoise=True, keep_off=False, network=attached_weights(adata), subspaces=subspaces)
    return run_method(call, fitter, keep_measured=False, advice=_ADVICE)
