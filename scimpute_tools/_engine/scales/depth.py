"""Whether cells were normalised to one total before genes were dropped. If so, that still tells their depths."""

from __future__ import annotations

import numpy as np

from .recovery import SURE, Ladders
from .transforms import has_set_totals

_DEEPEST = 200_000  # counts; beyond this, float32 cannot show that a depth is whole


def common_target(cells: Ladders) -> float | None:
    """None where each cell's own counts are the better measure: with all genes, size factors, or several targets."""
    unit, total = cells.unit, cells.total
    if has_set_totals(total, 3e-3) or not _could_share_a_target(unit, total):
        return None
    exact = cells.exact > 0
    if np.count_nonzero(abs(unit - 1) < 1e-5) > 2 + 0.02 * len(unit):
        return None  # these cells were not normalised at all
    if exact.mean() > 0.9 and np.median(total / unit) < _DEEPEST / 10:
        # Without single counts, a cell's unit may be a multiple of the true one.
        telling = exact & (cells.state == SURE)
        target = _whole_depths(unit[telling], total[telling]) if telling.any() else None
        if target is None or total.max() >= 1.1 * target:
            return None
        unproven = ~exact | (telling & ~_is_whole(target / unit))
        return None if (unproven & _stand_apart(total)).any() else target
    if has_set_totals(total, 0.02) or not _units_follow_counts(unit, total):
        return None
    target = float(np.quantile(total, 0.99))
    return target if total.max() < 3 * target and not _stand_apart(total).any() else None


def _stand_apart(total: np.ndarray) -> np.ndarray:
    """Cells that may have had another target, so that the common one would give them a wrong depth."""
    distance = abs(np.log(total / np.median(total)))
    return distance > max(np.log(1.7), 5 * np.median(distance))


def _units_follow_counts(unit: np.ndarray, total: np.ndarray) -> bool:
    """Under one target, a cell with twice the counts has half the unit. Cells that were not normalised share theirs."""
    depths = -np.log(unit)
    (variance, shared), _ = np.cov(depths, np.log(total / unit))
    ordered, reach = np.sort(depths), max(len(unit) // 6, 1)
    is_bunched = (ordered[reach:] - ordered[:-reach]).min() < 0.15 * np.sqrt(variance)
    return bool(shared > 0.7 * variance and not is_bunched)


def _could_share_a_target(unit: np.ndarray, total: np.ndarray) -> bool:
    """With several targets, units vary more than counts do, or some cells' units and totals are low alike."""
    units, totals = (np.log(part / np.median(part)) for part in (unit, total))
    far = -totals > max(np.log(2), 10 * np.median(abs(totals)))
    shifted = far & (units / np.where(far, totals, 1) > 0.5)
    return bool(units.std() < (totals - units).std() + 0.25 and not shifted.any())


def _whole_depths(unit: np.ndarray, total: np.ndarray) -> float | None:
    """The least target that gives the cells whole depths, no smaller than the counts that they still hold."""
    # The shallowest cells have the most exact depths. Those of few counts may show twos and fours as ones and twos.
    distinct = np.unique(unit[total / unit >= np.median(total / unit) / 2])[::-1]
    fewest = np.ceil(np.quantile(total, 0.99) / distinct[0] * (1 - 1e-5))
    targets = np.arange(fewest, _DEEPEST) * distinct[0]
    misses = np.zeros(len(targets))
    for other in distinct[1:60]:
        misses += ~_is_whole(targets / other)
        targets, misses = targets[misses <= 3], misses[misses <= 3]
    targets = targets[np.argsort(misses, kind="stable")]
    for target in targets[:5]:
        depths = target / unit
        if np.median(depths) < _DEEPEST and _is_whole(depths).mean() > 0.97:
            cells = np.unique(unit + 1j * total, return_index=True)[1]  # copies of a cell are no evidence
            return None if _share_a_divisor(depths[cells].round()) else float(target)
    return None


def _share_a_divisor(depths: np.ndarray) -> bool:
    """A common multiple of two targets gives whole depths too, but those of one sample are all multiples."""
    chance = 1 / np.arange(2, 101)
    found = np.array([(depths % divisor == 0).sum() for divisor in range(2, 101)])
    return bool((found > len(depths) * chance + 5 * np.sqrt(len(depths) * chance * (1 - chance)) + 2).any())


def _is_whole(depth: np.ndarray) -> np.ndarray:
    return np.abs(depth - depth.round()) < 1e-3 + 1.5e-6 * depth
