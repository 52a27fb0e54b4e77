"""Where a gene is ambient alone."""

from __future__ import annotations

import numpy as np

from ..._numerics.workers import Workers, slices
from ..landmarks import evenly
from ..model import FittedModel
from ..placement import Placement
from .floors import log_likelihood
from .strata import Strata

#: So many cells of a state stand for what the model expects of it.
PROBE_CELLS = 12
#: A state that expresses a gene holds one of these multiples of its ambient molecules, which are known to this error.
EXPRESSED, AMBIENT_ERROR = np.geomspace(1.5, 35, 6), 0.15


def ambient_thresholds(
    model: FittedModel,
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
