"""Proximal Newton steps for one Poisson lasso.

The Hessian is estimated from a weighted subset of the cells. Gradients and the objective use all cells, so the minimum
is the exact one.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._jit import kernel

MAX_ACTIVE = 300

_TOLERANCE = 0.05  # on the KKT conditions, as a share of the penalty
_CANDIDATE = 0.9  # a predictor is tried once its gradient is this share of the penalty
_HESSIAN_CELLS = 6  # for each predictor
_STEPS_PER_HESSIAN = 6
_MAX_CHANGE = 4.0  # of a log mean in one step. Beyond this, the quadratic says little about an exponential


class Lasso(NamedTuple):
    predictors: np.ndarray  # × cells; the last is the intercept's
    response: np.ndarray
    weights: np.ndarray  # of the cells
    fitted: np.ndarray
    coefficients: np.ndarray


def newton_steps(lasso: Lasso, gradient: np.ndarray, penalty: float) -> bool:
    """Update `fitted` and `coefficients` on the active and the most promising predictors. False at the minimum."""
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
    found, n_active, first_entering = np.empty(len(gradient), np.int64), 0, len(gradient)
    violation, outside = abs(float(gradient[-1])), 0.0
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
    shares, total = np.zeros(len(fitted), np.float32), np.float32(0)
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
    count, due = 0, 0.5
    for cell in range(len(shares)):
        shares[cell] = min(shares[cell] * per_share, np.float32(1)) if shares[cell] > 0 else np.float32(0)
    for cell in range(len(shares)):
        cells[count], due = cell, due + shares[cell]
        count = min(int(due), count + 1)
    for at in range(count):
        scales[at] = np.sqrt(weights[cells[at]] * fitted[cells[at]] / shares[cells[at]])
    root = np.empty((len(working), count), np.float32)
    for place in range(len(working)):
        row, out = predictors[working[place]], root[place]
        for at in range(count):
            out[at] = row[cells[at]] * scales[at]
    return root


@kernel
def _steps(lasso: Lasso, working: np.ndarray, hessian: np.ndarray, gradient: np.ndarray, penalty: float) -> bool:
    """Steps with one Hessian, until the working set is at its minimum. Tells whether the objective fell."""
    predictors, response, weights, fitted, coefficients = lasso
    last, start = len(working) - 1, np.empty(len(working), np.float32)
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
        residual, violation = (response - fitted) * weights, 0.0
        for at in range(len(working)):
            row, total = predictors[working[at]], np.float32(0)
            for cell in range(len(residual)):
                total += row[cell] * residual[cell]
            gradient[at] = total
            coefficients[working[at]] += share * move[at]
            violation = max(violation, _violation(coefficients[working[at]], total, penalty if at < last else 0.0))
        if violation <= 0.9 * _TOLERANCE * penalty:
            break
    return True


@kernel
def _line_search(lasso: Lasso, working: np.ndarray, start: np.ndarray, move: np.ndarray, penalty: float) -> np.float32:
    """Backtracking line search: the share of `move` that lowers the objective, or else 0. Updates `fitted`."""
    predictors, response, weights, fitted, _ = lasso
    change, growth = np.zeros(len(fitted), np.float32), np.empty(len(fitted), np.float32)
    for at in range(len(working)):
        if move[at] != 0:
            row, step = predictors[working[at]], move[at]
            for cell in range(len(change)):
                change[cell] += step * row[cell]
    largest = np.float32(_MAX_CHANGE)
    for cell in range(len(change)):
        if abs(change[cell]) > largest:
            largest = abs(change[cell])
    share = np.float32(_MAX_CHANGE / largest)
    for _ in range(8):
        rise, added = np.float32(0), 0.0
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
    x, one = value * np.float32(1 / 16), np.float32(1)
    tail = np.float32(1 / 24) + x * (np.float32(1 / 120) + x * np.float32(1 / 720))
    result = x * (one + x * (np.float32(1 / 2) + x * (np.float32(1 / 6) + x * tail)))
    for _ in range(4):
        result *= np.float32(2) + result
    return result


@kernel
def _coordinate_descent(hessian: np.ndarray, gradient: np.ndarray, start: np.ndarray, penalty: float) -> np.ndarray:
    """The move that minimises the quadratic model plus the penalty. Overwrites `gradient`."""
    last, current = len(start) - 1, start.copy()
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
