"""Scores from sums, gene by gene, and telling real differences between members from noise."""

from __future__ import annotations

import numpy as np

CRITERIA = ("recovery", "error", "correlation")

#: Cells are dealt into this many parts, and leaving out one part at a time gives the standard errors.
N_PARTS = 20
#: Genes are compared with others of similar expression, in at most this many bands of at least this many genes.
N_BANDS, BAND_GENES = 8, 200
#: The paper's top performers: within this of the best correlation, or this share of the gene's range of errors.
TOP_CORRELATION, TOP_ERROR = 0.1, 0.05


def scores_of(
    sums: np.ndarray, criterion: str, min_entries: int, shrink: float, level: np.ndarray, fillable: np.ndarray
) -> np.ndarray:
    """Genes × members, NaN where unscored. `sums` is sums × parts × genes × members; the last member is the control.

    A score is trusted if `min_entries` values were hidden, and as many filled. Without `shrink` the others are dropped.
    With it, all lean on genes of similar `level`, whose leader also gets the `fillable` genes that no member filled.
    """
    total = sums.sum(axis=1)
    scores = _score(total, criterion)
    trusted = (total[0] >= min_entries) & (total[2] >= min_entries)
    scored = np.isfinite(scores) & (total[2] > 0 if shrink else trusted)
    if not (shrink and (decided := scored[:, :-1].any(axis=1)).any()):
        return np.where(scored, scores, np.nan)
    rest = total[:, None] - sums
    merits, left_out = (np.nan_to_num(merit(x, criterion)) for x in (scores, _score(rest, criterion)))
    # Errors grow with expression, so genes are comparable only relative to their own.
    unit = np.maximum(-merits.mean(axis=1), 1e-12) if criterion == "error" else np.ones(len(merits))
    n_bands = np.clip(decided.sum() // BAND_GENES, 1, N_BANDS)
    band_of = np.searchsorted(np.quantile(level[decided], np.arange(1, n_bands) / n_bands), level)
    for band in np.unique(band_of[decided]):
        own = decided & (band_of == band)
        leader = (merits[own, :-1] / unit[own, None]).sum(axis=0).argmax()
        gaps = (merits[own] - merits[own, leader, None]) / unit[own, None]
        noise = (N_PARTS - 1) * (left_out[:, own] - left_out[:, own, leader, None]).var(axis=0) / unit[own, None] ** 2
        paired, sure = (flags[own] & flags[own, leader, None] for flags in (scored, scored & trusted))
        merits[own] += unit[own, None] * _shifts(gaps, noise, total[0, own], paired, sure, shrink)
        if 2 * scored[own, leader].sum() > own.sum():  # unlike a member that has its own few genes
            scored[fillable & (band_of == band) & ~decided & (total[1, :, leader] > 0), leader] = True
    if criterion == "recovery":
        merits[:, -1] = 0  # by definition, so there is no noise to shrink
    return np.where(scored, np.maximum(-merits, 0) if criterion == "error" else merits.clip(-1, 1), np.nan)


def merit(scores: np.ndarray, criterion: str) -> np.ndarray:
    """Scores such that higher is better."""
    return -scores if criterion == "error" else scores


def best_of(scores: np.ndarray, criterion: str) -> np.ndarray:
    """Per gene, the column of the best score, or -1 if there is none. A tie goes to the earlier member."""
    best = np.nan_to_num(merit(scores, criterion), nan=-np.inf).argmax(axis=1)
    return np.where(np.isnan(scores).all(axis=1), -1, best)


def top_performers(scores: np.ndarray, criterion: str) -> np.ndarray:
    merits = merit(scores, criterion)
    best, worst = np.fmax.reduce(merits, axis=1, keepdims=True), np.fmin.reduce(merits, axis=1, keepdims=True)
    return merits >= best - (TOP_CORRELATION if criterion == "correlation" else TOP_ERROR * (best - worst))


def _score(sums: np.ndarray, criterion: str) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        if criterion == "recovery":
            gain, possible = sums[3:]
            return np.where(possible > 0, gain / possible, np.nan).clip(-1, 1)
        _, n, _, x, xx, y, yy, xy = sums
        if criterion == "error":
            return np.maximum(xx - 2 * xy + yy, 0) / n
        spread_x, spread_y = xx - x * x / n, yy - y * y / n
        varied = (spread_x > 1e-9 * xx) & (spread_y > 1e-9 * yy)  # beyond rounding
        return np.where(varied, (xy - x * y / n) / np.sqrt(spread_x * spread_y), np.nan).clip(-1, 1)


def _shifts(
    gaps: np.ndarray, noise: np.ndarray, n_hidden: np.ndarray, paired: np.ndarray, sure: np.ndarray, most: float
) -> np.ndarray:
    """How far each gene's gap between a member and the leader should move towards the usual gap.

    The best of several noisy scores is often a worse member that was lucky. So this is empirical Bayes, with each move
    limited to `most` standard errors (Efron & Morris), lest the few genes that truly differ be pulled in with the rest.
    """

    def mean(values: np.ndarray, among: np.ndarray) -> np.ndarray:
        return (values * among).sum(axis=0) / among.sum(axis=0).clip(1)

    to_usual = mean(gaps, paired) - gaps
    # Counts have long tails: a few genes would inflate a mean, and most have not met the outlier that shows noise.
    spread = np.ma.median(np.ma.array(to_usual**2 - noise, mask=~sure), axis=0).filled(0).clip(0)
    noise = np.maximum(noise, mean(noise * n_hidden, sure) / n_hidden.clip(1))
    limit = np.where(sure, most * np.sqrt(noise), np.inf)
    return np.clip(to_usual * (1 - spread / np.maximum(spread + noise, 1e-30)), -limit, limit) * paired
