"""Regressing each target on the few candidates that correlate best with it.

Candidates are dense, cells × genes. Targets are CSC, cells × genes, and each is fitted on the cells at which it has a
stored entry, of which it needs one: store a zero to have it count.
"""

import numpy as np
import scipy.sparse as sp

from ..._jit import kernel
from ..._numerics.products import rows_of

#: Directions with less than this share of the largest variance are rounding errors of float32 values.
_NEGLIGIBLE = 1e-11


def top_predictors(candidates: np.ndarray, targets: sp.csc_matrix, n_predictors: int) -> np.ndarray:
    """Targets × predictors: the candidates with the largest absolute Pearson correlation, best first."""
    chosen = np.zeros((targets.shape[1], min(n_predictors, candidates.shape[1])), np.int32)
    _choose(np.ascontiguousarray(candidates, np.float32), rows_of(targets), chosen)
    return chosen


def least_squares(candidates: np.ndarray, targets: sp.csc_matrix, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights of each target's `chosen` candidates, and its intercept.

    Where predictors are collinear or outnumber the cells, the weights are the smallest that fit. A constant gets none.
    Candidates in Fortran order are not copied.
    """
    n_targets, n_predictors = chosen.shape
    means, products = np.zeros((n_targets, n_predictors + 1)), np.zeros((n_targets, n_predictors + 1, n_predictors + 1))
    by_gene = np.ascontiguousarray(candidates.T, np.float32)
    _moments(by_gene, rows_of(targets), chosen, means, products)
    variances, axes = np.linalg.eigh(products[:, :-1, :-1])
    variances[variances <= _NEGLIGIBLE * variances[:, -1:]] = np.inf
    weights = np.einsum("tij,tj->ti", axes, np.einsum("tij,ti->tj", axes, products[:, -1, :-1]) / variances)
    return weights, means[:, -1] - (weights * means[:, :-1]).sum(axis=1)


@kernel
def _choose(candidates: np.ndarray, targets: tuple[np.ndarray, ...], out: np.ndarray) -> None:
    (data, cells, indptr), best = targets, np.empty(out.shape[1], np.float32)
    for target in range(len(out)):
        own = slice(indptr[target], indptr[target + 1])
        best[:] = -1
        for gene, score in enumerate(_scores(candidates, cells[own], data[own])):
            place = len(best) - 1
            if score > best[place]:
                while place > 0 and score > best[place - 1]:
                    best[place], out[target, place] = best[place - 1], out[target, place - 1]
                    place -= 1
                best[place], out[target, place] = score, gene


@kernel
def _scores(candidates: np.ndarray, cells: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Per candidate: its squared correlation with `values` over `cells`, times their sum of squares.

    Candidates are measured from their value in the first cell. That keeps float32 precise, and a constant exactly zero.
    """
    total = 0.0
    for value in values:
        total += value
    mean, origin, n = np.float32(total / len(values)), candidates[cells[0]], len(cells)
    sums, squares, products = np.zeros_like(origin), np.zeros_like(origin), np.zeros_like(origin)
    # Four cells at a time, to load and store the totals less often. The first cell adds nothing, so it pads the end.
    for h in range(1, n, 4):
        i, j, k = (h + 1) * (h + 1 < n), (h + 2) * (h + 2 < n), (h + 3) * (h + 3 < n)
        row_a, row_b = candidates[cells[h]], candidates[cells[i]]
        row_c, row_d = candidates[cells[j]], candidates[cells[k]]
        y_a, y_b, y_c, y_d = values[h] - mean, values[i] - mean, values[j] - mean, values[k] - mean
        for gene in range(len(origin)):
            zero = origin[gene]
            a, b, c, d = row_a[gene] - zero, row_b[gene] - zero, row_c[gene] - zero, row_d[gene] - zero
            sums[gene] += a + b + c + d
            squares[gene] += a * a + b * b + c * c + d * d
            products[gene] += a * y_a + b * y_b + c * y_c + d * y_d
    for gene in range(len(origin)):
        spread = squares[gene] - sums[gene] * sums[gene] * np.float32(1 / n)
        products[gene] = products[gene] * products[gene] / spread if spread > 0 else np.float32(0)
    return products


@kernel
def _moments(
    by_gene: np.ndarray, targets: tuple[np.ndarray, ...], chosen: np.ndarray, means: np.ndarray, products: np.ndarray
) -> None:
    """Per target, in float64: the means and centred products (lower triangle) of its predictors and, last, itself."""
    (data, cells, indptr), width = targets, chosen.shape[1]
    for target in range(len(chosen)):
        own, values = cells[indptr[target] : indptr[target + 1]], data[indptr[target] : indptr[target + 1]]
        table = np.empty((width + 1, len(own)))
        for column in range(width + 1):
            row, total = table[column], 0.0
            for entry in range(len(own)):
                row[entry] = by_gene[chosen[target, column], own[entry]] if column < width else values[entry]
                total += row[entry] - row[0]  # so that the mean of a constant is exact
            mean = means[target, column] = row[0] + total / len(own)
            row -= mean
            for other in range(column + 1):
                products[target, column, other] = np.dot(row, table[other])
