"""Images in any color space decode to the sRGB values that colorimetry gives."""

import struct
import zlib

import numpy as np
import pytest
from helpers import FIXTURE_DIRECTORY, write_fixed_weights
from image_files import (
    CMYK,
    GRAY,
    RGB,
    build_png_chunk,
    compute_pixel_error,
    encode_heic,
    encode_png,
    encode_tiff,
    encode_with_pillow,
    render_file,
)
from imagecodecs import cms_profile
from PIL import ExifTags, Image, ImageCms

from subcat_torch import TextureClassifier
from subcat_torch.data.decode import decode_image
from subcat_torch.data.image import ImageRecord
from subcat_torch.data.scan import scan_images
from subcat_torch.data.sketches import read_thumbnail

# From linear sRGB, as CSS Color 4 defines these spaces.
TO_P3 = [[0.82246, 0.17754, 0], [0.03319, 0.96681, 0], [0.01708, 0.07240, 0.91052]]
TO_ADOBE_RGB = [[0.71513, 0.28487, 0], [0, 1, 0], [0, 0.04116, 0.95884]]
TO_BT2020 = [[0.62740, 0.32928, 0.04331], [0.06910, 0.91954, 0.01136], [0.01639, 0.08801, 0.89560]]
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
P3_PROFILE = cms_profile("displayp3")
GRAY_PROFILE = cms_profile("gray", gamma=1.8)


def decode_srgb(image):
    signal = image / 255
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def encode_srgb(linear):
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def encode_pq(linear):
    power = (linear * 203 / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def quantize(signal, dtype=np.uint8):
    return (signal * np.iinfo(dtype).max).round().astype(dtype)


def convert_primaries(matrix, image=RGB):
    return decode_srgb(image) @ np.transpose(matrix)


P3_SIGNAL = encode_srgb(convert_primaries(TO_P3))
P3, P3_16_BIT = quantize(P3_SIGNAL), quantize(P3_SIGNAL, np.uint16)
GRAY_SIGNAL = decode_srgb(GRAY) ** (1 / 1.8)


def insert_chunks(content, *chunks):
    return content[:33] + b"".join(chunks) + content[33:]


def build_iccp_chunk(profile):
    return build_png_chunk(b"iCCP", b"name\0\0" + zlib.compress(profile))


def encode_tagged_png(image, *chunks):
    return insert_chunks(encode_png(image[..., ::-1] if image.ndim == 3 else image), *chunks)


def encode_bmp_v5(image, profile):
    rows = image[::-1, :, ::-1].tobytes()
    header = struct.pack("<IiiHHII", 124, *image.shape[1::-1], 1, 24, 0, len(rows)).ljust(56, b"\0")
    header = (header + b"DEBM").ljust(112, b"\0")
    header += struct.pack("<III", 124 + len(rows), len(profile), 0)
    body = header + rows + profile
    return struct.pack("<2sI4xI", b"BM", 14 + len(body), 138) + body


def encode_adobe_rgb_jpeg():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {0xA001: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    image = quantize(convert_primaries(TO_ADOBE_RGB) ** (256 / 563))
    return encode_with_pillow(image, "JPEG", quality=100, subsampling=0, exif=exif)


def encode_avif_with_nclx():
    content = encode_with_pillow(P3, "AVIF", quality=100, subsampling="4:4:4")
    offset = content.index(b"colrnclx") + 8
    return content[:offset] + struct.pack(">HH", 12, 13) + content[offset + 4 :]


def encode_jpeg2000_with_profile():
    content = encode_with_pillow(P3, "JPEG2000")
    header_offset, box_offset = content.index(b"jp2h") - 4, content.index(b"colr") - 4
    box = struct.pack(">I4s3B", 11 + len(P3_PROFILE), b"colr", 2, 0, 0) + P3_PROFILE
    header = content[header_offset + 4 : box_offset] + box
    return (
        content[:header_offset]
        + struct.pack(">I", 4 + len(header))
        + header
        + content[box_offset + 15 :]
    )


P3_CHROMATICITIES = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
LINEAR_GAMMA = build_png_chunk(b"gAMA", struct.pack(">I", 100000))
COLOR_ENCODERS = {
    "jpeg": lambda: encode_with_pillow(
        P3, "JPEG", quality=100, subsampling=0, icc_profile=P3_PROFILE
    ),
    "jpeg, exif": encode_adobe_rgb_jpeg,
    "png": lambda: encode_with_pillow(P3, "PNG", icc_profile=P3_PROFILE),
    "png, 16-bit": lambda: encode_tagged_png(P3_16_BIT, build_iccp_chunk(P3_PROFILE)),
    "png, 12-bit": lambda: encode_tagged_png(P3_16_BIT >> 4, build_iccp_chunk(P3_PROFILE)),
    "png, cICP overrides iCCP": lambda: encode_tagged_png(
        P3, build_iccp_chunk(SRGB_PROFILE), build_png_chunk(b"cICP", bytes([12, 13, 0, 1]))
    ),
    "png, cICP with PQ": lambda: encode_tagged_png(
        quantize(encode_pq(convert_primaries(TO_BT2020)), np.uint16),
        build_png_chunk(b"cICP", bytes([9, 16, 0, 1])),
    ),
    "png, gAMA and cHRM": lambda: encode_tagged_png(
        quantize(convert_primaries(TO_P3), np.uint16),
        LINEAR_GAMMA,
        build_png_chunk(b"cHRM", P3_CHROMATICITIES),
    ),
    "tiff": lambda: encode_tiff(P3, iccprofile=P3_PROFILE),
    "tiff, 16-bit": lambda: encode_tiff(P3_16_BIT, iccprofile=P3_PROFILE),
    "tiff, linear float": lambda: encode_tiff(
        decode_srgb(RGB).astype("f4"), photometric="rgb", iccprofile=cms_profile("linearrgb")
    ),
    "webp": lambda: encode_with_pillow(P3, "WEBP", lossless=True, icc_profile=P3_PROFILE),
    "heic": lambda: encode_heic(P3, icc_profile=P3_PROFILE),
    "heic, nclx": lambda: encode_heic(P3, color_primaries=12, transfer_characteristics=13),
    "heic, 10-bit": lambda: encode_heic(P3_16_BIT, "RGB;16", icc_profile=P3_PROFILE),
    "avif": lambda: encode_with_pillow(
        P3, "AVIF", quality=100, subsampling="4:4:4", icc_profile=P3_PROFILE
    ),
    "avif, nclx": encode_avif_with_nclx,
    "bmp": lambda: encode_bmp_v5(P3, P3_PROFILE),
    "jpeg 2000": encode_jpeg2000_with_profile,
}
GRAY_ENCODERS = {
    "jpeg": lambda: encode_with_pillow(
        quantize(GRAY_SIGNAL), "JPEG", quality=100, icc_profile=GRAY_PROFILE
    ),
    "png, alpha": lambda: encode_with_pillow(
        np.dstack([quantize(GRAY_SIGNAL), np.full_like(GRAY, 255)]), "PNG", icc_profile=GRAY_PROFILE
    ),
    "png, gAMA": lambda: encode_tagged_png(quantize(decode_srgb(GRAY), np.uint16), LINEAR_GAMMA),
    "tiff, 16-bit": lambda: encode_tiff(quantize(GRAY_SIGNAL, np.uint16), iccprofile=GRAY_PROFILE),
}


@pytest.mark.parametrize("name", COLOR_ENCODERS)
def test_render_converts_color_to_srgb(name):
    assert np.abs(P3 - RGB.astype(int)).mean() > 7
    assert compute_pixel_error(COLOR_ENCODERS[name](), RGB).mean() < 1.5


@pytest.mark.parametrize("name", GRAY_ENCODERS)
def test_render_converts_gray_to_srgb(name):
    assert compute_pixel_error(GRAY_ENCODERS[name](), GRAY).mean() < 0.5


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "GIF"])
def test_render_converts_palette(image_format):
    image = Image.fromarray(RGB).quantize(50)
    expected = np.array(image.convert())
    palette = np.reshape(image.getpalette(), (-1, 3))
    image.putpalette(quantize(encode_srgb(convert_primaries(TO_P3, palette))).tobytes())
    content = encode_with_pillow(image, image_format, icc_profile=P3_PROFILE)
    if image_format == "GIF":  # Pillow does not write the extension
        blocks = [P3_PROFILE[start : start + 255] for start in range(0, len(P3_PROFILE), 255)]
        data = b"".join(bytes([len(block)]) + block for block in blocks)
        content = content[:-1] + b"\x21\xff\x0bICCRGBG1012" + data + b"\0;"
    assert compute_pixel_error(content, expected).mean() < 0.7


@pytest.mark.parametrize("image", [P3, P3_16_BIT], ids=["uint8", "uint16"])
def test_render_converts_before_blending_alpha(image):
    opacity = np.repeat([0, 0.4, 1], 32)[None, :, None].repeat(64, 0)
    rgba = np.dstack([image, quantize(opacity, image.dtype)])
    content = encode_tiff(
        rgba, photometric="rgb", extrasamples=["unassalpha"], iccprofile=P3_PROFILE
    )
    assert compute_pixel_error(content, RGB * opacity + 255 * (1 - opacity)).mean() < 0.5


def test_srgb_declaration_requires_no_conversion():
    srgb_gamma = build_png_chunk(b"gAMA", struct.pack(">I", 45455))
    for content in (
        encode_with_pillow(RGB, "JPEG", icc_profile=SRGB_PROFILE),
        encode_tagged_png(RGB, build_iccp_chunk(SRGB_PROFILE.ljust(2**21, b"\0"))),
        encode_tagged_png(RGB, srgb_gamma),
        encode_tagged_png(RGB, build_png_chunk(b"sRGB", b"\0"), LINEAR_GAMMA),
        encode_tagged_png(GRAY, build_iccp_chunk(cms_profile("sgray"))),
        encode_heic(RGB),
    ):
        assert decode_image(content).profile is None


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    "profile",
    [
        b"not a profile",
        P3_PROFILE[:200],
        P3_PROFILE[:300].ljust(len(P3_PROFILE), b"\0"),
        GRAY_PROFILE,
    ],
    ids=["text", "truncated", "zeroed", "gray"],
)
def test_decode_ignores_invalid_profile(image_format, profile):
    for image in [RGB] + [CMYK] * (image_format in ("JPEG", "TIFF")):
        actual = render_file(encode_with_pillow(image, image_format, icc_profile=profile))
        np.testing.assert_array_equal(actual, render_file(encode_with_pillow(image, image_format)))


def test_decode_ignores_malformed_png_color_chunks():
    for malformed in (
        build_iccp_chunk(P3_PROFILE)[:-4] + bytes(4),
        build_png_chunk(b"iCCP", b"name\0\0not deflated"),
        build_png_chunk(b"iCCP", b""),
        build_png_chunk(b"cICP", b"\x0c"),
        build_png_chunk(b"cHRM", struct.pack(">8I", *[30000] * 8)),
        build_png_chunk(b"gAMA", bytes(4)),
        build_png_chunk(b"gAMA", struct.pack(">I", 1)),
    ):
        assert compute_pixel_error(encode_tagged_png(RGB, malformed), RGB).max() == 0


def test_thumbnail_is_converted_to_srgb(tmp_path):
    (path := tmp_path / "p3.png").write_bytes(COLOR_ENCODERS["png"]())
    actual = read_thumbnail(scan_images([path]).records[0])
    assert np.abs(actual - RGB[:, 16:80].astype(int)).mean() < 0.7


def test_saved_model_keeps_its_decoding(tmp_path, labeled_images):
    tagged, untagged = tmp_path / "tagged.png", tmp_path / "untagged.png"
    tagged.write_bytes(COLOR_ENCODERS["png"]())
    untagged.write_bytes(encode_png(P3[..., ::-1]))
    converted = tmp_path / "converted.png"
    Image.fromarray(ImageRecord.from_image(tagged).read_pixels()).save(converted)
    TextureClassifier(features="lbp").fit(*labeled_images).save(tmp_path / "model")

    vectors = TextureClassifier.load(tmp_path / "model").embed([tagged, converted, untagged])
    weights = write_fixed_weights(tmp_path / "weights.safetensors")
    released_model = TextureClassifier.load(
        FIXTURE_DIRECTORY / "model_v1.safetensors", backbone_weights=weights
    )

    np.testing.assert_array_equal(vectors[0], vectors[1])
    assert not np.array_equal(vectors[0], vectors[2])
    np.testing.assert_array_equal(*released_model.embed([tagged, untagged]))


def build_cmyk_profile():
    """Return a printer profile that maps full cyan to L* = 50.2 gray, and M, Y or K to black."""
    lightness = [
        255,
        *[0] * 7,
        128,
        *[0] * 7,
    ]  # on a grid of 2 points per channel; cyan varies slowest
    table = b"mft1" + struct.pack(">4x4B9i", 4, 3, 2, 0, *(65536 * np.eye(3, dtype=int).ravel()))
    table += bytes(range(256)) * 4 + b"".join(bytes([value, 128, 128]) for value in lightness)
    table += bytes(range(256)) * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("image_format", ["JPEG", "TIFF"])
def test_render_converts_cmyk_to_srgb(image_format):
    cyan = Image.new("CMYK", (16, 16), (255, 0, 0, 0))
    content = encode_with_pillow(cyan, image_format, icc_profile=build_cmyk_profile())
    assert compute_pixel_error(content, np.full((16, 16, 3), 119)).max() <= 1
