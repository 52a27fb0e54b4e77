"""Adding ambient RNA to a fitted model: the soups, each cell's dose, and where each gene is ambient alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy.sparse as sp
from scipy import special

from ..._engine.cells import Cells
from ..._engine.dataset import Dataset
from ..._jit import kernel
from ..._numerics.kmeans import nearest_centre
from ..._numerics.products import rows_of
from ..._numerics.sparse import membership, transposed
from ..._numerics.workers import Workers, slices, spaced
from ..landmarks import evenly, fit_landmarks
from ..model import FactorModel
from ..refinement import Placement
from ..sample import sample_size
from .floors import log_likelihood
from .model import Ambient
from .soup import Soup, Strata, fit_soup

#: Cells are summed in states of about so many cells, or in so many states.
STATE_CELLS, MAX_STATES = 60, 64
#: So many cells of a state stand for what the model expects of it.
PROBE_CELLS = 12
#: Runs with fewer sampled cells than the first, and those beyond the second number, share one soup.
RUN_CELLS, MAX_RUNS = 30, 200
OTHER_RUNS = "other runs"
#: Options for the shape of the gamma distribution of doses among similar cells.
DOSE_SHAPES = np.geomspace(0.3, 50, 12)
#: A state that expresses a gene holds one of these multiples of its ambient molecules, which are known to this error.
EXPRESSED, AMBIENT_ERROR = np.geomspace(1.5, 35, 6), 0.15
#: Less soup than this share of all molecules is left alone.
NEGLIGIBLE = 0.001


@dataclass(frozen=True)
class Runs:
    """The droplet libraries, each of which has a soup of its own."""

    of_cell: np.ndarray  # per cell of the matrix
    names: list[str]
    droplets: sp.csr_matrix  # runs × genes: the summed counts of empty droplets, where there are any


def with_ambient(model: FactorModel, dataset: Dataset, runs: Runs) -> FactorModel:
    """`model` with the ambient RNA of the dataset's cells. It finds none in reads, or where markers have no floors."""
    model = replace(model, ambient=Ambient.none(len(model.genes.level), len(model.group_of)))
    if not model.umi or len(dataset) < 3 * STATE_CELLS:
        return model
    rng = dataset.rng()
    cells = dataset.take(np.sort(rng.permutation(dataset.rows)[: sample_size(dataset)]))
    placed = model.place(cells)
    runs = _with_small_runs_joined(runs, cells.rows)
    strata = _strata(cells, placed, runs, rng, dataset.workers)
    soup = fit_soup(strata, runs.droplets.toarray()) if len(strata.centres) > 1 else None
    if soup is None or soup.molecules.sum() < NEGLIGIBLE * cells.depth.sum():
        return model
    profiles = (soup.molecules / (soup.molecules.sum(axis=1, keepdims=True) + 1e-9)).astype(np.float32)
    share, usual_share = _shares(model, dataset, cells, strata, soup, profiles, runs)
    usual_dose = usual_share[cells.rows] * cells.depth
    only_below = _only_below(model, placed, strata, soup.totals, profiles, usual_dose, rng, dataset.workers)
    ambient = Ambient(np.ascontiguousarray(profiles.T), only_below, runs.of_cell, share, usual_share, runs.names)
    return replace(model, ambient=ambient)


def _with_small_runs_joined(runs: Runs, sampled_rows: np.ndarray) -> Runs:
    n_cells = np.bincount(runs.of_cell[sampled_rows], minlength=len(runs.names))
    largest = np.argsort(-n_cells, kind="stable")[:MAX_RUNS]
    kept = np.sort(largest[n_cells[largest] >= RUN_CELLS])
    places = np.full(len(n_cells), len(kept), np.int32)
    places[kept] = np.arange(len(kept))
    rest = [name for name, place in zip(runs.names, places, strict=True) if place == len(kept)]
    names = [runs.names[run] for run in kept] + (rest if len(rest) < 2 else [OTHER_RUNS])
    return Runs(places[runs.of_cell], names, membership(places) @ runs.droplets)


def _exposure(cells: Cells) -> np.ndarray:
    """A dose follows the cell's depth only in part: capture and sequencing move both, but the cell's size does not."""
    return np.sqrt(cells.depth)


def _strata(cells: Cells, placed: Placement, runs: Runs, rng: np.random.Generator, workers: Workers) -> Strata:
    count = min(len(cells) // STATE_CELLS, MAX_STATES)
    centres = fit_landmarks(spaced(placed.factors, 6000), count, rng)
    occupied, state = np.unique(nearest_centre(placed.factors, centres), return_inverse=True)
    half = rng.integers(2, size=len(cells))
    by_gene = transposed(cells.counts, workers)
    return Strata(by_gene, _exposure(cells), runs.of_cell[cells.rows], state, half, centres[occupied], len(runs.names))


def _shares(
    model: FactorModel, dataset: Dataset, sample: Cells, strata: Strata, soup: Soup, profiles: np.ndarray, runs: Runs
) -> tuple[np.ndarray, np.ndarray]:
    """Per cell of the matrix, as in `Ambient`. Its stray molecules correct the dose that its state and size suggest."""
    count = partial(_strays, model, strata.centres, soup.is_ambient)
    blocks = [count(sample)] if len(sample) == len(dataset) else dataset.map(count, "Ambient RNA", 16)
    state, strays, exposure, depth = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
    run = runs.of_cell[dataset.rows]
    prior_dose = exposure * soup.dose_rates[run, state]
    expected = prior_dose * (profiles @ soup.is_ambient.T.astype(np.float32))[run, state]
    shape = _dose_shape(spaced(strays, 5000), spaced(expected, 5000))
    share, usual_share = np.zeros((2, len(runs.of_cell)), np.float32)
    share[dataset.rows] = np.minimum(prior_dose * (strays + shape) / (expected + shape) / depth, 1)
    # The model's expectation is proportional to the cell's size, and so is the soup within it.
    stratum = run * len(strata.centres) + state
    usual_share[dataset.rows] = np.bincount(stratum, prior_dose)[stratum] / np.bincount(stratum, depth)[stratum]
    return share, usual_share


def _strays(model: FactorModel, centres: np.ndarray, is_ambient: np.ndarray, cells: Cells) -> tuple[np.ndarray, ...]:
    """Per cell: its state, its molecules of markers that the state lacks, its exposure and its depth."""
    state = nearest_centre(model.global_factors(cells), centres)
    return state, _masked_sums(*rows_of(cells.counts), is_ambient, state), _exposure(cells), cells.depth


@kernel
def _masked_sums(
    data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, masks: np.ndarray, state: np.ndarray
) -> np.ndarray:
    sums = np.empty(len(state), np.float32)
    for cell in range(len(state)):
        mask = masks[state[cell]]
        total = np.float32(0)
        for entry in range(np.uint64(indptr[cell]), np.uint64(indptr[cell + 1])):
            total += data[entry] * np.float32(mask[indices[entry]])
        sums[cell] = total
    return sums


def _dose_shape(strays: np.ndarray, expected: np.ndarray) -> float:
    """By maximum likelihood."""
    shapes = DOSE_SHAPES[:, None]
    fits = special.gammaln(strays + shapes) - special.gammaln(shapes) + log_likelihood(strays, expected, shapes**-0.5)
    return float(DOSE_SHAPES[fits.sum(axis=1).argmax()])


def _only_below(
    model: FactorModel,
    placed: Placement,
    strata: Strata,
    totals: np.ndarray,
    profiles: np.ndarray,
    usual_dose: np.ndarray,
    rng: np.random.Generator,
    workers: Workers,
) -> np.ndarray:
    """Per gene, as in `Ambient`. The model ranks the states, and their counts say how many hold nothing but soup.

    The model is smooth, so it expects a little more than the soup even where a gene is off. Subtracting is not enough.
    """
    order, turn = evenly(strata.state, rng)
    probes = np.sort(order[turn < PROBE_CELLS])

    def ambient_in(cells: np.ndarray | slice) -> np.ndarray:
        doses = np.zeros((len(strata.centres), strata.n_runs), np.float32)
        np.add.at(doses, (strata.state[cells], strata.run[cells]), usual_dose[cells])
        return doses @ profiles + np.float32(1e-9)

    ambient, probed, probed_ambient = ambient_in(slice(None)), placed[probes], ambient_in(probes)
    # With under one ambient molecule in all, or without evidence, no part of the cells can be shown to lack a gene.
    genes = np.flatnonzero(ambient.sum(axis=0) > 3)

    def thresholds(part: slice) -> np.ndarray:
        own = genes[part]
        modelled = model.with_genes(own).totals(probed, probed.size, strata.state[probes])
        return _thresholds(totals[:, own], ambient[:, own], modelled / probed_ambient[:, own])

    only_below = np.zeros(totals.shape[1], np.float32)
    only_below[genes] = np.concatenate([[], *workers.map(thresholds, slices(len(genes), 2048))])
    return only_below


def _thresholds(observed: np.ndarray, ambient: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """From states × genes. `ratios` is the model's expectation over the ambient one."""
    fits = log_likelihood(observed, ambient * EXPRESSED[:, None, None].astype(np.float32), AMBIENT_ERROR)
    fits -= log_likelihood(observed, ambient, AMBIENT_ERROR)
    support = -np.log(np.exp(fits.clip(-30, 30)).mean(axis=0))
    order = np.argsort(ratios, axis=0)
    support = np.take_along_axis(support, order, axis=0).cumsum(axis=0)
    ratios = np.take_along_axis(ratios, order, axis=0)
    last_off = support.argmax(axis=0)
    genes = np.arange(len(last_off))
    highest_off = ratios[last_off, genes]
    lowest_on = ratios[np.minimum(last_off + 1, len(ratios) - 1), genes]
    border = np.minimum(np.sqrt(highest_off * lowest_on), 3 * highest_off)
    return np.where(support.max(axis=0) > 1, 0.8 * border, 0)
