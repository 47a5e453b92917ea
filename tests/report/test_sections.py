import numpy as np
import pytest
from report_data import build_predictions, create_report_data, simulate_predictions

from subcat_torch.evaluation.metrics import compute_average_precisions, compute_mean_class_accuracy
from subcat_torch.report import sections
from subcat_torch.report.text import format_percent

# Two folds, each of which alone ranks its images perfectly.
FOLD_LABELS = [0, 1, 0, 1]
FOLDS = build_predictions(range(4), [[0.9, 0.1], [0.7, 0.3], [0.4, 0.6], [0.2, 0.8]], [1, 1, 2, 2])


def test_class_scores_of_repeated_splits_equal_the_mean_over_splits():
    labels = np.repeat(np.arange(3), 20)
    mask = np.random.default_rng(0).random(240) < 0.6
    held_out = simulate_predictions(labels, 1, split_count=4).select(mask)
    precisions, accuracies = [], []
    for number in range(1, 5):
        indices, _, prediction = held_out.select(held_out.split_numbers == number)
        relevance = np.eye(3, dtype=bool)[labels[indices]]
        precisions.append(compute_average_precisions(relevance, prediction.probabilities))
        accuracies.append(compute_mean_class_accuracy(labels[indices], prediction.labels))
    scores = sections.compute_class_scores(create_report_data(labels, held_out))
    assert 100 * np.mean([s.average_precision for s in scores]) == pytest.approx(
        np.mean(precisions)
    )
    assert 100 * np.mean([s.accuracy for s in scores]) == pytest.approx(np.mean(accuracies))


def test_class_scores_pool_folds():
    first, _ = sections.compute_class_scores(create_report_data(FOLD_LABELS, FOLDS))
    assert first == (0, 2, 0.5, pytest.approx((1 + 2 / 3) / 2))


def test_class_scores_prefer_supplied_average_precisions():
    data = create_report_data(FOLD_LABELS, FOLDS, average_precisions={"class 1": 25.0})
    precisions = [score.average_precision for score in sections.compute_class_scores(data)]
    assert precisions == pytest.approx([5 / 6, 0.25])


def test_errors_list_each_image_once_with_its_most_confident_prediction():
    probabilities = np.array([0.6, 0.8, 0.9, 0.1])
    held_out = build_predictions(
        [0, 1, 0, 0], np.c_[1 - probabilities, probabilities], [1, 1, 2, 3]
    )
    actual = [
        (e.image_index, e.prediction.probabilities.max(), e.match_count, e.test_count)
        for e in sections.find_errors(np.array([0, 0, 1]), held_out)
    ]
    assert actual == [(0, 0.9, 2, 3), (1, 0.8, 1, 1)]


def test_label_evidence_uses_inner_folds_only_for_untested_images():
    test, inner = build_predictions([1], [[1, 0]]), build_predictions([0, 1], [[0, 1], [0, 1]])
    data = create_report_data([0, 1], test, inner_fold_predictions=inner)
    evidence = sections.collect_label_evidence(data)
    assert evidence.image_indices.tolist() == [1, 0]
    assert evidence.prediction.probabilities.tolist() == [[1, 0], [0, 1]]


def test_duplicate_groups_put_conflicting_labels_first():
    labels, duplicate_ids = np.array([0] * 8 + [1, 1]), np.array([4] * 5 + [7, 7, 7, 7, 2])
    expected = [([5, 8, 6, 7], True), ([0, 1, 2, 3, 4], False)]
    assert sections.list_duplicate_groups(labels, duplicate_ids) == expected


def test_format_percent_does_not_round_to_0_or_100():
    actual = [format_percent(fraction) for fraction in (0, 0.001, 0.5, 0.999, 1)]
    assert actual == ["0%", "<1%", "50%", ">99%", "100%"]
