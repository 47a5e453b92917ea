import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.calibration import calibration_curve
from sklearn.metrics import average_precision_score, balanced_accuracy_score

from subcat_torch.evaluation.metrics import (
    NO_SCORE_MESSAGE,
    compute_accuracy_interval,
    compute_average_precisions,
    compute_calibration_bins,
    compute_calibration_error,
    compute_confusion_matrix,
    compute_mean_class_accuracy,
    format_holdout_score,
)
from subcat_torch.evaluation.retrieval import compute_retrieval_precisions

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_scikit_learn(seed):
    random = np.random.default_rng(seed)
    labels = random.choice(4, 200, p=[0.1, 0.2, 0.3, 0.4])
    scores = (random.random((200, 4)) + 0.3 * np.eye(4)[labels]).round(1)  # with ties
    accuracy = balanced_accuracy_score(labels, scores.argmax(1))
    assert compute_mean_class_accuracy(labels, scores.argmax(1)) == pytest.approx(100 * accuracy)
    relevance = np.eye(4, dtype=bool)[labels] | (random.random((200, 4)) < 0.1)
    precisions = average_precision_score(relevance, scores, average=None)
    assert compute_average_precisions(relevance, scores) == pytest.approx(100 * precisions)


@pytest.mark.parametrize(
    ("labels", "predicted", "expected"),
    [
        ([0, 0, 1], [0, 2, 1], 75),  # class 2 is predicted but not tested
        (["oak", "oak"], ["oak", "oak"], 100),
        (range(50), [*range(40), *[0] * 10], 80),  # one image per class
    ],
)
def test_mean_class_accuracy_averages_over_tested_classes(labels, predicted, expected):
    assert compute_mean_class_accuracy(np.array(labels), np.array(predicted)) == expected


def test_average_precision_is_nan_without_a_relevant_image():
    precisions = compute_average_precisions(np.array([[True, False]]), np.array([[0.4, 0.6]]))
    np.testing.assert_array_equal(precisions, [100, np.nan])


def test_confusion_matrix_includes_untested_classes():
    labels, predicted = np.array([0, 0, 2]), np.array([0, 2, 2])
    assert compute_confusion_matrix(labels, predicted, 3).tolist() == [
        [1, 0, 1],
        [0] * 3,
        [0, 0, 1],
    ]
    assert compute_confusion_matrix(labels[:1], predicted[:1], 2).tolist() == [[1, 0], [0, 0]]
    assert compute_confusion_matrix(labels[:0], predicted[:0], 2).tolist() == [[0, 0], [0, 0]]
    assert (compute_confusion_matrix(np.arange(50), np.arange(50), 50) == np.eye(50)).all()


def test_calibration_bins_match_scikit_learn():
    random = np.random.default_rng(0)
    confidences = np.r_[random.uniform(0.3, 1, 500), 1]
    is_correct = random.random(501) < confidences**2
    accuracies, means = calibration_curve(is_correct, confidences, n_bins=15, strategy="uniform")
    counts, *actual = np.transpose(compute_calibration_bins(confidences, is_correct, 15))
    np.testing.assert_allclose(actual, [means, accuracies])
    expected_error = np.average(abs(means - accuracies), weights=counts)
    assert compute_calibration_error(confidences, is_correct) == pytest.approx(expected_error)


def test_retrieval_precisions_match_scikit_learn():
    random = np.random.default_rng(0)
    labels = random.integers(3, size=30)
    vectors = np.eye(4)[random.integers(4, size=30)]  # with ties
    expected = [
        average_precision_score(np.delete(labels == label, index), np.delete(row, index))
        for index, (label, row) in enumerate(zip(labels, vectors @ vectors.T, strict=True))
    ]
    assert compute_retrieval_precisions(vectors, labels) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("group_counts", "group_size"), [([40, 40], 1), ([200, 4], 1), ([4] * 5, 25)]
)
def test_accuracy_interval_covers_the_true_accuracy(group_counts, group_size):
    random, is_covered = np.random.default_rng(0), []
    group_labels = np.repeat(np.arange(len(group_counts)), group_counts)
    groups = np.repeat(np.arange(len(group_labels)), group_size)
    labels = group_labels[groups]
    for _ in range(400):  # the worst case: the errors within a group are fully correlated
        recalls = random.uniform(0.5, 1, len(group_counts))
        is_correct = (random.random(len(group_labels)) < recalls[group_labels])[groups]
        low, high = compute_accuracy_interval(labels, np.where(is_correct, labels, -1), groups)
        is_covered.append(low <= 100 * np.mean(recalls) <= high)
    assert np.mean(is_covered) >= 0.93


def test_accuracy_interval_equals_wilsons_for_balanced_independent_images():
    labels, is_correct = np.arange(60) % 3, np.arange(60) < 45
    actual = compute_accuracy_interval(labels, np.where(is_correct, labels, -1), np.arange(60))
    expected = binomtest(45, 60).proportion_ci(method="wilson")
    assert actual == pytest.approx((100 * expected.low, 100 * expected.high))


def test_holdout_score_states_the_interval_or_that_there_is_no_score():
    labels = np.arange(60) % 3
    sentence = format_holdout_score(labels, labels, np.arange(60))
    assert sentence == "Held-out accuracy 100.0% (95% interval 94.0 to 100.0)"
    assert format_holdout_score(labels[:0], labels[:0], labels[:0]) == NO_SCORE_MESSAGE
