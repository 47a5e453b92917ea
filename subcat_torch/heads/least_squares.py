"""Least-squares SVMs, one per class: kernel ridge regression of the class indicators.

Minimize Σ (f(xᵢ) − yᵢ)² / rᵢ + ‖f‖², where y is 1 or 0 and r is 1/C. A constant in the kernel
gives the bias. With A = (K + 1 + diag(r))⁻¹ the coefficients are a = Ay.
"""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.heads.svm import BinarySvms
from subcat_torch.ops.groups import gather_gram_blocks
from subcat_torch.ops.linalg import CholeskyRidgeSolver, RidgeSolver, multiply_gram

LOGIT_SLOPE = 10.0
MIN_VARIANCE_RATIO = 0.02  # the variance between classes over that within them
ROUNDING_ERROR = 1e-6  # of a float32 product; it can lower an eigenvalue by √N times as much
BALANCED_RIDGE_PENALTY = 10.0


class LeastSquares:
    """The solved ridge system of a training set.

    Args:
        gram: (N, N) Gram matrix.
        label_mask: (N, classes) mask of the classes that apply to each image.
        penalty: C.
        class_variance: The variance within a class. With it, all classes have equal weight.
        solver: The solver of the linear system.
    """

    def __init__(
        self,
        gram: Tensor,
        label_mask: Tensor,
        penalty: float,
        class_variance: Tensor | None,
        solver: type[RidgeSolver] = CholeskyRidgeSolver,
    ):
        self.targets = targets = label_mask.double()
        sizes = targets.sum(0)
        ridges, shrinkage = torch.full_like(sizes, 1 / penalty), torch.ones_like(sizes)
        if class_variance is not None:
            ridges = ridges * sizes / sizes.mean()
            shrinkage = _compute_shrinkage_factors(gram, targets, class_variance, ridges)
        self.slopes = LOGIT_SLOPE * shrinkage.max() / shrinkage
        self.offsets = -self.slopes * shrinkage / shrinkage.sum()
        diagonal = (targets @ ridges / targets.sum(1)).clamp(min=ROUNDING_ERROR * len(gram) ** 0.5)
        self.solver = solver(gram, diagonal, targets)

    def build_svms(self, is_held_out: Tensor | None = None) -> BinarySvms:
        """Return the SVMs, trained without the images that are marked in `is_held_out` (N,)."""
        solver = self.solver
        coefficients = solver.solution if is_held_out is None else solver.solve_without(is_held_out)
        biases = coefficients.sum(0)
        return BinarySvms(coefficients.T.contiguous(), biases, self.slopes, self.offsets)

    def compute_left_out_logits(self, groups: NDArray[np.int64]) -> Tensor:
        """Return each image's logits (N, classes) from a fit without its entry of `groups` (N,).

        The scores of a group F are y[F] − A[F, F]⁻¹ a[F], which requires `CholeskyRidgeSolver`.
        """
        assert isinstance(self.solver, CholeskyRidgeSolver)
        scores, order = self.targets.clone(), groups.argsort(kind="stable")
        sizes = np.bincount(groups)[groups[order]]
        for size in np.unique(sizes).tolist():
            members = torch.as_tensor(order[sizes == size].reshape(-1, size), device=scores.device)
            blocks = gather_gram_blocks(self.solver.inverse, members)
            scores[members] -= torch.cholesky_solve(
                self.solver.solution[members], torch.linalg.cholesky(blocks)
            )
        return self.slopes * scores + self.offsets


def fit_balanced_ridge(gram: Tensor, labels: NDArray[np.int64]) -> LeastSquares:
    """Fit class-balanced least squares at a fixed C, to a float64 `gram` (N, N)."""
    targets, class_count = torch.as_tensor(labels, device=gram.device), int(labels.max()) + 1
    variance = compute_within_class_variance(gram, targets, class_count)
    return LeastSquares(gram, F.one_hot(targets, class_count), BALANCED_RIDGE_PENALTY, variance)


def compute_within_class_variance(gram: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the pooled, unbiased estimate of E‖x − class mean‖²; 0 if no class has two images."""
    one_hot = F.one_hot(labels, class_count).double()
    explained = (multiply_gram(gram, one_hot) * one_hot).sum(0) / one_hot.sum(0)
    unexplained = gram.diagonal().double().sum() - explained.sum()
    return unexplained.clamp(min=0) / max(1, len(gram) - class_count)


def _compute_shrinkage_factors(
    gram: Tensor, targets: Tensor, class_variance: Tensor, ridges: Tensor
) -> Tensor:
    """Return, for each class, a new member's expected score as a fraction from the bias to 1.

    If the class means have variance b and the images have variance v about them, that is
    nb / (nb + v + r) for a class of n, and the biases are proportional to it. Subtracting the bias
    and dividing by the factor gives rare and frequent classes equal priors.
    """
    sizes = targets.sum(0)
    mean_gram = (targets / sizes).T @ multiply_gram(gram, targets / sizes)
    off_diagonal_mean = (mean_gram.sum() - mean_gram.trace()) / (len(sizes) * (len(sizes) - 1))
    between_variance = (mean_gram.diagonal() - class_variance / sizes).mean() - off_diagonal_mean
    min_variance = MIN_VARIANCE_RATIO * class_variance + ROUNDING_ERROR
    signal = sizes * between_variance.clamp(min=min_variance)
    return signal / (signal + class_variance + ridges)
