"""Fitting the model, stage by stage."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from .._engine.dataset import Dataset
from .batches import removed_axes
from .compartments import COMPARTMENT_CELLS, LOCAL_ERRORS, first_division, refine_compartments
from .effects import GroupEffects
from .encoder import FurtherAxes, Resolution, fit_encoder
from .folds import Folds, fit_folds, fold_evidence
from .groups import fit_effects, with_states
from .lacking import not_measured
from .loadings import fit_loadings
from .metacells import Metacells
from .model import FactorModel, Parameters
from .placement import Placement
from .sample import common_size, draw_sample
from .summary import summarize, summarize_again

#: With the intercept, the loadings fill whole vector registers.
RESOLUTION = Resolution(n_landmarks=384, n_genes=2000, n_factors=31, share=0.55, floor=0.2)
#: Where compartments take care of the rare types, smoother global factors recover more, and need fewer genes.
COARSE = replace(RESOLUTION, n_genes=1024, floor=1.3)
#: The global PCA is full if held-out genes confirm this share of its last component.
FULL = 0.2
#: Up to this many cells are not summed into metacells.
FEW_CELLS = 600


def fit_factor_model(
    dataset: Dataset, network: sp.csr_matrix | None = None, further: FurtherAxes | None = None
) -> FactorModel:
    """One model for all the dataset's groups. `network`, targets × predictors, gives the loadings their prior."""
    sample = draw_sample(dataset)
    folds = fit_folds(sample, dataset)
    is_divided = may_be_divided(dataset, folds)
    evidence = fold_evidence(sample, folds, 1 - LOCAL_ERRORS if is_divided else 1, dataset)
    resolution = COARSE if is_divided else RESOLUTION
    encoder, factors, landmark_of = fit_encoder(sample, folds, evidence, resolution, further, dataset)
    is_divided = is_divided and bool(evidence.any())
    removed = removed_axes(sample, folds, dataset.workers) if is_divided else None
    sampled = Placement.of(sample.cells.rows, sample.signal.size, sample.group, factors)
    size = common_size(sample.cells)
    by_gene = sample.by_gene_alone()
    del sample  # its other three forms of the values are the largest arrays of the fit

    pools = Metacells.of(landmark_of, factors, by_gene.exposure)
    metacells = pools if by_gene.umi and len(sampled) > FEW_CELLS else Metacells.unpooled(factors, by_gene.exposure)
    missed = not_measured(dataset.groups)
    loadings = fit_loadings(by_gene, evidence, metacells, missed, network, dataset.workers)
    effects = GroupEffects(-missed)
    genes, statistics = summarize(by_gene, evidence, loadings, effects, sampled, dataset)
    model = Parameters(
        umi=by_gene.umi, genes=genes, encoder=encoder, compartments=[], effects=effects, common_size=size
    )

    placed = sampled
    if is_divided:
        model, placed = refine_compartments(
            model, placed, first_division(pools.centres, folds, dataset), dataset, removed
        )
    if dataset.groups.are_several:
        model, placed = with_states(model, placed, dataset)
        placed = model.encode_rest(placed, dataset, dataset.groups.of_cell)
        model = replace(model, effects=fit_effects(model, placed, dataset))
    if placed is not sampled:
        refined = placed[np.searchsorted(placed.rows, sampled.rows)]
        genes = summarize_again(model, refined, by_gene, statistics, loadings.freedom, dataset.workers)
        model = replace(model, genes=genes)
    return FactorModel.of(model, placed, dataset, len(sampled))


def may_be_divided(dataset: Dataset, folds: Folds) -> bool:
    """Whether one PCA may be too little: there are many cells, or even its last component is real.

    Half as many cells are enough with named groups, since a response in one type shows only among its relatives.
    """
    groups = dataset.groups
    enough = COMPARTMENT_CELLS / 2 if groups.are_named and groups.are_several else COMPARTMENT_CELLS
    return len(dataset) > enough or bool(folds.signal_share[-1] > FULL)
