"""The one loop from inputs to results: load on all cores, and process on the device."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import torch

from subcat_torch.data.image import ImageRecord
from subcat_torch.data.render import Views
from subcat_torch.ops.device import AsyncHostCopy
from subcat_torch.ops.image_batch import ImageBatch, PinnedBatch
from subcat_torch.utils.progress import create_progress_bar
from subcat_torch.utils.threads import parallel_map

type Loaded[Source] = tuple[Source, Views | None]
type HostBatch = ImageBatch | PinnedBatch

GPU_BATCH_SIZE = 64
CPU_BATCH_SIZE = 32  # per core, so that the cores seldom wait for a batch's slowest image
MAX_BATCH_PIXELS = 2**24  # ends a batch of large photographs early; on a CPU, per core
MAX_QUEUED_BATCHES = 2
# Of a CPU thread's task. For smaller images, Python's cost per call rivals the arithmetic.
MAX_TASK_SIZE, MAX_TASK_PIXELS = 8, 2**16


def map_images[Source, Result](
    sources: Sequence[Source],
    load: Callable[[Source], Views | None],
    process: Callable[[list[Source], ImageBatch], Sequence[Result]],
    device: torch.device,
    title: str | None = None,
    is_thread_safe: bool = True,
    max_task_size: int = 1,
) -> Iterator[Result | None]:
    """Yield each source's result in order, with only a few images in memory at a time.

    A CPU processes one image per core, or a few small ones, so that a result does not depend on the
    number of cores. A GPU processes batches while the cores decode the next ones.

    Args:
        sources: Whatever identifies the images.
        load: Returns a source's pixels, or None to skip it, in which case its result is None.
        process: Maps sources and their batch on `device` to one result each, without gradients. It
            must not modify the pixels.
        device: Where to process them.
        title: The title of the progress bar, or None for no bar.
        is_thread_safe: If False, a CPU also processes batches, each on all cores.
        max_task_size: The number of small images that a core may take at once. Above 1, `process`
            must give each the result that it would get alone.
    """
    task_size = 1

    @torch.no_grad()
    def process_batch(batch: list[Loaded[Source]], images: HostBatch | None) -> list[Result | None]:
        valid = [source for source, views in batch if views is not None]
        results = iter(() if images is None else process(valid, images.to(device)))
        return [None if views is None else next(results) for _, views in batch]

    def run_task(task: list[Source]) -> list[Result | None]:
        nonlocal task_size
        loaded, results = ((source, load(source)) for source in task), []
        for batch in group_by_pixels(loaded, _count_pixels, len(task), MAX_TASK_PIXELS):
            results += process_batch(batch, _collate(batch, device))
            # Sizes are unknown before loading, so the latest image predicts the next ones.
            task_size = min(max_task_size, MAX_TASK_PIXELS // max(1, _count_pixels(batch[-1])))
        return results

    batches: Iterator[list[Result | None]]
    if device.type == "cpu" and is_thread_safe:
        remaining = iter(sources)
        tasks = iter(lambda: list(islice(remaining, max(1, task_size))), [])
        # A single image runs on the calling thread, with all cores.
        batches = parallel_map(run_task, tasks if len(sources) > 1 else list(tasks))
    else:
        batches = (process_batch(*pair) for pair in _load_in_batches(sources, load, device))
    with create_progress_bar(title or "", len(sources), "image", disable=not title) as bar:
        for results in batches:
            bar.update(len(results))
            yield from results


def load_batches(
    records: Sequence[ImageRecord], detail_side: int | None, device: torch.device
) -> Iterator[tuple[list[ImageRecord], HostBatch]]:
    """Yield batches on the host, sized for `device`, for a caller that runs the loop itself."""
    for batch, images in _load_in_batches(records, lambda r: r.read_views(detail_side), device):
        assert images is not None
        yield [record for record, _ in batch], images


def group_by_pixels[Item](
    items: Iterable[Item], count_pixels: Callable[[Item], int], max_size: int, max_pixels: int
) -> Iterator[list[Item]]:
    """Yield consecutive groups, each as soon as it reaches `max_size` items or `max_pixels`."""
    group, pixel_count = [], 0
    for item in items:
        group.append(item)
        pixel_count += count_pixels(item)
        if len(group) == max_size or pixel_count >= max_pixels:
            yield group
            group, pixel_count = [], 0
    if group:
        yield group


def _load_in_batches[Source](
    sources: Sequence[Source], load: Callable[[Source], Views | None], device: torch.device
) -> Iterator[tuple[list[Loaded[Source]], HostBatch | None]]:
    loaded = zip(sources, parallel_map(load, sources), strict=True)
    if device.type == "cpu":
        limits = (torch.get_num_threads() * limit for limit in (CPU_BATCH_SIZE, MAX_BATCH_PIXELS))
        for batch in group_by_pixels(loaded, _count_pixels, *limits):
            yield batch, _collate(batch, device)
        return
    batches = group_by_pixels(loaded, _count_pixels, GPU_BATCH_SIZE, MAX_BATCH_PIXELS)
    queued: deque[AsyncHostCopy] = deque()
    # Other threads copy the next batches to pinned memory while this one launches kernels.
    for pair in parallel_map(lambda b: (b, _collate(b, device)), batches, MAX_QUEUED_BATCHES):
        yield pair
        # Throttle the host, or pinned copies of images would accumulate ahead of a GPU.
        queued.append(AsyncHostCopy([], device))
        if len(queued) > MAX_QUEUED_BATCHES:
            queued.popleft().wait()


def _count_pixels(loaded: Loaded) -> int:
    _, views = loaded
    return 0 if views is None else views.image.shape[0] * views.image.shape[1]


def _collate(batch: Sequence[Loaded], device: torch.device) -> HostBatch | None:
    if not (valid := [views for _, views in batch if views is not None]):
        return None
    arrays = [views.image for views in valid]
    arrays += [views.detail for views in valid if views.detail is not None]
    if device.type != "cpu":
        return PinnedBatch(list(map(torch.from_numpy, arrays)), len(valid))
    images = [torch.from_numpy(array.transpose(2, 0, 1)) for array in arrays]
    return ImageBatch(images[: len(valid)], images[len(valid) :] or None)
