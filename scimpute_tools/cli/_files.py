"""The commands' files: the input, and the draft that becomes the output."""

import csv
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import gene_mask, gene_names
from .._anndata.sinks import Sink, using_sink
from .._engine.layer import Layer
from .._engine.memory import require_memory
from .._io.cluster import ClusterSink
from .._io.matrices import hdf5_options
from .._io.opening import InputFile, opened
from .._io.output import check_not_replaced, check_output, drafting
from .._io.sinks import FileSink
from .._numerics.sparse import dense
from ._options import chosen_mask

#: At the peak, while a number is a string of numpy's.
_BYTES_PER_CSV_VALUE = 150


@contextmanager
def files(arguments: Namespace, is_copy: bool = False) -> Iterator[tuple[InputFile, Any]]:
    """The input, and the draft that becomes the output if all goes well, or None if the result is printed."""
    output, compression = arguments.output, arguments.compression
    if not output or output.suffix.lower() != ".zarr":
        hdf5_options(compression)  # fails now if a plugin is missing
    elif compression == "lzf":
        raise ValueError("Zarr has no lzf compression. Pass --compression zstd.")
    with drafting(output, arguments.force) if output else nullcontext() as draft:
        # An input that must be converted is written as h5ad, and an h5ad output is a copy of that.
        compression = compression if is_copy and output.suffix.lower() == ".h5ad" else "none"
        with opened(arguments.input, draft.parent if draft else None, compression, arguments.cells_in_rows) as file:
            if output:
                check_not_replaced([("read with the input", table) for table in file.tables_beside], output)
            if output and not is_copy:
                check_not_replaced([("the input", file.name)], output)
            if output and file.name != arguments.input:  # one modality must not replace the file that holds them all
                check_output(output, arguments.suffixes, arguments.force, file.name)
            yield file, draft


@contextmanager
def editing(arguments: Namespace, options: dict[str, Any], key: str, in_memory: bool = False) -> Iterator[AnnData]:
    """The input as an AnnData. The output is the input with what is changed in it."""
    with files(arguments, is_copy=True) as (file, draft):
        adata = file.data(options, key, keys.FACTORS, in_memory=in_memory)
        compression = arguments.compression
        if compression == "auto" and draft.suffix != ".zarr":
            compression = file.compression(options)
        address = getattr(arguments, "scheduler", None)
        sink = ClusterSink(file, draft, compression, address) if address else FileSink(file, draft, compression)
        with sink, sink.recording(adata), nullcontext() if in_memory else using_sink(sink):
            yield adata


@contextmanager
def into_table(arguments: Namespace, options: dict[str, Any], key: str, in_memory: bool) -> Iterator[AnnData]:
    """Like `editing`, but the output is a CSV table of the chosen genes in the layer `key`."""
    if not arguments.genes:
        raise ValueError("A CSV table is for a few genes: name them with --genes. For all genes, write an .h5ad file.")
    with files(arguments) as (file, draft):
        adata = file.data(options, key, keys.FACTORS, in_memory=in_memory)
        columns = np.flatnonzero(gene_mask(adata, **chosen_mask(adata, arguments)))
        require_memory(_BYTES_PER_CSV_VALUE * adata.n_obs * len(columns), "The table", "Name fewer genes.")
        sink = _ColumnSink(file.scratch, columns)
        with nullcontext() if in_memory else using_sink(sink):
            yield adata
        values = dense(adata.layers[key][:, columns]) if in_memory else sink.layers[key]
        names = gene_names(adata, arguments.gene_symbols)[columns]
        # By way of text, so that a float32 is not written with the digits of a float64.
        table = pd.DataFrame(values.astype(str).astype(float), columns=names)
        table.insert(0, "cell", adata.obs_names, allow_duplicates=True)
        write_table(table, draft)


@dataclass
class _ColumnSink(Sink):
    """Keeps only some columns of each layer."""

    scratch: Path
    columns: np.ndarray
    layers: dict[str, np.ndarray] = field(default_factory=dict)

    def check_room(self, n_bytes: int) -> None:
        pass  # no whole layer is held

    def write(self, name: str, layer: Layer) -> None:
        self.layers[name] = np.vstack([dense(block[:, self.columns]) for block in layer.blocks()])


def write_table(table: pd.DataFrame, path: Path | None) -> None:
    """As CSV, without the index. Text is quoted, and gets an apostrophe where a spreadsheet would run it."""

    def inert(text: object) -> str:
        return re.sub(r"^(?=[=+\-@\t\r])", "'", str(text))

    header = list(map(inert, table))
    table = table.set_axis(range(table.shape[1]), axis=1)  # names may repeat
    for name, column in table.items():
        if column.dtype.kind not in "biuf":
            table[name] = column.astype("category").map(inert, na_action="ignore").astype(object)
    table.to_csv(path or sys.stdout, header=header, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
