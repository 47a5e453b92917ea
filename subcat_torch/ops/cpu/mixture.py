"""Projection, posteriors and moments in one pass over tiles that stay in the first-level cache.

Only the few posteriors above the threshold reach the moments. They are listed over several tiles
and sorted by component, so that a component's sums stay in registers.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.ops.cpu.screen import (
    FLOAT_BASIS,
    QuantizedBasis,
    ScreenTerms,
    compute_upper_bounds,
    prepare_screen,
    project_quantized,
    quantize_basis,
    recompute_logit,
)
from subcat_torch.ops.cpu.simd import (
    HAS_PAIR_PRODUCTS,
    VECTOR_WIDTH,
    compute_power_of_two,
    inner,
    kernel,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    round_to_nearest,
    splat,
    store,
)
from subcat_torch.ops.cpu.tiles import (
    COLUMN_BITS,
    REGISTER_ROWS,
    allocate_aligned,
    append_above_threshold,
    get_column,
    get_row,
    multiply_panels,
    pack_panels,
    pad_to_vector_width,
)
from subcat_torch.ops.gmm import (
    MIN_APPROXIMATE_POSTERIOR,
    MIN_POSTERIOR,
    Mixture,
    Projection,
    expand_mixture,
)
from subcat_torch.utils.threads import parallel_map

f32 = np.float32
TILE_ROWS = 8 * REGISTER_ROWS
MAX_BUFFERED_ROWS = 16 * TILE_ROWS  # points whose posteriors share one list
MAX_BUFFERED_ENTRIES = 16 * MAX_BUFFERED_ROWS  # a longer list is flushed early
CHUNK_LENGTH = 8 * MAX_BUFFERED_ROWS  # per task; fixed, so sums do not depend on the thread count
SUM_WIDTH = max(VECTOR_WIDTH, 32)  # lanes; fewer do not hide the latency of additions
NARROW_SUM_WIDTH = 16  # lanes, for dimensions that would leave most of a wide vector empty
MAX_RECOMPUTED_FRACTION = 0.1  # of the logits; above it, screening is slower
PADDING_LOGIT = -1e30
MAX_LOG_ODDS = 6  # in bits; the product of a tile's totals must not overflow float64
# A slice's minimum with a vector of odds keeps its first lanes.
_TAIL_MASKS = np.repeat(np.array([np.inf, 0], f32), NARROW_SUM_WIDTH)
# 2^x on [−½, ½] by its Taylor series, to 2e-7; highest power first.
_EXP2_COEFFICIENTS = tuple(f32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))


class Tolerances(NamedTuple):
    """The accuracy of the posteriors. Logits, odds and their errors are in bits."""

    min_posterior: f32
    max_error: f32  # a logit with a larger error bound is recomputed in float32...
    min_recomputed_log_odds: f32  # ...unless it is certainly this far below its row's maximum


# By `approximate`. Ten bits down, a posterior's error is below float32's error for a large one.
# Typical errors are 1 / 27 of their bound.
TOLERANCES = {
    False: Tolerances(f32(MIN_POSTERIOR), f32(0), f32(-10)),
    True: Tolerances(f32(MIN_APPROXIMATE_POSTERIOR), f32(0.5), f32(-np.inf)),
}


class MixtureKernel:
    """The Numba backend of `MixtureStatistics`, for contiguous float32 points."""

    def __init__(self, mixture: Mixture, projection: Projection | None, approximate: bool):
        terms = expand_mixture(mixture, projection)
        component_count, dimension_count = terms.means.shape
        assert component_count <= 2**COLUMN_BITS and 2 ** (32 - COLUMN_BITS) >= MAX_BUFFERED_ROWS
        basis = terms.means[:0] if terms.basis is None else terms.basis
        # Logits in base 2 make the exponential cheaper.
        coefficients, constants = (part.double() / math.log(2) for part in terms[-2:])
        self._moment_shape = component_count, 1 + 2 * dimension_count
        # The dropped posteriors of a point must not add up to most of it.
        tolerances, max_threshold = TOLERANCES[approximate], f32(0.1 / component_count)
        self._operands = (
            pack_panels(basis.float()),
            quantize_basis(mixture, projection) if approximate else FLOAT_BASIS,
            pad_to_vector_width(-terms.shift).numpy(),
            pack_panels(coefficients.float()),
            prepare_screen(coefficients, terms.means, approximate),
            pad_to_vector_width(constants.float(), PADDING_LOGIT).numpy(),
            pad_to_vector_width(terms.means).numpy(),
            tolerances._replace(min_posterior=min(tolerances.min_posterior, max_threshold)),
        )

    def __call__(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the moments and summed log-likelihoods of sets (B, n, F)."""
        set_count, length, _ = points.shape
        rows = points.numpy().reshape(set_count * length, -1)
        return self._accumulate_runs(rows, [length] * set_count, range(set_count), set_count)

    def compute_run_moments(
        self, points: Tensor, lengths: Sequence[int], segments: Sequence[int], segment_count: int
    ) -> Tensor:
        """See `MixtureStatistics.compute_run_moments`."""
        return self._accumulate_runs(points.numpy(), lengths, segments, segment_count)[0]

    def _accumulate_runs(
        self, points: NDArray, lengths: Sequence[int], segments: Sequence[int], segment_count: int
    ) -> tuple[Tensor, Tensor]:
        moments = np.zeros((segment_count, *self._moment_shape))
        log_likelihoods = np.zeros(segment_count)
        chunks: list[_Chunk] = []
        end = 0
        for length, segment in zip(lengths, segments, strict=True):
            start, end = end, end + length
            for row in range(start, end, CHUNK_LENGTH):
                is_first = not chunks or chunks[-1].segment != segment
                chunks.append(_Chunk(points[row : min(row + CHUNK_LENGTH, end)], segment, is_first))

        def accumulate_chunk(chunk: _Chunk) -> tuple[NDArray, float]:
            sums = moments[chunk.segment] if chunk.is_first else np.zeros(self._moment_shape)
            return sums, _accumulate_moments(chunk.points, *self._operands, sums)

        results = parallel_map(accumulate_chunk, chunks)
        for chunk, (sums, log_likelihood) in zip(chunks, results, strict=True):
            log_likelihoods[chunk.segment] += log_likelihood
            if not chunk.is_first:
                moments[chunk.segment] += sums
        return torch.from_numpy(moments), torch.from_numpy(log_likelihoods)


class _Chunk(NamedTuple):
    points: NDArray
    segment: int
    is_first: bool  # of its segment; such a chunk accumulates directly into the result


def prepare_kernel(
    mixture: Mixture, projection: Projection | None, approximate: bool
) -> MixtureKernel:
    """Return the kernel of `mixture`, which may have any size."""
    return MixtureKernel(mixture, projection, approximate)


@kernel
def _accumulate_moments(
    points: NDArray,
    basis: NDArray,
    quantized_basis: QuantizedBasis,
    offset: NDArray,
    coefficients: NDArray,
    screen: ScreenTerms,
    constants: NDArray,
    means: NDArray,
    tolerances: Tolerances,
    moments: NDArray,
) -> float:
    """Add to `moments`, and return the log-likelihood."""
    dimension_count, width = moments.shape[1] // 2, len(offset)
    y = allocate_aligned(np.int64(MAX_BUFFERED_ROWS), width)
    workspace = allocate_aligned(np.int64(TILE_ROWS), 2 * width)
    pairs = allocate_aligned(np.int64(TILE_ROWS), quantized_basis.panels.shape[1])
    logits = allocate_aligned(np.int64(TILE_ROWS), len(constants))
    maxima, norms = np.empty(TILE_ROWS, f32), np.empty(TILE_ROWS, f32)
    ends, inverse_totals = np.empty(TILE_ROWS, np.int64), np.empty(MAX_BUFFERED_ROWS, f32)
    entries = np.empty(MAX_BUFFERED_ENTRIES + logits.size + VECTOR_WIDTH, np.uint32)
    odds = np.empty(len(entries), f32)
    margin = f32(-math.log2(tolerances.min_posterior))
    # Numba would compile each callee once more for a literal 0.
    log_likelihood, buffered_rows, count = 0.0, np.int64(0), np.int64(0)
    use_screen, recomputed_count = len(screen.panels) > 0, 0
    for first in range(0, len(points), TILE_ROWS):
        tile = points[first : first + TILE_ROWS]
        rows, start = len(tile), count
        if HAS_PAIR_PRODUCTS and len(quantized_basis.panels):
            project_quantized(tile, quantized_basis, offset, y[buffered_rows:], norms, pairs)
        else:
            _project_points(tile, basis, offset, y[buffered_rows:])
        tile_y = y[buffered_rows : buffered_rows + rows]
        if HAS_PAIR_PRODUCTS and use_screen:
            compute_upper_bounds(tile_y, screen, constants, logits, maxima, norms, workspace)
        else:
            _compute_powers(tile_y, dimension_count, workspace)
            multiply_panels(workspace[:rows], coefficients, constants, logits)
            _find_maxima(logits[:rows], maxima)
            norms[:] = 0
        for row in range(rows):
            threshold = maxima[row] - margin
            count = append_above_threshold(
                logits[row], threshold, buffered_rows + row, entries, count
            )
            ends[row] = count - start
        tile_entries, tile_odds = entries[start:count], odds[start:]
        recomputed_count += _gather_log_odds(
            tile_entries,
            buffered_rows,
            ends,
            tile_y,
            logits,
            maxima,
            norms,
            screen,
            constants,
            tolerances,
            tile_odds,
        )
        use_screen &= recomputed_count <= MAX_RECOMPUTED_FRACTION * (first + rows) * len(means)
        log_likelihood += _compute_odds(
            tile_odds, ends[:rows], maxima, inverse_totals[buffered_rows:]
        )
        buffered_rows += rows
        is_full = buffered_rows == MAX_BUFFERED_ROWS or count > MAX_BUFFERED_ENTRIES
        if is_full or first + rows == len(points):
            listed = _sort_by_component(
                entries[:count], odds, inverse_totals, len(constants), tolerances.min_posterior
            )
            _add_moments(listed[0], listed[1], listed[2], y, means, moments)
            buffered_rows = count = np.int64(0)
    return log_likelihood


@inner
def _project_points(points: NDArray, basis: NDArray, offset: NDArray, y: NDArray) -> None:
    if basis.shape[1]:
        multiply_panels(points, basis, offset, y)
        return
    for row in range(len(points)):
        point, shifted = points[row], y[row]
        for d in range(len(point)):
            shifted[d] = point[d] + offset[d]
        for d in range(len(point), len(shifted)):
            shifted[d] = 0


@inner
def _compute_powers(y: NDArray, dimension_count: int, powers: NDArray) -> None:
    """Start each row of `powers` with [y, y²]."""
    width = y.shape[1]
    for row in range(len(y)):
        for d in range(0, width, VECTOR_WIDTH):
            store(powers, 2 * row * width + d, load(y, row * width + d, VECTOR_WIDTH))
        for d in range(0, width, VECTOR_WIDTH):
            point = load(y, row * width + d, VECTOR_WIDTH)
            store(powers, 2 * row * width + dimension_count + d, point * point)


@inner
def _find_maxima(logits: NDArray, maxima: NDArray) -> None:
    width = logits.shape[1]
    for row in range(len(logits)):
        lanes = splat(PADDING_LOGIT, VECTOR_WIDTH)
        for offset in range(row * width, (row + 1) * width, VECTOR_WIDTH):
            lanes = maximum(lanes, load(logits, offset, VECTOR_WIDTH))
        maxima[row] = reduce_max(lanes)


@inner
def _gather_log_odds(
    entries: NDArray,
    first_row: int,
    ends: NDArray,
    y: NDArray,
    bounds: NDArray,
    maxima: NDArray,
    norms: NDArray,
    screen: ScreenTerms,
    constants: NDArray,
    tolerances: Tolerances,
    log_odds: NDArray,
) -> int:
    """Write each entry's logit relative to its row's `maxima`. Return the number recomputed."""
    if norms[0] == 0:  # the logits are exact
        for index in range(np.uint64(len(entries))):
            row, k = np.uint32(get_row(entries[index]) - first_row), get_column(entries[index])
            log_odds[index] = bounds[row, k] - maxima[row]
        return 0
    error_bounds, coefficients = screen.error_bounds, screen.exact_coefficients
    _, max_error, min_recomputed_log_odds = tolerances
    recomputed_count, may_overflow = 0, False
    for index in range(np.uint64(len(entries))):
        row, k = np.uint32(get_row(entries[index]) - first_row), get_column(entries[index])
        error, bound = error_bounds[k] * norms[row], bounds[row, k] - maxima[row]
        value = bound - error
        # Padding has no error.
        if error > max_error and bound > min_recomputed_log_odds:
            logit = recompute_logit(y, np.int64(row), coefficients, np.int64(k)) + constants[k]
            value = logit - maxima[row]
            recomputed_count += 1
            may_overflow |= value > MAX_LOG_ODDS
        log_odds[index] = value
    if may_overflow:  # a lower bound was far below the true maximum
        start = np.int64(0)
        for tile_row in range(len(y)):
            shift = f32(PADDING_LOGIT)
            for position in range(start, ends[tile_row]):
                shift = max(shift, log_odds[position])
            if shift > MAX_LOG_ODDS:
                maxima[tile_row] += shift
                for position in range(start, ends[tile_row]):
                    log_odds[position] -= shift
            start = ends[tile_row]
    return recomputed_count


@inner
def _compute_odds(
    values: NDArray, ends: NDArray, maxima: NDArray, inverse_totals: NDArray
) -> float:
    """Exponentiate the rows that end at `ends`, in place. Return the log-likelihood."""
    for offset in range(0, ends[-1], VECTOR_WIDTH):
        store(values, offset, _compute_exp2(load(values, offset, VECTOR_WIDTH)))
    exponent, product, start = 0.0, 1.0, np.int64(0)  # one logarithm serves the tile
    for row in range(len(ends)):
        sums = splat(0, NARROW_SUM_WIDTH)
        for offset in range(start, ends[row], NARROW_SUM_WIDTH):
            mask = load(
                _TAIL_MASKS, max(0, NARROW_SUM_WIDTH + offset - ends[row]), NARROW_SUM_WIDTH
            )
            sums = sums + maximum(minimum(load(values, offset, NARROW_SUM_WIDTH), mask), 0)
        total, start = reduce_sum(sums), ends[row]
        inverse_totals[row] = 1 / total
        exponent += maxima[row]
        product *= total
    return exponent * math.log(2) + math.log(product)


@inner
def _compute_exp2(x: Any) -> Any:
    x = maximum(x, -100)  # avoids denormal numbers, which are slow
    integer = round_to_nearest(x)
    series = splat(_EXP2_COEFFICIENTS[0], VECTOR_WIDTH)
    for coefficient in _EXP2_COEFFICIENTS[1:]:
        series = series * (x - integer) + coefficient
    return series * compute_power_of_two(integer)


@inner
def _add_moments(
    ends: NDArray, rows: NDArray, weights: NDArray, y: NDArray, means: NDArray, moments: NDArray
) -> None:
    dimension_count, sums = moments.shape[1] // 2, np.empty((2, y.shape[1]), f32)
    last = np.uint64(0)
    # No slices: updating their reference counts costs as much as adding a posterior.
    for k in range(len(means)):
        first, last, d, count = last, np.uint64(ends[k]), np.int64(0), 0.0
        if first == last:
            continue
        while dimension_count - d > SUM_WIDTH // 2:
            count = _sum_lanes(
                rows, weights, first, last, y, means, k, sums, d, splat(0, SUM_WIDTH)
            )
            d += SUM_WIDTH
        while d < dimension_count:
            count = _sum_lanes(
                rows, weights, first, last, y, means, k, sums, d, splat(0, NARROW_SUM_WIDTH)
            )
            d += NARROW_SUM_WIDTH
        moments[k, 0] += count
        for i in range(np.uint64(dimension_count)):
            moments[k, np.uint64(1) + i] += sums[0, i]
        for i in range(np.uint64(dimension_count)):
            moments[k, np.uint64(1 + dimension_count) + i] += sums[1, i]


@inner
def _sort_by_component(
    entries: NDArray, odds: NDArray, inverse_totals: NDArray, component_count: int, threshold: f32
) -> tuple:
    """Counting sort of the posteriors that reach `threshold`. It overwrites `entries` and `odds`.

    Returns:
        Each component's end offset, and the sorted rows and posteriors.
    """
    positions, count = np.zeros(component_count, np.uint32), np.uint64(0)
    for index in range(np.uint64(len(entries))):
        entry = entries[index]
        posterior = odds[index] * inverse_totals[get_row(entry)]
        entries[count], odds[count] = entry, posterior
        is_kept = posterior >= threshold  # without a branch
        positions[get_column(entry)] += np.uint32(is_kept)
        count += np.uint64(is_kept)
    start = 0
    for k in range(component_count):
        positions[k], start = start, start + positions[k]
    rows, weights = np.empty(count, np.uint32), np.empty(count, f32)
    for index in range(count):
        entry = entries[index]
        position = positions[get_column(entry)]
        positions[get_column(entry)] = position + 1
        rows[position], weights[position] = get_row(entry), odds[index]
    return positions, rows, weights


@inner
def _sum_lanes(
    rows: NDArray,
    weights: NDArray,
    first: int,
    last: int,
    y: NDArray,
    means: NDArray,
    k: int,
    sums: NDArray,
    d: int,
    zero: Any,
) -> float:
    """Sum one SIMD vector of dimensions, centered on the mean to avoid cancellation.

    Returns the sum of the weights.
    """
    width, linear, square, count = y.shape[1], zero, zero, 0.0
    center = load(means, k * width + d, zero)
    for index in range(first, last):
        z = load(y, rows[index] * width + d, zero) - center
        weighted = z * weights[index]
        linear, square, count = linear + weighted, square + weighted * z, count + weights[index]
    store(sums, d, linear)
    store(sums, width + d, square)
    return count
