"""The SMO solver for box-constrained quadratic programs."""

import pytest
import torch

from subcat_torch.ops.qp import BoxQP, solve_qp


@pytest.mark.parametrize("seed", range(3))
def test_solve_qp_meets_the_optimality_conditions(backend, seed):
    torch.manual_seed(seed)
    x = torch.randn(3, 14, 4 + 6 * seed).double()
    x[:, 1] = x[:, 0]  # no curvature between these two
    lower, upper, targets = -torch.rand(3, 14), torch.rand(3, 14), torch.randn(3, 14)
    gram, *parts = (p.double().to(backend.device) for p in (x @ x.mT, targets, lower, upper))
    problem = BoxQP(gram, None, *parts)
    values, residuals, multiplier = solve_qp(problem, 1e-3, use_fused_kernels=backend.fused)
    torch.testing.assert_close(residuals, problem.targets - (gram @ values[..., None])[..., 0])
    assert ((problem.lower <= values) & (values <= problem.upper)).all()
    assert values.sum(1).abs().max() < 1e-12
    slack = residuals - multiplier[:, None]
    assert (slack[values < problem.upper] < 1e-3).all()
    assert (slack[values > problem.lower] > -1e-3).all()
