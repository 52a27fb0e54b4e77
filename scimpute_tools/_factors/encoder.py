"""From a cell's counts to its factors.

Principal components are linear in the counts, while genes vary by multiples. So the cell's place on the map gives it a
smooth profile of the most informative genes, and the factors are the principal components of that profile's logarithm.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.components import orthonormal
from .._numerics.elementary import log
from .._numerics.products import product, sparse_product
from .._numerics.sparse import take_rows
from .._numerics.workers import Workers, slices
from .folds import MANY_CELLS, Folds
from .landmarks import evenly, fit_landmarks, landmark_shares
from .sample import N_COMPONENTS, Sample, principal_axes

#: Landmarks that a cell adds its counts to, and that it reads from.
ADD_WIDTH, READ_WIDTH = 12, 6
#: In shallow cells a profile's floor is at least this over their median depth, and at most 1. At 120 molecules, that
#: gains a tenth in held-out recovery.
FLOOR_MOLECULES = 100
#: The weight on the map of a gene without evidence.
NO_EVIDENCE_WEIGHT = 0.5


@dataclass(frozen=True)
class Resolution:
    """The sizes of an encoder, and how smooth its profiles are."""

    n_landmarks: int
    n_genes: int  # of the profile
    n_factors: int
    share: float  # of the neighbours in a profile. The rest is a regression on the map
    floor: float  # added to a profile, as a share of the gene's mean, lest noise near zero dominate its logarithm


@dataclass(frozen=True)
class Projection:
    """The part of the encoder that has a row for each gene."""

    scale: np.ndarray  # as `features_of` takes it
    mean: np.ndarray  # of the features
    axes: np.ndarray  # genes × (the map's components, then any further factors)

    def __call__(self, features: sp.csr_matrix, workers: Workers | None = None) -> np.ndarray:
        return product(features, self.axes, workers) - self.mean @ self.axes

    def restored(self, overlaps: np.ndarray | None) -> Projection:
        """Gives the components that best explain the genes that are left."""
        if overlaps is None or (self.axes**2).sum() >= 0.9999 * np.trace(overlaps):
            return self
        correction = np.linalg.lstsq((self.axes.T @ self.axes).astype(np.float64), overlaps, rcond=1e-6)[0]
        return replace(self, axes=self.axes @ correction.astype(np.float32))


@dataclass(frozen=True)
class Profiles:
    """The part of the encoder that has no gene axis: its columns are the profile's genes, whichever those were."""

    landmarks: np.ndarray  # landmarks × components
    near: np.ndarray  # landmarks × profile
    slopes: np.ndarray  # (components, then an intercept) × profile
    rotation: np.ndarray  # profile × factors
    centre: np.ndarray  # of the factors

    @classmethod
    def blank(cls, n_components: int) -> Profiles:
        """For data without structure: one factor, which is zero in every cell."""
        shapes = (1, n_components), (n_components + 1, 1), (1, 1), (1,)
        landmarks, slopes, rotation, centre = (np.zeros(shape, np.float32) for shape in shapes)
        return cls(landmarks, np.ones((1, 1), np.float32), slopes, rotation, centre)

    def of(self, points: np.ndarray, umi: bool) -> Iterator[np.ndarray]:
        """Cells × profile, for a few of the points at a time, so that they stay in the cache."""
        design, rows = np.c_[points, np.ones(len(points), np.float32)], np.arange(len(points))
        shares = landmark_shares(points, self.landmarks, READ_WIDTH)
        for part in slices(len(points), 2**17 // self.near.shape[1]):
            values = product(design[part], self.slopes)
            _join(values.ravel(), product(shares, self.near, rows=rows[part]).ravel(), umi)
            yield values

    def factors(self, points: np.ndarray, umi: bool) -> np.ndarray:
        return np.vstack([product(values, self.rotation) for values in self.of(points, umi)]) - self.centre


@kernel
def _join(linear: np.ndarray, local: np.ndarray, umi: bool) -> None:
    for at in range(len(linear)):
        total = max(linear[at], np.float32(0)) + local[at]
        linear[at] = log(total) if umi else total


def encode(projected: np.ndarray, embedding: np.ndarray | None, profiles: Profiles, umi: bool) -> np.ndarray:
    """The factors of cells, from what the `Projection` made of them. The user's `embedding` replaces the map."""
    n_mapped = profiles.landmarks.shape[1] if embedding is None else 0
    points = projected[:, :n_mapped] if embedding is None else embedding
    return np.hstack([profiles.factors(points, umi), projected[:, n_mapped:]])


def fit_map(sample: Sample, folds: Folds, workers: Workers) -> tuple[np.ndarray, ...]:
    """The map's axes, each scaled by the root of the share of it that is signal; and those shares."""
    weights = np.where(folds.evidence, 1, NO_EVIDENCE_WEIGHT) * sample.tested
    start = orthonormal(folds.maps - folds.maps.mean(axis=0))[:, :N_COMPONENTS]
    axes, points = sample.features.components(weights, start, 1 if len(start) >= MANY_CELLS else 2, workers)
    axes, signal = principal_axes(axes, points, min(int((weights > 0).sum()), len(points)) // 3)
    # The geometric mean of the in-sample signal fraction, which is too high where genes are few, and the
    # cross-validated one, which is too low in weak components.
    signal = np.sqrt(signal * np.maximum(folds.signal[: len(signal)] + 0.02, 1e-4), dtype=np.float32)
    return axes * np.sqrt(signal), signal


def fit_profiles(
    sample: Sample,
    evidence: np.ndarray,
    points: np.ndarray,
    signal: np.ndarray,
    sizes: Resolution,
    seed: int,
    workers: Workers,
) -> tuple[Profiles, np.ndarray]:
    """Also returns each cell's nearest landmark. `signal` is the share of each component that is not noise."""
    rng, umi, exposure = np.random.default_rng(seed), sample.signal.umi, sample.signal.exposure
    genes = np.flatnonzero(evidence)
    slopes, explained = _regression(sample, genes, points, signal, workers)
    mean = sample.totals[genes] / exposure.sum(dtype=np.float64)
    # Rare genes have large fold changes by chance.
    informative = explained / mean * np.minimum(sample.totals[genes] / 30, 1) if umi else explained
    best = np.sort(np.argsort(-informative, kind="stable")[: sizes.n_genes])
    unit = mean[best] if umi else np.sqrt(explained.max() / len(points) + 1e-9)

    landmarks = fit_landmarks(points, min(len(points) // 4, sizes.n_landmarks), rng)
    shares = workers.map(lambda part: landmark_shares(points[part], landmarks, ADD_WIDTH), slices(len(points), 1024))
    memberships = sp.vstack(shares, format="csr")
    chosen = [genes[best[part]] for part in slices(len(best), 250)]
    pooled = np.vstack(workers.map(lambda own: sparse_product(take_rows(sample.by_gene, own), memberships), chosen))
    floor = max(sizes.floor, umi * min(FLOOR_MOLECULES / np.median(exposure), 1))
    near = sizes.share * pooled.T / (memberships.T @ exposure + 1e-9)[:, None] / unit + floor
    near, slopes = (
        np.ascontiguousarray(table, np.float32) for table in (near, (1 - sizes.share) * slopes[:, best] / unit)
    )
    profiles = Profiles(landmarks, near, slopes, np.empty(0), np.empty(0))

    assignment = memberships.indices[memberships.indptr[:-1]]
    order, rank = evenly(assignment, rng)
    examples = order[rank < 6]  # a few cells of every landmark, so that no rare type is missed
    values = np.vstack(list(profiles.of(points[examples], umi)))
    middle = values.mean(axis=0)
    rotation = _leading_axes(values - middle, sizes.n_factors, rng, workers) / np.float32(np.sqrt(len(best)))
    return replace(profiles, rotation=rotation, centre=middle @ rotation), assignment


def _regression(
    sample: Sample, genes: np.ndarray, points: np.ndarray, signal: np.ndarray, workers: Workers
) -> tuple[np.ndarray, np.ndarray]:
    """The genes' rates on the map, by least squares with its noise discounted; and the variation thus explained."""
    exposure = sample.signal.exposure.astype(np.float64)
    middle = exposure @ points / exposure.sum()
    centred = points - middle
    gram = (centred.T * exposure) @ centred
    # Triangular, so that each direction keeps its component's share of signal.
    whitening = np.linalg.inv(np.linalg.cholesky(gram + (1e-9 * np.trace(gram) + 1e-12) * np.eye(len(gram)))).T
    scores = product(sample.by_gene, centred @ whitening, workers, genes) * signal
    slopes = whitening @ scores.T
    return np.vstack([slopes, sample.totals[genes] / exposure.sum() - middle @ slopes]), (scores**2).sum(axis=1)


def _covariance_times(axes: np.ndarray, values: np.ndarray) -> np.ndarray:
    return values.T @ (values @ axes)


def _leading_axes(values: np.ndarray, count: int, rng: np.random.Generator, workers: Workers) -> np.ndarray:
    """Right singular vectors. The values are centred already, so a round needs only one of `orthonormal`."""
    parts = [values[part] for part in slices(len(values), 512)]
    axes = rng.standard_normal((values.shape[1], min(count + 17, *values.shape)), np.float32)
    for _ in range(3):
        basis = orthonormal(np.array(workers.map(partial(_covariance_times, axes), parts), np.float64).sum(axis=0))
        axes = basis[:, basis.any(axis=0)].astype(np.float32)
    return np.ascontiguousarray(axes[:, :count])
