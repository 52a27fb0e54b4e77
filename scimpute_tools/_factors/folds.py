"""Cross-validation over genes: which held-out genes vary with a PCA of the others, and its signal fractions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._jit import kernel
from .._numerics.components import orthonormal, residuals
from .._numerics.products import product, rows_of
from .._numerics.sparse import row_minima, row_sums, take_rows, transposed, with_data
from .._numerics.workers import Workers, spaced
from .evidence import with_evidence
from .sample import N_COMPONENTS, Sample, Signal

#: The cells' sizes, and for logarithms their log depths.
Nuisance = tuple[np.ndarray, np.ndarray | None]

N_FOLDS = 4
#: From this many cells on, the components stand further above the noise, and are found in fewer rounds.
MANY_CELLS = 6000
#: Genes with this many detections among so many cells are first tested in those alone, at this share of the error rate.
PILOT_DETECTIONS, PILOT_CELLS, PILOT_ERRORS = 50, 2500, 0.01
#: In standard errors. Chance seldom reaches this in any of a PCA's components.
LEAST_Z = 3.5


class HeldOut(NamedTuple):
    """A PCA of all genes but those of one fold."""

    genes: np.ndarray  # of the fold
    points: np.ndarray  # cells × components
    confirmed: np.ndarray  # per component, as much of its variance as the fold's genes confirm
    variance: np.ndarray  # per component


@dataclass(frozen=True)
class Folds:
    held_out: list[HeldOut]

    @property
    def points(self) -> np.ndarray:
        """Cells × the components of all folds."""
        return np.hstack([fold.points for fold in self.held_out])

    @property
    def signal_share(self) -> np.ndarray:
        """For the first component, the second and so on: the share of it that other genes confirm."""
        confirmed = np.sum([fold.confirmed for fold in self.held_out], axis=0)
        return confirmed / (np.sum([fold.variance for fold in self.held_out], axis=0) + 1e-9)


def fit_folds(sample: Sample, dataset: Dataset) -> Folds:
    """The genes are dealt into folds, and each fold gets a PCA of the others."""
    fold_of = deal_genes(sample)
    spread = _spread(sample)

    def shared_start(pair: int) -> np.ndarray:
        neither = sample.tested & (fold_of % 2 != pair)
        return sample.features.components(neither, random_start(sample, dataset.seed, pair), 2)[1]

    # Among many cells, two folds share the first rounds, on the genes of neither.
    starts = dataset.workers.map(shared_start, range(2)) if len(sample.cells) >= MANY_CELLS else None

    def fit(fold: int) -> HeldOut:
        if starts:
            return held_out_pca(sample, fold_of == fold, starts[fold % 2], 1, spread)
        return held_out_pca(sample, fold_of == fold, random_start(sample, dataset.seed, fold), 4, spread)

    return Folds(dataset.workers.map(fit, range(N_FOLDS), "Components"))


def deal_genes(sample: Sample) -> np.ndarray:
    """Each gene's fold, so that all folds have alike detection rates; -1 for a gene that is not tested."""
    tested = sample.tested
    folds = np.full(len(tested), -1)
    order = np.flatnonzero(tested)[np.argsort(np.diff(sample.by_gene.indptr)[tested], kind="stable")]
    folds[order] = np.arange(len(order)) % N_FOLDS
    return folds


def random_start(sample: Sample, seed: int, fold: int) -> np.ndarray:
    return np.random.default_rng([seed, fold]).standard_normal((len(sample.cells), N_COMPONENTS), np.float32)


def fold_evidence(sample: Sample, folds: Folds, error_share: float, dataset: Dataset) -> np.ndarray:
    """Per gene: whether it varies with the PCA that was fitted without it."""
    cells = sample.cells
    group = dataset.groups.named(sample.group)
    of_cells = nuisances(cells, sample.signal, sample.totals)
    test = EvidenceTest(sample.by_gene, group, of_cells)
    pilot_cells = spaced(np.arange(len(cells)), PILOT_CELLS)
    pilot = test.among(pilot_cells, sample.signal.values, dataset.workers) if len(cells) >= MANY_CELLS else None

    def passed_on(points: np.ndarray, genes: np.ndarray) -> np.ndarray:
        if pilot is None:
            return test.passed(genes, points, error_share)
        # An abundant gene's evidence is plain in a few thousand cells, and such genes have most of the values.
        abundant = genes[np.diff(pilot.by_gene.indptr)[genes] >= PILOT_DETECTIONS]
        plain = pilot.passed(abundant, points[pilot_cells], PILOT_ERRORS * error_share)
        return np.union1d(plain, test.passed(np.setdiff1d(genes, plain), points, (1 - PILOT_ERRORS) * error_share))

    def passed(fold: HeldOut) -> np.ndarray:
        genes = passed_on(fold.points, fold.genes)
        # The user's embedding was made from the very genes that are tested, so it cannot be the only test.
        return genes if cells.embedding is None else passed_on(cells.embedding, genes)

    evidence = np.zeros(len(sample.totals), bool)
    evidence[np.concatenate(dataset.workers.map(passed, folds.held_out, "Testing"))] = True
    return evidence


def held_out_pca(
    sample: Sample, in_fold: np.ndarray, start: np.ndarray, n_rounds: int, spread: np.ndarray | None = None
) -> HeldOut:
    """`in_fold` masks the genes that are held out. `spread` spares the work of `_spread`."""
    genes = np.flatnonzero(in_fold)
    spread = _spread(sample) if spread is None else spread
    points = sample.features.components(sample.tested & ~in_fold, start, n_rounds)[1]
    directions = orthonormal(points - points.mean(axis=0))
    observed, by_chance = _variance_along(directions, sample, genes, spread)
    variance = ((directions.T @ points) ** 2).sum(axis=1)
    return HeldOut(genes, points, (N_FOLDS - 1) * (observed - by_chance), variance)


def shows_structure(sample: Sample, held_out: HeldOut) -> bool:
    """Whether the held-out genes vary along some component beyond chance. All features follow the depth a little."""
    depth = np.vander(np.log(sample.signal.size), 3)
    directions = orthonormal(residuals(held_out.points, depth)).astype(np.float32)
    observed, by_chance = _variance_along(directions, sample, held_out.genes, _spread(sample))
    return bool((observed > by_chance * (1 + LEAST_Z * np.sqrt(2 / len(held_out.genes)))).any())


def _variance_along(
    directions: np.ndarray, sample: Sample, genes: np.ndarray, spread: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of one fold's `genes` along each direction among the cells, and what chance would give."""
    observed = (product(sample.features.by_gene, directions, rows=genes) ** 2).sum(axis=0)
    return observed, spread @ directions**2 / N_FOLDS


@dataclass(frozen=True)
class EvidenceTest:
    """The test of some cells' genes, against all that must not count as structure."""

    by_gene: sp.csr_matrix
    group: np.ndarray
    nuisances: list[Nuisance]  # a gene must vary against each

    def among(self, cells: np.ndarray, by_cell: sp.csr_matrix, workers: Workers) -> EvidenceTest:
        """The same test on some of the cells. `by_cell` is the transpose of `by_gene`."""
        chosen = [(size[cells], None if depth is None else depth[cells]) for size, depth in self.nuisances]
        return EvidenceTest(transposed(take_rows(by_cell, cells, workers), workers), self.group[cells], chosen)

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
    lowest = row_minima(counts)
    power_mean = (row_sums(with_data(counts, counts.data**-0.5)) / np.diff(counts.indptr)) ** -2
    return [(signal.exposure, -np.log(one_read, dtype=np.float64)) for one_read in (lowest, power_mean)]


def _spread(sample: Sample) -> np.ndarray:
    """Per cell, its squared distance from the mean: what it would add to a direction by chance."""
    mean = sample.feature_means
    return _squared_distances(*rows_of(sample.features.by_cell), mean) + mean @ mean


@kernel
def _squared_distances(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Less the mean's own squared length."""
    totals = np.empty(len(indptr) - 1)
    for cell in range(len(totals)):
        span = slice(indptr[cell], indptr[cell + 1])
        values, genes = data[span], indices[span]
        total = np.float32(0)
        for at in range(len(values)):
            total += values[at] * (values[at] - np.float32(2) * mean[genes[at]])
        totals[cell] = total
    return totals
