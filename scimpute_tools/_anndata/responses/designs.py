"""The design of each comparison: its samples, their pairs, and the covariates that can be told from the condition."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ..._statistics.responses.design import Design
from .plan import Comparison, Plan
from .samples import Samples

#: Each condition needs so many samples.
MIN_SAMPLES = 2
#: Further conditions join a comparison while it has fewer samples than this, to show how much samples vary.
ENOUGH_SAMPLES = 16
#: The time of a fit grows with the cube of its columns, so a covariate with more levels takes the donors' place.
MAX_LEVELS = 60


class Layout(NamedTuple):
    """The samples of one comparison."""

    rows: np.ndarray  # their places among all samples
    is_group: np.ndarray  # per sample: on the side that is tested
    is_reference: np.ndarray  # a sample that is neither is of a further condition
    paired: np.ndarray  # the donors that are in several conditions
    unit: float  # the tested column's, in those of the condition
    design: Design | None  # None if there are too few samples
    covariates: dict[str, str]  # each that varies here: "used", "confounded" or "too many levels"


def layouts_of(plan: Plan, samples: Samples) -> list[Layout]:
    columns = {name: column.to_numpy() for name, column in samples.table.items()}
    covariates = {each.name: each.by_sample(samples.of_cells, len(samples.table)) for each in plan.covariates}
    quantities = {each.name for each in plan.covariates if each.numbers is not None}
    return [_layout(comparison, plan.values, columns, covariates, quantities) for comparison in plan.comparisons]


def _layout(
    comparison: Comparison,
    values: np.ndarray,
    samples: Mapping[str, np.ndarray],
    covariates: Mapping[str, sp.csr_matrix],
    quantities: set[str],
) -> Layout:
    rows = np.flatnonzero(np.isin(samples["stratum"], comparison.strata))
    further = _further_sides(samples["side"][rows], comparison)
    rows = rows[np.isin(samples["side"][rows], [0, comparison.side, *further])]
    side, donor = samples["side"][rows], samples["donor"][rows]
    is_group, is_reference = side == comparison.side, side == 0
    is_compared = is_group | is_reference
    level = np.searchsorted(comparison.strata, samples["stratum"][rows])
    arm = 2 * level + is_group
    within_level = 2 * donor + level
    paired = np.unique(donor[is_compared][pd.Index(within_level[is_compared]).duplicated()])
    if np.bincount(arm[is_compared], minlength=2 * len(comparison.strata)).min() < MIN_SAMPLES:
        return Layout(rows, is_group, is_reference, paired, 1, None, {})
    arm[~is_compared] = 2 + np.searchsorted(further, side[~is_compared])

    value = values[samples["condition"][rows]]
    unit = np.ptp(value)
    value = np.where(is_compared, (value - value.min()) / unit, 0)
    interaction = [level, level * value] if level.any() else []
    fixed = np.column_stack([np.ones(len(rows)), *(side == each for each in further), value, *interaction])
    # A donor's baseline differs between cell types, so where conditions are paired it is that within the level.
    block = within_level if len(paired) else donor
    used, states = [], {}
    for name, matrix in covariates.items():
        columns = _standardised(matrix[rows].toarray()) if name in quantities else _shared_levels(matrix[rows], donor)
        if _lies_in(columns, fixed[:, :-1]):
            continue
        states[name] = "used"
        if _lies_in(columns, fixed):
            states[name] = "confounded"
        elif columns.shape[1] <= MAX_LEVELS:
            used.append(columns)
        elif len(np.unique(block)) == len(rows) and np.allclose(columns, columns.round()):
            block = np.where(columns.any(axis=1), columns.argmax(axis=1), columns.shape[1] + np.arange(len(rows)))
        elif not _pairs_absorb(columns, block):
            states[name] = "too many levels"
    order = np.argsort(block, kind="stable")
    design = Design(fixed[order], [columns[order] for columns in used], block[order], arm[order])
    return Layout(rows[order], is_group[order], is_reference[order], paired, unit, design, states)


def _further_sides(side: np.ndarray, comparison: Comparison) -> list[int]:
    """The conditions that take part only for their replicates, in rising order. `side` has each sample's."""
    sizes = np.bincount(side, minlength=comparison.side + 1)
    chosen = [0, comparison.side]
    for each in np.flatnonzero(sizes >= MIN_SAMPLES).tolist() if len(comparison.strata) == 1 else []:
        if each not in chosen and sizes[chosen].sum() < ENOUGH_SAMPLES:
            chosen.append(each)
    return chosen[2:]


def _standardised(numbers: np.ndarray) -> np.ndarray:
    if np.allclose(numbers, numbers[0], rtol=1e-9, atol=0):
        return numbers[:, :0]
    return (numbers - numbers.mean()) / (2 * numbers.std())  # as wide as two levels are


def _shared_levels(shares: sp.csr_matrix, donor: np.ndarray) -> np.ndarray:
    """The levels that several donors have. That of one donor, such as its library, is part of how donors vary."""
    entries = shares.tocoo()
    levels = np.unique([entries.col, donor[entries.row]], axis=1)[0]
    columns = shares[:, np.flatnonzero(np.bincount(levels) > 1)].toarray()
    is_either = columns.shape[1] == 2 and np.allclose(columns.sum(axis=1), 1)
    return columns[:, :1] - 0.5 if is_either else columns


def _lies_in(columns: np.ndarray, basis: np.ndarray) -> bool:
    return np.allclose(basis @ (np.linalg.pinv(basis) @ columns), columns, atol=1e-6)


def _pairs_absorb(columns: np.ndarray, block: np.ndarray) -> bool:
    """Whether every sample has a partner, which is at the same levels."""
    first, places, sizes = np.unique(block, return_index=True, return_inverse=True, return_counts=True)[1:]
    return bool(sizes.min() > 1) and np.allclose(columns, columns[first[places]])
