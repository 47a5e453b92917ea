"""Histograms of local binary patterns over square cells."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from subcat_torch.features.descriptors.base import check_positive
from subcat_torch.features.descriptors.windows import WindowDescriptor, Windows
from subcat_torch.ops.device import upload

# A point at most this far below its center is a tie: above rounding noise, below a 16-bit step.
TIE_TOLERANCE = 1e-6
CPU_STRIP_FACTOR = 2  # on the height of other descriptors' strips
UNIFORM_POINT_COUNT = 8
UNIFORM_BIN_COUNT = UNIFORM_POINT_COUNT * (UNIFORM_POINT_COUNT - 1) + 3

# For each point of a circle, the weight, row offset and column offset of each pixel that it reads.
type CircleTaps = list[list[tuple[float, int, int]]]


class PatternHistograms(WindowDescriptor):
    """The fraction of a cell's pixels in each bin. No gradient flows to the images.

    Args:
        size: The number of bins.
        margin: The pixels around a cell that its patterns read.
        cell: The side of a cell, in pixels.
        step: Pixels between adjacent cells.
        scales: The factor on the image's size for each level.
    """

    def __init__(self, size: int, margin: int, cell: int, step: int, scales: Sequence[float]):
        check_positive(cell=cell)
        super().__init__(size, Windows(cell + 2 * margin, step), scales)
        self.margin = margin
        self.cell = cell

    @abstractmethod
    def _compute_bins(self, gray: Tensor) -> Iterator[Tensor]:
        """Yield, for each circle, the bin index of every pixel inside the margin."""

    def _count_strip_rows(self, level: Tensor) -> int:
        # Each comparison is a separate call, whose overhead would dominate a short strip.
        return super()._count_strip_rows(level) * (CPU_STRIP_FACTOR if level.is_cpu else 1)

    def _describe_strip(self, strip: Tensor) -> Tensor:
        windows, batch_size = self.windows, strip.shape[0]
        height, width = (windows.compute_span(windows.count_windows(n)) for n in strip.shape[2:])
        gray = strip.detach()[:, 0, :height, :width]
        # Count in the largest squares that tile every cell, then sum those.
        step = windows.step if max(height, width) > windows.support else self.cell
        unit = math.gcd(self.cell, step)
        rows, columns = ((length - 2 * self.margin) // unit for length in (height, width))
        # uint8 needs a quarter of the memory traffic, but a GPU has no atomic addition for it.
        dtype = torch.uint8 if gray.is_cpu and self.cell**2 < 256 else gray.dtype
        counts = gray.new_zeros(batch_size, rows, columns * self.size, dtype=dtype)
        offsets = torch.arange(columns * unit, device=gray.device) // unit * self.size
        for bins in self._compute_bins(gray):
            indices = bins.add_(offsets).reshape(batch_size, rows, -1)
            counts.scatter_add_(2, indices, counts.new_ones(()).expand(indices.shape))
        counts = counts.view(batch_size, rows, columns, self.size)
        for axis in (1, 2):
            counts = _sum_windows(counts, axis, self.cell // unit, step // unit)
        return counts.to(gray.dtype).div_(self.cell**2)

    def _compute_bits(self, gray: Tensor, circle: CircleTaps) -> Iterator[Tensor]:
        """Yield, for each point of `circle`, 1 where it is at least its center and 0 elsewhere."""
        height, width = (length - 2 * self.margin for length in gray.shape[1:])
        rows: dict[int, Tensor] = {}
        views: dict[tuple[int, int], Tensor] = {}

        def get_shifted(row: int, column: int) -> Tensor:
            if (row, column) not in views:
                if row not in rows:
                    rows[row] = gray.narrow(1, self.margin + row, height)
                views[row, column] = rows[row].narrow(2, self.margin + column, width)
            return views[row, column]

        threshold = get_shifted(0, 0) - TIE_TOLERANCE
        for (weight, row, column), *other_taps in circle:
            value = get_shifted(row, column) * weight
            for weight, row, column in other_taps:
                value.add_(get_shifted(row, column), alpha=weight)
            yield value.ge_(threshold)


class InvariantLBP(PatternHistograms):
    """Histograms of rotation-invariant uniform local binary patterns (riu2).

    A circle of P points has P + 2 bins. A pattern's bin is its number of ones if they are
    consecutive, and otherwise P + 1. See `LocalDescriptor` for inputs and outputs.

    Args:
        circles: The number of points and the radius of each circle.
        cell: The side of the square of pixels that a histogram counts.
        step: Pixels between adjacent cells.
        scales: The factor on the image's size for each level.
    """

    def __init__(
        self,
        circles: Sequence[tuple[int, float]] = ((8, 1), (16, 2), (24, 3)),
        cell: int = 8,
        step: int = 8,
        scales: Sequence[float] = (1.0,),
    ):
        check_positive(circles=circles)
        margin = math.ceil(max(radius for _, radius in circles))
        size = sum(point_count + 2 for point_count, _ in circles)
        super().__init__(size, margin, cell, step, scales)
        self._circle_taps = [_build_circle_taps(*circle) for circle in circles]

    def _compute_bins(self, gray: Tensor) -> Iterator[Tensor]:
        offset = 0
        for circle in self._circle_taps:
            bits = self._compute_bits(gray, circle)
            first = previous = next(bits)
            one_counts, pair_counts = first.clone(), torch.zeros_like(first)
            for bit in bits:
                one_counts += bit
                pair_counts.addcmul_(previous, bit)
                previous = bit
            # The number of runs is the number of ones minus the number of adjacent pairs of ones.
            is_nonuniform = (one_counts - pair_counts.addcmul_(previous, first)).gt_(1)
            yield torch.maximum(one_counts, is_nonuniform.mul_(len(circle) + 1)).add_(offset).long()
            offset += len(circle) + 2


class UniformLBP(PatternHistograms):
    """Histograms of the 58 uniform patterns (u2) of 8 points at radius 1, and a bin for the rest.

    See `LocalDescriptor` for inputs and outputs.

    Args:
        cell: The side of the square of pixels that a histogram counts.
        step: Pixels between adjacent cells.
        scales: The factor on the image's size for each level.
    """

    bin_table: Tensor

    def __init__(self, cell: int = 8, step: int = 2, scales: Sequence[float] = (1.0,)):
        super().__init__(UNIFORM_BIN_COUNT, 1, cell, step, scales)
        self._circle_taps = _build_circle_taps(UNIFORM_POINT_COUNT, 1)
        self.register_buffer("bin_table", _build_uniform_bin_table(), persistent=False)

    def _compute_bins(self, gray: Tensor) -> Iterator[Tensor]:
        bits = self._compute_bits(gray, self._circle_taps)
        codes = next(bits)
        for index, bit in enumerate(bits, 1):
            codes.add_(bit, alpha=2**index)
        bin_table = upload(self.bin_table, gray.device)
        yield bin_table.index_select(0, codes.int().flatten()).view_as(codes)


def _sum_windows(counts: Tensor, axis: int, length: int, step: int) -> Tensor:
    """Return the sums over windows of `length` entries, `step` apart, along `axis`."""
    dilation = 1
    while step == 1 and length % 2 == 0:  # overlapping windows reuse the sums of their halves
        pair_count = counts.shape[axis] - dilation
        counts = counts.narrow(axis, 0, pair_count) + counts.narrow(axis, dilation, pair_count)
        dilation, length = 2 * dilation, length // 2
    windows = counts.unfold(axis, (length - 1) * dilation + 1, step)[..., ::dilation]
    first, *terms = windows.unbind(4)
    sums = first + terms.pop() if terms else first
    for term in terms:
        sums += term
    return sums


def _build_circle_taps(point_count: int, radius: float) -> CircleTaps:
    """Return the bilinear taps of a circle's points, counterclockwise from the right."""
    return [
        [
            (row_weight * column_weight, row, column)
            for row, row_weight in _build_linear_taps(-radius * math.sin(angle))
            for column, column_weight in _build_linear_taps(radius * math.cos(angle))
        ]
        for angle in (2 * math.pi * point / point_count for point in range(point_count))
    ]


def _build_linear_taps(offset: float) -> list[tuple[int, float]]:
    """Return the pixel offsets and nonzero weights of linear interpolation at `offset`."""
    pixel, fraction = divmod(round(offset, 9), 1)  # sin(π) must be 0
    taps = (int(pixel), 1 - fraction), (int(pixel) + 1, fraction)
    return [tap for tap in taps if tap[1]]


def _build_uniform_bin_table() -> Tensor:
    """Return each code's bin in scikit-image's order: by run length, then by rotation."""
    point_count = UNIFORM_POINT_COUNT
    run_codes = [
        sum(2 ** ((index - rotation) % point_count) for index in range(length))
        for length in range(1, point_count)
        for rotation in range(point_count)
    ]
    bins = {code: index for index, code in enumerate([0, *run_codes, 2**point_count - 1])}
    return torch.tensor([bins.get(code, len(bins)) for code in range(2**point_count)])
