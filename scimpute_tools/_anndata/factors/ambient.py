"""What an AnnData says about ambient RNA: its runs and its empty droplets; and the record of what was found."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._engine.fill import Reads
from ..._engine.matrix import Matrix
from ..._factors.ambient.fit import Runs
from ..._factors.model import FittedModel
from ..._numerics.products import sparse_product
from ..._numerics.sparse import membership, row_sums, take_rows
from ..._numerics.workers import spaced
from ..arguments import check_adata, open_matrix, places_by_name
from ..batches import columns_of
from ..features import expression_columns, match_genes
from ..prepared import Input
from ..study import Groups, Study

#: An empty droplet holds at most this share of a typical cell's molecules.
EMPTY = 0.2
#: The empty droplets must have the genes of this share of the cells' detections.
MIN_SHARED = 0.9
N_LEADING_GENES = 5


def runs_of(data: Input, empty_droplets: AnnData | None = None) -> Runs:
    """The groups that the user named, or else the libraries of the study. Each comes with its empty droplets."""
    study = Study.of(data.adata.obs)
    runs = study.runs if data.options.auto_batches else study.groups(columns_of(data.options.batch_key))
    if empty_droplets is not None:
        droplets = _given_droplets(data, runs, empty_droplets)
    elif data.notes["n_near_empty"] and data.scale.umi:
        rows = np.flatnonzero(~data.usable & (data.survey.stats.total > 0))
        droplets = _summed(data, data.matrix, rows, partial(_counts, data.reader), runs.codes, len(runs.names))
    else:
        return Runs(runs.codes, runs.names, sp.csr_matrix((len(runs.names), data.adata.n_vars), dtype=np.float32))
    # Droplets that no run's cells claim are those of a pool, which all the runs share.
    is_claimed = np.bincount(runs.codes[data.usable], minlength=len(droplets)) > 0
    shared = droplets[~is_claimed].sum(axis=0) / max(np.count_nonzero(is_claimed), 1)
    return Runs(runs.codes, runs.names, sp.csr_matrix(droplets[: len(runs.names)] + shared))


def _given_droplets(data: Input, runs: Groups, droplets: AnnData) -> np.ndarray:
    """(The runs, and then the droplets of none) × the genes of `data`."""
    check_adata(droplets)
    if not data.scale.umi:
        raise ValueError("empty_droplets is for UMI counts, and these values are reads or TPM. Leave it out.")
    detections = np.where(data.is_expression, data.survey.cells_per_gene.sum(axis=0), -1)
    genes = match_genes(data.adata.var, droplets.var, detections, None, data.options.gene_symbols)
    shared = detections[genes.places >= 0].sum() / detections[data.is_expression].sum()
    if shared < MIN_SHARED:
        raise ValueError(
            f"empty_droplets lacks the genes of {1 - shared:.0%} of the cells' detections. It must be the unfiltered "
            f"matrix of the same run. {genes.advice.replace('reference', 'matrix')}"
        )
    run = np.full(droplets.n_obs, len(runs.names))
    if set(runs.columns) <= set(droplets.obs):
        theirs = Study.of(droplets.obs).groups(runs.columns)
        run = places_by_name(pd.Index(theirs.names), pd.Index(runs.names))[theirs.codes]
    read = partial(_whole_counts, expression_columns(droplets))
    totals = _summed(data, open_matrix(droplets, None), np.flatnonzero(run >= 0), read, run, len(runs.names) + 1)
    if not totals.any():
        raise ValueError(
            f"empty_droplets has no barcode of these runs with under {EMPTY:.0%} of a typical cell's molecules. It "
            "must be the unfiltered matrix, such as Cell Ranger's raw_feature_bc_matrix.h5."
        )
    return take_rows(totals.T, genes.places).T


def _counts(reader: Reads, block: sp.csr_matrix, rows: np.ndarray) -> sp.csr_matrix:
    return reader(block, rows).counts


def _whole_counts(is_expression: np.ndarray, block: sp.csr_matrix, rows: np.ndarray) -> sp.csr_matrix:
    if not (np.isfinite(block.data).all() and (block.data >= 0).all()) or (block.data % 1 > 0).sum() > block.nnz / 2:
        raise ValueError("empty_droplets must hold counts, as the pipeline wrote them.")
    return block @ sp.diags(is_expression.astype(np.float32), format="csr")


def _summed(data: Input, matrix: Matrix, rows: np.ndarray, read: Any, run: np.ndarray, n_runs: int) -> np.ndarray:
    """Runs × genes: the counts of those `rows` of the `matrix` that are too small to be cells of `data`."""
    probe = spaced(np.flatnonzero(data.usable), 200)
    limit = EMPTY * np.median(data.reader(data.matrix.take(probe), probe).depth)
    totals = np.zeros((n_runs, matrix.shape[1]), np.float32)
    for counts, kept in matrix.map(partial(_small_barcodes, read, limit), rows, data.workers, "Empty droplets"):
        sparse_product(membership(run[kept], n_runs), counts, add_to=totals)
    return totals


def _small_barcodes(
    read: Any, limit: float, block: sp.csr_matrix, rows: np.ndarray
) -> tuple[sp.csr_matrix, np.ndarray]:
    counts = read(block, rows)
    is_small = row_sums(counts) <= limit
    return counts[is_small], rows[is_small]


def ambient_record(model: FittedModel, genes: pd.Index) -> dict[str, Any]:
    """For `uns`: the mean share of a cell's molecules that are ambient, and a table of the runs. Reads have none."""
    ambient = model.ambient
    if not ambient.is_found:
        return {"share": 0.0} if model.umi else {}
    n_cells = np.bincount(ambient.run[ambient.share > 0], minlength=len(ambient.run_names))
    leading = np.argsort(-ambient.by_run, axis=1, kind="stable")[:, :N_LEADING_GENES]
    table = pd.DataFrame(
        {
            "run": pd.Categorical(ambient.run_names),
            "n_cells": n_cells,
            "share": ambient.run_share,
            "genes": pd.Categorical([", ".join(map(str, genes[own])) for own in leading]),
        }
    )
    return {"share": float(np.average(ambient.run_share, weights=n_cells)), "runs": table}


def ambient_in_words(record: Mapping[str, Any]) -> str:
    """One sentence for an `ambient_record` of UMIs."""
    if "runs" not in record:
        return "No ambient RNA was found: no markers lie on a common floor in the cells that lack them."
    runs = record["runs"][record["runs"]["n_cells"] > 0]
    highest = runs.loc[runs["share"].idxmax()]
    found = f"Ambient RNA makes up {record['share']:.1%} of a cell's molecules"
    if len(runs) == 1:
        return f"{found}, led by {highest['genes']}."
    return (
        f"{found}, from {runs['share'].min():.1%} to {highest['share']:.1%} in {len(runs)} runs. "
        f"It is highest in {highest['run']}, led by {highest['genes']}."
    )
