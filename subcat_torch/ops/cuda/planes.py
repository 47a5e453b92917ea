"""Resizing and smoothing of many single-channel planes of unequal sizes, in one launch each.

A program computes one tile of one plane, and looks that plane's fields up in a table.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from subcat_torch.ops.cuda.tiling import USE_FMA
from subcat_torch.ops.device import upload
from subcat_torch.ops.ragged import Integers, PackedImages, compute_offsets

TILE_HEIGHT, TILE_WIDTH = tl.constexpr(16), tl.constexpr(32)
SEARCH_WIDTH = tl.constexpr(256)  # table entries that are compared at once


def launch_tiles(
    kernel: Any,
    tile_counts: Integers,
    fields: Sequence[Integers],
    source: Tensor,
    *arguments: Any,
    **options: Any,
) -> None:
    """Run `kernel(table, entry_count, source, *arguments)` once for each tile of each entry."""
    first_tiles = compute_offsets(tile_counts)
    table = upload(np.stack([first_tiles[:-1], *fields]), source.device)
    with torch.cuda.device_of(source):
        kernel[(int(first_tiles[-1]),)](
            table, len(tile_counts), source, *arguments, **options, **USE_FMA
        )


def count_tiles(heights: Integers, widths: Integers, tile_height: int, tile_width: int) -> Integers:
    """Return the number of tiles that cover each plane."""
    return -(-heights // tile_height) * -(-widths // tile_width)


def resize_planes(planes: PackedImages, heights: Integers, widths: Integers) -> PackedImages:
    """Match `F.interpolate(mode="bilinear", antialias=True)` on each plane."""
    return _map_planes(resize, planes, heights, widths)


def smooth_planes(planes: PackedImages, taps: Sequence[float]) -> PackedImages:
    """Apply a separable filter of odd length, replicating the border values."""
    weights = upload(np.array(taps, np.float32), planes.values.device)
    for vertical in (1, 0):
        planes = _map_planes(correlate, planes, *planes[2:], weights, len(taps), vertical)
    return planes


def _map_planes(
    kernel: Any, planes: PackedImages, heights: Integers, widths: Integers, *arguments: Any
) -> PackedImages:
    output = PackedImages.from_sizes(
        planes.values.new_empty(int(heights @ widths), 1), heights, widths
    )
    tile_counts = count_tiles(heights, widths, TILE_HEIGHT.value, TILE_WIDTH.value)
    fields = *planes[1:], *output[1:]
    launch_tiles(kernel, tile_counts, fields, planes.values, output.values, *arguments)
    return output


@triton.jit
def find_tile(table: tl.tensor, entry_count: tl.tensor) -> tuple:
    """Return a pointer to this program's fields, `entry_count` apart, and its tile index."""
    program, index = tl.program_id(0), entry_count * 0 - 1
    for first in range(0, entry_count, SEARCH_WIDTH):
        entry = first + tl.arange(0, SEARCH_WIDTH)
        first_tile = tl.load(table + entry, entry < entry_count, 2**31)
        index += tl.sum((first_tile <= program).to(tl.int32))
    return table + entry_count + index, program - tl.load(table + index).to(tl.int32)


@triton.jit
def load_plane(fields: tl.tensor, entry_count: tl.tensor, INDEX: tl.constexpr) -> tuple:
    """Return the offset, height and width of an entry's source (0) or target (1) plane."""
    fields += 3 * INDEX * entry_count
    height, width = tl.load(fields + entry_count), tl.load(fields + 2 * entry_count)
    return tl.load(fields), height.to(tl.int32), width.to(tl.int32)


@triton.jit
def _get_coordinates(tile: tl.tensor, width: tl.tensor) -> tuple:
    column_count = tl.cdiv(width, TILE_WIDTH)
    y = tile // column_count * TILE_HEIGHT + tl.arange(0, TILE_HEIGHT)[:, None]
    return y, tile % column_count * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[None, :]


@triton.jit
def _get_window(position: tl.tensor, source_length: tl.tensor, length: tl.tensor) -> tuple:
    """Return a triangle filter's first pixel, that pixel's signed distance, and the radius.

    Distances are in units of 1 / (2·source_length·length) of the side, so they are integers.
    """
    radius = 2 * tl.maximum(source_length, length)
    center = (2 * position.to(tl.int64) + 1) * source_length
    first = tl.maximum(center - radius + length, 0) // (2 * length)
    return first.to(tl.int32), ((2 * first + 1) * length - center).to(tl.int32), radius


# Specializing on sizes would recompile the kernel for every batch.
@triton.jit(do_not_specialize=["entry_count"])
def resize(table: tl.tensor, entry_count: tl.tensor, source: tl.tensor, target: tl.tensor) -> None:
    """Compute one tile of an antialiased bilinear resize."""
    fields, tile = find_tile(table, entry_count)
    source_offset, source_height, source_width = load_plane(fields, entry_count, 0)
    offset, height, width = load_plane(fields, entry_count, 1)
    y, x = _get_coordinates(tile, width)
    first_y, distance_y, radius_y = _get_window(y, source_height, height)
    first_x, distance_x, radius_x = _get_window(x, source_width, width)
    total = tl.zeros((TILE_HEIGHT, TILE_WIDTH), tl.float32)
    norm_y, norm_x = tl.zeros(y.shape, tl.float32), tl.zeros(x.shape, tl.float32)
    for i in range(tl.cdiv(radius_y, height)):
        row = tl.minimum(first_y + i, source_height - 1).to(tl.int64)
        row_total, norm_x = tl.zeros_like(total), tl.zeros_like(norm_x)
        for j in range(tl.cdiv(radius_x, width)):
            weight_x = tl.maximum(radius_x - tl.abs(distance_x + 2 * j * width), 0)
            weight_x = tl.where(first_x + j < source_width, weight_x, 0).to(tl.float32)
            column = tl.minimum(first_x + j, source_width - 1)
            row_total += weight_x * tl.load(source + source_offset + row * source_width + column)
            norm_x += weight_x
        weight_y = tl.maximum(radius_y - tl.abs(distance_y + 2 * i * height), 0)
        weight_y = tl.where(first_y + i < source_height, weight_y, 0).to(tl.float32)
        total += weight_y * row_total
        norm_y += weight_y
    mask = (y < height) & (x < width)
    norm = tl.maximum(norm_y, 1.0) * tl.maximum(norm_x, 1.0)  # a masked pixel may have no taps
    tl.store(target + offset + y.to(tl.int64) * width + x, total / norm, mask)


@triton.jit(do_not_specialize=["entry_count", "tap_count", "vertical"])
def correlate(
    table: tl.tensor,
    entry_count: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    taps: tl.tensor,
    tap_count: tl.tensor,
    vertical: tl.tensor,
) -> None:
    """Correlate one tile with `taps` along one axis, replicating the border values."""
    fields, tile = find_tile(table, entry_count)
    source_offset, height, width = load_plane(fields, entry_count, 0)
    offset, _, _ = load_plane(fields, entry_count, 1)
    y, x = _get_coordinates(tile, width)
    total = tl.zeros((TILE_HEIGHT, TILE_WIDTH), tl.float32)
    for tap in range(tap_count):
        shift = tap - tap_count // 2
        row = clamp_index(y + vertical * shift, height).to(tl.int64)
        column = clamp_index(x + (1 - vertical) * shift, width)
        total += tl.load(taps + tap) * tl.load(source + source_offset + row * width + column)
    tl.store(target + offset + y.to(tl.int64) * width + x, total, (y < height) & (x < width))


@triton.jit
def clamp_index(index: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Clamp `index` to [0, length)."""
    return tl.minimum(tl.maximum(index, 0), length - 1)
