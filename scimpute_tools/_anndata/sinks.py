"""Where layers go. This module has memory and dask; `_io` has a file and a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._engine.disk import DiskMatrix, StripedMatrix
from .._engine.layer import Layer, collect_dense, collect_sparse
from .._engine.matrix import Matrix
from .._engine.memory import require_memory
from .._engine.model import Fit


class Sink:
    """Gathers layers in memory."""

    def __init__(self, scratch: Path | None = None) -> None:
        self.scratch = scratch  # a folder that is removed afterwards

    def open(self, array: Any) -> Matrix:
        """The input, for reading by cells. That is the sink's to arrange, since it has the room and the workers."""
        if hasattr(array, "__dask_graph__"):
            from .._engine.lazy import LazyMatrix

            return LazyMatrix(array)
        if not hasattr(array, "group"):
            return Matrix(array)
        if array.format == "csr":
            return DiskMatrix(array.group)
        if self.scratch is None:
            raise ValueError("A backed CSC matrix cannot be read by cells. Use adata.to_memory(), or the command line.")
        return StripedMatrix(array.group, self.scratch)

    def check_room(self, n_bytes: int) -> None:
        """Refuse a result that would not fit."""
        check_memory(n_bytes)

    def set_aside(self, fit: Fit, n_groups: int) -> Fit:
        """Keep one group's fit until all are done."""
        return fit

    def write(self, name: str, layer: Layer) -> Any:
        """The values to store in the AnnData, or None if they are in a file already."""
        nnz = layer.expected_nnz()
        self.check_room(layer.n_bytes(nnz, wide_index=12))  # scipy widens indices in a copy
        if nnz is None:
            return collect_dense(layer.blocks(), layer.shape, layer.dtype, layer.workers)
        return collect_sparse(layer.blocks(), layer.shape, layer.dtype, nnz, layer.workers)


class DaskSink(Sink):
    """For dask input. A layer is a dask array too, and is worked out when the user computes it."""

    def check_room(self, n_bytes: int) -> None:
        pass

    def write(self, name: str, layer: Layer) -> Any:
        matrix: Any = layer.matrix
        return matrix.map_lazily(layer.fill, layer.shape[1], layer.dtype, layer.dense)


#: The sink for matrices that lie in an open file, or None if no file is open.
FILE_SINK: ContextVar[Sink | None] = ContextVar("sink of the open file", default=None)


@contextmanager
def using_sink(sink: Sink) -> Iterator[None]:
    """Meanwhile, matrices in files are read through `sink`, and the layers made from them go there."""
    token = FILE_SINK.set(sink)
    try:
        yield
    finally:
        FILE_SINK.reset(token)


def sink_of(adata: AnnData) -> Sink:
    """Copies in memory, such as those that the ensemble tries its members on, keep their results in memory."""
    sink = FILE_SINK.get()
    if sink is None or adata.isbacked or adata.is_view:
        return Sink()
    matrices = [adata.X, *adata.layers.values(), None if adata.raw is None else adata.raw.X]
    in_memory = all(matrix is None or isinstance(matrix, np.ndarray) or sp.issparse(matrix) for matrix in matrices)
    return Sink() if in_memory else sink


def check_memory(n_bytes: int) -> None:
    advice = (
        "Impute fewer genes with mask_var, or use the command line, where most methods work from file to file: "
        "scimpute-tools impute IN OUT."
    )
    require_memory(n_bytes, "This", advice)
