"""The clustering methods that Song et al. compare."""

from itertools import product

import numpy as np
import pytest
import torch
import transcription
from head_helpers import build_classifier_settings, generate_clustered_vectors
from sklearn.cluster import KMeans, SpectralClustering
from sklearn.metrics import adjusted_rand_score

from subcat_torch.heads.clustering import (
    compute_affinities,
    count_subcategories,
    find_subcategories,
)

METHODS = ["llc", "kmeans", "spectral", "ssc"]


def cluster_vectors(x, method, device="cpu", **changes):
    gram, labels = (torch.tensor(v, device=device) for v in (x @ x.T, np.zeros(len(x), int)))
    settings = build_classifier_settings(clustering=method, **changes)
    return find_subcategories(gram, labels, 1, settings, 0)[0].cpu().numpy()


def test_affinities_use_unsquared_distances_as_in_eq_3(device):
    x, *_ = generate_clustered_vectors([40], noise=0.2)
    actual = compute_affinities(torch.tensor(x @ x.T, device=device)[None], 15, 0.01)[0]
    np.testing.assert_allclose(actual.cpu(), transcription.compute_affinity(x), atol=1e-8)


@pytest.mark.parametrize(
    ("image_count", "expected"), [(1, 1), (30, 1), (39, 2), (50, 2), (80, 4), (108, 5)]
)
def test_count_subcategories_rounds_halves_down(image_count, expected):
    assert count_subcategories(image_count, 20) == expected


@pytest.mark.parametrize("method", METHODS)
def test_clustering_recovers_the_generating_modes(device, method):
    x, *_ = generate_clustered_vectors([60], dimensions=200)
    assert adjusted_rand_score(cluster_vectors(x, method, device), np.arange(60) % 3) == 1


def test_kmeans_and_spectral_clustering_agree_with_scikit_learn():
    x, *_ = generate_clustered_vectors([60], dimensions=12, noise=0.9)
    gamma = 1 / np.mean([np.sum((a - b) ** 2) for a, b in product(x, x)])
    references = {"kmeans": KMeans(3, n_init=10), "spectral": SpectralClustering(3, gamma=gamma)}
    for method, reference in references.items():
        expected = reference.set_params(random_state=0).fit_predict(x)
        assert adjusted_rand_score(cluster_vectors(x, method), expected) > 0.94


def test_sparse_subspace_clustering_separates_subspaces_that_kmeans_cannot():
    random, planes = np.random.default_rng(0), np.arange(60) % 3
    x = np.einsum("nk,nkd->nd", random.normal(size=(60, 3)), random.normal(size=(3, 3, 30))[planes])
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    assert adjusted_rand_score(cluster_vectors(x, "ssc"), planes) == 1
    assert adjusted_rand_score(cluster_vectors(x, "kmeans"), planes) < 0.5


@pytest.mark.parametrize("method", METHODS)
def test_clustering_handles_duplicates_and_zero_vectors(method):
    x, *_ = generate_clustered_vectors([2])
    assert (
        adjusted_rand_score(cluster_vectors(x[np.arange(40) % 2], method), np.arange(40) % 2) == 1
    )
    assert len(cluster_vectors(np.zeros((40, 5)), method)) == 40


def test_clustering_joins_the_nearest_of_excess_graph_components(device):
    random = np.random.default_rng(0)
    component = random.permutation(np.repeat([0, 1, 2, 3], 20))
    centers = np.array([[0, 0], [0, 1], [9, 0], [9, 1]])
    x = centers[component] + 0.01 * random.normal(size=(80, 2))
    gram, labels = (torch.tensor(v, device=device) for v in (x @ x.T, 0 * component))
    actual, _ = find_subcategories(
        gram, labels, 1, build_classifier_settings(subcategory_size=40), 0
    )
    assert len(set(zip(actual.tolist(), component // 2, strict=True))) == len(actual.unique()) == 2
