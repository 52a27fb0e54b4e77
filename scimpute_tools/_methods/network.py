"""ADImpute's Network: a cell's missing deviations from the gene means follow from its measured ones."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial

import numpy as np

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._engine.model import Estimate, Fit, status_of
from .._jit import kernel
from .._network.graph import Network
from .._network.solvers import TILE, Solver, iterate, least_squares
from .._numerics.workers import slices
from .baseline import Levels, fit_levels

SOLVERS = ("iterative", "pinv")


@dataclass(frozen=True)
class _NetworkModel:
    genes: np.ndarray
    levels: Levels
    linked: np.ndarray  # the genes that the solver sees
    is_target: np.ndarray  # for each of those
    solver: Solver

    def predict(self, cells: Cells) -> Estimate:
        deviations = self.levels.deviations(cells)[:, self.linked]
        values = np.zeros((len(cells), len(self.genes)), np.float32)
        _, columns, rows = np.intersect1d(self.genes, self.linked, assume_unique=True, return_indices=True)
        tallies: Counter[str] = Counter()
        known, unknown = np.empty((len(self.linked), TILE), np.float32), np.empty((len(self.linked), TILE), bool)
        for part in slices(len(cells), TILE):
            measured = deviations[part].tocoo()
            known[:], unknown[:] = 0, self.is_target[:, None]
            known[measured.col, measured.row] = measured.data
            unknown[measured.col, measured.row] = False
            solved, diverged, unconverged = self.solver(known, unknown)
            _transpose_into(solved, rows, columns, values[part])
            tallies.update(n_diverged=int(diverged.sum()), n_unconverged=int(unconverged.sum()))
        return Estimate(self.levels.as_counts(values, self.genes, cells), dict(tallies))


def fit_network(dataset: Dataset, network: Network, solver: str, max_iter: int) -> Fit:
    detected = dataset.cells_per_gene > 0
    linked = np.flatnonzero(detected)
    weights = network.weights[linked][:, linked]
    has_edges = np.flatnonzero(weights.getnnz(axis=0) + weights.getnnz(axis=1))
    linked, weights = linked[has_edges], weights[has_edges][:, has_edges]
    solve = partial(iterate, weights, max_iter) if solver == "iterative" else partial(least_squares, weights)
    genes = np.flatnonzero(network.is_target & dataset.wanted)
    model = _NetworkModel(genes, fit_levels(dataset), linked, network.is_target[linked], solve)
    status = status_of(genes, dataset.wanted, "not in the network")
    return Fit(model, status, chosen={"n_edges": weights.nnz})


@kernel
def _transpose_into(tile: np.ndarray, rows: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    for start in range(0, len(rows), 128):
        for cell in range(len(out)):
            for at in range(start, min(start + 128, len(rows))):
                out[cell, columns[at]] = tile[rows[at], cell]
