"""Keeping the batches that were removed from the user's embedding, as by Harmony, out of the compartments' factors.

The batches need not be named. They are the broad directions of the counts' own PCA that the embedding does not have.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._numerics.components import orthonormal, principal_rotation, residuals
from .._numerics.products import product
from .._numerics.workers import Workers
from .encoder import Projection, fit_pca
from .folds import Folds
from .sample import Sample, Signal, features_of

#: A direction was removed if the embedding misses this many times the variance of the weakest component.
ABOVE_NOISE = 1.5
#: A group with fewer cells in a compartment shows too little of its own profile there.
GROUP_CELLS = 20


def removed_axes(sample: Sample, folds: Folds, workers: Workers) -> Projection | None:
    """What gives a cell's position along the directions that the embedding lacks. None without an embedding."""
    embedding = sample.cells.embedding
    if embedding is None:
        return None
    axes, signal_share = fit_pca(sample, folds.points, folds.signal_share, workers)
    axes = axes / np.sqrt(signal_share)
    points = product(sample.features.by_cell, axes, workers)
    missed = residuals(points, embedding)
    rotation = principal_rotation(missed)[1]
    # A robust variance, since a rare type that the embedding fails to resolve is no batch.
    variances = (np.quantile(np.abs(missed @ rotation), 0.9, axis=0) / 1.645) ** 2
    is_removed = variances > ABOVE_NOISE * points.var(axis=0).min()
    return Projection(sample.gene_scale, sample.feature_means, axes @ rotation[:, is_removed].astype(np.float32))


def without_batches(sample: Sample, signal: Signal, removed: Projection) -> Sample:
    """A compartment's sample, whose components will follow neither the `removed` directions nor its groups.

    `signal` has its cells over all genes. Whatever the embedding explains is no batch.
    """
    assert sample.cells.embedding is not None
    groups, n_cells = np.unique(sample.group, return_counts=True)
    in_group = sample.group[:, None] == groups[n_cells >= GROUP_CELLS]
    covariates = np.c_[removed(features_of(signal, removed.scale)), in_group]
    if not covariates.shape[1]:
        return sample
    directions = orthonormal(residuals(covariates, sample.cells.embedding))
    profiles = product(sample.features.by_gene, directions)
    return replace(sample, features=replace(sample.features, excluded=profiles))
