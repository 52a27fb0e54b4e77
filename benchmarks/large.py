"""From file to file at atlas scale: the model alone, and the layer beside the time to read and write as much."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import Folder, measure, write_table

LAYER_SIZES = (100_000, 200_000)
MODEL_SIZES = (*LAYER_SIZES, 1_000_000)
#: Bytes of disk for each cell, for the input and the output, with a margin.
MODEL_BYTES, LAYER_BYTES = 14_000, 100_000


def _command(name: str, source: Path, target: Path) -> Callable[[], int]:
    from scimpute_tools.cli import main

    return lambda: main([name, str(source), str(target)])


def _ten_genes(path: Path, logged: bool) -> Callable[[], object]:
    import anndata as ad
    import scanpy as sc

    import scimpute_tools as sit

    adata = ad.read_h5ad(path)
    if logged:
        adata.X = adata.X[:]  # with one type of index, as scanpy needs
        sc.pp.normalize_total(adata)
        sc.pp.log1p(adata)
    genes = list(adata.var["factors_reliability"].nlargest(10).index)
    sit.get.imputed(adata[:500].copy(), genes)
    return lambda: sit.get.imputed(adata, genes).n_vars


def _flush() -> None:
    """So that a run does not pay for the writing of the one before."""
    if hasattr(os, "sync"):
        os.sync()


def _run(name: str, source: Path, target: Path) -> dict[str, float]:
    _flush()
    cost = measure(_command, name, source, target)
    if cost.result != 0:
        raise RuntimeError(f"scimpute-tools {name} failed.")
    return {"wall s": cost.wall, "CPU s": cost.cpu, "peak GB": cost.peak, "output GB": target.stat().st_size / 1e9}


def _floor(source: Path, target: Path, n_bytes: int) -> float:
    started, piece = time.perf_counter(), bytearray(2**24)
    with source.open("rb") as file:
        while file.readinto(piece):
            pass
    with target.open("wb") as file:
        for _ in range(n_bytes // len(piece)):
            file.write(piece)
    return time.perf_counter() - started


def _fits(n_cells: int, bytes_per_cell: int) -> bool:
    needed, free = n_cells * bytes_per_cell, shutil.disk_usage(tempfile.gettempdir()).free
    if needed > free:
        print(
            f"Skipped: {n_cells:,} cells need {needed / 1e9:.1f} GB in TMPDIR, which has {free / 1e9:.1f}.", flush=True
        )
    return needed <= free


def _model(n_cells: int, source: Path, target: Path) -> dict[str, float]:
    row = _run("fit", source, target)
    if n_cells == LAYER_SIZES[-1]:
        forms = {"counts": False, "normalised and logged since": True}
        rows = [{"X": name, "wall s": measure(_ten_genes, target, logged).wall} for name, logged in forms.items()]
        write_table("large_get", rows)
    target.unlink()
    return {"cells": n_cells} | row | {"of the input": row["output GB"] * 1e9 / source.stat().st_size}


def _layer(n_cells: int, source: Path, target: Path) -> dict[str, float]:
    row = _run("impute", source, target)
    target.unlink()
    _flush()
    floor = _floor(source, target, int(row["output GB"] * 1e9))
    return {"cells": n_cells} | row | {"read and write only, s": floor, "ratio": row["wall s"] / floor}


def main(folder: Folder) -> None:
    models, layers = [], []
    try:
        for n_cells in MODEL_SIZES:
            if not _fits(n_cells, MODEL_BYTES):
                break
            with folder.grown(n_cells) as source:
                target = source.with_name("result.h5ad")
                models.append(_model(n_cells, source, target))
                if n_cells in LAYER_SIZES and _fits(n_cells, LAYER_BYTES):
                    layers.append(_layer(n_cells, source, target))
    finally:  # the smaller sizes stand, whatever happens to a larger one
        for name, rows in {"large_model": models, "large": layers}.items():
            if rows:
                write_table(name, rows)


if __name__ == "__main__":
    main(Folder.from_command_line())
