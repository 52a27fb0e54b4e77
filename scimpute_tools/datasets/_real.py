"""Real data: counts that come with scanpy, and ADImpute's published network."""

import os
import warnings
from pathlib import Path

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._numerics.sparse import scale_rows

#: The network is under the GPL-3, so users download it and this package never ships it.
URL = (
    "https://raw.githubusercontent.com/anacarolinaleote/ADImpute/"
    "00aacc7405c4d9bd2fad9a85690995d1beb02d4e/data/network.coefficients.rda"
)
SHA256 = "67060973f4827be58ad06c26b4b0ba674f09d05bba49b0c37d87a83861547dd2"


def adimpute_network(*, cache_dir: str | os.PathLike[str] | None = None, url: str = URL) -> Path:
    """Download the human gene network of Leote, Wu & Beyer (2022), once, and check its hash. It is 1.7 MB, and GPL-3.

    Parameters
    ----------
    cache_dir
        Where to keep the file. By default, `scimpute-tools` in your system's cache folder.
    url
        Where to get it, if you have a mirror.

    Returns
    -------
    The path of the file, for :func:`~scimpute_tools.tl.add_network`.
    """
    try:
        import pooch
    except ImportError as error:
        raise ImportError("Downloading the network needs pooch: pip install 'scimpute-tools[networks]'.") from error
    folder = pooch.os_cache("scimpute-tools") if cache_dir is None else cache_dir
    try:
        return Path(pooch.retrieve(url, f"sha256:{SHA256}", "network.coefficients.rda", folder))
    except (OSError, ValueError) as error:  # ValueError: another hash
        raise OSError(
            f"Could not download the network from {url} into {folder}. Get the file another way, and pass its path: "
            f"tl.add_network(adata, 'network.coefficients.rda'). The cause: {error}"
        ) from error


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
