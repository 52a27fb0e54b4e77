"""The time of every method and every tool, through Python and through the command."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path

import anndata as ad
import numpy as np
from common import Cost, Folder, in_fresh_process, run_steps, timed, write_table
from numba.core import event

import scimpute_tools as sit
from scimpute_tools._table import LAYER_WRITERS

SMALL, LARGE = 1300, 13_000
WARM_UP = (400, 600)  # cells and genes
NETWORK_GENES = 2000  # that tl.learn_network gets, since its time follows the genes and not the cells
FROM_MODEL = ("get.imputed", "get.denoised", "get.detection", "get.shares", "get.coexpression")
CHOSEN_GENES = 10  # that those get
NEED_NETWORK = ("pp.network", "tl.score_network")
NEED_UMIS = ("get.detection", "get.shares", "pp.remove_ambient")  # and so skip pollen
OPTIONS = {
    "pp.scisr": {"force": True},  # or the time would be that of declining
    "tl.markers": {"groupby": "label"},
    "tl.learn_network": {"mask_var": "common"},
    "tl.responses": {"condition": "arm", "reference": "0", "sample_key": "replicate", "groupby": "label"},
    "get.shares": {"groupby": "label"},
}
COMMANDS = {
    "pp.scisr": "impute IN OUT --method scisr --option force=true",
    "pp.network": "impute IN OUT --method network --network NETWORK",
    "tl.fit_factors": "fit IN OUT",
    "tl.markers": "markers IN --groupby label --output CSV",
    "tl.responses": "responses IN --condition arm --reference 0 --sample-key replicate --groupby label --output CSV",
    "tl.assess": "assess IN",
    "tl.learn_network": "learn-network IN OUT --genes common",
}


def _write_input(adata: ad.AnnData, path: Path, n_cells: int | None = None, n_genes: int | None = None) -> Path:
    adata = adata[np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:n_cells])]
    rank = np.argsort(np.argsort(-adata.X.getnnz(axis=0), kind="stable"))
    adata = adata.copy()
    adata.var["common"] = rank < NETWORK_GENES
    adata.var["length"] = 1000 + rank  # made up, for pp.normalize_tpm
    design = np.arange(adata.n_obs)  # made up too, for tl.responses
    adata.obs["arm"], adata.obs["replicate"] = (design % 2).astype(str), (design // 2 % 4).astype(str)
    if n_genes:
        adata = adata[:, (rank < 5 * n_genes) & (rank % 5 == 0)].copy()
    with ad.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(path)
    return path


def _call(name: str, path: Path, network: Path) -> Callable[[], object]:
    adata = ad.read_h5ad(path)
    if name in NEED_NETWORK:
        sit.tl.add_network(adata, network)
    options = {"network": network} if name == "tl.add_network" else OPTIONS.get(name, {})
    if name == "get.responses":
        sit.tl.responses(adata, **OPTIONS["tl.responses"])
    if name in FROM_MODEL:
        sit.tl.fit_factors(adata)
        options = options | {"genes": list(adata.var["factors_reliability"].nlargest(CHOSEN_GENES).index)}
    return partial(attrgetter(name)(sit), adata, **options)


def _in_python(name: str, paths: list[Path], network: Path) -> list[Cost]:
    """The first path warms up. It cannot reach every kernel, so a later call that compiles one is made again."""
    costs = []
    warnings.simplefilter("ignore")
    _call(name, paths[0], network)()
    for path in paths[1:]:
        work = _call(name, path, network)
        with event.install_recorder("numba:compile") as compiled:
            cost = replace(timed(work), result=None)
        del work
        costs.append(replace(timed(_call(name, path, network)), result=None) if compiled.buffer else cost)
    return costs


def _by_command(command: str, path: Path, network: Path) -> float:
    """Seconds for all that the user waits for: starting, reading, working and writing."""
    with tempfile.TemporaryDirectory() as scratch:
        files = {"IN": path, "OUT": Path(scratch, "out.h5ad"), "CSV": Path(scratch, "out.csv"), "NETWORK": network}
        words = [sys.executable, "-m", "scimpute_tools", *(files.get(word, word) for word in command.split())]
        started = time.perf_counter()
        done = subprocess.run(words, capture_output=True, text=True, cwd=scratch)
        if done.returncode != 0:
            raise RuntimeError(f"{command} failed on {path.name}: {done.stderr}")
        return time.perf_counter() - started


def _row(name: str, command: str | None, warm_up: Path, inputs: dict[str, Path], network: Path) -> dict[str, object]:
    """The largest of the `inputs` is last."""
    inputs = {data: path for data, path in inputs.items() if data != "pollen" or name not in NEED_UMIS}
    costs = in_fresh_process(_in_python, name, [warm_up, *inputs.values()], network)
    row = {"Function": f"`{name}`"} | {data: cost.wall for data, cost in zip(inputs, costs, strict=True)}
    row |= {"CPU s": costs[-1].cpu, "Peak GB": costs[-1].peak}
    return row | {f"Command, {data}": _by_command(command, path, network) for data, path in inputs.items() if command}


def _commands() -> dict[str, str | None]:
    """The functions of `pp`, `tl` and `get`, each with its command if it has one. panels.py times `get.predicted`."""
    methods = {f"pp.{method}": f"impute IN OUT --method {method}" for method in LAYER_WRITERS}
    names = [f"pp.{name}" for name in sit.pp.__all__] + [f"tl.{name}" for name in sit.tl.__all__]
    return methods | {name: (methods | COMMANDS).get(name) for name in [*names, *FROM_MODEL, "get.responses"]}


def main(folder: Folder) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        kang, rows = folder.read("kang_donors"), []
        inputs = {"pollen": _write_input(folder.read("pollen"), Path(scratch, "pollen.h5ad"))}
        inputs |= {f"{n:,} cells": _write_input(kang, Path(scratch, f"{n}.h5ad"), n) for n in (SMALL, LARGE)}
        warm_up = _write_input(kang, Path(scratch, "warm_up.h5ad"), *WARM_UP)

        def add_row(name: str, command: str | None) -> None:
            rows.append(_row(name, command, warm_up, inputs, folder.published_network))

        steps = [partial(add_row, name, command) for name, command in _commands().items()]
        run_steps([*steps, partial(write_table, "speed_functions", rows)])


if __name__ == "__main__":
    main(Folder.from_command_line())
