import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import FIXTURE_DIRECTORY
from kornia.feature import DenseSIFTDescriptor
from scipy.ndimage import gaussian_filter

from subcat_torch import DenseSIFT, InputError
from subcat_torch.features.descriptors import base, pyramid
from subcat_torch.ops.cpu import sift as numba_sift
from subcat_torch.ops.cpu.resize import resize_images

VLFEAT = np.load(FIXTURE_DIRECTORY / "vlfeat.npz")
IMAGE = torch.from_numpy(VLFEAT["image"])[None, None]
SCALES = (1.0, 0.79, 0.63)


def compute_sift(images, backend, **options):
    return DenseSIFT(**options, fused=backend.fused)(images.to(backend.device)).cpu()


def generate_noise(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("bin_size", "step"), [(6, 2), (4, 3), (8, 4), (5, 5)])
def test_sift_matches_vlfeat(backend, bin_size, step):
    actual = compute_sift(IMAGE, backend, bin_size=bin_size, step=step)[0]
    np.testing.assert_allclose(actual, VLFEAT[f"sift_{bin_size}_{step}"], atol=5e-3, rtol=0)


@pytest.mark.parametrize(("bin_size", "step", "root"), [(4, 1, True), (6, 2, False), (5, 3, True)])
def test_sift_matches_kornia(backend, bin_size, step, root):
    reference = DenseSIFTDescriptor(spatial_bin_size=bin_size, stride=step, rootsift=root)
    expected = reference(IMAGE / 255).detach().flatten(2).mT
    actual = compute_sift(
        IMAGE, backend, bin_size=bin_size, step=step, root=root, convention="kornia"
    )
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("seed", range(6))
def test_sift_matches_float64_for_random_geometry(backend, seed):
    random = np.random.default_rng(seed)
    options = {
        "bin_size": int(random.integers(1, 8)),
        "step": int(random.integers(1, 12)),
        "convention": ("vlfeat", "kornia")[seed % 2],
        "root": seed % 3 == 0,
        "scales": (1.0, 0.7),
    }
    images = generate_noise(2, 3, *map(int, random.integers(20, 36, 2)), seed=seed)
    expected = DenseSIFT(**options)(images.double()).float()
    actual = compute_sift(images, backend, **options)
    torch.testing.assert_close(actual**2, expected**2, atol=1e-4, rtol=0)


def test_sift_bin_scaling_smooths_like_vl_phow(quick_backend):
    images = generate_noise(1, 1, 44, 50)
    options = {"scales": (1, 0.79, 0.5, 0.2), "scaling": "bins"}  # the last does not fit
    levels = []
    for bin_size in (6, 8, 12):
        radius = math.ceil(4 * bin_size / 6)
        smoothed = gaussian_filter(images, bin_size / 6, mode="nearest", radius=radius, axes=(2, 3))
        levels.append(compute_sift(torch.from_numpy(smoothed), quick_backend, bin_size=bin_size))
    actual = compute_sift(images, quick_backend, **options)
    torch.testing.assert_close(actual, torch.cat(levels, 1), atol=1e-4, rtol=0)
    positions = torch.tensor([actual.shape[1] - 1, 0, 300])
    torch.testing.assert_close(DenseSIFT(**options).at(images, positions), actual[:, positions])


def test_sift_is_invariant_to_brightness_and_contrast(quick_backend):
    images = generate_noise(1, 1, 40, 40)
    original, dimmed = (compute_sift(i, quick_backend) for i in (images, 0.2 + 0.3 * images))
    torch.testing.assert_close(original, dimmed, atol=1e-5, rtol=0)
    torch.testing.assert_close(original.norm(dim=2), torch.ones(original.shape[:2]))


@pytest.mark.parametrize("root", [False, True])
def test_sift_is_zero_on_resized_flat_image(backend, root):
    flat = torch.full((1, 3, 41, 37), 201, dtype=torch.uint8)
    assert not compute_sift(flat, backend, scales=SCALES, root=root).any()


def test_sift_contrast_floor_is_below_one_gray_level(quick_backend):
    image = torch.full((1, 1, 19, 19), 100, dtype=torch.uint8)
    image[..., 9, 9] += 1
    assert compute_sift(image, quick_backend).norm() == pytest.approx(1)


@pytest.mark.parametrize("size", [(1, 1), (16, 16), (18, 40), (19, 19), (3, 300)])
@pytest.mark.parametrize("convention", ["vlfeat", "kornia"])
def test_sift_enlarges_small_images(quick_backend, size, convention):
    descriptors = compute_sift(
        generate_noise(1, 1, *size), quick_backend, scales=SCALES, convention=convention
    )
    assert descriptors.shape[1] >= 1
    expected_norms = torch.full(descriptors.shape[:2], 0.0 if size == (1, 1) else 1.0)
    torch.testing.assert_close(descriptors.norm(dim=2), expected_norms)


def test_sift_count_matches_song_et_al():
    sift = DenseSIFT(scales=[2 ** (-i / 3) for i in range(5)])
    assert round(sift.count(384, 512), -3) == 107_000


def test_sift_at_matches_forward(quick_backend):
    sift = DenseSIFT(scales=SCALES, fused=quick_backend.fused)
    images = generate_noise(2, 3, 50, 60).to(quick_backend.device)
    positions = torch.tensor([sift.count(50, 60) - 1, 0, 17, 5])
    torch.testing.assert_close(sift.at(images, positions), sift(images)[:, positions])


def test_sift_gradient_is_finite_in_flat_regions():
    images = generate_noise(1, 1, 30, 50)
    images[..., :28] = 0.5
    images.requires_grad_()
    DenseSIFT(root=True)(images)[..., ::3].sum().backward()
    assert images.grad.isfinite().all()
    assert images.grad.any()


def test_sift_rejects_nan_pixel():
    images = generate_noise(1, 1, 30, 30)
    images[0, 0, 3, 3] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        DenseSIFT()(images)


@pytest.mark.parametrize("seed", range(8))
def test_resize_images_matches_torch(seed):
    random = np.random.default_rng(seed)
    shape, size = (tuple(map(int, 2 ** random.uniform(1, 9, 2))) for _ in range(2))
    images = random.random((2, *shape), np.float32)
    expected = F.interpolate(torch.from_numpy(images)[None], size, mode="bilinear", antialias=True)
    np.testing.assert_allclose(resize_images(images, size), expected[0], atol=2e-6)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_sift_of_bytes_matches_floats(memory_format):
    images = (255 * generate_noise(3, 3, 41, 37)).byte().contiguous(memory_format=memory_format)
    sift = DenseSIFT(4, 3, SCALES)
    torch.testing.assert_close(sift(images), sift(images / 255), atol=1e-5, rtol=0)


LOAD_ORDER_SCRIPT = """
import sys, torch, zlib
from subcat_torch import DenseSIFT
sift = DenseSIFT(4, 4, (1, 0.7), root=True)
sift(torch.rand(1, 1, int(sys.argv[1]), 64))
image = torch.rand(1, 1, 64, 64, generator=torch.Generator().manual_seed(0))
print(zlib.crc32(sift(image).numpy().tobytes()))
"""


def test_sift_is_independent_of_the_order_in_which_kernels_load():
    command = [sys.executable, "-c", LOAD_ORDER_SCRIPT]
    first, second = (subprocess.check_output([*command, height]) for height in ("2000", "64"))
    assert first == second


@pytest.mark.parametrize("convention", ["vlfeat", "kornia"])
def test_sift_of_small_images_equals_banded_path(monkeypatch, convention):
    images, sift = generate_noise(3, 1, 50, 43), DenseSIFT(4, 3, (1.2, 1, 0.6), convention)
    expected = sift(images)
    monkeypatch.setattr("subcat_torch.features.descriptors.sift.MAX_SMALL_PIXELS", 0)
    monkeypatch.delattr(numba_sift, "compute_pyramids")
    torch.testing.assert_close(sift(images), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("convention", ["vlfeat", "kornia"])
@pytest.mark.parametrize(("bin_size", "step"), [(6, 2), (4, 3), (2, 9)])
def test_sift_is_independent_of_band_and_block_length(monkeypatch, convention, bin_size, step):
    images, sift = (
        generate_noise(2, 3, 97, 60),
        DenseSIFT(bin_size, step, (1, 0.6, 1.2), convention),
    )
    expected = sift.at(images, torch.arange(sift.count(97, 60)))
    monkeypatch.setattr(numba_sift, "_plan_bands", numba_sift._plan_bands.__wrapped__)
    monkeypatch.setattr(numba_sift, "BAND_BYTES", 1)
    monkeypatch.setattr(numba_sift, "MIN_BAND_TO_OVERLAP", 1)
    monkeypatch.setattr(base, "BLOCK_UNIT", 50)
    monkeypatch.setattr(pyramid, "GRAY_STRIP_PIXELS", 700)
    *full, last = sift.blocks(images)
    assert {block.shape[1] for block in full} == {50 * base.CPU_BLOCK_UNITS}
    torch.testing.assert_close(torch.cat([*full, last], 1), expected)
