"""Poisson lassos of many genes on the same predictors, solved together so that their gradients are one product."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ..._jit import kernel

MAX_ACTIVE = 300
N_FOLDS = 5

_TOLERANCE = 0.02  # on the conditions for a minimum, as a share of the penalty
_MAX_STEPS = 40
_PATH_RATIO = 0.87
_PATIENCE = 3  # penalties past the best so far, after which a path ends


class Lassos:
    """One model for each row of `responses`. `predictors` is standardised, with a last row of ones for the intercept.

    `weights` has the shape of `responses`. Each row sums to 1, and is zero for the cells that are held out.
    """

    def __init__(self, predictors: np.ndarray, responses: np.ndarray, weights: np.ndarray, own: np.ndarray) -> None:
        self.predictors, self.responses, self.weights = predictors, responses, weights
        self.own = own  # the response's own row among the predictors, or -1
        means = np.maximum((responses * weights).sum(axis=1), np.float32(1e-8))
        self.coefficients = np.zeros((len(responses), len(predictors)), np.float32)
        self.coefficients[:, -1] = np.log(means)
        self.fitted = np.repeat(means[:, None], responses.shape[1], axis=1)
        self.gradients = self._gradients(np.arange(len(responses)))

    def solve(self, models: np.ndarray, penalties: np.ndarray) -> None:
        """Take these models from where they are to the minimum under their entry of `penalties`."""
        for _ in range(_MAX_STEPS):
            models = np.array([model for model in models if self._step(model, float(penalties[model]))], np.int64)
            if not len(models):
                return
            self.gradients[models] = self._gradients(models)

    def _gradients(self, models: np.ndarray) -> np.ndarray:
        gradients = ((self.responses[models] - self.fitted[models]) * self.weights[models]) @ self.predictors.T
        is_predictor = np.flatnonzero(self.own[models] >= 0)
        gradients[is_predictor, self.own[models][is_predictor]] = 0
        return gradients

    def _step(self, model: int, penalty: float) -> bool:
        """A proximal Newton step on the active predictors and the most promising others, if one is needed."""
        coefficients, gradient = self.coefficients[model], self.gradients[model]
        working = _working_set(coefficients, gradient, penalty)
        if not len(working):
            return False
        arrays = self.responses[model], self.weights[model], self.fitted[model]
        return _newton_step(self.predictors, working, gradient, penalty, *arrays, coefficients)


@dataclass(frozen=True)
class Validated:
    coefficients: np.ndarray  # genes × predictors, at the best penalty
    penalty_share: np.ndarray  # the best penalty over the largest
    gain: np.ndarray  # of the best model over the mean, in standard errors


def cross_validate(predictors: np.ndarray, responses: np.ndarray, own: np.ndarray, folds: np.ndarray) -> Validated:
    """Follow each gene's path, on all cells and without each fold, until the held-out deviance has turned upwards."""
    n_genes, n_cells = responses.shape
    held_out = folds == np.arange(N_FOLDS + 1)[:, None]  # the last model holds out nothing
    weights = (~held_out / (~held_out).sum(axis=1, keepdims=True)).astype(np.float32)
    models = np.arange(n_genes * (N_FOLDS + 1)).reshape(n_genes, -1)
    lassos = Lassos(
        predictors, responses.repeat(N_FOLDS + 1, 0), np.tile(weights, (n_genes, 1)), own.repeat(N_FOLDS + 1)
    )
    largest = np.abs(lassos.gradients[models[:, -1], :-1]).max(axis=1)
    fold_means = (held_out[:-1] / held_out[:-1].sum(axis=1, keepdims=True)).T
    # The deviance of a perfect fit, which differs between folds and so counts towards the standard error.
    saturated = responses * (np.log(np.maximum(responses, 1e-30)) - 1)

    best = Validated(lassos.coefficients[models[:, -1]], np.ones(n_genes), np.zeros(n_genes))
    first, least = np.zeros(n_genes), np.full(n_genes, np.inf)
    genes, share = np.arange(n_genes), 1.0
    while len(genes) and share >= (0.01 if n_cells < len(predictors) else 1e-4):
        lassos.solve(models[genes].ravel(), share * largest.repeat(N_FOLDS + 1))
        predicted = lassos.fitted[models[genes][:, folds], np.arange(n_cells)]
        by_fold = 2 * (saturated[genes] + predicted - responses[genes] * np.log(predicted)) @ fold_means
        deviance, error = by_fold.mean(axis=1), by_fold.std(axis=1, ddof=1) / np.sqrt(N_FOLDS)
        if share == 1:
            first = deviance
        better = genes[is_better := deviance < least[genes]]
        least[better] = deviance[is_better]
        best.coefficients[better], best.penalty_share[better] = lassos.coefficients[models[better, -1]], share
        best.gain[better] = (first[better] - least[better]) / np.maximum(error[is_better], 1e-12)
        has_room = np.count_nonzero(lassos.coefficients[models[genes, -1]], axis=1) <= MAX_ACTIVE
        genes = genes[has_room & (share > best.penalty_share[genes] * _PATH_RATIO ** (_PATIENCE - 0.5))]
        share *= _PATH_RATIO
    return best


def fit_at(predictors: np.ndarray, responses: np.ndarray, own: np.ndarray, penalty_share: np.ndarray) -> np.ndarray:
    """Genes × predictors: the coefficients at these shares of each gene's largest penalty."""
    lassos = Lassos(predictors, responses, np.full(responses.shape, 1 / responses.shape[1], np.float32), own)
    lassos.solve(np.arange(len(responses)), penalty_share * np.abs(lassos.gradients[:, :-1]).max(axis=1))
    return lassos.coefficients


def _working_set(coefficients: np.ndarray, gradient: np.ndarray, penalty: float) -> np.ndarray:
    """The predictors to update, ending with the intercept. Empty at the minimum."""
    found = np.empty(len(gradient), np.int64)
    n_active, n_entering, violation = _sort_out(coefficients, gradient, penalty, found)
    if violation <= _TOLERANCE * penalty:
        return found[:0]
    entering, room = found[len(found) - n_entering :], max(0, min(20 + n_active // 2, MAX_ACTIVE + 20 - n_active))
    if n_entering > room:
        entering = entering[np.argsort(-np.abs(gradient[entering]))[:room]]
    return np.concatenate([found[:n_active], entering, [len(gradient) - 1]])


@kernel
def _sort_out(
    coefficients: np.ndarray, gradient: np.ndarray, penalty: float, found: np.ndarray
) -> tuple[int, int, float]:
    """List the active predictors from the front of `found`, and those that want to enter from its back."""
    n_active = n_entering = 0
    violation, outside = abs(np.float64(gradient[-1])), 0.0
    for predictor in range(len(gradient) - 1):
        if coefficients[predictor] != 0:
            found[n_active] = predictor
            n_active += 1
            violation = max(violation, abs(gradient[predictor] - math.copysign(penalty, coefficients[predictor])))
        elif abs(gradient[predictor]) > penalty:
            n_entering += 1
            found[-n_entering] = predictor
            outside = max(outside, abs(gradient[predictor]) - penalty)
    return n_active, n_entering, max(violation, outside) if n_active <= MAX_ACTIVE else violation


def _newton_step(
    predictors: np.ndarray,
    working: np.ndarray,
    gradient: np.ndarray,
    penalty: float,
    response: np.ndarray,
    weights: np.ndarray,
    fitted: np.ndarray,
    coefficients: np.ndarray,
) -> bool:
    """Updates `fitted` and `coefficients`, and tells whether the objective fell."""
    rows, start = predictors[working], coefficients[working]
    scaled = rows * np.sqrt(weights * fitted)
    move = _coordinate_descent(scaled @ scaled.T, gradient[working], start, penalty)
    change, size = move @ rows, np.abs(start[:-1]).sum()
    if (reach := np.abs(change).max()) > 4:  # beyond this, the quadratic says little about an exponential
        move, change = move * (4 / reach), change * (4 / reach)
    for _ in range(8):
        growth = fitted * np.expm1(change)
        if weights @ (growth - response * change) + penalty * (np.abs((start + move)[:-1]).sum() - size) < 0:
            coefficients[working] = start + move
            np.clip(fitted + growth, 1e-20, 1e20, out=fitted)
            return True
        move, change = move / 2, change / 2
    return False


@kernel
def _coordinate_descent(hessian: np.ndarray, gradient: np.ndarray, start: np.ndarray, penalty: float) -> np.ndarray:
    """The move that minimises the quadratic model plus the penalty. Overwrites `hessian` and `gradient`."""
    last = len(start) - 1
    # Eliminating the intercept centres the predictors, which speeds up the descent.
    for row in range(last):
        share = hessian[last, row] / hessian[last, last]
        gradient[row] -= share * gradient[last]
        for column in range(last):
            hessian[row, column] -= share * hessian[last, column]
    current = start.copy()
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
        if largest < 0.1 * _TOLERANCE * penalty:
            break
    current[last] = gradient[last] / hessian[last, last]
    for row in range(last):
        current[row] -= start[row]
        current[last] -= hessian[last, row] / hessian[last, last] * current[row]
    return current
