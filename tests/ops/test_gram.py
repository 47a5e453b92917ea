"""Gram matrices of additive kernels."""

import pytest
import torch

from subcat_torch.ops.gram import (
    BLOCK_COLUMNS,
    BLOCK_ROWS,
    CHI2_MIN_TRANSPOSED_COLUMNS,
    compute_chi2_products,
    compute_cross_gram,
    compute_training_gram,
    pack_lower_triangle,
    unpack_lower_triangle,
)
from subcat_torch.ops.groups import compute_squared_distances


def test_gram_preserves_distances_between_near_duplicates(device):
    torch.manual_seed(0)
    x = torch.nn.functional.normalize(torch.rand(80, 8192)).to(device)
    x[1:3] = x[0] + 1e-7 * torch.randn(2, 8192, device=device)
    gram = compute_training_gram(x[1:])
    cross, norms = compute_cross_gram(x[[0, *range(3, 80)]], x[1:])
    between_rows, to_query = (
        compute_squared_distances(gram)[0, 1],
        norms[0] + gram[0, 0] - 2 * cross[0, 0],
    )
    assert float(between_rows.sqrt()) == pytest.approx(float((x[1] - x[2]).norm()), rel=1e-3)
    assert float(to_query.sqrt()) == pytest.approx(float((x[0] - x[1]).norm()), rel=1e-3)
    assert torch.equal(gram, gram.T)


@pytest.mark.parametrize(
    "column_count", [CHI2_MIN_TRANSPOSED_COLUMNS - 1, CHI2_MIN_TRANSPOSED_COLUMNS, 1100]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_chi2_handles_zeros_and_signs_on_every_path(column_count, dtype, requires_grad):
    torch.manual_seed(0)
    x, y = (
        torch.randn(n, 11, dtype=dtype) * (torch.rand(n, 11) > 0.3) for n in (130, column_count)
    )
    expected = (2 * x[:, None] * y / (x[:, None].abs() + y.abs())).nan_to_num().sum(2)
    torch.testing.assert_close(compute_chi2_products(x.requires_grad_(requires_grad), y), expected)


def test_tiles_and_column_blocks_cover_every_product(device):
    torch.manual_seed(0)
    x = torch.randn(600, BLOCK_COLUMNS + 8, device=device).half()
    expected = x.double() @ x.double().T
    cross, norms = compute_cross_gram(x[:300], x, exact=True)
    torch.testing.assert_close((cross, norms), (expected[:300], expected.diagonal()[:300]))
    torch.testing.assert_close(compute_training_gram(x), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [1, 2, BLOCK_ROWS + 3])
def test_lower_triangle_restores_a_symmetric_matrix(size, device):
    matrix = torch.rand(size, size, device=device)
    values = pack_lower_triangle(gram := matrix + matrix.T)
    assert torch.equal(values, gram[tuple(torch.tril_indices(size, size))])
    assert torch.equal(unpack_lower_triangle(values), gram)
