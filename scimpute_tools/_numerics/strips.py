"""Sparse matrices that are strips of columns side by side, each strip dense in a few rows and empty in the rest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .products import Csr, rows_of
from .sparse import csr_of

#: By the strip's number: its rising rows, and their values.
Strips: TypeAlias = Mapping[int, tuple[np.ndarray, np.ndarray]]


def strips_of(matrix: sp.csr_matrix, width: int) -> Strips:
    """Every strip, even one without rows."""
    n_strips = matrix.shape[1] // width
    starts, rows, values = _split(*_sorted_rows(matrix), width, n_strips)
    parts = {number: slice(starts[number], starts[number + 1]) for number in range(n_strips)}
    return {number: (rows[part], values[part]) for number, part in parts.items()}


def from_strips(strips: Strips, width: int, shape: tuple[int, int]) -> sp.csr_matrix:
    """`shape` counts rows and strips. Values that are narrower than `width` leave the last columns empty."""
    lengths = np.zeros(shape[0] + 1, np.int64)
    for rows, values in strips.values():
        lengths[rows + 1] += values.shape[1]
    indptr = np.cumsum(lengths)
    data, indices, ends = np.empty(indptr[-1], np.float32), np.empty(indptr[-1], np.int32), indptr[:-1].copy()
    for number, (rows, values) in sorted(strips.items()):
        _append(rows.astype(np.int64), np.ascontiguousarray(values, np.float32), number * width, ends, data, indices)
    return csr_of(data, indices, indptr, (shape[0], shape[1] * width))


def widened_entries(heads: sp.csr_matrix, tails: np.ndarray, lengths: np.ndarray) -> sp.csr_matrix:
    """Each column of `heads` becomes a strip, in which each entry is followed by the start of its row of `tails`.

    `lengths` says for each strip how much of that row is kept.
    """
    ends = np.append(0, np.cumsum(1 + lengths[heads.indices]))
    data = np.empty(ends[-1], np.float32)
    indices = np.empty(ends[-1], np.int32)
    _widen(heads.data, heads.indices, tails, ends, data, indices)
    return csr_of(data, indices, ends[heads.indptr], (heads.shape[0], heads.shape[1] * (1 + tails.shape[1])))


def narrowed(matrix: sp.csr_matrix, width: int) -> tuple[sp.csr_matrix, np.ndarray]:
    """The `heads` and `tails` that `widened_entries` made the matrix of."""
    heads, strips, indptr, tails = _narrow(*_sorted_rows(matrix), width)
    return csr_of(heads, strips, indptr, (matrix.shape[0], matrix.shape[1] // width)), tails


def _sorted_rows(matrix: sp.csr_matrix) -> Csr:
    return rows_of(matrix if matrix.has_sorted_indices else matrix.sorted_indices())


@kernel
def _widen(
    heads: np.ndarray, strips: np.ndarray, tails: np.ndarray, ends: np.ndarray, data: np.ndarray, indices: np.ndarray
) -> None:
    for entry in range(len(heads)):
        start = ends[entry]
        first_column = strips[entry] * (1 + tails.shape[1])
        for column in range(ends[entry + 1] - start):
            data[start + column] = tails[entry, column - 1] if column else heads[entry]
            indices[start + column] = first_column + column


@kernel
def _narrow(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    step = np.uint32(width)
    n_heads = 0
    for column in indices:
        if column % step == 0:
            n_heads += 1
    heads = np.empty(n_heads, np.float32)
    strips = np.empty(n_heads, np.int32)
    tails = np.zeros((n_heads, width - 1), np.float32)
    head_indptr = np.zeros(len(indptr), np.int64)
    head = -1
    for row in range(len(indptr) - 1):
        first_column = -width
        for entry in range(indptr[row], indptr[row + 1]):
            offset = np.int64(indices[entry]) - first_column
            if 0 < offset < width:
                tails[head, offset - 1] = data[entry]
            elif indices[entry] % step == 0:
                head += 1
                first_column = indices[entry] // width * width
                heads[head] = data[entry]
                strips[head] = first_column // width
        head_indptr[row + 1] = head + 1
    return heads, strips, head_indptr, tails


@kernel
def _split(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, width: int, n_strips: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    starts = np.zeros(n_strips + 1, np.int64)
    for row in range(len(indptr) - 1):
        entry = indptr[row]
        while entry < indptr[row + 1]:
            strip, entry = _run_from(entry, indptr[row + 1], indices, width)
            starts[strip + 1] += 1
    starts = np.cumsum(starts)
    places = starts[:-1].copy()
    rows = np.empty(starts[-1], np.int64)
    values = np.zeros((starts[-1], width), np.float32)
    for row in range(len(indptr) - 1):
        entry = indptr[row]
        while entry < indptr[row + 1]:
            strip, end = _run_from(entry, indptr[row + 1], indices, width)
            rows[places[strip]] = row
            target, first_column = values[places[strip]], np.uint32(strip * width)
            for at in range(np.uint64(entry), np.uint64(end)):
                target[indices[at] - first_column] = data[at]
            places[strip] += 1
            entry = end
    return starts, rows, values


@kernel
def _run_from(entry: int, row_end: int, indices: np.ndarray, width: int) -> tuple[int, int]:
    """This entry's strip, and where the row's entries in it end. They mostly fill it, so the search goes backwards."""
    strip = indices[entry] // width
    end = min(entry + width, row_end)
    while indices[end - 1] >= (strip + 1) * width:
        end -= 1
    return strip, end


@kernel
def _append(
    rows: np.ndarray, values: np.ndarray, first: int, ends: np.ndarray, data: np.ndarray, indices: np.ndarray
) -> None:
    for at in range(len(rows)):
        end = ends[rows[at]]
        for column in range(values.shape[1]):
            data[end + column], indices[end + column] = values[at, column], first + column
        ends[rows[at]] += values.shape[1]
