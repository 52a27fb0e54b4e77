"""Metacells, and the Poisson regression of many genes on them at once."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.sparse import membership
from .genes import multiples

#: The design's constant column. It is this large so that the loadings' prior leaves the intercept nearly free.
CONSTANT = 10.0
#: A gene is done once a step moves no log rate by more than this.
TOLERANCE = 0.4
#: No step moves a log rate by more than this.
MAX_STEP = 2.0


@dataclass(frozen=True)
class Metacells:
    """Similar cells, summed. A fit on a few hundred metacells is as good as one on the cells."""

    assignment: np.ndarray  # per cell
    exposure: np.ndarray  # per metacell
    centres: np.ndarray  # metacells × factors

    @classmethod
    def of(cls, assignment: np.ndarray, factors: np.ndarray, exposure: np.ndarray) -> Metacells:
        assignment = np.unique(assignment, return_inverse=True)[1]
        sizes = np.bincount(assignment, exposure)
        centres = membership(assignment) @ (factors * exposure[:, None].astype(np.float64)) / sizes[:, None]
        return cls(assignment, sizes.astype(np.float32), centres.astype(np.float32))

    @classmethod
    def unpooled(cls, factors: np.ndarray, exposure: np.ndarray) -> Metacells:
        """Each cell on its own."""
        return cls.of(np.arange(len(factors)), factors, exposure)

    def measured_exposure(self, missed: sp.csr_matrix, group: np.ndarray, exposure: np.ndarray) -> np.ndarray:
        """Genes × metacells, without the cells of the groups that `missed` a gene. The arrays are per cell."""
        by_group = sp.csr_matrix((exposure, (group, self.assignment)), shape=(missed.shape[1], len(self.exposure)))
        return np.maximum(self.exposure - (missed @ by_group).toarray(), 0)

    @cached_property
    def middle(self) -> np.ndarray:
        return self.exposure @ self.centres / self.exposure.sum()

    @cached_property
    def axes(self) -> tuple[np.ndarray, np.ndarray]:
        """The eigendecomposition of the Fisher information of the loadings, at unit rate."""
        centred = (self.centres - self.middle).astype(np.float64)
        information, rotation = np.linalg.eigh((centred.T * self.exposure) @ centred)
        return np.maximum(information, 0), rotation.astype(np.float32)

    @cached_property
    def design(self) -> np.ndarray:
        """Metacells × (the constant, then those directions)."""
        return np.c_[np.full(len(self.centres), CONSTANT, np.float32), (self.centres - self.middle) @ self.axes[1]]

    @cached_property
    def squares(self) -> np.ndarray:
        """The lower triangle of each metacell's outer product, as a column."""
        rows, columns = np.tril_indices(self.design.shape[1])
        return np.ascontiguousarray((self.design[:, rows] * self.design[:, columns]).T)

    def posterior_mode(
        self,
        observed: np.ndarray,
        offsets: np.ndarray,
        prior_mean: np.ndarray,
        prior_variance: np.ndarray,
        first_step: np.ndarray,
    ) -> np.ndarray:
        """Genes × the design's columns: the weights, by Newton's method, in two or three steps for most genes.

        `observed` is the genes' totals times the design, and `offsets` what they would be in each metacell at weights
        of zero. Inside, genes are columns, so that one instruction serves many.
        """
        design = self.design
        observed, offsets, prior_mean, step = (
            np.ascontiguousarray(table.T) for table in (observed, offsets, prior_mean, first_step)
        )
        weights = prior_mean.copy()
        moving = np.arange(len(prior_variance))
        no_ceiling = np.full(len(design), 30, np.float32)
        for _ in range(15):
            change = design @ step
            reach = np.maximum(change.max(axis=0), -change.min(axis=0))
            weights[:, moving] += step * (MAX_STEP / np.maximum(reach, MAX_STEP))
            moving = moving[reach > TOLERANCE]
            if not len(moving):
                break
            current = weights.take(moving, axis=1)
            mean = multiples(design @ current, no_ceiling, True)
            mean *= offsets.take(moving, axis=1)
            pull = (current - prior_mean.take(moving, axis=1)) / prior_variance[moving]
            step = observed.take(moving, axis=1) - design.T @ mean - pull
            precision = self.squares @ mean
            factorize(precision, 1 / prior_variance[moving])
            forward(precision, step)
            _backward(precision, step)
        return weights.T


@kernel
def factorize(triangles: np.ndarray, ridge: np.ndarray) -> None:
    """Cholesky's factor of each column's matrix plus its ridge, in place, with the diagonal inverted."""
    rank = int(np.sqrt(2 * len(triangles)))
    for row in range(rank):
        first = row * (row + 1) // 2
        diagonal = triangles[first + row]
        for gene in range(len(ridge)):  # a little more than the ridge, for what float32 loses
            diagonal[gene] = diagonal[gene] * np.float32(1.00001) + ridge[gene]
        for column in range(row + 1):
            other = column * (column + 1) // 2
            for inner in range(column):
                _subtract(triangles[first + column], triangles[first + inner], triangles[other + inner])
            if column < row:
                _multiply(triangles[first + column], triangles[other + column])
        for gene in range(len(ridge)):
            diagonal[gene] = np.float32(1) / np.sqrt(max(diagonal[gene], ridge[gene]))


@kernel
def forward(factors: np.ndarray, right: np.ndarray) -> None:
    """Divide each column of `right` by its factor, in place."""
    for row in range(len(right)):
        first = row * (row + 1) // 2
        for inner in range(row):
            _subtract(right[row], factors[first + inner], right[inner])
        _multiply(right[row], factors[first + row])


@kernel
def _backward(factors: np.ndarray, right: np.ndarray) -> None:
    """Likewise, by the transposed factor."""
    for row in range(len(right) - 1, -1, -1):
        first = row * (row + 1) // 2
        _multiply(right[row], factors[first + row])
        for inner in range(row):
            _subtract(right[inner], factors[first + inner], right[row])


@kernel
def _subtract(target: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    for at in range(len(target)):
        target[at] -= left[at] * right[at]


@kernel
def _multiply(target: np.ndarray, factor: np.ndarray) -> None:
    for at in range(len(target)):
        target[at] *= factor[at]
