"""Score an imputer on real counts, knowing nothing of its insides.

The molecules of a UMI matrix are dealt into two halves. The imputer sees one half, with decoy genes (pure noise) added,
and must answer on the scale of counts. docs/benchmarks.md defines the scores. They use no code of the package: only
`product` imports it, to make it one imputer among others.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy import stats
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score, silhouette_score

N_DECOYS = 500
DISPERSION = 2.0  # of every second decoy, so that variance alone does not give them away
MIN_CELLS = 10
FLAT = 0.02  # a gene that varies by less than this share of its mean shows nothing
FLOOR = 0.05  # share of the baseline mixed into a prediction, so that log(0) never occurs

Imputer = Callable[[ad.AnnData], "np.ndarray | sp.spmatrix"]


@dataclass
class Trial:
    seen: ad.AnnData  # all that the imputer gets
    hidden: np.ndarray
    decoy: np.ndarray
    labels: np.ndarray | None


def deal(adata: ad.AnnData, seed: int = 0, share: float = 0.5) -> Trial:
    """Split the molecules, and add decoys whose counts depend on the cell's depth and on chance alone."""
    rng = np.random.default_rng(seed)
    counts = sp.csr_matrix(adata.X).astype(np.int64)
    seen = counts.copy()
    seen.data = rng.binomial(counts.data, share)
    seen.eliminate_zeros()
    keep = seen.getnnz(axis=0) >= MIN_CELLS
    hidden = (counts - seen)[:, keep].toarray() * (share / (1 - share))
    seen = seen[:, keep].toarray()
    depth = seen.sum(1) / seen.sum()
    totals = rng.choice(seen.sum(0), N_DECOYS)
    rates = np.outer(depth, totals)
    rates[:, ::2] *= rng.gamma(1 / DISPERSION, DISPERSION, rates[:, ::2].shape)
    decoys = rng.poisson(rates)
    order = rng.permutation(seen.shape[1] + N_DECOYS)
    names = np.r_[adata.var_names[keep], [f"DECOY{i}" for i in range(N_DECOYS)]]
    given = ad.AnnData(
        sp.csr_matrix(np.hstack([seen, decoys])[:, order].astype(np.float32)),
        obs=pd.DataFrame(index=adata.obs_names),
        var=pd.DataFrame(index=names[order]),
    )
    hidden = np.hstack([hidden, np.zeros_like(decoys)])[:, order].astype(np.float32)
    labels = adata.obs["label"].astype(str).to_numpy() if "label" in adata.obs else None
    return Trial(given, hidden, order >= seen.shape[1], labels)


def deviance(observed: np.ndarray, expected: np.ndarray) -> float:
    hit = observed > 0
    log_term = observed[hit] * np.log(observed[hit] / expected[hit])
    return 2 * float(log_term.sum(dtype=np.float64) + (expected - observed).sum(dtype=np.float64))


def recovery(seen: np.ndarray, hidden: np.ndarray, out: np.ndarray) -> dict[str, float]:
    """How well the answer foretells the hidden molecules, against gene mean x depth."""
    baseline = np.outer(seen.sum(1), seen.sum(0) / seen.sum())
    zero = seen == 0
    claimed = zero & ((out > 0) & zero).any(0)  # a gene left alone is scored as the baseline
    scores = {"recovery": 0.0, "bias": float("nan")}
    if claimed.any():
        scores["bias"] = out[claimed].sum(dtype=np.float64) / hidden[claimed].sum(dtype=np.float64)
        guess = np.where(claimed, (1 - FLOOR) * out / scores["bias"] + FLOOR * baseline, baseline)
        flat = baseline[zero] * (hidden[zero].sum() / baseline[zero].sum())
        scores["recovery"] = 1 - deviance(hidden[zero], guess[zero]) / deviance(hidden[zero], flat)
    rescaled = out * (seen.sum(1) / out.sum(1))[:, None]
    guess = (1 - FLOOR) * rescaled + FLOOR * baseline
    scores["recovery_all"] = 1 - deviance(hidden, guess) / deviance(hidden, baseline)
    return scores


def false_signal(decoys: np.ndarray, labels: np.ndarray | None) -> dict[str, float]:
    """Structure in genes that have none. Takes log-normalised values."""
    varied = decoys[:, decoys.std(0) > FLAT * decoys.mean(0)]
    scores = {"false_pairs": 0.0} | ({} if labels is None else {"false_markers": 0.0})
    if varied.shape[1] > 1:
        pairs = np.abs(np.corrcoef(varied.T))[np.triu_indices(varied.shape[1], 1)]
        limit = max(0.2, 5 / np.sqrt(len(decoys)))
        scores["false_pairs"] = (pairs > limit).sum() / (N_DECOYS * (N_DECOYS - 1) / 2)
    if varied.shape[1] > 0 and labels is not None:
        groups = [varied[labels == name].round(5) for name in np.unique(labels)]
        p = stats.kruskal(*groups, axis=0).pvalue
        scores["false_markers"] = (p < 0.05 / N_DECOYS).sum() / N_DECOYS
    return scores


def markers(seen: np.ndarray, hidden: np.ndarray, out: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Zeros of genes that are on (>20% of cells) in one type and off (<1%) in another."""
    types = [labels == name for name in np.unique(labels) if (labels == name).sum() >= 50]
    if len(types) < 2:
        return {}
    rate = np.array([((seen + hidden)[cells] > 0).mean(0) for cells in types])
    zeros = np.array([(seen[cells] == 0).sum(0) for cells in types])
    filled = np.array([((seen[cells] == 0) & (out[cells] > 0)).sum(0) for cells in types])
    marker = (rate.max(0) > 0.2) & (rate.min(0) < 0.01)
    on, off = (rate > 0.2) & marker, (rate < 0.01) & marker
    if not marker.any():
        return {}
    return {"on_filled": filled[on].sum() / zeros[on].sum(), "off_kept": 1 - filled[off].sum() / zeros[off].sum()}


def separation(logged: np.ndarray, labels: np.ndarray) -> float:
    """The labels' silhouette on 50 principal components. Unlike the ARI of a few dozen cells, it does not jump."""
    return float(silhouette_score(PCA(50, svd_solver="randomized", random_state=0).fit_transform(logged), labels))


def clustering(logged: np.ndarray, labels: np.ndarray) -> float:
    """ARI of k-means with the true k on 50 principal components, as in the scISR paper."""
    points = PCA(50, svd_solver="randomized", random_state=0).fit_transform(logged)
    k = len(np.unique(labels))
    fits = [KMeans(k, n_init=10, random_state=seed).fit_predict(points) for seed in range(5)]
    return float(np.mean([adjusted_rand_score(labels, fit) for fit in fits]))


def score(trial: Trial, answer: np.ndarray | sp.spmatrix) -> dict[str, float]:
    seen = trial.seen.X.toarray()
    out = np.maximum(answer.toarray() if sp.issparse(answer) else np.asarray(answer), 0).astype(np.float32)
    real = ~trial.decoy
    parts = seen[:, real], trial.hidden[:, real], out[:, real]
    logged = np.log1p(out * (1e4 / seen.sum(1))[:, None])
    scores = recovery(*parts) | false_signal(logged[:, trial.decoy], trial.labels)
    if trial.labels is not None:
        scores |= markers(*parts, trial.labels)
        scores["ari"] = clustering(logged[:, real], trial.labels)
    scores["zeros_filled"] = (out[seen == 0] > 0).mean()
    return {name: round(float(value), 4) for name, value in scores.items()}


def score_whole(adata: ad.AnnData, imputer: Imputer, seed: int = 0, unlogged: bool = False) -> dict[str, float]:
    """For reads, TPM and the like, which cannot be split. Decoys are shuffled genes; scores are on log2(CPM + 1)."""
    rng = np.random.default_rng(seed)
    values = sp.csr_matrix(adata.X).toarray()
    keep = (values > 0).sum(0) > max(2, 0.01 * len(values))
    logged = np.log2(values[:, keep] * (1e6 / values.sum(1))[:, None] + 1).astype(np.float32)
    decoys = rng.permuted(logged[:, rng.choice(keep.sum(), N_DECOYS)], axis=0)
    names = np.r_[adata.var_names[keep], [f"DECOY{i}" for i in range(N_DECOYS)]]
    given = ad.AnnData(np.hstack([logged, decoys]), var=pd.DataFrame(index=names), uns={"log1p": {"base": 2}})
    labels = adata.obs["label"].astype(str).to_numpy()
    if unlogged:
        millions = values.sum(1, keepdims=True) / 1e6
        linear = np.hstack([values[:, keep], (2**decoys - 1) * millions])
        linear = np.ceil(linear) if (values == values.round()).all() else linear
        out = np.log2(sp.csr_matrix(imputer(ad.AnnData(linear, var=given.var))).toarray() / millions + 1)
    else:
        out = sp.csr_matrix(imputer(given)).toarray()
    real = out[:, :-N_DECOYS]
    scores = {"ari_before": clustering(logged, labels), "ari": clustering(real, labels)}
    scores["silhouette_gain"] = separation(real, labels) - separation(logged, labels)
    scores |= false_signal(out[:, -N_DECOYS:], labels) | {"zeros_filled": (real[logged == 0] > 0).mean()}
    return {name: round(float(value), 4) for name, value in scores.items()}


def product(function: str = "impute") -> Imputer:
    """A function of `pp`, called with its defaults. Hidden molecules hold ambient ones, so those are kept."""
    import scimpute_tools as sit

    def imputer(adata: ad.AnnData) -> np.ndarray | sp.spmatrix:
        adata = adata.copy()
        options = {"keep_ambient": True} if function in ("impute", "denoise") else {}
        getattr(sit.pp, function)(adata, key_added="answer", **options)
        return adata.layers["answer"]

    return imputer
