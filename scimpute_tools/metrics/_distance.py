"""Distance correlation, in memory that is linear in the number of cells."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from .._docs import documented
from .._jit import kernel
from .._numerics.workers import Workers, slices


@documented
def distance_correlation(first: ArrayLike, second: ArrayLike, *, n_jobs: int | None = None) -> float:
    """How alike two embeddings of the same cells are, from 0 to 1, whatever their rotation, position and size.

    It is exact. No cells × cells array is formed, but the time grows with the square of the number of cells.

    Parameters
    ----------
    first, second
        Cells × dimensions, such as two entries of `obsm`. Their numbers of dimensions may differ.
    {n_jobs}
    """
    x, y = _by_dimension(first), _by_dimension(second)
    if (n := x.shape[1]) != y.shape[1]:
        raise ValueError(f"The embeddings must be of the same cells, but have {n} and {y.shape[1]} rows.")
    sums, products = np.zeros((2, n)), np.zeros((2, 2))
    for own_sums, own_products in Workers(n_jobs).stream(
        lambda part: _pair_sums(x, y, part.start, part.stop), slices(n, 512), "Distances"
    ):
        sums += own_sums
        products += own_products
    # The mean product of two doubly centred matrices follows from their own mean product and their row means.
    means = sums / n
    covariance = 2 * products / n**2 - 2 * means @ means.T / n + np.outer(means.mean(axis=1), means.mean(axis=1))
    spread = np.sqrt(covariance[0, 0] * covariance[1, 1])
    return float(np.sqrt(np.clip(covariance[0, 1] / spread, 0, 1))) if spread > 0 else 0.0


def _by_dimension(embedding: ArrayLike) -> np.ndarray:
    points = np.asarray(embedding, np.float64)
    if points.ndim not in (1, 2) or points.size == 0:
        raise ValueError(f"An embedding must be cells × dimensions, not of shape {points.shape}.")
    if not np.isfinite(points).all():
        raise ValueError("An embedding holds NaN or infinity.")
    return np.array(points.reshape(len(points), -1).T, order="C")


@kernel
def _pair_sums(x: np.ndarray, y: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """Over the pairs whose later cell is in this range: each cell's summed distances, and the summed products."""
    sums, products = np.zeros((2, x.shape[1])), np.zeros((2, 2))
    a, b = np.empty(stop), np.empty(stop)
    for cell in range(start, stop):
        _distances_to_earlier(x, cell, a, sums[0])
        _distances_to_earlier(y, cell, b, sums[1])
        aa = ab = bb = 0.0
        for other in range(cell):
            aa, ab, bb = aa + a[other] * a[other], ab + a[other] * b[other], bb + b[other] * b[other]
        products[0, 0] += aa
        products[0, 1] += ab
        products[1, 1] += bb
    products[1, 0] = products[0, 1]
    return sums, products


@kernel
def _distances_to_earlier(points: np.ndarray, cell: int, out: np.ndarray, sums: np.ndarray) -> None:
    out[:cell] = 0
    for values in points:
        own = values[cell]
        for other in range(cell):
            out[other] += (values[other] - own) ** 2
    total = 0.0
    for other in range(cell):
        out[other] = np.sqrt(out[other])
        sums[other] += out[other]
        total += out[other]
    sums[cell] += total
