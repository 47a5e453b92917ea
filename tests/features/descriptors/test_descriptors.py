import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fake_cuda import GPU, FakeCudaMode, is_on_gpu
from helpers import ROOT
from numpy.lib.stride_tricks import sliding_window_view
from omegaconf import OmegaConf
from pydantic import TypeAdapter
from scipy import ndimage, signal
from skimage.feature import local_binary_pattern
from sklearn.feature_extraction.image import extract_patches_2d

from subcat_torch import InputError
from subcat_torch.config.descriptors import DescriptorSettings
from subcat_torch.features.descriptors import windows
from subcat_torch.features.descriptors.base import BLOCK_UNIT
from subcat_torch.features.descriptors.factory import build_descriptor

SIZES = {"lm": 48, "mr8": 8, "patch3": 9, "patch7": 49, "patch3_rgb": 27, "lbp": 54, "lbp_vq": 59}
for_each_descriptor = pytest.mark.parametrize("name", SIZES)


def load_descriptor(name, **overrides):
    values = OmegaConf.to_container(OmegaConf.load(ROOT / "conf" / "descriptor" / f"{name}.yaml"))
    return build_descriptor(
        TypeAdapter(DescriptorSettings).validate_python(values | overrides), True
    )


def generate_noise(*shape, levels=256):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(levels, shape, generator=generator, dtype=torch.uint8)


def standardize_image(image):
    gray = image[0, 0].double().numpy()
    return (gray - gray.mean()) / gray.std()


def apply_weber_gain(vectors):
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return (vectors * np.log(1 + norms / 0.03) / norms).reshape(-1, vectors.shape[-1])


def build_reference_filters(name):
    x, y = np.meshgrid(np.arange(-24, 25), np.arange(24, -25, -1))

    def compute_gaussian(t, sigma, order=0):
        factor = [1, -t / sigma**2, (t**2 - sigma**2) / sigma**4][order]
        return factor * np.exp(-(t**2) / (2 * sigma**2))

    def build_gaussian(sigma):
        return compute_gaussian(x, sigma) * compute_gaussian(y, sigma)

    def build_laplacian(sigma):
        return compute_gaussian(x, sigma, 2) * compute_gaussian(y, sigma) + compute_gaussian(
            x, sigma
        ) * compute_gaussian(y, sigma, 2)

    bank = []
    for order in (1, 2):
        for sigma in (2**0.5, 2, 8**0.5) if name == "lm" else (1, 2, 4):
            for degrees in range(0, 180, 30):
                rotated = (x + 1j * y) * np.exp(1j * np.radians(degrees))
                bank.append(
                    compute_gaussian(rotated.real, 3 * sigma)
                    * compute_gaussian(rotated.imag, sigma, order)
                )
    if name == "lm":
        for sigma in (2**0.5, 2, 8**0.5, 4):
            bank += [build_gaussian(sigma), build_laplacian(sigma), build_laplacian(3 * sigma)]
    else:
        bank += [build_gaussian(10), build_laplacian(10)]
    return [(f - f.mean()) / np.abs(f - f.mean()).sum() for f in bank]


def reduce_responses(name, responses):
    if name == "mr8":
        maxima = [np.abs(responses[first : first + 6]).max(0) for first in range(0, 36, 6)]
        responses = [*maxima, *responses[36:]]
    return apply_weber_gain(np.stack(responses, -1))


def compute_cell_histograms(labels, bins, margin, cell, step):
    interior = labels[margin:-margin, margin:-margin].astype(int)
    cells = sliding_window_view(interior, (cell, cell))[::step, ::step].reshape(-1, cell**2)
    return np.stack([np.bincount(pixels, minlength=bins) for pixels in cells]) / cell**2


def test_leung_malik_matches_ndimage(device):
    image = generate_noise(1, 1, 14, 27)
    responses = [
        ndimage.convolve(standardize_image(image), f) for f in build_reference_filters("lm")
    ]
    actual = load_descriptor("lm", step=1)(image.to(device))[0].cpu()
    np.testing.assert_allclose(actual, reduce_responses("lm", responses), atol=2e-5)


@pytest.mark.parametrize(("name", "step"), [("mr8", 1), ("lm", 2), ("mr8", 5), ("lm", 11)])
def test_filter_banks_match_scipy_across_tiles(device, name, step):
    image = generate_noise(1, 1, 263, 275)
    gray, bank = np.pad(standardize_image(image), 24, "symmetric"), build_reference_filters(name)
    responses = [signal.fftconvolve(gray, f, "valid")[::step, ::step] for f in bank]
    actual = load_descriptor(name, step=step)(image.to(device))[0].cpu()
    np.testing.assert_allclose(actual, reduce_responses(name, responses), atol=2e-5)


@pytest.mark.parametrize("seed", range(4))
def test_filter_bank_tiles_match_window_products_in_values_and_gradients(seed):
    random = np.random.default_rng(seed)
    descriptor = load_descriptor(("mr8", "lm")[seed % 2], step=(3, 4, 7, 8)[seed])
    shape = tuple(map(int, (random.integers(1, 90), random.integers(500, 900))))
    image = torch.from_numpy(random.random((1, 1, *shape), np.float32)).requires_grad_()
    dense = descriptor(image)
    positions = torch.from_numpy(random.integers(dense.shape[1], size=200))
    results = dense[:, positions], descriptor.at(image, positions)
    torch.testing.assert_close(*results, atol=2e-5, rtol=0)
    gradients = (torch.autograd.grad(result.sum(), image)[0] for result in results)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("side", [3, 7])
def test_gray_patches_match_scikit_learn(device, side):
    image = generate_noise(1, 1, 20, 31)
    patches = extract_patches_2d(standardize_image(image), (side, side)).swapaxes(1, 2)
    actual = load_descriptor(f"patch{side}")(image.to(device))[0].cpu()
    np.testing.assert_allclose(actual, apply_weber_gain(patches.reshape(-1, side**2)), atol=1e-5)


def test_rgb_patches_equal_pixel_values(device):
    image = generate_noise(1, 3, 20, 31)
    patches = extract_patches_2d(image[0].permute(1, 2, 0).numpy() / 255, (3, 3)).swapaxes(1, 2)
    actual = load_descriptor("patch3_rgb", step=2)(image.to(device))[0].cpu()
    expected = patches.reshape(18, 29, 27)[::2, ::2].reshape(-1, 27)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(("cell", "step"), [(8, 8), (1, 1), (6, 4), (3, 5)])
def test_invariant_lbp_matches_scikit_image(device, cell, step):
    image = torch.randperm(30 * 37, generator=torch.Generator().manual_seed(0)).view(30, 37)
    expected = [
        compute_cell_histograms(
            local_binary_pattern(image.numpy(), p, r, "uniform"), p + 2, 3, cell, step
        )
        for p, r in [(8, 1), (16, 2), (24, 3)]
    ]
    actual = load_descriptor("lbp", cell=cell, step=step)(
        image[None, None].to(device) / image.numel()
    )
    np.testing.assert_allclose(actual[0].cpu(), np.hstack(expected), atol=1e-6)


@pytest.mark.parametrize(("cell", "step"), [(8, 2), (1, 1), (8, 3)])
def test_uniform_lbp_matches_scikit_image(device, cell, step):
    image = torch.randperm(60 * 67, generator=torch.Generator().manual_seed(0)).view(60, 67)
    labels = local_binary_pattern(image.numpy(), 8, 1, "nri_uniform")
    actual = load_descriptor("lbp_vq", cell=cell, step=step)(
        image[None, None].to(device) / image.numel()
    )
    np.testing.assert_allclose(
        actual[0].cpu(), compute_cell_histograms(labels, 59, 1, cell, step), atol=1e-6
    )


def test_lbp_cell_mean_equals_image_histogram(device):
    image = generate_noise(1, 3, 38, 38).to(device)
    torch.testing.assert_close(
        load_descriptor("lbp")(image).mean(1), load_descriptor("lbp", cell=32)(image)[:, 0]
    )


@pytest.mark.parametrize(("cell", "step"), [(15, 1), (16, 2), (12, 1), (12, 8)])
def test_lbp_counts_do_not_overflow(cell, step):
    descriptors = load_descriptor("lbp_vq", cell=cell, step=step)(torch.zeros(1, 1, 40, 40))
    assert (descriptors[..., 57] == 1).all()


def test_lbp_counts_interpolated_tie_as_one(device):
    # Two diagonal points lie on a contour of the ramp, so five of the eight are ones.
    ramp = (torch.arange(100)[:, None] + torch.arange(100)).to(device, torch.uint8)
    assert (load_descriptor("lbp", circles=[(8, 1)])(ramp[None, None])[..., 5] == 1).all()


@pytest.mark.parametrize("name", ["lbp", "lbp_vq"])
def test_lbp_ties_are_robust_to_rounding(device, name):
    image, descriptor = generate_noise(1, 1, 40, 40, levels=3).to(device), load_descriptor(name)
    assert torch.equal(descriptor(image), descriptor(image + 201))
    assert torch.equal(descriptor(image), descriptor(image.double() / 255).float())


@pytest.mark.parametrize(("name", "side", "count"), [("mr8", 61, 31), ("lbp", 38, 4)])
def test_descriptor_is_equivariant_to_90_degree_rotation(device, name, side, count):
    image = generate_noise(1, 1, side, side, levels=9).to(device)
    upright, rotated = (
        load_descriptor(name)(i).view(count, count, -1) for i in (image, image.rot90(1, (2, 3)))
    )
    torch.testing.assert_close(rotated, upright.rot90())


@for_each_descriptor
def test_descriptor_forward_blocks_count_and_at_agree(device, name):
    descriptor, images = (
        load_descriptor(name, scales=(1, 0.01, 0.8)),
        generate_noise(2, 3, 70, 131).to(device),
    )
    expected, count = descriptor(images), descriptor.count(70, 131)
    assert expected.shape == (2, count, SIZES[name])
    assert (descriptor.size, expected.dtype) == (SIZES[name], torch.float32)
    assert torch.equal(torch.cat(list(descriptor.blocks(images)), 1), expected)
    for positions in (torch.tensor([count - 1, 0, 17, 17, count // 2]), torch.tensor([3])):
        sampled = descriptor.at(images, positions)
        torch.testing.assert_close(sampled, expected[:, positions], atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["patch7", "patch3_rgb", "lbp", "lbp_vq"])
def test_descriptor_is_independent_of_strip_height(monkeypatch, name):
    descriptor, image = load_descriptor(name), generate_noise(1, 3, 50, 45)
    expected = descriptor(image)
    monkeypatch.setattr(windows, "CPU_STRIP_ELEMENTS", 1)
    torch.testing.assert_close(descriptor(image), expected)
    torch.testing.assert_close(descriptor.at(image, torch.arange(9)), expected[:, :9])


def test_blocks_have_constant_length_across_strips():
    *full, last = (
        block.shape[1] for block in load_descriptor("patch7").blocks(generate_noise(1, 1, 150, 131))
    )
    assert len(full) > 1 and len(set(full)) == 1 and full[0] % BLOCK_UNIT == 0
    assert 0 < last <= full[0]


@for_each_descriptor
def test_descriptor_is_independent_of_batch_and_dtype(device, name):
    images = generate_noise(3, 3, 56, 60).to(device)
    images[0], images[2] = 9, images[2] // 16
    batched = load_descriptor(name)(images)
    individual = torch.cat([load_descriptor(name)(image[None].double() / 255) for image in images])
    assert individual.dtype == torch.float64
    torch.testing.assert_close(batched, individual.float(), atol=2e-5, rtol=0)


@for_each_descriptor
def test_descriptor_is_constant_on_resized_flat_image(device, name):
    flat = torch.full((1, 3, 83, 71), 201, dtype=torch.uint8, device=device)
    expected = torch.full((SIZES[name],), 201 / 255 if name == "patch3_rgb" else 0.0)
    expected[{"lbp": [8, 26, 52], "lbp_vq": [57]}.get(name, [])] = 1
    actual = load_descriptor(name, scales=(1, 0.79, 1.3))(flat)[0].cpu()
    torch.testing.assert_close(actual, expected.expand_as(actual), atol=1e-6, rtol=0)


@for_each_descriptor
def test_descriptor_does_not_amplify_rounding_noise(device, name):
    image = F.pad(generate_noise(1, 1, 60, 20) / 255, (70, 0), value=0.5).to(device)
    noisy = image.clone()
    noisy[..., :60] += 1e-7 * (generate_noise(1, 1, 60, 60, levels=5).to(device) - 2.0)
    torch.testing.assert_close(
        load_descriptor(name)(noisy), load_descriptor(name)(image), atol=1e-4, rtol=0
    )


@for_each_descriptor
@pytest.mark.parametrize("size", [(1, 1), (2, 2), (1, 30), (200, 3)])
def test_descriptor_enlarges_small_images(device, name, size):
    descriptor, image = load_descriptor(name), generate_noise(1, 1, *size).double() / 255
    min_side = 1 if name in ("lm", "mr8") else {"patch7": 7, "lbp": 14, "lbp_vq": 10}.get(name, 3)
    factor = max(1, min_side / min(size))
    enlarged = F.interpolate(image, [round(side * factor) for side in size], mode="bilinear")
    actual = descriptor(image.to(device)).cpu()
    assert actual.shape[1] == descriptor.count(*size) >= 1
    assert actual.any() or size == (1, 1)
    torch.testing.assert_close(actual, descriptor(enlarged))


@for_each_descriptor
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU is checked instead")
def test_descriptor_keeps_tensors_on_input_device(name):
    descriptor, images = load_descriptor(name, scales=(1, 0.9)), generate_noise(2, 3, 60, 64)
    with FakeCudaMode():
        expected, sampled = (
            descriptor(images.to(GPU)),
            descriptor.at(images.to(GPU), torch.tensor([5, 0])),
        )
    assert is_on_gpu(expected) and is_on_gpu(sampled)
    torch.testing.assert_close(expected, descriptor(images))


@for_each_descriptor
def test_blocks_rejects_invalid_images_before_iteration(name):
    with pytest.raises(InputError, match="NaN"):
        load_descriptor(name).blocks(torch.full((1, 1, 9, 9), torch.nan))
    with pytest.raises(InputError, match="shape"):
        load_descriptor(name).blocks(generate_noise(1, 2, 9, 9))


def test_descriptor_settings_do_not_import_torch():
    script = "import sys, subcat_torch.config.descriptors; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
