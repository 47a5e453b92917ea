"""Linear systems: batches of small ones, and the ridge system (K + 1 + diag(r)) a = y."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from subcat_torch.ops.device import run_until_converged
from subcat_torch.ops.onednn import linear
from subcat_torch.utils.threads import parallel_map

# From about 150 unknowns MKL threads each LU factorization. Inside torch's loop over a batch,
# that returns wrong pivots or hangs once torch.set_num_threads has been called.
MAX_BATCHED_LU_SIZE = 128
PRECONDITIONER_RANK = 2048
PRECONDITIONER_JITTER = 1e-4  # well above the rounding error of that many float32 columns
RESIDUAL_TOLERANCE = 1e-3  # relative to the norm of y
MAX_STEPS = 400
BLOCK_ROWS = 1024


def solve_systems(matrices: Tensor, targets: Tensor) -> Tensor:
    """Solve Ax = b for a batch, without synchronizing with a GPU.

    Args:
        matrices: A, of shape (B, n, n).
        targets: b, of shape (B, n).

    Returns:
        x, of shape (B, n).
    """
    if matrices.is_cpu and matrices.shape[-1] > MAX_BATCHED_LU_SIZE:
        if torch.compiler.is_compiling():  # a loop would fix the batch size
            q, r = torch.linalg.qr(matrices)
            return torch.linalg.solve_triangular(r, q.mT @ targets[..., None], upper=True)[..., 0]
        if len(matrices) > 1:
            return torch.cat(list(map(solve_systems, matrices.split(1), targets.split(1))))
    return torch.linalg.solve_ex(matrices, targets[..., None])[0][..., 0]


def multiply_gram(gram: Tensor, columns: Tensor) -> Tensor:
    """Return `gram @ columns` as float64, without converting a float32 `gram`."""
    with torch.autocast(gram.device.type, enabled=False):
        if gram.dtype == torch.float64 or not gram.is_cpu:
            return (gram @ columns.to(gram.dtype)).double()
        weight = columns.T.float().contiguous()
        blocks = parallel_map(lambda rows: linear(rows, weight), gram.split(BLOCK_ROWS))
        return torch.cat(list(blocks)).double()


class RidgeSolver(ABC):
    """Solves (K + 1 + diag(r)) a = y, on all rows and without held-out rows.

    Args:
        gram: K, of shape (N, N).
        ridges: r, of shape (N,).
        targets: y, of shape (N, columns).

    Attributes:
        solution: a on all rows, of shape (N, columns).
    """

    solution: Tensor

    @abstractmethod
    def __init__(self, gram: Tensor, ridges: Tensor, targets: Tensor): ...

    @abstractmethod
    def solve_without(self, is_held_out: Tensor) -> Tensor:
        """Return a without the rows marked in `is_held_out` (N,), at which it is 0."""


class CholeskyRidgeSolver(RidgeSolver):
    """Inverts the system, for a float64 K.

    With the inverse A, the solution without the rows F is a − A[:, F] A[F, F]⁻¹ a[F].
    """

    def __init__(self, gram: Tensor, ridges: Tensor, targets: Tensor):
        system = gram + 1
        system.diagonal().add_(ridges)
        # The transpose has LAPACK's layout, so both steps work in place.
        torch.cholesky_inverse(torch.linalg.cholesky(system.T, out=system.T), out=system.T)
        self.inverse = system
        self.solution = self.inverse @ targets

    def solve_without(self, is_held_out: Tensor) -> Tensor:
        """Downdate `solution` by the rows marked in `is_held_out` (N,)."""
        columns = self.inverse[is_held_out].T
        correction = columns @ torch.linalg.solve(columns[is_held_out], self.solution[is_held_out])
        return (self.solution - correction).masked_fill(is_held_out[:, None], 0)


class ConjugateGradientRidgeSolver(RidgeSolver):
    """Preconditioned conjugate gradients, for a K that is too large to factorize or to copy.

    The preconditioner is ΦᵀΦ + D. The Nyström factor Φ comes from random columns of K + 1, and
    the diagonal matrix D makes the preconditioner's diagonal equal to the system's.
    """

    def __init__(self, gram: Tensor, ridges: Tensor, targets: Tensor):
        self.gram, self.ridges, self.targets = gram, ridges[:, None], targets
        order = torch.randperm(len(gram), generator=torch.Generator().manual_seed(0), device="cpu")
        sampled = order[:PRECONDITIONER_RANK].to(gram.device)
        columns = gram[sampled].double().add_(1)
        sampled_block = columns[:, sampled]
        sampled_block.diagonal().add_(PRECONDITIONER_JITTER)
        self.factor = torch.linalg.solve_triangular(
            torch.linalg.cholesky(sampled_block), columns, upper=False
        )
        remainder = gram.diagonal() + 1 - torch.linalg.vector_norm(self.factor, dim=0).square()
        self.inverse_diagonal = 1 / (remainder.clamp(min=0) + ridges)[:, None]
        self.capacitance = self._sum_outer_products(torch.ones_like(ridges, dtype=torch.bool))
        self.capacitance.diagonal().add_(1)
        self.solution = self.solve_without(torch.zeros_like(ridges, dtype=torch.bool))

    def solve_without(self, is_held_out: Tensor) -> Tensor:
        """Iterate from 0 on the rows that are not marked in `is_held_out` (N,)."""
        solution = torch.zeros_like(self.targets)
        if not run_until_converged(self._iterate_steps(solution, is_held_out)):
            warnings.warn(
                f"The least-squares solver did not converge in {MAX_STEPS} steps. Lower C.",
                stacklevel=2,
            )
        return solution

    def _iterate_steps(self, solution: Tensor, is_held_out: Tensor) -> Iterator[Tensor]:
        """Update the unconverged columns of `solution` in place, and yield whether any remain."""
        is_active = ~is_held_out[:, None]
        inverse_diagonal = self.inverse_diagonal * is_active
        lower = torch.linalg.cholesky(self.capacitance - self._sum_outer_products(is_held_out))

        def apply_preconditioner(residual: Tensor) -> Tensor:  # by the Woodbury identity
            projected = self.factor @ (inverse_diagonal * residual)
            projected = torch.linalg.solve_triangular(lower, projected, upper=False)
            projected = torch.linalg.solve_triangular(lower.T, projected, upper=True)
            return inverse_diagonal * (residual - self.factor.T @ projected)

        residual = self.targets * is_active
        tolerance = RESIDUAL_TOLERANCE * residual.norm(dim=0)
        direction = apply_preconditioner(residual)
        rho = (residual * direction).sum(0)
        for _ in range(MAX_STEPS):
            is_unconverged = residual.norm(dim=0) > tolerance
            yield is_unconverged.any()
            product = multiply_gram(self.gram, direction) + direction.sum(0)
            product = product + self.ridges * direction
            step = (rho / (direction * product).sum(0)).where(is_unconverged, 0)
            solution += step * direction
            residual -= step * product * is_active
            preconditioned = apply_preconditioner(residual)
            previous_rho, rho = rho, (residual * preconditioned).sum(0)
            direction = preconditioned + (rho / previous_rho).where(is_unconverged, 0) * direction

    def _sum_outer_products(self, row_mask: Tensor) -> Tensor:
        """Return Φ D⁻¹ Φᵀ over the rows of K that are marked in `row_mask`."""
        total = self.factor.new_zeros(len(self.factor), len(self.factor))
        for rows in row_mask.nonzero()[:, 0].split(4 * BLOCK_ROWS):
            scaled = self.factor[:, rows] * self.inverse_diagonal[rows].T.sqrt()
            total.addmm_(scaled, scaled.T)
        return total
