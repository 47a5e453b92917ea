"""Binary SVMs with probabilities, solved together with their folds over one Gram matrix."""

from collections.abc import Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from subcat_torch.heads.calibration import compute_balancing_weights, fit_sigmoids
from subcat_torch.heads.module import FixedDtypeModule
from subcat_torch.ops.groups import compute_mean_weights
from subcat_torch.ops.qp import BoxQP, solve_qp

TOLERANCE = 1e-3  # LIBSVM's
BLOCK_VARIABLES = 2**21
MIN_PLATT_IMAGES = 16  # in one SVM; a sigmoid fitted to fewer held-out scores is unreliable
FALLBACK_LOGIT = 2.0  # at the mean training score of each sign, if Platt scaling is unreliable
UNINFORMATIVE_LOGIT_FACTOR = 0.01  # times the fallback sigmoid's logits
MAX_MIDPOINT_SHIFT = 0.45  # as a fraction of the gap between the two mean scores


class BinarySvms(FixedDtypeModule):
    """B binary kernel classifiers, each with a sigmoid.

    Args:
        coefficients: (B, n) signed dual coefficients.
        biases: (B,) biases of the decision values.
        slopes: (B,) slopes of the logits on the decision values.
        offsets: (B,) offsets of the logits.
        rows: (B, n) training image of each coefficient, or None if n covers all N images.
    """

    coefficients: Tensor
    biases: Tensor
    slopes: Tensor
    offsets: Tensor
    rows: Tensor | None

    def __init__(
        self,
        coefficients: Tensor,
        biases: Tensor,
        slopes: Tensor,
        offsets: Tensor,
        rows: Tensor | None = None,
    ):
        super().__init__()
        self.register_buffer("coefficients", coefficients)
        self.register_buffer("biases", biases)
        self.register_buffer("slopes", slopes)
        self.register_buffer("offsets", offsets)
        self.register_buffer("rows", rows)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """Rebuild the module from the entries of `state` whose keys start with `prefix`."""
        return cls(
            state[f"{prefix}coefficients"],
            state[f"{prefix}biases"],
            state[f"{prefix}slopes"],
            state[f"{prefix}offsets"],
            state.get(f"{prefix}rows"),
        )

    def forward(self, cross: Tensor) -> Tensor:
        """Convert K(query, training) (T, N) to decision values (T, B)."""
        if self.rows is None:
            return cross @ self.coefficients.T + self.biases
        sums = F.embedding_bag(
            self.rows, cross.T.contiguous(), per_sample_weights=self.coefficients, mode="sum"
        )
        return sums.T + self.biases

    def compute_logits(self, cross: Tensor) -> Tensor:
        """Convert K(query, training) (T, N) to the logits (T, B) of the positive classes."""
        return self.slopes * self(cross) + self.offsets

    def compute_probabilities(self, cross: Tensor) -> Tensor:
        """Convert K(query, training) (T, N) to the probabilities (T, B) of the positive classes."""
        return self.compute_logits(cross).sigmoid()


def fit_svms(
    gram: Tensor,
    rows: Tensor | None,
    signs: Tensor,
    folds: Tensor,
    penalty: float,
    use_fused_kernels: bool,
    class_variance: Tensor | None = None,
) -> tuple[BinarySvms, list[BinarySvms]]:
    """Fit B SVMs, and their sigmoids by cross-validation.

    Args:
        gram: (N, N) Gram matrix.
        rows: (B, n) training images of each SVM, or None for all N.
        signs: (B, n) with 1, −1, or 0 to exclude an image.
        folds: (N,) fold index of each image, negative if it is never held out.
        penalty: C.
        use_fused_kernels: Use the QP solver's Numba or Triton kernel.
        class_variance: The variance within a class. With it, each SVM treats both signs as equally
            likely, whatever their counts.

    Returns:
        The SVMs on all images, and for each fold the SVMs trained without it.
    """
    variant_count = int(folds.max()) + 2
    block_size = max(1, BLOCK_VARIABLES // (variant_count * signs.shape[1]))
    blocks = []
    for start in range(0, len(signs), block_size):
        block = slice(start, start + block_size)
        problems = gram, None if rows is None else rows[block], signs[block], folds
        blocks.append(
            _fit_block(*problems, variant_count, penalty, use_fused_kernels, class_variance)
        )
    coefficients, biases, slopes, offsets = map(torch.cat, zip(*blocks, strict=True))
    *fold_svms, svms = (
        BinarySvms(
            coefficients[:, v].contiguous(), biases[:, v].contiguous(), slopes, offsets, rows
        )
        for v in range(variant_count)
    )
    return svms, fold_svms


def _fit_block(
    gram: Tensor,
    rows: Tensor | None,
    signs: Tensor,
    folds: Tensor,
    variant_count: int,
    penalty: float,
    use_fused_kernels: bool,
    class_variance: Tensor | None,
) -> tuple[Tensor, ...]:
    """Variant v holds out fold v, and the last holds out nothing. Shapes are (B, variant, n)."""
    row_folds = folds.expand_as(signs) if rows is None else folds[rows]
    is_held_out = row_folds[:, None] == torch.arange(variant_count, device=gram.device)[:, None]
    targets = signs[:, None].double().expand_as(is_held_out)
    bounds = (penalty * targets).masked_fill(is_held_out, 0)
    if class_variance is not None:
        bounds = bounds * compute_balancing_weights(bounds.sign(), bounds.dtype)
    problem = BoxQP(
        gram[None],
        None if rows is None else rows.repeat_interleave(variant_count, 0),
        *(field.flatten(0, 1) for field in (targets, bounds.clamp(max=0), bounds.clamp(min=0))),
    )
    solution = solve_qp(problem, TOLERANCE, use_fused_kernels=use_fused_kernels)
    biases, coefficients = solution.multiplier.view(-1, variant_count), solution.values
    coefficients = coefficients.view(is_held_out.shape)
    # The solver also updates the residuals of held-out images, which give their scores.
    scores = targets - solution.residuals.view(is_held_out.shape) + biases[..., None]

    train_scores = scores[:, -1]
    held_out_scores = torch.where(row_folds >= 0, (scores * is_held_out).sum(1), train_scores)
    slopes, offsets = fit_sigmoids(held_out_scores, signs, balanced=class_variance is not None)
    # Platt's slope can be negative. With few images that is noise. With many, the SVM is
    # uninformative, and its probability should stay close to the prior.
    fallback = _compute_fallback_sigmoids(train_scores, signs, coefficients[:, -1], class_variance)
    uninformative = UNINFORMATIVE_LOGIT_FACTOR * fallback
    if class_variance is None:
        uninformative[1] += ((signs > 0).sum(1) / (signs < 0).sum(1)).log()
    platt = torch.stack([slopes, offsets]).where(slopes > 0, uninformative)
    return coefficients, biases, *platt.where(_has_sufficient_folds(bounds, is_held_out), fallback)


def _has_sufficient_folds(bounds: Tensor, is_held_out: Tensor) -> Tensor:
    """Return whether both signs are in every fold's training set, and held out in some fold."""
    has_sign = torch.stack([bounds > 0, bounds < 0])
    is_always_trained = has_sign.any(3).all(2)
    is_ever_held_out = (has_sign[:, :, -1] & is_held_out.any(1)).any(2)
    image_counts = has_sign[:, :, -1].sum((0, 2))
    return (is_always_trained & is_ever_held_out).all(0) & (image_counts >= MIN_PLATT_IMAGES)


def _compute_fallback_sigmoids(
    train_scores: Tensor, signs: Tensor, coefficients: Tensor, class_variance: Tensor | None
) -> Tensor:
    """Return slopes and offsets (2, B) that map the signs' mean scores to ±FALLBACK_LOGIT.

    A training image's score includes its product with itself, which exceeds its product with
    another image of its class by about `class_variance`. That inflates the mean score of n images
    by class_variance·Σ|α|/n. The mean of the smaller set is corrected by its excess inflation.
    """
    averages = [compute_mean_weights(signs == sign, train_scores.dtype) for sign in (1, -1)]
    high, low = ((train_scores * average).sum(1) for average in averages)
    gap, midpoint = (high - low).clamp(min=TOLERANCE), (high + low) / 2
    if class_variance is not None:
        inflations = [class_variance * (coefficients * average).sum(1) for average in averages]
        max_shift = MAX_MIDPOINT_SHIFT * gap
        shift = ((inflations[0] + inflations[1]) / 2).clamp(-max_shift, max_shift)
        gap, midpoint = gap - 2 * shift.abs(), midpoint - shift
    slopes = 2 * FALLBACK_LOGIT / gap
    return torch.stack([slopes, -slopes * midpoint])
