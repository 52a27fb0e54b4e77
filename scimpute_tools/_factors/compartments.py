"""Dividing the cells into compartments and refining the model there, as deep as held-out genes support."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy.cluster import hierarchy

from .._engine.cells import Cells, places_in
from .._engine.dataset import Dataset
from .._numerics.dense import unit_rows
from .._numerics.kmeans import nearest_centre
from .._numerics.strips import Strips, from_strips
from .._numerics.workers import Workers, slices, spaced
from .landmarks import evenly
from .loadings import with_levels
from .local import LocalFit, fit_compartment
from .model import FactorModel
from .refinement import LOADING_WIDTH, LOCAL_WIDTH, PROJECTION_WIDTH, ROOT, Compartment, Refinement, memberships
from .sample import Signal

#: The usual number of cells in a compartment of large data.
COMPARTMENT_CELLS = 2000
#: Smaller data need smaller compartments for their types to stand out: of √(this × all cells), and at least so many.
SIZE_FACTOR, FEWEST_PARTS = 120, 4
#: Of `has_residual_structure`. Simulated types that one map resolves gave about 1, and those that it merges 2 or more.
RESIDUAL_GENES, ABOVE_CHANCE = 256, 1.5
#: The most cells in a compartment's sample. Only a compartment with more is divided again.
SAMPLE_CELLS = 4000
#: The samples are drawn from at most this many cells, taken in runs of this many.
CANDIDATE_CELLS, RUN_CELLS = 256_000, 64
#: The most compartments with a map, and the most at the first depth. They bound the time and the model's size.
MAX_MAPS, MAX_FIRST = 64, 40
#: The compartments' share of the error rate of the test for evidence. Each depth uses half of what is left.
LOCAL_ERRORS = 0.1


def may_be_divided(n_cells: int, is_full: bool) -> bool:
    return is_full or n_cells > COMPARTMENT_CELLS


def has_residual_structure(model: FactorModel, by_gene: sp.csr_matrix) -> bool:
    """Whether the most overdispersed genes still vary together, as the markers of types too close for the map do.

    The largest eigenvalue of the correlations of their Pearson residuals is compared with the edge of the law of
    Marchenko and Pastur, which is what chance gives. `by_gene` has the known cells.
    """
    genes = np.flatnonzero(model.genes.evidence)
    genes = np.sort(genes[np.argsort(-model.genes.dispersion[genes], kind="stable")[:RESIDUAL_GENES]])
    expected = model.with_genes(genes).expected(model.known)
    variance = expected * (1 if model.umi else model.genes.dispersion[genes]) + 0.1
    residuals = ((by_gene[genes].toarray().T - expected) / np.sqrt(variance)).clip(-3, 3)
    standardised = unit_rows((residuals - residuals.mean(axis=0)).T)
    edge = (1 + np.sqrt(len(genes) / len(residuals))) ** 2
    return bool(np.linalg.eigvalsh(standardised @ standardised.T)[-1] > ABOVE_CHANCE * edge)


def refine_compartments(model: FactorModel, landmarks: np.ndarray, dataset: Dataset) -> FactorModel:
    """`model` with compartments. `landmarks` lie in the global factors."""
    # Runs of cells all over the file, which are quick to read. They join the global sample, which has the rare types.
    n_runs = -(-len(dataset) // RUN_CELLS)
    runs = dataset.rng().permutation(n_runs)[: CANDIDATE_CELLS // RUN_CELLS]
    model = model.with_cells(replace(dataset, rows=dataset.rows[np.isin(np.arange(len(dataset)) // RUN_CELLS, runs)]))
    size = min(np.sqrt(SIZE_FACTOR * len(dataset)), COMPARTMENT_CELLS)
    plan = {ROOT: (landmarks, int(np.clip(len(dataset) / size, FEWEST_PARTS, MAX_FIRST)))}
    error_share = LOCAL_ERRORS
    while plan:
        n_before, error_share = len(model.refinement.compartments), error_share / 2
        model = divided(model, plan, dataset.workers)
        if not (samples := _samples(model, range(n_before, len(model.refinement.compartments)))):
            break
        order = sorted(samples, key=lambda number: -len(samples[number]))  # so that the threads finish together
        fit = partial(_fit, model, samples, error_share / len(order), dataset)
        fits = dict(sorted(zip(order, dataset.workers.map(fit, order, "Refining"), strict=True)))
        model = _with_factors(_with_fits(model, fits, dataset.workers), fits, samples, dataset)
        plan = _further(model, fits)
    return replace(model, known=replace(model.known))  # which drops its cached members


def _fit(
    model: FactorModel, samples: dict[int, np.ndarray], error_share: float, dataset: Dataset, number: int
) -> LocalFit:
    placed = model.known[samples[number]]
    nuisance = placed.group * dataset.groups.are_named
    return fit_compartment(model, dataset.take(placed.rows), placed, nuisance, error_share, dataset.seed + number)


def _further(model: FactorModel, fits: dict[int, LocalFit]) -> dict[int, tuple[np.ndarray, int]]:
    """The plan for compartments in which held-out genes confirm more than the factors can hold, the fullest first."""
    maps = {number: fit.map for number, fit in fits.items() if fit.map is not None}
    plan, room = {}, MAX_MAPS - len(model.refinement.maps)
    for number in sorted(maps, key=lambda number: -maps[number].n_confirmed):
        n_cells = len(model.known.members[number][0])
        count = min(n_cells // COMPARTMENT_CELLS, FEWEST_PARTS, room)
        if maps[number].n_confirmed >= LOCAL_WIDTH and n_cells > SAMPLE_CELLS and count > 1:
            plan[number], room = (maps[number].metacells.centres, count), room - count
    return plan


def _samples(model: FactorModel, numbers: Sequence[int]) -> dict[int, np.ndarray]:
    """Each compartment's sample, as places among the known cells. Its landmarks share it equally, for rare types."""
    samples = {}
    for number in numbers:
        own, cells = model.refinement.compartments[number], model.known.members[number][0]
        if len(cells) > SAMPLE_CELLS:
            above, _, factors = steering(model, own.parent)
            nearest = nearest_centre(factors[places_in(above, cells)], own.landmarks)
            cells = cells[np.sort(evenly(nearest, np.random.default_rng(number))[0][:SAMPLE_CELLS])]
        samples[number] = cells
    return samples


def _with_fits(model: FactorModel, fits: dict[int, LocalFit], workers: Workers) -> FactorModel:
    old, evidence = model.refinement, model.genes.evidence.copy()
    compartments, projections, shape = list(old.compartments), {}, (len(evidence), len(old.compartments))
    for number, fit in fits.items():
        if fit.map is not None:
            own, evidence[fit.map.evidence] = fit.map.projection, True
            projections[number] = fit.map.genes, np.c_[own.scale, own.mean, own.axes]
            compartments[number] = replace(
                compartments[number], profiles=fit.map.profiles, overlaps=own.axes.T @ own.axes
            )
    tables = with_levels([fit.loadings for fit in fits.values()], evidence, workers)
    loadings = from_strips(dict(zip(fits, tables, strict=True)), LOADING_WIDTH, shape)
    projections = from_strips(projections, PROJECTION_WIDTH, shape)
    refinement = Refinement(compartments, old.loadings + loadings, old.projections + projections, old.effects)
    return replace(model, genes=replace(model.genes, evidence=evidence), refinement=refinement)


def _with_factors(
    model: FactorModel, fits: dict[int, LocalFit], samples: dict[int, np.ndarray], dataset: Dataset
) -> FactorModel:
    """Gives the known cells their factors in the new compartments. Those of the samples have them already."""
    known, strips, due = model.known, {}, {}
    for number, fit in fits.items():
        if fit.map is not None:
            cells, local = known.members[number]
            factors = np.zeros((len(cells), fit.map.factors.shape[1]), np.float32)
            factors[places_in(cells, samples[number])] = fit.map.factors
            strips[number] = cells, np.c_[local[:, 0], factors]
            if len(rest := np.setdiff1d(cells, samples[number], assume_unique=True)):
                due[number] = known.rows[rest]
    if due:
        place = partial(_local_factors, model.refinement, due, known.rows, known.size, model.umi)
        for block in replace(dataset, rows=np.unique(np.concatenate(list(due.values())))).map(place, "Placing", 16):
            for number, (rows, factors) in block.items():
                cells, local = strips[number]
                local[places_in(cells, places_in(known.rows, rows)), 1:] = factors
    for _, local in strips.values():
        local[:, 1:] *= local[:, :1]
    return with_places(model, strips)


def _local_factors(
    refinement: Refinement, due: dict[int, np.ndarray], rows: np.ndarray, size: np.ndarray, umi: bool, cells: Cells
) -> Strips:
    signal, found = Signal.of(cells, size[places_in(rows, cells.rows)], umi), {}
    for number, own in due.items():
        if len(inside := np.flatnonzero(places_in(own, cells.rows) >= 0)):
            found[number] = cells.rows[inside], refinement.factors(signal, number, inside)
    return found


def steering(model: FactorModel, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A compartment's known cells, their memberships, and their factors in which its children's landmarks lie."""
    known = model.known
    if number == ROOT:
        return np.arange(len(known)), np.ones(len(known), np.float32), known.factors
    (cells, local), own = known.members[number], model.refinement.compartments[number]
    if own.profiles is not None:
        return cells, local[:, 0], local[:, 1 : 1 + len(own.profiles.centre)] / local[:, :1]
    above, _, factors = steering(model, own.parent)
    return cells, local[:, 0], factors[places_in(above, cells)]


def divided(model: FactorModel, plan: Mapping[int, tuple[np.ndarray, int]], workers: Workers) -> FactorModel:
    """`model` with more compartments, which change nothing yet. `plan` has each parent's landmarks and child count."""
    compartments, strips = list(model.refinement.compartments), {}
    for parent, (landmarks, count) in plan.items():
        cells, weight, factors = steering(model, parent)
        if len(children := _clusters(landmarks, factors, count)) < 2:
            continue
        shares = np.vstack(workers.map(partial(_memberships, factors, children), slices(len(cells), 4096)))
        for child, share in zip(children, shares.T, strict=True):
            inside = np.flatnonzero(share)
            strips[len(compartments)] = cells[inside], (weight[inside] * share[inside])[:, None]
            compartments.append(Compartment(parent, child))
    return with_places(replace(model, refinement=model.refinement.widened(compartments)), strips) if strips else model


def with_places(model: FactorModel, strips: Strips) -> FactorModel:
    """With the known cells' places in some compartments added or replaced."""
    compartments, known = model.refinement.compartments, model.known
    widths = [1 + (0 if own.profiles is None else len(own.profiles.centre)) for own in compartments]
    kept = {number: (cells, local[:, : widths[number]]) for number, (cells, local) in known.members.items()}
    local = from_strips({**kept, **strips}, LOCAL_WIDTH, (len(known), len(compartments)))
    return replace(model, known=replace(known, local=local))


def _memberships(factors: np.ndarray, landmarks: list[np.ndarray], part: slice) -> np.ndarray:
    return memberships(factors[part], landmarks)


def _clusters(landmarks: np.ndarray, factors: np.ndarray, count: int) -> list[np.ndarray]:
    """The landmarks in up to `count` branches of Ward's tree, which keeps together types that k-means would cut."""
    landmarks = landmarks[np.unique(nearest_centre(factors[spaced(np.arange(len(factors)), 10_000)], landmarks))]
    if min(len(landmarks), count) < 2:
        return [landmarks]
    labels = hierarchy.fcluster(hierarchy.ward(landmarks), count, "maxclust")
    return [landmarks[labels == label] for label in np.unique(labels)]
