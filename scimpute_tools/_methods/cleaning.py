"""The measured values without their ambient molecules."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._engine.cells import Cells
from .._factors.model import FittedModel
from .._factors.molecules import own_counts
from .._jit import kernel
from .._numerics.products import rows_of


@dataclass(frozen=True)
class Cleaner:
    """A cell's result depends only on the model, on that cell and on the genes' names."""

    model: FittedModel
    chosen: FittedModel  # over the genes that the model knows
    columns: np.ndarray  # per gene: its place among those, or -1 if it keeps its counts
    gene_hashes: np.ndarray  # per gene, as uint64

    @classmethod
    def of(cls, model: FittedModel, gene_hashes: np.ndarray) -> Cleaner:
        is_modelled = model.genes.level > 0
        columns = np.where(is_modelled, is_modelled.cumsum() - 1, -1).astype(np.int32)
        return cls(model, model.with_genes(np.flatnonzero(is_modelled)), columns, gene_hashes)

    def __call__(self, cells: Cells) -> np.ndarray:
        """For each stored entry of the counts, the molecules that are left. Whole counts stay whole."""
        placed = self.model.place(cells)
        noise = self.chosen.noise(placed)
        left = own_counts(self.chosen.expected(placed), cells.counts, self.columns, noise)
        _round_by_chance(left, *rows_of(cells.counts), noise.dose.view(np.uint32), self.gene_hashes)
        return left


@kernel
def _round_by_chance(
    left: np.ndarray,
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    cell_hashes: np.ndarray,
    gene_hashes: np.ndarray,
) -> None:
    """Rounding to the nearest would keep every single molecule that is more probably than not the cell's own."""
    for cell in range(len(cell_hashes)):
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            chance = _uniform(np.uint64(cell_hashes[cell]) ^ gene_hashes[indices[entry]])
            count = data[entry]
            left[entry] = min(np.floor(left[entry] + chance) if count == np.floor(count) else left[entry], count)


@kernel
def _uniform(key: np.uint64) -> np.float32:
    """A number between 0 and 1, from a hash of the key."""
    key *= np.uint64(0x9E3779B97F4A7C15)
    key ^= key >> np.uint64(32)
    key *= np.uint64(0xD6E8FEB86659FD93)
    return np.float32(key >> np.uint64(48)) / np.float32(2**16)
