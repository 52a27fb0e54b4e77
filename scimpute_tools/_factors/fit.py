"""Fitting the model, stage by stage."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from .._engine.dataset import Dataset
from .._numerics.heap import release_freed_memory
from .batches import removed_axes
from .compartments import COMPARTMENT_CELLS, LOCAL_ERRORS, Division, first_division, refine_compartments
from .effects import GroupEffects
from .encoder import FurtherAxes, Projection, Resolution, fit_encoder
from .folds import Folds, fit_folds, fold_evidence
from .groups import fit_effects, with_states
from .lacking import not_measured
from .loadings import fit_loadings
from .metacells import Metacells
from .model import FactorModel, Parameters
from .placement import Placement
from .sample import GeneSample, common_size, draw_sample
from .summary import Statistics, summarize, summarize_again

#: With the intercept, the loadings fill whole vector registers.
RESOLUTION = Resolution(n_landmarks=384, n_genes=2000, n_factors=31, share=0.55, floor=0.2)
#: Where compartments have the cells to take care of the rare types, smoother global factors recover more.
COARSE = replace(RESOLUTION, n_genes=1024, floor=1.3)
#: The global PCA is full if held-out genes confirm this share of its last component.
FULL = 0.2
#: Up to this many cells are not summed into metacells.
FEW_CELLS = 600


@dataclass(frozen=True)
class GlobalFit:
    """The model before compartments and groups refine it, and what those stages need."""

    model: Parameters
    sampled: Placement
    by_gene: GeneSample
    statistics: Statistics
    freedom: np.ndarray  # of each gene's loadings
    division: Division | None  # None if the cells get no compartments
    removed: Projection | None  # what the user's embedding lacks


def fit_factor_model(
    dataset: Dataset, network: sp.csr_matrix | None = None, further: FurtherAxes | None = None
) -> FactorModel:
    """One model for all the dataset's groups. `network`, targets × predictors, gives the loadings their prior."""
    model = refined(fit_globally(dataset, network, further), dataset)
    release_freed_memory(len(dataset))
    return model


def fit_globally(dataset: Dataset, network: sp.csr_matrix | None, further: FurtherAxes | None) -> GlobalFit:
    sample = draw_sample(dataset)
    folds = fit_folds(sample, dataset)
    may_divide = may_be_divided(dataset, folds)
    evidence = fold_evidence(sample, folds, 1 - LOCAL_ERRORS if may_divide else 1, dataset)
    is_divided = may_divide and evidence.any()
    is_coarse = is_divided and (len(dataset) > 2 * COMPARTMENT_CELLS or is_full(folds))
    encoded = fit_encoder(sample, folds, evidence, COARSE if is_coarse else RESOLUTION, further, dataset)
    removed = removed_axes(sample, folds, dataset.workers) if is_divided else None
    sampled = Placement.of(sample.cells.rows, sample.signal.size, sample.group, encoded.factors)
    size = common_size(sample.cells)
    by_gene = sample.by_gene_alone()
    del sample  # its other three forms of the values are the largest arrays of the fit

    pools = Metacells.of(encoded.landmark_of, encoded.factors, by_gene.exposure)
    is_pooled = by_gene.umi and len(sampled) > FEW_CELLS
    metacells = pools if is_pooled else Metacells.unpooled(encoded.factors, by_gene.exposure)
    missed = not_measured(dataset.groups)
    loadings = fit_loadings(by_gene, evidence, metacells, missed, network, dataset.workers)
    effects = GroupEffects(-missed)
    genes, statistics = summarize(by_gene, evidence, loadings, effects, sampled, dataset)
    model = Parameters(
        umi=by_gene.umi, genes=genes, encoder=encoded.encoder, compartments=[], effects=effects, common_size=size
    )
    division = first_division(pools.centres, folds, dataset) if is_divided else None
    return GlobalFit(model, sampled, by_gene, statistics, loadings.freedom, division, removed)


def refined(first: GlobalFit, dataset: Dataset) -> FactorModel:
    model, placed = first.model, first.sampled
    if first.division is not None:
        model, placed = refine_compartments(model, placed, first.division, dataset, first.removed)
    if dataset.groups.are_several:
        model, placed = with_states(model, placed, dataset)
        placed = model.encode_rest(placed, dataset, dataset.groups.of_cell)
        model = replace(model, effects=fit_effects(model, placed, dataset))
    if model is not first.model:
        sampled = placed[np.searchsorted(placed.rows, first.sampled.rows)]
        genes = summarize_again(model, sampled, first.by_gene, first.statistics, first.freedom, dataset.workers)
        model = replace(model, genes=genes)
    return FactorModel.of(model, placed, dataset, len(first.sampled))


def may_be_divided(dataset: Dataset, folds: Folds) -> bool:
    """Whether one PCA may be too little: there are many cells, or even its last component is real.

    Half as many cells are enough with named groups, since a response in one type shows only among its relatives.
    """
    groups = dataset.groups
    enough = COMPARTMENT_CELLS / 2 if groups.are_named and groups.are_several else COMPARTMENT_CELLS
    return len(dataset) > enough or is_full(folds)


def is_full(folds: Folds) -> bool:
    return bool(folds.signal_share[-1] > FULL)
