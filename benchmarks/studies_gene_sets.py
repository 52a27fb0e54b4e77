"""ADImpute's Figures 4 and 5: GO terms and transcription factors among each method's markers."""

from __future__ import annotations

import gzip
from dataclasses import dataclass
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import questions
import scipy.sparse as sp
from common import Folder, write_table
from scipy import stats
from studies_data import NOTHING, imputed, log_normalised, rank_scores

DATA = ("pollen", "pbmc3k")
MIN_CELLS = 10  # of a type, and that detect a gene, in the half that the methods see
MIN_TERM = 5  # genes
#: The paper's thresholds, for a marker and for an enriched term.
FDR, LOG2_FOLD = 0.05, 0.25
TERM_P, TERM_LOG2_FOLD = 0.001, 0.5


@dataclass
class Markers:
    """Each array is types x genes: 1 where the gene is higher in the type, -1 where it is lower, and else 0."""

    genes: pd.Index
    found: dict[str, np.ndarray]  # by each method, in half of the cells
    in_hidden: np.ndarray  # by the same test, in the other half as measured
    confirmed: np.ndarray  # there, by a test of that one gene


def read_gene_sets(path: Path, genes: pd.Index) -> sp.csr_matrix:
    """A GMT file as sets x genes, without the sets that have too few of these genes."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        columns = {gene: column for column, gene in enumerate(genes)}
        sets = [sorted({columns[g] for g in line.rstrip().split("\t")[2:] if g in columns}) for line in file]
    sets = [members for members in sets if len(members) >= MIN_TERM]
    starts = np.cumsum([0, *map(len, sets)])
    return sp.csr_matrix((np.ones(starts[-1]), np.concatenate(sets), starts), (len(sets), len(genes)))


def _called(z: np.ndarray, fdr: np.ndarray, log2_fold: np.ndarray) -> np.ndarray:
    return np.where((fdr < FDR) & (np.sign(z) * log2_fold > LOG2_FOLD), np.sign(z), 0)


def _by_rank_test(values: np.ndarray, measured: np.ndarray, member: np.ndarray) -> np.ndarray:
    logged = log_normalised(values, measured)
    z, linear = rank_scores(logged, member), np.expm1(logged)
    inside, outside = (side @ linear / side.sum(axis=1, keepdims=True) + 1e-9 for side in (member, ~member))
    return _called(z, stats.false_discovery_control(2 * stats.norm.sf(np.abs(z)), axis=1), np.log2(inside / outside))


def _by_the_model(adata: ad.AnnData, types: list[str]) -> np.ndarray:
    table = questions.product_markers(adata, types, "rest")
    columns = (table.pivot(index="group", columns="names", values=c) for c in ("scores", "pvals_adj", "logfoldchanges"))
    return _called(*(column.reindex(index=types, columns=adata.var_names).to_numpy() for column in columns))


def _by_means(values: np.ndarray, member: np.ndarray) -> np.ndarray:
    """Welch's t at 5% on each side. Unlike ranks, mean shares of a cell's counts do not follow its depth."""
    shares = values / values.sum(axis=1, keepdims=True, dtype=np.float64)
    tests = [stats.ttest_ind(shares[own], shares[~own], equal_var=False) for own in member]
    return np.array([np.where(test.pvalue < 0.1, np.sign(test.statistic), 0) for test in tests])


def find_markers(folder: Folder, name: str) -> Markers:
    adata = folder.read(name)
    labels = adata.obs["label"].astype(str)
    is_seen = (labels.sample(frac=1, random_state=0).groupby(labels).cumcount() % 2 == 0)[labels.index].to_numpy()
    adata = adata[:, adata.X[is_seen].getnnz(axis=0) >= MIN_CELLS]
    seen, hidden = adata[is_seen].copy(), adata.X[~is_seen].toarray()
    types = [label for label, n in labels[is_seen].value_counts().items() if n >= MIN_CELLS]
    member = np.array([labels == label for label in types])
    answers = imputed(folder, seen).answers
    found = {method: _by_rank_test(values, answers[NOTHING], member[:, is_seen]) for method, values in answers.items()}
    found["tl.markers"] = _by_the_model(seen, types)
    in_hidden = _by_rank_test(hidden, hidden, member[:, ~is_seen])
    return Markers(adata.var_names, found, in_hidden, _by_means(hidden, member[:, ~is_seen]))


def _enrichment(sets: sp.csr_matrix, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sets x lists: log2 of found over expected, and Fisher's one-sided p. `chosen` is lists x genes."""
    n_genes, sizes, lengths = sets.shape[1], sets.getnnz(axis=1)[:, None], chosen.sum(axis=1)
    found = sets @ chosen.T.astype(float)
    with np.errstate(divide="ignore"):
        log2_fold = np.log2(found * n_genes / (sizes * lengths.clip(1)))
    cases, back = np.unique(
        np.stack(np.broadcast_arrays(found, sizes, lengths), -1).reshape(-1, 3), axis=0, return_inverse=True
    )
    return log2_fold, stats.hypergeom.sf(cases[:, 0] - 1, n_genes, cases[:, 1], cases[:, 2])[back].reshape(found.shape)


def go_terms(folder: Folder, markers: Markers) -> pd.DataFrame:
    """Of the terms that the unimputed markers show, how many each method keeps, and how strongly."""
    sets = read_gene_sets(folder.root / "data" / "go_bp_human.gmt.gz", markers.genes)
    log2_fold, p = _enrichment(sets, markers.found[NOTHING] != 0)
    shown, rows = (p < TERM_P) & (log2_fold > TERM_LOG2_FOLD), {}
    sets, shown = sets[shown.any(axis=1)], shown[shown.any(axis=1)]
    for method, signs in (markers.found | {"nothing, in the hidden cells": markers.in_hidden}).items():
        log2_fold, p = (values[shown] for values in _enrichment(sets, signs != 0))
        rows[method] = {
            "markers": np.count_nonzero(signs),
            f"terms kept of {shown.sum():,}": f"{np.mean((p < TERM_P) & (log2_fold > TERM_LOG2_FOLD)):.0%}",
            "log2 enrichment": f"{np.median(log2_fold):.2f}",
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def transcription_factors(folder: Folder, markers: Markers, rivals: list[str]) -> pd.DataFrame:
    """Among the markers of each method that none of the `rivals` finds."""
    factors, rows = read_gene_sets(folder.root / "data" / "human_tfs.gmt", markers.genes), {}
    for method, signs in markers.found.items():
        if others := [markers.found[rival] != signs for rival in rivals if rival != method]:
            own = (signs != 0) & np.all(others, axis=0)
            log2_fold, p = (value.item() for value in _enrichment(factors, own.any(axis=0, keepdims=True)))
            confirmed = (markers.confirmed == signs)[own & (factors.toarray() > 0)]
            rows[method] = {"markers": own.sum(), "TFs": len(confirmed), "fold (p)": "", "confirmed": ""}
            if len(confirmed):
                rows[method] |= {"fold (p)": f"{2**log2_fold:.2f} ({p:.1g})", "confirmed": f"{confirmed.mean():.0%}"}
    return pd.DataFrame.from_dict(rows, orient="index")


def _side_by_side(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """The first column of each table gets the name of its data set."""
    named = [table.rename(columns={table.columns[0]: f"{name}: {table.columns[0]}"}) for name, table in tables.items()]
    return pd.concat(named, axis=1).rename_axis("Method").reset_index()


def main(folder: Folder) -> None:
    cases = {name: find_markers(folder, name) for name in DATA}
    write_table("studies_go", _side_by_side({name: go_terms(folder, case) for name, case in cases.items()}))
    for table, rivals in {"studies_tfs": list(cases[DATA[0]].found), "studies_tfs_gained": [NOTHING]}.items():
        columns = {name: transcription_factors(folder, case, rivals) for name, case in cases.items()}
        write_table(table, _side_by_side(columns))


if __name__ == "__main__":
    main(Folder.from_command_line())
