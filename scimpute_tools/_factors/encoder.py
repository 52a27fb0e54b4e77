"""From a cell's counts to its factors.

Principal components are linear in the counts, while genes vary by multiples. So a cell's components give it a
smooth profile of the most informative genes, and the factors are the principal components of that profile's logarithm.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._engine.dataset import Dataset
from .._jit import kernel
from .._numerics.components import orthonormal
from .._numerics.elementary import log
from .._numerics.products import product, sparse_product
from .._numerics.sparse import take_rows
from .._numerics.workers import Workers, slices
from .folds import MANY_CELLS, Folds
from .landmarks import evenly, fit_landmarks, landmark_shares
from .sample import N_COMPONENTS, Sample, Signal, features_of, principal_axes

#: From the sample to genes × further factors, which are linear in its features.
FurtherAxes = Callable[[Sample, np.random.Generator], np.ndarray]

#: Landmarks that a cell adds its counts to, and that it reads from.
ADD_WIDTH, READ_WIDTH = 12, 6
#: Shallow cells need smoother profiles: the floor is at least this over their median depth, and at most 1.
FLOOR_MOLECULES = 100


@dataclass(frozen=True)
class Resolution:
    """The sizes of an encoder, and how smooth its profiles are."""

    n_landmarks: int
    n_genes: int  # of the profile
    n_factors: int
    share: float  # of the neighbours in a profile. The rest is a regression on the components
    floor: float  # added to a profile, as a share of the gene's mean, lest noise near zero dominate its logarithm


@dataclass(frozen=True)
class Projection:
    """The part of the encoder that has a row for each gene."""

    scale: np.ndarray  # as `features_of` takes it
    mean: np.ndarray  # of the features
    axes: np.ndarray  # genes × (the principal components, then any further factors)

    def __call__(self, features: sp.csr_matrix, workers: Workers | None = None) -> np.ndarray:
        return product(features, self.axes, workers) - self.mean @ self.axes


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
        return cls(
            landmarks=np.zeros((1, n_components), np.float32),
            near=np.ones((1, 1), np.float32),
            slopes=np.zeros((n_components + 1, 1), np.float32),
            rotation=np.zeros((1, 1), np.float32),
            centre=np.zeros(1, np.float32),
        )

    @property
    def n_factors(self) -> int:
        return len(self.centre)

    def factors(self, points: np.ndarray, umi: bool) -> np.ndarray:
        profiles = _smooth_profiles(points, self.landmarks, self.near, self.slopes, umi)
        return np.vstack([product(values, self.rotation) for values in profiles]) - self.centre


def _smooth_profiles(
    points: np.ndarray, landmarks: np.ndarray, near: np.ndarray, slopes: np.ndarray, umi: bool
) -> Iterator[np.ndarray]:
    """Cells × profile, for a few of the points at a time, so that they stay in the cache."""
    design = np.c_[points, np.ones(len(points), np.float32)]
    shares = landmark_shares(points, landmarks, READ_WIDTH)
    rows = np.arange(len(points))
    for part in slices(len(points), 2**17 // near.shape[1]):
        values = product(design[part], slopes)
        _join(values.ravel(), product(shares, near, rows=rows[part]).ravel(), umi)
        yield values


@kernel
def _join(linear: np.ndarray, local: np.ndarray, umi: bool) -> None:
    for at in range(len(linear)):
        total = max(linear[at], np.float32(0)) + local[at]
        linear[at] = log(total) if umi else total


@dataclass(frozen=True)
class Encoder:
    projection: Projection
    profiles: Profiles
    overlaps: np.ndarray  # axes.T @ axes of the projection, over the genes of the fit

    @classmethod
    def of(cls, projection: Projection, profiles: Profiles) -> Encoder:
        return cls(projection, profiles, projection.axes.T @ projection.axes)

    def factors(self, signal: Signal, embedding: np.ndarray | None = None) -> np.ndarray:
        """The user's `embedding` takes the place of the principal components."""
        return self.factors_from(self.projection(features_of(signal, self.projection.scale)), embedding, signal.umi)

    def factors_from(self, projected: np.ndarray, embedding: np.ndarray | None, umi: bool) -> np.ndarray:
        """From what the projection made of some cells. Its further axes are factors as they are."""
        n_components = self.profiles.landmarks.shape[1] if embedding is None else 0
        points = projected[:, :n_components] if embedding is None else embedding
        return np.hstack([self.profiles.factors(points, umi), projected[:, n_components:]])

    def with_genes(self, places: np.ndarray) -> Encoder:
        old = self.projection
        projection = Projection(take_rows(old.scale, places), take_rows(old.mean, places), take_rows(old.axes, places))
        return Encoder(projection, self.profiles, self.overlaps)

    @property
    def retained_share(self) -> float:
        """How much of the PCA the genes still carry."""
        return float((self.projection.axes**2).sum() / np.trace(self.overlaps)) if self.overlaps.any() else 1.0

    def restored(self) -> Encoder:
        """After a loss of genes: the encoder whose components best explain the genes that are left."""
        if self.retained_share >= 0.9999:
            return self
        axes = self.projection.axes
        correction = np.linalg.lstsq((axes.T @ axes).astype(np.float64), self.overlaps, rcond=1e-6)[0]
        return replace(self, projection=replace(self.projection, axes=axes @ correction.astype(np.float32)))


class EncodedSample(NamedTuple):
    encoder: Encoder
    factors: np.ndarray
    landmark_of: np.ndarray  # each cell's nearest landmark


def fit_encoder(
    sample: Sample,
    folds: Folds,
    evidence: np.ndarray,
    resolution: Resolution,
    further: FurtherAxes | None,
    dataset: Dataset,
) -> EncodedSample:
    """The global encoder."""
    if not evidence.any():
        return _blank_encoder(sample)
    workers = dataset.workers
    embedding = sample.cells.embedding
    if embedding is None:
        axes, signal_share = fit_pca(sample, folds.points, folds.signal_share, workers)
    else:
        axes = np.zeros((len(evidence), 0), np.float32)
        signal_share = np.ones(embedding.shape[1])
    n_components = axes.shape[1]
    if further is not None:
        axes = np.hstack([axes, further(sample, dataset.rng())])
    projection = Projection(sample.gene_scale, sample.feature_means, axes)
    projected = projection(sample.features.by_cell, workers)
    points = np.ascontiguousarray(projected[:, :n_components] if embedding is None else embedding)
    profiles, landmark_of = fit_profiles(sample, evidence, points, signal_share, resolution, dataset.seed, workers)
    encoder = Encoder.of(projection, profiles)

    def factors_of(part: slice) -> np.ndarray:
        return encoder.factors_from(projected[part], None if embedding is None else embedding[part], sample.signal.umi)

    return EncodedSample(encoder, np.vstack(workers.map(factors_of, slices(len(points), 1024))), landmark_of)


def _blank_encoder(sample: Sample) -> EncodedSample:
    embedding = sample.cells.embedding
    axes = np.zeros((len(sample.totals), 1 if embedding is None else 0), np.float32)
    profiles = Profiles.blank(1 if embedding is None else embedding.shape[1])
    encoder = Encoder.of(Projection(sample.gene_scale, sample.feature_means, axes), profiles)
    return EncodedSample(encoder, np.zeros((len(sample.cells), 1), np.float32), np.zeros(len(sample.cells), int))


def fit_pca(
    sample: Sample, guess: np.ndarray, confirmed_share: np.ndarray, workers: Workers
) -> tuple[np.ndarray, np.ndarray]:
    """The principal axes, each scaled by the root of the share of it that is signal; and those shares.

    `guess` is the cells in earlier components, of which held-out genes confirmed the `confirmed_share`.
    """
    start = orthonormal(guess - guess.mean(axis=0))[:, :N_COMPONENTS]
    axes, points = sample.features.components(sample.tested, start, 1 if len(start) >= MANY_CELLS else 2, workers)
    axes, share = principal_axes(axes, points, min(int(sample.tested.sum()), len(points)) // 3)
    # The geometric mean of the in-sample share, which is too high where genes are few, and the cross-validated one,
    # which is too low in weak components.
    share = np.sqrt(share * np.maximum(confirmed_share[: len(share)] + 0.02, 1e-4), dtype=np.float32)
    return axes * np.sqrt(share), share


def fit_profiles(
    sample: Sample,
    evidence: np.ndarray,
    points: np.ndarray,
    signal_share: np.ndarray,
    resolution: Resolution,
    seed: int,
    workers: Workers,
) -> tuple[Profiles, np.ndarray]:
    """Also returns each cell's nearest landmark. `signal_share` is the share of each component that is not noise."""
    rng = np.random.default_rng(seed)
    umi = sample.signal.umi
    informative, landmarks = workers.both(
        partial(_informative_genes, sample, evidence, points, signal_share, resolution.n_genes, workers),
        partial(fit_landmarks, points, min(len(points) // 4, resolution.n_landmarks), rng),
    )
    genes, slopes, unit = informative
    rates, landmark_of = _rates_near(landmarks, sample, genes, points, workers)
    floor = resolution.floor
    if umi:
        floor = max(floor, min(FLOOR_MOLECULES / np.median(sample.signal.exposure), 1))
    near = np.ascontiguousarray(resolution.share * rates / unit + floor, np.float32)
    slopes = np.ascontiguousarray((1 - resolution.share) * slopes / unit, np.float32)

    order, turn = evenly(landmark_of, rng)
    examples = points[order[turn < 6]]  # a few cells of every landmark, so that no rare type is missed
    values = np.empty((len(examples), len(genes)), np.float32)

    def smooth(part: slice) -> None:
        np.concatenate(list(_smooth_profiles(examples[part], landmarks, near, slopes, umi)), out=values[part])

    workers.map(smooth, workers.shares(len(examples)))
    middle = values.mean(axis=0)
    values -= middle
    rotation = _leading_axes(values, resolution.n_factors, rng, workers) / np.float32(np.sqrt(len(genes)))
    return Profiles(landmarks, near, slopes, rotation, middle @ rotation), landmark_of


def _informative_genes(
    sample: Sample, evidence: np.ndarray, points: np.ndarray, signal_share: np.ndarray, count: int, workers: Workers
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The genes that the components explain best, their slopes on those, and the unit of their values in a profile."""
    genes = np.flatnonzero(evidence)
    slopes, explained = _regression(sample, genes, points, signal_share, workers)
    if sample.signal.umi:
        unit = sample.totals[genes] / sample.signal.exposure.sum(dtype=np.float64)
        merit = explained / unit * np.minimum(sample.totals[genes] / 30, 1)  # rare genes vary much by chance
    else:
        unit = np.full(len(genes), np.sqrt(explained.max() / len(points) + 1e-9))
        merit = explained
    best = np.sort(np.argsort(-merit, kind="stable")[:count])
    return genes[best], slopes[:, best], unit[best]


def _rates_near(
    landmarks: np.ndarray, sample: Sample, genes: np.ndarray, points: np.ndarray, workers: Workers
) -> tuple[np.ndarray, np.ndarray]:
    """Landmarks × genes: the rates in the cells around each landmark. Also each cell's nearest landmark."""
    parts = workers.map(lambda part: landmark_shares(points[part], landmarks, ADD_WIDTH), slices(len(points), 1024))
    shares = sp.vstack(parts, format="csr")

    def pooled(part: slice) -> np.ndarray:
        return sparse_product(take_rows(sample.by_gene, genes[part]), shares)

    totals = np.vstack(workers.map(pooled, slices(len(genes), 128)))
    exposure = shares.T @ sample.signal.exposure + 1e-9
    return totals.T / exposure[:, None], shares.indices[shares.indptr[:-1]]


def _regression(
    sample: Sample, genes: np.ndarray, points: np.ndarray, signal_share: np.ndarray, workers: Workers
) -> tuple[np.ndarray, np.ndarray]:
    """The genes' least-squares slopes on the components, whose noise is discounted; and the variation explained."""
    exposure = sample.signal.exposure.astype(np.float64)
    middle = exposure @ points / exposure.sum()
    centred = points - middle
    gram = (centred.T * exposure) @ centred
    # Triangular, so that each direction keeps its component's share of signal.
    whitening = np.linalg.inv(np.linalg.cholesky(gram + (1e-9 * np.trace(gram) + 1e-12) * np.eye(len(gram)))).T
    scores = product(sample.by_gene, centred @ whitening, workers, genes) * signal_share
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
