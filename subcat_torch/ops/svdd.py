"""Support vector data description: the center of the smallest ball around most of a group."""

from typing import Any, Literal

import torch
from torch import Tensor

from subcat_torch.ops.groups import center_gram_blocks, compute_mean_weights
from subcat_torch.ops.qp import BoxQP, solve_qp

SvddSolver = Literal["batched", "cvxpylayers"]

# Relative to the squared norms. Scaling up a tighter group would only magnify rounding error.
MIN_SQUARED_RADIUS = 1e-6
TOLERANCE = 1e-7  # this and the jitter are relative to the squared radius
CHOLESKY_JITTER = 1e-7


def centre_weights(
    blocks: Tensor, valid: Tensor, penalty: float, solver: SvddSolver, fused: bool = True
) -> Tensor:
    """Minimize aᵀKa − diag(K)·a with 0 ≤ a ≤ C and Σa = 1. The center is Σ aᵢxᵢ.

    Args:
        blocks: Each group's Gram matrix K, float64 of shape (G, m, m).
        valid: (G, m) mask of the members, as opposed to padding.
        penalty: C. For a group of n, a value below 1/n is infeasible and is raised to 1/n, which
            gives the mean.
        solver: "batched", or "cvxpylayers", which is differentiable with respect to `blocks`.
        fused: Let the batched solver use its Numba or Triton kernel.

    Returns:
        The weights a, of shape (G, m), with 0 on padding.
    """
    # The solution is invariant to translation and scaling, which make the tolerances relative.
    centered = center_gram_blocks(blocks, valid)
    radius, norm = (b.diagonal(dim1=1, dim2=2).amax(1).detach() for b in (centered, blocks))
    scale = torch.maximum(radius, MIN_SQUARED_RADIUS * norm).clamp(min=1e-30)
    centered = centered / scale[:, None, None]
    uniform = compute_mean_weights(valid, blocks.dtype)
    upper = uniform.clamp(min=min(penalty, 1)) * valid
    norms = centered.diagonal(dim1=1, dim2=2)
    if solver == "cvxpylayers":
        jitter = CHOLESKY_JITTER * torch.eye(valid.shape[1], device=valid.device)
        factor = torch.linalg.cholesky(centered + jitter).mT
        (weights,) = _build_cvxpy_layer(valid.shape[1])(factor.cpu(), norms.cpu(), upper.cpu())
        return weights.to(blocks.device) * valid
    problem = BoxQP(centered.detach(), None, norms.detach() / 2, torch.zeros_like(upper), upper)
    return solve_qp(problem, TOLERANCE, uniform, fused).values


def _build_cvxpy_layer(size: int) -> Any:
    """Not cached, because a layer's last digits depend on the problems it has solved before."""
    import cvxpy as cp  # takes seconds
    from cvxpylayers.torch import CvxpyLayer

    weights = cp.Variable(size)
    factor, norms, upper = cp.Parameter((size, size)), cp.Parameter(size), cp.Parameter(size)
    objective = cp.Minimize(cp.sum_squares(factor @ weights) - norms @ weights)
    problem = cp.Problem(objective, [weights >= 0, weights <= upper, cp.sum(weights) == 1])
    return CvxpyLayer(problem, [factor, norms, upper], [weights])
