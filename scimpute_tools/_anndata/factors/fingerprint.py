"""What a stored model keeps of its values, so that changed ones give themselves away.

With all genes, each cell's total and number of genes are exact checks. With all cells, each gene's checksum is.
A subset of both can only be compared with what the model expects.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..._engine.cells import Cells
from ..._factors.model import FactorModel
from ..._factors.sample import Signal
from ..._numerics.sparse import row_sums
from ..._numerics.workers import spaced
from .. import keys
from ..arguments import places_by_name
from ..prepared import Input

PROBE_CELLS = 256
#: The relative error of a sum of counts that were logged and rounded.
ROUNDING = 0.02


def fingerprint(data: Input, model: FactorModel) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The entries for `obs`, `var` and the record."""
    rows, weights = _witnesses(model, data.adata.n_obs)
    checksums = weights @ data.reader(data.matrix.take(rows), rows).counts if len(rows) else np.zeros(data.adata.n_vars)
    return (
        {keys.FACTOR_N_GENES: data.survey.genes_per_cell},
        {keys.FACTOR_CHECKSUM: checksums.astype(np.float32)},
        {"checksum": {"n_cells": data.adata.n_obs, "weight": weights.sum()}},
    )


def _witnesses(model: FactorModel, n_cells_fitted: int) -> tuple[np.ndarray, np.ndarray]:
    """The cells of the checksums, and their weights. Both follow from a hash of the cell's place, not from its row."""
    known = model.known
    places = known.size.astype(np.float64) + (known.factors[:, 0].astype(np.float32) if known.factors.shape[1] else 0)
    hashes = pd.util.hash_array(places)
    rows = np.flatnonzero(model.usable & (hashes / 2**64 * n_cells_fitted < PROBE_CELLS))
    rows = rows if len(rows) <= 4 * PROBE_CELLS else rows[:0]  # cells that all have one place
    return rows, 1.0 + hashes[rows] % 1000


@dataclass(frozen=True)
class Fitted:
    """What is known of the fitted values of some cells."""

    model: FactorModel
    rows: np.ndarray
    has_all: bool  # of the genes
    has_totals: bool  # as depths. Recovered counts may have had more genes than the model saw
    n_genes: np.ndarray  # detected in each of the cells; 0 if unknown
    checksums: np.ndarray | None  # per gene, if all their cells are there
    weights: np.ndarray  # of those cells

    @classmethod
    def of(
        cls, model: FactorModel, record: Mapping[str, Any], obs: pd.DataFrame, var: pd.DataFrame, genes: pd.Index
    ) -> Fitted:
        """`var` is the model's, and `genes` are those of the values. A model of format 2 has no fingerprint."""
        places, checksum, checksums = places_by_name(genes, var.index), record.get("checksum", {}), None
        rows, weights = _witnesses(model, checksum.get("n_cells", 0))
        if keys.FACTOR_CHECKSUM in var and len(rows) and weights.sum() == checksum.get("weight"):
            checksums = np.where(places >= 0, var[keys.FACTOR_CHECKSUM].to_numpy()[places], np.nan)
        else:
            rows = spaced(np.flatnonzero(model.usable | ~model.usable.any()), PROBE_CELLS)
        n_genes = np.asarray(obs.get(keys.FACTOR_N_GENES, np.zeros(len(obs))))[rows]
        has_all = np.count_nonzero(places >= 0) == record["n_genes"]
        return cls(model, rows, has_all, not record["counts_recovered"], n_genes, checksums, weights)

    @property
    def is_exact(self) -> bool:
        return self.has_all or self.checksums is not None

    def matches(self, cells: Cells, is_rough: bool = False) -> bool:
        """Whether these are the fitted counts of `rows`. With `is_rough`, the cells' units are only estimates."""
        gained, error = np.diff(cells.counts.indptr) - self.n_genes, 0.9 if is_rough else ROUNDING
        if ((gained > 0) | ((gained < 0) & self.has_all))[self.n_genes > 0].any():
            return False
        if not self.model.common_size:
            share = (row_sums(cells.counts) / cells.depth)[self.model.usable[self.rows]]
            is_complete = self.has_all and (self.has_totals or np.count_nonzero(abs(share - 1) < 1e-4) > len(share) / 3)
            if not ((share < 1 + error) & (share > is_complete - error)).all():
                return False
        if self.checksums is None:
            return self._is_plausible(cells)
        found = self.weights @ cells.counts
        return not (abs(found - self.checksums) > error * np.maximum(found, self.checksums)).any()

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
