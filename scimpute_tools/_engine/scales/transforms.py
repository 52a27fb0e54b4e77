"""Which transform a sample of cells went through, and whether they hold UMIs or reads.

The rules are tried in turn, and docs/input.md states them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ..._numerics.sparse import column_sums, per_entry, row_maxima, row_minima, row_sums
from .scale import LINEAR, SURE, Lattices, examine, undone

MAX_LOG = 40.0  # no logged expression value is larger, in any usual base
LOG_MILLION = 20.0  # in base 2
LOGS = 1.0, float(np.log(2)), float(np.log(10))
ADVICE = (
    "Pass the counts or their log-normalised values, with layer= if a layer holds them. "
    "If you know what they are, pass scale='log', scale='linear' or scale='counts'."
)

UMI_ONES, _READ_ONES = 0.25, 0.2  # ones are 39-70% of the non-zeros of UMI data, and 4-16% of reads
_MIN_GENES = 100  # detected in a cell, for its share of ones to tell the protocol


@dataclass(frozen=True)
class Hints:
    """What the user and the file say of the values."""

    kind: str = "auto"
    umi: bool | None = None
    noted: float | None = None  # the transform in scanpy's `uns["log1p"]`, which counts only where values cannot


class Verdict(NamedTuple):
    transform: float
    rule: str  # "lattices", "totals", "ratios", "peaks" or "shape"


def infer_transform(probe: sp.csr_matrix, hints: Hints) -> Verdict:
    """Raises `ValueError` for values that are neither expression nor its logarithm."""
    tops = row_maxima(probe)
    may_be_logged = hints.kind == "log" or (hints.kind == "auto" and np.mean(tops > MAX_LOG) < 0.7)
    logs = list(dict.fromkeys([hints.noted or LOGS[0], *LOGS])) if may_be_logged else []
    candidates = logs if hints.kind == "log" else [LINEAR, *logs]
    if (found := _by_lattices(probe, candidates)) is not None:
        return Verdict(found, "lattices")
    if logs and (found := _by_other_base(probe)) is not None:
        return Verdict(found, "lattices")
    if hints.kind == "auto" and (other := _other_transform(probe, candidates)):
        raise ValueError(f"{other} {ADVICE}")
    if logs and (found := _by_totals(probe, candidates)) is not None:
        return Verdict(found, "totals")
    if (found := _by_ratios(probe, logs)) is not None:
        return Verdict(found, "ratios")
    peaked = _by_peaks(probe, candidates) if logs else []
    if peaked and (LINEAR not in peaked or peaked == [LINEAR]):
        return Verdict(peaked[0], "peaks")
    # Unlogged expression has a long tail. Logarithms pass 20 only in bulk data, where their mean is high too.
    limit = min(LOG_MILLION, 10 * np.median(probe.data)) if peaked else np.clip(10 * probe.mean(), LOG_MILLION, MAX_LOG)
    if not logs or (hints.kind == "auto" and np.quantile(tops, 0.98, method="lower") > limit):
        return Verdict(LINEAR, "shape")
    return Verdict(peaked[1] if peaked else hints.noted or _working_log(probe), "shape")


def _by_lattices(probe: sp.csr_matrix, candidates: list[float]) -> float | None:
    """The transform under which many cells are whole counts times a factor."""
    probe = probe[row_maxima(probe) > row_minima(probe)]  # one distinct value fits any scale
    evidence = {each: examine(probe, each).evidence for each in candidates if probe.shape[0]}
    shown = [each for each in evidence if np.mean(evidence[each] > SURE) > 0.3]
    return max(shown, key=lambda each: np.log1p(evidence[each]).mean(), default=None)


def _by_other_base(probe: sp.csr_matrix) -> float | None:
    """The logarithm under which a cell's second value is twice its first, if it gives most cells whole counts."""
    lowest = [np.unique(row)[:2] for row in np.split(probe.data.astype(np.float64), probe.indptr[1:-1])[:100]]
    pairs = [pair for pair in lowest if len(pair) == 2]
    if len(pairs) < 5:
        return None
    one, two = np.transpose(pairs)
    transforms = np.inf
    for _ in range(200):  # the fixed point solves expm1(t × two) = 2 expm1(t × one)
        transforms = np.log(2 - np.exp(-transforms * one)) / (two - one)
    low, middle, high = np.quantile(transforms, [0.3, 0.5, 0.7])
    return _by_lattices(probe, [float(middle)]) if middle > 0.01 and high - low < 1e-4 * middle else None


def _other_transform(probe: sp.csr_matrix, candidates: list[float]) -> str | None:
    """What is wrong with these values, if they show it."""
    if has_set_totals(row_sums(probe.power(2)), 1e-3) and not has_set_totals(row_sums(probe), 1e-3):
        return "These values are square roots of expression."
    if all(examine(probe, each).distorted.mean() > 0.3 for each in candidates):
        return (
            "These values were counts, but neither a factor per cell nor log(1 + x) leads back to them. They may be "
            "roots or arcsinh values, or have been transformed twice."
        )
    if _genes_were_scaled(probe):
        return "The genes seem to have been scaled one by one, as by sc.pp.scale or in Pearson residuals."
    return None


def _by_totals(probe: sp.csr_matrix, candidates: list[float]) -> float | None:
    """The transform under which the cells have one total, or a few, far more exactly than under the others."""
    spreads = np.array([_local_spread(row_sums(undone(probe, each))) for each in candidates])
    best, second = np.sort(spreads)[:2]
    found = candidates[spreads.argmin()]  # sums of logarithms vary little in any case, so they must be exact
    return found if best < min(4e-3 if found else 1e-4, second / 5) else None


def _by_ratios(probe: sp.csr_matrix, logs: list[float]) -> float | None:
    """Between two cells, genes with the same counts have the same ratio, even if divided by their lengths."""
    cells = probe[:, np.argsort(-probe.getnnz(axis=0), kind="stable")[:: 1 + probe.shape[1] // 2000]]
    cells = cells[: 1 + 40_000 // cells.shape[1]]

    def ties(transform: float) -> int:
        values = undone(cells, transform).toarray()
        values[values == 0] = np.nan
        gaps = np.diff(np.sort(np.log(values / np.roll(values, 1, axis=0))))
        return int(np.count_nonzero((gaps > 0) & (gaps < 1e-6)))

    # Ties through chance or rounding are as common in a base that is a little off.
    return next((each for each in logs if ties(each) > 10 + 2 * ties(1.05 * each)), None)


def _by_peaks(probe: sp.csr_matrix, candidates: list[float]) -> list[float]:
    """Corrected UMI counts have a peak at one molecule. The transforms that put the next one best at twice that."""
    scores = {}
    noise = 1.0
    for each in candidates:
        if are_molecules(probe, each, cells := examine(probe, each)):
            counts = undone(probe, each).data / per_entry(probe, cells.unit)
            phases = np.cos(2 * np.pi * counts[abs(counts - 2) < 0.5])
            scores[each] = phases.sum()
            noise = max(noise, 2 * np.sqrt(len(phases)), len(phases) / 10)
    best = max(scores.values(), default=0)
    # Read with too low a base, anything has a peak.
    return [each for each in scores if scores[each] > best - noise] if LOGS[0] in scores or best > 1.5 * noise else []


def _genes_were_scaled(probe: sp.csr_matrix) -> bool:
    """Divided by their deviations, rare and common genes all have a variance of 1, and rare ones read higher."""
    n_cells = probe.shape[0]
    detections = probe.getnnz(axis=0)
    genes = detections >= 3
    if genes.sum() < 20 or n_cells < 20 or np.median(detections[genes]) == n_cells:  # without zeros, as in bulk data
        return False
    means = column_sums(probe)[genes] / n_cells
    variances = column_sums(probe.astype(np.float64).power(2))[genes] / n_cells - means**2
    if np.mean(abs(variances[detections[genes] >= np.median(detections[genes])] - 1) < 0.2) > 0.8:
        return True
    rate = np.log(detections[genes])
    (of_rate, shared), (_, of_level) = np.cov(rate, np.log(means) - rate)
    is_falling = shared < -0.15 * of_rate < -0.01 and shared**2 > (0.25 + 10 / len(rate)) * of_rate * of_level
    return bool(is_falling and np.median(variances) < 2)


def _working_log(probe: sp.csr_matrix) -> float:
    """Where nothing shows the base, one that unlogs the values to the same numbers whatever it really was.

    They get the usual spread of expression, with a top percent at 40 times the median, and stay under a million.
    """
    median, high, highest = np.quantile(probe.data.astype(np.float64), [0.5, 0.99, 0.9999])
    return float(1 / max((high - median) / np.log(40), highest / np.log(1e6), 0.1))


def has_set_totals(totals: np.ndarray, tolerance: float) -> bool:
    """Whether the totals take one value or a few, as after normalising one sample or several."""
    return _local_spread(totals) < tolerance


def _local_spread(totals: np.ndarray) -> float:
    """The median log range of a sliding window over a tenth of the sorted totals."""
    ordered = np.sort(np.log(totals[totals < 1e20]))  # those that overflowed are all alike
    reach = max(len(totals) // 10, min(len(totals) - 1, 5), 2)
    return float(np.median(ordered[reach:] - ordered[:-reach])) if len(ordered) > reach else np.inf


def are_umis(ones: np.ndarray, few: np.ndarray, n_genes: np.ndarray) -> bool:
    """Deep UMI data have fewer ones, but their median stays far below that of reads."""
    return bool(np.average(ones, weights=n_genes) >= UMI_ONES or np.average(few, weights=n_genes) >= 0.5)


def are_molecules(probe: sp.csr_matrix, transform: float, cells: Lattices) -> bool:
    """Whether the peak of values without a lattice is one of single molecules, and not the mode of a smooth density."""
    n_cells = probe.shape[0]
    n_genes = np.diff(probe.indptr)
    linear = undone(probe, transform).data
    rate = (probe.getnnz(axis=0) / n_cells)[probe.indices]  # per entry, the share of cells that detect its gene
    counts = linear / per_entry(probe, cells.unit)
    # A gene with single molecules has zeros too, and at least those of a Poisson distribution with its mean.
    poisson = np.exp(-np.bincount(probe.indices, counts) / n_cells)[probe.indices]
    is_low = counts < 1.001
    lacks_zeros = 1 - rate < np.maximum(poisson - 0.1, 0.1)
    if n_cells >= 5 and lacks_zeros[is_low].sum() > 0.15 * is_low.sum():
        return False
    # A correction only takes away from a molecule, while reads give it a long upper tail. Rare genes show which it is,
    # except in sparse data such as a panel, where they are markers with several molecules.
    is_blurred = np.average(cells.ones, weights=n_genes) < _READ_ONES
    rare = rate < 0.25
    if is_blurred and rare.sum() >= 100 and n_genes.mean() > 0.3 * probe.shape[1]:
        relative = linear / per_entry(probe, cells.total / n_genes)
        low, middle, high = np.log(np.quantile(relative[rare], [0.05, 0.5, 0.9]))
        if high - middle > 0.6 * (middle - low):
            return False
    return are_umis(cells.ones, cells.few, n_genes)


def two_protocols(
    ones: np.ndarray, few: np.ndarray, n_genes: np.ndarray, n_columns: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Which cells are plainly UMIs and which plainly reads, if there are both, with a gap between them.

    `ones` and `few` are the shares of each cell's non-zeros that are one count, and at most `FEW`.
    """
    informative = n_genes >= _MIN_GENES
    # Deep UMIs lack ones too, in genes that are so abundant that they also lack zeros.
    reads = informative & (ones < _READ_ONES) & (few < 0.4) & (n_genes < 0.8 * n_columns)
    # Few genes are enough for UMIs, as in a panel, but only where such cells are many.
    umis = (ones >= 0.35) & (informative | ((~informative).mean() > 0.3))
    n_between = np.count_nonzero(informative & ~reads & ~umis)
    return (umis, reads) if umis.sum() > n_between and reads.sum() > n_between / 4 else None
