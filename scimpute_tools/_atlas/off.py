"""Where a gene is off, so that its zeros are true ones."""

from __future__ import annotations

import numpy as np

SHARE_OF_LEVEL = 0.35
SHARE_OF_NOISE = 0.085


def power_sums(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Per column, the weighted sums of the first three powers. Those of several blocks can be added."""
    squares = values * values
    return np.array([weights @ values, weights @ squares, weights @ (squares * values)], np.float64)


def off_below(sums: np.ndarray, umi: bool) -> np.ndarray:
    """Per gene, the expected value (in a cell of typical depth) under which it is off, from its `power_sums`.

    Its level is its mean over cells, each weighted by that same value; its peak, weighted by the square. Unlike a
    percentile, these find a marker's level however rare its type. An abundant gene must also be scarce against the
    Poisson noise at its peak, since a fraction of a high level is not yet off.
    """
    level, peak = sums[1] / sums[0], sums[2] / sums[1]
    relative = SHARE_OF_LEVEL * level
    return (np.minimum(relative, SHARE_OF_NOISE * np.sqrt(peak)) if umi else relative).astype(np.float32)
