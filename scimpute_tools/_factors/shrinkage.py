"""Empirical Bayes: what is known of one gene leans on what is usual among all."""

from __future__ import annotations

import numpy as np
from scipy.special import gammaln

#: Means and shapes of the priors of a ratio: from surely one to anything, and from nearly off to much higher.
GAMMA_PRIORS = np.array([(1, 1e4), (1, 100), (1, 20), (1, 4), (1, 0.5), (0.03, 0.5), (0.25, 0.5), (0.5, 4), (3, 0.5)])


def learned_prior(log_likelihood: np.ndarray) -> np.ndarray:
    """From options × items, how common each option is."""
    likelihood = _likelihood(log_likelihood)
    prior = np.full(len(likelihood), 1 / len(likelihood), np.float32)
    for _ in range(20 if likelihood.size else 0):
        prior = prior * (likelihood @ (1 / (prior @ likelihood))) / likelihood.shape[1] + np.float32(1e-5)
    return prior


def posterior(log_likelihood: np.ndarray, prior: np.ndarray | None = None) -> np.ndarray:
    """Options × items: each item's posterior. By default the prior is learned from these same items."""
    joint = _likelihood(log_likelihood) * (learned_prior(log_likelihood) if prior is None else prior)[:, None]
    return joint / joint.sum(axis=0)


def share_likelihoods(deviation: np.ndarray, noise: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Options × items: the log-likelihood of deviations that have the variance `noise`, plus one of `variances`."""
    total = variances[:, None].astype(np.float32) + noise.astype(np.float32)
    return -(deviation.astype(np.float32) ** 2 / total + np.log(total)) / 2


def trusted_share(
    deviation: np.ndarray, noise: np.ndarray, variances: np.ndarray, prior: np.ndarray | None = None
) -> np.ndarray:
    """The share of each deviation that is expected to be real."""
    options = variances[:, None].astype(np.float32)
    shares = posterior(share_likelihoods(deviation, noise, variances), prior) * options / (options + noise)
    return np.minimum(shares.sum(axis=0), 1)


def prior_variances(scores: np.ndarray, information: np.ndarray, options: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each gene's posterior mean among the `options` for its weights' prior variance, and its degrees of freedom.

    `scores` are genes × independent directions, at the prior's mean, and `information` is their variances by chance.
    """
    squares = scores**2
    log_likelihoods = [
        (squares / (information + 1 / option) - np.log(1 + information * option)).sum(axis=1) / 2
        for option in options.tolist()
    ]
    variance = (options @ posterior(np.array(log_likelihoods))).astype(np.float32)
    return variance, (information / (information + 1 / variance[:, None])).sum(axis=1)


def gamma_ratios(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The posterior means of Poisson counts over their expectations, under a learned mixture of gamma priors."""
    means, shapes = GAMMA_PRIORS.T[:, :, None]
    distinct, which = np.unique(shapes, return_inverse=True)
    log_likelihood = gammaln(observed + distinct[:, None])[which.ravel()] - gammaln(shapes)
    log_likelihood += shapes * np.log(shapes / means) - (observed + shapes) * np.log(expected + shapes / means)
    return (posterior(log_likelihood) * (observed + shapes) / (expected + shapes / means)).sum(axis=0)


def _likelihood(log_likelihood: np.ndarray) -> np.ndarray:
    # The floor keeps denormal numbers, which are slow, out of the products.
    return np.exp(np.maximum(log_likelihood - log_likelihood.max(axis=0), -50), dtype=np.float32)
