"""Convert pixels to sRGB, and build ICC profiles for color spaces declared by parameters.

A profile that is damaged, or that describes another color model than the pixels have, is ignored.
A profile of None stands for sRGB.
"""

from collections.abc import Callable
from functools import lru_cache
from io import BytesIO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

INTENT = ImageCms.Intent.RELATIVE_COLORIMETRIC
FLAGS = ImageCms.Flags.BLACKPOINTCOMPENSATION
CACHED_PROFILE_COUNT = 32
SRGB_TOLERANCE = 2  # in 8-bit levels; the sRGB profiles of different vendors differ by rounding
UINT16_MAX = 65535

Chromaticities = tuple[float, ...]  # CIE x and y of white, red, green and blue

D65 = (0.3127, 0.3290)
ILLUMINANT_C = (0.310, 0.316)
SRGB_CHROMATICITIES = (*D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
ADOBE_RGB_CHROMATICITIES = (*D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
ADOBE_RGB_GAMMA = 563 / 256
P3_PRIMARIES = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
HDR_WHITE_NITS = 203  # the diffuse white of ITU-R BT.2408; brighter values are clipped
TABLE_LENGTH = 4096

# By the ColourPrimaries code point of ITU-T H.273.
CICP_CHROMATICITIES: dict[int, Chromaticities] = {
    4: (*ILLUMINANT_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*D65, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06),
    **dict.fromkeys((6, 7), (*D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070)),
    8: (*ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *P3_PRIMARIES),
    12: (*D65, *P3_PRIMARIES),
    22: (*D65, 0.630, 0.340, 0.295, 0.605, 0.155, 0.077),
}


def requires_conversion(values: NDArray, profile: bytes) -> bool:
    """Return whether `profile` is valid for `values` (H, W, 1 or 3) and differs from sRGB."""
    if _is_gray_profile(profile):
        # Some decoders expand gray to three equal channels.
        return _build_gray_table(profile) is not None and bool((values == values[..., :1]).all())
    return values.shape[2] == 3 and _build_rgb_transform(profile) is not None


def convert_to_srgb(pixels: NDArray, profile: bytes) -> NDArray:
    """Convert uint8 pixels, or float32 pixels in [0, 1], for which `requires_conversion` holds."""
    if pixels.dtype == np.uint8 and not _is_gray_profile(profile):
        transform = _build_rgb_transform(profile)
        assert transform is not None
        return np.array(transform.apply(Image.fromarray(pixels)))
    table = _build_gray_table(profile) if _is_gray_profile(profile) else None
    if table is not None and pixels.dtype == np.uint8:
        return cv2.LUT(pixels, _quantize_gray_table(table)).reshape(pixels.shape)
    levels = (pixels.clip(0, 1) * UINT16_MAX).round().astype(np.uint16)
    converted = _transform_uint16(levels, profile) if table is None else table[levels]
    return converted / np.float32(UINT16_MAX)


def convert_cmyk_to_srgb(image: Image.Image, profile: bytes | None) -> NDArray[np.uint8]:
    """Convert a CMYK image to (H, W, 3) through `profile` if it is valid, or else as 1 − CMY."""
    transform = _build_transform(profile, "CMYK") if profile else None
    return np.array(transform.apply(image) if transform else image.convert("RGB"))


def _is_gray_profile(profile: bytes) -> bool:
    return profile[16:20] == b"GRAY"  # the data color space in the ICC header


@lru_cache(CACHED_PROFILE_COUNT)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    srgb = ImageCms.createProfile("sRGB")
    try:
        return ImageCms.buildTransform(BytesIO(profile), srgb, mode, "RGB", INTENT, FLAGS)
    except ImageCms.PyCMSError:
        return None


@lru_cache(CACHED_PROFILE_COUNT)
def _build_rgb_transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is invalid or equivalent to sRGB."""
    if (transform := _build_transform(profile, "RGB")) is None:
        return None
    lattice = np.mgrid[0:256:17, 0:256:17, 0:256:17].reshape(3, 64, 64).T.astype(np.uint8)
    converted = np.array(transform.apply(Image.fromarray(lattice)))
    return transform if _is_useful_conversion(lattice, converted) else None


@lru_cache(CACHED_PROFILE_COUNT)
def _build_gray_table(profile: bytes) -> NDArray[np.uint16] | None:
    """Return the sRGB value of each 16-bit level, or None as `_build_rgb_transform` does."""
    if _build_transform(profile, "L") is None:
        return None
    table = _transform_uint16(np.arange(UINT16_MAX + 1, dtype=np.uint16)[None], profile)[0, :, 1]
    return table if _is_useful_conversion(np.arange(256), _quantize_gray_table(table)) else None


def _quantize_gray_table(table: NDArray[np.uint16]) -> NDArray[np.uint8]:
    return (table[::257] / 257).round().astype(np.uint8)


def _is_useful_conversion(source: NDArray, converted: NDArray) -> bool:
    """Reject the identity, and a profile whose zeroed tables map all colors to nearly one."""
    return bool(np.abs(source.astype(int) - converted).max() > SRGB_TOLERANCE) and bool(
        np.ptp(converted) > 127
    )


def _transform_uint16(values: NDArray[np.uint16], profile: bytes) -> NDArray[np.uint16]:
    from imagecodecs import cms_profile, cms_transform  # Pillow transforms only 8-bit samples

    return cms_transform(
        values,
        profile,
        cms_profile("srgb"),
        colorspace="gray" if values.ndim == 2 else "rgb",
        planar=False,
        outcolorspace="rgb",
        intent=int(INTENT),
        flags=int(FLAGS | ImageCms.Flags.NOOPTIMIZE),  # the optimized grid is coarser than 8 bits
    )


def _linearize_srgb(signal: NDArray) -> NDArray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _linearize_bt709(signal: NDArray) -> NDArray:
    return np.where(signal < 0.081, signal / 4.5, ((signal + 0.099) / 1.099) ** (1 / 0.45))


def _linearize_pq(signal: NDArray) -> NDArray:
    power = signal ** (32 / 2523)
    ratio = (power - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * power)
    return 10000 / HDR_WHITE_NITS * ratio ** (8192 / 1305)


def _linearize_hlg(signal: NDArray) -> NDArray:
    upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene_light = np.where(signal <= 0.5, signal**2 / 3, upper)
    return 1000 / HDR_WHITE_NITS * scene_light**1.2  # a 1000-nit display, channel by channel


Transfer = Callable[[NDArray], NDArray] | float  # a linearizing function, or an exponent

# By the TransferCharacteristics code point of ITU-T H.273.
CICP_TRANSFERS: dict[int, Transfer] = {
    **dict.fromkeys((1, 6, 14, 15), _linearize_bt709),
    4: 2.2,
    5: 2.8,
    8: 1.0,
    16: _linearize_pq,
    18: _linearize_hlg,
}


def build_cicp_profile(primaries_code: int, transfer_code: int, is_gray: bool) -> bytes | None:
    """Return the profile for H.273 code points. Unsupported code points take sRGB's values."""
    return build_profile(
        CICP_CHROMATICITIES.get(primaries_code), CICP_TRANSFERS.get(transfer_code), is_gray
    )


@lru_cache(CACHED_PROFILE_COUNT)
def build_profile(
    chromaticities: Chromaticities | None, transfer: Transfer | None, is_gray: bool
) -> bytes | None:
    """Return an RGB or gray profile. A parameter that is None takes sRGB's value."""
    if transfer is None and (is_gray or chromaticities is None):
        return None
    from imagecodecs import CmsError, cms_profile

    signal, transfer = np.linspace(0, 1, TABLE_LENGTH), transfer or _linearize_srgb
    linear = transfer(signal) if callable(transfer) else signal**transfer
    points = np.reshape(chromaticities or SRGB_CHROMATICITIES, (4, 2))
    white, *primaries = np.c_[points, np.ones(4)].tolist()  # as xyY
    try:
        return cms_profile(
            "gray" if is_gray else "rgb",
            whitepoint=white,
            primaries=None if is_gray else np.ravel(primaries).tolist(),
            transferfunction=(linear.clip(0, 1) * UINT16_MAX).round().astype(np.uint16),
        )
    except (CmsError, ValueError):  # degenerate chromaticities
        return None
