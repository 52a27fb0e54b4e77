"""Studies of how the cells lie after imputation: clusters, embeddings and pseudotime."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product

import anndata as ad
import igraph
import numpy as np
import pandas as pd
import scanpy as sc
from common import write_table
from embedding import ADVISED
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.manifold import TSNE
from sklearn.neighbors import kneighbors_graph
from studies_data import EMBED, NOTHING, Case
from umap import UMAP

import scimpute_tools as sit

AGREEMENTS = {"ARI": sit.metrics.ari, "Jaccard": sit.metrics.jaccard, "Purity": sit.metrics.purity}
N_SEEDS = 3
N_NEIGHBORS = 15
#: Pseudotime turns on the graph, so both of scanpy's Gaussian kernels are shown. The values are its `knn`.
GRAPHS = {"neighbours": True, "all pairs": False}


def k_means(points: np.ndarray, n_types: int, seed: int) -> np.ndarray:
    return KMeans(n_types, n_init=10, random_state=seed).fit_predict(points)


def leiden(points: np.ndarray, n_types: int, seed: int, resolution: float = 1) -> np.ndarray:
    """As users run it: it is not told the number of types."""
    graph = igraph.Graph(len(points), np.transpose(kneighbors_graph(points, N_NEIGHBORS).nonzero())).simplify()
    igraph.set_random_number_generator(random.Random(seed))
    return np.array(graph.community_leiden("modularity", resolution=resolution, n_iterations=2).membership)


def _clusterings(case: Case, algorithm: Callable[..., np.ndarray]) -> dict[str, Callable[[int, int], np.ndarray]]:
    found = {method: partial(algorithm, points) for method, points in case.points.items()}
    if algorithm is leiden:
        for method in (NOTHING, EMBED):
            found[f"{method}, at {ADVISED}"] = partial(leiden, case.points[method], resolution=ADVISED)
    return found


def clustering(cases: dict[str, Case]) -> None:
    for algorithm in (k_means, leiden):
        rows = []
        for name, case in cases.items():
            labels = case.adata.obs["label"].to_numpy()
            for method, cluster in _clusterings(case, algorithm).items():
                for seed in range(N_SEEDS):
                    clusters = cluster(len(set(labels)), seed)
                    scores = {score: agreement(labels, clusters) for score, agreement in AGREEMENTS.items()}
                    rows.append({"Method": method, "data": name, **scores})
        scores = pd.DataFrame(rows).groupby(["Method", "data"], sort=False).mean()
        methods = scores.index.unique("Method")
        write_table(f"studies_{algorithm.__name__}", [_against_nothing(scores, method) for method in methods])
        if algorithm is k_means:
            by_data = scores["ARI"].unstack().loc[methods, list(cases)]
            write_table("studies_ari", by_data.map("{:.2f}".format).reset_index())


def _against_nothing(scores: pd.DataFrame, method: str) -> dict[str, object]:
    change = (scores.loc[method] - scores.loc[NOTHING]).round(9)
    row: dict[str, object] = {"Method": method}
    for score in AGREEMENTS:
        differences = change[score][change[score] != 0]
        row[score] = f"{scores.loc[method, score].mean():.3f}"
        row[f"p, {score}"] = f"{stats.wilcoxon(differences).pvalue:.2g}" if len(differences) else ""
    return row | {"ARI rose in": (change["ARI"] > 0).sum(), "fell in": (change["ARI"] < 0).sum()}


def _embedded(points: np.ndarray, seed: int = 0) -> dict[str, np.ndarray]:
    with warnings.catch_warnings(action="ignore"):  # UMAP remarks on every graph whose cell types lie apart
        return {
            "t-SNE": TSNE(max_iter=500, random_state=seed).fit_transform(points),
            "UMAP": UMAP(n_epochs=200, random_state=seed, n_jobs=1).fit_transform(points),
        }


def embeddings(cases: dict[str, Case]) -> None:
    """The distance correlation of each embedding with that of the measured values."""
    rows: dict[str, dict[str, str]] = {}
    for name, case in cases.items():
        before = _embedded(case.points[NOTHING])
        for method, points in case.points.items():
            label, seed = ("nothing, another seed", 1) if method == NOTHING else (method, 0)
            for kind, after in _embedded(points, seed).items():
                likeness = sit.metrics.distance_correlation(before[kind], after)
                rows.setdefault(label, {"Method": label})[f"{kind}, {name}"] = f"{likeness:.2f}"
    write_table("studies_embeddings", list(rows.values()))


def pseudotime(cases: dict[str, Case]) -> None:
    """Spearman's correlation of diffusion pseudotime with true time, averaged over roots at the first time point."""
    rows: dict[str, dict[str, str]] = {}
    for name, case in cases.items():
        time = case.adata.obs["time"].to_numpy(float)
        roots = np.random.default_rng(0).choice(np.flatnonzero(time == time.min()), 10, replace=False)
        for (method, points), (graph, knn) in product(case.points.items(), GRAPHS.items()):
            cells = ad.AnnData(points)
            sc.pp.neighbors(cells, N_NEIGHBORS, use_rep="X", method="gauss", knn=knn)
            sc.tl.diffmap(cells)
            correlations = []
            for root in roots:
                cells.uns["iroot"] = root
                sc.tl.dpt(cells)
                correlations.append(stats.spearmanr(cells.obs["dpt_pseudotime"], time).statistic)
            rows.setdefault(method, {"Method": method})[f"{name}, {graph}"] = f"{np.mean(correlations):.2f}"
    write_table("studies_pseudotime", list(rows.values()))
