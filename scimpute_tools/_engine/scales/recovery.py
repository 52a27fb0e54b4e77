"""Reading one cell's values as a ladder: the value of one count, of two, of three.

However a cell was normalised, its distinct values are whole multiples of one unit once the right transform is undone.
A transform is a number here: `LINEAR`, `ROOT`, or the natural logarithm of a logarithm's base.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._jit import kernel
from ..._numerics.sparse import with_data

LINEAR, ROOT = 0.0, -1.0
MAX_LOG = 40.0  # no logged expression value is larger, in any usual base

# What a cell says of a transform.
SURE = 0  # its two lowest values are one count and two, and the others are whole
SILENT = 1  # it fits, as it might by chance
LOOSE = 2  # it has no ladder: TPM, or counts that were corrected gene by gene
BENT = 3  # it has the ties of counts, at distances that no known transform explains
RIVAL = 4  # it has a ladder under another transform

PEAK_WIDTH = 1.5  # values within this ratio of each other may all be one molecule
PEAKED = 0.28  # that many are 35-70% of corrected UMI counts, and under 20% of TPM
NARROW = 4.0  # the upper quartile over the lower, of corrected UMI counts at most; TPM spread far wider
FEW = 5  # counts; most non-zeros of UMI data are no higher, and most of reads are

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing
_FLOAT32 = 4e-7
_SLACK = 2e-3  # for rounding that later steps have hidden


class Ladders(NamedTuple):
    """Per cell."""

    state: np.ndarray
    unit: np.ndarray  # the unlogged value of one count; of a cell without a ladder, its commonest low value
    total: np.ndarray  # unlogged
    ones: np.ndarray  # the share of its non-zeros that are one count
    few: np.ndarray  # and that are at most `FEW`
    exact: np.ndarray  # the unit is as precise as float32
    skewed: np.ndarray  # it has a peak of single molecules, but none of pairs at twice that
    coarse: np.ndarray  # the number of its distinct values, if they were rounded to one decimal or less


def examine(given: sp.csr_matrix, transform: float, rivals: tuple[float, ...] = ()) -> Ladders:
    found = np.zeros((len(Ladders._fields), given.shape[0]))
    _examine(given.data.astype(np.float64), given.indptr, transform, np.array(rivals, np.float64), found)
    return Ladders(*found)


def recover(given: sp.csr_matrix, transform: float, umi: bool) -> tuple[sp.csr_matrix, np.ndarray]:
    """The counts, and each cell's unit. They are whole in the cells that have a ladder."""
    counts, unit = np.empty(given.nnz, np.float32), np.ones(given.shape[0])
    _recover(given.data.astype(np.float64), given.indptr, transform, umi, counts, unit)
    return with_data(given, counts), unit


@kernel
def _examine(data: np.ndarray, indptr: np.ndarray, transform: float, rivals: np.ndarray, found: np.ndarray) -> None:
    for cell in range(len(indptr) - 1):
        values = data[indptr[cell] : indptr[cell + 1]]
        levels, times, _ = _levels(values)
        linear = _all_undone(levels, transform)
        state, unit, _, exact = _fit(levels, times, linear, transform)
        if state != SURE and _has_rival(levels, times, state, exact, transform, rivals):
            state = RIVAL
        ones, has_floor, skewed = _count(linear, times, 0.0, 1.5 * unit) / len(values), True, False
        if unit == 0:
            unit, ones, has_floor = _peak(linear, times)
            skewed = ones >= PEAKED and _lacks_twos(linear, times, unit)
            has_floor = has_floor or _is_narrow(linear, times)
        few = _count(linear, times, 0.0, (FEW + 0.5) * unit) / len(values) if has_floor else ones
        found[0, cell], found[1, cell], found[2, cell] = state, unit, (linear * times).sum()
        found[3, cell], found[4, cell], found[5, cell], found[6, cell] = ones, few, exact, skewed
        found[7, cell] = len(levels) if not exact and _rounding_step(levels, _FLOAT32) >= 0.1 else 0


@kernel
def _recover(
    data: np.ndarray, indptr: np.ndarray, transform: float, umi: bool, counts: np.ndarray, units: np.ndarray
) -> None:
    for cell in range(len(units)):
        if indptr[cell] == indptr[cell + 1]:
            continue
        levels, times, places = _levels(data[indptr[cell] : indptr[cell + 1]])
        linear = _all_undone(levels, transform)
        unit = _fit(levels, times, linear, transform)[1]
        units[cell] = unit if unit else _peak(linear, times)[0] if umi else linear[0]
        for level in range(len(levels)):
            count = linear[level] / units[cell]
            linear[level] = max(np.rint(count), 1.0) if unit else count
        own = counts[indptr[cell] : indptr[cell + 1]]
        for entry in range(len(own)):
            own[entry] = linear[places[entry]]


@kernel
def _levels(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct values, rising, how often each occurs, and each value's place among them.

    A cell of counts has few, so they are gathered in a hash table, and only they are sorted.
    """
    bits = 4
    while 1 << bits < 2 * len(values):
        bits += 1
    table, keys = np.zeros(1 << bits, np.uint32), values.view(np.uint64)
    found, times = np.empty(len(values) + 1), np.zeros(len(values) + 1, np.uint32)
    places, n_found, shift = np.empty(len(values), np.uint32), 0, np.uint64(64 - bits)
    for entry in range(len(values)):
        slot = (keys[entry] * _GOLDEN) >> shift
        while table[slot] and found[table[slot]] != values[entry]:
            slot = (slot + np.uint64(1)) & np.uint64(len(table) - 1)
        if table[slot] == 0:
            n_found += 1
            table[slot], found[n_found] = n_found, values[entry]
        places[entry] = table[slot]
        times[places[entry]] += 1
    levels, counted, rank = np.empty(n_found), np.empty(n_found), np.empty(n_found + 1, np.uint32)
    for level, first in enumerate(np.argsort(found[1 : n_found + 1])):
        levels[level], counted[level], rank[first + 1] = found[first + 1], times[first + 1], level
    for entry in range(len(values)):
        places[entry] = rank[places[entry]]
    return levels, counted, places


@kernel
def _undone(value: float, transform: float) -> float:
    if transform == LINEAR:
        return value
    return value * value if transform == ROOT else np.expm1(min(value * transform, 200.0))


@kernel
def _all_undone(levels: np.ndarray, transform: float) -> np.ndarray:
    linear = np.empty(len(levels))
    for level in range(len(levels)):
        linear[level] = _undone(levels[level], transform)
    return linear


@kernel
def _fit(levels: np.ndarray, times: np.ndarray, linear: np.ndarray, transform: float) -> tuple[int, float, int, bool]:
    """The state, the unit (0 without a ladder), the number of rungs before the first gap, and whether it is exact."""
    step, n_values = _rounding_step(levels, _FLOAT32), times.sum()
    grain = _rounding_step(linear, 1e-5) if transform > 0 and step != 1 else 0.0
    if step == 1 and transform != LINEAR:
        step = 0.1  # within half a logarithm, anything would fit
    unit, rungs, exact = _best_ladder(levels, times, transform, step, grain)
    # Rounded values are a ladder too. Under a logarithm, that ladder still shows the base.
    is_coarse = step < 1 and 0 < unit < _undone(1.5 * step, transform)
    if n_values >= 25:
        if is_coarse and transform > 0 and times[0] > n_values / 4:
            return BENT, 0.0, 0, False  # ones and twos have fallen together
        if rungs < 2 and (is_coarse or not exact) and times[0] < n_values / 4:
            unit = 0.0
        if unit and times[0] < 0.15 * n_values and _peak(linear, times)[1] >= PEAKED:
            return LOOSE, 0.0, 0, False  # single molecules lie far up this ladder
    if unit == 0:
        return BENT if rungs < 2 and _is_tied(levels, times, step) else LOOSE, 0.0, 0, False
    needed = 3 if not exact and len(levels) > 2 and times[2] >= 5 else 2
    is_sure = rungs >= needed and not is_coarse and (grain == 1 or unit > 1.5 * grain)
    return SURE if is_sure else SILENT, unit, rungs, exact and not is_coarse


@kernel
def _best_ladder(
    levels: np.ndarray, times: np.ndarray, transform: float, step: float, grain: float
) -> tuple[float, int, bool]:
    """Exact if it can be, or else within the rounding: to `step` after the transform, and to `grain` before it."""
    unit, rungs = _climb(levels, times, transform, 1, 0.0, _FLOAT32, 0.0, 0.0)
    if unit and rungs >= min(2, len(levels)):
        return unit, rungs, True
    exact, relative = unit > 0, _relative_error(levels)
    for before in (0.0, grain):
        if unit == 0 or rungs < 2:
            other, other_rungs = _climb(levels, times, transform, 1, step, relative, before, _SLACK)
            if unit == 0 or (other > 0 and other_rungs > rungs):
                unit, rungs, exact = other, other_rungs, False
    if unit or times[0] > 10:
        return unit, rungs, exact
    # In a cell of few genes, or of many reads, the lowest value can be several counts.
    for error, share, slack in ((0.0, _FLOAT32, 0.0), (step, relative, _SLACK)):
        for first in range(2, 7):
            unit = _climb(levels, times, transform, first, error, share, 0.0, slack)[0]
            if unit:
                return unit, 0, slack == 0
    return 0.0, rungs, False


@kernel
def _is_tied(levels: np.ndarray, times: np.ndarray, step: float) -> bool:
    """Whether the two lowest values are crowded as ones and twos are, and not through rounding."""
    if len(levels) < 2 or (step < 1 and levels[0] < 1.5 * step):
        return False
    if times[0] >= max(10, times.sum() / 4):
        return times[1] >= max(3, times[0] / 10)
    return times[0] >= 50 and times[1] >= times[0] / 4 and min(levels[0], levels[1] - levels[0]) > 2.5 * step


@kernel
def _climb(
    levels: np.ndarray,
    times: np.ndarray,
    transform: float,
    first: int,
    step: float,
    relative: float,
    grain: float,
    slack: float,
) -> tuple[float, int]:
    """Narrow the range of the unit from the lowest value, which is `first` counts, upwards.

    Values were rounded to `step` or by `relative`, and the unlogged ones to `grain` or by `slack`.
    """
    least, most, count, rungs = 0.0, np.inf, first - 1.0, 0
    for level in range(len(levels)):
        error = step * 0.501 + levels[level] * relative
        low = max(_undone(levels[level] - error, transform) * (1 - slack - _FLOAT32) - grain / 2, 1e-300)
        high = _undone(levels[level] + error, transform) * (1 + slack + _FLOAT32) + grain / 2
        fewest = max(np.ceil(low / most), count + 1)
        highest = np.floor(high / least) if level else fewest
        if fewest > highest or (level == 1 and fewest > FEW * first and times[0] >= 10 and times[1] >= 3):
            if level == len(levels) - 1 and rungs >= 5:
                break  # the top was clipped
            return 0.0, rungs
        # Below a crowded low rung, none is missing.
        is_next = fewest == count + 1 and fewest <= FEW and times[level] >= 3
        if fewest == highest or is_next:
            least, most = max(least, low / fewest), min(most, high / fewest)
            rungs += fewest == rungs + 1
        count = fewest
    return (least + most) / 2 if slack else _undone(levels[0], transform) / first, rungs


@kernel
def _rounding_step(levels: np.ndarray, tolerance: float) -> float:
    """The decimal or binary fraction to which the values were rounded, or else 0."""
    for factor in (1.0, 2.0, 4.0, 8.0, 10.0, 16.0, 32.0, 64.0, 100.0, 1000.0, 10000.0):
        fits = levels[0] * factor * tolerance < 0.05
        for level in levels:
            if not fits:
                break
            fits = abs(level * factor - np.rint(level * factor)) <= tolerance * level * factor
        if fits:
            return 1 / factor
    return 0.0


@kernel
def _relative_error(levels: np.ndarray) -> float:
    """Of values that have three or four significant digits, or that went through bfloat16 or float16."""
    for radix, digits in ((10.0, 3.0), (2.0, 8.0), (2.0, 11.0), (10.0, 4.0)):
        fits = True
        for level in levels:
            scaled = level * radix ** (digits - 1 - np.floor(np.log(level) / np.log(radix)))
            fits = abs(scaled - np.rint(scaled)) <= _FLOAT32 * scaled
            if not fits:
                break
        if fits:
            return radix ** (1 - digits) / 2
    return _FLOAT32


@kernel
def _has_rival(
    levels: np.ndarray, times: np.ndarray, state: int, is_exact: bool, transform: float, rivals: np.ndarray
) -> bool:
    """A cell that fits as it is needs crowded rungs elsewhere to count against the transform."""
    if len(levels) < 3 or (state == SILENT and (times[0] < 8 or times[1] < 5)):
        return False
    is_crowded = times[0] >= max(8, times[1], 0.04 * times.sum()) and (state != SILENT or times[1] >= 12)
    for rival in rivals:
        if rival != transform and (rival <= 0 or levels[-1] <= MAX_LOG):
            found, _, rungs, exact = _fit(levels, times, _all_undone(levels, rival), rival)
            if found == SURE and (exact or (rungs >= 3 and is_crowded and not is_exact)):
                return True
    return False


@kernel
def _peak(linear: np.ndarray, times: np.ndarray) -> tuple[float, float, bool]:
    """Where a cell's low values crowd, the share of them there, and whether that is their floor, as ones are."""
    n_values = times.sum()
    inside = summed = below = best = centre = under = 0.0
    end = 0
    for start in range(len(linear)):
        while end < len(linear) and linear[end] < linear[start] * PEAK_WIDTH:
            inside, summed, end = inside + times[end], summed + times[end] * linear[end], end + 1
        # In a deep cell, twos and threes together outnumber the ones, so lower windows are favoured.
        if inside * (n_values - below) > best * (n_values - under):
            best, centre, under = inside, summed / inside, below
        inside, summed, below = inside - times[start], summed - times[start] * linear[start], below + times[start]
    if under < 0.3 * best and best >= max(20, 0.12 * n_values):
        return centre, min(best / n_values / 0.9, 1.0), True
    # The fullest of many windows is too full by chance, and a peak with much below it is not one of single molecules.
    share = max(best / n_values - 0.7 / np.sqrt(n_values), 0.0)
    return centre, share if under < 0.8 * best else min(share, 0.8 * PEAKED), False


@kernel
def _is_narrow(linear: np.ndarray, times: np.ndarray) -> bool:
    below = np.cumsum(times) / times.sum()
    return linear[np.searchsorted(below, 0.75)] < NARROW * linear[np.searchsorted(below, 0.25)]


@kernel
def _count(linear: np.ndarray, times: np.ndarray, low: float, high: float) -> float:
    found = 0.0
    for level in range(len(linear)):
        found += times[level] * (low <= linear[level] < high)
    return found


@kernel
def _lacks_twos(linear: np.ndarray, times: np.ndarray, unit: float) -> bool:
    twos = _count(linear, times, 1.7 * unit, 2.35 * unit)
    beside = max(_count(linear, times, 1.25 * unit, 1.7 * unit), _count(linear, times, 2.35 * unit, 3.25 * unit))
    return beside > max(2.2 * twos, twos + 4 * np.sqrt(twos + beside))
