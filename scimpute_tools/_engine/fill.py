"""Applying fitted models to one block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .cells import Cells, Reader
from .merge import merge
from .model import Model


@dataclass(frozen=True)
class Filled:
    values: sp.csr_matrix | np.ndarray
    n_filled: int
    tallies: Counter[str]


@dataclass(frozen=True)
class Filler:
    """Gives the result for a block of the user's values, on their scale."""

    readers: Sequence[Reader]  # one per group
    models: Sequence[Model | None]  # one per group; None passes the group through
    group_of: np.ndarray  # per cell; -1 passes it through
    wanted: np.ndarray  # groups × genes: the columns that may change
    keep_measured: bool
    dense: bool
    dtype: np.dtype

    def __call__(self, given: sp.csr_matrix, rows: np.ndarray) -> Filled:
        given = given.astype(self.dtype, copy=False)
        group_of = self.group_of[rows]
        groups = np.unique(group_of)
        if len(groups) == 1:
            return self._fill_group(given, rows, groups[0])
        members = [np.flatnonzero(group_of == group) for group in groups]
        parts = [self._fill_group(given[own], rows[own], group) for own, group in zip(members, groups, strict=True)]
        blocks = [part.values for part in parts]
        stacked = np.vstack(blocks) if self.dense else sp.vstack(blocks, format="csr")
        tallies: Counter[str] = Counter()
        for part in parts:
            tallies.update(part.tallies)
        return Filled(stacked[np.argsort(np.concatenate(members))], sum(part.n_filled for part in parts), tallies)

    def values(self, given: sp.csr_matrix, rows: np.ndarray) -> sp.csr_matrix | np.ndarray:
        return self(given, rows).values

    def _fill_group(self, given: sp.csr_matrix, rows: np.ndarray, group: int) -> Filled:
        model = self.models[group] if group >= 0 else None
        if model is None or len(model.genes) == 0:
            return Filled(given.toarray() if self.dense else given, 0, Counter())
        cells = self.readers[group](given, rows)
        estimate = model.predict(cells)
        genes, values = model.genes, estimate.values
        if not (wanted := self.wanted[group, genes]).all():
            genes, values = genes[wanted], values.compress(wanted, axis=1)
        values = _on_input_scale(np.ascontiguousarray(values, np.float32), cells)
        result, n_filled = merge(given, values, genes, self.keep_measured, self.dense)
        return Filled(result, n_filled, Counter(estimate.tallies))


def _on_input_scale(values: np.ndarray, cells: Cells) -> np.ndarray:
    if cells.scale.recovered:
        values *= cells.unit[:, None].astype(np.float32)
    return cells.scale.apply_log(values)
