"""Each cell's dose, from its stray molecules: those of the markers that similar cells lack."""

from __future__ import annotations

from functools import partial

import numpy as np
from scipy import special

from ..._engine.cells import Cells
from ..._engine.dataset import Dataset
from ..._jit import kernel
from ..._numerics.kmeans import nearest_centre
from ..._numerics.products import rows_of
from ..._numerics.workers import spaced
from ..model import FittedModel
from .floors import log_likelihood
from .soup import Soup
from .strata import Strata, dose_exposure

#: Options for the shape of the gamma distribution of doses among similar cells.
DOSE_SHAPES = np.geomspace(0.3, 50, 12)
#: Doses vary between droplets if their relative variance is at least this, and so many standard errors above zero.
LEAST_VARIANCE, LEAST_ERRORS = 0.02, 3
#: A cell with this many times the usual strays may hold a second cell.
DOUBLET = 3


def doses_vary(cells: Cells, strata: Strata, is_ambient: np.ndarray) -> bool:
    """Whether a cell with more strays of some markers also has more of the others, beyond its size and its state.

    Some droplets hold more soup than others. Markers that are truly a little on everywhere do not rise together.
    """
    is_even = np.arange(is_ambient.shape[1]) % 2 == 0
    rows = rows_of(cells.counts)
    strays = np.array([_masked_sums(*rows, is_ambient & genes, strata.state) for genes in (is_even, ~is_even)])
    stratum = strata.run * len(strata.centres) + strata.state

    def expected_of(is_used: np.ndarray) -> np.ndarray:
        depth = np.bincount(stratum, cells.depth * is_used)[stratum] + 1e-9
        return np.array([np.bincount(stratum, half * is_used)[stratum] for half in strays]) * cells.depth / depth

    # A few doublets would drown the evidence of all the other cells.
    is_single = np.ones(len(stratum), bool)
    for _ in range(2):
        usual = expected_of(is_single).sum(axis=0)
        is_single = strays.sum(axis=0) <= DOUBLET * (usual + np.sqrt(usual) + 1)
    expected = expected_of(is_single)
    # The weights keep the deepest cells from deciding alone.
    weights = is_single / (1 + expected.sum(axis=0)) ** 2
    products = weights * (strays - expected).prod(axis=0)
    variance = products.sum() / (weights @ expected.prod(axis=0) + 1e-9)
    return bool(variance > LEAST_VARIANCE and products.sum() > LEAST_ERRORS * np.linalg.norm(products))


def ambient_shares(
    model: FittedModel,
    dataset: Dataset,
    sample: Cells,
    strata: Strata,
    soup: Soup,
    profiles: np.ndarray,
    run_of: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Per cell of the matrix, as in `Ambient`. Its stray molecules correct the dose that its state and size suggest."""
    count = partial(_strays, model, strata.centres, soup.is_ambient)
    blocks = [count(sample)] if len(sample) == len(dataset) else dataset.map(count, "Ambient RNA", 16)
    state, strays, exposure, depth = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
    run = run_of[dataset.rows]
    prior_dose = exposure * soup.dose_rates[run, state]
    expected = prior_dose * (profiles @ soup.is_ambient.T.astype(np.float32))[run, state]
    shape = _dose_shape(spaced(strays, 5000), spaced(expected, 5000))
    share, usual_share = np.zeros((2, len(run_of)), np.float32)
    share[dataset.rows] = np.minimum(prior_dose * (strays + shape) / (expected + shape) / depth, 1)
    # The model's expectation is proportional to the cell's size, and so is the soup within it.
    stratum = run * len(strata.centres) + state
    usual_share[dataset.rows] = np.bincount(stratum, prior_dose)[stratum] / np.bincount(stratum, depth)[stratum]
    return share, usual_share


def _strays(model: FittedModel, centres: np.ndarray, is_ambient: np.ndarray, cells: Cells) -> tuple[np.ndarray, ...]:
    """Per cell: its state, its molecules of markers that the state lacks, its exposure and its depth."""
    state = nearest_centre(model.global_factors(cells), centres)
    return state, _masked_sums(*rows_of(cells.counts), is_ambient, state), dose_exposure(cells), cells.depth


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
