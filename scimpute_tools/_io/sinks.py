"""The output file: a copy of the input, made on disk, with what a function has added, replaced or removed."""

import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
import scipy.sparse as sp
import zarr
from anndata import AnnData

from .._anndata.sinks import Sink
from .._engine.cells import Cells
from .._engine.layer import Layer
from .._engine.memory import size_text
from .._engine.model import Estimate, Fit
from .._interrupts import stop_if_interrupted
from .._numerics.workers import slices
from .elements import edit_slot, encoding, write_element
from .matrices import CHUNK, create_array, open_unbuffered, write_blocks
from .opening import InputFile

#: With more groups than this, their models wait on disk.
MODELS_IN_MEMORY = 8
#: Bytes that are copied before the copying looks whether the run has ended.
COPY_BYTES = 2**24
#: Holds new layers while they are written, since their keys among the others need not be their names.
_NEW_LAYERS = "new-layers"


class FileSink(Sink, ExitStack):
    """Writes layers block by block into `draft`. An input of the same format is copied there during the fit."""

    def __init__(self, source: InputFile, draft: Path, compression: str) -> None:
        Sink.__init__(self, draft.parent)
        ExitStack.__init__(self)
        self.source = source
        self.draft = draft
        self.compression = compression
        self.is_zarr = draft.suffix == ".zarr"
        self.ended = threading.Event()
        self.converts = not (source.path.is_dir() if self.is_zarr else source.path.is_file())
        files = [source.path, *source.path.rglob("*")]
        self.n_copied = _unpacked_bytes(source.root) if self.converts else sum(file.stat().st_size for file in files)
        self.free_at_start = shutil.disk_usage(draft.parent).free

    @contextmanager
    def recording(self, adata: AnnData) -> Iterator[None]:
        """What is changed in `adata` meanwhile is changed in the copy, and all else stays as it is."""
        self.check_room(0)
        if not self.converts:
            thread = self.enter_context(ThreadPoolExecutor(1))
            self.callback(self.ended.set)  # so that a run that fails does not wait for the copy
            self.copying = thread.submit(self._copy, self.source.path, self.draft)
        before = _snapshot(adata)
        yield
        root = self.root
        for slot, entries in _snapshot(adata).items():
            earlier = before[slot]
            new = {
                name: entry for name, entry in entries.items() if name not in earlier or _differs(entry, earlier[name])
            }
            if slot == "layers":
                for name, layer in new.items():
                    block, nnz = (layer.tocsr(), layer.nnz) if sp.issparse(layer) else (layer, None)
                    write_blocks(self._place(name), name, [block], layer.shape, layer.dtype, nnz, self.compression)
                new = {name: root[_NEW_LAYERS][name] for name in root.get(_NEW_LAYERS, ())}
            removed = earlier.keys() - entries.keys() - new.keys()
            if new or removed:
                edit_slot(root, slot, new, removed)
        if _NEW_LAYERS in root:
            del root[_NEW_LAYERS]
        if self.is_zarr:
            zarr.consolidate_metadata(self.draft)

    @cached_property
    def root(self) -> Any:
        """The finished copy, open for writing."""
        if not self.converts:
            self.copying.result()
        if self.is_zarr:
            root = zarr.open_group(self.draft, mode="a", use_consolidated=False)
        else:
            root = self.enter_context(open_unbuffered(self.draft))
        if self.converts:
            _convert(self.source.root, root, self.compression)
        for slot, entries in self.source.shared.items():
            edit_slot(root, slot, entries)
        return root

    def check_room(self, n_bytes: int) -> None:
        require_disk(n_bytes + self.n_copied, self.free_at_start)  # however far the copy has got
        require_disk(n_bytes, shutil.disk_usage(self.draft.parent).free)

    def set_aside(self, fit: Fit, n_groups: int) -> Fit:
        if n_groups <= MODELS_IN_MEMORY:
            return fit
        on_disk = _FitOnDisk(fit, self.draft.with_name(f"model-{uuid.uuid4().hex}"))
        return replace(fit, model=on_disk, layers={name: partial(on_disk.layer, name) for name in fit.layers})

    def write(self, name: str, layer: Layer) -> None:
        nnz = layer.expected_nnz()
        self.check_room(layer.n_bytes(nnz, wide_index=8))
        self._write(self._place(name), name, layer, nnz)

    def _write(self, parent: Any, name: str, layer: Layer, nnz: int | None) -> None:
        write_blocks(parent, name, layer.blocks(), layer.shape, layer.dtype, nnz, self.compression)

    def _place(self, name: str) -> Any:
        """The group to write a new layer into. An earlier one of that name goes first, so that its room is reused."""
        edit_slot(self.root, "layers", {}, [name])
        group = self.root.require_group(_NEW_LAYERS)
        if name in group:
            del group[name]
        return group

    def _copy(self, source: Path, target: Path) -> None:
        """Without the modes, since the input may well be read-only."""
        if source.is_dir():
            target.mkdir()
            for entry in takewhile(lambda _: not self.ended.is_set(), source.iterdir()):
                self._copy(entry, target / entry.name)
            return
        with source.open("rb") as old, target.open("wb") as new:
            # On Linux, this copies within the kernel or the file server, or not at all where files can share blocks.
            with suppress(AttributeError, OSError):
                while not self.ended.is_set() and os.copy_file_range(old.fileno(), new.fileno(), COPY_BYTES):
                    pass
            while not self.ended.is_set() and (piece := old.read(COPY_BYTES)):
                new.write(piece)


def require_disk(n_bytes: int, free: int) -> None:
    if n_bytes > free:
        raise OSError(
            f"The output would take about {size_text(n_bytes)}, and its disk has {size_text(free)} free. "
            "Write to another disk, or choose fewer genes with --genes."
        )


def _snapshot(adata: AnnData) -> dict[str, dict[str, Any]]:
    """Every entry, uncopied. A function replaces entries whole and never edits one, so identity shows a change."""
    slots = "layers", "obs", "var", "obsm", "varm", "obsp", "varp", "uns"
    return {slot: {name: entry for name, entry in getattr(adata, slot).items() if name is not None} for slot in slots}


def _differs(entry: Any, earlier: Any) -> bool:
    """pandas makes a new object of a column each time."""
    return not entry.equals(earlier) if isinstance(entry, pd.Series) else entry is not earlier


class _FitOnDisk:
    def __init__(self, fit: Fit, path: Path) -> None:
        import joblib  # which few runs need

        joblib.dump((fit.model, fit.layers), path)
        # Copy-on-write maps count as writable arrays, which the kernels are compiled for.
        self.load = partial(joblib.load, path, mmap_mode="c")
        self.genes = fit.model.genes

    def predict(self, cells: Cells) -> Estimate:
        return self.load()[0].predict(cells)

    def layer(self, name: str, cells: Cells) -> np.ndarray:
        return self.load()[1][name](cells)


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
