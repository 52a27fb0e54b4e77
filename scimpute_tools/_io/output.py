"""Putting an output in place: whole, or not at all."""

from __future__ import annotations

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import anndata as ad
import h5py
import psutil

from .._interrupts import stop_if_interrupted, uninterrupted
from .writing import hdf5_options


@dataclass(frozen=True)
class Target:
    """An h5ad file or a zarr store that is to be written."""

    path: Path
    force: bool = False
    compression: str = "auto"

    @property
    def is_zarr(self) -> bool:
        return self.path.suffix.lower() == ".zarr"

    def check(self, source: Path) -> None:
        check_output(self.path, (".h5ad", ".zarr"), self.force, source)
        if not self.is_zarr:
            hdf5_options(self.compression)  # fails now if a plugin is missing
        elif self.compression == "lzf":
            raise ValueError("Zarr has no lzf compression. Pass --compression zstd.")


def is_zarr(path: Path) -> bool:
    return (path / "zarr.json").is_file() or (path / ".zgroup").is_file()


def check_output(path: Path, suffixes: tuple[str, ...], force: bool, source: Path | None = None) -> None:
    """Refuse now what would fail, or destroy something, after the work."""
    target = path.resolve()
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"The name of the output must end in {' or '.join(suffixes)}, unlike {path}.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder of {path} does not exist.")
    if source is not None:
        origin = source.resolve()
        if target in origin.parents or (origin in target.parents and is_zarr(origin)):
            raise ValueError(f"One of {source} and {path} lies inside the other. Choose another output.")
        if target == origin and not force:
            raise FileExistsError(f"{path} is the input itself. Pass --force to add the result to it.")
    if target.exists() and not force:
        raise FileExistsError(f"{path} exists. Pass --force to replace it.")
    if target.is_dir() and not (path.suffix.lower() == ".zarr" and (is_zarr(target) or not any(target.iterdir()))):
        raise IsADirectoryError(f"{path} is a folder that is not an earlier output, so it will not be replaced.")


@contextmanager
def drafting(path: Path, force: bool) -> Iterator[Path]:
    """A path to write to, in a hidden folder that may also hold scratch files. It becomes `path` on success."""
    target = path.resolve()
    prefix = f".{target.name}.{socket.gethostname()}."
    _remove_abandoned(target.parent, prefix)
    folder = target.parent / f"{prefix}{os.getpid()}.partial"
    try:
        try:
            folder.mkdir()
        except OSError as error:
            raise OSError(f"Cannot write to the folder of {path}: {error.strerror}.") from None
        yield folder / "draft"
        if target.exists() and not force:
            raise FileExistsError(f"{path} has appeared in the meantime. Pass --force to replace it.")
        _put_in_place(folder / "draft", target)
    finally:
        with uninterrupted():
            shutil.rmtree(folder, ignore_errors=True)


def write_h5ad(adata: ad.AnnData, path: Path, force: bool) -> None:
    with drafting(path, force) as draft, ad.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(draft)


def open_unbuffered(path: Path) -> h5py.File:
    """HDF5 writes its buffers when Python drops a dataset. A full disk would go unnoticed there, or crash."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_sieve_buf_size(0)
    access.set_cache(0, 0, 0, 1.0)
    if not path.exists():
        h5py.File(path, "w").close()
    return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDWR, access))


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Drafts of this output whose process was killed."""
    for folder in parent.glob(".*.partial"):
        process = folder.name.removeprefix(prefix).removesuffix(".partial")
        if process.isdigit() and (int(process) == os.getpid() or not psutil.pid_exists(int(process))):
            shutil.rmtree(folder, ignore_errors=True)


def _put_in_place(draft: Path, target: Path) -> None:
    if target.exists():
        # What is replaced may be the only copy of the input, so its successor must have reached the disk.
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("r+b") as opened:  # Windows syncs only a handle that may write
                os.fsync(opened.fileno())
        if target.is_dir() == draft.is_dir():
            shutil.copymode(target, draft)  # private data stay private
    stop_if_interrupted()
    if not (draft.is_dir() and target.exists()):
        draft.replace(target)
        return
    # Folders cannot be swapped in one step. Between the two, the earlier one stands where a user would find it.
    earlier = target.with_name(f"{target.name}.replaced-{os.getpid()}")
    try:
        target.rename(earlier)
        draft.rename(target)
    finally:
        if earlier.exists():
            earlier.rename(draft if target.exists() else target)
