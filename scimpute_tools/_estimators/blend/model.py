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
from .predictors import Family

#: No predictor goes below this share of the gene's mean, so that one count cannot rule it out.
FLOOR = 0.02


def predictions(families: list[Family], placed: Placed) -> Iterator[np.ndarray]:
    for family in families:
        yield from family.rates(placed)


def blend_rates(families: list[Family], weights: np.ndarray, mean: np.ndarray, placed: Placed) -> np.ndarray:
    """Cells × the fold's genes. The last row of `weights` is that of the gene's mean."""
    total = np.tile(weights[-1] * mean, (len(placed.size), 1))
    for weight, rates in zip(weights, predictions(families, placed), strict=False):
        _accumulate(total, rates, weight, np.float32(FLOOR) * mean)
    return total


@dataclass(frozen=True)
class FoldBlend:
    """The blend for one fold's genes."""

    families: list[Family]
    weights: np.ndarray  # predictors × genes, each scaled so that the predictor's total is the gene's
    mean: np.ndarray  # rate
    own_weight: np.ndarray  # of the cell's own value, against the prediction
    off_below: np.ndarray  # rate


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
            rates = blend_rates(blend.families, blend.weights, blend.mean, placed)
            columns, own = np.searchsorted(self.genes, fold.genes).astype(np.uint32), placed.own
            _scatter(values, columns, rates, placed.size, 1 - blend.own_weight, blend.off_below)
            if self.flat is not None:
                rows = np.arange(len(cells)).repeat(np.diff(own.indptr))
                values[rows, columns[own.indices]] += blend.own_weight[own.indices] * own.data
        return Estimate(to_counts(values, cells))


@kernel
def _accumulate(total: np.ndarray, rates: np.ndarray, weight: np.ndarray, floor: np.ndarray) -> None:
    for cell in range(len(total)):
        for gene in range(len(weight)):
            total[cell, gene] += weight[gene] * max(rates[cell, gene], floor[gene])


@kernel
def _scatter(
    out: np.ndarray, columns: np.ndarray, rates: np.ndarray, size: np.ndarray, factor: np.ndarray, off_below: np.ndarray
) -> None:
    for cell in range(len(out)):
        for gene in range(len(columns)):
            rate = rates[cell, gene]
            out[cell, columns[gene]] = rate * size[cell] * factor[gene] * np.float32(rate >= off_below[gene])
