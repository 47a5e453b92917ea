"""One-vs-rest SVMs as in Cimpoi et al.: several labels per image, and C by validation."""

import numpy as np
import pytest
import torch
from head_helpers import fit_classifier, generate_clustered_vectors, predict_arrays
from sklearn.metrics import average_precision_score
from sklearn.svm import SVC

from subcat_torch import InputError
from subcat_torch.config.compose import compose_settings
from subcat_torch.heads.head import SvmHead

CANDIDATES = (0.03, 3.0, 300.0)


def build_one_vs_rest_settings(**changes):
    return compose_settings({"classifier": "one_vs_rest"}).classifier.model_copy(update=changes)


def compute_libsvm_scores(x, label_mask, queries, penalty):
    svms = (SVC(C=penalty, kernel="linear", tol=1e-6).fit(x, column) for column in label_mask.T)
    return np.stack([svm.decision_function(queries) for svm in svms], 1)


def test_one_vs_rest_matches_libsvm_with_several_labels(quick_backend):
    x, y, queries, _ = generate_clustered_vectors([30, 20, 25])
    extra_labels = np.random.default_rng(0).random((len(y), 3)) < 0.2
    classifier = fit_classifier(
        x,
        y,
        build_one_vs_rest_settings(C=2),
        quick_backend.device,
        use_fused_kernels=quick_backend.fused,
        extra_labels=extra_labels,
    )
    actual = classifier.head.multiclass(classifier.head.sharpness.new_tensor(queries @ x.T)).cpu()
    expected = compute_libsvm_scores(x, extra_labels | np.eye(3, dtype=bool)[y], queries, 2)
    np.testing.assert_allclose(actual, expected, atol=3e-3)


def test_presence_is_calibrated_for_overlapping_classes():
    random = np.random.default_rng(0)
    label_mask = random.random((1600, 3)) < 0.4
    y = random.integers(3, size=1600)
    label_mask[np.arange(1600), y] = True
    x = (label_mask + 0.4 * random.normal(size=label_mask.shape)) / 2
    scores = predict_arrays(
        fit_classifier(
            x[:600], y[:600], build_one_vs_rest_settings(), extra_labels=label_mask[:600]
        ),
        x[600:],
    )
    assert np.mean((scores.presence > 0.5) == label_mask[600:]) > 0.85
    for low in (0, 0.25, 0.5, 0.75):
        in_bin = (scores.presence >= low) & (scores.presence < low + 0.25)
        assert label_mask[600:][in_bin].mean() == pytest.approx(
            scores.presence[in_bin].mean(), abs=0.08
        )
    np.testing.assert_allclose(scores.probabilities.sum(1), 1)


@pytest.mark.parametrize("seed", range(4))
def test_selected_c_is_best_on_validation_images_and_is_restored(seed, device):
    x, y, _, _ = generate_clustered_vectors([40] * 3, seed, noise=1.0 + seed)
    validation, label_mask = np.arange(len(y)) % 2 == 1, np.eye(3, dtype=bool)[y]
    precisions = [
        average_precision_score(
            label_mask[validation],
            compute_libsvm_scores(x[::2], label_mask[::2], x[validation], penalty),
        )
        for penalty in CANDIDATES
    ]
    settings = build_one_vs_rest_settings(C=CANDIDATES)
    classifier = fit_classifier(x, y, settings, device, validation=validation)
    assert precisions[CANDIDATES.index(classifier.penalty)] > max(precisions) - 2e-3
    fixed = fit_classifier(x, y, build_one_vs_rest_settings(C=classifier.penalty), device)
    assert torch.equal(classifier.head.multiclass.coefficients, fixed.head.multiclass.coefficients)
    assert (
        SvmHead.from_state_dict(classifier.head.state_dict(), settings, 3).penalty
        == classifier.penalty
    )


@pytest.mark.parametrize("sizes", [[1, 1, 1], [12, 12]])
def test_selected_c_is_the_first_on_a_tie_or_without_held_out_images(sizes):
    x, y, queries, test_labels = generate_clustered_vectors(sizes, mode_count=1, noise=0.1)
    classifier = fit_classifier(x, y, build_one_vs_rest_settings(C=(7, 70)))
    assert classifier.penalty == 7
    assert (predict_arrays(classifier, queries).probabilities.argmax(1) == test_labels).all()


@pytest.mark.parametrize("multiclass", ["one_vs_one", "one_vs_rest"])
def test_fusion_head_selects_c_with_either_multiclass_method(multiclass):
    x, y, queries, test_labels = generate_clustered_vectors([40] * 3)
    changes = {"multiclass": multiclass, "C": [1e-4, 10]}
    classifier = fit_classifier(x, y, compose_settings({"classifier": changes}).classifier)
    assert (
        np.mean(predict_arrays(classifier, queries).probabilities.argmax(1) == test_labels) > 0.95
    )


def test_one_vs_one_rejects_several_labels():
    x, y, _, _ = generate_clustered_vectors([4, 4])
    with pytest.raises(InputError, match="multiclass=one_vs_rest"):
        fit_classifier(x, y, extra_labels=np.ones((8, 2), bool))
