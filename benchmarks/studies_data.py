"""The data of the studies: each set is cut to size, and imputed once by every method."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import anndata as ad
import numpy as np
import peers
import scipy.sparse as sp
import yardstick
from common import Folder
from scipy import stats
from sklearn.decomposition import PCA

import scimpute_tools as sit
from scimpute_tools._table import METHODS

NOTHING = "nothing"
EMBED = "tl.embed"
MAX_CELLS = 1000
MAX_ENTRIES = 2_000_000


@dataclass
class Case:
    """A data set as the methods saw it, and their dense answers. `NOTHING` answers with the input."""

    adata: ad.AnnData
    answers: dict[str, np.ndarray]
    is_logged: bool = False
    trial: yardstick.Trial | None = None  # if half of the molecules are hidden

    @cached_property
    def real(self) -> np.ndarray:
        return np.ones(self.adata.n_vars, bool) if self.trial is None else ~self.trial.decoy

    @cached_property
    def points(self) -> dict[str, np.ndarray]:
        """Per method, the cells in 30 principal components; and the coordinates of `tl.embed`."""
        pca = PCA(30, svd_solver="randomized", random_state=0)
        points = {method: pca.fit_transform(self.logged(values)) for method, values in self.answers.items()}
        measured = _unannotated(self.adata[:, self.real], self.is_logged)
        return points | {EMBED: sit.tl.embed(measured, copy=True).obsm["X_denoised"]}

    def logged(self, values: np.ndarray) -> np.ndarray:
        """The real genes as log values, over the measured depth."""
        if self.is_logged:
            return values
        return log_normalised(values[:, self.real], self.answers[NOTHING][:, self.real])


def rank_scores(logged: np.ndarray, member: np.ndarray) -> np.ndarray:
    """Types x genes: the z of a rank-sum test against the rest, with ties allowed for. `member` is types x cells."""
    ranks = stats.rankdata(logged.round(5), axis=0)
    ranks -= ranks.mean(axis=0)
    size = member.sum(axis=1, keepdims=True)
    spread = np.sqrt(size * (1 - size / len(ranks)) * ranks.var(axis=0, ddof=1))
    return member @ ranks / np.where(spread > 0, spread, np.inf)


def log_normalised(values: np.ndarray, measured: np.ndarray) -> np.ndarray:
    depth = measured.sum(axis=1, keepdims=True)
    return np.log1p(values * (np.median(depth) / depth))


def some_cells(adata: ad.AnnData) -> ad.AnnData:
    return adata[np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:MAX_CELLS])].copy()


def capped(adata: ad.AnnData, keep: tuple[str, ...] = ()) -> ad.AnnData:
    """Random cells. Of the genes that over 2% of them detect: the most variable, as many at random, and `keep`."""
    adata = some_cells(adata)
    adata = adata[:, (adata.X.getnnz(axis=0) > 0.02 * adata.n_obs) | adata.var_names.isin(keep)]
    values = adata.X.toarray()
    ranked = np.argsort(-log_normalised(values, values).var(axis=0), kind="stable")
    half = MAX_ENTRIES // adata.n_obs // 2
    others = np.random.default_rng(0).permutation(ranked[half:])[:half]
    return adata[:, np.unique(np.r_[ranked[:half], others, np.flatnonzero(adata.var_names.isin(keep))])].copy()


def answer(method: str, adata: ad.AnnData, **options: Any) -> np.ndarray:
    with warnings.catch_warnings(action="ignore", category=sit.ImputationWarning):  # the tables show where it declines
        result = getattr(sit.pp, method)(adata, key_added="answer", copy=True, **options).layers["answer"]
    return result.toarray() if sp.issparse(result) else result


def _unannotated(adata: ad.AnnData, is_logged: bool) -> ad.AnnData:
    values = sp.csr_matrix(adata.X, dtype=np.float32)
    return ad.AnnData(values, var=adata.var[[]], uns={"log1p": {"base": 2}} if is_logged else {})


def imputed(folder: Folder, adata: ad.AnnData, is_logged: bool = False, has_network: bool = True) -> Case:
    """Every method at its defaults. Only `network` is given the network, and none is given labels or truth."""
    given = _unannotated(adata, is_logged)
    answers = {NOTHING: given.X.toarray()}
    for method in METHODS:
        if method != "network":
            answers[method] = answer(method, given)
        elif has_network:
            answers[method] = answer(method, sit.tl.add_network(given, folder.published_network, copy=True))
        if method == "scisr":  # which by default declines most data of this size
            answers["scisr, forced"] = answer(method, given, force=True)
    for peer in peers.installed():
        if is_logged:
            answers[peer] = np.log2(peers.answer(peer, ad.AnnData(2 ** answers[NOTHING] - 1)) + 1)
        else:
            answers[peer] = peers.answer(peer, given)
    return Case(adata, answers, is_logged)


def halved(folder: Folder, name: str) -> Case:
    """UMI counts, of which the methods see half, with decoy genes."""
    trial = yardstick.deal(capped(folder.read(name)))
    seen = ad.AnnData(trial.seen.X, obs={"label": trial.labels}, var=trial.seen.var)
    return Case(seen, imputed(folder, seen).answers, trial=trial)
