"""Where a gene is off, so that its zeros are true ones."""

from __future__ import annotations

import numpy as np

SHARE_OF_LEVEL = 1 / 3
SHARE_OF_NOISE = 0.085


def off_below(sums: np.ndarray, umi: bool) -> np.ndarray:
    """Per gene, the expected value (in a cell of typical depth) under which it is off.

    `sums` holds the sums over the cells of that value, its square and its cube.
    A gene's level is its mean over cells, each weighted by that same value; its peak, weighted by the square. Unlike a
    percentile, these find a marker's level however rare its type. An abundant gene must also be scarce against the
    Poisson noise at its peak, since a fraction of a high level is not yet off.
    """
    level, peak = sums[1] / sums[0], sums[2] / sums[1]
    relative = SHARE_OF_LEVEL * level
    limit = np.minimum(relative, SHARE_OF_NOISE * np.sqrt(peak)) if umi else relative
    return limit.astype(np.float32)
