"""Compartments: parts of the cells with factors and loadings of their own, which refine the global model.

In a compartment, expected ← expected × exp(a[gene] + factors[cell] · w[gene]). A cell near a border is a member of both
sides, and each side's exponent counts by its membership, so that a continuum shows no seam.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .._numerics.products import product
from .._numerics.sparse import select_columns
from .encoder import Encoder
from .genes import multiply_by_exp
from .landmarks import landmark_shares
from .placement import Members
from .sample import Signal

#: The parent of the compartments at the first depth.
ROOT = -1


@dataclass(frozen=True)
class LocalLoadings:
    """A compartment's regressions, for the genes in which they are not negligible."""

    genes: np.ndarray  # rising
    ceiling: np.ndarray  # of each gene's exponent
    weights: np.ndarray  # (the intercept, then the factors) × genes

    @classmethod
    def none(cls) -> LocalLoadings:
        return cls(np.empty(0, np.int64), np.empty(0, np.float32), np.empty((1, 0), np.float32))

    def with_genes(self, places: np.ndarray, n_genes: int) -> LocalLoadings:
        genes, columns = _matched(self.genes, places, n_genes)
        return LocalLoadings(genes, self.ceiling[columns], self.weights.take(columns, axis=1))

    def apply(self, rates: np.ndarray, members: Members) -> None:
        """Multiplies the members' rows of `rates`, cells × all genes, in place."""
        if len(self.genes):
            exponents = product(members.design[:, : len(self.weights)], self.weights)
            multiply_by_exp(rates, members.cells, self.genes.astype(np.uint32), exponents, members.design, self.ceiling)


@dataclass(frozen=True)
class LocalEncoder:
    """An encoder that reads only some of the genes."""

    genes: np.ndarray  # rising
    encoder: Encoder

    def with_genes(self, places: np.ndarray, n_genes: int) -> LocalEncoder:
        genes, rows = _matched(self.genes, places, n_genes)
        return LocalEncoder(genes, self.encoder.with_genes(rows))

    def factors(self, signal: Signal, cells: np.ndarray) -> np.ndarray:
        """Those of some `cells` of a signal that has all genes."""
        if not len(self.genes):
            return np.zeros((len(cells), self.encoder.profiles.n_factors), np.float32)
        values = select_columns(signal.values, cells, self.genes)
        return self.encoder.factors(Signal(values, signal.size[cells], signal.umi))


@dataclass(frozen=True)
class Compartment:
    parent: int  # its number in the model's list, in which parents come before their children; or ROOT
    landmarks: np.ndarray  # in the factors of its parent, or of the nearest ancestor that has any
    local: LocalEncoder | None = None  # None if it has no factors
    loadings: LocalLoadings = field(default_factory=LocalLoadings.none)

    @property
    def n_factors(self) -> int:
        return 0 if self.local is None else self.local.encoder.profiles.n_factors

    def with_genes(self, places: np.ndarray, n_genes: int) -> Compartment:
        """Over other genes, each with its place among the model's `n_genes`, or -1."""
        if self.local is None and not len(self.loadings.genes):
            return self
        local = None if self.local is None else self.local.with_genes(places, n_genes)
        return Compartment(self.parent, self.landmarks, local, self.loadings.with_genes(places, n_genes))

    def restored(self) -> Compartment:
        """As `Encoder.restored`."""
        if self.local is None or not len(self.local.genes):
            return self
        return replace(self, local=LocalEncoder(self.local.genes, self.local.encoder.restored()))


def _matched(genes: np.ndarray, places: np.ndarray, n_genes: int) -> tuple[np.ndarray, np.ndarray]:
    """Which of the `places` are among the `genes`, and their positions there."""
    position = np.full(n_genes + 1, -1, np.int32)  # the last one serves the place -1
    position[genes] = np.arange(len(genes))
    found = position[places]
    kept = np.flatnonzero(found >= 0)
    return kept, found[kept]


def children_of(compartments: Sequence[Compartment], parent: int) -> list[int]:
    return [number for number, compartment in enumerate(compartments) if compartment.parent == parent]


def leaves_of(compartments: Sequence[Compartment]) -> np.ndarray:
    return np.setdiff1d(np.arange(len(compartments)), [compartment.parent for compartment in compartments])


def find_members(compartments: Sequence[Compartment], signal: Signal, factors: np.ndarray) -> dict[int, Members]:
    """Passes cells with these global `factors` down the tree of compartments."""
    found = {}
    pending = [(ROOT, np.arange(len(factors)), np.ones(len(factors), np.float32), factors)]
    while pending:
        parent, cells, membership, factors = pending.pop()
        children = children_of(compartments, parent)
        if not children:
            continue
        shares = shares_among(factors, [compartments[child].landmarks for child in children])
        for child, share in zip(children, shares.T, strict=True):
            inside = np.flatnonzero(share)
            if not len(inside):
                continue
            local = compartments[child].local
            local_factors = None if local is None else local.factors(signal, cells[inside])
            found[child] = members = Members.of(cells[inside], membership[inside] * share[inside], local_factors)
            passed_on = factors[inside] if local_factors is None else local_factors
            pending.append((child, members.cells, members.membership, passed_on))
    return found


def shares_among(factors: np.ndarray, landmarks: Sequence[np.ndarray]) -> np.ndarray:
    """Cells × compartments, each given by its landmarks. Rows sum to one, and change continuously with the factors."""
    owners = np.repeat(np.eye(len(landmarks), dtype=np.float32), list(map(len, landmarks)), axis=0)
    shares = landmark_shares(np.ascontiguousarray(factors), np.vstack(landmarks), 3) @ owners
    # The nearest of three landmarks has at least a third, so some membership is always left.
    shares = np.maximum(shares - np.float32(0.3), 0)
    return shares / shares.sum(axis=1, keepdims=True)
