"""The verdicts of tl.assess on a good method, two faulty ones and pure noise, and what it costs."""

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


def neighbour_mean(adata: ad.AnnData) -> sp.csr_matrix:
    """The mean of each cell's 30 neighbours."""
    depth = np.asarray(adata.X.sum(axis=1)).ravel() / 1e4
    normalised = sp.diags(1 / depth) @ adata.X
    points = PCA(20, random_state=0).fit_transform(normalised.log1p())
    return sp.diags(depth / 30) @ kneighbors_graph(points, 30, include_self=True) @ normalised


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
        table = sit.tl.assess(adata, tried).drop(columns="zeros_filled").reset_index()
        rows += [{"data": name} | row for row in table.to_dict("records")]
    write_table("assess_verdicts", rows)


def prepare(path: Path, assess: bool) -> Callable[[], object]:
    adata = ad.read_h5ad(path)
    function = sit.tl.assess if assess else sit.pp.impute
    with warnings.catch_warnings(action="ignore"):
        function(adata[:500].copy())
    return partial(function, adata)


def cost(folder: Folder) -> None:
    rows = []
    with folder.grown(50_000) as grown:
        paths = {name: folder.path(name) for name in ("pbmc3k", "pollen")} | {"50,000 cells": grown}
        for name, path in paths.items():
            alone, assessed = (measure(prepare, path, assess) for assess in (False, True))
            ratio = assessed.wall / alone.wall
            rows.append({"data": name, "pp.impute, s": alone.wall, "tl.assess, s": assessed.wall, "ratio": ratio})
    write_table("assess_cost", rows)


def main(folder: Folder) -> None:
    verdicts(folder)
    cost(folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
