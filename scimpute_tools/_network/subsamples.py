"""Correlations between all genes in complementary halves of the samples."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from .._jit import kernel
from .._numerics.workers import Workers, slices

_STRIP = 768  # genes in one piece of work
_FLAT = 1e-4  # with less than this share of its variance, a gene counts as constant in a half


def standardized(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows centred and of length 1, and their lengths. Of rows that had length 1, those now flat become 0."""
    centred = np.ascontiguousarray(values - values.mean(axis=1, keepdims=True))
    length = np.sqrt(np.einsum("ij,ij->i", centred, centred))
    centred *= _inverse(length)[:, None]
    return centred, length


def correlations_of_halves(
    values: np.ndarray, n_pairs: int, rng: np.random.Generator, workers: Workers
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each half: its samples, its standardized values, and their correlations, which the next half overwrites.

    `values` are genes × samples, with rows centred and of length 1. Only the first half of a pair takes a matrix
    product: the second is what it leaves of the whole.
    """
    n_genes, n_samples = values.shape
    strips = slices(n_genes, _STRIP)
    whole, current = np.empty((2, n_genes, n_genes), np.float32)
    workers.map(partial(_multiply, values, whole), strips)
    for _ in range(n_pairs):
        first, second = np.split(rng.permutation(n_samples), [n_samples // 2])
        scaled, first_length = standardized(part := values.take(first, axis=1))
        workers.map(partial(_multiply, scaled, current), strips)
        yield first, scaled, current
        between = part.mean(axis=1) * np.float32(np.sqrt(n_samples * len(first) / len(second)))
        scaled, length = standardized(values.take(second, axis=1))
        workers.map(partial(_complement, whole, first_length, between, _inverse(length), current), strips)
        yield second, scaled, current


def _inverse(length: np.ndarray) -> np.ndarray:
    return np.divide(1, length, out=np.zeros_like(length), where=length**2 > _FLAT)


def _multiply(values: np.ndarray, out: np.ndarray, strip: slice) -> None:
    out[strip, strip] = values[strip] @ values[strip].T
    np.matmul(values[strip.stop :], values[strip].T, out=out[strip.stop :, strip])
    _mirror(out, strip.start, strip.stop)


@kernel
def _mirror(matrix: np.ndarray, start: int, stop: int) -> None:
    """Copy the part of these columns that lies below the diagonal block into the same rows."""
    for corner in range(stop, len(matrix), 64):
        tile = matrix[corner : corner + 64]
        for row in range(start, stop):
            out = matrix[row, corner : corner + 64]
            for offset in range(len(out)):
                out[offset] = tile[offset, row]


def _complement(
    whole: np.ndarray, length: np.ndarray, between: np.ndarray, scale: np.ndarray, current: np.ndarray, strip: slice
) -> None:
    _complement_rows(whole, length, between, scale, current, strip.start, strip.stop)


@kernel
def _complement_rows(
    whole: np.ndarray,
    length: np.ndarray,
    between: np.ndarray,
    scale: np.ndarray,
    current: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Cross-products of the whole are those within each half, plus a term for the difference of their means."""
    for i in range(start, stop):
        row, total = current[i], whole[i]
        own_length, own_between, own_scale = length[i], between[i], scale[i]
        for j in range(len(row)):
            row[j] = (total[j] - row[j] * own_length * length[j] - own_between * between[j]) * own_scale * scale[j]
