"""What the plots share: axes, colours, showing, and finding what is to be drawn."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.arguments import check_adata
from .._problems import check_choice, listing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Panels: TypeAlias = "Sequence[Axes] | np.ndarray"
Palette: TypeAlias = str | Sequence[str] | None

GREY = "#b8b8b8"
MAX_GROUPS = 100
_PAGE_WIDTH, _BAR_WIDTH = 14, 0.7  # inches
#: For users' names, in which a dollar sign is no formula.
AS_TEXT: dict[str, Any] = {"parse_math": False}


def panels(ax: Axes | Panels | None, shape: tuple[int, int], size: tuple[float, float], **options: Any) -> np.ndarray:
    """The user's axes in this shape, or those of a new figure of `size` inches."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(*shape, figsize=size, layout="constrained", **options)[1]
    axes = np.array(ax, dtype=object)
    if axes.size != shape[0] * shape[1]:
        raise ValueError(f"This plot has {shape[0]} × {shape[1]} panels, but ax holds {axes.size}.")
    for panel in axes.flat:
        panel.grid(False)
        panel.spines[["top", "right"]].set_visible(False)
    return axes.reshape(shape)


def wrapped_panels(
    n_blocks: int, n_rows: int, n_columns: int, panel_size: tuple[float, float], bar_each: bool
) -> np.ndarray:
    """A new figure's axes, as blocks × rows × columns. A block that is too wide for a page goes on in further bands.

    There is room for a colour bar beside each column, or else beside all.
    """
    width, height = panel_size
    width += _BAR_WIDTH if bar_each else 0.2
    n_bands = math.ceil(n_columns / max(1, _PAGE_WIDTH // width))
    band_width = math.ceil(n_columns / n_bands)
    shape = n_blocks * n_bands * n_rows, band_width
    grid = panels(
        None, shape, (width * band_width + (0.5 if bar_each else 0.5 + _BAR_WIDTH), (height + 0.3) * shape[0])
    )
    axes = grid.reshape(n_blocks, n_bands, n_rows, band_width).swapaxes(1, 2).reshape(n_blocks, n_rows, -1)
    for spare in axes[..., n_columns:].flat:
        spare.remove()
    return axes[..., :n_columns]


def finish(axes: Any, show: bool | None, given: object) -> Any:
    """Show the figure or return its axes. By default scanpy's setting decides, unless the user has `given` the axes."""
    if show is None:
        import scanpy as sc

        show = given is None and sc.settings.autoshow
    if not show:
        return axes
    import matplotlib.pyplot as plt

    plt.show()
    return None


def colors(n: int, palette: Palette) -> list[Any]:
    """From a list or a colour map's name. By default as in scanpy: the colour cycle, or a longer palette."""
    import matplotlib as mpl

    if isinstance(palette, str):
        chart = mpl.colormaps[palette]
        return list(chart(np.arange(n) % chart.N if chart.N <= 20 else np.linspace(0, 1, n)))
    chosen = list(mpl.rcParams["axes.prop_cycle"].by_key()["color"] if palette is None else palette)
    if palette is None and n > len(chosen):
        import scanpy as sc

        palettes = getattr(sc.pl, "legacy", sc.pl).palettes  # where scanpy 1.13 keeps them under every preset
        chosen = palettes.default_20 if n <= 20 else palettes.default_102
    return [chosen[number % len(chosen)] for number in range(n)]


def groups_of(adata: AnnData, column: str, argument: str) -> dict[str, np.ndarray]:
    """A mask for each category of an `obs` column that occurs, in the order of the categories."""
    check_choice(f"obs column for {argument}", column, adata.obs.columns)
    labels = pd.Categorical(adata.obs[column]).remove_unused_categories()
    if not 0 < len(labels.categories) <= MAX_GROUPS:
        raise ValueError(
            f"{argument} takes 1 to {MAX_GROUPS} groups, and obs[{column!r}] has {len(labels.categories):,}."
        )
    return {str(name): labels.codes == code for code, name in enumerate(labels.categories)}


def stored(adata: AnnData, key: str, needs: str, made_by: str) -> Mapping[str, Any]:
    """The record `uns[key]`, if it has the entry `needs`."""
    check_adata(adata)
    record = adata.uns.get(key)
    if not isinstance(record, Mapping) or needs not in record:
        raise ValueError(f"uns[{key!r}] holds no result of {made_by}. Run that first, or give its key_added as key.")
    return record


def of_batch(record: Mapping[str, Any], batch: str | None) -> tuple[Mapping[str, Any], int | None]:
    """What a result stored for one group of its `batch_key`, and that group's number; or all, if it had none."""
    if "groups" not in record:
        if batch is not None:
            raise ValueError("This result was made without batch_key, so there is no batch to choose.")
        return record, None
    names = list(record["groups"])
    if batch is None and len(names) > 1:
        raise ValueError(f"This result was made per batch. Choose one with batch=: {listing(names)}.")
    name = names[0] if batch is None else str(batch)
    check_choice("batch", name, names)
    return record["by_group"].get(str(names.index(name)), {}), names.index(name)
