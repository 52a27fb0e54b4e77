"""k-means, compiled, since scISR and DrImpute solve hundreds of small problems."""

import numpy as np

from .._jit import kernel

MAX_ROUNDS = 50
_TILE = 512  # points that stay in the cache while all centres pass


def kmeans(
    points: np.ndarray, k: int, rng: np.random.Generator, n_starts: int, margin: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Labels and centres, from the best of `n_starts` runs of Lloyd's algorithm. A cluster may be empty.

    A later run replaces an earlier one if the squares that it explains are higher by more than the share `margin`.
    """
    points = np.ascontiguousarray(points, np.float32)
    columns = np.ascontiguousarray(points.T)
    best, to_beat = None, -1.0
    for _ in range(n_starts):
        centres = points[rng.choice(len(points), k, replace=False)]
        labels = _lloyd(points, columns, centres, MAX_ROUNDS)
        explained = np.bincount(labels, minlength=k) @ (centres**2).sum(axis=1)
        if explained > to_beat:
            best, to_beat = (labels, centres), explained * (1 + margin)
    assert best is not None
    return best


def refined_centres(points: np.ndarray, centres: np.ndarray, n_rounds: int) -> np.ndarray:
    """The centres after some rounds, without those that are left empty."""
    points, centres = np.ascontiguousarray(points, np.float32), centres.astype(np.float32, order="C")
    return centres[np.unique(_lloyd(points, np.ascontiguousarray(points.T), centres, n_rounds))]


def nearest_centre(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Each point's cluster."""
    return _assign(np.ascontiguousarray(points.T, np.float32), np.ascontiguousarray(centres, np.float32))


@kernel
def _lloyd(points: np.ndarray, columns: np.ndarray, centres: np.ndarray, n_rounds: int) -> np.ndarray:
    """Move `centres` until no point changes sides, and return the labels."""
    labels = np.full(len(points), -1, np.int32)
    sums, sizes = np.zeros(centres.shape), np.zeros(len(centres))
    for _ in range(n_rounds):
        updated = _assign(columns, centres)
        settled = True
        for point in range(len(points)):
            old, new = labels[point], updated[point]
            if old == new:
                continue
            settled = False
            for cluster, sign in ((new, 1.0), (old, -1.0)):
                if cluster >= 0:
                    sizes[cluster] += sign
                    for axis in range(points.shape[1]):
                        sums[cluster, axis] += sign * points[point, axis]
        labels = updated
        if settled:
            break
        for cluster in range(len(centres)):
            if sizes[cluster] > 0:
                for axis in range(points.shape[1]):
                    centres[cluster, axis] = sums[cluster, axis] / sizes[cluster]
    return labels


@kernel
def _assign(columns: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Takes axes × points, so that the inner loops run along the points and are vectorised."""
    n_axes, n_points = columns.shape
    labels = np.empty(n_points, np.int32)
    least, distances = np.empty(_TILE, np.float32), np.empty(_TILE, np.float32)
    for first in range(0, n_points, _TILE):
        start, size = np.uint64(first), np.uint64(min(_TILE, n_points - first))
        for point in range(size):
            labels[start + point], least[point], distances[point] = 0, np.inf, 0
        for cluster in range(len(centres)):
            for axis in range(0, n_axes - 3, 4):  # four at a time, to spare loads and stores of the sums
                a, b = centres[cluster, axis], centres[cluster, axis + 1]
                c, d = centres[cluster, axis + 2], centres[cluster, axis + 3]
                for point in range(size):
                    at = start + point
                    w, x = columns[axis, at] - a, columns[axis + 1, at] - b
                    y, z = columns[axis + 2, at] - c, columns[axis + 3, at] - d
                    distances[point] += w * w + x * x + y * y + z * z
            for axis in range(n_axes - n_axes % 4, n_axes):
                a = centres[cluster, axis]
                for point in range(size):
                    w = columns[axis, start + point] - a
                    distances[point] += w * w
            for point in range(size):
                labels[start + point] = cluster if distances[point] < least[point] else labels[start + point]
                least[point], distances[point] = min(least[point], distances[point]), 0
    return labels


def hartigan_kmeans(points: np.ndarray, k: int, n_starts: int, rng: np.random.Generator) -> np.ndarray:
    """Each point's cluster in the best of `n_starts` runs from random points. No cluster is empty.

    Hartigan's transfers are R's algorithm. In DrImpute's many noisy dimensions, Lloyd's stops early at other clusters.
    """
    points = np.ascontiguousarray(points, np.float32)
    best, least = np.zeros(len(points), np.int32), np.inf
    for _ in range(n_starts):
        seeds = rng.choice(len(points), k, replace=False)
        labels = ((points[seeds] ** 2).sum(axis=1) / 2 - points @ points[seeds].T).argmin(axis=1).astype(np.int32)
        labels[seeds] = np.arange(k)
        if (scatter := _transfer(points, labels, k)) < least:
            best, least = labels, scatter
    return best


@kernel
def _transfer(points: np.ndarray, labels: np.ndarray, k: int) -> float:
    """Move single points while that lowers the within-cluster sum of squares, and return the sum."""
    n, n_dims = points.shape
    centres, sizes = np.zeros((k, n_dims), np.float32), np.zeros(k, np.float32)
    for point in range(n):
        _shift(centres, sizes, labels[point], points, point, 1.0)
    changed = np.zeros(k, np.int64)  # the step at which each cluster last changed
    last_move = 0
    for step in range(MAX_ROUNDS * n):
        if step - last_move > n:
            break
        point = step % n
        source = target = labels[point]
        if sizes[source] == 1:
            continue
        cost = _distance(points, point, centres, source) * sizes[source] / (sizes[source] - 1)
        for other in range(k):
            # If neither cluster has changed since this point's last turn, the answer is still no.
            if other != source and max(changed[source], changed[other]) >= step - n:
                added = _distance(points, point, centres, other) * sizes[other] / (sizes[other] + 1)
                if added < cost:
                    cost, target = added, other
        if target != source:
            _shift(centres, sizes, source, points, point, -1.0)
            _shift(centres, sizes, target, points, point, 1.0)
            labels[point] = target
            changed[source] = changed[target] = last_move = step
    scatter = np.float64(0)
    for point in range(n):
        scatter += _distance(points, point, centres, labels[point])
    return scatter


@kernel
def _distance(points: np.ndarray, point: int, centres: np.ndarray, cluster: int) -> np.float32:
    total = np.float32(0)
    for dim in range(points.shape[1]):
        gap = points[point, dim] - centres[cluster, dim]
        total += gap * gap
    return total


@kernel
def _shift(centres: np.ndarray, sizes: np.ndarray, cluster: int, points: np.ndarray, point: int, sign: float) -> None:
    sizes[cluster] += sign
    share = np.float32(sign / sizes[cluster])
    for dim in range(points.shape[1]):
        centres[cluster, dim] += share * (points[point, dim] - centres[cluster, dim])
