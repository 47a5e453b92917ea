"""The batched SVMs, against LIBSVM."""

import ctypes

import numpy as np
import pytest
import torch
from head_helpers import (
    fit_classifier,
    generate_clustered_vectors,
    predict_arrays,
    stack_scores,
)
from libsvm import svmutil
from scipy.optimize import minimize

from subcat_torch.config.compose import compose_settings
from subcat_torch.evaluation.splits import assign_grouped_folds
from subcat_torch.heads import svm
from subcat_torch.heads.multiclass import build_pair_problems, compute_class_scores
from subcat_torch.ops import qp


def train_libsvm(x, y, options=""):
    ctypes.CDLL(None).srand(0)  # its calibration folds come from rand()
    return svmutil.svm_train(y.astype(float), x, f"-q -t 0 -c 1.6 {options}")


def predict_libsvm(libsvm_model, x, options=""):
    return np.array(svmutil.svm_predict([], x, libsvm_model, f"-q {options}")[2])


def fit_pairs(x, y, folds, backend):
    gram, labels, folds = (torch.tensor(v, device=backend.device) for v in (x @ x.T, y, folds))
    return svm.fit_svms(gram, *build_pair_problems(labels, y.max() + 1), folds, 1.6, backend.fused)


def test_svm_scores_match_libsvm_with_and_without_each_fold(backend):
    x, y, queries, _ = generate_clustered_vectors([12, 7, 10])
    folds = np.arange(len(y)) % 2
    svms, fold_svms = fit_pairs(x, y, folds, backend)
    cross = torch.tensor(queries @ x.T, device=backend.device)
    for actual, is_train in zip(
        [svms, *fold_svms], [folds >= 0, folds != 0, folds != 1], strict=True
    ):
        expected = predict_libsvm(train_libsvm(x[is_train], y[is_train]), queries)
        np.testing.assert_allclose(actual(cross).cpu(), expected, atol=3e-3)


def test_svm_excludes_images_with_sign_zero(backend):
    x, y, queries, _ = generate_clustered_vectors([10, 10, 20], seed=1)
    signs = np.array([1, 0, -1])[y]
    gram, cross = (torch.tensor(v @ x.T, device=backend.device) for v in (x, queries))
    folds = torch.full((len(y),), -1, device=backend.device)
    table = torch.tensor(signs[None], device=backend.device)
    actual, _ = svm.fit_svms(gram, None, table, folds, 1.6, backend.fused)
    expected = predict_libsvm(train_libsvm(x[y != 1], signs[y != 1]), queries)
    np.testing.assert_allclose(actual(cross).cpu(), expected, atol=3e-3)


def test_probabilities_match_libsvm_with_its_sigmoids(quick_backend):
    x, y, queries, _ = generate_clustered_vectors([40, 30, 35, 25], noise=1.5)
    reference = train_libsvm(x, y, "-b 1")
    svms, _ = fit_pairs(x, y, np.full(len(y), -1), quick_backend)
    svms.slopes, svms.offsets = (
        -svms.biases.new_tensor(v[:6]) for v in (reference.probA, reference.probB)
    )
    cross = svms.biases.new_tensor(queries @ x.T)
    actual = compute_class_scores(svms, cross, 4, "one_vs_one")
    np.testing.assert_allclose(actual.cpu(), predict_libsvm(reference, queries, "-b 1"), atol=5e-3)


def test_probabilities_match_libsvm_up_to_its_random_folds(quick_backend):
    x, y, queries, _ = generate_clustered_vectors([150] * 4, noise=2.0)
    libsvm_settings = {"multiclass": "one_vs_one", "C": 1.6}
    settings = compose_settings({"classifier": "svm", "fusion": libsvm_settings}).classifier
    actual = predict_arrays(
        fit_classifier(x, y, settings, quick_backend.device, use_fused_kernels=quick_backend.fused),
        queries,
    )
    errors = np.abs(actual.svm_scores - predict_libsvm(train_libsvm(x, y, "-b 1"), queries, "-b 1"))
    assert errors.mean() < 0.01
    assert errors.max() < 0.06


def test_sigmoids_are_fitted_on_the_held_out_scores(quick_backend):
    x, y, _, _ = generate_clustered_vectors([30, 45], noise=2.0)
    folds, held_out = assign_grouped_folds(y, np.arange(len(y)), 5, 0), np.empty(len(y))
    for fold in range(5):
        libsvm_model = train_libsvm(x[folds != fold], y[folds != fold])
        held_out[folds == fold] = predict_libsvm(libsvm_model, x[folds == fold])[:, 0]
    targets = np.where(y == 0, 31 / 32, 1 / 47)

    def compute_loss(p):
        return np.sum(np.logaddexp(0, p[0] * held_out + p[1]) - targets * (p[0] * held_out + p[1]))

    svms, _ = fit_pairs(x, y, folds, quick_backend)
    actual = [float(svms.slopes), float(svms.offsets)]
    np.testing.assert_allclose(actual, minimize(compute_loss, [0, 0]).x, atol=0.02)


def test_scores_do_not_depend_on_block_sizes(monkeypatch):
    x, y, queries, _ = generate_clustered_vectors([25, 40, 30, 12])
    expected = predict_arrays(fit_classifier(x, y), queries)
    monkeypatch.setattr(svm, "BLOCK_VARIABLES", 1)
    monkeypatch.setattr("subcat_torch.heads.head.MIN_BLOCK_ROWS", 1)
    monkeypatch.setattr("subcat_torch.ops.memory.CPU_CACHE_BYTES", 1)
    np.testing.assert_allclose(
        stack_scores(predict_arrays(fit_classifier(x, y), queries)),
        stack_scores(expected),
        atol=1e-6,
    )


def test_fit_svms_accepts_a_float32_gram_matrix(backend):
    x, y, _, _ = generate_clustered_vectors([9, 8])
    gram, labels = (torch.tensor(v, device=backend.device) for v in (x @ x.T, y))
    problems = *build_pair_problems(labels, 2), torch.full_like(labels, -1)
    single, double = (
        svm.fit_svms(g, *problems, 1.6, backend.fused)[0](gram) for g in (gram.float(), gram)
    )
    torch.testing.assert_close(single, double, atol=3e-3, rtol=0)


def test_solver_warns_at_the_step_limit(quick_backend, monkeypatch):
    monkeypatch.setattr(qp, "MIN_STEP_LIMIT", 2)
    monkeypatch.setattr(qp, "STEPS_PER_VARIABLE", 0)
    x, y, _, _ = generate_clustered_vectors([20, 20])
    with pytest.warns(UserWarning, match="did not converge in 2 steps"):
        fit_pairs(x, y, np.full(40, -1), quick_backend)
