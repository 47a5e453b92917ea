"""Block-wise quantization."""

import pytest
import torch
import torch.nn.functional as F

from subcat_torch.ops import quantization
from subcat_torch.ops.quantization import BlockQuantizer


def generate_vectors(length, device="cpu"):
    """Return signed square roots, with rows from zero through subnormal to unit entries."""
    values = torch.randn(40, length, generator=torch.Generator().manual_seed(0))
    factors = torch.logspace(-9, 0, 40)[:, None]
    return (values.sign() * values.abs().sqrt() * factors).half().to(device)


@pytest.mark.parametrize("bits", [2, 3, 4, 5])
@pytest.mark.parametrize(("block_count", "block_size", "tail"), [(8, 64, 4), (6, 27, 0), (2, 1, 1)])
def test_quantized_vectors_survive_packing(
    bits, block_count, block_size, tail, device, monkeypatch
):
    monkeypatch.setattr(quantization, "CPU_TASK_VALUES", 1000)
    quantizer, length = BlockQuantizer(bits, block_count, block_size), block_count * block_size
    vectors = generate_vectors(length + tail, device)
    quantized = quantizer.quantize(vectors)
    packed = quantizer.pack(quantized)
    assert packed["codes"].shape == (40, bits, 8 * -(-length // 64))
    assert torch.equal(quantizer.unpack(packed), quantized)
    assert torch.equal(quantized[:, length:], vectors[:, length:])
    assert torch.equal(quantizer.quantize(vectors[-1:]), quantized[-1:])


@pytest.mark.parametrize(("bits", "min_cosine"), [(2, 0.96), (3, 0.99), (4, 0.997), (5, 0.9993)])
def test_quantization_preserves_direction_and_block_norms(bits, min_cosine):
    vectors = generate_vectors(4096)[-15:]
    quantized = BlockQuantizer(bits, 64, 64).quantize(vectors)
    assert F.cosine_similarity(quantized.float(), vectors.float()).min() > min_cosine
    actual, expected = (x.float().view(-1, 64).norm(dim=1) for x in (quantized, vectors))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)


def test_bit_planes_have_the_documented_layout():
    codes = torch.randint(8, (128,), generator=torch.Generator().manual_seed(0))
    planes = BlockQuantizer(3, 1, 128).pack((2 * codes[None] - 7).half())["codes"][0]
    bits = planes[:, None] >> torch.arange(8)[:, None] & 1  # plane, bit, byte
    assert torch.equal(bits.flatten(1), codes >> torch.arange(3)[:, None] & 1)


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_pack_refuses_a_modified_entry(factor):
    quantizer = BlockQuantizer(3, 8, 16)
    quantized = quantizer.quantize(generate_vectors(128))
    quantized[-1, 5] *= factor
    assert quantizer.pack(quantized) is None
