"""The default method's speed beside MAGIC's approximate solver, which is the fastest peer."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from unittest import mock

import anndata as ad
import numpy as np
from common import Cost, Folder, measure, write_table
from peers import run_magic

import scimpute_tools as sit

PEER = "MAGIC, approximate solver"
N_RUNS = 5


def _call(name: str, path: Path, n_groups: int = 1) -> Callable[[], None]:
    adata, function = ad.read_h5ad(path), attrgetter(name)(sit)
    adata.obs["group"] = np.random.default_rng(0).integers(n_groups, size=adata.n_obs)
    function = partial(function, batch_key="group" if n_groups > 1 else None)
    function(adata[:700].copy())
    return partial(function, adata)


def _first_call() -> Callable[[], None]:
    return partial(sit.pp.impute, sit.datasets.pbmc68k_counts())


def _medians(runs: dict[str, Callable[[], Cost]]) -> dict[str, Cost]:
    """The runs take turns, so that a slow spell of the machine meets them all."""
    rounds = [{name: run() for name, run in runs.items()} for _ in range(N_RUNS)]
    return {name: sorted((own[name] for own in rounds), key=attrgetter("wall"))[N_RUNS // 2] for name in runs}


def main(folder: Folder) -> None:
    rows = []
    for data in ("pbmc3k", "kang_donors"):
        path = folder.path(data)
        runs = {PEER: partial(run_magic, path, "approximate")}
        costs = _medians(runs | {name: partial(measure, _call, name, path) for name in ("tl.fit_factors", "pp.impute")})
        rows += [
            {"data": data, "method": name, "wall s": cost.wall, "times as fast": costs[PEER].wall / cost.wall}
            | {"peak GB": cost.peak}
            for name, cost in costs.items()
        ]
    write_table("default_speed", rows)
    costs = _medians({str(n): partial(measure, _call, "pp.impute", folder.path("kang_donors"), n) for n in (1, 200)})
    write_table(
        "default_groups", [{"groups": n, "wall s": cost.wall, "peak GB": cost.peak} for n, cost in costs.items()]
    )
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        calls = ("first ever, which compiles", "first in a later process")
        write_table("default_compiling", [{"call": call, "wall s": measure(_first_call).wall} for call in calls])


if __name__ == "__main__":
    main(Folder.from_command_line())
