"""From file to file at atlas scale: the model alone, and the layer beside the time to read and write as much."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from pathlib import Path

import earlier
from common import Folder, in_fresh_process, measure, run_steps, write_table

LAYER_SIZES = (100_000, 200_000)
PLAIN_CELLS = 200_000
MODEL_SIZES = (30_000, 200_000, 1_000_000)
#: Bytes of disk for each cell, for the input and the output, with a margin.
MODEL_BYTES, LAYER_BYTES = 40_000, 100_000


def _command(name: str, source: Path, target: Path, *flags: str) -> Callable[[], int]:
    from scimpute_tools.cli import main

    return lambda: main([name, str(source), str(target), *flags])


def _in_memory(name: str, path: Path) -> Callable[[], None]:
    import anndata as ad

    import scimpute_tools as sit

    adata = ad.read_h5ad(path)
    function = attrgetter(name)(sit)
    function(adata[:30_000].copy())  # enough cells to load every kernel
    return partial(function, adata)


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


def _embed(path: Path) -> Callable[[], object]:
    import anndata as ad

    import scimpute_tools as sit

    adata = ad.read_h5ad(path, backed="r")
    return lambda: sit.tl.embed(adata)


def _flush() -> None:
    """So that a run does not pay for the writing of the one before."""
    if hasattr(os, "sync"):
        os.sync()


def _run(name: str, source: Path, target: Path, *flags: str, beside_earlier: bool = False) -> dict[str, float]:
    _flush()
    cost = measure(_command, name, source, target, *flags)
    if cost.result != 0:
        raise RuntimeError(f"scimpute-tools {name} failed.")
    row = {"wall s": cost.wall, "CPU over wall": cost.cpu / cost.wall, "peak GB": cost.peak}
    if beside_earlier:
        _flush()
        other = target.with_stem("earlier")
        row |= earlier.times_as_fast(cost, _command, name, source, other, *flags)
        other.unlink(missing_ok=True)
    return row | {"output GB": target.stat().st_size / 1e9}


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


def _grow_atlas(folder: Folder, n_cells: int, target: Path) -> None:
    import atlases
    import pandas as pd
    from grow import write_blocks

    profiles = atlases.mouse_profiles(folder)
    obs, blocks = atlases.grown_blocks(profiles, n_cells)
    genes = pd.Index([f"gene{number}" for number in range(profiles.shares.shape[1])], dtype=object)
    write_blocks(target, obs, pd.DataFrame(index=genes), blocks)


def _kept_rare(path: Path) -> float:
    """As in atlas.py, on 300 cells of each type. Their own counts stand in for hidden ones."""
    import anndata as ad
    import numpy as np
    from atlas import members, sharpest_markers

    import scimpute_tools as sit

    whole = ad.read_h5ad(path, backed="r")
    labels = whole.obs["label"]
    adata = whole[(labels.groupby(labels, observed=True).cumcount() < 300).to_numpy()].to_memory()
    by_type, shares = members(adata.obs["label"].to_numpy()), labels.value_counts(normalize=True)
    own, markers, _ = sharpest_markers(adata.X, by_type)
    estimated = by_type @ sit.get.denoised(adata, list(adata.var_names[markers]), keep_ambient=True).X
    kept = (estimated / (by_type @ adata.X[:, markers]).toarray().clip(1))[own, np.arange(len(own))]
    return float(np.median(kept[shares[adata.obs["label"].unique()].to_numpy()[own] < 0.01]))


def _models(folder: Folder, n_cells: int) -> Iterator[dict[str, object]]:
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch) / "atlas.h5ad", Path(scratch) / "result.h5ad"
        in_fresh_process(_grow_atlas, folder, n_cells, source)
        for key in ("none", "donor"):
            row = {"cells": n_cells, "batch_key": key} | _run(
                "fit", source, target, "--batch-key", key, beside_earlier=True
            )
            if (n_cells, key) == (MODEL_SIZES[1], "donor"):
                forms = {"counts": False, "normalised and logged since": True}
                rows = [{"X": name, "wall s": measure(_ten_genes, target, log).wall} for name, log in forms.items()]
                write_table("large_get", rows)
            if (n_cells, key) == (MODEL_SIZES[-1], "donor"):
                cost = measure(_embed, target)
                write_table("large_embed", [{"wall s": cost.wall, "CPU s": cost.cpu, "peak GB": cost.peak}])
            row["of the input"] = target.stat().st_size / source.stat().st_size
            yield row | {"kept_rare": in_fresh_process(_kept_rare, target)}
            target.unlink()
        if n_cells == MODEL_SIZES[-1]:
            _cleaning(source, target, row)


def _cleaning(source: Path, target: Path, of_fit: dict[str, object]) -> None:
    rows = [{"command": "fit"} | {name: of_fit[name] for name in ("wall s", "CPU over wall", "peak GB", "output GB")}]
    rows.append({"command": "remove_ambient"} | _run("impute", source, target, "--method", "remove_ambient"))
    write_table("large_ambient", rows)
    target.unlink()


def _layer(folder: Folder, n_cells: int) -> dict[str, float]:
    with folder.grown(n_cells) as source:
        target = source.with_name("result.h5ad")
        row = _run("impute", source, target)
        target.unlink()
        _flush()
        floor = _floor(source, target, int(row["output GB"] * 1e9))
    return {"cells": n_cells} | row | {"read and write only, s": floor, "ratio": row["wall s"] / floor}


def _grow_plain(target: Path) -> None:
    """Five types over 2,000 genes, with no structure within them."""
    import anndata as ad
    import atlases
    import numpy as np

    rng = np.random.default_rng(0)
    changes = rng.normal(0, 1.2, (5, 2000)) * (rng.random((5, 2000)) < 0.2)
    rates = rng.lognormal(0, 1.5, 2000) * np.exp(changes)
    with ad.settings.override(allow_write_nullable_strings=True):
        atlases.Profiles(rates, np.arange(5)).cells(PLAIN_CELLS, rng).write_h5ad(target)


def _fit_and_scisr(data: str, source: Path) -> list[dict[str, object]]:
    rows = []
    for name in ("tl.fit_factors", "pp.scisr"):
        cost = measure(_in_memory, name, source)
        row = {"data": data, "call": name, "wall s": cost.wall, "CPU over wall": cost.cpu / cost.wall}
        rows.append(row | earlier.times_as_fast(cost, _in_memory, name, source))
    target = source.with_name("result.h5ad")
    _run("fit", source, target)
    rows[0]["file, of the input"] = target.stat().st_size / source.stat().st_size
    return rows


def plain(folder: Folder) -> None:
    with folder.grown(PLAIN_CELLS) as source:
        rows = _fit_and_scisr("blood", source)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "plain.h5ad"
        in_fresh_process(_grow_plain, source)
        rows += _fit_and_scisr("uniform", source)
    write_table("large_plain", rows)


def models(folder: Folder) -> None:
    write_table(
        "large_model", [row for size in MODEL_SIZES if _fits(size, MODEL_BYTES) for row in _models(folder, size)]
    )


def layers(folder: Folder) -> None:
    write_table("large", [_layer(folder, size) for size in LAYER_SIZES if _fits(size, LAYER_BYTES)])


def main(folder: Folder) -> None:
    run_steps([plain, models, layers], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
