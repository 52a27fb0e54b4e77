"""From file to file at atlas scale, beside the time to merely read the input and write as many bytes."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from common import Folder, measure, write_table

SIZES = (100_000, 200_000, 1_000_000)
DISK_PER_CELL = 75_000  # bytes, for the input and the output


def _command(source: Path, target: Path) -> Callable[[], int]:
    from scimpute_tools.cli import main

    return lambda: main(["impute", str(source), str(target)])


def _floor(source: Path, target: Path, n_bytes: int) -> float:
    started, piece = time.perf_counter(), bytearray(2**24)
    with source.open("rb") as file:
        while file.readinto(piece):
            pass
    with target.open("wb") as file:
        for _ in range(n_bytes // len(piece)):
            file.write(piece)
    return time.perf_counter() - started


def main(folder: Folder, sizes: tuple[int, ...] = SIZES) -> None:
    rows = []
    for n_cells in sizes:
        if shutil.disk_usage(tempfile.gettempdir()).free < n_cells * DISK_PER_CELL:
            raise SystemExit(f"{n_cells:,} cells need {n_cells * DISK_PER_CELL / 1e9:.0f} GB of disk in TMPDIR.")
        with folder.grown(n_cells) as source:
            target = source.with_name("imputed.h5ad")
            os.sync()
            cost = measure(_command, source, target)
            if cost.result != 0:
                raise SystemExit("The command failed.")
            n_bytes = target.stat().st_size
            target.unlink()
            os.sync()
            floor = _floor(source, target, n_bytes)
        rows.append(
            {"cells": n_cells, "wall s": cost.wall, "CPU s": cost.cpu, "peak GB": cost.peak, "output GB": n_bytes / 1e9}
            | {"read and write only, s": floor, "ratio": cost.wall / floor}
        )
        write_table("large", rows)


if __name__ == "__main__":
    main(Folder.from_command_line())
