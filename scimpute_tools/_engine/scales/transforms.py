"""Which transform some cells went through. Each is accepted on evidence for it, never as what is left over."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.optimize import brentq, minimize_scalar

from ..._numerics.sparse import column_sums, per_entry, row_maxima, row_minima, row_sums, with_data
from .recovery import LINEAR, MAX_LOG, PEAKED, ROOT, SILENT, SURE, examine

LOGS = (1.0, float(np.log(2)), float(np.log(10)))

START_OVER = "Pass the counts or their log-normalised values, with layer= if a layer holds them."
OVERRULE = "If you know what they are, pass scale='log', scale='linear' or scale='counts'."


@dataclass(frozen=True)
class Claims:
    """What is said of the values."""

    kind: str = "auto"
    umi: bool | None = None
    noted: float | None = None  # the transform in scanpy's `uns["log1p"]`, which counts only where values cannot

    @property
    def logs(self) -> tuple[float, ...]:
        return tuple(dict.fromkeys([self.noted or LOGS[0], *LOGS]))


def by_ladders(probe: sp.csr_matrix, claims: Claims) -> float | None:
    """The transform under which most cells are whole counts times a factor, if there is one."""
    # A cell with one distinct value fits any scale, and so says nothing.
    probe = probe[row_maxima(probe) > row_minima(probe)]
    if probe.shape[0] == 0:
        return None
    known = {"auto": (LINEAR, *claims.logs, ROOT), "linear": (LINEAR,), "log": claims.logs}[claims.kind]
    support = {transform: _support(probe, transform) for transform in known}
    if max(support.values()) < 0.5 and claims.kind != "linear":
        support |= {transform: _support(probe, transform) - 0.3 for transform in _implied_log(probe)}
    best = max(support, key=support.__getitem__)
    if support[best] < 0.3:
        return None
    if best == ROOT:
        raise _roots()
    return best


def _support(probe: sp.csr_matrix, transform: float) -> float:
    if transform > 0 and np.median(row_maxima(probe)) > MAX_LOG:
        return 0.0
    cells = examine(probe, transform)
    # Logarithms of tiny values are nearly linear, so exactness breaks the tie.
    sure = (cells.state == SURE) * (1 + 0.02 * cells.exact)
    return float(sure.mean() + 0.35 * ((cells.state == SILENT) & (cells.exact > 0)).mean())


def _implied_log(probe: sp.csr_matrix) -> list[float]:
    """The logarithm under which a typical cell's two smallest values are one molecule and two."""

    def excess(log_base: float, one: float, two: float) -> float:
        return np.expm1(two * log_base) / np.expm1(one * log_base) - 2

    found = []
    for cell in range(min(probe.shape[0], 201)):
        pair = tuple(np.unique(probe[cell].data).astype(np.float64)[:2])
        if pair[1] <= MAX_LOG and excess(0.05, *pair) < 0 < excess(6.5, *pair):
            found.append(brentq(excess, 0.05, 6.5, args=pair))
    if not found:
        return []
    # In a huge base, rounding leaves room for any ladder.
    transform = float(np.median(found))
    return [transform] if transform < 3 or examine(probe, transform).exact.mean() > 0.5 else []


def by_shape(probe: sp.csr_matrix, claims: Claims) -> float:
    """For values that hide no whole counts: TPM, FPKM, expected or corrected counts, and their logarithms."""
    if claims.kind == "linear":
        return LINEAR
    found = _by_totals(probe, claims)
    if found is not None:
        if claims.kind == "auto" and _is_outdone(probe, found):
            raise _unclear(probe)
        return found
    if claims.kind == "log":
        return _likely_log(probe, claims)
    if _genes_were_scaled(probe):
        raise ValueError(
            "The genes seem to have been scaled one by one, as by sc.pp.scale(zero_center=False) or in Pearson "
            f"residuals: abundant genes vary no more than rare ones. {START_OVER} {OVERRULE}"
        )
    found = _by_tail(probe, claims)
    if found is None or _is_belied(probe, found):
        raise _unclear(probe)
    return found


def _unclear(probe: sp.csr_matrix) -> ValueError:
    return ValueError(
        f"Cannot tell whether these values (at most {probe.data.max():.3g}, with no counts to be seen in them) "
        f"are logged. {OVERRULE}"
    )


def _by_totals(probe: sp.csr_matrix, claims: Claims) -> float | None:
    """The transform under which the cells have one total, or a few."""
    given = row_sums(probe)
    if probe.shape[0] < 3 or has_set_totals(given, 3e-4):
        return LINEAR if claims.kind == "auto" and probe.shape[0] >= 3 else None
    known = claims.logs if probe.data.max() <= MAX_LOG else ()
    totals = {transform: row_sums(undone(probe, transform)) for transform in (*known, ROOT)}
    if claims.kind == "auto" and _bunching(totals[ROOT]) < min(2e-3, _bunching(given) / 5):
        raise _roots()
    best = min(known, key=lambda transform: _bunching(totals[transform]), default=None)
    if best is not None and (other := _other_log(probe[:60], best, claims)):
        return other
    if best is None or not (spread(totals[best]) < 0.02 or _bunching(totals[best]) < min(4e-3, _bunching(given) / 3)):
        return None
    return best


def _other_log(probe: sp.csr_matrix, usual: float, claims: Claims) -> float | None:
    """An unusual base, if it gives the cells one total far more exactly than the best usual one."""

    def variation(transform: float) -> float:
        return spread(row_sums(undone(probe, transform)))

    needed = min(variation(usual) / 3, 3e-3)
    if probe.shape[0] < 5 or needed < 1e-4:
        return None
    if claims.kind == "auto" and spread(row_sums(with_data(probe, np.sinh(probe.data.astype(np.float64))))) < needed:
        raise ValueError(f"These are arcsinh values. {START_OVER} {OVERRULE}")
    found = minimize_scalar(variation, bounds=(usual / 1.7, usual * 1.7), method="bounded", options={"xatol": 1e-6})
    return float(found.x) if found.fun < needed / 3 and abs(found.x / usual - 1) > 0.03 else None


def _by_tail(probe: sp.csr_matrix, claims: Claims) -> float | None:
    """Unlogged expression has a long upper tail. Misread as a logarithm, its totals would differ absurdly."""
    largest, typical = probe.data.max(), np.median(probe.data)
    if largest > MAX_LOG:  # in some cells, which the others must resemble
        usual_top = np.median(row_maxima(probe))
        return LINEAR if usual_top > min(MAX_LOG, 5 * typical) else None
    if typical >= 3 and largest <= 6 * typical:
        return _likely_log(probe, claims)
    if claims.noted and spread(row_sums(undone(probe, claims.noted))) < 1.5:
        return claims.noted
    return LINEAR if largest > 20 and largest > 10 * typical else None


def _likely_log(probe: sp.csr_matrix, claims: Claims) -> float:
    if claims.noted is None and _is_peaked(probe, LOGS[1]):
        return max(LOGS, key=lambda transform: _twos(probe, transform))
    return claims.noted or LOGS[int(probe.data.max() >= 20)]


def _genes_were_scaled(probe: sp.csr_matrix) -> bool:
    """Divided by their deviations, rare and common genes all have a variance of 1, and rare ones read higher."""
    n_cells, detections = probe.shape[0], probe.getnnz(axis=0)
    genes = detections >= 3
    if genes.sum() < 20 or n_cells < 20 or np.median(detections[genes]) == n_cells:  # without zeros, as in bulk data
        return False
    means = column_sums(probe)[genes] / n_cells
    variances = column_sums(with_data(probe, probe.data.astype(np.float64) ** 2))[genes] / n_cells - means**2
    bands = np.array_split(variances[np.argsort(detections[genes])][-max((detections >= 15).sum(), 20) :], 4)
    if all(abs(band.mean() - 1) < 0.2 for band in bands):
        return True
    rate, level = np.log(detections[genes]), np.log(means / detections[genes])
    (of_rate, shared), (_, of_level) = np.cov(rate, level)
    return bool(of_rate > 0.05 and shared < -0.15 * of_rate and shared**2 > 0.25 * of_rate * of_level)


def _is_peaked(probe: sp.csr_matrix, transform: float) -> bool:
    return bool(np.median(examine(probe, transform).ones) >= PEAKED) and _ones_come_with_zeros(probe, transform)


def could_be_molecules(probe: sp.csr_matrix, transform: float) -> bool:
    """Whether the peak of values without a ladder is one of single molecules, and not the hump of a smooth spread."""
    between, twos = _near(probe, transform, (1.25, 1.7, 2.35))
    shows_ones = twos > 0.8 * between or _rare_genes_are_alike(probe, transform)
    return bool(shows_ones) and not _are_amplified(probe, transform) and _ones_come_with_zeros(probe, transform)


def _rare_genes_are_alike(probe: sp.csr_matrix, transform: float) -> bool:
    """However blurred, a rare gene has one molecule wherever it is found, and common genes have more."""
    n_cells, detections = probe.shape[0], probe.getnnz(axis=0)
    rare, common = (detections >= 5) & (detections < 0.2 * n_cells), detections > 0.6 * n_cells
    if rare.sum() < 20 or not common.any():
        return False
    logs = np.log(_in_units(probe, transform))
    means = column_sums(with_data(probe, logs)) / np.maximum(detections, 1)
    overall = logs[rare[probe.indices]].var()
    between = np.average((means[rare] - means[rare].mean()) ** 2 - overall / detections[rare], weights=detections[rare])
    return bool(between < 0.15 * overall and means[common].mean() > means[rare].mean() + 0.5)


def _are_amplified(probe: sp.csr_matrix, transform: float) -> bool:
    """Of a blurred peak: a correction only takes away from a molecule, while reads give it a long upper tail."""
    cells, rare = examine(probe, transform), probe.getnnz(axis=0) < 0.25 * probe.shape[0]
    # In sparse data, such as a targeted panel, many rare genes are markers, whose several molecules give that tail too.
    if np.median(cells.ones) >= PEAKED or rare[probe.indices].sum() < 100 or probe.nnz < 0.3 * np.prod(probe.shape):
        return False
    values = undone(probe, transform).data / per_entry(probe, cells.total / np.diff(probe.indptr))
    low, middle, high = np.log(np.quantile(values[rare[probe.indices]], [0.05, 0.5, 0.9]))
    return bool(high - middle > 0.6 * (middle - low))


def are_too_even(probe: sp.csr_matrix) -> bool:
    """The counts of a gene vary at least as much as their mean. Its logarithms vary far less."""
    means = column_sums(probe) / probe.shape[0]
    top = np.argsort(means)[-5:]
    if probe.shape[0] < 20 or probe.shape[1] < 100 or means[top[0]] < 2 or np.median(means) > 1:
        return False
    fano = np.median(probe[:, top].toarray().var(axis=0) / means[top])
    return bool(0 < fano < 0.4)  # copies of one cell show nothing


def _ones_come_with_zeros(probe: sp.csr_matrix, transform: float) -> bool:
    """A gene that usually has one molecule often has none. So low values in genes without zeros are something else."""
    if probe.shape[0] < 20:
        return True
    ones = undone(probe, transform).data < 1.5 * per_entry(probe, examine(probe, transform).unit)
    return bool((probe.getnnz(axis=0) > 0.9 * probe.shape[0])[probe.indices[ones]].mean() < 0.15)


def _is_belied(probe: sp.csr_matrix, transform: float) -> bool:
    if transform == LINEAR and fits_another(probe, LINEAR):
        return True
    if not _is_peaked(probe, transform) or _has_twos(probe, transform):
        return False
    # High values are no logarithms, but could be roots.
    return bool(probe.data.max() <= MAX_LOG or (_is_peaked(probe, ROOT) and _has_twos(probe, ROOT)))


def _is_outdone(probe: sp.csr_matrix, transform: float) -> bool:
    """Too low a base evens out totals too. Unless they are exact, no other transform may fit far better."""
    if transform <= 0 or has_set_totals(row_sums(undone(probe, transform)), 1e-3):
        return False
    return fits_another(probe, transform)


def fits_another(probe: sp.csr_matrix, transform: float) -> bool:
    """Whether single molecules and pairs of them stand out far better under another transform."""
    rivals = (ROOT, *(LOGS if probe.data.max() <= MAX_LOG else ()))
    own = _near(probe, transform, (1.25, 1.7))[0]
    for rival in (each for each in rivals if each != transform):
        between, twos, beyond = _near(probe, rival, (1.25, 1.7, 2.35, 3.25))
        has_valley = twos > max(2.5 * between, 1.2 * beyond) + np.sqrt(twos) and between < 0.65 * own - 2 * np.sqrt(own)
        if has_valley and np.median(examine(probe, rival).ones) >= 0.8 * PEAKED:
            return True
    return False


def _has_twos(probe: sp.csr_matrix, transform: float) -> bool:
    """Where single molecules make a peak, pairs lie at twice that, and under no other transform more of them."""
    between, twos, beyond = _near(probe, transform, (1.25, 1.7, 2.35, 3.25))
    rivals = (LINEAR, ROOT, *(LOGS if probe.data.max() <= MAX_LOG else ()))
    best = max(_twos(probe, rival) for rival in rivals)
    return bool(twos > 0.8 * max(between, beyond) and best < 1.2 * _twos(probe, transform) + 2 * np.sqrt(best) + 1)


def _twos(probe: sp.csr_matrix, transform: float) -> int:
    return int(_near(probe, transform, (1.75, 2.25))[0])


def _near(probe: sp.csr_matrix, transform: float, edges: tuple[float, ...]) -> np.ndarray:
    """How many values lie between these multiples of their cell's unit."""
    return np.histogram(_in_units(probe, transform), edges)[0]


def _in_units(probe: sp.csr_matrix, transform: float) -> np.ndarray:
    """Each stored value, as a multiple of its cell's unit."""
    return undone(probe, transform).data / per_entry(probe, examine(probe, transform).unit)


def _roots() -> ValueError:
    return ValueError(f"These values are square roots of expression. Square them. Or: {START_OVER}")


def undone(given: sp.csr_matrix, transform: float) -> sp.csr_matrix:
    data = given.data.astype(np.float64)
    if transform == LINEAR:
        return with_data(given, data)
    return with_data(given, data**2 if transform == ROOT else np.expm1(np.minimum(data * transform, 200)))


def spread(positive: np.ndarray) -> float:
    """Relative variation, leaving out the extremes."""
    low, high = np.quantile(np.log(positive), [0.1, 0.9])
    return float(high - low) / 2.56


def has_set_totals(totals: np.ndarray, tolerance: float) -> bool:
    """Whether the totals take one value or a few, as after normalising one sample or several."""
    return _bunching(totals) < tolerance


def _bunching(totals: np.ndarray) -> float:
    """The usual relative range of a tenth of the totals that lie next to each other."""
    ordered, reach = np.sort(np.log(totals)), max(len(totals) // 10, min(len(totals) - 1, 5))
    return float(np.median(ordered[reach:] - ordered[: len(ordered) - reach]))
