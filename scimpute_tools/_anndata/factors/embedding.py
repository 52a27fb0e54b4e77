"""Coordinates of the cells, from the model of an AnnData."""

from __future__ import annotations

from functools import partial

import numpy as np
import scipy.sparse as sp

from ..._factors.embedding import N_COORDINATES, LoggedProfiles, balanced_sample, best_predicted
from ..._numerics.components import Components, principal_components
from ..._numerics.workers import serial_libraries
from ..._problems import warn
from ..arguments import check_measured
from .units import KnownUnits
from .values import Source


def coordinates_of(source: Source, rng: np.random.Generator) -> np.ndarray:
    """Cells × coordinates. Empty cells stand at the origin."""
    model, matrix, workers = source.model, source.matrix, source.workers
    rows = np.flatnonzero(model.known.size > 0)
    genes = best_predicted(model.genes, model.umi)
    if min(len(rows), len(genes)) < 2:
        raise ValueError(f"Coordinates need two cells and two genes of the model, not {len(rows)} and {len(genes)}.")
    if not model.genes.evidence.any():
        warn("No gene varies with the others, so the coordinates show only noise, and so will any clusters of them.")
    profiles = LoggedProfiles.of(model, genes)
    with serial_libraries():
        sample = balanced_sample(model.known, rows, rng)
        blocks = matrix.map(partial(_profiles, source.reader, profiles.smoother()), sample, workers, "Reading")
        n_coordinates = min(N_COORDINATES, len(sample) - 1, len(genes))
        components, _ = principal_components(np.vstack(list(blocks)), n_coordinates, rng, n_rounds=2)
        coordinates = np.zeros((matrix.shape[0], n_coordinates), np.float32)
        project = partial(_projected, source.reader, profiles, components)
        for block_rows, block in matrix.map(project, rows, workers, "Embedding", stretch=4):
            coordinates[block_rows] = block
    return coordinates


def _profiles(reader: KnownUnits, profiles: LoggedProfiles, given: sp.csr_matrix, rows: np.ndarray) -> np.ndarray:
    check_measured(given)
    return profiles(reader(given, rows))


def _projected(
    reader: KnownUnits, profiles: LoggedProfiles, components: Components, given: sp.csr_matrix, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    return rows, components.scores(_profiles(reader, profiles, given, rows))
