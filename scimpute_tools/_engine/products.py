"""Matrix products, row by row.

Unlike BLAS, a row's result does not depend on which other rows are in the block, not even in its last bit. So a value
near a threshold falls on the same side however the cells are cut into blocks.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from .._jit import kernel


def product(weights: sp.csr_matrix | np.ndarray, table: np.ndarray) -> np.ndarray:
    """`weights @ table`, in float32."""
    out = np.empty((weights.shape[0], table.shape[1]), np.float32)
    _product(*rows_of(weights), np.ascontiguousarray(table, np.float32), out)
    return out


def sparse_product(left: sp.csr_matrix, right: sp.csr_matrix) -> np.ndarray:
    """`left @ right`, dense, in float32."""
    out = np.zeros((left.shape[0], right.shape[1]), np.float32)
    _sparse_product(*rows_of(left), *rows_of(right), out)
    return out


def rows_of(matrix: sp.csr_matrix | np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Values, columns and row offsets, in one set of types. Unsigned columns spare kernels a test for wrapping."""
    if isinstance(matrix, np.ndarray):
        n_rows, width = matrix.shape
        parts = matrix.ravel(), np.tile(np.arange(width, dtype=np.int32), n_rows), np.arange(n_rows + 1) * width
    else:
        parts = matrix.data, matrix.indices, matrix.indptr
    return np.asarray(parts[0], np.float32), np.asarray(parts[1], np.int32).view(np.uint32), parts[2].astype(np.int64)


@kernel
def _product(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(out)):
        total = out[row]
        total[:] = 0
        entry, end = indptr[row], indptr[row + 1]
        while entry + 4 <= end:  # four rows of the table for each pass over the total
            a, b, c, d = data[entry], data[entry + 1], data[entry + 2], data[entry + 3]
            p, q, r, s = indices[entry], indices[entry + 1], indices[entry + 2], indices[entry + 3]
            for column in range(len(total)):
                total[column] += (
                    a * table[p, column] + b * table[q, column] + c * table[r, column] + d * table[s, column]
                )
            entry += 4
        for last in range(entry, end):
            a, p = data[last], indices[last]
            for column in range(len(total)):
                total[column] += a * table[p, column]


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
