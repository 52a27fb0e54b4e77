"""Landmarks: a few hundred points spread over the cells, which stand in for lists of neighbours."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from .._numerics.kmeans import nearest_centre, refined_centres
from .._numerics.neighbors import nearest, neighbor_graph
from .._numerics.workers import Workers, slices


def fit_landmarks(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """A few rounds of k-means. Starts are drawn in proportion to the squared distance, so that rare types get some."""
    lengths = (points**2).sum(axis=1)
    centres = points[rng.choice(len(points), 1 + count // 4, replace=False)]
    gaps = np.full(len(points), np.inf)
    newest = centres
    while len(centres) < count:
        gaps = np.minimum(gaps, lengths + (-2 * newest @ points.T + (newest**2).sum(axis=1)[:, None]).min(axis=0))
        # An exponential race draws without replacement, and copes with distances of zero.
        race = -gaps / rng.exponential(size=len(points))
        newest = points[np.argpartition(race, count // 8)[: 1 + count // 8]]
        centres = np.vstack([centres, newest])[:count]
    return refined_centres(points, centres, n_rounds=3)


def nearest_landmark(points: np.ndarray, centres: np.ndarray, workers: Workers) -> np.ndarray:
    return np.concatenate(workers.map(lambda part: nearest_centre(points[part], centres), slices(len(points), 1000)))


def evenly(assignment: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A random order of the cells in which the landmarks take turns, and the number of the turn at each place."""
    order = rng.permutation(len(assignment))
    order = order[np.argsort(assignment[order], kind="stable")]
    turn = np.arange(len(order)) - np.searchsorted(assignment[order], assignment[order])
    by_turn = np.argsort(turn, kind="stable")
    return order[by_turn], turn[by_turn]


def landmark_shares(points: np.ndarray, centres: np.ndarray, width: int) -> sp.csr_matrix:
    """Cells × landmarks: a cell's shares in its `width` nearest landmarks, nearest first, which sum to one.

    Shares fall with the squared distance, to zero at the next landmark. So a cell of a rare type, which has few
    landmarks near it, gives little to the far ones.
    """
    width = max(1, min(width, len(centres) - 1))
    landmarks, distances = nearest(points, centres, min(width + 1, len(centres)))
    shares = distances[:, -1:] - distances[:, :width] + np.float32(1e-20)  # so that ties share equally
    return neighbor_graph(landmarks[:, :width], len(centres), shares / shares.sum(axis=1, keepdims=True))
