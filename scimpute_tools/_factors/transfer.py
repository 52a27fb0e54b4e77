"""Using a fitted model on other cells: with other genes, and of other groups."""

from __future__ import annotations

from dataclasses import fields, replace
from functools import partial

import numpy as np

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._numerics.products import sparse_product
from .._numerics.sparse import column_sums, membership
from .encoder import Projection
from .genes import GeneModel
from .levels import shrunk_ratios
from .model import FactorModel
from .signal import common_size, sizes_of


def with_genes(model: FactorModel, places: np.ndarray) -> FactorModel:
    """The model over other genes, each with its place among the model's own, or -1 to be left out of it."""

    def take(array: np.ndarray) -> np.ndarray:
        taken = array[places]
        taken[places < 0] = 0
        return taken

    genes = GeneModel(*(take(getattr(model.genes, field.name)) for field in fields(GeneModel)))
    projection = Projection(*(take(getattr(model.projection, field.name)) for field in fields(Projection)))
    return replace(model, genes=genes, projection=projection)


def map_share(model: FactorModel, overlaps: np.ndarray) -> float:
    """How much of the map the model's genes still carry. `overlaps` is axes.T @ axes, over the genes of the fit."""
    return float((model.projection.axes**2).sum() / np.trace(overlaps)) if overlaps.any() else 1.0


def adapted(model: FactorModel, overlaps: np.ndarray, cells: Cells) -> FactorModel:
    """A model that may have lost genes, for data of which `cells` are a fair sample."""
    axes, common = model.projection.axes, common_size(cells)
    if map_share(model, overlaps) < 0.9999:  # the place on the map that best explains the genes that are left
        axes = axes @ np.linalg.lstsq((axes.T @ axes).astype(np.float64), overlaps, rcond=1e-6)[0].astype(np.float32)
    # A total over other genes is another measure of size. The shared genes tell how the two compare.
    share = model.genes.share
    factor = column_sums(cells.counts)[share > 0].sum() / sizes_of(cells, common).sum() / share.sum()
    projection, factor = replace(model.projection, axes=axes), 1.0 if abs(factor - 1) < 0.03 else float(factor)
    return replace(model, projection=projection, common_size=common, size_factor=factor, known=None)


def new_levels(model: FactorModel, dataset: Dataset) -> np.ndarray:
    """Genes × groups: the levels of groups that the model has not met, shrunk towards those that it has for them."""
    observed, expected = np.zeros((2, *model.genes.group_levels.T.shape), np.float32)
    for groups, seen, predicted in dataset.map(partial(_totals, model, dataset.groups.of_cell), "Levels"):
        observed[groups] += seen
        expected[groups] += predicted
    noise = model.umi + model.genes.dispersion
    return model.genes.group_levels * shrunk_ratios(observed, expected, noise, dataset.workers)


def _totals(model: FactorModel, group_of: np.ndarray, cells: Cells) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    signal, expected = model.expected(cells, group_of[cells.rows])
    groups, local = np.unique(group_of[cells.rows], return_inverse=True)
    return groups, sparse_product(membership(local), signal.values), membership(local) @ expected
