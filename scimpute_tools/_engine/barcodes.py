"""Telling the near-empty barcodes of an unfiltered matrix from shallow cells.

It goes by detected genes, which no normalisation changes, and by the other cells: 30 genes are an empty droplet in a
whole transcriptome, and a good cell in a panel.
"""

from __future__ import annotations

import numpy as np

ALWAYS_EMPTY = 1 / 30  # of a typical cell's genes
WHOLE_TRANSCRIPTOME = 300  # genes in a typical cell
_BIN = 1.25


def near_empty(genes_per_cell: np.ndarray, group_of: np.ndarray) -> np.ndarray:
    """The rows that hold something, but too little for a cell of their group."""
    rows = np.flatnonzero(genes_per_cell)
    rows = rows[np.argsort(group_of[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff(group_of[rows])) + 1) if len(rows) else []
    found = [own[genes_per_cell[own] < _fewest_genes(genes_per_cell[own])] for own in groups]
    return np.sort(np.concatenate([rows[:0], *found]))


def _fewest_genes(genes: np.ndarray) -> float:
    barcodes = np.bincount(genes)
    # Weighted so that a thousand empty droplets do not outvote one cell.
    weight = np.cumsum(barcodes * np.arange(len(barcodes), dtype=np.float64) ** 2.5)
    typical = int(np.searchsorted(weight, weight[-1] / 2))
    floor = min(typical * ALWAYS_EMPTY, 20)
    shallow = (genes < min(typical / 5, 200)).mean()
    if shallow < (0.05 if typical >= WHOLE_TRANSCRIPTOME else 0.5):
        return floor
    return max(floor, _valley(genes, typical))


def _valley(genes: np.ndarray, typical: int) -> float:
    """Where barcodes are scarcest between the droplets and the cells, or 0 if the two do not part."""
    start = max(min(typical / 10, 100), 4)
    edges = start * _BIN ** np.arange(40)
    barcodes = np.histogram(genes, edges)[0]
    between = barcodes[: max(1, np.count_nonzero(edges[1:] <= min(typical / 2.5, 500)))]
    lowest = int(np.argmax(between <= 1.2 * between.min() + 2))
    is_valley = min(barcodes[lowest:].max(), np.count_nonzero(genes < edges[lowest])) > 2 * between[lowest]
    return float(edges[lowest]) if is_valley else 0.0
