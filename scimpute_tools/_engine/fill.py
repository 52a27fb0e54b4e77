"""Applying fitted models to one block."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from .._numerics.sparse import per_entry, with_data
from .cells import Cells
from .layer import Filled
from .merge import merge
from .model import Model
from .scales.scale import Scale

OUTPUT_SCALES = ("input", "counts", "log1p")
#: The total of a cell under the logarithm of "log1p".
LOG1P_TOTAL = 1e4


class Reads(Protocol):
    """Turns a block of the user's values into `Cells`."""

    @property
    def scale(self) -> Scale: ...

    @property
    def is_expression(self) -> np.ndarray: ...

    def __call__(self, given: sp.csr_matrix, rows: np.ndarray) -> Cells: ...


@dataclass(frozen=True)
class Filler:
    """Gives the result for a block of the user's values."""

    readers: Sequence[Reads]  # one per group
    models: Sequence[Model | None]  # likewise; None passes the group through
    group_of: np.ndarray  # per cell
    usable: np.ndarray  # per cell; the others pass through
    wanted: np.ndarray  # groups × genes: the columns that may change
    keep_measured: bool
    dense: bool
    dtype: np.dtype
    output_scale: str = "input"

    def __call__(self, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
        given = given.astype(self.dtype, copy=False)
        kind_of = 2 * self.group_of[rows] + self.usable[rows]
        kinds = np.unique(kind_of)
        if len(kinds) == 1:
            return self._fill_alike(given, rows)
        members = [np.flatnonzero(kind_of == kind) for kind in kinds]
        parts = [self._fill_alike(given[own], rows[own]) for own in members]
        blocks = [part.values for part in parts]
        stacked = np.vstack(blocks) if self.dense else sp.vstack(blocks, format="csr")
        tallies: Counter[str] = Counter()
        for part in parts:
            tallies.update(part.tallies)
        return Filled(stacked[np.argsort(np.concatenate(members))], tallies)

    def _fill_alike(self, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
        group = self.group_of[rows[0]]
        model, reader = self.models[group], self.readers[group]
        if model is None or len(model.genes) == 0 or not self.usable[rows[0]]:
            if self.output_scale != "input":
                cells = reader(given, rows)
                given = self._converted(given, cells, cells.depth, reader.is_expression)
            return Filled(given.toarray() if self.dense else given)
        cells = reader(given, rows)
        estimate = model.predict(cells)
        genes, values = model.genes, estimate.values
        if not (wanted := self.wanted[group, genes]).all():
            genes, values = genes[wanted], values.compress(wanted, axis=1)
        values = np.ascontiguousarray(values, np.float32)
        depth = cells.depth if estimate.depth is None else estimate.depth
        if self.output_scale == "input":
            if cells.scale.recovered:
                values *= cells.unit[:, None].astype(np.float32)
            cells.scale.apply_log(values)
        else:
            given = self._converted(given, cells, depth, reader.is_expression)
            if self.output_scale == "log1p":
                values *= (LOG1P_TOTAL / depth)[:, None].astype(np.float32)
                np.log1p(np.maximum(values, 0, out=values), out=values)
        result, n_filled = merge(given, values, genes, self.keep_measured, self.dense)
        return Filled(result, {**estimate.tallies, "n_filled": n_filled})

    def _converted(self, given: sp.csr_matrix, cells: Cells, depth: np.ndarray, is_gene: np.ndarray) -> sp.csr_matrix:
        """The measured values on the output's scale. Features other than genes stay as they are."""
        counts, data = cells.counts.data, given.data.copy()
        if self.output_scale == "log1p":
            counts = np.log1p(counts * (LOG1P_TOTAL / per_entry(cells.counts, depth)))
        data[is_gene[given.indices]] = counts
        return with_data(given, data)


def check_output_scale(output_scale: str, scale: Scale) -> None:
    if output_scale == "counts" and not (scale.kind == "counts" or scale.recovered or scale.umi):
        raise ValueError(
            "output_scale='counts', but no counts can be recovered from these values, as from TPM. "
            "Use output_scale='input' or 'log1p'."
        )
