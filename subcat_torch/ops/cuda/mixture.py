"""Posteriors and moments, without the points × components matrix ever reaching memory.

As in flash attention, a first pass finds each point's normalizer, and a second recomputes the
logits of a block of components while their moments stay in registers.

Products follow the points' dtype. float32 takes three TF32 products each. With float16, every
input is rounded once and then treated as exact, so that no sum cancels down to a rounding error:

- the projected point y is rounded, and its square is split exactly into two float16 values;
- the coefficients are rounded, and the constants are recomputed from the rounded values;
- a posterior is rounded once, and that value enters the count and both moments.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from subcat_torch.ops import gmm, ragged
from subcat_torch.ops.cuda.tiling import MIN_DOT_SIDE, USE_FMA, get_tiling
from subcat_torch.ops.device import upload
from subcat_torch.ops.gmm import Mixture, Projection, center_moments, expand_mixture

MAX_DIMENSIONS = 128  # more would not fit in registers
FLOAT16_POINT_SIZES = (16, 32, 64, 128)  # the first pass projects them, without padding
PROJECTION_SCALE = 128  # of a float16 point of norm 1; the squares stay below 65504
MAX_COEFFICIENT = 1024
POINTS_PER_PROGRAM = tl.constexpr(512)  # of the first pass, which loads its coefficients once
LOG2_E = math.log2(math.e)
POSTERIOR_EXPONENT = tl.constexpr(14)  # posteriors times 2^14 are normal in float16
MIN_POSTERIOR = tl.constexpr(gmm.MIN_POSTERIOR * 2**14)
PADDING_LOGIT = tl.constexpr(-1e30)
MOMENTS_PER_PROGRAM = tl.constexpr(512)  # of `sum_chunks`


class KernelTerms(NamedTuple):
    """log₂(πₖ N) = gains · ([y, y²] · coefficients) + constants, for y = x · basis − shift."""

    basis: Tensor | None  # (F, D), times the scale
    shift: Tensor | None  # (D)
    scale: float
    means: Tensor  # (K, D), of y / scale
    coefficients: Tensor  # (K, 2, D)
    gains: Tensor  # (K)
    constants: Tensor  # (K)


class MixtureKernel:
    """The Triton backend of `MixtureStatistics`: three launches for any number of sets.

    float16 points need a norm of at most 1 with a projection, and entries below 255 without one.

    Attributes:
        chunk_bytes: The memory per chunk of float16 points; None if their size is not supported.
    """

    def __init__(self, mixture: Mixture, projection: Projection | None):
        self._mixture, self._projection = mixture, projection
        component_count, dimension_count = mixture.means.shape
        self._padded_dimensions = D = max(MIN_DOT_SIDE, triton.next_power_of_2(dimension_count))
        self.chunk_bytes: int | None = None
        if projection is None or len(projection.mean) in FLOAT16_POINT_SIZES:
            point_bytes = 2 * D + 4 + 4 * triton.cdiv(component_count, MIN_DOT_SIDE)
            moment_bytes = 4 * component_count * (1 + 2 * D)
            self.chunk_bytes = ragged.CHUNK_LENGTHS[torch.float16] * point_bytes + moment_bytes

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the moments and summed log-likelihoods of sets (B, n, F)."""
        set_count, count, _ = points.shape
        chunk_length = ragged.CHUNK_LENGTHS[torch.float32]  # short, so that one set fills the GPU
        per_set = triton.cdiv(count, chunk_length)
        chunks = torch.arange(set_count * per_set + 1, device=points.device)
        chunk_offsets = chunks // per_set * count + chunks % per_set * chunk_length
        moments, normalizers = self._compute_moments(
            points.flatten(0, 1), chunk_offsets, chunks[::per_set].contiguous()
        )
        return moments, normalizers.view(set_count, count).sum(1, dtype=torch.float64) / LOG2_E

    def compute_run_moments(
        self, points: Tensor, lengths: Sequence[int], segments: Sequence[int], segment_count: int
    ) -> Tensor:
        """See `MixtureStatistics.compute_run_moments`."""
        chunk_runs, chunk_offsets = ragged.split_into_chunks(
            np.asarray(lengths), ragged.CHUNK_LENGTHS[points.dtype]
        )
        set_offsets = np.asarray(segments)[chunk_runs].searchsorted(np.arange(segment_count + 1))
        tables = (upload(table, points.device) for table in (chunk_offsets, set_offsets))
        return self._compute_moments(points, *tables)[0]

    def compute_segment_moments(self, points: Tensor, offsets: Tensor) -> Tensor:
        """Return the moments of points[offsets[i] : offsets[i + 1]], for offsets on the device."""
        # Segments are also split on a fixed grid, so the host knows the number of chunks.
        grid = torch.arange(
            0, len(points), ragged.CHUNK_LENGTHS[points.dtype], device=points.device
        )
        chunk_offsets = torch.cat([offsets, grid]).sort().values
        set_offsets = torch.searchsorted(chunk_offsets, offsets)
        return self._compute_moments(points.contiguous(), chunk_offsets, set_offsets)[0]

    @cached_property
    def _float32_terms(self) -> KernelTerms:
        basis, shift, means, coefficients, constants = expand_mixture(
            self._mixture, self._projection
        )
        coefficients = coefficients.T.unflatten(1, (2, -1))
        gains = torch.full_like(constants, LOG2_E)
        return self._pad_terms(
            KernelTerms(basis, shift, 1, means, coefficients, gains, gains * constants)
        )

    @cached_property
    def _float16_terms(self) -> KernelTerms:
        """There is no shift, so that the zero descriptor of a flat region is not rounded."""
        weights, means, variances = (part.double() for part in self._mixture)
        basis, scale, scaled_means = None, 1, means
        if self._projection is not None:
            scale = PROJECTION_SCALE
            basis = (self._projection.basis * scale).half()
            means = means + self._projection.mean.double() @ basis.double() / scale
            scaled_means, variances = means * scale, variances * scale**2
        gains = (scaled_means.abs().clamp_(min=1) / variances).amax(
            1, keepdim=True
        ) / MAX_COEFFICIENT
        quadratic = (-0.5 / (gains * variances)).clamp_(max=-(2**-24)).half()
        precisions = -2 * quadratic.double()  # divided by the gains
        linear = (scaled_means * precisions).half()
        exponents = gains * linear.double().square() / precisions
        log_norms = (precisions * (gains * scale**2 / (2 * math.pi))).log()
        constants = (LOG2_E * (weights.log() + (log_norms - exponents).sum(1) / 2)).float()
        coefficients, gains = torch.stack([linear, quadratic], 1), (LOG2_E * gains[:, 0]).float()
        return self._pad_terms(
            KernelTerms(basis, None, scale, means, coefficients, gains, constants)
        )

    def _pad_terms(self, terms: KernelTerms) -> KernelTerms:
        padded: dict[str, Any] = {
            name: self._pad_dimensions(value)
            for name in ("basis", "shift", "coefficients")
            if (value := getattr(terms, name)) is not None
        }
        return terms._replace(**padded)

    def _pad_dimensions(self, values: Tensor) -> Tensor:
        padding = self._padded_dimensions - values.shape[-1]
        return (F.pad(values, (0, padding)) if padding else values).contiguous()

    def _compute_moments(
        self, points: Tensor, chunk_offsets: Tensor, set_offsets: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each set's centered moments, and each point's base-2 log-likelihood."""
        terms = self._float16_terms if points.dtype == torch.float16 else self._float32_terms
        (K, dimension_count), D = terms.means.shape, self._padded_dimensions
        (count, feature_count), basis = points.shape, terms.basis
        if basis is not None and points.dtype == torch.float16:
            y = points.new_empty(count, D)  # the first pass fills it
        else:
            y = self._pad_dimensions(points) if basis is None else points @ basis
            y = y if terms.shift is None else y - terms.shift
            points, feature_count, basis = y, D, None
        first_pass, second_pass = (
            _select_tiling(name, y, K) for name in ("normalize", "accumulate")
        )
        first_blocks, second_blocks = (
            triton.cdiv(K, t["BLOCK_K"]) for t in (first_pass, second_pass)
        )
        chunk_count, set_count = len(chunk_offsets) - 1, len(set_offsets) - 1
        normalizers = y.new_empty(first_blocks, count, dtype=torch.float32)
        chunk_moments = normalizers.new_empty(chunk_count, K * (1 + 2 * D))
        sums = y.new_empty(set_count, K, 1 + 2 * dimension_count, dtype=torch.float64)
        logit_terms = terms.coefficients, terms.gains, terms.constants
        with torch.cuda.device_of(y):
            compute_normalizers[(triton.cdiv(count, POINTS_PER_PROGRAM.value) * first_blocks,)](
                points,
                basis,
                y,
                *logit_terms,
                normalizers,
                count,
                K,
                feature_count,
                D,
                **first_pass,
            )
            if first_blocks > 1:
                normalizers = (normalizers / LOG2_E).logsumexp(0) * LOG2_E
            accumulate_moments[(chunk_count * second_blocks,)](
                y, *logit_terms, normalizers, chunk_offsets, chunk_moments, K, D, **second_pass
            )
            sum_chunks[
                (set_count, triton.cdiv(K * (1 + 2 * dimension_count), MOMENTS_PER_PROGRAM.value))
            ](chunk_moments, set_offsets, sums, K, 1 / terms.scale, dimension_count, D, **USE_FMA)
        return center_moments(sums, terms.means), normalizers


def prepare_kernel(mixture: Mixture, projection: Projection | None) -> MixtureKernel | None:
    """Return the kernel of `mixture`, or None if it has more than `MAX_DIMENSIONS`."""
    return MixtureKernel(mixture, projection) if mixture.means.shape[1] <= MAX_DIMENSIONS else None


def _select_tiling(kernel: str, y: Tensor, component_count: int) -> dict:
    """Shrink the block of components to the mixture, and to the registers left by wide points."""
    tiling = get_tiling(kernel, y)
    block = min(
        tiling["BLOCK_K"] * 64 // max(64, y.shape[1]), triton.next_power_of_2(component_count)
    )
    return tiling | USE_FMA | {"BLOCK_K": max(MIN_DOT_SIDE, block)}


@triton.jit
def _load_components(
    coefficients: tl.tensor,
    gains: tl.tensor,
    constants: tl.tensor,
    k: tl.tensor,
    K: tl.tensor,
    D: tl.constexpr,
) -> tuple:
    rows = coefficients + k[:, None] * (2 * D) + tl.arange(0, D)[None, :]
    linear, quadratic = tl.load(rows, k[:, None] < K, 0.0), tl.load(rows + D, k[:, None] < K, 0.0)
    gain, constant = tl.load(gains + k, k < K, 0.0), tl.load(constants + k, k < K, PADDING_LOGIT)
    return linear, quadratic, gain, constant


@triton.jit(do_not_specialize=["count", "K"])
def compute_normalizers(
    points: tl.tensor,
    basis: tl.tensor,
    projected: tl.tensor,
    coefficients: tl.tensor,
    gains: tl.tensor,
    constants: tl.tensor,
    normalizers: tl.tensor,
    count: tl.tensor,
    K: tl.tensor,
    FEATURES: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Project points if there is a basis, and write their log₂ Σₖ πₖ N over one component block."""
    block = tl.program_id(0) % tl.cdiv(K, BLOCK_K)
    start = (tl.program_id(0) // tl.cdiv(K, BLOCK_K)).to(tl.int64) * POINTS_PER_PROGRAM
    length = tl.minimum(count - start, POINTS_PER_PROGRAM).to(tl.int32)
    k, f, d = block * BLOCK_K + tl.arange(0, BLOCK_K), tl.arange(0, FEATURES), tl.arange(0, D)
    linear, quadratic, gain, constant = _load_components(coefficients, gains, constants, k, K, D)
    if basis is not None:
        axes = tl.load(basis + f[:, None] * D + d[None, :])
    stored_length = tl.where(block == 0, length, 0)
    points += start * FEATURES
    projected += start * D
    normalizers += block.to(tl.int64) * count + start
    for offset in range(0, length, BLOCK):
        row = offset + tl.arange(0, BLOCK)
        mask = (row < length)[:, None]
        y = tl.load(points + row[:, None] * FEATURES + f[None, :], mask, 0.0)
        if basis is not None:
            y = tl.dot(y, axes).to(y.dtype)
            tl.store(projected + row[:, None] * D + d[None, :], y, row[:, None] < stored_length)
        logits = tl.dot(y, tl.trans(linear), input_precision="tf32x3")
        logits = tl.dot(y * y, tl.trans(quadratic), logits, input_precision="tf32x3")
        logits = logits * gain[None, :] + constant[None, :]
        max_logits = tl.max(logits, 1)
        total = tl.sum(tl.exp2(logits - max_logits[:, None]), 1)
        tl.store(normalizers + row, max_logits + tl.log2(total), row < length)


@triton.jit(do_not_specialize=["K"])
def accumulate_moments(
    projected: tl.tensor,
    coefficients: tl.tensor,
    gains: tl.tensor,
    constants: tl.tensor,
    normalizers: tl.tensor,
    chunk_offsets: tl.tensor,
    chunk_moments: tl.tensor,
    K: tl.tensor,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write 2^14 · [Σq, Σqy, Σqy²] of one chunk. Components are rows, so q stays in registers."""
    chunk = tl.program_id(0) // tl.cdiv(K, BLOCK_K)
    k = tl.program_id(0) % tl.cdiv(K, BLOCK_K) * BLOCK_K + tl.arange(0, BLOCK_K)
    linear, quadratic, gain, constant = _load_components(coefficients, gains, constants, k, K, D)
    start, d = tl.load(chunk_offsets + chunk), tl.arange(0, D)
    length = (tl.load(chunk_offsets + chunk + 1) - start).to(tl.int32)
    projected += start * D
    normalizers += start
    zeroth = tl.zeros((BLOCK_K,), tl.float32)
    first, second = tl.zeros((BLOCK_K, D), tl.float32), tl.zeros((BLOCK_K, D), tl.float32)
    for offset in range(0, length, BLOCK):
        row = offset + tl.arange(0, BLOCK)
        y = tl.load(projected + row[:, None] * D + d[None, :], (row < length)[:, None], 0.0)
        normalizer = tl.load(normalizers + row, row < length, -PADDING_LOGIT) - POSTERIOR_EXPONENT
        square = y * y
        logits = tl.dot(linear, tl.trans(y), input_precision="tf32x3")
        logits = tl.dot(quadratic, tl.trans(square), logits, input_precision="tf32x3")
        logits = logits * gain[:, None] + constant[:, None] - normalizer[None, :]
        # The passes round huge logits differently, which must not overflow float16.
        q = tl.exp2(tl.minimum(logits, POSTERIOR_EXPONENT + 1))
        q = tl.where(q >= MIN_POSTERIOR, q, 0.0).to(y.dtype)
        zeroth += tl.sum(q.to(tl.float32), 1)
        if y.dtype == tl.float16:
            remainder = y.to(tl.float32) * y.to(tl.float32) - square.to(tl.float32)
            first = tl.dot(q, y, first)
            second = tl.dot(q, square, tl.dot(q, remainder.to(y.dtype), second))
        else:
            first += tl.dot(q, y, input_precision="tf32x3")
            second += tl.dot(q, square, input_precision="tf32x3")
    output = chunk_moments + (chunk.to(tl.int64) * K + k) * (1 + 2 * D)
    tl.store(output, zeroth, k < K)
    tl.store(output[:, None] + 1 + d[None, :], first, k[:, None] < K)
    tl.store(output[:, None] + 1 + D + d[None, :], second, k[:, None] < K)


@triton.jit(do_not_specialize=["K", "dimension_count"])
def sum_chunks(
    chunk_moments: tl.tensor,
    set_offsets: tl.tensor,
    sums: tl.tensor,
    K: tl.tensor,
    inverse_scale: tl.tensor,
    dimension_count: tl.tensor,
    D: tl.constexpr,
) -> None:
    """Sum each set's chunks in float64, without padding or scaling. An empty set gets zeros."""
    set_index, width = tl.program_id(0).to(tl.int64), 1 + 2 * dimension_count
    entry = tl.program_id(1) * MOMENTS_PER_PROGRAM + tl.arange(0, MOMENTS_PER_PROGRAM)
    mask, column = entry < K * width, entry % width
    is_second = column > dimension_count
    source = entry // width * (1 + 2 * D) + column + tl.where(is_second, D - dimension_count, 0)
    total = tl.zeros((MOMENTS_PER_PROGRAM,), tl.float64)
    start, end = tl.load(set_offsets + set_index), tl.load(set_offsets + set_index + 1)
    for chunk in tl.range(start, end, loop_unroll_factor=8):
        total += tl.load(chunk_moments + chunk * K * (1 + 2 * D) + source, mask, 0.0).to(tl.float64)
    gain = tl.where(column > 0, inverse_scale, 1.0) * tl.where(is_second, inverse_scale, 1.0)
    tl.store(sums + set_index * K * width + entry, total * (gain / 2**POSTERIOR_EXPONENT), mask)
