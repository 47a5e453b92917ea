"""Nearest-neighbor search from inner products."""

import pytest
import torch

from subcat_torch.ops.knn import find_nearest_members


@pytest.mark.parametrize("method", ["gram", "faiss"])
@pytest.mark.parametrize(("dimensions", "noise"), [(3, 1.0), (500, 1.0), (500, 1e-4)])
def test_nearest_members_match_a_search_in_feature_space(device, method, dimensions, noise):
    torch.manual_seed(0)
    members, queries = (1 + noise * torch.randn(4, n, dimensions).double() for n in (25, 30))
    valid = torch.arange(25) < torch.tensor([25, 9, 2, 0])[:, None]
    inputs = (part.to(device) for part in (members @ members.mT, queries @ members.mT, valid))
    distances = (queries[:, :, None] - members[:, None]).norm(dim=3)
    expected = distances.masked_fill(~valid[:, None], torch.inf).topk(6, largest=False)
    expected = expected.indices.masked_fill(expected.values.isinf(), -1)
    assert torch.equal(find_nearest_members(*inputs, 6, method).cpu(), expected)
