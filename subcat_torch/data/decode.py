"""Decode image files. The content identifies the format, and each format has one decoder."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.ImageOps import exif_transpose

from subcat_torch.config.dataset import DECODING_VERSION
from subcat_torch.data.color import convert_cmyk_to_srgb, convert_to_srgb, requires_conversion
from subcat_torch.data.color_metadata import find_heic_profile, find_profile, split_png_color_chunks
from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.data.pixels import (
    TOO_LARGE_REASON,
    DecodedImage,
    RawImage,
    check_dimensions,
    find_standard_white,
)
from subcat_torch.errors import get_first_line

UNKNOWN_FORMAT_REASON = "is damaged, or is not a JPEG, PNG, TIFF, BMP, WebP or HEIC"
CONVENTIONAL_NO_DATA_MARKERS = (-999, -9999, -32767, -32768, -99999, -999999, -(2**31))
MIN_FLOAT_MARKER = 1e30  # larger magnitudes stand for the limits of the float type

# simplejpeg reports libjpeg's warnings only as text. `_is_jpeg_data_lost` alone interprets it.
LIBJPEG_DATA_LOSS = re.compile("premature end|bad Huffman|instead of RST")
LIBJPEG_TRAILING_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
MAX_JPEG_TRAILING_BYTES = 64  # some cameras append a few bytes, or any number of zeros
# APP0, the tables, the frame headers, the restart interval and comments.
JPEG_PLAIN_MARKERS = {bytes([0xFF, code]) for code in b"\xe0\xdb\xc4\xc0\xc1\xc2\xdd\xfe"}
JPEG_COLOR_SPACES = {"Gray": "GRAY", "YCbCr": "RGB"}  # simplejpeg's output, by the stored space


def decode_image(
    content: bytes | RawImage, decoding_version: int = DECODING_VERSION
) -> DecodedImage:
    """Decode an image, fill its no-data samples and composite it on white.

    Args:
        content: The bytes of a file, or the pixels of an image in memory, which are not modified.
        decoding_version: Version 1 ignores gray and RGB profiles and finite no-data markers.

    Raises:
        ImageDecodeError: The image is damaged, too large or in an unsupported format.
    """
    with translate_codec_errors():
        raw = content if isinstance(content, RawImage) else _find_format(content).decode(content)
        return _finish_decoding(raw, decoding_version)


@contextmanager
def translate_codec_errors() -> Iterator[None]:
    """Raise the exceptions of image libraries as ImageDecodeError."""
    try:
        yield
    except (ImageDecodeError, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError:
        raise ImageDecodeError(TOO_LARGE_REASON) from None
    except UnidentifiedImageError:
        raise ImageDecodeError(UNKNOWN_FORMAT_REASON) from None
    except Exception as error:  # each codec has different exception types
        raise ImageDecodeError(f"is damaged ({get_first_line(error).rstrip('.')})") from None


# Decoders


def _decode_tiff(content: bytes) -> RawImage:
    from subcat_torch.data.tiff import decode_tiff  # tifffile is slow to import

    return decode_tiff(content)


def _decode_heic(content: bytes) -> RawImage:
    from pillow_heif import open_heif

    file = open_heif(content, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    check_dimensions(file.size[0], file.size[1], len(file))
    values = np.atleast_3d(np.array(file))  # libheif has applied the orientation
    channel_count = 1 if values.shape[2] < 3 else 3
    image = DecodedImage(values[..., :channel_count], 2 ** file.info["bit_depth"] - 1)
    profile = find_heic_profile(file.info, is_gray=channel_count == 1)
    alpha = values[..., channel_count] if file.has_alpha else None
    return RawImage(image, profile, alpha, file.premultiplied_alpha)


def _decode_jpeg(content: bytes) -> RawImage:
    """Use simplejpeg, which alone reports lost data. It only validates what it cannot convert."""
    # Pillow parses a header for as long as it takes to decode a small image, and holds the GIL.
    if _has_plain_jpeg_header(content):
        with suppress(ValueError, KeyError):  # the code below reports or tolerates the defect
            height, width, stored_space, _ = simplejpeg.decode_jpeg_header(content)
            color_space = JPEG_COLOR_SPACES[stored_space]
            check_dimensions(width, height)
            return RawImage(DecodedImage(simplejpeg.decode_jpeg(content, color_space, strict=True)))
    with _open_header(content, "JPEG") as header:
        profile = find_profile(content, header)
        try:
            if header.mode != "CMYK" and _is_stored_upright(header):
                color_space = "GRAY" if header.mode == "L" else "RGB"
                values = simplejpeg.decode_jpeg(content, color_space, strict=True)
                return RawImage(DecodedImage(values), profile)
            simplejpeg.decode_jpeg(content, "GRAY", min_height=1, min_width=1, strict=True)
        except ValueError as error:
            if _is_jpeg_data_lost(str(error), content):
                raise
        return _decode_pixels(content, header, profile, use_opencv=True)


def _has_plain_jpeg_header(content: bytes) -> bool:
    """Return whether no segment before the first scan can hold an orientation or a profile."""
    offset = 2
    while (marker := content[offset : offset + 2]) in JPEG_PLAIN_MARKERS:
        offset += 2 + int.from_bytes(content[offset + 2 : offset + 4])
    return marker == b"\xff\xda"


def _is_jpeg_data_lost(libjpeg_message: str, content: bytes) -> bool:
    match = LIBJPEG_TRAILING_BYTES.search(libjpeg_message)
    trailing_count = int(match[1]) if match else 0
    return bool(LIBJPEG_DATA_LOSS.search(libjpeg_message)) or (
        trailing_count > MAX_JPEG_TRAILING_BYTES
        and bytes(trailing_count) + b"\xff\xd9" not in content
    )


def _is_stored_upright(header: Any) -> bool:
    try:
        return "exif" not in header.info or header.getexif().get(ExifTags.Base.Orientation) == 1
    except Exception:  # Pillow raises many types for malformed EXIF data, which OpenCV ignores
        return False


def _decode_png(content: bytes) -> RawImage:
    content, color_chunks = split_png_color_chunks(content)
    with _open_header(content, "PNG") as header:
        profile = find_profile(content, header, color_chunks)
        raw = _decode_pixels(content, header, profile, use_opencv=True)
    return raw._replace(image=raw.image._replace(white=_read_png_white(content, raw.image.values)))


def _read_png_white(content: bytes, values: NDArray) -> int | None:
    """Return the white that an sBIT chunk declares.

    The standard aligns samples to the most significant bit, but some cameras align them to the
    least significant. The unused bits of a dark standard image hold only rounding, which
    distinguishes the two.
    """
    offset = content.find(b"sBIT", 0, content.find(b"IDAT"))
    if values.dtype != np.uint16 or offset < 0 or not 8 <= (bits := content[offset + 4]) < 16:
        return None
    is_lsb_aligned = values.max() < 2**bits and (values % 2 ** (16 - bits)).max() > 1
    return 2 ** (bits if is_lsb_aligned else 16) - 1


def _decode_netpbm(content: bytes) -> RawImage:
    with _open_header(content, "PPM") as header:
        tile = header.tile[0]
        white = tile.args[-1] if tile.codec_name.startswith("ppm") else None
        # A maximum of 255 or 65535 adds nothing to the sample type.
        if not isinstance(white, int) or white in (255, 65535):
            white = None
        # Pillow scales fewer than 8 bits to 255, but truncates more than 8.
        raw = _decode_pixels(content, header, None, use_opencv=not (white and white < 255))
    return raw._replace(image=raw.image._replace(white=white))


def _decode_generic(pillow_format: str, content: bytes, use_opencv: bool = False) -> RawImage:
    with _open_header(content, pillow_format) as header:
        return _decode_pixels(content, header, find_profile(content, header), use_opencv)


@contextmanager
def _open_header(content: bytes, pillow_format: str) -> Iterator[Any]:
    with Image.open(BytesIO(content), formats=[pillow_format]) as header:
        # The additional frames of a camera's JPEG (an MPO) are previews, depth maps and gain maps.
        frame_count = 1 if header.format == "MPO" else getattr(header, "n_frames", 1)
        check_dimensions(*header.size, frame_count)
        yield header


def _decode_pixels(
    content: bytes, header: Any, profile: bytes | None, use_opencv: bool
) -> RawImage:
    """OpenCV is faster than Pillow, and preserves 16-bit color. Pillow handles CMYK and alpha."""
    if header.mode == "CMYK" or not use_opencv:
        return convert_pillow_pixels(exif_transpose(header), profile)
    alpha = None
    if header.has_transparency_data:
        alpha = np.array(exif_transpose(header).convert("RGBA"))[..., 3]
    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR  # these apply the EXIF orientation
    values = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if values is None:
        raise EOFError("its pixel data is corrupt or truncated")
    if values.ndim == 3:
        cv2.cvtColor(values, cv2.COLOR_BGR2RGB, dst=values)
    return RawImage(DecodedImage(np.atleast_3d(values)), profile, alpha)


def convert_pillow_pixels(image: Image.Image, profile: bytes | None) -> RawImage:
    """Convert an upright PIL image with 8 bits per sample. Pillow may modify its palette."""
    if image.mode == "CMYK":
        return RawImage(DecodedImage(convert_cmyk_to_srgb(image, profile)))
    if not image.has_transparency_data:
        return RawImage(DecodedImage(np.array(image.convert("RGB"))), profile)
    rgba = np.array(image.convert("RGBA"))
    return RawImage(DecodedImage(rgba[..., :3]), profile, rgba[..., 3])


class ImageFormat(NamedTuple):
    """A file format."""

    signature: bytes  # a regular expression for the start of the file
    decode: Callable[[bytes], RawImage]


# By Pillow's name for the format. The first matching signature applies.
FORMATS = {
    "JPEG": ImageFormat(rb"\xff\xd8\xff", _decode_jpeg),
    "PNG": ImageFormat(rb"\x89PNG", _decode_png),
    "TIFF": ImageFormat(rb"II[*+]\x00|MM\x00[*+]", _decode_tiff),
    "HEIF": ImageFormat(rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)", _decode_heic),
    "AVIF": ImageFormat(rb"....ftyp", partial(_decode_generic, "AVIF")),
    "WEBP": ImageFormat(rb"RIFF", partial(_decode_generic, "WEBP")),
    "BMP": ImageFormat(rb"BM", partial(_decode_generic, "BMP")),
    "GIF": ImageFormat(rb"GIF8", partial(_decode_generic, "GIF")),
    "PPM": ImageFormat(rb"P", _decode_netpbm),
    "JPEG2000": ImageFormat(
        rb"\xff\x4f\xff\x51|....jP  ", partial(_decode_generic, "JPEG2000", use_opencv=True)
    ),
}


def _find_format(content: bytes) -> ImageFormat:
    for image_format in FORMATS.values():
        if re.match(image_format.signature, content, re.DOTALL):
            return image_format
    raise ImageDecodeError(UNKNOWN_FORMAT_REASON)


# Steps that all formats share


def _finish_decoding(raw: RawImage, version: int) -> DecodedImage:
    profile, marker = (raw.profile, raw.no_data_marker) if version > 1 else (None, None)
    values = _fill_no_data(raw.image.values, marker, find_markers=version > 1)
    image = raw.image._replace(values=values, decoding_version=version)
    if profile and requires_conversion(values, profile):
        image = image._replace(profile=profile)
    return image if raw.alpha is None else _composite_alpha(image, raw.alpha, raw.premultiplied)


def _fill_no_data(values: NDArray, declared_marker: float | None, find_markers: bool) -> NDArray:
    """Replace no-data in `values` (H, W, C) by the channel's median, or by 0 if there is none.

    The median adds the least contrast, and is a value that the image already has. With
    `find_markers`, conventional markers count even if they are not declared.
    """
    if declared_marker is None and values.dtype.kind not in "fi":
        return values
    limits = np.array([values.min(), values.max()], float)
    may_have_marker = (
        not (np.abs(limits) < MIN_FLOAT_MARKER).all() or limits[0] in CONVENTIONAL_NO_DATA_MARKERS
    )
    if declared_marker is None and not may_have_marker:
        return values
    missing = ~np.isfinite(values)
    if declared_marker is not None:
        with np.errstate(over="ignore"):  # a marker that the type cannot hold matches nothing
            marked = values == declared_marker
        # In an unsigned color image, a single channel at 0 or at its maximum is an ordinary color.
        missing |= marked.all(2, keepdims=True) if values.dtype.kind == "u" else marked
    if find_markers and may_have_marker:
        missing |= np.abs(values) >= np.float64(MIN_FLOAT_MARKER)
        missing |= _find_conventional_marker(values, ~missing)
    if not missing.any():
        return values
    filled = values.copy()
    for channel, mask in zip(np.moveaxis(filled, 2, 0), np.moveaxis(missing, 2, 0), strict=True):
        channel[mask] = 0 if mask.all() else np.quantile(channel[~mask], 0.5, method="lower")
    return filled


def _find_conventional_marker(values: NDArray, valid: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The minimum is a marker if it is a conventional one and lies apart from all other values."""
    if valid.any() and (minimum := float(values[valid].min())) in CONVENTIONAL_NO_DATA_MARKERS:
        others = values[valid & (values > minimum)]
        if not others.size or float(others.min()) - minimum > -minimum / 2:
            return values == minimum
    return np.zeros_like(valid)


def _composite_alpha(image: DecodedImage, alpha: NDArray, premultiplied: bool) -> DecodedImage:
    """Composite on white, as a viewer does. An alpha channel of all zeros is padding."""
    # Samples of more than 8 bits need not fill their type, and neither need their alpha.
    opaque_alpha = 255 if image.values.dtype == np.uint8 else float(alpha.max())
    if alpha.min() >= opaque_alpha or not alpha.any():
        return image
    maximum, is_float = float(image.values.max()), image.values.dtype.kind == "f"
    white = image.white or find_standard_white(maximum, is_float) or maximum
    if not premultiplied and not image.inverted:
        image = _apply_profile(image, white)  # the result of blending depends on the color space
    values = image.values.copy()
    background = 0 if image.inverted else white
    for row, row_alpha in zip(values, alpha[..., None], strict=True):  # rows bound the memory
        opacity = row_alpha / np.float32(opaque_alpha)
        blended = row * (1 if premultiplied else opacity) + background * (1 - opacity)
        row[:] = blended if is_float else blended.round().clip(0, white)
    return image._replace(values=values)


def _apply_profile(image: DecodedImage, white: float) -> DecodedImage:
    values, profile = image.values, image.profile
    if profile is None:
        return image
    if values.dtype == np.uint8:
        return image._replace(values=convert_to_srgb(values, profile), profile=None)
    converted = white * convert_to_srgb(values / np.float32(white), profile)
    converted = converted if values.dtype.kind == "f" else converted.round()
    return image._replace(values=converted.astype(values.dtype), profile=None)
