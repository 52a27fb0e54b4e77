"""The fitted model, and placing cells in it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._engine.cells import Cells, places_in
from .embedding import features_of
from .encoder import Profiles, Projection, encode
from .genes import GeneModel
from .signal import Signal, sizes_of


@dataclass(frozen=True)
class Placement:
    """What the model holds for some cells."""

    rows: np.ndarray  # positions in the whole matrix, rising
    factors: np.ndarray
    size: np.ndarray


@dataclass(frozen=True)
class FactorModel:
    umi: bool
    genes: GeneModel
    projection: Projection
    profiles: Profiles
    common_size: float | None  # as `signal.common_size`
    known: Placement | None = None  # cells that need not be placed again
    size_factor: float = 1.0  # from a cell's total to its size, where the genes are not those of the fit

    def place(self, cells: Cells) -> Placement:
        """A cell's place depends on the model and that cell alone."""
        factors = np.empty((len(cells), self.genes.loadings.shape[1]), np.float32)
        size, new = sizes_of(cells, self.common_size) * self.size_factor, np.ones(len(cells), bool)
        if self.known is not None:
            places = places_in(self.known.rows, cells.rows)
            new = places < 0
            factors[:], size = self.known.factors[places], np.where(new, size, self.known.size[places])
        if new.any():
            fresh = cells if new.all() else cells[new]
            projected = self.projection(features_of(Signal.of(fresh, size[new], self.umi), self.projection.scale))
            factors[new] = encode(projected, fresh.embedding, self.profiles, self.umi)
        return Placement(cells.rows, factors, size)

    def expected(self, cells: Cells, group: np.ndarray) -> tuple[Signal, np.ndarray]:
        """The cells' signal, and what is expected of it in all genes."""
        placed = self.place(cells)
        signal = Signal.of(cells, placed.size, self.umi)
        return signal, self.genes.expected(placed.factors, group, signal.exposure, self.umi)
