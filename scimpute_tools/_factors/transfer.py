"""Using a fitted model on other data: adapting it to their genes, and finding the cells that it explains badly.

One cell has too few molecules to tell. So the new cells get a map of their own, and each cluster on it is searched for
genes that it clearly expresses and the model does not expect.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._numerics.kmeans import nearest_centre
from .._numerics.products import sparse_product
from .._numerics.sparse import column_sums, non_zeros
from .._numerics.workers import Workers, slices
from .._problems import Declined
from .encoder import Projection
from .landmarks import fit_landmarks, nearest_landmark
from .model import FactorModel
from .sample import N_COMPONENTS, Sample, Signal, common_size, draw_sample, features_of, principal_axes, sizes_of

SAMPLE_CELLS = 5000
MAX_CLUSTERS = 100
#: The fewest cells in a cluster, for molecules and for reads.
CLUSTER_CELLS = {True: 40, False: 10}
#: A gene is unexpected from this many times the model's value on.
FOLD = 4.0
#: Shares of a cluster's detections that may be of unexpected genes: of those that are so in it alone, and of all.
OWN_LIMIT, ANY_LIMIT = 0.0015, 0.003
#: The limits for a new batch, measured on blood from four laboratories against one another and against other tissues.
#: Where a batch shifts genes in all types, each type's own shifts are up to this many times as frequent.
TYPE_SHIFTS = 5
#: Shares of the detections that no batch explains: of unexpected genes, and of genes far outside its scatter.
FOREIGN_LIMIT, OUTLIER_LIMIT = 0.04, 0.005


def adapted(model: FactorModel, cells: Cells) -> FactorModel:
    """A model that may have lost genes, for data of which `cells` are a fair sample."""
    common = common_size(cells)
    # A total over other genes is another measure of size. The shared genes tell how the two compare.
    share = model.genes.share
    factor = column_sums(cells.counts)[share > 0].sum() / sizes_of(cells, common).sum() / share.sum()
    return replace(model.restored(), common_size=common, size_factor=1.0 if abs(factor - 1) < 0.03 else float(factor))


def unexplained(model: FactorModel, dataset: Dataset, own_levels: bool) -> np.ndarray:
    """For each of the dataset's cells. With `own_levels`, they are of new batches, whose shifts are no fault."""
    try:
        sample = draw_sample(replace(dataset, max_sample=SAMPLE_CELLS))
    except Declined:
        return np.zeros(len(dataset), bool)
    rng, n_cells, size = dataset.rng(), len(sample.cells), CLUSTER_CELLS[model.umi]
    start = rng.standard_normal((n_cells, N_COMPONENTS), np.float32)
    axes, points = sample.features.components(sample.tested, start, 4, dataset.workers)
    axes, signal = principal_axes(axes, points, N_COMPONENTS)
    projection = Projection(sample.gene_scale, sample.feature_means, axes * np.sqrt(signal))
    points = projection(sample.features.by_cell)
    centres = fit_landmarks(points, int(np.clip(n_cells // size, 1, MAX_CLUSTERS)), rng)
    distances = (points**2).sum(axis=1) - 2 * centres @ points.T
    near = distances <= np.sort(distances, axis=1)[:, [min(size, n_cells) - 1]]
    near[nearest_landmark(points, centres, dataset.workers), np.arange(n_cells)] = True
    is_unexplained = _unexplained_clusters(
        model, sample, sp.csr_matrix(near, dtype=np.float32), own_levels, dataset.workers
    )
    if not is_unexplained.any():
        return np.zeros(len(dataset), bool)
    cluster_of = partial(_cluster_of, projection, centres, common_size(sample.cells))
    return is_unexplained[np.concatenate(list(dataset.map(cluster_of)))]


def _cluster_of(projection: Projection, centres: np.ndarray, common: float | None, cells: Cells) -> np.ndarray:
    signal = Signal.of(cells, sizes_of(cells, common), cells.scale.umi)
    return nearest_centre(projection(features_of(signal, projection.scale)), centres)


def _unexplained_clusters(
    model: FactorModel, sample: Sample, clusters: sp.csr_matrix, own_levels: bool, workers: Workers
) -> np.ndarray:
    def expected_in(part: slice) -> tuple[np.ndarray, sp.csr_matrix]:
        cells = sample.cells[part]
        placed = model.place(cells)
        return clusters[:, part] @ model.expected(placed), Signal.of(cells, placed.size, model.umi).values

    parts, values = zip(*workers.stream(expected_in, slices(len(sample.cells), 500)), strict=True)
    measured, known = sp.vstack(values, format="csr"), model.genes.is_known
    expected = np.sum(parts, axis=0)[:, known] + 0.5
    observed, detected = (sparse_product(clusters, matrix)[:, known] for matrix in (measured, non_zeros(measured)))
    sure = np.maximum(detected - 2 * np.sqrt(detected), 0)  # two standard errors under the count

    def unexpected(limit: np.ndarray) -> np.ndarray:
        return (sure * (observed * sure > FOLD * limit * detected)).sum(axis=1) / np.maximum(detected.sum(axis=1), 1)

    shift = np.maximum(np.quantile((observed + 0.5) / expected, 0.25, axis=0), 1)
    overall = unexpected(expected)
    if not own_levels:
        return (unexpected(expected * shift) > OWN_LIMIT) | (overall > ANY_LIMIT)
    scatter = np.exp(_scatter(observed + 0.5, expected))[:, None]
    usual = _usual_in_batch(overall, clusters, sample.group)
    is_new_type = unexpected(expected * shift * scatter) > OWN_LIMIT + TYPE_SHIFTS * usual
    return is_new_type | (unexpected(expected * scatter**3) > OUTLIER_LIMIT) | ((overall + usual) / 2 > FOREIGN_LIMIT)


def _scatter(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Per cluster, a robust standard deviation of the log ratios of well-measured genes."""
    ratios = np.ma.array(np.log(observed / expected), mask=observed + expected < 40)
    deviations = abs(ratios - np.ma.median(ratios, axis=1, keepdims=True))
    return 1.48 * np.ma.median(deviations, axis=1).filled(0)


def _usual_in_batch(values: np.ndarray, clusters: sp.csr_matrix, group: np.ndarray) -> np.ndarray:
    """From a value per cluster: its lower quartile among each batch's cells, averaged over each cluster's cells."""
    cluster, cell = clusters.nonzero()
    quartiles = pd.Series(values[cluster]).groupby(group[cell]).transform("quantile", 0.25)
    return np.bincount(cluster, quartiles) / np.bincount(cluster)
