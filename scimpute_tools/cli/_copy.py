"""The output: a copy of the input, made on disk, with the results added."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import numpy as np
import zarr

from .._engine.workers import slices
from .._engine.writing import CHUNK, create_array
from .._interrupts import stop_if_interrupted

_CONTAINERS = ("anndata", "dict", "raw", "csr_matrix", "csc_matrix")


class Copy(ExitStack):
    """The input is copied when the output is first touched, so that a call that fails early has cost nothing."""

    def __init__(self, source: Path, source_root: Any, draft: Path, as_zarr: bool) -> None:
        super().__init__()
        self.source, self.source_root, self.draft, self.as_zarr = source, source_root, draft, as_zarr
        self.enter_context(ad.settings.override(allow_write_nullable_strings=True))

    @property
    def n_bytes(self) -> int:
        """An estimate of the copy's size."""
        if self.source.is_dir() != self.as_zarr:
            return _unpacked_bytes(self.source_root)
        return sum(file.stat().st_size for file in [self.source, *self.source.rglob("*")])

    @cached_property
    def root(self) -> Any:
        converting = self.source.is_dir() != self.as_zarr
        if not converting:
            _copy_files(self.source, self.draft)
        if self.as_zarr:
            root = zarr.open_group(self.draft, mode="a", use_consolidated=False)
        else:
            root = self.enter_context(_open_unbuffered(self.draft))
        if converting:
            _convert(self.source_root, root)
        return root

    def slot(self, slot: str, name: str) -> Any:
        """The group of a slot such as "layers", with `name` free."""
        if slot not in self.root:
            ad.io.write_elem(self.root, slot, {})
        if name in self.root[slot]:
            del self.root[slot][name]
        return self.root[slot]

    def finish(self, var: Any, changes: Mapping[str, Mapping[str, Any]]) -> None:
        """Replace `var`, and set these entries of other slots. None removes an entry."""
        ad.io.write_elem(self.root, "var", var)
        for slot, entries in changes.items():
            for name, value in entries.items():
                group = self.slot(slot, name)
                if value is not None:
                    ad.io.write_elem(group, name, value)
        if self.as_zarr:
            zarr.consolidate_metadata(self.draft)


def _copy_files(source: Path, target: Path) -> None:
    """Without their modes, since the input may well be read-only."""
    if source.is_dir():
        target.mkdir()
        for entry in source.iterdir():
            _copy_files(entry, target / entry.name)
    else:
        shutil.copyfile(source, target)


def _open_unbuffered(path: Path) -> h5py.File:
    """HDF5 writes its buffers when Python drops a dataset. A full disk would go unnoticed there, or crash."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_cache(0, 0, 0, 1.0)
    if not path.exists():
        h5py.File(path, "w").close()
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDWR, access))


def _convert(source: Any, target: Any) -> None:
    """From HDF5 to zarr or back. Arrays of numbers go piece by piece."""
    target.attrs.update(_attributes(source))
    for name in source:
        element = source[name]
        if element.attrs.get("encoding-type") in _CONTAINERS:
            _convert(element, target.create_group(name))
        elif _is_numbers(element) and element.ndim > 0 and element.size > 0:
            step = max(1, CHUNK * element.shape[0] // element.size)
            chunks = (min(step, element.shape[0]), *element.shape[1:])
            array = create_array(target, name, element.shape, element.dtype, chunks)
            array.attrs.update(_attributes(element))
            for part in slices(element.shape[0], 8 * step):
                stop_if_interrupted()
                array[part] = element[part]
        else:
            ad.io.write_elem(target, name, ad.io.read_elem(element) if element.attrs else element[...])


def _attributes(element: Any) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in element.attrs.items()}


def _is_numbers(element: Any) -> bool:
    return hasattr(element, "dtype") and element.dtype.kind in "biuf" and element.attrs.get("encoding-type") != "null"


def _unpacked_bytes(element: Any) -> int:
    if hasattr(element, "dtype"):
        return (element.size or 0) * element.dtype.itemsize
    return sum(_unpacked_bytes(element[name]) for name in element)
