"""False positive rate and recall of the report's likely wrong labels."""

import numpy as np
import pytest
from scipy.special import softmax

from subcat_torch.evaluation.label_issues import find_label_issues

LABELS = np.arange(6).repeat(20)
GROUPS = np.arange(len(LABELS)) // 5


def generate_logits(labels, margin, seed=0):
    """Return unit Gaussian logits, with `margin` added to each label's."""
    one_hot = np.eye(labels.max() + 1)[labels]
    return margin * one_hot + np.random.default_rng(seed).normal(size=one_hot.shape)


def list_issues(labels, logits, groups=None, sharpness=1.0):
    """Return the (image index, suggested label) pairs, the highest issue score first."""
    indices = np.arange(len(labels))
    groups = indices if groups is None else groups
    issues = find_label_issues(
        labels, groups, indices, softmax(sharpness * logits, 1), softmax(logits, 1)
    )
    return [(issue.image_index, issue.suggested_label) for issue in issues]


def list_repeated_issues(labels, true_labels, margin, sharpness, repeat_count):
    indices = np.tile(np.arange(len(labels)), repeat_count)
    probabilities = softmax(sharpness * generate_logits(true_labels[indices], margin), 1)
    return find_label_issues(labels, np.arange(len(labels)), indices, probabilities, probabilities)


@pytest.mark.parametrize("class_count", [2, 3, 10, 47])
@pytest.mark.parametrize("margin", [0, 1, 1.5, 2, 3, 4])
def test_label_issues_false_positive_rate_is_under_one_percent(class_count, margin):
    labels = np.arange(2000) % class_count
    assert len(list_issues(labels, generate_logits(labels, margin), sharpness=3)) <= 20


@pytest.mark.parametrize("class_count", [2, 3, 10, 47])
@pytest.mark.parametrize("noise_rate", [0.02, 0.1])
def test_label_issues_recall_exceeds_80_percent(class_count, noise_rate):
    true_labels, random = np.arange(2000) % class_count, np.random.default_rng(1)
    mislabeled = np.flatnonzero(random.random(2000) < noise_rate)
    labels = true_labels.copy()
    labels[mislabeled] = (
        labels[mislabeled] + random.integers(1, class_count, len(mislabeled))
    ) % class_count
    actual = set(list_issues(labels, generate_logits(true_labels, 6)))
    assert len(actual & {(i, true_labels[i]) for i in mislabeled}) >= 0.8 * len(mislabeled)


def test_label_issues_omit_an_error_whose_label_ranks_second():
    logits = generate_logits(LABELS, 10)
    logits[[0, 20]] = [6, 0, 10, 0, 0, 0]
    assert list_issues(LABELS, logits, sharpness=3) == [(20, 2)]


def test_label_issues_omit_an_atypical_group_but_not_a_single_image():
    logits = generate_logits(LABELS, 10)
    logits[[0, 1, 2, 3, 4, 20]] = [0, 0, 7, 0, 0, 0]
    assert list_issues(LABELS, logits, GROUPS) == [(20, 2)]
    assert len(list_issues(LABELS, logits)) == 6


def test_label_issues_include_a_group_typical_of_another_class():
    logits = generate_logits(LABELS, 10)
    logits[:5] = [0, 0, 11, 0, 0, 0]
    assert list_issues(LABELS, logits, GROUPS) == [(image, 2) for image in range(5)]


@pytest.mark.parametrize(("scale", "sharpness"), [(0.1, 1), (5, 1), (1, 0.01)])
def test_label_issues_are_ordered_and_invariant_to_scale_and_calibration(scale, sharpness):
    logits = generate_logits(LABELS, 10)
    logits[[0, 20]] = [[0, 0, 8, 0, 0, 0], [0, 0, 0, 11, 0, 0]]
    assert list_issues(LABELS, scale * logits, sharpness=sharpness) == [(20, 3), (0, 2)]


@pytest.mark.filterwarnings("error")
def test_label_issues_handle_uniform_scores_and_missing_classes():
    assert list_issues(LABELS, np.zeros((len(LABELS), 6))) == []
    logits = np.c_[generate_logits(LABELS, 10), np.full(len(LABELS), -np.inf)]
    logits[0, :6] = [0, 0, 10, 0, 0, 0]
    assert list_issues(LABELS, logits) == [(0, 2)]


@pytest.mark.parametrize(("class_count", "class_size"), [(2, 60), (6, 10), (47, 30)])
@pytest.mark.parametrize(("sharpness", "min_recall"), [(0.7, 0.9), (2, 1)])
def test_label_issues_combine_repeated_predictions(class_count, class_size, sharpness, min_recall):
    true_labels = np.repeat(np.arange(class_count), class_size)
    labels, mislabeled = true_labels.copy(), np.arange(3, len(true_labels), 23)
    labels[mislabeled] = (true_labels[mislabeled] + 1) % class_count
    issues = list_repeated_issues(labels, true_labels, 5, sharpness, repeat_count=2)
    assert {issue[:2] for issue in issues} <= {(i, true_labels[i]) for i in mislabeled}
    assert len(issues) >= min_recall * len(mislabeled)


@pytest.mark.parametrize("class_count", [2, 6, 47])
@pytest.mark.parametrize("sharpness", [0.3, 1, 10])
@pytest.mark.parametrize("margin", [0, 0.3])
def test_label_issues_are_rare_for_an_inaccurate_model(class_count, sharpness, margin):
    labels = np.repeat(np.arange(class_count), 200)
    assert len(list_repeated_issues(labels, labels, margin, sharpness, 1)) <= 0.01 * len(labels)
