"""Compartments as they are stored: side by side in sparse matrices, which follow any subset of the cells or genes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..._factors.encoder import Encoder, Profiles, Projection
from ..._factors.placement import N_LOCAL_FACTORS, Placement
from ..._factors.refinement import Compartment, LocalEncoder, LocalLoadings
from ..._factors.sample import N_COMPONENTS
from ..._numerics.strips import from_strips, narrowed, strips_of, widened_entries

#: A compartment's columns among the cells' entries: the membership, and then the factors times the membership.
LOCAL_WIDTH = 1 + N_LOCAL_FACTORS
#: Its columns among the loadings: the ceiling, the intercept and the slopes.
LOADING_WIDTH = 2 + N_LOCAL_FACTORS
#: Its columns among the projections: the scale, the mean and the axes.
PROJECTION_WIDTH = 2 + N_COMPONENTS


def packed_members(placed: Placement, compartments: Sequence[Compartment]) -> sp.csr_matrix:
    n_factors = np.array([compartment.n_factors for compartment in compartments])
    return widened_entries(placed.memberships, placed.local_factors, n_factors)


def with_packed_members(placed: Placement, packed: sp.csr_matrix) -> Placement:
    memberships, local_factors = narrowed(packed, LOCAL_WIDTH)
    return replace(placed, memberships=memberships, local_factors=local_factors)


def packed_genes(compartments: Sequence[Compartment], n_genes: int) -> tuple[sp.csr_matrix, sp.csr_matrix]:
    """The loadings and the projections."""
    loadings = {}
    projections = {}
    for number, compartment in enumerate(compartments):
        fitted = compartment.loadings
        loadings[number] = fitted.genes, np.c_[fitted.ceiling, fitted.weights.T]
        if compartment.local is not None:
            projection = compartment.local.encoder.projection
            projections[number] = compartment.local.genes, np.c_[projection.scale, projection.mean, projection.axes]
    shape = n_genes, len(compartments)
    return from_strips(loadings, LOADING_WIDTH, shape), from_strips(projections, PROJECTION_WIDTH, shape)


def encoder_record(encoder: Encoder) -> dict[str, Any]:
    """The part of it that has no gene axis."""
    return asdict(encoder.profiles) | {"overlaps": encoder.overlaps}


def encoder_from(record: Mapping[str, Any], projection: Projection) -> Encoder:
    tables = {name: np.array(table, np.float32, order="C") for name, table in record.items()}
    overlaps = tables.pop("overlaps")
    return Encoder(projection, Profiles(**tables), overlaps)


def compartments_record(compartments: Sequence[Compartment]) -> dict[str, Any]:
    """All landmarks go into one table, since each entry of `uns` takes time to write."""
    return {
        "parent": np.array([compartment.parent for compartment in compartments]),
        "landmarks": np.concatenate([compartment.landmarks.ravel() for compartment in compartments]),
        "landmark_shapes": np.array([compartment.landmarks.shape for compartment in compartments]),
        "encoders": {
            str(number): encoder_record(compartment.local.encoder)
            for number, compartment in enumerate(compartments)
            if compartment.local is not None
        },
    }


def compartments_from(
    record: Mapping[str, Any], loadings: sp.csr_matrix, projections: sp.csr_matrix
) -> list[Compartment]:
    shapes = np.asarray(record["landmark_shapes"])
    landmarks = np.split(np.array(record["landmarks"], np.float32), np.cumsum(shapes.prod(axis=1))[:-1])
    encoders = record.get("encoders", {})  # ad.concat drops an empty one
    loading_strips = strips_of(loadings, LOADING_WIDTH)
    projection_strips = strips_of(projections, PROJECTION_WIDTH)
    compartments = []
    for number, parent in enumerate(record["parent"]):
        compartment = Compartment(int(parent), landmarks[number].reshape(shapes[number]))
        if str(number) in encoders:
            compartment = replace(compartment, local=_local_encoder(encoders[str(number)], *projection_strips[number]))
        genes, table = loading_strips[number]
        weights = np.ascontiguousarray(table[:, 1 : 2 + compartment.n_factors].T)
        compartments.append(replace(compartment, loadings=LocalLoadings(genes, table[:, 0].copy(), weights)))
    return compartments


def _local_encoder(record: Mapping[str, Any], genes: np.ndarray, table: np.ndarray) -> LocalEncoder:
    axes = table[:, 2 : 2 + len(record["overlaps"])]
    return LocalEncoder(genes, encoder_from(record, Projection(table[:, 0].copy(), table[:, 1].copy(), axes.copy())))
