"""One slide's model: its transfers, and their test on the genes of its own panel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._numerics.dense import correlations, reciprocal, z_scores
from .._numerics.products import product
from .._numerics.sparse import averaging
from .._numerics.workers import Workers, slices, spaced
from .calibration import BLENDS, Scores, blend_scores, own_correlations, unlike_any
from .encoder import Denoiser, Encoder, Features, as_shares, communalities
from .reference import Coefficients, Reference, Regression, composition

N_FOLDS, FOLD_CELLS = 5, 2500
#: Of a larger panel, those genes are used that have most in common with the others.
MAX_PREDICTORS = 2000
GENES_AT_ONCE = 512
#: A gene is on in at most this many times the share of cells that the reference leads one to expect.
MAX_EXTENTS = 2


class Blended(NamedTuple):
    """The last axis is the predicted genes."""

    weights: np.ndarray  # (panel genes, then states) × genes
    centre: np.ndarray
    gain: np.ndarray  # brings the slide's mean to the reference's
    strength: np.ndarray  # the predictions' spread over the gene's in the reference, less what may not carry over


def estimates(features: Features, coefficients: Coefficients) -> tuple[np.ndarray, np.ndarray]:
    """3 × cells × genes, one for each kind of feature; and the factor that gave the third the spread of the first."""
    own, pooled = features.own @ coefficients.linear, features.pooled @ coefficients.linear
    by_state = features.kernel @ coefficients.kernel
    factor = own.std(axis=0) * reciprocal(by_state.std(axis=0))
    return np.array([own, pooled, by_state * factor]), factor


def blended(anchors: Features, coefficients: Coefficients, blend: np.ndarray) -> Blended:
    parts, factor = estimates(anchors, coefficients)
    pattern = np.tensordot(blend, parts, 1)
    centre = np.minimum(coefficients.centre, -_background(pattern, coefficients.extent))
    mean = np.mean(np.maximum(pattern + centre, 0) ** 2, axis=0)
    strength = pattern.std(axis=0) * reciprocal(coefficients.spread) * np.sqrt(coefficients.evidence)
    strength *= coefficients.consistency
    weights = np.vstack([coefficients.linear, coefficients.kernel * factor])
    return Blended(weights, centre, coefficients.level / np.maximum(mean, 1e-20), strength)


def _background(pattern: np.ndarray, extent: np.ndarray) -> np.ndarray:
    """Per gene, the value of the pattern up to which it is off.

    A regression gives every cell a little of a gene. Of insulin, a little is enough to colour a whole slide.
    """
    background = np.full(len(extent), -np.inf, pattern.dtype)
    for gene in np.flatnonzero(MAX_EXTENTS * extent < 1):
        background[gene] = np.quantile(pattern[:, gene], 1 - MAX_EXTENTS * extent[gene])
    return background


def rates_of(features: Features, genes: Blended, blend: np.ndarray) -> np.ndarray:
    """Cells × genes, in counts per 10,000."""
    mixed = np.hstack([blend[0] * features.own + blend[1] * features.pooled, blend[2] * features.kernel])
    return np.maximum(product(mixed, genes.weights) + genes.centre, 0) ** 2 * genes.gain


@dataclass(frozen=True)
class Transfer:
    predictors: np.ndarray  # columns of the panel
    targets: np.ndarray  # columns of the result
    encoder: Encoder
    genes: Blended
    blend: np.ndarray

    def __call__(self, counts: sp.csr_matrix) -> tuple[np.ndarray, sp.csr_matrix]:
        """The cells' rates, and their weights on the anchors."""
        features, graph = self.encoder(counts[:, self.predictors].toarray())
        return rates_of(features, self.genes, self.blend), graph


@dataclass(frozen=True)
class Slide:
    transfers: list[Transfer]  # the first reads all predictors; each of the others leaves out those that it predicts
    scores: Scores  # of the predictors, each while it was held out
    level_agreement: float
    unlike: np.ndarray  # per anchor

    @property
    def predictors(self) -> np.ndarray:
        return self.transfers[0].predictors

    @property
    def strength(self) -> np.ndarray:
        """Per target."""
        order = np.argsort(np.concatenate([transfer.targets for transfer in self.transfers]))
        return np.concatenate([transfer.genes.strength for transfer in self.transfers])[order]

    def __call__(self, counts: sp.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
        """Cells × targets in counts per 10,000, and whether each cell is unlike any in the reference."""
        rates = np.empty((counts.shape[0], sum(len(transfer.targets) for transfer in self.transfers)), np.float32)
        for transfer in reversed(self.transfers):
            rates[:, transfer.targets], graph = transfer(counts)
        is_empty = counts[:, self.predictors].getnnz(axis=1) == 0
        rates[is_empty] = 0
        return rates, is_empty | (graph @ self.unlike > 0.5)


@dataclass(frozen=True)
class _Pair:
    """The panel's genes on both sides."""

    counts: np.ndarray  # anchors × genes
    reference: Reference
    places: np.ndarray  # the genes' rows in the reference
    roots: np.ndarray  # reference cells × genes
    state_rates: np.ndarray  # states × genes
    seed: int

    @classmethod
    def of(cls, counts: np.ndarray, reference: Reference, places: np.ndarray, seed: int) -> _Pair:
        state_rates = (averaging(reference.states) @ reference.rates[places].T).toarray()
        return cls(counts[counts.any(axis=1)], reference, places, reference.smoothed_roots(places), state_rates, seed)

    def fit(self, genes: np.ndarray) -> tuple[Encoder, Regression, float]:
        """From these genes alone. The number is how well the levels agree."""
        counts = self.counts[:, genes]
        shares, agreement = composition(counts, self.state_rates[:, genes])
        denoiser = Denoiser.of(counts, np.random.default_rng(self.seed))
        regression = Regression.of(self.reference, self.roots[:, genes], shares, denoiser)
        return Encoder.of(denoiser, counts, regression.landmarks), regression, agreement


class _Fold(NamedTuple):
    hidden: np.ndarray  # some genes of the pair
    encoder: Encoder
    anchors: Features
    coefficients: Coefficients
    measured: np.ndarray  # square roots of the hidden genes' counts over the others' total
    blend_scores: np.ndarray

    def tested(self, blend: np.ndarray) -> tuple[Blended, Scores]:
        genes = blended(self.anchors, self.coefficients, blend)
        return genes, Scores(
            r=correlations(np.sqrt(rates_of(self.anchors, genes, blend)), self.measured),
            r_chance=correlations(self.anchors.own.mean(axis=1, keepdims=True), self.measured).clip(0),
            r_own=own_correlations(self.encoder.directions, self.measured),
            strength=genes.strength,
            evidence=self.coefficients.evidence,
        )


def fit_slide(
    sample: sp.csr_matrix, places: np.ndarray, reference: Reference, targets: np.ndarray, seed: int, workers: Workers
) -> Slide:
    """`places` has each column's row in the reference, or -1, and `targets` the rows that are to be predicted."""
    rng = np.random.default_rng(seed)
    columns = _predictors(sample, places, rng)
    pair = _Pair.of(sample[:, columns].toarray(), reference, places[columns], seed)
    order = rng.permutation(len(columns))
    hidden = np.array_split(order, N_FOLDS)
    folds = workers.map(partial(_hold_out, replace(pair, counts=spaced(pair.counts, FOLD_CELLS))), hidden, "Testing")
    of_all_folds = np.sum([fold.blend_scores for fold in folds], axis=0)
    transfers, scores = [], []
    for fold in folds:
        blend = BLENDS[np.argmax(of_all_folds - fold.blend_scores)]  # the other genes choose it
        genes, own_scores = fold.tested(blend)
        scores.append(own_scores)
        asked, among_hidden = np.nonzero(targets[:, None] == pair.places[fold.hidden])
        if len(asked):
            chosen = Blended(*(part[..., among_hidden] for part in genes))
            transfers.append(Transfer(np.delete(columns, fold.hidden), asked, fold.encoder, chosen, blend))

    encoder, regression, agreement = pair.fit(np.arange(len(columns)))
    anchors, blend = encoder(pair.counts)[0], BLENDS[of_all_folds.argmax()]
    others = np.flatnonzero(~np.isin(targets, pair.places))

    def learn(some: slice) -> Blended:
        return blended(anchors, regression(reference.rates[targets[others[some]]]), blend)

    parts = workers.map(learn, slices(len(others), GENES_AT_ONCE) or [slice(0)], "Learning")
    genes = Blended(*(np.concatenate(part, axis=-1) for part in zip(*parts, strict=True)))
    return Slide(
        transfers=[Transfer(columns, others, encoder, genes, blend), *transfers],
        scores=Scores(*np.hstack(scores)[:, np.argsort(order)]),
        level_agreement=agreement,
        unlike=unlike_any(anchors.pooled, regression.centroids),
    )


def _predictors(sample: sp.csr_matrix, places: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    columns = np.flatnonzero((places >= 0) & (sample.getnnz(axis=0) > 0))
    if len(columns) <= MAX_PREDICTORS:
        return columns
    common = communalities(z_scores(np.sqrt(as_shares(sample[:, columns].toarray()))), rng)
    return np.sort(columns[np.argsort(-common, kind="stable")[:MAX_PREDICTORS]])


def _hold_out(pair: _Pair, hidden: np.ndarray) -> _Fold:
    shown = np.delete(np.arange(len(pair.places)), hidden)
    encoder, regression, _ = pair.fit(shown)
    coefficients, given = regression(pair.reference.rates[pair.places[hidden]]), pair.counts[:, shown]
    anchors, total = encoder(given)[0], given.sum(axis=1, keepdims=True)
    measured = np.sqrt(pair.counts[:, hidden] * reciprocal(total))
    scores = blend_scores(estimates(anchors, coefficients)[0], measured)
    return _Fold(hidden, encoder, anchors, coefficients, measured, scores)
