"""Cell Ranger's matrices, and their likes from STARsolo, kallisto, Parse and GEO. Columns are named as by scanpy."""

import re
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp

from .._engine.disk import DiskMatrix
from .._engine.memory import require_memory
from .._numerics.workers import Workers
from .._problems import listing
from .errors import text_file
from .matrices import check_filters, write_blocks
from .quotes import LineStream, close_quote

#: Where a pipeline keeps its cells, by preference. Cell Ranger's raw matrix is read only if it is named.
_PLACES = (
    "*cells_x_genes.total.mtx",  # kallisto's sum of mature and nascent RNA
    "*.[mM][tT][xX]",
    "*filtered_feature_bc_matrix.h5",
    "*filtered_feature_bc_matrix",
    "filtered_gene_bc_matrices/*",
    "filtered_gene_bc_matrices_h5.h5",
    "sample_feature_bc_matrix.h5",
    *("*cell_feature_matrix.h5", "*cell_feature_matrix"),  # Xenium
    "outs",
    # cellranger multi
    *("per_sample_outs", "count", "*/count", "*/sample_filtered_*_matrix.h5", "*/sample_filtered_*_matrix"),
    *("counts_filtered", "counts_unfiltered"),  # kallisto
    *("DGE_filtered", "all-*/DGE_filtered"),  # Parse
    *("*cell_by_gene.csv", "*exprMat_file.csv", "*RSEC_MolsPerCell.csv"),  # MERSCOPE, CosMx and BD Rhapsody
)
_KALLISTO = re.compile(r"cells_x_genes(\.(total|mature|nascent|ambiguous|cell|nucleus)\b)?")
_BARCODES = r"barcodes(?!\.prefix).*\.(tsv|txt)"
_SAMPLE_BARCODES = r"barcodes\.prefix\.txt"  # from kb count --batch-barcodes
_ROLE_OR_ENDING = re.compile(
    r"(count_)?matrix|dge|barcodes|cell_metadata|features|(all_)?genes|\.(names|prefix|mtx|[tc]sv|txt)\b|[\W_]"
)


def find_matrix(folder: Path) -> Path:
    """The file that a folder stands for."""
    found = next((files for pattern in _PLACES if (files := _files(folder, pattern))), [])
    if not found:
        raise ValueError(f"{folder} is not a zarr store, and holds no filtered matrix. Give the file of counts itself.")
    if len(found) > 1:
        raise ValueError(f"{folder} holds several matrices. Give one of them: {listing(found)}.")
    return find_matrix(found[0]) if found[0].is_dir() else found[0]


def tables_beside(matrix: Path) -> list[Path]:
    """The CSV files that `convert_mtx` may read."""
    return _companions(matrix, r"(cell_metadata|genes)\.csv")


def matrix_names(file: h5py.Group) -> list[str]:
    """One from Cell Ranger 3 on, and one for each genome before."""
    return [
        name for name, group in file.items() if isinstance(group, h5py.Group) and {"indptr", "barcodes"} <= {*group}
    ]


def matrix_group(file: h5py.Group) -> h5py.Group:
    return file if "indptr" in file else file[matrix_names(file)[0]]


def convert_h5(group: h5py.Group, root: h5py.File, compression: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Write `X` block by block, and return `obs` and `var`."""
    check_filters(group)
    obs = pd.DataFrame(index=_column(group["barcodes"]))
    var = _features(group)
    if "filtered_barcodes" in group:
        obs["filtered_barcodes"] = group["filtered_barcodes"][:].astype(bool)
    matrix = DiskMatrix(group, (len(obs), len(var)))  # genes × cells by columns is cells × genes by rows
    blocks = matrix.map(lambda block, rows: block, np.arange(len(obs)), Workers(1), "Reading")
    write_blocks(root, "X", blocks, matrix.shape, np.float32, group["data"].size, compression)
    return obs, var


def convert_mtx(path: Path, root: h5py.File, compression: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Write `X`, and return `obs` and `var`."""
    from scipy.io import mminfo, mmread  # which no other input needs

    n_rows, n_columns, n_entries = mminfo(path)[:3]
    is_parse = not _companions(path, _BARCODES) and bool(_companions(path, r"cell_metadata\.csv"))
    obs, var = _parse_names(path) if is_parse else _ranger_names(path)
    if (n_rows, n_columns) not in [(len(var), len(obs)), (len(obs), len(var))]:
        raise ValueError(
            f"the matrix is {n_rows:,} × {n_columns:,}, but the files beside it list {len(var):,} genes and "
            f"{len(obs):,} barcodes. They must be of the same sample, and have no header."
        )
    require_memory(28 * n_entries, "Loading it", "Give Cell Ranger's .h5 file, which is read piece by piece.")
    stored = sp.coo_matrix(mmread(path, spmatrix=False), dtype=np.float32)
    cells_in_rows = n_rows == len(obs) if n_rows != n_columns else is_parse or _KALLISTO.search(path.name)
    matrix = (stored if cells_in_rows else stored.T).tocsr()
    write_blocks(root, "X", [matrix], matrix.shape, matrix.dtype, matrix.nnz, compression)
    return obs, var


def _ranger_names(matrix: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    options = {"sep": "\t", "header": None, "dtype": str}
    barcodes = _read_beside(matrix, _BARCODES, "barcodes.tsv", **options)
    genes = _read_beside(matrix, r"(features|genes)(?!.*\.names).*\.(tsv|txt)", "features.tsv or genes.tsv", **options)
    if _companions(matrix, symbols := r"genes\.names\.txt"):  # from kallisto
        genes[1] = _read_beside(matrix, symbols, "genes.names.txt", **options, names=[0], skip_blank_lines=False)[0]
    var = _by_symbol(genes[0], genes[1]) if 1 in genes else _by_symbol(genes[0], genes[0])[[]]
    if 2 in genes:
        var["feature_types"] = pd.Categorical(genes[2])
    if _companions(matrix, _SAMPLE_BARCODES):
        return _with_kallisto_samples(matrix, barcodes[0]), var
    return pd.DataFrame(index=barcodes[0].to_numpy(object)), var


def _with_kallisto_samples(matrix: Path, barcodes: pd.Series) -> pd.DataFrame:
    """A cell is named by its sample's barcode and its own, as in kb's h5ad. The run's folder names the samples."""
    prefixes = _read_beside(matrix, _SAMPLE_BARCODES, "barcodes.prefix.txt", header=None, dtype=str)[0]
    if len(prefixes) != len(barcodes):
        raise ValueError(f"there are {len(barcodes):,} barcodes, but {len(prefixes):,} lines in barcodes.prefix.txt.")
    samples = prefixes
    lists = [matrix.absolute().parent.parent / name for name in ("matrix.sample.barcodes", "matrix.cells")]
    if all(path.is_file() for path in lists):
        known, names = (path.read_text(encoding="utf-8-sig").splitlines() for path in lists)
        samples = prefixes.map(dict(zip(known, names, strict=False))).fillna(prefixes)
    return pd.DataFrame({"sample": pd.Categorical(samples)}, (prefixes + barcodes).to_numpy(object))


def _parse_names(matrix: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    cells = _read_beside(matrix, r"cell_metadata\.csv", "cell_metadata.csv", dtype={0: str, "sample": str})
    genes = _read_beside(matrix, r"genes\.csv", "all_genes.csv", dtype=str, usecols=["gene_id", "gene_name"])
    return cells.set_index(cells.columns[0]).rename_axis(None), _by_symbol(genes["gene_id"], genes["gene_name"])


def _by_symbol(ids: pd.Series, symbols: pd.Series) -> pd.DataFrame:
    names = pd.Index(symbols.fillna(ids).to_numpy(object))
    return pd.DataFrame({"gene_ids": ids.to_numpy(object)}, ad.utils.make_index_unique(names))


def _files(folder: Path, pattern: str) -> list[Path]:
    """Where a file is there both gzipped and plain, one of the two. Hidden ones are macOS's companions."""
    files = [*folder.glob(f"{pattern}.[gG][zZ]"), *sorted(folder.glob(pattern), reverse=True)]
    found = {(file.parent, file.name.lower().removesuffix(".gz")): file for file in files}
    return sorted(file for file in found.values() if not file.name.startswith("."))


def _plain(file: Path) -> str:
    return _KALLISTO.sub("", file.name.lower().removesuffix(".gz"))


def _companions(matrix: Path, pattern: str) -> list[Path]:
    """The files whose names end so. Among several samples: those with the matrix's prefix, or else with none."""
    found = [file for file in _files(matrix.parent, "*") if re.search(f"{pattern}$", _plain(file))]
    if len(found) == 1 and sum(_plain(file).endswith(".mtx") for file in _files(matrix.parent, "*")) == 1:
        return found
    sample = {file: _ROLE_OR_ENDING.sub("", _plain(file)) for file in [matrix, *found]}
    return [file for file in found if sample[file] == sample[matrix]] or [file for file in found if not sample[file]]


def _read_beside(matrix: Path, pattern: str, usual_name: str, **options: Any) -> pd.DataFrame:
    if len(found := _companions(matrix, pattern)) != 1:
        raise ValueError(f"it needs one {usual_name} beside it, with the same prefix. Found: {listing(found)}.")
    with text_file(found[0]) as file:
        lines = (close_quote(line, options.get("sep", ",")) if '"' in line else line for line in file)
        return pd.read_csv(LineStream(lines), keep_default_na=False, na_values=[""], **options)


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
