import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from subcat_torch.ops import onednn
from subcat_torch.ops.dispatch import get_fused_kernels, uses_triton

pytestmark = pytest.mark.skipif(not onednn.AVAILABLE, reason="needs oneDNN on x86")
ROWS = torch.randn(onednn.MIN_ROW_COUNT, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def layer():
    layer = nn.Linear(8, 4).requires_grad_(False)
    onednn.PackedLinear.convert(layer, torch.float32, gelu=True)
    layer(ROWS)
    return layer


def assert_matches_parameters(layer):
    torch.testing.assert_close(layer(ROWS), F.gelu(F.linear(ROWS, layer.weight, layer.bias)))


def test_packed_linear_follows_its_parameters(layer):
    layer.weight.mul_(2)
    assert_matches_parameters(layer)
    layer.load_state_dict(nn.Linear(8, 4).state_dict())
    assert_matches_parameters(layer)
    assert_matches_parameters(copy.deepcopy(layer))


def test_linear_layers_propagate_gradients(layer):
    bias, rows = torch.zeros(4, requires_grad=True), ROWS.clone().requires_grad_()
    onednn.linear(ROWS, layer.weight, bias).sum().backward()
    assert (bias.grad == len(ROWS)).all()
    (actual,) = torch.autograd.grad(layer(rows).sum(), rows)
    (expected,) = torch.autograd.grad(F.gelu(F.linear(rows, layer.weight, layer.bias)).sum(), rows)
    torch.testing.assert_close(actual, expected)


def test_export_takes_the_portable_path(layer, triton_device):
    class Network(nn.Module):
        def forward(self, rows):
            assert get_fused_kernels("mixture", rows, rows.dtype) is None
            assert not uses_triton(triton_device)
            return layer(rows) + onednn.linear(rows, layer.weight)

    program = torch.export.export(Network(), (ROWS,), strict=True)
    assert "mkldnn" not in str(program.graph)
    torch.testing.assert_close(program.module()(ROWS), layer(ROWS) + F.linear(ROWS, layer.weight))
