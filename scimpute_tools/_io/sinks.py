"""Sinks for data whose matrices stay in their file.

One works from zarr to zarr on a `dask.distributed` cluster, whose workers must see the same file system.
"""

from __future__ import annotations

import operator
import shutil
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._anndata.sinks import Sink
from .._engine.cells import Cells
from .._engine.disk import StripedMatrix
from .._engine.layer import Fill, Filled, Layer
from .._engine.matrix import Matrix, OnBlock, Result
from .._engine.memory import size_text
from .._engine.model import Estimate, Fit
from .._numerics.sparse import dense
from .._numerics.workers import Item, Workers, slices, with_progress
from .copy import Copy
from .matrices import SparseWriter, create_dense, write_blocks

#: With more groups than this, their models wait on disk.
MODELS_IN_MEMORY = 8


def require_disk(n_bytes: int, folder: Path) -> None:
    if n_bytes > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"The output would take about {size_text(n_bytes)}, and its disk has {size_text(free)} free. "
            "Write to another disk, or choose fewer genes with --genes."
        )


@dataclass(frozen=True)
class ScratchSink(Sink):
    """Keeps results in memory, but has a folder in which to sort a file's CSC matrix by cells."""

    scratch: Path  # removed afterwards

    def open(self, array: Any) -> Matrix:
        is_by_gene = hasattr(array, "group") and array.format == "csc"
        return StripedMatrix(array.group, str(self.scratch)) if is_by_gene else super().open(array)


@dataclass(frozen=True)
class ColumnSink(ScratchSink):
    """Keeps only some columns of each layer."""

    columns: np.ndarray
    layers: dict[str, np.ndarray] = field(default_factory=dict)

    def check_room(self, n_bytes: int) -> None:
        pass  # no whole layer is held

    def write(self, name: str, layer: Layer) -> None:
        self.layers[name] = np.vstack([dense(block[:, self.columns]) for block in layer.blocks()])


@dataclass(frozen=True)
class FileSink(ScratchSink):
    """Writes layers block by block into the output file, on whose disk `scratch` lies."""

    output: Copy

    def check_room(self, n_bytes: int) -> None:
        require_disk(n_bytes + (0 if self.output.draft.exists() else self.output.n_bytes), self.scratch)

    def set_aside(self, fit: Fit, n_groups: int) -> Fit:
        if n_groups <= MODELS_IN_MEMORY:
            return fit
        on_disk = _FitOnDisk(fit, self.scratch / f"model-{uuid.uuid4().hex}")
        return replace(fit, model=on_disk, layers={name: partial(on_disk.layer, name) for name in fit.layers})

    def write(self, name: str, layer: Layer) -> None:
        nnz = layer.expected_nnz()
        self.check_room(layer.n_bytes(nnz, wide_index=8))
        self._write(self.output.open_layers(name), name, layer, nnz)

    def _write(self, parent: Any, name: str, layer: Layer, nnz: int | None) -> None:
        write_blocks(parent, name, layer.blocks(), layer.shape, layer.dtype, nnz, self.output.compression)


class _FitOnDisk:
    def __init__(self, fit: Fit, path: Path) -> None:
        import joblib  # which few runs need

        joblib.dump((fit.model, fit.layers), path)
        # Copy-on-write maps count as writable arrays, which the kernels are compiled for.
        self.load, self.genes = partial(joblib.load, path, mmap_mode="c"), fit.model.genes

    def predict(self, cells: Cells) -> Estimate:
        return self.load()[0].predict(cells)

    def layer(self, name: str, cells: Cells) -> np.ndarray:
        return self.load()[1][name](cells)


@dataclass(frozen=True)
class ClusterSink(FileSink):
    """The cluster's workers read the input, and write the layer."""

    workers: ClusterWorkers

    def open(self, array: Any) -> Matrix:
        return ClusterMatrix(super().open(array), self.workers)

    def _write(self, parent: Any, name: str, layer: Layer, nnz: int | None) -> None:
        if nnz is None:
            array = create_dense(parent, name, layer.shape, layer.dtype, self.output.compression)
            list(layer.blocks(partial(_write_rows, layer.fill, array)))
            return
        # A block's place in a sparse matrix is known only once all earlier ones are counted, so they wait in files.
        lengths = list(layer.blocks(partial(_set_aside, layer.fill, self.scratch)))
        bounds = np.cumsum([0, *(int(block.sum()) for block in lengths)])
        first_rows = np.cumsum([0, *map(len, lengths[:-1])])
        writer = SparseWriter(parent, name, layer.dtype, int(bounds[-1]), self.output.compression)
        writer.finish(lengths, layer.shape[1])
        for part, array in [("data", writer.data), ("indices", writer.indices)]:
            self._join([self.scratch / f"{part}{row}.npy" for row in first_rows], bounds, array)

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
        self.shape, self.dtype, self.is_sparse = matrix.shape, matrix.dtype, matrix.is_sparse
        self.matrix, self.workers = matrix, workers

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
