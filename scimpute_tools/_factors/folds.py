"""Cross-validation over genes: which held-out genes vary with a PCA of the others, and its signal fractions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._jit import kernel
from .._numerics.components import orthonormal
from .._numerics.products import product, rows_of
from .._numerics.sparse import row_minima, row_sums, with_data
from .evidence import with_evidence
from .sample import N_COMPONENTS, Sample, Signal

#: The cells' sizes, and for logarithms their log depths.
Nuisance = tuple[np.ndarray, np.ndarray | None]

N_FOLDS = 4
#: From this many cells on, the components stand further above the noise, and are found in fewer rounds.
MANY_CELLS = 6000


@dataclass(frozen=True)
class Folds:
    evidence: np.ndarray  # per gene
    maps: np.ndarray  # cells × the components of all folds' maps
    signal: np.ndarray  # for the first component, the second and so on: the share of it that other genes confirm


def fold_maps(sample: Sample, dataset: Dataset) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray]:
    """The genes are dealt into folds. Returns each fold's genes with the map of the others, and `Folds.signal`."""
    folds, spread, workers = deal_genes(sample), _spread(sample), dataset.workers

    def shared_start(pair: int) -> np.ndarray:
        neither = sample.tested & (folds % 2 != pair)
        return sample.features.components(neither, random_start(sample, dataset.seed, pair), 2)[1]

    # Among many cells, two folds share the first rounds, on the genes of neither.
    starts = workers.map(shared_start, range(2)) if len(sample.cells) >= MANY_CELLS else None

    def draw(fold: int) -> tuple[np.ndarray, ...]:
        start, n_rounds = (starts[fold % 2], 1) if starts else (random_start(sample, dataset.seed, fold), 4)
        return held_out_map(sample, folds == fold, start, n_rounds, spread)

    genes, maps, confirmed, fitted = zip(*workers.map(draw, range(N_FOLDS), "Mapping"), strict=True)
    return list(zip(genes, maps, strict=True)), np.sum(confirmed, axis=0) / (np.sum(fitted, axis=0) + 1e-9)


def deal_genes(sample: Sample) -> np.ndarray:
    """Each gene's fold, so that all folds have alike detection rates; -1 for a gene that is not tested."""
    tested, folds = sample.tested, np.full(len(sample.totals), -1)
    order = np.flatnonzero(tested)[np.argsort(np.diff(sample.by_gene.indptr)[tested], kind="stable")]
    folds[order] = np.arange(len(order)) % N_FOLDS
    return folds


def random_start(sample: Sample, seed: int, fold: int) -> np.ndarray:
    return np.random.default_rng([seed, fold]).standard_normal((len(sample.cells), N_COMPONENTS), np.float32)


def fold_evidence(
    sample: Sample, folds: list[tuple[np.ndarray, np.ndarray]], error_share: float, dataset: Dataset
) -> np.ndarray:
    """Per gene: does it vary with the map that was drawn without it."""
    cells, group = sample.cells, sample.group * dataset.groups.are_named
    test = EvidenceTest(sample.by_gene, group, nuisances(cells, sample.signal, sample.totals))

    def passed(fold: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        genes = test.passed(*fold, error_share)
        # The user's embedding was made from the very genes that are tested, so it cannot be the only map.
        return genes if cells.embedding is None else test.passed(genes, cells.embedding, error_share)

    return np.isin(np.arange(len(sample.totals)), np.concatenate(dataset.workers.map(passed, folds, "Testing")))


def held_out_map(
    sample: Sample, fold: np.ndarray, start: np.ndarray, n_rounds: int, spread: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    """A fold's genes, the map of the others, and for each component the variance that the fold confirms, and all."""
    genes, spread = np.flatnonzero(fold), _spread(sample) if spread is None else spread
    points = sample.features.components(sample.tested & ~fold, start, n_rounds)[1]
    directions = orthonormal(points - points.mean(axis=0))
    held_out = (product(sample.features.by_gene, directions, rows=genes) ** 2).sum(axis=0)
    confirmed = (N_FOLDS - 1) * (held_out - spread @ directions**2 / N_FOLDS)
    return genes, points, confirmed, ((directions.T @ points) ** 2).sum(axis=1)


@dataclass(frozen=True)
class EvidenceTest:
    """The test of some cells' genes, against all that must not count as structure."""

    by_gene: sp.csr_matrix
    group: np.ndarray
    nuisances: list[Nuisance]  # a gene must vary against each

    def passed(self, genes: np.ndarray, points: np.ndarray, error_share: float) -> np.ndarray:
        for size, log_depth in self.nuisances:
            if len(genes):
                genes = with_evidence(self.by_gene, genes, size, points, self.group, log_depth, error_share)
        return genes


def nuisances(cells: Cells, signal: Signal, totals: np.ndarray) -> list[Nuisance]:
    if signal.umi:
        # When an abundant gene is high by chance, all others are a smaller share of that cell. So a gene must also
        # vary against a size in which no gene counts for much.
        return [(signal.exposure, None), (signal.values @ (1 / (1 + totals / len(cells))).astype(np.float32), None)]
    # Logarithms follow the depth in any gene, which is no evidence.
    if cells.scale.kind == "counts" or cells.scale.recovered:
        return [(signal.exposure, np.log(cells.depth))]
    # The total of TPM or FPKM says nothing of the depth. The smallest value does, if it stands for one read. Where
    # few molecules were each read many times, a power mean that favours the small values does.
    counts = cells.counts
    lowest, low = row_minima(counts), (row_sums(with_data(counts, counts.data**-0.5)) / np.diff(counts.indptr)) ** -2
    return [(signal.exposure, -np.log(own, dtype=np.float64)) for own in (lowest, low)]


def _spread(sample: Sample) -> np.ndarray:
    """Per cell, its squared distance from the mean: what it would add to a direction by chance."""
    features, mean = sample.features.by_cell, sample.feature_means
    return _squared_distances(*rows_of(features), mean) + mean @ mean


@kernel
def _squared_distances(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Less the mean's own squared length."""
    totals = np.empty(len(indptr) - 1)
    for cell in range(len(totals)):
        own = slice(indptr[cell], indptr[cell + 1])
        values, genes, total = data[own], indices[own], np.float32(0)
        for at in range(len(values)):
            total += values[at] * (values[at] - np.float32(2) * mean[genes[at]])
        totals[cell] = total
    return totals
