"""Non-negative least squares of each cell on its donors, over the genes that the cell measured reliably."""

from __future__ import annotations

import math

import numpy as np
import scipy.sparse as sp

from ..._dropouts.mixture.em import ZERO
from ..._jit import kernel

_ENTERING = 16  # donors that join the fit at a time
_RIDGE = 1e-5  # above the rounding of float32 products, so that identical donors do no harm


def donor_weights(
    excess: np.ndarray, reliable: np.ndarray, donated: sp.csr_matrix, donors: np.ndarray, n_donors: np.ndarray
) -> np.ndarray:
    """Weights in the shape of `donors`, of which each cell uses its first `n_donors`. They are rows of `donated`."""
    weights = np.zeros(donors.shape, np.float32)
    place = np.empty(excess.shape[1], np.uint32)
    for cell in np.flatnonzero(n_donors):
        genes = np.flatnonzero(reliable[cell])
        place[:] = len(genes)  # a spare column takes the other genes, which saves a branch
        place[genes] = np.arange(len(genes))
        design = np.full((n_donors[cell], len(genes) + 1), ZERO, np.float32)
        _gather(donated.data, donated.indices.view(np.uint32), donated.indptr, donors[cell], place, design)
        weights[cell, : len(design)] = nnls(design, np.append(excess[cell, genes] + np.float32(ZERO), np.float32(0)))
    return weights


@kernel
def _gather(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, donors: np.ndarray, place: np.ndarray, design: np.ndarray
) -> None:
    for at in range(len(design)):
        row, start, end = design[at], indptr[donors[at]], indptr[donors[at] + 1]
        genes, values = indices[start:end], data[start:end]
        for entry in range(len(genes)):
            row[place[genes[entry]]] = values[entry] + np.float32(ZERO)
        row[-1] = 0


def nnls(design: np.ndarray, response: np.ndarray) -> np.ndarray:
    """The `weights >= 0` that bring `weights @ design` closest to `response`, all in float32.

    Lawson and Hanson's active set, with several rows entering at once. Few are ever active, so the full Gram matrix
    is never formed.
    """
    products = design @ response
    weights, gradient, tolerance = np.zeros(len(design)), products.copy(), 1e-4 * products.max()
    active = np.empty(0, np.int64)
    for _ in range(len(design)):
        entering = np.argsort(gradient)[: -_ENTERING - 1 : -1]
        if not len(entering := entering[gradient[entering] > tolerance]):
            break
        active = np.concatenate([active, entering])
        rows, own = design[active], weights[active]
        _descend(rows @ rows.T, products[active], own)
        weights[active] = own
        gradient = products - design @ (own.astype(np.float32) @ rows)
        active = active[own > 0]
        gradient[active] = 0
    return weights


@kernel
def _descend(gram: np.ndarray, products: np.ndarray, weights: np.ndarray) -> None:
    """Move `weights` towards the least-squares solution, dropping those that reach zero on the way."""
    free, size = np.arange(len(weights)), len(weights)
    factor, forward, solution = np.empty((size, size)), np.empty(size), np.empty(size)
    factored = 0  # rows of the Cholesky factor that still hold
    while size:
        for row in range(factored, size):
            for column in range(row + 1):
                rest = np.float64(gram[free[row], free[column]])
                for inner in range(column):
                    rest -= factor[row, inner] * factor[column, inner]
                if column < row:
                    factor[row, column] = rest / factor[column, column]
                else:
                    factor[row, row] = math.sqrt(max(rest, 0.0) + _RIDGE * gram[free[row], free[row]])
            rest = np.float64(products[free[row]])
            for inner in range(row):
                rest -= factor[row, inner] * forward[inner]
            forward[row] = rest / factor[row, row]
        for row in range(size):
            solution[row] = forward[row]
        step = 1.0
        for row in range(size - 1, -1, -1):
            value = solution[row] = solution[row] / factor[row, row]
            for inner in range(row):
                solution[inner] -= factor[row, inner] * value
            if value < 0:
                step = min(step, weights[free[row]] / (weights[free[row]] - value))
        kept, factored = 0, size
        for row in range(size):
            weights[free[row]] += step * (solution[row] - weights[free[row]])
            if solution[row] < 0 and weights[free[row]] < 1e-12:
                weights[free[row]], factored = 0, min(factored, row)
            else:
                free[kept] = free[row]
                kept += 1
        if kept == size:
            return
        size = kept
