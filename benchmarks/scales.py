"""Is ordinary input accepted and read right? Every real data set, on each of its usual scales, cut as users cut it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
from common import Folder, write_table

import scimpute_tools as sit
from scimpute_tools._anndata.options import Options
from scimpute_tools._anndata.prepared import prepare

N_CELLS = 200
ANSWER_EVERY = 7  # cases; running the model on all would take ten minutes
SIZES = 30, 200, 2000
READS = "goolam", "pollen", "ipsc_cardio", "tabula_muris_facs"
#: Data sets without counts, and the base of their logarithms.
CONTINUOUS = {"yan": None, "chu_time_100_genes": np.e, "bulk_gtex_tcga": 2, "bulk_meso_cnv": 2}


@dataclass(frozen=True)
class Form:
    """Unlogged values, and how users log and save them. No form has scanpy's `uns["log1p"]` to help."""

    name: str
    linear: sp.csr_matrix
    base: float
    decimals: int | None = None

    def logged(self, linear: sp.csr_matrix) -> sp.csr_matrix:
        values = linear.log1p() / np.log(self.base)
        values.data = values.data if self.decimals is None else values.data.round(self.decimals)
        return values


def normalised(values: sp.csr_matrix, total: float) -> sp.csr_matrix:
    return sp.csr_matrix(values.multiply(total / values.sum(axis=1)))


def with_tiny_values(values: sp.csr_matrix, share: float, rng: np.random.Generator) -> sp.csr_matrix:
    """Cufflinks, Salmon and their like share out reads by EM, which leaves traces far below one read."""
    result = values.copy()
    is_tiny = rng.random(values.nnz) < share
    result.data[is_tiny] = 10 ** rng.uniform(-42, -4, is_tiny.sum())
    return result


def forms_of(name: str, values: sp.csr_matrix, rng: np.random.Generator) -> Iterator[Form]:
    if name in CONTINUOUS:
        base = CONTINUOUS[name]
        yield Form("published RPKM and logarithms", (values * np.log(base)).expm1() if base else values, 2)
        return
    yield Form("counts", values, 2)
    yield Form("normalised counts", normalised(values, 1e6 if name in READS else 1e4), np.e)
    if name in READS:
        tpm = normalised(values.multiply(rng.lognormal(-0.7, 0.7, values.shape[1])).tocsr(), 1e6)
        yield Form("TPM", tpm, np.e)
        yield Form("TPM / 10", tpm / 10, 2)
        yield Form("TPM, three decimals", tpm, 2, 3)
        per_million = normalised(values, 1e6)
        fpkm = with_tiny_values(per_million.multiply(rng.lognormal(-0.7, 0.7, values.shape[1])).tocsr(), 0.03, rng)
        yield Form("FPKM with tiny values", fpkm, 2)
        yield Form("FPKM with tiny values, normalised", normalised(fpkm, 1e4), np.e)
        return
    yield Form("normalised counts, three decimals", normalised(values, np.median(values.sum(axis=1).A1)), 2, 3)
    shared, corrected = values.copy(), values.copy()
    is_shared = (rng.random(values.shape[1]) < 0.25)[values.indices] & (rng.random(values.nnz) < 0.6)
    shared.data *= np.where(is_shared, rng.beta(2, 2, values.nnz), 1)
    corrected.data *= rng.beta(8, 2, values.nnz)
    yield Form("fractional counts", normalised(shared, 1e4), np.e)
    yield Form("fractional counts with tiny values", normalised(with_tiny_values(shared, 0.03, rng), 1e4), np.e)
    yield Form("corrected counts", normalised(corrected, 1e4), np.e)


def gene_sets(linear: sp.csr_matrix, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    mean = linear.mean(axis=0).A1
    dispersion = linear.power(2).mean(axis=0).A1 / mean - mean
    orders = {"random": rng.permutation(len(mean)), "variable": np.argsort(-dispersion), "top": np.argsort(-mean)}
    yield "all", np.arange(len(mean))
    for how, order in orders.items():
        yield from ((f"{how} {size}", np.sort(order[:size])) for size in SIZES if size < len(mean))


def cases(folder: Folder, names: list[str], seed: int) -> Iterator[tuple[dict[str, str], sp.csr_matrix, Form]]:
    """Each with its unlogged values."""
    for name in names:
        adata, rng = folder.read(name), np.random.default_rng(seed)
        samples = {"mixed": np.arange(adata.n_obs)}
        if "label" in adata.obs:
            sizes = adata.obs["label"].value_counts()
            samples["one type"] = np.flatnonzero(adata.obs["label"] == rng.choice(sizes.index[sizes >= 10]))
        for cells, rows in samples.items():
            values = sp.csr_matrix(adata.X[np.sort(rng.permutation(rows)[:N_CELLS])], dtype=np.float64)
            values = values[:, values.getnnz(axis=0) >= 3]
            for form in forms_of(name, values[values.getnnz(axis=1) > 0], rng):
                sets = list(gene_sets(form.linear, rng))
                for genes, columns in sets if cells == "mixed" else [sets[0], sets[rng.integers(1, len(sets))]]:
                    case = {"data": name, "form": form.name, "cells": cells, "genes": genes}
                    yield case, form.linear[:, columns], form


def compare(linear: sp.csr_matrix, logged: sp.csr_matrix, form: Form, with_answer: bool) -> dict[str, float]:
    """How the two forms are read, and whether `pp.impute` puts the same into their zeros."""
    pair = [ad.AnnData(values.astype(np.float32)) for values in (linear, logged)]
    try:
        first, second = (prepare(adata, Options(n_jobs=1, rng=0)) for adata in pair)
    except ValueError:
        return {"refused": True}
    is_right = first.scale.kind != "log" and second.scale.kind == "log" and first.scale.umi == second.scale.umi
    found = {
        "refused": False,
        "cells set aside": max(data.notes.get("n_odd", 0) for data in (first, second)) / linear.shape[0],
        "read alike": is_right,
        "true base": is_right and abs(second.scale.base / form.base - 1) < 1e-6,
    }
    if with_answer:
        runs = (pair[0], 0), (pair[0], 1), (pair[1], 0)
        layers = [sit.pp.impute(adata, n_jobs=1, rng=seed, copy=True).layers["imputed"] for adata, seed in runs]
        *unlogged, fills = (sp.csr_matrix(layer).toarray()[linear.toarray() == 0] for layer in layers)
        expected, reseeded = np.log1p(unlogged) / np.log(form.base)
        if np.count_nonzero(expected) >= 100:
            found["fills differ"] = np.linalg.norm(fills - expected) / np.linalg.norm(expected)
            found["seeds differ"] = np.linalg.norm(reseeded - expected) / np.linalg.norm(expected)
    return found


def sweep(folder: Folder, names: list[str], seed: int = 0) -> pd.DataFrame:
    with warnings.catch_warnings(action="ignore"):
        return pd.DataFrame(
            case | compare(linear, form.logged(linear), form, number % ANSWER_EVERY == 0)
            for number, (case, linear, form) in enumerate(cases(folder, names, seed))
        )


def summary(name: str, results: pd.DataFrame) -> dict[str, object]:
    shares = results[["refused", "cells set aside", "read alike", "true base"]].astype(float).mean()
    differences = results["fills differ"]
    return {
        "values": name,
        "cases": len(results),
        **{column: f"{share:.1%}" for column, share in shares.items()},
        "fills differ, median": f"{differences.median():.0%}",
        "at worst": f"{differences.max():.0%}",
        "two seeds differ, median": f"{results['seeds differ'].median():.0%}",
    }


def main(folder: Folder) -> None:
    results = sweep(folder, sorted(path.stem for path in (folder.root / "data").glob("*.h5ad")))
    write_table(
        "scales", [*(summary(str(name), rows) for name, rows in results.groupby("form")), summary("all", results)]
    )


if __name__ == "__main__":
    main(Folder.from_command_line())
