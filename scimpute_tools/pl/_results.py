"""Stored results: networks, the steps of scISR, and the scores of methods."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import check_adata, gene_columns, gene_names, groups_of
from .._anndata.network.attached import attached_network
from .._docs import documented
from .._dropouts.hypergeometric import IMPUTABLE, NOT_TESTED, TOO_SPARSE, TRAINING, UNDECIDED
from .._evaluation.assess.verdict import (
    BIASES,
    BLURRING,
    COUNTS,
    NO_GAIN,
    NOTHING_TO_GAIN,
    RATIOS,
    SCORES,
    as_text,
    is_outside,
)
from .._numerics.sparse import dense
from .._problems import check_choice, check_count
from ._canvas import AS_TEXT, GREY, Palette, Panels, colors, finish, of_batch, panels, stored

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SIGNS = {"positive": "#c8452f", "negative": "#2f6db5"}
_PASSES = "#e3f1e0"
_FAILS = "#b3261e"
_MAIN = ("recovery", "fill_bias", "invented_markers", "false_correlations", "marker_zeros_kept")
#: What an assessment from release 0.1.0 calls the same scores.
_FORMERLY = {"fill_bias": "bias", "invented_markers": "false_markers"}
_CRITERIA = {
    "recovery": "recovery (higher is better)",
    "correlation": "correlation (higher is better)",
    "error": "error (lower is better)",
}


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
    if not key:
        key = next((name for name in (keys.NETWORK, keys.COEXPRESSION) if name in adata.varp), keys.NETWORK)
    is_directed = key == keys.NETWORK
    names = gene_names(adata, gene_symbols)
    (column,) = gene_columns(names, [gene])
    if is_directed:
        headings = {-1: "Predicted by", 1: "Predicts"}
        weights = attached_network(adata).weights
        sides = {-1: weights[column], 1: sp.csr_matrix(weights[:, column].T)}
    else:
        check_choice("key of varp", key, adata.varp.keys())
        headings = {-1: "Falls as it rises", 1: "Rises with it"}
        partners = dense(adata.varp[key][[column]])
        sides = {-1: sp.csr_matrix(partners.clip(max=0)), 1: sp.csr_matrix(partners.clip(min=0))}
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
            weight = edges.data[edge]
            height = (len(chosen) - 1) / 2 - row
            label = f"{names[edges.indices[edge]]}  ({weight:+.2f})"
            align = "left" if side > 0 else "right"
            panel.text(1.03 * side, height, label, ha=align, va="center", fontsize=9, **AS_TEXT)
            near, far = (0.3 * side, 0.3 * height), (side, height)
            color = _SIGNS["positive" if weight > 0 else "negative"]
            width = 0.6 + 2.6 * abs(weight) / heaviest
            arrow = {"arrowstyle": "-|>" if is_directed else "-", "color": color, "linewidth": width}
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
    kinds = [TRAINING, UNDECIDED, IMPUTABLE, TOO_SPARSE]
    training, imputable, too_sparse = colors(3, palette)
    panel.hist(
        [gene_zeros[classes == kind].to_numpy() for kind in kinds],
        bins=np.linspace(0, 1, 51),
        stacked=True,
        color=[training, GREY, imputable, too_sparse],
        label=[f"{kind} ({(classes == kind).sum():,})" for kind in kinds],
    )
    top = panel.get_ylim()[1]
    low, median, high = np.nanquantile(cell_zeros, [0.05, 0.5, 0.95])
    panel.plot([low, median, high], [1.04 * top] * 3, "k-o", markevery=[1], label="cells: median and\nmiddle 90%")
    panel.set(xlabel="share of zeros", ylabel="genes", xlim=(0, 1), ylim=(0, 1.1 * top))
    panel.set_title(f"Dropout test (genes too faint to test: {(classes == NOT_TESTED).sum():,})", fontsize=11)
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
    panel = panels(ax, (1, 1), (6.2, 3.4))[0, 0]
    (color,) = colors(1, palette)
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


@documented
def assessment(
    adata: AnnData,
    *,
    key: str = keys.ASSESSMENT,
    scores: str | Sequence[str] | None = None,
    palette: Palette = None,
    ax: Axes | Panels | None = None,
    show: bool | None = None,
) -> np.ndarray | None:
    """Draw the scores of :func:`~scimpute_tools.tl.assess`. The range that passes is green, and a failing score red.

    Each method has its verdict below its name. A recovery is red if it is negative, or could come from chance or depth.

    Parameters
    ----------
    {adata}
    key
        The assessment's `key_added`.
    scores
        The columns of its table to draw, a panel each. By default, `recovery` and the scores that are checked: all of
        them, or with `ax` the first five.
    {palette, ax, show}
    """
    record = stored(adata, key, "verdict", "tl.assess")
    table = record["scores"]
    shown = _usual(record, ax is None) if scores is None else [scores] if isinstance(scores, str) else list(scores)
    for name in shown:
        check_choice("score", name, [column for column in SCORES if column in table])
    if not shown:
        raise ValueError("Name at least one score.")
    n_rows = 1 if ax is not None else math.ceil(len(shown) / len(_MAIN))
    n_columns = math.ceil(len(shown) / n_rows)
    axes = panels(ax, (n_rows, n_columns), (1.3 + 2.4 * n_columns, n_rows * (1.2 + 0.42 * len(table)))).ravel()
    for spare in axes[len(shown) :]:
        spare.remove()
    shades = [GREY, *colors(1, palette) * (len(table) - 1)]
    labels = [_with_verdict(name, verdict) for name, verdict in table["verdict"].items()]
    for number, (panel, name) in enumerate(zip(axes, shown, strict=False)):
        _draw_score(panel, name, table, record["limits"].get(name), shades)
        panel.set_yticks(range(len(table)), [""] * len(table) if number % n_columns else labels, **AS_TEXT)
        panel.set_ylim(len(table) - 0.4, -0.6)
        panel.tick_params(axis="y", length=0)
    return finish(axes[: len(shown)], show, ax)


def _with_verdict(method: str, verdict: str) -> str:
    first, *others = verdict.split(", ")
    if others:
        return f"{method}\n({first}, {len(others)} more)"
    return f"{method}\n({first})" if first else method


def _usual(record: Mapping[str, Any], with_blurring: bool) -> list[str]:
    table = record["scores"]
    blurring = [name for name in BLURRING if with_blurring and name in table]
    measured = [name for name in blurring if table[name].notna().any()]
    return [name if name in table else _FORMERLY[name] for name in _MAIN] + measured


def _draw_score(panel: Axes, name: str, table: pd.DataFrame, limits: Sequence[float] | None, shades: list[str]) -> None:
    from matplotlib.ticker import MaxNLocator, NullLocator, PercentFormatter

    values = table[name].to_numpy()
    start = 1.0 if name in (*BIASES, "false_fold", "change_spread") else 0.0
    drawn = np.nan_to_num(values, nan=start)
    if name in BIASES:
        drawn = drawn.clip(0.01)
        left = min(drawn.min(), 0.4) / 1.1
        right = max(drawn.max(), 2.5)
        panel.set_xscale("log")
        ticks = [0.5, 1, 2] if right / left < 20 else 10.0 ** np.arange(np.ceil(np.log10(left)), np.log10(right))
        panel.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        panel.xaxis.set_minor_locator(NullLocator())
        panel.set_xlim(left, right * (right / left) ** 0.35)
    elif name in RATIOS:
        right = max(drawn.max(), 2 if limits is None else 1.2 * limits[1])
        panel.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        panel.xaxis.set_major_formatter("{x:g}×")
        panel.set_xlim(min(start, drawn.min()), right + 0.35 * (right - start))
    elif name in COUNTS:
        panel.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        panel.set_xlim(0, 1.35 * max(drawn.max(), 3))
    else:
        left = min(drawn.min(), 0)
        right = max(drawn.max(), 0.01 if limits is None else min(1.5 * limits[1], 1))
        steps = MaxNLocator(3, steps=[1, 2, 5, 10]).tick_values(left, right)
        panel.set_xticks([tick for tick in steps if tick <= max(min(1.2 * right, 1), right)])
        panel.xaxis.set_major_formatter(PercentFormatter(1, decimals=0 if right - left > 0.015 else 1))
        panel.set_xlim(1.05 * left, right + 0.35 * (right - left))
    if limits is not None:
        panel.axvspan(*np.clip(limits, *panel.get_xlim()), color=_PASSES, linewidth=0, zorder=0)
    if name == "recovery":  # which has no limits, since it is judged by its certainty
        fails = list(table["verdict"].isin([NO_GAIN, NOTHING_TO_GAIN]) | (values < 0))
    else:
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
    scores = adata.varm[keys.scores(key)]
    best = adata.var[key]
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
            # A method that fills only the easy genes has the higher box, and may still win none.
            boxes.text(
                1.02, row, f"{len(values):,} genes", va="center", fontsize=9, transform=boxes.get_yaxis_transform()
            )
        else:
            boxes.text(0.02, row, "not scored", va="center", fontsize=9, transform=boxes.get_yaxis_transform())
    boxes.use_sticky_edges = False
    boxes.set(title="Scores of the decided genes", xlabel=_CRITERIA[criterion])
    for panel in axes:
        panel.set_yticks(range(len(names)), names if panel is wins else [""] * len(names), **AS_TEXT)
        panel.set_ylim(len(names) - 0.4, -0.6)
    return finish(axes, show, ax)
