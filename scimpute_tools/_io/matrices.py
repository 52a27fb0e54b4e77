"""A matrix in an HDF5 or zarr group: checking that it can be read, and writing one block by block."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import numpy as np
import zarr

from .._engine.matrix import block_rows
from .._numerics.workers import slices
from .._problems import warn
from .elements import check_encoding, move

#: Values in one chunk of a sparse matrix's arrays.
CHUNK = 2**20
#: The same in compressed HDF5, which compresses the last chunk anew whenever values are appended.
COMPRESSED_CHUNK = 2**16
#: With more stored values than this, a matrix needs 64-bit indices and offsets.
NARROW_ENTRIES = 2**31 - 1

_ZSTD_FILTER = 32015
_NOT_COMPRESSING = {h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32}


def on_disk(element: Any, is_needed: bool) -> Any:
    """The matrix as AnnData holds it in backed mode."""
    check_encoding(element)
    if is_needed:
        check_filters(element)
    if hasattr(element, "dtype"):
        if is_needed and isinstance(element, zarr.Array):
            _warn_of_gaps(element)
        return element
    if isinstance(element, zarr.Group) and element["data"].size > 1 and min(element.attrs["shape"]) > 1:
        _check_chunks(element, is_needed)
    return ad.io.sparse_dataset(element)


def check_filters(element: Any) -> None:
    if not all(h5py.h5z.filter_avail(code) for code in _filters(_values(element))):
        raise OSError(f"{element.name} is compressed with a plugin of HDF5, such as zstd. Run: pip install hdf5plugin")


def compression_of(element: Any) -> str:
    """The compression for HDF5 that is nearest to the element's own. Any reader of HDF5 has gzip."""
    values = None if element is None else _values(element)
    if isinstance(values, zarr.Array):
        return "gzip" if values.compressors else "none"
    filters = _filters(values)
    if h5py.h5z.FILTER_LZF in filters:
        return "lzf"
    return "zstd" if _ZSTD_FILTER in filters else "gzip" if filters else "none"


def _values(element: Any) -> Any:
    return element if hasattr(element, "dtype") else element["data"]


def _filters(array: Any) -> set[int]:
    if not isinstance(array, h5py.Dataset):
        return set()
    properties = array.id.get_create_plist()
    return {properties.get_filter(at)[0] for at in range(properties.get_nfilters())} - _NOT_COMPRESSING


def _check_chunks(matrix: zarr.Group, is_needed: bool) -> None:
    """Zarr stores no chunk that is all zeros, and reads a lost one as zeros. The rest of the matrix tells which."""
    data, indices, indptr = (matrix[name] for name in ("data", "indices", "indptr"))
    if _has_gaps(indices):
        raise OSError(f"{matrix.name} is damaged, since part of its indices is missing.")
    if _has_gaps(indptr) and (indptr[-1] == 0 or (np.diff(indptr[:].astype(np.int64)) < 0).any()):
        raise OSError(f"{matrix.name} is damaged, since part of its indptr is missing.")
    if not _has_gaps(data):
        return
    if not _stores_zeros(data):
        message = (
            f"{matrix.name} seems damaged, since part of its data is missing. If those values are meant to be zeros, "
            "call eliminate_zeros() on the matrix, and write the store again."
        )
        if is_needed:
            raise OSError(message)
        warn(message)
    elif is_needed:
        _warn_of_gaps(data)


def _warn_of_gaps(values: zarr.Array) -> None:
    """For values of which nothing else tells whether they were meant to be zeros."""
    if _has_gaps(values):
        warn(
            f"{values.nchunks - values.nchunks_initialized:,} of the {values.nchunks:,} chunks of {values.name} are "
            "not in the store, and are read as zeros. Zarr leaves out chunks that hold only zeros. If these did not, "
            "the store was not copied completely."
        )


def _has_gaps(array: zarr.Array) -> bool:
    return array.nchunks_initialized < array.nchunks


def _stores_zeros(data: zarr.Array) -> bool:
    chunks = (data[part] for part in slices(data.shape[0], (data.shards or data.chunks)[0]))
    return any(chunk.any() and not chunk.all() for chunk in chunks)


def write_blocks(
    parent: Any, name: str, blocks: Iterable[Any], shape: tuple[int, int], dtype: Any, nnz: int | None, compression: str
) -> None:
    """`nnz` is a guess at the number of stored values of sparse blocks, and None for dense ones."""
    end = 0
    if nnz is None:
        array = create_dense(parent, name, shape, dtype, compression)
        for block in blocks:
            array[end : end + len(block)] = block
            end += len(block)
        return
    # Not by anndata's `sparse_dataset.append`, which rewrites the metadata for each block and cannot widen indices.
    matrix = SparseWriter(parent, name, dtype, nnz, compression)
    lengths = []
    for block in blocks:
        if end + block.nnz > NARROW_ENTRIES and matrix.indices.dtype == np.int32:
            matrix.widen_indices()
        for array, values in [(matrix.data, block.data), (matrix.indices, block.indices)]:
            array.resize((end + block.nnz,))
            array[end:] = values.astype(array.dtype, copy=False)
        end += block.nnz
        lengths.append(np.diff(block.indptr))
    matrix.finish(lengths, shape[1])


class SparseWriter:
    """A CSR matrix that grows by rows. Its indices and offsets have one type, which scipy's routines rely on."""

    def __init__(self, parent: Any, name: str, dtype: Any, nnz: int, compression: str) -> None:
        self.group = parent.create_group(name)
        self.compression = compression
        is_compressed = isinstance(parent, h5py.Group) and hdf5_options(compression)
        self.chunk = int(np.clip(nnz // 8, 2**10, COMPRESSED_CHUNK if is_compressed else CHUNK))
        self.data = self._create("data", 0, dtype)
        self.indices = self._create("indices", 0, np.int32 if nnz <= NARROW_ENTRIES else np.int64)

    def finish(self, lengths: list[np.ndarray], n_columns: int) -> None:
        """`lengths` are the rows' numbers of stored values, block by block."""
        offsets = np.cumsum(np.concatenate([[0], *lengths]), dtype=self.indices.dtype)
        self._create("indptr", len(offsets), offsets.dtype)[:] = offsets
        shape = [len(offsets) - 1, n_columns]
        self.group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape})

    def widen_indices(self) -> None:
        wide = self._create("wide", self.indices.shape[0], np.int64)
        for part in slices(wide.shape[0], 8 * CHUNK):
            wide[part] = self.indices[part]
        del self.group["indices"]
        move(wide, self.group, "indices")
        self.indices = self.group["indices"]

    def _create(self, name: str, length: int, dtype: Any) -> Any:
        chunks = (min(self.chunk, length or self.chunk),)
        return create_array(self.group, name, (length,), np.dtype(dtype), chunks, self.compression)


def create_dense(parent: Any, name: str, shape: tuple[int, int], dtype: np.dtype, compression: str) -> Any:
    # No chunk spans two blocks, so that blocks can be written at the same time, and each chunk is compressed once.
    contiguous = isinstance(parent, h5py.Group) and not hdf5_options(compression)
    chunks = None if contiguous else (min(block_rows(shape[1]), shape[0]), min(shape[1], 2048))
    array = create_array(parent, name, shape, dtype, chunks, compression)
    array.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    return array


def create_array(
    parent: Any, name: str, shape: tuple[int, ...], dtype: np.dtype, chunks: tuple[int, ...] | None, compression: str
) -> Any:
    if isinstance(parent, h5py.Group):
        options = hdf5_options(compression) | ({"maxshape": (None,)} if chunks and len(shape) == 1 else {})
        return parent.create_dataset(name, shape, dtype, chunks=chunks, fill_time="never", **options)
    is_v2 = parent.metadata.zarr_format == 2
    level = {"level": 1}
    codec = {"id": compression, **level} if is_v2 else {"name": compression, "configuration": level}
    compressors = {"auto": "auto", "none": None}.get(compression, [codec])
    return parent.create_array(name, shape=shape, dtype=dtype, chunks=chunks, compressors=compressors)


def open_unbuffered(path: Path) -> h5py.File:
    """HDF5 writes its buffers when Python drops a dataset. A full disk would go unnoticed there, or crash."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_cache(0, 0, 0, 1.0)
    if not path.exists():
        h5py.File(path, "w").close()
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDWR, access))


def hdf5_options(compression: str) -> dict[str, Any]:
    """Arguments of `create_dataset`. "auto" is the format's default, which in HDF5 is no compression."""
    if compression == "zstd":
        try:
            import hdf5plugin
        except ImportError:
            raise ImportError("zstd in an h5ad file needs hdf5plugin: pip install hdf5plugin") from None
        return {"shuffle": True, **hdf5plugin.Zstd()}
    if compression == "gzip":  # the fastest level, since compressing takes longer than imputing
        return {"shuffle": True, "compression": "gzip", "compression_opts": 1}
    return {"shuffle": True, "compression": "lzf"} if compression == "lzf" else {}
