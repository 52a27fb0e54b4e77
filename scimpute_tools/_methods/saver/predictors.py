"""The genes that SAVER predicts from, standardised: each is log1p(count) less the log of the cell's size factor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..._numerics.products import STRIP, aligned_zeros, product
from ..._numerics.sparse import scale_rows
from ..._numerics.workers import slices

_MIN_MEAN_COUNT = 0.1


@dataclass(frozen=True)
class Predictors:
    genes: np.ndarray
    centres: np.ndarray
    deviations: np.ndarray
    dense: np.ndarray  # standardised, and a last row of ones for the intercept
    sparse: sp.csr_matrix  # log1p(count) / deviation, and last rows of ones and of the log size factors
    shifts: np.ndarray  # 2 × predictors: how much of those last rows makes up the rest of `dense`

    @classmethod
    def of(cls, by_gene: sp.csr_matrix, sizes: np.ndarray) -> Predictors:
        genes = np.flatnonzero(np.asarray(by_gene.sum(axis=1)).ravel() >= _MIN_MEAN_COUNT * len(sizes))
        logged = np.log1p(by_gene[genes].toarray()) - np.log(sizes)
        varies = np.ptp(logged, axis=1) > 1e-4
        genes, logged, ones = genes[varies], logged[varies], np.ones_like(sizes)
        centres, deviations = logged.mean(axis=1), logged.std(axis=1)
        dense = np.vstack([(logged - centres[:, None]) / deviations[:, None], ones])
        parts = [scale_rows(by_gene[genes].log1p(), 1 / deviations), sp.csr_matrix(np.array([ones, np.log(sizes)]))]
        shifts = np.array([np.append(-centres / deviations, 0), np.append(-1 / deviations, 0)], np.float32)
        return cls(genes, centres, deviations, dense, sp.vstack(parts, format="csr"), shifts)

    def __len__(self) -> int:
        return len(self.dense)

    def products(self, rows: np.ndarray) -> np.ndarray:
        """`rows @ dense.T`, which the zeros among the counts make several times faster."""
        result, table = np.empty((len(rows), len(self)), np.float32), aligned_zeros((rows.shape[1], STRIP))
        for part in slices(len(rows), STRIP):
            table[:, : len(rows[part])] = rows[part].T
            sums = product(self.sparse, table)[:, : len(rows[part])].T
            result[part] = sums[:, :-1]
            result[part] += product(sums[:, -2:], self.shifts)
        return result
