"""Markers and co-expression, judged by cells and molecules that no method saw."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import questions
import scanpy as sc
import scipy.sparse as sp
from common import Folder, run_steps, write_table
from default import LABELLED

import scimpute_tools as sit

SEEDS = range(3)
LARGEST = "kang_donors"  # takes as long as all the others, so it gets one seed
RANKERS = {
    "Wilcoxon on counts": questions.wilcoxon,
    "t-test": questions.t_test,
    "tl.markers": questions.product_markers,
}


def _seeds(name: str) -> range:
    return SEEDS[:1] if name == LARGEST else SEEDS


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
    rows = []
    on_the_layer = partial(_on_the_layer, questions.wilcoxon)
    questions.wilcoxon = _remembered(questions.wilcoxon)
    for name in LABELLED:
        adata = folder.read(name)
        rankers = {"Wilcoxon on counts": questions.wilcoxon, "Wilcoxon on the imputed layer": on_the_layer}
        for method, ranker in (rankers | {"tl.markers": questions.product_markers}).items():
            if ranker is on_the_layer and name == LARGEST:
                continue
            runs = pd.DataFrame(
                questions.markers(adata, ranker, seed) for seed in _seeds(name)[: 1 if ranker is on_the_layer else None]
            )
            means = runs[["calls", "contradicted", "contradicted_top"]].mean()
            worst = {"false_between": runs["false_between"].max(), "lone_found": runs["lone_found"].min()}
            rows.append({"data": name, "method": method, **means, **worst})
        rows[-1]["shuffled"] = max(_shuffled_calls(adata, seed) for seed in _seeds(name))
    write_table("answers_markers", rows)


def markers_of_reads(folder: Folder) -> None:
    """As for molecules, but with the smaller groups that plates give."""
    rows = []
    for name in ("pollen", "ipsc_cardio"):
        adata = folder.read(name)
        for method, ranker in RANKERS.items():
            runs = pd.DataFrame(questions.markers(adata, ranker, seed, min_cells=20) for seed in SEEDS)
            rows.append({"data": name, "method": method, **runs.mean()})
    write_table("answers_reads", rows)


def _mean_scores(score: Callable[..., dict[str, float]], data: dict[str, ad.AnnData]) -> list[dict[str, object]]:
    return [
        {"data": name, "method": method, **pd.DataFrame(score(adata, RANKERS[method], seed) for seed in SEEDS).mean()}
        for name, adata in data.items()
        for method in ("t-test", "tl.markers")
    ]


def markers_of_single_genes(folder: Folder) -> None:
    data = {name: folder.read(name) for name in ("pbmc3k", "paul15", "baron_human", "pollen", "ipsc_cardio")}
    write_table("answers_single_genes", _mean_scores(questions.single_genes, data))


def markers_in_two_donors(folder: Folder) -> None:
    blood, brain = folder.read("kang_donors"), folder.read("autism_glia")
    data = {
        "kang_donors, control monocytes": blood[blood.obs.eval("label == 'CD14 Mono' and condition == 'CTRL'")],
        "autism_glia, microglia": brain[brain.obs["label"] == "Microglia"],
    }
    write_table("answers_two_donors", _mean_scores(questions.in_two_donors, data))


def _of_logarithms(adata: ad.AnnData, genes: list[str], layer: str | None = None) -> np.ndarray:
    if layer is not None:
        adata = sit.pp.denoise(adata, mask_var=genes, copy=True)
    values = sp.csr_matrix(adata[:, genes].layers[layer] if layer else adata[:, genes].X).toarray()
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.corrcoef(np.log1p(values * 1e4 / np.asarray(adata.X.sum(axis=1)).clip(1)).T)


def _of_moments(adata: ad.AnnData, genes: list[str]) -> np.ndarray:
    return questions.moments(adata[:, genes].X.toarray(), np.asarray(adata.X.sum(axis=1)).ravel())[0]


CORRELATORS = {
    "log-normalised counts": _of_logarithms,
    "noise-corrected moments": _of_moments,
    "the denoised layer": partial(_of_logarithms, layer="denoised"),
    "get.coexpression": questions.product_coexpression,
}


def coexpression(folder: Folder) -> None:
    rows = []
    for name in LABELLED:
        adata = folder.read(name)
        for method, correlator in CORRELATORS.items():
            runs = pd.DataFrame(questions.coexpression(adata, correlator, seed) for seed in _seeds(name))
            slopes = " to ".join(dict.fromkeys(f"{slope:.2f}" for slope in runs["slope"].agg(["min", "max"])))
            rows.append({"data": name, "method": method, "error": runs["error"].mean(), "slope": slopes})
    write_table("answers_coexpression", rows)


def main(folder: Folder) -> None:
    run_steps([markers, markers_of_reads, markers_of_single_genes, markers_in_two_donors, coexpression], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
