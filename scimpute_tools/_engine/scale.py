"""What the numbers in a matrix are: counts, normalised or logged, and whether they count molecules."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp
from scipy.optimize import brentq

from .._jit import kernel
from .sparse import per_entry, row_minima, row_sums, with_data

KINDS = ("auto", "counts", "linear", "log")

MAX_LOG = 40.0  # no logged expression value is larger, in any usual base
UMI_ONES = 0.25  # ones are 39-70% of the non-zeros of UMI data, and 4-16% of reads
UMI_MEDIAN = 5  # deep UMI data have fewer ones, but stay far below the median of reads


@dataclass(frozen=True)
class Scale:
    """How the user's values relate to counts."""

    kind: str  # "counts", "linear" or "log"
    umi: bool = False  # the counts are independent molecules
    base: float = np.e  # of the logarithm
    recovered: bool = False  # the values are whole counts times a factor per cell
    target: float | None = None  # the total to which such cells were normalised

    def unlog(self, given: sp.csr_matrix) -> sp.csr_matrix:
        if self.kind != "log":
            return given
        return with_data(given, np.expm1(given.data.astype(np.float64) * np.log(self.base)))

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
            np.expm1(np.minimum(values, 50, out=values), out=values)
        return values


def detect_scale(probe: sp.csr_matrix, kind: str, umi: bool | None, log_note: dict | None) -> Scale:
    """Judge from some non-empty cells. `log_note` is scanpy's `uns["log1p"]`, which counts only where values cannot."""
    noted_base = float((log_note or {}).get("base") or np.e)
    if probe.nnz == 0:
        return Scale("counts" if kind == "auto" else kind, umi=bool(umi), base=noted_base)
    if kind == "log" and probe.data.max() > MAX_LOG:
        raise ValueError(f"scale='log', but the values reach {probe.data.max():g}, too high for logged expression.")
    if kind == "counts" or (kind == "auto" and (probe.data == probe.data.round()).all()):
        scale = Scale("counts")
    else:
        _refuse_mixture(probe, noted_base)
        scale = _with_whole_counts(probe, kind, noted_base) or _by_shape(probe, kind, noted_base, log_note is not None)
    counts, unit = as_counts(probe, scale)
    if scale.recovered and _spread(unit) > 1e-3:
        scale = replace(scale, target=float(np.median(row_sums(counts) * unit)))
    if umi is None:
        whole = scale.recovered or (counts.data == counts.data.round()).all()
        ones = (counts.data.round() == 1).mean()
        umi = ones >= UMI_ONES or (whole and np.median(counts.data) <= UMI_MEDIAN)
    return replace(scale, umi=bool(umi))


def as_counts(given: sp.csr_matrix, scale: Scale) -> tuple[sp.csr_matrix, np.ndarray]:
    """Unlogged values, as whole counts where those can be had back, and what one count is worth in each cell."""
    linear = scale.unlog(given)
    if not scale.recovered:
        return with_data(linear, linear.data.astype(np.float32, copy=False)), np.ones(given.shape[0])
    unit, whole = _find_units(linear.data.astype(np.float64, copy=False), linear.indptr)
    counts = linear.data / per_entry(linear, unit)
    counts = np.where(per_entry(linear, whole), counts.round(), counts)
    return with_data(linear, counts.astype(np.float32)), unit


def _refuse_mixture(probe: sp.csr_matrix, noted_base: float) -> None:
    """Counts joined to logged data would be read as neither."""
    fractional = row_sums(with_data(probe, probe.data % 1)) > 0
    if 0.05 < fractional.mean() < 0.95:
        scale = _with_whole_counts(probe[fractional], "auto", noted_base)
        # In base 2, a logged cell can be whole by chance, but not with many distinct values.
        if scale is not None and scale.kind == "log" and len(np.unique(probe[~fractional].data)) > 3:
            raise ValueError("Some cells hold counts and others logarithms. Bring these different scales to one first.")


def _with_whole_counts(probe: sp.csr_matrix, kind: str, noted_base: float) -> Scale | None:
    """The scale under which nearly every cell is whole counts times one factor, if there is one."""
    candidates = [] if kind == "log" else [Scale("linear", recovered=True)]
    if kind != "linear" and probe.data.max() <= MAX_LOG:
        bases = [noted_base, np.e, 2.0, 10.0, *_implied_base(probe)]
        candidates += [Scale("log", base=base, recovered=True) for base in bases]
    # A cell with one distinct value fits any scale, and so says nothing.
    telling = probe[np.flatnonzero(probe.max(axis=1).toarray().ravel() > row_minima(probe))]
    for scale in candidates if telling.shape[0] else []:
        linear = scale.unlog(telling)
        _, whole = _find_units(linear.data.astype(np.float64), linear.indptr)
        if whole.mean() >= 0.9:
            return scale
    return None


def _implied_base(probe: sp.csr_matrix) -> list[float]:
    """The base in which a typical cell's two smallest values are one molecule and two."""

    def excess(log_base: float, one: float, two: float) -> float:
        return np.expm1(two * log_base) / np.expm1(one * log_base) - 2

    found = []
    for cell in range(min(probe.shape[0], 51)):
        pair = tuple(np.unique(probe[cell].data).astype(np.float64)[:2])
        if len(pair) == 2 and excess(0.05, *pair) < 0 < excess(7.0, *pair):
            found.append(brentq(excess, 0.05, 7.0, args=pair))
    return [float(np.exp(np.median(found)))] if found else []


def _by_shape(probe: sp.csr_matrix, kind: str, noted_base: float, noted: bool) -> Scale:
    """For values that hide no whole counts: TPM, FPKM, expected counts, and their logarithms."""
    largest, typical = probe.data.max(), np.median(probe.data)
    if kind == "linear" or (kind == "auto" and (largest > MAX_LOG or _spread(row_sums(probe)) < 1e-3)):
        return Scale("linear")
    logs = [Scale("log", base=base) for base in (noted_base, np.e, 2.0, 10.0)]
    spreads = [_spread(row_sums(scale.unlog(probe))) for scale in logs]
    if min(spreads) < 0.02:  # in this base, every cell has the same total
        return logs[int(np.argmin(spreads))]
    # Unlogged expression has a long upper tail. Misread as a logarithm, its totals would differ absurdly.
    short_tail = typical >= 3 and largest <= 6 * typical
    if kind == "log" or short_tail or (noted and spreads[0] < 1.5):
        return Scale("log", base=noted_base if noted or largest < 20 else 2.0)
    if largest > 20 and largest > 10 * typical:
        return Scale("linear")
    raise ValueError(
        f"Cannot tell whether these values (fractional, at most {largest:.3g}) are logged. "
        "Pass scale='log', scale='linear' or scale='counts'."
    )


def _spread(positive: np.ndarray) -> float:
    """Relative variation, leaving out the extremes."""
    low, high = np.quantile(np.log(positive), [0.1, 0.9])
    return float(high - low) / 2.56


@kernel
def _find_units(data: np.ndarray, indptr: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Per cell, the value of one count, and whether all its values are whole multiples of that.

    It is nearly always the cell's smallest value. After a gene subset, that value can be a few counts.
    """
    unit = np.ones(len(indptr) - 1)
    whole = np.zeros(len(indptr) - 1, np.bool_)
    for cell in range(len(unit)):
        smallest = np.inf
        for entry in range(indptr[cell], indptr[cell + 1]):
            smallest = min(smallest, data[entry])
        if smallest == np.inf:
            continue
        unit[cell] = smallest
        for molecules in range(1, 7):
            misfits = 0
            for entry in range(indptr[cell], indptr[cell + 1]):
                count = data[entry] * molecules / smallest
                # Room for logarithms that were saved with three decimals, and for float32 in very large counts.
                misfits += abs(count - np.rint(count)) > min(0.01 + 2e-3 * count, 0.25) + 2e-5 * count
            if misfits == 0:
                unit[cell], whole[cell] = smallest / molecules, True
                break
    return unit, whole
