"""The values that are modelled: molecules where there are any, and otherwise logarithms."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells, unlogged
from .._engine.sparse import row_minima


@dataclass(frozen=True)
class Signal:
    """A value is expected to be its gene's rate in that cell, times the cell's size."""

    values: sp.csr_matrix
    size: np.ndarray  # the depth for molecules; 1 for logarithms, which are normalised already
    depth: np.ndarray
    umi: bool

    @classmethod
    def of(cls, cells: Cells) -> Signal:
        if cells.scale.umi:
            return cls(cells.counts, cells.depth.astype(np.float32), cells.depth, umi=True)
        # The total of TPM or FPKM says nothing of how deeply a cell was read, but its smallest value does.
        whole = cells.scale.kind == "counts" or cells.scale.recovered
        depth = cells.depth if whole else 1 / row_minima(cells.counts).astype(np.float64)
        return cls(cells.logged(_factor(cells)), np.ones(len(cells), np.float32), depth, umi=False)


def to_counts(values: np.ndarray, cells: Cells) -> np.ndarray:
    """From the signal's scale to that of `cells.counts`, in place."""
    return values if cells.scale.umi else unlogged(values, _factor(cells))


def _factor(cells: Cells) -> np.ndarray:
    # Whoever logged the data has normalised them, perhaps over genes that are no longer here.
    return cells.unit if cells.scale.kind == "log" and not cells.scale.recovered else 1e6 / cells.depth
