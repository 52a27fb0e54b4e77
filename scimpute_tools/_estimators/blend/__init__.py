"""The default method: a per-gene blend of predictors."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._detectors.guard import guarded
from ..._engine.cells import Cells
from ..._engine.model import Estimate, Fit, status_of
from ..._engine.population import Population


@dataclass(frozen=True)
class GeneMean:
    genes: np.ndarray
    rates: np.ndarray

    def predict(self, cells: Cells) -> Estimate:
        return Estimate(np.outer(cells.depth, self.rates).astype(np.float32))


def _fit_mean(population: Population) -> Fit:
    cells = population.sample()
    genes = np.flatnonzero(population.wanted)
    rates = np.asarray(cells.counts.sum(0)).ravel() / cells.depth.sum()
    return Fit(GeneMean(genes, rates[genes]), status_of(genes, len(rates), "too rare"))


def fit_blend(population: Population, denoise: bool) -> Fit:
    return guarded(_fit_mean, "all" if denoise else "neighbors")(population)
