"""The values that a plot of genes shows: the measured ones and each result, on one logarithmic scale."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from .._anndata import keys
from .._anndata.arguments import (
    check_adata,
    gene_columns,
    gene_names,
    is_imputed,
    layer_names,
    open_matrix,
    starts_non_negative,
)
from .._anndata.options import Options
from .._anndata.output import record_in
from .._anndata.prepared import prepare
from .._anndata.raw import raw_data
from .._engine.cells import Reader
from .._engine.fill import LOG1P_TOTAL
from .._engine.matrix import read_columns
from .._engine.scales.scale import Scale
from .._problems import check_choice
from ..get._values import columns_of

UNIT = "log(1 + counts per 10,000)"
_VIEWS = {"imputed": False, "denoised": True}


def shown_values(
    adata: AnnData,
    genes: Sequence[str],
    results: Sequence[str],
    layer: str | None,
    use_raw: bool | None,
    scale: str,
    gene_symbols: str | None,
    per_depth: bool = False,
    keep_ambient: bool = False,
) -> tuple[np.ndarray, str]:
    """Results × cells × genes, the measured first, and what the values are. `per_depth` always gives UNIT."""
    check_adata(adata)
    layers = layer_names(adata)
    has_genes = set(genes) <= set(gene_names(adata, gene_symbols))
    has_model = keys.FACTORS in adata.uns
    # A layer stands in for the model only if it treats ambient RNA as this plot is to.
    keeps = {name: record_in(adata, name).get("params", {}).get("keep_ambient", keep_ambient) for name in _VIEWS}
    fitting = [name for name in layers if has_genes and keeps.get(name, keep_ambient) == keep_ambient]
    from_model = [name for name in results if has_model and name in _VIEWS and name not in fitting]
    for name in results:
        if name in _VIEWS and name not in [*layers, *from_model]:
            raise ValueError(f"There is no layer {name!r}, and no model to take it from. Run tl.fit_factors first.")
        check_choice("key", name, [*layers, *from_model])
    shown = {}
    distinct = list(dict.fromkeys(genes))
    if from_model:
        columns = columns_of(adata, distinct, layer, use_raw, gene_symbols, None)
        shown = {name: columns.estimated(_VIEWS.get(name), "log1p", keep_ambient)[0] for name in ["", *from_model]}
    unit = UNIT
    stored = [name for name in results if name not in from_model]
    if stored or not from_model:
        from_layers, unit = _from_layers(
            adata, distinct, stored, layer, use_raw, scale, gene_symbols, per_depth or bool(from_model)
        )
        shown = from_layers | shown
    return np.array([shown[name] for name in ["", *results]])[..., [distinct.index(gene) for gene in genes]], unit


def _from_layers(
    adata: AnnData,
    genes: list[str],
    results: list[str],
    layer: str | None,
    use_raw: bool | None,
    scale: str,
    gene_symbols: str | None,
    per_depth: bool,
) -> tuple[dict[str, np.ndarray], str]:
    records = {name: adata.uns.get(name, {}) for name in results}
    first: dict = next(iter(records.values()), {})
    params = first.get("params", {})
    if layer is not None and is_imputed(adata, layer) and layer != params.get("layer"):
        raise ValueError(f"layer={layer!r} is a result, not what was measured. Name the method's input.")
    if use_raw is None and layer is None:
        layer = params.get("layer")
        measured = adata.X if layer is None else adata.layers.get(layer)
        is_scaled = measured is not None and not starts_non_negative(measured)
        use_raw = bool(params.get("use_raw")) or (adata.raw is not None and is_scaled)
    data, layer = (raw_data(adata), None) if use_raw else (adata, layer)
    stated = params.get("scale", scale) if scale == "auto" else scale
    batch_key = params.get("batch_key") if "umi_by_group" in first else None  # UMIs joined to reads
    given = prepare(data, Options(layer, scale=stated, batch_key=batch_key, umi=params.get("umi"))).joined()
    measured, columns = (gene_columns(gene_names(part, gene_symbols), genes) for part in (data, adata))
    layers = {name: read_columns(open_matrix(adata, name), columns, given.workers).toarray() for name in results}
    shown = {name: np.zeros((adata.n_obs, len(genes))) for name in ["", *results]}
    per_depth |= given.is_grouped or given.scale.kind == "counts"
    for kind, reader in enumerate(given.readers):
        rows = np.flatnonzero(given.group_of == kind)
        read_as = reader.scale
        table = np.vstack(
            list(given.matrix.map(partial(_columns_and_totals, reader, measured), rows, given.workers, ""))
        )
        unit = table[:, -2:-1]
        depth = table[:, -1:].clip(1e-9)
        counts = {"": table[:, :-2]}
        for name, record in records.items():
            described = {**record, "scale": read_as.kind} if given.is_grouped else record
            counts[name] = _as_counts(name, layers[name][rows], described, read_as, unit, depth)
        for name, values in counts.items():
            values = values * (LOG1P_TOTAL / depth if per_depth else unit)
            shown[name][rows] = (
                read_as.apply_log(values) if read_as.kind == "log" and not per_depth else np.log1p(values)
            )
    return shown, UNIT if per_depth else "log expression" if given.scale.kind == "log" else "log(1 + value)"


def _as_counts(
    name: str, values: np.ndarray, record: Mapping[str, Any], scale: Scale, unit: np.ndarray, depth: np.ndarray
) -> np.ndarray:
    """A result in the units of the measured counts."""
    output_scale, kind = record.get("params", {}).get("output_scale", "input"), record.get("scale", scale.kind)
    if output_scale == "log1p":
        return np.expm1(values) * depth / LOG1P_TOTAL
    if (output_scale == "counts" or kind == "counts") and (scale.kind == "counts" or scale.recovered):
        return values
    if kind != scale.kind and output_scale == "input":
        raise ValueError(
            f"{name!r} is on the scale {kind!r}, and the measured values on {scale.kind!r}. Impute again, or pass "
            "layer= if a layer still holds the values that the method was given."
        )
    return values if output_scale == "counts" else scale.undo_log(values) / unit


def _columns_and_totals(reader: Reader, columns: np.ndarray, block: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
    cells = reader(block, rows)
    counts = cells.counts[:, columns].toarray()
    others = ~reader.is_expression[columns]  # antibodies and the like are shown as if they were genes
    counts[:, others] = reader.scale.unlog(block[:, columns[others]]).toarray() / cells.unit[:, None]
    return np.c_[counts, cells.unit, cells.depth]
