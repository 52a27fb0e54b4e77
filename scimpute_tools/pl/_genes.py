"""Genes before and after, on an embedding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._boundary.arguments import embedding_of, open_matrix
from .._boundary.call import Call
from .._boundary.features import expression_columns
from .._docs import documented
from .._engine.sparse import keep_columns, row_sums
from .._engine.workers import Workers
from .._problems import check_choice
from ._canvas import AS_TEXT, Panels, finish, gene_columns, gene_names, panels

_SHADES = ["#d9d9d9", "#fdc086", "#f0653c", "#b5121b", "#4d0010"]


@documented
def genes(
    adata: AnnData,
    names: str | Sequence[str],
    *,
    key: str | Sequence[str] = "imputed",
    basis: str = "umap",
    layer: str | None = None,
    scale: str = "auto",
    gene_symbols: str | None = None,
    cmap: str | None = None,
    size: float | None = None,
    ax: Panels | None = None,
    show: bool | None = None,
) -> np.ndarray | None:
    """Draw genes on an embedding: a column for each, with the measured values above the imputed ones.

    A gene's panels share one colour scale, and zeros are grey. Counts are shown as log(1 + counts per 10,000).

    Parameters
    ----------
    {adata}
    names
        One gene or several.
    key
        The imputed layer, or several to compare.
    basis
        A key of `obsm`, with or without its `X_`.
    layer
        The layer with the measured values. By default, what the method read.
    {scale, gene_symbols}
    cmap
        A colour map. The default rises from the grey of the zeros, so that a faint value looks faint.
    size
        The area of a point.
    {ax, show}
    """
    import matplotlib as mpl
    from matplotlib.colors import LinearSegmentedColormap

    wanted, results = ([value] if isinstance(value, str) else list(value) for value in (names, key))
    if not wanted or not results:
        raise ValueError("Name at least one gene and one imputed layer.")
    columns = gene_columns(gene_names(adata, gene_symbols), wanted)
    points = _points(adata, basis)
    values, unit = _shown_values(adata, layer, scale, results, columns)
    axes = panels(ax, (len(values), len(columns)), (3.2 * len(columns) + 0.3, 2.6 * len(values)))
    style = {"s": size or min(40_000 / adata.n_obs, 40), "linewidths": 0, "rasterized": True}
    chart = (mpl.colormaps.get_cmap(cmap) if cmap else LinearSegmentedColormap.from_list("", _SHADES)).with_extremes(
        bad=_SHADES[0]
    )
    # High values on top, as scanpy draws them, would hide the very zeros that this picture is about.
    order = np.random.default_rng(0).permutation(adata.n_obs)
    for column, name in enumerate(wanted):
        positive = values[..., column][values[..., column] > 0]
        top = np.quantile(positive, 0.995) if len(positive) else 1
        for panel, shown in zip(axes[:, column], values[..., column], strict=True):
            shades = np.where(shown > 0, shown, np.nan)[order]
            dots = panel.scatter(*points[order].T, c=shades, cmap=chart, vmin=0, vmax=top, plotnonfinite=True, **style)
            panel.set(xticks=[], yticks=[])
            panel.spines[:].set_visible(False)
            panel.set_xlabel(f"{np.mean(shown > 0):.0%} non-zero", fontsize="small", color="dimgrey")
        axes[0, column].set_title(name, **AS_TEXT)
        bar = panel.figure.colorbar(dots, ax=list(axes[:, column]), shrink=0.45, aspect=25)
        bar.set_label(unit if column == len(wanted) - 1 else "")
    for panel, title in zip(axes[:, 0], ["measured", *results], strict=True):
        panel.set_ylabel(title, fontsize="large", **AS_TEXT)
    return finish(axes, show, ax)


def _points(adata: AnnData, basis: str) -> np.ndarray:
    name = f"X_{basis}" if basis not in adata.obsm and f"X_{basis}" in adata.obsm else basis
    check_choice("basis", name, adata.obsm.keys())
    points = embedding_of(adata, name)
    if points is None or points.shape[1] < 2:
        raise ValueError(f"obsm[{name!r}] has fewer than two dimensions.")
    return points[:, :2]


def _shown_values(
    adata: AnnData, layer: str | None, scale: str, results: list[str], columns: list[int]
) -> tuple[np.ndarray, str]:
    """Layers × cells × genes, the measured first, and what the values are."""
    records = [adata.uns.get(name, {}) for name in results]
    layer = layer or records[0].get("params", {}).get("layer")
    read = partial(_columns_and_totals, columns, expression_columns(adata))
    matrices = [open_matrix(adata, name) for name in (layer, *results)]
    tables = np.array([np.vstack(list(each.map(read, np.arange(adata.n_obs), Workers(), ""))) for each in matrices])
    values, totals = tables[..., :-1], tables[0, :, -1:]
    stated = records[0].get("params", {}).get("scale", scale) if scale == "auto" else scale
    kind = Call("pl.genes", {"adata": adata, "layer": layer, "scale": stated}).scale.kind
    for name, record in zip(results, records, strict=True):
        if record.get("scale", kind) != kind:
            raise ValueError(
                f"{name!r} is on the scale {record['scale']!r}, and the measured values on {kind!r}. If they were "
                "normalised after imputing, name the layer that still holds the method's input with layer=."
            )
    if kind == "counts":
        return np.log1p(values * 1e4 / totals.clip(1e-9)), "log(1 + counts per 10,000)"
    return (np.log1p(values), "log(1 + value)") if kind == "linear" else (values, "log expression")


def _columns_and_totals(columns: list[int], is_expression: np.ndarray, block: sp.csr_matrix, rows: Any) -> np.ndarray:
    return np.c_[block[:, columns].toarray(), row_sums(keep_columns(block, is_expression))]
