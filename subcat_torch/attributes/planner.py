"""Sequential annotation (Cimpoi et al., section 2.1): ask only about the most probable words.

Each of N images has one key word, known in advance, among Q words. The functions take these NumPy
arrays:

    keys      (N,)    int64, the index of each image's key word
    present   (N, Q)  bool, the words that apply to each image, including its key
    presence  (N, Q)  float64, a classifier's probability of each word, or NaN if it has none

An image's *extra words* are those that apply to it other than its key. Questions find them.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FOLD_COUNT = 12
SMOOTHING = 1.0  # the weight of a word's overall frequency, in images


class RecallResult(NamedTuple):
    """The cross-validated recall of one planning method."""

    curve: NDArray[np.float64]  # (Q,): recall by the number of questions, from 0
    recalled_counts: NDArray[np.int64]  # (Q,): each word's occurrences found within the budget
    complete_fraction: float  # of the images, those with all extra words found within the budget


@dataclass(frozen=True)
class PlanEvaluation:
    """The result of `evaluate_plan`."""

    budget: int  # questions per image, at most Q − 1
    fold_count: int
    test_count: int  # the images on which recall was measured
    occurrence_counts: NDArray[np.int64]  # (Q,): as an extra word of those images
    # By the key alone, then with the classifier if it could be tested. Empty without extra words.
    recalls: list[RecallResult]


def compute_joint_probability(present: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return p(q, q′), (Q, Q): the fraction of the images that have both words."""
    indicators = present.astype(np.float64)
    return indicators.T @ indicators / len(present)


def get_extra_word_mask(present: NDArray[np.bool_], keys: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return `present` without the keys, (N, Q)."""
    return present & (keys[:, None] != np.arange(present.shape[1]))


def compute_conditional_probability(
    present: NDArray[np.bool_], keys: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return p(q′|q), (Q, Q), with a row for each key q. The diagonal is 0.

        p(q′|q) = (n(q, q′) + SMOOTHING · f(q′)) / (n(q) + SMOOTHING)

    n counts the images with key q, and f is the word's frequency under the other keys. Smoothing
    orders the words that never occur with q, and keeps estimates below 1 and above 0, so that a
    classifier can change their order.
    """
    word_count, extra_mask = present.shape[1], get_extra_word_mask(present, keys)
    key_counts = np.bincount(keys, minlength=word_count)
    pair_counts = np.zeros((word_count, word_count))
    np.add.at(pair_counts, keys, extra_mask)
    frequency = (extra_mask.sum(0) + 0.5) / (len(keys) - key_counts + 1)
    conditional = (pair_counts + SMOOTHING * frequency) / (key_counts[:, None] + SMOOTHING)
    np.fill_diagonal(conditional, 0)
    return conditional


def compute_posterior_odds(
    key_probabilities: NDArray[np.float64], presence: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Combine each image's row of p(q′|q), (N, Q), with a classifier's calibrated σ(c).

        p(q′|image, q) ∝ σ(c) · p(q′|q) / (1 − p(q′|q)) · (1 − p₀) / p₀,   p₀ = 1 / Q

    Where `presence` is NaN, σ(c) = p₀. Returns (N, Q).
    """
    prior = 1 / key_probabilities.shape[1]
    presence = np.nan_to_num(presence, nan=prior)
    return presence * key_probabilities / (1 - key_probabilities) * (1 - prior) / prior


def order_questions(
    conditional: NDArray[np.float64],
    keys: NDArray[np.int64],
    presence: NDArray[np.float64] | None = None,
) -> NDArray[np.int64]:
    """Return the indices of all words but each image's key, most probable first, (N, Q − 1).

    Args:
        conditional: (Q, Q), from `compute_conditional_probability`.
        keys: (N,).
        presence: (N, Q), or None to order by the key alone.
    """
    key_probabilities = scores = conditional[keys]
    if presence is not None:
        scores = compute_posterior_odds(key_probabilities, presence)
    return np.lexsort((-key_probabilities, -scores))[:, :-1]  # only the key is 0 in both


def cross_validate_ranks(
    present: NDArray[np.bool_],
    keys: NDArray[np.int64],
    presence: NDArray[np.float64] | None = None,
    fold_count: int = FOLD_COUNT,
) -> NDArray[np.int64]:
    """Return each word's rank among an image's questions, (N, Q): from 1, and 0 for the key.

    An image's questions are planned from the other folds. Each key's images are assigned to folds
    round-robin, so with twelve images per key a fold has one of each, as in the paper.
    """
    folds = np.empty_like(keys)
    folds[keys.argsort(kind="stable")] = np.arange(len(keys)) % fold_count
    ranks = np.zeros(present.shape, np.int64)
    for fold in np.unique(folds):
        is_test = folds == fold
        conditional = compute_conditional_probability(present[~is_test], keys[~is_test])
        test_presence = None if presence is None else presence[is_test]
        order = order_questions(conditional, keys[is_test], test_presence)
        ranks[np.flatnonzero(is_test)[:, None], order] = np.arange(1, present.shape[1])
    return ranks


def compute_recall(
    ranks: NDArray[np.int64], extra_mask: NDArray[np.bool_], budget: int
) -> RecallResult:
    """Measure how many extra words the questions find.

    Args:
        ranks: (N, Q), from `cross_validate_ranks`.
        extra_mask: (N, Q), from `get_extra_word_mask`, with at least one True.
        budget: The number of questions per image.
    """
    counts_by_rank = np.bincount(ranks[extra_mask], minlength=ranks.shape[1])
    return RecallResult(
        curve=counts_by_rank.cumsum() / extra_mask.sum(),
        recalled_counts=(extra_mask & (ranks <= budget)).sum(0),
        complete_fraction=float(1 - (extra_mask & (ranks > budget)).any(1).mean()),
    )


def evaluate_plan(
    present: NDArray[np.bool_],
    keys: NDArray[np.int64],
    budget: int,
    presence: NDArray[np.float64] | None = None,
) -> PlanEvaluation:
    """Cross-validate the plan on exhaustively annotated images.

    With `presence`, both methods are tested on the images that have a prediction, so that they
    are comparable. If none of those has an extra word, `presence` is ignored.

    Args:
        present: (N, Q).
        keys: (N,).
        budget: The number of questions per image.
        presence: (N, Q), NaN in the rows of images that must not test the classifier.
    """
    extra_mask, budget = get_extra_word_mask(present, keys), min(budget, present.shape[1] - 1)
    is_test = np.ones(len(keys), bool)
    methods: list[NDArray[np.float64] | None] = [None]
    if presence is not None:
        has_prediction = np.asarray(~np.isnan(presence).all(1))
        if extra_mask[has_prediction].any():
            is_test, methods = has_prediction, [None, presence]
    extra_mask = extra_mask[is_test]
    recalls = [
        compute_recall(cross_validate_ranks(present, keys, method)[is_test], extra_mask, budget)
        for method in (methods if extra_mask.any() else ())
    ]
    fold_count = min(FOLD_COUNT, len(keys))
    return PlanEvaluation(budget, fold_count, len(extra_mask), extra_mask.sum(0), recalls)
