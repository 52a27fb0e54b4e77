"""The p-values of scISR's test.

A zero lies in a gene that has x zeros in n cells, and in a cell that has y zeros in m genes. Without the entry that the
two share, the gene's x - 1 zeros are compared with n - 1 draws from n + m - 1 entries, x + y - 1 of which are zero.
"""

from __future__ import annotations

import math

import numpy as np

from .._jit import kernel


@kernel
def p_values(gene_zeros: np.ndarray, cell_zeros: np.ndarray, n_cells: int, n_genes: int, over: bool) -> np.ndarray:
    """`cell_zeros` × `gene_zeros`: the p-value that zeros are over-represented in the gene, or under-represented."""
    table = np.empty((len(cell_zeros), len(gene_zeros)))
    for row in range(len(cell_zeros)):
        for column in range(len(gene_zeros)):
            table[row, column] = _p_value(gene_zeros[column], cell_zeros[row], n_cells, n_genes, over)
    return table


@kernel
def thresholds(gene_zeros: np.ndarray, n_cells: int, n_genes: int, alpha: float, over: bool) -> np.ndarray:
    """Per gene, the y at which significance ends. It holds up to that y if `over`, and otherwise from that y on.

    Both p-values are monotone in y, so bisection finds it. Where no y is significant, it is -1 or `n_genes` + 1.
    """
    found = np.empty(len(gene_zeros), np.int64)
    for gene in range(len(gene_zeros)):
        low, high = -1, n_genes + 1
        while high - low > 1:
            middle = (low + high) // 2
            if (_p_value(gene_zeros[gene], middle, n_cells, n_genes, over) < alpha) == over:
                low = middle
            else:
                high = middle
        found[gene] = low if over else high
    return found


@kernel
def _p_value(x: int, y: int, n: int, m: int, over: bool) -> float:
    return _upper_tail(x - 1, n - x, y, m - y) if over else _upper_tail(n - x, x - 1, m - y, y)


@kernel
def _upper_tail(a: int, b: int, c: int, d: int) -> float:
    """Among the tables with the margins of [[a, b], [c, d]], the probability of a first entry of at least `a`."""
    if a <= 0 or d <= 0:
        return 1.0
    # Only the tail that leads away from the mean is summed: its terms shrink, and a tiny sum keeps its precision.
    if a * d > b * c:
        return _outward_sum(a, b, c, d)
    return 1 - _outward_sum(b + 1, a - 1, d - 1, c + 1)


@kernel
def _outward_sum(a: int, b: int, c: int, d: int) -> float:
    log_first = _log_choose(a + b, a) + _log_choose(c + d, c) - _log_choose(a + b + c + d, a + c)
    total = term = 1.0
    for step in range(min(b, c)):
        term *= (b - step) * (c - step) / ((a + step + 1.0) * (d + step + 1.0))
        total += term
        if term < 1e-13 * total:
            break
    return math.exp(log_first + math.log(total))


@kernel
def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1.0) - math.lgamma(k + 1.0) - math.lgamma(n - k + 1.0)
