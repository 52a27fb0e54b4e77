"""Where a gene is off, so that its zeros are true ones."""

from __future__ import annotations

import numpy as np

#: Shares of its level under which a gene is always off, and above which it is always on.
ALWAYS_OFF, ALWAYS_ON = 0.1, 1 / 3
SHARE_OF_NOISE = 0.085


def off_below(sums: np.ndarray, umi: bool) -> np.ndarray:
    """Per gene, the expected value (in a cell of typical depth) under which it is off.

    `sums` holds the sums over the cells of that value, its square and its cube.
    A gene's level is its mean over cells, each weighted by that same value; its peak, weighted by the square. Unlike a
    percentile, these find a marker's level however rare its type. Between the two fixed shares, the Poisson noise at
    the peak decides: the more abundant a gene, the smaller the share of its level that still means something.
    """
    level, peak = sums[1] / sums[0], sums[2] / sums[1]
    limit = np.clip(SHARE_OF_NOISE * np.sqrt(peak), ALWAYS_OFF * level, ALWAYS_ON * level) if umi else ALWAYS_ON * level
    return limit.astype(np.float32)
