"""The steps of scISR: its test, and its choice of the number of subspaces."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import groups_of
from .._docs import documented
from .._dropouts.hypergeometric import IMPUTABLE, NOT_TESTED, TOO_SPARSE, TRAINING, UNDECIDED
from ._canvas import GREY, Palette, colors, finish, of_batch, panels, stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@documented
def dropout_test(
    adata: AnnData,
    *,
    key: str = "dropout_test",
    batch: str | None = None,
    palette: Palette = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw the result of :func:`~scimpute_tools.tl.dropout_test`: genes by their share of zeros, and cells by theirs.

    A zero counts as a dropout if its gene has a clearly larger share of zeros than its cell.

    Parameters
    ----------
    {adata}
    key
        The test's `key_added`.
    {batch, palette, ax, show}
    """
    from matplotlib.ticker import PercentFormatter

    record = stored(adata, key, "params", "tl.dropout_test")
    sizes, group = of_batch(record, batch)
    if "n_genes" not in sizes:
        raise ValueError(f"uns[{key!r}] holds no test of these cells.")
    suffix = f"_{group}" if len(record.get("groups", [])) > 1 else ""
    classes = adata.var[keys.of(key, f"class{suffix}")]
    gene_zeros = adata.var[keys.of(key, f"n_zeros{suffix}")] / sizes["n_cells"]
    cell_zeros = adata.obs[keys.of(key, "n_zeros")] / max(sizes["n_genes"], 1)
    if group is not None:
        groups, names = groups_of(adata, record["params"]["batch_key"])
        cell_zeros = cell_zeros[np.array(names)[groups] == record["groups"][group]]

    panel = panels(ax, (1, 1), (7, 3.6))[0, 0]
    kinds, bins = [TRAINING, UNDECIDED, IMPUTABLE, TOO_SPARSE], np.linspace(0, 1, 51)
    training, imputable, too_sparse = colors(3, palette)
    panel.hist(
        [gene_zeros[classes == kind].to_numpy() for kind in kinds],
        bins,
        stacked=True,
        color=[training, GREY, imputable, too_sparse],
        label=[f"{kind} ({(classes == kind).sum():,})" for kind in kinds],
    )
    top = panel.get_ylim()[1]
    low, median, high = np.nanquantile(cell_zeros, [0.05, 0.5, 0.95])
    panel.plot([low, median, high], [1.04 * top] * 3, "k-o", markevery=[1], label="cells: median and\nmiddle 90%")
    panel.set(xlabel="share of zeros", ylabel="genes", xlim=(0, 1), ylim=(0, 1.1 * top))
    panel.set_title(f"Dropout test ({(classes == NOT_TESTED).sum():,} genes were too faint to test)", fontsize=11)
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    panel.legend(loc="center left", bbox_to_anchor=(1.02, 0.5), frameon=False, fontsize=9)
    return finish(panel, show, ax)


@documented
def subspace_stability(
    adata: AnnData,
    *,
    key: str = "subspace",
    batch: str | None = None,
    palette: Palette = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw how well each number of gene subspaces survives added noise, and which was chosen.

    Parameters
    ----------
    {adata}
    key
        The `key_added` of :func:`~scimpute_tools.tl.gene_subspaces` or of :func:`~scimpute_tools.pp.scisr`.
    {batch, palette, ax, show}
    """
    found, _ = of_batch(stored(adata, key, "params", "tl.gene_subspaces"), batch)
    if "stability" not in found:
        raise ValueError(f"uns[{key!r}] holds no subspaces: no genes were clustered.")
    ks, stability, agreement = (np.asarray(found[name]) for name in ("k_tried", "stability", "agreement"))
    panel, (color,) = panels(ax, (1, 1), (6.2, 3.4))[0, 0], colors(1, palette)
    spread = ks[:, None] + np.linspace(-0.15, 0.15, agreement.shape[1])
    panel.scatter(spread, agreement, s=10, color=GREY, linewidths=0, label="one perturbation")
    panel.plot(ks, stability, "-o", color=color, label="stability")
    chosen = np.argmax(ks == found["k"])
    panel.plot(ks[chosen], stability[chosen], "ko", markersize=14, fillstyle="none", label="chosen")
    panel.set(xticks=ks, xlabel="number of subspaces", ylabel="agreement under added noise")
    panel.margins(0.08)
    panel.set_title("Stability of gene subspaces", fontsize=11)
    panel.legend(loc="center left", bbox_to_anchor=(1.02, 0.5), frameon=False, fontsize=9)
    return finish(panel, show, ax)
