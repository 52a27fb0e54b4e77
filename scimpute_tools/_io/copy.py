"""The output: a copy of the input, made on disk, with what a function has added, replaced or removed."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
import zarr
from anndata import AnnData

from .._anndata.output import Entry
from .._interrupts import stop_if_interrupted
from .._numerics.workers import slices
from .elements import Entries, encoding, move, write_element
from .matrices import CHUNK, create_array, open_unbuffered, write_blocks
from .opening import Opened

#: Holds new layers while they are written, since their keys among the others need not be their names.
_NEW_LAYERS = "new-layers"


def snapshot(adata: AnnData) -> dict[Entry, Any]:
    """Every entry, uncopied. A function replaces entries whole and never edits one, so identity shows a change."""
    slots = "layers", "obs", "var", "obsm", "varm", "obsp", "varp", "uns"
    return {Entry(slot, name): own for slot in slots for name, own in getattr(adata, slot).items() if name is not None}


class Copy(ExitStack):
    """The input is copied when the output is first touched, so that a call that fails early has cost nothing."""

    def __init__(self, source: Opened, draft: Path, as_zarr: bool, compression: str) -> None:
        super().__init__()
        self.source, self.source_root = source.path, source.root
        self.draft, self.as_zarr, self.compression = draft, as_zarr, compression
        self.converting = not (source.path.is_dir() if as_zarr else source.path.is_file())

    @cached_property
    def n_bytes(self) -> int:
        """An estimate of the copy's size."""
        if self.converting:
            return _unpacked_bytes(self.source_root)
        return sum(file.stat().st_size for file in [self.source, *self.source.rglob("*")])

    @cached_property
    def root(self) -> Any:
        if not self.converting:
            _copy_files(self.source, self.draft)
        if self.as_zarr:
            root = zarr.open_group(self.draft, mode="a", use_consolidated=False)
        else:
            root = self.enter_context(open_unbuffered(self.draft))
        if self.converting:
            _convert(self.source_root, root, self.compression)
        return root

    def open_layers(self, name: str) -> Any:
        """The group to write a new layer into. An earlier one of that name goes first, so that its room is reused."""
        self._slot("layers").remove(name)
        group = self.root.require_group(_NEW_LAYERS)
        if name in group:
            del group[name]
        return group

    def finish(self, before: Mapping[Entry, Any], after: Mapping[Entry, Any]) -> None:
        """Apply the differences between two snapshots, and leave all else as it is."""
        root = self.root
        for slot, name in before.keys() - after.keys():
            self._slot(slot).remove(name)
        for entry, value in after.items():
            is_column = isinstance(value, pd.Series)  # of which pandas makes a new object each time
            if value.equals(before.get(entry)) if is_column else entry in before and value is before[entry]:
                continue
            if entry.slot == "layers":
                self._write_layer(entry.name, value)
            else:
                write_element(*self._slot(entry.slot).vacate(entry.name), value)
        if _NEW_LAYERS in root:
            for name in list(root[_NEW_LAYERS]):
                move(root[_NEW_LAYERS], name, *self._slot("layers").vacate(name))
            del root[_NEW_LAYERS]
        if self.as_zarr:
            zarr.consolidate_metadata(self.draft)

    def _slot(self, slot: str) -> Entries:
        if slot not in self.root:
            write_element(self.root, slot, {})
        return Entries(self.root[slot])

    def _write_layer(self, name: str, layer: Any) -> None:
        block, expected = (layer.tocsr(), layer.nnz) if sp.issparse(layer) else (layer, None)
        write_blocks(self.open_layers(name), name, [block], layer.shape, layer.dtype, expected, self.compression)


def _copy_files(source: Path, target: Path) -> None:
    """Without their modes, since the input may well be read-only."""
    if source.is_dir():
        target.mkdir()
        for entry in source.iterdir():
            _copy_files(entry, target / entry.name)
    else:
        shutil.copyfile(source, target)


def _convert(source: Any, target: Any, compression: str) -> None:
    """Between HDF5 and zarr, or out of a MuData file. Array by array, so that each keeps its encoding."""
    target.attrs.update(_attributes(source))
    for name in source:
        element = source[name]
        # Old data frames refer to their categories in a way that only HDF5 has.
        if not hasattr(element, "dtype") and encoding(element) != ("dataframe", "0.1.0"):
            _convert(element, target.create_group(name), compression)
        elif _is_numbers(element) and element.ndim > 0 and element.size > 0:
            step = max(1, CHUNK * element.shape[0] // element.size)
            chunks = (min(step, element.shape[0]), *element.shape[1:])
            array = create_array(target, name, element.shape, element.dtype, chunks, compression)
            array.attrs.update(_attributes(element))
            for part in slices(element.shape[0], 8 * step):
                stop_if_interrupted()
                array[part] = element[part]
        else:
            write_element(target, name, ad.io.read_elem(element))


def _attributes(element: Any) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in element.attrs.items()}


def _is_numbers(element: Any) -> bool:
    return hasattr(element, "dtype") and element.dtype.kind in "biuf" and element.attrs.get("encoding-type") != "null"


def _unpacked_bytes(element: Any) -> int:
    if hasattr(element, "dtype"):
        return (element.size or 0) * element.dtype.itemsize
    return sum(_unpacked_bytes(element[name]) for name in element)
