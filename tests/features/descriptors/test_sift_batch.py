"""Dense SIFT of images of unequal sizes, on Triton's kernels: interpreted, or on a real GPU."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fake_cuda import GPU, FakeCudaMode
from helpers import compute_cosine, generate_grain

from subcat_torch import DenseSIFT, FisherEncoder
from subcat_torch.features.pooling import pool_features
from subcat_torch.ops import memory, ragged
from subcat_torch.ops.image_batch import as_image_batch
from subcat_torch.ops.ragged import PackedImages

pytest.importorskip("triton")

FLOAT16_EPSILON = 2**-11
SIFT_OPTIONS = {
    "shrinking": {"bin_size": 4, "step": 4, "scales": (1, 0.6), "root": True},
    "enlarging": {"bin_size": 6, "step": 5, "scales": (1.26,), "convention": "kornia"},
    "bins": {"bin_size": 3, "step": 4, "scales": (1, 0.6), "scaling": "bins"},
}


@pytest.fixture
def device(triton_device):
    return triton_device


def generate_image(height, width, seed):
    channels = [
        generate_grain(seed, channel, max(height, width))[:height, :width] for channel in range(3)
    ]
    return torch.from_numpy(np.stack(channels, 2)).permute(2, 0, 1)


def compute_reference(sift, image):
    return sift(image[None].double() / (255 if image.dtype == torch.uint8 else 1))[0]


def move_encoder(device, encoder):
    state = {name: tensor.float().to(device) for name, tensor in encoder.state_dict().items()}
    return FisherEncoder.from_state_dict(state, occupancy=0.15)


def encode_images(sift, encoders, images, device):
    pooling_bytes = max(encoder.chunk_bytes for encoder in encoders)
    batch = as_image_batch(images).to(device)
    return pool_features(encoders, sift.forward_features(batch, pooling_bytes))


# The second has float pixels, and the last is too small for a descriptor.
IMAGES = [generate_image(24, 29, 0), generate_image(23, 17, 1) / 255, generate_image(7, 9, 2)]


def test_resize_planes_matches_torch(device):
    from subcat_torch.ops.cuda.planes import resize_planes

    source_sizes = np.array([(40, 33), (5, 7), (9, 9), (1, 1), (3, 90)])
    target_sizes = np.array([(28, 23), (13, 18), (9, 9), (4, 4), (4, 5)])
    images = [torch.rand(*size) for size in source_sizes.tolist()]
    values = torch.cat([p.view(-1, 1) for p in images]).to(device)
    expected = [
        F.interpolate(p[None, None].double(), size, mode="bilinear", antialias=True).view(-1, 1)
        for p, size in zip(images, target_sizes.tolist(), strict=True)
    ]
    actual = resize_planes(PackedImages.from_sizes(values, *source_sizes.T), *target_sizes.T).values
    torch.testing.assert_close(actual.cpu(), torch.cat(expected).float(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("kind", SIFT_OPTIONS)
def test_sample_matches_float64(device, kind):
    sift, random = DenseSIFT(**SIFT_OPTIONS[kind]), np.random.default_rng(0)
    positions = [random.permutation(sift.count(*image.shape[1:]))[:20] for image in IMAGES]
    samples = sift.sample(as_image_batch(IMAGES).to(device), positions)
    for image, image_positions, actual in zip(IMAGES, positions, samples, strict=True):
        expected = compute_reference(sift, image)[image_positions].float()
        torch.testing.assert_close(
            actual.cpu() ** 2, expected**2, atol=1e-6, rtol=8 * FLOAT16_EPSILON
        )


def test_fisher_vectors_match_float64_for_any_batch_and_budget(device, monkeypatch):
    # The interpreter multiplies with NumPy, whose AVX2 BLAS rounds a row by its index in the tile.
    monkeypatch.setattr(np, "matmul", partial(np.einsum, "ik,kj->ij"))
    sift = DenseSIFT(**SIFT_OPTIONS["shrinking"])
    points = compute_reference(sift, generate_image(90, 90, 3))
    codebooks = [FisherEncoder.fit(points, components, 12, 2) for components in (4, 3)]
    encoders = [move_encoder(device, codebook) for codebook in codebooks]
    batched = encode_images(sift, encoders, IMAGES, device)
    for codebook, vectors in zip(codebooks, batched, strict=True):
        reference = FisherEncoder(codebook.mixture, codebook.projection, occupancy=0.15)
        for image, vector in zip(IMAGES, vectors, strict=True):
            assert compute_cosine(vector, reference(compute_reference(sift, image))) > 0.99999

    monkeypatch.setattr(memory, "MAX_BLOCK_BYTES", 1)  # one chunk of one level per block
    (blockwise,) = encode_images(sift, encoders[:1], [IMAGES[2], IMAGES[0]], device)
    torch.testing.assert_close(blockwise, batched[0][[2, 0]], atol=1e-8, rtol=0)


@pytest.mark.cuda
def test_sift_batch_does_not_synchronize_and_matches_float64_at_full_size():
    device, sift = torch.device("cuda", 0), DenseSIFT(scales=[2 ** (-i / 3) for i in range(5)])
    images = [generate_image(*size, 0) for size in ((384, 512), (640, 301), (72, 72))]
    reference = FisherEncoder.fit(compute_reference(sift, images[0].to(device)), 256, iterations=5)
    encoder = move_encoder(device, reference)
    encode_images(sift, [encoder], images, device)  # compiles
    torch.cuda.set_sync_debug_mode("error")
    try:
        (vectors,) = encode_images(sift, [encoder], images, device)
        sift.sample(as_image_batch(images).to(device), [np.arange(9)] * 3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    reference.occupancy = encoder.occupancy
    for image, vector in zip(images, vectors, strict=True):
        assert compute_cosine(vector, reference(compute_reference(sift, image.to(device)))) > 0.999


def test_sift_batch_splits_a_level_across_chunks_and_blocks(device, monkeypatch):
    monkeypatch.setitem(ragged.CHUNK_LENGTHS, torch.float16, 40)
    monkeypatch.setattr(memory, "MAX_BLOCK_BYTES", 2**16)  # two chunks
    sift, images = (
        DenseSIFT(bin_size=2, step=1),
        [generate_image(16, 17, 0), generate_image(9, 12, 1)],
    )
    codebook = FisherEncoder.fit(compute_reference(sift, generate_image(30, 30, 3)), 3, 8, 2)
    (vectors,) = encode_images(sift, [move_encoder(device, codebook)], images, device)
    reference = FisherEncoder(codebook.mixture, codebook.projection, occupancy=0.15)
    for image, vector in zip(images, vectors, strict=True):
        assert compute_cosine(vector, reference(compute_reference(sift, image))) > 0.99999


@pytest.mark.parametrize("kind", SIFT_OPTIONS)
def test_sift_batch_values_and_positions_match_portable_path(device, monkeypatch, kind):
    monkeypatch.setitem(ragged.CHUNK_LENGTHS, torch.float16, 7)
    images = [*IMAGES, IMAGES[0][:1, 2:]]  # the last has a single channel
    batch, portable = (
        as_image_batch(images).to(device),
        DenseSIFT(**SIFT_OPTIONS[kind], fused=False),
    )
    # Blocks hold three chunks, so they start and end inside levels.
    blocks = list(DenseSIFT(**SIFT_OPTIONS[kind]).forward_features(batch, 2**30))
    assert len(blocks) > 1
    assert {block.values.dtype for block in blocks} == {torch.float16}
    for index, image in enumerate(images):
        references = list(portable.forward_features(as_image_batch([image])))
        for field, tolerance in (("values", 5e-3), ("centers", 0), ("scales", 0)):
            parts = [getattr(block, field)[block.image_indices == index] for block in blocks]
            expected = torch.cat([getattr(block, field) for block in references])
            actual = torch.cat(parts).float().cpu()
            torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def test_sift_batch_accepts_stacked_images(device):
    images = torch.stack([generate_image(15, 18, seed) for seed in range(2)])
    sift = DenseSIFT(bin_size=3, step=4)
    (block,) = sift.forward_features(as_image_batch(images.to(device)), 1)
    expected = sift(images.double() / 255).flatten(0, 1).float()
    torch.testing.assert_close(block.values.float().cpu(), expected, atol=1e-3, rtol=0)


def test_sift_batch_is_bypassed_for_gradients_and_float64(device):
    sift, image = DenseSIFT(bin_size=3, step=4), (IMAGES[0] / 255).to(device)
    (block,) = sift.forward_features(as_image_batch([image.double()]), 1)
    assert block.values.dtype == torch.float64
    (block,) = sift.forward_features(as_image_batch([image.requires_grad_()]), 1)
    assert block.values.requires_grad


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU is checked instead")
def test_sift_batch_launch_count_is_constant_without_synchronization():
    sift = DenseSIFT(scales=(1, 0.5))

    def extract_features(sizes):
        images = [torch.zeros(*size, 3, dtype=torch.uint8).permute(2, 0, 1) for size in sizes]
        batch = as_image_batch(images).to(GPU)
        sift.sample(batch, [np.arange(1)] * len(sizes))
        return [block.centers for block in sift.forward_features(batch, 1)]

    with FakeCudaMode(metered=True, shapes_only=True) as mode:
        small, large = (
            mode.meter.measure_counts(extract_features, sizes)
            for sizes in ([(72, 72)], [(40 + 9 * index, 90) for index in range(9)] + [(1, 1)])
        )
    assert small == large
    assert small["launches"] and "syncs" not in small
