"""What the simulations share. Each keeps its truth in a layer."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata import keys
from .._engine.memory import require_memory
from .._problems import check_count


def equal_groups(size: int, n_groups: int) -> np.ndarray:
    return np.arange(size) * n_groups // size


def assemble(values: Any, truth: Any, label: np.ndarray, **slots: Any) -> AnnData:
    obs = pd.DataFrame({"label": pd.Categorical(label.astype(str))}, index=[f"cell{i}" for i in range(len(label))])
    var = pd.DataFrame(index=[f"gene{i}" for i in range(values.shape[1])])
    return AnnData(values, obs=obs, var=var, layers={keys.TRUTH: truth}, **slots)


def check_size(n_cells: int, n_genes: int, bytes_per_entry: int) -> None:
    check_count("n_cells", n_cells)
    check_count("n_genes", n_genes)
    needed = int(n_cells) * int(n_genes) * bytes_per_entry
    require_memory(needed, f"{n_cells:,} cells × {n_genes:,} genes", "Simulate fewer.")
