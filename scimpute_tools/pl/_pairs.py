"""Gene against gene, and genes along a trajectory: each measured beside estimated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.arguments import check_adata
from .._anndata.factors.values import gene_list
from .._docs import documented
from .._problems import check_choice, check_number
from ._canvas import AS_TEXT, GREY, Palette, Panels, colors, finish, groups_of, panels
from ._shown import UNIT, shown_values

_LINE = "#b5121b"
#: With more categories than this, a column is not taken for branches unless it is named.
MAX_BRANCHES = 20


@documented
def scatter(
    adata: AnnData,
    x: str,
    y: str,
    *,
    color: str | None = None,
    key: str = "denoised",
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    palette: Palette = None,
    size: float | None = None,
    ax: Panels | None = None,
    show: bool | None = None,
) -> np.ndarray | None:
    """Draw one gene against another, as measured and as estimated.

    Denoised values look more correlated than the true ones are. For the correlation itself, use
    :func:`~scimpute_tools.get.coexpression`.

    Parameters
    ----------
    {adata}
    x
        The gene along the horizontal axis.
    y
        The gene along the vertical axis.
    {color, estimate: key, fitted: layer, fitted: use_raw, gene_symbols, palette, size, ax, show}
    """
    values = shown_values(adata, [x, y], [key], layer, use_raw, "auto", gene_symbols, per_depth=True)[0]
    order = np.random.default_rng(0).permutation(adata.n_obs)
    look, legend = _coloring(adata, color, palette, order)
    axes = panels(ax, (1, 2), (8.2 + 1.4 * (color is not None), 4), sharex=True, sharey=True)[0]
    for panel, shown, title in zip(axes, values, ["measured", key], strict=True):
        dots = panel.scatter(*shown[order].T, s=size or _size(adata), linewidths=0, alpha=0.7, rasterized=True, **look)
        panel.set_title(title, **AS_TEXT)
        panel.set_xlabel(f"{x}, {UNIT}", **AS_TEXT)
    axes[0].set_ylabel(f"{y}, {UNIT}", **AS_TEXT)
    if legend:
        _add_legend(axes[1], legend)
    elif color is not None:
        axes[1].figure.colorbar(dots, ax=axes[1], shrink=0.6).set_label(color, **AS_TEXT)
    return finish(axes, show, ax)


@documented
def trends(
    adata: AnnData,
    genes: str | Sequence[str],
    along: str = "dpt_pseudotime",
    *,
    color: str | None = None,
    branch_key: str | None = "auto",
    key: str = "denoised",
    width: float = 0.1,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    palette: Palette = None,
    size: float | None = None,
    ax: Panels | None = None,
    show: bool | None = None,
) -> np.ndarray | None:
    """Draw genes along pseudotime: a column for each, with the measured values above the estimated ones.

    Each branch has a line, which is its running mean. The band is a 95% interval, which comes from the measured values
    in both rows, because smoothing adds no certainty.

    Parameters
    ----------
    {adata, genes}
    along
        A numeric column of `obs`. Cells where it is missing or infinite are left out.
    {color}
    branch_key
        A column of `obs` with each cell's branch. Cells where it is missing are the trunk, and count in every branch.
        `"auto"` takes a column named `branch` or `lineage`, or else `color` if that has categories. None draws one
        line.
    {estimate: key}
    width
        The share of a branch's cells that the running mean spans.
    {fitted: layer, fitted: use_raw, gene_symbols, palette, size, ax, show}
    """
    check_adata(adata)
    check_choice("obs column for along", along, adata.obs.columns)
    check_number("width", width, positive=True, most=1)
    time = pd.to_numeric(adata.obs[along].astype(object), errors="coerce").to_numpy(float)
    if len(order := np.flatnonzero(np.isfinite(time))) < 2:
        raise ValueError(f"obs[{along!r}] must hold numbers, such as a pseudotime.")
    names, order = gene_list(genes), np.random.default_rng(0).permutation(order)
    values = shown_values(adata, names, [key], layer, use_raw, "auto", gene_symbols, per_depth=True)[0][:, order]
    branch_key = _branch_column(adata, color) if branch_key == "auto" else branch_key
    (look, legend), time = _coloring(adata, color or branch_key, palette, order, categories=not color), time[order]
    branches = _branches(adata, branch_key, order)
    shades = _coloring(adata, branch_key, palette, order, categories=True)[1] or {"": "black" if color else _LINE}
    shape = (3.2 * len(names) + 0.4 + 1.4 * bool(color or branch_key), 5.2)
    axes = panels(ax, (2, len(names)), shape, sharex=True, sharey="col")
    for column, name in enumerate(names):
        for panel, shown in zip(axes[:, column], values[..., column], strict=True):
            panel.scatter(time, shown, s=size or _size(adata) / 2, linewidths=0, alpha=0.6, rasterized=True, **look)
        for branch, cells in branches.items():
            _draw_trend(axes[:, column], time[cells], np.expm1(values[:, cells, column]), width, shades[branch])
        axes[0, column].set_title(name, **AS_TEXT)
        axes[1, column].set_xlabel(along, **AS_TEXT)
    for panel, title in zip(axes[:, 0], ["measured", key], strict=True):
        panel.set_ylabel(f"{title}\n{UNIT}", **AS_TEXT)
    if legend:
        _add_legend(axes[0, -1], legend)
    if branch_key and shades != legend:
        _add_legend(axes[1, -1], shades, marker="_")
    return finish(axes, show, ax)


def _branch_column(adata: AnnData, color: str | None) -> str | None:
    named = [name for name in adata.obs if str(name).lower() in ("branch", "lineage")]
    candidates = [
        name for name in [*named, color] if name in adata.obs and 1 < adata.obs[name].nunique() <= MAX_BRANCHES
    ]
    return next((name for name in candidates if name in named or _has_categories(adata.obs[name])), None)


def _branches(adata: AnnData, branch_key: str | None, order: np.ndarray) -> dict[str, np.ndarray]:
    """Per branch, a mask over the cells of `order`."""
    if branch_key is None:
        return {"": np.ones(len(order), bool)}
    groups, trunk = groups_of(adata, branch_key, "branch_key"), adata.obs[branch_key].isna().to_numpy()
    return {name: (cells | trunk)[order] for name, cells in groups.items() if cells[order].any()}


def _draw_trend(axes: np.ndarray, time: np.ndarray, values: np.ndarray, width: float, shade: Any) -> None:
    from matplotlib.patheffects import withStroke

    at, means, error = _running_means(time, values, width)
    for panel, mean in zip(axes, means, strict=True):
        band = np.log1p(np.maximum(mean + 1.96 * np.array([-error, error]), 0))
        panel.fill_between(at, *band, color=shade, alpha=0.2, linewidth=0)
        panel.plot(at, np.log1p(mean), color=shade, path_effects=[withStroke(linewidth=3.5, foreground="white")])


def _has_categories(column: pd.Series) -> bool:
    return not pd.api.types.is_numeric_dtype(column) or pd.api.types.is_bool_dtype(column)


def _running_means(time: np.ndarray, values: np.ndarray, width: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Times, each row's mean there, and the standard error of the first row's. Cells of equal time count together."""
    rank = pd.Series(time).rank(pct=True).to_numpy()
    at = np.unique(np.quantile(time, np.linspace(0.005, 0.995, 100), method="nearest"))
    means, errors = [], []
    for centre in at:
        weight = np.exp(-(((rank - rank[np.argmax(time == centre)]) / (width / 2.5)) ** 2) / 2)
        weight /= weight.sum()
        means.append(values @ weight)
        errors.append(np.sqrt(weight**2 @ (values[0] - means[-1][0]) ** 2))
    return at, np.array(means).T, np.array(errors)


def _size(adata: AnnData) -> float:
    return min(25_000 / adata.n_obs, 25)


def _coloring(
    adata: AnnData, color: str | None, palette: Palette, order: np.ndarray, categories: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Arguments of `scatter`, and each category's colour."""
    from matplotlib.colors import to_rgba_array

    if color is None:
        return {"color": "#7f8c9a"}, {}
    check_choice("obs column for color", color, adata.obs.columns)
    column = adata.obs[color]
    if not (categories or _has_categories(column)):
        return {"c": column.to_numpy(float)[order]}, {}
    labels, stored = pd.Categorical(column), list(adata.uns.get(f"{color}_colors", ()))
    own = colors(len(labels.categories), stored if palette is None and stored else palette)
    table = np.vstack([*map(to_rgba_array, own), to_rgba_array(GREY)])  # the last is for missing values
    return {"c": table[labels.codes[order]]}, dict(zip(map(str, labels.categories), own, strict=True))


def _add_legend(panel: Any, legend: dict[str, Any], marker: str = "o") -> None:
    from matplotlib.lines import Line2D

    marks = [Line2D([], [], marker=marker, linestyle="", color=color) for color in legend.values()]
    place = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + (len(marks) - 1) // 16}
    drawn = panel.legend(marks, [""] * len(marks), frameon=False, fontsize="small", handletextpad=0, **place)
    for text, name in zip(drawn.get_texts(), legend, strict=True):  # set afterwards, or a leading _ would hide it
        text.set(text=name, **AS_TEXT)
