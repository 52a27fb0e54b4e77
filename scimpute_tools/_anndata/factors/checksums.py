"""What models of the formats 2 and 3 keep in place of witnesses.

Format 3 has each cell's number of genes, and each gene's checksum over some cells. Without all those cells, and in
format 2, the values can only be compared with what the model expects.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ..._engine.cells import Cells
from ..._factors.model import FittedModel
from ..._factors.sample import Signal
from ..._numerics.workers import spaced
from .. import keys
from .fingerprint import PROBE_CELLS, ROUNDING


@dataclass(frozen=True)
class Checksums:
    """It answers as `Witnesses` does."""

    model: FittedModel
    rows: np.ndarray
    n_genes: np.ndarray  # detected in each of the `rows`; 0 if unknown
    sums: np.ndarray | None  # per gene, if all their cells are there
    weights: np.ndarray  # of those cells

    @classmethod
    def of(
        cls, record: Mapping[str, Any], obs: pd.DataFrame, var: pd.DataFrame, places: np.ndarray, model: FittedModel
    ) -> Checksums:
        """`var` is the model's, and `places` are those of the values' genes in it."""
        described, sums = record.get("checksum", {}), None
        rows, weights = _summed_cells(model, described.get("n_cells", 0))
        if keys.FACTOR_CHECKSUM in var and len(rows) and weights.sum() == described.get("weight"):
            sums = np.where(places >= 0, var[keys.FACTOR_CHECKSUM].to_numpy()[places], np.nan)
        else:
            rows = spaced(np.flatnonzero(model.usable | ~model.usable.any()), PROBE_CELLS)
        n_genes = np.asarray(obs.get(keys.FACTOR_N_GENES, np.zeros(len(obs))))[rows]
        return cls(model, rows, n_genes, sums, weights)

    @property
    def show_units(self) -> bool:
        return self.sums is not None

    def agree(self, cells: Cells, is_sure: np.ndarray) -> bool:
        if (np.diff(cells.counts.indptr) > self.n_genes)[self.n_genes > 0].any():
            return False
        if self.sums is None:
            return self._is_plausible(cells)
        error = 0.9 if cells.scale.estimated else ROUNDING
        found = self.weights @ cells.counts
        return not (abs(found - self.sums) > error * np.maximum(found, self.sums)).any()

    def normalised_to(self, linear: sp.csr_matrix, depth: np.ndarray) -> float:
        assert self.sums is not None
        return float(((self.weights * depth) @ linear).sum() / max(np.nansum(self.sums), 1e-9))

    def _is_plausible(self, cells: Cells) -> bool:
        """Whether the genes' levels, and the differences between the cells, are about those that the model expects."""
        placed = self.model.known[self.rows]
        values = Signal.of(cells, placed.size, self.model.umi).values
        genes = spaced(np.flatnonzero(self.model.genes.level > 0), 4000)
        found, expected = values[:, genes].toarray(), self.model.with_genes(genes).expected(placed)
        if not (len(genes) and self.model.usable.any()):
            return bool(np.isfinite(values.data).all())
        # The worst modelled types of real data are off by a factor of 1.2 in all, and of 1.8 in a typical gene.
        sums = np.array([found.sum(axis=0), expected.sum(axis=0)], np.float64)
        total, n_effective = np.log(np.divide(*(sums.sum(axis=1) + 1))), sums[1].sum() ** 2 / (sums[1] @ sums[1] + 1e-9)
        ratios = np.log(np.divide(*(sums[:, sums.max(axis=0) >= 10] + 1)))
        if len(ratios) and not (
            abs(total) < np.log(1.3) + 2 / np.sqrt(n_effective) + 0.5 / np.sqrt(len(found))
            and np.median(abs(ratios)) < np.log(1.8) + 2 / np.sqrt(len(ratios)) + 0.5 / np.sqrt(len(found))
        ):
            return False
        # Within a gene, the slope of the values on the expected ones is 1, and 0 if the cells were shuffled.
        changes = (expected - expected.mean(axis=0)) / (expected.mean(axis=0) + 1e-6)
        above_a_third = ((found - found.mean(axis=0) - (expected - expected.mean(axis=0)) / 3) * changes).sum(axis=1)
        return bool(len(found) < 20 or above_a_third.mean() > -4 * above_a_third.std() / np.sqrt(len(found)) - 1e-3)


def _summed_cells(model: FittedModel, n_cells_fitted: int) -> tuple[np.ndarray, np.ndarray]:
    """The cells of the checksums, and their weights. Both follow from a hash of the cell's place, not from its row."""
    known = model.known
    places = known.size.astype(np.float64) + (known.factors[:, 0].astype(np.float32) if known.factors.shape[1] else 0)
    hashes = pd.util.hash_array(places)
    rows = np.flatnonzero(model.usable & (hashes / 2**64 * n_cells_fitted < PROBE_CELLS))
    rows = rows if len(rows) <= 4 * PROBE_CELLS else rows[:0]  # cells that all have one place
    return rows, 1.0 + hashes[rows] % 1000
