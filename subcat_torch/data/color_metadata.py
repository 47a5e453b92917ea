"""Find the color space that a file declares, as an ICC profile. None stands for sRGB."""

import struct
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags

from subcat_torch.data.color import (
    ADOBE_RGB_CHROMATICITIES,
    ADOBE_RGB_GAMMA,
    SRGB_CHROMATICITIES,
    Chromaticities,
    build_cicp_profile,
    build_profile,
)

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_COLOR_CHUNKS = (b"cICP", b"iCCP", b"sRGB", b"gAMA", b"cHRM")
PNG_UNIT = 100_000  # gAMA and cHRM store their values multiplied by this
MIN_PNG_GAMMA = 0.1  # a value below this, or above its inverse, is malformed
GRAY_MODES = ("1", "L", "LA", "I", "I;16")
MAX_PROFILE_BYTES = 2**26
BMP_FILE_HEADER_BYTES, BMP_V5_HEADER_BYTES = 14, 124
GIF_PROFILE_EXTENSION = b"\x21\xff\x0bICCRGBG1012"


def split_png_color_chunks(content: bytes) -> tuple[bytes, dict[bytes, bytes]]:
    """Return the file without its color chunks, and the data of those whose CRC is correct.

    Pillow rejects a PNG whose profile is damaged or exceeds 1 MB, and libpng prints warnings.
    """
    if not content.startswith(PNG_SIGNATURE):
        return content, {}
    chunks: dict[bytes, bytes] = {}
    offset, part_offset, parts = len(PNG_SIGNATURE), 0, []
    while (name := content[offset + 4 : offset + 8]) not in (b"IDAT", b""):
        end = offset + 12 + int.from_bytes(content[offset : offset + 4])
        if name in PNG_COLOR_CHUNKS:
            if zlib.crc32(content[offset + 4 : end - 4]) == int.from_bytes(content[end - 4 : end]):
                chunks.setdefault(name, content[offset + 8 : end - 4])
            parts.append(content[part_offset:offset])
            part_offset = end
        offset = end
    return b"".join([*parts, content[part_offset:]]), chunks


def find_profile(
    content: bytes, image: Any, png_chunks: Mapping[bytes, bytes] | None = None
) -> bytes | None:
    """Return the profile that a file declares. Malformed metadata counts as absent.

    Args:
        content: The file's bytes.
        image: The result of opening `content` with Pillow.
        png_chunks: The chunks that `split_png_color_chunks` removed from a PNG.
    """
    if profile := image.info.get("icc_profile"):
        return profile
    is_gray = image.mode in GRAY_MODES
    with suppress(struct.error, zlib.error, ValueError):
        match image.format:
            case "PNG":
                return _read_png_profile(png_chunks or {}, is_gray)
            case "JPEG" | "MPO":
                return _read_exif_profile(image)
            case "BMP":
                return _read_bmp_profile(content)
            case "GIF":
                return _read_gif_profile(content)
            case "JPEG2000" | "AVIF":
                return _read_colr_profile(content, is_gray)
    return None


def find_loaded_profile(image: Any) -> bytes | None:
    """Return the profile of a PIL image from the metadata that remains in its `info`."""
    info, is_gray = image.info, image.mode in GRAY_MODES
    if profile := info.get("icc_profile"):
        return profile
    if "nclx_profile" in info:
        return find_heic_profile(info, is_gray)
    if "srgb" in info:
        return None
    if "gamma" in info or len(info.get("chromaticity", ())) == len(SRGB_CHROMATICITIES):
        return _build_png_profile(info.get("gamma", 0), info.get("chromaticity"), is_gray)
    return _read_exif_profile(image) if image.format in ("JPEG", "MPO", None) else None


def find_heic_profile(info: Mapping[str, Any], is_gray: bool) -> bytes | None:
    """Return the profile that the `info` of a `pillow_heif` image declares."""
    if (profile := info.get("icc_profile")) or not (nclx := info.get("nclx_profile")):
        return profile
    return build_cicp_profile(nclx["color_primaries"], nclx["transfer_characteristics"], is_gray)


def _read_png_profile(chunks: Mapping[bytes, bytes], is_gray: bool) -> bytes | None:
    """In the PNG specification's order of precedence."""
    if b"cICP" in chunks:
        primaries_code, transfer_code, _, _ = chunks[b"cICP"]
        return build_cicp_profile(primaries_code, transfer_code, is_gray)
    if b"iCCP" in chunks:
        compressed = chunks[b"iCCP"].partition(b"\0")[2][1:]  # after the name and the method
        return zlib.decompressobj().decompress(compressed, MAX_PROFILE_BYTES)
    if b"sRGB" in chunks:
        return None
    gamma, points = int.from_bytes(chunks.get(b"gAMA", b"")) / PNG_UNIT, None
    if b"cHRM" in chunks:
        points = tuple(value / PNG_UNIT for value in struct.unpack(">8I", chunks[b"cHRM"]))
    return _build_png_profile(gamma, points, is_gray)


def _build_png_profile(gamma: float, points: Chromaticities | None, is_gray: bool) -> bytes | None:
    # Encoders write gamma 1/2.2 and sRGB's chromaticities to mean sRGB.
    exponent = chromaticities = None
    if MIN_PNG_GAMMA <= gamma <= 1 / MIN_PNG_GAMMA and abs(1 / gamma - 2.2) > 0.05:
        exponent = 1 / gamma
    if points and all(points) and not np.allclose(points, SRGB_CHROMATICITIES, atol=0.002):
        chromaticities = points
    return build_profile(chromaticities, exponent, is_gray)


def _read_exif_profile(image: Any) -> bytes | None:
    """Cameras mark Adobe RGB with the interoperability index R03, and embed no profile."""
    if b"R03\0" not in image.info.get("exif", b""):
        return None
    try:
        exif = image.getexif()
        index = exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex)
        is_srgb = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace) == 1
    except Exception:  # Pillow raises many types for malformed EXIF data
        return None
    if index != "R03" or is_srgb:
        return None
    return build_profile(ADOBE_RGB_CHROMATICITIES, ADOBE_RGB_GAMMA, False)


def _read_bmp_profile(content: bytes) -> bytes | None:
    """Read bV5Size, bV5CSType, bV5ProfileData and bV5ProfileSize of a BITMAPV5HEADER."""
    fields = struct.unpack_from("<I52x4s52xII", content, BMP_FILE_HEADER_BYTES)
    header_size, color_space, offset, size = fields
    if header_size < BMP_V5_HEADER_BYTES or color_space != b"MBED"[::-1]:
        return None
    start = BMP_FILE_HEADER_BYTES + offset
    return content[start : start + size]


def _read_gif_profile(content: bytes) -> bytes | None:
    offset, blocks = content.index(GIF_PROFILE_EXTENSION) + len(GIF_PROFILE_EXTENSION), []
    while size := int.from_bytes(content[offset : offset + 1]):
        blocks.append(content[offset + 1 : offset + 1 + size])
        offset += 1 + size
    return b"".join(blocks)


def _read_colr_profile(content: bytes, is_gray: bool) -> bytes | None:
    """Read the first `colr` box: AVIF's code points, or JPEG 2000's ICC profile."""
    offset = content.index(b"colr")
    (box_size,) = struct.unpack_from(">I", content, offset - 4)
    data = content[offset + 4 : offset - 4 + box_size]
    if data.startswith(b"nclx"):
        primaries_code, transfer_code = struct.unpack_from(">HH", data, 4)
        return build_cicp_profile(primaries_code, transfer_code, is_gray)
    return data[3:] if data.startswith((b"\2", b"\3")) else None
