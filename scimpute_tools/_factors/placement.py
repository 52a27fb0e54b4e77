"""Cells in a model: their global factors, their compartments, and their factors in those."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._numerics.sparse import csr_of, per_entry

#: The most factors of a compartment.
N_LOCAL_FACTORS = 15


class Members(NamedTuple):
    """The cells of one compartment. A cell near a border is a member of both sides, of each in part."""

    cells: np.ndarray  # rising positions in a `Placement`
    design: np.ndarray  # cells × (the membership, then the factors times the membership), padded with zeros

    @classmethod
    def of(cls, cells: np.ndarray, membership: np.ndarray, factors: np.ndarray | None = None) -> Members:
        design = np.zeros((len(cells), 1 + N_LOCAL_FACTORS), np.float32)
        design[:, 0] = membership
        if factors is not None:
            design[:, 1 : 1 + factors.shape[1]] = membership[:, None] * factors
        return cls(cells, design)

    @property
    def membership(self) -> np.ndarray:
        return self.design[:, 0]

    @property
    def factors(self) -> np.ndarray:
        return self.design[:, 1:] / self.design[:, :1]


@dataclass(frozen=True)
class Placement:
    """All that a model needs to know of some cells."""

    rows: np.ndarray  # positions in the whole matrix
    size: np.ndarray
    group: np.ndarray
    factors: np.ndarray
    memberships: sp.csr_matrix  # cells × compartments
    local_factors: np.ndarray  # for each entry of `memberships`, the cell's factors there, times that entry

    @classmethod
    def of(
        cls, rows: np.ndarray, size: np.ndarray, group: np.ndarray, factors: np.ndarray, n_compartments: int = 0
    ) -> Placement:
        """Cells that are in no compartment."""
        memberships = sp.csr_matrix((len(rows), n_compartments), dtype=np.float32)
        return cls(rows, size, group, factors, memberships, np.empty((0, N_LOCAL_FACTORS), np.float32))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> Placement:
        indptr = self.memberships.indptr
        starts = indptr[:-1][which]
        lengths = indptr[1:][which] - starts
        offsets = np.append(0, np.cumsum(lengths))
        entries = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        shape = len(starts), self.memberships.shape[1]
        return Placement(
            rows=self.rows[which],
            size=self.size[which],
            group=self.group[which],
            factors=self.factors[which],
            memberships=csr_of(self.memberships.data[entries], self.memberships.indices[entries], offsets, shape),
            local_factors=self.local_factors.take(entries, axis=0),
        )

    @cached_property
    def members(self) -> dict[int, Members]:
        """By the number of each compartment that has any of these cells."""
        compartment = self.memberships.indices
        order = np.argsort(compartment.astype(np.uint16), kind="stable")  # numpy sorts short integers in linear time
        cells = per_entry(self.memberships, np.arange(len(self)))[order]
        design = np.empty((len(order), 1 + N_LOCAL_FACTORS), np.float32)
        design[:, 0] = self.memberships.data[order]
        design[:, 1:] = self.local_factors.take(order, axis=0)
        ends = np.cumsum(np.bincount(compartment)).tolist()
        spans = enumerate(zip([0, *ends], ends, strict=False))
        return {number: Members(cells[start:end], design[start:end]) for number, (start, end) in spans if end > start}

    def with_members(self, members: Mapping[int, Members], n_compartments: int) -> Placement:
        """The same cells, in these compartments and no others."""
        lengths = np.zeros(len(self), np.int64)
        for cells, _ in members.values():
            lengths[cells] += 1
        indptr = np.append(0, np.cumsum(lengths))
        data = np.empty(indptr[-1], np.float32)
        compartment = np.empty(indptr[-1], np.int32)
        local_factors = np.empty((indptr[-1], N_LOCAL_FACTORS), np.float32)
        next_entry = indptr[:-1].copy()
        for number in sorted(members):
            cells, design = members[number]
            entries = next_entry[cells]
            data[entries] = design[:, 0]
            compartment[entries] = number
            local_factors[entries] = design[:, 1:]
            next_entry[cells] += 1
        memberships = csr_of(data, compartment, indptr, (len(self), n_compartments))
        return replace(self, memberships=memberships, local_factors=local_factors)

    def averaged(self, pool: np.ndarray, weight: np.ndarray) -> Placement:
        """One cell for each pool, at the weighted mean of its cells. It has the row, size and group of the first."""
        share = (weight / np.bincount(pool, weight)[pool]).astype(np.float32)
        n_pools = pool.max() + 1
        n_compartments = self.memberships.shape[1]
        pairs = per_entry(self.memberships, pool.astype(np.int64)) * n_compartments + self.memberships.indices
        pairs, pair_of_entry = np.unique(pairs, return_inverse=True)
        over_cells = _summing(pool, share, n_pools)
        over_entries = _summing(pair_of_entry, per_entry(self.memberships, share), len(pairs))
        indptr = np.searchsorted(pairs, np.arange(n_pools + 1) * n_compartments)
        compartment = (pairs % max(n_compartments, 1)).astype(np.int32)
        first = np.unique(pool, return_index=True)[1]
        return Placement(
            rows=self.rows[first],
            size=self.size[first],
            group=self.group[first],
            factors=over_cells @ self.factors,
            memberships=csr_of(over_entries @ self.memberships.data, compartment, indptr, (n_pools, n_compartments)),
            local_factors=over_entries @ self.local_factors,
        )

    def merged(self, blocks: Iterable[Placement], n_further: int) -> Placement:
        """With further cells, which come in blocks in rising order.

        Each block is copied into place as it comes, since joining a list of them would hold every cell twice.
        """
        n_cells = len(self) + n_further
        rows = np.empty(n_cells, np.int64)
        size = np.empty(n_cells, np.float64)
        group = np.empty(n_cells, np.int32)
        factors = np.empty((n_cells, self.factors.shape[1]), np.float32)
        lengths = np.empty(n_cells, np.int64)
        data, indices, local_factors = bytearray(), bytearray(), bytearray()  # unlike arrays, these grow in place
        n_written = start = 0
        for block in chain(blocks, [self[:0]]):
            end = int(np.searchsorted(self.rows, block.rows[-1])) if len(block) else len(self)
            part = Placement.joined([self[start:end], block])
            target = slice(n_written, n_written + len(part))
            rows[target] = part.rows
            size[target] = part.size
            group[target] = part.group
            factors[target] = part.factors
            lengths[target] = np.diff(part.memberships.indptr)
            data += part.memberships.data.tobytes()
            indices += part.memberships.indices.astype(np.int32).tobytes()
            local_factors += part.local_factors.tobytes()
            start = end
            n_written = target.stop
        indptr = np.append(0, np.cumsum(lengths))
        shape = n_cells, self.memberships.shape[1]
        memberships = csr_of(np.frombuffer(data, np.float32), np.frombuffer(indices, np.int32), indptr, shape)
        by_entry = np.frombuffer(local_factors, np.float32).reshape(-1, N_LOCAL_FACTORS)
        return Placement(rows, size, group, factors, memberships, by_entry)

    @classmethod
    def joined(cls, parts: Sequence[Placement]) -> Placement:
        """In rising order of the rows."""
        parts = [part for part in parts if len(part)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        whole = cls(
            rows=np.concatenate([part.rows for part in parts]),
            size=np.concatenate([part.size for part in parts]),
            group=np.concatenate([part.group for part in parts]),
            factors=np.concatenate([part.factors for part in parts]),
            memberships=sp.vstack([part.memberships for part in parts], format="csr"),
            local_factors=np.concatenate([part.local_factors for part in parts]),
        )
        return whole if (np.diff(whole.rows) > 0).all() else whole[np.argsort(whole.rows)]


def _summing(label: np.ndarray, weight: np.ndarray, n_labels: int) -> sp.csc_matrix:
    """Labels × items. A product with it gives each label's weighted sum of rows."""
    return sp.csc_matrix((weight, label, np.arange(len(label) + 1)), shape=(n_labels, len(label)))
