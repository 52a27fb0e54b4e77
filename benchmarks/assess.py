"""The verdicts of tl.assess on a good method, three faulty ones and pure noise, and what it costs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import scipy.sparse as sp
from common import Folder, measure, write_table
from sklearn.decomposition import PCA
from sklearn.neighbors import kneighbors_graph

import scimpute_tools as sit

LABELLED = ("pbmc3k", "zheng_sorted", "kang_celltypes", "kang_donors", "paul15", "pollen")
CHECKS = ["verdict", "recovery", "fill_bias", "invented_markers", "false_correlations", "marker_zeros_kept"]
BLURRING = ["verdict", "false_differences", "false_fold", "marker_leak"]


def neighbour_mean(adata: ad.AnnData) -> sp.csr_matrix:
    """The mean of each cell's 30 neighbours."""
    depth = np.asarray(adata.X.sum(axis=1)).ravel() / 1e4
    normalised = sp.diags(1 / depth) @ adata.X
    points = PCA(20, random_state=0).fit_transform(normalised.log1p())
    return sp.diags(depth / 30) @ kneighbors_graph(points, 30, include_self=True) @ normalised


def across_types(adata: ad.AnnData) -> np.ndarray:
    """A neighbour mean that is wider than most cell types: a fifth of all cells."""
    depth = np.asarray(adata.X.sum(axis=1)).ravel() / 1e4
    normalised = sp.diags(1 / depth) @ adata.X
    points, k = PCA(20, random_state=0).fit_transform(normalised.log1p()), adata.n_obs // 5
    graph = kneighbors_graph(points, k, include_self=True).astype(np.float32)
    return graph.toarray() @ normalised.toarray() * (depth / k)[:, None]


def as_noise(adata: ad.AnnData) -> ad.AnnData:
    """Counts with the same cell depths and gene means, and nothing else."""
    depth, totals = (np.asarray(adata.X.sum(axis=axis)).ravel() for axis in (1, 0))
    counts = np.random.default_rng(0).poisson(np.outer(depth / depth.sum(), totals[totals > 0]))
    return ad.AnnData(sp.csr_matrix(counts, dtype=np.float32))


def verdicts(folder: Folder) -> None:
    methods = {
        "impute": "impute",
        "neighbour mean": neighbour_mean,
        "Baseline, as published": partial(sit.pp.baseline, dropouts="all", calibrate=False),
    }
    pbmc = folder.read("pbmc3k")
    rows = []
    for name, adata, tried in [
        ("pbmc3k", pbmc, methods),
        ("pollen (reads)", folder.read("pollen"), methods),
        ("pure noise", as_noise(pbmc), "impute"),
    ]:
        table = sit.tl.assess(adata, tried)[CHECKS].reset_index()
        rows += [{"data": name} | row for row in table.to_dict("records")]
    write_table("assess_verdicts", rows)


def blurring(folder: Folder) -> None:
    rows, methods = [], {"impute": "impute", "mean across types": across_types}
    for name in LABELLED:
        table = sit.tl.assess(folder.read(name), methods, groupby="label")[BLURRING].reset_index()
        rows += [{"data": name} | row for row in table.to_dict("records")]
    write_table("assess_blurring", rows)


def prepare(path: Path, assess: bool, batches: bool) -> Callable[[], object]:
    adata = ad.read_h5ad(path)
    adata.obs["half"] = np.arange(adata.n_obs) % 2
    function = partial(sit.tl.assess if assess else sit.pp.impute, batch_key="half" if batches else None)
    with warnings.catch_warnings(action="ignore"):
        function(adata[:500].copy())
    return partial(function, adata)


def cost(folder: Folder) -> None:
    rows = []
    with folder.grown(50_000) as grown:
        paths = {name: folder.path(name) for name in ("pbmc3k", "pollen", "kang_donors")} | {"50,000 cells": grown}
        for name, batches in [*((name, False) for name in paths), ("pbmc3k", True)]:
            alone, assessed = (measure(prepare, paths[name], assess, batches) for assess in (False, True))
            times = {"pp.impute, s": alone.wall, "tl.assess, s": assessed.wall}
            ratios = {"ratio": assessed.wall / alone.wall, "ratio of CPU times": assessed.cpu / alone.cpu}
            rows.append({"data": name + ", with batch_key" * batches} | times | ratios)
    write_table("assess_cost", rows)


def main(folder: Folder) -> None:
    verdicts(folder)
    blurring(folder)
    cost(folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
