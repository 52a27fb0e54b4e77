"""Working from zarr to zarr on a `dask.distributed` cluster whose workers see the same file system."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from distributed import Client

from .fill import Filled, Filler
from .matrix import Matrix, Result
from .workers import Item, Workers, slices, with_progress
from .writing import SparseWriter, create_dense


class ClusterWorkers(Workers):
    def __init__(self, client: Client, compression: str = "auto") -> None:
        self.client, self.compression = client, compression
        self.count = max(1, sum(client.nthreads().values()))

    def matrix(self, matrix: Matrix) -> ClusterMatrix:
        return ClusterMatrix(matrix, self)

    def write(
        self, matrix: Matrix, filler: Filler, parent: Any, name: str, expected: int | None, scratch: Path
    ) -> Iterator[Filled]:
        """Let the workers write the result. Yields each block's counts, without its values."""
        rows = np.arange(matrix.shape[0])
        shape = len(rows), matrix.shape[1] if filler.columns is None else len(filler.columns)
        if expected is None:
            array = create_dense(parent, name, shape, filler.dtype, self.compression)
            yield from matrix.map(partial(_write_rows, filler, array), rows, self, name)
            return
        # A block's place in a sparse matrix is known only once all earlier ones are counted, so they wait in files.
        lengths = []
        for block in matrix.map(partial(_set_aside, filler, scratch), rows, self, name):
            lengths.append(block.values)
            yield block
        offsets = np.r_[0, np.cumsum(np.concatenate(lengths), dtype=np.int64)]
        writer = SparseWriter(parent, name, shape[1], filler.dtype, int(offsets[-1]), self.compression)
        writer.finish(offsets)
        first_rows = np.r_[0, np.cumsum([len(part) for part in lengths])]
        for field, array in [("data", writer.data), ("indices", writer.indices)]:
            files = [scratch / f"{field}{row}.npy" for row in first_rows[:-1]]
            self._join(files, offsets[first_rows], array)

    def _join(self, files: list[Path], bounds: np.ndarray, array: Any) -> None:
        array.resize((int(bounds[-1]),))
        spans = slices(int(bounds[-1]), 8 * array.chunks[0])  # whole chunks, so that no two workers touch one
        n_removed = 0
        for end in self.stream(partial(_write_span, files, bounds, array), spans, "Joining"):
            while n_removed < len(files) and bounds[n_removed + 1] <= end:
                files[n_removed].unlink()
                n_removed += 1

    def stream(self, function: Callable[[Item], Result], items: Sequence[Item], label: str = "") -> Iterator[Result]:
        return with_progress(self._submitted(function, items), len(items), label)

    def _submitted(self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        # The function holds the model. As a task's result it reaches each worker once and, unlike scattered data,
        # outlives a worker's death.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            shared = self.client.submit(partial(_identity, function), pure=False)
        pending: deque[Any] = deque()
        for item in items:
            pending.append(self.client.submit(_call, shared, item, pure=False))
            if len(pending) > 4 * self.count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class ClusterMatrix(Matrix):
    """A matrix on disk, each block of which is read and worked on by the cluster."""

    def __init__(self, matrix: Matrix, workers: ClusterWorkers) -> None:
        self.shape, self.dtype, self.is_sparse = matrix.shape, matrix.dtype, matrix.is_sparse
        self.matrix, self.workers = matrix, workers

    def take(self, rows: np.ndarray) -> sp.csr_matrix:
        return self.matrix.take(rows)

    def map(
        self, function: Callable[[sp.csr_matrix, np.ndarray], Result], rows: np.ndarray, workers: Workers, label: str
    ) -> Iterator[Result]:
        return self.matrix.map(function, rows, self.workers, label)


def _identity(value: Item) -> Item:
    return value


def _call(function: Callable[[Item], Result], item: Item) -> Result:
    return function(item)


def _write_rows(filler: Filler, array: Any, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
    block = filler(given, rows)
    array[int(rows[0]) : int(rows[-1]) + 1] = block.values
    return replace(block, values=np.empty(0))


def _set_aside(filler: Filler, scratch: Path, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
    block = filler(given, rows)
    values: sp.csr_matrix = block.values
    for field in ("data", "indices"):
        np.save(scratch / f"{field}{rows[0]}.npy", getattr(values, field))
    return replace(block, values=np.diff(values.indptr))


def _write_span(files: list[Path], bounds: np.ndarray, array: Any, span: slice) -> int:
    parts = range(np.searchsorted(bounds, span.start, side="right") - 1, np.searchsorted(bounds, span.stop))
    pieces = [np.load(files[part])[max(span.start - bounds[part], 0) : span.stop - bounds[part]] for part in parts]
    array[span] = np.concatenate(pieces).astype(array.dtype)
    return span.stop
