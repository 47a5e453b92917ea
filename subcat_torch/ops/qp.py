"""Solve a batch of box-constrained quadratic programs by sequential minimal optimization (SMO).

Each step takes the variable that violates the optimality conditions most, and the second variable
that lowers the objective most (Fan, Chen and Lin's second-order rule, as in LIBSVM).
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from subcat_torch.ops.device import run_until_converged
from subcat_torch.ops.dispatch import get_fused_kernels
from subcat_torch.ops.groups import compute_mean_weights

MIN_CURVATURE = 1e-12  # replaces 0 between identical points, as in LIBSVM
STEPS_BETWEEN_CHECKS = 32
STEPS_PER_VARIABLE = 100
MIN_STEP_LIMIT = 100_000


class BoxQP(NamedTuple):
    """B problems: minimize ½ aᵀKa − targets·a, with lower ≤ a ≤ upper and Σa constant.

    Problem b takes K from `gram` at the indices `rows[b]`, or all of it if `rows` is None. Bounds
    of [0, 0] exclude a variable. All values are float64, but `gram` may be float32.
    """

    gram: Tensor  # (1, N, N) if shared, otherwise (B, N, N)
    rows: Tensor | None  # (B, n)
    targets: Tensor  # (B, n)
    lower: Tensor  # (B, n)
    upper: Tensor  # (B, n)


class QPSolution(NamedTuple):
    """The result of `solve_qp`."""

    values: Tensor  # (B, n): a
    residuals: Tensor  # (B, n): targets − Ka, also for excluded variables
    multiplier: Tensor  # (B,): of the equality constraint, which is an SVM's bias


def solve_qp(
    problem: BoxQP, tolerance: float, start: Tensor | None = None, use_fused_kernels: bool = True
) -> QPSolution:
    """Solve `problem`, with a warning if the step limit is reached.

    Args:
        problem: B problems with n variables each.
        tolerance: Stop when no pair of residuals differs by this much in a feasible direction.
        start: Feasible initial values (B, n), which fix Σa. Requires `problem.rows` to be None.
            The default is 0.
        use_fused_kernels: Use the Numba or Triton kernel if there is one for the device.
    """
    problem = BoxQP._make(field if field is None else field.contiguous() for field in problem)
    if start is None:
        values, residuals = torch.zeros_like(problem.targets), problem.targets.clone()
    else:
        values = start.clone(memory_format=torch.contiguous_format)
        residuals = problem.targets - (problem.gram @ start[..., None])[..., 0]
    max_steps = max(MIN_STEP_LIMIT, STEPS_PER_VARIABLE * values.shape[1])
    kernels = use_fused_kernels and get_fused_kernels("qp", values, torch.float64)
    if kernels and values.shape[1] <= kernels.MAX_VARIABLES:
        kernels.run_smo(problem, values, residuals, tolerance, max_steps)
    else:
        run_until_converged(_iterate_smo_steps(problem, values, residuals, tolerance, max_steps))

    # Over the variables that can increase, and over those that can decrease.
    max_residual = residuals.masked_fill(values >= problem.upper, -torch.inf).amax(1)
    min_residual = residuals.masked_fill(values <= problem.lower, torch.inf).amin(1)
    if (max_residual - min_residual >= tolerance).any():
        warnings.warn(
            f"The QP solver did not converge in {max_steps} steps. Lower C.", stacklevel=2
        )
    is_free = (values > problem.lower) & (values < problem.upper)
    free_mean = (residuals * compute_mean_weights(is_free, values.dtype)).sum(1)
    bounds = torch.stack([max_residual, min_residual])
    midpoint = bounds.nan_to_num(posinf=torch.nan, neginf=torch.nan).nanmean(0).nan_to_num()
    return QPSolution(values, residuals, torch.where(is_free.any(1), free_mean, midpoint))


def _iterate_smo_steps(
    problem: BoxQP, values: Tensor, residuals: Tensor, tolerance: float, max_steps: int
) -> Iterator[Tensor]:
    """Update the unconverged problems in place, and periodically yield whether any remain."""
    gram, rows, _, lower, upper = problem
    if rows is None:
        rows = torch.arange(values.shape[1], device=gram.device).expand_as(values)
    matrix = torch.arange(len(values), device=gram.device)[:, None] % len(gram)
    diagonal = gram[matrix, rows, rows].double()
    for step in range(max_steps):
        residual_i, i = residuals.masked_fill(values >= upper, -torch.inf).max(1, keepdim=True)
        gaps = (residual_i - residuals).clamp(min=0).masked_fill(values <= lower, 0)
        is_unconverged = gaps.amax(1, keepdim=True) >= tolerance
        if step % STEPS_BETWEEN_CHECKS == 0:
            yield is_unconverged.any()
        row_i = gram[matrix, rows.gather(1, i), rows].double()
        curvature = (diagonal.gather(1, i) + diagonal - 2 * row_i).clamp(min=MIN_CURVATURE)
        j = (gaps**2 / curvature).argmax(1, keepdim=True)
        value_i, upper_i = values.gather(1, i), upper.gather(1, i)
        value_j, lower_j = values.gather(1, j), lower.gather(1, j)
        max_delta = torch.minimum(upper_i - value_i, value_j - lower_j)
        newton_delta = gaps.gather(1, j) / curvature.gather(1, j)
        delta = torch.minimum(newton_delta, max_delta) * is_unconverged
        # A variable that reaches its bound is set to it exactly.
        values.scatter_(1, i, torch.where(delta == upper_i - value_i, upper_i, value_i + delta))
        values.scatter_(1, j, torch.where(delta == value_j - lower_j, lower_j, value_j - delta))
        residuals -= delta * (row_i - gram[matrix, rows.gather(1, j), rows])
