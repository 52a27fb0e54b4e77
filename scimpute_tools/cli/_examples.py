"""The genes that a report shows before and after imputation, in a sample of the assessed cells."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from anndata import AnnData

from .. import pp
from .._anndata import keys
from .._anndata.arguments import gene_columns, gene_mask, gene_names
from .._anndata.options import Options
from .._anndata.prepared import Input, prepare
from .._anndata.raw import raw_data
from .._engine.model import IMPUTED
from .._evaluation.assess.groups import principal_map
from .._evaluation.assess.verdict import helpful
from .._evaluation.methods import ANSWER, as_by_default, as_data, options_for, sample_of
from .._io.genes import chosen_genes
from .._numerics.sparse import dense
from .._numerics.workers import serial_libraries
from .._problems import ImputationWarning

N_BEST, MAX_GENES = 6, 24
#: In the sample: the key of the result, and that of the embedding.
LAYER, BASIS = ANSWER, "X_shown"
_WHY_NOT = {
    "no evidence": "it does not vary with the other genes beyond chance, so similar cells say nothing about its zeros",
    "too rare": "too few cells detect it to learn from",
    "not detected": "none of these cells detects it",
    "no zeros": "every cell detects it, so there is nothing to fill",
    "not gene expression": "it is not gene expression, according to its name or var['feature_types']",
    "not in the network": "the network has no predictors for it",
    "too few cells": "there are too few cells to learn it from",
    "too few genes": "too few genes are detected to predict it from",
    "too few dropouts": "too few of its zeros were taken for dropouts",
    "no mixture": "its values could not be parted into dropouts and expression",
    "undecided": "no method was clearly the best for it",
}


class Example(NamedTuple):
    column: int
    name: str
    outcome: str  # whether the gene was imputed, and why


@dataclass(frozen=True)
class Examples:
    sample: AnnData  # with `layers[LAYER]` and `obsm[BASIS]`. Its genes are named by their columns
    genes: list[Example]
    method: str
    were_chosen: bool  # by the user
    basis: str | None  # the user's embedding, if the cells are not placed by principal components


def chosen_columns(adata: AnnData, words: list[str], symbols: str | None, use_raw: bool) -> np.ndarray:
    """The columns that --genes names."""
    data = raw_data(adata) if use_raw else adata
    chosen = chosen_genes(words, data.var, gene_names(data, symbols))
    columns = np.flatnonzero(gene_mask(data, chosen))
    if not 0 < len(columns) <= MAX_GENES:
        raise ValueError(f"--genes names {len(columns):,} genes. A report draws from 1 to {MAX_GENES}.")
    return columns


def find_examples(
    adata: AnnData,
    chosen: np.ndarray | None,
    basis: tuple[str, np.ndarray] | None,
    symbols: str | None,
    n_jobs: int | None,
) -> Examples | None:
    """After `tl.assess`: the `chosen` columns, or else the best recovered genes. None if there are neither."""
    record = adata.uns[keys.ASSESSMENT]
    helping = helpful(record["scores"])
    method = helping[0] if helping else record["scores"].index[1]
    best = record["genes"]["gene"][record["genes"]["method"] == method][:N_BEST]
    if chosen is None and (best.empty or not helping):
        return None
    arguments = "layer", "use_raw", "scale", "batch_key", "auto_batches", "rng", "umi"
    assessed = {name: record["params"].get(name) for name in arguments}
    given = prepare(adata, Options(**assessed, n_jobs=n_jobs))
    columns = gene_columns(given.adata.var_names, list(best)) if chosen is None else chosen
    with serial_libraries():
        cells = sample_of(given, record["params"]["n_cells"])
        points = principal_map(cells, given.seed) if basis is None else basis[1][cells.rows]
    basis_key = basis[0] if basis else None
    is_placed = np.isfinite(points).all(axis=1)
    if not is_placed.any():
        raise ValueError(f"obsm[{basis_key!r}] holds only NaN or infinity. Choose another embedding with --basis.")
    sample = _imputed(given, cells.rows, method, columns)
    sample.obsm[BASIS] = points
    if not is_placed.all():
        sample = sample[is_placed].copy()
    names = gene_names(given.adata, symbols)
    genes = [Example(column, str(names[column]), _outcome(sample, column, method)) for column in columns]
    return Examples(sample, genes, method, chosen is not None, basis_key)


def _imputed(given: Input, rows: np.ndarray, method: str, columns: np.ndarray) -> AnnData:
    """Those cells, with all that was measured in them, and the method's result for the `columns`."""
    genes = np.arange(given.adata.n_vars)
    data = as_data(given, given.scale, given.matrix.take(rows), rows, genes)
    data.obs_names, data.var_names = rows.astype(str), genes.astype(str)  # the user's names may repeat
    function = getattr(pp, method)
    with warnings.catch_warnings(action="ignore", category=ImputationWarning):  # each gene's status says it
        options = options_for(function, as_by_default(given, function))
        options.pop("keep_ambient", None)  # the pictures show what the user would get
        function(data, mask_var=np.isin(genes, columns), **options)
    return data


def _outcome(data: AnnData, column: int, method: str) -> str:
    """Whether the gene was imputed, and why."""
    status = str(data.var[keys.status(LAYER)].iloc[column])
    before, after = (dense(matrix[:, [column]]) for matrix in (data.X, data.layers[LAYER]))
    n_zeros, n_filled = np.count_nonzero(before == 0), np.count_nonzero((before == 0) & (after > 0))
    if status != IMPUTED:
        evened = " Only its counting noise was evened out." if n_filled else ""
        return f"Not imputed: {_WHY_NOT.get(status, status)}.{evened}"
    if not n_filled:
        return f"No zero was filled: {'none was taken for a dropout' if n_zeros else _WHY_NOT['no zeros']}."
    why = f"{method} takes these zeros for dropouts"
    if (reliability := keys.of(LAYER, "reliability")) in data.var:
        why = f"it varies with the other genes, which explain {data.var[reliability].iloc[column]:.0%} of its variation"
    return f"Imputed: {why}. Zeros filled: {n_filled:,} of {n_zeros:,}."
