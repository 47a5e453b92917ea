"""Sequential minimal optimization with Triton: each program solves one problem."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from subcat_torch.ops import qp
from subcat_torch.ops.cuda.tiling import USE_FMA
from subcat_torch.ops.qp import BoxQP

MAX_VARIABLES = 8192  # a problem must fit in one block's registers
MIN_CURVATURE = tl.constexpr(qp.MIN_CURVATURE)
INFINITY = tl.constexpr(float("inf"))


def run_smo(
    problem: BoxQP, values: Tensor, residuals: Tensor, tolerance: float, max_steps: int
) -> None:
    """Update `values` and `residuals` (B, n) in place, until convergence or `max_steps`."""
    problem_count, variable_count = values.shape
    gram, rows, _, lower, upper = problem
    block = max(32, triton.next_power_of_2(variable_count))
    with torch.cuda.device_of(values):
        smo_kernel[(problem_count,)](
            gram,
            rows,
            lower,
            upper,
            values,
            residuals,
            values.new_full((1,), tolerance),  # a plain argument would be rounded to float32
            max_steps,
            variable_count,
            gram.shape[1],
            len(gram),
            block,
            num_warps=get_warp_count(block),
            **USE_FMA,
        )


def get_warp_count(block: int) -> int:
    """Return the number of warps for a program with `block` lanes."""
    return min(16, max(1, block // 128))


@triton.jit
def _extract_lane(vector: tl.tensor, lane_mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(lane_mask, vector, 0), 0)


@triton.jit(do_not_specialize=["max_steps", "variable_count", "gram_size", "matrix_count"])
def smo_kernel(
    gram: tl.tensor,
    row_table: tl.tensor,
    lower_table: tl.tensor,
    upper_table: tl.tensor,
    value_table: tl.tensor,
    residual_table: tl.tensor,
    tolerance_pointer: tl.tensor,
    max_steps: tl.tensor,
    variable_count: tl.tensor,
    gram_size: tl.tensor,
    matrix_count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Solve the problem whose index is the program id. Each table has one row per problem."""
    problem, t = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    offset, in_bounds = problem * variable_count, t < variable_count
    gram += problem % matrix_count * gram_size * gram_size
    rows = t if row_table is None else tl.load(row_table + offset + t, in_bounds, 0).to(tl.int32)
    lower = tl.load(lower_table + offset + t, in_bounds, 0.0)
    upper = tl.load(upper_table + offset + t, in_bounds, 0.0)
    values = tl.load(value_table + offset + t, in_bounds, 0.0)
    residuals = tl.load(residual_table + offset + t, in_bounds, 0.0)
    diagonal = tl.load(gram + rows.to(tl.int64) * (gram_size + 1), in_bounds, 0.0).to(tl.float64)
    tolerance = tl.load(tolerance_pointer)

    remaining_steps = max_steps
    while remaining_steps > 0:
        residual_i, i = tl.max(
            tl.where(values < upper, residuals, -INFINITY), 0, return_indices=True
        )
        gaps = tl.where(values > lower, tl.maximum(residual_i - residuals, 0.0), 0.0)
        if tl.max(gaps, 0) < tolerance:
            remaining_steps = 0
        else:
            index_i = i.to(tl.int64) if row_table is None else tl.load(row_table + offset + i)
            row_i = tl.load(gram + index_i * gram_size + rows, in_bounds, 0.0).to(tl.float64)
            curvature = tl.load(gram + index_i * (gram_size + 1)) + diagonal - 2 * row_i
            newton_deltas = gaps / tl.maximum(curvature, MIN_CURVATURE)
            j = tl.argmax(gaps * newton_deltas, 0)
            index_j = j.to(tl.int64) if row_table is None else tl.load(row_table + offset + j)
            row_j = tl.load(gram + index_j * gram_size + rows, in_bounds, 0.0)
            slack_i, slack_j = upper - values, values - lower
            delta_j = _extract_lane(tl.minimum(newton_deltas, slack_j), t == j)
            delta = tl.minimum(_extract_lane(slack_i, t == i), delta_j)
            values = tl.where(t == i, tl.where(delta == slack_i, upper, values + delta), values)
            values = tl.where(t == j, tl.where(delta == slack_j, lower, values - delta), values)
            residuals -= delta * (row_i - row_j)
            remaining_steps -= 1
    tl.store(value_table + offset + t, values, in_bounds)
    tl.store(residual_table + offset + t, residuals, in_bounds)
