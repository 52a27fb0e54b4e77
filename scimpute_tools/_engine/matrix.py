"""Reading rows from any kind of matrix, always as the same kind of CSR."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.sparse import csr_of, take_columns, take_rows
from .._numerics.workers import Workers, slices

Result = TypeVar("Result")
#: A function of a block of the user's values, and of its rows.
OnBlock = Callable[[sp.csr_matrix, np.ndarray], Result]

#: Cells × genes in one block. Bounds the memory of every thread.
BLOCK_ENTRIES = 2**22
#: So many cells spread any fixed cost of a block thinly enough. Longer blocks would leave threads without work.
LONGEST_BLOCK = 4096


def block_rows(n_genes: int) -> int:
    return int(np.clip(BLOCK_ENTRIES // max(n_genes, 1), 1, 2048))


def canonical(block: Any) -> sp.csr_matrix:
    """As CSR: floats, 32-bit sorted indices, no duplicates and no stored zeros. It may share the arrays of `block`."""
    # Wide integers go to float64 so that they stay exact.
    narrow = block.dtype.itemsize <= (4 if block.dtype.kind == "f" else 2)
    dtype = np.float32 if narrow else np.float64
    if sp.issparse(block):
        block = block.tocsr()
        types = (block.data, dtype), (block.indices, np.int32), (block.indptr, np.int32)
        # Kernels are compiled for writable arrays, though none writes to these.
        data, indices, indptr = (np.require(part, kind, ["C", "W", "E"]) for part, kind in types)
        result = csr_of(data[: indptr[-1]], indices[: indptr[-1]], indptr, block.shape)
        if _is_canonical(result.data, result.indices, result.indptr):
            result.has_canonical_format = True
            return result
        result = result.copy()
        result.sum_duplicates()
        result.eliminate_zeros()
        return result
    block = np.asarray(block, dtype)
    stored = block != 0
    columns = np.broadcast_to(np.arange(block.shape[1], dtype=np.int32), block.shape)
    indptr = np.r_[0, np.cumsum(stored.sum(axis=1))].astype(np.int32)
    return sp.csr_matrix((block[stored], columns[stored], indptr), shape=block.shape)


@kernel
def _is_canonical(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray) -> bool:
    faults = 0
    for at in range(len(data)):
        faults += data[at] == 0
    for row in range(len(indptr) - 1):
        columns = indices[indptr[row] : indptr[row + 1]]
        for at in range(len(columns) - 1):
            faults += columns[at] >= columns[at + 1]
    return faults == 0


class Matrix:
    """A cells × genes array that can be indexed by rows: any in memory, or a dense one on disk."""

    def __init__(self, array: Any) -> None:
        self.is_sparse: bool = sp.issparse(array)
        self.array = array.tocsr() if sp.issparse(array) else array
        self.shape: tuple[int, int] = tuple(array.shape)
        self.dtype = np.dtype(array.dtype)

    def take(self, rows: np.ndarray) -> sp.csr_matrix:
        """These rows, which are in rising order."""
        if len(rows) and sp.issparse(getattr(self, "array", None)):
            return self._read(rows)
        parts = [self._read(rows[part]) for part in slices(len(rows), block_rows(self.shape[1]))]
        return parts[0] if len(parts) == 1 else sp.vstack(parts, format="csr")

    def map(
        self, function: OnBlock[Result], rows: np.ndarray, workers: Workers, label: str, stretch: int = 1
    ) -> Iterator[Result]:
        """`function(block, its rows)` for one block of `rows` after another. `stretch` makes the blocks longer."""
        step = min(stretch * block_rows(self.shape[1]), LONGEST_BLOCK)
        parts = [rows[part] for part in slices(len(rows), step)]
        return workers.stream(partial(self._apply, function), parts, label)

    def _apply(self, function: OnBlock[Result], rows: np.ndarray) -> Result:
        return function(self._read(rows), rows)

    def _read(self, rows: np.ndarray) -> sp.csr_matrix:
        if sp.issparse(self.array):
            return canonical(take_rows(self.array, rows))
        contiguous = rows[-1] - rows[0] + 1 == len(rows)
        return canonical(self.array[int(rows[0]) : int(rows[-1]) + 1] if contiguous else self.array[rows])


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
    found = np.empty(len(indices), np.int64)
    count = 0
    for entry in range(len(indices)):
        if place[indices[entry]] >= 0:
            found[count] = entry
            count += 1
    return found[:count].copy()
