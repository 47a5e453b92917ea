"""Training sets on which the published method is undefined or inaccurate."""

import numpy as np
import pytest
import torch
from head_helpers import (
    build_classifier_settings,
    fit_classifier,
    generate_clustered_vectors,
    predict_arrays,
    stack_scores,
)
from sklearn.svm import SVC

from subcat_torch.config.compose import compose_settings

SOLVERS = pytest.mark.parametrize("solvers", [("gram", "batched"), ("faiss", "cvxpylayers")])

METHODS = pytest.mark.parametrize(
    "method", [{}, compose_settings({}).classifier.model_dump(include={"multiclass", "C", "term"})]
)


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_classifier_matches_svm_voting_accuracy_on_tiny_classes(size):
    x, y, queries, test_labels = generate_clustered_vectors([size] * 8, mode_count=1, noise=1.5)
    vote_accuracy = (SVC(C=1.6, kernel="linear").fit(x, y).predict(queries) == test_labels).mean()
    classifier = fit_classifier(x, y)
    assert (classifier.head.multiclass.slopes > 0).all()
    assert (classifier.head.between.slopes > 0).all()
    for scores in stack_scores(predict_arrays(classifier, queries)):
        assert (scores.argmax(1) == test_labels).mean() > vote_accuracy - 0.04


@METHODS
@SOLVERS
@pytest.mark.parametrize("sizes", [[1, 1], [1, 60], [2, 3, 45], [7, 16, 5]])
def test_classifier_handles_classes_smaller_than_its_neighbor_and_fold_counts(
    device, sizes, solvers, method
):
    x, y, queries, test_labels = generate_clustered_vectors(sizes, mode_count=1, noise=0.3)
    settings = build_classifier_settings(*solvers, subcategory_size=2, **method)
    scores = predict_arrays(fit_classifier(x, y, settings, device), queries)
    assert (scores.probabilities.argmax(1) == test_labels).all()


@METHODS
@SOLVERS
@pytest.mark.parametrize("unique_count", [1, 2, 6])
def test_classifier_scores_are_finite_for_classes_of_duplicates(
    device, unique_count, solvers, method
):
    unique_vectors, *_ = generate_clustered_vectors([unique_count])
    y = np.repeat([0, 1], 45)
    x = unique_vectors[(np.arange(90) % 3 + 3 * y) % unique_count]
    scores = predict_arrays(
        fit_classifier(x, y, build_classifier_settings(*solvers, **method), device),
        np.r_[x, 0 * x[:1]],
    )
    assert np.isfinite([*stack_scores(scores), scores.presence]).all()
    assert np.abs(scores.scores).max() < 10
    if unique_count == 6:
        assert (scores.probabilities[:90].argmax(1) == y).all()


@SOLVERS
def test_classifier_scores_long_float16_duplicates_as_in_float64(solvers):
    x, y, queries, _ = generate_clustered_vectors([60, 60, 3, 1], dimensions=4096, noise=3)
    x[1:9], x[-3] = x[0], x[-2]
    x, queries = x.astype(np.float16), np.r_[queries, x[[0, 30, -1, -2]]].astype(np.float16)
    half, double = (
        predict_arrays(fit_classifier(train_x, y, build_classifier_settings(*solvers)), test_x)
        for train_x, test_x in ((x, queries), (x.astype(float), queries.astype(float)))
    )
    np.testing.assert_allclose(stack_scores(half), stack_scores(double), atol=5e-3)


@METHODS
@pytest.mark.parametrize("rare_size", [1, 2, 4])
def test_balancing_preserves_the_recall_of_a_rare_class(rare_size, method):
    recalls = {True: [], False: []}
    for seed in range(3):
        sizes = [rare_size, 100, 100]
        x, y, queries, test_labels = generate_clustered_vectors(
            sizes, seed, mode_count=1, dimensions=400, noise=2.5
        )
        for balanced, seed_recalls in recalls.items():
            classifier = fit_classifier(
                x, y, build_classifier_settings(balanced=balanced, **method)
            )
            is_correct = predict_arrays(classifier, queries).probabilities.argmax(1) == test_labels
            seed_recalls.append(
                [is_correct[test_labels == 0].mean(), is_correct[test_labels > 0].mean()]
            )
    assert np.mean(recalls[True], 0).min() > 0.9
    assert np.mean(recalls[False], 0)[0] < 0.5 or rare_size > 1


def test_balancing_has_no_effect_on_equal_classes():
    x, y, queries, _ = generate_clustered_vectors([40] * 3)
    on, off = (
        predict_arrays(fit_classifier(x, y, build_classifier_settings(balanced=b)), queries)
        for b in (True, False)
    )
    np.testing.assert_allclose(stack_scores(on), stack_scores(off), atol=2e-3)


def test_pair_coupling_handles_many_classes_after_set_num_threads():
    torch.set_num_threads(torch.get_num_threads())
    x, y, queries, test_labels = generate_clustered_vectors(
        [1] * 160, mode_count=1, noise=0.1, test_count=1
    )
    assert (
        predict_arrays(fit_classifier(x, y), queries[:9]).svm_scores.argmax(1) == test_labels[:9]
    ).all()


@pytest.mark.parametrize("noise", [0, 1e-6, 1e-4, 1e-2])
def test_float32_gram_matrix_preserves_the_scores_of_near_duplicates(noise):
    unique_vectors, *_ = generate_clustered_vectors([6])
    y, random = np.repeat([0, 1], 45), np.random.default_rng(0)
    x = 0.9 * unique_vectors[np.arange(90) % 3 + 3 * y]  # float32 represents a norm of 1 exactly
    x, queries = x + noise * random.normal(size=(2, *x.shape))
    classifier = fit_classifier(x, y, build_classifier_settings(subcategory_size=6))
    expected = predict_arrays(classifier, np.r_[x, queries])
    classifier.head.reduce_precision()
    assert classifier.head.within.gram.dtype == torch.float32
    actual = predict_arrays(classifier, np.r_[x, queries])
    np.testing.assert_allclose(actual.scores, expected.scores, atol=0.03)
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-3)
