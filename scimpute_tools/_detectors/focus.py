"""Sparing a method the genes whose zeros the detector would keep anyway."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._engine.model import Fit, Fitter
from .._engine.population import Population
from .guard import Calibrate, Detector, Dropouts, guarded
from .neighbors import fit_neighbor_detector


def is_named(dropouts: object, name: str) -> bool:
    return isinstance(dropouts, str) and dropouts == name


def focused(
    fitter: Fitter,
    dropouts: Dropouts | Callable[[Population], Detector],
    calibrate: Calibrate = False,
    zeros_only: bool = True,
) -> Fitter:
    """`guarded`, with the same result. If the method changes `zeros_only`, it may skip the genes without evidence."""

    def fit(population: Population) -> Fit:
        has_evidence = fit_neighbor_detector(population).has_evidence
        inner = fitter(replace(population, wanted=population.wanted & has_evidence))
        return replace(inner, status=np.where(has_evidence, inner.status, "no evidence"))

    return guarded(fit if zeros_only and is_named(dropouts, "neighbors") else fitter, dropouts, calibrate)
