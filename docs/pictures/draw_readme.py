"""Draw the README's picture from the counts of the 3k PBMCs: python docs/pictures/draw_readme.py pbmc3k.h5ad"""

import sys
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc
import scipy.sparse as sp
from draw_tasks import save

import scimpute_tools as sit

MARKERS = {"CD19": "B cells", "KLRF1": "NK cells", "CD33": "myeloid cells"}
NOISE = "Pure noise"


def with_noise_gene(adata: ad.AnnData) -> ad.AnnData:
    """Add a gene whose counts follow each cell's depth and nothing else, as many in all as the last marker has."""
    depth = np.asarray(adata.X.sum(axis=1), float)
    counts = np.random.default_rng(0).poisson(depth / depth.sum() * adata[:, [*MARKERS][-1]].X.sum())
    joined = ad.AnnData(sp.hstack([adata.X, sp.csr_matrix(counts)], format="csr", dtype=np.float32))
    joined.var_names = [*adata.var_names, NOISE]
    return joined


def umap_of(counts: ad.AnnData) -> np.ndarray:
    adata = counts.copy()
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, subset=True)
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata, n_comps=10)
    sc.pp.neighbors(adata)
    sc.tl.umap(adata)
    return adata.obsm["X_umap"]


def main(path: str) -> None:
    measured = ad.read_h5ad(path)
    adata = with_noise_gene(measured)
    adata.obsm["X_umap"] = umap_of(measured)
    sit.tl.fit_factors(adata)
    axes = sit.pl.genes(adata, [*MARKERS, NOISE], size=9, show=False)
    titles = [*(f"{gene} ({cells})" for gene, cells in MARKERS.items()), "A gene of pure noise"]
    for panel, title in zip(axes[0], titles, strict=True):
        panel.set_title(title)
    save(Path(__file__).with_name("readme.png"), dpi=110)


if __name__ == "__main__":
    plt.switch_backend("agg")
    main(sys.argv[1])
