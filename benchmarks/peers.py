"""MAGIC, which needs an environment of its own because it holds back NumPy and pandas."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import anndata as ad
import numpy as np
from common import Cost


@cache
def magic_python() -> Path:
    folder = Path(__file__).parents[1] / ".venv-magic"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "-q", "magic-impute", "anndata", "numpy<2"], check=True)
        (folder / "ready").touch()
    return folder / "bin" / "python"


def run_magic(path: Path, solver: str = "exact", result: Path | None = None) -> Cost:
    words = [magic_python(), "-W", "ignore", Path(__file__).with_name("magic_peer.py"), path, solver]
    printed = subprocess.run(words + [result] * bool(result), check=True, stdout=subprocess.PIPE, text=True).stdout
    return Cost(**json.loads(printed.splitlines()[-1]))


def magic(adata: ad.AnnData) -> np.ndarray:
    """MAGIC's default result, on the scale of the unlogged values in `X`."""
    with tempfile.TemporaryDirectory() as scratch:
        ad.AnnData(adata.X).write_h5ad(Path(scratch) / "in.h5ad")
        run_magic(Path(scratch) / "in.h5ad", result=Path(scratch) / "out.npy")
        return np.load(Path(scratch) / "out.npy")
