"""How the numbers in a matrix relate to counts, and how the counts are recovered from them.

However a cell was normalised, its distinct values lie on a lattice, the whole multiples of one unit, once the right
transform is undone. A transform is a number here: `LINEAR`, or the natural logarithm of a logarithm's base.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._jit import kernel
from ..._numerics.sparse import per_entry, with_data

KINDS = ("auto", "counts", "linear", "log")

LINEAR = 0.0
MAX_EXPONENT = 50.0  # so that a value on the wrong scale does not overflow
SURE = 2.5  # evidence, which is -log of the chance that arbitrary values would fit as well
FEW = 5  # counts; most non-zeros of UMI data are no higher, and most of reads are

_MIN_ONES = 0.15  # the least share of ones among the non-zeros of UMI counts
_MAX_MEDIAN = 1e5  # counts; no cell's median is higher, and float32 could not tell whether it is whole
_TINY = float(np.finfo(np.float32).tiny)
_TRACE = 1e-4  # of a cell's median; a value below it is not taken for a read
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing
_FLOAT32, _FLOAT16 = 4e-7, 5e-4  # relative errors
_STEPS = np.unique(np.r_[2.0 ** np.arange(17), 10.0 ** np.arange(5)])  # per unit, of binary and decimal rounding
_SLACK = 2e-3  # for rounding that later steps have hidden


@dataclass(frozen=True)
class Scale:
    """How the user's values relate to counts."""

    kind: str  # "counts", "linear" or "log"
    umi: bool = False  # the counts are independent molecules
    base: float = np.e  # of the logarithm
    recovered: bool = False  # the values are counts times a factor per cell, which is divided out
    estimated: bool = False  # those counts are fractional, so that the factor is an estimate
    total: float | None = None  # if that factor differs between cells: a total to which all can be normalised
    target: float | None = None  # the one total to which cells were normalised, if genes were dropped afterwards

    @property
    def transform(self) -> float:
        return float(np.log(self.base)) if self.kind == "log" else LINEAR

    def unlog(self, given: sp.csr_matrix) -> sp.csr_matrix:
        return undone(given, self.transform) if self.kind == "log" else given

    def apply_log(self, values: np.ndarray) -> np.ndarray:
        """From unlogged float32 values to this scale, in place."""
        if self.kind == "log":
            np.log1p(np.maximum(values, 0, out=values), out=values)
            values /= np.float32(np.log(self.base))
        return values

    def undo_log(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `apply_log`, in place. A method's answer on the wrong scale does not overflow."""
        if self.kind == "log":
            values *= np.float32(np.log(self.base))
            np.expm1(np.minimum(values, MAX_EXPONENT, out=values), out=values)
        return values


def as_counts(given: sp.csr_matrix, scale: Scale) -> tuple[sp.csr_matrix, np.ndarray]:
    """Unlogged values, as counts where those can be recovered, and what one count is worth in each cell."""
    unit = np.ones(given.shape[0])
    if not scale.recovered:
        counts = scale.unlog(given).data.astype(np.float32, copy=False)
        # A trace that float32 cannot hold must not become a stored zero.
        return with_data(given, counts if given.dtype == np.float32 else np.maximum(counts, _TINY)), unit
    counts = np.empty(given.nnz, np.float32)
    _recover(given.data.astype(np.float64), given.indptr, scale.transform, scale.umi, counts, unit)
    return with_data(given, counts), unit


def without_traces(values: sp.csr_matrix) -> sp.csr_matrix:
    """For whatever goes by a cell's smallest values. Cufflinks and other estimators leave some far below one read."""
    floors = np.array(
        [_TRACE * np.median(row) if len(row) else 0 for row in np.split(values.data, values.indptr[1:-1])]
    )
    kept = values.copy()
    kept.data[kept.data < per_entry(kept, floors)] = 0
    kept.eliminate_zeros()
    return kept


class Lattices(NamedTuple):
    """Per cell, how its values fit whole multiples of a unit."""

    evidence: np.ndarray  # for the transform
    fits: np.ndarray  # they lie on a lattice, if only by chance
    exact: np.ndarray  # its unit is as precise as float32
    distorted: np.ndarray  # it has the ties of ones and twos, but not in that ratio
    unit: np.ndarray  # the unlogged value of one count; without a lattice, its commonest low value
    total: np.ndarray  # unlogged
    ones: np.ndarray  # the share of its non-zeros that are one count
    few: np.ndarray  # and that are at most `FEW`


def undone(given: sp.csr_matrix, transform: float) -> sp.csr_matrix:
    data = given.data.astype(np.float64)
    return with_data(given, np.expm1(np.minimum(data * transform, MAX_EXPONENT)) if transform else data)


def examine(given: sp.csr_matrix, transform: float) -> Lattices:
    """No cell may be empty."""
    found = np.zeros((len(Lattices._fields), given.shape[0]))
    _examine(given.data.astype(np.float64), given.indptr, transform, found)
    cells = Lattices(*found)
    # Without zeros, a frequent lowest value is the zero of a transform such as DESeq2's, and no count.
    return cells._replace(distorted=np.where(np.diff(given.indptr) < given.shape[1], cells.distorted, 0))


@kernel
def _examine(data: np.ndarray, indptr: np.ndarray, transform: float, found: np.ndarray) -> None:
    for cell in range(len(indptr) - 1):
        levels, linear, times, _ = _levels(data[indptr[cell] : indptr[cell + 1]], transform)
        unit, evidence, exact = _lattice(levels, linear, times, transform)
        fits = has_floor = unit > 0
        if fits:
            ones = _share_below(linear, times, 1.5 * unit)
        else:
            unit, ones, has_floor = _peak(linear, times)
        few = _share_below(linear, times, (FEW + 0.5) * unit) if has_floor else ones
        distorted = not fits and _is_tied(levels, times) and abs(linear[1] / linear[0] - 2) > 0.02
        found[0, cell] = evidence
        found[1, cell] = fits
        found[2, cell] = exact
        found[3, cell] = distorted
        found[4, cell] = unit
        found[5, cell] = (linear * times).sum()
        found[6, cell] = ones
        found[7, cell] = few


@kernel
def _recover(
    data: np.ndarray, indptr: np.ndarray, transform: float, umi: bool, counts: np.ndarray, units: np.ndarray
) -> None:
    for cell in range(len(units)):
        if indptr[cell] == indptr[cell + 1]:
            continue
        levels, linear, times, places = _levels(data[indptr[cell] : indptr[cell + 1]], transform)
        unit = _lattice(levels, linear, times, transform)[0]
        if unit:
            units[cell] = unit
        elif umi:
            units[cell] = _peak(linear, times)[0]
        else:
            units[cell] = linear[np.searchsorted(linear, _smallest_unit(linear, times))]
        for level in range(len(levels)):
            count = linear[level] / units[cell]
            linear[level] = max(np.rint(count), 1.0) if unit else max(count, _TINY)
        cell_counts = counts[indptr[cell] : indptr[cell + 1]]
        for entry in range(len(cell_counts)):
            cell_counts[entry] = linear[places[entry]]


@kernel
def _levels(values: np.ndarray, transform: float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The distinct values, rising; the same unlogged; how often each occurs; and each value's place among them.

    A cell of counts has few, so they are gathered in a hash table, and only they are sorted.
    """
    bits = 4
    while 1 << bits < 2 * len(values):
        bits += 1
    shift = np.uint64(64 - bits)
    keys = values.view(np.uint64)
    table = np.zeros(1 << bits, np.uint32)  # places in `found`, counted from 1
    found = np.empty(len(values) + 1)
    times = np.zeros(len(values) + 1, np.uint32)
    places = np.empty(len(values), np.uint32)
    n_found = 0
    for entry in range(len(values)):
        slot = (keys[entry] * _GOLDEN) >> shift
        while table[slot] and found[table[slot]] != values[entry]:
            slot = (slot + np.uint64(1)) & np.uint64(len(table) - 1)
        if table[slot] == 0:
            n_found += 1
            table[slot] = n_found
            found[n_found] = values[entry]
        places[entry] = table[slot]
        times[places[entry]] += 1
    levels, linear, counted = np.empty(n_found), np.empty(n_found), np.empty(n_found)
    rank = np.empty(n_found + 1, np.uint32)
    for level, first in enumerate(np.argsort(found[1 : n_found + 1])):
        levels[level] = found[first + 1]
        counted[level] = times[first + 1]
        rank[first + 1] = level
        linear[level] = np.expm1(min(levels[level] * transform, MAX_EXPONENT)) if transform else levels[level]
    for entry in range(len(values)):
        places[entry] = rank[places[entry]]
    return levels, linear, counted, places


@kernel
def _lattice(levels: np.ndarray, linear: np.ndarray, times: np.ndarray, transform: float) -> tuple[float, float, bool]:
    """The unit (0 without a lattice), the evidence for it, and whether it is exact."""
    step = _rounding_step(levels, _FLOAT32)
    grain = _rounding_step(linear, 1e-5) if transform else step  # the rounding before the logarithm
    exact, rough = np.empty(len(levels)), np.empty(len(levels))  # the errors of the unlogged values
    gap = linear[0]
    n_whole = 0
    for level, value in enumerate(levels):
        slope = transform * (1 + linear[level])
        exact[level] = (slope * value + 2 * linear[level]) * _FLOAT32
        rough[level] = slope * (min(step, 0.1) / 2 + value * _FLOAT16) + linear[level] * _SLACK + grain / 2
        gap = min(gap, linear[level] - linear[level - 1]) if level else gap
        if abs(linear[level] - np.rint(linear[level])) < 1e-5 * linear[level] < 0.1:
            n_whole += 1
    # Whole numbers prove the transform, even if they are rounded values, or other genes have fractional counts.
    proof = 2 * SURE if n_whole > max(1, len(levels) / 2) and not (transform and step == 1) else 0.0
    unit, evidence, is_exact = 0.0, -1.0, False
    # The lowest value is mostly one count. If not, the smallest gap is a few counts at most.
    for attempt in range(34):
        first = np.rint(linear[0] / gap * (attempt // 2)) if attempt > 1 else 1.0
        errors = rough if attempt % 2 else exact
        if attempt > 1 and (evidence > SURE or not (first > 1 and first * errors[0] < 0.1 * linear[0])):
            continue
        other, support = _fit_unit(linear, times, errors, first, grain)
        # Many ties are ones, unless the fit is exact.
        if other and support >= max(evidence, 0.0) and (first == 1 or times[0] <= 10 or attempt % 2 == 0):
            is_exact = attempt % 2 == 0
            unit = linear[0] / first if is_exact else other
            evidence = support
        if attempt == 0 and unit and (len(levels) == 1 or evidence > SURE or linear[1] < 2.5 * unit):
            break
    if times[0] < _MIN_ONES * times.sum():
        peak, _, has_floor = _peak(linear, times)
        # A unit that is too fine fits all but the lowest few values, whatever they are, and so those must not prove it.
        is_too_fine = unit < _smallest_unit(linear, times) or (has_floor and peak > 100 * unit)
        if evidence < SURE or is_too_fine:
            return (1.0, proof, True) if grain == 1 and (transform or not has_floor) else (0.0, proof, False)
    # Whole numbers are whole after unlogging too, in the bases 2 and 10.
    return unit, 0.0 if transform and step == 1 else max(evidence, 0.0) + proof, is_exact


@kernel
def _smallest_unit(linear: np.ndarray, times: np.ndarray) -> float:
    """The least that one count can be worth."""
    return linear[np.searchsorted(np.cumsum(times), times.sum() / 2)] / _MAX_MEDIAN


@kernel
def _fit_unit(
    linear: np.ndarray, times: np.ndarray, errors: np.ndarray, first: float, grain: float
) -> tuple[float, float]:
    """Narrow the range of the unit from the lowest value, which is `first` counts, upwards. Also gives the evidence."""
    least = max(linear[0] - errors[0], 1e-300) / first
    most = (linear[0] + errors[0]) / first
    count = first
    evidence = -np.log(first)
    for level in range(1, len(linear)):
        low = linear[level] - errors[level]
        high = linear[level] + errors[level]
        fewest = max(np.ceil(low / most), count + 1)
        highest = np.floor(high / least)
        if fewest > highest:
            return 0.0, 0.0
        evidence -= np.log(min(max(high / least - low / most, grain / most), 1.0))
        # If count k is frequent, assume that k - 1 occurs.
        if fewest == highest or (fewest == count + 1 and fewest <= FEW and times[level] >= 3):
            least = max(least, low / fewest)
            most = min(most, high / fewest)
        count = fewest
    return (least + most) / 2, evidence


@kernel
def _rounding_step(levels: np.ndarray, tolerance: float) -> float:
    """The fraction to which the values were rounded, or else 0."""
    for factor in _STEPS:
        fits = levels[0] * factor * tolerance < 0.05
        for level in levels:
            if not fits:
                break
            fits = abs(level * factor - np.rint(level * factor)) <= tolerance * level * factor
        if fits:
            return 1 / factor
    return 0.0


@kernel
def _is_tied(levels: np.ndarray, times: np.ndarray) -> bool:
    """Whether the two lowest values are as frequent as ones and twos, and not through rounding."""
    if len(levels) < 2 or times[0] < max(8, _MIN_ONES * times.sum()) or times[1] < max(3, times[0] / 10):
        return False
    return levels[1] - levels[0] > 1.5 * _rounding_step(levels, _FLOAT32)


@kernel
def _peak(linear: np.ndarray, times: np.ndarray) -> tuple[float, float, bool]:
    """The mode of a cell's low values, the share of values near it, and whether few lie below it, as with ones."""
    reached = np.cumsum(times) / times.sum()
    end = 0
    below = weight = middle = share = 0.0
    for start in range(len(linear)):
        while end < len(linear) and linear[end] < 1.5 * linear[start]:
            end += 1
        inside = reached[end - 1] - below
        # In a deep cell, twos and threes together outnumber the ones, so lower ranges are favoured.
        if inside * (1 - below) > weight:
            weight = inside * (1 - below)
            middle = below + inside / 2
            share = inside
        below = reached[start]
    peak = linear[np.searchsorted(reached, middle)]
    chance = 0.7 / np.sqrt(times.sum())  # the fullest of many ranges is too full by about this
    has_floor = _share_below(linear, times, peak / 2) + chance < 0.6 * share
    is_narrow = linear[np.searchsorted(reached, 0.75)] < 3 * linear[np.searchsorted(reached, 0.25)]
    return peak, share if has_floor else max(share - chance, 0.0), has_floor or is_narrow


@kernel
def _share_below(linear: np.ndarray, times: np.ndarray, high: float) -> float:
    found = 0.0
    for level in range(len(linear)):
        if linear[level] < high:
            found += times[level]
    return found / times.sum()
