"""Time the tile sizes of the Triton kernels on this GPU, and store the fastest.

Later runs with the same $SUBCAT_CACHE, GPU model and Triton version use them. It also
compares the float16 Fisher vectors of real images with float64's.
"""

import argparse
import itertools
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from common import (
    copy_as_float64,
    encode_images,
    get_song_sift_options,
    measure_seconds,
    read_images,
)
from torch.profiler import ProfilerActivity, profile

from subcat_torch import DenseSIFT, FisherEncoder
from subcat_torch.config.compose import compose_settings
from subcat_torch.ops.cuda.mixture import MAX_DIMENSIONS
from subcat_torch.ops.cuda.self_check import check_kernels
from subcat_torch.ops.cuda.tiling import get_tilings_path, load_tilings, save_tilings
from subcat_torch.ops.dispatch import uses_triton
from subcat_torch.ops.gmm import Mixture, Projection
from subcat_torch.ops.image_batch import as_image_batch
from subcat_torch.pipeline.extract import GPU_BATCH_SIZE

DEVICE = torch.device("cuda", 0)
COMPONENT_COUNT, SAMPLE_COUNT = 256, 256_000
# The Triton kernel that each tiling key configures, as the profiler names it.
KERNEL_NAMES = {
    "pool": "pool",
    "read": "read_dense",
    "normalize": "compute_normalizers",
    "accumulate": "accumulate_moments",
}
SEARCH_SPACES = {
    ("pool", torch.float16): {"num_warps": [4, 8, 16]},
    ("read", torch.float16): {"BLOCK": [16, 32, 64, 128], "num_warps": [2, 4]},
    ("normalize", torch.float16): {
        "BLOCK": [64, 128],
        "BLOCK_K": [128, 256],
        "num_warps": [4, 8],
        "num_stages": [1, 2, 3],
    },
    ("accumulate", torch.float16): {
        "BLOCK": [32, 64, 128],
        "BLOCK_K": [64, 128, 256],
        "num_warps": [4, 8, 16],
        "num_stages": [2, 3],
    },
    ("normalize", torch.float32): {"BLOCK": [64, 128], "BLOCK_K": [64, 128], "num_warps": [4, 8]},
    ("accumulate", torch.float32): {"BLOCK": [16, 32, 64], "BLOCK_K": [64], "num_warps": [4]},
}


def list_candidates(kernel, space):
    """Return the options in `space` that give each group of four warps 64 rows of a product."""
    candidates = [dict(zip(space, v, strict=True)) for v in itertools.product(*space.values())]
    rows = {"normalize": "BLOCK", "accumulate": "BLOCK_K"}.get(kernel)
    return [c for c in candidates if rows is None or c[rows] == 16 * c["num_warps"]]


def measure_kernels(function):
    """Return the microseconds of device time, by kernel name."""
    function()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function()
        torch.cuda.synchronize()
    return Counter({event.key: event.device_time_total for event in profiler.key_averages()})


def sum_kernel_time(times, kernel_name):
    matches = [time for name, time in times.items() if name.startswith(kernel_name)]
    if not matches:
        raise RuntimeError(f"Expected the kernel {kernel_name} in the profile, got {list(times)}.")
    return sum(matches)


def apply_tiling(key, options):
    load_tilings(DEVICE)[key].update(options)


def run_kernels(dtype, sift, encoder, images):
    if dtype == torch.float16:
        return encode_images(sift, encoder, images, DEVICE)
    return encoder(torch.rand(SAMPLE_COUNT, 128, device=DEVICE))


def compile_candidate(key, options):
    """Fill Triton's disk cache. Return whether the GPU has the resources for `options`."""
    from triton.runtime.errors import OutOfResources

    uses_triton(DEVICE)  # the self-check must see the original tiles, as its result is cached
    ones, sift = partial(torch.ones, device=DEVICE), DenseSIFT(**get_song_sift_options())
    original = dict(load_tilings(DEVICE)[key])
    apply_tiling(key, options)
    try:
        for size in (64, MAX_DIMENSIONS):  # stored tiles also serve the widest codebook
            means = ones(COMPONENT_COUNT, size)
            projection = Projection(ones(128), ones(128, size))
            encoder = FisherEncoder(Mixture(ones(COMPONENT_COUNT), means, means), projection)
            run_kernels(key[1], sift, encoder, [torch.rand(3, 99, 99)])
    except OutOfResources:
        return False
    finally:
        apply_tiling(key, original)
    return True


def tune_kernels(sift, encoder, images):
    jobs = [(k, c) for k, space in SEARCH_SPACES.items() for c in list_candidates(k[0], space)]
    with ProcessPoolExecutor(12, multiprocessing.get_context("spawn")) as pool:
        jobs = list(itertools.compress(jobs, pool.map(compile_candidate, *zip(*jobs, strict=True))))
    for key, group in itertools.groupby(jobs, lambda job: job[0]):
        results = []
        for options in [dict(load_tilings(DEVICE)[key]), *(options for _, options in group)]:
            apply_tiling(key, options)
            times = measure_kernels(partial(run_kernels, key[1], sift, encoder, images))
            results.append((sum_kernel_time(times, KERNEL_NAMES[key[0]]), options))
        results.sort(key=lambda result: result[0])
        apply_tiling(key, results[0][1])
        print(*key, list(results[0][1]), [(round(t), *o.values()) for t, o in results], flush=True)
    check_kernels(DEVICE)
    save_tilings(DEVICE, load_tilings(DEVICE))
    print(f"The fastest tiles are in {get_tilings_path(DEVICE)}")


def fit_encoder(sift, images):
    random, count = np.random.default_rng(0), SAMPLE_COUNT // len(images)
    indices = [random.permutation(sift.count(*image.shape[1:]))[:count] for image in images]
    samples = torch.cat(sift.sample(as_image_batch(images).to(DEVICE), indices))
    return FisherEncoder.fit(samples, COMPONENT_COUNT, use_float16=True)


def report_accuracy(sift, encoder, images):
    reference = copy_as_float64(encoder)
    expected = torch.cat([reference(sift(i[None].to(DEVICE).double() / 255)) for i in images])
    cosines = torch.cosine_similarity(encode_images(sift, encoder, images, DEVICE), expected)
    print(
        f"  cosine to float64 on {len(images)} images: minimum {cosines.min():.5f},"
        f" median {cosines.median():.6f}"
    )


def report_profile(sift, encoder, images):
    function = partial(encode_images, sift, encoder, images, DEVICE)
    times = measure_kernels(function)
    rate = 8 * len(images) / measure_seconds(lambda: [function() for _ in range(8)])
    largest = ", ".join(f"{name[:24]} {t / len(images):.1f}" for name, t in times.most_common(10))
    print(f"  {rate:.0f} images/s; {times.total() / len(images):.1f} µs on the device: {largest}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of photographs, such as FMD's")
    parser.add_argument("--no-search", action="store_true", help="only profile the current tiles")
    arguments = parser.parse_args()
    images = [image[0] for image in read_images(arguments.images, 256)]
    default = compose_settings({}).features["ifv"].descriptor.model_dump(exclude={"kind"})
    for name, options in (("Song's, shrinking", get_song_sift_options()), ("default", default)):
        print(f"SIFT settings: {name}", flush=True)
        sift = DenseSIFT(**options)
        encoder = fit_encoder(sift, images)
        report_accuracy(sift, encoder, images)
        if name != "default" and not arguments.no_search:
            tune_kernels(sift, encoder, images[:GPU_BATCH_SIZE])
        report_profile(sift, encoder, images[:GPU_BATCH_SIZE])


if __name__ == "__main__":
    main()
