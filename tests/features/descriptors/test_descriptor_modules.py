"""The properties that all descriptors have as modules, and the positions of their features."""

import copy
import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from subcat_torch import DenseSIFT, FisherEncoder, InputError
from subcat_torch.features.descriptors import base
from subcat_torch.features.descriptors.filter_banks import MR8, LeungMalik
from subcat_torch.features.descriptors.lbp import InvariantLBP, UniformLBP
from subcat_torch.features.descriptors.patches import Patches
from subcat_torch.features.descriptors.windows import WindowDescriptor, Windows
from subcat_torch.features.local import LocalFeatures
from subcat_torch.ops.image_batch import as_image_batch

FACTORIES = {
    "sift": partial(DenseSIFT, bin_size=3, step=2),
    "sift_portable": partial(DenseSIFT, bin_size=3, step=2, fused=False),
    "sift_kornia": partial(DenseSIFT, bin_size=4, step=2, convention="kornia"),
    "mr8": partial(MR8, step=2),
    "lm": partial(LeungMalik, step=3),
    "lm_sparse": partial(LeungMalik, step=9),
    "patches": partial(Patches, side=4, step=2),
    "patches_rgb": partial(Patches, rgb=True, step=1),
    "lbp": partial(InvariantLBP, circles=[(4, 1), (4, 2)], cell=5, step=2),
    "lbp_vq": partial(UniformLBP, cell=4, step=2),
}
# The first center, step and support of each, in pixels of a level.
GRIDS = {
    "sift": (5.0, 2, 14),
    "sift_portable": (5.0, 2, 14),
    "sift_kornia": (5.0, 2, 16),
    "mr8": (0.5, 2, 49),
    "lm": (0.5, 3, 49),
    "lm_sparse": (0.5, 9, 49),
    "patches": (2.0, 2, 4),
    "patches_rgb": (1.5, 1, 3),
    "lbp": (4.5, 2, 9),
    "lbp_vq": (3.0, 2, 6),
}
for_each_descriptor = pytest.mark.parametrize("name", FACTORIES)
assert_close = partial(torch.testing.assert_close, atol=2e-5, rtol=0)


def generate_noise(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def generate_mixed_images(device="cpu"):
    shapes = (3, 30, 34), (1, 22, 41), (3, 30, 34), (3, 30, 34), (3, 2, 3)
    images = [generate_noise(*shape, seed=seed).to(device) for seed, shape in enumerate(shapes)]
    images[3] = (images[3] * 255).byte()
    return images


def collect_features(descriptor, images, image_index):
    """Return the values, centers and scales of one image of a batch."""
    blocks = list(descriptor.forward_features(as_image_batch(images)))
    return [
        torch.cat([getattr(block, field)[block.image_indices == image_index] for block in blocks])
        for field in ("values", "centers", "scales")
    ]


@for_each_descriptor
def test_forward_on_list_matches_individual_images(device, name):
    descriptor, images = FACTORIES[name](scales=(1, 0.7)), generate_mixed_images(device)
    expected = [descriptor(image[None])[0] for image in images]
    assert_close(descriptor(images), expected)
    assert_close(descriptor(as_image_batch(images)), expected)


@for_each_descriptor
def test_forward_features_and_sample_match_forward(device, monkeypatch, name):
    descriptor, images = FACTORIES[name](scales=(1, 0.7)), generate_mixed_images(device)
    expected = descriptor(images)
    monkeypatch.setattr(base, "BLOCK_UNIT", 37)
    for index in (0, 1, 2):
        assert_close(collect_features(descriptor, images, index)[0], expected[index])
    indices = [np.array([len(values) - 1, 0, len(values) // 2]) for values in expected]
    expected = [values[rows] for values, rows in zip(expected, indices, strict=True)]
    assert_close(descriptor.sample(as_image_batch(images), indices), expected)
    monkeypatch.setattr(base, "MAX_DENSE_SAMPLE_COUNT", 0)
    assert_close(descriptor.sample(as_image_batch(images), indices), expected)


@for_each_descriptor
def test_positions_match_grid_arithmetic(device, monkeypatch, name):
    monkeypatch.setattr(base, "BLOCK_UNIT", 37)
    first_center, step, support = GRIDS[name]
    expected = []
    for height, width in ((30, 34), (21, 24)):
        y_factor, x_factor = 30 / height, 34 / width
        for y in np.arange(first_center, height - first_center + 0.25, step):
            for x in np.arange(first_center, width - first_center + 0.25, step):
                side = support * math.sqrt(x_factor * y_factor)
                expected.append((x * x_factor, y * y_factor, side))
    descriptor = FACTORIES[name](scales=(1, 0.001, 0.7))  # the second level is omitted
    _, centers, scales = collect_features(descriptor, generate_mixed_images(device), 2)
    actual = torch.column_stack([centers, scales]).cpu()
    assert_close(actual, torch.tensor(expected, dtype=torch.float32))


@pytest.mark.parametrize("name", [name for name in FACTORIES if name != "lm_sparse"])
@pytest.mark.parametrize("scale", [1, 0.5, 1.5])
def test_centers_localize_a_blob(name, scale):
    """The descriptors that a symmetric blob changes have their centroid at the blob."""
    image = torch.zeros(1, 160, 192)
    image[:, 66:78, 102:114] = 1  # centered at x = 108, y = 72
    values, centers, _ = collect_features(FACTORIES[name](step=1, scales=(scale,)), [image], 0)
    weights = (values - values[0]).norm(dim=1)
    centroid = weights @ centers / weights.sum()
    assert_close(centroid, torch.tensor([108.0, 72.0]), atol=0.02)


def test_positions_of_enlarged_image_are_in_input_pixels():
    _, centers, scales = collect_features(Patches(side=4), [generate_noise(1, 2, 3)], 0)
    assert centers.tolist() == [[1, 1], [1.5, 1], [2, 1]]
    assert scales.tolist() == [2, 2, 2]


def test_local_features_compute_positions_once_on_demand():
    calls = []

    def locate():
        calls.append(None)
        return torch.ones(3, 2), torch.ones(3)

    features = LocalFeatures.from_dense(torch.ones(2, 3, 5), [1, 4], 6, locate)
    assert features.image_indices.tolist() == [1, 1, 1, 4, 4, 4]
    assert not calls
    assert (features.centers.shape, features.scales.shape, len(calls)) == ((6, 2), (6,), 1)


def test_sequential_encodes_tensors_and_lists():
    images, sift = generate_mixed_images(), DenseSIFT(bin_size=3)
    encoder = FisherEncoder.fit(torch.cat(sift(images)), components=3, dimensions=8, iterations=2)
    model = nn.Sequential(sift, encoder)
    expected = torch.cat([model(image[None]) for image in images])
    assert_close(model(images), expected)
    assert_close(model(torch.stack([images[0], images[2]])), expected[[0, 2]])


@for_each_descriptor
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_and_half_precision_compute_in_float32(device, name, dtype):
    descriptor = FACTORIES[name](scales=(1, 0.7))
    images, positions = generate_noise(2, 3, 30, 34).to(device, dtype), torch.tensor([3, 0])
    expected = descriptor(images.float()), descriptor.at(images.float(), positions)
    with torch.autocast(device, torch.bfloat16):
        actual = descriptor(images), descriptor.at(images, positions)
        from_list = descriptor(list(images))
        for _ in descriptor.blocks(images):
            assert torch.is_autocast_enabled(device)
    assert_close(actual, expected, atol=0)
    assert_close(torch.stack(from_list), expected[0], atol=0)


@pytest.mark.parametrize("name", [name for name in FACTORIES if name != "sift_portable"])
def test_descriptor_compiles_and_exports(name):
    torch.compiler.reset()
    descriptor, images = FACTORIES[name](scales=(0.8,)), generate_noise(2, 3, 30, 34)
    compiled = torch.compile(descriptor, fullgraph=True, backend="aot_eager")
    exported = torch.export.export(descriptor, (images,)).module()
    expected = descriptor(images)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(images), expected)
        assert_close(exported(images), expected)


@pytest.mark.parametrize("name", ["sift", "mr8", "patches", "lbp_vq"])
def test_descriptor_exports_with_dynamic_shapes(name):
    descriptor, dynamic = FACTORIES[name](), dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    example, images = generate_noise(2, 3, 30, 34), generate_noise(3, 3, 52, 46)
    program = torch.export.export(descriptor, (example,), dynamic_shapes=[dynamic])
    assert_close(program.module()(images), descriptor(images))


def test_lists_and_forward_features_compile():
    torch.compiler.reset()
    descriptor, images = Patches(scales=(1, 0.7)), generate_mixed_images()[:2]

    def compute_outputs(images):
        blocks = list(descriptor.forward_features(as_image_batch(images)))
        values = torch.cat([block.values for block in blocks])
        return descriptor(images), values, torch.cat([block.centers for block in blocks])

    compiled = torch.compile(compute_outputs, fullgraph=True, backend="aot_eager")
    assert_close(compiled(images), compute_outputs(images))


@pytest.mark.parametrize("name", [name for name in FACTORIES if "lbp" not in name])
def test_gradient_matches_finite_difference(name):
    descriptor, image = FACTORIES[name](), generate_noise(3, 26, 27).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: descriptor([x])[0], [image], fast_mode=True)


def test_patches_gradient_is_finite_on_flat_image():
    images = torch.full((1, 1, 8, 8), 0.5, requires_grad=True)
    Patches()(images).sum().backward()
    assert not images.grad.any()


@for_each_descriptor
def test_descriptor_is_unchanged_by_copy_pickle_and_cast(device, name):
    descriptor, images = FACTORIES[name](), generate_noise(1, 3, 30, 34).to(device)
    expected = descriptor(images)
    restored = FACTORIES[name]()
    restored.load_state_dict(descriptor.state_dict())
    for module in (restored, copy.deepcopy(descriptor), pickle.loads(pickle.dumps(descriptor))):
        assert_close(module(images), expected, atol=0)
        assert_close(module.to(device, torch.float32)(images), expected, atol=0)


@pytest.mark.parametrize("name", ["lm", "lm_sparse"])
@pytest.mark.parametrize("method", ["assignment", "in_place", "data", "inference_mode"])
def test_filter_bank_uses_current_filters(name, method):
    images = generate_noise(1, 1, 30, 34)
    with torch.inference_mode(method == "inference_mode"):
        descriptor = FACTORIES[name]()
        original = descriptor(images)
        if method == "assignment":
            descriptor.filters = -descriptor.filters
        else:
            (descriptor.filters.data if method == "data" else descriptor.filters).neg_()
        assert_close(descriptor(images), -original)
    assert_close(FACTORIES[name]()(images), original, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_filter_bank_accepts_half_precision_filters(dtype):
    images = generate_noise(1, 1, 30, 34)
    assert_close(MR8().to(dtype)(images), MR8().to(dtype).float()(images), atol=0)


def test_filter_bank_has_gradients_after_inference_mode():
    descriptor, images = MR8(), generate_noise(1, 1, 30, 34)
    with torch.inference_mode():
        descriptor(images)
    assert torch.autograd.grad(descriptor(images.requires_grad_()).sum(), images)[0].any()
    descriptor.filters = nn.Parameter(descriptor.filters)
    for _ in range(2):
        assert torch.autograd.grad(descriptor(images).sum(), descriptor.filters)[0].any()


def test_window_descriptor_needs_only_describe_strip():
    class WindowMean(WindowDescriptor):
        def _describe_strip(self, strip):
            return self.windows.unfold_images(strip).mean((4, 5)).movedim(1, 3)

    descriptor, images = WindowMean(1, Windows(4, 4), [1.0]), generate_noise(2, 1, 8, 12)
    expected = nn.functional.avg_pool2d(images, 4).view(2, 6, 1)
    assert_close(descriptor(images), expected)
    assert_close(descriptor.at(images, torch.tensor([4])), expected[:, [4]])


def test_list_inputs_reject_nan():
    descriptor, batch = Patches(), as_image_batch([torch.full((1, 5, 5), torch.nan)])
    for compute in (
        lambda: descriptor(batch.images),
        lambda: next(descriptor.forward_features(batch)),
        lambda: descriptor.sample(batch, [np.arange(2)]),
    ):
        with pytest.raises(InputError, match="got 25 NaN"):
            compute()


@pytest.mark.parametrize("position", [-1, 9])
def test_at_rejects_position_out_of_range(position):
    with pytest.raises(InputError, match=r"positions: expected indices in \[0, 9\)"):
        Patches().at(generate_noise(1, 1, 5, 5), torch.tensor([0, position]))


@pytest.mark.parametrize(
    ("descriptor_class", "parameter", "value"),
    [
        (DenseSIFT, "bin_size", 0),
        (DenseSIFT, "scales", ()),
        (DenseSIFT, "convention", "opencv"),
        (DenseSIFT, "scaling", "none"),
        (MR8, "step", -1),
        (Patches, "side", 0),
        (Patches, "scales", (1, 0)),
        (InvariantLBP, "circles", [(8, 0)]),
        (UniformLBP, "cell", 0),
    ],
)
def test_constructor_error_names_parameter_and_value(descriptor_class, parameter, value):
    with pytest.raises(InputError, match=f"^{parameter}: expected") as error:
        descriptor_class(**{parameter: value})
    assert repr(value) in str(error.value)
