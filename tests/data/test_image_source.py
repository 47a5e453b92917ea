"""Every input type gives the pixels of the equivalent file, and is never modified."""

import hashlib
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
import torch
from image_files import (
    BITS,
    CMYK,
    GRAY,
    GRAY_12_BIT,
    LOSSLESS_FILES,
    LOSSY_FILES,
    PALETTE,
    RGB,
    build_orientation_exif,
    build_png_chunk,
    encode_png,
    encode_tiff,
    encode_with_pillow,
    render_file,
)
from imagecodecs import cms_profile
from PIL import Image

from subcat_torch import InputError
from subcat_torch.data import image as image_module
from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.data.image import ImageRecord, ImageSource, create_sources

ALPHA = np.repeat(np.uint8([0, 128, 255]), 32)[None].repeat(64, 0)
RGBA, GRAY_ALPHA = np.dstack([RGB, ALPHA]), np.dstack([GRAY, ALPHA])
P3_PROFILE = cms_profile("displayp3")
ARRAYS = {
    "gray": GRAY,
    "gray with a channel axis": GRAY[..., None],
    "gray and alpha": GRAY_ALPHA,
    "rgb": RGB,
    "rgba": RGBA,
    "bool": BITS,
    "uint16": GRAY_12_BIT,
    "uint16 rgba": RGBA * np.uint16(257),
    "int16": GRAY_12_BIT.astype(np.int16) - 1000,
    "int64": RGB.astype(np.int64),
    "float16": (GRAY / 255).astype(np.float16),
    "float32": RGB / np.float32(255),
    "float32 rgba": RGBA / np.float32(255),
    "float64 with nan": np.where(BITS, np.nan, GRAY / 300),
}


def encode_array(array):
    channel_count = np.atleast_3d(array).shape[2]
    return encode_tiff(
        array.squeeze(),
        photometric="rgb" if channel_count > 2 else "minisblack",
        extrasamples=None if channel_count % 2 else ["unassalpha"],
    )


def convert_to_tensor(array):
    return torch.from_numpy(array if array.ndim == 2 else np.moveaxis(array, 2, 0))


def assert_same_pixels(actual, expected):
    np.testing.assert_array_equal(render_file(actual), render_file(expected), strict=True)


def load_with_pillow(content):
    with Image.open(BytesIO(content)) as image:
        image.load()
    return image


def test_path_and_bytes_have_file_digest(tmp_path):
    (path := tmp_path / "image.png").write_bytes(content := encode_with_pillow(RGB, "PNG"))
    for image in path, str(path), content, bytearray(content), memoryview(content):
        assert ImageSource(image).digest == hashlib.sha256(content).hexdigest()
        assert_same_pixels(image, RGB)
    assert (ImageSource(str(path)).path, ImageSource(content).path) == (path, None)


@pytest.mark.parametrize("name", ARRAYS)
def test_array_and_tensor_match_file(name):
    array = ARRAYS[name].copy()
    tensor = convert_to_tensor(array)
    assert_same_pixels(array, encode_array(array))
    assert_same_pixels(tensor, encode_array(array))
    assert ImageSource(tensor).digest == ImageSource(array).digest
    assert not np.shares_memory(ImageSource(array).decode().values, array)
    np.testing.assert_array_equal(array, ARRAYS[name])


@pytest.mark.filterwarnings("error")
def test_array_memory_layout_does_not_matter():
    array = RGBA * np.uint16(200)
    read_only = array.copy()
    read_only.flags.writeable = False
    strided = array[::-1].repeat(2, 1)[::-1, ::2]
    for variant in read_only, strided, np.asfortranarray(array), array.astype(">u2"):
        assert_same_pixels(variant, array)
        assert ImageSource(variant).digest == ImageSource(array).digest


def test_tensor_may_require_grad_on_any_device(device):
    tensor = (convert_to_tensor(RGB) / 255).to(device).requires_grad_()
    assert_same_pixels(tensor, RGB)
    assert_same_pixels(tensor.bfloat16(), tensor.bfloat16().float())
    assert tensor.requires_grad and tensor.grad is None


def test_digest_distinguishes_shape_dtype_alpha_and_profile():
    tagged = Image.fromarray(RGB)
    tagged.info["icc_profile"] = P3_PROFILE
    images = [RGB, RGB.reshape(96, 64, 3), RGB.view(np.int8), RGBA, RGBA[:, ::-1], tagged]
    assert len({ImageSource(image).digest for image in images}) == len(images)


LINEAR_PNG = encode_png(GRAY)[:33] + build_png_chunk(b"gAMA", (100000).to_bytes(4))
PILLOW_FILES = {
    "rgb": lambda: encode_with_pillow(RGB, "PNG"),
    "jpeg": lambda: encode_with_pillow(RGB, "JPEG"),
    "webp": lambda: encode_with_pillow(RGBA, "WEBP"),
    "1-bit": lambda: encode_with_pillow(BITS, "PNG"),
    "palette": lambda: encode_with_pillow(PALETTE, "GIF"),
    "transparent palette": lambda: encode_with_pillow(PALETTE, "PNG", transparency=3),
    "transparent gray": lambda: encode_with_pillow(GRAY, "PNG", transparency=int(GRAY[9, 9])),
    "gray and alpha": lambda: encode_with_pillow(GRAY_ALPHA, "PNG"),
    "rgba": lambda: encode_with_pillow(RGBA, "PNG"),
    "cmyk": lambda: encode_with_pillow(CMYK, "JPEG"),
    "16-bit": lambda: encode_png(GRAY_12_BIT),
    "16-bit big-endian": lambda: encode_tiff(GRAY_12_BIT, byteorder=">"),
    "int32": lambda: encode_tiff(GRAY_12_BIT.astype(np.int32)),
    "float": lambda: encode_tiff(GRAY / np.float32(300)),
    "profile": lambda: encode_with_pillow(RGBA, "PNG", icc_profile=P3_PROFILE),
    "gray profile": lambda: encode_with_pillow(
        GRAY, "JPEG", icc_profile=cms_profile("gray", gamma=1.8)
    ),
    "gamma": lambda: LINEAR_PNG + encode_png(GRAY)[33:],
    "malformed exif": lambda: encode_with_pillow(RGB, "JPEG", exif=b"Exif\0\0invalid"),
    **{
        f"rotated {name}": lambda name=name: encode_with_pillow(
            RGB, name, exif=build_orientation_exif(6)
        )
        for name in ("JPEG", "PNG", "TIFF", "WEBP")
    },
}


@pytest.mark.parametrize("name", PILLOW_FILES)
def test_loaded_pillow_image_matches_file(name):
    content = PILLOW_FILES[name]()
    image, reference = load_with_pillow(content), load_with_pillow(content)
    assert_same_pixels(image, content)
    assert_same_pixels(image.copy(), content)
    assert image == reference
    assert image.getpalette(None) == reference.getpalette(None)


@pytest.mark.parametrize("name", ["16-bit png", "6-bit pgm", "lzw tiff", "webp", "cmyk jpeg"])
def test_lazy_pillow_image_matches_file_in_threads(name, tmp_path):
    (path := tmp_path / "image").write_bytes((LOSSLESS_FILES | LOSSY_FILES)[name][0]())
    with Image.open(path) as image, ThreadPoolExecutor(4) as pool:
        for actual in pool.map(render_file, [image] * 8):
            np.testing.assert_array_equal(actual, render_file(path), strict=True)
        with Image.open(path) as reference:
            np.testing.assert_array_equal(image, reference)


def test_lazy_pillow_image_keeps_16_bit_color():
    content = encode_png(np.dstack([GRAY_12_BIT] * 3))
    source = ImageSource(Image.open(BytesIO(content)))
    np.testing.assert_array_equal(source.decode().values[..., 1], GRAY_12_BIT)
    assert source.digest == ImageSource(content).digest


def test_pillow_image_uses_current_frame_and_draft():
    frames = [Image.fromarray(RGB[::-1])]
    image = Image.open(
        BytesIO(encode_with_pillow(RGB, "TIFF", save_all=True, append_images=frames))
    )
    assert_same_pixels(image, RGB)
    image.seek(1)
    assert_same_pixels(image, RGB[::-1])
    draft = Image.open(BytesIO(encode_with_pillow(RGB, "JPEG")))
    draft.draft("RGB", (48, 32))
    assert render_file(draft).shape == (32, 48, 3)


@pytest.mark.parametrize("mode", ["RGBX", "RGBa", "La", "PA", "YCbCr", "HSV"])
def test_pillow_image_in_other_mode_is_converted(mode):
    base_mode = {"RGBa": "RGBA", "La": "LA", "PA": "LA"}.get(mode, "RGB")
    image = Image.fromarray({"RGBA": RGBA, "LA": GRAY_ALPHA, "RGB": RGB}[base_mode])
    assert np.abs(render_file(image.convert(mode)) - 1.0 * render_file(image)).mean() < 2


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "BMP"])
def test_closed_pillow_image_is_reported(tmp_path, image_format):
    (path := tmp_path / "image").write_bytes(encode_with_pillow(RGB, image_format))
    with Image.open(path) as image:
        pass
    with pytest.raises(ImageDecodeError, match="is a closed PIL image"):
        ImageSource(image).decode()


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "must be a path, .* got NoneType"),
        ([[0, 1]], "must be a path, .* got list"),
        (np.zeros((3, 8, 8)), r"must be .* \(H, W, C\) .* got shape \(3, 8, 8\)"),
        (np.zeros((0, 8)), "must be a non-empty array"),
        (np.zeros((1, 8, 8, 3)), r"must be .* got shape \(1, 8, 8, 3\)"),
        (np.zeros((8, 8), complex), "must have .* got complex128"),
        (np.zeros((8, 8), object), "must have .* got object"),
        (torch.zeros(8, 8, 3), r"must be .* \(C, H, W\) .* got shape \(8, 8, 3\)"),
        (torch.zeros(8, 8, dtype=torch.complex64), "must have .* got torch.complex64"),
        (torch.zeros(8, 8, device="meta"), "must be a dense tensor"),
    ],
)
def test_invalid_input_error_names_index_and_layout(image, message):
    with pytest.raises(InputError, match=r"images\[3\] " + message):
        create_sources([RGB, RGB, RGB, image])


@pytest.mark.parametrize(
    "image", ["a.png", b"bytes", Image.fromarray(RGB), RGB, GRAY, convert_to_tensor(RGB), None, {}]
)
def test_create_sources_rejects_single_image(image):
    with pytest.raises(InputError, match="images must be a sequence of images"):
        create_sources(image)


def test_create_sources_accepts_batches():
    for batch in np.stack([RGB] * 2), np.stack([GRAY] * 2), torch.zeros(2, 3, 64, 96):
        assert [s.decode().values.shape[:2] for s in create_sources(batch)] == [(64, 96)] * 2
    assert [source.name for source in create_sources(np.array(["a.png"]))] == ["a.png"]


def test_size_limits_apply_in_memory(monkeypatch):
    monkeypatch.setattr(image_module, "MAX_FILE_BYTES", 10)
    huge_array = np.broadcast_to(np.uint8(0), (9000, 9000))
    images = [huge_array, torch.zeros(1).expand(9000, 9000), Image.new("1", (9000, 9000))]
    for index, source in enumerate(create_sources([*images, bytes(11)])):
        with pytest.raises(ImageDecodeError, match=rf"images\[{index}\] .*(80 megapixels|larger)"):
            source.decode()


def test_decode_error_has_path_and_reason(tmp_path):
    path = tmp_path / "absent.png"
    with pytest.raises(ImageDecodeError, match=re.escape(f"{path} cannot be read")) as caught:
        ImageSource(path).decode()
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert (error.path, str(error)) == (path, f"{path} {error.reason}.")


def test_decode_does_not_hash(tmp_path, monkeypatch):
    (path := tmp_path / "image.png").write_bytes(encode_png(GRAY))
    monkeypatch.delattr(image_module, "compute_digest")
    for source in create_sources([path, path.read_bytes(), GRAY, Image.fromarray(GRAY)]):
        np.testing.assert_array_equal(source.decode().values[..., 0], GRAY)


def test_record_is_pickled_without_pixels(tmp_path):
    (path := tmp_path / "image.png").write_bytes(encode_png(GRAY))
    records = [replace(ImageRecord.from_image(image), quarter_turns=1) for image in (path, RGB)]
    content = pickle.dumps(records)
    assert len(content) < 1500
    from_file, from_memory = copies = pickle.loads(content)
    assert set(copies) == set(records)
    np.testing.assert_array_equal(from_file.read_pixels()[..., 0], np.rot90(GRAY))
    with pytest.raises(ImageDecodeError, match="another process"):
        from_memory.read_pixels()
    np.testing.assert_array_equal(records[1].read_pixels(), np.rot90(RGB))


def test_record_key_covers_content_and_settings():
    record = ImageRecord.from_image(RGB)
    changes = {"range": (0, 1), "max_pixels": 99, "quarter_turns": 1, "decoding_version": 1}
    variants = [replace(record, **{name: value}) for name, value in changes.items()]
    assert len({r.key for r in [record, *variants, ImageRecord.from_image(GRAY)]}) == 6
    assert ImageRecord.from_image(RGB.copy()).key == record.key
