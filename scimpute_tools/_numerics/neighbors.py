"""Borrowing from the sampled cells: finding them, and adding them up."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .workers import slices


def nearest(points: np.ndarray, donors: np.ndarray, k: int, own: np.ndarray | None = None) -> np.ndarray:
    """Points × `k`: the closest donors, in order. `own` is each point's place among them, or -1, and is skipped."""
    found = np.empty((len(points), k), np.int32)
    donors = donors.astype(np.float64)
    half_norms = (donors**2).sum(axis=1) / 2
    own = np.full(len(points), -1) if own is None else own
    for part in slices(len(points) if k else 0, 128):
        _smallest(points[part] @ donors.T, half_norms, own[part].astype(np.int64), found[part])
    return found


@kernel
def _smallest(products: np.ndarray, half_norms: np.ndarray, own: np.ndarray, found: np.ndarray) -> None:
    """Select with a heap that has the farthest on top, and then sort by emptying it."""
    k = found.shape[1]
    distances = np.empty(k)
    for point in range(len(found)):
        heap = found[point]
        distances[:] = np.inf
        for donor in range(len(half_norms)):
            distance = half_norms[donor] - products[point, donor]
            if distance < distances[0] and donor != own[point]:
                _replace_top(distances, heap, k, distance, donor)
        for size in range(k - 1, 0, -1):
            farthest = heap[0]
            _replace_top(distances, heap, size, distances[size], int(heap[size]))
            heap[size] = farthest


@kernel
def _replace_top(distances: np.ndarray, heap: np.ndarray, size: int, distance: float, donor: int) -> None:
    at = 0
    while 2 * at + 1 < size:
        left = 2 * at + 1
        child = left + int(distances[min(left + 1, size - 1)] > distances[left])
        if distances[child] <= distance:
            break
        distances[at], heap[at] = distances[child], heap[child]
        at = child
    distances[at], heap[at] = distance, donor


def weighted_sums(values: sp.csr_matrix, donors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Dense: for each row of `donors`, the sum of those rows of `values` times the `weights`."""
    sums = np.zeros((len(donors), values.shape[1]), np.float32)
    _add_rows(values.data, values.indices, values.indptr, donors, weights, sums)
    return sums


@kernel
def _add_rows(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, donors: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    for cell in range(len(donors)):
        row = sums[cell]
        for place in range(donors.shape[1]):
            donor, weight = donors[cell, place], weights[cell, place]
            if weight != 0:
                for entry in range(indptr[donor], indptr[donor + 1]):
                    row[indices[entry]] += weight * data[entry]
