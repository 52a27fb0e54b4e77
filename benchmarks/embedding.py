"""`tl.embed` beside scanpy's variable genes and PCA: neighbours, Leiden clusters, a continuum, and time."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import anndata as ad
import atlases
import numpy as np
import pandas as pd
import scanpy as sc
import scipy.sparse as sp
from common import Folder, measure, run_steps, write_table
from sklearn.cluster import DBSCAN
from sklearn.neighbors import NearestNeighbors

import scimpute_tools as sit

UMI = ("zheng_sorted", "pbmc3k", "kang_donors", "baron_human", "paul15")
OTHERS = ("zeisel_cortex_550", "starmap_mpfc", "tabula_muris_facs", "pollen")
#: The resolution of Leiden that the manual advises for `tl.embed`.
ADVISED = 0.4
#: Types of fewer cells are left out of the means over types.
MIN_TYPE = 20
N_SEEDS = 3


def counts_of(adata: ad.AnnData) -> ad.AnnData:
    """The labels, and the genes that ten cells detect."""
    counts = sp.csr_matrix(adata.X, dtype=np.float32)
    return ad.AnnData(counts[:, counts.getnnz(axis=0) >= 10], adata.obs[["label"]])


def _logged(adata: ad.AnnData) -> ad.AnnData:
    logged = ad.AnnData(adata.X.copy())
    sc.pp.normalize_total(logged)
    sc.pp.log1p(logged)
    return logged


def _variable_genes_and_pca(logged: ad.AnnData) -> np.ndarray:
    sc.pp.highly_variable_genes(logged, n_top_genes=min(2000, logged.n_vars))
    sc.pp.pca(logged, 50)
    return logged.obsm["X_pca"]


def usual(adata: ad.AnnData) -> np.ndarray:
    return _variable_genes_and_pca(_logged(adata))


def denoised(adata: ad.AnnData) -> np.ndarray:
    return sit.tl.embed(ad.AnnData(adata.X), copy=True).obsm["X_denoised"]


MAPS = {"PCA": usual, "embed": denoised}


def with_neighbours(points: np.ndarray) -> ad.AnnData:
    cells = ad.AnnData(points)
    sc.pp.neighbors(cells, use_rep="X", transformer="sklearn")  # exact at any size
    return cells


def leiden(cells: ad.AnnData, resolution: float, seed: int = 0) -> np.ndarray:
    sc.tl.leiden(cells, resolution, random_state=seed, flavor="igraph", n_iterations=2, directed=False)
    return cells.obs["leiden"].cat.codes.to_numpy()


def _neighbours(points: np.ndarray) -> np.ndarray:
    return NearestNeighbors(n_neighbors=15).fit(points).kneighbors(return_distance=False)


def wrong_neighbours(points: np.ndarray, types: np.ndarray) -> float:
    wrong = (types[_neighbours(points)] != types[:, None]).mean(axis=1)
    return pd.Series(wrong).groupby(types).mean()[np.bincount(types) >= MIN_TYPE].mean()


def best_f1(clusters: np.ndarray, types: np.ndarray) -> float:
    shared = pd.crosstab(types, clusters).to_numpy()
    type_sizes = shared.sum(axis=1)
    scores = 2 * shared / (type_sizes[:, None] + shared.sum(axis=0))
    return scores.max(axis=1)[type_sizes >= MIN_TYPE].mean()


def _scores(adata: ad.AnnData) -> dict[str, float]:
    types = pd.factorize(adata.obs["label"])[0]
    row = {}
    for name, draw in MAPS.items():
        points = draw(adata)
        row[f"wrong, {name}"] = wrong_neighbours(points, types)
        cells = with_neighbours(points)
        for resolution in (1, ADVISED):
            runs = [leiden(cells, resolution, seed) for seed in range(N_SEEDS)]
            row[f"F1, {name}, {resolution}"] = np.mean([best_f1(clusters, types) for clusters in runs])
            row[f"ARI, {name}, {resolution}"] = np.mean([sit.metrics.ari(types, clusters) for clusters in runs])
    return row


def labelled(folder: Folder) -> None:
    rows = {name: _scores(counts_of(folder.read(name))) for name in UMI + OTHERS}
    scores = pd.DataFrame(rows).T
    scores.loc["mean of the real sets"] = scores.mean()
    scores.loc["120 simulated types"] = _scores(counts_of(atlases.planted(folder)))
    wrong = scores[["wrong, PCA", "wrong, embed"]].set_axis(["PCA", "`tl.embed`"], axis=1)
    write_table("embedding_neighbours", wrong.map("{:.3f}".format).reset_index(names="data"))
    clusters = pd.DataFrame(index=scores.index)
    for name in MAPS:
        for resolution in (1, ADVISED):
            pairs = scores[[f"{score}, {name}, {resolution}" for score in ("F1", "ARI")]]
            clusters[f"{name}, {resolution}"] = pairs.map("{:.2f}".format).agg("; ".join, axis=1)
    write_table("embedding_leiden", clusters.reset_index(names="data"))


def one_path(n_cells: int = 8000, n_genes: int = 3000) -> ad.AnnData:
    """Cells spread evenly in `obs["time"]`. Three in ten genes rise or fall around a time of their own."""
    rng = np.random.default_rng(0)
    time = rng.random(n_cells)
    heights = rng.normal(0, 1, n_genes) * (rng.random(n_genes) < 0.3)
    bumps = np.exp(-(((time[:, None] - rng.random(n_genes)) / 0.2) ** 2))
    rates = np.exp(rng.normal(0, 1.5, n_genes) + heights * bumps)
    rates *= rng.lognormal(np.log(2500), 0.4, (n_cells, 1)) / rates.sum(axis=1, keepdims=True)
    return ad.AnnData(sp.csr_matrix(rng.poisson(rates), dtype=np.float32), {"time": time})


def continuum(_: Folder) -> None:
    adata = one_path()
    time = adata.obs["time"].to_numpy()[:, None]
    rows = []
    for name, draw in MAPS.items():
        points = draw(adata)
        cells = with_neighbours(points)
        sc.tl.umap(cells)
        theirs = time[_neighbours(points), 0]
        crossings = [np.sum((time < cut) != (theirs < cut)) for cut in np.linspace(0.1, 0.9, 161)]
        rows.append(
            {
                "coordinates": name,
                "islands in the UMAP": DBSCAN(0.5).fit_predict(cells.obsm["X_umap"]).max() + 1,
                "thinnest place": min(crossings) / np.median(crossings),
                "time to a neighbour": np.abs(theirs - time).mean(),
            }
        )
    write_table("embedding_continuum", rows)


def quality(folder: Folder) -> None:
    run_steps([labelled, continuum], folder)


def _timed_step(step: str, path: Path) -> Callable[[], object]:
    adata = counts_of(ad.read_h5ad(path))
    for draw in MAPS.values():
        draw(adata[:5000].copy())
    if step == "variable genes and PCA":
        logged = _logged(adata)
        return lambda: _variable_genes_and_pca(logged).shape
    if step == "`tl.embed`, from a stored model":
        sit.tl.fit_factors(adata)
    return lambda: sit.tl.embed(adata)


def speed(folder: Folder) -> None:
    rows = []
    for step in ("variable genes and PCA", "`tl.embed`, from a stored model", "`tl.embed`, with the fit"):
        cost = measure(_timed_step, step, folder.path("kang_donors"))
        rows.append({"step": step, "wall s": cost.wall, "CPU s": cost.cpu})
    write_table("embedding_speed", rows)


if __name__ == "__main__":
    run_steps([quality, speed], Folder.from_command_line())
