"""The genes that a report draws: a sample of the cells, before and after imputation, on an embedding."""

import base64
import io
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
from anndata import AnnData

from .. import pl, pp
from .._anndata import keys
from .._anndata.arguments import gene_columns, gene_mask, gene_names
from .._anndata.options import Options
from .._anndata.prepared import Input, prepare
from .._anndata.raw import raw_data
from .._engine.model import IMPUTED
from .._evaluation.assess.groups import principal_map
from .._evaluation.assess.verdict import helpful
from .._evaluation.methods import ANSWER, as_by_default, as_data, options_for, sample_of
from .._io.genes import chosen_genes
from .._numerics.sparse import dense
from .._numerics.workers import serial_libraries
from .._problems import ImputationWarning

N_BEST, MAX_GENES = 6, 24
#: In the sample: the key of the result, and that of the embedding.
LAYER, BASIS = ANSWER, "X_shown"
_WHY_NOT = {
    "no evidence": "it does not vary with the other genes beyond chance, so similar cells say nothing about its zeros",
    "too rare": "too few cells detect it to learn from",
    "not detected": "none of these cells detects it",
    "no zeros": "every cell detects it, so there is nothing to fill",
    "not gene expression": "it is not gene expression, according to its name or var['feature_types']",
    "not in the network": "the network has no predictors for it",
    "too few cells": "there are too few cells to learn it from",
    "too few genes": "too few genes are detected to predict it from",
    "too few dropouts": "too few of its zeros were taken for dropouts",
    "no mixture": "its values could not be parted into dropouts and expression",
    "undecided": "no method was clearly the best for it",
}


@dataclass(frozen=True)
class Examples:
    data: AnnData  # the sample, whose genes are named by their numbers, since the user's names may repeat
    names: Mapping[str, str]  # from those of the genes to draw, to the user's
    method: str
    basis: str | None  # the file's embedding, if one is used
    n_cells: int  # in the file
    are_own: bool  # the user chose the genes


def own_genes(adata: AnnData, words: list[str], symbols: str | None, use_raw: bool) -> np.ndarray:
    """The columns that --genes names."""
    data = raw_data(adata) if use_raw else adata
    chosen = chosen_genes(words, data.var, gene_names(data, symbols))
    columns = np.flatnonzero(gene_mask(data, chosen))
    if not 0 < len(columns) <= MAX_GENES:
        raise ValueError(f"--genes names {len(columns):,} genes. A report draws from 1 to {MAX_GENES}.")
    return columns


def examples_of(
    adata: AnnData, own: np.ndarray | None, basis: tuple[str, Any] | None, symbols: str | None, n_jobs: int | None
) -> Examples | None:
    """After `tl.assess`: the user's `own` genes, or else the best, if a method helps. `basis` is of `read_basis`."""
    record = adata.uns[keys.ASSESSMENT]
    helping = helpful(record["scores"])
    method = helping[0] if helping else record["scores"].index[1]
    best = record["genes"]["gene"][record["genes"]["method"] == method][: N_BEST if helping else 0]
    if own is None and best.empty:
        return None
    arguments = "layer", "use_raw", "scale", "batch_key", "auto_batches", "rng", "umi"
    assessed = {name: record["params"].get(name) for name in arguments}
    given = prepare(adata, Options(**assessed, n_jobs=n_jobs))
    columns = gene_columns(given.adata.var_names, list(best)) if own is None else own
    with serial_libraries():
        cells = sample_of(given, record["params"]["n_cells"])
        points = principal_map(cells, given.seed) if basis is None else basis[1][cells.rows]
    data = _imputed(given, cells.rows, method, columns)
    data.obsm[BASIS], key = points, basis[0] if basis else None
    if not (placed := np.isfinite(points).all(axis=1)).any():
        raise ValueError(f"obsm[{key!r}] holds only NaN or infinity. Choose another embedding with --basis.")
    names = {
        str(column): str(name) for column, name in zip(columns, gene_names(given.adata, symbols)[columns], strict=True)
    }
    return Examples(data if placed.all() else data[placed].copy(), names, method, key, adata.n_obs, own is not None)


def _imputed(given: Input, rows: np.ndarray, method: str, columns: np.ndarray) -> AnnData:
    """Those cells, with all that was measured in them, and the method's result for the `columns`."""
    genes = np.arange(given.adata.n_vars)
    data = as_data(given, given.scale, given.matrix.take(rows), rows, genes, len(genes))
    data.obs_names, data.var_names = rows.astype(str), genes.astype(str)
    function = getattr(pp, method)
    with warnings.catch_warnings(action="ignore", category=ImputationWarning):  # each gene's status says it
        function(data, mask_var=np.isin(genes, columns), **options_for(function, as_by_default(given, function)))
    return data


def gene_panels(examples: Examples | None) -> str:
    if examples is None:
        return ""
    n_drawn = examples.data.n_obs
    genes = "The genes that you chose" if examples.are_own else "The genes that were recovered best"
    cells = "all cells" if n_drawn == examples.n_cells else f"{n_drawn:,} of the {examples.n_cells:,} cells"
    basis = f"“{examples.basis}”" if examples.basis else "two principal components, since the file has no embedding"
    words = f"{genes}, before and after {examples.method}, in {cells}. The cells are placed by {basis}. Zeros are grey."
    if n_drawn < examples.n_cells:
        words += " A run on the whole file may find evidence for more genes."
    figures = "\n".join(
        f"<figure><figcaption><h3>{escape(name)}</h3>{escape(_outcome(examples, gene))}</figcaption>"
        f"{_picture(examples, gene)}</figure>"
        for gene, name in examples.names.items()
    )
    return f'<h2>Genes before and after</h2>\n<p>{escape(words)}</p>\n<div class="panels">{figures}</div>'


def _outcome(examples: Examples, gene: str) -> str:
    """Whether the gene was imputed, and why."""
    data, column = examples.data, int(gene)
    status = str(data.var[keys.status(LAYER)].iloc[column])
    before, after = (dense(matrix[:, [column]]) for matrix in (data.X, data.layers[LAYER]))
    n_zeros, n_filled = np.count_nonzero(before == 0), np.count_nonzero((before == 0) & (after > 0))
    if status != IMPUTED:
        evened = " Only its counting noise was evened out." if n_filled else ""
        return f"Not imputed: {_WHY_NOT.get(status, status)}.{evened}"
    if not n_filled:
        return f"No zero was filled: {'none was taken for a dropout' if n_zeros else _WHY_NOT['no zeros']}."
    why = f"{examples.method} takes these zeros for dropouts"
    if (reliability := keys.of(LAYER, "reliability")) in data.var:
        why = f"it varies with the other genes, which explain {data.var[reliability].iloc[column]:.0%} of its variation"
    return f"Imputed: {why}. Zeros filled: {n_filled:,} of {n_zeros:,}."


def _picture(examples: Examples, gene: str) -> str:
    from matplotlib.figure import Figure

    figure = Figure((5.6, 2.6), layout="constrained")
    axes = figure.subplots(1, 2)
    pl.genes(
        examples.data, gene, key=LAYER, basis=BASIS, size=min(15_000 / examples.data.n_obs, 20), ax=axes, show=False
    )
    for panel, title in zip(axes, ["measured", f"after {examples.method}"], strict=True):
        panel.set(ylabel="", title=title)
    return image(figure, f"{examples.names[gene]} on the embedding, measured and after {examples.method}")


def image(figure: Any, description: str) -> str:
    from matplotlib import rc_context

    file = io.BytesIO()
    # The browser sets the text, so it has the glyphs that matplotlib's font lacks.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "svg.image_inline": True}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="svg", dpi=130, metadata={"Date": None})
    source = f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'
