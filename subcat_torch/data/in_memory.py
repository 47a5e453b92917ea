"""Convert arrays, tensors and PIL images to the decoders' output, without modifying them."""

import threading
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.ImageOps import exif_transpose

from subcat_torch.data.color_metadata import find_loaded_profile
from subcat_torch.data.decode import FORMATS, convert_pillow_pixels, translate_codec_errors
from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.data.pixels import DecodedImage, RawImage, check_dimensions
from subcat_torch.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

CHANNEL_DESCRIPTION = "C = 1 (gray), 2 (gray and alpha), 3 (RGB) or 4 (RGBA)"
MAX_CHANNEL_COUNT = 4
# The same PIL image may be listed twice, and neither its file object nor `load` is thread-safe.
_PILLOW_LOCKS = [threading.Lock() for _ in range(61)]


def check_array(array: NDArray, name: str) -> None:
    """Raise InputError unless `array` has shape (H, W) or (H, W, C) and a real dtype."""
    if not _is_image_shape(array.shape, channel_axis=2):
        raise InputError(
            f"{name} must be a non-empty array of shape (H, W) or (H, W, C) with"
            f" {CHANNEL_DESCRIPTION}, got shape {array.shape}."
        )
    if array.dtype.kind not in "buif" or array.itemsize > 8:
        raise InputError(_describe_invalid_dtype(name, array.dtype))


def convert_tensor_to_array(tensor: "Tensor", name: str) -> NDArray:
    """Return a tensor (H, W) or (C, H, W) as an array (H, W) or (H, W, C), a view if possible."""
    import torch

    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        raise InputError(
            f"{name} must be a dense tensor with data, got a meta, nested or sparse tensor."
        )
    if not _is_image_shape(tensor.shape, channel_axis=0):
        raise InputError(
            f"{name} must be a non-empty tensor of shape (H, W) or (C, H, W) with"
            f" {CHANNEL_DESCRIPTION}, got shape {tuple(tensor.shape)}."
        )
    if tensor.is_complex() or tensor.is_quantized:
        raise InputError(_describe_invalid_dtype(name, tensor.dtype))
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4 and tensor.dtype != torch.float16:
        tensor = tensor.float()  # NumPy has neither bfloat16 nor float8
    array = tensor.numpy(force=True)
    return array if array.ndim == 2 else np.moveaxis(array, 0, 2)


def _is_image_shape(shape: tuple[int, ...], channel_axis: int) -> bool:
    has_valid_channels = len(shape) == 3 and shape[channel_axis] <= MAX_CHANNEL_COUNT
    return (len(shape) == 2 or has_valid_channels) and 0 not in shape


def _describe_invalid_dtype(name: str, dtype: object) -> str:
    return (
        f"{name} must have a bool, integer or floating-point dtype of at most 64 bits, got {dtype}."
    )


def convert_array(array: NDArray) -> RawImage:
    """Copy an array that has passed `check_array`. The last of 2 or 4 channels is alpha."""
    check_dimensions(array.shape[1], array.shape[0])
    values = np.atleast_3d(np.array(array, array.dtype.newbyteorder("="), order="C"))
    if values.dtype == bool:
        values = values * np.uint8(255)
    if values.shape[2] % 2:
        return RawImage(DecodedImage(values))
    return RawImage(DecodedImage(values[..., :-1]), alpha=values[..., -1])


def read_pillow_file(image: Image.Image) -> bytes | None:
    """Return the file behind a PIL image that has not been loaded, or None.

    Decoding the file preserves what Pillow would discard, such as 16-bit color and declared bit
    depths. An image with several frames or with `draft` settings is left to Pillow.
    """
    if not isinstance(image, ImageFile.ImageFile) or image.format not in FORMATS:
        return None
    with _get_pillow_lock(image), suppress(OSError, ValueError, EOFError, SyntaxError):
        file = image.fp
        if (
            file
            and image.tile
            and not (image.decoderconfig or getattr(image, "is_animated", False))
        ):
            position = file.tell()
            file.seek(0)
            content = file.read()
            file.seek(position)
            return content
    return None


def convert_pillow_image(image: Image.Image) -> RawImage:
    """Copy the current frame of a PIL image, with its EXIF orientation applied."""
    check_dimensions(*image.size)
    if image.mode == "LAB":
        raise ImageDecodeError("has mode LAB; convert it to gray or RGB")
    with translate_codec_errors():
        with _get_pillow_lock(image):
            _load_pillow_image(image)
            profile, upright = find_loaded_profile(image), _copy_upright(image)
        if upright.mode in ("L", "F", "I", "I;16", "I;16L", "I;16B", "I;16N"):
            raw = convert_array(np.asarray(upright))._replace(profile=profile)
            if upright.has_transparency_data:
                return raw._replace(alpha=np.array(upright.convert("RGBA"))[..., 3])
            return raw
        if upright.mode in ("La", "RGBa"):
            return convert_array(np.asarray(upright))._replace(profile=profile, premultiplied=True)
        return convert_pillow_pixels(upright, profile)


def _get_pillow_lock(image: Image.Image) -> threading.Lock:
    return _PILLOW_LOCKS[id(image) % len(_PILLOW_LOCKS)]


def _load_pillow_image(image: Image.Image) -> None:
    try:
        image.load()
    except (AssertionError, AttributeError, ValueError):  # the type depends on the format
        file = getattr(image, "fp", None)
        if file is not None and not file.closed:
            raise
        raise ImageDecodeError(
            "is a closed PIL image; call its load() method inside the with block, or pass its path"
        ) from None


def _copy_upright(image: Image.Image) -> Image.Image:
    # For these formats, Pillow would also apply an XMP orientation, which the decoders ignore.
    if image.format not in ("JPEG", "MPO", "PNG") or "exif" in image.info:
        with suppress(Exception):  # Pillow raises many types for malformed EXIF data
            return exif_transpose(image)
    return image.copy()
