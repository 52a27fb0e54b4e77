"""Markers and co-expression, judged by cells and molecules that no method saw, and their speed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import scanpy as sc
import scipy.sparse as sp
from common import Folder, measure, write_table
from default import LABELLED

import scimpute_tools as sit

SEEDS = range(3)


def _remembered(ranker: Callable[..., pd.DataFrame]) -> Callable[..., pd.DataFrame]:
    """The scoring script asks for the same slow rank test once for every ranker."""
    tables = {}

    def remembered(adata: ad.AnnData, groups: list[str], reference: str) -> pd.DataFrame:
        key = adata.shape, adata.X.nnz, float(adata.X.sum()), reference
        if key not in tables:
            tables[key] = ranker(adata, groups, reference)
        return tables[key].copy()

    return remembered


def _shuffled_calls(adata: ad.AnnData, seed: int) -> float:
    adata.obs["shuffled"] = np.random.default_rng(seed).permutation(adata.obs["label"].to_numpy())
    sit.tl.markers(adata, "shuffled")
    return (sc.get.rank_genes_groups_df(adata, None, key="markers")["pvals_adj"] < 0.05).sum() * 1000 / adata.n_vars


def _on_the_layer(
    wilcoxon: Callable[..., pd.DataFrame], adata: ad.AnnData, groups: list[str], reference: str
) -> pd.DataFrame:
    return wilcoxon(adata, groups, reference, sit.pp.impute(adata, copy=True).layers["imputed"])


def markers(folder: Folder) -> None:
    questions, rows = folder.questions(), []
    on_the_layer = partial(_on_the_layer, questions.wilcoxon)
    questions.wilcoxon = _remembered(questions.wilcoxon)
    for name in LABELLED:
        adata = folder.read(name)
        rankers = {"Wilcoxon on counts": questions.wilcoxon, "Wilcoxon on the imputed layer": on_the_layer}
        for method, ranker in (rankers | {"tl.markers": questions.product_markers}).items():
            if ranker is on_the_layer and name == "kang_donors":
                continue
            runs = pd.DataFrame(
                questions.markers(adata, ranker, seed) for seed in SEEDS[: 1 if ranker is on_the_layer else None]
            )
            means = runs[["calls", "contradicted", "contradicted_top"]].mean()
            worst = {"false_between": runs["false_between"].max(), "lone_found": runs["lone_found"].min()}
            rows.append({"data": name, "method": method, **means, **worst})
        rows[-1]["shuffled"] = max(_shuffled_calls(adata, seed) for seed in SEEDS)
    write_table("answers_markers", rows)


def markers_of_reads(folder: Folder) -> None:
    """As for molecules, but with the smaller groups that plates give."""
    questions, rows = folder.questions(), []
    for name in ("pollen", "ipsc_cardio"):
        counts, genes, labels = questions._prepared(folder.read(name))
        groups = [label for label in np.unique(labels) if (labels == label).sum() >= 20]
        for seed in SEEDS:
            seen, n_usual = np.random.default_rng(seed).random(len(labels)) < 0.5, 0
            rates = {g: [questions._rate(counts[~seen & side]) for side in (labels == g, labels != g)] for g in groups}
            lower = pd.DataFrame({g: own < rest for g, (own, rest) in rates.items()}, genes).stack()
            for method, ranker in {
                "Wilcoxon on counts": questions.wilcoxon,
                "tl.markers": questions.product_markers,
            }.items():
                table = ranker(questions._counts(counts[seen], genes, label=labels[seen]), groups, "rest")
                table["lower"] = lower.loc[list(zip(table["names"], table["group"], strict=True))].to_numpy()
                called = questions._called(table)
                n_usual = n_usual or called.sum()
                scores = {"calls": called.sum() / n_usual, "contradicted": table["lower"][called].mean()}
                scores["contradicted_top"] = table.nlargest(n_usual, "scores")["lower"].mean()
                planted = questions._planted(counts, genes, labels, ranker, np.random.default_rng(seed))
                rows.append({"data": name, "method": method} | scores | planted)
    write_table("answers_reads", pd.DataFrame(rows).groupby(["data", "method"], sort=False).mean().reset_index())


def _of_logarithms(adata: ad.AnnData, genes: list[str], layer: str | None = None) -> np.ndarray:
    if layer is not None:
        adata = sit.pp.denoise(adata, mask_var=genes, copy=True)
    values = sp.csr_matrix(adata[:, genes].layers[layer] if layer else adata[:, genes].X).toarray()
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.corrcoef(np.log1p(values * 1e4 / np.asarray(adata.X.sum(axis=1)).clip(1)).T)


def coexpression(folder: Folder) -> None:
    questions, rows = folder.questions(), []
    correlators = {
        "log-normalised counts": _of_logarithms,
        "noise-corrected moments": lambda a, genes: questions.moments(
            a[:, genes].X.toarray(), np.asarray(a.X.sum(1)).ravel()
        )[0],
        "the denoised layer": partial(_of_logarithms, layer="denoised"),
        "get.coexpression": questions.product_coexpression,
    }
    for name in LABELLED:
        adata = folder.read(name)
        for method, correlator in correlators.items():
            runs = pd.DataFrame(questions.coexpression(adata, correlator, seed) for seed in SEEDS)
            slopes = f"{runs['slope'].min():.2f} to {runs['slope'].max():.2f}"
            rows.append({"data": name, "method": method, "error": runs["error"].mean(), "slope": slopes})
    write_table("answers_coexpression", rows)


def _call(name: str, path: Path, copies: int) -> Callable[[], object]:
    adata = sit.tl.fit_factors(ad.read_h5ad(path), copy=True)
    adata = ad.concat([adata] * copies, merge="same", uns_merge="same", index_unique="-")
    if name == "Wilcoxon":
        adata.X = adata.X.astype(np.float32)
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
    functions = {
        "Wilcoxon": partial(sc.tl.rank_genes_groups, groupby="label", method="wilcoxon"),
        "tl.markers": partial(sit.tl.markers, groupby="label"),
        "tl.coexpression": sit.tl.coexpression,
    }
    functions[name](adata[:2000, :1000].copy())
    return partial(functions[name], adata)


def speed(folder: Folder) -> None:
    path, rows = folder.path("kang_donors"), []
    for name in ("Wilcoxon", "tl.markers", "tl.coexpression"):
        row = {"function": name, "wall s": measure(_call, name, path, 1).wall}
        rows.append(
            row | ({} if name == "Wilcoxon" else {"with ten times the cells": measure(_call, name, path, 10).wall})
        )
    write_table("answers_speed", rows)


def main(folder: Folder) -> None:
    for part in (markers, markers_of_reads, coexpression, speed):
        part(folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
