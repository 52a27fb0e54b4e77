"""Cells as points: their order, size and colour."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.factors.detection import shuffling_keys
from .._problems import check_choice
from ._canvas import AS_TEXT, GREY, Palette, colors


def drawing_order(adata: AnnData) -> np.ndarray:
    """Shuffled, so that no sample covers the others."""
    return np.argsort(shuffling_keys(adata))


def has_categories(column: pd.Series) -> bool:
    return not pd.api.types.is_numeric_dtype(column) or pd.api.types.is_bool_dtype(column)


def point_size(adata: AnnData) -> float:
    return min(25_000 / adata.n_obs, 25)


def coloring(
    adata: AnnData, color: str | None, palette: Palette, order: np.ndarray, categories: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Arguments of `scatter`, and each category's colour."""
    from matplotlib.colors import to_rgba_array

    if color is None:
        return {"color": "#7f8c9a"}, {}
    check_choice("obs column for color", color, adata.obs.columns)
    column = adata.obs[color]
    if not (categories or has_categories(column)):
        return {"c": column.to_numpy(float)[order]}, {}
    labels = pd.Categorical(column)
    stored = list(adata.uns.get(f"{color}_colors", ()))
    shades = colors(len(labels.categories), stored if palette is None and stored else palette)
    table = np.vstack([*map(to_rgba_array, shades), to_rgba_array(GREY)])  # the last is for missing values
    return {"c": table[labels.codes[order]]}, dict(zip(map(str, labels.categories), shades, strict=True))


def add_legend(panel: Any, legend: dict[str, Any], marker: str = "o") -> None:
    from matplotlib.lines import Line2D

    marks = [Line2D([], [], marker=marker, linestyle="", color=color) for color in legend.values()]
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + (len(marks) - 1) // 16}
    drawn = panel.legend(marks, [""] * len(marks), frameon=False, fontsize="small", handletextpad=0, **place)
    for text, name in zip(drawn.get_texts(), legend, strict=True):  # set afterwards, or a leading _ would hide it
        text.set(text=name, **AS_TEXT)
