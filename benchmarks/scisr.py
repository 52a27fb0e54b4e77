"""scISR: agreement with the authors' package, accuracy on simulations and real data, and speed."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import scipy.sparse as sp
from common import Folder, measure, write_table

import scimpute_tools as sit

#: The labelled single-cell data sets.
UMI = ["pbmc3k", "zheng_sorted", "kang_celltypes", "cellbench_celseq2_5cl"]
OTHERS = ["goolam", "yan", "pollen", "ipsc_cardio", "chu_time_100_genes"]
#: CPU seconds and peak GB of scISR 0.1.1 in R, measured once on the same kind of machine.
PACKAGE = {"goolam": (122, 5.0), "yan": (98, 4.5), "pollen": (281, 5.9), "10,500 grown": (378, 7.6)}


def imputed(adata: ad.AnnData, **options: object) -> ad.AnnData:
    with warnings.catch_warnings(action="ignore", category=sit.ImputationWarning):  # the tables show where it declines
        return sit.pp.scisr(adata, copy=True, **options)


def common_genes(adata: ad.AnnData) -> ad.AnnData:
    return adata[:, adata.X.getnnz(axis=0) > 0.01 * adata.n_obs].copy()


def parity(folder: Folder) -> None:
    rows = []
    for name in ("goolam", "yan"):
        adata, theirs = imputed(folder.read(name)), np.load(folder.root / "reference" / f"scisr_{name}.npz")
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
            rows.append(
                {
                    "Scenario": name.replace("_", " "),
                    "Dropout": dropout,
                    "Error on dropped entries": error.mean(),
                    "Share filled": (values > 0).mean(),
                    "Error on filled entries": error[values > 0].mean(),
                }
            )
    write_table("scisr_simulations", rows)


def clustering(folder: Folder) -> None:
    rows = []
    for name in UMI + OTHERS:
        adata = folder.read(name)
        before = ari(folder, adata, adata.X, name in UMI)
        row = {"Data": name, "ARI before": before}
        for force, label in ((False, "defaults"), (True, "forced")):
            result = imputed(adata, force=force)
            n_filled = result.uns["scisr"]["n_filled"]
            row[f"ARI, {label}"] = ari(folder, result, result.layers["scisr"], name in UMI) if n_filled else before
            row[f"Zeros filled, {label}"] = n_filled
        rows.append(row)
    write_table("scisr_clustering", rows)


def ari(folder: Folder, adata: ad.AnnData, values: sp.csr_matrix, umi: bool) -> float:
    """On the log of the values over the measured depth, in the genes that over 1% of the cells detect."""
    logged = values[:, adata.X.getnnz(axis=0) > 0.01 * adata.n_obs].toarray()
    if adata.X.max() > 40:  # not logged yet
        depth = np.asarray(adata.X.sum(axis=1))
        logged = np.log1p(logged * (1e4 if umi else 1e6) / depth)
    return folder.yardstick().clustering(logged, adata.obs["label"].astype(str).to_numpy())


def droplets(folder: Folder, grown: Path) -> None:
    yardstick, rows = folder.yardstick(), []
    cases = {
        "10,500 grown": (common_genes(ad.read_h5ad(grown)), [{}, {"calibrate": False}]),
        "pbmc3k": (folder.read("pbmc3k"), [{"force": True}]),
    }
    for name, (adata, settings) in cases.items():
        trial = yardstick.deal(adata)
        for options in [None, *settings]:
            scores = yardstick.score(
                trial, trial.seen.X if options is None else imputed(trial.seen, **options).layers["scisr"]
            )
            call = "before" if options is None else ", ".join(f"`{key}={value}`" for key, value in options.items())
            shown = {key: scores[key] for key in ("bias", "recovery", "false_markers", "false_pairs", "ari")}
            rows.append({"Data": name, "Call": call or "defaults", **shown})
    write_table("scisr_droplets", rows)


def prepare(path: Path, subset: bool) -> Callable[[], None]:
    imputed(sit.datasets.simulate_counts(300, 500, dropout_mid=None), force=True, calibrate=True)  # loads the kernels
    adata = ad.read_h5ad(path)
    return partial(sit.pp.scisr, common_genes(adata) if subset else adata)


def speed(folder: Folder, grown: Path, n_large: int = 200_000) -> None:
    costs = {name: measure(prepare, folder.path(name), False) for name in ("goolam", "yan", "pollen")}
    costs["10,500 grown"] = measure(prepare, grown, True)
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
