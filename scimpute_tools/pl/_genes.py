"""Genes before and after: on an embedding or in the tissue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import check_adata, embedding_of, gene_columns, gene_names
from .._docs import documented
from .._problems import check_choice
from ._canvas import AS_TEXT, Panels, finish, groups_of, panels, wrapped_panels
from ._shown import UNIT, shown_values

_SHADES = ["#d9d9d9", "#fdc086", "#f0653c", "#b5121b", "#4d0010"]
_SIDE, _SMALL_SIDE = 2.5, 2.0  # inches, of a square panel
_UNLIKE = "#9ecae1"
_PANEL_UNIT = "log(1 + counts per 10,000 of the panel)"


class _Picture(NamedTuple):
    """One gene, in one row of the plot."""

    row: str
    values: np.ndarray | None  # per cell; None if there is nothing to draw. Negative where it is not to be believed
    unit: str
    note: str = ""


@documented
def genes(
    adata: AnnData,
    names: str | Sequence[str],
    *,
    key: str | Sequence[str] = "imputed",
    predicted: AnnData | None = None,
    basis: str | None = None,
    split_by: str | None = None,
    layer: str | None = None,
    use_raw: bool | None = None,
    scale: str = "auto",
    gene_symbols: str | None = None,
    keep_ambient: bool = False,
    cmap: str | None = None,
    size: float | None = None,
    ax: Panels | None = None,
    show: bool | None = None,
) -> np.ndarray | None:
    """Draw genes on an embedding or in the tissue: a column for each, with the measured values above the imputed ones.

    A gene's panels share one colour scale, and zeros are grey. Counts are shown as log(1 + counts per 10,000).

    Parameters
    ----------
    adata
        Cells × genes, or the result of :func:`~scimpute_tools.get.predicted`.
    names
        One gene or several.
    key
        The imputed layer, or several to compare. Without such a layer, `"imputed"` and `"denoised"` come from the model
        of :func:`~scimpute_tools.tl.fit_factors`.
    predicted
        The result of :func:`~scimpute_tools.get.predicted` for these cells, to draw in place of `key`. Each gene has
        its reliability below it, and cells unlike any in the reference are blue.
    basis
        A key of `obsm`, with or without its `X_`. By default `"umap"`, or `"spatial"` if there is no UMAP or the
        genes are predicted.
    split_by
        A column of `obs`, such as the condition, the donor or the slide. Each group gets a column, and the genes stand
        one below the other. Columns that do not fit the width of a page go on below.
    layer
        The layer with the measured values. By default, what the method read.
    {fitted: use_raw, scale, gene_symbols}
    keep_ambient
        Whether values from the stored model hold the ambient molecules too.
    cmap
        A colour map. The default rises from the grey of the zeros, so that a faint value looks faint.
    {size, ax, show}
    """
    check_adata(adata)
    wanted = [names] if isinstance(names, str) else list(names)
    results = [key] if isinstance(key, str) else list(key)
    if not wanted or not results:
        raise ValueError("Name at least one gene and one imputed layer.")
    if predicted is None and _is_prediction(adata):
        predicted = adata
    points, is_tissue = _points(adata, basis, ["umap", "spatial"] if predicted is None else ["spatial", "umap"])
    groups = {"": np.ones(adata.n_obs, bool)} if split_by is None else groups_of(adata, split_by, "split_by")
    if predicted is None:
        values, unit = shown_values(adata, wanted, results, layer, use_raw, scale, gene_symbols, keep_ambient)
        rows = list(zip(["measured", *results], values, strict=True))
        pictures = [[_Picture(row, table[:, gene], unit) for row, table in rows] for gene in range(len(wanted))]
    else:
        pictures = _predictions(adata, predicted, wanted, layer, use_raw, scale, gene_symbols)

    dots = _Dots(points, is_tissue, list(groups.values()), cmap, size)
    n_genes, n_rows = len(wanted), len(pictures[0])
    layout = (1, n_rows, n_genes) if split_by is None else (n_genes, n_rows, len(groups))
    if ax is None:
        blocks = wrapped_panels(*layout, dots.panel_size, bar_each=split_by is None)
    else:
        blocks = panels(ax, (layout[0] * n_rows, layout[2]), dots.panel_size).reshape(layout)
    by_gene = blocks.T if split_by is None else blocks  # genes × rows × groups
    for name, gene_pictures, gene_axes in zip(wanted, pictures, by_gene, strict=True):
        dots.draw(gene_pictures, gene_axes, with_unit=split_by is not None or name == wanted[-1])
        for panel, group in zip(gene_axes[0], groups, strict=True):
            panel.set_title(name if split_by is None else f"{name}, {group}", **AS_TEXT)
    _label_rows(blocks, [picture.row for picture in pictures[0]])
    return finish(blocks.reshape(-1, layout[2]), show, ax)


def _label_rows(blocks: np.ndarray, labels: list[str]) -> None:
    """At the start of each band of panels."""
    for (_, row, column), panel in np.ndenumerate(blocks):
        place = panel.get_subplotspec()
        if column == 0 or (place is not None and place.is_first_col()):
            panel.set_ylabel(labels[row], fontsize="large", **AS_TEXT)


class _Dots(NamedTuple):
    points: np.ndarray
    is_tissue: bool
    groups: list[np.ndarray]  # masks of cells
    cmap: str | None
    size: float | None

    @property
    def panel_size(self) -> tuple[float, float]:
        """In inches. A panel has the shape of the tissue, and is smaller where there are many."""
        side = _SIDE if len(self.groups) <= 4 else _SMALL_SIDE
        if not self.is_tissue:
            return side, side
        width, height = np.median([np.ptp(self.points[cells], axis=0) for cells in self.groups], axis=0)
        stretch = np.sqrt(np.clip(height / width, 1 / 6, 6)) if width > 0 else 1
        return side / stretch, side * stretch

    def dot_size(self, cells: np.ndarray) -> float:
        """The dots share a panel's area. Those of an embedding have one size, so that groups can be compared."""
        n_dots = cells.sum() if self.is_tissue else max(group.sum() for group in self.groups)
        area = np.prod(self.panel_size) / _SIDE**2
        return self.size or area * min(40_000 / n_dots, 40 if len(self.groups) == 1 else 12)

    def draw(self, pictures: list[_Picture], axes: np.ndarray, with_unit: bool) -> None:
        """One gene, on pictures × groups of axes. Pictures of one unit share a colour scale."""
        for unit in dict.fromkeys(picture.unit for picture in pictures):
            rows = [row for row, picture in enumerate(pictures) if picture.unit == unit]
            drawn = [values for row in rows if (values := pictures[row].values) is not None]
            positive = np.concatenate([[], *(values[values > 0] for values in drawn)])
            top = float(np.quantile(positive, 0.995)) if len(positive) else 1
            for row in rows:
                for panel, cells in zip(axes[row], self.groups, strict=True):
                    dots = self._scatter(panel, pictures[row], cells, top)
            if drawn:
                beside = list(axes[rows].flat)
                n_grid_rows = len({round(each.get_position(original=True).y0, 6) for each in beside})
                bar = panel.figure.colorbar(dots, ax=beside, shrink=0.8 / n_grid_rows, aspect=25, pad=0.04)
                bar.set_label(unit if with_unit else "", fontsize="small")
                for panel in axes[rows].flat:
                    panel.set_anchor("C")  # the bar pulls a tissue towards itself, and away from its title

    def _scatter(self, panel: Any, picture: _Picture, cells: np.ndarray, top: float) -> Any:
        import matplotlib as mpl
        from matplotlib.colors import LinearSegmentedColormap

        panel.set(xticks=[], yticks=[])
        panel.spines[:].set_visible(False)
        if picture.values is None:
            panel.text(0.5, 0.5, picture.note, color="dimgrey", ha="center", transform=panel.transAxes)
            return None
        panel.set_xlabel(picture.note, fontsize="small", color="dimgrey")
        if self.is_tissue:  # each slide has coordinates of its own
            panel.set_aspect("equal")
        else:
            panel.update_datalim([self.points.min(axis=0), self.points.max(axis=0)])
        chart = mpl.colormaps.get_cmap(self.cmap) if self.cmap else LinearSegmentedColormap.from_list("", _SHADES)
        # High values on top, as scanpy draws them, would hide the very zeros that this picture is about.
        order = np.random.default_rng(0).permutation(np.flatnonzero(cells))
        return panel.scatter(
            *self.points[order].T,
            c=np.where(picture.values != 0, picture.values, np.nan)[order],
            cmap=chart.with_extremes(bad=_SHADES[0], under=_UNLIKE),
            vmin=0,
            vmax=top,
            plotnonfinite=True,
            s=self.dot_size(cells),
            linewidths=0,
            rasterized=True,
        )


def _is_prediction(adata: object) -> bool:
    return isinstance(adata, AnnData) and keys.PREDICTED in adata.uns and keys.RELIABILITY in adata.var


def _predictions(
    adata: AnnData,
    predicted: AnnData,
    wanted: list[str],
    layer: str | None,
    use_raw: bool | None,
    scale: str,
    gene_symbols: str | None,
) -> list[list[_Picture]]:
    """Per gene: its measured values, if any of the genes is on the panel, and its prediction."""
    if not _is_prediction(predicted):
        raise ValueError("predicted must be a result of get.predicted.")
    names = predicted.obs_names
    cells = np.arange(adata.n_obs)
    if not names.equals(adata.obs_names):
        if not (names.is_unique and adata.obs_names.isin(names).all()):
            raise ValueError("predicted must hold these cells, each under a name of its own.")
        cells = names.get_indexer(adata.obs_names)
    columns = gene_columns(predicted.var_names, wanted)
    unlike = predicted.obs[keys.UNLIKE_REFERENCE].to_numpy()[cells]
    on_panel = [] if predicted is adata else [name for name in wanted if name in gene_names(adata, gene_symbols)]
    if on_panel:
        values = shown_values(adata, on_panel, [], layer, use_raw, scale, gene_symbols, per_depth=True)[0][0]
    pictures = []
    for name, column in zip(wanted, columns, strict=True):
        note = f"reliability {predicted.var[keys.RELIABILITY].iloc[column]:.2f}"
        if unlike.any():
            note += "\nblue: unlike the reference"
        rows = [_Picture("predicted", np.where(unlike, -1, np.asarray(predicted.X[:, column])[cells]), UNIT, note)]
        if name in on_panel:
            rows.insert(0, _Picture("measured", values[:, on_panel.index(name)], _PANEL_UNIT))
        elif on_panel:
            rows.insert(0, _Picture("measured", None, "", "not on the panel"))
        pictures.append(rows)
    return pictures


def _points(adata: AnnData, basis: str | None, usual: list[str]) -> tuple[np.ndarray, bool]:
    """The cells' places, and whether those are in a tissue."""
    candidates = [key for name in (usual if basis is None else [basis]) for key in (name, f"X_{name}")]
    found = next((key for key in candidates if key in adata.obsm), candidates[0])
    check_choice("basis", found, adata.obsm.keys())
    if (points := embedding_of(adata, found)) is None or points.shape[1] < 2:
        raise ValueError(f"obsm[{found!r}] has fewer than two dimensions.")
    return points[:, :2], "spatial" in found.lower()
