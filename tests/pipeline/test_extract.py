"""The loop from inputs to results: order, skipped sources, task sizes and pinned batches."""

import numpy as np
import pytest
import torch
from fake_cuda import GPU, FakeCudaMode

from subcat_torch.data.render import Views
from subcat_torch.pipeline.extract import MAX_TASK_SIZE, map_images

CPU = torch.device("cpu")


def load_square(side):
    return Views(np.zeros((side, side, 3), np.uint8)) if side else None


def list_batch_sizes(sides, max_task_size):
    """Return the size of each source's batch, after checking that it got its own pixels."""

    def process(sources, images):
        assert images.sizes == [(side, side) for side in sources]
        return [len(sources)] * len(sources)

    return list(map_images(sides, load_square, process, CPU, max_task_size=max_task_size))


def test_cpu_task_takes_several_small_images_but_one_large_image():
    assert max(list_batch_sizes([20] * 400, MAX_TASK_SIZE)) == MAX_TASK_SIZE
    assert set(list_batch_sizes([20] * 400, 1)) == {1}
    sizes = list_batch_sizes([20, 0] * 200 + [300] * 50, MAX_TASK_SIZE)
    assert sizes[1:400:2] == [None] * 200 and sizes[401:] == [1] * 49


@pytest.mark.skipif(torch.cuda.is_available(), reason="it uses the simulated GPU")
def test_gpu_batch_keeps_pixels_mosaics_and_dtypes_with_one_upload_per_dtype():
    random = np.random.default_rng(0)
    arrays = [
        (255 * random.random((5 + n, 9 - n, 3))).astype(np.uint8 if n % 2 else np.float32)
        for n in range(4)
    ]

    def load(index):
        return None if index is None else Views(arrays[index], arrays[index][:2, 1:])

    def process(_, images):
        return list(zip(images.images, images.mosaics, strict=True))

    with FakeCudaMode() as gpu:
        skipped, *results = map_images([None, 0, 1, 2, 3], load, process, GPU)
        assert skipped is None and gpu.meter.counts == {"uploads": 2}
        for array, pair in zip(arrays, results, strict=True):
            for actual, expected in zip(pair, (array, array[:2, 1:]), strict=True):
                assert actual.device == GPU
                np.testing.assert_array_equal(actual.cpu().permute(1, 2, 0), expected, strict=True)
