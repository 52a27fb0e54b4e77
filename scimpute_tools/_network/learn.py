"""Learning a network: the lasso with stability selection, and a least-squares refit."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.dense import reciprocal, unit_rows
from .._numerics.products import aligned_zeros
from .._numerics.simd import dense_product
from .._numerics.workers import Workers, slices, with_progress
from .._problems import check_count, check_number
from .lasso import STRIP, Tallies, tally_selections

MIN_SAMPLES = 12
_TARGETS = 256  # in one piece of work

_FLAT = 0.01  # with less than this share of its length, a gene counts as constant in a subsample


@dataclass(frozen=True)
class Stability:
    """The settings of stability selection with complementary pairs (Shah & Samworth 2013, the unimodal bound)."""

    cutoff: float = 0.6
    pfer: float = 0.05
    n_pairs: int = 50

    def __post_init__(self) -> None:
        check_count("n_pairs", self.n_pairs, 2, 10_000)
        if not (lowest := 0.5 + 1 / (2 * self.n_pairs)) < self.cutoff <= 1:
            raise ValueError(
                f"With n_pairs={self.n_pairs}, cutoff must be above {lowest:.3g} and at most 1, not {self.cutoff!r}."
            )
        check_number("pfer", self.pfer, positive=True)

    def bound(self, size: int, n_predictors: int) -> float:
        """On the expected number of false predictors of one target, if each fit selects up to `size`."""
        slack = 1 / (2 * self.n_pairs)
        if self.cutoff <= 0.75:
            return size**2 / n_predictors / (2 * (2 * self.cutoff - 1 - slack))
        return size**2 / n_predictors * 4 * (1 - self.cutoff + slack) / (1 + 2 * slack)

    def size(self, n_predictors: int, n_samples: int) -> int:
        """The most predictors that one fit may select."""
        least = self.bound(1, n_predictors)
        valid = n_predictors * np.sqrt(self.cutoff - 0.5)  # the bound holds up to here
        size = int(min(np.sqrt(self.pfer / least) + 1e-9, valid, n_samples // 2 - 2))
        if size < 1:
            raise ValueError(
                f"With only {n_predictors + 1} usable genes, no predictor can be selected at pfer={self.pfer}. "
                f"Use more genes, or a pfer above {least:.3g}."
            )
        return size

    def room(self, size: int, n_genes: int) -> int:
        """The most predictors that one target can select in all its fits, its copy number included."""
        return min(n_genes, 2 * self.n_pairs * size + 1)

    def bytes_needed(self, n_genes: int, n_samples: int) -> int:
        room = self.room(self.size(n_genes - 1, n_samples), n_genes)
        return n_genes * (8 * (n_genes + 2 * STRIP) + 6 * room + 24 * n_samples)


def learn(
    values: np.ndarray, copy_number: np.ndarray | None, stability: Stability, seed: int, workers: Workers
) -> tuple[sp.csr_matrix, sp.csr_matrix]:
    """Weights and selection frequencies, targets × predictors. The diagonal is each gene's own copy number.

    Both inputs are genes × samples, in float32 and centred.
    """
    frequency = selection_frequencies(values, copy_number, stability, seed, workers)
    weights = sp.csr_matrix(frequency >= np.float32(stability.cutoff), dtype=np.float32)

    def refit(targets: slice) -> None:
        for target in range(targets.start, targets.stop):
            entries = slice(*weights.indptr[target : target + 2])
            genes = weights.indices[entries]
            if len(genes) == 0:
                continue
            predictors = values[genes].astype(np.float64)
            if copy_number is not None:
                predictors[genes == target] = copy_number[target]
            weights.data[entries] = np.linalg.lstsq(predictors.T, values[target], rcond=None)[0]

    workers.map(refit, slices(len(values), _TARGETS))
    return weights, frequency


def selection_frequencies(
    values: np.ndarray, copy_number: np.ndarray | None, stability: Stability, seed: int, workers: Workers
) -> sp.csr_matrix:
    """Targets × predictors: the share of the subsamples in which the lasso selects the predictor."""
    n_genes, n_samples = values.shape
    size = stability.size(n_genes - 1, n_samples)
    n_fits = 2 * stability.n_pairs
    smallest = 0.01 if n_samples // 2 < n_genes - 1 else 1e-4  # as in glmnet
    selected = np.zeros((n_genes, stability.room(size, n_genes)), np.uint32)
    selected[:, 0] = np.arange(n_genes)
    counts = np.zeros(selected.shape, np.uint16)
    n_selected = np.ones(n_genes, np.int64)
    order = _similar_together(values := unit_rows(values), np.arange(n_genes))
    values = values[order]
    copies = None if copy_number is None else unit_rows(copy_number[order])

    def fit(subsample: Subsample, targets: slice) -> None:
        copy_correlations = np.zeros((1, n_genes), np.float32)
        if copies is not None and copies[targets].any():
            copy_correlations = standardized(copies[targets], subsample.samples)[0] @ subsample.values.T
        tallies = Tallies(selected[targets], counts[targets], n_selected[targets])
        tally_selections((subsample.correlations, subsample.rounded), copy_correlations, size, smallest, tallies)

    pairs = complementary_pairs(values, stability.n_pairs, np.random.default_rng(seed), workers)
    for pair in with_progress(pairs, stability.n_pairs, "learn_network"):
        for subsample in pair:
            workers.map(partial(fit, subsample), slices(n_genes, _TARGETS))
    targets, places = counts.nonzero()
    shares = (counts[targets, places] / n_fits).astype(np.float32)
    return sp.csr_matrix((shares, (order[targets], order[selected[targets, places]])), shape=(n_genes, n_genes))


def _similar_together(values: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """`genes`, split again and again along their first component. Similar genes share predictors, and so the cache."""
    if len(genes) <= 16:
        return genes
    centred = values[genes]
    centred -= centred.mean(axis=0)
    axis = centred[0]
    for _ in range(4):
        axis = unit_rows((centred @ axis)[None] @ centred)[0]
    parts = np.array_split(genes[np.argsort(centred @ axis, kind="stable")], 2)
    return np.concatenate([_similar_together(values, part) for part in parts])


@dataclass(frozen=True)
class Subsample:
    samples: np.ndarray
    values: np.ndarray  # genes × those samples, standardized
    correlations: np.ndarray  # laid out as `lasso` reads them, with the genes padded to whole strips
    rounded: np.ndarray  # likewise


def standardized(values: np.ndarray, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Those columns, with rows centred and of length 1; and the rows' means and lengths before that.

    Of rows that had length 1, those now flat become 0.
    """
    part = values.take(samples, axis=1)
    part -= (mean := part.mean(axis=1))[:, None]
    length = np.sqrt(np.einsum("ij,ij->i", part, part))
    part *= reciprocal(length, _FLAT)[:, None]
    return part, mean, length


def complementary_pairs(
    values: np.ndarray, n_pairs: int, rng: np.random.Generator, workers: Workers
) -> Iterator[tuple[Subsample, Subsample]]:
    """Random splits of the samples in two. Each pair overwrites the correlations of the one before.

    `values` are genes × samples, with rows centred and of length 1. Only the first subsample of a pair takes a matrix
    product: the second is what it leaves of the whole.
    """
    n_genes, n_samples = values.shape
    values = np.pad(values, [(0, -n_genes % STRIP), (0, 0)])
    strips = slices(len(values), STRIP)[::-1]  # the longest first, so that the threads end together
    whole, *exact = (aligned_zeros((sum(strip.stop for strip in strips), STRIP)) for _ in range(3))
    rounded = np.empty((2, len(values), len(values)), np.int8)
    workers.map(lambda strip: dense_product(values[: strip.stop], _table(values, strip), _of(whole, strip)), strips)
    for _ in range(n_pairs):
        samples = np.split(rng.permutation(n_samples), [n_samples // 2])
        (first, mean, length), (second, _, rest) = workers.map(partial(standardized, values), samples)
        between = mean * np.float32(np.sqrt(n_samples * len(samples[0]) / len(samples[1])))
        terms = np.array([length, between, reciprocal(rest, _FLAT)])
        workers.map(partial(_correlate, first, terms, whole, exact, rounded), strips)
        yield (
            Subsample(samples[0], first[:n_genes], exact[0], rounded[0]),
            Subsample(samples[1], second[:n_genes], exact[1], rounded[1]),
        )


def _table(values: np.ndarray, strip: slice) -> np.ndarray:
    table = aligned_zeros((values.shape[1], STRIP))
    table[:] = values[strip].T
    return table


def _of(triangle: np.ndarray, strip: slice) -> np.ndarray:
    """The rows of a triangle that hold this strip of columns."""
    return triangle[strip.start * strip.stop // (2 * STRIP) :][: strip.stop]


def _correlate(
    first: np.ndarray, terms: np.ndarray, whole: np.ndarray, exact: list[np.ndarray], rounded: np.ndarray, strip: slice
) -> None:
    """One square after another, each finished while it is in the cache."""
    table = _table(first, strip)
    for rows in slices(strip.stop, STRIP):
        total, *squares = (_of(triangle, strip)[rows] for triangle in (whole, *exact))
        dense_product(first[rows], table, squares[0])
        _complement(total, squares[0], terms, rows.start, strip.start, squares[1])
        for square, matrix in zip(squares, rounded, strict=True):
            _round(square, rows.start, strip.start, matrix)


@kernel
def _complement(whole: np.ndarray, first: np.ndarray, terms: np.ndarray, top: int, left: int, out: np.ndarray) -> None:
    """Cross-products of the whole are those within each subsample, plus a term for the difference of their means."""
    length, between, scale = terms[0, left:], terms[1, left:], terms[2, left:]
    for i in range(len(out)):
        own_length, own_between, own_scale = terms[0, top + i], terms[1, top + i], terms[2, top + i]
        for j in range(out.shape[1]):
            rest = whole[i, j] - first[i, j] * own_length * length[j] - own_between * between[j]
            out[i, j] = rest * own_scale * scale[j]


@kernel
def _round(square: np.ndarray, top: int, left: int, matrix: np.ndarray) -> None:
    """Write a square of correlations into the int8 `matrix`, and its mirror image as well."""
    side = len(square)
    one = np.float32(np.iinfo(np.int8).max)
    # For the mirror image, eight rows are packed into one of 64-bit words, and then move together.
    packed = np.zeros((side // 8, side), np.uint64)
    words = matrix.view(np.uint64)
    for row in range(side):
        out = matrix[top + row, left:]
        word = packed[row // 8]
        shift = np.uint64(8 * (row % 8))
        for column in range(side):
            value = np.int32(np.rint(min(max(square[row, column] * one, -one), one)))
            out[column] = value
            word[column] |= np.uint64(value & 255) << shift
    for column in range(side):
        mirrored = words[left + column, top // 8 :]
        for at in range(len(packed)):
            mirrored[at] = packed[at, column]
