"""Pooling single cells into profiles that are deep enough to learn from."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from .._engine.cells import Cells
from .._engine.dataset import Dataset
from .._numerics.components import principal_components, principal_rotation
from .._numerics.products import product

METACELL_SIZE = 20
MAX_METACELLS = 1000
_GENES = 2000
_COMPONENTS = 20


def looks_like_cells(cells_per_gene: np.ndarray, n_cells: int) -> bool:
    """In bulk data, the best detected quarter of the genes has next to no zeros."""
    detected = cells_per_gene[cells_per_gene > 0]
    return len(detected) > 0 and bool(np.quantile(detected, 0.75) < 0.9 * n_cells)


def similar_cells(dataset: Dataset, size: int) -> np.ndarray:
    """A metacell number for each cell. Metacells hold about `size` similar cells, and never overlap.

    Overlapping metacells would put the same noise into both halves of a pair, and make chance edges look stable.
    """
    metacell_of = np.zeros(len(dataset), np.int64)
    if len(dataset) < 2 * size:
        return metacell_of
    genes = np.sort(np.argsort(-dataset.cells_per_gene, kind="stable")[:_GENES])
    sample = _normalized(dataset.sample(), genes)
    axes = principal_components(sample, _COMPONENTS, dataset.rng(), workers=dataset.workers)[0].axes
    points = np.vstack(list(dataset.map(partial(_embed, genes, axes), "Pooling")))
    for number, members in enumerate(_split(points, np.arange(len(points)), len(points) // size)):
        metacell_of[members] = number
    return metacell_of


def _normalized(cells: Cells, genes: np.ndarray) -> sp.csr_matrix:
    return cells.logged(1e4 / cells.depth)[:, genes]


def _embed(genes: np.ndarray, axes: np.ndarray, cells: Cells) -> np.ndarray:
    return product(_normalized(cells, genes), axes)


def _split(points: np.ndarray, members: np.ndarray, n_parts: int) -> list[np.ndarray]:
    """Equal parts, by recursive bisection along the first principal component."""
    if n_parts == 1:
        return [members]
    member_points = points[members]
    ordered = members[np.argsort(member_points @ principal_rotation(member_points)[1][:, 0], kind="stable")]
    fewer = n_parts // 2
    cut = len(members) * fewer // n_parts
    return _split(points, ordered[:cut], fewer) + _split(points, ordered[cut:], n_parts - fewer)
