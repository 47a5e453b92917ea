"""A mixture's projection and logits from 16-bit integers, which x86 multiplies up to twice as fast.

Each logit has an error bound, and is stored as its upper bound. The caller lists those that could
matter, and recomputes them in float32 unless the bound is small enough.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.ops.cpu.simd import (
    HAS_PAIR_PRODUCTS,
    HAS_VNNI,
    VECTOR_WIDTH,
    convert_to_float,
    inner,
    load,
    maximum,
    pack_int16_pairs,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from subcat_torch.ops.cpu.tiles import (
    multiply_panels,
    pack_panels,
    pad_to_vector_width,
)
from subcat_torch.ops.gmm import Mixture, Projection

f32 = np.float32
QUANTIZED_NORM = 32_700  # of both factors, so that neither an entry nor a sum overflows
# Below these values of K · D, the extra passes cost more than the integer product saves. An exact
# result needs recomputation, which only VNNI's faster product repays.
MIN_APPROXIMATE_SIZE, MIN_EXACT_SIZE = 2048, 6144
ROUNDING_ERROR = 6**-0.5 / QUANTIZED_NORM  # the standard deviation, for factors of unit norm
MAX_PROJECTION_ERROR = 0.02  # in standard deviations of the narrowest component


class ScreenTerms(NamedTuple):
    """The quantized coefficients of a mixture, padded to the vector width."""

    input_scales: NDArray  # (width): scales y to magnitudes near 1
    panels: NDArray  # each int32 holds the coefficients of one y and its y²
    output_scales: NDArray  # (K): from an integer product to a logit, per unit of a point's norm
    error_bounds: NDArray  # (K): per unit of a point's norm
    zeros: NDArray  # (K)
    exact_coefficients: NDArray  # (K, 2, width)


class QuantizedBasis(NamedTuple):
    """A projection's basis as 16-bit integers, padded to the vector width."""

    panels: NDArray  # each int32 holds rows i and i + F / 2; empty if floats must be used
    scales: NDArray  # (width): from an integer product to y, per unit of a point's norm
    zeros: NDArray  # (width)


FLOAT_BASIS = QuantizedBasis(np.empty((0, 0, 0), np.int32), np.empty(0, f32), np.empty(0, f32))


def is_screen_faster(component_count: int, dimension_count: int, approximate: bool) -> bool:
    """Return whether screening can beat the float32 product on this processor."""
    if approximate:
        return HAS_PAIR_PRODUCTS and component_count * dimension_count >= MIN_APPROXIMATE_SIZE
    return HAS_VNNI and component_count * dimension_count >= MIN_EXACT_SIZE


def prepare_screen(coefficients: Tensor, means: Tensor, approximate: bool) -> ScreenTerms:
    """Quantize base-2 `coefficients` (2D, K). There are no panels unless `is_screen_faster`."""
    component_count, dimension_count = means.shape
    if not is_screen_faster(component_count, dimension_count, approximate):
        zeros, empty = np.zeros(component_count + VECTOR_WIDTH, f32), np.empty((0, 0, 0), f32)
        return ScreenTerms(zeros, empty.view(np.int32), zeros, zeros, zeros, empty)
    exact_coefficients = coefficients.T.unflatten(1, (2, dimension_count))
    squares = (means**2 - 0.5 / math.log(2) / exact_coefficients[:, 1]).mean(0)  # of y, on average
    magnitudes = torch.stack([squares.sqrt(), squares])
    scaled = exact_coefficients * magnitudes
    norms = scaled.norm(dim=(1, 2))
    quantized = (scaled * (QUANTIZED_NORM / norms[:, None, None])).round().short()
    panels = pack_panels(quantized.permute(2, 0, 1).contiguous().view(torch.int32)[..., 0])
    # Rounding moves each factor by at most √(2D) / 2.
    error_bounds = norms * (math.sqrt(2 * dimension_count) / QUANTIZED_NORM)
    output_scales, padding = norms / QUANTIZED_NORM**2, torch.zeros_like(norms)
    parts = 1 / magnitudes[0], output_scales, error_bounds, padding, exact_coefficients
    input_scales, *others = (pad_to_vector_width(part.float()).numpy() for part in parts)
    return ScreenTerms(input_scales, panels, *others)


def quantize_basis(mixture: Mixture, projection: Projection | None) -> QuantizedBasis:
    """Quantize the basis, if that is faster and the rounding is small beside every component."""
    if projection and HAS_PAIR_PRODUCTS and len(projection.mean) % (2 * VECTOR_WIDTH) == 0:
        basis, (weights, means, variances) = projection.basis.double(), mixture
        norms = basis.norm(dim=0).clamp(min=1e-30)
        point_norm = projection.mean.norm() + (weights @ (means**2 + variances)).sum().sqrt()
        if (ROUNDING_ERROR * point_norm * norms <= MAX_PROJECTION_ERROR * variances.sqrt()).all():
            halves = (basis * (QUANTIZED_NORM / norms)).round().short().unflatten(0, (2, -1))
            panels = pack_panels(halves.permute(1, 2, 0).contiguous().view(torch.int32)[..., 0])
            scales = pad_to_vector_width((norms / QUANTIZED_NORM**2).float()).numpy()
            return QuantizedBasis(panels, scales, np.zeros_like(scales))
    return FLOAT_BASIS


@inner
def project_quantized(
    points: NDArray,
    basis: QuantizedBasis,
    offset: NDArray,
    y: NDArray,
    norms: NDArray,
    pairs: NDArray,
) -> None:
    """Set y = points · basis + offset. `norms` (rows) and `pairs` (rows, F / 2) are workspace."""
    size, half, width = points.shape[1], points.shape[1] // 2, y.shape[1]
    for row in range(len(points)):
        squares = splat(0, VECTOR_WIDTH)
        for position in range(row * size, (row + 1) * size, VECTOR_WIDTH):
            values = load(points, position, VECTOR_WIDTH)
            squares = squares + values * values
        norms[row] = np.sqrt(reduce_sum(squares) + f32(1e-30))
    for row in range(len(points)):
        scale = f32(QUANTIZED_NORM) / norms[row]
        for i in range(0, half, VECTOR_WIDTH):
            low = load(points, row * size + i, VECTOR_WIDTH) * scale
            high = load(points, row * size + half + i, VECTOR_WIDTH) * scale
            store(pairs, row * half + i, pack_int16_pairs(low, high))
    multiply_panels(pairs[: len(points)].view(np.int32), basis.panels, basis.zeros, y)
    scales = basis.scales
    for row in range(len(points)):
        for d in range(0, width, VECTOR_WIDTH):
            product = convert_to_float(load(y, row * width + d, VECTOR_WIDTH)) * norms[row]
            product = product * load(scales, d, VECTOR_WIDTH)
            store(y, row * width + d, product + load(offset, d, VECTOR_WIDTH))


@inner
def compute_upper_bounds(
    y: NDArray,
    screen: ScreenTerms,
    constants: NDArray,
    bounds: NDArray,
    maxima: NDArray,
    norms: NDArray,
    workspace: NDArray,
) -> None:
    """Fill `bounds` with the logits of points `y` plus their errors, `error_bounds` · `norms`.

    `maxima` receives a lower bound on each row's largest logit. `workspace` must be at least as
    large as `y`.
    """
    padded_count = bounds.shape[1]
    _quantize_points(y, screen.input_scales, norms, workspace)
    multiply_panels(workspace[: len(y)].view(np.int32), screen.panels, screen.zeros, bounds)
    output_scales, error_bounds = screen.output_scales, screen.error_bounds
    for row in range(len(y)):
        lower_bound, norm = splat(-np.inf, VECTOR_WIDTH), splat(norms[row], VECTOR_WIDTH)
        for k in range(0, padded_count, VECTOR_WIDTH):
            product = convert_to_float(load(bounds, row * padded_count + k, VECTOR_WIDTH))
            logit = product * load(output_scales, k, VECTOR_WIDTH) * norm
            logit = logit + load(constants, k, VECTOR_WIDTH)
            error = load(error_bounds, k, VECTOR_WIDTH) * norm
            store(bounds, row * padded_count + k, logit + error)
            lower_bound = maximum(lower_bound, logit - error)
        maxima[row] = reduce_max(lower_bound)


@inner
def recompute_logit(y: NDArray, row: int, coefficients: NDArray, k: int) -> f32:
    """Return the float32 logit of one point and component, without its constant."""
    width, terms = y.shape[1], splat(0, VECTOR_WIDTH)
    for d in range(0, width, VECTOR_WIDTH):
        point, offset = load(y, row * width + d, VECTOR_WIDTH), 2 * k * width + d
        linear = load(coefficients, offset, VECTOR_WIDTH)
        terms = terms + (linear + load(coefficients, offset + width, VECTOR_WIDTH) * point) * point
    return reduce_sum(terms)


@inner
def _quantize_points(y: NDArray, input_scales: NDArray, norms: NDArray, pairs: NDArray) -> None:
    """Write each row's scaled (y, y²) as int16 `pairs` of `QUANTIZED_NORM`, and its norm."""
    width = y.shape[1]
    for row in range(len(y)):
        squares = splat(0, VECTOR_WIDTH)
        for d in range(0, width, VECTOR_WIDTH):
            point = load(y, row * width + d, VECTOR_WIDTH) * load(input_scales, d, VECTOR_WIDTH)
            square = point * point
            squares = squares + square * (square + 1)
        norms[row] = np.sqrt(reduce_sum(squares) + f32(1e-30))
    for row in range(len(y)):
        scale = f32(QUANTIZED_NORM) / norms[row]
        for d in range(0, width, VECTOR_WIDTH):
            point = load(y, row * width + d, VECTOR_WIDTH) * load(input_scales, d, VECTOR_WIDTH)
            packed = pack_int16_pairs(point * scale, point * scale * point)
            store(pairs, row * pairs.shape[1] + d, packed)
