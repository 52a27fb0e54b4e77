"""Cell Ranger's matrices, and the folders in which STARsolo and GEO imitate them. Columns are named as scanpy does."""

from __future__ import annotations

import re
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse as sp

from .._engine.disk import DiskMatrix
from .._engine.memory import require_memory
from .._numerics.workers import Workers
from .._problems import listing
from .matrices import check_filters
from .text import text_file
from .writing import write_blocks

#: Where a run keeps its cells, by preference. The raw matrix, with its empty droplets, is read only if it is named.
_FILTERED = (
    "*filtered_feature_bc_matrix.h5",
    "*filtered_feature_bc_matrix",
    "filtered_gene_bc_matrices/*",
    "filtered_gene_bc_matrices_h5.h5",
    "cell_feature_matrix.h5",
    "outs",
)
_ROLE_OR_ENDING = re.compile(r"matrix|barcodes|features|genes|\.(mtx|tsv|txt|gz)\b|[\W_]")


def find_matrix(folder: Path) -> Path:
    """The .mtx or .h5 file that a folder stands for."""
    found = _files(folder, r"\.mtx")
    for pattern in _FILTERED:
        found = found or sorted(folder.glob(pattern))
    if not found:
        raise ValueError(
            f"{folder} is not a zarr store, and holds neither a matrix.mtx nor Cell Ranger's filtered matrix. "
            "Give the file of counts itself."
        )
    if len(found) > 1:
        raise ValueError(f"{folder} holds several matrices. Give one of them: {listing(found)}.")
    return find_matrix(found[0]) if found[0].is_dir() else found[0]


def matrix_names(file: h5py.File) -> list[str]:
    """One from Cell Ranger 3 on, and one for each genome before."""
    return [
        name for name, group in file.items() if isinstance(group, h5py.Group) and {"indptr", "barcodes"} <= {*group}
    ]


def matrix_group(file: h5py.File) -> h5py.Group:
    return file[matrix_names(file)[0]]


def convert_h5(path: Path, root: h5py.File, compression: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Write `X` block by block, and return `obs` and `var`."""
    with h5py.File(path) as file:
        group = matrix_group(file)
        check_filters(group)
        obs, var = pd.DataFrame(index=_column(group["barcodes"])), _features(group)
        if "filtered_barcodes" in group:
            obs["filtered_barcodes"] = group["filtered_barcodes"][:].astype(bool)
        matrix = DiskMatrix(group, (len(obs), len(var)))  # genes × cells by columns is cells × genes by rows
        blocks = matrix.map(lambda block, rows: block, np.arange(len(obs)), Workers(1), "Reading")
        write_blocks(root, "X", blocks, matrix.shape, np.dtype(np.float32), group["data"].size, compression)
    return obs, var


def convert_mtx(path: Path, root: h5py.File, compression: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Write `X`, and return `obs` and `var`."""
    barcodes, genes = (_read_names(_companion(path, role)) for role in ("barcodes", "features|genes"))
    n_rows, n_columns, n_entries = scipy.io.mminfo(path)[:3]
    if (n_rows, n_columns) not in [(len(genes), len(barcodes)), (len(barcodes), len(genes))]:
        raise ValueError(
            f"the matrix is {n_rows:,} × {n_columns:,}, but the files beside it list {len(genes):,} genes and "
            f"{len(barcodes):,} barcodes. They must be of the same sample, and have no header."
        )
    require_memory(28 * n_entries, "Loading it", "Give Cell Ranger's .h5 file, which is read piece by piece.")
    stored = sp.coo_matrix(scipy.io.mmread(path), dtype=np.float32)
    matrix = (stored.T if n_rows == len(genes) else stored).tocsr()
    write_blocks(root, "X", [matrix], matrix.shape, matrix.dtype, matrix.nnz, compression)
    var = pd.DataFrame(index=ad.utils.make_index_unique(pd.Index(genes.get(1, genes[0]).to_numpy(object))))
    if 1 in genes:
        var["gene_ids"] = genes[0].to_numpy(object)
    if 2 in genes:
        var["feature_types"] = pd.Categorical(genes[2])
    return pd.DataFrame(index=barcodes[0].to_numpy(object)), var


def _files(folder: Path, pattern: str) -> list[Path]:
    """Where a file is there both packed and unpacked, one of the two. Hidden ones are macOS's companions."""
    names = {file.name.lower().removesuffix(".gz"): file for file in sorted(folder.iterdir(), reverse=True)}
    return sorted(file for name, file in names.items() if re.search(f"{pattern}$", name) and not name.startswith("."))


def _companion(matrix: Path, role: str) -> Path:
    """The file of barcodes or genes that has the matrix's prefix."""
    found = _files(matrix.parent, rf"({role}).*\.(tsv|txt)")
    if len(found) > 1 or len(_files(matrix.parent, r"\.mtx")) > 1:
        found = [file for file in found if _sample(file) == _sample(matrix)]
    if len(found) != 1:
        names = " or ".join(f"{word}.tsv" for word in role.split("|"))
        raise ValueError(f"it needs one {names} beside it, with the same prefix. Found: {listing(found)}.")
    return found[0]


def _sample(file: Path) -> str:
    return _ROLE_OR_ENDING.sub("", file.name.lower())


def _read_names(path: Path) -> pd.DataFrame:
    with text_file(path) as file:
        return pd.read_csv(file, sep="\t", header=None, dtype=str, keep_default_na=False)


def _features(group: h5py.Group) -> pd.DataFrame:
    if "features" not in group:
        return pd.DataFrame({"gene_ids": _column(group["genes"])}, index=_column(group["gene_names"]))
    stored = group["features"].items()
    columns = {name: _column(item) for name, item in stored if isinstance(item, h5py.Dataset) and name[0] != "_"}
    names = {"gene_id": "gene_ids", "id": "probe_ids" if "gene_id" in columns else "gene_ids"}
    var = pd.DataFrame(columns, index=columns.pop("name")).rename(columns=names | {"feature_type": "feature_types"})
    return var.astype({name: "category" for name in ("feature_types", "genome") if name in var})


def _column(stored: h5py.Dataset) -> np.ndarray:
    return stored.asstr("utf-8")[:] if h5py.check_string_dtype(stored.dtype) else stored[:]
