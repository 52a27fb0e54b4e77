"""The default method: what it recovers and invents, what its optional predictors add, and its speed beside MAGIC's."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import anndata as ad
import numpy as np
import pandas as pd
from common import Folder, measure, write_table
from peers import run_magic

import scimpute_tools as sit

DROPLETS = ("pbmc3k", "zheng_sorted", "kang_celltypes")
READS = ("goolam", "yan", "pollen", "ipsc_cardio")
COLUMNS = ["recovery", "recovery_all", "bias", "false_markers", "false_pairs", "on_filled", "off_kept", "ari"]


def quality(folder: Folder) -> None:
    yardstick, rows = folder.yardstick(), []
    for name in DROPLETS:
        trial = yardstick.deal(folder.read(name))
        answers = {"nothing": trial.seen.X} | {f: yardstick.product(f)(trial.seen) for f in ("impute", "denoise")}
        for method, answer in answers.items():
            scores = yardstick.score(trial, answer)
            rows.append({"data": name, "method": method} | {column: scores[column] for column in COLUMNS})
    write_table("default_quality", rows)


def reads(folder: Folder) -> None:
    yardstick, rows = folder.yardstick(), []
    for name in READS:
        for unlogged in (False, True):
            runs = pd.DataFrame(
                yardstick.score_whole(folder.read(name), yardstick.product(), seed, unlogged) for seed in range(3)
            )
            rows.append(
                {"data": name, "given": "as they are" if unlogged else "logged", "ARI before": runs["ari_before"][0]}
                | {f"after, seed {seed}": ari for seed, ari in runs["ari"].items()}
                | {"false_markers, at most": runs["false_markers"].max()}
            )
    write_table("default_reads", rows)


def predictors(folder: Folder) -> None:
    yardstick, rows = folder.yardstick(), []
    for name in DROPLETS:
        trial = yardstick.deal(folder.read(name))
        seen = trial.seen.X.toarray()
        quartile = np.where(trial.decoy, -1, pd.qcut(pd.Series(seen.sum(0)).rank(method="first"), 4, labels=False))
        for added in ("nothing", "subspace regression", "network"):
            adata = trial.seen.copy()
            if added == "network":
                sit.tl.add_network(adata, folder.published_network)
            for _ in range(2):  # the first run warms up
                started = time.process_time()
                sit.pp.impute(adata, subspaces=added == "subspace regression")
            cpu, record, result = time.process_time() - started, adata.uns["imputed"], adata.layers["imputed"].toarray()
            weight = dict(zip(record["predictors"], record["mean_weights"], strict=True)).get(added, np.nan)
            row = {"data": name, "added": added, "its mean weight": weight, "CPU s": cpu}
            for label, genes in {"recovery": ~trial.decoy, **{f"Q{q + 1}": quartile == q for q in range(4)}}.items():
                row[label] = f"{_recovery(yardstick, trial, seen, result, genes):.4f}"
            rows.append(row)
    write_table("default_predictors", rows)


def _recovery(yardstick, trial, seen: np.ndarray, result: np.ndarray, genes: np.ndarray) -> float:
    """The yardstick's recovery over some genes. All others are summed into one, which keeps the cells' depths."""
    rest = seen[:, ~genes & ~trial.decoy].sum(axis=1, keepdims=True)
    parts = (np.hstack([values[:, genes], rest]) for values in (seen, trial.hidden, result))
    return yardstick.recovery(*parts)["recovery"]


def _impute(path: Path) -> Callable[[], None]:
    adata = ad.read_h5ad(path)
    sit.pp.impute(adata[:300].copy())
    return lambda: sit.pp.impute(adata)


def _first_call() -> Callable[[], None]:
    adata, impute = sit.datasets.pbmc68k_counts(), sit.pp.impute
    return lambda: impute(adata)


def speed(folder: Folder) -> None:
    rows = []
    with folder.grown(20_000) as grown:
        for name, path in {"pbmc3k": folder.path("pbmc3k"), "20,000 grown cells": grown}.items():
            runs = {
                "pp.impute": lambda path=path: measure(_impute, path),
                "MAGIC, default solver": lambda path=path: run_magic(path),
                "MAGIC, approximate solver": lambda path=path: run_magic(path, "approximate"),
            }
            costs = {
                method: sorted((run() for _ in range(3)), key=lambda cost: cost.wall)[1] for method, run in runs.items()
            }
            for method, cost in costs.items():
                ratio = cost.wall / costs["MAGIC, default solver"].wall
                rows.append(
                    {"data": name, "method": method, "wall s": cost.wall, "of MAGIC's": ratio, "peak GB": cost.peak}
                )
    write_table("default_speed", rows)
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        calls = ("first ever, which compiles", "first in a later process")
        write_table("default_compiling", [{"call": call, "wall s": measure(_first_call).wall} for call in calls])


def main(folder: Folder) -> None:
    for part in (quality, reads, predictors, speed):
        part(folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
