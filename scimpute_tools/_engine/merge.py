"""The one place where estimates meet measured values."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from .._jit import kernel


def merge(
    given: sp.csr_matrix, values: np.ndarray, genes: np.ndarray, keep_measured: bool, dense: bool
) -> tuple[sp.csr_matrix | np.ndarray, int]:
    """`given` with `values` in the columns `genes`, and the number of zeros filled.

    Only finite, positive values are taken. With `keep_measured`, they go into zeros alone.
    """
    arguments = given.data, given.indices, given.indptr, values, genes.astype(np.int32), keep_measured
    if dense:
        result = np.zeros(given.shape, given.dtype)
        return result, _merge_dense(*arguments, result)
    place = np.full(given.shape[1], -1, np.int32)
    place[genes] = np.arange(len(genes))
    room = np.count_nonzero(values > 0) + given.nnz + 1
    data, indices, indptr = np.empty(room, given.dtype), np.empty(room, np.int32), np.zeros_like(given.indptr)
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
            measured, value = row[genes[column]], values[cell, column]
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
    end = n_filled = 0
    for cell in range(len(values)):
        row = values[cell]
        column = 0
        for entry in range(indptr[cell], indptr[cell + 1] + 1):
            past_last = entry == indptr[cell + 1]
            gene = len(place) if past_last else indices[entry]
            start = end
            while column < len(genes) and genes[np.uint64(column)] < gene:  # unsigned: no test for wrapping
                # Written first and kept by advancing, since a branch here could not be predicted.
                estimate = row[np.uint64(column)]
                out_data[np.uint64(end)], out_indices[np.uint64(end)] = estimate, genes[np.uint64(column)]
                end += (estimate > 0) & (estimate < np.inf)
                column += 1
            n_filled += end - start
            if past_last:
                break
            value = data[entry]
            estimated = place[gene] >= 0
            column += estimated
            if estimated and not keep_measured:
                value = row[place[gene]]
                if not 0 < value < np.inf:
                    continue
            out_data[end], out_indices[end] = value, gene
            end += 1
        out_indptr[cell + 1] = end
    return n_filled
