"""Numba kernels of dense SIFT. The eight orientations of a pixel or cell are one SIMD vector."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.ops.cpu.resize import resize_into
from subcat_torch.ops.cpu.simd import (
    absolute,
    inline_kernel,
    inner,
    kernel,
    load,
    maximum,
    minimum,
    reduce_sum,
    splat,
    sqrt,
    store,
)
from subcat_torch.ops.cpu.tiles import allocate_aligned
from subcat_torch.ops.sift_geometry import ARCTANGENT, CAP, CELLS, ORIENTATIONS, SIZE, SiftGeometry

f32 = np.float32
_ARCTANGENT = tuple(map(f32, ARCTANGENT))
_BINS = np.arange(ORIENTATIONS, dtype=f32)
_NORMALIZATION_BATCH = 16
BAND_BYTES = 2**22
MIN_BAND_TO_OVERLAP = 12  # a band's height, over its overlap with the next band

_get_pooling_table = lru_cache(maxsize=1024)(SiftGeometry.build_pooling_table)
_get_corners = lru_cache(maxsize=32)(SiftGeometry.compute_row_corners)


def pool_cells(images: Tensor, geometry: SiftGeometry) -> Tensor:
    """Implement `ops.sift.pool_cells`."""
    tables = _get_pooling_table(geometry, images.shape[1]) + _get_pooling_table(
        geometry, images.shape[2]
    )
    return torch.from_numpy(_pool_images(images.numpy(), geometry, tables))


def read_descriptors(
    cells: Tensor, corners: Tensor, geometry: SiftGeometry, contrast_floor: float, root: bool
) -> Tensor:
    """Implement `ops.sift.read_descriptors`, with entries in cell-major order."""
    descriptors = cells.new_empty(len(cells), len(corners), SIZE)
    _read_images(
        descriptors.numpy(), cells.numpy(), corners.numpy(), geometry, contrast_floor, root
    )
    return descriptors


def compute_blocks(
    levels: Iterable[tuple[SiftGeometry, NDArray]],
    count: int,
    length: int,
    contrast_floor: float,
    root: bool,
) -> Iterator[Tensor]:
    """Pool cells and read descriptors for all levels of a pyramid.

    Blocks span levels, so that a small image takes a single call to its pooling.

    Args:
        levels: The geometry and gray images (B, H, W) of each level.
        count: The number of descriptors per image, over all levels.
        length: The number of descriptors per image in each block but the last.
        contrast_floor: A descriptor whose norm is at most this becomes zeros.
        root: Whether to compute RootSIFT.

    Yields:
        Blocks (B, n, 128), with entries in cell-major order.
    """
    filled = 0
    for geometry, level in levels:
        for rows, tables in _plan_bands(geometry, *level.shape[1:]):
            cells = _pool_images(level, geometry, tables)
            corners = _get_corners(geometry, rows, level.shape[2])
            while len(corners):
                if not filled:
                    block = _allocate_array(len(level), min(length, count), SIZE)
                block_corners, corners = corners[: length - filled], corners[length - filled :]
                _read_images(
                    block[:, filled:], cells, block_corners, geometry, contrast_floor, root
                )
                filled += len(block_corners)
                if filled == block.shape[1]:
                    yield torch.from_numpy(block)
                    del block  # the next block reuses its memory, which is mapped and cached
                    filled, count = 0, count - filled


def compute_pyramids(
    images: NDArray,
    geometry: SiftGeometry,
    sizes: tuple[tuple[int, int], ...],
    contrast_floor: float,
    root: bool,
) -> Tensor:
    """Return all descriptors (B, n, 128) of small gray images (B, H, W), resized to `sizes`.

    It equals `compute_blocks`, but takes one call, whose overhead would otherwise dominate.
    """
    levels, tables, corners = _plan_pyramid(geometry, sizes)
    output = _allocate_array(len(images), len(corners), SIZE)
    options = geometry.cell_spacing, geometry.cell_weight_array, f32(contrast_floor), root
    _compute_pyramids(images, levels, *tables, corners, f32(geometry.border_gain), *options, output)
    return torch.from_numpy(output)


@lru_cache(maxsize=1024)
def _plan_pyramid(
    geometry: SiftGeometry, sizes: tuple[tuple[int, int], ...]
) -> tuple[NDArray, tuple[NDArray, ...], NDArray]:
    """Concatenate the levels' tables. Each level has its height, width, and three end offsets."""
    tables = [_get_pooling_table(geometry, length) for size in sizes for length in size]
    corners = [geometry.compute_row_corners(geometry.count_descriptors(h), w) for h, w in sizes]
    table_ends = np.cumsum([len(pixels) for pixels, _ in tables]).reshape(-1, 2)
    levels = np.column_stack([sizes, table_ends, np.cumsum(list(map(len, corners)))])
    return levels, tuple(map(np.concatenate, zip(*tables, strict=True))), np.concatenate(corners)


@kernel
def _compute_pyramids(
    images: NDArray,
    levels: NDArray,
    pixels: NDArray,
    weights: NDArray,
    corners: NDArray,
    border_gain: f32,
    spacing: int,
    cell_weights: NDArray,
    contrast_floor: f32,
    root: bool,
    output: NDArray,
) -> None:
    for index in range(len(images)):
        top, start = 0, 0
        for height, width, left, end, stop in levels:
            level = images[index : index + 1]
            if (height, width) != images.shape[1:]:
                level = np.empty((1, height, width), f32)
                _resize_inline(images[index : index + 1], level)
            cells = np.empty((left - top, end - left, ORIENTATIONS), f32)
            vertical, horizontal = slice(top, left), slice(left, end)
            _pool_inline(
                level[0],
                pixels[vertical],
                weights[vertical],
                pixels[horizontal],
                weights[horizontal],
                border_gain,
                cells,
            )
            descriptors = output[index, start:stop]
            _read_inline(
                cells, corners[start:stop], spacing, cell_weights, contrast_floor, root, descriptors
            )
            top, start = end, stop


class _Band(NamedTuple):
    """Consecutive descriptor rows whose cells fit in the CPU cache."""

    rows: int
    tables: tuple[NDArray, ...]  # the cells' pixel indices and weights: vertical, then horizontal


@lru_cache(maxsize=256)
def _plan_bands(geometry: SiftGeometry, height: int, width: int) -> list[_Band]:
    hop, overlap = geometry.hop, (CELLS - 1) * geometry.cell_spacing
    row_bytes = 4 * ORIENTATIONS * geometry.count_cells(width)
    max_rows = math.ceil(max(BAND_BYTES // row_bytes, MIN_BAND_TO_OVERLAP * overlap) / hop)
    (pixels, weights), horizontal = (
        _get_pooling_table(geometry, height),
        _get_pooling_table(geometry, width),
    )
    bands, total_rows = [], geometry.count_descriptors(height)
    for first in range(0, total_rows, max_rows):
        rows = min(max_rows, total_rows - first)
        cells = slice(first * hop, (first + rows - 1) * hop + overlap + 1)
        bands.append(_Band(rows, (pixels[cells], weights[cells], *horizontal)))
    return bands


def _pool_images(images: NDArray, geometry: SiftGeometry, tables: tuple[NDArray, ...]) -> NDArray:
    cells = _allocate_array(len(images), len(tables[0]), len(tables[2]), ORIENTATIONS)
    for index in range(len(images)):
        _pool_image(images[index], *tables, f32(geometry.border_gain), cells[index])
    return cells


def _allocate_array(*shape: int) -> NDArray:
    """Align to a cache line. torch does too, but glibc seldom reuses its freed allocations."""
    return _allocate_flat(math.prod(shape)).reshape(shape)


@kernel
def _allocate_flat(length: int) -> NDArray:
    return allocate_aligned(np.int64(1), length)


def _read_images(
    descriptors: NDArray,
    cells: NDArray,
    corners: NDArray,
    geometry: SiftGeometry,
    contrast_floor: float,
    root: bool,
) -> None:
    options = geometry.cell_spacing, geometry.cell_weight_array, f32(contrast_floor), root
    for index in range(len(cells)):
        _read_image(cells[index], corners, *options, descriptors[index])


@kernel
def _pool_image(
    image: NDArray,
    row_pixels: NDArray,
    row_weights: NDArray,
    column_pixels: NDArray,
    column_weights: NDArray,
    border_gain: f32,
    cells: NDArray,
) -> None:
    """Make one pass over the rows, with the horizontally pooled ones in a ring buffer."""
    width, taps = image.shape[1], row_pixels.shape[1]
    row_length = cells.shape[1] * ORIENTATIONS
    ring_buffer = np.empty((taps, row_length), f32)
    row_buffers = np.empty((3, width), f32)
    histograms = np.empty((width, ORIENTATIONS), f32)
    next_row = np.int64(row_pixels[0, 0])
    for row in range(len(cells)):
        while next_row <= row_pixels[row, -1]:
            _compute_row_histograms(image, next_row, border_gain, row_buffers, histograms)
            _pool_row(histograms, column_pixels, column_weights, ring_buffer[next_row % taps])
            next_row += 1
        output = cells[row].reshape(row_length)
        output[:] = 0
        for tap in range(taps):
            source, weight = ring_buffer[row_pixels[row, tap] % taps], row_weights[row, tap]
            for i in range(row_length):
                output[i] += weight * source[i]


@inner
def _compute_row_histograms(
    image: NDArray, y: int, border_gain: f32, row_buffers: NDArray, histograms: NDArray
) -> None:
    height, width = image.shape
    above, current, below = image[max(y - 1, 0)], image[y], image[min(y + 1, height - 1)]
    horizontal, magnitudes, angles = row_buffers[0], row_buffers[1], row_buffers[2]
    for x in range(width - 2):
        horizontal[x + 1] = f32(0.5) * (current[x + 2] - current[x])
    horizontal[0] = f32(0.5) * border_gain * (current[1] - current[0])
    horizontal[-1] = f32(0.5) * border_gain * (current[-1] - current[-2])
    gain = f32(0.5) * (border_gain if y == 0 or y == height - 1 else f32(1))
    for x in range(width):
        dx, dy = horizontal[x], gain * (below[x] - above[x])
        magnitudes[x] = np.sqrt(dx * dx + dy * dy)
        angles[x] = _compute_angle(dx, dy)
    bins = load(_BINS, 0, ORIENTATIONS)
    for x in range(width):
        distance = absolute(bins - angles[x])
        bin_weights = maximum(1 - minimum(distance, ORIENTATIONS - distance), 0)
        store(histograms, x * ORIENTATIONS, bin_weights * magnitudes[x])


@inner
def _compute_angle(dx: f32, dy: f32) -> f32:
    """Return atan2 in units of π/4, in [0, 8]. A libm call would prevent vectorization."""
    ax, ay = abs(dx), abs(dy)
    is_steep = ay > ax
    ratio = (ax if is_steep else ay) / ((ay if is_steep else ax) + f32(1e-30))
    series = f32(0)
    for coefficient in _ARCTANGENT:
        series = series * (ratio * ratio) + coefficient
    angle = f32(2) - ratio * series if is_steep else ratio * series
    angle = f32(4) - angle if dx < 0 else angle
    return f32(8) - angle if dy < 0 else angle


@inner
def _pool_row(histograms: NDArray, pixels: NDArray, weights: NDArray, output: NDArray) -> None:
    for column in range(len(pixels)):
        pooled = splat(0, ORIENTATIONS)
        for tap in range(pixels.shape[1]):
            source = load(histograms, pixels[column, tap] * ORIENTATIONS, ORIENTATIONS)
            pooled = pooled + source * weights[column, tap]
        store(output, column * ORIENTATIONS, pooled)


@kernel
def _read_image(
    cells: NDArray,
    corners: NDArray,
    spacing: int,
    weights: NDArray,
    contrast_floor: f32,
    root: bool,
    output: NDArray,
) -> None:
    """Run each stage on a batch of descriptors, to hide the latency of the square roots."""
    row_stride = spacing * cells.shape[1]
    scales = np.empty(_NORMALIZATION_BATCH, f32)
    for first in range(0, len(corners), _NORMALIZATION_BATCH):
        count = min(_NORMALIZATION_BATCH, len(corners) - first)
        for i in range(count):
            corner, squares = corners[first + i], splat(0, ORIENTATIONS)
            for cell in range(CELLS * CELLS):
                cell_index = corner + cell // CELLS * row_stride + cell % CELLS * spacing
                values = load(cells, cell_index * ORIENTATIONS, ORIENTATIONS) * weights[cell]
                store(output, (first + i) * SIZE + cell * ORIENTATIONS, values)
                squares = squares + values * values
            norm = np.sqrt(reduce_sum(squares))
            scales[i] = f32(1) / norm if norm > contrast_floor else f32(0)
        for i in range(count):
            capped = minimum(load(output, (first + i) * SIZE, SIZE) * scales[i], CAP)
            store(output, (first + i) * SIZE, capped)
            norm = reduce_sum(capped) if root else np.sqrt(reduce_sum(capped * capped))
            scales[i] = f32(1) / norm if norm > 0 else f32(0)
        for i in range(count):
            unit = load(output, (first + i) * SIZE, SIZE) * scales[i]
            if root:
                unit = sqrt(unit)
            store(output, (first + i) * SIZE, unit)


_resize_inline, _pool_inline, _read_inline = map(
    inline_kernel, (resize_into, _pool_image, _read_image)
)
