"""The fitted blend, applied to a block of cells."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..._atlas import Atlas, Placed
from ..._atlas.signal import to_counts
from ..._engine.cells import Cells
from ..._engine.model import Estimate
from ..._jit import kernel
from .linear import Linear
from .predictors import Family


def predictions(families: list[Family], placed: Placed) -> Iterator[Linear]:
    for family in families:
        yield from family.rates(placed)


@dataclass(frozen=True)
class FoldBlend:
    """The blend for one fold's genes."""

    families: list[Family]
    weights: np.ndarray  # predictors × genes, the mean last; scaled so that each predictor's total is the gene's
    mean: np.ndarray  # rate
    own_weight: np.ndarray  # of the cell's own value, against the prediction
    off_below: np.ndarray  # rate

    def rates(self, placed: Placed) -> np.ndarray:
        total = np.tile(self.weights[-1] * self.mean, (len(placed.size), 1))
        for weight, linear in zip(self.weights[:-1], predictions(self.families, placed), strict=True):
            linear.add_to(total, weight, self.mean, placed)
        return total


@dataclass(frozen=True)
class Blend:
    atlas: Atlas
    folds: list[FoldBlend]
    genes: np.ndarray
    #: For denoising, the one rate of each of `genes`, which those without evidence keep. None for imputing.
    flat: np.ndarray | None

    def predict(self, cells: Cells) -> Estimate:
        all_placed = self.atlas.place(cells)
        if self.flat is None:
            values = np.empty((len(cells), len(self.genes)), np.float32)
        else:
            values = np.outer(all_placed[0].size, self.flat)
        for fold, blend, placed in zip(self.atlas.folds, self.folds, all_placed, strict=True):
            rates = blend.rates(placed)
            columns, own = np.searchsorted(self.genes, fold.genes).astype(np.uint32), placed.own
            _scatter(values, columns, rates, placed.size, 1 - blend.own_weight, blend.off_below)
            if self.flat is not None:
                rows = np.arange(len(cells)).repeat(np.diff(own.indptr))
                values[rows, columns[own.indices]] += blend.own_weight[own.indices] * own.data
        return Estimate(to_counts(values, cells))


@kernel
def _scatter(
    out: np.ndarray, columns: np.ndarray, rates: np.ndarray, size: np.ndarray, factor: np.ndarray, off_below: np.ndarray
) -> None:
    for cell in range(len(out)):
        for gene in range(len(columns)):
            rate = rates[cell, gene]
            out[cell, columns[gene]] = rate * size[cell] * factor[gene] * np.float32(rate >= off_below[gene])
