"""Putting an output in place: whole, or not at all. The command checks its paths before it imports anndata."""

import os
import shutil
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from .._interrupts import stop_if_interrupted, uninterrupted
from .errors import writing


def is_zarr(path: Path) -> bool:
    return (path / "zarr.json").is_file() or (path / ".zgroup").is_file()


def is_anndata_store(path: Path) -> bool:
    return is_zarr(path) and (path / "obs").exists() and not (path / "mod").exists()


def is_same_file(path: Path, other: Path) -> bool:
    return path.exists() and other.exists() and path.samefile(other)  # a group in an HDF5 file does not exist


def check_input(path: Path) -> None:
    if not path.exists() and not any(map(Path.is_file, path.parents)):  # a path may go on into an HDF5 file
        raise FileNotFoundError(f"There is no file {path}.")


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
    is_store = path.suffix.lower() == ".zarr"
    if target.is_dir() and not (is_store and (is_anndata_store(target) or not any(target.iterdir()))):
        raise IsADirectoryError(f"{path} is a folder that is not an earlier output, so it will not be replaced.")


def check_not_replaced(inputs: Iterable[tuple[str, Path]], output: Path) -> None:
    """Refuse an output that is one of these inputs, holds one, or lies in its store. Each comes with its role."""
    target = output.resolve()
    for role, path in inputs:
        origin = path.resolve()
        if is_same_file(target, origin):
            raise ValueError(f"{output} is {role}, and the result would replace it. Name another file.")
        if target in origin.parents or (origin in target.parents and is_zarr(origin)):
            raise ValueError(f"One of {path} and {output} lies inside the other. Choose another output.")


@contextmanager
def drafting(path: Path, force: bool) -> Iterator[Path]:
    """A path to write to, in a hidden folder that may also hold scratch files. It becomes `path` on success."""
    target = path.resolve()
    prefix = f".{target.name}.{socket.gethostname()}."
    folder = target.parent / f"{prefix}{os.getpid()}.partial"
    try:
        shutil.rmtree(folder, ignore_errors=True)  # of a killed run with the same process id
        try:
            folder.mkdir()
        except OSError as error:
            raise OSError(f"Cannot write to the folder of {path}: {error.strerror}.") from None
        _check_other_drafts(folder, prefix, path)  # after ours is made, so that of two runs one sees the other
        before = _state(target)
        if before and not force:
            raise FileExistsError(f"{path} exists. Pass --force to replace it.")
        with writing(path):
            yield (draft := folder / f"draft{path.suffix.lower()}")
            _put_in_place(draft, target, before)
    finally:
        with uninterrupted():
            shutil.rmtree(folder, ignore_errors=True)


def _check_other_drafts(ours: Path, prefix: str, path: Path) -> None:
    """Refuse to work beside another run of this host on the same output, and remove what killed runs have left."""
    for folder in ours.parent.glob(".*.partial"):
        number = folder.name.removeprefix(prefix).removesuffix(".partial")
        if folder == ours or not number.isdigit():
            continue
        with suppress(psutil.NoSuchProcess, FileNotFoundError):
            if (process := psutil.Process(int(number))).status() != psutil.STATUS_ZOMBIE:
                if process.create_time() > folder.stat().st_mtime + 2:  # the number was reused, or clocks differ
                    continue
                raise FileExistsError(f"Another run, process {number}, is writing {path}. Wait until it is done.")
        shutil.rmtree(folder, ignore_errors=True)


def _state(path: Path) -> set[tuple[int, int, int]]:
    """Changes whenever a file or a store is written or replaced."""
    stats = [file.lstat() for file in [*path.rglob("*"), path]] if path.exists() else []
    return {(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats}


def _put_in_place(draft: Path, target: Path, before: set[tuple[int, int, int]]) -> None:
    if target.exists():
        # What is replaced may be the only copy of the input, so its successor must have reached the disk.
        for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
            with file.open("r+b") as opened:  # Windows syncs only a handle that may write
                os.fsync(opened.fileno())
        if target.is_dir() == draft.is_dir():
            shutil.copymode(target, draft)  # private data stay private
    stop_if_interrupted()
    if target.exists() and _state(target) != before:  # by another host, or another program
        beside = draft.rename(target.with_stem(f"{target.stem}.conflict-{os.getpid()}"))
        raise FileExistsError(f"{target} was written by another program in the meantime. This result is in {beside}.")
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
