"""The predictors of the blend. Each gives a gene's rate in a cell without looking at that value."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import scipy.sparse as sp

from ..._atlas import Placed
from ..._atlas.landmarks import Landmarks
from ..._engine.products import product, sparse_product
from ..._engine.sparse import per_entry, row_sums, with_data
from .linear import Linear

#: Landmarks that a cell adds its counts to, for a narrow, a middling and a wide neighbourhood.
POOL_WIDTHS = (4, 12, 40)
#: Landmarks that it reads from, for each of those.
READ_WIDTHS = (4, 8, 8)
#: Components in each low-rank regression, besides the intercept.
RANKS = (3, 11, 27)


class Family(Protocol):
    """Predictors that share their work."""

    @property
    def names(self) -> list[str]: ...

    def rates(self, placed: Placed) -> Iterator[Linear]:
        """For each name, the rates of the fold's genes in these cells."""


@dataclass(frozen=True)
class Neighbors:
    """Pooled counts over pooled size, among similar cells."""

    landmarks: Landmarks
    counts: list[np.ndarray]  # per width, landmarks × genes
    sizes: list[np.ndarray]  # per width and landmark

    @classmethod
    def fit(cls, landmarks: Landmarks, sample: Placed, by_gene: sp.csr_matrix) -> Neighbors:
        pools = landmarks.memberships(sample.points, POOL_WIDTHS)
        counts = [sparse_product(by_gene, pool).T.copy() for pool in pools]
        return cls(landmarks, counts, [pool.T @ sample.size for pool in pools])

    @property
    def names(self) -> list[str]:
        return ["near neighbors", "neighbors", "far neighbors"]

    def rates(self, placed: Placed) -> Iterator[Linear]:
        widths = tuple({*READ_WIDTHS, *POOL_WIDTHS}) if placed.in_sample.any() else tuple(set(READ_WIDTHS))
        shares = dict(zip(widths, self.landmarks.memberships(placed.points, widths), strict=True))
        for counts, sizes, reading, pooling in zip(self.counts, self.sizes, READ_WIDTHS, POOL_WIDTHS, strict=True):
            read = shares[reading]
            own = row_sums(read.multiply(shares.get(pooling, read))) * placed.in_sample
            # A cell that has its landmarks to itself would divide nothing by nothing.
            size = np.maximum(read @ sizes - own * placed.size, 0.05 * placed.size)
            yield Linear(with_data(read, read.data / per_entry(read, size)), counts, own / size)


@dataclass(frozen=True)
class LowRank:
    """Least squares on the leading components of the map, weighted by size."""

    centre: np.ndarray
    whitening: np.ndarray  # from an intercept and the centred points, to an orthonormal basis
    coefficients: np.ndarray  # basis × genes

    @classmethod
    def fit(cls, sample: Placed, by_gene: sp.csr_matrix) -> LowRank:
        size = sample.size.astype(np.float64)
        centre = size @ sample.points / size.sum()
        centred = sample.points - centre
        squares, rotation = np.linalg.eigh((centred.T * size) @ centred)
        n_real = np.count_nonzero(squares > 1e-8 * squares[-1] + 1e-12)
        leading = np.arange(len(squares))[::-1][: min(n_real, RANKS[-1], len(size) // 4)]
        whitening = np.zeros((1 + len(squares), 1 + len(leading)), np.float32)
        whitening[0, 0], whitening[1:, 1:] = size.sum() ** -0.5, rotation[:, leading] / np.sqrt(squares[leading])
        basis = cls(centre, whitening, np.empty(0))._basis(sample.points)
        return cls(centre, whitening, product(by_gene, basis).T.copy())

    @property
    def names(self) -> list[str]:
        return [f"rank {rank}" for rank in RANKS]

    def rates(self, placed: Placed) -> Iterator[Linear]:
        basis = self._basis(placed.points)
        for rank in RANKS:
            part = basis[:, : rank + 1]
            own = (part**2).sum(axis=1) * placed.in_sample
            rest = np.maximum(1 - own * placed.size, 0.05)  # one minus the leverage
            yield Linear(part / rest[:, None], self.coefficients, own / rest)

    def _basis(self, points: np.ndarray) -> np.ndarray:
        return product(np.c_[np.ones(len(points)), points - self.centre], self.whitening)
