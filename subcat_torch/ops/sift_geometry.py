"""The positions and weights of dense SIFT's cells under each convention."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

ORIENTATIONS = 8
CELLS = 4  # along each side of a descriptor
SIZE = CELLS * CELLS * ORIENTATIONS
CAP = 0.2  # on the entries of the L2-normalized descriptor

# atan(r)·4/π ≈ r·Σ cᵢr²ⁱ on [0, 1], to float32's precision; highest power first.
ARCTANGENT = (
    -0.005186058,
    0.027942462,
    -0.071380714,
    0.122946488,
    -0.177181210,
    0.253992252,
    -0.424372094,
    1.273238828,
)

Convention = Literal["vlfeat", "kornia"]
Length = TypeVar("Length", int, NDArray[Any])  # a scalar, or an array with one entry per image


@dataclass(frozen=True)
class SiftGeometry:
    """The lattice on which cells are pooled. A descriptor reads 4 × 4 of its cells.

    Attributes:
        bin_size: Pixels between adjacent cells of one descriptor.
        step: Pixels between adjacent descriptors.
        stride: Pixels between adjacent lattice points.
        taps: The separable cell filter, which sums to 1.
        cell_weights: The weight of each of a descriptor's cells, in row-major order.
        repeats_edges: Whether the filter replicates the image's border. Otherwise it pads with 0.
        border_gain: The factor on the central difference at the image's border.
        margin: The zero padding of the pooled map, in pixels.
        orientation_major: Whether entries are ordered by orientation first. Otherwise they are in
            cell-major order: the index is orientation + 8·column + 32·row.
    """

    bin_size: int
    step: int
    stride: int
    taps: tuple[float, ...]
    cell_weights: tuple[float, ...]
    repeats_edges: bool
    border_gain: float
    margin: int
    orientation_major: bool

    @classmethod
    @lru_cache  # equal geometries are one object, which makes cache lookups faster
    def from_convention(cls, convention: Convention, bin_size: int, step: int) -> "SiftGeometry":
        """Return the geometry of VLFeat's `vl_dsift` or of kornia's `DenseSIFTDescriptor`."""
        stride = math.gcd(bin_size, step)
        if convention == "vlfeat":
            offsets = np.arange(1 - bin_size, bin_size)
            centers = bin_size * (np.arange(CELLS) - (CELLS - 1) / 2)
            window = np.exp(-((offsets - centers[:, None]) ** 2) / (2 * (2 * bin_size) ** 2))
            weights = np.outer(window.mean(1), window.mean(1)).astype(np.float32).ravel().tolist()
            taps = _build_triangle_filter(offsets, bin_size)
            return cls(bin_size, step, stride, taps, tuple(weights), True, 2.0, 0, False)
        taps = _build_triangle_filter(np.arange(bin_size) - (bin_size - 1) / 2, bin_size / 2)
        return cls(bin_size, step, stride, taps, (1.0,) * CELLS**2, False, 1.0, 1, True)

    def __hash__(self) -> int:
        return hash((self.bin_size, self.step))  # called for every level of every image

    @property
    def cell_spacing(self) -> int:
        """Lattice points between adjacent cells of one descriptor."""
        return self.bin_size // self.stride

    @property
    def hop(self) -> int:
        """Lattice points between adjacent descriptors."""
        return self.step // self.stride

    @cached_property
    def cell_weight_array(self) -> NDArray[np.float32]:
        """`cell_weights` as the fused kernels take them."""
        return np.array(self.cell_weights, np.float32)

    @property
    def min_side(self) -> int:
        """The smallest image side that gives a descriptor."""
        return max(2, (CELLS - 1) * self.bin_size + 1 - 2 * self.margin - self._extra_length)

    @property
    def first_center(self) -> float:
        """The center of the first descriptor along an axis, where pixel 0 covers [0, 1)."""
        return (CELLS - 1) * self.bin_size / 2 - self.margin + len(self.taps) % 2 / 2

    @property
    def support(self) -> int:
        """The side of the square of gradients that one descriptor pools."""
        return (CELLS - 1) * self.bin_size + len(self.taps)

    @property
    def _extra_length(self) -> int:
        """A filter of even length makes the pooled map one pixel longer than the image."""
        return 1 - len(self.taps) % 2

    def count_descriptors(self, length: Length) -> Length:
        """Return the number of descriptors along an axis of at least `min_side` pixels."""
        span = length + (self._extra_length + 2 * self.margin - 1 - (CELLS - 1) * self.bin_size)
        return span // self.step + 1

    def count_cells(self, length: Length) -> Length:
        """Return the number of lattice points along an axis of at least `min_side` pixels."""
        return (self.count_descriptors(length) - 1) * self.hop + (CELLS - 1) * self.cell_spacing + 1

    def compute_corners(self, height: int, width: int) -> NDArray[np.int64]:
        """Return each descriptor's first cell as a flat lattice index, in row-major order."""
        return self.compute_row_corners(self.count_descriptors(height), width)

    def compute_row_corners(self, row_count: int, width: int) -> NDArray[np.int64]:
        """Return `compute_corners` for the first `row_count` descriptor rows."""
        rows = np.arange(row_count) * (self.hop * self.count_cells(width))
        return (rows[:, None] + np.arange(self.count_descriptors(width)) * self.hop).ravel()

    def build_pooling_table(self, length: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Return the pixel indices and weights (cells, taps) that each cell sums along an axis."""
        centers = np.arange(self.count_cells(length))[:, None] * self.stride - self.margin
        pixels = centers + np.arange(len(self.taps)) - len(self.taps) // 2
        clamped = pixels.clip(0, length - 1)
        mask = (centers >= 0) & (centers < length + self._extra_length)
        mask = mask & ((pixels == clamped) | self.repeats_edges)
        return clamped.astype(np.int32), (mask * np.array(self.taps)).astype(np.float32)


def _build_triangle_filter(offsets: NDArray, half_width: float) -> tuple[float, ...]:
    taps = 1 - np.abs(offsets) / half_width
    return tuple((taps / taps.sum()).tolist())
