"""Matrix products, row by row.

Unlike BLAS, a row's result does not depend on which other rows are in the block, not even in its last bit. So a value
near a threshold falls on the same side however the cells are cut into blocks.
"""

from __future__ import annotations

from functools import partial

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .simd import STRIP, csr_product, dense_product
from .workers import Workers

#: A CSR matrix as kernels take it, from `rows_of`.
Csr = tuple[np.ndarray, np.ndarray, np.ndarray]


def product(
    weights: sp.csr_matrix | np.ndarray,
    table: np.ndarray,
    workers: Workers | None = None,
    rows: np.ndarray | None = None,
) -> np.ndarray:
    """`weights[rows] @ table`, in float32."""
    if weights.shape[1] != len(table):  # the kernels would read past the table's end
        raise ValueError(f"Cannot multiply matrices of shapes {weights.shape} and {table.shape}.")
    padded, n_rows = widened(table), weights.shape[0] if rows is None else len(rows)
    out = np.empty((n_rows, padded.shape[1]), np.float32)
    if isinstance(weights, np.ndarray):
        work, chosen = dense_product, np.ascontiguousarray(weights if rows is None else weights[rows], np.float32)
    else:
        work, chosen = partial(csr_product, *rows_of(weights)), np.arange(n_rows) if rows is None else rows
    if workers is None:
        work(chosen, padded, out)
    else:
        workers.map(lambda part: work(chosen[part], padded, out[part]), workers.shares(n_rows))
    return np.ascontiguousarray(out[:, : table.shape[1]])


def widened(table: np.ndarray) -> np.ndarray:
    """As the kernels of `simd` need it: contiguous float32, and padded with zeros to at least one strip."""
    ready = table.shape[1] >= STRIP and table.dtype == np.float32 and table.flags.c_contiguous
    if ready and table.flags.writeable and (table.shape[1] > STRIP or table.ctypes.data % 64 == 0):
        return table
    padded = aligned_zeros((len(table), max(STRIP, table.shape[1])))
    padded[:, : table.shape[1]] = table
    return padded


def sparse_product(left: sp.csr_matrix, right: sp.csr_matrix, add_to: np.ndarray | None = None) -> np.ndarray:
    """`left @ right`, dense, in float32; or that added to `add_to`, in place."""
    if left.shape[1] != right.shape[0]:
        raise ValueError(f"Cannot multiply matrices of shapes {left.shape} and {right.shape}.")
    out = np.zeros((left.shape[0], right.shape[1]), np.float32) if add_to is None else add_to
    _sparse_product(*rows_of(left), *rows_of(right), out)
    return out


def aligned_zeros(shape: tuple[int, int]) -> np.ndarray:
    """A float32 table that starts on a cache line. Its strips then touch fewer lines, and are summed faster."""
    memory = np.zeros(shape[0] * shape[1] + 15, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: shape[0] * shape[1]].reshape(shape)


def rows_of(matrix: sp.csr_matrix) -> Csr:
    """Values, columns and row offsets (of CSC, the reverse), in one set of types.

    Unsigned columns spare kernels a test for wrapping.
    """
    data, indices = np.ascontiguousarray(matrix.data, np.float32), np.ascontiguousarray(matrix.indices, np.int32)
    return data, indices.view(np.uint32), matrix.indptr.astype(np.int64)


@kernel
def _sparse_product(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    right_data: np.ndarray,
    right_indices: np.ndarray,
    right_indptr: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(len(out)):
        total = out[row]
        for entry in range(indptr[row], indptr[row + 1]):
            value, inner = data[entry], indices[entry]
            for other in range(np.uint64(right_indptr[inner]), np.uint64(right_indptr[inner + 1])):
                total[right_indices[other]] += value * right_data[other]
