"""Predictors that read a few other genes of the same cell: through a network, or by scISR's subspace regression.

Both are fitted on all cells, zeros included, since a fit on the non-zeros alone is far too high on UMI data. Each half
of the sample gets a fit of its own, which predicts the other half.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from ..._atlas import Placed
from ..._engine.products import product, sparse_product
from ..._engine.workers import Workers, slices
from ..scisr.subspaces import find_subspaces
from .linear import Linear

N_TRAINING_GENES = 500
N_PREDICTORS = 10

#: From features, the targets' values and the cells' sizes, to weights (all genes × targets).
_Regress = Callable[[sp.csr_matrix, sp.csr_matrix, np.ndarray], sp.csr_matrix]


@dataclass(frozen=True)
class FromGenes:
    names: list[str]
    weights: list[sp.csr_matrix]  # per half, all genes × the fold's genes
    intercepts: list[np.ndarray]

    def rates(self, placed: Placed) -> Iterator[Linear]:
        rates = np.empty(placed.own.shape, np.float32)
        for half, (weights, intercepts) in enumerate(zip(self.weights, self.intercepts, strict=True)):
            other = placed.half != half
            rates[other] = sparse_product(placed.features[other], weights) + intercepts
        yield Linear(sp.identity(len(rates), np.float32, "csr"), rates, np.zeros(len(rates)))


def fit_network_predictor(network: sp.csr_matrix, sample: Placed) -> FromGenes:
    """`network` is the fold's genes × all genes. It gives the direction; a slope per gene adapts it to single cells."""
    directions = network.T.tocsr()

    def regress(features: sp.csr_matrix, values: sp.csr_matrix, size: np.ndarray) -> sp.csr_matrix:
        mean_score = size @ features @ directions / size.sum()
        covariance, variance = np.zeros((2, values.shape[1]))
        for part in slices(len(size), 1024):
            scores = sparse_product(features[part], directions) - mean_score
            covariance += np.asarray(values[part].multiply(scores).sum(axis=0)).ravel()
            variance += size[part] @ scores**2
        slope = np.maximum(covariance, 0) / np.maximum(variance, 1e-12)
        return sp.csr_matrix(directions.multiply(slope), dtype=np.float32)

    return _by_halves("network", regress, sample)


def fit_subspace_predictor(targets: np.ndarray, sample: Placed, rng: np.random.Generator) -> FromGenes:
    """The training genes are those with the fewest zeros, other than the `targets`."""
    detections = sample.features.getnnz(axis=0)
    detections[targets] = 0
    training = np.sort(np.argsort(-detections, kind="stable")[: min(N_TRAINING_GENES, np.count_nonzero(detections))])
    subspace = find_subspaces(
        _standardised(sample.features[:, training], sample.size)[0], range(2, 6), rng, Workers(1)
    ).labels

    def regress(features: sp.csr_matrix, values: sp.csr_matrix, size: np.ndarray) -> sp.csr_matrix:
        scores, spread = _standardised(features[:, training], size)
        gram, covariance = (scores.T * size) @ scores, product(values.T.tocsr(), scores)
        # On standardised genes, the nearest centroid is the one that correlates best.
        members = np.eye(subspace.max() + 1)[subspace]
        lengths = np.sqrt(np.einsum("gk,gh,hk->k", members, gram, members, optimize=True)) + 1e-12
        inside = subspace == (covariance @ members / lengths).argmax(axis=1)[:, None]
        chosen = np.argsort(-np.where(inside, np.abs(covariance), -1), axis=1)[:, :N_PREDICTORS]
        ridge = 1e-4 * size.sum() * np.eye(chosen.shape[1])  # for collinear and constant predictors
        right = np.take_along_axis(covariance, chosen, axis=1)[:, :, None]
        weights = np.linalg.solve(gram[chosen[:, :, None], chosen[:, None]] + ridge, right)[:, :, 0] / spread[chosen]
        places = training[chosen].ravel(), np.arange(len(chosen)).repeat(chosen.shape[1])
        return sp.csr_matrix((weights.ravel(), places), shape=(features.shape[1], len(chosen)), dtype=np.float32)

    return _by_halves("subspace regression", regress, sample)


def _by_halves(name: str, regress: _Regress, sample: Placed) -> FromGenes:
    all_weights, intercepts = [], []
    for half in (0, 1):
        own = sample.half == half
        features, values, size = sample.features[own], sample.own[own], sample.size[own]
        all_weights.append(weights := regress(features, values, size))
        unexplained = np.asarray(values.sum(axis=0)).ravel() - size @ features @ weights
        intercepts.append((unexplained / size.sum()).astype(np.float32))
    return FromGenes([name], all_weights, intercepts)


def _standardised(features: sp.csr_matrix, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Dense, with a size-weighted mean of 0 and variance of 1; and each gene's former spread."""
    centred = features.toarray()
    centred -= size @ centred / size.sum()
    spread = np.maximum(np.sqrt(size @ centred**2 / size.sum()), 1e-3)
    return centred / spread, spread
