"""A few columns of a matrix that is stored by rows."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.sparse import take_columns
from .._numerics.workers import Workers, slices
from .matrix import Matrix, canonical


def read_columns(matrix: Matrix, columns: np.ndarray, workers: Workers) -> sp.csr_matrix:
    """Those columns, which are distinct, in their order. Of a matrix in memory, nothing else is copied."""
    array: Any = getattr(matrix, "array", None)
    if isinstance(array, np.ndarray):
        return canonical(array[:, columns])
    if not sp.issparse(array):
        rows = np.arange(matrix.shape[0])
        blocks = matrix.map(lambda block, _: take_columns(block, columns), rows, workers, "Reading")
        return sp.vstack(list(blocks), format="csr")
    place = np.full(matrix.shape[1], -1, np.int32)
    place[columns] = np.arange(len(columns))
    indices = array.indices.view(f"u{array.indices.itemsize}")
    found = workers.map(lambda part: part.start + _find(indices[part], place), slices(int(array.indptr[-1]), 2**21))
    entries = np.concatenate([np.empty(0, np.int64), *found])
    parts = array.data[entries], place[array.indices[entries]], np.searchsorted(entries, array.indptr)
    return canonical(sp.csr_matrix(parts, shape=(matrix.shape[0], len(columns))))


@kernel
def _find(indices: np.ndarray, place: np.ndarray) -> np.ndarray:
    found, count = np.empty(len(indices), np.int64), 0
    for entry in range(len(indices)):
        if place[indices[entry]] >= 0:
            found[count] = entry
            count += 1
    return found[:count].copy()
