"""Descriptors that each depend on one square window, and their contrast normalization."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from subcat_torch.features.descriptors.base import LocalDescriptor, check_positive

# Elements per image in a strip. They ignore the batch size, so that rounding does too.
CPU_STRIP_ELEMENTS = 2**18
GPU_STRIP_ELEMENTS = 2**23

MAX_FLAT_DEVIATION = 1e-5  # between rounding noise and one 8-bit step
WEBER_CONSTANT = 0.03
MIN_WEBER_NORM = 1e-12


class Windows(NamedTuple):
    """Squares of side `support`, `step` pixels apart, from the top left corner of a level.

    They lie inside the level once it is extended by `padding` pixels on each side.
    """

    support: int
    step: int
    padding: int = 0

    @property
    def min_side(self) -> int:
        """The smallest level side that holds a window."""
        return self.support - 2 * self.padding

    @property
    def first_center(self) -> float:
        """The center of the first window along an axis, where pixel 0 covers [0, 1)."""
        return self.support / 2 - self.padding

    def count_descriptors(self, length: int) -> int:
        """Return the number of windows along an axis of `length` pixels before padding."""
        return (length - self.min_side) // self.step + 1

    def count_windows(self, padded_length: int) -> int:
        """Return the number of windows along an axis that includes the padding."""
        return (padded_length - self.support) // self.step + 1

    def compute_span(self, count: int) -> int:
        """Return the number of pixels that `count` consecutive windows cover."""
        return (count - 1) * self.step + self.support

    def unfold_images(self, images: Tensor) -> Tensor:
        """View padded images (B, C, H, W) as (B, C, rows, columns, support, support)."""
        return images.unfold(2, self.support, self.step).unfold(3, self.support, self.step)


class WindowDescriptor(LocalDescriptor[Windows]):
    """A descriptor that is a function of one square window, computed in horizontal strips.

    A subclass implements `_describe_strip`, and optionally `_prepare_level`.

    Args:
        size: The number of entries D of a descriptor.
        windows: The grid of windows.
        scales: The factor on the image's size for each level.
        rgb: Whether levels have 3 color channels. Otherwise they have 1 gray channel.
    """

    def __init__(self, size: int, windows: Windows, scales: Sequence[float], rgb: bool = False):
        check_positive(step=windows.step, scales=scales)
        super().__init__(size, [(windows, float(scale)) for scale in scales], rgb)
        self.windows = windows

    @abstractmethod
    def _describe_strip(self, strip: Tensor) -> Tensor:
        """Map pixels (B, C, H, W) to the descriptor of each window (B, rows, columns, D)."""

    def _prepare_level(self, level: Tensor) -> Tensor:
        """Apply the steps that need the entire level: normalization, and `windows.padding`."""
        return level

    def _create_strip_function(self) -> Callable[[Tensor], Tensor]:
        """Return `_describe_strip`, bound to any constants that the strips of a level reuse."""
        return self._describe_strip

    def _count_strip_rows(self, level: Tensor) -> int:
        """Return the number of descriptor rows to compute at once."""
        width = level.shape[3]
        row_elements = self.windows.count_windows(width) * self.size + self.windows.step * width
        return max(1, _get_strip_elements(level) // row_elements)

    def _compute_level(self, grid: Windows, level: Tensor) -> Tensor:
        return self._describe_strip(self._prepare_level(level)).flatten(1, 2)

    def _compute_level_blocks(self, grid: Windows, level: Tensor, length: int) -> Iterator[Tensor]:
        level = self._prepare_level(level)
        row_count = self._count_strip_rows(level)
        tops = range(0, level.shape[2] - grid.support + 1, row_count * grid.step)
        strips = (level[:, :, top : top + grid.compute_span(row_count)] for top in tops)
        describe = self._create_strip_function()
        return _regroup_blocks((describe(strip).flatten(1, 2) for strip in strips), length)

    def _sample_level(self, grid: Windows, level: Tensor, indices: Tensor) -> Tensor:
        if not len(indices):
            return level.new_empty(len(level), 0, self.size)
        windows = grid.unfold_images(self._prepare_level(level)).movedim(1, 3)
        describe, column_count, parts = self._create_strip_function(), windows.shape[2], []
        for chunk in indices.split(max(1, _get_strip_elements(level) // grid.support**2)):
            selected = windows[:, chunk // column_count, chunk % column_count].flatten(0, 1)
            parts.append(describe(selected).reshape(len(level), -1, self.size))
        return torch.cat(parts, 1)


def standardize_images(images: Tensor) -> Tensor:
    """Scale each image (B, C, H, W) to zero mean and unit variance. A flat one becomes zeros."""
    centered = images - images.mean((1, 2, 3), keepdim=True)
    variance = centered.square().mean((1, 2, 3), keepdim=True)
    return centered * variance.masked_fill(variance <= MAX_FLAT_DEVIATION**2, torch.inf).rsqrt()


def compute_weber_gain(norms: Tensor) -> Tensor:
    """Return log(1 + L / 0.03) / L, Varma and Zisserman's factor on a descriptor of norm L."""
    norms = norms.clamp(min=MIN_WEBER_NORM)
    return (norms / WEBER_CONSTANT).add_(1).log() / norms  # log1p is several times slower


def _get_strip_elements(level: Tensor) -> int:
    return CPU_STRIP_ELEMENTS if level.is_cpu else GPU_STRIP_ELEMENTS


def _regroup_blocks(parts: Iterable[Tensor], length: int) -> Iterator[Tensor]:
    """Yield the descriptors of `parts` in contiguous blocks of `length`, then the remainder."""
    pending: list[Tensor] = []
    capacity = length
    for part in parts:
        while part.shape[1] >= capacity:
            head, part = part[:, :capacity], part[:, capacity:]
            yield torch.cat([*pending, head], 1) if pending else head.contiguous()
            pending, capacity = [], length
        if part.shape[1]:
            pending.append(part)
            capacity -= part.shape[1]
    if pending:
        yield torch.cat(pending, 1) if len(pending) > 1 else pending[0].contiguous()
