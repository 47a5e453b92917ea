"""Decoded pixel arrays, and the operations that decoding, scanning and rendering share."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from subcat_torch.config.dataset import DECODING_VERSION
from subcat_torch.data.errors import ImageDecodeError

STANDARD_BIT_DEPTHS = (8, 10, 12, 14, 16)
MAX_PIXEL_COUNT = 80_000_000
TOO_LARGE_REASON = (
    f"has more than {MAX_PIXEL_COUNT // 10**6} megapixels; downscale it or split it into tiles"
)
PROBE_PIXEL_COUNT = 2**12
MIN_LEVEL_COUNT = 8  # fewer distinct values do not show a regular spacing


class DecodedImage(NamedTuple):
    """An upright, opaque image in the sample type of its source."""

    values: NDArray  # (H, W, 1 or 3), of any real type
    white: int | None = None  # the maximum of the declared bit depth
    inverted: bool = False  # low values are bright
    profile: bytes | None = None  # the ICC profile that remains to be applied
    decoding_version: int = DECODING_VERSION


class RawImage(NamedTuple):
    """The output of a format's decoder, before the steps that all formats share."""

    image: DecodedImage
    profile: bytes | None = None  # not validated
    alpha: NDArray | None = None  # (H, W)
    premultiplied: bool = False
    no_data_marker: float | None = None


def check_dimensions(width: int, height: int, frame_count: int = 1) -> None:
    """Raise ImageDecodeError for more than MAX_PIXEL_COUNT pixels, or more than one frame."""
    if width * height > MAX_PIXEL_COUNT:
        raise ImageDecodeError(TOO_LARGE_REASON)
    if frame_count > 1:
        raise ImageDecodeError("has several pages or frames; save each as a separate file")


def shrink_image(values: NDArray, factor: float) -> NDArray:
    """Downscale `values` (H, W, C) by area averaging. A `factor` of 1 or more returns `values`."""
    if factor >= 1:
        return values
    if values.dtype not in (np.uint8, np.uint16, np.int16, np.float32):
        values = values.astype(np.float32)
    height, width = (max(1, round(side * factor)) for side in values.shape[:2])
    return np.atleast_3d(cv2.resize(values, (width, height), interpolation=cv2.INTER_AREA))


def crop_center(values: NDArray, max_aspect_ratio: int) -> NDArray:
    """Return the largest central view of `values` (H, W, C) within `max_aspect_ratio`."""
    max_side = max_aspect_ratio * min(values.shape[:2])
    top, left = (max(0, side - max_side) // 2 for side in values.shape[:2])
    return values[top : top + max_side, left : left + max_side]


def subsample_pixels(values: NDArray, pixel_count: int) -> NDArray:
    """Return a regular grid with at least about `pixel_count` of the pixels of `values`."""
    stride = max(1, math.isqrt(values[..., 0].size // pixel_count))
    return values[::stride, ::stride]


def find_standard_white(maximum: float, is_float: bool) -> int | None:
    """Return the white of the smallest standard bit depth that covers `maximum`, or None."""
    candidates = [1] * is_float + [2**bits - 1 for bits in STANDARD_BIT_DEPTHS]
    return next((white for white in candidates if maximum <= white), None)


def measure_level_spacing(values: NDArray) -> float:
    """Return the median difference between adjacent distinct values, or 0 if there are too few."""
    levels = np.unique(subsample_pixels(values, PROBE_PIXEL_COUNT)).astype(float)
    return float(np.median(np.diff(levels))) if len(levels) >= MIN_LEVEL_COUNT else 0


def recover_8_bit(values: NDArray, black: float, white: float) -> NDArray[np.uint8] | None:
    """Return the 8-bit original of `values` (H, W, C), or None if they have finer levels.

    Multiplying by 16, scaling by 4095/255, replicating bits and aligning to the most significant
    bit all put level k into the k-th of 256 equal bins between `black` and `white`, and leave one
    value in each bin.
    """
    # The probe rejects an image with finer levels without a pass over all its pixels.
    if _assign_bins(subsample_pixels(values, PROBE_PIXEL_COUNT), black, white) is None:
        return None
    return _assign_bins(values, black, white)


def _assign_bins(values: NDArray, black: float, white: float) -> NDArray[np.uint8] | None:
    if float(values.min()) < min(black, white) or float(values.max()) > max(black, white):
        return None
    bins = np.empty(values.shape, np.uint8)
    value_by_bin = np.zeros(256, values.dtype)
    block_count = min(len(values), 1 + values.size // 2**20)  # bounds the float64 temporaries
    blocks = list(zip(*(np.array_split(a, block_count) for a in (values, bins)), strict=True))
    for block, block_bins in blocks:
        block_bins[:] = ((block - np.float64(black)) * 256 / (white - black)).clip(0, 255)
        value_by_bin[block_bins] = block
    is_exact = all((value_by_bin[block_bins] == block).all() for block, block_bins in blocks)
    return bins if is_exact else None
