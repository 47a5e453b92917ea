"""Classification and calibration metrics.

They equal scikit-learn's, whose import would add a second to every command.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Z_95 = 1.959964
CALIBRATION_BIN_COUNT = 15
NO_SCORE_MESSAGE = (
    "No honest score is possible: fewer than two classes have a second image or specimen to"
    " test on."
)


def compute_mean_class_accuracy(labels: NDArray, predicted: NDArray) -> float:
    """Return the mean recall of the classes that occur in `labels`, in percent."""
    return 100 * float(np.mean(compute_class_recalls(labels, predicted)))


def compute_class_recalls(labels: NDArray, predicted: NDArray) -> NDArray[np.float64]:
    """Return the recall of each class in `np.unique(labels)`, as a fraction."""
    class_indices = np.unique(labels, return_inverse=True)[1]
    return np.bincount(class_indices, labels == predicted) / np.bincount(class_indices)


def compute_average_precision(is_relevant: NDArray[np.bool_], scores: NDArray) -> float:
    """Return the mean precision at the relevant items, as a fraction. Ties get the worst rank."""
    all_sorted, relevant_sorted = np.sort(-scores), np.sort(-scores[is_relevant])
    ranks = np.searchsorted(all_sorted, relevant_sorted, side="right")
    return float(np.mean(np.searchsorted(relevant_sorted, relevant_sorted, side="right") / ranks))


def compute_average_precisions(
    relevance: NDArray[np.bool_], scores: NDArray
) -> NDArray[np.float64]:
    """Compute each class's average precision, without interpolation.

    Args:
        relevance: Whether each class applies to each image, of shape (N, C).
        scores: Ranking scores, of shape (N, C).

    Returns:
        Percentages, of shape (C,). NaN for a class that applies to no image.
    """
    precisions = np.full(relevance.shape[1], np.nan)
    for column in np.flatnonzero(relevance.any(0)):
        precisions[column] = compute_average_precision(relevance[:, column], scores[:, column])
    return 100 * precisions


def compute_confusion_matrix(
    labels: NDArray[np.integer], predicted: NDArray[np.integer], class_count: int
) -> NDArray[np.int64]:
    """Return counts of shape (class_count, class_count), with labels in rows. N may be 0."""
    counts = np.zeros((class_count, class_count), np.int64)
    np.add.at(counts, (labels, predicted), 1)
    return counts


class CalibrationBin(NamedTuple):
    """The predictions whose confidence lies in one interval. Both means are fractions."""

    prediction_count: int
    mean_confidence: float
    accuracy: float


def compute_calibration_bins(
    confidences: NDArray, is_correct: NDArray[np.bool_], bin_count: int
) -> list[CalibrationBin]:
    """Group predictions into `bin_count` equal intervals of confidence.

    scikit-learn's `calibration_curve` returns no counts, and closes its intervals on the right.

    Args:
        confidences: Probability of each predicted class, of shape (N,).
        is_correct: Whether each prediction is correct, of shape (N,).
        bin_count: Number of intervals in [0, 1].

    Returns:
        The non-empty bins, in ascending order.
    """
    bin_indices = (confidences * bin_count).astype(int).clip(max=bin_count - 1)
    masks = (bin_indices == index for index in np.unique(bin_indices))
    return [
        CalibrationBin(int(m.sum()), float(confidences[m].mean()), float(is_correct[m].mean()))
        for m in masks
    ]


def compute_calibration_error(confidences: NDArray, is_correct: NDArray[np.bool_]) -> float:
    """Return the expected calibration error over `CALIBRATION_BIN_COUNT` bins, as a fraction."""
    bins = compute_calibration_bins(confidences, is_correct, CALIBRATION_BIN_COUNT)
    errors = (count * abs(confidence - accuracy) for count, confidence, accuracy in bins)
    return sum(errors) / len(is_correct)


def compute_accuracy_interval(
    labels: NDArray, predicted: NDArray, groups: NDArray
) -> tuple[float, float]:
    """Return Wilson's 95% interval for the mean class accuracy, in percent.

    The errors within a group may be fully correlated, so a class with groups of m images has an
    effective sample size of n = (Σm)² / Σm². That of the mean of C recalls is C² / Σ(1 / n).

    Args:
        labels: True classes, of shape (N,).
        predicted: Predicted classes, of shape (N,).
        groups: Group IDs, of shape (N,).
    """
    sizes = [np.unique(groups[labels == c], return_counts=True)[1] for c in np.unique(labels)]
    sample_size = len(sizes) ** 2 / sum((m**2).sum() / m.sum() ** 2 for m in sizes)
    accuracy, prior = compute_mean_class_accuracy(labels, predicted) / 100, Z_95**2 / sample_size
    center = (accuracy + prior / 2) / (1 + prior)
    radius = np.sqrt(prior * accuracy * (1 - accuracy) + prior**2 / 4) / (1 + prior)
    return 100 * max(0.0, float(center - radius)), 100 * min(1.0, float(center + radius))


def format_holdout_score(labels: NDArray, predicted: NDArray, groups: NDArray) -> str:
    """Return a sentence with the accuracy and its interval, or `NO_SCORE_MESSAGE` if N is 0.

    The arguments are those of `compute_accuracy_interval`, for the held-out images.
    """
    if not len(labels):
        return NO_SCORE_MESSAGE
    low, high = compute_accuracy_interval(labels, predicted, groups)
    accuracy = compute_mean_class_accuracy(labels, predicted)
    return f"Held-out accuracy {accuracy:.1f}% (95% interval {low:.1f} to {high:.1f})"
