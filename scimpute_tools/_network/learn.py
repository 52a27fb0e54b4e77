"""Learning a network: the lasso with stability selection, and a least-squares refit."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.sparse as sp

from .._numerics.dense import unit_rows
from .._numerics.workers import Workers, slices, with_progress
from .._problems import check_count, check_number
from .lasso import STRIP, Tallies, tally_selections
from .subsamples import Subsample, complementary_pairs, standardized

MIN_SAMPLES = 12
_TARGETS = 256  # in one piece of work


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
    size, n_fits = stability.size(n_genes - 1, n_samples), 2 * stability.n_pairs
    smallest = 0.01 if n_samples // 2 < n_genes - 1 else 1e-4  # as in glmnet
    seen = np.zeros((n_genes, stability.room(size, n_genes)), np.uint32)
    seen[:, 0] = np.arange(n_genes)
    counts, n_seen = np.zeros(seen.shape, np.uint16), np.ones(n_genes, np.int64)
    order = _similar_together(values := unit_rows(values), np.arange(n_genes))
    values, copies = values[order], None if copy_number is None else unit_rows(copy_number[order])

    def fit(subsample: Subsample, targets: slice) -> None:
        own = np.zeros((1, n_genes), np.float32)
        if copies is not None and copies[targets].any():
            own = standardized(copies[targets], subsample.samples)[0] @ subsample.values.T
        tallies = Tallies(seen[targets], counts[targets], n_seen[targets])
        tally_selections((subsample.correlations, subsample.rounded), own, size, smallest, tallies)

    pairs = complementary_pairs(values, stability.n_pairs, np.random.default_rng(seed), workers)
    for pair in with_progress(pairs, stability.n_pairs, "learn_network"):
        for subsample in pair:
            workers.map(partial(fit, subsample), slices(n_genes, _TARGETS))
    targets, places = counts.nonzero()
    shares = (counts[targets, places] / n_fits).astype(np.float32)
    return sp.csr_matrix((shares, (order[targets], order[seen[targets, places]])), shape=(n_genes, n_genes))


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
