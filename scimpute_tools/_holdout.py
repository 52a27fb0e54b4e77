"""Hiding part of a matrix, so that a method can be scored on values that it never saw."""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp

from ._engine.sparse import with_data


def split_molecules(
    counts: sp.csr_matrix, share: float, rng: np.random.Generator
) -> tuple[sp.csr_matrix, sp.csr_matrix]:
    """Hide each molecule with probability `share`. Returns the seen and the hidden counts, which add up to `counts`.

    Given a cell's true expression the two are independent, and the hidden counts are expected to be
    `share / (1 - share)` times the seen. The fraction of an expected count goes whole to one side, as a molecule does.
    """
    whole = np.floor(counts.data)
    hidden = rng.binomial(whole.astype(np.int64), share).astype(counts.dtype)
    if (fraction := counts.data - whole).any():
        hidden += fraction * (rng.random(counts.nnz) < share)
    return _parts(counts, hidden)


def split_entries(
    values: sp.csr_matrix, share: float | np.ndarray, rng: np.random.Generator
) -> tuple[sp.csr_matrix, sp.csr_matrix]:
    """Hide each non-zero entry with probability `share`, which may be per gene: for reads and TPM."""
    chance = np.broadcast_to(share, values.shape[1])[values.indices]
    return _parts(values, values.data * (rng.random(values.nnz) < chance))


def _parts(values: sp.csr_matrix, hidden: np.ndarray) -> tuple[sp.csr_matrix, sp.csr_matrix]:
    parts = with_data(values, values.data - hidden).copy(), with_data(values, hidden).copy()
    for part in parts:
        part.eliminate_zeros()
    return parts
