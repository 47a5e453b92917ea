"""The cache of derived values, on a CPU and under the rules for a GPU."""

import pytest
import torch

from subcat_torch.features.module_state import DerivedCache


class DeviceTensor(torch.Tensor):
    """A CPU tensor that the cache treats as a GPU's."""

    is_cpu = False


@pytest.fixture(params=[torch.Tensor, DeviceTensor])
def tensor(request):
    return torch.arange(6.0).view(2, 3).clone().as_subclass(request.param)


def test_cache_reuses_value_until_tensor_or_option_changes(tensor):
    cache = DerivedCache()
    value = cache.get([tensor], object)
    cache.verify()
    assert cache.get([tensor], object) is value
    tensor.add_(1)
    updated = cache.get([tensor], object)
    assert updated is not value
    assert cache.get([tensor], object) is updated
    assert cache.get([tensor], object, (1,)) is not updated


def test_cache_detects_write_through_data(tensor):
    cache = DerivedCache()
    value = cache.get([tensor], object)
    tensor.data[1, 2] = 0
    if not tensor.is_cpu:
        cache.verify()
    assert cache.get([tensor], object) is not value


def test_cache_detects_fused_optimizer_step(tensor):
    cache, optimizer = DerivedCache(), torch.optim.Adam([tensor.requires_grad_()], fused=True)
    value = cache.get([tensor], object)
    tensor.grad = torch.ones_like(tensor)
    optimizer.step()
    assert cache.get([tensor], object) is not value


def test_cache_detects_change_of_inference_tensor(tensor):
    with torch.inference_mode():
        cache, tensor = DerivedCache(), tensor.clone()
        value = cache.get([tensor], object)
        assert cache.get([tensor.add_(1)], object) is not value


def test_cache_detects_change_of_noncontiguous_tensor(tensor):
    cache, transposed = DerivedCache(), tensor.T
    value = cache.get([transposed], object)
    assert cache.get([transposed.add_(1)], object) is not value
