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
#: The settings that the means of similar cells may choose from.
RESOLUTIONS, NEIGHBOURS, THRESHOLDS = (1, 4, 16), (15, 50), (0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7)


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


class MarkerTrial:
    """Half of the molecules, with no column of `obs` but those in `keep`, and the genes that a method is asked for."""

    def __init__(self, adata: ad.AnnData, keep: tuple[str, ...] = ()) -> None:
        rng = np.random.default_rng(0)
        counts = sp.csr_matrix(adata.X)
        counts = counts[:, counts.getnnz(axis=0) >= 10]
        observed = counts.copy()
        observed.data = rng.binomial(counts.data.astype(np.int64), 0.5).astype(np.float32)
        observed.eliminate_zeros()
        deep = np.ravel(observed.sum(axis=1)) >= 50
        counts, observed = counts[deep], observed[deep]
        self.by_type = members(adata.obs["label"].astype(str).to_numpy()[deep])
        self.marked, markers, self.off = sharpest_markers(counts, self.by_type)
        others = rng.permutation(np.setdiff1d(np.arange(counts.shape[1]), markers))[:1200]
        self.genes = np.r_[markers, others]
        self.given = ad.AnnData(observed, adata.obs.loc[deep, list(keep)])
        self.measured = observed[:, self.genes].toarray()
        self.hidden = counts[:, self.genes].toarray() - self.measured
        self.depth = np.ravel(observed.sum(axis=1))

    def scores(self, denoised: np.ndarray, imputed: np.ndarray) -> dict[str, float]:
        return self.level_scores(denoised) | self.fill_scores(imputed)

    def level_scores(self, denoised: np.ndarray) -> dict[str, float]:
        n, hidden = len(self.marked), self.hidden
        flat = np.outer(self.depth, (self.measured.sum(axis=0) + 0.5) / self.depth.sum())
        guess = 0.98 * denoised + 0.02 * flat
        estimated, true = self.by_type @ denoised[:, :n], self.by_type @ hidden[:, :n]
        kept = estimated[self.marked, np.arange(n)] / true[self.marked, np.arange(n)]
        is_rare = self.by_type.getnnz(axis=1)[self.marked] < 0.01 * len(self.depth)
        return {
            "recovery": 1 - deviance(hidden[:, n:], guess[:, n:]) / deviance(hidden[:, n:], flat[:, n:]),
            "kept_rare": np.median(kept[is_rare]) if is_rare.any() else np.nan,
            "leak": np.median((estimated.sum(axis=0, where=self.off) + 1) / (true.sum(axis=0, where=self.off) + 1)),
        }

    def fill_scores(self, imputed: np.ndarray) -> dict[str, float]:
        n = len(self.marked)
        is_zero = self.measured[:, :n] == 0
        zeros = self.by_type @ is_zero.astype(np.float32)
        fills = self.by_type @ (is_zero & (imputed[:, :n] > 0)).astype(np.float32)
        in_its_type = self.marked, np.arange(n)
        return {
            "misplaced": np.mean(fills.sum(axis=0, where=self.off) / np.maximum(fills.sum(axis=0), 1)),
            "filled": np.mean(fills[in_its_type] / np.maximum(zeros[in_its_type], 1)),
        }


def type_scores(adata: ad.AnnData, keep: tuple[str, ...] = ()) -> dict[str, float]:
    trial = MarkerTrial(adata, keep)
    return trial.scores(*_answers(trial.given, trial.genes))


def _pooled_rates(trial: MarkerTrial, pools: sp.csr_matrix) -> np.ndarray:
    """Pools × genes, from a matrix of pools × cells."""
    return pools @ trial.measured / (pools @ trial.depth)[:, None].astype(np.float32)


def _at_best_threshold(trial: MarkerTrial, rates: np.ndarray) -> dict[str, float]:
    """A zero is filled where its pool has some share of the gene's top rate, that of its 30th highest cell."""
    of_markers = rates[:, : len(trial.marked)]
    top = np.partition(of_markers, -30, axis=0)[-30]
    tried = [trial.fill_scores(of_markers > share * top) | {"threshold": share} for share in THRESHOLDS]
    return trial.level_scores(rates * trial.depth[:, None]) | max(tried, key=_net_fills)


def _net_fills(scores: dict[str, float]) -> float:
    return scores["filled"] - scores["misplaced"]


def means_of_similar_cells(trial: MarkerTrial) -> dict[str, dict[str, float]]:
    """What a user can do with scanpy alone. Each rival gets the settings that turn out best on these very data."""
    import embedding  # and with it scanpy, which those who borrow from this file do not need
    from sklearn.neighbors import kneighbors_graph

    points = embedding.usual(trial.given)
    cells = embedding.with_neighbours(points)
    clusters, neighbours = {}, {}
    for resolution in RESOLUTIONS:
        pools = members(embedding.leiden(cells, resolution))
        rates = pools.T @ _pooled_rates(trial, pools)
        clusters[f"means of Leiden clusters, resolution {resolution}"] = _at_best_threshold(trial, rates)
    for count in NEIGHBOURS:
        pools = kneighbors_graph(points, count, include_self=True).astype(np.float32)
        neighbours[f"means of {count} neighbours"] = _at_best_threshold(trial, _pooled_rates(trial, pools))
    return dict(max(tried.items(), key=lambda item: _net_fills(item[1])) for tried in (clusters, neighbours))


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
    rows = []
    for make in (atlases.planted, atlases.grown, atlases.joined):
        trial = MarkerTrial(make(folder))
        scores = {"default": trial.scores(*_answers(trial.given.copy(), trial.genes))}
        scores |= means_of_similar_cells(trial)
        for peer in peers.installed() if make is atlases.planted else []:
            values = peers.answer(peer, trial.given)[:, trial.genes]
            scores[peer] = trial.scores(values, values)
        rows += [{"data": make.__name__, "method": method} | found for method, found in scores.items()]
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
