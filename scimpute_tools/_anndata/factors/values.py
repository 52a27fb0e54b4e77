"""Some genes' values from a stored model, with no layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._engine.fill import OUTPUT_SCALES, Filler, check_output_scale
from ..._engine.matrix import Matrix, read_columns
from ..._engine.memory import require_memory
from ..._factors.model import FittedModel
from ..._methods.factors import View, view_of
from ..._numerics.workers import Workers, slices
from ..._problems import check_choice
from ..arguments import gene_columns, gene_names, layer_names, open_matrix, starts_non_negative
from ..raw import raw_data
from .stored import fitted_scale, gene_tables, model_record
from .units import KnownUnits, fitted_values


@dataclass(frozen=True)
class Source:
    """The measured values that a stored model describes."""

    data: AnnData  # the object, or its `raw`
    matrix: Matrix
    reader: KnownUnits
    model: FittedModel  # over the genes of `data`
    workers: Workers


def source_of(
    adata: AnnData,
    layer: str | None,
    use_raw: bool | None,
    n_jobs: int | None,
    genes: Sequence[str] = (),
    gene_symbols: str | None = None,
    prefer_raw: bool = False,
) -> Source:
    """The stored model with its values, which are refused if it no longer describes them.

    They are by default what the model was fitted on; or `raw`, if that has since been scaled or has lost the `genes`.
    With `prefer_raw`, also if `raw` has more of the model's genes.
    """
    record, workers = model_record(adata), Workers(n_jobs)
    if layer is not None and use_raw:
        raise ValueError("Give layer or use_raw, not both.")
    if layer is None and not use_raw and (fitted := record["params"].get("layer")) in layer_names(adata):
        layer, may_fall_back = fitted, use_raw is None
    else:
        may_fall_back = layer is None and use_raw is None
    if may_fall_back and adata.raw is not None:
        values = adata.X if layer is None else adata.layers[layer]
        has_genes = pd.Index(genes).isin(gene_names(adata, gene_symbols)).all()
        has_genes &= not (prefer_raw and len(gene_tables(adata)[0]) > adata.n_vars)
        use_raw = (
            bool(record["params"].get("use_raw")) or values is None or not (has_genes and starts_non_negative(values))
        )
    data, layer = (raw_data(adata), None) if use_raw else (adata, layer)
    matrix = open_matrix(data, layer)
    model, reader = fitted_values(adata, data, layer, matrix, workers)
    return Source(data, matrix, reader, model, workers)


@dataclass(frozen=True)
class Columns:
    """A few genes of a `Source`."""

    measured: sp.csr_matrix
    var: pd.DataFrame
    reader: KnownUnits
    model: FittedModel
    source: Source

    @classmethod
    def of(cls, source: Source, genes: Sequence[str], gene_symbols: str | None) -> Columns:
        columns = gene_columns(gene_names(source.data, gene_symbols), genes)
        require_memory(12 * source.data.n_obs * len(columns), f"{len(columns):,} genes", "Ask for fewer at a time.")
        measured = read_columns(source.matrix, columns, source.workers)
        if not np.isfinite(measured.data).all():
            raise ValueError("The measured values of these genes hold NaN or infinity. Replace or remove such values.")
        reader = replace(source.reader, is_expression=source.reader.is_expression[columns])
        var = source.data.var.iloc[columns].drop(columns=gene_symbols or []).set_axis(pd.Index(genes, dtype=object))
        return cls(measured, var, reader, source.model.with_genes(columns), source)

    def estimated(
        self, denoise: bool | None, output_scale: str, keep_ambient: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Cells × genes, and each gene's status. With `denoise` None, the measured values on that scale."""
        check_choice("output_scale", output_scale, OUTPUT_SCALES)
        check_output_scale(output_scale, fitted_scale(model_record(self.source.data)))
        usable, wanted = self.model.usable, self.reader.is_expression
        fit = view_of(self.model, wanted, View(bool(denoise), keep_ambient, keep_off=not denoise))
        one_group, dtype = np.zeros(len(usable), np.int32), self.measured.dtype
        model = None if denoise is None else fit.model
        filler = Filler([self.reader], [model], one_group, usable, wanted[None], not denoise, True, dtype, output_scale)
        rows = np.arange(len(one_group))

        def fill(part: slice) -> np.ndarray:
            return filler(self.measured[part], rows[part]).values

        return np.vstack(self.source.workers.map(fill, slices(len(rows), 1 + 2**18 // len(wanted)))), fit.status


def gene_list(genes: str | Sequence[str]) -> list[str]:
    names = list(dict.fromkeys([genes] if isinstance(genes, str) else genes))
    if not names:
        raise ValueError("Name at least one gene.")
    return names
