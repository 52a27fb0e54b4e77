"""Dask arrays in and out. Imported only when the user brings one."""

from collections.abc import Callable, Iterator
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse as sp

from .._numerics.workers import Workers, slices, with_progress
from .matrix import Matrix, OnBlock, Result, block_rows


class LazyMatrix(Matrix):
    """A dask array. Its chunks are worked on where they lie, by whichever scheduler is active."""

    def __init__(self, array: da.Array) -> None:
        super().__init__(array.rechunk({1: -1}))
        self.is_sparse = sp.issparse(array._meta)
        self.starts = np.r_[0, np.cumsum(self.array.chunks[0])]
        self.chunks = self.array.to_delayed().ravel()

    def take(self, rows: np.ndarray) -> sp.csr_matrix:
        return sp.vstack(list(self.map(lambda block, _: block, rows, Workers(1), "")), format="csr")

    def map(
        self, function: OnBlock[Result], rows: np.ndarray, workers: Workers, label: str, stretch: int = 1
    ) -> Iterator[Result]:
        shared = _once(function).persist()
        parts = np.split(rows, np.searchsorted(rows, self.starts[1:-1]))
        tasks = [
            dask.delayed(_map_chunk)(shared, chunk, part, start)
            for chunk, part, start in zip(self.chunks, parts, self.starts, strict=False)
            if len(part)
        ]
        rounds = slices(len(tasks), 256)  # bounds the results that are held at once
        for results in with_progress((dask.compute(*tasks[part]) for part in rounds), len(rounds), label):
            yield from (result for chunk in results for result in chunk)

    def map_lazily(self, function: OnBlock[Any], width: int, dtype: np.dtype, dense: bool) -> Any:
        """A dask array with the same rows, each block of which holds the `values` of `function(block, its rows)`."""
        shared = _once(function)
        meta = np.empty((0, 0), dtype) if dense else sp.csr_matrix((0, 0), dtype=dtype)
        parts = [
            da.from_delayed(dask.delayed(_fill_chunk)(shared, chunk, start), (size, width), dtype, meta)
            for chunk, start, size in zip(self.chunks, self.starts, self.array.chunks[0], strict=False)
            if size
        ]
        return da.concatenate(parts)


def _once(function: Callable[..., Any]) -> Any:
    """One node of the graph, so that the model inside `function` travels to each worker once."""
    return dask.delayed(_Opaque(function), traverse=False)


class _Opaque:
    """Keeps dask from looking inside a function for collections, or taking it for a task."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


def _map_chunk(shared: _Opaque, chunk: Any, rows: np.ndarray, start: int) -> list[Any]:
    matrix = Matrix(chunk)
    parts = [rows[part] for part in slices(len(rows), block_rows(chunk.shape[1]))]
    return [shared.function(matrix.take(part - start), part) for part in parts]


def _fill_chunk(shared: _Opaque, chunk: Any, start: int) -> Any:
    blocks = [block.values for block in _map_chunk(shared, chunk, np.arange(start, start + chunk.shape[0]), start)]
    return sp.vstack(blocks, format="csr") if sp.issparse(blocks[0]) else np.vstack(blocks)
