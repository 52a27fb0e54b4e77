"""Whether cells were normalised to one total before genes were dropped. If so, that still tells their depths."""

from __future__ import annotations

import numpy as np

from .ladder import Ladders
from .transforms import has_set_totals

_DEEPEST = 200_000  # counts; beyond this, float32 cannot show that a depth is whole


def common_target(cells: Ladders) -> float | None:
    """None where each cell's own counts are the better measure: with all genes, size factors, or several targets."""
    unit, total = cells.unit, cells.total
    if np.ptp(np.log(total)) < 1e-3 or not _could_share_a_target(unit, total):
        return None
    exact = cells.exact > 0
    if exact.mean() > 0.9 and np.median(total / unit) < _DEEPEST / 10:
        # Without single counts, a cell's unit may be a multiple of the true one.
        telling = exact & (cells.ones * total / unit >= 3)
        return _whole_depths(unit[telling], total[telling]) if telling.any() else None
    return None if has_set_totals(total, 0.02) else float(np.quantile(total, 0.99))


def _could_share_a_target(unit: np.ndarray, total: np.ndarray) -> bool:
    """Several targets make the units vary more than the counts do, and shift a cell's unit and total alike."""
    units, totals = (np.log(part / np.median(part)) for part in (unit, total))
    shifted = (units * totals > 0) & (np.minimum(abs(units), abs(totals)) > np.log(8))
    return bool(units.std() < (totals - units).std() + 0.25 and not shifted.any())


def _whole_depths(unit: np.ndarray, total: np.ndarray) -> float | None:
    """The least target that gives the cells whole depths, no smaller than the counts that they still hold."""
    distinct = np.unique(unit)[::-1]
    fewest = np.ceil(total.max() / distinct[0] * (1 - 1e-5))
    targets = np.arange(fewest, _DEEPEST) * distinct[0]
    for other in distinct[1:40]:
        targets = targets[_is_whole(targets / other)]
    for target in targets[:5]:
        if np.median(target / unit) < _DEEPEST and _is_whole(target / unit).mean() > 0.99:
            return float(target)
    return None


def _is_whole(depth: np.ndarray) -> np.ndarray:
    return np.abs(depth - depth.round()) < 1e-3 + 1.5e-6 * depth
