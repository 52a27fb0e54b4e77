"""From what the model expects of a count to the cell's own molecules: expected, counted and denoised.

A cell's own molecules are Poisson with a gamma-distributed rate of mean m and variance φ × m. Ambient ones are Poisson.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._jit import kernel
from .._numerics.products import rows_of

#: A gene's own part rises from nothing at `only_below` to its full size at this multiple of it.
FULLY_ON = np.float32(1.5)
#: Where the counts do not show that a gene is ambient alone, at least this share of its expectation is the cell's own.
LEAST_OWN = np.float32(0.02)
#: φ grows with the root of the gene's level in the cell, up to this multiple of its value at the usual level.
MOST_DISPERSED = np.float32(2)
#: The relative error of a cell's expected ambient count of one gene.
AMBIENT_ERROR = np.float32(0.3)
_ZERO, _ONE, _TINY = np.float32(0), np.float32(1), np.float32(1e-20)


class Noise(NamedTuple):
    """What the kernels need to know of some cells and genes, beside the expected counts."""

    dispersion: np.ndarray  # per gene
    usual_count: np.ndarray  # per gene; zero where φ is the same in all cells
    only_below: np.ndarray  # per gene
    soup: np.ndarray  # runs × genes
    run: np.ndarray  # per cell
    dose: np.ndarray
    usual_dose: np.ndarray


class Parts(NamedTuple):
    """Cells × genes. A count has the mean own + ambient, and the variance own × (1 + dispersion) + ambient."""

    own: np.ndarray
    ambient: np.ndarray
    dispersion: np.ndarray


def parts_of(expected: np.ndarray, noise: Noise) -> Parts:
    parts = Parts(*np.empty((3, *expected.shape), np.float32))
    _parts(expected, *noise, *parts)
    return parts


def behind_zeros(expected: np.ndarray, noise: Noise) -> np.ndarray:
    """In place: what a sequencer would count again where it counted nothing, or zero if that is ambient alone."""
    _behind_zeros(expected, *noise)
    return expected


def denoised(expected: np.ndarray, counts: sp.csr_matrix, noise: Noise, keep_ambient: bool) -> np.ndarray:
    """In place: the posterior mean of each cell's own rate, with `keep_ambient` plus that of its ambient molecules."""
    _denoise(expected, *rows_of(counts), *noise, np.float32(keep_ambient))
    return expected


def own_counts(expected: np.ndarray, counts: sp.csr_matrix, noise: Noise) -> np.ndarray:
    """For each stored entry of `counts`, how many of its molecules are expected to be the cell's own."""
    return _own_counts(expected, *rows_of(counts), *noise)


@kernel
def _own(expected: np.float32, usual: np.float32, only_below: np.float32) -> np.float32:
    """The own part of an expectation that contains `usual` ambient molecules."""
    threshold = only_below * usual
    gate = min(max((expected - threshold) / ((FULLY_ON - _ONE) * threshold + _TINY), _ZERO), _ONE)
    return gate * max(expected - usual, LEAST_OWN * expected)


@kernel
def _dispersion(level: np.float32, dispersion: np.float32, usual_count: np.float32) -> np.float32:
    growth = min(np.sqrt(level / (usual_count + _TINY)), MOST_DISPERSED)
    return dispersion * growth if usual_count > 0 else dispersion


@kernel
def _surely_own(count: np.float32, ambient: np.float32) -> np.float32:
    """The molecules beyond any that the soup can explain. They are the cell's own, whatever the model expected."""
    deviation = np.sqrt(ambient + (AMBIENT_ERROR * ambient) ** 2)
    return max(count - ambient - _ONE - np.float32(3) * deviation, _ZERO)


@kernel
def _own_count(count: np.float32, own: np.float32, ambient: np.float32, dispersion: np.float32) -> np.float32:
    """Each molecule is the cell's own with the chance rate / (rate + ambient), where the rate follows from the others.

    That is (1 + φ) × rate = own + φ × (count − 1) × chance, which is exact for a count of one.
    """
    if not ambient > 0:
        return count
    half = (own + dispersion * max(count - _ONE, _ZERO)) / (_ONE + dispersion) - ambient
    root = np.sqrt(half * half + np.float32(4) * own * ambient / (_ONE + dispersion))
    rate = (half + root) / np.float32(2)
    return max(count * rate / (rate + ambient), _surely_own(count, ambient))


@kernel
def _parts(
    expected: np.ndarray,
    dispersion: np.ndarray,
    usual_count: np.ndarray,
    only_below: np.ndarray,
    soup: np.ndarray,
    run: np.ndarray,
    dose: np.ndarray,
    usual_dose: np.ndarray,
    out_own: np.ndarray,
    out_ambient: np.ndarray,
    out_dispersion: np.ndarray,
) -> None:
    for cell in range(len(expected)):
        row, shares, usual = expected[cell], soup[run[cell]], usual_dose[cell]
        excess = dose[cell] / (usual + _TINY)
        for gene in range(len(row)):
            own = _own(row[gene], usual * shares[gene], only_below[gene])
            out_own[cell, gene] = own
            out_ambient[cell, gene] = (row[gene] - own) * excess
            out_dispersion[cell, gene] = _dispersion(own, dispersion[gene], usual_count[gene])


@kernel
def _behind_zeros(
    expected: np.ndarray,
    dispersion: np.ndarray,
    usual_count: np.ndarray,
    only_below: np.ndarray,
    soup: np.ndarray,
    run: np.ndarray,
    dose: np.ndarray,
    usual_dose: np.ndarray,
) -> None:
    for cell in range(len(expected)):
        row, shares, usual = expected[cell], soup[run[cell]], usual_dose[cell]
        excess = dose[cell] / (usual + _TINY)
        for gene in range(len(row)):
            own = _own(row[gene], usual * shares[gene], only_below[gene])
            phi = _dispersion(own, dispersion[gene], usual_count[gene])
            row[gene] = own / (_ONE + phi) + (row[gene] - own) * excess if own > 0 else _ZERO


@kernel
def _denoise(
    expected: np.ndarray,
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    dispersion: np.ndarray,
    usual_count: np.ndarray,
    only_below: np.ndarray,
    soup: np.ndarray,
    run: np.ndarray,
    dose: np.ndarray,
    usual_dose: np.ndarray,
    kept: np.float32,
) -> None:
    at_counts = np.empty(expected.shape[1], np.float32)
    for cell in range(len(expected)):
        row, shares, usual = expected[cell], soup[run[cell]], usual_dose[cell]
        counts, genes = data[indptr[cell] : indptr[cell + 1]], indices[indptr[cell] : indptr[cell + 1]]
        excess = kept * dose[cell] / (usual + _TINY)
        for at in range(len(genes)):
            gene, count = genes[at], counts[at]
            ambient = dose[cell] * shares[gene]
            own = _own(row[gene], usual * shares[gene], only_below[gene])
            phi = _dispersion(own, dispersion[gene], usual_count[gene])
            own_count = _own_count(count, own, ambient, phi)
            # A count that the soup cannot explain shows that the gene's level here is higher than the model thought.
            level = max(own, min(_surely_own(count, ambient), usual_count[gene]))
            phi = _dispersion(level, dispersion[gene], usual_count[gene])
            at_counts[at] = (own + phi * own_count) / (_ONE + phi) + (row[gene] - own) * excess
        for gene in range(len(row)):
            own = _own(row[gene], usual * shares[gene], only_below[gene])
            phi = _dispersion(own, dispersion[gene], usual_count[gene])
            row[gene] = own / (_ONE + phi) + (row[gene] - own) * excess
        for at in range(len(genes)):
            row[genes[at]] = at_counts[at]


@kernel
def _own_counts(
    expected: np.ndarray,
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    dispersion: np.ndarray,
    usual_count: np.ndarray,
    only_below: np.ndarray,
    soup: np.ndarray,
    run: np.ndarray,
    dose: np.ndarray,
    usual_dose: np.ndarray,
) -> np.ndarray:
    found = np.empty(len(data), np.float32)
    for cell in range(len(expected)):
        shares = soup[run[cell]]
        for entry in range(indptr[cell], indptr[cell + 1]):
            gene = indices[entry]
            own = _own(expected[cell, gene], usual_dose[cell] * shares[gene], only_below[gene])
            phi = _dispersion(own, dispersion[gene], usual_count[gene])
            found[entry] = _own_count(data[entry], own, dose[cell] * shares[gene], phi)
    return found
