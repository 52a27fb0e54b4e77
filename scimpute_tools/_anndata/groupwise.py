"""Output that is not an imputation, such as probabilities or standard errors, from each group's model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells, Reader
from .._engine.layer import Filled
from .output import Output
from .prepared import Input

#: By group: from its cells to an array with a row for each.
Readouts = Mapping[int, Callable[[Cells], np.ndarray]]


@dataclass(frozen=True)
class Groupwise:
    """Applies each group's function to that group's cells in a block of the user's values."""

    readers: Sequence[Reader]
    functions: Readouts
    group_of: np.ndarray  # -1 for empty cells

    @classmethod
    def of(cls, data: Input, functions: Readouts) -> Groupwise:
        return cls(data.readers, functions, np.where(data.usable, data.group_of, -1))

    def fill(self, out: np.ndarray, given: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
        """Empty cells, and groups without a function, keep what `out` holds."""
        for group in self.functions.keys() & set(self.group_of[rows].tolist()):
            own = self.group_of[rows] == group
            out[own] = self.functions[group](self.readers[group](given[own], rows[own]))
        return out


def groupwise_layer(data: Input, output: Output, name: str, functions: Readouts, blank: float, dtype: np.dtype) -> Any:
    """Each function gives cells × all genes. Other groups, empty cells and unselected genes get `blank`."""
    block = partial(_dense_block, Groupwise.of(data, functions), data.selected, blank, dtype)
    return output.write(name, data, block, dtype, dense=True).values


def _dense_block(
    groups: Groupwise, selected: np.ndarray, blank: float, dtype: np.dtype, given: sp.csr_matrix, rows: np.ndarray
) -> Filled:
    result = groups.fill(np.full(given.shape, blank, dtype), given, rows)
    result[:, ~selected] = blank
    return Filled(result)
