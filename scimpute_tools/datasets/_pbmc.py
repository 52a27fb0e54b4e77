"""Real counts that need no download."""

import warnings

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._numerics.sparse import scale_rows


def pbmc68k_counts() -> AnnData:
    """UMI counts of 700 blood cells in 765 variable genes (Zheng et al. 2017; 10x Genomics).

    They are the exact counts behind :func:`scanpy.datasets.pbmc68k_reduced`, which comes with scanpy.

    Returns
    -------
    Counts in `X`, the study's cell types in `obs["bulk_labels"]`, and a map in `obsm["X_umap"]`.
    """
    import scanpy as sc

    with warnings.catch_warnings(action="ignore"):  # about the age of scanpy's own file
        source = sc.datasets.pbmc68k_reduced()
    if "counts" in source.layers:  # from scanpy 1.13, whose presets differ in `raw` and in the map's key
        counts = sp.csr_matrix(source.layers["counts"], dtype=np.float32)
    else:
        logged = sp.csr_matrix(source.raw.X, dtype=np.float32, copy=True)
        counts = scale_rows(logged.expm1(), source.obs["n_counts"].to_numpy() / 1e4).rint()
    umap = source.obsm["X_umap" if "X_umap" in source.obsm else "umap"]
    return AnnData(counts, source.obs[["bulk_labels", "n_counts"]].copy(), source.var[[]].copy(), obsm={"X_umap": umap})
