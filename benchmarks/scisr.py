"""scISR: agreement with the authors' package, accuracy on simulations and real data, and speed."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import scipy.sparse as sp
from common import Folder, measure, write_table
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score

import scimpute_tools as sit

#: The labelled data sets that scISR accepts without `force`: four of reads, and one of deep UMI counts.
READS = ["goolam", "yan", "pollen", "ipsc_cardio"]
UMI = ["cellbench_celseq2_5cl"]
SEEDS = range(3)
N_STARTS = 1000
SCORES = {
    "bias": "Bias",
    "recovery": "Recovery",
    "false_markers": "False markers",
    "false_pairs": "False pairs",
    "ari": "ARI",
}
#: CPU seconds and peak GB of scISR 0.1.1 in R, measured once on the same kind of machine.
PACKAGE = {"goolam": (122, 5.0), "yan": (98, 4.5), "pollen": (281, 5.9), "10,500 grown": (378, 7.6)}


def imputed(adata: ad.AnnData, **options: object) -> ad.AnnData:
    with warnings.catch_warnings(action="ignore", category=sit.ImputationWarning):  # the tables show where it declines
        return sit.pp.scisr(adata, copy=True, **options)


def filled(adata: ad.AnnData, **options: object) -> sp.csr_matrix:
    return imputed(adata, **options).layers["scisr"]


def is_common(adata: ad.AnnData) -> np.ndarray:
    return adata.X.getnnz(axis=0) > 0.01 * adata.n_obs


def common_genes(adata: ad.AnnData) -> ad.AnnData:
    return adata[:, is_common(adata)].copy()


def parity(folder: Folder) -> None:
    rows = []
    for name in ("goolam", "yan"):
        adata = imputed(folder.read(name), published=True)
        theirs = np.load(folder.root / "reference" / f"scisr_{name}.npz")
        ours = np.log2(adata.layers["scisr"].toarray()[theirs["cell"], theirs["gene"]] + 1)
        same = np.array_equal(np.flatnonzero(adata.var["scisr_class"] != "not tested"), theirs["tested"])
        rows.append(
            {
                "Data": name,
                "Same tested genes": "yes" if same else "no",
                "Zeros filled": adata.uns["scisr"]["n_filled"],
                "By the package": len(ours),
                "Share of those filled": (ours > 0).mean(),
                "r on them": np.corrcoef(ours[ours > 0], theirs["value"][ours > 0])[0, 1],
            }
        )
    write_table("scisr_parity", rows)


def simulations() -> None:
    rows = []
    for name in ("uniform_dropout", "normal_dropout", "correlated_groups"):
        for dropout in (0.3, 0.6, 0.8, 0.9):
            adata = imputed(getattr(sit.datasets, f"simulate_{name}")(dropout=dropout), force=True)
            values, truth = (adata.layers[layer][adata.X == 0] for layer in ("scisr", "truth"))
            error = np.abs(values - truth)
            sit.tl.dropout_test(adata, force=True, per_entry="mask")
            rows.append(
                {
                    "Scenario": name.replace("_", " "),
                    "Dropout": dropout,
                    "Error on dropped entries": error.mean(),
                    "Share that the test finds": adata.layers["dropout_test_mask"][adata.X == 0].mean(),
                    "Share filled": (values > 0).mean(),
                    "Error on filled entries": error[values > 0].mean(),
                }
            )
    write_table("scisr_simulations", rows)


def clustering(folder: Folder) -> None:
    rows, protocol = [], []
    for name in READS + UMI:
        adata = folder.read(name)
        answers = {"before": [adata.X], "defaults": [filled(adata, rng=seed) for seed in SEEDS]}
        answers["published"] = [filled(adata, published=True, rng=seed) for seed in SEEDS]
        answers["forced"] = [filled(adata, force=True)]
        row, total = {"Data": name}, 1e6 if name in READS else 1e4
        for call, results in answers.items():
            row[f"ARI, {call}"] = np.mean([normalised_ari(folder, adata, values, total) for values in results])
        for call in ("defaults", "published"):
            row[f"Zeros filled, {call}"] = answers[call][0].nnz - adata.X.nnz
        rows.append(row)
        if name in READS:
            calls = ("before", "published", "defaults")
            scores = {f"ARI, {call}": np.mean([papers_ari(adata, own) for own in answers[call]]) for call in calls}
            protocol.append({"Data": name, **scores})
    write_table("scisr_clustering", [*rows[: len(READS)], mean_row(rows[: len(READS)]), *rows[len(READS) :]])
    write_table("scisr_protocol", [*protocol, mean_row(protocol)])


def mean_row(rows: list[dict[str, Any]]) -> dict[str, Any]:
    scores = [key for key in rows[0] if key.startswith("ARI")]
    return {"Data": "Mean of these four", **{key: np.mean([row[key] for row in rows]) for key in scores}}


def normalised_ari(folder: Folder, adata: ad.AnnData, values: sp.csr_matrix, total: float) -> float:
    """On the logarithms of the values, after each cell's measured counts are brought to `total`."""
    logged = np.log1p(values[:, is_common(adata)].toarray() * total / np.asarray(adata.X.sum(axis=1)))
    return folder.yardstick().clustering(logged, adata.obs["label"].astype(str).to_numpy())


def papers_ari(adata: ad.AnnData, values: sp.csr_matrix) -> float:
    """On log2(x + 1) with no depth normalisation, by k-means with many starts on 50 principal components."""
    points = PCA(50, svd_solver="full").fit_transform(np.log2(values[:, is_common(adata)].toarray() + 1))
    clusters = KMeans(adata.obs["label"].nunique(), n_init=N_STARTS, random_state=0).fit_predict(points)
    return adjusted_rand_score(adata.obs["label"], clusters)


def droplets(folder: Folder, grown: Path) -> None:
    yardstick, rows = folder.yardstick(), []
    cases = {
        "10,500 grown": (common_genes(ad.read_h5ad(grown)), [{}, {"published": True}]),
        "pbmc3k": (folder.read("pbmc3k"), [{"force": True}]),
    }
    for name, (adata, settings) in cases.items():
        trial = yardstick.deal(adata)
        for options in [None, *settings]:
            scores = yardstick.score(trial, trial.seen.X if options is None else filled(trial.seen, **options))
            call = "before" if options is None else ", ".join(f"`{key}={value}`" for key, value in options.items())
            shown = {heading: scores[key] for key, heading in SCORES.items()}
            rows.append({"Data": name, "Call": call or "defaults", **shown})
    write_table("scisr_droplets", rows)


def prepare(path: Path, subset: bool) -> Callable[[], None]:
    for n_cells, umi in ((300, False), (10_100, True)):  # loads the kernels for plates, and those for many droplets
        small = sit.datasets.simulate_counts(n_cells, 200, depth=1000, dropout_mid=None)
        imputed(small, force=True, umi=umi, calibrate=True)
    adata = ad.read_h5ad(path)
    return partial(sit.pp.scisr, common_genes(adata) if subset else adata)


def speed(folder: Folder, grown: Path, n_large: int = 200_000) -> None:
    costs = {name: measure(prepare, folder.path(name), False) for name in ("goolam", "yan", "pollen")}
    costs["10,500 grown"] = sorted((measure(prepare, grown, True) for _ in range(5)), key=lambda cost: cost.cpu)[2]
    with folder.grown(n_large) as large:
        costs[f"{n_large:,} grown"] = measure(prepare, large, True)
    rows = []
    for name, cost in costs.items():
        cpu, peak = PACKAGE.get(name, (np.nan, np.nan))
        own = {"Wall s": cost.wall, "CPU s": cost.cpu, "Peak GB": cost.peak}
        rows.append({"Data": name, **own, "R package, CPU s": cpu, "R package, GB": peak, "Speed-up": cpu / cost.cpu})
    write_table("scisr_speed", rows)


def main(folder: Folder) -> None:
    parity(folder)
    simulations()
    clustering(folder)
    with folder.grown(10_500) as grown:
        droplets(folder, grown)
        speed(folder, grown)


if __name__ == "__main__":
    main(Folder.from_command_line())
