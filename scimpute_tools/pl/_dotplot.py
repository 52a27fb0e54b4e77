"""Genes by group: the share of cells that show each, and its level."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from anndata import AnnData

from .._anndata.factors.detection import Detection, group_table
from .._anndata.factors.values import gene_list
from .._docs import documented
from .._numerics.sparse import averaging
from .._problems import check_number
from ..get._values import columns_of
from ._canvas import AS_TEXT, Panels, finish, panels
from ._shown import UNIT

#: In inches, between two dots; and in square points, the area of a dot for all cells.
PITCH, FULL_DOT = 0.3, 260


@documented
def dotplot(
    adata: AnnData,
    genes: str | Sequence[str],
    groupby: str,
    *,
    depth: float = 10_000,
    layer: str | None = None,
    use_raw: bool | None = None,
    gene_symbols: str | None = None,
    cmap: str = "Reds",
    ax: Panels | None = None,
    show: bool | None = None,
) -> np.ndarray | None:
    """Draw scanpy's dot plot twice: as measured, and as it would be if all cells had been sequenced to one depth.

    The area of a dot is the share of the group that shows the gene, on the right from
    :func:`~scimpute_tools.get.shares`. Its colour is the mean of log(1 + counts per 10,000), on the right denoised.

    Parameters
    ----------
    {fitted: adata, genes}
    groupby
        A column of `obs`, such as the cell type.
    depth
        The number of molecules in a cell that the shares are for.
    {fitted: layer, fitted: use_raw, gene_symbols}
    cmap
        The name of a colour map.
    {ax, show}

    Returns
    -------
    None, or the two axes if the figure is not shown.
    """
    from matplotlib.lines import Line2D

    check_number("depth", depth, positive=True)
    names = gene_list(genes)
    columns = columns_of(adata, names, layer, use_raw, gene_symbols, None)
    labels = group_table(adata, [groupby])
    shares = Detection.of(columns, depth).shares(labels, names, together=False)
    counted = columns.model.usable & labels[groupby].notna().to_numpy()
    groups = labels[groupby][counted].cat.remove_unused_categories().cat
    mean_of = averaging(groups.codes.to_numpy())
    means = [mean_of @ columns.estimated(denoise, "log1p")[0][counted] for denoise in (None, True)]

    width = 2 * max(PITCH * (len(names) + 1), 2.2) + 0.08 * max(map(len, groups.categories)) + 2.6
    height = max(PITCH * (len(groups.categories) + 1), 1.8) + 0.08 * max(map(len, names)) + 0.6
    axes = panels(ax, (1, 2), (width, height))[0]
    titles = {"measured": "Measured", "estimated": f"Estimated at {depth:,.0f} molecules"}
    look = {"cmap": cmap, "vmin": 0, "vmax": np.max(means) or 1, "edgecolors": "0.3", "linewidths": 0.4}
    y, x = np.indices(means[0].shape).reshape(2, -1)
    for panel, mean, (column, title) in zip(axes, means, titles.items(), strict=True):
        panel.set(xlim=(-0.7, len(names) - 0.3), ylim=(len(mean) - 0.3, -0.7))
        dots = panel.scatter(x, y, FULL_DOT * shares[column].to_numpy(), mean.ravel(), **look)
        panel.set_xticks(range(len(names)), names, rotation=90, **AS_TEXT)
        panel.set_yticks(range(len(mean)), groups.categories, **AS_TEXT)
        panel.set_title(title, fontsize="medium")
    axes[1].tick_params(labelleft=False)
    sizes = {f"{share:.0%}": np.sqrt(FULL_DOT * share) for share in (1, 0.5, 0.25, 0.05)}
    handles = [Line2D([], [], ls="", marker="o", ms=size, color="0.5", label=label) for label, size in sizes.items()]
    place = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False, "labelspacing": 1}
    axes[1].legend(handles=handles, title="Cells", **place)
    axes[1].figure.colorbar(dots, ax=list(axes), aspect=25, pad=0.02).set_label(f"Mean {UNIT}", fontsize="small")
    return finish(axes, show, ax)
