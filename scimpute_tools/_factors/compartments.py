"""Dividing the cells into compartments and refining the model there, as deep as held-out genes support."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from scipy.cluster import hierarchy

from .._engine.cells import Cells, places_in
from .._engine.dataset import Dataset
from .._numerics.heap import release_freed_memory
from .._numerics.kmeans import nearest_centre
from .._numerics.workers import SERIAL, Workers, slices, spaced
from .encoder import Projection
from .folds import Folds
from .landmarks import evenly
from .local import CONFIRMED, LocalFit, fit_compartment
from .local_loadings import shrunk_loadings
from .model import FactorModel
from .placement import N_LOCAL_FACTORS, Members, Placement
from .refinement import ROOT, Compartment, LocalEncoder, shares_among

#: The usual number of cells in a compartment of large data.
COMPARTMENT_CELLS = 2000
#: Smaller data need smaller compartments for their types to stand out: of √(this × all cells).
SIZE_FACTOR = 120
#: The fewest compartments at the first depth, and the most children of any compartment.
FEWEST_PARTS = 4
#: The most cells in a compartment's sample. Only a compartment with more is divided again.
SAMPLE_CELLS = 4000
#: The samples are drawn from at most this many cells.
CANDIDATE_CELLS = 256_000
#: Those are taken in runs of this many, which are quick to read.
RUN_CELLS = 64
#: The most compartments with factors, and the most at the first depth. They bound the time and the model's size.
MAX_ENCODERS, MAX_FIRST = 64, 40
#: The compartments' share of the error rate of the test for evidence. Each depth uses half of what is left.
LOCAL_ERRORS = 0.1


class Division(NamedTuple):
    """How to divide one compartment."""

    landmarks: np.ndarray  # in its factors
    n_parts: int


def first_division(landmarks: np.ndarray, folds: Folds, dataset: Dataset) -> Division:
    """More parts for more cells, but only as many as the data's structure asks for: a plain type is not cut up."""
    size = min(np.sqrt(SIZE_FACTOR * len(dataset)), COMPARTMENT_CELLS)
    n_confirmed = np.count_nonzero(folds.signal_share > CONFIRMED)
    return Division(landmarks, int(np.clip(min(len(dataset) / size, 1 + 1.5 * n_confirmed), FEWEST_PARTS, MAX_FIRST)))


def refine_compartments(
    model: FactorModel, sampled: Placement, first: Division, dataset: Dataset, removed: Projection | None = None
) -> tuple[FactorModel, Placement]:
    """`model` with compartments, and the `sampled` cells and many others in it.

    `first` divides the global factors. `removed` is what the user's embedding lacks, if there is one.
    """
    placed = model.encode_rest(sampled, _candidates(dataset), dataset.groups.of_cell)
    plan = {ROOT: first}
    error_share = LOCAL_ERRORS
    while plan:
        error_share /= 2
        n_before = len(model.compartments)
        model, placed = divided(model, placed, plan, dataset.workers)
        new = range(n_before, len(model.compartments))
        samples = dict(zip(new, dataset.workers.map(partial(_sample, model, placed), new), strict=True))
        if not samples:
            break
        fits = _fit_each(model, placed, samples, error_share / len(samples), removed, dataset)
        release_freed_memory(len(dataset))
        model = _with_fits(model, fits, dataset.workers)
        placed = _with_local_factors(model, placed, fits, samples, dataset)
        release_freed_memory(len(dataset))
        plan = _further_divisions(model, placed, fits)
    return model, replace(placed)  # the copy drops the cached members


def _candidates(dataset: Dataset) -> Dataset:
    """Runs of cells from all over the data. They join the global sample, which has the rare types."""
    run_of_cell = np.arange(len(dataset)) // RUN_CELLS
    runs = dataset.rng().permutation(run_of_cell[-1] + 1)[: CANDIDATE_CELLS // RUN_CELLS]
    return replace(dataset, rows=dataset.rows[np.isin(run_of_cell, runs)])


def _sample(model: FactorModel, placed: Placement, number: int) -> np.ndarray:
    """A compartment's sample, as positions among the cells. Its landmarks share it equally, to keep rare types."""
    cells = placed.members[number].cells
    if len(cells) <= SAMPLE_CELLS:
        return cells
    compartment = model.compartments[number]
    nearest = nearest_centre(factors_in(model, placed, compartment.parent, cells), compartment.landmarks)
    order = evenly(nearest, np.random.default_rng(number))[0]
    return cells[np.sort(order[:SAMPLE_CELLS])]


def _fit_each(
    model: FactorModel,
    placed: Placement,
    samples: Mapping[int, np.ndarray],
    error_share: float,
    removed: Projection | None,
    dataset: Dataset,
) -> dict[int, LocalFit]:
    def fit(number: int) -> LocalFit:
        sample = placed[samples[number]]
        cells = dataset.take(sample.rows)
        named_group = dataset.groups.named(sample.group)
        return fit_compartment(model, cells, sample, named_group, error_share, dataset.seed + number, removed)

    largest_first = sorted(samples, key=lambda number: -len(samples[number]))  # so that the threads finish together
    return dict(sorted(zip(largest_first, dataset.workers.map(fit, largest_first, "Refining"), strict=True)))


def _with_fits(model: FactorModel, fits: Mapping[int, LocalFit], workers: Workers) -> FactorModel:
    evidence = model.genes.evidence.copy()
    for fit in fits.values():
        evidence[fit.evidence] = True
    compartments = list(model.compartments)
    all_loadings = shrunk_loadings([fit.regression for fit in fits.values()], evidence, workers)
    for (number, fit), loadings in zip(fits.items(), all_loadings, strict=True):
        local = None if fit.found is None else fit.found.local
        compartments[number] = replace(compartments[number], local=local, loadings=loadings)
    return replace(model, genes=replace(model.genes, evidence=evidence), compartments=compartments)


def _with_local_factors(
    model: FactorModel,
    placed: Placement,
    fits: Mapping[int, LocalFit],
    samples: Mapping[int, np.ndarray],
    dataset: Dataset,
) -> Placement:
    """Gives the cells their factors in the new compartments. Those of the samples have them already."""
    members = dict(placed.members)
    factors = {}
    unsampled = {}
    for number, fit in fits.items():
        if fit.found is not None:
            cells = members[number].cells
            factors[number] = np.zeros((len(cells), fit.found.factors.shape[1]), np.float32)
            factors[number][places_in(cells, samples[number])] = fit.found.factors
            if len(cells) > len(samples[number]):
                unsampled[number] = fit.found.local, np.setdiff1d(placed.rows[cells], placed.rows[samples[number]])
    if unsampled:
        rest = replace(dataset, rows=np.unique(np.concatenate([rows for _, rows in unsampled.values()])))
        for block in rest.map(partial(_encode_locally, model, unsampled), "Placing", stretch=16):
            for number, (rows, found) in block.items():
                factors[number][places_in(members[number].cells, places_in(placed.rows, rows))] = found
    for number, found in factors.items():
        members[number] = Members.of(members[number].cells, members[number].membership, found)
    return placed.with_members(members, len(model.compartments))


def _encode_locally(
    model: FactorModel, wanted: Mapping[int, tuple[LocalEncoder, np.ndarray]], cells: Cells
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """By compartment: those of its `wanted` rows that are among the cells, and their factors."""
    signal = model.signal_of(cells)
    found = {}
    for number, (local, rows) in wanted.items():
        inside = np.flatnonzero(places_in(rows, cells.rows) >= 0)
        if len(inside):
            found[number] = cells.rows[inside], local.factors(signal, inside)
    return found


def _further_divisions(model: FactorModel, placed: Placement, fits: Mapping[int, LocalFit]) -> dict[int, Division]:
    """Of the compartments in which held-out genes confirm more than the factors can hold, the fullest first."""
    found = {number: fit.found for number, fit in fits.items() if fit.found is not None}
    room = MAX_ENCODERS - sum(compartment.local is not None for compartment in model.compartments)
    plan = {}
    for number in sorted(found, key=lambda number: -found[number].n_confirmed):
        n_cells = len(placed.members[number].cells)
        n_parts = min(n_cells // COMPARTMENT_CELLS, FEWEST_PARTS, room)
        if found[number].n_confirmed > N_LOCAL_FACTORS and n_cells > SAMPLE_CELLS and n_parts > 1:
            plan[number] = Division(found[number].metacells.centres, n_parts)
            room -= n_parts
    return plan


def members_of(placed: Placement, number: int) -> tuple[np.ndarray, np.ndarray]:
    """A compartment's cells and their memberships. The root has all."""
    if number == ROOT:
        return np.arange(len(placed)), np.ones(len(placed), np.float32)
    return placed.members[number].cells, placed.members[number].membership


def factors_in(model: FactorModel, placed: Placement, number: int, cells: np.ndarray) -> np.ndarray:
    """Some members' factors in a compartment, or in its nearest ancestor that has any."""
    while number != ROOT and not model.compartments[number].n_factors:
        number = model.compartments[number].parent
    if number == ROOT:
        return placed.factors[cells]
    members = placed.members[number]
    chosen = Members(cells, members.design[places_in(members.cells, cells)])
    return chosen.factors[:, : model.compartments[number].n_factors]


def divided(
    model: FactorModel, placed: Placement, plan: Mapping[int, Division], workers: Workers
) -> tuple[FactorModel, Placement]:
    """The model and its cells with more compartments, which change nothing yet. `plan` is by their parents."""
    compartments = list(model.compartments)
    members = dict(placed.members)
    inner = workers if len(plan) == 1 else SERIAL  # one parent has many cells, and many parents have few each
    children = workers.map(lambda parent: _children(model, placed, parent, plan[parent], inner), list(plan))
    for compartment, its_members in chain.from_iterable(children):
        members[len(compartments)] = its_members
        compartments.append(compartment)
    return model.with_compartments(compartments), placed.with_members(members, len(compartments))


def _children(
    model: FactorModel, placed: Placement, parent: int, division: Division, workers: Workers
) -> list[tuple[Compartment, Members]]:
    cells, membership = members_of(placed, parent)
    factors = factors_in(model, placed, parent, cells)
    branches = _branches(division, factors)
    if len(branches) < 2:
        return []
    parts = workers.map(lambda part: shares_among(factors[part], branches).T, slices(len(factors), 2048))
    children = []
    for landmarks, share in zip(branches, np.hstack(parts), strict=True):
        inside = np.flatnonzero(share)
        children.append((Compartment(parent, landmarks), Members.of(cells[inside], membership[inside] * share[inside])))
    return children


def _branches(division: Division, factors: np.ndarray) -> list[np.ndarray]:
    """The landmarks that have cells, in branches of Ward's tree, which keeps together types that k-means would cut."""
    occupied = np.unique(nearest_centre(spaced(factors, 10_000), division.landmarks))
    landmarks = division.landmarks[occupied]
    if min(len(landmarks), division.n_parts) < 2:
        return [landmarks]
    labels = hierarchy.fcluster(hierarchy.ward(landmarks), division.n_parts, "maxclust")
    return [landmarks[labels == label] for label in np.unique(labels)]
