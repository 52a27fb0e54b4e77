"""Gene networks: the cost of imputing and of learning, the yardstick's scores, and prediction in held-out cohorts."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from common import Folder, measure, write_table
from threadpoolctl import threadpool_limits

import scimpute_tools as sit

PUBLISHED = {"dropouts": "all", "calibrate": False}
FORMS = {"defaults": {}, "published": PUBLISHED}


def some_genes(bulk: ad.AnnData, n_genes: int | None) -> ad.AnnData:
    return bulk[:, np.sort(np.random.default_rng(0).permutation(bulk.n_vars)[:n_genes])].copy()


def prepare_imputing(folder: Folder, method: str, options: dict[str, Any]) -> Callable[[], None]:
    adata = folder.read("pbmc3k")
    sit.tl.add_network(adata, folder.published_network)
    getattr(sit.pp, method)(adata[:100].copy(), **options)
    return partial(getattr(sit.pp, method), adata, **options)


def imputing(folder: Folder) -> None:
    yardstick = folder.yardstick()
    trial = yardstick.deal(folder.read("pbmc3k"))
    sit.tl.add_network(trial.seen, folder.published_network)
    rows = []
    for method in ("network", "baseline"):
        for form, options in FORMS.items():
            costs = (measure(prepare_imputing, folder, method, options) for _ in range(5))
            cost = sorted(costs, key=lambda cost: cost.cpu)[2]
            scores = yardstick.score(trial, getattr(sit.pp, method)(trial.seen, copy=True, **options).layers[method])
            shown = {name: scores[name] for name in ("bias", "on_filled", "off_kept", "ari")}
            times = {"CPU s": cost.cpu, "of which the system's": cost.system, "Wall s": cost.wall}
            rows.append({"Method": f"`pp.{method}`", "Form": form, **shown, **times})
    write_table("network_imputing", rows)


def prepare_learning(folder: Folder, n_genes: int | None) -> Callable[[], dict[str, Any]]:
    bulk = some_genes(folder.read("bulk_gtex_tcga"), n_genes)
    sit.tl.learn_network(bulk[:, :200].copy())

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


def learning(folder: Folder, sizes: tuple[int | None, ...] = (2000, None)) -> None:
    """None is the whole network, which takes minutes."""
    rows = []
    for n_genes in sizes:
        cost = measure(prepare_learning, folder, n_genes)
        bulk = some_genes(folder.read("bulk_gtex_tcga"), n_genes)
        ours, theirs = cost.cpu / bulk.n_vars, scikit_learn_per_gene(bulk, cost.result["max_selected"])
        rows.append(
            {"Genes": bulk.n_vars, "Edges": cost.result["n_edges"], "Wall s": cost.wall, "CPU s": cost.cpu}
            | {
                "Peak GB": cost.peak,
                "CPU ms per gene": 1e3 * ours,
                "scikit-learn": 1e3 * theirs,
                "Ratio": theirs / ours,
            }
        )
    write_table("network_learning", rows)


def held_out(folder: Folder, n_genes: int = 4000) -> None:
    """Ours is learned among `n_genes` alone, while the published network keeps all its predictors."""
    bulk = folder.read("bulk_gtex_tcga")
    tested = bulk.obs["label"].isin(sorted(set(bulk.obs["label"]))[::3])
    rows = []
    for centring, batch_key in {"overall": None, "within cohorts": "label"}.items():
        learned = sit.tl.learn_network(some_genes(bulk[~tested], n_genes), batch_key=batch_key, copy=True)
        scores = {}
        for name, network in {"learned": learned, "published": folder.published_network}.items():
            data = sit.tl.add_network(bulk[tested], network, copy=True)
            sit.tl.score_network(data, batch_key=batch_key)
            scores[name] = data.var.loc[learned.var_names].rename(columns=lambda c: c.removeprefix("network_score_"))
        both = pd.concat([table["correlation"] for table in scores.values()], axis=1).dropna().index
        for name, table in scores.items():
            medians = table.loc[both, ["correlation", "mse", "random_correlation"]].median()
            counts = {"Genes predicted": table["correlation"].count(), "Genes compared": len(both)}
            rows.append({"Centred": centring, "Network": name, **counts, **medians})
    write_table("network_held_out", rows)


def main(folder: Folder) -> None:
    imputing(folder)
    held_out(folder)
    learning(folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
