"""Faults that only a CUDA host shows: device names, memory, TF32 and missing libraries."""

import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from fake_cuda import GPU, FakeCudaMode

from subcat_torch import DenseSIFT, InputError
from subcat_torch.config.compose import compose_settings
from subcat_torch.evaluation import retrieval
from subcat_torch.features import precision
from subcat_torch.features.descriptors.filter_banks import MR8, LeungMalik
from subcat_torch.features.precision import use_precision
from subcat_torch.model.factory import build_extractor, build_local_model
from subcat_torch.ops import resize
from subcat_torch.ops.image_batch import as_image_batch
from subcat_torch.ops.knn import import_faiss
from subcat_torch.ops.memory import compute_block_length
from subcat_torch.utils.runtime import Runtime


def load_backbone(weights, device):
    backbone = {"name": "resnet10t", "weights": weights, "size": 64}
    settings = compose_settings({"features": "deep", "backbone": backbone}).features["deep"]
    runtime = Runtime.from_device(device)
    return build_extractor(settings, build_local_model(settings, runtime, {}), {}, runtime)


def generate_images(count):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, 3, 64, 64), dtype=torch.uint8, generator=generator)


def limit_batch_size(extractor, max_batch_size):
    def check_batch(_, inputs):
        if len(inputs[0]) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")

    # The inference copy of the network inherits the hook.
    extractor.local_model.network.register_forward_pre_hook(check_batch)


def test_block_length_resolves_a_device_without_an_index(monkeypatch):
    with FakeCudaMode(2**30, shapes_only=True), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda d: 1.0 + d.index)
        assert compute_block_length(torch.device("cuda"), 2**20) == 256


@pytest.mark.cuda
def test_descriptors_accept_a_device_without_an_index():
    sift, images = DenseSIFT(), generate_images(1)
    (actual,) = sift(as_image_batch(images).to("cuda"))
    torch.testing.assert_close(actual.cpu(), sift(images)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("bank", [LeungMalik, MR8])
@pytest.mark.parametrize("shape", [(70, 131), (330, 420)])
def test_filter_bank_downscaling_fits_in_shared_memory(bank, shape):
    images = torch.rand(2, 3, *shape, generator=torch.Generator().manual_seed(0)).double()
    descriptor = bank(scales=(0.01,))
    with FakeCudaMode():
        actual = descriptor(images.to(GPU)).cpu()
    torch.testing.assert_close(actual, descriptor(images))


def test_backbone_halves_its_batch_when_memory_runs_out(resnet_weights, device):
    unlimited, limited, exhausted = (load_backbone(resnet_weights, device) for _ in range(3))
    images = generate_images(7).to(device)
    limit_batch_size(limited, 3)
    torch.testing.assert_close(limited(images), unlimited(images))
    assert limited.local_model.batch_size == 2
    limit_batch_size(exhausted, 0)
    with pytest.raises(InputError, match="too little free memory"):
        exhausted(images)


@pytest.mark.cuda
def test_full_precision_matches_the_cpu(resnet_weights):
    actual, expected = (
        load_backbone(resnet_weights, device)(generate_images(2).to(device)).cpu()
        for device in ("cuda", "cpu")
    )
    assert (actual - expected).norm() < 1e-5 * expected.norm()  # TF32 gives about 1e-3


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_full_precision_disables_tf32_and_restores_it():
    convolutions = torch.backends.cudnn.conv
    assert convolutions.fp32_precision == "tf32"
    with use_precision(torch.device("cuda"), is_mixed=False):
        assert convolutions.fp32_precision == "ieee"
    assert convolutions.fp32_precision == "tf32"


@pytest.fixture
def broken_faiss(tmp_path, monkeypatch):
    (tmp_path / "faiss.py").write_text("raise RuntimeError('libcublas.so.12 was not found')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "faiss", raising=False)


@pytest.mark.usefixtures("broken_faiss")
def test_faiss_without_cuda_libraries_is_an_input_error():
    with pytest.raises(InputError, match=r"libcublas.*neighbors=gram"):
        import_faiss()


@pytest.mark.usefixtures("broken_faiss")
def test_search_works_without_faiss_libraries():
    scores, indices = retrieval._select_top_rows(torch.eye(3)[1:2], torch.eye(3), 1)
    np.testing.assert_array_equal([scores, indices], [[[1]], [[1]]])


def test_overlapping_calls_keep_tf32_disabled_until_the_last_ends():
    first, second = (precision._TF32.disable(nullcontext()) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.mark.skipif(torch.cuda.is_available(), reason="it uses the simulated GPU")
@pytest.mark.parametrize(
    ("memory_bytes", "expected"), [(2**36, [72]), (2**28, [32, 32, 8]), (2**24, [2] * 35)]
)
def test_backbone_batch_follows_free_memory_and_is_padded_to_a_small_multiple(
    resnet_weights, memory_bytes, expected
):
    sizes = []
    with FakeCudaMode(memory_bytes - 1):
        extractor = load_backbone(resnet_weights, "cuda:0")
        network = extractor.local_model.network
        network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        assert len(extractor(generate_images(70).to(GPU))) == 70
    assert sizes == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="it uses the simulated GPU")
def test_images_resized_together_equal_those_resized_alone(monkeypatch):
    monkeypatch.setattr(resize, "ROUNDED_IMAGE_COUNT", 2)
    first, second, third = generate_images(3)
    images, sizes = [first, second[:1, :30], third[:, :, 5:]], [(20, 40), (50, 100), (7, 7)]
    with FakeCudaMode():
        batch = as_image_batch(images).to(GPU).images
        resized = resize.resize_images(batch, sizes, "bicubic")
        for actual, image, size in zip(resized, batch, sizes, strict=True):
            assert torch.equal(actual, resize.resize_image(image, size, "bicubic"))
