"""SAVER's prior means: a Poisson lasso of each gene on the others, under a penalty chosen by cross-validation."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._engine.cells import places_in
from .._jit import kernel
from .._numerics.products import STRIP, product
from .._numerics.sparse import row_sums, scale_rows, with_data
from .._numerics.workers import Workers, slices

N_FOLDS = 5

_MIN_MEAN_COUNT = 0.1  # of a predictor
_MIN_DETECTIONS = 2 * N_FOLDS  # a rarer gene correlates with some predictor by chance, and cannot be validated
_N_VALIDATED = 100
_MAX_STEPS = 40
_PATH_RATIO = 0.8
_PATIENCE = 2  # early stopping: penalties past the best so far, after which a path ends

MAX_ACTIVE = 300
_TOLERANCE = 0.05  # on the KKT conditions, as a share of the penalty
_CANDIDATE = 0.9  # a predictor is tried once its gradient is this share of the penalty
_HESSIAN_CELLS = 6  # for each predictor
_STEPS_PER_HESSIAN = 6
_MAX_CHANGE = 4.0  # of a log mean in one step. Beyond this, the quadratic says little about an exponential


@dataclass(frozen=True)
class Design:
    """The sampled cells. A predictor is a gene's log1p(count) less the log of the size factor, standardised."""

    counts: sp.csr_matrix  # all genes × cells
    sizes: np.ndarray
    genes: np.ndarray  # those that are predictors
    dense: np.ndarray  # predictors × cells, and a last row of ones for the intercept
    sparse: sp.csr_matrix  # log1p(count) / deviation, and last rows of ones and of the log size factors
    deviations: np.ndarray
    shifts: np.ndarray  # 2 × predictors: how much of those last rows makes up the rest of `dense`

    @classmethod
    def of(cls, counts: sp.csr_matrix, sizes: np.ndarray) -> Design:
        counts = counts.T.tocsr()
        sizes = sizes.astype(np.float32)
        genes = np.flatnonzero(row_sums(counts) >= _MIN_MEAN_COUNT * len(sizes))
        logged = np.log1p(counts[genes].toarray()) - np.log(sizes)
        varies = np.ptp(logged, axis=1) > 1e-4
        genes = genes[varies]
        logged = logged[varies]
        ones = np.ones_like(sizes)
        centres = logged.mean(axis=1)
        deviations = logged.std(axis=1)
        dense = np.vstack([(logged - centres[:, None]) / deviations[:, None], ones])
        parts = [scale_rows(counts[genes].log1p(), 1 / deviations), sp.csr_matrix(np.array([ones, np.log(sizes)]))]
        shifts = np.array([np.append(-centres / deviations, 0), np.append(-1 / deviations, 0)], np.float32)
        return cls(counts, sizes, genes, dense, sp.vstack(parts, format="csr"), deviations, shifts)

    def responses(self, targets: np.ndarray) -> np.ndarray:
        return self.counts[targets].toarray() / self.sizes

    def products(self, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """`rows @ dense.T`, by a sparse product. It is zero for each row's own gene, which must not predict itself."""
        result = np.empty((len(rows), len(self.dense)), np.float32)
        for part in slices(len(rows), STRIP):  # few enough to stay in the cache
            sums = product(self.sparse, rows[part].T).T
            result[part] = sums[:, :-1] + product(sums[:, -2:], self.shifts)
        target_places = places_in(self.genes, targets)
        result[target_places >= 0, target_places[target_places >= 0]] = 0
        return result

    def strongest(self, targets: np.ndarray) -> np.ndarray:
        """2 × targets: the largest covariance with a predictor, which is the largest penalty; and that correlation."""
        responses = self.responses(targets)
        means = responses.mean(axis=1)
        deviations = responses.std(axis=1)
        largest = np.abs(self.products(responses - means[:, None], targets)[:, :-1]).max(axis=1) / len(self.sizes)
        return np.array([largest, largest / np.where(deviations > 1e-5 * means, deviations, np.inf)])

    def unstandardised(self, coefficients: sp.csr_matrix) -> sp.csr_matrix:
        """The same models, on log1p of the predictors' counts, 1 and the log size factor."""
        slopes = coefficients[:, :-1]
        rest = coefficients @ self.shifts.T
        rest[:, :1] += coefficients[:, -1].toarray()
        return sp.hstack([with_data(slopes, slopes.data / self.deviations[slopes.indices]), rest], format="csr")


class Lassos:
    """One model for each of `targets`, solved together so that their gradients share one product.

    `weights` is targets × cells. Each row sums to 1, and is zero for the cells that are held out.
    """

    def __init__(self, design: Design, targets: np.ndarray, weights: np.ndarray) -> None:
        self.design = design
        self.targets = targets
        self.weights = weights
        self.responses = design.responses(targets)
        means = np.maximum((self.responses * weights).sum(axis=1), np.float32(1e-8))
        self.coefficients = np.zeros((len(targets), len(design.dense)), np.float32)
        self.coefficients[:, -1] = np.log(means)
        self.fitted = np.repeat(means[:, None], weights.shape[1], axis=1)
        rows = zip(self.responses, weights, self.fitted, self.coefficients, strict=True)
        self.each = [Lasso(design.dense, *of_target) for of_target in rows]
        self.gradients = self._gradients(np.arange(len(targets)))

    def solve(self, models: np.ndarray, penalties: np.ndarray) -> None:
        """Take these models from where they are to the minimum under their entry of `penalties`."""
        for _ in range(_MAX_STEPS):
            models = models[[newton_steps(self.each[at], self.gradients[at], float(penalties[at])) for at in models]]
            if not len(models):
                return
            self.gradients[models] = self._gradients(models)

    def _gradients(self, models: np.ndarray) -> np.ndarray:
        residuals = self.responses[models]
        residuals -= self.fitted[models]
        residuals *= self.weights[models]
        return self.design.products(residuals, self.targets[models])


def cross_validate(design: Design, targets: np.ndarray, folds: np.ndarray, largest: np.ndarray) -> np.ndarray:
    """2 × targets: the best penalty as a share of the `largest`, and its gain over the mean, in standard errors.

    Each gene's path is followed without each fold, until the held-out deviance has turned upwards.
    """
    responses = design.responses(targets)
    held_out = folds == np.arange(N_FOLDS)[:, None]
    n_genes, n_cells = responses.shape
    weights = (~held_out / (~held_out).sum(axis=1, keepdims=True)).astype(np.float32)
    models = np.arange(n_genes * N_FOLDS).reshape(n_genes, -1)
    lassos = Lassos(design, targets.repeat(N_FOLDS), np.tile(weights, (n_genes, 1)))
    fold_means = (held_out / held_out.sum(axis=1, keepdims=True)).T
    # The deviance of a perfect fit, which differs between folds and so counts towards the standard error.
    saturated = responses * (np.log(np.maximum(responses, 1e-30)) - 1)

    best = np.ones(n_genes)
    gain = np.zeros(n_genes)
    first = np.zeros(n_genes)
    least = np.full(n_genes, np.inf)
    genes = np.arange(n_genes)
    share = 1.0
    while len(genes) and share >= (0.01 if n_cells < len(design.dense) else 1e-4):
        lassos.solve(models[genes].ravel(), share * largest.repeat(N_FOLDS))
        predicted = lassos.fitted[models[genes][:, folds], np.arange(n_cells)]
        by_fold = 2 * (saturated[genes] + predicted - responses[genes] * np.log(predicted)) @ fold_means
        deviance = by_fold.mean(axis=1)
        error = by_fold.std(axis=1, ddof=1) / np.sqrt(N_FOLDS)
        if share == 1:
            first = deviance
        better = genes[is_better := deviance < least[genes]]
        least[better] = deviance[is_better]
        best[better] = share
        gain[better] = (first[better] - least[better]) / np.maximum(error[is_better], 1e-12)
        has_room = np.count_nonzero(lassos.coefficients[models[genes]], axis=2).mean(axis=1) <= MAX_ACTIVE
        genes = genes[has_room & (share > best[genes] * _PATH_RATIO ** (_PATIENCE - 0.5))]
        share *= _PATH_RATIO
    return np.array([best, gain])


def fit_at(design: Design, shares: np.ndarray, targets: np.ndarray) -> sp.csr_matrix:
    """Targets × predictors: the coefficients, where each gene's penalty is its entry of `shares` times its largest."""
    lassos = Lassos(design, targets, np.full((len(targets), len(design.sizes)), 1 / len(design.sizes), np.float32))
    lassos.solve(np.arange(len(targets)), shares[targets] * np.abs(lassos.gradients[:, :-1]).max(axis=1))
    return sp.csr_matrix(lassos.coefficients)


def fit_lassos(
    design: Design, wanted: np.ndarray, rng: np.random.Generator, workers: Workers
) -> tuple[np.ndarray, sp.csr_matrix, dict[str, float]]:
    """The `wanted` genes that the others predict, their coefficients, and what SAVER's shortcut chose.

    About 200 random genes are cross-validated, whichever are wanted. They tell how well a gene must correlate with a
    predictor to gain from a lasso, and which penalty suits each correlation.
    """
    none = sp.csr_matrix((0, len(design.dense)), dtype=np.float32)
    if len(design.genes) < 2:
        return np.arange(0), none, {}
    order = rng.permutation(np.flatnonzero(np.diff(design.counts.indptr) >= _MIN_DETECTIONS))
    folds = rng.permutation(len(design.sizes)) % N_FOLDS
    largest, correlation, share, gain = np.full((4, len(wanted)), np.nan)

    def correlate(genes: np.ndarray) -> np.ndarray:
        if len(genes):
            largest[genes], correlation[genes] = np.hstack(workers.map(design.strongest, _batches(genes, 128)))
        return correlation[genes]

    def validate(genes: np.ndarray) -> None:
        share[genes], gain[genes] = cross_validate(design, genes, folds, largest[genes])

    first, rest = order[:_N_VALIDATED], order[_N_VALIDATED:]
    first = first[correlate(first) > 0]
    workers.map(validate, _batches(first, 25), "Cross-validating")
    intercept, slope = _line(correlation[first], np.sqrt(gain[first]))
    if slope > 0:
        cutoff = max((0.5 - intercept) / slope, 0.0)
    else:  # the gain does not rise with the correlation, so it decides for all genes alike
        cutoff = 0.0 if np.sqrt(gain[first]).sum() > len(first) / 2 else 1.0
    n_above = int(np.count_nonzero(correlation[first] > cutoff))
    second, rest = np.split(rest, [int(np.ceil(_N_VALIDATED**2 / max(n_above, 1)))])
    second = second[correlate(second) > cutoff]
    workers.map(validate, _batches(second, 25), "Cross-validating")

    above = np.flatnonzero(np.isfinite(share) & (correlation > cutoff))
    intercept, slope = _line(correlation[above], np.log(share[above]) ** 2)
    rest = rest[wanted[rest]]
    rest = rest[(correlate(rest) > cutoff) & (intercept + slope * correlation[rest] > 0)]
    # The line is not followed below the penalties that any validated gene chose.
    share[rest] = np.maximum(np.exp(-np.sqrt(intercept + slope * correlation[rest])), share[above].min(initial=1))
    genes = np.flatnonzero(wanted & (share < 1))
    parts = workers.map(partial(fit_at, design, share), _batches(genes, 128), "Fitting lassos")
    coefficients = sp.vstack([none, *parts], format="csr")
    has_slope = coefficients[:, :-1].getnnz(axis=1) > 0
    chosen = {"correlation_cutoff": cutoff, "penalty_intercept": intercept, "penalty_slope": slope}
    return genes[has_slope], coefficients[has_slope], chosen


def _batches(genes: np.ndarray, size: int) -> list[np.ndarray]:
    return [genes[part] for part in slices(len(genes), size)]


def _line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Intercept and slope by least squares."""
    if not len(x):
        return 0.0, 0.0
    centred = x - x.mean()
    slope = centred @ y / (centred @ centred) if np.ptp(x) > 1e-6 else 0.0
    return float(y.mean() - slope * x.mean()), float(slope)


class Lasso(NamedTuple):
    predictors: np.ndarray  # × cells; the last is the intercept's
    response: np.ndarray
    weights: np.ndarray  # of the cells
    fitted: np.ndarray
    coefficients: np.ndarray


def newton_steps(lasso: Lasso, gradient: np.ndarray, penalty: float) -> bool:
    """Proximal Newton steps on the active and the most promising predictors, in place. False at the minimum.

    The Hessian is estimated from some of the cells. Gradients and the objective use all, so the minimum is exact.
    """
    active, entering, violation = _candidates(lasso.coefficients, gradient, penalty)
    if violation <= _TOLERANCE * penalty:
        return False
    if len(entering) > (room := max(0, min(30 + len(active) // 2, MAX_ACTIVE + 20 - len(active)))):
        entering = entering[np.argpartition(-np.abs(gradient[entering]), room)[:room]]
    working = np.concatenate([active, entering, [len(gradient) - 1]])
    root = _hessian_root(lasso, working)
    return _steps(lasso, working, root @ root.T, gradient[working], penalty)


@kernel
def _candidates(coefficients: np.ndarray, gradient: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray, float]:
    """The active predictors, those that may enter, and the largest violation of the KKT conditions."""
    found = np.empty(len(gradient), np.int64)
    n_active = 0
    first_entering = len(gradient)
    violation = abs(float(gradient[-1]))
    outside = 0.0
    for predictor in range(len(gradient) - 1):
        if coefficients[predictor] != 0:
            found[n_active] = predictor
            n_active += 1
            violation = max(violation, _violation(coefficients[predictor], gradient[predictor], penalty))
        elif abs(gradient[predictor]) > _CANDIDATE * penalty:
            first_entering -= 1
            found[first_entering] = predictor
            outside = max(outside, abs(gradient[predictor]) - penalty)
    return found[:n_active], found[first_entering:], max(violation, outside) if n_active <= MAX_ACTIVE else violation


@kernel
def _violation(coefficient: float, gradient: float, penalty: float) -> float:
    return abs(gradient - math.copysign(penalty, coefficient)) if coefficient != 0 else abs(gradient) - penalty


@kernel
def _hessian_root(lasso: Lasso, working: np.ndarray) -> np.ndarray:
    """Predictors × some cells, whose product with itself is about the Hessian.

    Cells are taken at even steps of their share in its trace, and each counts for those that were passed over.
    """
    predictors, _, weights, fitted, _ = lasso
    shares = np.zeros(len(fitted), np.float32)
    total = np.float32(0)
    for predictor in working:
        row = predictors[predictor]
        for cell in range(len(shares)):
            shares[cell] += row[cell] * row[cell]
    for cell in range(len(shares)):
        shares[cell] *= weights[cell] * fitted[cell]
        total += shares[cell]
    n_wanted = 200 + _HESSIAN_CELLS * len(working)
    per_share = np.float32(n_wanted / total if n_wanted < len(shares) else np.inf)
    cells, scales = np.empty(len(shares) + 1, np.uint32), np.empty(len(shares), np.float32)
    count, accrued = 0, 0.5
    for cell in range(len(shares)):
        shares[cell] = min(shares[cell] * per_share, np.float32(1)) if shares[cell] > 0 else np.float32(0)
    for cell in range(len(shares)):
        cells[count] = cell
        accrued = accrued + shares[cell]
        count = min(int(accrued), count + 1)
    for at in range(count):
        scales[at] = np.sqrt(weights[cells[at]] * fitted[cells[at]] / shares[cells[at]])
    root = np.empty((len(working), count), np.float32)
    for place in range(len(working)):
        row = predictors[working[place]]
        out = root[place]
        for at in range(count):
            out[at] = row[cells[at]] * scales[at]
    return root


@kernel
def _steps(lasso: Lasso, working: np.ndarray, hessian: np.ndarray, gradient: np.ndarray, penalty: float) -> bool:
    """Steps with one Hessian, until the working set is at its minimum. Tells whether the objective fell."""
    predictors, response, weights, fitted, coefficients = lasso
    last = len(working) - 1
    start = np.empty(len(working), np.float32)
    residual = np.empty_like(fitted)
    # Eliminating the intercept centres the predictors, which speeds up the descent.
    for row in range(last):
        share = hessian[last, row] / hessian[last, last]
        for column in range(last):
            hessian[row, column] -= share * hessian[last, column]
    for done in range(_STEPS_PER_HESSIAN):
        for at in range(len(working)):
            start[at] = coefficients[working[at]]
        move = _coordinate_descent(hessian, gradient, start, penalty)
        share = _line_search(lasso, working, start, move, penalty)
        if share == 0:
            return done > 0
        violation = 0.0
        for cell in range(len(fitted)):
            residual[cell] = (response[cell] - fitted[cell]) * weights[cell]
        for at in range(len(working)):
            row = predictors[working[at]]
            total = np.float32(0)
            for cell in range(len(residual)):
                total += row[cell] * residual[cell]
            gradient[at] = total
            coefficients[working[at]] += share * move[at]
            own_penalty = penalty if at < last else 0.0
            violation = max(violation, _violation(coefficients[working[at]], gradient[at], own_penalty))
        if violation <= 0.9 * _TOLERANCE * penalty:
            break
    return True


@kernel
def _line_search(lasso: Lasso, working: np.ndarray, start: np.ndarray, move: np.ndarray, penalty: float) -> np.float32:
    """Backtracking line search: the share of `move` that lowers the objective, or else 0. Updates `fitted`."""
    predictors, response, weights, fitted, _ = lasso
    change = np.zeros(len(fitted), np.float32)
    growth = np.empty(len(fitted), np.float32)
    for at in range(len(working)):
        if move[at] != 0:
            row = predictors[working[at]]
            step = move[at]
            for cell in range(len(change)):
                change[cell] += step * row[cell]
    bits = change.view(np.int32)
    largest = np.int32(0)
    for cell in range(len(bits)):  # absolute values sort like their bits, and a maximum of integers vectorises
        largest = max(largest, np.int32(bits[cell] & 0x7FFFFFFF))
    share = np.float32(min(1.0, _MAX_CHANGE / float(np.int32(largest).view(np.float32))))
    for _ in range(8):
        rise = np.float32(0)
        added = 0.0
        for cell in range(len(change)):
            growth[cell] = fitted[cell] * _expm1(share * change[cell])
            rise += weights[cell] * (growth[cell] - response[cell] * share * change[cell])
        for at in range(len(working) - 1):
            added += abs(start[at] + share * move[at]) - abs(start[at])
        if rise + penalty * added < 0:
            for cell in range(len(change)):
                fitted[cell] = min(max(fitted[cell] + growth[cell], np.float32(1e-20)), np.float32(1e20))
            return share
        share *= np.float32(0.5)
    return np.float32(0)


@kernel
def _expm1(value: np.float32) -> np.float32:
    """For sizes up to `_MAX_CHANGE`: a series, doubled four times. Unlike the library's, it vectorises."""
    x = value * np.float32(1 / 16)
    one = np.float32(1)
    tail = np.float32(1 / 24) + x * (np.float32(1 / 120) + x * np.float32(1 / 720))
    result = x * (one + x * (np.float32(1 / 2) + x * (np.float32(1 / 6) + x * tail)))
    for _ in range(4):
        result *= np.float32(2) + result
    return result


@kernel
def _coordinate_descent(hessian: np.ndarray, gradient: np.ndarray, start: np.ndarray, penalty: float) -> np.ndarray:
    """The move that minimises the quadratic model plus the penalty. Overwrites `gradient`."""
    last = len(start) - 1
    current = start.copy()
    for row in range(last):
        gradient[row] -= hessian[last, row] / hessian[last, last] * gradient[last]
    enough = 0.2 * _TOLERANCE * penalty
    for _ in range(200):
        largest = 0.0
        for row in range(last):
            curvature = hessian[row, row]
            pull = gradient[row] + curvature * current[row]
            if not curvature > 0:
                continue
            value = np.float32(math.copysign(max(abs(pull) - penalty, 0.0), pull) / curvature)
            step = value - current[row]
            if step != 0:
                current[row] = value
                largest = max(largest, abs(step) * curvature)
                for column in range(last):
                    gradient[column] -= step * hessian[row, column]
        if largest < enough:
            break
    current[last] = gradient[last] / hessian[last, last]
    for row in range(last):
        current[row] -= start[row]
        current[last] -= hessian[last, row] / hessian[last, last] * current[row]
    return current
