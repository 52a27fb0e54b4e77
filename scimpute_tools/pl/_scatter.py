"""Gene against gene, as measured and as estimated."""

from __future__ import annotations

import numpy as np
from anndata import AnnData

from .._docs import documented
from ._canvas import AS_TEXT, Palette, Panels, finish, panels
from ._points import add_legend, coloring, drawing_order, point_size
from ._shown import UNIT, shown_values


@documented
def scatter(
    adata: AnnData,
    x: str,
    y: str,
    *,
    color: str | None = None,
    key: str = "denoised",
    keep_ambient: bool = False,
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
    {color, estimate: key, keep_ambient, fitted: layer, fitted: use_raw, gene_symbols, palette, size, ax, show}
    """
    values, _ = shown_values(
        adata, [x, y], [key], layer, use_raw, "auto", gene_symbols, per_depth=True, keep_ambient=keep_ambient
    )
    order = drawing_order(adata)
    look, legend = coloring(adata, color, palette, order)
    axes = panels(ax, (1, 2), (8.2 if color is None else 9.6, 4), sharex=True, sharey=True)[0]
    for panel, shown, title in zip(axes, values, ["measured", key], strict=True):
        dots = panel.scatter(
            *shown[order].T, s=size or point_size(adata), linewidths=0, alpha=0.7, rasterized=True, **look
        )
        panel.set_title(title, **AS_TEXT)
        panel.set_xlabel(f"{x}, {UNIT}", **AS_TEXT)
    axes[0].set_ylabel(f"{y}, {UNIT}", **AS_TEXT)
    if legend:
        add_legend(axes[1], legend)
    elif color is not None:
        axes[1].figure.colorbar(dots, ax=axes[1], shrink=0.6).set_label(color, **AS_TEXT)
    return finish(axes, show, ax)
