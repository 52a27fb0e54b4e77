"""What the tests between cells and between samples have in common."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._jit import kernel

#: On a small panel, so many genes are typical, so that no single one sets the baseline.
FEWEST_TYPICAL = 30


class Changes(NamedTuple):
    """Per gene. Changes are of the natural logarithm."""

    score: np.ndarray
    change: np.ndarray
    standard_error: np.ndarray
    pvalue: np.ndarray


def typical_genes(abundance: np.ndarray) -> np.ndarray:
    """The more abundant third of the detected genes, which set the baseline for a change."""
    detected = abundance[abundance > 0]
    share = np.clip(FEWEST_TYPICAL / len(detected), 1 / 3, 1)
    return np.flatnonzero(abundance >= np.quantile(detected, 1 - share))


class Sums(NamedTuple):
    """Over the cells of one block, for each stratum and each gene that it detects."""

    stratum: np.ndarray
    gene: np.ndarray
    detections: np.ndarray
    values: np.ndarray
    crossed: np.ndarray  # of value × the cell's weight
    squares: np.ndarray

    @classmethod
    def of(cls, values: sp.csr_matrix, stratum: np.ndarray, weight: np.ndarray) -> Sums:
        order, weight = np.argsort(stratum, kind="stable"), weight.astype(np.float64)
        places, sums = _sums(values.data, values.indices, values.indptr, values.shape[1], order, stratum, weight)
        return cls(*places.T, *sums.T)


@kernel
def _sums(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    n_genes: int,
    order: np.ndarray,
    stratum: np.ndarray,
    weight: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """One pass for all four sums. `order` sorts cells by stratum."""
    places, sums = np.empty((len(data), 2), np.int32), np.empty((len(data), 4))
    slot_of, first, count, current = np.full(n_genes, -1), 0, 0, -1
    for cell in order:
        if stratum[cell] != current:
            first, current = count, stratum[cell]
        for entry in range(indptr[cell], indptr[cell + 1]):
            gene, value = indices[entry], np.float64(data[entry])
            if slot_of[gene] < first:
                slot_of[gene], places[count, 0], places[count, 1] = count, current, gene
                sums[count] = 0
                count += 1
            slot = slot_of[gene]
            sums[slot, 0] += 1
            sums[slot, 1] += value
            sums[slot, 2] += value * weight[cell]
            sums[slot, 3] += value * value
    return places[:count].copy(), sums[:count].copy()


@kernel
def add_at(totals: np.ndarray, rows: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
    for entry in range(len(values)):
        totals[rows[entry], columns[entry]] += values[entry]
