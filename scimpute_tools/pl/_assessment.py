"""The scores of an assessment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from anndata import AnnData

from .._anndata import keys
from .._assess.verdict import SCORES, as_text, is_outside
from .._docs import documented
from .._problems import check_choice
from ._canvas import AS_TEXT, GREY, Palette, Panels, colors, finish, panels, stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PASSES = "#e3f1e0"
_FAILS = "#b3261e"


@documented
def assessment(
    adata: AnnData,
    *,
    key: str = keys.ASSESSMENT,
    scores: str | Sequence[str] = ("recovery", "bias", "false_markers", "false_correlations", "marker_zeros_kept"),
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
        The columns of its table to draw, a panel each.
    {palette, ax, show}
    """
    record = stored(adata, key, "verdict", "tl.assess")
    table, shown = record["scores"], [scores] if isinstance(scores, str) else list(scores)
    for name in shown:
        check_choice("score", name, SCORES)
    axes = panels(ax, (1, len(shown)), (1.3 + 2.4 * len(shown), 1.2 + 0.36 * len(table)))[0]
    shades = [GREY, *colors(1, palette) * (len(table) - 1)]
    for panel, name in zip(axes, shown, strict=True):
        _draw_score(panel, name, table[name].to_numpy(), record["limits"].get(name), shades)
        panel.set_yticks(range(len(table)), list(table.index) if panel is axes[0] else [""] * len(table), **AS_TEXT)
        panel.set_ylim(len(table) - 0.4, -0.6)
        panel.tick_params(axis="y", length=0)
    return finish(axes, show, ax)


def _draw_score(panel: Axes, name: str, values: np.ndarray, limits: Sequence[float] | None, shades: list[str]) -> None:
    from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

    start = 1.0 if name == "bias" else 0.0
    drawn = np.nan_to_num(values, nan=start)
    if name == "bias":
        drawn = drawn.clip(0.01)
        left, right = min(drawn.min(), 0.4) / 1.1, max(drawn.max(), 2.5)
        panel.set_xscale("log")
        ticks = [0.5, 1, 2] if right / left < 20 else 10.0 ** np.arange(np.ceil(np.log10(left)), np.log10(right))
        panel.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        panel.xaxis.set_minor_locator(NullLocator())
        panel.set_xlim(left, right * (right / left) ** 0.35)
    else:
        left, right = min(drawn.min(), 0), max(drawn.max(), 0.01 if limits is None else min(1.5 * limits[1], 1))
        steps = MaxNLocator(3, steps=[1, 2, 5, 10]).tick_values(left, right)
        panel.set_xticks([tick for tick in steps if tick <= min(1.2 * right, 1)])
        panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0 if right - left > 0.015 else 1))
        panel.set_xlim(1.05 * left, right + 0.35 * (right - left))
    if limits is not None:
        panel.axvspan(max(limits[0], panel.get_xlim()[0]), limits[1], color=_PASSES, linewidth=0, zorder=0)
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
