"""The main scores on any labelled h5ad files, or else on the bundled and simulated data. It needs no download."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import peers
import questions
import scipy.sparse as sp
import yardstick
from answers import CORRELATORS, RANKERS
from common import run_steps, write_table
from speed import beside_peers
from studies_data import NOTHING, answer

import scimpute_tools as sit
from scimpute_tools._table import METHODS

MAX_CELLS = 3000  # the scores need dense matrices
MIN_CELLS = 20  # of a type whose markers are scored


def _prepared(adata: ad.AnnData, label: str) -> ad.AnnData:
    """Random labelled cells, with nothing but their values and labels."""
    labelled = np.flatnonzero(adata.obs[label].notna())
    adata = adata[np.sort(np.random.default_rng(0).permutation(labelled)[:MAX_CELLS])]
    values = sp.csr_matrix(adata.X, dtype=np.float32, copy=True)
    result = ad.AnnData(values, {"label": adata.obs[label].astype(str).to_numpy()}, adata.var[[]].copy())
    result.var_names_make_unique()
    result.strings_to_categoricals()
    return result[values.getnnz(axis=1) > 0].copy()


def read(path: Path, label: str) -> ad.AnnData:
    try:
        adata = ad.read_h5ad(path, backed="r")
    except (OSError, KeyError, TypeError) as error:
        raise ValueError(f"{path} cannot be read as an h5ad file: {error}") from error
    if label not in adata.obs or adata.obs[label].nunique() < 2:
        raise ValueError(f"{path} has no cell types in obs[{label!r}]. Give --label one of {list(adata.obs)}.")
    adata = _prepared(adata, label)
    is_whole = (adata.X.data == adata.X.data.round()).all()
    if adata.X.min() < 0 or (not is_whole and adata.X.max() < 40):
        raise ValueError(f"X of {path} looks logged or scaled. The scores need counts, reads or TPM.")
    return adata


def _for_each(score: Callable[[str, ad.AnnData], None], paths: list[Path], label: str) -> None:
    sets = [(path.stem, read(path, label)) for path in paths] or [
        ("pbmc68k_counts", _prepared(sit.datasets.pbmc68k_counts(), "bulk_labels")),
        ("simulate_counts", _prepared(sit.datasets.simulate_counts(1000, 2000, depth=2000, dropout_mid=None), "label")),
    ]
    warnings.simplefilter("ignore", sit.ImputationWarning)
    run_steps(partial(score, name, adata) for name, adata in sets)


def _is_umi(adata: ad.AnnData) -> bool:
    return sit.pp.impute(adata, copy=True).uns["imputed"]["umi"]


def _quality(name: str, adata: ad.AnnData) -> None:
    """Network is left out, since its network is a download."""
    imputers = {NOTHING: lambda given: given.X} | {m: partial(answer, m) for m in METHODS if m != "network"}
    imputers |= {peer: partial(peers.answer, peer) for peer in peers.installed()}
    if _is_umi(adata):
        trial = yardstick.deal(adata)
        scores = {method: yardstick.score(trial, imputer(trial.seen)) for method, imputer in imputers.items()}
    else:
        scores = {method: yardstick.score_whole(adata, imputer, unlogged=True) for method, imputer in imputers.items()}
    write_table(f"Quality on {name}", [{"method": method} | row for method, row in scores.items()])


def _answers(name: str, adata: ad.AnnData) -> None:
    rows = [{"method": m} | questions.markers(adata, ranker, min_cells=MIN_CELLS) for m, ranker in RANKERS.items()]
    write_table(f"Markers in {name}", rows)
    if _is_umi(adata):
        rows = [{"method": m} | questions.coexpression(adata, correlator) for m, correlator in CORRELATORS.items()]
        write_table(f"Co-expression in {name}", rows)


def _speed(name: str, adata: ad.AnnData) -> None:
    with tempfile.TemporaryDirectory() as scratch, ad.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(Path(scratch, "in.h5ad"))
        write_table(f"Speed on {name}", beside_peers(f"{adata.n_obs:,} cells", Path(scratch, "in.h5ad")))


quality, answers, speed = (partial(_for_each, score) for score in (_quality, _answers, _speed))
