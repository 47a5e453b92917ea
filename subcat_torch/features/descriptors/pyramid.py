"""Image pyramids: pixel conversion, the sizes of levels, resizing and descriptor positions."""

from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from subcat_torch.features.module_state import disable_autocast
from subcat_torch.ops.device import upload
from subcat_torch.ops.resize import MAX_CUDA_SHRINK_FACTOR

LUMA = (0.299, 0.587, 0.114)
GRAY_STRIP_PIXELS = 2**19  # converted at once on a CPU, so that the floats stay in cache

type Size = tuple[int, int]  # height, width


class Grid(Hashable, Protocol):
    """The positions of the descriptors of one level, in pixels of that level."""

    @property
    def step(self) -> int:
        """The distance between adjacent descriptors."""

    @property
    def first_center(self) -> float:
        """The center of the first descriptor along an axis, where pixel 0 covers [0, 1)."""

    @property
    def support(self) -> int:
        """The side of the square that one descriptor reads."""

    @property
    def min_side(self) -> int:
        """The smallest level side that gives a descriptor."""

    def count_descriptors(self, length: int) -> int:
        """Return the number of descriptors along an axis of at least `min_side` pixels."""


class LevelRange(NamedTuple):
    """The descriptors of one level with row-major indices in [start, stop)."""

    grid: Grid
    level_size: Size
    image_size: Size
    start: int
    stop: int


def plan_pyramid[G: Grid](
    scales: tuple[tuple[G, float], ...], height: int, width: int
) -> tuple[tuple[tuple[G, Size], ...], int]:
    """Choose the levels of an image's pyramid.

    A level too small for a descriptor is omitted. If all are, the image is enlarged until the
    grid with the smallest `min_side` fits.

    Args:
        scales: For each candidate level, its grid and the factor on the image's size.
        height: The image's height.
        width: The image's width.

    Returns:
        The grid and size of each level, and the total number of descriptors.
    """
    plan = _plan_pyramid if torch.compiler.is_compiling() else _plan_pyramid_cached
    return plan(scales, height, width)


def _plan_pyramid(scales: tuple, height: int, width: int) -> tuple[tuple, int]:
    levels = [(grid, (round(height * factor), round(width * factor))) for grid, factor in scales]
    levels = [(grid, size) for grid, size in levels if min(size) >= grid.min_side]
    if not levels:
        min_sides = [grid.min_side for grid, _ in scales]
        grid, _ = scales[min_sides.index(min(min_sides))]
        factor = grid.min_side / min(height, width)
        levels = [(grid, (round(height * factor), round(width * factor)))]
    return tuple(levels), sum([count_level_descriptors(grid, size) for grid, size in levels])


_plan_pyramid_cached = lru_cache(maxsize=256)(_plan_pyramid)


def count_level_descriptors(grid: Grid, size: Sequence[int]) -> int:
    """Return the number of descriptors of a level whose height and width are `size`."""
    return grid.count_descriptors(size[0]) * grid.count_descriptors(size[1])


def locate_descriptors(ranges: Iterable[LevelRange], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the concatenated positions of `ranges`, in pixels of the input images.

    Returns:
        The centers (n, 2) as x and y, and the sides (n,) of the supports, in float32 on `device`.
    """
    parts = []
    for grid, level_size, image_size, start, stop in ranges:
        y_factor, x_factor = image_size[0] / level_size[0], image_size[1] / level_size[1]
        indices = torch.arange(start, stop, device="cpu")
        column_count = grid.count_descriptors(level_size[1])
        x = ((indices % column_count).float() * grid.step + grid.first_center) * x_factor
        y = ((indices // column_count).float() * grid.step + grid.first_center) * y_factor
        sides = torch.ones_like(x) * (grid.support * (x_factor * y_factor) ** 0.5)
        parts.append(torch.stack([x, y, sides], 1))
    locations = upload(torch.cat(parts), device)
    return locations[:, :2], locations[:, 2]


def scale_pixels(images: Tensor) -> Tensor:
    """Return `images` with white at 1: in float64 if they are float64, otherwise in float32."""
    if images.dtype == torch.uint8:
        return images.float().div_(255)
    return images if images.dtype == torch.float64 else images.float()


def convert_to_gray(images: Tensor) -> Tensor:
    """Convert images (B, 1 or 3, H, W) to luma (B, H, W), scaled as by `scale_pixels`."""
    if images.shape[1] == 1:
        return scale_pixels(images)[:, 0]
    if images.is_cpu and not torch.compiler.is_compiling():
        row_count = max(1, GRAY_STRIP_PIXELS // images.shape[3])
        if row_count < images.shape[2]:
            return torch.cat([convert_to_gray(strip) for strip in images.split(row_count, 2)], 1)
    red, green, blue = scale_pixels(images).unbind(1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def resize_level(pixels: Tensor, size: Size) -> Tensor:
    """Resize `pixels` (B, C, H, W) to `size` by antialiased bilinear interpolation."""
    height, width = pixels.shape[2:]
    if pixels.is_cpu or max(height / size[0], width / size[1]) <= MAX_CUDA_SHRINK_FACTOR:
        return F.interpolate(pixels, size, mode="bilinear", antialias=True)
    with disable_autocast(pixels.device):
        rows = _build_shrink_matrix(size[0], height, pixels)
        return rows @ pixels @ _build_shrink_matrix(size[1], width, pixels).T


def _build_shrink_matrix(length: int, source_length: int, like: Tensor) -> Tensor:
    """Return the weights (length, source_length) of antialiased bilinear shrinking."""
    targets, sources = (
        (torch.arange(count, dtype=like.dtype, device=like.device) + 0.5) * (length / count)
        for count in (length, source_length)
    )
    return F.normalize((1 - (targets[:, None] - sources).abs()).clamp(min=0), p=1)
