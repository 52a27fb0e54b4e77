"""Genes that some groups lack altogether, as women lack those of the Y chromosome.

A small group has too few molecules to show that. So each gene has a share of groups that lack it, learned from all.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp
from scipy.special import gammaln

from .._engine.dataset import Groups
from .shrinkage import learned_prior, posterior

#: Options for that share.
SHARES = np.array([0, 0.1, 0.3, 0.6], np.float32)
#: A group's level over the common one has a gamma distribution: of this mean and shape 1 if it lacks the gene, since
#: ambient molecules and doublets remain, and otherwise of this shape.
LACKING_MEAN, HAVING_SHAPE = 0.06, 10
#: A group lacks a gene by more than chance if it has none where this many are expected.
SURELY_MISSED = 10


def not_measured(groups: Groups) -> sp.csr_matrix:
    """Genes × groups: knocked out, or never measured as after an outer join. Such zeros say nothing of other groups."""
    total = groups.detections.sum(axis=0, where=groups.n_cells[:, None] > 0, dtype=np.int64)
    shares = np.minimum(groups.n_cells / groups.n_cells.sum(), 1 - 1e-9)
    parts = [
        _missed(detections == 0, -total * np.log1p(-share))
        for share, detections in zip(shares, groups.detections, strict=True)
    ]
    genes = np.concatenate(parts)
    indptr = np.cumsum([0, *map(len, parts)])
    return sp.csc_matrix((np.ones(len(genes), np.float32), genes, indptr), groups.detections.shape[::-1]).tocsr()


def _missed(undetected: np.ndarray, surprisal: np.ndarray) -> np.ndarray:
    """`surprisal` is minus the log of the chance that all of a gene's detections fall into other groups.

    The sure cases give the prior odds of the rest: after an outer join, a sample lacks many genes.
    """
    sure = surprisal > SURELY_MISSED
    odds = np.count_nonzero(undetected & sure) / (np.count_nonzero(~undetected & sure) + 1)
    return np.flatnonzero(undetected & (surprisal > max(-np.log(odds + np.exp(-SURELY_MISSED)), 0)))


def share_log_likelihoods(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """SHARES × genes, from the totals of groups × genes. They add up over groups."""
    groups, genes = np.nonzero(expected > 1)
    terms = np.logaddexp(*_log_likelihoods(observed[groups, genes], expected[groups, genes], SHARES[:, None]))
    return np.array([np.bincount(genes, of_share, observed.shape[1]) for of_share in terms])


def lacking_shares(log_likelihoods: np.ndarray, n_missed: np.ndarray) -> np.ndarray:
    """Each gene's posterior mean. `n_missed` further groups are known to lack it."""
    log_likelihoods = log_likelihoods + np.log(SHARES + 1e-3)[:, None] * n_missed
    telling = np.ptp(log_likelihoods, axis=0) > 1
    return SHARES @ posterior(log_likelihoods, learned_prior(log_likelihoods[:, telling]) + np.float32(1e-3))


def with_lacking(ratios: np.ndarray, observed: np.ndarray, expected: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """`ratios` of groups × genes, lowered in place where a group more likely than not lacks the gene."""
    groups, genes = np.nonzero((observed < expected / 2) & (shares > 1e-3))
    lacks = np.greater(*_log_likelihoods(observed[groups, genes], expected[groups, genes], shares[genes]))
    entries = groups[lacks], genes[lacks]
    ratios[entries] = observed[entries] / (expected[entries] + 1 / LACKING_MEAN)
    ratios[(observed == 0) & (expected > SURELY_MISSED)] = 0
    return ratios


def _log_likelihoods(observed: np.ndarray, expected: np.ndarray, share: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Negative binomial, times the prior: that a group lacks the gene, and that it is among those that hold it all."""
    rate = HAVING_SHAPE * (1 - share)
    lacking = gammaln(observed + 1) - np.log(LACKING_MEAN) - (observed + 1) * np.log(expected + 1 / LACKING_MEAN)
    having = gammaln(observed + HAVING_SHAPE) - gammaln(HAVING_SHAPE) + HAVING_SHAPE * np.log(rate)
    return lacking + np.log(share + 1e-30), having - (observed + HAVING_SHAPE) * np.log(expected + rate) + np.log1p(
        -share
    )
