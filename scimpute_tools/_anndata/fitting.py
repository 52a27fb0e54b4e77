"""Fitting each `batch_key` group, and storing what the groups found."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells, Reader
from .._engine.dataset import Dataset
from .._engine.layer import Filled
from .._engine.matrix import Result
from .._numerics.workers import serial_libraries
from .._problems import Declined, listing, warn
from . import keys
from .output import Output
from .prepared import Input

MIN_CELLS = 3
MIN_GENES = 2
#: By group: from its cells to an array with a row for each.
Readouts = Mapping[int, Callable[[Cells], np.ndarray]]


def fit_groups(data: Input, method: Callable[[Dataset], Callable[[Dataset], Result]]) -> list[Result | Declined]:
    """`method` gets all groups together, and returns the function for each. Either may decline."""
    with serial_libraries():
        shared = {id(joint): _attempt(method, joint) for joint in data.protocols}
        return [_attempt(shared[id(dataset.joint)], dataset) for dataset in data.datasets()]


def without_declined(data: Input, name: str, results: list[Result | Declined]) -> dict[int, Result]:
    """The results by group. The user is warned of the groups that have none."""
    declined = {group: why for group, why in zip(data.group_names, results, strict=True) if isinstance(why, Declined)}
    if declined:
        which = f"{listing(declined)} of obs[{data.options.batch_key!r}]" if data.is_grouped else "the data"
        first = next(iter(declined.values()))
        warn(f"{name} passed {which} through unchanged: {first}")
    return {group: result for group, result in enumerate(results) if not isinstance(result, Declined)}


def fit_each(data: Input, name: str, function: Callable[[Dataset], Result]) -> dict[int, Result]:
    """By group, for a function whose groups share nothing."""
    return without_declined(data, name, fit_groups(data, lambda joint: function))


def per_group(data: Input, chosen: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
    """What each group chose, for `uns`. Groups go by number, since their names may not be valid keys."""
    if not data.is_grouped:
        return dict(chosen.get(0, {}))
    return {"groups": data.group_names, "by_group": {str(group): entry for group, entry in chosen.items()}}


def combine(data: Input, key: str, found: Mapping[int, Mapping[str, Any]]) -> dict[str, Any]:
    """The groups' `var` or `varp` entries under their keys. Of several groups, each has its number in the key."""
    several = len(data.group_names) > 1
    return {
        keys.of(key, f"{name}_{group}" if several else name): value
        for group, entries in found.items()
        for name, value in entries.items()
    }


def _attempt(function: Callable[[Dataset], Result] | Declined, dataset: Dataset) -> Result | Declined:
    try:
        dataset.require(MIN_CELLS, MIN_GENES)
        return function if isinstance(function, Declined) else function(dataset)
    except Declined as declined:
        return declined.with_traceback(None)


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
    groups, unselected = Groupwise.of(data, functions), ~data.selected

    def fill(given: sp.csr_matrix, rows: np.ndarray) -> Filled:
        result = groups.fill(np.full(given.shape, blank, dtype), given, rows)
        result[:, unselected] = blank
        return Filled(result)

    return output.write(name, data, fill, dtype, dense=True).values
