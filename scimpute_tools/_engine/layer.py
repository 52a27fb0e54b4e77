"""A layer that has not been worked out yet, and gathering its blocks in memory without holding them twice."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._numerics.workers import Workers, spaced
from .matrix import Matrix, OnBlock


@dataclass(frozen=True)
class Filled:
    """A layer, or one block of it."""

    values: sp.csr_matrix | np.ndarray
    #: Events to count over all blocks and report in `uns`.
    tallies: Mapping[str, int] = field(default_factory=dict)


#: It may run in another process.
Fill = OnBlock[Filled]


@dataclass(frozen=True)
class Layer:
    matrix: Matrix
    workers: Workers
    fill: Fill
    shape: tuple[int, int]
    dtype: np.dtype
    dense: bool
    label: str  # for the progress bar
    stretch: int = 1  # as `Matrix.map` takes it
    tallies: Counter[str] = field(default_factory=Counter)  # of the blocks so far

    def blocks(self, fill: Fill | None = None) -> Iterator[Any]:
        """The values of one block after another. A `fill` stands in for the layer's own."""
        rows = np.arange(self.shape[0])
        for block in self.matrix.map(fill or self.fill, rows, self.workers, self.label, self.stretch):
            self.tallies.update(block.tallies)
            yield block.values

    def expected_nnz(self) -> int | None:
        """About how many values a sparse layer stores, judged by a few cells. None for a dense one."""
        if self.dense:
            return None
        n_cells = self.shape[0]
        rows = spaced(np.arange(n_cells), min(200, 1 + n_cells // 50))
        return int(sp.csr_matrix(self.fill(self.matrix.take(rows), rows).values).nnz / len(rows) * n_cells)

    def n_bytes(self, nnz: int | None, wide_index: int) -> int:
        """`wide_index` is what an index costs once there are too many values for 32 bits."""
        if nnz is None:
            return self.shape[0] * self.shape[1] * self.dtype.itemsize
        return nnz * (self.dtype.itemsize + (4 if nnz < 2**31 else wide_index))


def collect_dense(
    blocks: Iterable[np.ndarray], shape: tuple[int, int], dtype: np.dtype, workers: Workers
) -> np.ndarray:
    array = np.empty(shape, dtype)
    start = 0
    with _Copier(workers) as copier:
        for block in blocks:
            copier.put(array[start : start + len(block)], block)
            start += len(block)
    return array


def collect_sparse(
    blocks: Iterable[sp.csr_matrix], shape: tuple[int, int], dtype: np.dtype, expected: int, workers: Workers
) -> sp.csr_matrix:
    """`expected` is a guess at the number of stored values. Room that is never written costs no memory."""
    data, indices = np.empty(int(1.2 * expected), dtype), np.empty(int(1.2 * expected), np.int32)
    indptr = np.zeros(shape[0] + 1, np.int64)
    row = 0
    with _Copier(workers) as copier:
        for block in blocks:
            start = indptr[row]
            end = indptr[row] + block.nnz
            if end > len(data):
                copier.wait()
                data.resize(end + end // 8, refcheck=False)
                indices.resize(len(data), refcheck=False)
            copier.put(data[start:end], block.data)
            copier.put(indices[start:end], block.indices)
            indptr[row + 1 : row + 1 + block.shape[0]] = start + block.indptr[1:].astype(np.int64)
            row += block.shape[0]
    data.resize(indptr[-1], refcheck=False)
    indices.resize(indptr[-1], refcheck=False)
    return sp.csr_matrix((data, indices, indptr), shape=shape)


class _Copier(ThreadPoolExecutor):
    """Touching fresh memory can take longer than working out what goes there, so the threads share it."""

    def __init__(self, workers: Workers) -> None:
        super().__init__(workers.count)
        self.count = workers.count
        self.pending: deque[Future[None]] = deque()

    def put(self, target: np.ndarray, source: np.ndarray) -> None:
        self.pending.append(self.submit(np.copyto, target, source, casting="unsafe"))
        self.wait(most=2 * self.count - 2)

    def wait(self, most: int = 0) -> None:
        while len(self.pending) > most:
            self.pending.popleft().result()

    def __exit__(self, *error: Any) -> None:
        self.shutdown()
        self.wait()
