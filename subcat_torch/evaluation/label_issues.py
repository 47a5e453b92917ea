"""Find labels that are probably wrong, from the predictions of models not fitted on the image.

With L the log of the multiclass SVM probabilities, averaged over an image's predictions, its issue
score is

    ((L[best other class] − L[label]) + (median L − L[label])) / typical margin,

where the typical margin is the median lead of the top class over another, among all images. A
mislabeled image scores about 1: its true class leads as usual, and its label is an arbitrary
class. A hard image scores less, because its label is still a close second. The SVM probabilities
are used because the calibrated ones compress the differences among unlikely classes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# benchmarks/wrong_labels.py measures the false positive rate and the recall of these values.
NEAR_MISS_SCORE = 0.55  # an error with a lower issue score is a near miss
# The more near misses, the longer the tail of correct labels above them. Linear in between.
THRESHOLD_BY_NEAR_MISS_RATE = {0: 0.3, 0.06: 0.55, 0.09: 0.55, 1: 7.8}
OUTLIER_DEVIATIONS = 1.5  # robust standard deviations, times C / (C − 1) for C classes
MIN_GROUP_THRESHOLD = 0.95  # where several images of a group are misclassified
MIN_PRECISION = 2 / 3  # of a class that may be suggested
MIN_MARGIN = 1e-9
MAD_TO_STANDARD_DEVIATION = 1.4826


class LabelIssue(NamedTuple):
    """An image whose label is probably wrong. Probabilities are means over its predictions."""

    image_index: int
    suggested_label: int
    suggested_probability: float
    label_probability: float


def find_label_issues(
    labels: NDArray[np.integer],
    groups: NDArray[np.integer],
    image_indices: NDArray[np.integer],
    probabilities: NDArray[np.floating],
    svm_probabilities: NDArray[np.floating],
) -> list[LabelIssue]:
    """Find the images whose issue score exceeds a threshold that adapts to the model's accuracy.

    Args:
        labels: Class index of each image, of shape (N,).
        groups: Group ID of each image, of shape (N,).
        image_indices: Image of each held-out prediction, of shape (T,). An image may occur
            several times or never, and T may be 0.
        probabilities: Calibrated probabilities, of shape (T, C).
        svm_probabilities: Multiclass SVM probabilities, of shape (T, C). 0 for a class that the
            predicting model lacks.

    Returns:
        The issues, in descending order of issue score.
    """
    if not len(image_indices):
        return []
    image_indices, segment_ids = np.unique(image_indices, return_inverse=True)
    labels, groups = labels[image_indices], groups[image_indices]
    probabilities = _compute_segment_means(probabilities, segment_ids)
    predicted, class_count = probabilities.argmax(1), probabilities.shape[1]
    is_error = predicted != labels

    logits = _compute_segment_means(_compute_logits(svm_probabilities), segment_ids)
    scores = _compute_issue_scores(logits, labels)
    threshold = _compute_threshold(scores, is_error, class_count)
    # The errors on an atypical group are correlated, and so are weak evidence against its label.
    group_label_ids = np.unique(groups * class_count + labels, return_inverse=True)[1]
    is_correlated = np.bincount(group_label_ids, is_error)[group_label_ids] > 1
    thresholds = np.where(is_correlated, max(threshold, MIN_GROUP_THRESHOLD), threshold)
    precisions = _compute_class_precisions(labels, predicted, class_count)
    rows = np.flatnonzero(
        is_error & (precisions[predicted] >= MIN_PRECISION) & (scores > thresholds)
    )
    return [
        LabelIssue(
            image_index=int(image_indices[row]),
            suggested_label=int(predicted[row]),
            suggested_probability=float(probabilities[row, predicted[row]]),
            label_probability=float(probabilities[row, labels[row]]),
        )
        for row in rows[np.argsort(-scores[rows], kind="stable")]
    ]


def _compute_logits(probabilities: NDArray) -> NDArray[np.float64]:
    # A class that the model lacks has probability 0, and gets the row's minimum.
    minima = probabilities.min(1, keepdims=True, where=probabilities > 0, initial=1)
    return np.log(np.maximum(probabilities, minima))


def _compute_issue_scores(logits: NDArray[np.float64], labels: NDArray) -> NDArray[np.float64]:
    is_label = labels[:, None] == np.arange(logits.shape[1])
    best_other = logits.max(1, where=~is_label, initial=-np.inf)
    ascending = np.sort(logits, 1)
    typical_margin = max(float(np.median(ascending[:, -1:] - ascending[:, :-1])), MIN_MARGIN)
    return (best_other + np.median(logits, 1) - 2 * logits[is_label]) / typical_margin


def _compute_threshold(
    scores: NDArray[np.float64], is_error: NDArray[np.bool_], class_count: int
) -> float:
    """Return an issue score that under 1% of correct labels exceed, by two estimates of their tail.

    With few classes the median of L is noisy, so the tail is longer for the same spread.
    """
    near_miss_rate = np.mean(is_error & (scores < NEAR_MISS_SCORE))
    rates, thresholds = zip(*THRESHOLD_BY_NEAR_MISS_RATE.items(), strict=True)
    near_miss_bound = np.interp(near_miss_rate, rates, thresholds)
    deviations = OUTLIER_DEVIATIONS * class_count / (class_count - 1)
    median = np.median(scores)
    spread = MAD_TO_STANDARD_DEVIATION * np.median(np.abs(scores - median))
    return float(max(near_miss_bound, median + deviations * spread))


def _compute_segment_means(rows: NDArray, segment_ids: NDArray) -> NDArray[np.float64]:
    counts = np.bincount(segment_ids)
    sums = np.zeros((len(counts), rows.shape[1]))
    np.add.at(sums, segment_ids, rows)
    return sums / counts[:, None]


def _compute_class_precisions(
    labels: NDArray, predicted: NDArray, class_count: int
) -> NDArray[np.float64]:
    correct_counts = np.bincount(predicted[predicted == labels], minlength=class_count)
    return correct_counts / np.bincount(predicted, minlength=class_count).clip(min=1)
