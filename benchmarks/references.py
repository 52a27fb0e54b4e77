"""What `reference=` adds to a sample, whether it paints its own patterns into it, and which cells it flags."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable
from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
from common import Folder, run_steps, write_table
from yardstick import deviance

import scimpute_tools as sit

#: Each is a sample and its reference. The last reference is of the wrong tissue.
PAIRS = [
    ("pbmc3k", "kang_celltypes"),
    ("pbmc3k", "zheng_sorted"),
    ("zheng_sorted", "pbmc3k"),
    ("kang_celltypes", "pbmc3k"),
    ("baron_human", "pbmc3k"),
]
SEEDS = range(3)
SIZES = {"150 cells": 150, "500 cells": 500, "all cells": None}
SCORED_GENES, WIPED_GENES, WIPED_CELLS = 1500, 30, 500


def read_counts(folder: Folder, name: str) -> ad.AnnData:
    adata = folder.read(name)
    adata.var_names_make_unique()
    counts = sp.csr_matrix(adata.X, dtype=np.float32)
    return ad.AnnData(counts, adata.obs[["label"]], adata.var[[]])[:, counts.getnnz(axis=0) >= 10].copy()


def fitted(sample: ad.AnnData, reference: ad.AnnData | None, batch_key: str | None = None) -> ad.AnnData:
    with warnings.catch_warnings(action="ignore"):
        return sit.tl.fit_factors(sample, reference=reference, batch_key=batch_key, n_jobs=1, copy=True)


def as_sample(counts: np.ndarray, genes: pd.Index) -> ad.AnnData:
    obs = pd.DataFrame({"batch": "new"}, pd.RangeIndex(len(counts)).astype(str))
    return ad.AnnData(sp.csr_matrix(counts, dtype=np.float32), obs, pd.DataFrame(index=genes))


def alone_and_helped(counts: np.ndarray, reference: ad.AnnData, genes: np.ndarray) -> list[np.ndarray]:
    """The denoised values of these genes, without the reference and with it."""
    sample, names = as_sample(counts, reference.var_names), reference.var_names[genes]
    fits = fitted(sample, None), fitted(sample, reference, "batch")
    return [sit.get.denoised(fit, names, keep_ambient=True, n_jobs=1).X for fit in fits]


def recoveries(seen: np.ndarray, hidden: np.ndarray, reference: ad.AnnData, genes: np.ndarray) -> list[float]:
    depth = seen.sum(axis=1)
    flat = np.outer(depth, (seen[:, genes].sum(axis=0) + 0.5) / depth.sum())
    hidden = hidden[:, genes]
    answers = alone_and_helped(seen, reference, genes)
    return [1 - deviance(hidden, 0.98 * answer + 0.02 * flat) / deviance(hidden, flat) for answer in answers]


def painted(
    seen: np.ndarray, labels: np.ndarray, reference: ad.AnnData, genes: np.ndarray, rng: np.random.Generator
) -> list[float]:
    """These genes lose their pattern in the sample. How much of it do they get back?"""
    depth, wiped = seen.sum(axis=1), seen.copy()
    wiped[:, genes] = rng.poisson(np.outer(depth, seen[:, genes].sum(axis=0) / depth.sum()))

    def spread(values: np.ndarray) -> float:
        by_type = pd.DataFrame(np.c_[depth, values]).groupby(labels).sum().to_numpy()
        ratios = by_type[:, 1:] / by_type[:, :1] / (values.sum(axis=0) / depth.sum())
        return float((by_type[:, :1] * abs(ratios - 1)).sum(axis=0).mean())

    return [spread(answer) / spread(seen[:, genes]) for answer in alone_and_helped(wiped, reference, genes)]


def scores_of(sample: ad.AnnData, reference: ad.AnnData, seed: int) -> dict[str, list[float]]:
    """Each is without the reference, and with it. The sample gives half of its molecules."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(sample.n_obs)
    counts, labels = sample.X[order].toarray(), sample.obs["label"].to_numpy()[order]
    seen = rng.binomial(counts.astype(np.int64), 0.5).astype(np.float32)
    common = np.flatnonzero((counts > 0).mean(axis=0) > 0.05)
    genes = rng.permutation(common)[:SCORED_GENES]
    scores = {name: recoveries(seen[:n], counts[:n] - seen[:n], reference, genes) for name, n in SIZES.items()}
    best = common[np.argsort(-reference.var["factors_reliability"].to_numpy()[common])[: 5 * WIPED_GENES]]
    wiped = rng.permutation(best)[:WIPED_GENES]
    return scores | {"painted": painted(seen[:WIPED_CELLS], labels[:WIPED_CELLS], reference, wiped, rng)}


def recovery(folder: Folder) -> None:
    rows = []
    for names in PAIRS:
        sample, reference = (read_counts(folder, name) for name in names)
        shared = sample.var_names.intersection(reference.var_names)
        sample, reference = sample[:, shared].copy(), fitted(reference[:, shared].copy(), None)
        scores = [scores_of(sample, reference, seed) for seed in SEEDS]
        row = {"sample": names[0], "reference": names[1]}
        for name in scores[0]:
            alone, helped = np.mean([each[name] for each in scores], axis=0)
            row[name] = f"{alone:.3f} → {helped:.3f}"
        rows.append(row | {"lowest ratio": min(each[name][1] / each[name][0] for each in scores for name in SIZES)})
    write_table("references_recovery", rows)


def new_types(folder: Folder) -> None:
    """Models that never saw a type."""
    rows = []
    left_out = ("pbmc3k", "B"), ("pbmc3k", "NK"), ("zheng_sorted", "B"), ("zheng_sorted", "CD14"), ("kang_donors", "B")
    for name, kind in left_out:
        adata = folder.read(name)
        is_new, first = adata.obs["label"].str.startswith(kind).to_numpy(), np.arange(adata.n_obs) % 2 == 0
        reference = fitted(adata[first & ~is_new], None, "auto")
        marked = fitted(adata[~first], reference, "auto").obs["factors_unexplained"]
        shares = {"of these, marked": marked[is_new[~first]].mean(), "of the others": marked[~is_new[~first]].mean()}
        rows.append({"data": name, "type left out": kind} | shares)
    write_table("references_new_types", rows)


def new_batches(folder: Folder) -> None:
    """Which cells of another study does a reference of blood flag, with and without a column for their sample."""
    reference, kang = fitted(folder.read("pbmc3k"), None), folder.read("kang_donors")
    samples = {
        "blood (kang_donors, controls)": kang[kang.obs["condition"] == "CTRL"],
        "the same, after interferon": kang[kang.obs["condition"] != "CTRL"],
        "a lymphoma (cite_malt)": folder.read("cite_malt"),
        "lung cancer lines": folder.read("cellbench_celseq2_5cl"),
        "pancreas (baron_human)": folder.read("baron_human"),
    }
    rows = []
    for name, adata in samples.items():
        query = ad.AnnData(adata.X, adata.obs[[]].assign(sample="new"), adata.var)
        without, named = (fitted(query, reference, batch_key) for batch_key in (None, "sample"))
        rows.append(
            {
                "new sample": name,
                "flagged without a batch": without.obs["factors_unexplained"].mean(),
                "as a new batch": named.obs["factors_unexplained"].mean(),
                "weight of the reference": named.uns["factors"]["reference"]["weight"],
            }
        )
    write_table("references_new_batches", rows)


def cpu_seconds(work: Callable[[], object], n_runs: int = 3) -> float:
    seconds = []
    for _ in range(n_runs):
        started = time.process_time()
        work()
        seconds.append(time.process_time() - started)
    return min(seconds)


def speed(folder: Folder) -> None:
    """CPU time on one thread, which other work on the machine hardly changes."""
    reference, kang = fitted(read_counts(folder, "zheng_sorted"), None), read_counts(folder, "kang_donors")
    kang.obs["batch"] = "new"
    order, rows = np.random.default_rng(0).permutation(kang.n_obs), []
    for n_cells in (150, 500, 3000, kang.n_obs):
        sample = kang[np.sort(order[:n_cells])].copy()
        alone, helped = (cpu_seconds(partial(fitted, sample, each, "batch")) for each in (None, reference))
        rows.append({"cells": n_cells, "alone, CPU s": alone, "with the reference": helped, "ratio": helped / alone})
    write_table("references_speed", rows)


def main(folder: Folder) -> None:
    run_steps([recovery, new_types, new_batches, speed], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
