"""Runs DecontX or SoupX in its own environment: python ambient_process.py PEER IN.h5ad OUT.npz

IN has the counts, with `obs["label"]` and `obs["run"]`. OUT gets the cleaned ones. Prints the cost as JSON.
"""

import json
import sys

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
from common import timed


def decontx(counts: sp.csr_matrix, labels: np.ndarray) -> sp.spmatrix:
    import pydecontx

    if len(set(labels)) < 2:
        return counts
    adata = ad.AnnData(counts, {"label": pd.Categorical(labels)})
    pydecontx.decontx(adata, z="label", compute_umap=False, verbose=False)
    return adata.layers["decontX_counts"]


def soupx(counts: sp.csr_matrix, labels: np.ndarray) -> sp.spmatrix:
    """Without empty droplets, SoupX's manual takes the cells' sum as the profile. It declines if it finds no marker."""
    import pysoupx

    genes = [f"gene{number}" for number in range(counts.shape[1])]
    cells = [f"cell{number}" for number in range(counts.shape[0])]
    totals = counts.sum(axis=0).A1
    channel = pysoupx.SoupChannel(counts.T, counts.T, genes, cells, calc_soup_profile=False)
    channel = pysoupx.set_soup_profile(channel, pd.DataFrame({"est": totals / totals.sum(), "counts": totals}, genes))
    try:
        channel = pysoupx.auto_est_cont(pysoupx.set_clusters(channel, list(labels)), verbose=False)
    except (ValueError, RuntimeError):
        return counts
    return pysoupx.adjust_counts(channel, verbose=0).T


def main(peer: str, source: str, target: str) -> None:
    adata, clean = ad.read_h5ad(source), {"DecontX": decontx, "SoupX": soupx}[peer]
    labels = adata.obs["label"].astype(str).to_numpy()
    runs = [np.flatnonzero(adata.obs["run"] == run) for run in adata.obs["run"].unique()]
    clean(adata.X[:300, :500], np.resize(["a", "b"], 300))  # so that imports and compiling are not timed
    cost = timed(lambda: [clean(adata.X[cells], labels[cells]) for cells in runs])
    sp.save_npz(target, sp.vstack(cost.result, format="csr")[np.argsort(np.concatenate(runs))], compressed=False)
    print(json.dumps({"wall": cost.wall, "cpu": cost.cpu, "peak": cost.peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
