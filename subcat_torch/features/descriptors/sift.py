"""Multi-scale dense SIFT."""

import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.errors import InputError
from subcat_torch.features.descriptors.base import LocalDescriptor, check_positive
from subcat_torch.features.descriptors.pyramid import LUMA, Size
from subcat_torch.features.local import LocalFeatures
from subcat_torch.ops.dispatch import get_fused_kernels, uses_triton
from subcat_torch.ops.image_batch import ImageBatch
from subcat_torch.ops.ragged import Integers
from subcat_torch.ops.sift import compute_corners, pool_cells, read_descriptors, reorder_entries
from subcat_torch.ops.sift_geometry import SIZE, Convention, SiftGeometry

if TYPE_CHECKING:
    from subcat_torch.features.descriptors.sift_batch import SiftBatch

BYTE_LUMA = tuple(np.float32(weight / 255) for weight in LUMA)
MAX_SMALL_PIXELS = 2**16  # the cells of a smaller image fit the CPU cache without bands
BIN_SIZE_IN_DEVIATIONS = 6  # vl_phow's magnification


class DenseSIFT(LocalDescriptor[SiftGeometry]):
    """SIFT descriptors of 128 entries on a regular grid, at several scales.

    Maps images (B, 1 or 3, H, W), of uint8 or of floats in [0, 1], to descriptors (B, n, 128), and
    a list of images of any sizes to a list of descriptors (nᵢ, 128). See `LocalDescriptor`.

    Args:
        bin_size: The side of each of a descriptor's 4 × 4 spatial bins, in pixels.
        step: Pixels between adjacent descriptors.
        scales: The scale factor of each level.
        convention: "vlfeat" matches `vl_dsift` in its fast mode, and "kornia" matches
            `kornia.feature.DenseSIFTDescriptor`.
        root: Whether to compute RootSIFT: the square root of the L1-normalized descriptor.
        contrast_floor: A descriptor whose mean gradients have at most this norm is zeros. The
            default is between rounding noise and one 8-bit step.
        fused: Whether float32 without gradients runs on the Numba or Triton kernels.
        scaling: "image" resizes the image by each scale factor. "bins" divides `bin_size` by it
            and smooths the image to match, as VLFeat's `vl_phow` does.

    Example:
        >>> DenseSIFT(bin_size=4, step=4)(torch.rand(2, 3, 64, 64)).shape
        torch.Size([2, 169, 128])
    """

    has_fused_kernels = True

    def __init__(
        self,
        bin_size: int = 6,
        step: int = 2,
        scales: Sequence[float] = (1.0,),
        convention: Convention = "vlfeat",
        root: bool = False,
        contrast_floor: float = 1e-5,
        fused: bool = True,
        scaling: Literal["image", "bins"] = "image",
    ):
        if convention not in get_args(Convention):
            raise InputError(f"convention: expected 'vlfeat' or 'kornia', got {convention!r}.")
        if scaling not in ("image", "bins"):
            raise InputError(f"scaling: expected 'image' or 'bins', got {scaling!r}.")
        check_positive(bin_size=bin_size, step=step, scales=scales, contrast_floor=contrast_floor)
        if scaling == "image":
            levels = [(bin_size, float(scale)) for scale in scales]
        else:
            levels = [(max(1, round(bin_size / scale)), 1.0) for scale in scales]
        super().__init__(
            SIZE,
            [(SiftGeometry.from_convention(convention, n, step), factor) for n, factor in levels],
        )
        self.root = root
        self.contrast_floor = contrast_floor
        self.fused = fused
        # The smoothing filter for each bin size, if any.
        self._smoothing_taps = {n: _build_gaussian_taps(n) for n, _ in levels if scaling == "bins"}

    def forward_features(
        self, images: ImageBatch, pooling_bytes: int | None = None
    ) -> Iterator[LocalFeatures]:
        """Yield all descriptors. With `pooling_bytes`, Triton batches all sizes, in float16."""
        if pooling_bytes and (batch := self._create_triton_batch(images)):
            return batch.compute_blocks(pooling_bytes)
        return super().forward_features(images)

    def sample(self, images: ImageBatch, indices: Sequence[Integers]) -> list[Tensor]:
        """Return each image's descriptors at its `indices`. Triton rounds them to float16."""
        if batch := self._create_triton_batch(images):
            return batch.sample_descriptors(indices)
        return super().sample(images, indices)

    def _create_triton_batch(self, images: ImageBatch) -> "SiftBatch | None":
        if not (self.fused and uses_triton(images.device)):
            return None
        if any(image.requires_grad or image.dtype == torch.float64 for image in images.images):
            return None
        from subcat_torch.features.descriptors.sift_batch import SiftBatch  # imports Triton

        plans = [self.plan_levels(*size) for size in images.sizes]
        return SiftBatch(images, plans, self._smoothing_taps, self.contrast_floor, self.root)

    def _get_numba_kernels(
        self, routine: str, pixels: Tensor, dtype: torch.dtype = torch.float32
    ) -> ModuleType | None:
        if self.fused and pixels.is_cpu and not uses_triton(pixels.device):
            return get_fused_kernels(routine, pixels, dtype)
        return None

    def _convert_pixels(self, images: Tensor) -> Tensor:
        is_rgb_bytes = images.dtype == torch.uint8 and images.shape[1] == 3
        if is_rgb_bytes and (kernels := self._get_numba_kernels("resize", images, torch.uint8)):
            interleaved = images.numpy().transpose(0, 2, 3, 1).ravel()  # a view, after a decoder
            gray = kernels.convert_bytes_to_gray(interleaved, BYTE_LUMA)
            return torch.from_numpy(gray.reshape(len(images), 1, *images.shape[2:]))
        return super()._convert_pixels(images)

    def _resize_level(self, pixels: Tensor, size: Size) -> Tensor:
        if kernels := self._get_numba_kernels("resize", pixels):
            return torch.from_numpy(kernels.resize_images(_as_gray_array(pixels), size)[:, None])
        return super()._resize_level(pixels, size)

    def _compute_blocks(self, pixels: Tensor) -> Iterator[Tensor]:
        if not (kernels := self._get_numba_kernels("sift", pixels)):
            return super()._compute_blocks(pixels)
        from subcat_torch.ops.cpu.resize import resize_images  # imports Numba

        # The levels stay in NumPy: on small ones, torch's call overhead exceeds the kernels' time.
        gray = _as_gray_array(pixels)
        plan, count = self.plan_levels(*gray.shape[1:]), self.count(*gray.shape[1:])

        def build_levels() -> Iterator[tuple[SiftGeometry, NDArray]]:
            for geometry, size in plan:
                level = resize_images(gray, size)
                if taps := self._smoothing_taps.get(geometry.bin_size):
                    level = _smooth_images(torch.from_numpy(level), taps).numpy()
                yield geometry, level

        length, options = self._compute_block_length(pixels), (self.contrast_floor, self.root)
        if count <= length and gray[0].size <= MAX_SMALL_PIXELS and not self._smoothing_taps:
            sizes = tuple(size for _, size in plan)
            blocks = [kernels.compute_pyramids(gray, plan[0][0], sizes, *options)]
        else:
            blocks = kernels.compute_blocks(build_levels(), count, length, *options)
        return (reorder_entries(block, plan[0][0]) for block in blocks)

    def _compute_level(self, grid: SiftGeometry, level: Tensor) -> Tensor:
        return self._read_descriptors(grid, *self._pool_level(grid, level))

    def _compute_level_blocks(
        self, grid: SiftGeometry, level: Tensor, length: int
    ) -> Iterator[Tensor]:
        cells, corners = self._pool_level(grid, level)
        return (self._read_descriptors(grid, cells, block) for block in corners.split(length))

    def _sample_level(self, grid: SiftGeometry, level: Tensor, indices: Tensor) -> Tensor:
        cells, corners = self._pool_level(grid, level)
        return self._read_descriptors(grid, cells, corners[indices])

    def _pool_level(self, geometry: SiftGeometry, level: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cells, and the flat index of each descriptor's first cell."""
        gray = level[:, 0]
        if taps := self._smoothing_taps.get(geometry.bin_size):
            gray = _smooth_images(gray, taps)
        return pool_cells(gray, geometry, self.fused), compute_corners(gray, geometry)

    def _read_descriptors(self, geometry: SiftGeometry, cells: Tensor, corners: Tensor) -> Tensor:
        return read_descriptors(
            cells, corners, geometry, self.contrast_floor, self.root, self.fused
        )


def _build_gaussian_taps(bin_size: int) -> list[float]:
    """Return the smoothing filter for `bin_size`, truncated at 4 deviations as in VLFeat."""
    deviation = bin_size / BIN_SIZE_IN_DEVIATIONS
    radius = math.ceil(4 * deviation)
    taps = [math.exp(-((offset / deviation) ** 2) / 2) for offset in range(-radius, radius + 1)]
    return [tap / sum(taps) for tap in taps]


def _as_gray_array(pixels: Tensor) -> NDArray:
    return pixels.contiguous().numpy()[:, 0]


def _smooth_images(gray: Tensor, taps: Sequence[float]) -> Tensor:
    """Apply the separable filter `taps` to images (B, H, W), replicating the border values."""
    # Shifted sums, because a GPU's convolution would round to TF32.
    level = F.pad(gray[:, None], (len(taps) // 2,) * 4, mode="replicate")[:, 0]
    for axis in (1, 2):
        shifts = [level.narrow(axis, start, gray.shape[axis]) for start in range(len(taps))]
        level = torch.zeros_like(shifts[0], memory_format=torch.contiguous_format)
        for tap, shifted in zip(taps, shifts, strict=True):
            level.add_(shifted, alpha=tap)
    return level
