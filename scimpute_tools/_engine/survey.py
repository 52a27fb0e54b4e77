"""The first pass over a matrix: are its values usable, where are its non-zeros, and are they plain counts."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.sparse import keep_columns
from .._numerics.workers import Workers
from .matrix import Matrix


class BadValue(Exception):
    """A negative, NaN or infinite value."""

    def __init__(self, cell: int, gene: int, value: float) -> None:
        super().__init__(cell, gene, value)
        self.cell = cell
        self.gene = gene
        self.value = value


class CellStats(NamedTuple):
    """Per cell, of its non-zero values as they are given."""

    total: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    fractional: np.ndarray  # how many are not whole
    ones: np.ndarray  # how many round to one
    few: np.ndarray  # how many round to at most five
    tied: np.ndarray  # how many equal the lowest


class Survey:
    """Counts detections per cell, and per gene in each group. Raises `BadValue` at the first unusable value."""

    def __init__(
        self, matrix: Matrix, is_expression: np.ndarray, group_of: np.ndarray, workers: Workers, signed: bool
    ) -> None:
        self.matrix = matrix
        self.is_expression = is_expression
        self.group_of = group_of
        self.workers = workers
        self.genes_per_cell = np.zeros(matrix.shape[0], np.int32)
        sizes = np.bincount(group_of)  # thousands of groups are small ones, whose counts fit a byte or two
        self.cells_per_gene = np.zeros((len(sizes), matrix.shape[1]), np.min_scalar_type(-1 - sizes.max()))
        self.largest = self.smallest = 0.0
        stats = np.zeros((len(CellStats._fields), matrix.shape[0]), np.float32)
        for rows, per_cell, groups, per_gene, block_stats in self._blocks(np.arange(matrix.shape[0]), signed):
            self.genes_per_cell[rows] = per_cell
            self.cells_per_gene[groups] += per_gene
            stats[:, rows] = block_stats.clip(-1e38, 1e38)
            self.largest = max(self.largest, block_stats[2].max())
            self.smallest = min(self.smallest, block_stats[1].min())
        self.stats = CellStats(*stats)

    def exclude(self, rows: np.ndarray) -> None:
        """From now on, these cells count as empty."""
        self.genes_per_cell[rows] = 0
        for _, _, groups, per_gene, _ in self._blocks(rows, signed=True):
            self.cells_per_gene[groups] -= per_gene

    def _blocks(self, rows: np.ndarray, signed: bool) -> Iterator[tuple[np.ndarray, ...]]:
        inspect = partial(_inspect, is_expression=self.is_expression, group_of=self.group_of, signed=signed)
        for found in self.matrix.map(inspect, rows, self.workers, "Checking"):
            if isinstance(found, BadValue):
                raise found
            yield found


def _inspect(
    block: sp.csr_matrix, rows: np.ndarray, is_expression: np.ndarray, group_of: np.ndarray, signed: bool
) -> BadValue | tuple[np.ndarray, ...]:
    block = keep_columns(block, is_expression)
    groups, local = np.unique(group_of[rows], return_inverse=True)
    per_gene, stats = np.zeros((len(groups), block.shape[1]), np.int32), np.zeros((len(CellStats._fields), len(rows)))
    _tally(block.data, block.indices, block.indptr, local, per_gene, stats)
    floor = -np.inf if signed else 0
    # A value that is not finite spoils its cell's total.
    if not np.isfinite(stats[0]).all() or stats[1].min() < floor:
        # Returned, not raised, so that the first one is reported however the blocks are scheduled.
        entry = int((~np.isfinite(block.data) | (block.data < floor)).argmax())
        row = np.searchsorted(block.indptr, entry, side="right") - 1
        return BadValue(int(rows[row]), int(block.indices[entry]), float(block.data[entry]))
    return rows, np.diff(block.indptr), groups, per_gene, stats


@kernel
def _tally(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, group: np.ndarray, per_gene: np.ndarray, out: np.ndarray
) -> None:
    for cell in range(len(group)):
        values = data[indptr[cell] : indptr[cell + 1]]
        detections = per_gene[group[cell]]
        if len(values) == 0:
            continue
        for gene in indices[indptr[cell] : indptr[cell + 1]]:
            detections[np.uint32(gene)] += 1
        lowest = highest = values[0]
        for value in values:
            lowest, highest = value if value < lowest else lowest, value if value > highest else highest
        total = 0.0
        fractional = 0
        ones = 0
        few = 0
        tied = 0
        for entry in range(len(values)):
            value = values[entry]
            whole = np.rint(value)
            total += value
            fractional += whole != value
            ones += whole == 1
            few += whole <= 5
            tied += value == lowest
        out[0, cell] = total
        out[1, cell] = lowest
        out[2, cell] = highest
        out[3, cell] = fractional
        out[4, cell], out[5, cell], out[6, cell] = ones, few, tied


ALWAYS_EMPTY = 1 / 30  # of a typical cell's genes
WHOLE_TRANSCRIPTOME = 300  # genes in a typical cell
#: An unfiltered matrix has at least so many empty droplets for each cell, even from an overloaded chip.
DROPLETS_PER_CELL = 3
#: And its cells have at least so many times their genes.
MIN_CONTRAST = 4
_BIN = 1.25


def near_empty(genes_per_cell: np.ndarray, group_of: np.ndarray) -> np.ndarray:
    """The barcodes of an unfiltered matrix that hold something, but too little for a cell of their group.

    It goes by detected genes, which no normalisation changes, and by the other cells: 30 genes are an empty droplet in
    a whole transcriptome, and a good cell in a panel.
    """
    rows = np.flatnonzero(genes_per_cell)
    rows = rows[np.argsort(group_of[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff(group_of[rows])) + 1) if len(rows) else []
    found = [members[genes_per_cell[members] < _fewest_genes(genes_per_cell[members])] for members in groups]
    return np.sort(np.concatenate([rows[:0], *found]))


def _fewest_genes(genes: np.ndarray) -> float:
    """The number of detected genes that it takes to be a cell among these barcodes.

    A dip in their histogram only shows that there are two kinds, and the lower may be small cells. What marks empty
    droplets is their number: an instrument must leave most droplets empty, or it would put two cells in one.
    """
    barcodes = np.bincount(genes)
    # Weighted so that a thousand empty droplets do not outvote one cell.
    weight = np.cumsum(barcodes * np.arange(len(barcodes), dtype=np.float64) ** 2.5)
    typical = int(np.searchsorted(weight, weight[-1] / 2))
    floor = min(typical * ALWAYS_EMPTY, 20)
    if np.median(genes) >= min(genes.max() / MIN_CONTRAST, 200):
        return floor
    fewest = 0.0
    for dip in np.minimum(_dips(genes), 500):
        below, above = genes[(fewest <= genes) & (genes < dip)], genes[genes >= dip]
        if len(below) >= DROPLETS_PER_CELL * len(above) and np.median(above) >= MIN_CONTRAST * np.median(below):
            fewest = dip
    return max(floor, fewest)


def _dips(genes: np.ndarray) -> np.ndarray:
    """The numbers of genes, in rising order, at which barcodes are at most half as common as on either side."""
    from scipy.signal import find_peaks  # slow to import

    edges = np.unique(np.ceil(_BIN ** np.arange(50)))
    barcodes = np.histogram(genes, edges)[0]
    # The added few keep the noise of nearly empty bins from passing for dips.
    return edges[find_peaks(-np.log2(barcodes + 3), prominence=1)[0]]
