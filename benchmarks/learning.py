"""The cost of learning a gene network from bulk data, beside scikit-learn's lasso."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import anndata as ad
import numpy as np
from common import Cost, Folder, measure, write_table
from threadpoolctl import threadpool_limits

import scimpute_tools as sit

SOME_GENES = 2000


def some_genes(bulk: ad.AnnData, n_genes: int | None) -> ad.AnnData:
    return bulk[:, np.sort(np.random.default_rng(0).permutation(bulk.n_vars)[:n_genes])].copy()


def prepare(folder: Folder, n_genes: int | None) -> Callable[[], dict[str, Any]]:
    bulk = some_genes(folder.read("bulk_gtex_tcga"), n_genes)
    sit.tl.learn_network(bulk[:, :1000].copy())

    def learn() -> dict[str, Any]:
        sit.tl.learn_network(bulk)
        return bulk.uns["gene_network"]

    return learn


def scikit_learn_per_gene(bulk: ad.AnnData, size: int, n_fits: int = 10) -> float:
    """CPU seconds of one gene's 100 paths, from a few. They stop after `size` steps, and standardising is not timed."""
    from sklearn.linear_model import lars_path
    from sklearn.preprocessing import scale

    rng = np.random.default_rng(0)
    half = scale(bulk.X[rng.permutation(bulk.n_obs)[: bulk.n_obs // 2]].astype(np.float64))
    spent = 0.0
    with threadpool_limits(1):
        for target in rng.choice(bulk.n_vars, n_fits):
            others = np.asfortranarray(np.delete(half, target, axis=1))
            start = time.process_time()
            lars_path(others, half[:, target], method="lasso", max_iter=size, copy_X=False)
            spent += time.process_time() - start
    return 100 * spent / n_fits


def _row(folder: Folder, n_genes: int | None, cost: Cost) -> dict[str, float]:
    bulk = some_genes(folder.read("bulk_gtex_tcga"), n_genes)
    ours, theirs = cost.cpu / bulk.n_vars, scikit_learn_per_gene(bulk, cost.result["max_selected"])
    size = {"Genes": bulk.n_vars, "Edges": cost.result["n_edges"]}
    own = {"Wall s": cost.wall, "CPU s": cost.cpu, "Peak GB": cost.peak, "CPU ms per gene": 1e3 * ours}
    return size | own | {"scikit-learn": 1e3 * theirs, "Ratio": theirs / ours}


def main(folder: Folder) -> None:
    write_table("network_learning", [_row(folder, n, measure(prepare, folder, n)) for n in (SOME_GENES, None)])


if __name__ == "__main__":
    main(Folder.from_command_line())
