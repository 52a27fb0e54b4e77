"""Fitting one compartment: a map of its own cells, and each gene's regression on it, offset by the model so far."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._jit import kernel
from .._numerics.products import rows_of, sparse_product
from .._numerics.sparse import membership, select_columns, transposed
from .._numerics.workers import Workers
from .encoder import Profiles, Projection, Resolution, fit_map, fit_profiles
from .folds import EvidenceTest, Folds, deal_genes, held_out_map, nuisances, random_start
from .landmarks import evenly
from .loadings import LocalLoadings, Metacells, local_loadings
from .model import FactorModel
from .refinement import LOCAL_WIDTH, Placement
from .sample import MIN_DETECTIONS, MIN_GENES, Sample, Signal

#: Set by held-out recovery, and by the markers that rare types keep, in benchmarks/atlas.py.
RESOLUTION = Resolution(n_landmarks=160, n_genes=384, n_factors=LOCAL_WIDTH - 1, share=0.7, floor=0.12)
#: The most genes on a compartment's map. With 2,000, more fills are misplaced in benchmarks/atlas.py.
MAP_GENES = 1200
#: The fewest cells that get a map.
MIN_MAPPED = 100
#: Held-out genes confirm a component if they show this share of its variance.
CONFIRMED = 0.05
ROUNDS = 3
#: About how many cells stand for a compartment in its offsets. In benchmarks/atlas.py, 4,000 do no better.
OFFSET_CELLS = 480
_SERIAL = Workers(1)


class Moments(NamedTuple):
    """Per gene, sums over a compartment's sample."""

    detections: np.ndarray
    totals: np.ndarray
    squares: np.ndarray
    weighted_squares: np.ndarray  # over the cell's exposure


@dataclass(frozen=True)
class LocalMap:
    genes: np.ndarray
    projection: Projection
    profiles: Profiles
    n_confirmed: int  # of the map's components
    evidence: np.ndarray  # the genes that have it here, and had none before
    metacells: Metacells
    factors: np.ndarray


@dataclass(frozen=True)
class LocalFit:
    map: LocalMap | None
    loadings: LocalLoadings


def fit_compartment(
    model: FactorModel, cells: Cells, placed: Placement, group: np.ndarray, error_share: float, seed: int
) -> LocalFit:
    """`error_share` is this compartment's share of the error rate of the test for evidence."""
    signal = Signal.of(cells, placed.size, model.umi)
    moments = Moments(*_moments(*rows_of(signal.values), 1 / signal.exposure, signal.values.shape[1]).T)
    has_map = len(cells) >= MIN_MAPPED and cells.embedding is None
    found = _fit_map(model, cells, group, signal, moments, error_share, seed) if has_map else None
    if found is None:
        metacells = Metacells.of(np.zeros(len(cells), int), np.empty((len(cells), 0), np.float32), signal.exposure)
    else:
        metacells = found.metacells
    # The model so far is flat in the other genes, so their totals are all that is needed of them.
    varying = np.union1d(np.flatnonzero(model.genes.evidence), np.empty(0, int) if found is None else found.evidence)
    values = select_columns(signal.values, np.arange(len(cells)), varying)
    observed = sparse_product(membership(metacells.assignment), values)
    expected = _offsets(model.with_genes(varying), placed, signal.exposure, metacells, np.random.default_rng(seed))
    by_group = np.bincount(placed.group, signal.exposure, model.refinement.n_groups)
    flat = model.genes.level * np.maximum(by_group.sum() - _missed(model) @ by_group, 0)
    noise = model.umi + model.genes.dispersion
    if model.umi:  # where a gene's counts are all ones, they are not overdispersed, whatever they are elsewhere
        noise = np.minimum(noise, (moments.squares + 1) / (moments.totals + 1), dtype=np.float32)
    return LocalFit(found, local_loadings(moments.totals, flat, noise, varying, observed, expected, metacells))


def _missed(model: FactorModel) -> sp.csr_matrix:
    """Genes × groups. So far, the only effects are those of genes that a group did not measure."""
    return -model.refinement.effects[:, :: 1 + len(model.refinement.compartments)]


def _offsets(
    model: FactorModel, placed: Placement, exposure: np.ndarray, metacells: Metacells, rng: np.random.Generator
) -> np.ndarray:
    """Metacells × genes: the totals that the model expects so far, estimated from a few cells of each."""
    order, turn = evenly(metacells.assignment, rng)
    chosen = np.sort(order[turn < OFFSET_CELLS // len(metacells.exposure)])
    assignment = metacells.assignment[chosen]
    weight = exposure[chosen] * (metacells.exposure / np.bincount(assignment, exposure[chosen]))[assignment]
    expected, missed = model.pooled().totals(placed[chosen], weight, assignment), _missed(model)
    if len(genes := np.flatnonzero(missed.getnnz(axis=1))):
        measured = metacells.measured_exposure(missed[genes], placed.group, exposure)
        expected[:, genes] *= (measured / metacells.exposure).T
    return expected


def _fit_map(
    model: FactorModel, cells: Cells, group: np.ndarray, signal: Signal, moments: Moments, error_share: float, seed: int
) -> LocalMap | None:
    """None if held-out genes confirm nothing of it."""
    tested = (moments.detections >= MIN_DETECTIONS) & (model.genes.level > 0)
    # Genes without evidence stay off the map, so that all of them can be tested on it.
    genes = _most_variable(moments, np.flatnonzero(tested & model.genes.evidence), signal)
    if len(genes) < MIN_GENES:
        return None
    everyone, every = np.arange(len(cells)), np.ones(len(genes), bool)
    sample = Sample.of(cells, group, replace(signal, values=select_columns(signal.values, everyone, genes)), _SERIAL)
    points, confirmed, fitted = held_out_map(sample, deal_genes(sample) == 0, random_start(sample, seed, 0), ROUNDS)[1:]
    shares = confirmed / (fitted + 1e-9)
    if not (n_confirmed := int((shares > CONFIRMED).sum())):
        return None
    # One fold gives a noisy share for each component, so they are made to fall, as the true ones do.
    axes, strength = fit_map(sample, Folds(every, points, np.sort(shares.clip(0, 1))[::-1]), _SERIAL)
    projection = Projection(sample.gene_scale, sample.feature_means, axes)
    points = projection(sample.features.by_cell)
    profiles, assignment = fit_profiles(sample, every, points, strength, RESOLUTION, seed, _SERIAL)
    factors = profiles.factors(points, model.umi)
    candidates = np.flatnonzero(tested & ~model.genes.evidence)
    by_gene = transposed(select_columns(signal.values, everyone, candidates), _SERIAL)
    test = EvidenceTest(by_gene, group, nuisances(cells, signal, moments.totals))
    evidence = candidates[test.passed(np.arange(len(candidates)), points, error_share)]
    metacells = Metacells.of(assignment, factors, signal.exposure)
    return LocalMap(genes, projection, profiles, n_confirmed, evidence, metacells, factors)


def _most_variable(moments: Moments, genes: np.ndarray, signal: Signal) -> np.ndarray:
    """The MAP_GENES whose variance most exceeds that of counting, in rising order."""
    totals, squares = moments.totals[genes], moments.weighted_squares[genes]
    n_cells, mean = len(signal.size), totals / signal.exposure.sum()
    variance = (squares - mean * totals) / n_cells
    if signal.umi:  # Pearson's chi-squared, over its standard deviation
        variance = (variance / mean - 1) / np.sqrt(2 / n_cells + 1 / totals)
    return np.sort(genes[np.argsort(-variance, kind="stable")[:MAP_GENES]])


@kernel
def _moments(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, weight: np.ndarray, n_genes: int) -> np.ndarray:
    sums = np.zeros((n_genes, 4), np.float32)
    for cell in range(len(weight)):
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            gene, value = indices[entry], data[entry]
            sums[gene, 0] += np.float32(1)
            sums[gene, 1] += value
            sums[gene, 2] += value * value
            sums[gene, 3] += value * value * weight[cell]
    return sums
