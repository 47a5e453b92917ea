"""GaussianMixture and the PCA against scikit-learn."""

import copy
import pickle

import numpy as np
import pytest
import torch
from mixture_helpers import convert_tensors, generate_blobs, generate_mixture
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture as SklearnMixture

from subcat_torch import GaussianMixture, InputError
from subcat_torch.features.gmm import apply_projection, compute_variance_floor, fit_pca, run_em_step


@pytest.mark.filterwarnings("ignore:Best performing initialization")
def test_em_step_matches_sklearn(backend):
    points = generate_blobs(separation=1)
    initial = convert_tensors(generate_mixture(6, 5), torch.float64)
    reference = SklearnMixture(
        6,
        covariance_type="diag",
        max_iter=1,
        reg_covar=0,
        weights_init=(initial.weights / initial.weights.sum()).numpy(),
        means_init=initial.means.numpy(),
        precisions_init=1 / initial.variances.numpy(),
    ).fit(points.double().numpy())
    initial = convert_tensors(convert_tensors(initial, torch.float32), backend.device)
    mixture, log_likelihood = run_em_step(points.to(backend.device), initial, 1e-9, backend.fused)
    assert float(log_likelihood) == pytest.approx(reference.lower_bound_, abs=1e-4)
    parameters = reference.weights_, reference.means_, reference.covariances_
    for actual, expected in zip(mixture, parameters, strict=True):
        np.testing.assert_allclose(actual.cpu(), expected, atol=2e-4)


def test_approximate_fit_reaches_the_exact_likelihood():
    points = generate_blobs(6000, cluster_count=40, dimension_count=64, separation=0.3)
    exact, approximate = (GaussianMixture(32, 20, approximate=a).fit(points) for a in (False, True))
    assert approximate.score(points) == pytest.approx(exact.score(points), abs=0.01)
    assert not torch.equal(approximate.means, exact.means)


@pytest.mark.parametrize("iterations", [2, 30])
def test_approximate_fit_on_subsets_finds_rare_and_periodic_clusters(iterations):
    centers = 10 * torch.eye(5)
    labels = torch.cat([torch.arange(6000) % 4, torch.full((150,), 4)])
    points = centers[labels] + torch.randn(6150, 5, generator=torch.Generator().manual_seed(0))
    gmm = GaussianMixture(5, iterations, approximate=True).fit(points)
    order = gmm.means.argmax(0)
    torch.testing.assert_close(gmm.weights[order], labels.bincount() / 6150, atol=1e-4, rtol=0)
    torch.testing.assert_close(gmm.means[order[4]], points[6000:].mean(0), atol=1e-3, rtol=0)
    assert len(gmm.history) <= iterations


def test_fit_reaches_sklearn_likelihood_monotonically(quick_backend):
    points = generate_blobs(6000, cluster_count=40, dimension_count=8, separation=1.5)
    gmm = GaussianMixture(16, 100, fused=quick_backend.fused).fit(points.to(quick_backend.device))
    reference = SklearnMixture(16, covariance_type="diag", random_state=0).fit(points.numpy())
    assert gmm.score(points.to(quick_backend.device)) > reference.score(points.numpy()) - 0.05
    assert np.diff(gmm.history).min() > -1e-6


def test_forward_matches_sklearn_score_samples(device):
    points = generate_blobs(300).double()
    reference = SklearnMixture(4, covariance_type="diag", random_state=0).fit(points.numpy())
    gmm = GaussianMixture()
    gmm.mixture = map(torch.tensor, (reference.weights_, reference.means_, reference.covariances_))
    expected = torch.tensor(reference.score_samples(points.numpy()), device=device)
    gmm, points = gmm.to(device), points.to(device)
    torch.testing.assert_close(gmm(points.view(3, 100, 5)), expected.view(3, 100))
    torch.testing.assert_close(gmm(points.split([1, 299])), list(expected.split([1, 299])))
    assert gmm.score(points.split(70)) == pytest.approx(float(expected.mean()))
    assert torch.autograd.gradcheck(gmm, points[:3].requires_grad_())


def test_fit_accepts_list_of_sets_and_ignores_autocast():
    points = generate_blobs()
    expected = GaussianMixture(4, fused=False).fit(points)
    with torch.autocast("cpu"):
        actual = GaussianMixture(4, fused=False).fit(points.split(700))
        log_likelihoods, score = actual(points), actual.score(points)
    assert torch.equal(log_likelihoods, expected(points))
    assert score == expected.score(points)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_state_dict_loads_into_unfitted_mixture(dtype):
    points = generate_blobs(200).to(dtype)
    gmm = GaussianMixture(3).fit(points)
    loaded = torch.nn.Sequential(GaussianMixture())
    loaded.load_state_dict(torch.nn.Sequential(gmm).state_dict())
    restored = GaussianMixture.from_state_dict(gmm.state_dict())
    for other in (loaded[0], restored, copy.deepcopy(gmm), pickle.loads(pickle.dumps(gmm))):
        assert other.components == 3
        assert torch.equal(other(points), gmm(points))


def test_score_follows_changed_state():
    points = generate_blobs(200)
    gmm = GaussianMixture(3).fit(points)
    score = gmm.score(points)
    gmm.mixture.means.add_(5)
    assert gmm.score(points) < score - 1
    assert gmm.double().score(points + 5) == pytest.approx(score, abs=1e-4)


def test_mixture_compiles_and_exports():
    points = generate_blobs(40)
    gmm = GaussianMixture(3).fit(points)
    compiled = torch.compile(gmm, fullgraph=True, backend="aot_eager")
    for function in (compiled, torch.export.export(gmm, (points,)).module()):
        torch.testing.assert_close(function(points + 1), gmm(points + 1))


def test_fit_preserves_variances_far_from_origin(quick_backend):
    centered, shifted = (
        GaussianMixture(6, fused=quick_backend.fused).fit(points.to(quick_backend.device)).mixture
        for points in (generate_blobs(), generate_blobs() + 1e4)
    )
    torch.testing.assert_close(shifted.variances, centered.variances, rtol=0.02, atol=0)


def test_fit_clamps_variance_of_duplicate_points(quick_backend):
    points = torch.cat([generate_blobs(), torch.full((3000, 5), 20.0)]).to(quick_backend.device)
    mixture = GaussianMixture(4, fused=quick_backend.fused).fit(points).mixture
    floor = 1e-4 * float(points.var(0).max())
    assert float(mixture.variances.min()) == pytest.approx(floor, rel=1e-3)


@pytest.mark.parametrize("value", [0.0, 0.37])
def test_fit_to_constant_points_is_finite_and_centered(quick_backend, value):
    points = torch.full((200, 4), value, device=quick_backend.device)
    gmm = GaussianMixture(8, fused=quick_backend.fused).fit(points)
    assert all(part.isfinite().all() for part in gmm.mixture)
    assert np.isfinite(gmm.score(points))
    assert float((gmm.means - value).abs().max()) < 0.02


def test_em_step_reinitializes_empty_components(quick_backend):
    points = generate_blobs().to(quick_backend.device)
    mixture = convert_tensors(generate_mixture(6, 5), quick_backend.device)
    mixture.means[1:] += 500
    floor = compute_variance_floor(points)
    for _ in range(10):
        mixture, _ = run_em_step(points, mixture, floor, quick_backend.fused)
    assert mixture.weights.min() > 0.01
    assert float(mixture.weights.sum()) == pytest.approx(1)
    assert mixture.means.abs().max() < points.abs().max()


def test_fused_em_step_is_independent_of_thread_count():
    points, mixture = generate_blobs(20000), generate_mixture(6, 5)
    results = []
    for thread_count in (1, 3, torch.get_num_threads()):
        torch.set_num_threads(thread_count)
        results.append(run_em_step(points, mixture, 1e-6)[0].means)
        assert torch.get_num_threads() == thread_count
    assert torch.equal(results[0], results[1])


@pytest.mark.parametrize("points", [torch.ones(3, 2), torch.full((9, 2), torch.nan), []])
def test_fit_rejects_too_few_or_nan_points(points):
    with pytest.raises(InputError):
        GaussianMixture(4).fit(points)


@pytest.mark.parametrize(
    "points", [torch.ones(9, 4), torch.ones(5), torch.ones(0, 5), np.ones((9, 5))]
)
def test_score_rejects_wrong_shape_or_type(points):
    with pytest.raises(InputError, match="Expected"):
        GaussianMixture(2).fit(generate_blobs()).score(points)


def test_unfitted_mixture_raises_input_error():
    with pytest.raises(InputError, match="not fitted"):
        GaussianMixture(2)(torch.ones(3, 2))


def test_pca_matches_sklearn(device):
    points = generate_blobs(dimension_count=10) + 50
    actual = apply_projection(points.to(device), fit_pca(points.to(device), 4)).cpu()
    np.testing.assert_allclose(actual, PCA(4).fit_transform(points.double().numpy()), atol=1e-3)
