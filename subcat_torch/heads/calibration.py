"""What is fitted to held-out scores: Platt's sigmoids, the sharpness and the fusion weight.

The scores of Eq. 7 can be negative and have no fixed sum. They become probabilities by
p = softmax(sharpness · asinh(score / ASINH_SCALE)). That map is increasing, so the most probable
class has the highest score. Above ASINH_SCALE it is close to p ∝ score^sharpness.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.ops.device import run_until_converged
from subcat_torch.ops.groups import compute_mean_weights

MAX_NEWTON_STEPS = 300  # including rejected ones
GRADIENT_TOLERANCE = 1e-5
HESSIAN_DAMPING = 1e-12
MIN_STEP_LENGTH = 1e-10
SUFFICIENT_DECREASE = 1e-4

BLOCK_VALUES = 2**20
ASINH_SCALE = 0.05
PRIOR_SHARPNESS = 1.5
PRIOR_LOG_SCALE = 0.3
PRIOR_DEGREES_OF_FREEDOM = 4  # with Student's tails, a few confident errors lower the sharpness
SHARPNESS_GRID = (-12, 4, 321)  # start, end and count, in units of PRIOR_LOG_SCALE
# The null hypothesis is that the scores are independent of the labels. Its prior exceeds 1/2
# because folds share training images, so their likelihood overstates the evidence against it.
NULL_PRIOR = 2 / 3
NULL_SHARPNESS = 0.01  # above 0, to keep the order of the scores


def compute_balancing_weights(signs: Tensor, dtype: torch.dtype) -> Tensor:
    """Return sample weights that give both signs the same total, and 0 where `signs` is 0.

    The nonzero weights average 1 along the last dimension.
    """
    positive, negative = (compute_mean_weights(signs == sign, dtype) for sign in (1, -1))
    return (positive + negative) * (signs != 0).sum(-1, keepdim=True) / 2


def fit_sigmoids(scores: Tensor, signs: Tensor, balanced: bool = False) -> tuple[Tensor, Tensor]:
    """Minimize the cross-entropy of σ(slope·score + offset), for B SVMs at once.

    The targets are Platt's, (n₊ + 1)/(n₊ + 2) and 1/(n₋ + 2), and the method is Newton's with
    backtracking, as in LIBSVM.

    Args:
        scores: (B, n) decision values.
        signs: (B, n) with 1, −1, or 0 to exclude an entry.
        balanced: Give both signs the same total weight, and use the harmonic mean of n₊ and n₋ in
            both targets.

    Returns:
        The slopes (B,) and the offsets (B,).
    """
    included = (signs != 0).to(scores.dtype)
    positives, negatives = ((signs == s).sum(1, keepdim=True).to(scores.dtype) for s in (1, -1))
    weights = included
    if balanced:
        weights = compute_balancing_weights(signs, scores.dtype)
        positives = negatives = 2 / (1 / positives + 1 / negatives)
    targets = torch.where(signs > 0, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    inputs = torch.stack([scores * included, included], 1)  # (B, 2, n)

    prior = ((positives + 1) / (negatives + 1)).log()
    parameters = torch.stack([torch.zeros_like(prior), prior], 1)  # (B, 2, 1)
    run_until_converged(_iterate_newton_steps(parameters, inputs, targets, weights))
    return parameters[:, 0, 0], parameters[:, 1, 0]


def _iterate_newton_steps(
    parameters: Tensor, inputs: Tensor, targets: Tensor, weights: Tensor
) -> Iterator[Tensor]:
    """Update the unconverged rows of `parameters` in place, and yield whether any remain."""

    def compute_loss(logits: Tensor) -> Tensor:
        return ((F.softplus(logits, threshold=40) - targets * logits) * weights).sum(1)

    logits = (parameters.mT @ inputs)[:, 0]
    loss, length = compute_loss(logits), torch.ones_like(logits[:, 0])
    damping = HESSIAN_DAMPING * torch.eye(2, dtype=inputs.dtype, device=inputs.device)
    for _ in range(MAX_NEWTON_STEPS):
        predicted = logits.sigmoid()
        gradient = (inputs * ((predicted - targets) * weights)[:, None]).sum(2, keepdim=True)
        is_active = (gradient.abs().amax((1, 2)) >= GRADIENT_TOLERANCE) & (length > MIN_STEP_LENGTH)
        yield is_active.any()
        curvature = (weights * predicted * (1 - predicted))[:, None]
        hessian = (inputs * curvature) @ inputs.mT + damping
        step = -length[:, None, None] * torch.linalg.solve_ex(hessian, gradient).result
        new_logits = ((parameters + step).mT @ inputs)[:, 0]
        new_loss = compute_loss(new_logits)
        max_loss = loss + SUFFICIENT_DECREASE * (gradient * step).sum((1, 2))
        is_accepted = is_active & (new_loss < max_loss)
        parameters += step.where(is_accepted[:, None, None], 0)
        logits = new_logits.where(is_accepted[:, None], logits)
        loss = new_loss.where(is_accepted, loss)
        length = (length / 2).where(~is_accepted, 1)


def compute_probabilities(scores: Tensor, sharpness: Tensor) -> Tensor:
    """Convert `scores` (T, classes) to probabilities of the same shape."""
    return _compute_logits(scores, sharpness).softmax(1)


def fit_sharpness(scores: Tensor, labels: Tensor, sample_weights: Tensor) -> Tensor:
    """Return the sharpness closest to the posterior predictive distribution, in KL divergence.

    The posterior's mode would ignore the uncertainty of a small sample.

    Args:
        scores: (n, classes) held-out scores. With n = 0 the result is PRIOR_SHARPNESS.
        labels: (n,) class indices.
        sample_weights: (n,) weights that sum to 1 for each independent sample.
    """
    if not len(scores):
        return scores.new_full((), PRIOR_SHARPNESS)
    candidates, log_prior = _build_prior(scores)
    logits = _compute_logits(scores, 1)
    blocks = candidates.split(max(1, BLOCK_VALUES // scores.numel()))
    log_partitions = torch.cat(
        [(block[:, None, None] * logits).logsumexp(2) @ sample_weights for block in blocks]
    )
    label_logit = logits.gather(1, labels[:, None])[:, 0] @ sample_weights
    posterior = (candidates * label_logit - log_partitions + log_prior).softmax(0)
    # The log partition's derivative is the expected logit, which the KL projection preserves.
    slopes = log_partitions.diff() / candidates.diff()
    expected_logits = (torch.cat([slopes[:1], slopes]) + torch.cat([slopes, slopes[-1:]])) / 2
    divergences = log_partitions - candidates * (posterior @ expected_logits)
    return candidates.take(divergences.argmin())


def _build_prior(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending candidates for the sharpness, and their log prior probabilities."""
    grid = torch.linspace(*SHARPNESS_GRID, dtype=scores.dtype, device=scores.device)
    candidates = (math.log(PRIOR_SHARPNESS) + PRIOR_LOG_SCALE * grid).exp()
    log_density = -(PRIOR_DEGREES_OF_FREEDOM + 1) / 2 * (grid**2 / PRIOR_DEGREES_OF_FREEDOM).log1p()
    log_prior = log_density.log_softmax(0) + math.log(1 - NULL_PRIOR)
    return (
        torch.cat([scores.new_full((1,), NULL_SHARPNESS), candidates]),
        torch.cat([scores.new_full((1,), math.log(NULL_PRIOR)), log_prior]),
    )


def _compute_logits(scores: Tensor, sharpness: Tensor | float) -> Tensor:
    return sharpness * (scores / ASINH_SCALE).asinh()


def select_fusion_weight(
    candidates: Sequence[float],
    multiclass_scores: Tensor,
    subcategory_terms: Tensor,
    labels: NDArray[np.int64],
    groups: NDArray[np.int64],
    balanced: bool,
) -> float:
    """Return the candidate whose accuracy gain over the first, less its standard error, is highest.

    Args:
        candidates: Weights of Eq. 7's subcategory term. The earliest wins a tie, or if n = 0.
        multiclass_scores: (n, classes) held-out probabilities of the multiclass SVM.
        subcategory_terms: (n, classes) held-out terms at a weight of 1.
        labels: (n,) class indices.
        groups: (n,) group indices. Each group is one independent sample.
        balanced: Use the mean of the classes' accuracies.
    """
    if len(candidates) == 1 or not len(labels):
        return candidates[0]
    predictions = [(multiclass_scores + w * subcategory_terms).argmax(1) for w in candidates]
    correct = (torch.stack(predictions).cpu().numpy() == labels).astype(float)
    gains = (correct - correct[0]) / (np.bincount(labels)[labels] if balanced else 1)
    group_gains = np.stack([np.bincount(groups, row) for row in gains])
    # The standard error under the hypothesis of no gain, as in McNemar's test.
    lower_bounds = group_gains.sum(1) - np.linalg.norm(group_gains, axis=1)
    return candidates[int(lower_bounds.round(12).argmax())]
