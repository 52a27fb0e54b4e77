"""Whether the values at hand are those that a stored model was fitted on, and how to get their counts back.

There is one rule. Undoing a logarithm and a factor for each cell must give back what the model recorded of its counts:
its witnesses, its cells' totals, and whether they were whole. A few cells show which logarithm and which factors do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._engine.cells import Cells
from ..._engine.matrix import Matrix
from ..._engine.scales.scale import Scale, as_counts
from ..._factors.model import FittedModel
from ..._numerics.sparse import keep_columns, per_entry, row_minima, row_sums, with_data
from ..._numerics.workers import Workers
from .. import keys
from ..arguments import places_by_name
from ..features import expression_columns
from .checksums import Checksums
from .fingerprint import ROUNDING, Witnesses
from .stored import fitted_scale, gene_tables, load_model, model_record

#: The counts of fewer genes may well have a common divisor, so that a cell's values do not show what one is worth.
MIN_DETECTED = 6
#: With so many genes in a typical cell, that unit is believed even where nothing recorded can confirm it.
MANY_DETECTED = 30

_CHANGED = (
    "The values no longer match the stored factor model. They may be normalised and logged, but not thinned, "
    "corrected, imputed, or reordered without obs and var, and a subset of the genes must keep whole counts "
    "recognisable. Name the original values with layer= or use_raw=, or run tl.fit_factors again."
)

#: What one count is worth in each cell: known for all of them, or else found from some cells' unlogged values and rows.
Units: TypeAlias = np.ndarray | Callable[[sp.csr_matrix, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class KnownUnits:
    """Reads any subset of the genes, since it knows each cell's depth and what one of its counts is worth."""

    scale: Scale
    is_expression: np.ndarray
    unit: np.ndarray
    depth: np.ndarray
    whole: bool

    def __call__(self, given: sp.csr_matrix, rows: np.ndarray) -> Cells:
        linear = self.scale.unlog(keep_columns(given, self.is_expression))
        counts = _divided(linear, self.unit[rows], self.whole)
        return Cells(counts, self.unit[rows], self.depth[rows], rows, self.scale)


def _divided(linear: sp.csr_matrix, unit: np.ndarray, whole: bool) -> sp.csr_matrix:
    counts = linear.data if (unit == 1).all() else linear.data / per_entry(linear, unit)
    counts = np.maximum(counts.round(), 1) if whole else counts
    return with_data(linear, counts.astype(np.float32, copy=False))


def gene_places(adata: AnnData, data: AnnData) -> np.ndarray:
    """For each gene of `data`, which is `adata` or its `raw`: its place in `gene_tables`, or -1.

    Genes go by their numbers in the fit, which outlast a change of names. Those that have none go by name.
    """
    table, var = gene_tables(adata)[0], data.var
    is_own = keys.FACTOR_MODEL in var and var[keys.FACTOR_MODEL].isin([model_record(adata)["model"]]).all()
    if not is_own:
        return places_by_name(var.index, table.index)
    if len(var) == len(table) and data is adata:
        return np.arange(len(var))
    # Before format 4 genes had no numbers, and their parameters tell them apart instead.
    names = [keys.FACTOR_NUMBER] if keys.FACTOR_NUMBER in table else list(table.filter(regex=f"^{keys.FACTORS}_"))
    if not set(names) <= set(var):
        return places_by_name(var.index, table.index)
    ours, theirs = (_row_keys(each[names].select_dtypes("number")) for each in (var, table))
    return places_by_name(ours, theirs)


def _row_keys(table: pd.DataFrame) -> pd.Index:
    return pd.Index(pd.util.hash_pandas_object(table.astype(np.float64), index=False))


def fitted_values(
    adata: AnnData, data: AnnData, layer: str | None, matrix: Matrix, workers: Workers
) -> tuple[FittedModel, KnownUnits]:
    """The stored model over the genes of `data`, and the reader that gives its counts back; or else a ValueError.

    `data` is `adata` or its `raw`, and `matrix` is this `layer` of it.
    """
    record, result = model_record(adata), None if layer is None else adata.uns.get(layer)
    if isinstance(result, Mapping) and "n_filled" in result and layer != record["params"].get("layer"):
        raise ValueError(_CHANGED)
    places = gene_places(adata, data)
    model = load_model(adata, places)
    counts, is_expression = _RecordedCounts.of(adata, model, places), expression_columns(data)
    probe = keep_columns(matrix.take(counts.marks.rows), is_expression)
    if not ((probe.data > 0) & np.isfinite(probe.data)).all():
        raise ValueError(f"{_CHANGED} Some are negative or not finite, as after scaling.")
    for scale in counts.scales(adata.uns.get("log1p")):
        linear = scale.unlog(probe)
        for step, units in counts.steps(scale, linear):
            if counts.are_given_by(linear, step, units):
                unit = _of_all_cells(units, step, is_expression, matrix, workers)
                return model, KnownUnits(step, is_expression, unit, counts.depth, counts.whole)
    raise ValueError(_CHANGED)


def _of_all_cells(
    units: Units, scale: Scale, is_expression: np.ndarray, matrix: Matrix, workers: Workers
) -> np.ndarray:
    if not callable(units):
        return units

    def of_block(given: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
        return units(scale.unlog(keep_columns(given, is_expression)), rows)

    return np.concatenate(list(matrix.map(of_block, np.arange(matrix.shape[0]), workers, "Reading")))


@dataclass(frozen=True)
class _RecordedCounts:
    """What a model knows of the counts of these cells and genes."""

    record: Mapping[str, Any]
    model: FittedModel
    marks: Witnesses | Checksums
    depth: np.ndarray  # per cell
    fitted_unit: np.ndarray | None  # per cell, if the fitted values had size factors
    has_all_genes: bool

    @classmethod
    def of(cls, adata: AnnData, model: FittedModel, places: np.ndarray) -> _RecordedCounts:
        record, obs, var = model_record(adata), adata.obs, gene_tables(adata)[0]
        marks: Witnesses | Checksums
        if keys.FACTOR_NUMBER in obs and keys.FACTOR_NUMBER in var:
            numbers = np.where(places >= 0, var[keys.FACTOR_NUMBER].to_numpy()[places], -1)
            marks = Witnesses.of(record, obs, numbers, model)
        else:
            marks = Checksums.of(record, obs, var, places, model)
        return cls(
            record=record,
            model=model,
            marks=marks,
            depth=np.maximum(model.known.size / model.size_factor, 1e-9),
            fitted_unit=obs[keys.FACTOR_UNIT].to_numpy(np.float64) if keys.FACTOR_UNIT in obs else None,
            has_all_genes=len(places) == len(np.unique(places[places >= 0])) == record["n_genes"],
        )

    @property
    def whole(self) -> bool:
        return bool(self.record["whole_counts"])

    @property
    def has_totals(self) -> bool:
        """Whether the cells' depths are the sums of their counts of these genes."""
        return self.has_all_genes and not self.model.common_size

    def scales(self, note: Mapping[str, Any] | None) -> list[Scale]:
        """Those that the values may have now, the likeliest first. `note` is scanpy's of a logarithm."""
        fitted = replace(fitted_scale(self.record), recovered=False)
        scales = [fitted] if fitted.kind == "log" or (note is not None) == self.record["log1p_noted"] else []
        if self.whole or self.has_all_genes or self.marks.show_units:  # otherwise nothing could prove a step
            bases = [(note or {}).get("base") or np.e, np.e, 2.0, 10.0]
            scales += [*(Scale("log", fitted.umi, base) for base in bases), fitted, Scale("linear", fitted.umi)]
        return list(dict.fromkeys(scales))

    def steps(self, scale: Scale, linear: sp.csr_matrix) -> Iterator[tuple[Scale, Units]]:
        """The units that the cells may have on this scale, the cheapest first. `linear` has the marks' rows."""
        fitted = fitted_scale(self.record)
        normalised = replace(scale, kind="log" if scale.kind == "log" else "linear", recovered=True)
        if self.whole or self.marks.show_units or not fitted.recovered:
            yield scale, np.ones(len(self.depth))
        if self.model.common_size or not linear.nnz:
            return
        if self.fitted_unit is not None:
            yield normalised, self.fitted_unit
        for total in filter(None, self._totals(linear)):
            yield normalised, total / self.depth
        if self.has_totals:
            yield normalised, partial(_units_by_totals, self.depth)
        if not (self.marks.show_units or np.median(np.diff(linear.indptr)) >= MANY_DETECTED):
            return
        expected = self.model.known.size * self.model.genes.share.sum()
        if self.whole or (fitted.recovered and fitted.umi):
            by_lattice = _UnitsByValues(partial(_lattice_units, fitted.umi), expected)
            yield replace(normalised, estimated=not self.whole), by_lattice
        elif fitted.umi:
            yield normalised, _UnitsByValues(_lowest_frequent, expected)

    def _totals(self, linear: sp.csr_matrix) -> Iterator[float]:
        """To which all cells may have been normalised, while they had all their genes."""
        depth = self.depth[self.marks.rows]
        if self.marks.show_units:
            yield self.marks.normalised_to(linear, depth)
            return
        if self.has_totals:
            yield float(np.median(row_sums(linear)))
        yield self.record["normalised_to"]
        if self.whole:  # a cell's smallest value is mostly one count
            filled = np.diff(linear.indptr) > 0
            yield from np.quantile(row_minima(linear[filled]) * depth[filled], [0.2, 0], method="lower")
            yield from (1e4, 1e6)

    def are_given_by(self, linear: sp.csr_matrix, scale: Scale, units: Units) -> bool:
        """The rule, for the unlogged values of the marks' rows."""
        rows = self.marks.rows
        unit = units(linear, rows) if callable(units) else units[rows]
        is_sure = self.model.known.size[rows] > 0  # empty barcodes have no recorded total
        if isinstance(units, _UnitsByValues):
            is_sure &= np.diff(linear.indptr) >= MIN_DETECTED
            if is_sure.mean() < 0.5:
                return False
        elif self.whole and not _are_nearly_whole(_divided(linear, unit, whole=False).data):
            return False
        cells = Cells(_divided(linear, unit, self.whole), unit, self.depth[rows], rows, scale)
        return self.marks.agree(cells, is_sure) and self._totals_agree(cells, is_sure)

    def _totals_agree(self, cells: Cells, is_sure: np.ndarray) -> bool:
        if self.model.common_size:
            return True
        share = (row_sums(cells.counts) / cells.depth)[is_sure]
        error = 0.9 if self.record.get("counts_estimated") else ROUNDING
        # Counts that were recovered may have been normalised with more genes than the model saw.
        was_complete = not self.record["counts_recovered"] or np.count_nonzero(abs(share - 1) < 1e-4) > len(share) / 3
        least = 1 - error if self.has_totals and was_complete else 0
        return bool(((least <= share) & (share < 1 + error)).all())


def _are_nearly_whole(counts: np.ndarray) -> bool:
    """Format 3 also called counts whole that had a few fractions."""
    is_off = abs(counts - np.maximum(counts.round(), 1)) > ROUNDING * counts
    return bool(np.count_nonzero(is_off) <= 0.05 * len(counts))


def _units_by_totals(depth: np.ndarray, linear: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
    totals = row_sums(linear)
    return np.where(totals > 0, totals / depth[rows], 1)


@dataclass(frozen=True)
class _UnitsByValues:
    """The unit that a cell's own values show. Of a few genes, the fraction of it that best fits the cell's total."""

    find: Callable[[sp.csr_matrix], np.ndarray]
    expected_totals: np.ndarray  # per cell, of the genes that are left

    def __call__(self, linear: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
        unit = self.find(linear)
        totals = np.maximum(row_sums(linear) / unit, 1)
        divisor = np.maximum(np.round(self.expected_totals[rows] / totals), 1)
        return np.where(np.diff(linear.indptr) < MIN_DETECTED, unit / divisor, unit)


def _lattice_units(umi: bool, linear: sp.csr_matrix) -> np.ndarray:
    return as_counts(linear, Scale("linear", umi, recovered=True))[1]


def _lowest_frequent(linear: sp.csr_matrix) -> np.ndarray:
    """Where a few UMI counts are fractions, one molecule is still the lowest value that a cell has often."""
    unit = np.ones(linear.shape[0])
    for cell in np.flatnonzero(np.diff(linear.indptr)):
        values, times = np.unique(linear.data[linear.indptr[cell] : linear.indptr[cell + 1]], return_counts=True)
        unit[cell] = values[np.argmax(times >= times.max() / 4)]
    return unit
