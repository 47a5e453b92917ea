"""Posterior-weighted moments under a diagonal Gaussian mixture, for EM and Fisher vectors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from subcat_torch.errors import InputError
from subcat_torch.ops.dispatch import get_fused_kernels, uses_triton
from subcat_torch.ops.kmeans import sum_by_index
from subcat_torch.ops.ragged import Integers

MIN_POSTERIOR = 1e-6  # smaller posteriors are set to zero, as in VLFeat
MIN_APPROXIMATE_POSTERIOR = 3e-4  # costs a photograph's Fisher vector about 1e-4 of cosine
MIN_LOG_ODDS = -60  # keeps exp from returning denormal numbers, which are slow
BLOCK_POSTERIORS = 2**22
MAX_PADDED_CHUNK_LENGTH = 1024


class Mixture(NamedTuple):
    """The parameters of K Gaussians with diagonal covariances in D dimensions."""

    weights: Tensor  # (K,)
    means: Tensor  # (K, D)
    variances: Tensor  # (K, D)


class Projection(NamedTuple):
    """The affine map x ↦ (x − mean) · basis."""

    mean: Tensor  # (F,)
    basis: Tensor  # (F, D)


class MixtureTerms(NamedTuple):
    """With y = x · basis − shift, log(πₖ N(x | k)) = [y, y²] · coefficients + constants.

    The shift moves the mean of the mixture to the origin, which avoids cancellation.
    """

    basis: Tensor | None  # (F, D); None is the identity
    shift: Tensor  # (D,)
    means: Tensor  # (K, D), after the shift
    coefficients: Tensor  # (2D, K)
    constants: Tensor  # (K,)


def check_mixture(mixture: Mixture, projection: Projection | None = None) -> None:
    """Raise InputError unless the tensors agree in shape. Their values are not read."""
    weights, means, variances = mixture
    if means.ndim != 2 or weights.shape != means.shape[:1] or variances.shape != means.shape:
        raise InputError(
            "Expected weights, means and variances of shapes (K,), (K, D) and (K, D), got"
            f" {tuple(weights.shape)}, {tuple(means.shape)} and {tuple(variances.shape)}."
        )
    if projection is None:
        return
    if projection.basis.shape != (*projection.mean.shape, means.shape[1]):
        raise InputError(
            f"Expected a projection with a mean (F,) and a basis (F, {means.shape[1]}), got"
            f" {tuple(projection.mean.shape)} and {tuple(projection.basis.shape)}."
        )


def expand_mixture(mixture: Mixture, projection: Projection | None) -> MixtureTerms:
    """Expand the log-densities as polynomials, which every backend evaluates."""
    dtype = mixture.means.dtype
    weights, means, variances = (part.double() for part in mixture)
    shift = (weights @ means).to(dtype).double()
    means = means - shift
    if projection is not None:
        shift = shift + projection.mean.double() @ projection.basis.double()
    coefficients = torch.cat([means / variances, -0.5 / variances], 1).T
    constants = weights.log() - (means**2 / variances + (2 * math.pi * variances).log()).sum(1) / 2
    basis = None if projection is None else projection.basis.to(dtype).contiguous()
    parts = shift, means, coefficients, constants
    return MixtureTerms(basis, *(part.to(dtype).contiguous() for part in parts))


def compute_logits(points: Tensor, terms: MixtureTerms) -> tuple[Tensor, Tensor]:
    """Return log(πₖ N(x | k)), of shape (..., K), and y (..., D), for `points` (..., F)."""
    y = (points if terms.basis is None else points @ terms.basis) - terms.shift
    return torch.cat([y, y * y], -1) @ terms.coefficients + terms.constants, y


def split_moments(moments: Tensor) -> tuple[Tensor, ...]:
    """Split moments (..., 1 + 2D) into those of order 0, 1 and 2."""
    dimension_count = moments.shape[-1] // 2
    return moments.split([1, dimension_count, dimension_count], -1)


def center_moments(moments: Tensor, means: Tensor) -> Tensor:
    """Convert [Σq, Σqy, Σqy²] to [Σq, Σq(y − μ), Σq(y − μ)²] along the last axis, in float64."""
    count, first, second = split_moments(moments.double())
    centered = first - count * means
    return torch.cat([count, centered, second - means * (first + centered)], -1)


class MixtureStatistics:
    """Computes moments of sets of points under one mixture, which must not change afterwards.

    A set's moments have the shape (K, 1 + 2D). Row k is [Σq, Σq(x − μₖ), Σq(x − μₖ)²], where q is
    the posterior of component k and x is the point after `projection`. All results are float64,
    and are additive over blocks of points.

    Args:
        mixture: K components in D dimensions.
        projection: From F to D dimensions; None if F = D.
        use_fused_kernels: Whether to use Numba or Triton for float32 without gradients.
        approximate: Whether Numba may take logits from 16-bit integers, with errors of about 0.3%
            in a posterior, and drop posteriors under MIN_APPROXIMATE_POSTERIOR.
    """

    def __init__(
        self,
        mixture: Mixture,
        projection: Projection | None = None,
        use_fused_kernels: bool = True,
        approximate: bool = False,
    ):
        check_mixture(mixture, projection)
        self._mixture, self._projection = mixture, projection
        self._terms: MixtureTerms | None = None
        self._kernel: Any = None
        self.point_size = mixture.means.shape[1] if projection is None else len(projection.mean)
        if use_fused_kernels and not torch.compiler.is_compiling():
            kernels = get_fused_kernels("mixture", mixture.means, torch.float32)
            if kernels and not any(part.requires_grad for part in (*mixture, *(projection or ()))):
                options = () if uses_triton(mixture.means.device) else (approximate,)
                self._kernel = kernels.prepare_kernel(mixture, projection, *options)
        self.uses_triton = self._kernel is not None and uses_triton(mixture.means.device)

    @property
    def chunk_bytes(self) -> int | None:
        """The memory per chunk of a run if the kernel takes float16 points, else None."""
        return self._kernel.chunk_bytes if self.uses_triton else None

    def is_fused(self, points: Tensor) -> bool:
        """Return whether a fused kernel takes `points`."""
        return self._kernel is not None and not points.requires_grad and points.numel() > 0

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the moments (B, K, 1 + 2D) and summed log-likelihoods (B,) of sets (B, n, F)."""
        points = self._convert_points(points)
        if self.is_fused(points):
            return self._kernel(points.contiguous())
        terms = self._get_terms()
        blocks: Sequence[Tensor] = [points]
        if not torch.compiler.is_compiling():  # splitting would specialize the graph on n
            blocks = points.split(max(1, BLOCK_POSTERIORS // (len(points) * len(terms.means))), 1)
        moments, log_likelihoods = _compute_raw_moments(blocks[0], terms)
        for block in blocks[1:]:
            block_moments, block_log_likelihoods = _compute_raw_moments(block, terms)
            moments = moments + block_moments
            log_likelihoods = log_likelihoods + block_log_likelihoods
        return center_moments(moments, terms.means), log_likelihoods

    def compute_run_moments(
        self,
        points: Tensor,
        run_lengths: Sequence[int] | Integers,
        run_segments: Sequence[int] | Integers,
        segment_count: int,
    ) -> Tensor:
        """Return the moments (segment_count, K, 1 + 2D) of runs of points. Requires `is_fused`.

        Args:
            points: Shape (n, F).
            run_lengths: The number of consecutive points in each run. They sum to n.
            run_segments: The segment of each run, in ascending order.
            segment_count: The number of segments.
        """
        assert sum(run_lengths) == len(points)  # the kernels check no bounds
        points = self._convert_points(points).contiguous()
        return self._kernel.compute_run_moments(points, run_lengths, run_segments, segment_count)

    def compute_segment_moments(
        self, points: Tensor, segment_ids: Tensor, segment_count: int
    ) -> Tensor:
        """Return the moments (segment_count, K, 1 + 2D) of `points` (n, F) by `segment_ids`."""
        points = self._convert_points(points)
        if points.shape[0] == 0:
            return self(points.expand(segment_count, -1, -1))[0]
        sorted_ids, order = segment_ids.sort(stable=True)
        boundaries = torch.arange(segment_count + 1, device=points.device)
        offsets = torch.searchsorted(sorted_ids, boundaries)
        if not self.is_fused(points):
            return _compute_padded_moments(points[order], offsets, self._get_terms())
        if self.uses_triton:
            return self._kernel.compute_segment_moments(points[order], offsets)
        lengths = np.diff(offsets.numpy()).tolist()
        return self.compute_run_moments(points[order], lengths, range(segment_count), segment_count)

    def _get_terms(self) -> MixtureTerms:
        if self._terms is None:
            self._terms = expand_mixture(self._mixture, self._projection)
        return self._terms

    def _convert_points(self, points: Tensor) -> Tensor:
        assert points.shape[-1] == self.point_size  # the kernels check no bounds
        if points.dtype == torch.float16 and self.is_fused(points) and self.chunk_bytes:
            return points
        return points.to(self._mixture.means.dtype)


def _compute_raw_moments(
    points: Tensor, terms: MixtureTerms, is_padding: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    logits, y = compute_logits(points, terms)
    max_logits = logits.amax(2, keepdim=True)
    odds = (logits - max_logits).clamp(min=MIN_LOG_ODDS).exp()
    total = odds.sum(2, keepdim=True)
    is_zero = odds < MIN_POSTERIOR * total
    if is_padding is not None:
        is_zero = is_zero | is_padding[..., None]
    posteriors = (odds / total).masked_fill(is_zero, 0)
    y = y.double()
    powers = torch.cat([torch.ones_like(y[..., :1]), y, y * y], 2)
    return posteriors.double().mT @ powers, (max_logits + total.log()).double().sum((1, 2))


def _compute_padded_moments(points: Tensor, offsets: Tensor, terms: MixtureTerms) -> Tensor:
    """Pad the segments points[offsets[i] : offsets[i + 1]] to chunks of equal length.

    No shape depends on a value, so this neither synchronizes nor breaks a graph. Chunks are at
    most as long as the mean segment, so padding at most doubles the work.
    """
    point_count, segment_count, device = points.shape[0], offsets.shape[0] - 1, points.device
    chunk_length = max(1, min(MAX_PADDED_CHUNK_LENGTH, point_count // segment_count))
    chunk_counts = (offsets.diff() + chunk_length - 1) // chunk_length
    chunk_ends = chunk_counts.cumsum(0)
    chunks = torch.arange(segment_count + point_count // chunk_length, device=device)
    segments = torch.searchsorted(chunk_ends, chunks, right=True).clamp(max=segment_count - 1)
    starts = offsets[segments] + chunk_length * (chunks - (chunk_ends - chunk_counts)[segments])
    rows = starts[:, None] + torch.arange(chunk_length, device=device)
    is_padding, rows = rows >= offsets[segments + 1, None], rows.clamp(max=point_count - 1)
    block_size = max(1, BLOCK_POSTERIORS // (chunk_length * terms.means.shape[0]))
    blocks = zip(rows.split(block_size), is_padding.split(block_size), strict=True)
    moments = torch.cat([_compute_raw_moments(points[r], terms, mask)[0] for r, mask in blocks])
    return center_moments(sum_by_index(moments, segments, segment_count), terms.means)
