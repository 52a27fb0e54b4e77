"""What the benchmarks share: the data folder, measuring in a fresh process, and writing the docs' tables."""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import anndata as ad
import pandas as pd

TABLES = Path(__file__).parents[1] / "docs" / "tables"


@dataclass(frozen=True)
class Folder:
    """The data folder: `data/`, `reference/`, `yardstick.py`, `questions.py` and `grow.py`."""

    root: Path

    @classmethod
    def from_command_line(cls) -> Folder:
        parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
        parser.add_argument("folder", type=Path, help="the data folder")
        return cls(parser.parse_args().folder.resolve())

    def path(self, name: str) -> Path:
        return self.root / "data" / f"{name}.h5ad"

    @property
    def published_network(self) -> Path:
        return self.root / "data" / "network.coefficients.rda"

    def read(self, name: str) -> ad.AnnData:
        return ad.read_h5ad(self.path(name))

    def yardstick(self) -> ModuleType:
        return self._script("yardstick")

    def questions(self) -> ModuleType:
        return self._script("questions")

    def _script(self, name: str) -> ModuleType:
        sys.dont_write_bytecode = True
        sys.path.append(str(self.root))
        return importlib.import_module(name)

    @contextmanager
    def grown(self, n_cells: int) -> Iterator[Path]:
        """A temporary file of zheng_sorted grown to `n_cells`."""
        with tempfile.TemporaryDirectory() as scratch:
            target = Path(scratch) / "grown.h5ad"
            command = [sys.executable, self.root / "grow.py", self.path("zheng_sorted"), str(n_cells), target]
            subprocess.run(command, check=True)
            yield target


@dataclass(frozen=True)
class Cost:
    wall: float  # seconds
    cpu: float  # seconds
    peak: float  # GB, of the whole process
    result: Any = None
    system: float = float("nan")  # the operating system's part of `cpu`


def measure(prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> Cost:
    """In a fresh process, call `prepare(*arguments)`, and time the function that it returns.

    `prepare` is a module-level function. It loads the data and warms up the kernels, neither of which is timed.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, prepare, *arguments).result()


def _measure(prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> Cost:
    work = prepare(*arguments)
    wall, cpu, system = time.perf_counter(), time.process_time(), os.times().system
    result = work()
    wall, cpu, system = time.perf_counter() - wall, time.process_time() - cpu, os.times().system - system
    return Cost(wall, cpu, peak_memory(), result, system)


def peak_memory() -> float:
    """This process's peak in GB, on Linux. Unlike getrusage, it does not inherit the parent's."""
    status = Path(f"/proc/{os.getpid()}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9


def write_table(name: str, rows: list[dict[str, Any]] | pd.DataFrame) -> None:
    """Print a table, and save it as docs/tables/`name`.md, from where the docs include it."""
    table = pd.DataFrame(rows)
    lines = [list(table.columns), ["---"] * table.shape[1], *table.astype(object).to_numpy().tolist()]
    text = "".join("| " + " | ".join(map(_cell, line)) + " |\n" for line in lines)
    TABLES.mkdir(exist_ok=True)
    (TABLES / f"{name}.md").write_text(text)
    print(f"\n{name}\n{text}", flush=True)


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
