"""Triton kernels of dense SIFT, in float32 or float16. A cell's 8 orientations are adjacent."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from subcat_torch.ops import sift_geometry
from subcat_torch.ops.cuda.planes import (
    clamp_index,
    count_tiles,
    find_tile,
    launch_tiles,
    load_plane,
)
from subcat_torch.ops.cuda.tiling import MIN_DOT_SIDE, USE_FMA, get_tiling
from subcat_torch.ops.device import upload
from subcat_torch.ops.ragged import Integers, PackedImages, compute_offsets
from subcat_torch.ops.sift_geometry import SiftGeometry

ORIENTATIONS = tl.constexpr(sift_geometry.ORIENTATIONS)
CELLS = tl.constexpr(sift_geometry.CELLS)
SIZE = tl.constexpr(sift_geometry.SIZE)
CAP = tl.constexpr(sift_geometry.CAP)
ARCTANGENT = tl.constexpr(sift_geometry.ARCTANGENT)
ARCTANGENT_TERMS = tl.constexpr(len(sift_geometry.ARCTANGENT))
# Cells hold this multiple of the mean gradient, so that a small one is a normal float16.
CELL_GAIN = tl.constexpr(4096.0)
PIXEL_TILES = {torch.float16: 64, torch.float32: 32}


class PoolingFilter(NamedTuple):
    """The cell filter as a Toeplitz matrix (padded cell count, pixels), whose entries are exact."""

    matrix: np.ndarray
    cell_count: int  # along one side of a tile
    gain: float  # normalizes both passes of the filter


def pool_cells(images: Tensor, geometry: SiftGeometry) -> Tensor:
    """Implement `ops.sift.pool_cells`. The cells are multiplied by CELL_GAIN."""
    batch, height, width = images.shape
    planes = PackedImages.from_sizes(
        images.view(-1, 1), np.full(batch, height), np.full(batch, width)
    )
    cells = pool_planes(planes, geometry, images.dtype).values
    return cells.view(batch, geometry.count_cells(height), -1, ORIENTATIONS.value)


def read_descriptors(
    cells: Tensor, corners: Tensor, geometry: SiftGeometry, contrast_floor: float, root: bool
) -> Tensor:
    """Implement `ops.sift.read_descriptors`, with entries in cell-major order."""
    batch, rows, columns, _ = cells.shape
    corners = rows * columns * torch.arange(batch, device=cells.device)[:, None] + corners
    widths = torch.full_like(corners, columns)
    return read_at(cells, corners, widths, geometry, contrast_floor, root)


def pool_planes(gray: PackedImages, geometry: SiftGeometry, dtype: torch.dtype) -> PackedImages:
    """Map float32 planes of any sizes to their lattices of cells, times CELL_GAIN, as `dtype`."""
    rows, columns = geometry.count_cells(gray.heights), geometry.count_cells(gray.widths)
    values = gray.values.new_empty(int(rows @ columns), ORIENTATIONS.value, dtype=dtype)
    cells = PackedImages.from_sizes(values, rows, columns)
    matrix, cell_count, gain = _build_filter(geometry, PIXEL_TILES[dtype])
    launch_tiles(
        pool,
        count_tiles(rows, columns, cell_count, cell_count),
        (*gray[1:], *cells[1:]),
        gray.values,
        values,
        upload(matrix, values.device),
        cell_count,
        geometry.stride,
        geometry.margin,
        len(geometry.taps),
        geometry.border_gain,
        gain,
        geometry.repeats_edges,
        *matrix.shape,
        PIXEL_TILES[dtype],
        **get_tiling("pool", values),
    )
    return cells


def read_at(
    cells: Tensor,
    corners: Tensor,
    widths: Tensor,
    geometry: SiftGeometry,
    contrast_floor: float,
    root: bool,
) -> Tensor:
    """Return the descriptors (..., 128) that start at cells `corners` of lattices of `widths`."""
    descriptors = cells.new_empty(*corners.shape, SIZE.value)
    if count := corners.numel():
        tiling = get_tiling("read", cells)
        options = (
            upload(geometry.cell_weight_array, cells.device),
            geometry.cell_spacing,
            contrast_floor,
        )
        with torch.cuda.device_of(cells):
            read_sparse[(triton.cdiv(count, tiling["BLOCK"]),)](
                cells, descriptors, corners, widths, count, *options, root, **tiling, **USE_FMA
            )
    return descriptors


def read_ranges(
    cells: PackedImages,
    starts: Integers,
    counts: Integers,
    geometry: SiftGeometry,
    contrast_floor: float,
    root: bool,
) -> Tensor:
    """Return, concatenated, `counts` descriptors of each lattice from its index in `starts`."""
    offsets, tiling = compute_offsets(counts), get_tiling("read", cells.values)
    descriptors = cells.values.new_empty(int(offsets[-1]), SIZE.value)
    row_lengths = (cells.widths - 1 - (CELLS.value - 1) * geometry.cell_spacing) // geometry.hop + 1
    launch_tiles(
        read_dense,
        -(-counts // tiling["BLOCK"]),
        (cells.starts, row_lengths, cells.widths, offsets[:-1], starts, counts),
        cells.values,
        descriptors,
        geometry.hop,
        upload(geometry.cell_weight_array, descriptors.device),
        geometry.cell_spacing,
        contrast_floor,
        root,
        **tiling,
    )
    return descriptors


@lru_cache
def _build_filter(geometry: SiftGeometry, pixel_tile: int) -> PoolingFilter:
    # A triangle's taps are integer multiples of its first, and a power of two keeps them exact.
    taps = np.round(np.array(geometry.taps) / geometry.taps[0])
    taps /= 2 ** math.ceil(math.log2(taps.sum()))
    pixel_count = pixel_tile * math.ceil(2 * len(taps) / pixel_tile)
    cell_count = min(pixel_tile // 2, (pixel_count - len(taps)) // geometry.stride + 1)
    shape = max(MIN_DOT_SIDE, triton.next_power_of_2(cell_count)), pixel_count
    matrix = np.zeros(shape, np.float32)
    for cell in range(cell_count):
        matrix[cell, cell * geometry.stride :][: len(taps)] = taps
    return PoolingFilter(matrix, cell_count, float(taps.sum() ** -2))


@triton.jit
def _compute_gradients(
    image: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    border_gain: tl.tensor,
) -> tuple:
    """Return each pixel's magnitude times CELL_GAIN, and its angle in units of π/4."""
    left, right = clamp_index(x - 1, width), clamp_index(x + 1, width)
    up, down = clamp_index(y - 1, height), clamp_index(y + 1, height)
    row = image + y.to(tl.int64) * width
    dx = tl.load(row + right) - tl.load(row + left)
    dy = tl.load(row + (down - y) * width + x) - tl.load(row + (up - y) * width + x)
    dx *= tl.where(right - left == 2, 1.0, border_gain) * (CELL_GAIN / 2)
    dy *= tl.where(down - up == 2, 1.0, border_gain) * (CELL_GAIN / 2)
    ax, ay = tl.abs(dx), tl.abs(dy)
    ratio = tl.minimum(ax, ay) / (tl.maximum(ax, ay) + 1e-30)
    series = tl.zeros_like(ratio)
    for term in tl.static_range(ARCTANGENT_TERMS):
        series = series * (ratio * ratio) + ARCTANGENT[term]
    angle = tl.where(ay > ax, 2 - ratio * series, ratio * series)
    angle = tl.where(dx < 0, 4 - angle, angle)
    return tl.sqrt(dx * dx + dy * dy), tl.where(dy < 0, 8 - angle, angle)


@triton.jit
def _pool_rows(
    magnitude: tl.tensor, angle: tl.tensor, taps: tl.tensor, ORIENTATION: tl.constexpr
) -> tl.tensor:
    distance = tl.abs(angle - ORIENTATION)
    if ORIENTATION == 0:
        distance = tl.minimum(distance, 8 - distance)
    plane = (magnitude * tl.maximum(1 - distance, 0.0)).to(taps.dtype)
    return tl.dot(plane, taps, input_precision="tf32x3").to(taps.dtype)


@triton.jit
def _pool_pair(
    magnitude: tl.tensor, angle: tl.tensor, taps: tl.tensor, FIRST: tl.constexpr
) -> tl.tensor:
    opposite = _pool_rows(magnitude, angle, taps, FIRST + 4)
    return tl.join(_pool_rows(magnitude, angle, taps, FIRST), opposite)


@triton.jit(do_not_specialize=["entry_count", "cell_count", "stride", "margin", "tap_count"])
def pool(
    table: tl.tensor,
    entry_count: tl.tensor,
    images: tl.tensor,
    cells: tl.tensor,
    matrix: tl.tensor,
    cell_count: tl.tensor,
    stride: tl.tensor,
    margin: tl.tensor,
    tap_count: tl.tensor,
    border_gain: tl.tensor,
    gain: tl.tensor,
    REPEATS_EDGES: tl.constexpr,
    CELL_TILE: tl.constexpr,
    PIXEL_COUNT: tl.constexpr,
    PIXEL_TILE: tl.constexpr,
) -> None:
    """Bin the gradients by orientation, and apply the cell filter as two matrix products."""
    fields, tile = find_tile(table, entry_count)
    image_offset, height, width = load_plane(fields, entry_count, 0)
    cell_offset, row_count, column_count = load_plane(fields, entry_count, 1)
    first_row = tile // tl.cdiv(column_count, cell_count) * cell_count
    first_column = tile % tl.cdiv(column_count, cell_count) * cell_count
    cell = tl.arange(0, CELL_TILE)
    dtype: tl.constexpr = cells.dtype.element_ty
    pooled = tl.zeros((CELL_TILE, CELL_TILE * ORIENTATIONS), tl.float32)
    SPANS: tl.constexpr = PIXEL_COUNT // PIXEL_TILE
    for span in tl.range(SPANS * SPANS, num_stages=1):
        i = span // SPANS * PIXEL_TILE + tl.arange(0, PIXEL_TILE)
        j = span % SPANS * PIXEL_TILE + tl.arange(0, PIXEL_TILE)
        y = (first_row * stride - margin - tap_count // 2 + i)[:, None]
        x = (first_column * stride - margin - tap_count // 2 + j)[None, :]
        inner_y, inner_x = clamp_index(y, height), clamp_index(x, width)
        magnitude, angle = _compute_gradients(
            images + image_offset, inner_y, inner_x, height, width, border_gain
        )
        if not REPEATS_EDGES:
            magnitude = tl.where((y == inner_y) & (x == inner_x), magnitude, 0.0)
        taps = tl.load(matrix + cell[None, :] * PIXEL_COUNT + j[:, None]).to(dtype)
        even = tl.join(_pool_pair(magnitude, angle, taps, 0), _pool_pair(magnitude, angle, taps, 2))
        odd = tl.join(_pool_pair(magnitude, angle, taps, 1), _pool_pair(magnitude, angle, taps, 3))
        rows = tl.reshape(tl.join(even, odd), (PIXEL_TILE, CELL_TILE * ORIENTATIONS))
        vertical = tl.load(matrix + cell[:, None] * PIXEL_COUNT + i[None, :]).to(dtype)
        pooled = tl.dot(vertical, rows, pooled, input_precision="tf32x3")
    entry = tl.arange(0, CELL_TILE * ORIENTATIONS)[None, :]
    row, column = first_row + cell[:, None], first_column + entry // ORIENTATIONS
    center_y, center_x = row * stride - margin, column * stride - margin
    in_image = (center_y >= 0) & (center_y <= height - tap_count % 2)
    in_image &= (center_x >= 0) & (center_x <= width - tap_count % 2)
    mask = row < tl.minimum(row_count, first_row + cell_count)
    mask &= entry < tl.minimum(column_count - first_column, cell_count) * ORIENTATIONS
    first_cell = cell_offset + row.to(tl.int64) * column_count + first_column
    pooled = tl.where(in_image, pooled * gain, 0.0).to(dtype)
    tl.store(cells + first_cell * ORIENTATIONS + entry, pooled, mask)


@triton.jit
def _compute_descriptors(
    cells: tl.tensor,
    corners: tl.tensor,
    widths: tl.tensor,
    weights: tl.tensor,
    spacing: tl.tensor,
    contrast_floor: tl.tensor,
    ROOT: tl.constexpr,
) -> tl.tensor:
    entry = tl.arange(0, SIZE)[None, :]
    cell = entry // ORIENTATIONS
    source = corners + (cell // CELLS * widths + cell % CELLS) * spacing
    raw = tl.load(cells + source * ORIENTATIONS + entry % ORIENTATIONS).to(tl.float32)
    raw *= tl.load(weights + cell)
    norm = tl.sqrt(tl.sum(raw * raw, 1))[:, None]
    floor = contrast_floor * CELL_GAIN
    capped = tl.minimum(raw * tl.where(norm > floor, 1 / tl.maximum(norm, floor), 0.0), CAP)
    if ROOT:
        unit = tl.sqrt(capped * (1 / tl.maximum(tl.sum(capped, 1), 1e-12))[:, None])
    else:
        unit = capped * (1 / tl.maximum(tl.sqrt(tl.sum(capped * capped, 1)), 1e-12))[:, None]
    return unit.to(cells.dtype.element_ty)


@triton.jit(do_not_specialize=["count", "spacing"])
def read_sparse(
    cells: tl.tensor,
    descriptors: tl.tensor,
    corners: tl.tensor,
    widths: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    spacing: tl.tensor,
    contrast_floor: tl.tensor,
    ROOT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute the descriptors whose first cells are `corners`."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    corner, width = (
        tl.load(corners + index, index < count, 0),
        tl.load(widths + index, index < count, 0),
    )
    unit = _compute_descriptors(cells, corner, width, weights, spacing, contrast_floor, ROOT)
    tl.store(descriptors + index * SIZE + tl.arange(0, SIZE)[None, :], unit, index < count)


@triton.jit(do_not_specialize=["entry_count", "hop", "spacing"])
def read_dense(
    table: tl.tensor,
    entry_count: tl.tensor,
    cells: tl.tensor,
    descriptors: tl.tensor,
    hop: tl.tensor,
    weights: tl.tensor,
    spacing: tl.tensor,
    contrast_floor: tl.tensor,
    ROOT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute a range of consecutive descriptors for each entry of `table`."""
    fields, tile = find_tile(table, entry_count)
    cell_offset, row_length, width = load_plane(fields, entry_count, 0)
    offset, start, count = load_plane(fields, entry_count, 1)
    index = tile * BLOCK + tl.arange(0, BLOCK)[:, None]
    position = start + tl.minimum(index, count - 1)
    corner = (
        cell_offset + ((position // row_length).to(tl.int64) * width + position % row_length) * hop
    )
    unit = _compute_descriptors(cells, corner, width, weights, spacing, contrast_floor, ROOT)
    target = descriptors + (offset + index) * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(target, unit, index < count)
