"""With many cell types, donors or conditions: do genes stay with the cells that express them."""

from __future__ import annotations

import anndata as ad
import atlases
import numpy as np
import pandas as pd
import peers
import scipy.sparse as sp
from common import Folder, run_steps, write_table
from yardstick import deviance

import scimpute_tools as sit

SEX_GENES = ["XIST", "RPS4Y1", "DDX3Y", "UTY", "NLGN4Y", "EIF1AY"]


def members(labels: np.ndarray) -> sp.csr_matrix:
    codes = pd.factorize(labels)[0]
    return sp.csr_matrix((np.ones(len(codes), np.float32), (codes, np.arange(len(codes)))))


def sharpest_markers(counts: sp.csr_matrix, by_type: sp.csr_matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Up to eight genes of each type that are ten times as high as in the rest: their types, they, and where off."""
    n_cells, totals = by_type.getnnz(axis=1), (by_type @ counts).toarray()
    size = totals.sum(axis=1, keepdims=True)
    rate, rest = totals / size, (totals.sum(axis=0) - totals) / (size.sum() - size)
    detected = (by_type @ (counts > 0).astype(np.float32)).toarray() / n_cells[:, None]
    top = (rate * (n_cells >= 30)[:, None]).argmax(axis=0) == np.arange(len(rate))[:, None]
    sharpness = np.where(top & (detected > 0.2), rate / (rest + 1e-7), 0)
    own, markers = np.nonzero((sharpness > 10) & (sharpness >= np.sort(sharpness, axis=1)[:, [-8]]))
    return own, markers, rate[:, markers] < 0.05 * rate[own, markers]


def _answers(adata: ad.AnnData, genes: np.ndarray, **options: object) -> tuple[np.ndarray, np.ndarray]:
    sit.tl.fit_factors(adata, **options)
    names = list(adata.var_names[genes])
    return sit.get.denoised(adata, names, keep_ambient=True).X, sit.get.imputed(adata, names).X


def _answers_of(peer: str, adata: ad.AnnData, genes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values = peers.answer(peer, adata)[:, genes]
    return values, values


def type_scores(adata: ad.AnnData, keep: tuple[str, ...] = (), peer: str | None = None) -> dict[str, float]:
    """The model sees half of the molecules, and no column of `obs` but those in `keep`."""
    rng, counts = np.random.default_rng(0), sp.csr_matrix(adata.X)
    counts = counts[:, counts.getnnz(axis=0) >= 10]
    seen = counts.copy()
    seen.data = rng.binomial(counts.data.astype(np.int64), 0.5).astype(np.float32)
    seen.eliminate_zeros()
    deep = np.ravel(seen.sum(axis=1)) >= 50
    counts, seen, by_type = counts[deep], seen[deep], members(adata.obs["label"].astype(str).to_numpy()[deep])
    own, markers, off = sharpest_markers(counts, by_type)
    others = rng.permutation(np.setdiff1d(np.arange(counts.shape[1]), markers))[:1200]
    genes, n, at = np.r_[markers, others], len(markers), (own, np.arange(len(markers)))

    given = ad.AnnData(seen, adata.obs.loc[deep, list(keep)])
    denoised, imputed = _answers_of(peer, given, genes) if peer else _answers(given, genes)
    measured, depth = seen[:, genes].toarray(), np.ravel(seen.sum(axis=1))
    hidden, flat = counts[:, genes].toarray() - measured, np.outer(depth, (measured.sum(axis=0) + 0.5) / depth.sum())
    estimated, true, guess = by_type @ denoised[:, :n], by_type @ hidden[:, :n], 0.98 * denoised + 0.02 * flat
    zeros = (measured[:, :n] == 0).astype(np.float32)
    fills, rare = by_type @ (zeros * (imputed[:, :n] > 0)), by_type.getnnz(axis=1)[own] < 0.01 * len(depth)
    return {
        "recovery": 1 - deviance(hidden[:, n:], guess[:, n:]) / deviance(hidden[:, n:], flat[:, n:]),
        "kept_rare": np.median((estimated[at] / true[at])[rare]) if rare.any() else np.nan,
        "leak": np.median(((estimated * off).sum(axis=0) + 1) / ((true * off).sum(axis=0) + 1)),
        "misplaced": np.mean((fills * off).sum(axis=0) / np.maximum(fills.sum(axis=0), 1)),
        "filled": np.mean(fills[at] / np.maximum((by_type @ zeros)[at], 1)),
    }


def one_type_responds(adata: ad.AnnData) -> dict[str, float]:
    """Twenty genes fall to a quarter in the largest type of a random half. Changes are of log2, in denoised values."""
    rng, counts, labels = np.random.default_rng(0), sp.csr_matrix(adata.X), adata.obs["label"].astype(str).to_numpy()
    counts, treated = counts[:, counts.getnnz(axis=0) >= 20].toarray(), rng.random(len(labels)) < 0.5
    kinds = [labels == name for name, n in pd.Series(labels).value_counts().items() if n >= 150]
    detected = np.array([(counts[kind] > 0).mean(axis=0) for kind in kinds])
    is_common = (detected[0] > 0.3) & (np.median(detected, axis=0) > 0.15) & (counts.mean(axis=0) < 3)
    common = rng.permutation(np.flatnonzero(is_common))
    lowered = np.ix_(treated & kinds[0], common[:20])
    counts[lowered] = rng.binomial(counts[lowered].astype(np.int64), 0.25)
    given = ad.AnnData(sp.csr_matrix(counts), {"arm": pd.Categorical(treated.astype(str))})
    denoised, depth = _answers(given, common[:320], batch_key="arm")[0], counts.sum(axis=1)
    sides = [[kind & treated, kind & ~treated] for kind in kinds]
    rates = np.array([[denoised[cells].sum(axis=0) / depth[cells].sum() for cells in pair] for pair in sides])
    change = np.log2(rates[:, 0] / rates[:, 1])
    return {
        "log2 change in their type": np.median(change[0, :20]),
        "in other types": np.abs(np.median(change[1:, :20], axis=1)).mean(),
        "of other genes": np.sqrt(np.mean(change[:, 20:] ** 2)),
    }


def types(folder: Folder) -> None:
    runs = [(atlases.planted, peer) for peer in [None, *peers.installed()]]
    rows = []
    for make, peer in [*runs, (atlases.grown, None), (atlases.joined, None)]:
        rows.append({"data": make.__name__, "method": peer or "default"} | type_scores(make(folder), peer=peer))
    write_table("atlas_types", rows)


def conditions(folder: Folder) -> None:
    blood, brain, rows = folder.read("kang_donors"), folder.read("autism_glia"), []
    studies = {"kang_donors' controls": blood[blood.obs["condition"] == "CTRL"], "pbmc3k": folder.read("pbmc3k")}
    for name, adata in studies.items():
        for (score, value), truth in zip(one_type_responds(adata).items(), (-2.0, 0.0, 0.0), strict=True):
            rows.append({"data": name, "score": f"lowered genes: {score}", "to compare": truth, "model": value})
    genes, by_donor = np.flatnonzero(brain.var_names.isin(SEX_GENES)), members(brain.obs["donor"].to_numpy())
    measured, imputed = brain.X[:, genes].toarray(), _answers(ad.AnnData(brain.X, brain.obs[["donor"]]), genes)[1]
    rate = (by_donor @ measured) / np.asarray((by_donor @ brain.X).sum(axis=1))
    lacking = by_donor.T @ (rate < 0.05 * np.quantile(rate, 0.9, axis=0)) > 0
    pairs = {
        "cells with a sex gene that their donor lacks, beside the counts": [
            (values[lacking] > 0).mean() for values in (measured, imputed)
        ],
        "recovery with the donors, beside that without": [
            type_scores(brain, keep)["recovery"] for keep in ((), ("donor",))
        ],
    }
    rows += [{"data": "autism_glia", "score": name, "to compare": a, "model": b} for name, (a, b) in pairs.items()]
    write_table("atlas_conditions", rows)


def main(folder: Folder) -> None:
    run_steps([types, conditions], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
