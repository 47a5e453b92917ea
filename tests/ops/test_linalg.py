"""Batched linear systems and the ridge solvers."""

import numpy as np
import pytest
import torch
from head_helpers import generate_clustered_vectors

from subcat_torch.heads.kernels import Kernel
from subcat_torch.ops import linalg
from subcat_torch.ops.linalg import CholeskyRidgeSolver, ConjugateGradientRidgeSolver, solve_systems


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_conjugate_gradients_match_cholesky(monkeypatch, device, kernel):
    monkeypatch.setattr(linalg, "PRECONDITIONER_RANK", 30)
    monkeypatch.setattr(linalg, "BLOCK_ROWS", 64)
    x, y, _, _ = generate_clustered_vectors([120, 1, 90])
    x[:20] = x[20:40]  # copies make the preconditioner's block singular
    gram = Kernel(kernel, torch.tensor(x, device=device)).fit()
    ridges = torch.tensor(np.array([0.2, 0.002, 0.1])[y], device=device)
    label_mask = torch.tensor(np.eye(3)[y], device=device)
    exact, iterative = (
        CholeskyRidgeSolver(gram, ridges, label_mask),
        ConjugateGradientRidgeSolver(gram.float(), ridges, label_mask),
    )
    is_held_out = torch.arange(len(y), device=device) % 4 == 0  # includes all of the rare class
    solutions = (
        (exact.solution, iterative.solution),
        (exact.solve_without(is_held_out), iterative.solve_without(is_held_out)),
    )
    for actual, expected in solutions:
        torch.testing.assert_close((gram + 1) @ actual, (gram + 1) @ expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize("size", [4, linalg.MAX_BATCHED_LU_SIZE + 30])
def test_solve_systems_solves_eagerly_and_compiled(size):
    generator = torch.Generator().manual_seed(0)
    matrices, targets = torch.randn(3, size, size + 1, generator=generator).double().split(size, 2)
    compiled = torch.compile(solve_systems, fullgraph=True, backend="aot_eager")
    for solve in solve_systems, compiled:
        torch.testing.assert_close(matrices @ solve(matrices, targets[..., 0])[..., None], targets)
