"""The multiclass SVM: one SVM per pair of classes, as in LIBSVM, or one per class.

Its probabilities are the paper's Pm.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.config.classifier import ClassifierSettings, Multiclass
from subcat_torch.evaluation.metrics import compute_average_precisions
from subcat_torch.evaluation.splits import NEVER_HELD_OUT
from subcat_torch.heads.least_squares import LeastSquares, compute_within_class_variance
from subcat_torch.heads.svm import BinarySvms, fit_svms
from subcat_torch.heads.training_kernel import TrainingKernel
from subcat_torch.ops.groups import PADDING, build_member_table
from subcat_torch.ops.linalg import solve_systems

MIN_PAIR_PROBABILITY = 1e-7  # LIBSVM's
BLOCK_ROWS = 1024
MAX_LOGIT = 600  # its exponential is finite


def fit_multiclass(
    training_kernel: TrainingKernel,
    labels: Tensor,
    folds: Tensor,
    settings: ClassifierSettings,
    use_fused_kernels: bool = True,
    extra_labels: NDArray[np.bool_] | None = None,
    validation: NDArray[np.bool_] | None = None,
) -> tuple[float, BinarySvms, list[BinarySvms]]:
    """Select C and fit the multiclass SVM.

    Args:
        training_kernel: The Gram matrices of the N training images.
        labels: (N,) class indices.
        folds: (N,) fold index of each image, negative if it is never held out.
        settings: The classifier's settings.
        use_fused_kernels: Use the QP solver's Numba or Triton kernel.
        extra_labels: (N, classes) mask of the additional classes that apply to each image.
        validation: (N,) mask of the images on which C is selected. By default `folds` are used.

    Returns:
        C, the SVMs on all images, and for each fold the SVMs trained without it.
    """
    gram, label_mask, method = training_kernel.gram, F.one_hot(labels).bool(), settings.multiclass
    class_count = label_mask.shape[1]
    if extra_labels is not None and extra_labels.any():
        settings.check_joint_labels()
        label_mask |= torch.as_tensor(extra_labels, device=gram.device)
    variance = None
    if settings.balanced:
        variance = compute_within_class_variance(gram, labels, class_count)

    def fit_folds(folds: Tensor, penalty: float) -> tuple[BinarySvms, list[BinarySvms]]:
        if method == "least_squares":
            system = LeastSquares(gram, label_mask, penalty, variance, training_kernel.solver)
            fold_svms = [system.build_svms(folds == fold) for fold in range(int(folds.max()) + 1)]
            return system.build_svms(), fold_svms
        rows, signs = None, 2 * label_mask.T.char() - 1
        if method == "one_vs_one":
            rows, signs = build_pair_problems(labels, class_count)
        return fit_svms(gram, rows, signs, folds, penalty, use_fused_kernels, variance)

    selection_folds = folds
    if validation is not None and validation.any():
        selection_folds = torch.as_tensor(
            np.where(validation, 0, NEVER_HELD_OUT), device=gram.device
        )
    is_scored = selection_folds >= 0

    def compute_held_out_scores(penalty: float) -> Tensor:
        scores = gram.new_zeros(label_mask.shape, dtype=torch.float64)
        for fold, svms in enumerate(fit_folds(selection_folds, penalty)[1]):
            for rows in (selection_folds == fold).nonzero()[:, 0].split(BLOCK_ROWS):
                scores[rows] = compute_class_scores(svms, gram[rows].double(), class_count, method)
        return scores[is_scored]

    penalty = _select_penalty(settings.penalties, compute_held_out_scores, label_mask[is_scored])
    return penalty, *fit_folds(folds, penalty)


def _select_penalty(
    candidates: Sequence[float], compute_scores: Callable[[float], Tensor], label_mask: Tensor
) -> float:
    """Return the first candidate with the highest mAP. Accuracy would have too many ties."""
    if len(candidates) == 1 or not len(label_mask):
        return candidates[0]
    relevance = label_mask.cpu().numpy()

    def compute_mean_precision(penalty: float) -> float:
        scores = compute_scores(penalty).cpu().numpy()
        return float(np.nanmean(compute_average_precisions(relevance, scores)))

    return max(candidates, key=compute_mean_precision)


def build_pair_problems(labels: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    """Return `fit_svms`'s rows and signs for each pair of classes a < b, with a as positive."""
    members = build_member_table(labels, class_count)
    first, second = members[torch.triu_indices(class_count, class_count, 1, device=labels.device)]
    signs = torch.cat([(first != PADDING).char(), -(second != PADDING).char()], 1)
    return torch.cat([first, second], 1).clamp(min=0), signs


def compute_class_scores(
    svms: BinarySvms, cross: Tensor, class_count: int, method: Multiclass
) -> Tensor:
    """Convert K(query, training) (T, N) to positive scores (T, classes), proportional to Pm."""
    if method == "least_squares":
        return svms.compute_logits(cross).clamp(-MAX_LOGIT, MAX_LOGIT).exp()
    probabilities = svms.compute_probabilities(cross)
    return probabilities if method == "one_vs_rest" else _couple_pairs(probabilities, class_count)


def normalize_scores(scores: Tensor) -> Tensor:
    """Scale each row of nonnegative `scores` (T, classes) to sum to 1."""
    return F.normalize(scores, p=1, eps=torch.finfo(scores.dtype).tiny)


def _couple_pairs(pair_probabilities: Tensor, class_count: int) -> Tensor:
    """Minimize Σ (r_ba·p_a − r_ab·p_b)² with Σp = 1, where r_ab = P(a | a or b).

    This is the second method of Wu, Lin and Weng, solved exactly.
    """
    clamped = pair_probabilities.clamp(MIN_PAIR_PROBABILITY, 1 - MIN_PAIR_PROBABILITY)
    first, second = torch.triu_indices(class_count, class_count, 1, device=clamped.device)
    r = clamped.new_zeros(clamped.shape[0], class_count, class_count)
    r[:, first, second], r[:, second, first] = clamped, 1 - clamped
    quadratic = torch.diag_embed(r.square().sum(1)) - r * r.mT
    # Adding 11ᵀ changes nothing on Σp = 1, and makes the matrix positive definite.
    solution = solve_systems(quadratic + 1, torch.ones_like(r[..., 0]))
    return normalize_scores(solution.clamp(min=0))
