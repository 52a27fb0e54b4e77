"""Stored results: a gene's neighbours in a network, and the steps of scISR."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import check_adata, gene_columns, gene_names, groups_of
from .._anndata.network.attached import attached_network
from .._docs import documented
from .._dropouts.hypergeometric import IMPUTABLE, NOT_TESTED, TOO_SPARSE, TRAINING, UNDECIDED
from .._problems import check_choice, check_count
from ._canvas import AS_TEXT, GREY, Palette, colors, finish, of_batch, panels, stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIGNS = {"positive": "#c8452f", "negative": "#2f6db5"}


@documented
def network(
    adata: AnnData,
    gene: str,
    *,
    key: str | None = None,
    n_genes: int = 12,
    gene_symbols: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw a gene between its predictors and the genes that it predicts, or between its co-expressed partners.

    Heavier lines are larger weights or correlations.

    Parameters
    ----------
    adata
        Cells × genes, with a network from :func:`~scimpute_tools.tl.add_network`, or with partners from
        :func:`~scimpute_tools.tl.coexpression`.
    gene
        The gene in the middle.
    key
        `"gene_network"`, or the key of the partners, such as `"coexpression"`. By default, the first of these two that
        `varp` has.
    n_genes
        The most genes on either side: those of the largest weights.
    {gene_symbols, ax, show}
    """
    from matplotlib.lines import Line2D

    check_adata(adata)
    check_count("n_genes", n_genes)
    key = key or (
        keys.COEXPRESSION if keys.NETWORK not in adata.varp and keys.COEXPRESSION in adata.varp else keys.NETWORK
    )
    names, is_directed = gene_names(adata, gene_symbols), key == keys.NETWORK
    (column,) = gene_columns(names, [gene])
    sides = _neighbors(adata, column) if is_directed else _partners(adata, key, column)
    headings = {-1: "Predicted by", 1: "Predicts"} if is_directed else {-1: "Falls as it rises", 1: "Rises with it"}
    if not any(edges.nnz for edges in sides.values()):
        raise ValueError(f"{gene!r} has no edge in the network.")
    n_rows = min(n_genes, max(edges.nnz for edges in sides.values()))
    heaviest = max(abs(edges).max() for edges in sides.values())
    panel = panels(ax, (1, 1), (7, 1.3 + 0.28 * max(n_rows, 3)))[0, 0]
    box = {"boxstyle": "round,pad=0.45", "facecolor": "white"}
    panel.text(0, 0, gene, ha="center", va="center", fontweight="bold", bbox=box, zorder=3, **AS_TEXT)
    for side, edges in sides.items():
        chosen = np.argsort(-np.abs(edges.data), kind="stable")[:n_genes]
        for row, edge in enumerate(chosen):
            weight, height = edges.data[edge], (len(chosen) - 1) / 2 - row
            label, align = f"{names[edges.indices[edge]]}  ({weight:+.2f})", "left" if side > 0 else "right"
            panel.text(1.03 * side, height, label, ha=align, va="center", fontsize=9, **AS_TEXT)
            near, far = (0.3 * side, 0.3 * height), (side, height)
            color = _SIGNS["positive" if weight > 0 else "negative"]
            arrow = {
                "arrowstyle": "-|>" if is_directed else "-",
                "color": color,
                "linewidth": 0.6 + 2.6 * abs(weight) / heaviest,
            }
            panel.annotate("", *((far, near) if side > 0 else (near, far)), arrowprops=arrow)
        count = f"{len(chosen)} of {edges.nnz}" if edges.nnz > len(chosen) else edges.nnz
        heading = f"{headings[side]} ({count})"
        panel.text(1.2 * side, n_rows / 2 + 0.5, heading, ha="center", va="center", fontweight="bold", fontsize=10)
    kind = "weight" if is_directed else "correlation"
    lines = [Line2D([], [], color=color, label=f"{label} {kind}") for label, color in _SIGNS.items()]
    panel.legend(handles=lines, loc="lower center", ncols=2, frameon=False, fontsize=9)
    panel.set(xlim=(-2, 2), ylim=(-n_rows / 2 - 1.5, n_rows / 2 + 1))
    panel.set_axis_off()
    return finish(panel, show, ax)


def _neighbors(adata: AnnData, column: int) -> dict[int, sp.csr_matrix]:
    weights = attached_network(adata).weights
    return {-1: weights[column], 1: sp.csr_matrix(weights[:, column].T)}


def _partners(adata: AnnData, key: str, column: int) -> dict[int, sp.csr_matrix]:
    check_choice("key of varp", key, adata.varp.keys())
    row = sp.csr_matrix(adata.varp[key][[column]]).toarray()
    return {side: sp.csr_matrix(row * (side * row > 0)) for side in (-1, 1)}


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
