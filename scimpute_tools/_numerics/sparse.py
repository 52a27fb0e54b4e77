"""Small operations on CSR matrices. They spare the copies and conversions that scipy's own would make."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .workers import SERIAL, Workers, slices

_BLANK = vars(sp.csr_matrix((1, 1)))


def dense(block: Any) -> np.ndarray:
    return block.toarray() if sp.issparse(block) else np.asarray(block)


def keep_columns(block: sp.csr_matrix, keep: np.ndarray) -> sp.csr_matrix:
    """`block` in the same shape, with the other columns emptied."""
    if keep.all():
        return block
    block = block.copy()
    block.data[~keep[block.indices]] = 0
    block.eliminate_zeros()
    return block


def csr_of(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, shape: tuple[int, int]) -> sp.csr_matrix:
    """A matrix of these very arrays, unchecked. scipy would copy any that is a small part of a larger one."""
    if indices.dtype != np.int32 or len(data) >= 2**31:
        return sp.csr_matrix((data, indices, indptr), shape=shape)
    # scipy's constructor holds the GIL for longer than many of our kernels run.
    matrix = sp.csr_matrix.__new__(sp.csr_matrix)
    vars(matrix).update(_BLANK, _shape=(int(shape[0]), int(shape[1])))
    matrix.data, matrix.indices, matrix.indptr = data, indices, indptr.astype(np.int32, copy=False)
    return matrix


def with_data(pattern: sp.csr_matrix, data: np.ndarray) -> sp.csr_matrix:
    """Other values at the same entries. Shares the index arrays, so neither matrix may be edited in place."""
    return csr_of(data, pattern.indices, pattern.indptr, pattern.shape)


def per_entry(block: sp.csr_matrix, per_row: np.ndarray) -> np.ndarray:
    """Each row's value, repeated for its stored entries."""
    return np.repeat(per_row, np.diff(block.indptr))


def scale_rows(block: sp.csr_matrix, per_row: np.ndarray) -> sp.csr_matrix:
    """Each row times its factor, in the values' own type. Shares the index arrays, as `with_data` does."""
    return with_data(block, block.data * per_entry(block, per_row.astype(block.dtype)))


def non_zeros(block: sp.csr_matrix) -> sp.csr_matrix:
    """One at each stored entry."""
    return with_data(block, np.ones_like(block.data))


def membership(labels: np.ndarray, n_labels: int | None = None) -> sp.csr_matrix:
    """Labels × items, one where the item has the label. A product with it sums the rows of each label."""
    sizes, items = np.bincount(labels, minlength=n_labels or 0), np.argsort(labels, kind="stable").astype(np.int32)
    return csr_of(np.ones(len(labels), np.float32), items, np.append(0, sizes.cumsum()), (len(sizes), len(labels)))


def averaging(labels: np.ndarray) -> sp.csr_matrix:
    """Like `membership`, but a product with it gives each label's mean row. Every label must occur."""
    return scale_rows(membership(labels), 1 / np.bincount(labels))


@kernel
def add_rows(values: np.ndarray, weights: np.ndarray, labels: np.ndarray, totals: np.ndarray) -> None:
    """`np.add.at(totals, labels, weights[:, None] * values)`, many times as fast."""
    for row in range(len(values)):
        own, weight, total = values[row], weights[row], totals[labels[row]]
        for column in range(len(own)):
            total[column] += weight * own[column]


def column_sums(block: sp.csr_matrix) -> np.ndarray:
    """Column totals in float64, whatever the values' type."""
    return _column_sums(block.data, block.indices, block.shape[1])


@kernel
def _column_sums(data: np.ndarray, indices: np.ndarray, n_columns: int) -> np.ndarray:
    totals = np.zeros(n_columns)
    for entry in range(len(data)):
        totals[np.uint64(indices[entry])] += data[entry]
    return totals


def row_sums(block: sp.csr_matrix) -> np.ndarray:
    """Row totals in float64, whatever the values' type."""
    return _row_sums(block.data, block.indptr.astype(np.int64))


@kernel
def _row_sums(data: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    totals = np.empty(len(indptr) - 1)
    for row in range(len(totals)):
        values, total = data[indptr[row] : indptr[row + 1]], 0.0
        for at in range(len(values)):
            total += values[at]
        totals[row] = total
    return totals


def row_minima(block: sp.csr_matrix) -> np.ndarray:
    """Each row's smallest stored value. No row may be empty."""
    return np.minimum.reduceat(block.data, block.indptr[:-1])


def row_maxima(block: sp.csr_matrix) -> np.ndarray:
    """Each row's largest stored value. No row may be empty."""
    return np.maximum.reduceat(block.data, block.indptr[:-1])


def transposed(block: sp.csr_matrix, workers: Workers) -> sp.csr_matrix:
    """`block.T` as CSR, by a counting sort on several threads."""
    parts = slices(block.shape[0], 1 + block.shape[0] // workers.count)
    columns = block.indices.view(np.uint32)
    counts = np.zeros((len(parts), block.shape[1]), np.int64)
    spans = [slice(block.indptr[part.start], block.indptr[part.stop]) for part in parts]
    workers.map(lambda number: _count(columns[spans[number]], counts[number]), range(len(parts)))
    indptr = np.r_[0, np.cumsum(counts.sum(axis=0))]
    places = (indptr[:-1] + np.cumsum(counts, axis=0) - counts).astype(np.uint32)
    data, indices = np.empty_like(block.data), np.empty_like(block.indices)

    def scatter(number: int) -> None:
        part = parts[number]
        _scatter(block.data, columns, block.indptr, part.start, part.stop, places[number], data, indices)

    workers.map(scatter, range(len(parts)))
    return sp.csr_matrix((data, indices, indptr.astype(np.int32)), shape=block.shape[::-1])


@kernel
def _count(columns: np.ndarray, counts: np.ndarray) -> None:
    for column in columns:
        counts[column] += 1


@kernel
def _scatter(
    data: np.ndarray,
    columns: np.ndarray,
    indptr: np.ndarray,
    first: int,
    last: int,
    places: np.ndarray,
    out_data: np.ndarray,
    out_rows: np.ndarray,
) -> None:
    for row in range(first, last):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            place = places[columns[entry]]
            out_data[place], out_rows[place] = data[entry], row
            places[columns[entry]] += np.uint32(1)


def take_columns(block: Any, columns: np.ndarray | None) -> Any:
    """Those columns of a sparse or dense block, or with None all."""
    if columns is None:
        return block
    return block[:, columns].sorted_indices() if sp.issparse(block) else block.take(columns, axis=1)


def select_columns(block: sp.csr_matrix, rows: np.ndarray, columns: np.ndarray) -> sp.csr_matrix:
    """`block[rows][:, columns]` of a float32 block, for rising columns."""
    place = np.full(block.shape[1], -1, np.int32)
    place[columns] = np.arange(len(columns))
    room = int((block.indptr[rows + 1] - block.indptr[rows]).sum()) + 1
    data, indices, indptr = np.empty(room, np.float32), np.empty(room, np.int32), np.zeros(len(rows) + 1, np.int64)
    _select(block.data, block.indices.view(np.uint32), block.indptr, rows, place, data, indices, indptr)
    return csr_of(data[: indptr[-1]], indices[: indptr[-1]], indptr, (len(rows), len(columns)))


@kernel
def _select(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    rows: np.ndarray,
    place: np.ndarray,
    out_data: np.ndarray,
    out_indices: np.ndarray,
    out_indptr: np.ndarray,
) -> None:
    end = np.uint64(0)
    for at in range(len(rows)):
        for entry in range(np.uint64(indptr[rows[at]]), np.uint64(indptr[rows[at] + 1])):
            column = place[indices[entry]]
            out_data[end], out_indices[end] = data[entry], column  # kept by advancing, which saves a branch
            end += np.uint64(column >= 0)
        out_indptr[at + 1] = end


def take_rows(table: Any, places: np.ndarray, workers: Workers = SERIAL) -> Any:
    """Those rows of an array or a CSR matrix, with zeros where the place is -1. A matrix may share its arrays."""
    if not sp.issparse(table):
        taken = table[places]
        taken[places < 0] = 0
        return taken
    # Unlike scipy, this releases the GIL, and converts no indices where their types are mixed, as in a large h5ad.
    starts = table.indptr[places].astype(np.int64)
    ends = np.where(places < 0, starts, table.indptr[places + 1])
    data, indices = gather_spans([table.data, table.indices], starts, ends, workers)
    return csr_of(data, indices, np.append(0, np.cumsum(ends - starts)), (len(places), table.shape[1]))


def gather_spans(
    arrays: list[np.ndarray], starts: np.ndarray, ends: np.ndarray, workers: Workers = SERIAL
) -> list[np.ndarray]:
    """Each array's values in these spans, one after another. If the spans adjoin, nothing is copied."""
    if len(starts) and np.array_equal(starts[1:], ends[:-1]):
        return [array[starts[0] : ends[-1]] for array in arrays]

    def gathered(array: np.ndarray) -> np.ndarray:
        out = np.empty((ends - starts).sum(), array.dtype)
        source = np.ascontiguousarray(array).view(np.uint8)  # as bytes, so that one kernel serves all types
        _copy_spans(source, starts * array.itemsize, ends * array.itemsize, out.view(np.uint8))
        return out

    return workers.map(gathered, arrays)


@kernel
def _copy_spans(source: np.ndarray, starts: np.ndarray, ends: np.ndarray, out: np.ndarray) -> None:
    for span in range(len(starts)):
        own = source[starts[span] : ends[span]]
        for at in range(len(own)):
            out[at] = own[at]
        out = out[len(own) :]
