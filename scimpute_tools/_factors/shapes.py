"""The model evaluated gene by gene: each gene's rate in all the sampled cells, over its level.

`FactorModel.rates` gives the same numbers cell by cell. Summaries of genes need them the other way round.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._engine.cells import places_in
from .._jit import kernel
from .._numerics.elementary import exp
from .._numerics.products import Csr, product, rows_of
from .._numerics.sparse import per_entry
from .effects import GroupEffects
from .genes import multiples
from .placement import Placement
from .refinement import Compartment, LocalLoadings


class _Part(NamedTuple):
    """One compartment's loadings and members."""

    loadings: LocalLoadings
    cells: np.ndarray
    design: np.ndarray  # (the membership, then the factors times the membership) × cells


@dataclass(frozen=True)
class Shapes:
    umi: bool
    loadings: np.ndarray  # genes × factors
    ceiling: np.ndarray
    factors: np.ndarray  # factors × cells
    parts: list[_Part]
    effects: Csr  # genes × the columns of `GroupEffects.table`
    affected: Csr  # those columns × cells: how much each effect counts in each cell

    @classmethod
    def of(
        cls,
        umi: bool,
        loadings: np.ndarray,
        ceiling: np.ndarray,
        compartments: Sequence[Compartment],
        effects: GroupEffects,
        placed: Placement,
    ) -> Shapes:
        parts = []
        for number, (cells, design) in placed.members.items():
            local = compartments[number].loadings
            if len(local.genes):
                parts.append(_Part(local, cells.astype(np.uint32), design[:, : len(local.weights)].T.copy()))
        affected = rows_of(_affected_cells(effects, placed))
        return cls(umi, loadings, ceiling, placed.factors.T.copy(), parts, rows_of(effects.table), affected)

    def __call__(self, genes: np.ndarray) -> np.ndarray:
        """`genes` × cells."""
        shapes = multiples(product(self.loadings[genes], self.factors), self.ceiling[genes], self.umi)
        for local, cells, design in self.parts:
            columns = places_in(local.genes, genes)
            rows = np.flatnonzero(columns >= 0)
            if len(rows):
                exponents = product(local.weights.T[columns[rows]], design)
                _multiply_by_exp(shapes, rows, cells, exponents, design[0], local.ceiling[columns[rows]])
        _multiply_by_effects(shapes, genes, self.effects, self.affected)
        return shapes


def _affected_cells(effects: GroupEffects, placed: Placement) -> sp.csr_matrix:
    memberships = placed.memberships
    everywhere = placed.group * effects.width
    cells = np.arange(len(placed))
    columns = np.r_[everywhere, per_entry(memberships, everywhere) + 1 + memberships.indices]
    weights = np.r_[np.ones(len(placed), np.float32), memberships.data]
    shape = effects.table.shape[1], len(placed)
    return sp.csr_matrix((weights, (columns, np.r_[cells, per_entry(memberships, cells)])), shape=shape)


@kernel
def _multiply_by_exp(
    shapes: np.ndarray,
    rows: np.ndarray,
    cells: np.ndarray,
    exponents: np.ndarray,
    membership: np.ndarray,
    ceiling: np.ndarray,
) -> None:
    """shapes[rows, cells] *= exp(exponents), where none counts above its row's ceiling × its cell's membership."""
    for at in range(len(rows)):
        shape = shapes[rows[at]]
        ratios = exponents[at]
        highest = ceiling[at]
        for member in range(len(ratios)):
            ratios[member] = exp(max(min(ratios[member], membership[member] * highest), np.float32(-30)))
        for member in range(len(ratios)):
            shape[cells[member]] *= ratios[member]


@kernel
def _multiply_by_effects(shapes: np.ndarray, genes: np.ndarray, effects: Csr, affected: Csr) -> None:
    values, columns, indptr = effects
    weights, cells, cell_indptr = affected
    ratio = np.empty(shapes.shape[1], np.float32)
    for row in range(len(genes)):
        start, end = indptr[genes[row]], indptr[genes[row] + 1]
        if start == end:
            continue
        for cell in range(len(ratio)):
            ratio[cell] = 1
        for entry in range(start, end):
            effect = values[entry]
            for at in range(np.uint64(cell_indptr[columns[entry]]), np.uint64(cell_indptr[columns[entry] + 1])):
                ratio[cells[at]] += effect * weights[at]
        shape = shapes[row]
        for cell in range(len(ratio)):
            shape[cell] *= max(ratio[cell], np.float32(0))
