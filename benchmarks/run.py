"""Run the benchmarks. Some measure time, so leave the machine alone meanwhile.

Without an argument, the bundled and simulated data are scored. With h5ad files, those are. With the folder of public
data that docs/benchmarks/data.md describes, the tables in the docs are made anew.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import pkgutil
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

from common import Folder, send_tables_to
from tables_in_docs import names_in_docs, write_into_docs


@dataclass(frozen=True)
class Part:
    function: str  # as module:name
    is_timed: bool = False  # and so runs alone. The others run two at a time


#: The untimed parts stand longest first, so that both cores finish together.
FOR_FOLDER = {
    "designs": Part("designs:main"),  # compares CPU times on one thread
    "studies": Part("studies:main"),
    "default": Part("default:main"),
    "atlas": Part("atlas:main"),
    "embedding": Part("embedding:quality"),
    "ensemble": Part("ensemble:main"),
    "constants": Part("constants:main"),
    "answers": Part("answers:main"),
    "responses": Part("responses:main"),  # compares CPU times on one thread
    "scales": Part("scales:main"),
    "gene_sets": Part("studies_gene_sets:main"),
    "references": Part("references:main"),  # compares CPU times on one thread
    "conditions": Part("conditions:main"),
    "assess": Part("assess:main"),
    "shares": Part("shares:main"),
    "panels": Part("panels:quality"),
    "network": Part("network:main"),
    "randomised": Part("studies_network:main"),
    "members": Part("members:main"),
    "speed": Part("speed:main", is_timed=True),
    "embed_speed": Part("embedding:speed", is_timed=True),
    "ambient": Part("ambient:main", is_timed=True),
    "scisr": Part("scisr:main", is_timed=True),
    "routines": Part("routines:main", is_timed=True),
    "functions": Part("functions:main", is_timed=True),
    "learning": Part("learning:main", is_timed=True),
    "slides": Part("panels:large", is_timed=True),
    "panel_peers": Part("panels:speed", is_timed=True),
    "large": Part("large:main", is_timed=True),
}
FOR_FILES = {
    "quality": Part("any_data:quality"),
    "answers": Part("any_data:answers"),
    "speed": Part("any_data:speed", is_timed=True),
}
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def _work(part: Part, arguments: tuple[object, ...], tables: Connection) -> None:
    send_tables_to(lambda name, text: tables.send((name, text)))
    pkgutil.resolve_name(part.function)(*arguments)


@dataclass
class Run:
    """Gives each part a process of its own, and alone writes the docs, since two parts may share a page."""

    arguments: tuple[object, ...]
    writes_docs: bool
    written: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    seconds: dict[str, float] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def all(self, parts: dict[str, Part]) -> None:
        untimed = {name: part for name, part in parts.items() if not part.is_timed}
        with mock.patch.dict(os.environ, ONE_THREAD), ThreadPoolExecutor(2) as pool:
            list(pool.map(self.one, untimed, untimed.values()))
        for name, part in parts.items():
            if part.is_timed:
                self.one(name, part)

    def one(self, name: str, part: Part) -> None:
        started, context = time.perf_counter(), multiprocessing.get_context("spawn")
        tables, sender = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(part, self.arguments, sender), name=name)
        process.start()
        sender.close()
        with suppress(EOFError):
            while True:
                self._store(name, *tables.recv())
        process.join()
        if process.exitcode != 0:
            self.failed.add(name)
        self.seconds[name] = time.perf_counter() - started
        self.report([name])

    def _store(self, part: str, table: str, text: str) -> None:
        if not self.writes_docs:
            return
        try:
            with self.lock:
                write_into_docs(table, text)
            self.written.add(table)
        except (LookupError, OSError) as error:
            print(error, file=sys.stderr, flush=True)
            self.failed.add(part)

    def report(self, names: Iterable[str]) -> None:
        for name in names:
            print(f"{name}: {'FAILED after ' if name in self.failed else ''}{self.seconds[name]:.0f} s", flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="labelled h5ad files, or the data folder")
    parser.add_argument("--label", default="label", metavar="COLUMN", help="the files' cell types (default: label)")
    parts = f"With the data folder: {', '.join(FOR_FOLDER)}. Otherwise: {', '.join(FOR_FILES)}"
    parser.add_argument("--only", nargs="+", metavar="PART", help=f"run only these parts. {parts}")
    return parser


def _plan(paths: list[Path], label: str) -> tuple[Run, dict[str, Part]]:
    if len(paths) == 1 and paths[0].is_dir():
        folder = Folder(paths[0].resolve())
        if not (folder.root / "data").is_dir():
            raise ValueError(f"{paths[0]} has no folder data/. Give h5ad files, or the data folder.")
        return Run((folder,), folder.check_public()), FOR_FOLDER
    from any_data import read  # not sooner: every process imports this file, and its peak memory is measured

    for path in paths:
        read(path, label)
    return Run((paths, label), writes_docs=False), FOR_FILES


def main() -> int:
    parser, started = _parser(), time.perf_counter()
    given = parser.parse_args()
    try:
        run, parts = _plan(given.paths, given.label)
    except ValueError as error:
        parser.error(str(error))
    if unknown := set(given.only or ()) - set(parts):
        parser.error(f"There is no part {', '.join(sorted(unknown))}. Choose from {', '.join(parts)}.")
    run.all({name: part for name, part in parts.items() if name in (given.only or parts)})
    print(f"\nIn all: {time.perf_counter() - started:.0f} s")
    run.report(run.seconds)
    if run.writes_docs and not given.only and (stale := names_in_docs() - run.written):
        print(f"Tables in the docs that this run did not write: {', '.join(sorted(stale))}")
    return int(bool(run.failed))


if __name__ == "__main__":
    sys.exit(main())
