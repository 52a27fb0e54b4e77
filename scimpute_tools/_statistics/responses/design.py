"""The samples of one comparison, as matrices."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class Design:
    """Each array has a row for each sample."""

    fixed: np.ndarray  # columns whose effects may be of any size; the last is tested
    covariates: list[np.ndarray]  # for each, columns whose effects share a variance that is learned
    donor: np.ndarray  # in rising order; samples of one donor share a baseline
    arm: np.ndarray  # samples of one arm are taken to vary alike

    @cached_property
    def columns(self) -> np.ndarray:
        return np.hstack([*self.covariates, self.fixed])

    @cached_property
    def term(self) -> np.ndarray:
        """For each of the `columns`, its place among the covariates, or -1 if it is fixed."""
        widths = [columns.shape[1] for columns in (*self.covariates, self.fixed)]
        return np.repeat([*range(len(self.covariates)), -1], widths)
