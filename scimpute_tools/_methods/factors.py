"""The default method: filled and denoised values, as two views of the factor model."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .._engine.cells import Cells, unlogged
from .._engine.fill import add_columns
from .._engine.model import IMPUTED, Estimate, Fit
from .._factors.model import FactorModel
from .._factors.sample import Sample, Signal, exposure_of
from .._numerics.workers import Workers, spaced
from .subspaces import find_subspaces

N_TRAINING_GENES = 500
#: The weight of a measured logarithm in its denoised value. Reads cannot tell how much of it is the cell's own signal.
OWN_LOGARITHM = 1 / 3


@dataclass(frozen=True)
class FactorView:
    """Given its count y and the expected μ, a cell's true mean is expected to be (μ + φy) / (1 + φ)."""

    model: FactorModel
    genes: np.ndarray
    own: FactorModel  # over `genes`
    denoise: bool
    keep_off: bool

    def predict(self, cells: Cells) -> Estimate:
        placed, umi = self.model.place(cells), self.model.umi
        trust = 1 / (1 + self.own.genes.dispersion * umi)
        values = self.own.rates(placed, exposure_of(placed.size, umi), trust, self.keep_off)
        if self.denoise:
            weights, kept = (1 - trust, 1.0) if umi else (OWN_LOGARITHM * trust, 1 - OWN_LOGARITHM)
            add_columns(values, Signal.of(cells, placed.size, umi).values, self.genes, weights, kept)
        if not umi:
            values = unlogged(values, 1e6 / placed.size)
        return Estimate(values, depth=placed.size / self.model.size_factor)


def view_of(model: FactorModel, wanted: np.ndarray, denoise: bool, keep_off: bool) -> Fit:
    """With `denoise`, estimate every entry. With `keep_off`, estimate zero where a gene is off."""
    modelled = model.genes.level > 0
    # Molecules have a known noise that can be taken out of any gene. In logarithms it cannot be told from signal.
    genes = np.flatnonzero(wanted & modelled & (model.genes.evidence | (denoise and model.umi)))
    status = np.select(
        [~model.genes.is_known, ~modelled, model.genes.evidence],
        ["not in the model", "too rare", IMPUTED],
        "no evidence",
    )
    view = FactorView(model, genes, model.with_genes(genes), denoise, keep_off)
    return Fit(view, status.astype(object), scores={"reliability": model.genes.reliability})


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
