"""edgeR and limma-voom, through `Rscript`."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd

METHODS = ("edgeR", "edgeR, all genes", "voom")
SCRIPT = Path(__file__).with_name("edger.R")


class Question(NamedTuple):
    """The last coefficient of the formula is tested."""

    totals: np.ndarray  # samples × genes
    samples: dict[str, list[str]]
    formula: str

    @classmethod
    def of(cls, totals: ad.AnnData, formula: str) -> Question:
        return cls(totals.X.astype(np.int64), totals.obs.astype(str).to_dict("list"), formula)


class Answer(NamedTuple):
    adjusted: np.ndarray
    seconds: float  # of CPU time, without reading and filtering


@cache
def is_installed() -> bool:
    words = ["Rscript", "-e", "library(edgeR)"]
    found = bool(shutil.which("Rscript")) and subprocess.run(words, capture_output=True, check=False).returncode == 0
    if not found:
        print("Skipped: edgeR is not installed. docs/benchmarks.md says how to add it.", flush=True)
    return found


def answers(questions: Sequence[Question], methods: Sequence[str] = METHODS) -> list[dict[str, Answer]]:
    """All in one process, since R is slow to start."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, f"{number:04}") for number in range(len(questions))]
        for folder, question in zip(folders, questions, strict=True):
            folder.mkdir()
            pd.DataFrame(question.totals.T).to_csv(folder / "totals.csv", index=False)
            pd.DataFrame(question.samples).to_csv(folder / "samples.csv", index=False)
            (folder / "formula.txt").write_text(f"{question.formula}\n")
        subprocess.run(["Rscript", SCRIPT, scratch, *methods], check=True)
        return [{method: _read(folder / f"{method}.csv") for method in methods} for folder in folders]


def _read(path: Path) -> Answer:
    table = pd.read_csv(path)
    return Answer(table["adjusted"].to_numpy(), table["seconds"].iloc[0])
