"""Pool a backbone's tokens by their mean, standard deviation and extremes."""

from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor

from subcat_torch.config.features import DEPTH_COUNT, TOKEN_PART_WEIGHTS, BackbonePooling
from subcat_torch.errors import InputError
from subcat_torch.features.backbone import TokenFeatures
from subcat_torch.features.local import LocalFeatures
from subcat_torch.features.pooling import Pooling, as_local_features
from subcat_torch.ops.device import upload

EXTREME_ROWS = 2  # the last rows of the statistics, which merge by maximum rather than by sum


class TokenStatistics(Pooling):
    """Concatenate statistics of the tokens in each segment.

    Args:
        parts: "network" is the mean token, and "class_and_mean" puts the mean class token before
            it. With "statistics", a token concatenates DEPTH_COUNT layers; the parts are the class
            token and each layer's mean and standard deviation, all normalized. "extremes" adds the
            last layer's maximum and minimum. Features without a class token get zeros for it.
    """

    def __init__(self, parts: BackbonePooling = "network"):
        super().__init__()
        self.parts = parts
        self.depth_count = DEPTH_COUNT if parts in TOKEN_PART_WEIGHTS else 1

    @override
    def accumulate(
        self,
        features: LocalFeatures,
        segment_ids: Tensor | None = None,
        segment_count: int | None = None,
    ) -> Tensor:
        """Return (segments, rows, width): count, class token, Σx and Σx² by layer, max, −min."""
        values, class_tokens = features.values, None
        if isinstance(features, TokenFeatures):
            class_tokens = features.class_tokens
        # A window's tokens are reduced together if they share a segment; else each is a group.
        is_by_window = segment_ids is None and isinstance(features, TokenFeatures)
        group_count = len(features.run_lengths) if is_by_window else len(values)
        if segment_ids is None:
            segment_count = features.image_count
            run_images = upload(torch.tensor(features.run_images, device="cpu"), values.device)
            segment_ids = run_images if is_by_window else features.image_indices
        if segment_count is None:
            raise InputError("segment_count is required with segment_ids, got None.")
        tokens = values.reshape(group_count, len(values) // group_count, self.depth_count, -1)
        means = tokens.mean(1)
        squares = (tokens - means[:, None]).square().mean(1).double() + means.double().square()
        ones = torch.ones_like(means[:, :1])
        if class_tokens is None:
            class_tokens = torch.zeros_like(ones)
        else:
            class_tokens = class_tokens.repeat_interleave(group_count // len(class_tokens), 0)[
                :, None
            ]
        sums = torch.cat([ones, class_tokens, means, squares], 1) * tokens.shape[1]
        extremes = torch.stack([tokens[:, :, -1].amax(1), -tokens[:, :, -1].amin(1)], 1).double()
        total = sums.new_zeros(segment_count, *sums.shape[1:]).index_add(0, segment_ids, sums)
        maxima = extremes.new_full((segment_count, *extremes.shape[1:]), -torch.inf).scatter_reduce(
            0, segment_ids[:, None, None].expand_as(extremes), extremes, "amax"
        )
        return torch.cat([total, maxima], 1)

    @override
    def _accumulate_sets(self, sets: Tensor) -> Tensor:
        return self.accumulate(as_local_features(sets))

    @override
    def merge(self, total: Tensor, statistics: Tensor) -> Tensor:
        sums = total[:, :-EXTREME_ROWS] + statistics[:, :-EXTREME_ROWS]
        maxima = torch.maximum(total[:, -EXTREME_ROWS:], statistics[:, -EXTREME_ROWS:])
        return torch.cat([sums, maxima], 1)

    @override
    def finalize(self, statistics: Tensor) -> Tensor:
        counts = statistics[:, :1]
        averages = statistics[:, 1:-EXTREME_ROWS] / counts.clamp(min=1)
        class_token, means, squares = averages.split([1, self.depth_count, self.depth_count], 1)
        if self.parts == "network":
            return means.flatten(1).float()
        if self.parts == "class_and_mean":
            return torch.cat([class_token, means], 1).flatten(1).float()
        deviations = (squares - means.square()).clamp(min=1e-30).sqrt()
        parts = torch.stack([means, deviations], 2).flatten(1, 2)
        if self.parts == "extremes":
            maximum, negated_minimum = statistics[:, -EXTREME_ROWS:].split(1, 1)
            parts = torch.cat([parts, maximum, -negated_minimum], 1)
        parts = F.normalize(parts.where(counts > 0, 0), dim=2) / parts.shape[1] ** 0.5
        return torch.cat([F.normalize(class_token, dim=2), parts], 1).flatten(1).float()
