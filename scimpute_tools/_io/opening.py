"""Telling what kind of input a path is, and opening it as an AnnData on disk, converted if it is anything else."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import zarr
from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import layer_names
from .._anndata.batches import columns_of, names_samples
from .._anndata.factors.stored import model_record
from .._anndata.sinks import FileData, check_memory
from .._problems import check_choice, listing
from . import cell_ranger, tables
from .elements import Entries, check_encoding, encoding, read_slot, slot_elements, write_annotations, write_element
from .errors import HDF5_TEXT, reading
from .matrices import compression_of, hdf5_options, on_disk, open_unbuffered
from .output import check_input, is_anndata_store, is_zarr

Kind = Literal["anndata", "10x", "mtx", "table"]

_TABLES = (".csv", ".tsv", ".txt", ".tab")
_ADVICE = {
    (".rds", ".rdata", ".rda", ".qs", ".h5seurat"): (
        "In R, write it with anndataR::write_h5ad or zellkonverter::writeH5AD"
    ),
    (".xlsx", ".xls", ".ods"): "Save the sheet as CSV UTF-8, and give that",
    (".tar", ".tgz", ".zip", ".gz", ".bz2", ".xz", ".zst"): "Unpack it, and give what it holds",
}


@dataclass(frozen=True)
class Source:
    path: Path  # may go on into an HDF5 file, as in FILE/mod/rna
    kind: Kind
    cells_in_rows: bool | None = None


@dataclass(frozen=True)
class Opened:
    name: Path  # of the user's file
    path: Path  # of the AnnData in today's encoding
    root: Any


def recognise(path: Path, cells_in_rows: bool | None = None) -> Source:
    """Of a folder, a SpatialData store or MuData, the source is the matrix of gene expression in it."""
    check_input(path)
    if is_zarr(path) and not is_anndata_store(path):
        inner = (part for group in ("tables", "table", "mod") for part in sorted(path.glob(f"{group}/*")))
        path = _choice(path, list(filter(is_anndata_store, inner)))
    elif path.is_dir() and not is_zarr(path):
        path = cell_ranger.find_matrix(path)
    if path.is_file() and h5py.is_hdf5(path):
        with reading(path), open_group(path) as file:
            genomes = cell_ranger.matrix_names(file)
            parts = [f"mod/{name}" for name in file.get("mod", ())] or (genomes if len(genomes) > 1 else [])
        path = _choice(path, [path / part for part in parts]) if parts else path
    kind = _kind(path)
    if cells_in_rows is not None and kind != "table":
        flag = "--cells-in-rows" if cells_in_rows else "--genes-in-rows"
        raise ValueError(f"{flag} is for CSV and TSV tables, and {path} is not one. Leave it out.")
    return Source(path, kind, cells_in_rows)


@contextmanager
def open_group(path: Path) -> Iterator[Any]:
    """A zarr store, an HDF5 file, or a group inside such a file."""
    if path.is_dir():
        yield zarr.open_group(path.resolve(), mode="r", use_consolidated=False)
        return
    outer = next(filter(Path.is_file, [path, *path.parents]))
    if not h5py.is_hdf5(outer):
        raise FileNotFoundError(f"There is no file {path}.")
    with h5py.File(outer) as file:
        if (inner := path.relative_to(outer).as_posix()) not in file:
            raise FileNotFoundError(f"There is no {inner} in {outer}.")
        yield file if path == outer else file[inner]


def _choice(container: Path, parts: list[Path]) -> Path:
    if not parts:
        raise ValueError(f"{container} is not an AnnData, and holds none as a table or a modality.")
    found = [path for path in parts if path.name.lower() in ("rna", "gex", "gene expression")] or parts
    if len(found) > 1:
        raise ValueError(f"{container} holds several matrices. Give one of them: {listing(parts)}.")
    return found[0]


def _kind(path: Path) -> Kind:
    name = path.name.lower()
    if path.is_dir():
        return "anndata"
    if not path.exists() or (h5py.is_hdf5(path) and not name.endswith(".h5seurat")):
        with open_group(path) as group:
            if "obs" in group and "var" in group:
                return "anndata"
            if "indptr" in group or cell_ranger.matrix_names(group):
                return "10x"
            raise ValueError(_refusal(path, group))
    if name.removesuffix(".gz").endswith(".mtx"):
        return "mtx"
    if name.removesuffix(".gz").endswith(_TABLES):
        return "table"
    advice = next((text for suffixes, text in _ADVICE.items() if name.endswith(suffixes)), None)
    raise ValueError(
        f"{path} is not an h5ad file, a zarr store, Cell Ranger's output, or a table named .csv, .tsv or .txt. "
        f"{advice or 'If scanpy reads it, save it with write_h5ad'}."
    )


def _renaming(axis: str, name: str, attributes: h5py.Group) -> str:
    return f"{axis}['{axis}_names'] = {axis}.pop({name!r}); " if name in attributes else ""


def _refusal(path: Path, file: h5py.File) -> str:
    if "umi" in file and ("barcode_idx" in file or "barcode" in file):
        return (
            f"{path} is Cell Ranger's list of molecules, not a matrix. "
            "Give filtered_feature_bc_matrix.h5 of the same run, or the folder that holds it."
        )
    if "row_attrs" in file and "col_attrs" in file:
        return (  # anndata 0.14 has no read_loom
            f"{path} is a loom file. Install loompy, and convert its main matrix in Python: "
            f"import anndata, loompy; f = loompy.connect({str(path)!r}, 'r'); "
            "obs, var = ({k: v for k, v in a.items() if v.ndim == 1} for a in (f.ca, f.ra)); "
            f"{_renaming('obs', 'CellID', file['col_attrs'])}{_renaming('var', 'Gene', file['row_attrs'])}"
            "anndata.AnnData(f.sparse().T.tocsr(), obs, var).write_h5ad('converted.h5ad')"
        )
    return f"{path} is an HDF5 file, but neither h5ad nor Cell Ranger's matrix. It holds {listing(file)}."


@contextmanager
def opened(source: Source, scratch: Path, compression: str) -> Iterator[Opened]:
    """Input that is not an AnnData in today's encoding is converted into `scratch`, with this `compression`."""
    with suppress(ImportError):
        import hdf5plugin  # noqa: F401  (registers zstd and other filters with HDF5)
    path = source.path
    with reading(path):
        if source.kind != "anndata" or not _is_current(path):
            path = scratch / "input"
            with open_unbuffered(path) as root:
                _convert(source, root, scratch, _own_compression(source) if compression == "auto" else compression)
    with open_group(path) as root:
        try:
            yield Opened(source.path, path, root)
        except OSError as error:
            if (found := HDF5_TEXT.match(str(error))) and found[1] == "read":  # damage that only the values show
                with reading(source.path):
                    raise
            raise


def _is_current(path: Path) -> bool:
    with open_group(path) as root:
        check_encoding(root)
        frames = [encoding(root[name]) for name in ("obs", "var", "raw/var") if name in root]
        return encoding(root)[0] == "anndata" and not {("", ""), ("dataframe", "0.1.0")} & set(frames)


def _own_compression(source: Source) -> str:
    if source.kind in ("table", "mtx"):
        return "gzip" if source.path.suffix.lower() == ".gz" else "none"
    with open_group(source.path) as root:
        matrix = root.get("X") if source.kind == "anndata" else cell_ranger.matrix_group(root)
        return "none" if matrix is None else compression_of(matrix)


def _convert(source: Source, root: h5py.File, scratch: Path, compression: str) -> None:
    if source.kind == "table":
        obs, var = tables.convert(source.path, source.cells_in_rows, root, scratch, compression)
    elif source.kind == "mtx":
        obs, var = cell_ranger.convert_mtx(source.path, root, compression)
    elif source.kind == "10x":
        with open_group(source.path) as file:
            obs, var = cell_ranger.convert_h5(cell_ranger.matrix_group(file), root, compression)
    else:
        obs, var = _convert_old(source.path, root, hdf5_options(compression))
    write_annotations(root, {"obs": obs, "var": var})


def _convert_old(path: Path, root: h5py.File, options: dict[str, Any]) -> tuple[Any, Any]:
    """From anndata before 0.8, whose encoding SeuratDisk writes too."""
    adata = ad.read_zarr(path) if path.is_dir() else ad.read_h5ad(path)
    if adata.X is not None:
        write_element(root, "X", adata.X, **options)
    write_element(root, "layers", {name: adata.layers[name] for name in layer_names(adata)}, **options)
    write_annotations(root, {slot: getattr(adata, slot) for slot in ("obsm", "varm", "obsp", "varp", "uns")})
    if (raw := adata.raw) is not None:
        write_annotations(root.create_group("raw"), {"var": raw.var, "varm": raw.varm}, "raw")
        write_element(root["raw"], "X", raw.X, **options)
    return adata.obs, adata.var


#: Per slot: arguments that must name one of its entries, as those that end in `_key` do of `obs`.
_NAMED_BY = {"obs": ("groupby",), "obsm": ("use_rep", "copy_number")}
#: Embeddings to draw cells on, the best first.
_BASES = ("umap", "tsne", "draw_graph_fa", "draw_graph_fr", "spatial", "pca")


def skeleton(file: Opened, options: Mapping[str, Any], *written: str, in_memory: bool = False) -> FileData:
    """`options` are the function's arguments, and `written` the keys of the results that it may replace or remove.

    `var` is read whole. Of the other slots, a function sees only what `_wanted` picks. With `in_memory`, the one matrix
    that it reads is loaded.
    """
    # Any function may build on a network or a choice of methods.
    root, results = file.root, [*written, keys.NETWORK, str(options.get("choice_key", keys.BEST_METHOD))]
    if isinstance(reference := options.get("reference"), AnnData):  # which may be this file, and lends it its arguments
        results.append(keys.FACTORS)
        options = {**model_record(reference, "The reference")["params"], "layer": None, "use_raw": False, **options}

    def read(slot: str) -> dict[str, Any]:
        return read_slot(root, slot, partial(_wanted, slot, options, results))

    with reading(file.name):
        needed = _needed(options)
        matrices = {place: on_disk(element, place == needed) for place, element in _matrices(root).items()}
        if in_memory and needed in matrices:
            matrices[needed] = _loaded(matrices[needed])
        return FileData(
            X=matrices.get(("X", "")),
            obs=pd.DataFrame(read("obs"), index=Entries(root["obs"]).index()),
            var=ad.io.read_elem(root["var"]),
            layers={name: matrix for (slot, name), matrix in matrices.items() if slot == "layers"},
            raw=_raw(root["raw"], matrices["raw", ""], keys.FACTORS in results) if "raw/X" in root else None,
            **{slot: read(slot) for slot in ("obsm", "varm", "varp", "uns")},
        )


def needed_matrix(file: Opened, options: Mapping[str, Any]) -> Any:
    """The element that a function with these options reads, or None if the file lacks it."""
    return _matrices(file.root).get(_needed(options))


def read_basis(file: Opened, wanted: str | None) -> tuple[str, np.ndarray] | None:
    """The key and two dimensions of the embedding `wanted`, with or without its `X_`; or else of a usual one."""
    with reading(file.name):
        stored = {name: own for name, own in slot_elements(file.root, "obsm").items() if _is_embedding(own)}
    if wanted is not None:
        name = f"X_{wanted}" if wanted not in stored and f"X_{wanted}" in stored else wanted
        check_choice("embedding for --basis", name, stored)
    elif not (name := next((own for basis in _BASES for own in stored if own.lower().removeprefix("x_") == basis), "")):
        return None
    with reading(file.name):
        element = stored[name]
        points = element[:, :2] if hasattr(element, "dtype") else np.column_stack(_first_columns(element))
    return name, points.astype(np.float32)


def _is_embedding(element: Any) -> bool:
    """An array or a data frame, with two columns of numbers."""
    if hasattr(element, "dtype"):
        return element.ndim == 2 and element.shape[1] >= 2 and element.dtype.kind in "iuf"
    columns = _first_columns(element) if encoding(element)[0] == "dataframe" else []
    return len(columns) == 2 and all(hasattr(column, "dtype") and column.dtype.kind in "iuf" for column in columns)


def _first_columns(frame: Any) -> list[Any]:
    columns = Entries(frame)
    return [columns[name] for name in columns.names[:2]]


def _wanted(slot: str, options: Mapping[str, Any], results: list[str], available: list[str]) -> list[str]:
    """The entries that the arguments name, and the results with all that accompanies them."""
    names = [*_NAMED_BY.get(slot, ()), *(name for name in options if slot == "obs" and name.endswith("_key"))]
    required = [options[name] for name in names if name != "batch_key" and isinstance(options.get(name), str)]
    if slot == "obs":
        required += [*columns_of(options.get("batch_key")), *filter(names_samples, available)]
    if not set(required) <= set(available):
        return available  # so that the error can list them
    lists = [value if isinstance(value, list | tuple) else [value] for value in options.values()]
    named = {word for words in lists for word in words if isinstance(word, str)} if slot in _NAMED_BY else set()
    named |= {*required, *results, *(f"X_{key}" for key in results)}
    named |= {"log1p"} if slot == "uns" else set()
    prefixes = tuple(keys.of(key, "") for key in results)
    return [name for name in available if name in named or name.startswith(prefixes)]


def _needed(options: Mapping[str, Any]) -> tuple[str, str]:
    if options.get("use_raw"):
        return "raw", ""
    return ("X", "") if options.get("layer") is None else ("layers", str(options["layer"]))


def _matrices(root: Any) -> dict[tuple[str, str], Any]:
    found = {(slot, ""): root[key] for slot, key in [("X", "X"), ("raw", "raw/X")] if key in root}
    return found | {("layers", name): element for name, element in slot_elements(root, "layers").items()}


def _raw(group: Any, matrix: Any, with_varm: bool) -> dict[str, Any]:
    check_encoding(group)
    return {"X": matrix, "var": ad.io.read_elem(group["var"]), "varm": read_slot(group, "varm") if with_varm else None}


def _loaded(stored: Any) -> Any:
    is_sparse = hasattr(stored, "group")
    check_memory(stored.group["data"].size * 8 if is_sparse else stored.size * stored.dtype.itemsize)
    return stored.to_memory() if is_sparse else stored[...]
