"""Fitting one compartment: a PCA of its cells, the factors that follow from it, and the genes' regressions on those."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from .._engine.cells import Cells
from .._jit import kernel
from .._numerics.products import rows_of, sparse_product
from .._numerics.sparse import membership, select_columns, transposed
from .._numerics.workers import SERIAL
from .batches import without_batches
from .encoder import Encoder, Projection, Resolution, fit_pca, fit_profiles
from .folds import EvidenceTest, deal_genes, held_out_pca, nuisances, random_start, shows_structure
from .landmarks import evenly
from .local_loadings import LocalRegression, regress_locally
from .metacells import Metacells
from .model import FactorModel
from .placement import N_LOCAL_FACTORS, Placement
from .refinement import LocalEncoder
from .responders import with_responses
from .sample import MIN_DETECTIONS, MIN_GENES, Sample, Signal

RESOLUTION = Resolution(n_landmarks=160, n_genes=384, n_factors=N_LOCAL_FACTORS, share=0.7, floor=0.12)
#: The most genes in a compartment's PCA. More would add noise that hides its rare types.
PCA_GENES = 1200
#: The fewest cells that get factors.
MIN_CELLS = 100
#: Held-out genes confirm a component if they show this share of its variance.
CONFIRMED = 0.05
#: A compartment keeps one component for so many genes that a cell detects. More would spell out a shallow cell's own
#: counts, and each gene would then predict itself.
DETECTIONS_PER_COMPONENT = 8
#: Of subspace iteration.
ROUNDS = 3
#: About how many cells stand for a compartment when the model so far is evaluated.
OFFSET_CELLS = 480


class Moments(NamedTuple):
    """Per gene, sums over a compartment's sample."""

    detections: np.ndarray
    totals: np.ndarray
    squares: np.ndarray
    weighted_squares: np.ndarray  # over the cell's exposure

    @classmethod
    def of(cls, signal: Signal) -> Moments:
        return cls(*_moments(*rows_of(signal.values), 1 / signal.exposure, signal.values.shape[1]).T)


@dataclass(frozen=True)
class LocalFactors:
    local: LocalEncoder
    points: np.ndarray  # the compartment's sample in its principal components
    factors: np.ndarray
    metacells: Metacells
    n_confirmed: int  # of the principal components


@dataclass(frozen=True)
class LocalFit:
    found: LocalFactors | None  # None if held-out genes confirm no structure
    evidence: np.ndarray  # the genes that have it here, and had none before
    regression: LocalRegression


def fit_compartment(
    model: FactorModel,
    cells: Cells,
    placed: Placement,
    named_group: np.ndarray,
    error_share: float,
    seed: int,
    removed: Projection | None = None,
) -> LocalFit:
    """`error_share` is this compartment's share of the error rate of the test for evidence.

    `removed` is what the user's embedding lacks, if there is one.
    """
    signal = Signal.of(cells, placed.size, model.umi)
    moments = Moments.of(signal)
    sample = _variable_genes(model, cells, placed.group, signal, moments, removed)
    most_components = int(np.ceil(signal.values.nnz / len(cells) / DETECTIONS_PER_COMPONENT))
    found = None if sample is None else _fit_factors(*sample, most_components, seed)
    evidence = np.empty(0, np.int64)
    varying = np.flatnonzero(model.genes.evidence)
    if found is None:
        metacells = Metacells.of(np.zeros(len(cells), int), np.empty((len(cells), 0), np.float32), signal.exposure)
    else:
        metacells = found.metacells
        evidence = _new_evidence(model, cells, named_group, signal, moments, found.points, error_share)
        varying = np.union1d(varying, evidence)
    return LocalFit(found, evidence, _regress(model, placed, signal, moments, metacells, varying, seed))


def _regress(
    model: FactorModel,
    placed: Placement,
    signal: Signal,
    moments: Moments,
    metacells: Metacells,
    varying: np.ndarray,
    seed: int,
) -> LocalRegression:
    """The model so far is flat in all but the `varying` genes, so only the totals of the others are needed."""
    observed = sparse_product(membership(metacells.assignment), signal.values).take(varying, axis=1)
    expected = _offsets(model.with_genes(varying), placed, signal.exposure, metacells, np.random.default_rng(seed))
    by_group = np.bincount(placed.group, signal.exposure, model.effects.n_groups)
    flat = model.genes.level * np.maximum(by_group.sum() + model.effects.everywhere @ by_group, 0)
    variance_ratio = model.variance_ratio
    if model.umi:  # where a gene's counts are all ones, they are not overdispersed, whatever they are elsewhere
        variance_ratio = np.minimum(variance_ratio, (moments.squares + 1) / (moments.totals + 1), dtype=np.float32)
    return regress_locally(moments.totals, flat, variance_ratio, varying, observed, expected, metacells)


def _offsets(
    model: FactorModel, placed: Placement, exposure: np.ndarray, metacells: Metacells, rng: np.random.Generator
) -> np.ndarray:
    """Metacells × genes: the totals that the model expects so far, estimated from a few cells of each."""
    order, turn = evenly(metacells.assignment, rng)
    chosen = np.sort(order[turn < OFFSET_CELLS // len(metacells.exposure)])
    assignment = metacells.assignment[chosen]
    weight = exposure[chosen] * (metacells.exposure / np.bincount(assignment, exposure[chosen]))[assignment]
    expected = model.pooled().totals(placed[chosen], weight, assignment)
    missed = -model.effects.everywhere  # so far, the only effects are those of genes that a group did not measure
    genes = np.flatnonzero(missed.getnnz(axis=1))
    if len(genes):
        measured = metacells.measured_exposure(missed[genes], placed.group, exposure)
        expected[:, genes] *= (measured / metacells.exposure).T
    return expected


def _variable_genes(
    model: FactorModel, cells: Cells, group: np.ndarray, signal: Signal, moments: Moments, removed: Projection | None
) -> tuple[np.ndarray, Sample] | None:
    """The genes of the compartment's PCA, and the sample over them. None if the cells or the genes are too few."""
    # Genes without evidence stay out of the PCA, so that all of them can be tested on it.
    genes = _most_variable(moments, np.flatnonzero(_tested(model, moments) & model.genes.evidence), signal)
    if len(cells) < MIN_CELLS or len(genes) < MIN_GENES:
        return None
    values = select_columns(signal.values, np.arange(len(cells)), genes)
    sample = Sample.of(cells, group, replace(signal, values=values), SERIAL)
    return genes, sample if removed is None else without_batches(sample, signal, removed)


def _fit_factors(genes: np.ndarray, sample: Sample, most_components: int, seed: int) -> LocalFactors | None:
    held_out = held_out_pca(sample, deal_genes(sample) == 0, random_start(sample, seed, 0), ROUNDS)
    shares = held_out.confirmed / (held_out.variance + 1e-9)
    n_confirmed = int(np.count_nonzero(shares > CONFIRMED))
    if not (n_confirmed and shows_structure(sample, held_out)):
        return None
    # One fold gives a noisy share for each component, so they are made to fall, as the true ones do.
    falling = np.sort(shares.clip(0, 1))[::-1]
    all_genes = np.ones(len(genes), bool)
    axes, signal_share = fit_pca(sample, held_out.points, falling, SERIAL)
    leading = np.ascontiguousarray(axes[:, :most_components])
    axes, signal_share = with_responses(sample, leading, signal_share[:most_components])
    projection = Projection(sample.gene_scale, sample.feature_means, axes)
    points = projection(sample.features.by_cell)
    profiles, landmark_of = fit_profiles(sample, all_genes, points, signal_share, RESOLUTION, seed, SERIAL)
    factors = profiles.factors(points, sample.signal.umi)
    metacells = Metacells.of(landmark_of, factors, sample.signal.exposure)
    return LocalFactors(LocalEncoder(genes, Encoder.of(projection, profiles)), points, factors, metacells, n_confirmed)


def _new_evidence(
    model: FactorModel,
    cells: Cells,
    named_group: np.ndarray,
    signal: Signal,
    moments: Moments,
    points: np.ndarray,
    error_share: float,
) -> np.ndarray:
    candidates = np.flatnonzero(_tested(model, moments) & ~model.genes.evidence)
    by_gene = transposed(select_columns(signal.values, np.arange(len(cells)), candidates), SERIAL)
    test = EvidenceTest(by_gene, named_group, nuisances(cells, signal, moments.totals))
    return candidates[test.passed(np.arange(len(candidates)), points, error_share)]


def _tested(model: FactorModel, moments: Moments) -> np.ndarray:
    return (moments.detections >= MIN_DETECTIONS) & (model.genes.level > 0)


def _most_variable(moments: Moments, genes: np.ndarray, signal: Signal) -> np.ndarray:
    """The PCA_GENES whose variance most exceeds that of counting, in rising order."""
    totals = moments.totals[genes]
    n_cells = len(signal.size)
    mean = totals / signal.exposure.sum()
    variance = (moments.weighted_squares[genes] - mean * totals) / n_cells
    if signal.umi:  # Pearson's chi-squared, over its standard deviation
        variance = (variance / mean - 1) / np.sqrt(2 / n_cells + 1 / totals)
    return np.sort(genes[np.argsort(-variance, kind="stable")[:PCA_GENES]])


@kernel
def _moments(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, weight: np.ndarray, n_genes: int) -> np.ndarray:
    sums = np.zeros((n_genes, 4), np.float32)
    for cell in range(len(weight)):
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            gene = indices[entry]
            value = data[entry]
            sums[gene, 0] += np.float32(1)
            sums[gene, 1] += value
            sums[gene, 2] += value * value
            sums[gene, 3] += value * value * weight[cell]
    return sums
