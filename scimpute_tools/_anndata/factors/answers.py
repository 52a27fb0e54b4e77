"""Markers, from the model of an AnnData."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from anndata import AnnData

from ..._engine.memory import require_memory
from ..._factors.model import FittedModel
from ..._factors.placement import Placement
from ..._factors.sample import exposure_of
from ..._numerics.sparse import membership, scale_rows
from ..._numerics.workers import Workers, serial_libraries, slices, spaced
from ..._problems import listing, warn
from ..._statistics import markers
from ..._statistics.changes import Sums
from ..._statistics.sides import Strata, Totals, side_weights
from ..arguments import check_measured
from ..batches import BatchKey, as_key
from ..rankings import find_label, labels_of, ranking, scanpy_shares, scanpy_tables
from .blocking import MIN_GROUP, Blocks, Samples
from .stored import model_record
from .units import KnownUnits
from .values import Source

#: The model is evaluated in about so many cells, which are shared among the strata, and in at least so many of each.
PREDICTED_CELLS, PREDICTED_IN_STRATUM = 20_000, 20


class Comparisons:
    """The groups to test, and each cell's label: its group's place among them, or one beyond for the other cells."""

    def __init__(self, adata: AnnData, groupby: str, groups: Any, reference: str, batch_key: BatchKey) -> None:
        labels = labels_of(adata, groupby, "groupby")
        names = list(labels.categories)
        self.reference = find_label("reference", reference, dict.fromkeys(["rest", *names]))
        if len(names) < 2 and (labels.codes >= 0).all():
            raise ValueError(f"obs[{groupby!r}] has one group only, so there is nothing to compare it with.")
        self.were_named = not (groups is None or (isinstance(groups, str) and groups == "all"))
        if self.were_named:
            given = groups if pd.api.types.is_list_like(groups) else [groups]
            names = [find_label("group", name, names) for name in given]
        self.against_rest = self.reference == "rest"
        self.groups = [name for name in dict.fromkeys(names) if self.against_rest or name != self.reference]
        if not self.groups:
            raise ValueError("groups must name a group other than the reference.")
        codes = labels.set_categories(self.groups).codes.astype(np.int64)
        self.label = np.where(codes >= 0, codes, len(self.groups))
        self.takes_part = (codes >= 0) | (self.against_rest or labels == self.reference)
        self.samples = Samples.of(adata.obs, groupby, batch_key)

    def strata(self, rows: np.ndarray) -> Strata:
        n_samples = self.samples.of_cell.max() + 1
        return Strata.of(self.label[rows], self.samples.of_cell[rows], len(self.groups), n_samples, self.against_rest)

    def comparable(self, n_cells: np.ndarray) -> dict[int, Blocks]:
        """The groups that can be compared, and within what. `n_cells` is 2 × groups × samples."""
        blocks = {group: self.samples.blocks_for(n_cells[:, group]) for group in range(len(self.groups))}
        found = {group: within for group, within in blocks.items() if within is not None}
        if left_out := [name for group, name in enumerate(self.groups) if group not in found]:
            columns = self.samples.named
            where = f" in the same batches of obs[{as_key(columns)!r}]" if columns else ""
            message = f"{listing(left_out)} cannot be compared: it takes {MIN_GROUP} cells on either side{where}."
            if self.were_named or not found:
                raise ValueError(message)
            warn(message)
        return found


def find_markers(source: Source, comparisons: Comparisons) -> dict[str, Any]:
    """scanpy's tables, each with a field or a column for each group; and under "study" which samples were used."""
    model, names = source.model, source.data.var_names
    # A fit leaves near-empty barcodes unexplained. A reference also leaves new types so, which do count.
    is_cell = model.known.size > 0 if "reference" in model_record(source.data)["params"] else model.usable
    rows = np.flatnonzero(is_cell & comparisons.takes_part)
    strata = comparisons.strata(rows)
    comparable = comparisons.comparable(strata.by_side(np.ones(len(rows))))
    groups = [comparisons.groups[group] for group in comparable]
    with serial_libraries():
        signal = model.genes.share * model.genes.prior_variance
        whitened, leverage = markers.whitened_factors(model.known.factors, model.known.size, signal)
        totals = _totals(source, rows, strata, comparable, whitened[rows])

        def of_group(group: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
            sides = totals[group]
            found = markers.compare(sides, model.genes.dispersion, leverage, model.umi)
            return ranking(*found, names, source.reader.is_expression), sides.detected

        rankings, shares = zip(*source.workers.map(of_group, list(comparable), "Markers"), strict=True)
    tables = scanpy_tables(dict(zip(groups, rankings, strict=True)))
    study = comparisons.samples.reported(dict(zip(groups, comparable.values(), strict=True)))
    return tables | scanpy_shares(np.array(shares), groups, names) | {"study": study}


def _totals(
    source: Source, rows: np.ndarray, strata: Strata, comparable: dict[int, Blocks], whitened: np.ndarray
) -> Totals:
    model, n_genes = source.model, source.data.n_vars
    exposure = exposure_of(model.known.size[rows], model.umi).astype(np.float64)
    by_side = strata.by_side(exposure)
    n_sums = 2 * strata.n_groups + strata.n_samples
    require_memory(40 * n_genes * n_sums, "So many groups and samples", "Name fewer groups, or a coarser batch_key.")
    weights = np.zeros_like(by_side)
    for group, blocks in comparable.items():
        weights[:, group] = side_weights(by_side[:, group], blocks.of_sample)
    of_row = np.zeros(source.data.n_obs, np.int64)
    of_row[rows] = strata.of_cell
    of_block = partial(_block_sums, source.reader, model.known.size, model.umi, of_row)
    totals = Totals(strata, weights, exposure, n_genes)
    totals.add_measured(source.matrix.map(of_block, rows, source.workers, "Reading"))
    totals.add_factors(whitened)
    if model.umi and len(genes := np.flatnonzero(model.genes.evidence)):
        # The samples' own effects were read off these same counts, so they predict nothing.
        common = model.with_genes(genes).pooled()
        totals.add_expected(genes, _expected_totals(common, model.known[rows], strata.of_cell, source.workers))
    return totals


def _expected_totals(
    model: FittedModel, cells: Placement, stratum: np.ndarray, workers: Workers
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some strata at a time, and parts of their totals. A large stratum's total is scaled up from some of its cells."""
    by_stratum = np.split(np.argsort(stratum, kind="stable"), np.cumsum(np.bincount(stratum))[:-1])
    most = max(PREDICTED_CELLS // len(by_stratum), PREDICTED_IN_STRATUM)
    chosen = np.concatenate([spaced(rows, most) for rows in by_stratum])
    scale = np.bincount(stratum, cells.size) / np.bincount(stratum[chosen], cells.size[chosen])

    def of_block(part: slice) -> tuple[np.ndarray, np.ndarray]:
        rows = np.sort(chosen[part])
        strata, local = np.unique(stratum[rows], return_inverse=True)
        return strata, (membership(local) @ model.expected(cells[rows])) * scale[strata, None]

    return workers.stream(of_block, slices(len(chosen), 256), "Predicting")


def _block_sums(
    reader: KnownUnits, size: np.ndarray, umi: bool, stratum: np.ndarray, given: sp.csr_matrix, rows: np.ndarray
) -> Sums:
    check_measured(given)
    counts = reader(given, rows).counts
    values = counts if umi else scale_rows(counts, 1e4 / size[rows]).log1p()
    return Sums.of(values, stratum[rows], exposure_of(size[rows], umi))
