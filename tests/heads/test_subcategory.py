"""The subcategory fusion head, against an independent transcription of the paper."""

import numpy as np
import pytest
import torch
import transcription
from head_helpers import (
    build_classifier_settings,
    fit_classifier,
    generate_clustered_vectors,
    predict_arrays,
)

from subcat_torch.config.compose import compose_settings
from subcat_torch.evaluation.splits import assign_grouped_folds
from subcat_torch.heads.subcategory import compute_quality
from subcat_torch.heads.within_subcategory import fit_centers
from subcat_torch.ops.groups import build_member_table


@pytest.fixture(scope="module")
def transcribed():
    """Eighteen subcategories, so that P = 15 excludes some."""
    x, y, queries, _ = generate_clustered_vectors([60, 63, 60, 66, 60, 60], test_count=6)
    queries += 0.2 * np.random.default_rng(0).normal(size=queries.shape)
    queries /= np.linalg.norm(queries, axis=1, keepdims=True)
    folds = assign_grouped_folds(y, np.arange(len(y)), 5, 0)
    return x, y, queries, *transcription.compute_scores(x, y, folds, queries)


@pytest.mark.parametrize("solvers", [("gram", "batched"), ("faiss", "cvxpylayers")])
def test_fusion_head_matches_the_transcription(quick_backend, transcribed, solvers):
    x, y, queries, svm, variants = transcribed
    settings = build_classifier_settings(*solvers, balanced=False)
    classifier = fit_classifier(
        x, y, settings, quick_backend.device, use_fused_kernels=quick_backend.fused
    )
    actual = predict_arrays(classifier, queries)
    np.testing.assert_allclose(actual.svm_scores, svm, atol=2e-3)
    np.testing.assert_allclose(
        actual.scores - actual.svm_scores, variants["fused"] - svm, atol=1e-3
    )
    _, ablated = classifier.ablate({"x": torch.tensor(queries, device=quick_backend.device)})
    for name, expected in variants.items():
        np.testing.assert_allclose(
            (ablated[name] - ablated["svm"]).cpu(), expected - svm, atol=3e-3
        )


def compute_center_vectors(x, groups, settings, use_fused_kernels=True):
    members = build_member_table(groups, int(groups.max()) + 1)
    return (
        fit_centers(x @ x.T, members, settings, settings.penalty, use_fused_kernels)[:, None]
        @ x[members]
    )[:, 0]


@pytest.mark.parametrize("svdd", ["batched", "cvxpylayers"])
@pytest.mark.parametrize("penalty", [1.6, 0.15, 0.001])
def test_svdd_centers_match_the_transcription(quick_backend, svdd, penalty):
    """At 0.15 the bound is active. 0.001 is below 1/n, where Eq. 5 is infeasible: use the mean."""
    x, y, *_ = generate_clustered_vectors([30, 12, 7, 2, 1])
    inputs = (torch.tensor(v, device=quick_backend.device) for v in (x, y))
    settings = build_classifier_settings(svdd=svdd, C=penalty)
    actual = compute_center_vectors(*inputs, settings, quick_backend.fused).cpu().numpy()
    expected = [
        transcription.compute_svdd_center(x[y == k], max(penalty, 1 / (y == k).sum()))
        for k in range(4)
    ]
    assert np.linalg.norm(actual - [*expected, x[-1]], axis=1).max() < 2e-4


def test_cvxpylayers_passes_gradients_to_the_features():
    x, y = map(torch.tensor, generate_clustered_vectors([14, 10])[:2])
    torch.manual_seed(0)
    probe, direction = torch.randn(2, x.shape[1]).double(), torch.randn_like(x)

    def compute_loss(features, svdd):
        return (
            compute_center_vectors(features, y, build_classifier_settings(svdd=svdd)) * probe
        ).sum()

    (gradient,) = torch.autograd.grad(compute_loss(x.requires_grad_(), "cvxpylayers"), x)
    forward_loss, backward_loss = (
        compute_loss(x.detach() + step * direction, "batched") for step in (1e-5, -1e-5)
    )
    numeric = float(forward_loss - backward_loss) / 2e-5
    assert float((gradient * direction).sum()) == pytest.approx(numeric, rel=0.02)


def test_probabilities_do_not_depend_on_the_batch(device):
    x, y, queries, _ = generate_clustered_vectors([45, 30, 20])
    classifier = fit_classifier(x, y, device=device)
    batched = predict_arrays(classifier, queries).probabilities
    np.testing.assert_allclose(
        predict_arrays(classifier, queries[7:8]).probabilities[0], batched[7]
    )


@pytest.mark.parametrize("weight", [0, 0.25])
def test_subcategory_term_is_linear_in_the_fusion_weight(weight):
    x, y, queries, _ = generate_clustered_vectors([30] * 3)
    unit, weighted = (
        predict_arrays(fit_classifier(x, y, build_classifier_settings(term=t)), queries)
        for t in (1, weight)
    )
    np.testing.assert_allclose(
        weighted.scores - weighted.svm_scores, weight * (unit.scores - unit.svm_scores), atol=1e-9
    )


def test_svm_head_equals_the_multiclass_svm_of_the_fusion_head():
    x, y, queries, _ = generate_clustered_vectors([25, 40, 30])
    plain = predict_arrays(
        fit_classifier(x, y, compose_settings({"classifier": "svm"}).classifier), queries
    )
    np.testing.assert_array_equal(
        plain.scores,
        predict_arrays(fit_classifier(x, y, compose_settings({}).classifier), queries).svm_scores,
    )


def compute_class_quality(x, y):
    labels = torch.tensor(y)
    return compute_quality(torch.tensor(x @ x.T), labels, build_member_table(labels, y.max() + 1))


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-3])
def test_quality_of_near_duplicates_does_not_suppress_other_subcategories(gap):
    x, y, *_ = generate_clustered_vectors([20, 20, 20, 2, 1])
    x[-2] = x[-3] + gap * x[0]
    quality = compute_class_quality(x, y)
    assert quality.min() > 0.5
    assert float(quality.mean()) == pytest.approx(1)


def test_quality_stays_positive_with_one_image_in_two_classes():
    x, y, *_ = generate_clustered_vectors([20, 20, 20, 20])
    x[20] = x[0]
    assert compute_class_quality(x, y).min() > 0.5


def test_quality_is_uniform_when_all_diameters_are_zero():
    x, y, *_ = generate_clustered_vectors([1, 1, 1])
    assert compute_class_quality(x, y).tolist() == [1, 1, 1]
