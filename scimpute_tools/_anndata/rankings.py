"""Groups of cells in, and tables of ranked genes out, as scanpy's `rank_genes_groups` has them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import natsorted

from .._engine.matrix import block_rows
from .._numerics.workers import slices
from .._problems import check_choice
from .._statistics.changes import Changes
from . import keys
from .arguments import is_imputed, layer_names
from .sinks import sink_of
from .study import is_blank

#: The stored tables of markers and responses, and their headers in a long table.
_HEADERS = {
    "names": "gene",
    "scores": "score",
    "logfoldchanges": "log2_fold_change",
    "standard_errors": "standard_error",
    "pvals": "p_value",
    "pvals_adj": "adjusted_p_value",
}


def labels_of(adata: AnnData, column: str, argument: str) -> pd.Categorical:
    """A column of `obs` as text, in the order of its categories or else in natural order.

    Missing values stay so, and an empty label, which is how a spreadsheet holds one, becomes one.
    """
    check_choice(f"obs column for {argument}", column, adata.obs.columns)
    values = adata.obs[column]
    labels = pd.Categorical(values.mask(is_blank(values))).remove_unused_categories()
    if not isinstance(values.dtype, pd.CategoricalDtype):
        labels = labels.reorder_categories(natsorted(labels.categories))
    # Values that read alike, such as 1 and "1", are one label.
    merged, names = pd.factorize(np.array([str(name) for name in labels.categories], object))
    return pd.Categorical.from_codes(np.append(merged, -1)[labels.codes], names)


def find_label(argument: str, value: object, labels: Iterable[str]) -> str:
    """The label that the user means by `value`. A number matches however it is written, so 0 finds "0.0"."""
    labels = list(labels)
    if str(value) not in labels:
        numbers = pd.to_numeric(pd.Series([str(value), *labels]), errors="coerce").to_numpy()
        if len(equal := np.flatnonzero(numbers[1:] == numbers[0])) == 1:
            return labels[equal[0]]
    check_choice(argument, str(value), labels)
    return str(value)


def refuse_estimates(adata: AnnData, layer: str | None, use_raw: bool | None = None) -> None:
    """Refuse to test one of our own layers, or a copy of one. `use_raw` is by default as in scanpy."""
    if layer is not None and is_imputed(adata, layer):
        raise ValueError(
            f"layer={layer!r} holds estimates, which would make a test too sure. Name the measured values."
        )
    reads_raw = layer is None and adata.raw is not None and use_raw is not False
    values = adata.raw.X if reads_raw else adata.X if layer is None else adata.layers.get(layer)
    for name in layer_names(adata):
        is_filled = is_imputed(adata, name) and adata.uns[name].get("n_filled") != 0
        if is_filled and _is_copy(adata, values, adata.layers[name]):
            place = "raw" if reads_raw else "X" if layer is None else f"layer={layer!r}"
            raise ValueError(
                f"{place} holds the estimates of layers[{name!r}], which would make a test too sure. Name the measured "
                "values with layer=."
            )


def _is_copy(adata: AnnData, values: Any, estimates: Any) -> bool:
    """Only the first block is read, unless it is the same in both."""
    if values is None or values.shape != estimates.shape:
        return False
    first, second = sink_of(adata).open(values), sink_of(adata).open(estimates)
    has_fractions = False
    for part in slices(adata.n_obs, block_rows(adata.n_vars)):
        rows = np.arange(part.start, part.stop)
        block = first.take(rows).astype(np.float32)
        if (block != second.take(rows).astype(np.float32)).nnz:
            return False
        has_fractions |= bool((block.data % 1).any())
    return has_fractions  # whole counts are measured, in a subset where nothing was filled


def grouping_for_scanpy(adata: AnnData, column: str, key: str) -> tuple[str, dict[str, pd.Categorical]]:
    """The column of `obs` in which scanpy finds the table's groups, and what must be added to `obs` for that.

    scanpy looks groups up by their names, which are text. In a column of numbers it would find no cell.
    """
    if all(isinstance(name, str) for name in adata.obs[column].dropna().unique()):
        return column, {}
    return keys.of(key, keys.GROUPS), {keys.of(key, keys.GROUPS): labels_of(adata, column, "groupby")}


def ranking(
    found: Changes,
    tested: np.ndarray,
    names: pd.Index,
    is_gene: np.ndarray,
    further: Mapping[str, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """One group's columns, by falling score. `found` holds the `tested` genes, among which p-values are adjusted.

    The `further` columns hold all genes.
    """
    from scipy import stats  # slow to import

    rank, place = np.zeros(len(names)), np.where(tested, np.cumsum(tested) - 1, -1)
    rank[tested] = found.score + 1e-9 * found.change  # many genes score zero
    order = np.flatnonzero(is_gene)[np.argsort(-rank[is_gene])]
    untested = 0, 0, np.nan, 1, 1
    score, change, error, pvalue, adjusted = (
        np.append(column, last)[place[order]]
        for column, last in zip([*found, stats.false_discovery_control(found.pvalue)], untested, strict=True)
    )
    return {
        "names": np.asarray(names, object)[order],
        "scores": score.astype(np.float32),
        "logfoldchanges": (change / np.log(2)).astype(np.float32),
        "standard_errors": (error / np.log(2)).astype(np.float32),
        "pvals": pvalue,
        "pvals_adj": adjusted,
        **{name: column[order] for name, column in (further or {}).items()},
    }


def scanpy_tables(rankings: Mapping[str, Mapping[str, np.ndarray]]) -> dict[str, Any]:
    """For each column, a record array with a field for each group."""
    return {
        column: np.rec.fromarrays(
            [own[column] for own in rankings.values()], dtype=[(name, first.dtype) for name in rankings]
        )
        for column, first in next(iter(rankings.values())).items()
    }


def scanpy_shares(shares: np.ndarray, groups: list[str], names: pd.Index) -> dict[str, pd.DataFrame]:
    """From groups × 2 × genes, scanpy's two tables; or one long table, if a group's name cannot head a column."""
    genes, columns = pd.Index(names, dtype=object).rename(None), pd.Index(groups, dtype=object)
    if all(map(_can_head_a_column, groups)):
        return {key: pd.DataFrame(shares[:, side].T, genes, columns) for side, key in enumerate(["pts", "pts_rest"])}
    table = pd.MultiIndex.from_product([columns, genes]).to_frame(index=False, name=["group", "names"])
    table = table.astype("category").assign(pct_nz_group=shares[:, 0].ravel(), pct_nz_reference=shares[:, 1].ravel())
    return {"pts_table": table}


def _can_head_a_column(name: str) -> bool:
    """A file keeps a column's name as part of a path, and scanpy adds a column "names" of its own."""
    return name not in (".", "..", "_index", "names") and "/" not in name and "\\" not in name


def symbols_of(adata: AnnData, use_raw: bool, gene_symbols: str | None) -> pd.Index:
    """The names of the genes that were tested. One without a symbol keeps its identifier."""
    var = adata.raw.var if use_raw and adata.raw is not None else adata.var
    if gene_symbols is None:
        return var.index
    check_choice("var column for gene_symbols", gene_symbols, var.columns)
    return pd.Index(np.where(is_blank(var[gene_symbols]), var.index, var[gene_symbols].astype(str)))


def long_table(
    adata: AnnData, record: Mapping[str, Any], gene_symbols: str | None, further: Mapping[str, str] | None = None
) -> pd.DataFrame:
    """A row for each group and gene of a stored result. `further` names more of its tables, with their headers."""
    groups, headers = record["names"].dtype.names, {**_HEADERS, **(further or {})}
    columns = {header: np.concatenate([record[name][group] for group in groups]) for name, header in headers.items()}
    table = pd.DataFrame({"group": np.repeat(np.array(groups, object), len(record["names"]))} | columns)
    if gene_symbols is not None:
        identifiers, symbols = (symbols_of(adata, record["params"]["use_raw"], name) for name in (None, gene_symbols))
        table["gene"] = table["gene"].map(dict(zip(identifiers, symbols, strict=True))).fillna(table["gene"])
    return table
