"""How much the factor model's tuned constants matter: its scores with each of them halved, and doubled."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from operator import attrgetter
from unittest import mock

import atlases
import numba
from atlas import one_type_responds, type_scores
from common import Folder, write_table

#: By module. Not all: those that decide whether to refine, and those of `reference=` and the answers, are left out.
TUNED = {
    "sample": ["DAMPING"],
    "evidence": ["MIN_VARIATION", "SPIKE"],
    "encoder": ["ADD_WIDTH", "READ_WIDTH"],
    "loadings": ["HEADROOM"],
    "metacells": ["TOLERANCE"],
    "local_loadings": ["NEGLIGIBLE"],
    "fit": ["COARSE.floor"],
    "compartments": ["SIZE_FACTOR"],
    "local": ["RESOLUTION.floor", "CONFIRMED"],
    "responders": ["LEAST_EXCESS", "MOST_STRETCH"],
    "groups": ["STATE_CELLS", "BRANCH_DEVIANCE", "MISFIT_VARIANCE"],
    "summary": [
        "SELF_PREDICTION",
        "ALWAYS_OFF",
        "ALWAYS_ON",
        "FEW_MOLECULES",
        "OBSERVED_OFF",
        "AMBIENT_RATE",
        "LOCAL_OFF",
        "SMALL_CHANGE",
    ],
}


@contextmanager
def _scaled(module_name: str, constant: str, factor: float) -> Iterator[None]:
    module = import_module(f"scimpute_tools._factors.{module_name}")
    name, _, field = constant.partition(".")
    old = attrgetter(constant)(module)
    new = type(old)(old * factor)
    kernels = {key: own for key, own in vars(module).items() if hasattr(own, "py_func")}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(module, name, replace(vars(module)[name], floor=new) if field else new))
        if any(name in own.py_func.__code__.co_names for own in kernels.values()):  # kernels hold their constants
            fresh = {key: numba.jit(**own.targetoptions)(own.py_func) for key, own in kernels.items()}
            stack.enter_context(mock.patch.multiple(module, **fresh))
        yield


def main(folder: Folder) -> None:
    blood, planted = folder.read("pbmc3k"), atlases.planted(folder, n_types=48, n_genes=3000, n_cells=8000)

    def scores() -> dict[str, str]:
        real, many, lowered = type_scores(blood), type_scores(planted), one_type_responds(blood)
        return {
            "pbmc3k: recovery": f"{real['recovery']:.3f}",
            "pbmc3k: misplaced": f"{real['misplaced']:.2f}",
            "pbmc3k: filled": f"{real['filled']:.2f}",
            "planted: misplaced": f"{many['misplaced']:.2f}",
            "planted: filled": f"{many['filled']:.2f}",
            "knock-down": f"{lowered['log2 change in their type']:.1f}",
        }

    rows = [{"Constant": "all as shipped"} | scores()]
    for module, constants in TUNED.items():
        for constant in constants:
            pair = []
            for factor in (0.5, 2):
                with _scaled(module, constant, factor):
                    pair.append(scores())
            rows.append({"Constant": f"`{module}.{constant}`"} | {k: f"{pair[0][k]}, {pair[1][k]}" for k in pair[0]})
    write_table("constants", rows)


if __name__ == "__main__":
    main(Folder.from_command_line())
