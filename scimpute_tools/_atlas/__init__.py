"""A map of which cells are alike, shared by the default method and the "neighbors" detector.

The genes are dealt into folds, and each fold has a map drawn from the other folds' genes, so that no gene ever vouches
for itself. A bounded number of landmarks stand in for neighbour lists, so that placing a cell costs the same whatever
the size of the data.
"""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.population import SAMPLE_SIZE, Population
from .._engine.sparse import row_sums
from .._problems import Declined
from .embedding import Features, Projection, fit_features, fit_projection
from .evidence import with_evidence
from .landmarks import Landmarks, fit_landmarks
from .signal import Signal

N_FOLDS = 4
MIN_CELLS = 20
MIN_GENES = 20
MIN_DETECTIONS = 3
#: Deep data get a smaller sample, so that it holds about this many non-zeros at most.
SAMPLE_ENTRIES = 20_000_000


@dataclass(frozen=True)
class Fold:
    genes: np.ndarray  # those of its genes that vary with the map, rising
    projection: Projection | None  # None where the user's embedding is the map
    landmarks: Landmarks


@dataclass(frozen=True)
class Placed:
    """Cells on one fold's map."""

    size: np.ndarray  # as `Signal.size`
    points: np.ndarray
    own: sp.csr_matrix  # their signal in the fold's genes
    features: sp.csr_matrix  # of all genes
    in_sample: np.ndarray  # per cell: was it fitted on, so that its own values must be left out of its predictions
    half: np.ndarray  # per cell, 0 or 1: splits the sample evenly

    def __getitem__(self, part: slice) -> Placed:
        return Placed(*(getattr(self, field.name)[part] for field in fields(self)))


@dataclass(frozen=True)
class Atlas:
    features: Features
    folds: list[Fold]
    sample_rows: np.ndarray
    tested: np.ndarray  # per gene: detected often enough to be tested
    means: np.ndarray  # per gene, its rate in the whole sample

    @property
    def genes(self) -> np.ndarray:
        """The genes with evidence: their counts follow the other genes' further than chance allows."""
        return np.sort(np.concatenate([fold.genes for fold in self.folds]))

    def place(self, cells: Cells) -> list[Placed]:
        signal = Signal.of(cells)
        features = self.features(signal)
        found = np.searchsorted(self.sample_rows, cells.rows).clip(max=len(self.sample_rows) - 1)
        in_sample, half = self.sample_rows[found] == cells.rows, found % 2
        placed = []
        for fold in self.folds:
            points = np.asarray(cells.embedding) if fold.projection is None else fold.projection(features)
            placed.append(Placed(signal.size, points, signal.values[:, fold.genes], features, in_sample, half))
        return placed


def fit_atlas(population: Population) -> tuple[Atlas, list[Placed]]:
    """The atlas of a population, and the sample that it was fitted on, placed on each fold's map."""
    population.require(MIN_CELLS, MIN_GENES)
    if "atlas" not in population.memo:
        size = np.clip(SAMPLE_ENTRIES / population.genes_per_cell.mean(), 2000, SAMPLE_SIZE)
        population.memo["atlas"] = _fit(_distinct(population.sample(int(size))), population)
    return population.memo["atlas"]


def _distinct(sample: Cells) -> Cells:
    """Without copies of cells, which would vouch for each other's noise. Nearly empty cells can be equal by chance."""
    digest = sample.counts @ np.random.default_rng(0).random(sample.counts.shape[1])
    keep = np.diff(sample.counts.indptr) < MIN_GENES
    keep[np.unique(digest, return_index=True)[1]] = True
    if keep.sum() < MIN_CELLS:
        raise Declined(f"too few distinct cells to learn from ({keep.sum()}).", "too few cells")
    return sample if keep.all() else sample[np.flatnonzero(keep)]


def _fit(sample: Cells, population: Population) -> tuple[Atlas, list[Placed]]:
    signal = Signal.of(sample)
    by_gene = signal.values.T.tocsr()
    detections = np.diff(by_gene.indptr)
    tested = detections >= MIN_DETECTIONS
    fold_of = np.full(len(tested), -1)
    fold_of[np.flatnonzero(tested)[np.argsort(detections[tested], kind="stable")]] = np.arange(tested.sum()) % N_FOLDS
    features = fit_features(signal, by_gene)
    values = features(signal)
    values_by_gene = values.T.tocsr() if signal.umi else by_gene

    def fit_fold(fold: int) -> tuple[Fold, Placed]:
        rng = np.random.default_rng([population.seed, fold])
        projection = fit_projection(values, values_by_gene, tested & (fold_of != fold), rng)
        genes = np.flatnonzero(fold_of == fold)
        # The user's embedding was made from the very genes that are tested, so it cannot be the only witness.
        maps = [projection(values)] if sample.embedding is None else [projection(values), sample.embedding]
        for points in maps:
            genes = with_evidence(genes, by_gene, signal, points)
        own, order = by_gene[genes].T.tocsr(), np.arange(len(sample))
        placed = Placed(signal.size, maps[-1], own, values, np.ones(len(sample), bool), order % 2)
        return Fold(genes, projection if sample.embedding is None else None, fit_landmarks(maps[-1], rng)), placed

    folds, placed = zip(*population.workers.map(fit_fold, range(N_FOLDS), "Mapping"), strict=True)
    means = row_sums(by_gene) / signal.size.sum(dtype=np.float64)
    return Atlas(features, list(folds), sample.rows, tested, means.astype(np.float32)), list(placed)
