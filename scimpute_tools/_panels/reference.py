"""The reference: its cell states, which of them a slide holds, and regressions of any gene on the panel's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._engine.fill import LOG1P_TOTAL
from .._jit import kernel
from .._numerics.components import principal_components
from .._numerics.dense import reciprocal, unit_rows
from .._numerics.kmeans import kmeans
from .._numerics.neighbors import nearest, neighbor_graph
from .._numerics.products import product
from .._numerics.sparse import averaging, column_sums, scale_rows, transposed, with_data
from .._numerics.workers import Workers, spaced
from .donors import DonorEffects
from .encoder import N_COMPONENTS, Denoiser, as_shares, similarity

N_VARIABLE_GENES = 2000
#: The cells that are pooled into a state, or with each cell.
POOL = 10
MAX_STATES = 256
#: Donors are compared within so many kinds of cells, as the slide's axes tell them apart.
N_KINDS = 16
#: In a typical cell, for each gene that it detects. Unlike its total, this also serves for reads and TPM.
MOLECULES_PER_GENE = 2

N_ROUNDS, ROUND_CELLS = 4, 1000
#: The share of a cell's molecules that may be its neighbours' or the background's.
STRAY = 0.2
#: The factor by which a probe may be more or less efficient than the reference's protocol.
MAX_EFFICIENCY = 10

#: Ridge penalties, relative to a feature's mean variance. They guard against the other platform, not against noise.
LINEAR_PENALTY, KERNEL_PENALTY = 0.5, 0.2


@dataclass(frozen=True)
class Reference:
    rates: sp.csr_matrix  # genes × cells, in counts per 10,000
    precision: np.ndarray  # per cell: the genes that it detects, which serves for UMIs, reads and TPM alike
    similar: sp.csr_matrix  # cells × cells; a product with it averages each cell's nearest
    states: np.ndarray  # per cell, its small cluster
    donor: np.ndarray  # per cell

    @classmethod
    def of(
        cls, counts: sp.csr_matrix, depth: np.ndarray, donor: np.ndarray, rng: np.random.Generator, workers: Workers
    ) -> Reference:
        n_cells, rates = len(depth), scale_rows(counts, LOG1P_TOTAL / depth)
        points = principal_components(_variable_genes(counts, depth), N_COMPONENTS, rng, workers=workers)[1]
        similar = neighbor_graph(nearest(points, points, POOL, workers=workers)[0], n_cells) / np.float32(POOL)
        labels = kmeans(unit_rows(points), min(n_cells // POOL, MAX_STATES), rng, n_starts=1)[0]
        states = np.unique(labels, return_inverse=True)[1]
        return cls(
            transposed(rates, workers),
            np.diff(counts.indptr).astype(np.float32),
            similar,
            states,
            np.unique(donor, return_inverse=True)[1],
        )

    def smoothed_roots(self, genes: np.ndarray) -> np.ndarray:
        """Cells × genes: square roots of the rates, half a cell's own and half those of its nearest."""
        roots = self.rates[genes].sqrt().T.toarray(order="C")
        return (roots + self.similar @ roots) / 2


def _variable_genes(counts: sp.csr_matrix, depth: np.ndarray) -> sp.csr_matrix:
    """Log-normalised values of the genes with the highest dispersion."""
    logged = scale_rows(counts, min(np.median(depth), LOG1P_TOTAL) / depth).log1p()
    mean = column_sums(logged) / len(depth)
    variance = column_sums(with_data(logged, logged.data**2)) / len(depth) - mean**2
    dispersion = variance / (mean + 0.05)  # the offset keeps out genes that only a few cells detect
    return logged[:, np.sort(np.argsort(-dispersion, kind="stable")[:N_VARIABLE_GENES])]


def composition(counts: np.ndarray, state_rates: np.ndarray) -> tuple[np.ndarray, float]:
    """Each state's share of the slide's cells, and how the genes' log levels in that mixture correlate with its own.

    The model is a mixture of multinomials with an efficiency for each gene, fitted by expectation-maximisation.
    """
    cells = as_shares(counts)
    observed, n_detected = cells.mean(axis=0), np.count_nonzero(counts, axis=1, keepdims=True)
    evidence = cells * n_detected.astype(np.float32)  # as the counts, but whatever their unit
    profiles = own = as_shares(state_rates + state_rates.mean(axis=0) / 100 + np.float32(1e-6))
    efficiency = np.ones_like(observed)
    for _ in range(N_ROUNDS):
        shares = _state_shares(spaced(evidence, ROUND_CELLS), profiles, observed)
        efficiency = np.clip(efficiency * observed / (shares @ profiles), 1 / MAX_EFFICIENCY, MAX_EFFICIENCY)
        profiles = as_shares(own * efficiency)
    shares = _state_shares(evidence, profiles, observed)
    levels = np.log(np.array([observed, shares @ own]) + 0.02 / len(observed))
    return shares, float(np.corrcoef(levels)[0, 1])


def _state_shares(evidence: np.ndarray, profiles: np.ndarray, background: np.ndarray) -> np.ndarray:
    logs = evidence @ np.log((1 - STRAY) * profiles + STRAY * background + np.float32(1e-9)).T
    logs -= logs.max(axis=1, keepdims=True)
    likelihoods = np.exp(np.maximum(logs, -30, out=logs), out=logs)  # the floor keeps out slow subnormal numbers
    return (1 / likelihoods.sum(axis=1)) @ likelihoods / len(evidence)


class Coefficients(NamedTuple):
    """Of the square roots of some genes' rates. The last axis is these genes."""

    linear: np.ndarray
    kernel: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    evidence: np.ndarray  # the share of the explained variance that is not overfitting
    consistency: np.ndarray  # among the reference's donors
    level: np.ndarray  # the mean rate of a tissue that is composed like the slide
    extent: np.ndarray  # the share of that tissue's cells that would hold the gene, if it were either on or off


@dataclass(frozen=True)
class Regression:
    centroids: np.ndarray  # states × genes, standardised as the slide's cells are
    landmarks: np.ndarray  # states × components
    abundance: np.ndarray  # per cell of the reference: the share of the slide that it stands for
    weights: np.ndarray  # per cell, adding up to one
    design: np.ndarray  # cells × (genes, then states), centred, multiplied by the weights, and blind to the donors
    gram: np.ndarray  # of the genes, with the penalty
    kernel_inverse: np.ndarray  # of the states' Gram matrix, with the penalty
    leverage: np.ndarray  # per cell, in the kernel regression
    donors: DonorEffects
    least_rate: float  # of about one molecule. Zeros below it are due to counting, and do not show that a gene is off

    @classmethod
    def of(cls, reference: Reference, roots: np.ndarray, state_shares: np.ndarray, denoiser: Denoiser) -> Regression:
        """`roots` are the panel's genes in the reference, and `state_shares` the slide's composition."""
        abundance = (state_shares / np.bincount(reference.states))[reference.states].astype(np.float32)
        # The square root is a compromise: the composition is uncertain, and few cells would be left to learn from.
        weights = reference.precision * np.sqrt(abundance + np.float32(1e-3 / len(abundance)))
        weights /= weights.sum()
        values = roots - weights @ roots
        values *= denoiser.weights * reciprocal(np.sqrt(weights @ values**2))
        directions = unit_rows(values @ denoiser.axes)
        landmarks = unit_rows(averaging(reference.states) @ directions)
        similar = similarity(directions, landmarks)
        similar -= weights @ similar
        kinds = kmeans(landmarks, min(N_KINDS, len(landmarks)), np.random.default_rng(0), n_starts=1)[0]
        donors = DonorEffects.of(reference.donor, kinds[reference.states], weights)
        donors.remove(values)
        donors.remove(similar)
        kernel_inverse = np.linalg.inv(_penalised_gram(similar, weights, KERNEL_PENALTY)).astype(np.float32)
        leverage = weights * np.einsum("ij,ij->i", similar @ kernel_inverse, similar)
        gram = _penalised_gram(values, weights, LINEAR_PENALTY)
        design = np.hstack([values, similar])
        design *= weights[:, None]
        donors.blind(design)
        centroids = averaging(reference.states) @ values
        least_rate = LOG1P_TOTAL / (MOLECULES_PER_GENE * float(np.median(reference.precision)))
        return cls(centroids, landmarks, abundance, weights, design, gram, kernel_inverse, leverage, donors, least_rate)

    def __call__(self, rates: sp.csr_matrix) -> Coefficients:
        """For these genes × cells of the reference."""
        roots = rates.sqrt()
        with_genes, with_states = np.hsplit(product(roots, self.design), [len(self.gram)])
        centre, by_state = roots @ self.weights, product(with_states, self.kernel_inverse)
        explained, own = np.sum(by_state * with_states, axis=1), self.weights * self.leverage
        overfitted = rates @ own - 2 * centre * (roots @ own) + centre**2 * own.sum()
        mean_square, level = rates @ self.weights, rates @ self.abundance
        return Coefficients(
            linear=nonnegative_ridge(self.gram, np.ascontiguousarray(with_genes)).T,
            kernel=by_state.T,
            centre=centre,
            spread=np.sqrt(np.maximum(mean_square - centre**2, 0)),
            evidence=np.clip((explained - overfitted) * reciprocal(explained), 0, 1),
            consistency=self.donors.consistency(roots, mean_square * reciprocal(centre)),
            level=level,
            extent=((roots @ self.abundance) ** 2 + self.least_rate) / (level + self.least_rate),
        )


def _penalised_gram(values: np.ndarray, weights: np.ndarray, penalty: float) -> np.ndarray:
    scaled = values * np.sqrt(weights)[:, None]
    gram = scaled.T @ scaled
    gram[np.diag_indices(len(gram))] += penalty * gram.diagonal().mean() + 1e-9
    return gram


@kernel
def nonnegative_ridge(gram: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """For each row c of `covariances`, the b ≥ 0 that minimises b'Gb / 2 - c'b, by coordinate descent."""
    solutions = np.zeros_like(covariances)
    for target in range(len(covariances)):
        solution, residual = solutions[target], covariances[target].copy()
        tolerance = 1e-3 * np.abs(residual).max()
        for _ in range(200):
            largest = 0.0
            for at in range(len(gram)):
                row = gram[at]
                step = max(residual[at] / row[at], -solution[at])
                if step != 0:
                    solution[at] += step
                    largest = max(largest, abs(step) * row[at])
                    for other in range(len(row)):
                        residual[other] -= step * row[other]
            if largest <= tolerance:
                break
    return solutions
