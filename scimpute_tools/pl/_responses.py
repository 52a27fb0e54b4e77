"""The changes between conditions: a volcano for each cell type, or each donor's level of some genes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata import keys
from .._anndata.factors.values import gene_list
from .._anndata.rankings import find_label
from .._anndata.responses.plan import Comparison, Plan
from .._anndata.responses.stored import sample_levels, stored_responses
from .._docs import documented
from ..get._responses import responses as table_of
from ._canvas import AS_TEXT, GREY, MAX_GROUPS, Panels, finish, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LEVEL = 0.05
N_COLUMNS, N_NAMED = 4, 5
UP, DOWN = "#c0392b", "#2166ac"


@documented
def responses(
    adata: AnnData,
    genes: str | Sequence[str] | None = None,
    *,
    groups: str | Sequence[str] | None = None,
    key: str = keys.RESPONSES,
    gene_symbols: str | None = None,
    ax: Axes | Panels | None = None,
    show: bool | None = None,
) -> np.ndarray | None:
    """Draw the result of :func:`~scimpute_tools.tl.responses`.

    Without genes, each cell type gets a volcano, with colour for the genes called at 5%. With genes, each donor's
    measured level is a point, and the points of one donor are joined.

    Parameters
    ----------
    {adata}
    genes
        The genes to draw, one in each row of panels.
    groups
        The groups of the result to draw, such as cell types. By default, all.
    key
        The `key_added` of that call.
    {gene_symbols}
    {ax}
    {show}

    Returns
    -------
    None, or the axes if the figure is not shown.
    """
    record = stored_responses(adata, key)
    names = list(record["names"].dtype.names)
    if groups is not None:
        names = [
            find_label("group", name, names) for name in (groups if pd.api.types.is_list_like(groups) else [groups])
        ]
    wanted = [] if genes is None else gene_list(genes)
    if not 0 < (n_panels := len(names) * max(len(wanted), 1)) <= MAX_GROUPS:
        raise ValueError(f"This plot takes 1 to {MAX_GROUPS} panels, and not {n_panels:,}. Choose the groups or genes.")
    tables = dict(list(table_of(adata, key=key, gene_symbols=gene_symbols).groupby("group", sort=False)))
    if genes is None:
        axes = _wrapped(ax, len(names), (3.3, 3.2))
        for panel, name in zip(axes, names, strict=True):
            _volcano(panel, name, tables[name])
        return finish(axes, show, ax)

    plan, samples, levels = sample_levels(adata, record["params"], wanted, gene_symbols)
    comparisons = {comparison.name: comparison for comparison in plan.comparisons}
    if missing := [name for name in names if name not in comparisons]:
        raise ValueError(f"The cells of {missing[0]!r} are no longer in the data. Choose others with groups.")
    if len(wanted) == 1 or len(names) == 1:
        axes = _wrapped(ax, n_panels, (2.6, 2.9)).reshape(len(wanted), len(names))
    else:
        axes = panels(ax, (len(wanted), len(names)), (2.6 * len(names), 2.9 * len(wanted)))
    for (row, column), panel in np.ndenumerate(axes):
        gene, name = wanted[row], names[column]
        _donors(panel, plan, comparisons[name], samples.assign(level=levels[:, row]))
        panel.set_title(f"{name}\n{_verdict(tables[name], gene)}", fontsize="medium", **AS_TEXT)
        panel.set_ylabel(f"{gene} per 10,000", **AS_TEXT)
    return finish(axes, show, ax)


def _wrapped(ax: Axes | Panels | None, n_panels: int, size: tuple[float, float]) -> np.ndarray:
    """So many panels of this size, in as many rows as they need."""
    n_columns = n_panels if ax is not None else min(n_panels, N_COLUMNS)
    n_rows = -(-n_panels // n_columns)
    axes = panels(ax, (n_rows, n_columns), (size[0] * n_columns, size[1] * n_rows)).ravel()
    for spare in axes[n_panels:]:
        spare.remove()
    return axes[:n_panels]


def _volcano(panel: Axes, name: str, table: pd.DataFrame) -> None:
    table = table.dropna(subset="standard_error")
    change, height = table["log2_fold_change"].to_numpy(), -np.log10(table["p_value"].to_numpy())
    is_called = table["adjusted_p_value"].to_numpy() < LEVEL
    points: dict[str, Any] = {"linewidths": 0, "rasterized": True}
    panel.scatter(change[~is_called], height[~is_called], 5, GREY, **points)
    reach, top = 1.1 * np.abs(change).max() + 1e-9, max(1.15 * height.max(), 2)
    for colour, sign, align in (DOWN, -1, "left"), (UP, 1, "right"):
        called = np.flatnonzero(is_called & (sign * change > 0))
        panel.scatter(change[called], height[called], 9, colour, **points)
        # The strongest are listed down the panel's edge, where their names cannot cover each other.
        for rank, gene in enumerate(called[np.argsort(-height[called], kind="stable")[:N_NAMED]]):
            line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5, "relpos": (0.5 - sign / 2, 0.5)}
            place = 1.48 * sign * reach, top * (0.96 - 0.07 * rank)
            style: dict[str, Any] = {
                "ha": align,
                "va": "center",
                "color": colour,
                "fontsize": "x-small",
                "arrowprops": line,
            }
            panel.annotate(table["gene"].iloc[gene], (change[gene], height[gene]), place, **style, **AS_TEXT)
    n_up, n_down = np.count_nonzero(change[is_called] > 0), np.count_nonzero(change[is_called] < 0)
    panel.set(xlim=(-1.52 * reach, 1.52 * reach), ylim=(0, top), ylabel="−log10 p")
    panel.set_xlabel(f"log2 change\n{table['comparison'].iloc[0]}", **AS_TEXT)
    panel.set_title(f"{name}\n{n_down:,} down, {n_up:,} up", fontsize="medium", **AS_TEXT)


def _donors(panel: Axes, plan: Plan, comparison: Comparison, samples: pd.DataFrame) -> None:
    """With an interaction, a numeric condition has its levels on one axis, and others stand side by side."""
    from matplotlib.collections import LineCollection

    is_interaction = len(comparison.strata) > 1
    samples = samples[samples["side"].isin([0, comparison.side])]
    for place, stratum in enumerate(comparison.strata):
        rows = samples[samples["stratum"] == stratum]
        x = plan.values[rows["condition"]]
        if not plan.is_numeric:
            x = x + 2 * place + 0.24 * (rows["donor"].to_numpy() * 0.618 % 1 - 0.5)  # a donor keeps its offset
        rows = rows.assign(x=x)
        lines = [donor[["x", "level"]].to_numpy() for _, donor in rows.groupby("donor") if len(donor) > 1]
        panel.add_collection(LineCollection(lines, colors=GREY, linewidths=0.8, zorder=1))
        colours = [DOWN, UP][place] if is_interaction else np.where(rows["side"] > 0, UP, DOWN)
        panel.scatter(x, rows["level"], 18, colours, linewidths=0, zorder=2, clip_on=False, label=plan.strata[stratum])
    panel.set_ylim(bottom=0)
    if plan.is_numeric:
        panel.set_xlabel(comparison.text.removeprefix("per unit of ").split(", in ")[0], **AS_TEXT)
    else:
        labels = [plan.conditions[0], plan.conditions[comparison.side]] * len(comparison.strata)
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if is_interaction else {}
        panel.set_xticks(range(len(labels)), labels, **slant, **AS_TEXT)
        panel.set_xlim(-0.5, len(labels) - 0.5)
    if is_interaction:
        for text in panel.legend(fontsize="x-small", frameon=False, handletextpad=0).get_texts():
            text.set(**AS_TEXT)


def _verdict(table: pd.DataFrame, gene: str) -> str:
    rows = table[table["gene"] == gene].dropna(subset="standard_error")
    if rows.empty:
        return "not tested"
    return f"log2 {rows['log2_fold_change'].iloc[0]:+.2g}, adjusted p {rows['adjusted_p_value'].iloc[0]:.1g}"
