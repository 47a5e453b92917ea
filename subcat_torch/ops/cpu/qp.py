"""Sequential minimal optimization with Numba: each thread solves a range of problems."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.ops.cpu.simd import kernel
from subcat_torch.ops.qp import MIN_CURVATURE, BoxQP
from subcat_torch.utils.threads import parallel_map

# A variable's index is packed into the low bits of its score, so argmax is a vectorizable max.
MAX_VARIABLES = 2**20
_INDEX_MASK = MAX_VARIABLES - 1
_NO_CANDIDATE = np.iinfo(np.int64).min
VARIABLES_PER_TASK = 2**14


def run_smo(
    problem: BoxQP, values: Tensor, residuals: Tensor, tolerance: float, max_steps: int
) -> None:
    """Update `values` and `residuals` (B, n) in place, until convergence or `max_steps`."""
    gram, lower, upper = problem.gram.numpy(), problem.lower.numpy(), problem.upper.numpy()
    rows = np.empty((0, 0), np.int64) if problem.rows is None else problem.rows.numpy()
    arrays = gram, rows, lower, upper, values.numpy(), residuals.numpy()
    problems_per_task = max(1, VARIABLES_PER_TASK // values.shape[1])

    def solve_task(start: int) -> None:
        _solve_range(
            *arrays, start, min(start + problems_per_task, len(values)), tolerance, max_steps
        )

    for _ in parallel_map(solve_task, range(0, len(values), problems_per_task)):
        pass


@kernel
def _solve_range(
    gram: NDArray,
    rows: NDArray,
    lower: NDArray,
    upper: NDArray,
    values: NDArray,
    residuals: NDArray,
    start: int,
    stop: int,
    tolerance: float,
    max_steps: int,
) -> None:
    for b in range(start, stop):
        problem_rows = rows[b] if len(rows) else np.empty(0, np.int64)
        matrix = gram[b % len(gram)]
        _solve_problem(
            matrix, problem_rows, lower[b], upper[b], values[b], residuals[b], tolerance, max_steps
        )


@kernel
def _solve_problem(
    gram: NDArray,
    rows: NDArray,
    lower: NDArray,
    upper: NDArray,
    values: NDArray,
    residuals: NDArray,
    tolerance: float,
    max_steps: int,
) -> None:
    n = len(values)
    diagonal, buffers = np.empty(n), np.zeros((2, n), gram.dtype)
    for t in range(n):
        diagonal[t] = gram[rows[t], rows[t]] if len(rows) else gram[t, t]
    can_increase, can_decrease = values < upper, values > lower
    row_i, row_j, delta = buffers[0], buffers[1], 0.0
    for _ in range(max_steps):
        best = _update_and_select_first(residuals, delta, row_i, row_j, can_increase)
        if best == _NO_CANDIDATE:
            return
        i = best & _INDEX_MASK
        row_i = _gather_row(gram, rows, i, buffers[0])
        j = _select_second(residuals, i, row_i, diagonal, can_decrease, tolerance)
        if j < 0:
            return
        row_j = _gather_row(gram, rows, j, buffers[1])
        curvature = max(diagonal[i] + diagonal[j] - 2 * row_i[j], MIN_CURVATURE)
        slack_i, slack_j = upper[i] - values[i], values[j] - lower[j]
        delta = min((residuals[i] - residuals[j]) / curvature, slack_i, slack_j)
        values[i] = upper[i] if delta == slack_i else values[i] + delta
        values[j] = lower[j] if delta == slack_j else values[j] - delta
        for t in (i, j):
            can_increase[t], can_decrease[t] = values[t] < upper[t], values[t] > lower[t]
    _update_and_select_first(residuals, delta, row_i, row_j, can_increase)


@kernel
def _gather_row(gram: NDArray, rows: NDArray, i: int, buffer: NDArray) -> NDArray:
    if len(rows) == 0:
        return gram[i]
    source = gram[rows[i]]
    for t in range(len(rows)):
        buffer[t] = source[rows[t]]
    return buffer


@kernel
def _pack_score(score: float, index: int) -> int:
    """Return an integer that orders as `score` does, to 32 bits, with `index` in its low bits."""
    bits = np.float64(score).view(np.int64)
    return int((bits ^ ((bits >> 63) & ~_NO_CANDIDATE)) & ~_INDEX_MASK | index)


@kernel
def _update_and_select_first(
    residuals: NDArray, delta: float, row_i: NDArray, row_j: NDArray, can_increase: NDArray
) -> int:
    best = _NO_CANDIDATE
    for t in range(len(residuals)):
        residual = residuals[t] - delta * (np.float64(row_i[t]) - row_j[t])
        residuals[t] = residual
        packed = _pack_score(residual, t)
        best = max(best, packed if can_increase[t] else _NO_CANDIDATE)
    return best


@kernel
def _select_second(
    residuals: NDArray,
    i: int,
    row_i: NDArray,
    diagonal: NDArray,
    can_decrease: NDArray,
    tolerance: float,
) -> int:
    """Return the variable whose decrease lowers the objective most, or −1 at convergence."""
    best, violation_count = _NO_CANDIDATE, 0
    residual_i, diagonal_i = residuals[i], diagonal[i]
    for t in range(len(residuals)):
        gap = residual_i - residuals[t]
        curvature = diagonal_i + diagonal[t] - 2 * row_i[t]
        curvature = curvature if curvature > MIN_CURVATURE else MIN_CURVATURE
        packed = _pack_score(gap * gap / curvature, t)
        best = max(best, packed if can_decrease[t] & (gap > 0) else _NO_CANDIDATE)
        violation_count += can_decrease[t] & (gap >= tolerance)
    return best & _INDEX_MASK if violation_count else -1
