"""The default method: what it recovers and invents, how it serves new cells, and what its options add."""

from __future__ import annotations

import numpy as np
import pandas as pd
import questions
import scipy.sparse as sp
import yardstick
from common import Folder, run_steps, write_table
from scipy import stats

import scimpute_tools as sit

LABELLED = ("pbmc3k", "zheng_sorted", "kang_celltypes", "kang_donors", "paul15")
READS = ("goolam", "yan", "pollen", "ipsc_cardio")
COLUMNS = ["recovery", "recovery_all", "bias", "false_markers", "false_pairs", "on_filled", "off_kept", "ari"]


def quality(folder: Folder) -> None:
    rows = []
    for name in (*LABELLED, "xenium_breast"):
        trial = yardstick.deal(folder.read(name))
        for method in ("nothing", "impute", "denoise"):
            scores = yardstick.score(
                trial, trial.seen.X if method == "nothing" else yardstick.product(method)(trial.seen)
            )
            rows.append({"data": name, "method": method} | {column: scores.get(column) for column in COLUMNS})
    write_table("default_quality", rows)


def reads(folder: Folder) -> None:
    rows = []
    for name in READS:
        for unlogged in (False, True):
            runs = pd.DataFrame(
                yardstick.score_whole(folder.read(name), yardstick.product(), seed, unlogged) for seed in range(3)
            )
            rows.append(
                {"data": name, "given": "as they are" if unlogged else "logged", "ARI before": runs["ari_before"][0]}
                | {f"after, seed {seed}": ari for seed, ari in runs["ari"].items()}
                | {
                    "silhouette_gain": runs["silhouette_gain"].mean(),
                    "false_markers, at most": runs["false_markers"].max(),
                }
            )
    write_table("default_reads", rows)


def predictors(folder: Folder) -> None:
    trial, rows = yardstick.deal(folder.read("pbmc3k")), []
    seen = trial.seen.X.toarray()
    quartile = np.where(trial.decoy, -1, pd.qcut(pd.Series(seen.sum(0)).rank(method="first"), 4, labels=False))
    subsets = {"recovery": ~trial.decoy} | {f"Q{q + 1}": quartile == q for q in range(4)}
    for added in ("nothing", "subspaces", "network"):
        adata = trial.seen.copy()
        if added == "network":
            sit.tl.add_network(adata, folder.published_network)
        sit.pp.impute(adata, keep_ambient=True, subspaces=added == "subspaces")
        result = adata.layers["imputed"].toarray()
        scores = {label: f"{_recovery(trial, seen, result, genes):.4f}" for label, genes in subsets.items()}
        rows.append({"data": "pbmc3k", "added": added} | scores)
    write_table("default_predictors", rows)


def _recovery(trial: yardstick.Trial, seen: np.ndarray, result: np.ndarray, genes: np.ndarray) -> float:
    """The yardstick's recovery over some genes. All others are summed into one, which keeps the cells' depths."""
    rest = seen[:, ~genes & ~trial.decoy].sum(axis=1, keepdims=True)
    parts = (np.hstack([values[:, genes], rest]) for values in (seen, trial.hidden, result))
    return yardstick.recovery(*parts)["recovery"]


def leaks(folder: Folder) -> None:
    write_table(
        "default_leak",
        [{name: questions.leak(folder.read(name), questions.product_denoised)["leak"] for name in LABELLED}],
    )


def trends(folder: Folder) -> None:
    """Genes that differ between days, and how much of that denoising keeps."""
    adata, rows = sit.pp.denoise(folder.read("ipsc_cardio"), copy=True), []
    counts = sp.csr_matrix(adata.X).toarray()
    days, detected = [(adata.obs["label"] == day).to_numpy() for day in adata.obs["label"].unique()], counts.any(axis=0)
    for total in (1e4, 1e6):
        scale = total / counts.sum(axis=1, keepdims=True)
        before, after = (np.log1p(values[:, detected] * scale) for values in (counts, adata.layers["denoised"]))
        pvalues = stats.kruskal(*(before[day] for day in days)).pvalue
        before, after = (np.array([values[day].mean(axis=0) for day in days]) for values in (before, after))
        genes = np.flatnonzero((pvalues < 0.05 / len(pvalues)) & (np.ptp(before, axis=0) > 0.5))
        kept = after[before.argmax(axis=0)[genes], genes] - after[before.argmin(axis=0)[genes], genes]
        share = np.mean(kept >= np.ptp(before, axis=0)[genes] / 4)
        rows.append({"logarithm of counts per": total, "genes that differ": len(genes), "keep a quarter": share})
    write_table("default_trends", rows)


def main(folder: Folder) -> None:
    run_steps([quality, leaks, reads, trends, predictors], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
