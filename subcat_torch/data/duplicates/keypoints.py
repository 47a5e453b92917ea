"""SIFT-like keypoints of a thumbnail, from Numba kernels that release the GIL.

The detector is Lowe's (IJCV 2004): extrema of differences of Gaussians (DoG) that are not on
edges. Unlike `cv2.SIFT`, it keeps every level at the thumbnail's resolution, describes only the
strongest extrema, and pools the gradients of a small resampled patch.

The kernels only loop over arrays that the caller allocates, which keeps compilation short. A level
is a flat padded image, so that each filter is one vectorized loop.
"""

import math
from typing import Any

import cv2
import numpy as np
from numba import njit
from numpy.typing import NDArray

from subcat_torch.utils.jit import compile_kernel

MAX_KEYPOINT_COUNT = 64
INPUT_SCALE, BASE_SCALE = 0.4, 0.8  # Gaussian deviations of the input and of level 0, in pixels
LEVEL_COUNT, LEVELS_PER_OCTAVE = 10, 3
MAX_MAGNITUDE = 3.2  # of the input; highlights are clipped
MIN_RESPONSE = np.float32(0.02)
MAX_CURVATURE_RATIO = 10
PADDING = 12  # pixels; the radius of the widest filter
MARGIN = 2  # pixels of the thumbnail that have no keypoints
PATCH_SIDE = 10  # samples; the outer ones have no gradient
PATCH_SIZE = PATCH_SIDE**2
ORIENTATION_SPACING, DESCRIPTOR_SPACING = 0.9, 1.4  # between samples, in keypoint scales
ORIENTATION_BIN_COUNT, MIN_PEAK_RATIO = 24, 0.8
CELLS_PER_SIDE, DESCRIPTOR_BIN_COUNT = 4, 4
DESCRIPTOR_LENGTH = CELLS_PER_SIDE**2 * DESCRIPTOR_BIN_COUNT
_BINS = np.arange(DESCRIPTOR_LENGTH).reshape(CELLS_PER_SIDE, CELLS_PER_SIDE, -1)
_MIRRORED_BINS = _BINS[::-1, :, -np.arange(DESCRIPTOR_BIN_COUNT)]
_BIN_ORDER = np.append(_BINS[: CELLS_PER_SIDE // 2], _MIRRORED_BINS[: CELLS_PER_SIDE // 2])

_Pooling = tuple[NDArray, NDArray]  # see `_build_pooling`

_OPTIONS: dict[str, Any] = {"fastmath": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_kernel = compile_kernel(**_OPTIONS)
_inner = njit(no_cpython_wrapper=True, **_OPTIONS)


def _build_filters() -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return the right half (4) and the dilation of the Gaussian that derives each level."""
    levels = np.arange(LEVEL_COUNT)
    variances = np.append(INPUT_SCALE, BASE_SCALE * 2 ** (levels / LEVELS_PER_OCTAVE)) ** 2
    dilations = 2 ** ((levels - 1).clip(0) // LEVELS_PER_OCTAVE)
    taps = np.exp(-((np.arange(4) * dilations[:, None]) ** 2) / (2 * np.diff(variances)[:, None]))
    return (taps / (2 * taps.sum(1, keepdims=True) - 1)).astype(np.float32), dilations


def _build_pooling(bin_count: int, half_width: float, profiles: NDArray) -> _Pooling:
    """Return the orientation bins (B, 3) and the cells' weights of the rows that have gradients.

    A bin is a unit vector, and the cosine of the angle `half_width` at which its response is 0.
    `profiles` are the factors of the weights along each axis.
    """
    angles = np.arange(bin_count) * 2 * np.pi / bin_count
    bins = np.array([(np.cos(a), np.sin(a), np.cos(half_width)) for a in angles], np.float32)
    return bins, np.kron(profiles, np.pad(profiles, ((0, 0), (1, 1)))).astype(np.float32)


_FILTERS = _build_filters()
_POSITIONS = np.linspace(-1, 1, 2 * PATCH_SIDE - 3)[None, 1::2]  # of gradients; the patch is ±1
_CELL_CENTERS = np.linspace(-1, 1, 2 * CELLS_PER_SIDE + 1)[1::2, None]
_CELL_PROFILES = (1 - abs(_POSITIONS - _CELL_CENTERS) * CELLS_PER_SIDE / 2).clip(0)
_POOLINGS = (
    _build_pooling(ORIENTATION_BIN_COUNT, np.pi / 6, np.exp(-3 * _POSITIONS**2)),
    _build_pooling(DESCRIPTOR_BIN_COUNT, np.pi / 2, _CELL_PROFILES * np.exp(-(_POSITIONS**2) / 2)),
)
_PATCH_GRID = (np.indices((PATCH_SIDE,) * 2).reshape(2, -1) - (PATCH_SIDE - 1) / 2).astype("f4")
_GRADIENT_COUNT = PATCH_SIZE - 2 * PATCH_SIDE


def detect_keypoints(thumbnail: NDArray[np.float32]) -> tuple[NDArray, NDArray[np.uint8]]:
    """Find and describe at most `MAX_KEYPOINT_COUNT` keypoints, the strongest first.

    Args:
        thumbnail: Intensities (H, W) with zero mean and unit variance.

    Returns:
        The frames (K, 4): x, y, and the vector whose length and angle are the keypoint's scale and
        orientation. The descriptors (K, DESCRIPTOR_LENGTH): RootSIFT with the norm 255, ordered
        so that mirroring the image swaps the two halves.
    """
    padded = cv2.copyMakeBorder(
        thumbnail, PADDING, PADDING, PADDING, PADDING, cv2.BORDER_REFLECT_101
    )
    image, width = padded.ravel(), padded.shape[1]
    levels, differences = (np.empty((n, len(image)), np.float32) for n in (LEVEL_COUNT, 3))
    extrema = np.empty((thumbnail.size, 4), np.float32)
    count = _find_extrema(image, width, *_FILTERS, levels, differences, extrema)
    strongest = extrema[(-extrema[:count, 3]).argsort(kind="stable")[:MAX_KEYPOINT_COUNT]]
    frames = np.empty((MAX_KEYPOINT_COUNT, 4), np.float32)
    descriptors = np.empty((MAX_KEYPOINT_COUNT, DESCRIPTOR_LENGTH), np.uint8)
    scratch = np.empty((7, PATCH_SIZE), np.float32)
    count = _describe_extrema(levels, width, strongest, *_POOLINGS, scratch, frames, descriptors)
    return frames[:count], descriptors[:count]


@_kernel
def _find_extrema(
    image: NDArray,
    width: int,
    taps: NDArray,
    dilations: NDArray,
    levels: NDArray,
    differences: NDArray,
    extrema: NDArray,
) -> int:
    """Fill `levels`, write each extremum's x, y, level and response, and return their number.

    `differences` is a ring buffer of three, and `image` is overwritten.
    """
    for i in range(len(image)):
        image[i] = min(max(image[i], np.float32(-MAX_MAGNITUDE)), np.float32(MAX_MAGNITUDE))
    previous = image
    count: Any = np.int64(0)  # a literal 0 would compile `_append_extrema` twice
    for level in range(LEVEL_COUNT):
        current, difference = levels[level], differences[level % 3]
        _convolve_flat(previous, taps[level], dilations[level] * width, difference)
        _convolve_flat(difference, taps[level], dilations[level], current)
        for i in range(len(image)):
            difference[i] = current[i] - previous[i]
        if level >= 3:
            count = _append_extrema(differences, level - 1, width, image, extrema, count)
        previous = current
    return count


@_inner
def _convolve_flat(source: NDArray, taps: NDArray, stride: int, target: NDArray) -> None:
    """Apply a symmetric filter of radius 3, and copy the ends where it does not fit."""
    tail, target_tail = source[-3 * stride :], target[-3 * stride :]
    for i in range(3 * stride):
        target[i], target_tail[i] = source[i], tail[i]
    w0, w1, w2, w3 = taps[0], taps[1], taps[2], taps[3]
    a, b, c, d = source[stride:], source[2 * stride :], source[3 * stride :], source[4 * stride :]
    e, f, output = source[5 * stride :], source[6 * stride :], target[3 * stride :]
    for i in range(len(f)):
        output[i] = w0 * c[i] + w1 * (b[i] + d[i]) + w2 * (a[i] + e[i]) + w3 * (source[i] + f[i])


@_inner
def _append_extrema(
    differences: NDArray, level: int, width: int, prominences: NDArray, extrema: NDArray, count: int
) -> int:
    """Append those of the difference that ends at `level`, and return the new `count`."""
    border, dog = PADDING + MARGIN, differences[level % 3]
    start = border * width
    size = len(dog) - 2 * start
    center, left, right = dog[start:], dog[start - 1 :], dog[start + 1 :]
    up, down = dog[start - width :], dog[start + width :]
    finer, coarser = differences[(level - 1) % 3][start:], differences[(level + 1) % 3][start:]
    for i in range(size):
        neighbors = left[i], right[i], up[i], down[i], finer[i], coarser[i]
        high, low = max(max(neighbors), MIN_RESPONSE), min(min(neighbors), -MIN_RESPONSE)
        prominences[i] = max(center[i] - high, low - center[i])
    for i in range(size):
        if prominences[i] <= 0 or not border <= i % width < width - border:
            continue
        value = np.float64(center[i])  # so that no second difference is rounded to 0
        corners = (up[i - 1], up[i + 1], down[i - 1], down[i + 1])
        dx, dxx = (right[i] - left[i]) / 2, right[i] - 2 * value + left[i]
        dy, dyy = (down[i] - up[i]) / 2, down[i] - 2 * value + up[i]
        ds, dss = (coarser[i] - finer[i]) / 2, coarser[i] - 2 * value + finer[i]
        dxy = (corners[0] - corners[1] - corners[2] + corners[3]) / 4
        determinant, ratio = dxx * dyy - dxy**2, MAX_CURVATURE_RATIO
        is_edge = ratio * (dxx + dyy) ** 2 >= (ratio + 1) ** 2 * determinant
        if is_edge or min(corners) <= value <= max(corners) or count == len(extrema):
            continue
        # The vertex of the quadratic through the neighbors.
        x, y = (dxy * dy - dyy * dx) / determinant, (dxy * dx - dxx * dy) / determinant
        extrema[count, 0], extrema[count, 1] = i % width + x, border + i // width + y
        extrema[count, 2] = level - 1 - ds / dss
        extrema[count, 3] = abs(value + (dx * x + dy * y - ds**2 / dss) / 2)
        count += 1
    return count


@_kernel
def _describe_extrema(
    levels: NDArray,
    width: int,
    extrema: NDArray,
    by_angle: _Pooling,
    by_cell: _Pooling,
    scratch: NDArray,
    frames: NDArray,
    descriptors: NDArray,
) -> int:
    """Write a keypoint for each dominant orientation of each extremum, and return their number."""
    count, histogram, descriptor = 0, scratch[5][:ORIENTATION_BIN_COUNT], scratch[6]
    for index in range(len(extrema)):
        x, y, level = extrema[index, 0], extrema[index, 1], extrema[index, 2]
        image, scale = levels[int(level + 0.5)], BASE_SCALE * 2 ** (level / LEVELS_PER_OCTAVE)
        _sample_gradients(image, width, x, y, ORIENTATION_SPACING * scale, 0.0, scratch)
        _pool_gradients(scratch, by_angle, histogram)
        maximum = 0.0
        for i in range(ORIENTATION_BIN_COUNT):
            maximum = max(maximum, histogram[i])
        for i in range(ORIENTATION_BIN_COUNT):
            left, peak, right = histogram[i - 2], np.float64(histogram[i - 1]), histogram[i]
            if peak < MIN_PEAK_RATIO * maximum or peak <= left or peak < right:
                continue
            vertex = i - 1 + (left - right) / (2 * ((left - peak) + (right - peak)))
            angle = vertex * 2 * math.pi / ORIENTATION_BIN_COUNT
            u, v = scale * math.cos(angle), scale * math.sin(angle)
            spacing = DESCRIPTOR_SPACING
            _sample_gradients(image, width, x, y, spacing * u, spacing * v, scratch)
            factor = np.float32(255**2 / _pool_gradients(scratch, by_cell, descriptor))
            for j in range(DESCRIPTOR_LENGTH):
                descriptors[count, j] = math.sqrt(factor * descriptor[_BIN_ORDER[j]]) + 0.5
            frames[count, 0], frames[count, 1] = x - PADDING, y - PADDING
            frames[count, 2], frames[count, 3] = u, v
            count += 1
            if count == MAX_KEYPOINT_COUNT:
                return count
    return count


@_inner
def _sample_gradients(
    image: NDArray, width: int, x: float, y: float, u: float, v: float, scratch: NDArray
) -> None:
    """Write the gradients of the patch whose x step is (u, v) to rows 1 to 3 of `scratch`."""
    patch, dx, dy, magnitudes = scratch[0], scratch[1], scratch[2], scratch[3]
    step_x, step_y, low = np.float32(u), np.float32(v), np.float32(PADDING)
    max_x, max_y = np.float32(width - PADDING - 1), np.float32(len(image) // width - PADDING - 1)
    for i in range(PATCH_SIZE):  # dx and dy first hold the sample positions
        row, column = _PATCH_GRID[0, i], _PATCH_GRID[1, i]
        dx[i] = min(max(x + step_x * column - step_y * row, low), max_x)
        dy[i] = min(max(y + step_y * column + step_x * row, low), max_y)
    right, down, diagonal = image[1:], image[width:], image[width + 1 :]
    for i in range(PATCH_SIZE):
        left, top = np.floor(dx[i]), np.floor(dy[i])
        j = np.uint32(top * np.float32(width) + left)
        upper = image[j] + (dx[i] - left) * (right[j] - image[j])
        lower = down[j] + (dx[i] - left) * (diagonal[j] - down[j])
        patch[i] = upper + (dy[i] - top) * (lower - upper)
    for i in range(_GRADIENT_COUNT):
        dx[i] = patch[i + PATCH_SIDE + 1] - patch[i + (PATCH_SIDE - 1)]
        dy[i] = patch[i + 2 * PATCH_SIDE] - patch[i]
        magnitudes[i] = math.sqrt(dx[i] * dx[i] + dy[i] * dy[i])


@_inner
def _pool_gradients(scratch: NDArray, pooling: _Pooling, histograms: NDArray) -> float:
    """Write the response of each orientation bin in each cell, and return their sum."""
    dx, dy, magnitudes, responses = scratch[1], scratch[2], scratch[3], scratch[4]
    (bins, weights), total = pooling, 1e-20
    for b in range(len(bins)):
        cos, sin, cutoff = bins[b, 0], bins[b, 1], bins[b, 2]
        for i in range(_GRADIENT_COUNT):
            responses[i] = max(cos * dx[i] + sin * dy[i] - cutoff * magnitudes[i], np.float32(0))
        for cell in range(len(weights)):
            value = np.float32(0)
            for i in range(_GRADIENT_COUNT):
                value += weights[cell, i] * responses[i]
            histograms[cell * len(bins) + b] = value
            total += float(value)
    return total
