"""Opening the input, without loading its matrices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import pandas as pd
import zarr

from .._boundary import keys
from .._boundary.streamed import StreamedData
from ._output import is_zarr

_OBS_ARGUMENTS = ("batch_key", "groupby", "labels_key")
_OBSM_ARGUMENTS = ("use_rep", "copy_number")

_CONVERT = {
    (
        ".rds",
        ".rdata",
        ".rda",
        ".h5seurat",
        ".qs",
    ): "In R, write it with anndataR::write_h5ad or zellkonverter::writeH5AD",
    (".loom",): "In Python: anndata.io.read_loom(path).write_h5ad('data.h5ad')",
    (".h5mu",): "In Python: mudata.read_h5mu(path)['rna'].write_h5ad('data.h5ad')",
    (".mtx",): "Give the folder that holds it, with its barcodes and features",
    (".csv", ".tsv", ".txt", ".xlsx"): (
        "In Python: anndata.AnnData(pandas.read_csv(path, index_col=0)).write_h5ad('data.h5ad'), "
        "with .T if the genes are rows"
    ),
}


def check_input(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.is_dir():
        if not (is_zarr(path) or any(path.glob("matrix.mtx*"))):
            raise ValueError(
                f"{path} is neither a zarr store nor a Cell Ranger matrix folder, such as filtered_feature_bc_matrix "
                "with its matrix.mtx.gz. Read it with scanpy, and save it with write_h5ad."
            )
    elif path.suffix.lower() in (".loom", ".h5mu", ".h5seurat") or not h5py.is_hdf5(path):
        suffixes = {suffix.lower() for suffix in path.suffixes}
        advice = next((text for known, text in _CONVERT.items() if suffixes & set(known)), "Save it with write_h5ad")
        raise ValueError(f"{path} is not an h5ad file, a zarr store, or a Cell Ranger .h5 file or folder. {advice}.")


@contextmanager
def opened(path: Path, scratch: Path) -> Iterator[tuple[Path, Any]]:
    """The path and root group of an AnnData in today's encoding. Other input is first converted into `scratch`."""
    with _reading(path):
        if not _is_current(path):
            with ad.settings.override(allow_write_nullable_strings=True):
                _read_whole(path).write_h5ad(scratch / "input")
            path = scratch / "input"
    with _open(path) as root:
        yield path, root


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    if path.is_dir():
        yield zarr.open_group(path.resolve(), mode="r", use_consolidated=False)
    else:
        with h5py.File(path) as file:
            yield file


def skeleton(path: Path, root: Any, options: Mapping[str, Any], key: str) -> StreamedData:
    """The parts of a file that a function may need, given its options and the key that it writes."""

    def chosen(arguments: Iterable[str], available: list[str]) -> list[str]:
        wanted = [options[name] for name in arguments if isinstance(options.get(name), str)]
        return wanted if set(wanted) <= set(available) else available  # so that the error can list them

    def read(slot: str, names: Iterable[str]) -> dict[str, Any]:
        return {name: ad.io.read_elem(root[slot][name]) for name in names if name in root.get(slot, ())}

    choice = str(options.get("choice_key", keys.BEST_METHOD))
    with _reading(path):
        obs = root["obs"]
        index = pd.Index(ad.io.read_elem(obs[obs.attrs["_index"]]), dtype=object)
        data = StreamedData(
            X=_on_disk(root["X"]) if "X" in root else None,
            obs=pd.DataFrame(read("obs", chosen(_OBS_ARGUMENTS, list(obs.attrs["column-order"]))), index=index),
            var=ad.io.read_elem(root["var"]),
            layers={name: _on_disk(root["layers"][name]) for name in root.get("layers", ())},
            varp=read("varp", [keys.NETWORK]),
            varm=read("varm", [name for name in root.get("varm", ()) if name.startswith(f"{choice}_")]),
            uns=read("uns", ["log1p", keys.NETWORK, key, choice]),
            raw={"X": _on_disk(root["raw/X"]), "var": ad.io.read_elem(root["raw/var"])} if "raw/X" in root else None,
        )
        for name, value in read("obsm", chosen(_OBSM_ARGUMENTS, list(root.get("obsm", ())))).items():
            data.obsm[name] = value
    return data


def _on_disk(element: Any) -> Any:
    if element.attrs.get("encoding-type") not in ("csr_matrix", "csc_matrix"):
        return element
    # Zarr reads a lost chunk as zeros. A sparse matrix has no chunk of zeros, so there the loss can be seen.
    if isinstance(element, zarr.Group) and element["data"].size > 1:
        for name in ("data", "indices", "indptr"):
            if element[name].nchunks_initialized < element[name].nchunks and min(element.attrs["shape"]) > 1:
                raise OSError(f"{element.name} is damaged, since part of its {name} is missing")
    return ad.io.sparse_dataset(element)


def _is_current(path: Path) -> bool:
    if path.is_dir() and not is_zarr(path):
        return False
    with _open(path) as root:
        return root.attrs.get("encoding-type") == "anndata"


def _read_whole(path: Path) -> ad.AnnData:
    import scanpy as sc

    if path.is_dir():
        return ad.read_zarr(path) if is_zarr(path) else sc.read_10x_mtx(path, gex_only=False)
    with h5py.File(path) as file:
        is_anndata = "obs" in file and "var" in file
    return ad.read_h5ad(path) if is_anndata else sc.read_10x_h5(path, gex_only=False)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """The readers fail on a damaged file in many ways, and seldom name it."""
    try:
        yield
    except Exception as error:
        raise OSError(
            f"Cannot read {path}: {error}. If it is whole, read it with scanpy and save it with write_h5ad."
        ) from error
