"""Arrays of unequal sizes, concatenated on a device, with their sizes on the host."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The number of points that a GPU sums in float32, counted from the start of their run. The chunks
# are then summed in float64, so a run's sums do not depend on the other runs of its batch.
CHUNK_LENGTHS = {torch.float32: 1024, torch.float16: 4096}

Integers = NDArray[np.int64]


class PackedImages(NamedTuple):
    """Images of unequal sizes in one tensor.

    Attributes:
        values: Shape (pixel count, channels). Each image is in row-major order.
        starts: The index in `values` of each image's first pixel.
        heights: Each image's height.
        widths: Each image's width.
    """

    values: Tensor
    starts: Integers
    heights: Integers
    widths: Integers

    @classmethod
    def from_sizes(cls, values: Tensor, heights: Integers, widths: Integers) -> Self:
        """Wrap images that are concatenated in `values` without gaps."""
        return cls(values, compute_offsets(heights * widths)[:-1], heights, widths)

    def select(self, indices: Integers) -> "PackedImages":
        """Return the images at `indices`, which may repeat, without copying them."""
        return PackedImages(
            self.values, self.starts[indices], self.heights[indices], self.widths[indices]
        )


def compute_offsets(lengths: Integers) -> Integers:
    """Return the start of each of n concatenated runs, then the total length: shape (n + 1,)."""
    return np.concatenate([[0], lengths]).cumsum(dtype=np.int64)


def split_into_chunks(lengths: Integers, chunk_length: int) -> tuple[Integers, Integers]:
    """Split concatenated runs into chunks, none of which spans two runs.

    Args:
        lengths: The length of each run.
        chunk_length: The length of every chunk but the last of a run.

    Returns:
        The run index of each of the m chunks (m,), and the chunks' offsets (m + 1,).
    """
    counts, offsets = -(-lengths // chunk_length), compute_offsets(lengths)
    runs = np.repeat(np.arange(len(lengths)), counts)
    starts = offsets[runs] + chunk_length * (np.arange(len(runs)) - compute_offsets(counts)[runs])
    return runs, np.append(starts, offsets[-1])


def split_by_budget(costs: Integers, budget: int) -> Iterator[slice]:
    """Yield slices of `costs` that sum to at most `budget`, or hold one item that exceeds it."""
    offsets, start = compute_offsets(costs), 0
    while start < len(costs):
        stop = max(start + 1, int(offsets.searchsorted(offsets[start] + budget, "right")) - 1)
        yield slice(start, stop)
        start = stop
