"""The base class of local descriptors: input checks, batching by size, blocks and sampling."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from subcat_torch.errors import InputError
from subcat_torch.features.descriptors.pyramid import (
    Grid,
    LevelRange,
    Size,
    convert_to_gray,
    count_level_descriptors,
    locate_descriptors,
    plan_pyramid,
    resize_level,
    scale_pixels,
)
from subcat_torch.features.local import LocalFeatures, LocalModel
from subcat_torch.ops.device import upload
from subcat_torch.ops.image_batch import ImageBatch, ImageInput, as_image_batch, check_pixels
from subcat_torch.ops.memory import compute_block_length
from subcat_torch.ops.ragged import CHUNK_LENGTHS, Integers

# Block lengths are multiples of this, so a GPU's float32 sums end at the same indices in any batch.
BLOCK_UNIT = CHUNK_LENGTHS[torch.float32]
# At this width a block stays in the CPU cache until it is pooled. Narrower ones can be longer.
CPU_BLOCK_UNITS, CPU_BLOCK_WIDTH = 3, 128
MAX_GPU_BLOCK_UNITS = 1024
MAX_SMALL_BATCH_PIXELS = 2**17
BLOCK_COPIES = 4  # the block itself, and the temporaries of its pooling
LEVEL_PIXEL_BYTES = 256  # covers the largest temporaries, the portable SIFT's orientation maps
MAX_DENSE_SAMPLE_COUNT = 8192  # up to this count, a CPU computes all descriptors faster than some


class LocalDescriptor[G: Grid](LocalModel, ABC):
    """Computes descriptors on a regular grid at each level of an image pyramid.

    Pixels are uint8, or floats in [0, 1]. Descriptors are on the images' device, in float64 for
    float64 images and otherwise in float32. They are ordered by level, then in row-major order. A
    level too small for a descriptor is omitted, and an image too small at every level is enlarged.

    A subclass implements `_compute_level`, `_compute_level_blocks` and `_sample_level`. Most
    should subclass `WindowDescriptor` instead, which needs a single method.

    Args:
        size: The number of entries D of a descriptor.
        scales: For each level, its grid and the factor on the image's size.
        rgb: Whether levels have 3 color channels. Otherwise they have 1 gray channel.
    """

    has_fused_kernels: ClassVar[bool] = False  # if so, the constructor takes `fused`

    def __init__(self, size: int, scales: Sequence[tuple[G, float]], rgb: bool = False):
        super().__init__()
        self.size = size
        self.rgb = rgb
        self._scales = tuple(scales)

    def extra_repr(self) -> str:
        """Return the details that `repr` shows."""
        return f"size={self.size}, scale_count={len(self._scales)}"

    def forward(self, images: ImageInput) -> Tensor | list[Tensor]:
        """Compute all descriptors.

        Args:
            images: A tensor (B, 1 or 3, H, W), or a list or `ImageBatch` of images (1 or 3, H, W)
                of any sizes.

        Returns:
            For a tensor, a tensor (B, n, D). Otherwise a list with a tensor (nᵢ, D) per image.

        Raises:
            InputError: For a wrong shape or dtype and, except under `torch.compile` and
                `torch.export`, for NaN or infinite pixels.
        """
        if isinstance(images, Tensor):
            return self._compute_all(self._validate_and_convert(images))
        batch, descriptors = as_image_batch(images), {}
        for indices, group in self._group_by_size(batch):
            _check_finite(group)
            group_descriptors = self._compute_all(self._convert_pixels(group))
            for row, index in enumerate(indices):
                descriptors[index] = group_descriptors[row]
        return [descriptors[index] for index in range(len(batch))]

    def count(self, height: int, width: int) -> int:
        """Return the number of descriptors of an image of this size."""
        return plan_pyramid(self._scales, height, width)[1]

    def plan_levels(self, height: int, width: int) -> Sequence[tuple[G, Size]]:
        """Return the grid and size of each level for an image of this size."""
        return plan_pyramid(self._scales, height, width)[0]

    def blocks(self, images: Tensor) -> Iterator[Tensor]:
        """Yield the descriptors of `images` (B, 1 or 3, H, W) in bounded blocks (B, m, D)."""
        return self._compute_blocks(self._validate_and_convert(images))

    def at(self, images: Tensor, positions: Tensor) -> Tensor:
        """Compute some descriptors without computing the others.

        Args:
            images: Shape (B, 1 or 3, H, W).
            positions: The indices (m,) of the descriptors, in [0, `count(H, W)`).

        Returns:
            The descriptors (B, m, D).
        """
        pixels = self._validate_and_convert(images)
        return self._compute_sample(pixels, torch.as_tensor(positions).cpu())

    def forward_features(
        self, images: ImageBatch, pooling_bytes: int | None = None
    ) -> Iterator[LocalFeatures]:
        """Yield all descriptors with their positions, in blocks of images of one size.

        Pixels are checked for NaN on a CPU only, because the check would synchronize a GPU.
        """
        for indices, group in self._group_by_size(images):
            if group.is_cpu:
                _check_finite(group)
            size, start = (group.shape[2], group.shape[3]), 0
            for block in self._compute_blocks(self._convert_pixels(group)):
                stop = start + block.shape[1]
                locate = partial(self._locate_block, size, start, stop, block.device)
                yield LocalFeatures.from_dense(block, indices, len(images), locate)
                start = stop
                del block  # the next block reuses its memory

    def sample(self, images: ImageBatch, indices: Sequence[Integers]) -> list[Tensor]:
        """Return each image's descriptors (n, D) at its `indices` (n,)."""
        samples = []
        for image, image_indices in zip(images.images, indices, strict=True):
            if image.is_cpu:
                _check_finite(image)
            pixels, rows = self._convert_pixels(image[None]), torch.from_numpy(image_indices)
            if image.is_cpu and self.count(*image.shape[1:]) <= MAX_DENSE_SAMPLE_COUNT:
                samples.append(self._compute_all(pixels)[0].index_select(0, rows))
            else:
                samples.append(self._compute_sample(pixels, rows)[0])
        return samples

    @abstractmethod
    def _compute_level(self, grid: G, level: Tensor) -> Tensor:
        """Return all descriptors (B, n, D) of `level` (B, C, H, W), with traceable operations."""

    @abstractmethod
    def _compute_level_blocks(self, grid: G, level: Tensor, length: int) -> Iterator[Tensor]:
        """Yield all descriptors of `level`, in contiguous blocks (B, at most `length`, D)."""

    @abstractmethod
    def _sample_level(self, grid: G, level: Tensor, indices: Tensor) -> Tensor:
        """Return the descriptors (B, m, D) of `level` at its row-major `indices` (m,)."""

    def _validate_and_convert(self, images: Tensor) -> Tensor:
        check_pixels(images, "images", "(B, 1 or 3, H, W)", 4)
        _check_finite(images)
        return self._convert_pixels(images)

    def _convert_pixels(self, images: Tensor) -> Tensor:
        if self.rgb:
            return scale_pixels(images).expand(-1, 3, -1, -1)
        return convert_to_gray(images)[:, None]

    def _group_by_size(self, batch: ImageBatch) -> Iterator[tuple[Sequence[int], Tensor]]:
        """Yield the indices and the stacked pixels of images of one shape and dtype."""
        images = batch.images
        if torch.compiler.is_compiling():  # symbolic sizes are not hashable
            if batch.stacked is not None:
                yield range(len(images)), batch.stacked
            else:
                yield from [([index], image[None]) for index, image in enumerate(images)]
            return
        groups = defaultdict(list)
        for index, image in enumerate(images):
            groups[image.shape, image.dtype].append(index)
        max_pixels = compute_block_length(batch.device, LEVEL_PIXEL_BYTES)
        for (shape, _), indices in groups.items():
            levels = self.plan_levels(*shape[1:])
            length = max(1, max_pixels // max(height * width for _, (height, width) in levels))
            for start in range(0, len(indices), length):
                group = indices[start : start + length]
                yield group, _stack_images([images[index] for index in group])

    def _compute_all(self, pixels: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return torch.cat(list(self._compute_blocks(pixels)), 1)
        count, start = self.count(*pixels.shape[2:]), 0
        for block in self._compute_blocks(pixels):
            if block.shape[1] == count:
                return block
            if not start:
                descriptors = pixels.new_empty(len(pixels), count, self.size)
            descriptors[:, start : start + block.shape[1]] = block
            start += block.shape[1]
        return descriptors

    def _compute_blocks(self, pixels: Tensor) -> Iterator[Tensor]:
        # Blocks would be unrolled into a traced graph, and fix its image size.
        length = None if torch.compiler.is_compiling() else self._compute_block_length(pixels)
        for grid, level in self._build_levels(pixels):
            if length is None:
                yield self._compute_level(grid, level)
            else:
                yield from self._compute_level_blocks(grid, level, length)

    def _compute_block_length(self, pixels: Tensor) -> int:
        unit_bytes = BLOCK_COPIES * BLOCK_UNIT * self.size * pixels.element_size()
        cpu_units = max(CPU_BLOCK_UNITS, CPU_BLOCK_UNITS * CPU_BLOCK_WIDTH // max(self.size, 32))
        max_units = cpu_units if pixels.is_cpu else MAX_GPU_BLOCK_UNITS
        unit_count = compute_block_length(pixels.device, unit_bytes, max_units)
        if pixels.is_cpu and pixels[:, 0].numel() <= MAX_SMALL_BATCH_PIXELS:
            return BLOCK_UNIT * unit_count  # as for one image, so that sums round identically
        return BLOCK_UNIT * max(1, unit_count // pixels.shape[0])

    def _compute_sample(self, pixels: Tensor, indices: Tensor) -> Tensor:
        sorted_indices, order = indices.sort()
        parts, start = [], 0
        for grid, level in self._build_levels(pixels):
            stop = start + count_level_descriptors(grid, level.shape[2:])
            in_level = sorted_indices[(sorted_indices >= start) & (sorted_indices < stop)] - start
            parts.append(self._sample_level(grid, level, upload(in_level, level.device)))
            start = stop
        descriptors = torch.cat(parts, 1)
        if descriptors.shape[1] < len(indices):
            raise InputError(
                f"positions: expected indices in [0, {start}), got values from"
                f" {int(sorted_indices[0])} to {int(sorted_indices[-1])}."
            )
        return descriptors[:, upload(order.argsort(), descriptors.device)]

    def _build_levels(self, pixels: Tensor) -> Iterator[tuple[G, Tensor]]:
        height, width = pixels.shape[2:]
        for grid, size in self.plan_levels(height, width):
            is_unscaled = size[0] == height and size[1] == width
            yield grid, pixels if is_unscaled else self._resize_level(pixels, size)

    def _resize_level(self, pixels: Tensor, size: Size) -> Tensor:
        return resize_level(pixels, size)

    def _locate_block(
        self, size: Size, start: int, stop: int, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        ranges = []
        for grid, level_size in self.plan_levels(*size):
            count = count_level_descriptors(grid, level_size)
            if start < count and stop > 0:
                ranges.append(LevelRange(grid, level_size, size, max(start, 0), min(stop, count)))
            start, stop = start - count, stop - count
        return locate_descriptors(ranges, device)


def check_positive(**parameters: float | Sequence) -> None:
    """Raise InputError unless each parameter is a positive number or a nonempty list of them."""
    for name, value in parameters.items():
        values = torch.as_tensor(value, dtype=torch.float64, device="cpu")
        if not (values.numel() and (values > 0).all()):
            expected = "at least one value, all positive" if values.ndim else "a positive number"
            raise InputError(f"{name}: expected {expected}, got {value!r}.")


def _check_finite(images: Tensor) -> None:
    if images.dtype == torch.uint8 or torch.compiler.is_compiling():
        return
    if not (is_finite := images.isfinite()).all():
        count = int((~is_finite).sum())
        raise InputError(f"images: expected finite pixels, got {count} NaN or infinite values.")


def _stack_images(images: Sequence[Tensor]) -> Tensor:
    if len(images) == 1:
        return images[0][None]
    if images[0].dtype in (torch.float16, torch.bfloat16):  # autocast's stack rejects one of them
        images = [image.float() for image in images]
    return torch.stack(list(images))
