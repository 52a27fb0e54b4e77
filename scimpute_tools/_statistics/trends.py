"""A gene's running mean along pseudotime, with its interval."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy import special

from .donors import TAILS, donor_weights, widened

N_POINTS = 100
#: Where cells are sparse, a window spans at most this many times the time that it would among evenly spread cells.
MAX_STRETCH = 2


class Trend(NamedTuple):
    time: np.ndarray
    means: np.ndarray  # results × times × genes
    errors: np.ndarray  # 2 × times × genes: from the first result's mean to the limits of its 95% interval


class _Window(NamedTuple):
    """The cells around one time."""

    means: np.ndarray  # results × genes
    cell_variance: np.ndarray  # of the first result's mean, if the cells were independent
    donor_squares: np.ndarray  # the variance between the donors' means
    n_donors: float  # as many of equal weight would give as sure a mean


def running_means(time: np.ndarray, values: np.ndarray, donor: np.ndarray, width: float) -> Trend:
    """From `values`, which are results × cells × genes. Cells of equal time count together."""
    donor = np.unique(donor, return_inverse=True)[1]
    rank = pd.Series(time).rank(pct=True).to_numpy()
    points = np.unique(np.quantile(time, np.linspace(0.005, 0.995, N_POINTS), method="nearest"))
    windows = []
    for point in points:
        # Cells on the two sides of a gap in time are neighbours by rank alone.
        in_time = abs(time - point) / (MAX_STRETCH * np.ptp(time) + 1e-300)
        distance = np.maximum(abs(rank - rank[np.argmax(time == point)]), in_time) / (width / 2.5)
        near = np.flatnonzero(distance < 4)
        windows.append(_window(np.exp(-(distance[near] ** 2) / 2), values[:, near], donor[near]))
    means, cell_variance, donor_squares, n_donors = map(np.array, zip(*windows, strict=True))
    level = means[:, 0]
    variance = np.maximum(cell_variance, _donor_variance(level, donor_squares, n_donors[:, None]))
    return Trend(points, means.swapaxes(0, 1), _gamma_limits(level, variance) - level)


def _window(closeness: np.ndarray, values: np.ndarray, donor: np.ndarray) -> _Window:
    n_cells = np.bincount(donor, closeness)
    weights = donor_weights(n_cells)
    weights /= weights.sum()
    within_donor = closeness / n_cells[donor]
    of_cell = weights[donor] * within_donor
    means = of_cell @ values
    deviations = values[0] - means[0]
    of_donors = sp.csc_matrix((within_donor, donor, np.arange(len(donor) + 1))) @ deviations
    # A donor draws the mean towards itself, so its deviation is too small by a factor that its weight gives.
    variance = (weights**2 / np.maximum(1 - weights, 1e-9)) @ of_donors**2
    n_donors = 1 / (weights @ weights)
    return _Window(means, of_cell**2 @ deviations**2, variance * n_donors, n_donors)


def _donor_variance(level: np.ndarray, squares: np.ndarray, n_donors: np.ndarray) -> np.ndarray:
    """Times × genes: the variance of the mean over donors. It is zero if no two donors meet.

    Donors that have no cells at some time are taken to differ there as they do elsewhere, relative to the level.
    """
    freedom = n_donors - 1
    if freedom.max() < 0.1:
        return np.zeros_like(squares)
    most = max(freedom.max(), 1)
    relative = (freedom * squares).sum(axis=0) / np.maximum((freedom * level**2).sum(axis=0), 1e-30)
    filled_in = (freedom * squares + (most - freedom) * relative * level**2) / most
    return widened(filled_in / n_donors, most + 1)


def _gamma_limits(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The interval of Fay and Feuer for a rate. It reaches further up than down, as a mean of skewed values needs."""
    scale = np.maximum(variance, 1e-30) / np.maximum(mean, 1e-15)
    shape = np.maximum(mean, 1e-15) / scale
    return scale * np.array([special.gammaincinv(shape, TAILS[0]), special.gammaincinv(shape + 1, TAILS[1])])
