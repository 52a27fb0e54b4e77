"""Joining any estimator to any detector, to the evidence and to the calibration.

Genes without evidence are left alone: any fill differs a little between cell types, and would make a marker of noise.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._engine.model import IMPUTED, NOT_SELECTED, Estimate, Estimator, Fit, Method, Model
from .._jit import kernel
from .detectors import Detector, InflatedZeros, NeighborDetector, detector_fitter, fit_neighbor_detector, is_named

Calibrate: TypeAlias = bool | Literal["auto"]

#: A calibrated estimate is at most this many times what the detection rate allows on average.
_CAP = 2.5


def is_calibrated(calibrate: Calibrate, by_default: bool) -> bool:
    return by_default if calibrate == "auto" else bool(calibrate)


@dataclass(frozen=True)
class FillRule:
    """What happens between an estimate and the result."""

    dropouts: str | Detector
    calibrate: Calibrate = False
    keep_measured: bool = True
    #: Leave genes alone that do not vary with the others. The "neighbors" detector does so by itself.
    needs_evidence: bool = False
    #: Gives the "neighbors" detector, which a stored model may spare its fit.
    neighbors_of: Callable[[Dataset], NeighborDetector] = fit_neighbor_detector

    def __post_init__(self) -> None:
        if self.calibrate not in (True, False, "auto"):
            raise ValueError(f"calibrate must be 'auto', True or False, not {self.calibrate!r}.")
        detector_fitter(self.dropouts)

    def around(self, estimator: Estimator) -> Method:
        return partial(self.fit, estimator)

    def fit(self, estimator: Estimator, joint: Dataset) -> Estimator:
        """Fit the detector on all groups, and return `estimator` under this rule."""
        fit_detector = self.neighbors_of if is_named(self.dropouts, "neighbors") else detector_fitter(self.dropouts)
        detector = fit_detector(joint)
        calibrated = is_calibrated(self.calibrate, joint.scale.umi)
        neighbors = detector.neighbors if isinstance(detector, InflatedZeros) else None
        if isinstance(detector, NeighborDetector):
            neighbors = detector
        if neighbors is None and (calibrated or self.needs_evidence):
            neighbors = self.neighbors_of(joint)
        status = np.full(len(joint.wanted), IMPUTED) if detector is None else detector.status
        if neighbors is not None and self.needs_evidence:
            status = np.where(status == IMPUTED, neighbors.status, status)
        if self.keep_measured:  # otherwise every gene changes, whether or not its zeros are filled
            estimator = restricted(estimator, status)

        def fit_group(dataset: Dataset) -> Fit:
            fit = estimator(dataset)
            allowed = status[fit.model.genes] == IMPUTED
            model = _Ruled(fit.model, detector, neighbors if calibrated else None, allowed, self.keep_measured)
            stored_name = fit.stored_model if neighbors is None else neighbors.stored_name or fit.stored_model
            return replace(fit, model=model, chosen={"calibrated": calibrated, **fit.chosen}, stored_model=stored_name)

        return fit_group


@dataclass(frozen=True)
class _Ruled:
    inner: Model
    detector: Detector | None
    calibration: NeighborDetector | None
    allowed: np.ndarray  # for each of `genes`
    keep_measured: bool

    @property
    def genes(self) -> np.ndarray:
        return self.inner.genes

    def predict(self, cells: Cells) -> Estimate:
        estimate = self.inner.predict(cells)
        if self.keep_measured:
            self._adjust(estimate.values, cells)
        else:  # the rule is for zeros
            measured = cells.counts[:, self.genes].nonzero()
            at_measured = estimate.values[measured]
            self._adjust(estimate.values, cells)
            estimate.values[measured] = at_measured
        return estimate

    def _adjust(self, values: np.ndarray, cells: Cells) -> None:
        if self.calibration is not None:
            _calibrate(values, self.calibration.detection_rate(cells, self.genes), cells.scale.umi)
        if self.detector is not None and self.detector is not self.calibration:
            values *= self.detector.dropouts(cells, self.genes)
        if not self.allowed.all():
            values *= self.allowed


def restricted(estimator: Estimator, status: np.ndarray) -> Estimator:
    """`estimator`, spared the genes whose `status` is not IMPUTED. They are reported with that status."""
    allowed = status == IMPUTED

    def fit(dataset: Dataset) -> Fit:
        found = estimator(replace(dataset, wanted=dataset.wanted & allowed))
        has_no_reason = (found.status == IMPUTED) | (found.status == NOT_SELECTED)
        return replace(found, status=np.where(has_no_reason & ~allowed, status, found.status))

    return fit


@kernel
def _calibrate(values: np.ndarray, rates: np.ndarray, umi: bool) -> None:
    """From what a gene reads when it is detected to the count that is expected behind a zero, in place.

    In UMI data a zero is a low count, not a lost one. An estimate of the detected value is 10 to 25 times too high
    there, so it is multiplied by the detection rate among similar cells.
    """
    for cell in range(len(values)):
        for gene in range(values.shape[1]):
            rate = rates[cell, gene]
            value = values[cell, gene] * rate
            # The mean behind a zero is at most -log(1 - rate), which this form is close to and cheaper than.
            cap = np.float32(_CAP) * rate / np.sqrt(np.float32(1.001) - rate)
            values[cell, gene] = cap if umi & (value > cap) else value
