"""Input images: their sources, their identity by content, and the retention of decoded pixels."""

import hashlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from subcat_torch.cache.digests import get_file_signature
from subcat_torch.config.dataset import DECODING_VERSION
from subcat_torch.data.decode import decode_image
from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.data.in_memory import (
    MAX_CHANNEL_COUNT,
    check_array,
    convert_array,
    convert_pillow_image,
    convert_tensor_to_array,
    read_pillow_file,
)
from subcat_torch.data.pixels import DecodedImage, RawImage
from subcat_torch.data.render import Views, extract_mosaic, limit_size, render_image, render_views
from subcat_torch.data.value_range import EIGHT_BITS, ValueRange
from subcat_torch.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

type ImageInput = str | os.PathLike[str] | bytes | Image.Image | NDArray | Tensor | ImageSource

MAX_FILE_BYTES = 2 * 10**9
ENCODED_TYPES = (bytes, bytearray, memoryview)
ROTATION_CODES = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}


class ImageSource:
    """One input image, in a file or in memory. The input is never modified.

    Every input type gives the same pixels as the equivalent file. Methods are thread-safe.

    Args:
        image: A path, the bytes of an image file, a PIL image, a NumPy array (H, W) or (H, W, C),
            or a tensor (H, W) or (C, H, W). C is 1 (gray), 2 (gray, alpha), 3 (RGB) or 4 (RGBA).
        name: The name in messages of an image in memory. A file is named by its path.

    Attributes:
        name: The name in messages.
        path: The file, or None for an image in memory.

    Raises:
        InputError: `image` has an unsupported type, shape or dtype.
    """

    __slots__ = ("_data", "_last_hash", "name", "path")

    def __init__(self, image: ImageInput, name: str | None = None):
        self.name: str = name or "image"
        self.path: Path | None = None
        self._data: bytes | Image.Image | NDArray | None = None
        # The latest digest, and the file's signature from before the read that it covers.
        self._last_hash: tuple[str, str | None] | None = None
        if isinstance(image, ImageSource):
            self.name, self.path = image.name, image.path
            self._data, self._last_hash = image._data, image._last_hash
        elif isinstance(image, str | os.PathLike):
            self.path = Path(os.fsdecode(image))
            self.name = str(self.path)
        elif isinstance(image, ENCODED_TYPES):
            self._data = bytes(image)
        elif isinstance(image, Image.Image):
            self._data = read_pillow_file(image) or image
        elif isinstance(image, np.ndarray):
            check_array(image, self.name)
            self._data = image
        elif _is_tensor(image):
            self._data = convert_tensor_to_array(image, self.name)
        else:
            raise InputError(
                f"{self.name} must be a path, the bytes of an image file, a PIL image, a NumPy"
                f" array (H, W, C) or a tensor (C, H, W), got {type(image).__name__}."
            )

    def __repr__(self) -> str:
        return f"ImageSource({self.name!r})"

    @property
    def digest(self) -> str:
        """The SHA-256 of the file's bytes, or of the pixels in memory. Computed on first use."""
        return self._last_hash[0] if self._last_hash else self.read_and_hash()[1]

    def set_digest(self, digest: str, signature: str | None) -> None:
        """Record the digest that the file has while `get_file_signature` returns `signature`."""
        self._last_hash = digest, signature

    def read_and_hash(self, signature: str | None = None) -> tuple[bytes | RawImage, str]:
        """Return the current content, for `decode_content`, and its digest.

        Args:
            signature: An earlier `get_file_signature` of the file, which saves a system call.
        """
        signature = signature or (get_file_signature(self.path) if self.path else None)
        content = self._read_content()
        digest = compute_digest(content)
        self.set_digest(digest, signature)
        return content, digest

    def decode(
        self, decoding_version: int = DECODING_VERSION, expected_digest: str | None = None
    ) -> DecodedImage:
        """Read and decode the image.

        Args:
            decoding_version: The model's `decoding_version` setting.
            expected_digest: If set, the digest that the content must still have. The content is
                hashed only if the file's status does not show that it is unchanged.

        Raises:
            ImageDecodeError: The image is unreadable, damaged, too large or has changed.
        """
        content = self._read_verified(expected_digest) if expected_digest else self._read_content()
        return self.decode_content(content, decoding_version)

    def decode_content(
        self, content: bytes | RawImage, decoding_version: int = DECODING_VERSION
    ) -> DecodedImage:
        """Decode the content that `read_and_hash` returned."""
        with self._name_errors():
            return decode_image(content, decoding_version)

    def copy_without_pixels(self) -> Self:
        """Return a copy that does not reference an image in memory, and so cannot decode one."""
        source = copy(self)
        source._data = None
        return source

    def _read_verified(self, expected_digest: str) -> bytes | RawImage:
        last_hash, content = self._last_hash, self._read_content()
        # After the read, so that a concurrent write is detected.
        signature = get_file_signature(self.path) if self.path else None
        is_immutable = isinstance(self._data, bytes)
        if (signature or is_immutable) and last_hash == (expected_digest, signature):
            return content
        if compute_digest(content) != expected_digest:  # its features would get a wrong cache key
            raise ImageDecodeError("changed while the run was using it", self.name, self.path)
        return content

    def _read_content(self) -> bytes | RawImage:
        with self._name_errors():
            if self.path is not None:
                return read_bytes(self.path)
            if isinstance(self._data, bytes):
                _check_file_size(len(self._data))
                return self._data
            if isinstance(self._data, Image.Image):
                return convert_pillow_image(self._data)
            if self._data is None:
                raise ImageDecodeError("is in the memory of another process; pass it as a file")
            return convert_array(self._data)

    @contextmanager
    def _name_errors(self) -> Iterator[None]:
        try:
            yield
        except ImageDecodeError as error:
            raise error.with_source(self) from None


def create_sources(images: Iterable[ImageInput], parameter: str = "images") -> list[ImageSource]:
    """Wrap each of `images` in a new source.

    Args:
        images: Any iterable of inputs, such as a list, an array (N, H, W, C) or a tensor
            (N, C, H, W).
        parameter: The name of the caller's argument, for messages.

    Raises:
        InputError: `images` is a single image, or has an invalid element.
    """
    if not isinstance(images, Iterable | Image.Image | os.PathLike) or isinstance(images, Mapping):
        raise InputError(f"{parameter} must be a sequence of images, got {type(images).__name__}.")
    if description := _describe_single_image(images):
        raise InputError(
            f"{parameter} must be a sequence of images, got {description}. Wrap a single image in"
            " a list."
        )
    return [ImageSource(image, f"{parameter}[{index}]") for index, image in enumerate(images)]


def _describe_single_image(images: Any) -> str | None:
    if isinstance(images, (str, os.PathLike, Image.Image, *ENCODED_TYPES)):
        return f"one {type(images).__name__}"
    is_numeric_array = isinstance(images, np.ndarray) and images.dtype.kind not in "OUS"
    if not is_numeric_array and not _is_tensor(images):
        return None
    shape = tuple(images.shape)
    # Three axes may also be a batch (N, H, W), unless one has the length of a channel axis.
    channel_axes = shape[2:] if is_numeric_array else shape[::2]
    if len(shape) < 3 or (len(shape) == 3 and min(channel_axes) <= MAX_CHANNEL_COUNT):
        return f"one {'array' if is_numeric_array else 'tensor'} of shape {shape}"
    return None


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # no tensor can exist before torch is imported
    return torch is not None and isinstance(value, torch.Tensor)


def read_bytes(path: Path) -> bytes:
    """Read an image file. Raise ImageDecodeError if it is unreadable or exceeds MAX_FILE_BYTES."""
    try:
        with path.open("rb", buffering=0) as file:
            _check_file_size(os.fstat(file.fileno()).st_size, path)
            return file.readall()
    except OSError as error:
        raise ImageDecodeError(f"cannot be read ({error.strerror})", path=path) from None


def _check_file_size(byte_count: int, path: Path | None = None) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise ImageDecodeError(f"is larger than {MAX_FILE_BYTES // 10**9} GB", path=path)


def compute_digest(content: bytes | RawImage) -> str:
    """Return the SHA-256 of bytes, or of everything that determines an in-memory image's pixels."""
    if not isinstance(content, RawImage):
        return hashlib.sha256(content).hexdigest()
    arrays = [array for array in (content.image.values, content.alpha) if array is not None]
    layouts = [(array.dtype.str, array.shape) for array in arrays]
    digest = hashlib.sha256(repr((layouts, content.profile, content.premultiplied)).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


class RetainedImage(NamedTuple):
    """An entry of a PixelCache."""

    image: DecodedImage
    is_downscaled: bool = False  # to the cache's `max_pixels`
    mosaic: DecodedImage | None = None  # of a downscaled image, at the cache's `detail_side`


class PixelCache:
    """Retains decoded images in memory, by digest. Methods are thread-safe.

    Nothing is evicted: each pass reads the images in the same order, so LRU would never hit. A
    large 8-bit image is retained as its downscaled copy and its mosaic. Other sample types are
    retained at full size, because their rendering depends on a value range that is not known yet.

    Args:
        budget: The maximum total size of the retained arrays, in bytes.
        max_pixels: The `max_pixels` of the records that will be read.
        detail_side: The mosaic size that may be requested.

    Attributes:
        byte_count: The current total size.
    """

    def __init__(self, budget: int, max_pixels: int | None = None, detail_side: int | None = None):
        self.budget, self.max_pixels, self.detail_side = budget, max_pixels, detail_side
        self.byte_count = 0
        self._entries: dict[tuple[str, int], RetainedImage] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (0,)

    def add(self, digest: str, decoded: DecodedImage) -> None:
        """Retain an image if it fits. The caller must not modify `decoded` afterward."""
        key, values = (digest, decoded.decoding_version), decoded.values
        max_pixels = self.max_pixels if values.dtype == np.uint8 else None
        estimate = min(values.nbytes, max_pixels * values.shape[2]) if max_pixels else values.nbytes
        if key in self._entries or self.byte_count + estimate > self.budget:
            return
        small = limit_size(values, max_pixels)
        # A view would keep the larger array behind it allocated.
        if small.shape == values.shape:
            entry = RetainedImage(decoded._replace(values=np.ascontiguousarray(values)))
        else:
            mosaic = extract_mosaic(decoded, self.detail_side) if self.detail_side else None
            entry = RetainedImage(decoded._replace(values=small.copy()), True, mosaic)
        size = sum(part.values.nbytes for part in (entry.image, entry.mosaic) if part)
        with self._lock:
            if key not in self._entries and self.byte_count + size <= self.budget:
                self._entries[key] = entry
                self.byte_count += size

    def get_full_image(self, digest: str, decoding_version: int) -> DecodedImage | None:
        """Return an image that is retained at full size, or None. It must not be modified."""
        entry = self._entries.get((digest, decoding_version))
        return entry.image if entry and not entry.is_downscaled else None

    def render_views(self, record: "ImageRecord", detail_side: int | None) -> Views[NDArray] | None:
        """Return the upright views of `record`, or None if the retained pixels do not suffice.

        The views may share memory with the cache.
        """
        entry = self._entries.get((record.digest, record.decoding_version))
        if entry is None:
            return None
        if not entry.is_downscaled:
            return render_views(entry.image, record.range, record.max_pixels, detail_side)
        if record.max_pixels != self.max_pixels or detail_side not in (None, self.detail_side):
            return None
        image = render_image(entry.image, record.range, None)
        if detail_side is None or entry.mosaic is None:
            return Views(image)
        return Views(image, render_image(entry.mosaic, record.range, None))

    def release(self) -> None:
        """Free the retained images, and retain no more."""
        with self._lock:
            self._entries, self.budget, self.byte_count = {}, 0, 0


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """An image identified by content, and the settings with which a model reads it.

    Records are hashable, and are pickled without pixels.

    Attributes:
        source: The file or in-memory image.
        digest: The digest that `source` must have.
        range: The sample values of black and white.
        max_pixels: The area to which a larger image is downscaled, or None.
        quarter_turns: The number of counterclockwise rotations by 90°.
        decoding_version: The model's `decoding_version` setting.
        pixel_cache: Where decoded pixels are retained, or None.
        path: The source's file, or None. Records of different files are unequal.
    """

    source: ImageSource = field(compare=False)
    digest: str
    range: ValueRange = EIGHT_BITS
    max_pixels: int | None = None
    quarter_turns: int = 0
    decoding_version: int = DECODING_VERSION
    pixel_cache: PixelCache | None = field(default=None, compare=False, repr=False)
    path: Path | None = field(init=False, repr=False)
    _key: str = field(default="", init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", self.source.path)

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self.range, self.max_pixels, self.quarter_turns, self.decoding_version
        return type(self), (self.source.copy_without_pixels(), self.digest, *settings)

    @classmethod
    def from_image(cls, image: ImageInput) -> Self:
        """Hash an input, and return its record with default settings."""
        source = ImageSource(image)
        return cls(source, source.digest)

    @property
    def name(self) -> str:
        """The source's name in messages."""
        return self.source.name

    @property
    def key(self) -> str:
        """A cache key that covers everything on which `read_pixels` depends."""
        if not self._key:
            settings = *map(float, self.range), self.max_pixels, self.quarter_turns
            description = repr((self.digest, *settings, self.decoding_version))
            object.__setattr__(self, "_key", hashlib.sha256(description.encode()).hexdigest())
        return self._key

    def read_pixels(self) -> NDArray:
        """Return a copy of the `image` of `read_views`."""
        return self.read_views(None).image.copy()

    def read_views(self, detail_side: int | None) -> Views[NDArray]:
        """Render and rotate the image, decoding it only if its pixels are not retained.

        Args:
            detail_side: The side of the full-resolution mosaic, or None for no mosaic.

        Returns:
            Arrays (H, W, 3), as `render_image` gives them. They may share memory with the pixel
            cache, and must not be modified.

        Raises:
            ImageDecodeError: The source has become unreadable or has changed.
        """
        cache = self.pixel_cache
        views = cache.render_views(self, detail_side) if cache else None
        if views is None:
            decoded = self.source.decode(self.decoding_version, self.digest)
            if cache:
                cache.add(self.digest, decoded)
                views = cache.render_views(self, detail_side)
            if views is None:
                views = render_views(decoded, self.range, self.max_pixels, detail_side)
        if not (turns := self.quarter_turns % 4):
            return views
        image, detail = views
        code = ROTATION_CODES[turns]
        return Views(cv2.rotate(image, code), None if detail is None else cv2.rotate(detail, code))
