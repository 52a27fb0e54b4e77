"""Applying fitted models to one block: the one place where estimates meet measured values."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.sparse import per_entry, with_data
from .cells import Cells
from .layer import Filled
from .matrix import OnBlock
from .model import Model
from .scales.scale import Scale

OUTPUT_SCALES = ("input", "counts", "log1p")
#: The total of a cell under the logarithm of "log1p".
LOG1P_TOTAL = 1e4
#: Turns a block of the user's values into `Cells`.
Reads = OnBlock[Cells]


@dataclass(frozen=True)
class Filler:
    """Gives the result for a block of the user's values."""

    readers: Sequence[Reads]  # one per group
    models: Sequence[Model | None]  # likewise; None passes the group through
    group_of: np.ndarray  # per cell
    usable: np.ndarray  # per cell; the others pass through
    wanted: np.ndarray  # groups × genes: the columns that may change
    keep_measured: bool
    dense: bool
    dtype: np.dtype
    output_scale: str = "input"

    def __call__(self, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
        given = given.astype(self.dtype, copy=False)
        kind_of = 2 * self.group_of[rows] + self.usable[rows]
        kinds = np.unique(kind_of)
        if len(kinds) == 1:
            return self._fill_alike(given, rows)
        members = [np.flatnonzero(kind_of == kind) for kind in kinds]
        parts = [self._fill_alike(given[alike], rows[alike]) for alike in members]
        blocks = [part.values for part in parts]
        stacked = np.vstack(blocks) if self.dense else sp.vstack(blocks, format="csr")
        tallies: Counter[str] = Counter()
        for part in parts:
            tallies.update(part.tallies)
        return Filled(stacked[np.argsort(np.concatenate(members))], tallies)

    def _fill_alike(self, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
        group = self.group_of[rows[0]]
        model = self.models[group]
        reader = self.readers[group]
        if model is None or len(model.genes) == 0 or not self.usable[rows[0]]:
            if self.output_scale != "input":
                cells = reader(given, rows)
                given = self._converted(given, cells, cells.depth)
            return Filled(given.toarray() if self.dense else given)
        cells = reader(given, rows)
        estimate = model.predict(cells)
        genes = model.genes
        values = estimate.values
        if not (wanted := self.wanted[group, genes]).all():
            genes = genes[wanted]
            values = values.compress(wanted, axis=1)
        values = np.ascontiguousarray(values, np.float32)
        depth = cells.depth if estimate.depth is None else estimate.depth
        if self.output_scale == "input":
            if cells.scale.recovered:
                values *= cells.unit[:, None].astype(np.float32)
            cells.scale.apply_log(values)
        else:
            given = self._converted(given, cells, depth)
            if self.output_scale == "log1p":
                values *= (LOG1P_TOTAL / depth)[:, None].astype(np.float32)
                np.log1p(np.maximum(values, 0, out=values), out=values)
        result, n_filled = merge(given, values, genes, self.keep_measured, self.dense)
        return Filled(result, {**estimate.tallies, "n_filled": n_filled})

    def _converted(self, given: sp.csr_matrix, cells: Cells, depth: np.ndarray) -> sp.csr_matrix:
        """The measured values on the output's scale. Features other than genes stay as they are."""
        counts = cells.counts.data
        if self.output_scale == "log1p":
            counts = np.log1p(counts * (LOG1P_TOTAL / per_entry(cells.counts, depth)))
        if len(counts) == given.nnz:
            return with_data(given, counts.astype(given.dtype))
        data = given.data.copy()
        is_gene = cells.counts.getnnz(axis=0) > 0
        data[is_gene[given.indices]] = counts
        return with_data(given, data)


def check_output_scale(output_scale: str, scale: Scale) -> None:
    if output_scale == "counts" and not (scale.kind == "counts" or scale.recovered or scale.umi):
        raise ValueError(
            "output_scale='counts', but no counts can be recovered from these values, as from TPM. "
            "Use output_scale='input' or 'log1p'."
        )


def merge(
    given: sp.csr_matrix, values: np.ndarray, genes: np.ndarray, keep_measured: bool, dense: bool
) -> tuple[sp.csr_matrix | np.ndarray, int]:
    """`given` with `values` in the columns `genes`, and the number of zeros filled.

    Only finite, positive values are taken. With `keep_measured`, they go into zeros alone. `values` is overwritten.
    """
    values = values if dense else values.astype(given.dtype, copy=False)  # it is to hold measured values too
    arguments = given.data, given.indices, given.indptr, values, genes.astype(np.int32), keep_measured
    if dense:
        result = np.zeros(given.shape, given.dtype)
        return result, _merge_dense(*arguments, result)
    # Each gene's column in `values`, or for the others, -1 less the number of columns before it.
    place = (-1 - np.searchsorted(genes, np.arange(given.shape[1]))).astype(np.int32)
    place[genes] = np.arange(len(genes))
    room = values.size + given.nnz + 1  # what is never written costs no memory
    data = np.empty(room, given.dtype)
    indices = np.empty(room, np.int32)
    indptr = np.zeros_like(given.indptr)
    n_filled = _merge_sparse(*arguments, place, data, indices, indptr)
    return sp.csr_matrix((data[: indptr[-1]], indices[: indptr[-1]], indptr), shape=given.shape), n_filled


def add_columns(
    values: np.ndarray, measured: sp.csr_matrix, genes: np.ndarray, weights: np.ndarray, kept: float
) -> None:
    """At the non-zeros of measured[:, genes]: values = kept × values + weights × measured."""
    place = np.full(measured.shape[1], -1, np.int32)
    place[genes] = np.arange(len(genes))
    _add_columns(values, measured.data, measured.indices, measured.indptr, place, weights, np.float32(kept))


@kernel
def _add_columns(
    values: np.ndarray,
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    place: np.ndarray,
    weights: np.ndarray,
    kept: np.float32,
) -> None:
    for cell in range(len(values)):
        for entry in range(indptr[cell], indptr[cell + 1]):
            column = place[indices[entry]]
            if column >= 0:
                values[cell, column] = kept * values[cell, column] + weights[column] * data[entry]


@kernel
def _merge_dense(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    values: np.ndarray,
    genes: np.ndarray,
    keep_measured: bool,
    out: np.ndarray,
) -> int:
    n_filled = 0
    for cell in range(len(out)):
        row = out[cell]
        for entry in range(indptr[cell], indptr[cell + 1]):
            row[indices[entry]] = data[entry]
        for column in range(len(genes)):
            measured = row[genes[column]]
            value = values[cell, column]
            usable = (value > 0) & (value < np.inf)
            n_filled += usable & (measured == 0)
            row[genes[column]] = measured if keep_measured and measured > 0 else value if usable else 0
    return n_filled


@kernel
def _merge_sparse(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    values: np.ndarray,
    genes: np.ndarray,
    keep_measured: bool,
    place: np.ndarray,
    out_data: np.ndarray,
    out_indices: np.ndarray,
    out_indptr: np.ndarray,
) -> int:
    end = np.uint64(0)
    n_measured = 0
    others = np.empty(len(place) + 1, np.int64)  # a cell's entries outside `genes`
    for cell in range(len(values)):
        row = values[cell]
        n_others = 0
        for at in range(len(row)):  # apart, since this loop vectorises
            row[at] = row[at] if row[at] < np.inf else 0
        for entry in range(indptr[cell], indptr[cell + 1]):
            column = place[indices[entry]]
            others[n_others] = entry
            n_others += column < 0
            if column >= 0:
                row[column] = data[entry] if keep_measured else row[column]
                n_measured += row[column] > 0
        n_measured += n_others
        first = np.uint64(0)
        for other in range(n_others + 1):
            last = np.uint64(len(genes) if other == n_others else -1 - place[indices[others[other]]])
            for kept in range(first, last):  # written first and kept by advancing, since no branch could be predicted
                estimate = row[kept]
                out_data[end] = estimate
                out_indices[end] = genes[kept]
                end += np.uint64(estimate > 0)
            first = last
            if other < n_others:
                out_data[end] = data[others[other]]
                out_indices[end] = indices[others[other]]
                end += np.uint64(1)
        out_indptr[cell + 1] = end
    return int(end) - n_measured
