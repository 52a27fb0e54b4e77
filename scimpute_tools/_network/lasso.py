"""The start of many lasso paths, from one matrix of correlations.

Each gene in turn is the target, and the others are predictors. The target's own index stands for its copy number, whose
correlations with all genes are `own` (zeros if it has none).

A path is followed exactly (LARS) among a few hundred candidates. One pass over all genes then checks that no other
belongs in the solution. Any that does becomes a candidate, and the path is followed again.
"""

from __future__ import annotations

import numpy as np

from .._jit import kernel

GRID = 100  # penalties, evenly spaced in log from the largest
_ADMITTED = 48  # candidates added at once
_NEAR = 0.93  # genes within this share of the penalty are admitted early, which saves passes
_COLLINEAR = 1e-5  # a predictor with less variance of its own adds only rounding error


@kernel
def tally_selections(
    correlations: np.ndarray,
    own: np.ndarray,
    first: int,
    size: int,
    smallest: float,
    seen: np.ndarray,
    counts: np.ndarray,
    n_seen: np.ndarray,
) -> None:
    """Count one more fit for the targets from `first` on. The other arrays have a row for each of them.

    `seen` lists the predictors that a target has ever selected, after itself, and `counts` says how often.
    They are the first candidates of its next fit.
    """
    candidates = np.empty(len(correlations), np.uint32)
    left = np.empty(len(correlations), np.float32)
    chosen, weights = np.empty(size, np.int64), np.empty(size)
    for row in range(len(seen)):
        known = n_seen[row]
        for place in range(known):
            candidates[place] = seen[row, place]
        n_chosen, _ = solve(
            correlations, own[row % len(own)], first + row, candidates, known, smallest, left, chosen, weights
        )
        for place in chosen[:n_chosen]:
            if place < known:
                counts[row, place] += 1
            else:
                seen[row, n_seen[row]], counts[row, n_seen[row]] = candidates[place], 1
                n_seen[row] += 1


@kernel
def solve(
    correlations: np.ndarray,
    own: np.ndarray,
    target: int,
    candidates: np.ndarray,
    n_candidates: int,
    smallest: float,
    left: np.ndarray,
    chosen: np.ndarray,
    weights: np.ndarray,
) -> tuple[int, float]:
    """The lasso at the last penalty of the grid before more predictors have entered than `chosen` holds.

    The grid ends at `smallest` times its start, and `candidates` starts with the target. Returns the number of
    predictors and the penalty, and writes their places in `candidates` to `chosen`. `left` is scratch space.
    """
    penalty = 0.0
    _correlations_left(correlations, own, target, candidates, chosen[:0], weights, left)
    for place in range(n_candidates):
        penalty = max(penalty, abs(left[candidates[place]]))
    n_candidates = _admit(left, penalty, candidates, n_candidates)
    while True:
        n_chosen, penalty = _follow(correlations, own, target, candidates[:n_candidates], smallest, chosen, weights)
        _correlations_left(correlations, own, target, candidates, chosen[:n_chosen], weights, left)
        before, n_candidates = n_candidates, _admit(left, penalty, candidates, n_candidates)
        if n_candidates == before:
            return n_chosen, penalty


@kernel
def _correlations_left(
    correlations: np.ndarray,
    own: np.ndarray,
    target: int,
    candidates: np.ndarray,
    chosen: np.ndarray,
    weights: np.ndarray,
    left: np.ndarray,
) -> None:
    """Every predictor's covariance with what the chosen ones leave of the target."""
    row = correlations[target]
    for gene in range(len(left)):
        left[gene] = row[gene]
    # Four rows at a time, since the speed is that of memory, which serves several streams faster than one.
    for start in range(0, len(chosen), 4):
        a, wa = _term(correlations, own, candidates, chosen, weights, start)
        b, wb = _term(correlations, own, candidates, chosen, weights, start + 1)
        c, wc = _term(correlations, own, candidates, chosen, weights, start + 2)
        d, wd = _term(correlations, own, candidates, chosen, weights, start + 3)
        for gene in range(len(left)):
            left[gene] -= wa * a[gene] + wb * b[gene] + wc * c[gene] + wd * d[gene]
    left[target] = own[target]  # matters only at the start of the path, since this is always a candidate


@kernel
def _term(
    correlations: np.ndarray, own: np.ndarray, candidates: np.ndarray, chosen: np.ndarray, weights: np.ndarray, at: int
) -> tuple[np.ndarray, np.float32]:
    place = chosen[min(at, len(chosen) - 1)]
    return correlations[candidates[place]] if place else own, np.float32(weights[at] if at < len(chosen) else 0)


@kernel
def _admit(left: np.ndarray, penalty: float, candidates: np.ndarray, n_candidates: int) -> int:
    """If a gene that is no candidate exceeds the penalty, add the strongest such genes. Returns the new number."""
    for place in range(n_candidates):
        left[candidates[place]] = 0
    if _count_above(left, np.float32(penalty)) == 0:
        return n_candidates
    low = np.float32(_NEAR * penalty)
    if _count_above(left, low) > _ADMITTED:
        high = np.float32(2)
        for _ in range(16):
            middle = np.float32((low + high) / 2)
            above = _count_above(left, middle)
            low, high = (middle, high) if above > _ADMITTED // 2 else (low, middle)
            if _ADMITTED // 2 < above <= _ADMITTED:
                break
    for start in range(0, len(left), 128):
        part = left[start : start + 128]
        if _count_above(part, low):
            for offset in range(len(part)):
                if abs(part[offset]) > low:
                    candidates[n_candidates] = start + offset
                    n_candidates += 1
    return n_candidates


@kernel
def _count_above(values: np.ndarray, limit: np.float32) -> float:
    count = np.float32(0)  # as wide as the values, so that the loop fills whole vectors
    for index in range(len(values)):
        count += np.float32(abs(values[index]) > limit)
    return float(count)


@kernel
def _follow(
    correlations: np.ndarray,
    own: np.ndarray,
    target: int,
    candidates: np.ndarray,
    smallest: float,
    chosen: np.ndarray,
    weights: np.ndarray,
) -> tuple[int, float]:
    """`solve`, among the candidates alone."""
    size, n = len(chosen), len(candidates)
    rows = np.empty((size + 1, n), np.float32)  # correlations of the active predictors with the candidates
    factor = np.empty((size + 1, size + 1))  # Cholesky, of their correlations with each other
    active = np.empty(size + 1, np.int64)
    sign, weight, direction = np.empty(size + 1), np.empty(size + 1), np.empty(size + 1)
    left, slope, reach = np.empty(n, np.float32), np.empty(n, np.float32), np.empty(n, np.float32)
    barred, entered = np.zeros(n, np.float32), np.zeros(n, np.bool_)
    _gather(correlations[target], candidates, own[target], left)
    penalty = 0.0
    for place in range(n):
        penalty = max(penalty, abs(left[place]))
    ratio = smallest ** (1 / (GRID - 1))
    k = n_entered = n_chosen = int(np.int64(0))  # from a literal, numba would compile the callees twice
    reached, end = penalty, penalty * smallest
    for _ in range(20 * size + n if penalty > 0 else 0):  # a bound, in case rounding makes a predictor come and go
        _solve_factored(factor, sign, k, direction)
        step, entering = _next_entry(rows, direction, k, left, np.float32(penalty), barred, slope, reach)
        leaving = -1
        for i in range(k):
            if direction[i] * sign[i] < 0 and -weight[i] / direction[i] < step:
                step, leaving = -weight[i] / direction[i], i
        while reached * ratio >= max(penalty - step, end * (1 - 1e-9)):
            reached, n_chosen = reached * ratio, k
            for i in range(k):
                chosen[i], weights[i] = active[i], weight[i] + (penalty - reached) * direction[i]
        penalty -= step
        if penalty <= end:
            break
        for i in range(k):
            weight[i] += step * direction[i]
        for place in range(n):
            left[place] -= np.float32(step) * slope[place]
        if leaving >= 0:
            k -= 1
            barred[active[leaving]] = 0
            active[leaving], sign[leaving], weight[leaving] = active[k], sign[k], weight[k]
            for place in range(n):
                rows[leaving, place] = rows[k, place]
            for i in range(leaving, k):
                _extend_factor(factor, rows, active, i)
            continue
        gene = candidates[entering]
        active[k], sign[k], weight[k], barred[entering] = entering, np.sign(left[entering]), 0, np.inf
        if _extend_factor(factor, rows, active, k) > _COLLINEAR:
            n_entered += not entered[entering]
            if n_entered > size:
                break
            _gather(correlations[gene] if entering else own, candidates, own[gene] if entering else 1, rows[k])
            entered[entering] = True
            k += 1
    return n_chosen, reached


@kernel
def _gather(row: np.ndarray, candidates: np.ndarray, first: float, out: np.ndarray) -> None:
    for place in range(len(candidates)):
        out[place] = row[candidates[place]]
    out[0] = first


@kernel
def _next_entry(
    rows: np.ndarray,
    direction: np.ndarray,
    k: int,
    left: np.ndarray,
    penalty: np.float32,
    barred: np.ndarray,
    slope: np.ndarray,
    reach: np.ndarray,
) -> tuple[float, int]:
    """How far the penalty falls before another predictor enters, and which. Writes how `left` falls to `slope`."""
    zero, one, tiny, never = np.float32(0), np.float32(1), np.float32(1e-6), np.float32(np.inf)
    slope[:] = 0
    for i in range(k):
        row, share = rows[i], np.float32(direction[i])
        for place in range(len(slope)):
            slope[place] += share * row[place]
    for place in range(len(slope)):
        up, down = one - slope[place], one + slope[place]
        rising = max(penalty - left[place], zero) / up if up > tiny else never
        falling = max(penalty + left[place], zero) / down if down > tiny else never
        reach[place] = min(rising, falling) + barred[place]
    # Floats that are not negative sort as their bits do, and a minimum of integers can be vectorised.
    bits = reach.view(np.int32)
    nearest = np.int64(bits[0]) << 32
    for place in range(len(bits)):
        nearest = min(nearest, (np.int64(bits[place]) << 32) + place)
    entering = int(nearest & 0xFFFFFFFF)
    return float(reach[entering]), entering


@kernel
def _extend_factor(factor: np.ndarray, rows: np.ndarray, active: np.ndarray, k: int) -> float:
    """Write row `k`, and return the share of that predictor's variance that the earlier ones leave."""
    rest = 1.0
    for i in range(k):
        value = np.float64(rows[i, active[k]])
        for j in range(i):
            value -= factor[i, j] * factor[k, j]
        factor[k, i] = value * factor[i, i]
        rest -= factor[k, i] ** 2
    factor[k, k] = 1 / np.sqrt(max(rest, _COLLINEAR))  # the diagonal is kept inverted
    return rest


@kernel
def _solve_factored(factor: np.ndarray, right: np.ndarray, k: int, out: np.ndarray) -> None:
    for i in range(k):
        value = right[i]
        for j in range(i):
            value -= factor[i, j] * out[j]
        out[i] = value * factor[i, i]
    for i in range(k - 1, -1, -1):
        out[i] *= factor[i, i]
        for j in range(i):
            out[j] -= factor[i, j] * out[i]
