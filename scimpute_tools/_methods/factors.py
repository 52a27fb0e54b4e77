"""The default method: filled and denoised values, as two views of the factor model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._engine.cells import Cells, unlogged
from .._engine.model import IMPUTED, Estimate, Fit
from .._factors.logarithms import denoised_reads
from .._factors.model import FittedModel
from .._factors.molecules import behind_zeros, denoised
from .._factors.placement import Placement
from .._factors.sample import Sample
from .._numerics.sparse import select_columns
from .._numerics.workers import Workers, spaced
from .subspaces import find_subspaces

N_TRAINING_GENES = 500


@dataclass(frozen=True)
class View:
    """What is estimated."""

    denoises: bool  # every entry, and not the zeros alone
    keep_ambient: bool  # as a sequencer would count it, and not the cell's own molecules
    keep_off: bool = False  # a zero stays where its gene is off. Otherwise another detector chooses among the zeros


@dataclass(frozen=True)
class FactorView:
    model: FittedModel
    genes: np.ndarray
    chosen: FittedModel  # over `genes`
    view: View

    def predict(self, cells: Cells) -> Estimate:
        placed = self.model.place(cells)
        values = self._molecules(cells, placed) if self.model.umi else self._reads(cells, placed)
        return Estimate(values, depth=placed.size / self.model.size_factor)

    def _molecules(self, cells: Cells, placed: Placement) -> np.ndarray:
        expected = self.chosen.rates(placed, placed.size.astype(np.float32), keep_off=self.view.keep_off)
        noise = self.chosen.noise(placed)
        if not self.view.denoises:
            return behind_zeros(expected, noise, self.view.keep_ambient)
        counts = select_columns(cells.counts, np.arange(len(cells)), self.genes)
        return denoised(expected, counts, noise, self.view.keep_ambient)

    def _reads(self, cells: Cells, placed: Placement) -> np.ndarray:
        if self.view.denoises:
            return denoised_reads(self.chosen, self.genes, cells, placed)
        return unlogged(self.chosen.rates(placed, keep_off=self.view.keep_off), 1e6 / placed.size)


def view_of(model: FittedModel, wanted: np.ndarray, view: View) -> Fit:
    modelled = model.genes.level > 0
    # Molecules have a known noise that can be taken out of any gene. In logarithms it cannot be told from signal.
    genes = np.flatnonzero(wanted & modelled & (model.genes.evidence | (view.denoises and model.umi)))
    status = np.select(
        [~model.genes.is_known, ~modelled, model.genes.evidence],
        ["not in the model", "too rare", IMPUTED],
        "no evidence",
    )
    estimator = FactorView(model, genes, model.with_genes(genes), view)
    return Fit(estimator, status.astype(object), scores={"reliability": model.genes.reliability})


def subspace_axes(sample: Sample, rng: np.random.Generator) -> np.ndarray:
    """Genes × scISR's subspaces of the genes with the fewest zeros. Each axis sums its genes, standardised."""
    detections = np.diff(sample.by_gene.indptr)
    training = np.sort(np.argsort(-detections, kind="stable")[: min(N_TRAINING_GENES, sample.tested.sum())])
    values = sample.features.by_cell[spaced(np.arange(len(sample.cells)), 5000)][:, training].toarray()
    spread = np.maximum(values.std(axis=0), 1e-3)
    values = (values - values.mean(axis=0)) / spread
    labels = find_subspaces(values, range(2, 6), rng, Workers(1)).labels
    members = np.eye(labels.max() + 1)[labels]
    axes = np.zeros((len(detections), members.shape[1]), np.float32)
    # As wide as a weak factor, since the loadings' prior is the same for all.
    axes[training] = 0.05 * members / spread[:, None] / np.maximum((values @ members).std(axis=0), 1e-3)
    return axes
