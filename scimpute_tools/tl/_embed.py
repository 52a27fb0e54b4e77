"""Coordinates for neighbours, clusters and UMAPs."""

import numpy as np
from anndata import AnnData

from .._anndata.arguments import seed_of
from .._anndata.factors.embedding import coordinates_of
from .._anndata.factors.values import source_of
from .._anndata.options import Seed
from .._anndata.output import reserve
from .._docs import documented
from ._with_model import model_details, with_model


@documented
def embed(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool | None = None,
    key_added: str = "X_denoised",
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Give the denoised cells coordinates, which take the place of variable genes and a PCA.

    Pass them on with `sc.pp.neighbors(adata, use="obsm.X_denoised")`, or with `use_rep="X_denoised"` before scanpy
    1.13. Run Leiden with `resolution=0.4`. Like a PCA, they do not remove differences between batches.

    Parameters
    ----------
    adata
        Cells × genes. If it holds no model, :func:`fit_factors` is run first.
    {fitted: layer, fitted: use_raw, key_added, n_jobs, rng, copy}

    Returns
    -------
    None, or a copy if `copy`. Sets `uns[key_added]` and `obsm[key_added]`, which has at most 100 columns. Empty
    cells stand at the origin.
    """
    output = reserve(adata, "embed", key_added, {"layer": layer, "use_raw": use_raw, "rng": rng}, copy)
    with with_model(adata, copy, layer, use_raw, n_jobs=n_jobs, rng=rng) as fitted:
        source = source_of(fitted, layer, use_raw, n_jobs, prefer_raw=True)
        coordinates = coordinates_of(source, np.random.default_rng(seed_of(rng)))
    return output.store_in(fitted, model_details(fitted), obsm={key_added: coordinates})
