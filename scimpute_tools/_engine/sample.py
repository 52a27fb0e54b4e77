"""Choosing the cells to fit on."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .population import Population


def draw_rows(population: Population, size: int) -> np.ndarray:
    return np.sort(population.rng().choice(population.rows, size, replace=False))
