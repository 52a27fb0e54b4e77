"""What the model holds for each cell."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain

import numpy as np
import scipy.sparse as sp

from .._numerics.sparse import csr_of, take_rows
from .._numerics.strips import Strips, strips_of

#: A compartment's columns in `Placement.local`: the cell's membership, and then its factors there, times that.
LOCAL_WIDTH = 16


@dataclass(frozen=True)
class Placement:
    """Some cells' places in a model."""

    rows: np.ndarray  # positions in the whole matrix
    size: np.ndarray
    group: np.ndarray
    factors: np.ndarray
    local: sp.csr_matrix  # cells × (compartments × LOCAL_WIDTH)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: np.ndarray | slice) -> Placement:
        places = np.arange(*which.indices(len(self))) if isinstance(which, slice) else which
        own = self.rows[which], self.size[which], self.group[which], self.factors[which]
        return Placement(*own, take_rows(self.local, places))

    @cached_property
    def members(self) -> Strips:
        """By compartment: which of these cells are in it, and their rows of `local`."""
        return strips_of(self.local, LOCAL_WIDTH)

    def merged(self, blocks: Iterable[Placement], n_cells: int) -> Placement:
        """With `n_cells` further ones, which come in blocks in rising order.

        Each block is copied into place as it comes, since joining a list of them would hold every cell twice.
        """
        n_cells, done, start = n_cells + len(self), 0, 0
        rows, size, group = (np.empty(n_cells, kind) for kind in (np.int64, np.float64, np.int32))
        factors, lengths = np.empty((n_cells, self.factors.shape[1]), np.float32), np.zeros(n_cells + 1, np.int64)
        data, indices = bytearray(), bytearray()  # which grow in place
        for block in chain(blocks, [self[:0]]):
            end = int(np.searchsorted(self.rows, block.rows[-1])) if len(block) else len(self)
            part = Placement.joined([self[start:end], block])
            own = slice(done, done + len(part))
            rows[own], size[own], group[own], factors[own] = part.rows, part.size, part.group, part.factors
            lengths[1:][own] = np.diff(part.local.indptr)
            data += part.local.data.tobytes()
            indices += part.local.indices.astype(np.int32).tobytes()
            start, done = end, own.stop
        entries = np.frombuffer(data, np.float32), np.frombuffer(indices, np.int32), np.cumsum(lengths)
        return Placement(rows, size, group, factors, csr_of(*entries, (n_cells, self.local.shape[1])))

    @classmethod
    def joined(cls, parts: Sequence[Placement]) -> Placement:
        """In rising order of the rows."""
        if len(parts := [part for part in parts if len(part)] or parts[:1]) == 1:
            return parts[0]
        arrays = (np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)[:-1])
        whole = cls(*arrays, local=sp.vstack([part.local for part in parts], format="csr"))  # type: ignore[misc]
        return whole if (np.diff(whole.rows) > 0).all() else whole[np.argsort(whole.rows)]
