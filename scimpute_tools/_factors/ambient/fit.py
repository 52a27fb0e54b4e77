"""Adding ambient RNA to a fitted model: the soups, each cell's dose, and where each gene is ambient alone."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from ..._engine.dataset import Dataset
from ..._numerics.sparse import membership
from ..model import FittedModel
from ..sample import sample_size
from .alone import ambient_thresholds
from .doses import ambient_shares, doses_vary
from .model import Ambient
from .soup import fit_soup
from .strata import STATE_CELLS, Strata

#: Runs with fewer sampled cells than the first, and those beyond the second number, share one soup.
RUN_CELLS, MAX_RUNS = 30, 200
OTHER_RUNS = "other runs"
#: Less soup than this share of all molecules is left alone.
NEGLIGIBLE = 0.001


@dataclass(frozen=True)
class Runs:
    """The droplet libraries, each of which has a soup of its own."""

    of_cell: np.ndarray  # per cell of the matrix
    names: list[str]
    droplets: sp.csr_matrix  # runs × genes: the summed counts of empty droplets, where there are any


def with_ambient(model: FittedModel, dataset: Dataset, runs: Runs) -> FittedModel:
    """`model` with the ambient RNA of the dataset's cells. It finds none in reads, or where markers have no floors."""
    model = replace(model, ambient=Ambient.none(len(model.genes.level), len(model.group_of)))
    if not model.umi or len(dataset) < 3 * STATE_CELLS:
        return model
    rng = dataset.rng()
    cells = dataset.take(np.sort(rng.permutation(dataset.rows)[: sample_size(dataset)]))
    placed = model.place(cells)
    runs = _with_small_runs_joined(runs, cells.rows)
    strata = Strata.of(cells, placed.factors, runs.of_cell[cells.rows], len(runs.names), rng, dataset.workers)
    soup = fit_soup(strata, runs.droplets.toarray()) if len(strata.centres) > 1 else None
    if soup is None or soup.molecules.sum() < NEGLIGIBLE * cells.depth.sum():
        return model
    if not (soup.is_plain or doses_vary(cells, strata, soup.is_ambient)):
        return model
    profiles = (soup.molecules / (soup.molecules.sum(axis=1, keepdims=True) + 1e-9)).astype(np.float32)
    share, usual_share = ambient_shares(model, dataset, cells, strata, soup, profiles, runs.of_cell)
    usual_dose = usual_share[cells.rows] * cells.depth
    only_below = ambient_thresholds(model, placed, strata, soup.totals, profiles, usual_dose, rng, dataset.workers)
    n_cells = np.bincount(runs.of_cell[dataset.rows], minlength=len(runs.names))
    ambient = Ambient(
        soup=np.ascontiguousarray(profiles.T),
        only_below=only_below,
        run=runs.of_cell,
        share=share,
        usual_share=usual_share,
        run_names=runs.names,
        run_share=np.bincount(runs.of_cell, share, len(runs.names)) / np.maximum(n_cells, 1),
    )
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
