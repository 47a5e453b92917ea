"""The interface of poolings, which reduce any number of local features to one vector."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from subcat_torch.errors import InputError
from subcat_torch.features.local import LocalFeatures
from subcat_torch.features.module_state import FittedModule, disable_autocast
from subcat_torch.ops.kmeans import sum_by_index

MIN_MAGNITUDE = 1e-30


class Pooling(FittedModule):
    """Maps sets of descriptors to unit vectors, through statistics that merge over blocks.

    A subclass implements `_accumulate_sets`, `_accumulate_segments` and `finalize`. Its statistics
    of an empty set must be the identity of `merge`.
    """

    @property
    def descriptor_size(self) -> int | None:
        """F, the required number of entries per descriptor; None if any is accepted."""
        return None

    @property
    def chunk_bytes(self) -> int | None:
        """The memory per chunk of a run, if `accumulate` takes float16 on Triton's kernels."""
        return None

    def forward(self, descriptors: Tensor | Sequence[Tensor]) -> Tensor:
        """Pool each set of descriptors.

        Args:
            descriptors: Sets of equal size, of shape (..., n, F), or B tensors (n_i, F).

        Returns:
            Unit vectors of shape (..., size) or (B, size).

        Raises:
            InputError: If a set is empty, has the wrong shape, or is not finite. Values are not
                checked under `torch.compile` and `torch.export`.
        """
        if not torch.compiler.is_compiling():
            self._cache.verify()  # the check for finite values synchronizes anyway
        if isinstance(descriptors, (list, tuple)):
            check_point_sets(descriptors, self.descriptor_size)
            features = as_local_features(descriptors)
            _check_finite(features.values)
            return self.finalize(self.accumulate(features))
        check_points(descriptors, self.descriptor_size, batched=True)
        assert isinstance(descriptors, Tensor)
        sets = descriptors.reshape(-1, *descriptors.shape[-2:])
        with disable_autocast(sets.device):
            vectors = self.finalize(self._accumulate_sets(sets))
        return vectors.reshape(*descriptors.shape[:-2], -1)

    def accumulate(
        self,
        features: LocalFeatures,
        segment_ids: Tensor | None = None,
        segment_count: int | None = None,
    ) -> Tensor:
        """Compute the statistics of one block of features, without waiting for a GPU.

        Args:
            features: n features. If `chunk_bytes` is set, float16 values must have a norm of at
                most 1.
            segment_ids: Each feature's segment, such as a grid cell, as int64 of shape (n,), in any
                order. None makes each image of the batch a segment.
            segment_count: The number of segments; required with `segment_ids`.

        Returns:
            Statistics of shape (segments, ...), for `merge` and `finalize`.
        """
        values = features.values
        if values.ndim != 2 or self.descriptor_size not in (None, values.shape[1]):
            raise InputError(
                f"Expected features of shape (n, {self.descriptor_size or 'D'}),"
                f" got {tuple(values.shape)}."
            )
        with disable_autocast(values.device):
            if segment_ids is None:
                return self._accumulate_runs(features)
            if segment_count is None:
                raise InputError("segment_count is required with segment_ids, got None.")
            _check_segment_ids(segment_ids, segment_count, values)
            return self._accumulate_segments(values, segment_ids, segment_count)

    def merge(self, total: Tensor, statistics: Tensor) -> Tensor:
        """Combine the statistics of two blocks. `total` may be modified in place."""
        return total.add_(statistics)

    def finalize(self, statistics: Tensor) -> Tensor:
        """Convert statistics to unit vectors (segments, size). An empty segment gives zeros."""
        raise NotImplementedError

    def _accumulate_sets(self, sets: Tensor) -> Tensor:
        """Return the statistics (B, ...) of sets (B, n, F), where n may be 0."""
        raise NotImplementedError

    def _accumulate_segments(
        self, values: Tensor, segment_ids: Tensor, segment_count: int
    ) -> Tensor:
        """Return the statistics (segment_count, ...) of values (n, F)."""
        raise NotImplementedError

    def _accumulate_runs(self, features: LocalFeatures) -> Tensor:
        """Batch adjacent images with equal numbers of features."""
        lengths = [0] * features.image_count
        for image_index, length in zip(features.run_images, features.run_lengths, strict=True):
            lengths[image_index] += length
        parts, row, set_count = [], 0, 0
        for index, length in enumerate(lengths):
            set_count += 1
            if index + 1 == len(lengths) or lengths[index + 1] != length:
                values = features.values[row : row + set_count * length]
                parts.append(self._accumulate_sets(values.unflatten(0, (set_count, length))))
                row, set_count = row + set_count * length, 0
        return parts[0] if len(parts) == 1 else torch.cat(parts)


class MeanPooling(Pooling):
    """The mean descriptor, at unit length. For histograms of cells, it is the image's histogram."""

    def finalize(self, statistics: Tensor) -> Tensor:
        """Normalize the sums, and return them as float32."""
        return F.normalize(statistics).float()

    def _accumulate_sets(self, sets: Tensor) -> Tensor:
        return sets.sum(1, dtype=torch.promote_types(sets.dtype, torch.float32)).double()

    def _accumulate_segments(
        self, values: Tensor, segment_ids: Tensor, segment_count: int
    ) -> Tensor:
        return sum_by_index(values.double(), segment_ids, segment_count)


def pool_features(poolings: Sequence[Pooling], *batches: Iterable[LocalFeatures]) -> list[Tensor]:
    """Stream the features of each batch through several poolings, in a single pass.

    Args:
        poolings: For example, one encoder per codebook.
        *batches: For each batch, at least one block of its features. A block may omit images.

    Returns:
        For each pooling, the vectors (B, size) of all batches, which are finalized together.
    """
    statistics = [_accumulate_blocks(poolings, blocks) for blocks in batches]
    return [
        pooling.finalize(torch.cat(parts) if len(parts) > 1 else parts[0])
        for pooling, *parts in zip(poolings, *statistics, strict=True)
    ]


def _accumulate_blocks(
    poolings: Sequence[Pooling], blocks: Iterable[LocalFeatures]
) -> list[Tensor]:
    totals: list[Tensor] = []
    for block in blocks:
        if totals:
            totals = [
                _merge_block(pooling, total, block)
                for pooling, total in zip(poolings, totals, strict=True)
            ]
        else:
            totals = [pooling.accumulate(block) for pooling in poolings]
        del block  # frees it before the next one is computed
    return totals


def _merge_block(pooling: Pooling, total: Tensor, block: LocalFeatures) -> Tensor:
    if not len(block.run_images):
        return total
    start, end = block.run_images[0], block.run_images[-1] + 1
    if (
        end - start == block.image_count
        or not total.is_cpu
        or total.requires_grad
        or torch.compiler.is_compiling()
    ):
        return pooling.merge(total, pooling.accumulate(block))
    # Statistics of the absent images would make the work on a CPU quadratic in the batch size.
    run_images = [index - start for index in block.run_images]
    statistics = pooling.accumulate(replace(block, run_images=run_images, image_count=end - start))
    total[start:end] = pooling.merge(total[start:end].clone(), statistics)
    return total


def as_local_features(sets: Tensor | Sequence[Tensor]) -> LocalFeatures:
    """Wrap sets (B, n, F), or B tensors (n_i, F), as one block without positions."""
    if isinstance(sets, Tensor):
        return LocalFeatures.from_dense(sets)
    lengths = [points.shape[0] for points in sets]
    return LocalFeatures(torch.cat(list(sets)), lengths, range(len(sets)), len(sets))


def signed_sqrt(values: Tensor) -> Tensor:
    """Return sign(x) · √|x| for `values` of shape (B, ...), with a bounded derivative.

    The derivative 1 / (2√|x|) diverges at 0. It is held constant where |x| is below √ε times the
    mean magnitude of its row, with ε the dtype's machine epsilon. The result is exact everywhere.
    """
    magnitudes = values.abs()  # clamped below, since MKL's square root of 0 is slow
    if not values.requires_grad:
        return magnitudes.clamp_(min=MIN_MAGNITUDE).sqrt_().mul_(values.sign())
    roots = values.sign() * magnitudes.clamp(min=MIN_MAGNITUDE).sqrt()
    mean_magnitudes = magnitudes.detach().mean(tuple(range(1, values.ndim)), keepdim=True)
    thresholds = (torch.finfo(values.dtype).eps ** 0.5 * mean_magnitudes).clamp(min=MIN_MAGNITUDE)
    linearized = roots.detach() + (values - values.detach()) * (0.5 * thresholds.rsqrt())
    return torch.where(magnitudes > thresholds, roots, linearized)


def check_points(points: object, size: int | None = None, batched: bool = False) -> None:
    """Raise InputError unless `points` is a finite, non-empty floating-point tensor.

    Args:
        points: The value to check. Its entries are not checked while compiling.
        size: The required length of the last axis, if any.
        batched: Whether the shape may be (..., n, size) rather than (n, size).
    """
    _check_finite(_check_shape(points, size, batched))


def check_point_sets(sets: Sequence[object], size: int | None = None) -> None:
    """Raise InputError unless `sets` holds one or more non-empty tensors (n_i, size)."""
    if not sets:
        raise InputError("Expected at least one set of points, got an empty list.")
    for points in sets:
        size = _check_shape(points, size, batched=False).shape[1]


def _check_shape(points: object, size: int | None, batched: bool) -> Tensor:
    if not isinstance(points, Tensor) or not points.is_floating_point():
        actual = points.dtype if isinstance(points, Tensor) else type(points).__name__
        raise InputError(f"Expected points as a floating-point tensor, got {actual}.")
    has_valid_rank = points.ndim == 2 or (batched and points.ndim > 2)
    if not has_valid_rank or points.numel() == 0 or (size is not None and points.shape[-1] != size):
        expected = f"({'..., ' if batched else ''}n, {size or 'D'})"
        raise InputError(
            f"Expected points of shape {expected} with n >= 1, got {tuple(points.shape)}."
        )
    return points


def _check_finite(points: Tensor) -> None:
    if torch.compiler.is_compiling():
        return
    total = points.detach().sum(dtype=torch.promote_types(points.dtype, torch.float32))
    if not math.isfinite(total.item()):
        raise InputError("Expected finite points, got NaN or infinite values.")


def _check_segment_ids(segment_ids: Tensor, segment_count: int, values: Tensor) -> None:
    if segment_ids.dtype != torch.int64 or segment_ids.shape != values.shape[:1]:
        raise InputError(
            f"Expected segment_ids as int64 of shape ({len(values)},),"
            f" got {segment_ids.dtype} of shape {tuple(segment_ids.shape)}."
        )
    if not torch.compiler.is_compiling() and segment_ids.is_cpu and len(segment_ids):
        minimum, maximum = map(int, segment_ids.aminmax())
        if minimum < 0 or maximum >= segment_count:
            raise InputError(
                f"Expected segment_ids in [0, {segment_count}), got {minimum} to {maximum}."
            )
