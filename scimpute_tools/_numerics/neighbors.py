"""Exact nearest neighbours, and the graph that they make."""

import math

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .products import product, widened
from .sparse import csr_of
from .workers import Workers, slices

_CACHED_DISTANCES = 2**17


def nearest(
    points: np.ndarray, reference: np.ndarray, k: int, own: np.ndarray | None = None, workers: Workers | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Points × `k`: the closest rows of `reference`, in order, and the squared distances less the point's own square.

    `own` is each point's row in `reference`, or -1, and is skipped. Of equally close rows, the first comes first.
    """
    found, distances = np.empty((len(points), k), np.int32), np.empty((len(points), k), np.float32)
    table, squares = widened(-2 * reference.T), (reference**2).sum(axis=1).astype(np.float32)
    skipped = np.full(len(points), -1) if own is None else own.astype(np.int64)
    # The k-th smallest of the buckets' minima bounds the search, and few buckets reach under that bound.
    n_buckets = min(len(reference), max(2 * k, 32 * math.ceil(math.sqrt(k * len(reference)) / 32)))

    def search(cells: slice) -> None:
        for part in slices(cells.stop - cells.start, max(32, _CACHED_DISTANCES // len(reference))):
            block = product(points[cells][part], table)
            minima = _bucket_minima(block, squares, skipped[cells][part], n_buckets)
            bounds = np.partition(minima, k - 1, axis=1)[:, k - 1].copy()
            keys = np.sort(_keys_within(block, len(reference), minima, bounds), axis=1)
            found[cells][part] = closest = keys[:, :k].astype(np.int32)
            distances[cells][part] = block[np.arange(len(block))[:, None], closest]

    parts = slices(len(points) if k else 0, 1024)
    list(map(search, parts) if workers is None else workers.stream(search, parts))
    return found, distances


@kernel
def _bucket_minima(products: np.ndarray, squares: np.ndarray, own: np.ndarray, n_buckets: int) -> np.ndarray:
    """Turns `products` into distances. A column's bucket is its number modulo `n_buckets`."""
    minima = np.empty((len(products), n_buckets), np.float32)
    for point in range(len(products)):
        row, least = products[point], minima[point]
        if own[point] >= 0:
            row[own[point]] = np.inf
        for bucket in range(n_buckets):
            least[bucket] = np.inf
        for first in range(0, len(squares), n_buckets):
            start = np.uint64(first)
            for bucket in range(np.uint64(min(n_buckets, len(squares) - first))):
                distance = row[start + bucket] + squares[start + bucket]
                row[start + bucket], least[bucket] = distance, min(least[bucket], distance)
    return minima


@kernel
def _keys_within(distances: np.ndarray, n_columns: int, minima: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The columns within each row's bound, as integers that sort by distance and have the column in their low half."""
    keys, counts = np.empty((len(bounds), n_columns + 1), np.int64), np.empty(len(bounds), np.int64)
    bits, buckets, widest = distances.view(np.int32), np.empty(minima.shape[1] + 1, np.int64), 0
    for point in range(len(bounds)):
        bound, count, n_reached = bounds[point], 0, 0
        for bucket in range(minima.shape[1]):  # written first and kept by advancing, which saves a branch
            buckets[n_reached] = bucket
            n_reached += 0 if minima[point, bucket] > bound else 1
        for first in range(0, n_columns, minima.shape[1]):
            for at in range(n_reached):
                column = first + buckets[at]
                if column < n_columns:
                    order = np.int64(bits[point, column])
                    keys[point, count] = (order ^ (order >> 31 & 0x7FFFFFFF)) << 32 | column
                    count += 0 if distances[point, column] > bound else 1
        counts[point], widest = count, max(widest, count)
    for point in range(len(bounds)):
        for at in range(counts[point], widest):
            keys[point, at] = np.iinfo(np.int64).max
    return keys[:, :widest]


def neighbor_graph(neighbors: np.ndarray, n_columns: int, weights: np.ndarray | None = None) -> sp.csr_matrix:
    """One row for each of `neighbors`, with its `weights` or ones. A product with it sums the neighbours' rows."""
    data = np.ones(neighbors.size, np.float32) if weights is None else weights.flatten()
    offsets = np.arange(len(neighbors) + 1) * neighbors.shape[1]
    return csr_of(data, neighbors.flatten(), offsets, (len(neighbors), n_columns))
