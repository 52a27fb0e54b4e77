"""Methods compared: the scores of an assessment, and those of each gene."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from anndata import AnnData

from .._anndata import keys
from .._docs import documented
from .._evaluation.assess.verdict import BIASES, COUNTS, RATIOS, SCORES, as_text, is_outside
from .._problems import check_choice
from ._canvas import AS_TEXT, GREY, Palette, Panels, colors, finish, panels, stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PASSES = "#e3f1e0"
_FAILS = "#b3261e"
_MAIN = ("recovery", "fill_bias", "invented_markers", "false_correlations", "marker_zeros_kept")
_BLURRING = (
    "false_differences",
    "false_fold",
    "marker_leak",
    "rare_markers_kept",
    "crossed_genes",
    "change_spread",
    "false_changes",
)
#: What an assessment from release 0.1.0 calls the same scores.
_FORMERLY = {"fill_bias": "bias", "invented_markers": "false_markers"}
_CRITERIA = {
    "recovery": "recovery (higher is better)",
    "correlation": "correlation (higher is better)",
    "error": "error (lower is better)",
}


@documented
def assessment(
    adata: AnnData,
    *,
    key: str = keys.ASSESSMENT,
    scores: str | Sequence[str] | None = None,
    palette: Palette = None,
    ax: Axes | Panels | None = None,
    show: bool | None = None,
) -> np.ndarray | None:
    """Draw the scores of :func:`~scimpute_tools.tl.assess`. The range that passes is green, and a failing score red.

    Parameters
    ----------
    {adata}
    key
        The assessment's `key_added`.
    scores
        The columns of its table to draw, a panel each. By default, `recovery` and the scores that are checked: all of
        them, or with `ax` the first five.
    {palette, ax, show}
    """
    record = stored(adata, key, "verdict", "tl.assess")
    table = record["scores"]
    shown = _usual(record, ax is None) if scores is None else [scores] if isinstance(scores, str) else list(scores)
    for name in shown:
        check_choice("score", name, [column for column in SCORES if column in table])
    n_columns = len(shown) if ax is not None else min(len(shown), len(_MAIN))
    n_rows = -(-len(shown) // max(n_columns, 1))
    axes = panels(ax, (n_rows, n_columns), (1.3 + 2.4 * n_columns, n_rows * (1.2 + 0.36 * len(table)))).ravel()
    for spare in axes[len(shown) :]:
        spare.remove()
    shades = [GREY, *colors(1, palette) * (len(table) - 1)]
    for number, (panel, name) in enumerate(zip(axes, shown, strict=False)):
        _draw_score(panel, name, table[name].to_numpy(), record["limits"].get(name), shades)
        panel.set_yticks(range(len(table)), [""] * len(table) if number % n_columns else list(table.index), **AS_TEXT)
        panel.set_ylim(len(table) - 0.4, -0.6)
        panel.tick_params(axis="y", length=0)
    return finish(axes[: len(shown)], show, ax)


def _usual(record: Mapping[str, Any], with_blurring: bool) -> list[str]:
    table = record["scores"]
    measured = [name for name in _BLURRING if with_blurring and name in table and table[name].notna().any()]
    return [name if name in table else _FORMERLY[name] for name in _MAIN] + measured


def _draw_score(panel: Axes, name: str, values: np.ndarray, limits: Sequence[float] | None, shades: list[str]) -> None:
    from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

    start = 1.0 if name in (*BIASES, "false_fold", "change_spread") else 0.0
    drawn = np.nan_to_num(values, nan=start)
    if name in BIASES:
        drawn = drawn.clip(0.01)
        left, right = min(drawn.min(), 0.4) / 1.1, max(drawn.max(), 2.5)
        panel.set_xscale("log")
        ticks = [0.5, 1, 2] if right / left < 20 else 10.0 ** np.arange(np.ceil(np.log10(left)), np.log10(right))
        panel.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        panel.xaxis.set_minor_locator(NullLocator())
        panel.set_xlim(left, right * (right / left) ** 0.35)
    elif name in RATIOS:
        right = max(drawn.max(), 2 if limits is None else 1.2 * limits[1])
        panel.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        panel.xaxis.set_major_formatter("{x:g}×")
        panel.set_xlim(min(start, drawn.min()), right + 0.35 * (right - start))
    elif name in COUNTS:
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        panel.set_xlim(0, 1.35 * max(drawn.max(), 3))
    else:
        left, right = min(drawn.min(), 0), max(drawn.max(), 0.01 if limits is None else min(1.5 * limits[1], 1))
        steps = MaxNLocator(3, steps=[1, 2, 5, 10]).tick_values(left, right)
        panel.set_xticks([tick for tick in steps if tick <= max(min(1.2 * right, 1), right)])
        panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0 if right - left > 0.015 else 1))
        panel.set_xlim(1.05 * left, right + 0.35 * (right - left))
    if limits is not None:
        panel.axvspan(*np.clip(limits, *panel.get_xlim()), color=_PASSES, linewidth=0, zorder=0)
    fails = [is_outside(value, limits) for value in values]
    shades = [_FAILS if failed else shade for failed, shade in zip(fails, shades, strict=True)]
    panel.barh(range(len(values)), drawn - start, left=start, height=0.65, color=shades)
    panel.axvline(start, color="black", linewidth=0.8)
    panel.spines["left"].set_visible(False)
    for row, value in enumerate(values):
        look: dict[str, Any] = {"color": _FAILS, "fontweight": "bold"} if fails[row] else {}
        place = max(drawn[row], start), row
        panel.annotate(as_text(name, value), place, (3, 0), textcoords="offset points", va="center", size=9, **look)
    panel.set_title(SCORES[name].title, fontsize=11)
    panel.set_xlabel(SCORES[name].aim, fontsize=9, color="dimgrey")


@documented
def methods_compared(
    adata: AnnData,
    *,
    key: str = keys.BEST_METHOD,
    palette: Palette = None,
    ax: Panels | None = None,
    show: bool | None = None,
) -> np.ndarray | None:
    """Draw the result of `tl.evaluate_methods`: for how many genes each method is best, and its scores over genes.

    The boxes hold the middle half of the genes that a method was scored on, and the whiskers nine in ten.

    Parameters
    ----------
    {adata}
    key
        The evaluation's `key_added`.
    {palette, ax, show}
    """
    criterion = stored(adata, key, "params", "tl.evaluate_methods")["params"]["criterion"]
    scores, best = adata.varm[keys.scores(key)], adata.var[key]
    methods = [name for name in scores.columns if name != keys.CONTROL]
    shades = [*colors(len(methods), palette), GREY]
    names = [*methods, keys.CONTROL]
    wins, boxes = axes = panels(ax, (1, 2), (9, 1.3 + 0.38 * len(names)))[0]
    counts = [int((best == name).sum()) for name in names]
    wins.bar_label(wins.barh(range(len(names)), counts, 0.65, color=shades), fmt="{:,.0f}", padding=3, fontsize=9)
    wins.margins(x=0.15)
    wins.set(title="Best method", xlabel=f"genes ({best.isna().sum():,} more are undecided)")
    for row, (name, shade) in enumerate(zip(names, shades, strict=True)):
        # The control is also scored on faint genes that no method fills, which would flatter it.
        if len(values := scores[name][best.notna().to_numpy()].dropna()):
            low, first, median, third, high = np.quantile(values, [0.05, 0.25, 0.5, 0.75, 0.95])
            boxes.hlines(row, low, high, color="black", linewidth=1, zorder=0)
            boxes.barh(row, third - first, 0.65, left=first, color=shade)
            boxes.vlines(median, row - 0.325, row + 0.325, color="black")
        else:
            boxes.text(0.02, row, "not scored", va="center", fontsize=9, transform=boxes.get_yaxis_transform())
    boxes.use_sticky_edges = False
    boxes.set(title="Scores of the decided genes", xlabel=_CRITERIA[criterion])
    for panel in axes:
        panel.set_yticks(range(len(names)), names if panel is wins else [""] * len(names), **AS_TEXT)
        panel.set_ylim(len(names) - 0.4, -0.6)
    return finish(axes, show, ax)
