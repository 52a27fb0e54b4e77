"""What each group of cells, such as a donor or a condition, adds to the model that all groups share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.products import rows_of
from .._numerics.sparse import take_rows
from .placement import Placement


@dataclass(frozen=True)
class GroupEffects:
    """A group's rate over the common one is 1 + its effect everywhere + memberships · its effects in compartments."""

    table: sp.csr_matrix  # genes × groups × (everywhere, then each compartment)
    n_compartments: int = 0

    @property
    def width(self) -> int:
        """The columns of one group."""
        return 1 + self.n_compartments

    @property
    def n_groups(self) -> int:
        return self.table.shape[1] // self.width

    @property
    def everywhere(self) -> sp.csr_matrix:
        """Genes × groups."""
        return self.table[:, :: self.width]

    def with_genes(self, places: np.ndarray) -> GroupEffects:
        return replace(self, table=take_rows(self.table, places))

    def with_groups(self, places: np.ndarray) -> GroupEffects:
        """For other groups, each with its place among these, or -1 for one without effects."""
        columns = np.where(places[:, None] < 0, -1, places[:, None] * self.width + np.arange(self.width)).ravel()
        return replace(self, table=take_rows(self._by_group, columns).T.tocsr())

    def with_compartments(self, n_compartments: int) -> GroupEffects:
        """With further compartments, in which no group has an effect."""
        group, column = np.divmod(self.table.indices, self.width)
        columns = group * (1 + n_compartments) + column
        shape = self.table.shape[0], self.n_groups * (1 + n_compartments)
        return GroupEffects(sp.csr_matrix((self.table.data, columns, self.table.indptr), shape=shape), n_compartments)

    def switched_off(self, genes: np.ndarray) -> GroupEffects:
        """With these genes, a mask, at zero in every group."""
        is_everywhere = np.arange(self.table.shape[1]) % self.width == 0
        off = sp.csr_matrix(genes[:, None], dtype=np.float32) @ sp.csr_matrix(is_everywhere, dtype=np.float32)
        others = take_rows(self.table, np.where(genes, -1, np.arange(len(genes))))
        return replace(self, table=others - off)

    def apply(self, rates: np.ndarray, placed: Placement) -> None:
        """From the common rates of cells × genes to those of each cell's group, in place."""
        if self.table.nnz:
            _apply(rates, placed.group * self.width, *rows_of(placed.memberships), *rows_of(self._by_group))

    @cached_property
    def _by_group(self) -> sp.csr_matrix:
        return self.table.T.tocsr()


@kernel
def _apply(
    rates: np.ndarray,
    first_row: np.ndarray,
    memberships: np.ndarray,
    compartments: np.ndarray,
    cell_indptr: np.ndarray,
    effects: np.ndarray,
    genes: np.ndarray,
    indptr: np.ndarray,
) -> None:
    """`first_row` is, for each cell, the row of `effects` that holds everywhere in its group."""
    ratio = np.empty(rates.shape[1], np.float32)
    for cell in range(len(rates)):
        for gene in range(len(ratio)):
            ratio[gene] = 1
        for entry in range(np.uint64(indptr[first_row[cell]]), np.uint64(indptr[first_row[cell] + 1])):
            ratio[genes[entry]] += effects[entry]
        for at in range(cell_indptr[cell], cell_indptr[cell + 1]):
            effect_row = first_row[cell] + 1 + np.int64(compartments[at])
            membership = memberships[at]
            for entry in range(np.uint64(indptr[effect_row]), np.uint64(indptr[effect_row + 1])):
                ratio[genes[entry]] += membership * effects[entry]
        row = rates[cell]
        for gene in range(len(row)):
            row[gene] *= max(ratio[gene], np.float32(0))
