"""The values that are modelled: molecules where there are any, and otherwise log2(CPM + 1)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells


@dataclass(frozen=True)
class Signal:
    """A value is expected to be its gene's rate in that cell, times the cell's exposure."""

    values: sp.csr_matrix
    size: np.ndarray  # the cell's total count
    umi: bool

    @classmethod
    def of(cls, cells: Cells, size: np.ndarray, umi: bool) -> Signal:
        return cls(cells.counts if umi else cells.logged(1e6 / size), size, umi)

    @property
    def exposure(self) -> np.ndarray:
        return exposure_of(self.size, self.umi)


def exposure_of(size: np.ndarray, umi: bool) -> np.ndarray:
    """The size for molecules, and 1 for logarithms, which are normalised already."""
    return size.astype(np.float32) if umi else np.ones(len(size), np.float32)


def common_size(cells: Cells) -> float | None:
    """One size for all cells, if their totals mislead: whoever logged them has normalised, perhaps over more genes."""
    scale = cells.scale
    return float(np.median(cells.depth)) if scale.kind == "log" and not (scale.recovered or scale.umi) else None


def sizes_of(cells: Cells, common: float | None) -> np.ndarray:
    return cells.depth if common is None else np.full(len(cells), common)
