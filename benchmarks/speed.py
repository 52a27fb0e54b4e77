"""The default method's speed beside the peers'."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection
from functools import partial
from operator import attrgetter
from pathlib import Path
from unittest import mock

import anndata as ad
import atlases
import numpy as np
import peers
from common import Cost, Folder, measure, run_steps, write_table

import scimpute_tools as sit

N_RUNS = 3
FEW_GENES = 10
LONG = 10  # seconds. A longer run is steady enough to be made once


def _call(name: str, path: Path, n_groups: int = 0) -> Callable[[], None]:
    adata = ad.read_h5ad(path)
    function = attrgetter(name)(sit)
    adata.obs["group"] = np.random.default_rng(0).integers(max(n_groups, 1), size=adata.n_obs)
    function = partial(function, **({"batch_key": "group"} if n_groups else {}))
    function(adata[:5000, :2000].copy())  # enough cells to load the kernels of the compartments too
    return partial(function, adata)


def _after_a_fit(name: str, path: Path) -> Callable[[], None]:
    adata = ad.read_h5ad(path)
    sit.tl.fit_factors(adata)
    genes = adata.var_names.isin(adata.var["factors_reliability"].nlargest(FEW_GENES).index)
    function = partial(attrgetter(name)(sit), mask_var=genes)
    function(adata[:5000].copy())
    return partial(function, adata)


def _first_call() -> Callable[[], None]:
    return partial(sit.pp.impute, sit.datasets.pbmc68k_counts())


def _medians(runs: dict[str, Callable[[], Cost]]) -> dict[str, Cost]:
    """The runs take turns, so that a slow spell of the machine meets them all."""
    costs: dict[str, list[Cost]] = {name: [] for name in runs}
    for _ in range(N_RUNS):
        for name, run in runs.items():
            if not costs[name] or costs[name][0].wall < LONG:
                costs[name].append(run())
    return {name: sorted(own, key=attrgetter("wall"))[len(own) // 2] for name, own in costs.items()}


def beside_peers(data: str, path: Path, only: Collection[str] = peers.FASTEST) -> list[dict[str, object]]:
    chosen = [peer for peer in peers.installed() if peer in only]
    runs = {peers.FASTEST[peer]: partial(peers.cost, peer, path) for peer in chosen}
    costs = _medians(runs | {name: partial(measure, _call, name, path) for name in ("tl.fit_factors", "pp.impute")})
    return [
        {"data": data, "method": name, "wall s": cost.wall}
        | {f"times as fast as {peer}": costs[peers.FASTEST[peer]].wall / cost.wall for peer in chosen}
        | {"CPU over wall": cost.cpu / cost.wall, "peak GB": cost.peak}
        for name, cost in costs.items()
    ]


def against_peers(folder: Folder) -> None:
    rows = [row for data in ("pbmc3k", "kang_donors") for row in beside_peers(data, folder.path(data))]
    with tempfile.TemporaryDirectory() as scratch, ad.settings.override(allow_write_nullable_strings=True):
        atlases.grown(folder).write_h5ad(path := Path(scratch) / "grown.h5ad")
        rows += beside_peers("grown", path, ["MAGIC"])
    write_table("default_speed", rows)


def reuse(folder: Folder) -> None:
    path = folder.path("kang_donors")
    runs = {"tl.fit_factors": partial(measure, _call, "tl.fit_factors", path)}
    runs |= {name: partial(measure, _after_a_fit, name, path) for name in ("pp.impute", "pp.baseline")}
    costs = _medians(runs)
    fit = costs["tl.fit_factors"].wall
    rows = [
        {"call": name, "wall s": cost.wall, "times as fast as the fit": fit / cost.wall} for name, cost in costs.items()
    ]
    write_table("default_reuse", rows)


def groups(folder: Folder) -> None:
    costs = {n: measure(_call, "tl.fit_factors", folder.path("kang_donors"), n) for n in (1, 200, 5000)}
    write_table(
        "default_groups", [{"groups": n, "wall s": cost.wall, "peak GB": cost.peak} for n, cost in costs.items()]
    )


def compiling(_: Folder) -> None:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
        calls = ("first ever, which compiles", "first in a later process")
        write_table("default_compiling", [{"call": call, "wall s": measure(_first_call).wall} for call in calls])


def main(folder: Folder) -> None:
    run_steps([against_peers, reuse, groups, compiling], folder)


if __name__ == "__main__":
    main(Folder.from_command_line())
