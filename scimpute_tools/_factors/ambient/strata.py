"""The sampled cells, summed by run and by state. A state is a few dozen similar cells or more."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from ..._engine.cells import Cells
from ..._jit import kernel
from ..._numerics.kmeans import nearest_centre
from ..._numerics.products import rows_of, sparse_product
from ..._numerics.sparse import membership, select_columns, with_data
from ..._numerics.workers import Workers, spaced
from ..landmarks import fit_landmarks

#: Cells are summed in states of about so many cells, or in so many states.
STATE_CELLS, MAX_STATES = 60, 64


def dose_exposure(cells: Cells) -> np.ndarray:
    """A dose follows the cell's depth only in part: capture and sequencing move both, but the cell's size does not."""
    return np.sqrt(cells.depth)


@dataclass(frozen=True)
class Strata:
    """Each cell has its run, its state, and the half in which chance put it."""

    counts: sp.csr_matrix  # cells × genes
    exposure: np.ndarray  # per cell: what its dose is proportional to
    run: np.ndarray
    state: np.ndarray
    half: np.ndarray
    centres: np.ndarray  # states × factors
    n_runs: int
    workers: Workers

    @classmethod
    def of(
        cls, cells: Cells, factors: np.ndarray, run: np.ndarray, n_runs: int, rng: np.random.Generator, workers: Workers
    ) -> Strata:
        n_states = min(len(cells) // STATE_CELLS, MAX_STATES)
        centres = fit_landmarks(spaced(factors, 6000), n_states, rng)
        occupied, state = np.unique(nearest_centre(factors, centres), return_inverse=True)
        half = rng.integers(2, size=len(cells))
        return cls(cells.counts, dose_exposure(cells), run, state, half, centres[occupied], n_runs, workers)

    def with_genes(self, genes: np.ndarray) -> Strata:
        cells = np.arange(len(self.run))
        parts = self.workers.map(
            lambda part: select_columns(self.counts, cells[part], genes), self.workers.shares(len(cells))
        )
        return replace(self, counts=sp.vstack(parts, format="csr"))

    def sums(self, labels: np.ndarray, n_labels: int, weights: np.ndarray | None = None) -> np.ndarray:
        """Labels × genes. `labels` and `weights` are per cell."""
        members = membership(labels, n_labels)
        if weights is not None:
            members = with_data(members, weights[members.indices])
        sums = np.zeros((n_labels, self.counts.shape[1]), np.float32)
        self.workers.map(
            lambda part: sparse_product(members[part], self.counts, sums[part]), self.workers.shares(n_labels)
        )
        return sums

    def masked_sums(self, masks: np.ndarray) -> np.ndarray:
        """Runs × genes: the counts where `masks`, which is states × genes, is set."""
        sums = np.zeros((self.n_runs, self.counts.shape[1]), np.float32)
        _add_masked(*rows_of(self.counts), masks, self.state, self.run, sums)
        return sums

    @property
    def shape(self) -> tuple[int, int, int]:
        return 2, self.n_runs, len(self.centres)

    @cached_property
    def stratum(self) -> np.ndarray:
        """Per cell, its place in an array of the `shape`."""
        return np.ravel_multi_index((self.half, self.run, self.state), self.shape)

    @cached_property
    def exposures(self) -> np.ndarray:
        """Halves × runs × states."""
        return np.bincount(self.stratum, self.exposure, np.prod(self.shape)).reshape(self.shape)

    @property
    def share_of_cells(self) -> np.ndarray:
        """Per state."""
        return self.exposures.sum(axis=(0, 1)) / self.exposure.sum()


@kernel
def _add_masked(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    masks: np.ndarray,
    state: np.ndarray,
    run: np.ndarray,
    sums: np.ndarray,
) -> None:
    for cell in range(len(state)):
        mask, total = masks[state[cell]], sums[run[cell]]
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            total[indices[entry]] += data[entry] * np.float32(mask[indices[entry]])
