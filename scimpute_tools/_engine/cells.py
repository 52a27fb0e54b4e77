"""What a method sees of some cells."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from .matrix import keep_columns, per_entry, row_sums, with_data
from .scale import Scale, as_counts


@dataclass(frozen=True)
class Cells:
    """Some cells, unlogged. Methods answer in the units of `counts`, and the engine restores the user's scale.

    Columns are the user's columns. Those that are not gene expression are empty. Treat all arrays as read-only.
    """

    counts: sp.csr_matrix  # float32; whole molecules or reads where those can be had back, else the unlogged input
    unit: np.ndarray  # per cell: counts × unit is the unlogged input
    depth: np.ndarray  # per cell: its total count, including genes that were dropped after normalising
    rows: np.ndarray  # positions in the whole matrix, rising
    scale: Scale
    embedding: np.ndarray | None = None  # the user's own, from `use_rep`

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> Cells:
        return replace(
            self,
            counts=self.counts[which],
            unit=self.unit[which],
            depth=self.depth[which],
            rows=self.rows[which],
            embedding=None if self.embedding is None else self.embedding[which],
        )

    def factor(self, cpm: bool) -> np.ndarray:
        """Per cell, from counts to the input's unlogged values; or with `cpm`, and counts as input, to CPM."""
        return 1e6 / self.depth if cpm and self.scale.kind == "counts" else self.unit

    def logged(self, factor: np.ndarray) -> sp.csr_matrix:
        """log2(counts × factor + 1), in float32."""
        scaled = self.counts.data * per_entry(self.counts, factor.astype(np.float32))
        return with_data(self.counts, np.log1p(scaled) / np.float32(np.log(2)))


def unlogged(values: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """The inverse of `Cells.logged`, for a dense estimate. Works in place; negative values become zero."""
    np.clip(values, 0, 100, out=values)
    values *= np.log(2)
    np.expm1(values, out=values)
    values /= factor[:, None].astype(values.dtype)
    return values


@dataclass(frozen=True)
class Reader:
    """Turns a block of the user's values into `Cells`."""

    scale: Scale
    is_expression: np.ndarray  # per column
    embedding: np.ndarray | None = None

    def __call__(self, given: sp.csr_matrix, rows: np.ndarray) -> Cells:
        counts, unit = as_counts(keep_columns(given, self.is_expression), self.scale)
        depth = row_sums(counts)
        if self.scale.target is not None:
            # After a gene subset the total misleads, but the normalisation still tells the depth.
            implied = self.scale.target / unit
            depth = np.where(np.abs(depth / implied - 1) < 1e-4, depth, implied)
        return Cells(counts, unit, depth, rows, self.scale, None if self.embedding is None else self.embedding[rows])
