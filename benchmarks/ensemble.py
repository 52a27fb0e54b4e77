"""The ensemble: against its members on hidden values, and the paper's comparison."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp
from common import Folder, write_table

import scimpute_tools as sit

FAST = ("impute", "baseline", "drimpute", "knn_smoothing")
ALL = (*FAST, "network", "scisr", "scimpute", "saver", "scrabble")
#: The data sets with cell labels.
LABELLED = (
    "pbmc3k",
    "zheng_sorted",
    "kang_celltypes",
    "kang_donors",
    "paul15",
    "cellbench_celseq2_5cl",
    "goolam",
    "yan",
    "pollen",
    "ipsc_cardio",
)
N_CELLS = 2000


def recovery(folder: Folder) -> None:
    rows = []
    for name in LABELLED:
        adata = folder.read(name)
        table = sit.tl.assess(adata, [*FAST, "ensemble"], groupby="label", n_cells=N_CELLS)
        found, values = table["recovery"], "UMIs" if adata.uns["assessment"]["umi"] else "reads"
        share = f"{found['ensemble'] / found[list(FAST)].max():.1%}"
        rows.append(
            {
                "Data": name,
                "Values": values,
                **found.iloc[1:],
                "Of the best member": share,
                "Verdict": table["verdict"].iloc[-1],
            }
        )
    write_table("ensemble_recovery", rows)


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


def main(folder: Folder) -> None:
    recovery(folder)
    for name in ("pbmc3k", "pollen"):
        quartiles(folder, name)


if __name__ == "__main__":
    main(Folder.from_command_line())
