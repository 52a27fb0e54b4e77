"""k-means for hundreds of small problems, on which scikit-learn's cost per call would outweigh the work."""

from __future__ import annotations

import numpy as np

from ..._jit import kernel

MAX_ITERATIONS = 50


def k_means(
    points: np.ndarray, k: int, rng: np.random.Generator, n_starts: int, margin: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Labels and centres, for float32 points around the origin.

    A later start replaces an earlier one if the variance that it explains is higher by more than the share `margin`.
    """
    columns = np.ascontiguousarray(points.T)
    best, to_beat = None, -1.0
    for _ in range(n_starts):
        centres = points[rng.choice(len(points), k, replace=False)]
        labels = _lloyd(points, columns, centres)
        explained = np.bincount(labels, minlength=k) @ (centres**2).sum(axis=1)
        if explained > to_beat:
            best, to_beat = (labels, centres), explained * (1 + margin)
    assert best is not None
    return best


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return _nearest(np.ascontiguousarray(points.T), centres)


@kernel
def _lloyd(points: np.ndarray, columns: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Move `centres` until no point changes sides, and return the labels."""
    labels = np.full(len(points), -1, np.int32)
    sums, sizes = np.zeros(centres.shape), np.zeros(len(centres))
    for _ in range(MAX_ITERATIONS):
        updated = _nearest(columns, centres)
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
def _nearest(columns: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Takes axes × points, so that the inner loops run along the points and are vectorised."""
    n_points = columns.shape[1]
    labels = np.zeros(n_points, np.int32)
    least, distances = np.full(n_points, np.inf, np.float32), np.empty(n_points, np.float32)
    for cluster in range(len(centres)):
        distances[:] = 0
        for axis in range(len(columns)):
            along, centre = columns[axis], centres[cluster, axis]
            for point in range(n_points):
                distances[point] += (along[point] - centre) * (along[point] - centre)
        for point in range(n_points):
            labels[point] = cluster if distances[point] < least[point] else labels[point]
            least[point] = min(least[point], distances[point])
    return labels
