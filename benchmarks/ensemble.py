"""The ensemble: against its members on held-out values, its false signal, the paper's comparison, and its cost."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
from common import Folder, measure, write_table

import scimpute_tools as sit

FAST = ("impute", "baseline", "drimpute", "knn_smoothing")
ALL = (*FAST, "network", "scisr", "scimpute", "saver", "scrabble")


def _ensemble(adata: ad.AnnData, **options: object) -> sp.csr_matrix:
    return sit.pp.ensemble(sit.tl.evaluate_methods(adata, copy=True, **options), copy=True).layers["ensemble"]


def _answers(seen: ad.AnnData) -> dict[str, Callable[[], sp.csr_matrix]]:
    def of(name: str) -> sp.csr_matrix:
        return getattr(sit.pp, name)(seen, key_added="answer", copy=True).layers["answer"]

    return {name: partial(of, name) for name in (*FAST, "ensemble")} | {
        "ensemble, shrink=0": partial(_ensemble, seen, shrink=0),
        "ensemble, by correlation": partial(_ensemble, seen, criterion="correlation"),
    }


def _write_errors(name: str, rows: list[dict[str, object]]) -> None:
    table = pd.DataFrame(rows)
    excess = table["error"] / table["error"][: len(FAST)].min() - 1
    table.insert(2, "over the best member", excess.map("{:+.1%}".format))
    write_table(name, table)


def molecules(folder: Folder) -> None:
    yardstick = folder.yardstick()
    trial = yardstick.deal(folder.read("pbmc3k"))
    zeros, rows = (trial.seen.X.toarray() == 0) & ~trial.decoy, []
    for name, answer in _answers(trial.seen).items():
        values = answer()
        scores = yardstick.score(trial, values)
        error = np.square(values.toarray()[zeros] - trial.hidden[zeros]).mean(dtype=np.float64)
        shown = ("recovery", "bias", "on_filled", "off_kept", "false_markers", "false_pairs")
        rows.append({"Method": name, "error": error, **{score: scores[score] for score in shown}})
    _write_errors("ensemble_pbmc3k", rows)


def entries(folder: Folder) -> None:
    adata = folder.read("pollen")
    whole = sp.coo_matrix(adata.X)
    held = np.random.default_rng(1).random(whole.nnz) < 0.1
    adata.X = sp.csr_matrix((whole.data[~held], (whole.row[~held], whole.col[~held])), whole.shape)
    cells, genes = whole.row[held], whole.col[held]
    to_cpm = 1e6 / np.asarray(adata.X.sum(axis=1)).ravel()[cells]
    truth, rows = np.log2(whole.data[held] * to_cpm + 1), []
    for name, answer in _answers(adata).items():
        guess = np.log2(answer().toarray()[cells, genes] * to_cpm + 1)
        error, r = np.square(guess - truth).mean(), np.corrcoef(guess, truth)[0, 1]
        rows.append({"Method": name, "error": error, "r": r, "filled": (guess > 0).mean()})
    _write_errors("ensemble_pollen", rows)


def quartiles(folder: Folder, name: str) -> None:
    """The paper's comparison: the published methods without their safeguards, on a tenth of the non-zeros."""
    adata = folder.read(name)
    adata = adata[:, adata.X.getnnz(axis=0) >= 10].copy()
    sit.tl.add_network(adata, folder.published_network)
    methods = {method: method for method in ALL} | {
        "scisr": partial(sit.pp.scisr, dropouts="hypergeometric", force=True),
        "scimpute": partial(sit.pp.scimpute, dropouts="mixture"),
    }
    options = {"dropouts": "all", "calibrate": False, "criterion": "correlation", "masking": "uniform", "shrink": 0}
    scorable = adata.X.getnnz(axis=0) >= 100
    sit.tl.evaluate_methods(adata, methods, mask_var=scorable, n_cells=int(0.7 * adata.n_obs), **options)
    decided = adata.var["best_method"].notna().to_numpy()
    scores, best = adata.varm["best_method_scores"][decided], adata.var["best_method"][decided]
    logged = sp.csr_matrix(adata.X.multiply(1e6 / adata.X.sum(axis=1))).log1p()
    quartile = pd.qcut(np.asarray(logged.mean(axis=0)).ravel()[decided], 4, ["Q1 (lowest)", "Q2", "Q3", "Q4"])
    wins = pd.DataFrame({method: best == method for method in ALL})
    wins["control"] = scores["control"] > scores[list(ALL)].max(axis=1)
    table = wins.groupby(quartile, observed=True).mean().T.set_axis(list(quartile.categories), axis=1)
    table = table.assign(All=wins.mean()).map("{:.0%}".format).assign(**{"Median r": scores.median()})
    write_table(f"ensemble_quartiles_{name}", table.rename_axis(f"Method ({decided.sum():,} genes)").reset_index())


def _default_run(path: Path) -> Callable[[], object]:
    adata = ad.read_h5ad(path)
    sit.pp.ensemble(adata[:250, np.argsort(adata.X.getnnz(axis=0))[-3000::5]].copy())
    return partial(sit.pp.ensemble, adata)


def cost(folder: Folder) -> None:
    rows = []
    with folder.grown(20_000) as grown:
        for name, path in {
            "pollen": folder.path("pollen"),
            "pbmc3k": folder.path("pbmc3k"),
            "20,000 cells": grown,
        }.items():
            found = measure(_default_run, path)
            rows.append({"Data": name, "Seconds": found.wall, "CPU seconds": found.cpu, "Peak GB": found.peak})
    write_table("ensemble_cost", rows)


def main(folder: Folder) -> None:
    molecules(folder)
    entries(folder)
    for name in ("pbmc3k", "pollen"):
        quartiles(folder, name)
    cost(folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
