"""Genes by group: the share of cells that show each, and its level."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.factors.detection import Detection
from .._anndata.factors.shares import Grouping
from .._anndata.factors.values import gene_list
from .._docs import documented
from .._numerics.sparse import averaging
from .._problems import check_number
from ..get._values import columns_of
from ._canvas import AS_TEXT, Panels, finish, panels
from ._shown import UNIT

if TYPE_CHECKING:
    from matplotlib.axes import Axes

#: In inches, between two dots and for a letter of a label; and in square points, the area of a dot for all cells.
PITCH, LETTER, FULL_DOT = 0.3, 0.08, 260
_DIVIDER: dict[str, Any] = {"color": "0.85", "linewidth": 0.8, "zorder": 0}


@documented
def dotplot(
    adata: AnnData,
    genes: str | Sequence[str] | Mapping[str, str | Sequence[str]],
    groupby: str | Sequence[str],
    *,
    depth: float | None = None,
    sample_key: str | None = "auto",
    keep_ambient: bool = False,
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
    Where there are donors, the right panel is their mean, and its title says so.

    Parameters
    ----------
    {fitted: adata}
    genes
        One gene or several, or as in scanpy a dictionary from headings to genes.
    groupby
        A column of `obs`, such as the cell type, or several. Each combination of their values is a row.
    depth
        The number of molecules in a cell that the shares are for. By default it is the depth that a tenth of the cells
        reach, rounded.
    {donors: sample_key, keep_ambient, fitted: layer, fitted: use_raw, gene_symbols}
    cmap
        The name of a colour map.
    {ax, show}

    Returns
    -------
    None, or the two axes if the figure is not shown.
    """
    if depth is not None:
        check_number("depth", depth, positive=True)
    sections = _sections(genes)
    names = [gene for section in sections.values() for gene in section]
    distinct = gene_list(names)
    columns = columns_of(adata, distinct, layer, use_raw, gene_symbols, None)
    grouping = Grouping.of(adata, Detection.of(columns, depth, keep_ambient), groupby, sample_key)
    table, rows = grouping.table(distinct, together=False), grouping.detection.counts.rows
    measured = averaging(grouping.group) @ columns.estimated(None, "log1p")[0][rows]
    denoised = grouping.strata.averaging() @ columns.estimated(True, "log1p", keep_ambient)[0][rows]
    places = [distinct.index(gene) for gene in names]
    means = np.array([measured, denoised])[..., places]
    shares = table[["measured", "estimated"]].to_numpy().T.reshape(2, len(measured), -1)[..., places]

    labels = [", ".join(group) for group in grouping.labels.itertuples(index=False, name=None)]
    axes = panels(ax, (1, 2), _figure_size(names, labels, sections))[0]
    look = {"cmap": cmap, "vmin": 0, "vmax": means.max() or 1, "edgecolors": "0.3", "linewidths": 0.4}
    y, x = np.indices(means[0].shape).reshape(2, -1)
    for panel, share, mean, title in zip(axes, shares, means, ["Measured", _title(table)], strict=True):
        panel.set(xlim=(-0.7, len(names) - 0.3), ylim=(len(labels) - 0.3, -0.7))
        dots = panel.scatter(x, y, FULL_DOT * share.ravel(), mean.ravel(), **look)
        panel.set_xticks(range(len(names)), names, rotation=90, **AS_TEXT)
        panel.set_yticks(range(len(labels)), labels, **AS_TEXT)
        panel.set_title(title, fontsize="medium", **AS_TEXT)
        _divide_rows(panel, grouping.labels)
        if isinstance(genes, Mapping):
            _head_sections(panel, sections)
    axes[1].tick_params(labelleft=False)
    _add_size_legend(axes[1])
    shrink = min(1, 12 / len(labels))
    bar = axes[1].figure.colorbar(dots, ax=list(axes), aspect=25, pad=0.02, shrink=shrink)
    bar.set_label(f"Mean {UNIT}", fontsize="small")
    return finish(axes, show, ax)


def _sections(genes: str | Sequence[str] | Mapping[str, str | Sequence[str]]) -> dict[str, list[str]]:
    """The genes under each heading. A gene may stand under several, and a heading without genes is left out."""
    if not isinstance(genes, Mapping):
        return {"": gene_list(genes)}
    return {str(heading): gene_list(section) for heading, section in genes.items() if len(section)}


def _title(table: pd.DataFrame) -> str:
    title = f"Estimated at {table['depth'].iloc[0]:,.0f} molecules"
    if (most := table["n_donors"].max()) == 1:
        return title
    some = "" if table["n_donors"].min() == most else "up to "
    return f"{title},\nmean over {table.attrs['study']['unit']} ({some}{most})"


def _figure_size(genes: list[str], labels: list[str], sections: dict[str, list[str]]) -> tuple[float, float]:
    width = 2 * max(PITCH * (len(genes) + 1), 2.4) + LETTER * max(map(len, labels)) + 2.6
    heading = LETTER * max(map(len, sections)) if _is_crowded(sections) else PITCH
    return width, max(PITCH * (len(labels) + 1), 1.8) + LETTER * max(map(len, genes)) + heading + 0.5


def _is_crowded(sections: dict[str, list[str]]) -> bool:
    return any(LETTER * len(heading) > PITCH * len(genes) for heading, genes in sections.items())


def _head_sections(panel: Axes, sections: dict[str, list[str]]) -> None:
    sizes = np.array([len(genes) for genes in sections.values()])
    ends = sizes.cumsum() - 0.5
    top = panel.secondary_xaxis("top")
    top.set_ticks(ends - sizes / 2, list(sections), rotation=90 if _is_crowded(sections) else 0, **AS_TEXT)
    top.tick_params(length=0)
    top.spines["top"].set_visible(False)
    for end in ends[:-1]:
        panel.axvline(end, **_DIVIDER)


def _divide_rows(panel: Axes, labels: pd.DataFrame) -> None:
    """With several grouping columns, a line parts the values of the first."""
    if labels.shape[1] > 1:
        for row in np.flatnonzero(np.diff(labels.iloc[:, 0].cat.codes)):
            panel.axhline(row + 0.5, **_DIVIDER)


def _add_size_legend(panel: Axes) -> None:
    from matplotlib.lines import Line2D

    sizes = {f"{share:.0%}": np.sqrt(FULL_DOT * share) for share in (1, 0.5, 0.25, 0.05)}
    handles = [Line2D([], [], ls="", marker="o", ms=size, color="0.5", label=label) for label, size in sizes.items()]
    panel.legend(
        handles=handles, title="Cells", loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, labelspacing=1
    )
