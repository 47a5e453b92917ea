"""Synthetic inputs for the tests of reports."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from subcat_torch.heads.prediction import Prediction
from subcat_torch.report.results import ABSENT, HeldOutPredictions, ReportData, ReportHeader


def build_predictions(
    image_indices, probabilities, split_numbers=1, svm_scores=None, neighbors=ABSENT
):
    count, probabilities = len(image_indices), np.asarray(probabilities, float)
    prediction = Prediction(
        labels=probabilities.argmax(1),
        probabilities=probabilities,
        scores=probabilities[:, :0],
        svm_scores=probabilities if svm_scores is None else svm_scores,
        presence=probabilities[:, :0],
        novelty=np.full(count, np.nan),
        neighbor_indices=np.broadcast_to(neighbors, (count, 3)),
    )
    split_numbers = np.broadcast_to(split_numbers, count)
    return HeldOutPredictions(np.asarray(image_indices, int), split_numbers, prediction)


def simulate_predictions(true_labels, margin, split_count=1):
    """Simulate a model whose logit of the true class is higher by `margin` standard deviations."""
    random = np.random.default_rng(0)
    indices = np.tile(np.arange(len(true_labels)), split_count)
    logits = random.normal(size=(len(indices), true_labels.max() + 1))
    logits[np.arange(len(indices)), true_labels[indices]] += margin
    svm_scores = softmax(2 * (logits + random.normal(0, 0.4, logits.shape)), 1)
    neighbors = np.searchsorted(true_labels, logits.argmax(1))[:, None] + np.arange(3)
    split_numbers = np.repeat(np.arange(split_count) + 1, len(true_labels))
    return build_predictions(indices, softmax(2 * logits, 1), split_numbers, svm_scores, neighbors)


def generate_thumbnails(indices):
    return [np.full((8, 8, 3), (200, index % 256, 0), np.uint8) for index in indices]


def create_report_data(labels, test_predictions=None, **changes):
    labels = np.asarray(labels)
    indices, class_count = np.arange(len(labels)), labels.max() + 1
    empty = HeldOutPredictions.concatenate([], class_count)
    data = ReportData(
        header=ReportHeader("Fabrics", "Accuracy 90%.", {"Protocol": "folds"}, ["Few images."]),
        classes=[f"class {label}" for label in range(class_count)],
        paths=[f"photos/{index}.png" for index in indices],
        labels=labels,
        groups=indices,
        duplicate_ids=indices,
        subcategories=2 * labels + indices % 2,
        load_thumbnails=generate_thumbnails,
        test_predictions=empty if test_predictions is None else test_predictions,
        inner_fold_predictions=empty,
    )
    return replace(data, **changes)
