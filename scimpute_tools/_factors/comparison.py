"""What the cells' own model and a reference each expect of a sample of those cells, beside its counts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._jit import kernel
from .._numerics.elementary import log
from .._numerics.products import rows_of
from .._numerics.sparse import add_rows
from .._numerics.workers import Workers, slices
from .model import FittedModel
from .sample import Signal, exposure_of
from .transfer import Clusters

#: The shares that the reference may have in a rate. Eight fill a vector register.
WEIGHTS = np.array([0, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 1], np.float32)
_TINY = np.float32(1e-6)


class Expected(NamedTuple):
    """Of one model."""

    totals: np.ndarray  # clusters × genes, each cell in its nearest cluster
    at_values: np.ndarray  # at the non-zero values


@dataclass(frozen=True)
class Comparison:
    signal: Signal
    own: Expected
    borrowed: Expected  # by the reference, with the own model's effects of the groups
    #: Clusters × genes: what the reference, as it stands, expects of all members of each cluster.
    unshifted: np.ndarray

    @classmethod
    def of(
        cls, own: FittedModel, reference: FittedModel, cells: Cells, clusters: Clusters, workers: Workers
    ) -> Comparison:
        signal = Signal.of(cells, own.known.size[cells.rows], own.umi)
        of_chunk = partial(_of_chunk, own, reference, cells.rows, signal.values, clusters)
        totals = np.zeros((3, len(clusters), len(own.genes.level)), np.float32)
        at_values = []
        for chunk_totals, chunk_values in workers.stream(of_chunk, slices(len(cells), 1024), "Comparing"):
            totals += chunk_totals
            at_values += chunk_values
        ours, theirs = np.hstack(at_values)
        return cls(signal, Expected(totals[0], ours), Expected(totals[1], theirs), totals[2])

    def log_likelihoods(self, kind: np.ndarray, added_level: np.ndarray, ratio: np.ndarray) -> np.ndarray:
        """Two kinds of cells × genes × WEIGHTS: the terms of Poisson's that the non-zero values give.

        The own model's rates are raised by `added_level`, and the reference's multiplied by `ratio`.
        """
        sums = np.zeros((2, len(ratio), len(WEIGHTS)), np.float32)
        expected = self.own.at_values, self.borrowed.at_values
        _add_logs(*rows_of(self.signal.values), *expected, kind, self.signal.exposure, added_level, ratio, sums)
        return sums


def _of_chunk(
    own: FittedModel, reference: FittedModel, rows: np.ndarray, values: sp.csr_matrix, clusters: Clusters, chunk: slice
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The three totals of a `Comparison`, and for a few cells at a time both expectations at their non-zero values."""
    totals = np.zeros((3, len(clusters), values.shape[1]), np.float32)
    at_values = []
    pooled = reference.pooled()
    for cells in np.array_split(np.arange(len(rows))[chunk], -(-len(rows[chunk]) // 128)):
        ours, theirs = own.known[rows[cells]], reference.known[rows[cells]]
        our_exposure, their_exposure = exposure_of(ours.size, own.umi), exposure_of(theirs.size, own.umi)
        rates, borrowed = own.rates(ours), pooled.rates(theirs)
        unshifted = borrowed.copy() if reference.effects.table.nnz else borrowed
        reference.effects.apply(unshifted, theirs)
        totals[2] += clusters.members[:, cells].multiply(their_exposure).tocsr() @ unshifted
        own.effects.apply(borrowed, ours)
        add_rows(rates, our_exposure, clusters.nearest[cells], totals[0])
        add_rows(borrowed, their_exposure, clusters.nearest[cells], totals[1])
        spans = values.indptr[cells[0] : cells[-1] + 2]
        at_values.append(_at_entries(rates, our_exposure, borrowed, their_exposure, values.indices, spans))
    return totals, at_values


@kernel
def _at_entries(
    first: np.ndarray,
    first_exposure: np.ndarray,
    second: np.ndarray,
    second_exposure: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
) -> np.ndarray:
    found = np.empty((2, indptr[-1] - indptr[0]), np.float32)
    for cell in range(len(first)):
        for entry in range(indptr[cell], indptr[cell + 1]):
            found[0, entry - indptr[0]] = first[cell, indices[entry]] * first_exposure[cell]
            found[1, entry - indptr[0]] = second[cell, indices[entry]] * second_exposure[cell]
    return found


@kernel
def _add_logs(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    own: np.ndarray,
    borrowed: np.ndarray,
    kind: np.ndarray,
    exposure: np.ndarray,
    added_level: np.ndarray,
    ratio: np.ndarray,
    sums: np.ndarray,
) -> None:
    for cell in range(len(kind)):
        for entry in range(indptr[cell], indptr[cell + 1]):
            gene, value = indices[entry], data[entry]
            # Relative to the own model, so that the sums stay small enough for float32.
            ours = own[entry] + added_level[gene] * exposure[cell] + _TINY
            change = (borrowed[entry] * ratio[gene] + _TINY) / ours - np.float32(1)
            row = sums[kind[cell], gene]
            for option in range(len(row)):
                row[option] += value * log(max(np.float32(1) + WEIGHTS[option] * change, _TINY))
