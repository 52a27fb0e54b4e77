"""One run of a command: from the input file to an AnnData, and from the result to an output file."""

import csv
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from .._anndata import keys
from .._anndata.sinks import FileData
from .copy import Copy, snapshot
from .errors import writing
from .matrices import compression_of, hdf5_options
from .opening import Opened, Source, needed_matrix, opened, recognise, skeleton
from .output import Target, drafting, is_same_file
from .sinks import ClusterSink, ClusterWorkers, FileSink, ScratchSink


@dataclass(frozen=True)
class Job:
    adata: FileData
    file: Opened
    scratch: Path  # a folder on the output's disk, removed afterwards
    draft: Path | None  # becomes the output if all goes well

    def write(self, text: str) -> None:
        """To the output file, or else to standard output."""
        if self.draft is None:
            print(text, end="")
        else:
            self.draft.write_text(text, encoding="utf-8")

    def write_table(self, table: pd.DataFrame) -> None:
        """As CSV, without the index. Text is quoted, and gets an apostrophe where a spreadsheet would run it."""
        header, inert = list(map(_inert, table)), table.set_axis(range(table.shape[1]), axis=1)  # names may repeat
        for name, column in inert.items():
            if column.dtype.kind not in "biuf":
                inert[name] = column.astype("category").map(_inert, na_action="ignore").astype(object)
        self.write(inert.to_csv(header=header, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n"))


def _inert(text: object) -> str:
    return re.sub(r"^(?=[=+\-@\t\r])", "'", str(text))


@contextmanager
def reporting(
    source: Source, target: Target | None, options: Mapping[str, Any], *results: str, in_memory: bool = False
) -> Iterator[Job]:
    """For an output that is no copy of the input. The arguments after `target` are those of `skeleton`."""
    if target and is_same_file(target.path, source.path):
        raise ValueError(f"{target.path} is the input, and the result would replace it. Name another file.")
    with ExitStack() as stack:
        draft = stack.enter_context(drafting(target.path, target.force)) if target else None
        if draft:
            scratch = draft.parent
        else:
            stack.enter_context(writing("temporary files", "Set TMPDIR to a folder with more room."))
            scratch = Path(stack.enter_context(TemporaryDirectory()))
        file = stack.enter_context(opened(source, scratch, "none"))
        adata = skeleton(file, options, *results, in_memory=in_memory)
        adata.sink = ScratchSink(scratch)
        yield Job(adata, file, scratch, draft)


@contextmanager
def editing(
    source: Source,
    target: Target,
    options: Mapping[str, Any],
    key: str,
    in_memory: bool = False,
    scheduler: str | None = None,
) -> Iterator[AnnData]:
    """The input as an AnnData. The output is the input with what is changed in it."""
    as_zarr, compression = target.path.suffix.lower() == ".zarr", target.compression
    if not as_zarr:
        hdf5_options(compression)  # fails now if a plugin is missing
    elif compression == "lzf":
        raise ValueError("Zarr has no lzf compression. Pass --compression zstd.")
    with ExitStack() as stack:
        draft = stack.enter_context(drafting(target.path, target.force))
        file = stack.enter_context(opened(source, draft.parent, "none" if as_zarr else compression))
        adata = skeleton(file, options, key, in_memory=in_memory)
        if compression == "auto" and not as_zarr and (matrix := needed_matrix(file, options)) is not None:
            compression = compression_of(matrix)
        copy = stack.enter_context(Copy(file, draft, as_zarr, compression))
        sink = FileSink(draft.parent, copy)
        sink.check_room(0)
        if scheduler is not None:
            adata.sink = ClusterSink(draft.parent, copy, workers := ClusterWorkers(scheduler))
            stack.enter_context(workers.client)
        elif not in_memory:
            adata.sink = sink
        before = snapshot(adata)
        yield adata
        copy.finish(before, snapshot(adata))


@contextmanager
def reference_file(path: Path, layer: str | None) -> Iterator[AnnData]:
    """A reference for a panel, whose matrices stay on disk."""
    with reporting(recognise(path), None, {"layer": layer}) as job:
        yield job.adata


def read_model(path: Path) -> AnnData:
    """A file's factor model, in an object without cells that outlives the open file."""
    with reporting(recognise(path), None, {}, keys.FACTORS) as job:
        adata, raw = job.adata, job.adata.raw
        if raw is not None:
            raw = {"X": sp.csr_matrix((0, raw.n_vars)), "var": raw.var, "varm": dict(raw.varm)}
        return AnnData(sp.csr_matrix((0, adata.n_vars)), var=adata.var, uns=adata.uns, varm=dict(adata.varm), raw=raw)
