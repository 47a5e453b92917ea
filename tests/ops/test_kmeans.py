"""k-means against scikit-learn."""

import numpy as np
import pytest
import torch
from helpers import FIXTURE_DIRECTORY
from mixture_helpers import generate_blobs
from sklearn.cluster import KMeans

from subcat_torch.ops.kmeans import fit_kmeans, fit_large_kmeans, sum_by_cluster

POINTS = np.load(FIXTURE_DIRECTORY / "vlfeat.npz")["points"]


def test_kmeans_reaches_sklearn_optimum(device):
    points = generate_blobs()
    restarts = points.expand(8, -1, -1).to(device)
    centers, labels, inertia = fit_kmeans(restarts, 6, 20, torch.Generator().manual_seed(0))
    expected = KMeans(6, n_init=8, random_state=0).fit(points.numpy()).inertia_
    assert float(inertia.min()) == pytest.approx(expected, rel=1e-3)
    assert torch.equal(labels, torch.cdist(restarts.double(), centers.double()).argmin(2))


@pytest.mark.parametrize("iterations", [0, 1])
def test_kmeans_labels_match_final_centers_before_convergence(iterations, device):
    points = generate_blobs(separation=0.5)[None].double().to(device)
    centers, labels, _ = fit_kmeans(points, 6, iterations, torch.Generator().manual_seed(0))
    assert torch.equal(labels, torch.cdist(points, centers).argmin(2))


def test_large_kmeans_matches_sklearn_from_same_initialization(device):
    points = torch.tensor(POINTS, device=device).double()
    initial, actual = (fit_large_kmeans(points, 12, iterations, 0).cpu() for iterations in (0, 3))
    reference = KMeans(12, init=initial.numpy(), n_init=1, max_iter=3, tol=0)
    reference.fit(POINTS.astype(float))
    np.testing.assert_allclose(actual, reference.cluster_centers_, atol=1e-9)


def test_large_kmeans_gives_duplicate_points_one_center():
    points = torch.cat([torch.zeros(3000, 20), torch.tensor(POINTS)])
    assert len(fit_large_kmeans(points, 50, 2, 0).unique(dim=0)) == 50


@pytest.mark.parametrize("cluster_count", [5, 1100])
def test_sum_by_cluster_matches_one_hot_product(cluster_count, device):
    torch.manual_seed(0)
    values, labels = torch.randn(2, 70, 3), torch.randint(cluster_count, (2, 70))
    one_hot = torch.nn.functional.one_hot(labels, cluster_count).float().mT
    sums, counts = sum_by_cluster(values.to(device), labels.to(device), cluster_count)
    torch.testing.assert_close(sums.cpu(), one_hot @ values)
    torch.testing.assert_close(counts.cpu(), one_hot.sum(2, keepdim=True))
