"""Sparse codes from inner products."""

import numpy as np
import pytest
import torch
from head_helpers import generate_clustered_vectors
from sklearn.linear_model import Lasso

from subcat_torch.ops.llc import compute_fidelity_weights, compute_sparse_codes


@pytest.mark.parametrize(("dimensions", "noise"), [(300, 3.0), (300, 0.3), (10, 0.8)])
def test_sparse_codes_match_lasso(device, dimensions, noise):
    x, *_ = generate_clustered_vectors([30], dimensions=dimensions, noise=noise)
    blocks = torch.tensor(x @ x.T, device=device)[None]
    codes, weight = (
        compute_sparse_codes(blocks)[0].cpu().numpy(),
        float(compute_fidelity_weights(blocks)),
    )
    lasso = Lasso(1 / (weight * dimensions), fit_intercept=False, tol=1e-10, max_iter=10**5)
    for i in range(0, 30, 7):
        expected = np.insert(lasso.fit(np.delete(x, i, 0).T, x[i]).coef_, i, 0)
        np.testing.assert_allclose(codes[:, i], expected, atol=2e-3)
