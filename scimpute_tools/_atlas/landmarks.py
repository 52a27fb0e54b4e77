"""Landmarks: points spread over a map, through which cells pool their counts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.products import product
from .._engine.sparse import averaging
from .._jit import kernel


@dataclass(frozen=True)
class Landmarks:
    centres: np.ndarray  # landmarks × components

    def memberships(self, points: np.ndarray, widths: tuple[int, ...]) -> list[sp.csr_matrix]:
        """For each width, cells × landmarks: a cell's shares in that many nearest landmarks, which sum to one.

        Shares fall with the squared distance, to zero at the next landmark. So a cell of a rare type, which has few
        landmarks near it, gives little to the far ones.
        """
        distances = product(points, -2 * self.centres.T) + (self.centres**2).sum(axis=1)
        ordered = np.sort(distances, axis=1)
        matrices = []
        for width in widths:
            limits = ordered[:, min(width, len(self.centres) - 1)].copy()
            matrices.append(sp.csr_matrix(_shares(distances, limits, width), shape=distances.shape))
        return matrices


def fit_landmarks(points: np.ndarray, rng: np.random.Generator) -> Landmarks:
    """A few rounds of k-means. Starts are drawn in proportion to the squared distance, so that rare types get some."""
    count = min(len(points) // 2, max(256, len(points) // 25))
    lengths = (points**2).sum(axis=1)
    centres = points[rng.choice(len(points), 1 + count // 8, replace=False)]
    nearest, newest = np.full(len(points), np.inf), centres
    while len(centres) < count:
        nearest = np.minimum(nearest, lengths + _distances(points, newest).min(axis=1))
        # An exponential race draws without replacement, and copes with distances of zero.
        newest = points[np.argsort(-nearest / rng.exponential(size=len(points)))[: 1 + count // 8]]
        centres = np.vstack([centres, newest])[:count]
    for _ in range(3):
        _, owner = np.unique(_distances(points, centres).argmin(axis=1), return_inverse=True)
        centres = product(averaging(owner), points)
    return Landmarks(centres)


def _distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Squared distances, less each point's own squared length."""
    distances = points @ (-2 * centres.T)
    distances += (centres**2).sum(axis=1)
    return distances


@kernel
def _shares(distances: np.ndarray, limits: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    room = len(distances) * width + 1
    data, indices, indptr = np.empty(room, np.float32), np.empty(room, np.int32), np.zeros(len(limits) + 1, np.int32)
    end = 0
    for cell in range(len(distances)):
        start = end
        for landmark in range(distances.shape[1]):
            data[end], indices[end] = limits[cell] - distances[cell, landmark], landmark
            end += distances[cell, landmark] < limits[cell]
        if end == start:  # a tie, or a single landmark
            data[end], indices[end] = 1, distances[cell].argmin()
            end += 1
        total = 0.0
        for entry in range(start, end):
            total += data[entry]
        for entry in range(start, end):
            data[entry] /= total
        indptr[cell + 1] = end
    return data[:end], indices[:end], indptr
