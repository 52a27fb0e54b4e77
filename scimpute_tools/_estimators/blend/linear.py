"""The form that every predictor takes, and the kernel that evaluates it one cell at a time, inside the cache."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..._atlas import Placed
from ..._engine.products import rows_of
from ..._jit import kernel

#: No predictor goes below this share of the gene's mean, so that one count cannot rule it out.
FLOOR = np.float32(0.02)


@dataclass(frozen=True)
class Linear:
    """Rates, cells × genes: `loadings @ table`, less `own_weight` times the cell's own values."""

    loadings: sp.csr_matrix | np.ndarray
    table: np.ndarray
    own_weight: np.ndarray

    def add_to(self, total: np.ndarray, weight: np.ndarray, mean: np.ndarray, placed: Placed) -> None:
        """Add the rates, times `weight` per gene, to `total`."""
        self._evaluate(placed, mean, weight, total, np.empty(0, np.float32))

    def expected(self, mean: np.ndarray, placed: Placed, at_values: np.ndarray) -> np.ndarray:
        """Each gene's expected total over the cells. What is expected at each non-zero goes to `at_values`."""
        totals = np.zeros((1, len(mean)), np.float32)
        self._evaluate(placed, mean, np.empty(0, np.float32), totals, at_values)
        return totals[0]

    def _evaluate(self, placed: Placed, mean: np.ndarray, *outputs: np.ndarray) -> None:
        own = *rows_of(placed.own), self.own_weight.astype(np.float32)
        _evaluate(*rows_of(self.loadings), self.table, *own, placed.size, FLOOR * mean, *outputs)


@kernel
def _evaluate(
    loadings: np.ndarray,
    table_rows: np.ndarray,
    loading_indptr: np.ndarray,
    table: np.ndarray,
    own: np.ndarray,
    own_genes: np.ndarray,
    own_indptr: np.ndarray,
    own_weight: np.ndarray,
    size: np.ndarray,
    floor: np.ndarray,
    weight: np.ndarray,
    total: np.ndarray,
    at_values: np.ndarray,
) -> None:
    rates = np.zeros(len(floor), np.float32)
    four, rows = np.empty(4, np.float32), np.empty(4, np.uint32)
    for cell in range(len(size)):
        end = loading_indptr[cell + 1]
        for first in range(loading_indptr[cell], end, 4):  # four rows of the table for each pass over the rates
            for step in range(4):
                four[step] = loadings[first + step] if first + step < end else 0
                rows[step] = table_rows[min(first + step, end - 1)]
            a, b, c, d = four[0], four[1], four[2], four[3]
            p, q, r, s = table[rows[0]], table[rows[1]], table[rows[2]], table[rows[3]]
            for gene in range(len(rates)):
                rates[gene] += a * p[gene] + b * q[gene] + c * r[gene] + d * s[gene]
        if own_weight[cell] != 0:
            for entry in range(own_indptr[cell], own_indptr[cell + 1]):
                rates[own_genes[entry]] -= own_weight[cell] * own[entry]
        if len(weight):
            row = total[cell]
            for gene in range(len(rates)):
                row[gene] += weight[gene] * max(rates[gene], floor[gene])
                rates[gene] = 0
        else:
            row, cell_size = total[0], size[cell]
            for entry in range(own_indptr[cell], own_indptr[cell + 1]):
                at_values[entry] = cell_size * max(rates[own_genes[entry]], floor[own_genes[entry]])
            for gene in range(len(rates)):
                row[gene] += cell_size * max(rates[gene], floor[gene])
                rates[gene] = 0
