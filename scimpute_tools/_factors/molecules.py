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
    evidence: np.ndarray  # per gene
    only_below: np.ndarray  # per gene
    soup: np.ndarray  # runs × genes
    run: np.ndarray  # per cell
    dose: np.ndarray  # per cell: its ambient molecules
    usual_dose: np.ndarray  # per cell: those of similar cells of its size
    even_dose: np.ndarray  # per cell: those of its run's cells, at its size


class Parts(NamedTuple):
    """Cells × genes. A count has the mean own + ambient, and the variance own × (1 + dispersion) + ambient."""

    own: np.ndarray
    ambient: np.ndarray
    dispersion: np.ndarray


def parts_of(expected: np.ndarray, noise: Noise) -> Parts:
    parts = Parts(*np.empty((3, *expected.shape), np.float32))
    _parts(expected, noise, *parts)
    return parts


def behind_zeros(expected: np.ndarray, noise: Noise, keep_ambient: bool) -> np.ndarray:
    """In place: what a sequencer would count again where it counted nothing.

    Where that is ambient alone, it is zero, unless `keep_ambient`.
    """
    if keep_ambient:
        noise = noise._replace(soup=np.zeros_like(noise.soup))
    _behind_zeros(expected, noise)
    return expected


def denoised(expected: np.ndarray, counts: sp.csr_matrix, noise: Noise, keep_ambient: bool) -> np.ndarray:
    """In place: the posterior mean of each cell's own rate, with `keep_ambient` plus that of its ambient molecules."""
    _denoise(expected, *rows_of(counts), noise, keep_ambient)
    return expected


def own_counts(expected: np.ndarray, counts: sp.csr_matrix, columns: np.ndarray, noise: Noise) -> np.ndarray:
    """For each stored entry of `counts`, how many of its molecules are expected to be the cell's own.

    `columns` has each gene's place in `expected` and `noise`, or -1 if it keeps its counts.
    """
    return _own_counts(expected, *rows_of(counts), columns, noise)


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
    half = (own + dispersion * max(count - _ONE, _ZERO)) / (_ONE + dispersion) - ambient
    root = np.sqrt(half * half + np.float32(4) * own * ambient / (_ONE + dispersion))
    rate = (half + root) / np.float32(2)
    own_count = max(count * rate / (rate + ambient + _TINY), _surely_own(count, ambient))
    return own_count if ambient > 0 else count


@kernel
def _split(
    expected: np.ndarray, noise: Noise, cell: int, own: np.ndarray, ambient: np.ndarray, phi: np.ndarray
) -> None:
    """One cell's `expected` counts as `Parts`, which are written into the last three arguments."""
    soup, evidence, only_below = noise.soup[noise.run[cell]], noise.evidence, noise.only_below
    dispersion, usual_count = noise.dispersion, noise.usual_count
    usual_dose, even_dose = noise.usual_dose[cell], noise.even_dose[cell]
    excess = noise.dose[cell] / (usual_dose + _TINY)
    for gene in range(len(expected)):
        # A gene without evidence loses the same share in all cells. Any other would make a marker of it.
        dose = usual_dose if evidence[gene] else even_dose
        own[gene] = _own(expected[gene], dose * soup[gene], only_below[gene])
    for gene in range(len(expected)):
        ambient[gene] = (expected[gene] - own[gene]) * (excess if evidence[gene] else _ONE)
    for gene in range(len(expected)):
        phi[gene] = _dispersion(own[gene], dispersion[gene], usual_count[gene])


@kernel
def _parts(expected: np.ndarray, noise: Noise, own: np.ndarray, ambient: np.ndarray, phi: np.ndarray) -> None:
    for cell in range(len(expected)):
        _split(expected[cell], noise, cell, own[cell], ambient[cell], phi[cell])


@kernel
def _behind_zeros(expected: np.ndarray, noise: Noise) -> None:
    scratch = np.empty((3, expected.shape[1]), np.float32)
    own, ambient, phi = scratch[0], scratch[1], scratch[2]
    dispersion, usual_count = noise.dispersion, noise.usual_count
    for cell in range(len(expected)):
        row = expected[cell]
        _split(row, noise, cell, own, ambient, phi)
        for gene in range(len(row)):
            # The zero lowers the ambient part too, so that a fill cannot be too high where the split is wrong.
            level = own[gene] + ambient[gene]
            fill = level / (_ONE + _dispersion(level, dispersion[gene], usual_count[gene]))
            row[gene] = fill if own[gene] > 0 else _ZERO


@kernel
def _denoise(
    expected: np.ndarray, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, noise: Noise, keep_ambient: bool
) -> None:
    scratch = np.empty((3, expected.shape[1]), np.float32)
    own, ambient, phi = scratch[0], scratch[1], scratch[2]
    evidence, dispersion, usual_count = noise.evidence, noise.dispersion, noise.usual_count
    for cell in range(len(expected)):
        row, soup = expected[cell], noise.soup[noise.run[cell]]
        _split(row, noise, cell, own, ambient, phi)
        if not keep_ambient:
            ambient[:] = 0
        for gene in range(len(row)):
            row[gene] = own[gene] / (_ONE + phi[gene]) + ambient[gene]
        for entry in range(indptr[cell], indptr[cell + 1]):
            gene, count = indices[entry], data[entry]
            strays = soup[gene] * (noise.dose[cell] if evidence[gene] else noise.even_dose[cell])
            own_count = _own_count(count, own[gene], strays, phi[gene])
            # A count that the soup cannot explain shows that the gene's level here is higher than the model thought.
            level = max(own[gene], min(_surely_own(count, strays), usual_count[gene]))
            weight = _dispersion(level, dispersion[gene], usual_count[gene])
            row[gene] = (own[gene] + weight * own_count) / (_ONE + weight) + ambient[gene]


@kernel
def _own_counts(
    expected: np.ndarray, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, columns: np.ndarray, noise: Noise
) -> np.ndarray:
    found = data.copy()
    evidence, only_below = noise.evidence, noise.only_below
    dispersion, usual_count = noise.dispersion, noise.usual_count
    # The entries of a cell are gathered first, so that the arithmetic runs on vectors.
    gathered = np.empty((6, np.diff(indptr).max()), np.float32)
    for cell in range(len(expected)):
        counts, genes = found[indptr[cell] : indptr[cell + 1]], indices[indptr[cell] : indptr[cell + 1]]
        row, soup = expected[cell], noise.soup[noise.run[cell]]
        dose, usual_dose, even_dose = noise.dose[cell], noise.usual_dose[cell], noise.even_dose[cell]
        for at in range(len(counts)):
            column = columns[genes[at]]
            gene = np.uint64(max(column, 0))
            in_soup = soup[gene] if column >= 0 else _ZERO
            gathered[0, at] = row[gene]
            gathered[1, at] = in_soup * (usual_dose if evidence[gene] else even_dose)
            gathered[2, at] = in_soup * dose
            gathered[3, at] = only_below[gene]
            gathered[4, at] = dispersion[gene]
            gathered[5, at] = usual_count[gene]
        _keep_own(counts, gathered[0], gathered[1], gathered[2], gathered[3], gathered[4], gathered[5])
    return found


@kernel
def _keep_own(
    counts: np.ndarray,
    expected: np.ndarray,
    usual: np.ndarray,
    ambient: np.ndarray,
    only_below: np.ndarray,
    dispersion: np.ndarray,
    usual_count: np.ndarray,
) -> None:
    for at in range(len(counts)):
        own = _own(expected[at], usual[at], only_below[at])
        counts[at] = _own_count(counts[at], own, ambient[at], _dispersion(own, dispersion[at], usual_count[at]))
