"""Top-k selection against torch, and the nearest centers against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors

from subcat_torch.ops import nearest


@pytest.mark.parametrize("k", [1, 5])
def test_center_search_matches_sklearn(device, k, monkeypatch):
    monkeypatch.setattr(nearest, "CPU_BLOCK_SCORES", 70 * 300)
    monkeypatch.setattr(nearest, "MIN_BLOCK_ROWS", 1)
    points, centers = np.random.default_rng(0).normal(size=(2, 300, 16)).astype("f4")
    search = nearest.CenterSearch(torch.tensor(centers, device=device))
    actual = search(torch.tensor(points, device=device), k)
    expected = NearestNeighbors().fit(centers).kneighbors(points, k, return_distance=False)
    np.testing.assert_array_equal(actual.cpu(), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("length", "k"), [(1, 1), (7, 7), (128, 6), (129, 6), (40, 1)])
def test_select_top_k_matches_topk(dtype, length, k):
    torch.manual_seed(length)
    scores = (torch.randn(3, 50, length) * 10.0 ** torch.randint(-9, 9, (3, 50, 1))).to(dtype)
    scores[0] = scores[0].sign()  # ties, zeros and padding
    scores[1, :, ::2] = 0
    scores[2, :, k:] = -torch.inf
    indices = nearest.select_top_k(scores.transpose(0, 1).clone(), k).transpose(0, 1)
    assert torch.equal(scores.gather(2, indices), scores.topk(k).values)
    assert (indices.sort().values.diff() > 0).all()
