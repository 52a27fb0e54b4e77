"""Fitting the model: evidence, then the cells' factors, then the genes' loadings and levels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp

from .._engine.dataset import Dataset
from .._jit import kernel
from .._numerics.products import product
from .._numerics.sparse import column_sums, membership
from .._numerics.workers import Workers, slices
from .ambient.model import Ambient
from .compartments import LOCAL_ERRORS, has_residual_structure, may_be_divided, refine_compartments
from .encoder import Profiles, Projection, Resolution, encode, fit_map, fit_profiles
from .folds import Folds, fold_evidence, fold_maps
from .genes import GeneModel, multiples
from .groups import refine_groups, with_states
from .lacking import not_measured
from .loadings import HEADROOM, Metacells, network_prior, normal_loadings, poisson_loadings
from .model import FactorModel
from .refinement import LOADING_WIDTH, LOCAL_WIDTH, Placement, Refinement
from .sample import Sample, common_size, draw_sample
from .summary import Statistics, summarize

#: From the sample to genes × further factors, which are linear in its features.
FurtherAxes = Callable[[Sample, np.random.Generator], np.ndarray]

#: Up to this many cells are not summed into metacells.
FEW_CELLS = 600
#: With the intercept, the loadings fill whole vector registers.
RESOLUTION = Resolution(n_landmarks=384, n_genes=2000, n_factors=31, share=0.55, floor=0.2)
#: More cells than this, or a full map, always get compartments. Smoother global factors then recover more.
COARSE, LARGE = replace(RESOLUTION, floor=1.3), 4000
#: The global map is full if held-out genes confirm this share of its last component.
FULL = 0.2
#: A gene whose `_changed` measure is under this keeps its first summary, which would hardly differ.
SMALL_CHANGE = 0.3
#: A gene's molecules weigh more on a local map, so its zero lowers its rate further, and the threshold for off follows.
#: In benchmarks/atlas.py, a lower one fills more of a marker's own zeros, but misplaces more of its fills.
LOCAL_OFF = 0.75


def fit_factor_model(
    dataset: Dataset, network: sp.csr_matrix | None = None, further: FurtherAxes | None = None
) -> FactorModel:
    """One model for all the dataset's groups. `network`, targets × predictors, gives the loadings their prior."""
    sample, groups, workers = draw_sample(dataset), dataset.groups, dataset.workers
    folds, may_divide = _cross_validate(sample, dataset)
    is_large = may_divide and (len(dataset) > LARGE or folds.signal[-1] > FULL)
    resolution = COARSE if is_large and sample.cells.embedding is None else RESOLUTION
    projection, profiles, factors, assignment = _fit_encoder(sample, folds, resolution, further, dataset)
    share = (sample.totals if sample.signal.umi else column_sums(sample.cells.counts)) / sample.signal.size.sum()
    sample = sample.by_gene_alone()
    signal, rows, missed = sample.signal, sample.cells.rows, not_measured(groups)
    pools = Metacells.of(assignment, factors, signal.exposure)
    is_pooled = signal.umi and len(rows) > FEW_CELLS
    metacells = pools if is_pooled else Metacells.of(np.arange(len(rows)), factors, signal.exposure)
    genes, freedom = _fit_loadings(sample, folds.evidence, share, metacells, missed, network, dataset)
    statistics = _global_statistics(sample, genes, factors, missed, workers)
    genes = summarize(sample, genes, statistics, freedom)
    first = FactorModel(
        umi=signal.umi,
        genes=genes,
        projection=projection,
        profiles=profiles,
        overlaps=projection.axes.T @ projection.axes,
        refinement=replace(Refinement.none(*missed.shape), effects=-missed),
        ambient=Ambient.none(len(share), len(groups.of_cell)),
        common_size=common_size(sample.cells),
        group_of=groups.of_cell,
        group_names=[str(number) for number in range(missed.shape[1])],
        known=Placement(rows, signal.size, sample.group, factors, sp.csr_matrix((len(rows), 0), dtype=np.float32)),
        usable=np.bincount(dataset.rows, minlength=len(groups.of_cell)) > 0,
        n_sampled=len(rows),
    )
    is_divided = is_large or (may_divide and has_residual_structure(first, sample.by_gene))
    model = refine_compartments(first, pools.centres, dataset) if is_divided else first
    if np.count_nonzero(groups.n_cells) > 1:
        model = refine_groups(with_states(model, dataset).with_cells(dataset), dataset)
    if model is first:
        return model
    placed = model.place(sample.cells)
    changed = _changed(model.refinement, placed, sample.totals / len(rows))
    statistics.update(sample, changed, partial(_refined_shapes, model, placed), workers)
    summary = summarize(sample, model.genes, statistics, freedom)
    # The compartments have seen more cells than the sample, and were fitted to the levels as they are.
    off_below = summary.off_below * genes.level / np.maximum(summary.level, 1e-30)
    off_below[changed & (model.refinement.loadings.getnnz(axis=1) > 0)] *= LOCAL_OFF if signal.umi else 1
    return replace(model, genes=replace(summary, level=genes.level, off_below=off_below))


def _cross_validate(sample: Sample, dataset: Dataset) -> tuple[Folds, bool]:
    """Also says whether the cells may get compartments, which then take a share of the evidence test's error rate."""
    maps, signal = fold_maps(sample, dataset)
    may_divide = may_be_divided(len(dataset), bool(signal[-1] > FULL))
    evidence = fold_evidence(sample, maps, 1 - LOCAL_ERRORS * may_divide, dataset)
    return Folds(evidence, np.hstack([points for _, points in maps]), signal), may_divide and bool(evidence.any())


def _global_statistics(
    sample: Sample, genes: GeneModel, factors: np.ndarray, missed: sp.csr_matrix, workers: Workers
) -> Statistics:
    statistics, varying = Statistics.empty(len(genes.level)), genes.evidence | (missed.getnnz(axis=1) > 0)
    flat = np.ones((1, len(factors)), np.float32)
    statistics.update(sample, varying, partial(_global_shapes, genes, factors.T.copy(), missed, sample), workers)
    statistics.update(sample, ~varying, lambda own: [(own, flat)], workers)
    return statistics


def _changed(refinement: Refinement, placed: Placement, mean: np.ndarray) -> np.ndarray:
    """The genes that refinement moves enough to change their dispersion, or where they are off."""
    memberships = sp.hstack([np.ones((len(placed), 1)), placed.local[:, ::LOCAL_WIDTH]])
    cells = (membership(placed.group, refinement.n_groups) @ memberships).toarray() / len(placed)
    # The mean square of the relative change, where a compartment's ceiling and intercept stand for its exponent.
    columns = np.outer(cells.sum(axis=0)[1:], np.arange(LOADING_WIDTH) < 2).ravel()
    change = refinement.effects.power(2) @ cells.ravel() + refinement.loadings.power(2) @ columns
    return change * (1 + mean) > SMALL_CHANGE


def _global_shapes(
    genes: GeneModel, by_cell: np.ndarray, missed: sp.csr_matrix, sample: Sample, own: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for part in slices(len(own), 24):  # few enough to stay in the cache
        chosen = own[part]
        shapes = multiples(product(genes.loadings[chosen], by_cell), genes.ceiling[chosen], sample.signal.umi)
        for at in np.flatnonzero(missed.indptr[chosen + 1] > missed.indptr[chosen]):
            shapes[at] *= 1 - missed[chosen[at]].toarray()[0, sample.group]
        yield chosen, shapes


def _refined_shapes(model: FactorModel, placed: Placement, own: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    chosen = model.with_genes(own)
    yield own, _transposed(chosen.rates(placed), 1 / chosen.genes.level)


@kernel
def _transposed(values: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """(values × factor).T, in tiles of one cache line."""
    rows = np.empty(values.shape[::-1], np.float32)
    for first in range(0, len(values), 16):
        tile = values[first : first + 16]
        for column in range(len(factor)):
            row = rows[column, first : first + 16]
            for at in range(len(row)):
                row[at] = tile[at, column] * factor[column]
    return rows


def _fit_encoder(
    sample: Sample, folds: Folds, resolution: Resolution, further: FurtherAxes | None, dataset: Dataset
) -> tuple[Projection, Profiles, np.ndarray, np.ndarray]:
    """Also returns the sample's factors, and each cell's nearest landmark."""
    workers, embedding, n_cells = dataset.workers, sample.cells.embedding, len(sample.cells)
    mean, evidence = sample.feature_means, folds.evidence
    axes = np.zeros((len(mean), int(embedding is None)), np.float32)
    if not evidence.any():
        profiles = Profiles.blank(1 if embedding is None else embedding.shape[1])
        factors = np.zeros((n_cells, 1), np.float32)
        return Projection(sample.gene_scale, mean, axes), profiles, factors, np.zeros(n_cells, int)
    if embedding is None:
        axes, signal = fit_map(sample, folds, workers)
    else:
        signal = np.ones(embedding.shape[1])
    n_mapped = axes.shape[1]
    axes = axes if further is None else np.hstack([axes, further(sample, dataset.rng())])
    projection = Projection(sample.gene_scale, mean, axes)
    projected = projection(sample.features.by_cell, workers)
    points = np.ascontiguousarray(projected[:, :n_mapped] if embedding is None else embedding)
    profiles, assignment = fit_profiles(sample, evidence, points, signal, resolution, dataset.seed, workers)

    def factors_of(part: slice) -> np.ndarray:
        return encode(projected[part], None if embedding is None else embedding[part], profiles, sample.signal.umi)

    return projection, profiles, np.vstack(workers.map(factors_of, slices(n_cells, 1024))), assignment


def _fit_loadings(
    sample: Sample,
    evidence: np.ndarray,
    share: np.ndarray,
    metacells: Metacells,
    missed: sp.csr_matrix,
    network: sp.csr_matrix | None,
    dataset: Dataset,
) -> tuple[GeneModel, np.ndarray]:
    """The genes with their loadings alone, and the degrees of freedom that those have."""
    genes, shape = np.flatnonzero(evidence), (len(evidence), metacells.centres.shape[1])
    loadings, (ceiling, variance, freedom, blank) = np.zeros(shape, np.float32), np.zeros((4, shape[0]), np.float32)
    exposure = None
    if missed[genes].nnz:
        exposure = metacells.measured_exposure(missed[genes], sample.group, sample.signal.exposure)

    def fit(prior_mean: np.ndarray) -> None:
        if sample.signal.umi:
            found = poisson_loadings(sample.by_gene, genes, metacells, exposure, prior_mean, dataset.workers)
        else:
            found = normal_loadings(sample.by_gene, genes, metacells, exposure, prior_mean)
        loadings[genes], variance[genes], freedom[genes] = found.weights, found.prior_variance, found.freedom

    if len(genes):
        fit(loadings[genes])
        if network is not None:
            fit(network_prior(network[genes][:, genes], loadings[genes], freedom[genes]))
        for part in slices(len(genes), 1024):
            highest = (metacells.centres @ loadings[genes[part]].T).max(axis=0)
            ceiling[genes[part]] = highest + HEADROOM * sample.signal.umi
    share, known = share.astype(np.float32), dataset.reader.is_expression
    summary = dict.fromkeys(["level", "dispersion", "usual_count", "off_below", "reliability"], blank)
    unscaled = np.ones(len(evidence), np.float32)
    found = GeneModel(
        loadings=loadings,
        ceiling=ceiling,
        linear_factor=unscaled,
        evidence=evidence,
        prior_variance=variance,
        share=share,
        is_known=known,
        **summary,
    )
    return found, freedom
