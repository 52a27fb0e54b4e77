"""A dense layer that is not an imputation, such as probabilities or standard errors, from each group's model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells, Reader
from .call import Call


def groupwise_layer(call: Call, functions: Mapping[int, Callable[[Cells], np.ndarray]], blank: float) -> Any:
    """Each group's function gives cells × all genes. Other groups, empty cells and unselected genes get `blank`."""
    group_of = np.where(call.survey.genes_per_cell > 0, call.group_of, -1)
    block = _Block(call.reader, functions, group_of, call.selected, blank, call.dtype)
    return call.layer_from(block, call.dtype, dense=True)


@dataclass(frozen=True)
class _Block:
    reader: Reader
    functions: Mapping[int, Callable[[Cells], np.ndarray]]
    group_of: np.ndarray
    selected: np.ndarray
    blank: float
    dtype: np.dtype

    def __call__(self, given: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
        result = np.full(given.shape, self.blank, self.dtype)
        for group in self.functions.keys() & set(self.group_of[rows]):
            own = self.group_of[rows] == group
            result[own] = self.functions[group](self.reader(given[own], rows[own]))
        result[:, ~self.selected] = self.blank
        return result
