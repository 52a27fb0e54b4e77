"""The cells that the model is fitted on, and which of their genes show evidence of structure."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.population import Population
from .._engine.sparse import row_minima, row_sums, transposed
from .._problems import Declined
from .embedding import N_COMPONENTS, Features, damped, feature_scales, features_of
from .evidence import SIGNIFICANCE, structure_pvalues
from .signal import Signal, common_size, sizes_of

MIN_CELLS = 20
MIN_GENES = 20
MIN_DETECTIONS = 3
SAMPLE_CELLS = 20_000
#: Deep data get a smaller sample, so that it holds about this many non-zeros at most.
SAMPLE_ENTRIES = 20_000_000
N_FOLDS = 4


@dataclass(frozen=True)
class Sample:
    cells: Cells
    group: np.ndarray  # per cell
    signal: Signal
    by_gene: sp.csr_matrix  # the signal, transposed
    totals: np.ndarray  # of the signal, per gene
    gene_scale: np.ndarray
    features: Features

    @property
    def tested(self) -> np.ndarray:
        return np.diff(self.by_gene.indptr) >= MIN_DETECTIONS


def draw_sample(population: Population) -> Sample:
    population.require(MIN_CELLS, MIN_GENES)
    cells = _distinct(
        population.sample(int(np.clip(SAMPLE_ENTRIES / population.genes_per_cell.mean(), 2000, SAMPLE_CELLS)))
    )
    signal = Signal.of(cells, sizes_of(cells, common_size(cells)), cells.scale.umi)
    by_gene = transposed(signal.values, population.workers)
    totals = row_sums(by_gene)
    gene_scale = feature_scales(totals, signal.size)
    steps = [
        lambda: features_of(signal, gene_scale),
        lambda: damped(by_gene, gene_scale, 1 / signal.exposure) if signal.umi else by_gene,
    ]
    features = Features(*population.workers.map(lambda step: step(), steps))
    return Sample(cells, population.groups.of_cell[cells.rows], signal, by_gene, totals, gene_scale, features)


def _distinct(cells: Cells) -> Cells:
    """Without copies of cells, which would vouch for each other's noise. Nearly empty cells can be equal by chance."""
    digest = cells.counts @ np.random.default_rng(0).random(cells.counts.shape[1], np.float32)
    keep = np.diff(cells.counts.indptr) < MIN_GENES
    keep[np.unique(np.c_[digest, np.diff(cells.counts.indptr)].view(complex), return_index=True)[1]] = True
    if keep.sum() < MIN_CELLS:
        raise Declined(f"too few distinct cells to learn from ({keep.sum()}).", "too few cells")
    return cells if keep.all() else cells[np.flatnonzero(keep)]


def find_evidence(sample: Sample, population: Population) -> tuple[np.ndarray, np.ndarray]:
    """Per gene, whether it varies with a map that was drawn without it; and those maps, side by side.

    The genes are dealt into folds, and each fold is tested on the map of the others.
    """
    tested, signal, cells = sample.tested, sample.signal, sample.cells
    order = np.flatnonzero(tested)[np.argsort(np.diff(sample.by_gene.indptr)[tested], kind="stable")]
    sizes, log_depth = [signal.exposure], None
    if signal.umi:
        # When an abundant gene is high by chance, all others are a smaller share of that cell. So a gene must also
        # vary against a size in which no gene counts for much.
        sizes.append(signal.values @ (1 / (1 + sample.totals / len(cells))).astype(np.float32))
    else:
        # Logarithms follow the depth in any gene, which is no evidence. The total of TPM or FPKM says nothing of how
        # deeply a cell was read, but its smallest value does.
        whole = cells.scale.kind == "counts" or cells.scale.recovered
        log_depth = np.log(cells.depth if whole else 1 / row_minima(cells.counts).astype(np.float64))

    def test_fold(fold: int) -> tuple[np.ndarray, np.ndarray]:
        genes, others = np.sort(order[fold::N_FOLDS]), tested.copy()
        others[genes] = False
        start = np.random.default_rng([population.seed, fold]).standard_normal((len(cells), N_COMPONENTS), np.float32)
        points = sample.features.components(others, start, n_rounds=4)[1]
        # The user's embedding was made from the very genes that are tested, so it cannot be the only witness.
        for witness in [points] if cells.embedding is None else [points, cells.embedding]:
            for size in sizes:
                pvalues = structure_pvalues(sample.by_gene, genes, size, witness, sample.group, log_depth)
                genes = genes[pvalues < SIGNIFICANCE]
        return genes, points

    genes, maps = zip(*population.workers.map(test_fold, range(N_FOLDS), "Mapping"), strict=True)
    return np.isin(np.arange(len(tested)), np.concatenate(genes)), np.hstack(maps)
