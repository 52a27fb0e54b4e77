"""The first pass over a matrix: are its values usable, and where are its non-zeros."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp

from .matrix import Matrix
from .sparse import keep_columns
from .workers import Workers


class BadValue(Exception):
    """A negative, NaN or infinite value."""

    def __init__(self, cell: int, gene: int, value: float) -> None:
        super().__init__(cell, gene, value)
        self.cell, self.gene, self.value = cell, gene, value


@dataclass(frozen=True)
class Survey:
    genes_per_cell: np.ndarray
    cells_per_gene: np.ndarray  # groups × genes
    largest: float
    smallest: float  # at most 0


def survey(
    matrix: Matrix, is_expression: np.ndarray, group_of: np.ndarray, workers: Workers, signed: bool = False
) -> Survey:
    """Count detections per cell, and per gene in each group. Raises `BadValue` at the first unusable value."""
    genes_per_cell = np.zeros(matrix.shape[0], np.int32)
    cells_per_gene = np.zeros((group_of.max() + 1, matrix.shape[1]), np.int64)
    largest = smallest = 0.0
    inspect = partial(_inspect, is_expression=is_expression, group_of=group_of, signed=signed)
    for found in matrix.map(inspect, np.arange(matrix.shape[0]), workers, "Checking"):
        if isinstance(found, BadValue):
            raise found
        rows, per_cell, groups, per_gene, block_largest, block_smallest = found
        genes_per_cell[rows] = per_cell
        cells_per_gene[groups] += per_gene
        largest, smallest = max(largest, block_largest), min(smallest, block_smallest)
    return Survey(genes_per_cell, cells_per_gene, largest, smallest)


def _inspect(
    block: sp.csr_matrix, rows: np.ndarray, is_expression: np.ndarray, group_of: np.ndarray, signed: bool
) -> BadValue | tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, float, float]:
    block = keep_columns(block, is_expression)
    bad = ~np.isfinite(block.data) | (block.data < (-np.inf if signed else 0))
    if bad.any():
        # Returned, not raised, so that the first one is reported however the blocks are scheduled.
        entry = int(bad.argmax())
        row = np.searchsorted(block.indptr, entry, side="right") - 1
        return BadValue(int(rows[row]), int(block.indices[entry]), float(block.data[entry]))
    per_cell = np.diff(block.indptr)
    groups, local = np.unique(group_of[rows], return_inverse=True)
    bins = block.indices + np.repeat(local * block.shape[1], per_cell) if len(groups) > 1 else block.indices
    per_gene = np.bincount(bins, minlength=len(groups) * block.shape[1]).reshape(len(groups), -1)
    return (
        rows,
        per_cell,
        groups,
        per_gene.astype(np.int32),
        float(block.data.max(initial=0)),
        float(block.data.min(initial=0)),
    )
