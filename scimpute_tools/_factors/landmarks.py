"""Landmarks: a few hundred points spread over a map, which stand in for lists of neighbours."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.products import product
from .._numerics.sparse import averaging
from .._numerics.workers import Workers, slices


def fit_landmarks(points: np.ndarray, count: int, rng: np.random.Generator, workers: Workers) -> np.ndarray:
    """A few rounds of k-means. Starts are drawn in proportion to the squared distance, so that rare types get some."""
    lengths = (points**2).sum(axis=1)
    centres = points[rng.choice(len(points), 1 + count // 4, replace=False)]
    gaps, newest = np.full(len(points), np.inf), centres
    while len(centres) < count:
        gaps = np.minimum(gaps, lengths + (-2 * newest @ points.T + (newest**2).sum(axis=1)[:, None]).min(axis=0))
        # An exponential race draws without replacement, and copes with distances of zero.
        race = -gaps / rng.exponential(size=len(points))
        newest = points[np.argpartition(race, count // 8)[: 1 + count // 8]]
        centres = np.vstack([centres, newest])[:count]
    for _ in range(3):
        owner = np.unique(nearest_landmark(points, centres, workers), return_inverse=True)[1]
        centres = product(averaging(owner), points)
    return centres


def nearest_landmark(points: np.ndarray, centres: np.ndarray, workers: Workers) -> np.ndarray:
    table, lengths = -2 * centres.T, (centres**2).sum(axis=1)

    def nearest(part: slice) -> np.ndarray:
        distances = points[part] @ table
        distances += lengths
        return distances.argmin(axis=1)

    return np.concatenate(workers.map(nearest, slices(len(points), 1024)))


def landmark_shares(points: np.ndarray, centres: np.ndarray, width: int) -> sp.csr_matrix:
    """Cells × landmarks: a cell's shares in its `width` nearest landmarks, nearest first, which sum to one.

    Shares fall with the squared distance, to zero at the next landmark. So a cell of a rare type, which has few
    landmarks near it, gives little to the far ones.
    """
    distances = product(points, -2 * centres.T)
    distances += (centres**2).sum(axis=1)
    width = max(1, min(width, len(centres) - 1))
    shares, indices = np.empty((len(points), width), np.float32), np.empty((len(points), width), np.int32)
    limits = np.partition(distances, min(width, len(centres) - 1), axis=1)[:, min(width, len(centres) - 1)].copy()
    _shares(distances, limits, shares, indices)
    offsets = np.arange(len(points) + 1, dtype=np.int32) * width
    return sp.csr_matrix((shares.ravel(), indices.ravel(), offsets), shape=distances.shape)


@kernel
def _shares(distances: np.ndarray, limits: np.ndarray, shares: np.ndarray, indices: np.ndarray) -> None:
    width = shares.shape[1]
    for cell in range(len(distances)):
        own, landmarks, limit = shares[cell], indices[cell], limits[cell]
        count, total = 0, 0.0
        for landmark in range(distances.shape[1]):
            if distances[cell, landmark] <= limit:
                share = limit - distances[cell, landmark] + np.float32(1e-20)  # so that ties share equally
                at = min(count, width)
                while at > 0 and own[at - 1] < share:
                    if at < width:
                        own[at], landmarks[at] = own[at - 1], landmarks[at - 1]
                    at -= 1
                if at < width:
                    own[at], landmarks[at] = share, landmark
                count += 1
        for at in range(width):
            total += own[at]
        for at in range(width):
            own[at] /= total
