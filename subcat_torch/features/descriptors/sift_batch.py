"""Dense SIFT for a batch of images of unequal sizes, on Triton's kernels in float16.

All levels of all images go through the same few launches. A batch is divided only when it exceeds
the memory budget, or when its levels have different bin sizes.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from subcat_torch.features.descriptors.pyramid import (
    LevelRange,
    Size,
    convert_to_gray,
    locate_descriptors,
)
from subcat_torch.features.local import LocalFeatures
from subcat_torch.features.module_state import disable_autocast
from subcat_torch.ops.cuda.planes import resize_planes, smooth_planes
from subcat_torch.ops.cuda.sift import pool_planes, read_at, read_ranges
from subcat_torch.ops.device import upload
from subcat_torch.ops.image_batch import ImageBatch
from subcat_torch.ops.memory import compute_block_length
from subcat_torch.ops.ragged import (
    CHUNK_LENGTHS,
    Integers,
    PackedImages,
    compute_offsets,
    split_by_budget,
    split_into_chunks,
)
from subcat_torch.ops.sift import reorder_entries
from subcat_torch.ops.sift_geometry import ORIENTATIONS, SIZE, SiftGeometry

DTYPE = torch.float16  # of the cells and the descriptors


class SiftBatch:
    """The pyramids of a batch. Levels and descriptors are indexed consecutively across images.

    Args:
        images: B images on a device that runs Triton's kernels.
        plans: For each image, the geometry and size of each level.
        smoothing_taps: The filter to apply to the levels of each bin size, if any.
        contrast_floor: A descriptor whose norm is at most this becomes zeros.
        root: Whether to compute RootSIFT.
    """

    def __init__(
        self,
        images: ImageBatch,
        plans: Sequence[Sequence[tuple[SiftGeometry, Size]]],
        smoothing_taps: Mapping[int, Sequence[float]],
        contrast_floor: float,
        root: bool,
    ):
        self._device, self._image_sizes = images.device, images.sizes
        self._smoothing_taps, self._options = smoothing_taps, (contrast_floor, root)
        self._gray = _pack_gray_images(images)
        geometry_ids: dict[SiftGeometry, int] = {}
        levels = [
            (geometry_ids.setdefault(geometry, len(geometry_ids)), image_index, *size)
            for image_index, plan in enumerate(plans)
            for geometry, size in plan
        ]
        level_ids, self._level_images, self._heights, self._widths = np.array(levels).T
        self._levels_by_geometry = {
            geometry: np.flatnonzero(level_ids == index) for geometry, index in geometry_ids.items()
        }
        self._column_counts, self._counts = np.empty((2, len(levels)), np.int64)
        for geometry, indices in self._levels_by_geometry.items():
            self._column_counts[indices] = geometry.count_descriptors(self._widths[indices])
            row_counts = geometry.count_descriptors(self._heights[indices])
            self._counts[indices] = row_counts * self._column_counts[indices]
        self._budget_bytes = compute_block_length(self._device, 1)

    def compute_blocks(self, pooling_bytes: int) -> Iterator[LocalFeatures]:
        """Yield all descriptors, with one run per level, reserving `pooling_bytes` per chunk."""
        for geometry, levels in self._group_levels():
            cells = self._pool_levels(geometry, levels)
            level_offsets = compute_offsets(self._counts[levels])
            _, chunk_offsets = split_into_chunks(self._counts[levels], CHUNK_LENGTHS[DTYPE])
            copy_count = 2 if geometry.orientation_major else 1
            costs = np.diff(chunk_offsets) * copy_count * DTYPE.itemsize * SIZE + pooling_bytes
            for block in split_by_budget(costs, self._budget_bytes):
                bounds = level_offsets.clip(chunk_offsets[block.start], chunk_offsets[block.stop])
                runs = np.flatnonzero(np.diff(bounds))
                starts, counts = (bounds - level_offsets)[runs], np.diff(bounds)[runs]
                values = read_ranges(cells.select(runs), starts, counts, geometry, *self._options)
                yield LocalFeatures(
                    reorder_entries(values, geometry),
                    counts,
                    self._level_images[levels[runs]],
                    len(self._image_sizes),
                    partial(self._locate_runs, geometry, levels[runs], starts, counts),
                )
                del values
            del cells  # before the next group is allocated

    def sample_descriptors(self, indices: Sequence[Integers]) -> list[Tensor]:
        """Return each image's descriptors (n, 128) at its `indices` (n,), as float32."""
        level_offsets, lengths = compute_offsets(self._counts), list(map(len, indices))
        first_levels = self._level_images.searchsorted(np.arange(len(self._image_sizes)))
        flat_indices = np.concatenate(indices) + level_offsets[first_levels].repeat(lengths)
        sample_levels = level_offsets.searchsorted(flat_indices, "right") - 1
        parts, output_rows = [], []
        for geometry, levels in self._group_levels():
            output_rows.append(in_group := np.flatnonzero(np.isin(sample_levels, levels)))
            cells, row_levels = self._pool_levels(geometry, levels), sample_levels[in_group]
            lattices = levels.searchsorted(row_levels)
            level_indices = flat_indices[in_group] - level_offsets[row_levels]
            rows, columns = np.divmod(level_indices, self._column_counts[row_levels])
            widths = cells.widths[lattices]
            corners = cells.starts[lattices] + (rows * widths + columns) * geometry.hop
            tables = upload(corners, self._device), upload(widths, self._device)
            values = read_at(cells.values, *tables, geometry, *self._options)
            parts.append(reorder_entries(values, geometry).float())
        order = upload(np.concatenate(output_rows).argsort(), self._device)
        return list(torch.cat(parts)[order].split(lengths))

    def _group_levels(self) -> Iterator[tuple[SiftGeometry, Integers]]:
        """Yield the indices of levels of one geometry whose cells fit in the memory budget."""
        for geometry, levels in self._levels_by_geometry.items():
            heights, widths = self._heights[levels], self._widths[levels]
            cell_counts = geometry.count_cells(heights) * geometry.count_cells(widths)
            # Three float32 planes (one resize and two smoothing passes), and the cells.
            costs = 3 * 4 * heights * widths + DTYPE.itemsize * ORIENTATIONS * cell_counts
            for group in split_by_budget(costs, self._budget_bytes):
                yield geometry, levels[group]

    def _pool_levels(self, geometry: SiftGeometry, levels: Integers) -> PackedImages:
        sources = self._gray.select(self._level_images[levels])
        gray = resize_planes(sources, self._heights[levels], self._widths[levels])
        if taps := self._smoothing_taps.get(geometry.bin_size):
            gray = smooth_planes(gray, taps)
        return pool_planes(gray, geometry, DTYPE)

    def _locate_runs(
        self, geometry: SiftGeometry, levels: Integers, starts: Integers, counts: Integers
    ) -> tuple[Tensor, Tensor]:
        fields = self._level_images[levels], self._heights[levels], self._widths[levels]
        ranges = [
            LevelRange(geometry, (height, width), self._image_sizes[image], start, start + count)
            for image, height, width, start, count in np.stack(
                [*fields, starts, counts], 1
            ).tolist()
        ]
        return locate_descriptors(ranges, self._device)


def _pack_gray_images(batch: ImageBatch) -> PackedImages:
    """Convert to gray, treating all images of one dtype and channel count as one row of pixels."""
    heights, widths = np.array(batch.sizes).T
    if batch.stacked is not None:
        gray = convert_to_gray(batch.stacked).contiguous().view(-1, 1)
        return PackedImages.from_sizes(gray, heights, widths)
    groups = defaultdict(list)
    for index, image in enumerate(batch.images):
        groups[image.dtype, image.shape[0]].append(index)
    rows = []
    with disable_autocast(batch.device):  # cat rejects the other half dtype
        for indices in groups.values():
            # Uploaded images are in HWC order, so these views are contiguous and take one copy.
            row = torch.cat([batch.images[index].flatten(1).T for index in indices])
            rows.append(convert_to_gray(row.T[None, :, None]).reshape(-1, 1))
    order = np.concatenate(list(groups.values()))
    gray = torch.cat(rows) if len(rows) > 1 else rows[0]
    return PackedImages.from_sizes(gray, heights[order], widths[order]).select(order.argsort())
