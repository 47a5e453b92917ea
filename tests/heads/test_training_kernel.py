"""Landmark fits, at sizes where they can be compared with exact fits."""

import numpy as np
import psutil
import pytest
import torch
from head_helpers import (
    build_classifier_settings,
    build_kernel,
    fit_classifier,
    generate_clustered_vectors,
    predict_arrays,
)

from subcat_torch import InputError, SubcategoryClassifier
from subcat_torch.heads import training_kernel
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.heads.kernels import Kernel, WeightedKernelSum
from subcat_torch.heads.training_kernel import build_training_kernel, choose_landmarks
from subcat_torch.ops import linalg
from subcat_torch.ops.linalg import CholeskyRidgeSolver, ConjugateGradientRidgeSolver

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(training_kernel, "TILE_SIZE", 50)
    monkeypatch.setattr(linalg, "PRECONDITIONER_RANK", 30)
    monkeypatch.setattr(linalg, "BLOCK_ROWS", 64)


@pytest.mark.parametrize("seed", range(4))
def test_choose_landmarks_includes_rare_classes_and_keeps_the_size_order(seed):
    random = np.random.default_rng(seed)
    sizes = np.array([1, 7, *sorted(random.integers(50, 900, 4))])
    labels = random.permutation(np.repeat(np.arange(6), sizes))
    selected = choose_landmarks(labels, 120, seed, CPU).numpy()
    counts = np.bincount(labels[selected])
    assert len(selected) == 120 and (np.diff(selected) > 0).all()
    assert counts[:2].tolist() == [1, 7] and (np.diff(counts) >= 0).all()
    assert set(labels[choose_landmarks(labels, 2, seed, CPU)]) == set(range(6))
    assert choose_landmarks(labels, len(labels), seed, CPU) is None


@pytest.mark.parametrize(
    ("landmark_count", "dtype", "solver"),
    [
        (None, torch.float64, CholeskyRidgeSolver),
        (130, torch.float64, CholeskyRidgeSolver),
        (129, torch.float32, ConjugateGradientRidgeSolver),
    ],
)
def test_build_training_kernel_selects_storage_and_solver(device, landmark_count, dtype, solver):
    x, y, *_ = generate_clustered_vectors([130])
    kernel = build_kernel(x, device=device)
    actual = build_training_kernel(kernel, y, landmark_count, ridge=0.5, upright_count=100)
    assert (actual.gram.dtype, actual.solver) == (dtype, solver)
    assert len(actual.landmark_indices) == len(actual.landmark_gram) == (landmark_count or 130)
    expected = x @ x.T + np.diag(0.5 * (np.arange(130) >= 100))
    np.testing.assert_allclose(actual.gram.cpu(), expected, atol=1e-6)


def test_tiled_gram_matrix_equals_the_weighted_sum(device):
    x, y, *_ = generate_clustered_vectors([130])
    vectors = torch.tensor(x, device=device)
    features = {
        "a": Kernel("rbf", vectors, part_weights=(0.7, 0.3)),
        "b": Kernel("exp_chi2", vectors[:, :9]),
    }
    kernel = WeightedKernelSum(features, {"all": {"a": 0.3, "b": 0.7}})
    gram = build_training_kernel(kernel, y, 60).gram
    torch.testing.assert_close(gram, kernel(kernel.vectors, exact=True)["all"][0].float())
    assert torch.equal(gram, gram.T)


@pytest.mark.parametrize("multiclass", ["least_squares", "one_vs_one", "one_vs_rest"])
def test_landmark_fit_trains_the_multiclass_svm_on_every_image(device, multiclass):
    x, y, queries, _ = generate_clustered_vectors([90, 60, 70], noise=1.5)
    settings = build_classifier_settings(multiclass=multiclass, landmarks=100, C=(1.6, 1.6))
    classifier, (held_out, _) = VectorClassifier.fit(build_kernel(x, device=device), y, settings)
    exact = fit_classifier(x, y, settings.model_copy(update={"landmarks": None}), device)
    actual, expected = (predict_arrays(c, queries) for c in (classifier, exact))
    np.testing.assert_allclose(actual.svm_scores, expected.svm_scores, atol=0.01)
    assert (actual.labels == expected.labels).mean() > 0.9
    assert classifier.head.within.gram.shape == (100, 100)
    subcategories = classifier.head.subcategories
    assert len(subcategories.classes) == pytest.approx(len(y) / 20, abs=1)
    assert subcategories.classes[subcategories.assignment].tolist() == y.tolist()
    assert torch.equal(held_out, classifier.landmark_indices)
    assert exact.landmark_indices is None


def test_fit_exceeding_the_memory_is_rejected(monkeypatch):
    limited = psutil.virtual_memory()._replace(total=8 * 10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: limited)
    with pytest.raises(InputError, match=r"takes 9.0 GB.* has 8.0.*lower classifier.landmarks"):
        SubcategoryClassifier().fit(np.zeros((40_000, 1)), np.arange(40_000) % 2)
