"""The measured values without their ambient molecules."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._factors.model import FactorModel
from .._factors.molecules import own_counts
from .._numerics.sparse import per_entry, select_columns


@dataclass(frozen=True)
class Cleaner:
    """A cell's result depends only on the model, on that cell and on the genes' names."""

    model: FactorModel
    genes: np.ndarray  # that the model knows. The others keep their counts
    chosen: FactorModel  # over `genes`
    gene_hashes: np.ndarray  # uint64, for each of `genes`

    @classmethod
    def of(cls, model: FactorModel, gene_hashes: np.ndarray) -> Cleaner:
        genes = np.flatnonzero(model.genes.level > 0)
        return cls(model, genes, model.with_genes(genes), gene_hashes[genes])

    def __call__(self, cells: Cells) -> np.ndarray:
        """For each stored entry of the counts, the molecules that are left. Whole counts stay whole."""
        placed = self.model.place(cells)
        counts = select_columns(cells.counts, np.arange(len(cells)), self.genes)
        noise = self.chosen.noise(placed)
        own = own_counts(self.chosen.expected(placed), counts, noise)
        # Rounding to the nearest would keep every single molecule that is more probably than not the cell's own.
        rounded = np.floor(own + _uniform(counts, noise.dose, self.gene_hashes))
        own = np.minimum(np.where(counts.data % 1 == 0, rounded, own), counts.data)
        left = cells.counts.data.copy()
        left[self.model.genes.level[cells.counts.indices] > 0] = own
        return left


def _uniform(counts: sp.csr_matrix, dose: np.ndarray, gene_hashes: np.ndarray) -> np.ndarray:
    """A number between 0 and 1 for each entry, from a hash of its cell's dose and its gene's name."""
    mixed = per_entry(counts, dose.view(np.uint32).astype(np.uint64)) ^ gene_hashes[counts.indices]
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(32)
    mixed *= np.uint64(0xD6E8FEB86659FD93)
    return (mixed >> np.uint64(48)).astype(np.float32) / np.float32(2**16)
