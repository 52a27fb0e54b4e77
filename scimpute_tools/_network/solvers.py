"""Solving for a cell's unknown genes. Arrays are tiles of genes × cells, so that an edge serves many cells at once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.products import STRIP, aligned_zeros, rows_of, strip_product
from .._numerics.workers import slices

TILE = 2 * STRIP  # cells; the kernel needs whole strips
_SETTLED = 1e-3  # a cell stops once no gene moves by more, in log2
_MOVING = 0.01  # in a diverging cell, genes that move by more are not trusted
_RUNAWAY = 1e3  # no converging step or deviation is this large
_LIMIT = 1e6  # keeps diverging values finite
_LEAST_SQUARES_STEPS = 2000

#: From the deviations (0 where unknown) and which are unknown, to all deviations, which cells diverged, and which
#: did not converge.
Solver = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, np.ndarray]]


def iterate(
    weights: sp.csr_matrix, max_iter: int, known: np.ndarray, unknown: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Repeat Y ← A·Y at the unknown entries, in place (Gauss–Seidel), which takes fewer steps to the same answer.

    A cell diverges if its steps have stopped shrinking. Its genes that still move get A_um·Y_m, which rests on
    measured values alone.
    """
    step = partial(_step, *rows_of(weights), unknown)
    values, moving = aligned_zeros(known.shape), np.ones(TILE, bool)
    values[:] = known
    steps: list[np.ndarray] = []
    while moving.any() and len(steps) < max_iter:
        steps.append(step(moving, values))
        moving = steps[-1] > _SETTLED
    diverged = np.max(steps, axis=0) > _RUNAWAY
    # Each quarter's largest step, since an oscillation's single steps rise and fall.
    if (quarter := len(steps) // 4) > 1:
        late, earlier = np.max(steps[-quarter:], axis=0), np.max(steps[-2 * quarter : -quarter], axis=0)
        diverged |= moving & (late > 0.99 * earlier)
    if diverged.any():
        further = values.copy()
        step(diverged, further)
        untrusted = diverged & ((np.abs(further - values) > _MOVING) | (np.abs(values) > _RUNAWAY))
        np.copyto(values, weights @ known, where=untrusted & unknown)
    return values, diverged, moving | diverged


def least_squares(
    weights: sp.csr_matrix, known: np.ndarray, unknown: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Y_u = (I − A_uu)⁺·A_um·Y_m, with no decomposition.

    Conjugate gradients on the normal equations, started at zero, converge to the least-squares solution of least norm,
    which is what the pseudoinverse gives.
    """
    system = sp.identity(len(known), format="csr") - weights.astype(np.float64)
    transposed = system.T.tocsr()
    result, unconverged = known.copy(), np.zeros(known.shape[1], bool)
    for part in slices(known.shape[1], 8):  # narrow enough to stay in the cache
        mask = unknown[:, part].astype(np.float64)
        solution, unconverged[part] = _conjugate_gradients(system, transposed, mask, (weights @ known[:, part]) * mask)
        result[:, part] += solution
    return result, np.zeros_like(unconverged), unconverged


def _conjugate_gradients(
    system: sp.csr_matrix, transposed: sp.csr_matrix, mask: np.ndarray, residual: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    squares = partial(np.einsum, "ij,ij->j")
    solution = np.zeros_like(residual)
    direction = (transposed @ residual) * mask
    size = squares(direction, direction)
    goal = 1e-14 * np.maximum(size, squares(residual, residual))
    for _ in range(_LEAST_SQUARES_STEPS):
        if not (moving := size > goal).any():
            break
        image = system @ direction
        image *= mask
        length = np.divide(size, squares(image, image), out=np.zeros_like(size), where=moving)
        solution += length * direction
        residual -= length * image
        gradient = transposed @ residual
        gradient *= mask
        before, size = size, squares(gradient, gradient)
        direction *= np.divide(size, before, out=np.zeros_like(size), where=moving)
        direction += gradient
    return solution, size > goal


@kernel
def _step(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    unknown: np.ndarray,
    moving: np.ndarray,
    values: np.ndarray,
) -> np.ndarray:
    """Update the unknown entries of the moving cells. Returns each cell's largest change."""
    change, total, limit = np.zeros(TILE, np.float32), np.zeros(TILE, np.float32), np.float32(_LIMIT)
    for gene in range(len(values)):
        if indptr[gene] == indptr[gene + 1]:
            continue
        weights, predictors = data[indptr[gene] : indptr[gene + 1]], indices[indptr[gene] : indptr[gene + 1]]
        for first in range(0, TILE, STRIP):  # not `row_product`: with so few edges per gene, its call costs too much
            strip_product(weights, predictors, values, first, total)
        for cell in range(len(total)):
            old, new = values[gene, cell], min(max(total[cell], -limit), limit)
            new = new if unknown[gene, cell] & moving[cell] else old
            values[gene, cell] = new
            change[cell] = max(change[cell], abs(new - old))
    return change
