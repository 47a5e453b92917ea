"""Compute the contents of a report's sections: scores, and the images to display.

Throughout, `labels` has one class index per image, and images are indices into `ReportData.paths`.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from subcat_torch.evaluation.label_issues import LabelIssue, find_label_issues
from subcat_torch.evaluation.metrics import (
    CalibrationBin,
    compute_average_precisions,
    compute_calibration_bins,
    compute_calibration_error,
    compute_class_recalls,
)
from subcat_torch.heads.prediction import Prediction
from subcat_torch.report.results import ABSENT, HeldOutPredictions, ReportData

RELIABILITY_BIN_COUNT = 10
MAX_GALLERY_IMAGES = 800  # over all classes
IMAGES_PER_CLASS_RANGE = (4, 48)
IMAGES_PER_SUBCATEGORY_RANGE = (2, 4)
MAX_SAMPLE_IMAGES = 8  # for a class without subcategories


class ClassScore(NamedTuple):
    """One row of the class table. The scores are fractions, or None for an untested class."""

    label: int
    image_count: int
    accuracy: float | None
    average_precision: float | None


class ConfusedPair(NamedTuple):
    """An off-diagonal cell of the confusion matrix."""

    label: int
    predicted_label: int
    prediction_count: int
    row_fraction: float


class Reliability(NamedTuple):
    """The reliability diagram and the expected calibration error."""

    bins: list[CalibrationBin]
    calibration_error: float


class SelectedImage(NamedTuple):
    """An image with its most confident prediction among those that meet some condition."""

    image_index: int
    prediction: Prediction  # of one image
    match_count: int  # of the image's predictions that meet the condition
    test_count: int  # of all the image's predictions


class ImageSample(NamedTuple):
    """Some of the `image_count` images of a subcategory or a class."""

    image_count: int
    image_indices: list[int]


class ClassGallery(NamedTuple):
    """One class in the gallery."""

    label: int
    subcategory_count: int  # 0 if the only sample is drawn from the entire class
    samples: list[ImageSample]


class DuplicateGroup(NamedTuple):
    """Images that are duplicates of each other."""

    image_indices: list[int]
    has_label_conflict: bool


def normalize_rows(counts: NDArray) -> NDArray[np.float64]:
    """Divide each row of a confusion matrix by its sum. Empty rows stay zero."""
    return counts / counts.sum(1, keepdims=True).clip(min=1)


def list_confused_pairs(counts: NDArray) -> list[ConfusedPair]:
    """Return the nonzero off-diagonal cells of a confusion matrix, the largest first."""
    fractions = normalize_rows(counts)
    cells = [(row, column) for row, column in np.argwhere(counts).tolist() if row != column]
    pairs = [ConfusedPair(*cell, int(counts[cell]), float(fractions[cell])) for cell in cells]
    return sorted(pairs, key=lambda pair: (-pair.prediction_count, -pair.row_fraction))


def has_repeated_splits(labels: NDArray, held_out: HeldOutPredictions) -> bool:
    """Return whether each split is a complete test, rather than a fold of one test.

    Repeated splits are scored separately, so that the mean over classes equals that over splits.
    """
    image_indices, split_numbers, _ = held_out
    test_labels = labels[image_indices]
    has_repeated_images = len(np.unique(image_indices)) < len(image_indices)
    class_counts = {len(np.unique(test_labels[split_numbers == n])) for n in set(split_numbers)}
    return has_repeated_images and class_counts == {len(np.unique(test_labels))}


def compute_class_scores(data: ReportData) -> list[ClassScore]:
    """Return each class's recall and average precision on `data.test_predictions`."""
    image_indices, test_ids, prediction = data.test_predictions
    if not has_repeated_splits(data.labels, data.test_predictions):
        test_ids = np.zeros_like(test_ids)
    test_labels, class_count = data.labels[image_indices], len(data.classes)
    is_overridden = np.array([name in data.average_precisions for name in data.classes])

    # Every test has the same classes, so a class is NaN in all of them or in none.
    masks = [test_ids == test_id for test_id in np.unique(test_ids)]
    recalls, precisions = np.full((2, max(len(masks), 1), class_count), np.nan)
    for row, mask in enumerate(masks):
        labels = test_labels[mask]
        recalls[row, np.unique(labels)] = compute_class_recalls(labels, prediction.labels[mask])
        relevance = (labels[:, None] == np.arange(class_count)) & ~is_overridden
        precisions[row] = compute_average_precisions(relevance, prediction.probabilities[mask])

    scores, image_counts = [], np.bincount(data.labels, minlength=class_count).tolist()
    for label, name in enumerate(data.classes):
        recall = float(recalls[:, label].mean())
        precision = data.average_precisions.get(name, float(precisions[:, label].mean())) / 100
        values = (None if np.isnan(value) else value for value in (recall, precision))
        scores.append(ClassScore(label, image_counts[label], *values))
    return scores


def compute_reliability(labels: NDArray, held_out: HeldOutPredictions) -> Reliability | None:
    """Return the calibration of `held_out`, or None if it is empty."""
    if not len(held_out.image_indices):
        return None
    is_correct, _ = _compare_with_labels(labels, held_out)
    confidences = held_out.prediction.probabilities.max(1)
    bins = compute_calibration_bins(confidences, is_correct, RELIABILITY_BIN_COUNT)
    return Reliability(bins, compute_calibration_error(confidences, is_correct))


def find_errors(labels: NDArray, held_out: HeldOutPredictions) -> list[SelectedImage]:
    """Return the misclassified images, the most confident first."""
    is_correct, _ = _compare_with_labels(labels, held_out)
    return _select_images(held_out, ~is_correct)


def find_fusion_corrections(labels: NDArray, held_out: HeldOutPredictions) -> list[SelectedImage]:
    """Return the images that only the SVM alone misclassifies, the most confident first."""
    is_correct, is_svm_correct = _compare_with_labels(labels, held_out)
    return _select_images(held_out, is_correct & ~is_svm_correct)


def find_fusion_regressions(labels: NDArray, held_out: HeldOutPredictions) -> list[SelectedImage]:
    """Return the images that only the fused scores misclassify, the most confident first."""
    is_correct, is_svm_correct = _compare_with_labels(labels, held_out)
    return _select_images(held_out, ~is_correct & is_svm_correct)


def collect_label_evidence(data: ReportData) -> HeldOutPredictions:
    """Return the test predictions, and the inner folds' predictions for the untested images."""
    test, inner = data.test_predictions, data.inner_fold_predictions
    is_untested = ~np.isin(inner.image_indices, test.image_indices)
    if not is_untested.any():
        return test
    return HeldOutPredictions.concatenate([test, inner.select(is_untested)], len(data.classes))


def list_label_issues(
    data: ReportData, evidence: HeldOutPredictions
) -> list[tuple[LabelIssue, list[int]]]:
    """Return each label issue with the nearest training images of its first prediction."""
    image_indices, _, prediction = evidence
    issues = find_label_issues(
        data.labels, data.groups, image_indices, prediction.probabilities, prediction.svm_scores
    )
    unique_indices, first_rows = np.unique(image_indices, return_index=True)
    rows = first_rows[np.searchsorted(unique_indices, [issue.image_index for issue in issues])]
    return list(zip(issues, prediction.neighbor_indices[rows].tolist(), strict=True))


def build_gallery(labels: NDArray, subcategories: NDArray | None) -> list[ClassGallery]:
    """Sample up to `MAX_GALLERY_IMAGES` images, divided equally among the first classes."""
    if subcategories is None:
        subcategories = np.full_like(labels, ABSENT)
    max_class_count = MAX_GALLERY_IMAGES // IMAGES_PER_CLASS_RANGE[0]
    classes = np.unique(labels)[:max_class_count].tolist()
    budget = int(np.clip(MAX_GALLERY_IMAGES // max(len(classes), 1), *IMAGES_PER_CLASS_RANGE))
    return [
        _build_class_gallery(label, np.flatnonzero(labels == label), subcategories, budget)
        for label in classes
    ]


def list_duplicate_groups(labels: NDArray, duplicate_ids: NDArray) -> list[DuplicateGroup]:
    """Return the groups of duplicates: those with conflicting labels first, then by size."""
    groups = [
        DuplicateGroup(_order_distinct_labels_first(indices, labels), len(set(labels[indices])) > 1)
        for indices in _group_by_id(np.arange(len(labels)), duplicate_ids)
        if len(indices) > 1
    ]
    return sorted(groups, key=lambda group: not group.has_label_conflict)


def _compare_with_labels(
    labels: NDArray, held_out: HeldOutPredictions
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return whether each prediction is correct, and whether that of the SVM alone is."""
    expected, prediction = labels[held_out.image_indices], held_out.prediction
    return prediction.labels == expected, prediction.svm_scores.argmax(1) == expected


def _select_images(held_out: HeldOutPredictions, mask: NDArray[np.bool_]) -> list[SelectedImage]:
    image_indices, _, prediction = held_out
    confidences = prediction.probabilities.max(1)
    rows = np.flatnonzero(mask)[np.argsort(-confidences[mask], kind="stable")]
    match_counts, test_counts = np.bincount(image_indices[rows]), np.bincount(image_indices)
    rows = rows[np.sort(np.unique(image_indices[rows], return_index=True)[1])]
    return [
        SelectedImage(i, prediction.select(row), int(match_counts[i]), int(test_counts[i]))
        for row, i in zip(rows.tolist(), image_indices[rows].tolist(), strict=True)
    ]


def _build_class_gallery(
    label: int, image_indices: NDArray, subcategories: NDArray, budget: int
) -> ClassGallery:
    groups = _group_by_id(image_indices, subcategories[image_indices])
    if not groups:
        return ClassGallery(
            label, 0, [_sample_images(image_indices, min(budget, MAX_SAMPLE_IMAGES))]
        )
    sample_size = int(np.clip(budget // len(groups), *IMAGES_PER_SUBCATEGORY_RANGE))
    samples = [_sample_images(members, sample_size) for members in groups[: budget // sample_size]]
    return ClassGallery(label, len(groups), samples)


def _sample_images(image_indices: NDArray, max_count: int) -> ImageSample:
    # Evenly spaced, because adjacent files tend to show the same specimen.
    total, count = len(image_indices), min(max_count, len(image_indices))
    return ImageSample(total, image_indices[np.arange(count) * total // count].tolist())


def _group_by_id(image_indices: NDArray, ids: NDArray) -> list[NDArray]:
    """Return the images with each ID except `ABSENT`, the largest group first."""
    order = np.argsort(ids, kind="stable")
    order = order[ids[order] != ABSENT]
    groups = np.split(image_indices[order], np.flatnonzero(np.diff(ids[order])) + 1)
    return sorted(groups, key=len, reverse=True) if len(order) else []


def _order_distinct_labels_first(image_indices: NDArray, labels: NDArray) -> list[int]:
    # A conflict then remains visible when the group is truncated.
    first_rows = np.sort(np.unique(labels[image_indices], return_index=True)[1])
    return [*image_indices[first_rows].tolist(), *np.delete(image_indices, first_rows).tolist()]
