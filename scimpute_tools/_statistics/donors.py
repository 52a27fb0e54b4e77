"""Means over donors, and how far they may be from those of other such donors."""

from __future__ import annotations

import numpy as np
from scipy import special

TAILS = np.array([0.025, 0.975])
Z = special.ndtri(TAILS[1])
#: A donor with so many cells counts half as much as one with any number. It keeps a stray cell from counting in full.
HALF_WEIGHT_CELLS = 5


def donor_weights(n_cells: np.ndarray) -> np.ndarray:
    """Nearly equal, since more cells of one person do not tell more about the others."""
    return n_cells / (n_cells + HALF_WEIGHT_CELLS)


def widened(variance: np.ndarray, n_donors: np.ndarray | float) -> np.ndarray:
    """The variance that gives the interval of Student's t, if it was itself estimated from so many donors."""
    return variance * (special.stdtrit(np.maximum(n_donors - 1, 1), TAILS[1]) / Z) ** 2
