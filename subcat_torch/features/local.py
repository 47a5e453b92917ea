"""Local features with their positions, and the interface of the modules that compute them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from subcat_torch.errors import InputError
from subcat_torch.ops.device import upload
from subcat_torch.ops.image_batch import ImageBatch
from subcat_torch.ops.ragged import Integers

# Computes the centers (n, 2) and scales (n,) of a block.
type Locator = Callable[[], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class LocalFeatures:
    """A block of local features, in runs that each belong to one image of a batch.

    Attributes:
        values: Shape (n, D).
        run_lengths: The number of rows in each run. They sum to n.
        run_images: The index in the batch of each run's image, in ascending order.
        image_count: The size of the batch.
        locate: Computes `centers` and `scales`, which most poolings never need.
    """

    values: Tensor
    run_lengths: Sequence[int] | Integers
    run_images: Sequence[int] | Integers
    image_count: int
    locate: Locator | None = None

    @classmethod
    def from_dense(
        cls,
        block: Tensor,
        run_images: Sequence[int] | None = None,
        image_count: int | None = None,
        locate: Locator | None = None,
    ) -> "LocalFeatures":
        """Wrap the features of images of one size.

        Args:
            block: Shape (B, n, D).
            run_images: The index in the batch of each of the B images. The default is 0 to B - 1.
            image_count: The size of the batch. The default is B.
            locate: Computes the centers (n, 2) and scales (n,) that the images have in common.
        """
        run_count, length, _ = block.shape

        def locate_all_runs() -> tuple[Tensor, Tensor]:
            assert locate is not None
            centers, scales = locate()
            return centers.repeat(run_count, 1), scales.repeat(run_count)

        return cls(
            block.flatten(0, 1),
            [length] * run_count,
            range(run_count) if run_images is None else run_images,
            run_count if image_count is None else image_count,
            None if locate is None else locate_all_runs,
        )

    @cached_property
    def _locations(self) -> tuple[Tensor, Tensor]:
        if self.locate is None:
            raise ValueError("These features have no positions: expected locate, got None.")
        return self.locate()

    @property
    def centers(self) -> Tensor:
        """(n, 2): x and y in the input image, whose first pixel covers [0, 1) x [0, 1)."""
        return self._locations[0]

    @property
    def scales(self) -> Tensor:
        """(n,): the side of each feature's support, in pixels of the input image."""
        return self._locations[1]

    @property
    def image_indices(self) -> Tensor:
        """(n,): the index in the batch of each feature's image."""
        return upload(np.repeat(self.run_images, self.run_lengths), self.values.device)


class LocalModel(nn.Module):
    """Maps images to local features: a descriptor or a backbone."""

    size: int  # D
    is_thread_safe = True  # whether several threads may call it at once

    def count(self, height: int, width: int) -> int:
        """Return the number of features of an image of this size."""
        raise NotImplementedError

    def forward_features(
        self, images: ImageBatch, pooling_bytes: int | None = None
    ) -> Iterator[LocalFeatures]:
        """Yield all features of `images`, in blocks of bounded memory.

        Args:
            images: B images.
            pooling_bytes: If set, the consumer takes float16 values in runs of unequal lengths,
                and needs this much memory for each chunk of a run.
        """
        raise NotImplementedError

    def sample(self, images: ImageBatch, indices: Sequence[Integers]) -> list[Tensor]:
        """Return some features of each image.

        Args:
            images: B images.
            indices: For each image, n indices in [0, `count(height, width)`).

        Returns:
            For each image, the features (n, D) at its indices.
        """
        runs: list[list[Tensor]] = [[] for _ in indices]
        for block in self.forward_features(images):
            parts = block.values.split([int(length) for length in block.run_lengths])
            for image_index, values in zip(block.run_images, parts, strict=True):
                runs[image_index].append(values)
        pairs = zip(runs, indices, strict=True)
        return [torch.cat(parts)[upload(rows, images.device)] for parts, rows in pairs]


def flatten_feature_map(output: Any) -> Tensor:
    """Convert a network's output (B, D), (B, n, D) or (B, D, h, w) to tokens (B, n, D)."""
    if not isinstance(output, Tensor) or output.ndim not in (2, 3, 4):
        actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"Expected the module to return (B, D), (B, n, D) or (B, D, h, w), got {actual}."
        )
    if output.ndim == 4:
        return output.flatten(2).mT
    return output[:, None] if output.ndim == 2 else output
