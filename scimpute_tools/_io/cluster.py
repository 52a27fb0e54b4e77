"""From zarr to zarr on a `dask.distributed` cluster, whose workers must see the same file system."""

from __future__ import annotations

import operator
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._engine.layer import Fill, Filled, Layer
from .._engine.matrix import Matrix, OnBlock, Result
from .._numerics.workers import Item, Workers, slices, with_progress
from .matrices import SparseWriter, create_dense
from .opening import InputFile
from .sinks import FileSink


class ClusterSink(FileSink):
    """The cluster's workers read the input, and write the layer."""

    def __init__(self, source: InputFile, draft: Path, compression: str, address: str) -> None:
        super().__init__(source, draft, compression)
        self.workers = ClusterWorkers(address)
        self.enter_context(self.workers.client)

    def open(self, array: Any) -> Matrix:
        return ClusterMatrix(super().open(array), self.workers)

    def _write(self, parent: Any, name: str, layer: Layer, nnz: int | None) -> None:
        if nnz is None:
            array = create_dense(parent, name, layer.shape, layer.dtype, self.compression)
            list(layer.blocks(partial(_write_rows, layer.fill, array)))
            return
        # A block's place in a sparse matrix is known only once all earlier ones are counted, so they wait in files.
        lengths = list(layer.blocks(partial(_set_aside, layer.fill, self.draft.parent)))
        bounds = np.cumsum([0, *(int(block.sum()) for block in lengths)])
        first_rows = np.cumsum([0, *map(len, lengths[:-1])])
        writer = SparseWriter(parent, name, layer.dtype, int(bounds[-1]), self.compression)
        writer.finish(lengths, layer.shape[1])
        for part, array in [("data", writer.data), ("indices", writer.indices)]:
            self._join([self.draft.parent / f"{part}{row}.npy" for row in first_rows], bounds, array)

    def _join(self, files: list[Path], bounds: np.ndarray, array: Any) -> None:
        array.resize((int(bounds[-1]),))
        spans = slices(int(bounds[-1]), 8 * array.chunks[0])  # whole chunks, so that no two workers touch one
        n_removed = 0
        for end in self.workers.stream(partial(_write_span, files, bounds, array), spans, "Joining"):
            while n_removed < len(files) and bounds[n_removed + 1] <= end:
                files[n_removed].unlink()
                n_removed += 1


class ClusterWorkers(Workers):
    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise ImportError("--scheduler needs dask: pip install 'dask[array,distributed]'.") from None
        self.client = Client(address, timeout=15, set_as_default=False)
        self.count = max(1, sum(self.client.nthreads().values()))

    def stream(self, function: Callable[[Item], Result], items: Sequence[Item], label: str = "") -> Iterator[Result]:
        return with_progress(self._submitted(function, items), len(items), label)

    def _submitted(self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        # The function holds the model. As a task's result it reaches each worker once and, unlike scattered data,
        # outlives a worker's death.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            shared = self.client.submit(lambda: function, pure=False)
        pending: deque[Any] = deque()
        for item in items:
            pending.append(self.client.submit(operator.call, shared, item, pure=False))
            if len(pending) > 4 * self.count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class ClusterMatrix(Matrix):
    """A matrix on disk, each block of which is read and worked on by the cluster."""

    def __init__(self, matrix: Matrix, workers: ClusterWorkers) -> None:
        self.shape = matrix.shape
        self.dtype = matrix.dtype
        self.is_sparse = matrix.is_sparse
        self.matrix = matrix
        self.workers = workers

    def take(self, rows: np.ndarray) -> sp.csr_matrix:
        return self.matrix.take(rows)

    def map(
        self, function: OnBlock[Result], rows: np.ndarray, workers: Workers, label: str, stretch: int = 1
    ) -> Iterator[Result]:
        return self.matrix.map(function, rows, self.workers, label, stretch)


def _write_rows(fill: Fill, array: Any, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
    block = fill(given, rows)
    array[int(rows[0]) : int(rows[-1]) + 1] = block.values
    return replace(block, values=np.empty(0))


def _set_aside(fill: Fill, scratch: Path, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
    block = fill(given, rows)
    values: sp.csr_matrix = block.values
    for part in ("data", "indices"):
        np.save(scratch / f"{part}{rows[0]}.npy", getattr(values, part))
    return replace(block, values=np.diff(values.indptr))


def _write_span(files: list[Path], bounds: np.ndarray, array: Any, span: slice) -> int:
    parts = range(np.searchsorted(bounds, span.start, side="right") - 1, np.searchsorted(bounds, span.stop))
    pieces = [np.load(files[part])[max(span.start - bounds[part], 0) : span.stop - bounds[part]] for part in parts]
    array[span] = np.concatenate(pieces).astype(array.dtype)
    return span.stop
