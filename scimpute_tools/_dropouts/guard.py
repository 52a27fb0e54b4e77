"""Joining an estimator to a detector, and to the calibration for UMI counts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.matrix import Matrix
from .._engine.model import Estimate, Fit, Fitter, Model
from .._engine.population import Population
from .._problems import check_choice
from .hypergeometric import fit_hypergeometric_detector
from .mixture import fit_mixture_detector, mixture_threshold
from .neighbors import NeighborDetector, fit_neighbor_detector

Dropouts: TypeAlias = str | np.ndarray | sp.spmatrix | sp.sparray
Calibrate: TypeAlias = bool | Literal["auto"]

#: A calibrated estimate is at most this many times what the detection rate allows on average.
_CAP = 2.5


class Detector(Protocol):
    def dropouts(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        """Boolean, cells × `genes`: would a zero there be a dropout. Its value at a measured entry is ignored."""


DETECTORS: dict[str, Callable[[Population], Detector]] = {
    "neighbors": fit_neighbor_detector,
    "hypergeometric": fit_hypergeometric_detector,
    "mixture": fit_mixture_detector,
}


def is_named(dropouts: object, name: str) -> bool:
    return isinstance(dropouts, str) and dropouts == name


def is_calibrated(calibrate: Calibrate, by_default: bool) -> bool:
    if calibrate not in (True, False, "auto"):
        raise ValueError(f"calibrate must be 'auto', True or False, not {calibrate!r}.")
    return by_default if calibrate == "auto" else bool(calibrate)


def guarded(
    fitter: Fitter,
    dropouts: Dropouts | Callable[[Population], Detector],
    calibrate: Calibrate = False,
    zeros_only: bool = True,
    needs_evidence: bool = False,
) -> Fitter:
    """The method `fitter`, filling only the zeros that `dropouts` finds.

    `calibrate` is for methods that estimate what a gene would read had it been detected. In UMI data a zero is a low
    count, not a lost one, so there the estimate is multiplied by the gene's detection rate among similar cells.

    The "neighbors" detector keeps all zeros of a gene without evidence, and `needs_evidence` makes any other do so.
    A method that changes `zeros_only` is then spared those genes.
    """
    is_calibrated(calibrate, False)
    fit_detector: Callable[[Population], Detector] | None
    if (threshold := mixture_threshold(dropouts)) is not None:
        fit_detector = partial(fit_mixture_detector, threshold=threshold)
    elif isinstance(dropouts, str):
        check_choice("dropouts", dropouts, [*DETECTORS, "all"])
        fit_detector = DETECTORS.get(dropouts)
    else:
        fit_detector = dropouts if callable(dropouts) else partial(_fit_mask, dropouts)

    def fit(population: Population) -> Fit:
        detector = fit_detector(population.joint) if fit_detector else None
        calibrated = is_calibrated(calibrate, population.scale.umi)
        allowed = np.ones(len(population.wanted), bool)
        if needs_evidence or isinstance(detector, NeighborDetector):
            allowed = fit_neighbor_detector(population).has_evidence
        inner = fitter(replace(population, wanted=population.wanted & allowed) if zeros_only else population)
        calibration = fit_neighbor_detector(population) if calibrated else None
        return replace(
            inner,
            model=_Guarded(inner.model, detector, calibration, allowed[inner.model.genes]),
            status=np.where(allowed | (not zeros_only), inner.status, "no evidence"),
            chosen={**inner.chosen, "calibrated": calibrated},
        )

    return fit


@dataclass(frozen=True)
class _Guarded:
    inner: Model
    detector: Detector | None
    calibration: NeighborDetector | None
    allowed: np.ndarray  # for each of `genes`

    @property
    def genes(self) -> np.ndarray:
        return self.inner.genes

    def predict(self, cells: Cells) -> Estimate:
        estimate = self.inner.predict(cells)
        if self.detector is None and self.calibration is None:
            return estimate
        measured = cells.counts[:, self.genes].nonzero()
        at_measured = estimate.values[measured]
        if self.calibration is not None:
            rate = self.calibration.detection_rate(cells, self.genes)
            estimate.values *= rate
            if cells.scale.umi:
                # The mean behind a zero is at most -log(1 - rate), which this form is close to and cheaper than.
                np.minimum(estimate.values, _CAP * rate / np.sqrt(1.001 - rate), out=estimate.values)
        if self.detector is not None and self.detector is not self.calibration:
            estimate.values *= self.detector.dropouts(cells, self.genes)
        if not self.allowed.all():
            estimate.values *= self.allowed
        estimate.values[measured] = at_measured
        return estimate


@dataclass(frozen=True)
class _Mask:
    mask: Matrix

    def dropouts(self, cells: Cells, genes: np.ndarray) -> np.ndarray:
        return self.mask.take(cells.rows)[:, genes].toarray() > 0


def _fit_mask(mask: Any, population: Population) -> _Mask:
    mask = mask if sp.issparse(mask) else np.asarray(mask)
    if mask.dtype != bool or mask.shape != population.matrix.shape:
        raise ValueError(
            f"A dropouts mask must be boolean, of shape {population.matrix.shape}, not {mask.dtype} of {mask.shape}."
        )
    return _Mask(Matrix(mask))
