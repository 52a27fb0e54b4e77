"""Denoised reads, TPM and FPKM, which the model describes as logarithms."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._engine.cells import Cells, unlogged
from .._engine.dataset import Dataset
from .._engine.fill import add_columns
from .._numerics.sparse import column_sums, scale_rows
from .._numerics.workers import slices, spaced
from .model import FittedModel
from .placement import Placement
from .sample import Signal

#: The weight of a measured logarithm in its denoised value. Reads cannot tell how much of it is the cell's own signal.
OWN_LOGARITHM = 1 / 3
#: The genes' totals are compared in at most so many cells.
TOTAL_CELLS = 4000


def denoised_reads(model: FittedModel, genes: np.ndarray, cells: Cells, placed: Placement) -> np.ndarray:
    """Cells × `genes`, which are those of the `model`, in the units of the counts."""
    values = model.rates(placed)
    weights = np.full(len(genes), OWN_LOGARITHM, np.float32)
    add_columns(values, Signal.of(cells, placed.size, umi=False).values, genes, weights, 1 - OWN_LOGARITHM)
    values = unlogged(values, 1e6 / placed.size)
    values *= model.genes.linear_factor
    return values


def with_linear_totals(model: FittedModel, dataset: Dataset) -> FittedModel:
    """`model` with the factors that let each denoised gene keep its total on a linear scale.

    Averaging logarithms gives a geometric mean, which lies far below the plain one in a gene with many zeros.
    """
    genes = np.flatnonzero(model.genes.evidence & (model.genes.level > 0))
    if model.umi or not len(genes):
        return model
    chosen = model.with_genes(genes)
    rows = spaced(dataset.rows, TOTAL_CELLS)

    def totals(part: slice) -> np.ndarray:
        cells = dataset.take(rows[part])
        placed = model.place(cells)
        measured = column_sums(scale_rows(cells.counts, 1e6 / placed.size))[genes]
        return np.array([measured, (1e6 / placed.size) @ denoised_reads(chosen, genes, cells, placed)])

    measured, denoised = np.sum(dataset.workers.map(totals, slices(len(rows), 128)), axis=0)
    factor = np.ones(len(model.genes.level), np.float32)
    factor[genes] = np.divide(measured, denoised, out=np.ones(len(genes)), where=measured * denoised > 0)
    return replace(model, genes=replace(model.genes, linear_factor=factor))
