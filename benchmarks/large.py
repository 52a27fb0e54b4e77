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
DISK = 20e9  # bytes, for the input and the output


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


def _run(name: str, source: Path, target: Path) -> dict[str, float]:
    os.sync()
    cost = measure(_command, name, source, target)
    if cost.result != 0:
        raise SystemExit("The command failed.")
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


def main(folder: Folder) -> None:
    if shutil.disk_usage(tempfile.gettempdir()).free < DISK:
        raise SystemExit(f"This needs {DISK / 1e9:.0f} GB of disk in TMPDIR.")
    models, layers = [], []
    for n_cells in MODEL_SIZES:
        with folder.grown(n_cells) as source:
            target = source.with_name("result.h5ad")
            row = _run("fit", source, target)
            models.append({"cells": n_cells} | row | {"of the input": row["output GB"] * 1e9 / source.stat().st_size})
            if n_cells == LAYER_SIZES[-1]:
                forms = {"counts": False, "normalised and logged since": True}
                write_table(
                    "large_get",
                    [{"X": name, "wall s": measure(_ten_genes, target, logged).wall} for name, logged in forms.items()],
                )
            target.unlink()
            if n_cells in LAYER_SIZES:
                row = _run("impute", source, target)
                target.unlink()
                os.sync()
                floor = _floor(source, target, int(row["output GB"] * 1e9))
                layers.append(
                    {"cells": n_cells} | row | {"read and write only, s": floor, "ratio": row["wall s"] / floor}
                )
    write_table("large_model", models)
    write_table("large", layers)


if __name__ == "__main__":
    main(Folder.from_command_line())
