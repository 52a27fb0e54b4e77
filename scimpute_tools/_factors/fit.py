"""Fitting the model, stage by stage."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from .._engine.dataset import Dataset
from .._numerics.heap import release_freed_memory
from .batches import removed_axes
from .compartments import LOCAL_ERRORS, Division, first_division, refine_compartments
from .dividing import has_residual_structure, may_be_divided, may_hide_a_response, outgrows_one_pca
from .effects import GroupEffects
from .encoder import FurtherAxes, Projection, Resolution, fit_encoder
from .folds import fit_folds, fold_evidence
from .groups import fit_effects, with_states
from .lacking import not_measured
from .loadings import fit_loadings
from .metacells import Metacells
from .model import FactorModel, FittedModel
from .placement import Placement
from .sample import GeneSample, common_size, draw_sample
from .summary import Statistics, summarize, summarize_again

#: With the intercept, the loadings fill whole vector registers.
RESOLUTION = Resolution(n_landmarks=384, n_genes=2000, n_factors=31, share=0.55, floor=0.2)
#: Where compartments have the cells to take care of the rare types, smoother global factors recover more.
COARSE = replace(RESOLUTION, n_genes=1024, floor=1.3)
#: Up to this many cells are not summed into metacells.
FEW_CELLS = 600


@dataclass(frozen=True)
class GlobalFit:
    """The model before compartments and groups refine it, and what those stages need."""

    model: FactorModel
    sampled: Placement
    by_gene: GeneSample
    statistics: Statistics
    freedom: np.ndarray  # of each gene's loadings
    division: Division | None  # None if the cells get no compartments
    removed: Projection | None  # what the user's embedding lacks


def fit_factor_model(
    dataset: Dataset, network: sp.csr_matrix | None = None, further: FurtherAxes | None = None
) -> FittedModel:
    """One model for all the dataset's groups. `network`, targets × predictors, gives the loadings their prior."""
    model = refined(fit_globally(dataset, network, further), dataset)
    release_freed_memory(len(dataset))
    return model


def fit_globally(dataset: Dataset, network: sp.csr_matrix | None, further: FurtherAxes | None) -> GlobalFit:
    sample = draw_sample(dataset)
    folds = fit_folds(sample, dataset)
    may_divide = may_be_divided(dataset, folds)
    evidence = fold_evidence(sample, folds, 1 - LOCAL_ERRORS if may_divide else 1, dataset)
    may_divide = may_divide and bool(evidence.any())
    is_large = may_divide and outgrows_one_pca(dataset, folds)
    encoded = fit_encoder(sample, folds, evidence, COARSE if is_large else RESOLUTION, further, dataset)
    removed = removed_axes(sample, folds, dataset.workers) if may_divide else None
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
    model = FactorModel(
        umi=by_gene.umi, genes=genes, encoder=encoded.encoder, compartments=[], effects=effects, common_size=size
    )
    is_divided = may_divide and (
        is_large or may_hide_a_response(dataset) or has_residual_structure(model, sampled, by_gene.by_gene)
    )
    division = first_division(pools.centres, folds, dataset) if is_divided else None
    return GlobalFit(model, sampled, by_gene, statistics, loadings.freedom, division, removed)


def refined(first: GlobalFit, dataset: Dataset) -> FittedModel:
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
    return FittedModel.of(model, placed, dataset, len(first.sampled))
