"""Genes along a trajectory, as measured and as estimated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.arguments import check_adata
from .._anndata.factors.values import gene_list
from .._anndata.study import Study
from .._docs import documented
from .._problems import check_choice, check_number
from .._statistics.trends import Trend, running_means
from ._canvas import AS_TEXT, Palette, Panels, finish, groups_of, panels
from ._points import add_legend, coloring, drawing_order, has_categories, point_size
from ._shown import UNIT, shown_values

_LINE = "#b5121b"
#: With more categories than this, a column is not taken for branches unless it is named.
MAX_BRANCHES = 20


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
    sample_key: str | None = "auto",
    keep_ambient: bool = False,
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
    in both rows, because smoothing adds no certainty. Where there are donors, the line is their mean, the band includes
    the variation between them, and the figure says so.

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
    {donors: sample_key, keep_ambient, fitted: layer, fitted: use_raw, gene_symbols, palette, size, ax, show}
    """
    check_adata(adata)
    check_number("width", width, positive=True, most=1)
    names, study = gene_list(genes), Study.of(adata.obs, sample_key)
    time, order = _timed_cells(adata, along)
    values, _ = shown_values(
        adata, names, [key], layer, use_raw, "auto", gene_symbols, per_depth=True, keep_ambient=keep_ambient
    )
    values = values[:, order]
    donor = study.units.codes[order]
    branch_key = _branch_column(adata, color) if branch_key == "auto" else branch_key
    lines = {
        branch: running_means(time[cells], np.expm1(values[:, cells]), donor[cells], width)
        for branch, cells in _branches(adata, branch_key, order).items()
    }

    look, legend = coloring(adata, color or branch_key, palette, order, categories=not color)
    shades = coloring(adata, branch_key, palette, order, categories=True)[1] or {"": "black" if color else _LINE}
    shape = (3.2 * len(names) + 0.4 + 1.4 * bool(color or branch_key), 5.2)
    axes = panels(ax, (2, len(names)), shape, sharex=True, sharey="col")
    look |= {"s": size or point_size(adata) / 2, "linewidths": 0, "alpha": 0.6, "rasterized": True}
    for column, name in enumerate(names):
        for panel, shown in zip(axes[:, column], values[..., column], strict=True):
            panel.scatter(time, shown, **look)
        for branch, trend in lines.items():
            _draw_trend(axes[:, column], trend, column, shades[branch])
        axes[0, column].set_title(name, **AS_TEXT)
        axes[1, column].set_xlabel(along, **AS_TEXT)
    for panel, title in zip(axes[:, 0], ["measured", key], strict=True):
        panel.set_ylabel(f"{title}\n{UNIT}", **AS_TEXT)
    if (n_donors := len(np.unique(donor))) > 1:
        note = f"Lines and bands: mean over {study.record['unit']} ({n_donors})"
        axes[1, 0].set_title(note, loc="left", fontsize="small", **AS_TEXT)
    if legend:
        add_legend(axes[0, -1], legend)
    if branch_key and shades != legend:
        add_legend(axes[1, -1], shades, marker="_")
    return finish(axes, show, ax)


def _timed_cells(adata: AnnData, along: str) -> tuple[np.ndarray, np.ndarray]:
    """The times and the rows of the cells that have one, in the order of drawing."""
    check_choice("obs column for along", along, adata.obs.columns)
    time = pd.to_numeric(adata.obs[along].astype(object), errors="coerce").to_numpy(float)
    order = drawing_order(adata)
    order = order[np.isfinite(time[order])]
    if len(order) < 2:
        raise ValueError(f"obs[{along!r}] must hold numbers, such as a pseudotime.")
    return time[order], order


def _branch_column(adata: AnnData, color: str | None) -> str | None:
    named = [name for name in adata.obs if str(name).lower() in ("branch", "lineage")]
    candidates = [
        name for name in [*named, color] if name in adata.obs and 1 < adata.obs[name].nunique() <= MAX_BRANCHES
    ]
    return next((name for name in candidates if name in named or has_categories(adata.obs[name])), None)


def _branches(adata: AnnData, branch_key: str | None, order: np.ndarray) -> dict[str, np.ndarray]:
    """Per branch, a mask over the cells of `order`."""
    if branch_key is None:
        return {"": np.ones(len(order), bool)}
    groups, trunk = groups_of(adata, branch_key, "branch_key"), adata.obs[branch_key].isna().to_numpy()
    return {name: (cells | trunk)[order] for name, cells in groups.items() if cells[order].any()}


def _draw_trend(axes: np.ndarray, trend: Trend, gene: int, shade: Any) -> None:
    from matplotlib.patheffects import withStroke

    outline = [withStroke(linewidth=3.5, foreground="white")]
    for panel, mean in zip(axes, trend.means[..., gene], strict=True):
        band = np.log1p(np.maximum(mean + trend.errors[..., gene], 0))
        panel.fill_between(trend.time, *band, color=shade, alpha=0.2, linewidth=0)
        panel.plot(trend.time, np.log1p(mean), color=shade, path_effects=outline)
