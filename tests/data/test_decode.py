"""Each file format and variant decodes to the pixels of its original."""

import re

import numpy as np
import pytest
from image_files import (
    GRAY,
    GRAY_12_BIT,
    INVALID_FILES,
    LOSSLESS_FILES,
    LOSSY_FILES,
    RGB,
    build_orientation_exif,
    compute_pixel_error,
    encode_heic,
    encode_png,
    encode_tiff,
    encode_with_pillow,
    render_file,
)
from PIL import Image

from subcat_torch.data.decode import decode_image
from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.data.pixels import DecodedImage
from subcat_torch.data.render import convert_to_uint8, render_image


@pytest.mark.parametrize("name", LOSSLESS_FILES)
def test_decode_lossless_file_is_exact(name):
    encode, expected = LOSSLESS_FILES[name]
    assert render_file(encode()).dtype == np.uint8
    assert compute_pixel_error(encode(), expected).max() == 0


@pytest.mark.parametrize("name", LOSSY_FILES)
def test_decode_lossy_or_high_depth_file_is_close(name):
    encode, expected = LOSSY_FILES[name]
    assert compute_pixel_error(encode(), expected).mean() < 2


UPRIGHT_EXIF = build_orientation_exif(1).tobytes()
MALFORMED_EXIF = build_orientation_exif(6).tobytes().replace(b"\0\3\0\0\0\1", b"\0\3\0\0\0\0")


@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated File")
@pytest.mark.parametrize(
    "exif", [b"", b"Exif\0\0invalid", UPRIGHT_EXIF, UPRIGHT_EXIF[:-7], MALFORMED_EXIF]
)
@pytest.mark.parametrize("subsampling", range(3))
@pytest.mark.parametrize("image", [RGB[:-3, :-5], GRAY])
def test_jpeg_decoders_agree(image, subsampling, exif):
    content = encode_with_pillow(image, "JPEG", subsampling=subsampling, exif=exif, dpi=(72, 72))
    padded = content[:-2] + bytes(99) + content[-2:]
    np.testing.assert_array_equal(decode_image(content).values, decode_image(padded).values)


@pytest.mark.parametrize("value", range(1, 9))
@pytest.mark.parametrize("image_format", ["JPEG", "CMYK", "PNG", "RGBA", "WEBP", "TIFF", "HEIC"])
def test_decode_applies_orientation(image_format, value):
    transposes = [None, "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM"]
    transposes += ["TRANSPOSE", "ROTATE_90", "TRANSVERSE", "ROTATE_270"]
    stored, exif = Image.fromarray(RGB), build_orientation_exif(value)
    stored = stored.transpose(Image.Transpose[transposes[value - 1]]) if value > 1 else stored
    if image_format == "HEIC":
        content = encode_heic(np.array(stored), exif=exif.tobytes())
    elif image_format in ("CMYK", "RGBA"):
        content = encode_with_pillow(
            stored.convert(image_format), "JPEG" if image_format == "CMYK" else "PNG", exif=exif
        )
    else:
        content = encode_with_pillow(stored, image_format, exif=exif)
    assert compute_pixel_error(content, RGB).mean() < 6


def test_decode_composites_alpha_on_white():
    alpha = np.repeat(np.uint8([0, 128, 255]), 32)[None].repeat(64, 0)
    fraction, rgba = alpha[..., None] / 255, np.dstack([RGB, alpha])
    composited, premultiplied = (
        RGB * fraction + 255 * (1 - fraction),
        np.dstack([RGB * fraction, alpha]),
    )
    for content in (
        encode_with_pillow(rgba, "PNG"),
        encode_with_pillow(rgba, "WEBP", lossless=True),
        encode_with_pillow(rgba, "TIFF"),
        encode_png(rgba[..., [2, 1, 0, 3]] * np.uint16(257)),
        encode_tiff(
            premultiplied.round().astype(np.uint8), photometric="rgb", extrasamples=["assocalpha"]
        ),
        encode_png((rgba[..., [2, 1, 0, 3]] * np.array([16, 16, 16, 257])).astype(np.uint16)),
        encode_tiff((rgba / 255 * 4095).round().astype(np.uint16), photometric="rgb"),
        encode_tiff(rgba / np.float32(255), photometric="rgb", extrasamples=["unassalpha"]),
    ):
        assert compute_pixel_error(content, composited).max() <= 1.5


@pytest.mark.parametrize(
    "encode",
    [
        lambda dark: encode_tiff(dark, extratags=[(281, "H", 1, 4095)]),
        lambda dark: encode_tiff(dark, bitspersample=12),
        lambda dark: b"P5 96 64 4095 " + dark.astype(">u2").tobytes(),
        lambda dark: encode_png(dark << 4, significant_bits=12),
        lambda dark: encode_png(dark, significant_bits=12),
    ],
)
def test_declared_bit_depth_preserves_brightness(encode):
    assert compute_pixel_error(encode(GRAY_12_BIT // 20), GRAY / 20).max() < 1


def test_tiff_maximum_statistic_is_not_a_bit_depth():
    content = encode_tiff(GRAY_12_BIT // 2, extratags=[(281, "H", 1, int(GRAY_12_BIT.max() // 2))])
    assert compute_pixel_error(content, GRAY / 2).max() < 1


def test_explicit_range_overrides_declared_depth_except_for_uint8():
    declared = encode_tiff(GRAY_12_BIT, extratags=[(281, "H", 1, 4095)])
    np.testing.assert_allclose(
        render_file(declared, (0, 8190))[..., 0], GRAY_12_BIT / 8190, atol=1e-6
    )
    np.testing.assert_array_equal(render_file(encode_png(GRAY), (0, 8190))[..., 0], GRAY)


@pytest.mark.parametrize("shape", [(3000, 4000), (16, 3_000_000), (2_000_000, 1)])
def test_render_bounds_large_images_and_strips(shape):
    height, width, _ = render_image(
        DecodedImage(np.zeros((*shape, 1), np.uint8)), (0, 255), 2**20
    ).shape
    assert height * width <= 1.01 * 2**20
    assert min(height, width) >= min(16, *shape)
    assert max(height, width) <= 4096 * min(height, width)


def test_render_downscaling_preserves_content():
    large = encode_png(GRAY_12_BIT.repeat(8, 0).repeat(8, 1))
    assert (
        np.abs(
            convert_to_uint8(render_file(large, max_pixels=GRAY.size))[..., 0] - 1.0 * GRAY
        ).max()
        <= 1
    )


@pytest.mark.parametrize("name", INVALID_FILES)
def test_decode_rejects_unsupported_file(name):
    encode, message = INVALID_FILES[name]
    with pytest.raises(ImageDecodeError, match=message):
        decode_image(encode())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name", [n for n in LOSSLESS_FILES | LOSSY_FILES if not re.search("preview|padded", n)]
)
def test_decode_rejects_truncated_file(name):
    content = (LOSSLESS_FILES | LOSSY_FILES)[name][0]()
    for fraction in (0.1, 0.5, 0.9):
        with pytest.raises(ImageDecodeError, match="damaged"):
            decode_image(content[: int(fraction * len(content))])
