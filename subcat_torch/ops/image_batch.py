"""A batch of images of unequal sizes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from subcat_torch.errors import InputError
from subcat_torch.ops.device import concatenate_pinned

type ImageInput = Tensor | Sequence[Tensor] | ImageBatch

PIXEL_DTYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class ImageBatch:
    """Images of any sizes, on one device.

    Attributes:
        images: B tensors (1 or 3, H, W) of uint8, or of floats with black at 0 and white at 1.
        mosaics: For a model with a full-resolution feature, a mosaic of patches of each image from
            before it was shrunk. If None, the patches are taken from `images`.
        stacked: The tensor (B, C, H, W) that `images` are views of, if there is one.
    """

    images: Sequence[Tensor]
    mosaics: Sequence[Tensor] | None = None
    stacked: Tensor | None = None

    def __len__(self) -> int:
        return len(self.images)

    @property
    def device(self) -> torch.device:
        """The device of every image."""
        return self.images[0].device

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """Each image's height and width."""
        return [(image.shape[1], image.shape[2]) for image in self.images]

    def select(self, indices: Sequence[int]) -> "ImageBatch":
        """Return the images at `indices`, without copying them."""
        mosaics = None if self.mosaics is None else [self.mosaics[index] for index in indices]
        return ImageBatch([self.images[index] for index in indices], mosaics)

    def to(self, device: torch.device | str) -> "ImageBatch":
        """Return the batch on `device`. An upload takes one asynchronous copy per dtype."""
        device = torch.device(device)
        if device == self.device:
            return self
        images = [*self.images, *(self.mosaics or ())]
        is_upload = images[0].is_cpu and device.type != "cpu"
        if is_upload and not any(image.requires_grad for image in images):
            # Decoders give (H, W, C), so flattening in that order copies nothing.
            return PinnedBatch([image.permute(1, 2, 0) for image in images], len(self)).to(device)
        moved = [image.to(device) for image in images]
        return ImageBatch(moved[: len(self)], moved[len(self) :] or None)


class PinnedBatch:
    """A copy of CPU images in pinned memory. Any thread may create it for another to upload.

    Args:
        images: B tensors (H, W, C), followed by their mosaics if they have any.
        image_count: B.
    """

    def __init__(self, images: Sequence[Tensor], image_count: int):
        parts: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        offsets: dict[torch.dtype, int] = defaultdict(int)
        self._image_count = image_count
        self._layouts: list[tuple] = []  # the dtype, and the arguments of as_strided
        for image in images:
            dtype, (height, width, channel_count) = image.dtype, image.shape
            strides = 1, width * channel_count, channel_count
            self._layouts.append((dtype, (channel_count, height, width), strides, offsets[dtype]))
            parts[dtype].append(image.reshape(-1))
            offsets[dtype] += image.numel()
        self._buffers = {dtype: concatenate_pinned(parts[dtype]) for dtype in parts}

    def to(self, device: torch.device) -> ImageBatch:
        """Upload the batch, with one asynchronous copy per dtype."""
        buffers = {d: buffer.to(device, non_blocking=True) for d, buffer in self._buffers.items()}
        images = [buffers[dtype].as_strided(*layout) for dtype, *layout in self._layouts]
        return ImageBatch(images[: self._image_count], images[self._image_count :] or None)


def as_image_batch(images: ImageInput) -> ImageBatch:
    """Wrap images as a batch, checking shapes and dtypes but no values.

    Args:
        images: A tensor (B, 1 or 3, H, W), a list of tensors (1 or 3, H, W), or a batch.

    Returns:
        A batch that shares the images' memory.
    """
    if isinstance(images, ImageBatch):
        return images
    if isinstance(images, Tensor):
        check_pixels(images, "images", "(B, 1 or 3, H, W)", 4)
        return ImageBatch(images.unbind(), stacked=images)
    if not len(images):
        raise InputError("images: expected at least 1 image, got 0.")
    for index, image in enumerate(images):
        check_pixels(image, f"images[{index}]", "(1 or 3, H, W)", 3)
    return ImageBatch(list(images))


def check_pixels(pixels: Tensor, name: str, layout: str, ndim: int) -> None:
    """Raise InputError unless the argument `name` has `ndim` axes, 1 or 3 channels and pixels."""
    if not isinstance(pixels, Tensor):
        raise InputError(f"{name}: expected a tensor, got {type(pixels).__name__}.")
    if pixels.ndim != ndim or pixels.shape[-3] not in (1, 3) or pixels.numel() == 0:
        raise InputError(f"{name}: expected shape {layout}, got {tuple(pixels.shape)}.")
    if pixels.dtype not in PIXEL_DTYPES:
        raise InputError(f"{name}: expected uint8 or floating-point pixels, got {pixels.dtype}.")
