"""Co-expression, from the model of an AnnData."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._factors.coexpression import Rates, overdispersed_genes, residual_correlations
from ..._factors.sample import Signal
from ..._network.graph import moved
from ..._numerics.sparse import csr_of
from ..._numerics.workers import Workers, serial_libraries, spaced
from ..._problems import warn
from ..arguments import per_cell
from .stored import gene_tables, load_model
from .units import gene_places
from .values import source_of

CellMask: TypeAlias = str | Sequence[bool] | np.ndarray | pd.Series | None

#: Correlations are taken over this many of the chosen cells at most. More would change only the third decimal.
CORRELATED_CELLS = 20_000
MIN_CORRELATED = 10


def cell_mask(adata: AnnData, mask_obs: CellMask) -> np.ndarray:
    mask = np.ones(adata.n_obs, bool) if mask_obs is None else per_cell(adata, mask_obs, "mask_obs")
    if mask.dtype != bool or mask.shape != (adata.n_obs,):
        raise ValueError(f"mask_obs must be True or False for each of the {adata.n_obs:,} cells.")
    if mask.sum() < MIN_CORRELATED:
        raise ValueError(f"Correlations need {MIN_CORRELATED} cells or more, not {mask.sum()}.")
    return mask


def rates_of(
    adata: AnnData, genes: pd.Index, columns: np.ndarray, mask: np.ndarray, workers: Workers
) -> tuple[Rates, sp.csr_matrix]:
    """Of these columns of `genes`, which are those of the object or of its `raw`; and their residual correlations."""
    # All the model's genes inform the estimates, so that a pair's does not depend on which others are asked for.
    model = load_model(adata)
    every = gene_tables(adata)[0].index
    if (mask & model.usable).sum() < MIN_CORRELATED:
        raise ValueError("Too few of the chosen cells are explained by the model. Fit one to them with tl.fit_factors.")
    rows = spaced(np.flatnonzero(mask & model.usable), CORRELATED_CELLS)
    data = adata if genes.equals(adata.var_names) else adata.raw
    places = gene_places(adata, data)[columns]
    rates = Rates(model, model.known[rows], workers)
    residual = sp.csr_matrix((len(columns),) * 2, dtype=np.float32)
    overdispersed = overdispersed_genes(model.genes, rates.weights[0].sum())
    compared = np.flatnonzero(overdispersed[places] & (places >= 0))
    has_weak = not model.genes.evidence[places].all()
    if not (has_weak or len(compared) > 1) or (signal := _signal(adata, genes[columns], every, rates)) is None:
        return rates.with_genes(places), residual
    with serial_libraries():
        rates = rates.with_weak_genes(signal) if has_weak else rates
        if len(compared) > 1:
            found = residual_correlations(rates.with_genes(places[compared]), signal[:, places[compared]])
            residual = moved(found, compared, len(columns))
    return rates.with_genes(places), residual


def _signal(adata: AnnData, needed: pd.Index, every: pd.Index, rates: Rates) -> sp.csr_matrix | None:
    """The measured values of these cells as the model sees them, over `every` gene. Missing genes are zero."""
    try:
        source = source_of(adata, None, None, rates.workers.count, list(needed), prefer_raw=True)
        if not needed.isin(source.data.var_names).all():
            raise ValueError("Some of the genes are missing from them.")
    except ValueError as error:
        warn(f"The measured values cannot be read, so only the correlations that the model holds are found. {error}")
        return None
    rows = rates.cells.rows
    places = gene_places(adata, source.data)
    column_of = np.full(len(every), -1)
    column_of[places[places >= 0]] = np.flatnonzero(places >= 0)
    values = Signal.of(source.reader(source.matrix.take(rows), rows), rates.cells.size, rates.model.umi).values
    if np.array_equal(column_of, np.arange(values.shape[1])):
        return values
    return csr_of(values.data, values.indices, values.indptr, (len(rows), values.shape[1] + 1))[:, column_of]
