"""Convert decoded images to the sRGB pixels from which features are computed."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from subcat_torch.data.color import convert_to_srgb
from subcat_torch.data.pixels import DecodedImage, crop_center, recover_8_bit, shrink_image
from subcat_torch.data.value_range import HEADROOM, ValueRange
from subcat_torch.utils.geometry import MAX_ASPECT_RATIO, compute_mosaic_indices

ROUNDING_TOLERANCE = 1e-3  # in 8-bit levels


class Views[Pixels](NamedTuple):
    """The inputs from which the features of one image are computed."""

    image: Pixels
    detail: Pixels | None = None  # a mosaic of patches at the source's full resolution


def render_image(decoded: DecodedImage, value_range: ValueRange, max_pixels: int | None) -> NDArray:
    """Return sRGB pixels.

    Args:
        decoded: The image.
        value_range: The sample values of black and white. An 8-bit image ignores it.
        max_pixels: The area to which a larger image is downscaled, or None for no limit.

    Returns:
        An array (H, W, 3) that may share memory with `decoded`. It is uint8 if 8 bits represent
        it exactly, and otherwise float32 with black at 0 and white at 1.
    """
    values = decoded.values
    black, white = value_range[::-1] if decoded.inverted else value_range
    if values.dtype != np.uint8 and decoded.decoding_version > 1:
        # Before resizing, which creates intermediate levels.
        original = recover_8_bit(values, black, white)
        values = values if original is None else original
    values = limit_size(values, max_pixels)
    if values.dtype != np.uint8:
        values = _normalize_values(values, black, white)
    values = np.ascontiguousarray(values)
    if decoded.profile:
        values = convert_to_srgb(values, decoded.profile)
    return cv2.cvtColor(values, cv2.COLOR_GRAY2RGB) if values.shape[2] == 1 else values


def render_views(
    decoded: DecodedImage, value_range: ValueRange, max_pixels: int | None, detail_side: int | None
) -> Views[NDArray]:
    """Return the result of `render_image`, and a mosaic if `detail_side` is not None."""
    image = render_image(decoded, value_range, max_pixels)
    if detail_side is None:
        return Views(image)
    return Views(image, render_image(extract_mosaic(decoded, detail_side), value_range, None))


def limit_size(values: NDArray, max_pixels: int | None) -> NDArray:
    """Crop `values` (H, W, C) to MAX_ASPECT_RATIO, and downscale it to the area `max_pixels`."""
    height, width = values.shape[:2]
    is_elongated = max(height, width) > MAX_ASPECT_RATIO * min(height, width)
    if not max_pixels or (height * width <= max_pixels and not is_elongated):
        return values
    values = crop_center(values, MAX_ASPECT_RATIO)
    return shrink_image(values, math.sqrt(max_pixels / values[..., 0].size))


def extract_mosaic(decoded: DecodedImage, side: int) -> DecodedImage:
    """Return a grid of unscaled patches with at most `side` × `side` pixels in total."""
    rows, columns = (compute_mosaic_indices(length, side) for length in decoded.values.shape[:2])
    # Faster than np.ix_, and `take` releases the GIL.
    return decoded._replace(values=decoded.values[rows].take(columns, 1))


def convert_to_uint8(pixels: NDArray) -> NDArray[np.uint8]:
    """Clip and quantize rendered pixels for display."""
    if pixels.dtype == np.uint8:
        return pixels
    return (pixels.clip(0, 1) * 255).round().astype(np.uint8)


def _normalize_values(values: NDArray, black: float, white: float) -> NDArray:
    scaled = ((values - np.float64(black)) / (white - black)).clip(-HEADROOM, 1 + HEADROOM)
    scaled, quantized = scaled.astype(np.float32), convert_to_uint8(scaled)
    # An exactly scaled copy of an 8-bit image gets the pixels of its original.
    return quantized if np.abs(scaled * 255 - quantized).max() < ROUNDING_TOLERANCE else scaled
