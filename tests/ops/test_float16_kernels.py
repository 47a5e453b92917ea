"""The float16 kernels against float64, in Triton's interpreter or on a GPU."""

import numpy as np
import pytest
import torch
from helpers import compute_cosine, generate_grain

from subcat_torch import DenseSIFT, FisherEncoder, GaussianMixture
from subcat_torch.features.pooling import pool_features
from subcat_torch.ops import dispatch
from subcat_torch.ops.image_batch import as_image_batch

pytest.importorskip("triton")

MIN_COSINE = 0.999


def generate_image(seed, side=40):
    return torch.from_numpy(generate_grain(seed, seed % 3, side)).expand(3, -1, -1).clone()


def compute_reference(sift, image):
    return sift(image[None].double() / 255)[0]


def sample_descriptors(sift, images, indices, device):
    return sift.sample(as_image_batch(images).to(device), indices)


@pytest.mark.parametrize(
    ("component_count", "dimension_count", "convention", "root"),
    [(1, 3, "vlfeat", True), (8, 24, "kornia", False), (40, 80, "vlfeat", True)],
)
def test_vectors_match_float64_with_flat_regions(
    triton_device, component_count, dimension_count, convention, root
):
    sift = DenseSIFT(bin_size=3, step=2, convention=convention, root=root)
    images = [generate_image(seed) for seed in range(12)]
    for image in images[::2]:
        image[..., 18:] = 128
    samples = torch.cat([compute_reference(sift, image) for image in images[2:]])
    reference = FisherEncoder.fit(samples, component_count, dimension_count, iterations=5)
    encoder = FisherEncoder.from_state_dict(reference.state_dict()).to(triton_device, torch.float32)
    batch = as_image_batch(images[:2]).to(triton_device)
    blocks = list(sift.forward_features(batch, encoder.chunk_bytes))
    assert {block.values.dtype for block in blocks} == {torch.float16}
    (vectors,) = pool_features([encoder], blocks)
    (block,) = blocks
    by_segment = encoder.finalize(encoder.accumulate(block, block.image_indices, 2))
    assert compute_cosine(by_segment, vectors) > 1 - 1e-6
    for image, vector in zip(images, vectors, strict=False):
        assert compute_cosine(vector, reference(compute_reference(sift, image))) > MIN_COSINE


@pytest.mark.parametrize(("bin_size", "step"), [(1, 1), (2, 7), (12, 12), (17, 5)])
def test_descriptors_match_float64_for_any_cell_filter(triton_device, bin_size, step):
    """Bins of 17 pixels need more than one tile of pixels for each tile of cells."""
    sift, image = DenseSIFT(bin_size, step), generate_image(0, side=75)
    expected = compute_reference(sift, image)
    positions = np.random.default_rng(0).permutation(len(expected))[:64]
    (actual,) = sample_descriptors(sift, [image], [positions], triton_device)
    torch.testing.assert_close(actual.cpu(), expected[positions].float(), atol=1e-3, rtol=0)


def test_contrast_floor_separates_one_gray_level_from_a_flat_image(triton_device):
    flat = torch.full((3, 19, 19), 100, dtype=torch.uint8)
    faint = flat.clone()
    faint[:, 9, 9] += 1
    descriptors = sample_descriptors(DenseSIFT(), [flat, faint], [np.arange(1)] * 2, triton_device)
    assert [float(d.norm()) for d in descriptors] == pytest.approx([0, 1], abs=1e-3)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e4, 1), (0, 1e-6), (0, 1e6)])
def test_em_matches_float64_at_any_offset_and_scale(triton_device, offset, scale):
    generator = torch.Generator().manual_seed(0)
    centers = 4 * torch.randn(4, 6, generator=generator)
    points = (centers.repeat(100, 1) + torch.randn(400, 6, generator=generator)) * scale + offset
    expected = GaussianMixture(4, iterations=3, fused=False).fit(points.double())
    actual = GaussianMixture(4, iterations=3, use_float16=True).fit(points.to(triton_device))
    assert actual.history == pytest.approx(expected.history, abs=0.02)
    means, variances = (part.double().cpu() for part in actual.mixture[1:])
    torch.testing.assert_close(means, expected.mixture.means, atol=5e-3 * scale, rtol=0)
    torch.testing.assert_close(variances, expected.mixture.variances, atol=0, rtol=5e-3)


def test_self_check_passes(triton_device):
    assert dispatch._passes_self_check.__wrapped__(triton_device)


def test_self_check_detects_a_wrong_kernel(triton_device, monkeypatch):
    monkeypatch.setattr("subcat_torch.ops.cuda.mixture.LOG2_E", 1.5)
    with pytest.warns(RuntimeWarning, match="portable code runs instead.*relative error"):
        assert not dispatch._passes_self_check.__wrapped__(triton_device)


def test_failed_self_check_selects_the_portable_code(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for passes in (True, False):
        monkeypatch.setattr(dispatch, "_passes_self_check", lambda _, passes=passes: passes)
        assert dispatch.uses_triton(torch.device("cuda", 0)) == passes
