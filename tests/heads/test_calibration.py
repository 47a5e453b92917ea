"""Calibration of the probabilities on held-out training images."""

import numpy as np
import pytest
import torch
from head_helpers import fit_classifier, generate_clustered_vectors, predict_arrays

from subcat_torch import SubcategoryClassifier
from subcat_torch.config.compose import compose_settings
from subcat_torch.heads import calibration
from subcat_torch.heads.calibration import fit_sigmoids

DEFAULT_SETTINGS = compose_settings({}).classifier


def predict_with_defaults(x, labels, queries):
    classifier = fit_classifier(x, labels, DEFAULT_SETTINGS, kernel="rbf")
    return predict_arrays(classifier, queries).probabilities


def predict_with_estimator(x, labels, queries):
    return SubcategoryClassifier().fit(x, labels).predict_proba(queries)


PREDICTORS = pytest.mark.parametrize("predict", [predict_with_defaults, predict_with_estimator])


@PREDICTORS
@pytest.mark.parametrize(("class_count", "class_size"), [(2, 2), (2, 3), (2, 5), (3, 2), (5, 3)])
def test_probabilities_are_near_chance_for_random_labels(predict, class_count, class_size):
    labels, top_probabilities = np.arange(class_count).repeat(class_size), []
    for seed in range(12):
        x = np.random.default_rng(seed).normal(size=(len(labels) + 20, 5))
        top_probabilities.append(predict(x[20:], labels, x[:20]).max(1).mean())
    assert np.mean(top_probabilities) <= 1 / class_count + 0.15


@pytest.mark.parametrize(
    ("predict", "minimum"), [(predict_with_defaults, 0.85), (predict_with_estimator, 0.75)]
)
@pytest.mark.parametrize(("class_count", "class_size"), [(2, 2), (2, 3), (5, 2), (5, 3)])
def test_probabilities_are_high_for_small_separable_classes(
    predict, minimum, class_count, class_size
):
    x, labels, queries, expected = generate_clustered_vectors(
        [class_size] * class_count, mode_count=1, noise=0.2
    )
    assert predict(x, labels, queries)[np.arange(len(expected)), expected].mean() > minimum


@pytest.mark.parametrize("expected", [0.3, 1.5, 3])
def test_fit_sharpness_recovers_the_generating_value(expected, device):
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(6000, 3, generator=generator).double().softmax(1)
    probabilities = calibration.compute_probabilities(scores, scores.new_tensor(expected))
    labels = probabilities.multinomial(1, generator=generator)[:, 0]
    inputs = (part.to(device) for part in (scores, labels, scores.new_ones(len(scores))))
    actual = float(calibration.fit_sharpness(*inputs))
    assert actual == pytest.approx(expected, rel=0.05, abs=0.06)  # about 3 standard errors


@pytest.mark.parametrize("count", [2, 4, 6])
def test_fit_sharpness_matches_the_posterior_of_the_null_hypothesis(count):
    """Certain, correct predictions have likelihood 1, and 2^-count under the null hypothesis."""
    labels = torch.arange(count) % 2
    scores = torch.eye(2).double()[labels]
    sharpness = calibration.fit_sharpness(scores, labels, scores.new_ones(count))
    null_odds = calibration.NULL_PRIOR / (1 - calibration.NULL_PRIOR) / 2**count
    expected = (1 + null_odds / 2) / (1 + null_odds)
    actual = float(calibration.compute_probabilities(scores, sharpness).max())
    assert actual == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_sharpness_ignores_copies_in_one_group(seed):
    x, labels, *_ = generate_clustered_vectors([3, 3], seed, mode_count=1, noise=0.5)
    settings = DEFAULT_SETTINGS.model_copy(update={"C": 1e4})  # copies would lower the ridge
    originals = fit_classifier(x, labels, settings)
    copies = fit_classifier(
        np.tile(x, (4, 1)), np.tile(labels, 4), settings, groups=np.tile(np.arange(6), 4)
    )
    assert float(copies.head.sharpness) == pytest.approx(float(originals.head.sharpness), rel=0.1)


def test_flat_probabilities_keep_the_predicted_class():
    x = np.random.default_rng(0).normal(size=(300, 50)) / 50**0.5
    classifier = fit_classifier(x[:200], np.arange(200) % 4, DEFAULT_SETTINGS)
    scores = predict_arrays(classifier, x[200:])
    assert scores.probabilities.max() < 0.35
    np.testing.assert_array_equal(scores.probabilities.argmax(1), scores.scores.argmax(1))


def test_probabilities_sum_to_one_and_keep_the_order_of_the_scores():
    x, y, queries, _ = generate_clustered_vectors([100] * 5, noise=3.0)
    scores = predict_arrays(fit_classifier(x, y), queries)
    assert scores.scores.min() < 0 < scores.probabilities.min()
    np.testing.assert_allclose(scores.probabilities.sum(1), 1)
    np.testing.assert_array_equal(scores.probabilities.argsort(1), scores.scores.argsort(1))


@pytest.mark.parametrize("noise", [2.0, 3.0])
def test_probabilities_are_calibrated_on_unseen_data(noise):
    errors = []
    for seed in range(4):
        x, y, queries, test_labels = generate_clustered_vectors(
            [100] * 5, seed, noise=noise, test_count=600
        )
        probabilities = predict_arrays(fit_classifier(x, y), queries).probabilities
        confidence, is_correct = probabilities.max(1), probabilities.argmax(1) == test_labels
        quintiles = np.array_split(confidence.argsort(), 5)
        errors += [abs(confidence[part].mean() - is_correct[part].mean()) for part in quintiles]
    assert np.mean(errors) < 0.04


@pytest.mark.parametrize(
    ("count", "dimensions", "max_confidence"), [(200, 50, 0.57), (14, 5, 0.72)]
)
def test_probabilities_are_near_uniform_on_noise(count, dimensions, max_confidence):
    confidences = []
    for seed in range(8):
        x = np.random.default_rng(seed).normal(size=(count + 200, dimensions)) / dimensions**0.5
        classifier = fit_classifier(x[:count], np.arange(count) % 2)
        confidences.append(predict_arrays(classifier, x[count:]).probabilities.max(1).mean())
    assert np.mean(confidences) < max_confidence


def test_sharpness_equals_the_prior_with_one_group_per_class():
    x, y, *_ = generate_clustered_vectors([40] * 4, noise=0.2)
    assert float(fit_classifier(x, y, groups=y).head.sharpness) == pytest.approx(
        calibration.PRIOR_SHARPNESS
    )
    assert float(fit_classifier(x, y).head.sharpness) > 1.2 * calibration.PRIOR_SHARPNESS


def test_fit_sigmoids_handles_constant_and_separable_scores():
    signs = torch.tensor([[1, 1, -1, -1, -1, 0]] * 2)
    scores = torch.tensor([[0.3] * 6, [900, 900, -900, -900, -900, 5]]).double()
    slopes, offsets = fit_sigmoids(scores, signs)
    fitted = (slopes[:, None] * scores + offsets[:, None]).sigmoid()[:, [0, 2]]
    np.testing.assert_allclose(fitted, [[0.42, 0.42], [3 / 4, 1 / 5]], atol=1e-4)
