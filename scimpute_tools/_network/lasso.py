"""The start of many lasso paths, from one matrix of correlations.

Each gene in turn is the target, and the others are predictors. The target's own index stands for its copy number, whose
correlations with all genes are `copy_correlations` (zeros if it has none).

A path is followed exactly (LARS) among a hundred or so candidates. One pass over all genes then checks that no other
belongs in the solution. Any that does becomes a candidate, and the path is followed again. That pass has the speed of
memory, so it reads rounded correlations, and looks up the exact ones only for genes that rounding leaves in doubt.

`rounded` has all correlations in int8, whose largest value stands for one. `correlations` has the upper triangle: for
each STRIP of columns in turn, the rows down to its last gene.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from .._jit import kernel

GRID = 100  # penalties, evenly spaced in log from the largest
STRIP = 256  # genes
_ADMITTED = 48  # candidates added at once
_NEAR = 0.93  # genes within this share of the penalty are admitted early, which saves passes
_COLLINEAR = 1e-5  # a predictor with less variance of its own adds only rounding error


class Lasso(NamedTuple):
    correlations: np.ndarray
    rounded: np.ndarray
    copy_correlations: np.ndarray
    target: int


class Tallies(NamedTuple):
    """One row for each target."""

    #: The target, and then every predictor that it has selected: the first candidates of its next fit.
    selected: np.ndarray
    counts: np.ndarray  # how often each was selected
    n_selected: np.ndarray


class Solution(NamedTuple):
    candidates: np.ndarray  # genes, starting with the target
    chosen: np.ndarray  # places among those
    weights: np.ndarray
    penalty: float


@kernel
def tally_selections(
    matrices: tuple[np.ndarray, np.ndarray], copy_correlations: np.ndarray, size: int, smallest: float, tallies: Tallies
) -> None:
    """Count one more fit for each target. `copy_correlations` has one row for each of them, or one for all."""
    selected, counts, n_selected = tallies
    for row in range(len(selected)):
        target = int(np.int64(selected[row, 0]))
        lasso = Lasso(matrices[0], matrices[1], copy_correlations[row % len(copy_correlations)], target)
        known = n_selected[row]
        solution = solve(lasso, selected[row, :known], size, smallest)
        for place in solution.chosen:
            if place < known:
                counts[row, place] += 1
            else:
                selected[row, n_selected[row]] = solution.candidates[place]
                counts[row, n_selected[row]] = 1
                n_selected[row] += 1


@kernel
def solve(lasso: Lasso, candidates: np.ndarray, size: int, smallest: float) -> Solution:
    """The lasso at the last penalty of the grid before more than `size` predictors have entered.

    The grid ends at `smallest` times its start.
    """
    _request(lasso.correlations, lasso.target, candidates)
    solution = Solution(candidates, np.empty(0, np.int64), np.empty(0), _start(lasso, candidates)[1])
    is_followed = False
    while True:
        left, unit, error = _screen(lasso, solution)
        doubtful = int(max(solution.penalty / unit - error, -1))
        if _any_exceeds(lasso, solution, _above(left, doubtful)):
            entering = _strongest(left, min(int(_NEAR * solution.penalty / unit), doubtful))
            candidates = np.concatenate((candidates, entering))
        elif is_followed:
            return solution
        solution = _follow(lasso, candidates, size, smallest)
        is_followed = True


@kernel
def _position(gene: int, other: int) -> tuple[np.uint64, np.uint64]:
    """Of their correlation in the triangle."""
    row = min(np.uint64(gene), np.uint64(other))
    column = max(np.uint64(gene), np.uint64(other))
    width = np.uint64(STRIP)
    strip = column // width
    return strip * (strip + np.uint64(1)) * (width // np.uint64(2)) + row, column % width


@kernel
def _request(correlations: np.ndarray, gene: int, others: np.ndarray) -> None:
    """Have these correlations fetched into the cache. Memory serves far more such requests at once than reads."""
    for place in range(len(others)):
        row, column = _position(gene, others[place])
        _prefetch(correlations, row * np.uint64(STRIP) + column)


@intrinsic
def _prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        flag = ir.IntType(32)
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(prefetch, [address, flag(0), flag(2), flag(1)])  # for reading, to be kept a while, of data

    return types.void(array, offset), generate


@kernel
def _screen(lasso: Lasso, solution: Solution) -> tuple[np.ndarray, float, float]:
    """The size of every gene's covariance with the residual, in int16; their unit; and their largest error in it.

    Candidates get -1.
    """
    (_, rounded, copy_correlations, target), (candidates, chosen, weights, _) = lasso, solution
    left = np.empty(len(copy_correlations), np.int16)
    total = 1.0
    for weight in weights:
        total += abs(weight)
    scale = 32767 / total  # of the weights, so that no sum overflows
    unit = 256 / (127 * scale)
    row = rounded[target]
    copy_weight = np.int16(scale + 0.5)
    for gene in range(len(left)):
        left[gene] = _times(copy_weight, row[gene])
    rows, terms = np.full(len(chosen) + 9, target), np.zeros(len(chosen) + 9, np.int16)  # the padding has no weight
    for at in range(len(chosen)):
        if chosen[at]:
            rows[at] = candidates[chosen[at]]
            terms[at] = np.rint(weights[at] * scale)
        else:
            share = np.float32(weights[at] / unit)
            for gene in range(len(left)):
                left[gene] -= np.int16(share * copy_correlations[gene])
    for at in range(0, len(chosen), 9):  # nine rows at a time, since memory serves several streams faster than one
        a, b, c = rounded[rows[at]], rounded[rows[at + 1]], rounded[rows[at + 2]]
        d, e, f = rounded[rows[at + 3]], rounded[rows[at + 4]], rounded[rows[at + 5]]
        g, h, i = rounded[rows[at + 6]], rounded[rows[at + 7]], rounded[rows[at + 8]]
        wa, wb, wc, wd, we, wf, wg, wh, wi = terms[at : at + 9]
        for gene in range(len(left)):
            some = _times(wa, a[gene]) + _times(wb, b[gene]) + _times(wc, c[gene])
            some += _times(wd, d[gene]) + _times(we, e[gene]) + _times(wf, f[gene])
            left[gene] -= some + _times(wg, g[gene]) + _times(wh, h[gene]) + _times(wi, i[gene])
    for gene in range(len(left)):
        left[gene] = abs(left[gene])
    for gene in candidates:
        left[gene] = -1
    # Each correlation is off by half a step of int8, and each term by the rounding of its weight and of its product.
    return left, unit, total * 0.51 / 127 / unit + 1.25 * (len(chosen) + 1)


@kernel
def _times(weight: np.int16, correlation: np.int8) -> np.int16:
    """Their product over 256, rounded down. In this form, it is one instruction on vectors of int16."""
    return np.int16((np.int32(np.int16(correlation << 8)) * np.int32(weight)) >> 16)


@kernel
def _any_exceeds(lasso: Lasso, solution: Solution, genes: np.ndarray) -> bool:
    """Whether the exact covariance with the residual exceeds the penalty, for any of these genes."""
    (correlations, _, copy_correlations, target), (candidates, chosen, weights, penalty) = lasso, solution
    for gene in genes:
        exact = np.float64(correlations[_position(target, gene)])
        for at, place in enumerate(chosen):
            correlation = correlations[_position(candidates[place], gene)] if place else copy_correlations[gene]
            exact -= weights[at] * correlation
        if abs(exact) > penalty:
            return True
    return False


@kernel
def _strongest(left: np.ndarray, low: int) -> np.ndarray:
    """About `_ADMITTED` at most of the genes above `low`, found by bisection."""
    high = 32767
    count = _count_above(left, low)
    while count > _ADMITTED and high - low > 1:
        middle = (low + high) // 2
        stronger = _count_above(left, middle)
        if stronger > _ADMITTED // 2:
            low, count = middle, stronger
        else:
            high = middle
    return _above(left, low)


@kernel
def _count_above(values: np.ndarray, limit: int) -> int:
    count, narrow = np.int32(0), np.int16(limit)  # narrow, so that a vector holds many
    for at in range(len(values)):
        count = np.int32(count + (values[at] > narrow))
    return int(count)


@kernel
def _above(values: np.ndarray, limit: int) -> np.ndarray:
    """`flatnonzero(values > limit)`, fast where those are few."""
    found = np.empty(len(values), np.uint32)
    count = 0
    for start in range(0, len(values), 128):
        block = values[start : start + 128]
        highest = np.int16(-1)
        for at in range(len(block)):
            highest = max(highest, block[at])
        for at in range(len(block) if highest > limit else 0):
            found[count] = start + at
            count += block[at] > limit
    return found[:count]


@kernel
def _start(lasso: Lasso, candidates: np.ndarray) -> tuple[np.ndarray, float]:
    """The candidates' covariances with the target, padded to whole vectors; and the path's first penalty."""
    left = np.zeros(len(candidates) + -len(candidates) % 16, np.float32)
    penalty = 0.0
    _gather(lasso, lasso.target, candidates, left)
    for place in range(len(left)):
        penalty = max(penalty, abs(left[place]))
    return left, penalty


@kernel
def _follow(lasso: Lasso, candidates: np.ndarray, size: int, smallest: float) -> Solution:
    """`solve`, among the candidates alone."""
    left, penalty = _start(lasso, candidates)
    n = len(left)
    chosen = np.empty(size, np.int64)
    weights = np.empty(size)
    rows = np.zeros((size + 1, n), np.float32)  # correlations of the active predictors with the candidates
    factor = np.empty((size + 1, size + 1))  # Cholesky, of their correlations with each other; mirrored
    active = np.empty(size + 1, np.int64)
    sign = np.empty(size + 1)
    weight = np.empty(size + 1)
    direction = np.empty(size + 1)
    forward = np.empty(size + 1)
    slope = np.empty(n, np.float32)
    barred = np.zeros(n, np.float32)
    entered = np.zeros(n, np.bool_)
    barred[len(candidates) :] = np.inf
    ratio = smallest ** (1 / (GRID - 1))
    k = n_entered = n_chosen = int(np.int64(0))  # from a literal, numba would compile the callees twice
    reached = penalty
    end = penalty * smallest
    for _ in range(20 * size + n if penalty > 0 else 0):  # a bound, in case rounding makes a predictor come and go
        slope[:] = 0
        for i in range(k - 1, -1, -1):  # back substitution
            value = forward[i]
            for j in range(np.uint64(i + 1), np.uint64(k)):
                value -= factor[i, j] * direction[j]
            direction[i] = value * factor[i, i]
        for i in range(k):
            row = rows[i]
            share = np.float32(direction[i])
            for place in range(n):
                slope[place] += share * row[place]
        step, entering = _next_entry(left, slope, np.float32(penalty), barred)
        leaving = -1
        for i in range(k):
            if direction[i] * sign[i] < 0 and -weight[i] / direction[i] < step:
                step = -weight[i] / direction[i]
                leaving = i
        while reached * ratio >= max(penalty - step, end * (1 - 1e-9)):
            reached = reached * ratio
            n_chosen = k
            for i in range(k):
                chosen[i] = active[i]
                weights[i] = weight[i] + (penalty - reached) * direction[i]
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
            active[leaving] = active[k]
            sign[leaving] = sign[k]
            weight[leaving] = weight[k]
            for place in range(n):
                rows[leaving, place] = rows[k, place]
            for i in range(leaving, k):
                _extend_factor(factor, forward, rows, active, sign, i)
            continue
        gene = candidates[entering]
        _request(lasso.correlations, gene, candidates)
        active[k] = entering
        sign[k] = np.sign(left[entering])
        weight[k] = 0
        barred[entering] = np.inf
        if _extend_factor(factor, forward, rows, active, sign, k) > _COLLINEAR:
            n_entered += not entered[entering]
            if n_entered > size:
                break
            if entering:
                _gather(lasso, int(np.int64(gene)), candidates, rows[k])
            else:
                for place in range(len(candidates)):
                    rows[k, place] = lasso.copy_correlations[candidates[place]] if place else 1
            entered[entering] = True
            k += 1
    return Solution(candidates, chosen[:n_chosen], weights[:n_chosen], reached)


@kernel
def _gather(lasso: Lasso, gene: int, candidates: np.ndarray, out: np.ndarray) -> None:
    correlations = lasso.correlations
    for place in range(len(candidates)):
        out[place] = correlations[_position(gene, candidates[place])]
    out[0] = lasso.copy_correlations[gene]


@kernel
def _next_entry(left: np.ndarray, slope: np.ndarray, penalty: np.float32, barred: np.ndarray) -> tuple[float, int]:
    """How far the penalty falls before another predictor enters, and which. `left` falls along `slope`."""
    zero = np.float32(0)
    one = np.float32(1)
    tiny = np.float32(1e-6)
    never = np.float32(np.inf)
    reach = np.empty_like(left)
    for place in range(len(slope)):
        up = one - slope[place]
        down = one + slope[place]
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
def _extend_factor(
    factor: np.ndarray, forward: np.ndarray, rows: np.ndarray, active: np.ndarray, sign: np.ndarray, k: int
) -> float:
    """Write row `k`, and return the share of that predictor's variance that the earlier ones leave.

    `forward` is the forward substitution of `sign`, and grows with the factor.
    """
    for i in range(k):
        factor[k, i] = rows[i, active[k]]
    rest = 1.0
    right = sign[k]
    for i in range(k):
        value = factor[k, i] * factor[i, i]
        factor[k, i] = factor[i, k] = value
        rest, right = rest - value**2, right - value * forward[i]
        for j in range(np.uint64(i + 1), np.uint64(k)):
            factor[k, j] -= value * factor[i, j]
    factor[k, k] = 1 / np.sqrt(max(rest, _COLLINEAR))  # the diagonal is kept inverted
    forward[k] = right * factor[k, k]
    return rest
