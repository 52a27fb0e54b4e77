"""What a method sees of some cells."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.sparse import keep_columns, row_sums, scale_rows, with_data
from .scales.scale import Scale, as_counts


@dataclass(frozen=True)
class Cells:
    """Some cells, unlogged. Methods answer in the units of `counts`, and the engine restores the user's scale.

    Columns are the user's columns. Those that are not gene expression are empty. Treat all arrays as read-only.
    """

    counts: sp.csr_matrix  # float32; molecules or reads, recovered or estimated; failing that, the unlogged input
    unit: np.ndarray  # per cell: counts × unit is the unlogged input, but for its rounding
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

    @property
    def to_normalized(self) -> np.ndarray:
        """Per cell, the factor from `counts` to CPM if the input is counts, and otherwise to its unlogged values.

        Samples that were normalised to different totals are brought to one.
        """
        total = 1e6 if self.scale.kind == "counts" else self.scale.total
        return self.unit if total is None else total / np.where(self.depth > 0, self.depth, 1)

    def log_normalized(self) -> sp.csr_matrix:
        """The scale that ADImpute works on: log2(CPM + 1) of counts, and log2(x + 1) of other input."""
        return self.logged(self.to_normalized)

    def logged(self, factor: np.ndarray) -> sp.csr_matrix:
        """log2(counts × factor + 1), in float32."""
        scaled = scale_rows(self.counts, factor)
        return with_data(scaled, np.log1p(scaled.data) / np.float32(np.log(2)))


def places_in(sampled_rows: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each row's place among the rising `sampled_rows`, or -1."""
    places = np.minimum(np.searchsorted(sampled_rows, rows), len(sampled_rows) - 1)
    return np.where(sampled_rows[places] == rows, places, -1)


def unlogged(
    values: np.ndarray, factor: np.ndarray, offsets: np.ndarray | None = None, highest: float = np.inf
) -> np.ndarray:
    """The inverse of `Cells.logged`, for a dense estimate plus each gene's offset, held between zero and `highest`.

    Works in place.
    """
    offsets = np.zeros(values.shape[1], np.float32) if offsets is None else offsets
    _natural_logs(values, offsets, np.float32(min(highest, 100)))
    np.expm1(values, out=values)
    values *= (1 / factor[:, None]).astype(values.dtype)
    return values


@kernel
def _natural_logs(values: np.ndarray, offsets: np.ndarray, highest: np.float32) -> None:
    for cell in range(len(values)):
        row = values[cell]
        for gene in range(len(row)):
            value = row[gene] + offsets[gene]
            value = np.float32(0) if value < 0 else highest if value > highest else value  # NaN stays
            row[gene] = value * np.float32(np.log(2))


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
            depth = np.where((depth > 0) & (implied > depth * (1 + 1e-4)), implied, depth)
        return Cells(counts, unit, depth, rows, self.scale, None if self.embedding is None else self.embedding[rows])
