"""Measuring an earlier release in the same run: `git archive 4c84f2c scimpute_tools | tar -x -C FOLDER`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from common import Cost, measure

#: The environment variable that names that folder.
VARIABLE = "SCIMPUTE_TOOLS_EARLIER"
COLUMN = "times as fast as 0.3.0"


def times_as_fast(cost: Cost, prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> dict[str, float]:
    """The `COLUMN` of a row whose `cost` is `measure(prepare, *arguments)`. It is empty without the earlier release."""
    folder = os.environ.get(VARIABLE)
    if not folder:
        print(f"Skipped: the comparison with 0.3.0, since {VARIABLE} is not set.", flush=True)
        return {COLUMN: float("nan")}
    with mock.patch.object(sys, "path", [folder, *sys.path]):  # a fresh process starts with its parent's path
        return {COLUMN: measure(_checked, Path(folder), prepare, *arguments).wall / cost.wall}


def _checked(folder: Path, prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> Callable[[], Any]:
    import scimpute_tools

    if folder.resolve() not in Path(scimpute_tools.__file__).resolve().parents:
        raise RuntimeError(f"{folder} holds no scimpute_tools, or another one was imported first.")
    return prepare(*arguments)
