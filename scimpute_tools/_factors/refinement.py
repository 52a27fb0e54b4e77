"""What compartments and groups add to the global model, and where cells lie in the compartments.

In a compartment, expected ← expected × exp(a[gene] + factors[cell] · w[gene]). A cell near a border is a member of both
sides, and each side's exponent counts by its membership, so that a continuum shows no seam.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import chain

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.products import product, rows_of
from .._numerics.sparse import csr_of, select_columns, take_rows
from .._numerics.strips import Strips, strips_of
from .encoder import Profiles, Projection
from .genes import multiply_by_exp
from .landmarks import landmark_shares
from .sample import N_COMPONENTS, Signal, features_of

#: A compartment's columns in `Placement.local`: the cell's membership, and then its factors there, times that.
LOCAL_WIDTH = 16

#: A compartment's columns in `Refinement.loadings` and in `Refinement.projections`.
LOADING_WIDTH, PROJECTION_WIDTH = LOCAL_WIDTH + 1, N_COMPONENTS + 2
ROOT = -1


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


@dataclass(frozen=True)
class Compartment:
    """The part of a compartment that has no gene axis. One without `profiles` has no factors."""

    parent: int
    landmarks: np.ndarray  # in the factors of its parent, or of the nearest ancestor that has any
    profiles: Profiles | None = None
    overlaps: np.ndarray | None = None  # axes.T @ axes of its projection, over the genes of the fit


@dataclass(frozen=True)
class Refinement:
    compartments: list[Compartment]  # parents come before their children
    loadings: sp.csr_matrix  # genes × compartments × (the exponent's ceiling, a, w)
    projections: sp.csr_matrix  # genes × compartments × (scale, mean, axes), as in a `Projection`
    #: Genes × groups × (everywhere, each compartment). A group's rate over the common one is 1 + memberships · effects.
    effects: sp.csr_matrix

    @classmethod
    def none(cls, n_genes: int, n_groups: int) -> Refinement:
        return cls([], *(sp.csr_matrix((n_genes, width), dtype=np.float32) for width in (0, 0, n_groups)))

    def __getitem__(self, genes: np.ndarray) -> Refinement:
        tables = (take_rows(table, genes) for table in (self.loadings, self.projections, self.effects))
        return Refinement(self.compartments, *tables)

    def with_groups(self, places: np.ndarray) -> Refinement:
        """For other groups, each with its place among these, or -1 for one without effects."""
        width = 1 + len(self.compartments)
        columns = np.where(places[:, None] < 0, -1, places[:, None] * width + np.arange(width)).ravel()
        return replace(self, effects=take_rows(self._effects_by_group, columns).T.tocsr())

    def switched_off(self, genes: np.ndarray) -> Refinement:
        """With these genes, a mask, at zero in every group."""
        everywhere = np.arange(self.effects.shape[1]) % (1 + len(self.compartments)) == 0
        off = sp.csr_matrix(genes[:, None], dtype=np.float32) @ sp.csr_matrix(everywhere, dtype=np.float32)
        return replace(self, effects=take_rows(self.effects, np.where(genes, -1, np.arange(len(genes)))) - off)

    def widened(self, compartments: list[Compartment]) -> Refinement:
        """With further compartments, which change nothing yet."""
        before, after = len(self.compartments) + 1, len(compartments) + 1
        group, column = np.divmod(self.effects.indices, before)

        def table(old: sp.csr_matrix, columns: np.ndarray, width: int) -> sp.csr_matrix:
            return sp.csr_matrix((old.data, columns, old.indptr), shape=(old.shape[0], width))

        return Refinement(
            compartments,
            table(self.loadings, self.loadings.indices, len(compartments) * LOADING_WIDTH),
            table(self.projections, self.projections.indices, len(compartments) * PROJECTION_WIDTH),
            table(self.effects, group * after + column, self.effects.shape[1] // before * after),
        )

    def children(self, parent: int) -> list[int]:
        return [number for number, own in enumerate(self.compartments) if own.parent == parent]

    @property
    def n_groups(self) -> int:
        return self.effects.shape[1] // (1 + len(self.compartments))

    @property
    def leaves(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.compartments)), [own.parent for own in self.compartments])

    @cached_property
    def maps(self) -> dict[int, tuple[np.ndarray, Projection]]:
        """By compartment: the genes of its map, and their projection."""
        return {
            number: (genes, Projection(table[:, 0].copy(), table[:, 1].copy(), table[:, 2 : 2 + len(overlaps)].copy()))
            for number, (genes, table) in strips_of(self.projections, PROJECTION_WIDTH).items()
            if (overlaps := self.compartments[number].overlaps) is not None
        }

    def descend(self, signal: Signal, parent: int, cells: np.ndarray, local: np.ndarray) -> Strips:
        """The places of `cells` in all compartments below `parent`. `local` has their memberships and factors there."""
        if not (children := self.children(parent)):
            return {}
        found = {}
        shares = memberships(local[:, 1:], [self.compartments[child].landmarks for child in children])
        for child, share in zip(children, shares.T, strict=True):
            if len(inside := np.flatnonzero(share)):
                factors = self.factors(signal, child, cells[inside])
                weight = (local[inside, 0] * share[inside])[:, None]
                found[child] = cells[inside], np.hstack([weight, weight * factors])
                steering = factors if factors.size else local[inside, 1:]
                found |= self.descend(signal, child, cells[inside], np.hstack([weight, steering]))
        return found

    def factors(self, signal: Signal, number: int, cells: np.ndarray) -> np.ndarray:
        """Those of some `cells` of the signal in one compartment."""
        if (profiles := self.compartments[number].profiles) is None:
            return np.empty((len(cells), 0), np.float32)
        if number not in self.maps:  # none of its genes is left
            return np.zeros((len(cells), len(profiles.centre)), np.float32)
        genes, projection = self.maps[number]
        own = Signal(select_columns(signal.values, cells, genes), signal.size[cells], signal.umi)
        return profiles.factors(projection(features_of(own, projection.scale)), signal.umi)

    def apply(self, rates: np.ndarray, placed: Placement) -> None:
        """From the global rates of cells × genes to the refined ones, in place."""
        for number, (genes, ceiling, table) in self._tables.items():
            if number in placed.members:
                cells, local = placed.members[number]
                multiply_by_exp(rates, cells, genes, product(local, table), local, ceiling)
        if self.effects.nnz:
            width = 1 + len(self.compartments)
            _apply_effects(rates, placed.group * width, *rows_of(placed.local), *rows_of(self._effects_by_group))

    @cached_property
    def _tables(self) -> dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        return {
            number: (genes.astype(np.uint32), table[:, 0].copy(), table[:, 1:].T.copy())
            for number, (genes, table) in strips_of(self.loadings, LOADING_WIDTH).items()
        }

    @cached_property
    def _effects_by_group(self) -> sp.csr_matrix:
        return self.effects.T.tocsr()


def memberships(factors: np.ndarray, landmarks: Sequence[np.ndarray]) -> np.ndarray:
    """Cells × compartments, each given by its landmarks. Rows sum to one, and change continuously with the factors."""
    owners = np.repeat(np.eye(len(landmarks), dtype=np.float32), list(map(len, landmarks)), axis=0)
    shares = landmark_shares(np.ascontiguousarray(factors), np.vstack(landmarks), 3) @ owners
    # The nearest of three landmarks has at least a third, so some membership is always left.
    shares = np.maximum(shares - np.float32(0.3), 0)
    return shares / shares.sum(axis=1, keepdims=True)


@kernel
def _apply_effects(
    rates: np.ndarray,
    first: np.ndarray,
    local: np.ndarray,
    local_columns: np.ndarray,
    local_indptr: np.ndarray,
    effects: np.ndarray,
    genes: np.ndarray,
    indptr: np.ndarray,
) -> None:
    """`first` is the row of `effects` that holds everywhere in each cell's group."""
    ratio = np.empty(rates.shape[1], np.float32)
    for cell in range(len(rates)):
        for gene in range(len(ratio)):
            ratio[gene] = 1
        for entry in range(np.uint64(indptr[first[cell]]), np.uint64(indptr[first[cell] + 1])):
            ratio[genes[entry]] += effects[entry]
        for at in range(local_indptr[cell], local_indptr[cell + 1]):
            if local_columns[at] % LOCAL_WIDTH == 0:
                own, membership = first[cell] + 1 + local_columns[at] // LOCAL_WIDTH, local[at]
                for entry in range(np.uint64(indptr[own]), np.uint64(indptr[own + 1])):
                    ratio[genes[entry]] += membership * effects[entry]
        row = rates[cell]
        for gene in range(len(row)):
            row[gene] *= max(ratio[gene], np.float32(0))
