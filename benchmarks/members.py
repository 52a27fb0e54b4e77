"""scImpute, DrImpute, SAVER, SCRABBLE and kNN-smoothing: agreement with the originals, cost, and safety."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import scipy.sparse as sp
from common import Folder, measure, write_table

import scimpute_tools as sit

NAMES = {
    "scimpute": "scImpute",
    "drimpute": "DrImpute",
    "saver": "SAVER",
    "scrabble": "SCRABBLE",
    "knn_smoothing": "kNN-smoothing",
}

#: Per method: the file of the original's output, its CPU seconds, and our options for the published result.
ORIGINALS: dict[str, tuple[str, float, dict[str, Any]]] = {
    "scimpute": ("scimpute_labeled", 14, {"labels_key": "label", "calibrate": False, "keep_measured": False}),
    "drimpute": ("drimpute", 16, {"dropouts": "all", "calibrate": False}),
    "saver": ("saver", 171, {"dropouts": "all", "keep_measured": False}),
    "scrabble": ("scrabble", 160, {"dropouts": "all", "calibrate": False, "keep_measured": False, "bulk": "mean"}),
    "knn_smoothing": ("knn_smoothing", 0.2, {"dropouts": "all", "keep_measured": False, "k": 16}),
}


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if sp.issparse(matrix) else matrix


def _published_run(folder: Folder, method: str) -> Callable[[], np.ndarray]:
    adata = ad.read_h5ad(folder.root / "reference" / "members_input.h5ad")
    counts = _dense(adata.X)
    adata.var["mean"] = (counts / counts.sum(axis=1, keepdims=True)).mean(axis=0) * counts.sum(axis=1).mean()

    def run() -> np.ndarray:
        getattr(sit.pp, method)(adata, n_jobs=1, **ORIGINALS[method][2])
        return _dense(adata.layers[method])

    run()
    return run


def parity(folder: Folder) -> None:
    counts = _dense(ad.read_h5ad(folder.root / "reference" / "members_input.h5ad").X)
    to_cpm, rows = 1e6 / counts.sum(axis=1, keepdims=True), []
    for method, (file, seconds, _) in ORIGINALS.items():
        cost = measure(_published_run, folder, method)
        ours, theirs = cost.result, np.load(folder.root / "reference" / f"members_{file}.npz")["X"]
        if method in ("saver", "knn_smoothing"):
            ours, theirs = ours / ours.sum(axis=1, keepdims=True), theirs / theirs.sum(axis=1, keepdims=True)
        ours = {"drimpute": np.log2(ours * to_cpm + 1), "scrabble": ours * to_cpm}.get(method, ours)
        r = np.corrcoef(ours[counts == 0], theirs[counts == 0])[0, 1]
        rows.append({"Method": NAMES[method], "r": f"{r:.4f}", "CPU s": cost.cpu, "The original's CPU s": seconds})
    write_table("members_parity", rows)


def _default_run(path: Path, method: str, n_cells: int | None) -> Callable[[], None]:
    adata = ad.read_h5ad(path)[:n_cells].copy()
    function = getattr(sit.pp, method)
    function(adata[:150, np.argsort(adata.X.getnnz(axis=0))[-300:]].copy())
    return partial(function, adata)


def cost(folder: Folder, methods: tuple[str, ...] = tuple(NAMES)) -> None:
    rows = []
    with folder.grown(20_000) as grown:
        sets = {"pbmc3k": (folder.path("pbmc3k"), None)} | {f"{n:,} cells": (grown, n) for n in (5000, 10_000, 20_000)}
        for method in methods:
            costs = {name: measure(_default_run, path, method, n) for name, (path, n) in sets.items()}
            seconds = {name: f"{found.wall:.1f} ({found.cpu:.1f})" for name, found in costs.items()}
            rows.append({"Method": NAMES[method], **seconds, "Peak GB": max(found.peak for found in costs.values())})
    write_table("members_cost", rows)


def safety(folder: Folder) -> None:
    yardstick = folder.yardstick()
    trial = yardstick.deal(folder.read("pbmc3k"))
    answers = {"Nothing": lambda seen: seen.X} | {name: yardstick.product(method) for method, name in NAMES.items()}
    shown = ["recovery", "bias", "on_filled", "off_kept", "false_markers", "false_pairs", "ari"]
    rows = []
    for name, imputer in answers.items():
        scores = yardstick.score(trial, imputer(trial.seen))
        rows.append({"Method": name, **{score: scores[score] for score in shown}})
    write_table("members_safety", rows)


def main(folder: Folder) -> None:
    parity(folder)
    safety(folder)
    cost(folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
