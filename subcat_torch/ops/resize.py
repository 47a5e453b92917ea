"""Resize and crop images (C, H, W) of uint8 or floats, on their device."""

import math
from collections.abc import Sequence
from itertools import batched

import torch
import torch.nn.functional as F
from torch import Tensor

from subcat_torch.utils.geometry import MAX_ASPECT_RATIO, compute_mosaic_indices

# Beyond this, the filter of torch's antialiased resize may not fit in CUDA's shared memory.
MAX_CUDA_SHRINK_FACTOR = 32
ROUNDED_IMAGE_COUNT = 64  # per launch; their float32 values are in memory together


def resize_image(image: Tensor, size: tuple[int, int], mode: str) -> Tensor:
    """Resize with antialiasing, in the image's dtype. `mode` is "bilinear" or "bicubic"."""
    if not image.is_cpu and not _fits_shared_memory(image, size):
        return resize_image(image.cpu(), size, mode).to(image.device)
    is_uint8 = image.dtype == torch.uint8
    if is_uint8 and image.is_cpu:  # only the CPU has an integer kernel
        return F.interpolate(image[None], size, mode=mode, antialias=True)[0]
    values = image.to(torch.promote_types(image.dtype, torch.float32))
    resized = F.interpolate(values[None], size, mode=mode, antialias=True)[0]
    if is_uint8:
        return resized.round_().clamp_(0, 255).byte()
    # Bytes cannot overshoot at an edge, so neither may floats.
    return resized.clamp(values.amin().clamp(max=0), values.amax().clamp(min=1))


def resize_images(
    images: Sequence[Tensor], sizes: Sequence[tuple[int, int]], mode: str
) -> list[Tensor]:
    """Apply `resize_image` to each image. Bytes on a GPU take two launches each, not five."""
    pairs = list(zip(images, sizes, strict=True))
    is_batched = not torch.compiler.is_compiling() and all(
        not image.is_cpu and image.dtype == torch.uint8 and _fits_shared_memory(image, size)
        for image, size in pairs
    )
    if not is_batched:
        return [resize_image(image, size, mode) for image, size in pairs]
    results = []
    for group in batched(pairs, ROUNDED_IMAGE_COUNT):
        parts = [F.interpolate(i[None].float(), s, mode=mode, antialias=True) for i, s in group]
        # Decoded images are channels-last, so these views are contiguous.
        values = torch.cat([part.permute(0, 2, 3, 1).reshape(-1) for part in parts])
        pixels, offset = values.round_().clamp_(0, 255).byte(), 0
        for _, channel_count, height, width in (part.shape for part in parts):
            strides = 1, width * channel_count, channel_count
            results.append(pixels.as_strided((channel_count, height, width), strides, offset))
            offset += channel_count * height * width
    return results


def limit_pixel_count(image: Tensor, max_pixels: int) -> Tensor:
    """Shrink by area averaging to about `max_pixels`, as decoding does for files."""
    max_side = MAX_ASPECT_RATIO * min(image.shape[1:])
    top, left = (max(0, side - max_side) // 2 for side in image.shape[1:])
    image = image[:, top : top + max_side, left : left + max_side]
    if image.shape[1] * image.shape[2] <= max_pixels:
        return image
    factor, shrunk = math.sqrt(max_pixels / (image.shape[1] * image.shape[2])), image
    for axis in (1, 2):
        shrunk = _average_along(shrunk, axis, max(1, round(image.shape[axis] * factor)))
    return shrunk.round().byte() if image.dtype == torch.uint8 else shrunk


def build_mosaic(image: Tensor, side: int) -> Tensor:
    """Join unscaled patches from across the image into one of at most `side` pixels a side."""
    for axis in (1, 2):
        indices = compute_mosaic_indices(image.shape[axis], side)
        image = image.index_select(axis, torch.tensor(indices, device=image.device))
    return image


def _fits_shared_memory(image: Tensor, size: tuple[int, int]) -> bool:
    return max(image.shape[1] / size[0], image.shape[2] / size[1]) <= MAX_CUDA_SHRINK_FACTOR


def _average_along(image: Tensor, axis: int, length: int) -> Tensor:
    """Weight each source pixel by its overlap with the target pixel."""
    source_length = image.shape[axis]
    starts = torch.arange(length, device=image.device) * source_length  # in 1 / length pixels
    dtype = torch.promote_types(image.dtype, torch.float32)
    total = image.new_zeros((), dtype=dtype)
    for tap in range(math.ceil(source_length / length) + 1):
        indices = starts // length + tap
        ends = torch.minimum((indices + 1) * length, starts + source_length)
        overlaps = (ends - torch.maximum(indices * length, starts)).clamp(min=0)
        weights = overlaps.to(dtype) / source_length
        values = image.index_select(axis, indices.clamp(max=source_length - 1))
        total = total + values * (weights[:, None] if axis == 1 else weights)
    return total
