"""ADImpute's published network against a randomised one, by expression quartile, on the paper's own trial."""

from __future__ import annotations

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
from common import Folder, write_table
from studies_data import answer, some_cells

import scimpute_tools as sit

DATA = ("pollen", "cellbench_celseq2_5cl", "pbmc3k")
HIDDEN_SHARE = 0.35  # of the non-zeros, as in the paper's deep data sets
MIN_VALUES = 10
QUARTILES = ("Q1 (lowest)", "Q2", "Q3", "Q4")


def randomised(adata: ad.AnnData) -> ad.AnnData:
    """The same weights and shape, with the predictors' names shuffled."""
    adata, weights = adata.copy(), adata.varp["gene_network"]
    predictors, renamed = np.unique(weights.indices), np.arange(adata.n_vars)
    renamed[predictors] = np.random.default_rng(0).permutation(predictors)
    adata.varp["gene_network"] = weights[:, renamed]
    return adata


def _correlations(guess: np.ndarray, truth: np.ndarray, used: np.ndarray, apart_from: np.ndarray | None) -> np.ndarray:
    """Per gene, over the entries that are used. NaN where those are too few, or all alike."""
    n = used.sum(axis=0).clip(1)

    def centred(values: np.ndarray) -> np.ndarray:
        return np.where(used, values - (values * used).sum(axis=0) / n, 0)

    a, b = centred(guess), centred(truth)
    if apart_from is not None:
        other = centred(apart_from)
        a, b = (x - other * (x * other).sum(axis=0) / (other * other).sum(axis=0).clip(1e-12) for x in (a, b))
    spread_a, spread_b = np.sqrt((a * a).sum(axis=0) / n), np.sqrt((b * b).sum(axis=0) / n)
    is_scored = (n >= MIN_VALUES) & (np.minimum(spread_a, spread_b) > 1e-4)
    return (a * b).sum(axis=0) / n / np.where(is_scored, spread_a * spread_b, np.nan)


def by_quartile(folder: Folder, name: str) -> pd.DataFrame:
    adata = some_cells(folder.read(name))
    adata = adata[:, adata.X.getnnz(axis=0) >= MIN_VALUES]  # no further cut, so that the network keeps its predictors
    whole = adata.X.toarray()
    hidden = (whole > 0) & (np.random.default_rng(0).random(whole.shape) < HIDDEN_SHARE)
    seen = np.where(hidden, 0, whole)
    to_cpm = 1e6 / seen.sum(axis=1, keepdims=True, dtype=np.float64)
    real = sit.tl.add_network(ad.AnnData(sp.csr_matrix(seen), var=adata.var[[]]), folder.published_network, copy=True)
    networks = {"real": real, "randomised": randomised(real)}
    guesses = {kind: np.log2(answer("network", data, published=True) * to_cpm + 1) for kind, data in networks.items()}
    used = hidden & (guesses["real"] > 0) & (guesses["randomised"] > 0) & (real.varp["gene_network"].getnnz(axis=1) > 0)
    truth, r = np.log2(whole * to_cpm + 1), pd.DataFrame()
    for prefix, depth in {"r": None, "Beyond depth": np.log(to_cpm)}.items():
        for kind, guess in guesses.items():
            r[f"{prefix}, {kind}"] = _correlations(guess, truth, used, depth)
    r = r[r["r, real"].notna() & r["r, randomised"].notna()]
    quartile = pd.qcut(np.log2(seen * to_cpm + 1).mean(axis=0)[r.index], 4, QUARTILES)
    table = r.groupby(quartile, observed=False).mean().map("{:.2f}".format)
    wins = (r["r, real"] > r["r, randomised"]).groupby(quartile, observed=False)
    table.insert(2, "Real is better in", wins.mean().map("{:.0%}".format))
    table.insert(0, "Genes", wins.size())
    return table


def main(folder: Folder) -> None:
    tables = {name: by_quartile(folder, name) for name in DATA}
    write_table("studies_network", pd.concat(tables, names=["Data", "Quartile"]).reset_index())


if __name__ == "__main__":
    main(Folder.from_command_line())
