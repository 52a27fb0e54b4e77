"""The form that every predictor takes, and the kernel that evaluates it one cell at a time, inside the cache."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..._atlas import Placed
from ..._engine.products import row_product, rows_of, widened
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
        _evaluate(*rows_of(self.loadings), widened(self.table), *own, placed.size, FLOOR * mean, *outputs)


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
    rates = np.empty(table.shape[1], np.float32)
    for cell in range(len(size)):
        entries = slice(loading_indptr[cell], loading_indptr[cell + 1])
        row_product(loadings[entries], table_rows[entries], table, rates)
        if own_weight[cell] != 0:
            for entry in range(own_indptr[cell], own_indptr[cell + 1]):
                rates[own_genes[entry]] -= own_weight[cell] * own[entry]
        if len(weight):
            row = total[cell]
            for gene in range(len(floor)):
                row[gene] += weight[gene] * max(rates[gene], floor[gene])
        else:
            row, cell_size = total[0], size[cell]
            for entry in range(own_indptr[cell], own_indptr[cell + 1]):
                at_values[entry] = cell_size * max(rates[own_genes[entry]], floor[own_genes[entry]])
            for gene in range(len(floor)):
                row[gene] += cell_size * max(rates[gene], floor[gene])
