"""Reading rows from any kind of matrix, always as the same kind of CSR."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import scipy.sparse as sp

from .workers import Workers, slices

Result = TypeVar("Result")

#: Cells × genes in one block. Bounds the memory of every thread.
BLOCK_ENTRIES = 2**22


def block_rows(n_genes: int) -> int:
    return int(np.clip(BLOCK_ENTRIES // max(n_genes, 1), 1, 2048))


def canonical(block: Any) -> sp.csr_matrix:
    """A copy as CSR: floats, 32-bit sorted indices, no duplicates and no stored zeros."""
    # Wide integers go to float64 so that they stay exact.
    narrow = block.dtype.itemsize <= (4 if block.dtype.kind == "f" else 2)
    dtype = np.float32 if narrow else np.float64
    if sp.issparse(block):
        block = block.tocsr()
        parts = np.array(block.data, dtype), np.array(block.indices, np.int32), np.array(block.indptr, np.int32)
        result = sp.csr_matrix(parts, shape=block.shape)
        result.sum_duplicates()
        result.eliminate_zeros()
        return result
    block = np.asarray(block, dtype)
    stored = block != 0
    columns = np.broadcast_to(np.arange(block.shape[1], dtype=np.int32), block.shape)
    indptr = np.r_[0, np.cumsum(stored.sum(axis=1))].astype(np.int32)
    return sp.csr_matrix((block[stored], columns[stored], indptr), shape=block.shape)


class Matrix:
    """A cells × genes array that can be indexed by rows: any in memory, or a dense one on disk."""

    #: `map` makes its blocks this many times the usual length.
    stretch = 1

    def __init__(self, array: Any) -> None:
        self.is_sparse: bool = sp.issparse(array)
        self.array = array.tocsr() if sp.issparse(array) else array
        self.shape: tuple[int, int] = tuple(array.shape)
        self.dtype = np.dtype(array.dtype)

    def take(self, rows: np.ndarray) -> sp.csr_matrix:
        """These rows, which are in rising order."""
        parts = [self._read(rows[part]) for part in slices(len(rows), block_rows(self.shape[1]))]
        return parts[0] if len(parts) == 1 else sp.vstack(parts, format="csr")

    def map(
        self, function: Callable[[sp.csr_matrix, np.ndarray], Result], rows: np.ndarray, workers: Workers, label: str
    ) -> Iterator[Result]:
        """`function(block, its rows)` for one block of `rows` after another."""
        parts = [rows[part] for part in slices(len(rows), self.stretch * block_rows(self.shape[1]))]
        return workers.stream(partial(self._apply, function), parts, label)

    def _apply(self, function: Callable[[sp.csr_matrix, np.ndarray], Result], rows: np.ndarray) -> Result:
        return function(self._read(rows), rows)

    def _read(self, rows: np.ndarray) -> sp.csr_matrix:
        if sp.issparse(self.array):
            return canonical(gather_rows(self.array, rows))
        contiguous = rows[-1] - rows[0] + 1 == len(rows)
        return canonical(self.array[int(rows[0]) : int(rows[-1]) + 1] if contiguous else self.array[rows])


def gather_rows(array: sp.csr_matrix, rows: np.ndarray) -> sp.csr_matrix:
    """`array[rows]`. Where the index types are mixed, as in a large h5ad, scipy would convert all of them each time."""
    starts, ends = array.indptr[rows].astype(np.int64), array.indptr[rows + 1].astype(np.int64)
    indptr = np.r_[0, np.cumsum(ends - starts)]
    if ends[-1] - starts[0] == indptr[-1]:
        entries: Any = slice(starts[0], ends[-1])
    else:
        entries = np.arange(indptr[-1]) + np.repeat(starts - indptr[:-1], ends - starts)
    return sp.csr_matrix((array.data[entries], array.indices[entries], indptr), shape=(len(rows), array.shape[1]))
