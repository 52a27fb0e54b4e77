"""Opening any input as an AnnData whose matrices stay on disk. What is not an AnnData is converted first."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp
import zarr
from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import layer_names
from .._anndata.batches import columns_of
from .._anndata.factors.stored import model_record
from .._anndata.sinks import FILE_SINK, Sink, check_memory, using_sink
from .._anndata.study import is_study_column
from .._problems import check_choice, listing
from . import cell_ranger, companions, tables
from .elements import Pick, check_encoding, elements, encoding, read_index, read_slot, write_annotations, write_element
from .errors import HDF5_TEXT, reading, writing
from .matrices import compression_of, hdf5_options, on_disk, open_unbuffered
from .output import check_input, is_anndata_store, is_zarr

logger = logging.getLogger(__name__)

_TABLES = (".csv", ".tsv", ".txt", ".tab")
_ADVICE = {
    (".rds", ".rdata", ".rda", ".qs", ".h5seurat"): (
        "In R, write it with anndataR::write_h5ad or zellkonverter::writeH5AD"
    ),
    (".xlsx", ".xls", ".ods"): "Save the sheet as CSV UTF-8, and give that",
    (".tar", ".tgz", ".zip", ".gz", ".bz2", ".xz", ".zst"): "Unpack it, and give what it holds",
}
_SMALL_SLOTS = ("obs", "obsm", "varm", "varp", "uns")
#: Per slot: arguments that must name one of its entries, as those that end in `_key` do of `obs`.
_NAMED_BY = {"obs": ("groupby", "condition", "interaction"), "obsm": ("use_rep", "copy_number")}
#: Embeddings to draw cells on, the best first.
_BASES = ("umap", "tsne", "draw_graph_fa", "draw_graph_fr", "spatial", "pca")


@dataclass(frozen=True)
class InputFile:
    """An AnnData on disk, in today's encoding."""

    name: Path  # of the user's file, or of a group in it
    path: Path  # the same, or what it was converted to
    root: Any
    scratch: Path  # a folder that is removed afterwards
    shared: Mapping[str, Mapping[str, Any]]  # per slot, what the MuData around it holds for its cells

    @property
    def tables_beside(self) -> list[Path]:
        """The CSV files that were read with the matrix."""
        if self.path == self.name or not self.name.is_file():
            return []
        return companions.tables_beside(self.name) + cell_ranger.tables_beside(self.name)

    def read(self, slot: str, pick: Pick = list) -> dict[str, Any]:
        """The entries of a slot that `pick` chooses, the shared ones included."""
        shared = self.shared.get(slot, {})
        if not shared:
            return read_slot(self.root, slot, pick)
        chosen = list(pick([*elements(self.root, slot), *shared]))
        stored = read_slot(self.root, slot, lambda names: [name for name in names if name in chosen])
        return stored | {name: shared[name] for name in chosen if name in shared}

    def data(self, options: Mapping[str, Any], *written: str, in_memory: bool = False) -> AnnData:
        """The parts that a function with these `options` may need, and the results that it may replace or remove.

        `var` is read whole, and of the other slots what `_wanted` picks. Matrices stay on disk, but with `in_memory`
        the one that the function reads is loaded.
        """
        # Any function may build on a network or a choice of methods.
        results = [*written, keys.NETWORK, str(options.get("choice_key", keys.BEST_METHOD))]
        root = self.root
        if isinstance(reference := options.get("reference"), AnnData):  # which may be this file, with its arguments
            results.append(keys.FACTORS)
            options = {**model_record(reference, "The reference")["params"], "layer": None, "use_raw": False, **options}

        def matrix(element: Any, is_needed: bool) -> Any:
            stored = None if element is None else on_disk(element, is_needed)
            return _loaded(stored) if stored is not None and is_needed and in_memory else stored

        with reading(self.name):
            # The matrices come first, since they tell whether a plugin of HDF5 is missing.
            use_raw = bool(options.get("use_raw"))
            layer = options.get("layer")
            main = matrix(root.get("X"), layer is None and not use_raw)
            layers = {name: matrix(element, name == layer) for name, element in elements(root, "layers").items()}
            raw = None
            if "raw/X" in root:
                check_encoding(root["raw"])
                raw = {"X": matrix(root["raw/X"], use_raw), "var": ad.io.read_elem(root["raw/var"])}
                raw["varm"] = read_slot(root["raw"], "varm") if keys.FACTORS in results else None
            slots = {slot: self.read(slot, partial(_wanted, slot, options, results)) for slot in _SMALL_SLOTS}
            obs = pd.DataFrame(slots.pop("obs"), read_index(root["obs"]))
            var = ad.io.read_elem(root["var"])
            return AnnData(main, obs, var, layers=layers, raw=raw, **slots)

    def compression(self, options: Mapping[str, Any]) -> str:
        """That of the matrix which a function with these options reads."""
        matrix = self.root.get("raw/X" if options.get("use_raw") else "X")
        return compression_of(elements(self.root, "layers").get(options.get("layer", ""), matrix))

    def basis(self, wanted: str | None) -> tuple[str, np.ndarray] | None:
        """The key and two dimensions of the embedding `wanted`, with or without its `X_`; or else of a usual one."""
        stored = {**elements(self.root, "obsm"), **self.shared.get("obsm", {})}
        names = [name for basis in _BASES for name in stored if name.lower().removeprefix("x_") == basis]
        if wanted is not None:
            names = [f"X_{wanted}" if wanted not in stored and f"X_{wanted}" in stored else wanted]
            check_choice("embedding for --basis", names[0], stored)
        for name in names:
            with reading(self.name):
                element = stored[name]
                points = element[:, :2] if getattr(element, "ndim", 0) == 2 else ad.io.read_elem(element)
            points = np.asarray(points.iloc[:, :2] if isinstance(points, pd.DataFrame) else points)
            if points.shape[1:] == (2,) and points.dtype.kind in "iuf":
                return name, points.astype(np.float32)
        if wanted is not None:
            raise ValueError(f"obsm[{names[0]!r}] is no embedding for --basis, which needs two columns of numbers.")
        return None


@contextmanager
def opened(
    path: Path, scratch: Path | None = None, compression: str = "none", cells_in_rows: bool | None = None
) -> Iterator[InputFile]:
    """Input that is not an AnnData in today's encoding is converted into `scratch`, with this `compression`."""
    with suppress(ImportError):
        import hdf5plugin  # noqa: F401  (registers zstd and other filters with HDF5)
    if (source := _locate(path)) != path:
        logger.info("Reading %s", source)
    if (kind := _kind(source)) != "table" and cells_in_rows is not None:
        flag = "--cells-in-rows" if cells_in_rows else "--genes-in-rows"
        raise ValueError(f"{flag} is for CSV and TSV tables, and {source} is not one. Leave it out.")
    with ExitStack() as stack:
        if scratch is None:
            stack.enter_context(writing("temporary files", "Set TMPDIR to a folder with more room."))
            scratch = Path(stack.enter_context(TemporaryDirectory()))
        if FILE_SINK.get() is None:  # a second file, such as a reference, shares the room of the first
            stack.enter_context(using_sink(Sink(scratch)))
        with reading(source):
            path = source if kind == "anndata" and _is_current(source) else scratch / "input"
            if path != source:
                _convert(source, kind, path, compression, cells_in_rows)
            shared = _shared_slots(source)
        try:
            yield InputFile(source, path, stack.enter_context(_open_group(path)), scratch, shared)
        except OSError as error:
            if (found := HDF5_TEXT.match(str(error))) and found[1] == "read":  # damage that only the values show
                with reading(source):
                    raise
            raise


def read_model(path: Path) -> AnnData:
    """A file's factor model, in an object without values that outlives the open file."""
    with opened(path) as file:
        adata = file.data({}, keys.FACTORS)
        if (raw := adata.raw) is not None:
            raw = {"X": sp.csr_matrix(raw.shape), "var": raw.var, "varm": dict(raw.varm)}
        # The cells' sizes and factors tell whether an input holds these very cells.
        obsm = {name: table for name, table in adata.obsm.items() if name == keys.CELL_FACTORS}
        obs = adata.obs.filter([keys.of(keys.FACTORS, "size")])
        return AnnData(sp.csr_matrix(adata.shape), obs, adata.var, adata.uns, obsm=obsm, varm=dict(adata.varm), raw=raw)


def _shared_slots(source: Path) -> dict[str, dict[str, Any]]:
    container = source.parent.parent
    is_modality = source.parent.name == "mod" and (is_zarr(container) or container.is_file())
    if not is_modality:
        return {}
    with _open_group(container) as mudata:
        return companions.shared_slots(mudata, source.name)


def _wanted(slot: str, options: Mapping[str, Any], results: list[str], available: list[str]) -> list[str]:
    """The entries that the arguments name, and the results with all that accompanies them."""
    names = [*_NAMED_BY.get(slot, ()), *(name for name in options if slot == "obs" and name.endswith("_key"))]
    required = [options[name] for name in names if name != "batch_key" and isinstance(options.get(name), str)]
    if slot == "obs":
        required += [*columns_of(options.get("batch_key")), *filter(is_study_column, available)]
        required += [name for name in columns_of(options.get("covariates")) if name != "auto"]
    if not set(required) <= set(available):
        return available  # so that the error can list them
    lists = [value if isinstance(value, list | tuple) else [value] for value in options.values()]
    named = {word for words in lists for word in words if isinstance(word, str)} if slot in _NAMED_BY else set()
    named |= {*required, *results, *(f"X_{key}" for key in results)}
    named |= {"log1p"} if slot == "uns" else set()
    prefixes = tuple(keys.of(key, "") for key in results)
    return [name for name in available if name in named or name.startswith(prefixes)]


def _loaded(stored: Any) -> Any:
    is_sparse = hasattr(stored, "group")
    check_memory(stored.group["data"].size * 8 if is_sparse else stored.size * stored.dtype.itemsize)
    return stored.to_memory() if is_sparse else stored[...]


def _locate(path: Path) -> Path:
    """Of a folder, a SpatialData store or MuData, the matrix of gene expression in it, such as FILE/mod/rna."""
    check_input(path)
    if is_zarr(path) and not is_anndata_store(path):
        inner = (part for group in ("tables", "table", "mod") for part in sorted(path.glob(f"{group}/*")))
        path = _choice(path, list(filter(is_anndata_store, inner)))
    elif path.is_dir() and not is_zarr(path):
        path = cell_ranger.find_matrix(path)
    if path.is_file() and h5py.is_hdf5(path):
        with reading(path), _open_group(path) as file:
            genomes = cell_ranger.matrix_names(file)
            parts = [f"mod/{name}" for name in file.get("mod", ())] or (genomes if len(genomes) > 1 else [])
        path = _choice(path, [path / part for part in parts]) if parts else path
    return path


@contextmanager
def _open_group(path: Path) -> Iterator[Any]:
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


def _kind(path: Path) -> str:
    name = path.name.lower()
    if path.is_dir():
        return "anndata"
    if not path.exists() or (h5py.is_hdf5(path) and not name.endswith(".h5seurat")):
        with _open_group(path) as group:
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


def _is_current(path: Path) -> bool:
    with _open_group(path) as root:
        check_encoding(root)
        frames = [encoding(root[name]) for name in ("obs", "var", "raw/var") if name in root]
        return encoding(root)[0] == "anndata" and not {("", ""), ("dataframe", "0.1.0")} & set(frames)


def _convert(source: Path, kind: str, target: Path, compression: str, cells_in_rows: bool | None) -> None:
    with ExitStack() as stack:
        root = stack.enter_context(open_unbuffered(target))
        matrix = None
        if kind in ("10x", "anndata"):
            file = stack.enter_context(_open_group(source))
            matrix = cell_ranger.matrix_group(file) if kind == "10x" else file.get("X")
        if compression == "auto":
            compression = "gzip" if source.suffix.lower() == ".gz" else compression_of(matrix)
        if kind == "table":
            obs, var = tables.convert(source, cells_in_rows, root, target.parent, compression)
        elif kind == "mtx":
            obs, var = cell_ranger.convert_mtx(source, root, compression)
        elif kind == "10x":
            obs, var = cell_ranger.convert_h5(matrix, root, compression)
        else:
            obs, var = _convert_old(source, root, hdf5_options(compression))
        if kind != "anndata":
            obs, obsm = companions.annotate(source, obs)
            write_annotations(root, {"obsm": obsm})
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
