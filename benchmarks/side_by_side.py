"""Time implementations alternately on one thread, measure the core's peak rates, and print rows."""

import time
from functools import cache
from pathlib import Path

import torch
from common import get_song_sift_options, read_images
from threadpoolctl import threadpool_limits

from subcat_torch import DenseSIFT
from subcat_torch.features.pooling import as_local_features, pool_features
from subcat_torch.ops.cpu.screen import is_screen_faster
from subcat_torch.ops.cpu.simd import HAS_PAIR_PRODUCTS
from subcat_torch.ops.onednn import linear

SIZES = ((72, 72), (200, 200), (480, 640), (3000, 4000))
MIN_SAMPLE_SECONDS = 0.01
TIME_BUDGET_SECONDS = 1.0  # after which a comparison starts no optional round


def use_one_thread():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    threadpool_limits(1)


def create_timer(function):
    """Return a timer: a callable that runs `function` and returns its CPU seconds."""

    def measure_call():
        start = time.process_time()
        function()
        return time.process_time() - start

    return measure_call


def run_timers(*timers, min_rounds=1, max_rounds=12):
    """Return each timer's minimum over interleaved rounds. There is no warm-up round."""
    rounds = []
    while len(rounds) < min_rounds or (
        len(rounds) < max_rounds and sum(map(sum, rounds)) < TIME_BUDGET_SECONDS
    ):
        rounds.append(list(map(_sample_timer, timers)))
    return [min(times) for times in zip(*rounds, strict=True)]


def _sample_timer(timer):
    """Repeat short calls, as a dataset does, so that the previous timer's cache state is gone."""
    times = [timer()]
    while sum(times) < MIN_SAMPLE_SECONDS:
        times.append(timer())
    return min(times)


@cache
def measure_product_rate():
    """Return the float32 multiply-adds per second of a matrix product of the fastest shape."""
    square = torch.rand(1024, 1024)
    timers = (create_timer(lambda f=f: f(square, square)) for f in (linear, torch.mm))
    return 1024**3 / min(run_timers(*timers))


@cache
def measure_write_rate():
    """Return the floats per second that can be written to memory in the CPU cache."""
    block = torch.empty(2**17)
    (seconds,) = run_timers(create_timer(lambda: [block.fill_(1) for _ in range(100)]))
    return 100 * len(block) / seconds


def compute_mixture_floor(point_count, component_count, dimension_count, approximate, input_size=0):
    """Return the seconds that the matrix products of the projection and the logits alone take."""
    logit_operations = 2 * dimension_count * component_count
    projection_operations = input_size * dimension_count
    # int16 products are twice as fast.
    if is_screen_faster(component_count, dimension_count, approximate):
        logit_operations /= 2
    if approximate and HAS_PAIR_PRODUCTS:
        projection_operations /= 2
    return point_count * (projection_operations + logit_operations) / measure_product_rate()


def encode_blocks(encoder, blocks):
    """Return the vectors (B, D) of descriptor `blocks`, each of shape (B, n, F)."""
    return pool_features([encoder], map(as_local_features, blocks))[0]


def create_image(directory: Path | None, size):
    """Return a crop or mosaic (1, 3, H, W) of the photographs in `directory`; for None, noise."""
    if directory is None:
        pixels = torch.randint(256, (1, 3, *size), dtype=torch.uint8)
    else:
        photographs = _read_photographs(directory)
        height, width = (min(p.shape[axis] for p in photographs) for axis in (2, 3))
        rows, columns = -(-size[0] // height), -(-size[1] // width)
        selected = (photographs[i % len(photographs)] for i in range(rows * columns))
        tiles = [p[..., :height, :width].expand(-1, 3, -1, -1) for p in selected]
        pixels = torch.cat([torch.cat(tiles[row::rows], 3) for row in range(rows)], 2)
    # The memory layout of decoded images.
    return pixels[..., : size[0], : size[1]].contiguous(memory_format=torch.channels_last)


@cache
def _read_photographs(directory):
    return read_images(directory, 16)


def sample_sift(directory, count):
    """Return `count` shuffled descriptors at Song's settings, from 20 photographs."""
    sift = DenseSIFT(**get_song_sift_options())
    parts = (sift(image)[0] for image in read_images(directory, 20))
    samples = torch.cat([part[torch.randperm(len(part))[: count // 20]] for part in parts])
    return samples[torch.randperm(len(samples))]


def print_row(title, subcat_seconds, peer, peer_seconds, target, floor, agreement, is_match):
    """Print one comparison, and exit unless `is_match`. `floor` is a bound's name and seconds."""
    line = f"{title}: subcat {1000 * subcat_seconds:.2f} ms"
    if peer:
        line += f", {peer} {1000 * peer_seconds:.2f} ms, {peer_seconds / subcat_seconds:.1f}x"
    line += f" (target {target})" if target else ""
    print(f"{line}; {subcat_seconds / floor[1]:.2f}x the {floor[0]} floor; {agreement}", flush=True)
    if not is_match:
        raise SystemExit(f"{title}: the outputs differ by more than the tolerance: {agreement}.")
