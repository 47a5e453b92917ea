"""Small test images, and encoders for the supported file formats."""

import struct
import zlib
from io import BytesIO

import cv2
import numpy as np
import pillow_heif
import tifffile
from PIL import Image

from subcat_torch.data.image import ImageSource
from subcat_torch.data.render import render_image
from subcat_torch.data.value_range import PixelStatistics, choose_range, learn_ranges

COARSE = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
RGB = cv2.resize(COARSE, (96, 64), interpolation=cv2.INTER_CUBIC)
GRAY = RGB[..., 0]
GRAY_12_BIT = (GRAY / 255 * 4095).round().astype(np.uint16)
OPAQUE = np.full_like(GRAY, 255)


def encode_with_pillow(image, image_format, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := BytesIO(), image_format, **options)
    return file.getvalue()


def encode_tiff(values, **options):
    tifffile.imwrite(file := BytesIO(), values, **options)
    return file.getvalue()


def encode_png(values, significant_bits=None):
    content = cv2.imencode(".png", values)[1].tobytes()
    if significant_bits is None:
        return content
    return content[:33] + build_png_chunk(b"sBIT", bytes([significant_bits])) + content[33:]


def build_png_chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def encode_heic(values, mode="RGB", pages=1, **options):
    file = pillow_heif.HeifFile()
    for _ in range(pages):
        file.add_frombytes(mode, values.shape[1::-1], values.tobytes())
    file.save(content := BytesIO(), quality=-1, chroma=444, **options)
    return content.getvalue()


def encode_tiff_with_preview(first=False):
    with tifffile.TiffWriter(file := BytesIO()) as writer:
        if first:
            writer.write(RGB[::4, ::4], subfiletype=1, subifds=1)
        writer.write(RGB)
        if not first:
            writer.write(RGB[::4, ::4], subfiletype=1)
    return file.getvalue()


def build_orientation_exif(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def render_file(content, value_range=None, max_pixels=None):
    """Render any input as if it were the only training image."""
    decoded = ImageSource(content).decode()
    statistics = PixelStatistics.from_image(decoded)
    value_range = choose_range(statistics, value_range, learn_ranges([statistics]))
    return render_image(decoded, value_range, max_pixels)


def compute_pixel_error(content, expected):
    actual, expected = render_file(content), np.atleast_3d(expected)
    assert actual.shape == (*expected.shape[:2], 3)
    return np.abs(actual * (1.0 if actual.dtype == np.uint8 else 255) - expected)


PALETTE = Image.fromarray(RGB).quantize(50)
CMYK = Image.fromarray(RGB).convert("CMYK")
BITS = GRAY > 127
LOSSLESS_FILES = {
    "png": (lambda: encode_with_pillow(RGB, "PNG"), RGB),
    "bmp": (lambda: encode_with_pillow(RGB, "BMP"), RGB),
    "webp": (lambda: encode_with_pillow(RGB, "WEBP", lossless=True), RGB),
    "ppm": (lambda: encode_with_pillow(RGB, "PPM"), RGB),
    "lzw tiff": (lambda: encode_with_pillow(RGB, "TIFF", compression="tiff_lzw"), RGB),
    "tiled big tiff": (
        lambda: encode_tiff(RGB, tile=(16, 16), bigtiff=True, compression="zlib"),
        RGB,
    ),
    "tiff with a preview": (encode_tiff_with_preview, RGB),
    "gray png": (lambda: encode_with_pillow(GRAY, "PNG"), GRAY),
    "gray bmp": (lambda: encode_with_pillow(GRAY, "BMP"), GRAY),
    "gray and alpha png": (lambda: encode_with_pillow(np.dstack([GRAY, OPAQUE]), "PNG"), GRAY),
    "gray and alpha tiff": (lambda: encode_with_pillow(np.dstack([GRAY, OPAQUE]), "TIFF"), GRAY),
    "opaque png": (lambda: encode_with_pillow(np.dstack([RGB, OPAQUE]), "PNG"), RGB),
    "opaque tiff": (lambda: encode_with_pillow(np.dstack([RGB, OPAQUE]), "TIFF"), RGB),
    "alpha of zeros": (lambda: encode_with_pillow(np.dstack([RGB, 0 * GRAY]), "PNG"), RGB),
    "cmyk tiff": (lambda: encode_with_pillow(CMYK, "TIFF"), RGB),
    "one-bit png": (lambda: encode_with_pillow(BITS, "PNG"), 255 * BITS),
    "fax tiff": (lambda: encode_with_pillow(BITS, "TIFF", compression="group4"), 255 * BITS),
    "white-is-zero tiff": (lambda: encode_tiff(255 - GRAY, photometric="miniswhite"), GRAY),
    "16-bit png": (lambda: encode_png(RGB[..., ::-1] * np.uint16(257)), RGB),
    "16-bit opaque png": (
        lambda: encode_png(np.dstack([RGB[..., ::-1], OPAQUE]) * np.uint16(257)),
        RGB,
    ),
    "16-bit gray png": (lambda: encode_png(GRAY * np.uint16(257)), GRAY),
    "16-bit big-endian tiff": (lambda: encode_tiff(GRAY * np.uint16(257), byteorder=">"), GRAY),
    "16-bit planar tiff": (
        lambda: encode_tiff(np.moveaxis(RGB, 2, 0) * np.uint16(257), photometric="rgb"),
        RGB,
    ),
    "16-bit white-is-zero": (
        lambda: encode_tiff((255 - GRAY) * np.uint16(257), photometric="miniswhite"),
        GRAY,
    ),
    "8 bits in 16": (lambda: encode_png(GRAY.astype(np.uint16)), GRAY),
    "floats to 1": (lambda: encode_tiff(RGB / np.float32(255), photometric="rgb"), RGB),
    "doubles to 255": (lambda: encode_tiff(GRAY.astype(float)), GRAY),
    **{
        f"palette {image_format}": (
            lambda image_format=image_format: encode_with_pillow(PALETTE, image_format),
            np.array(PALETTE.convert()),
        )
        for image_format in ("PNG", "TIFF", "BMP", "GIF")
    },
}
LOSSY_FILES = {
    "jpeg": (lambda: encode_with_pillow(RGB, "JPEG", quality=98, subsampling=0), RGB),
    "progressive gray jpeg": (
        lambda: encode_with_pillow(GRAY, "JPEG", quality=98, progressive=True),
        GRAY,
    ),
    "cmyk jpeg": (lambda: encode_with_pillow(CMYK, "JPEG", quality=98), RGB),
    "a camera's jpeg with a preview": (
        lambda: encode_with_pillow(
            RGB, "MPO", save_all=True, append_images=[PALETTE.convert()], quality=98
        ),
        RGB,
    ),
    "jpeg in tiff": (
        lambda: encode_tiff(RGB, compression="jpeg", compressionargs={"level": 98}),
        RGB,
    ),
    "heic": (lambda: encode_heic(RGB), RGB),
    "gray heic": (lambda: encode_heic(GRAY, "L"), GRAY),
    "opaque heic": (lambda: encode_heic(np.dstack([RGB, OPAQUE]), "RGBA"), RGB),
    "10-bit heic": (lambda: encode_heic(RGB * np.uint16(257), "RGB;16"), RGB),
    "12 bits with alpha": (
        lambda: encode_png(np.dstack([GRAY_12_BIT] * 3 + [0 * GRAY_12_BIT + 4095])),
        GRAY,
    ),
    "6-bit pgm": (lambda: b"P5 96 64 63 " + (GRAY / 255 * 63).round().astype("u1").tobytes(), GRAY),
    "padded jpeg": (
        lambda: encode_with_pillow(GRAY, "JPEG", quality=98)[:-2] + bytes(99) + b"\xff\xd9",
        GRAY,
    ),
    "12 bits in a png": (lambda: encode_png(GRAY_12_BIT), GRAY),
    "12 bits in a signed tiff": (lambda: encode_tiff(GRAY_12_BIT.astype(np.int16)), GRAY),
    "12 bits in 32": (lambda: encode_tiff(GRAY_12_BIT.astype(np.int32)), GRAY),
    "12 bits in white-is-zero": (
        lambda: encode_tiff(4095 - GRAY_12_BIT, photometric="miniswhite"),
        GRAY,
    ),
    "half floats": (lambda: encode_tiff((GRAY / 255).astype(np.float16)), GRAY),
}


FRAMES = {"save_all": True, "append_images": [PALETTE.convert()]}
HUGE = struct.pack(">IIBBBBB", 30000, 30000, 8, 0, 0, 0, 0)
INVALID_FILES = {
    "empty": (lambda: b"", "not a JPEG"),
    "text": (lambda: b"<html>Not actual</html>", "not a JPEG"),
    "tiff stack": (lambda: encode_with_pillow(RGB, "TIFF", **FRAMES), "several pages"),
    "imagej stack": (
        lambda: encode_tiff(np.stack([GRAY] * 5), imagej=True, truncate=True),
        "pages",
    ),
    "animated png": (lambda: encode_with_pillow(RGB, "PNG", **FRAMES), "several pages"),
    "animated webp": (lambda: encode_with_pillow(RGB, "WEBP", **FRAMES), "several pages"),
    "heic burst": (lambda: encode_heic(RGB, pages=2), "several pages"),
    "five channels": (
        lambda: encode_tiff(np.dstack([GRAY] * 5), photometric="minisblack", planarconfig="contig"),
        "5 channels",
    ),
    "eight channels": (
        lambda: encode_tiff(np.dstack([GRAY] * 8), photometric="rgb", planarconfig="contig"),
        "8 channels",
    ),
    "preview first": (lambda: encode_tiff_with_preview(first=True), "starts with a preview"),
    "truncated jpeg with an end marker": (
        lambda: encode_with_pillow(RGB, "JPEG")[:-300] + b"\xff\xd9",
        "premature end",
    ),
    "lab": (lambda: encode_tiff(RGB, photometric="cielab"), "neither gray"),
    "900 megapixels": (
        lambda: encode_png(GRAY)[:8] + build_png_chunk(b"IHDR", HUGE) + encode_png(GRAY)[33:],
        "80 mega",
    ),
    "81 megapixels": (lambda: encode_with_pillow(Image.new("1", (9000, 9000)), "TIFF"), "80 mega"),
}
