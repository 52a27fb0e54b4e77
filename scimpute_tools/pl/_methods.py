"""Methods compared gene by gene."""

from __future__ import annotations

import numpy as np
from anndata import AnnData

from .._anndata import keys
from .._docs import documented
from ._canvas import AS_TEXT, GREY, Palette, Panels, colors, finish, panels, stored

_CRITERIA = {
    "recovery": "recovery (higher is better)",
    "correlation": "correlation (higher is better)",
    "error": "error (lower is better)",
}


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
