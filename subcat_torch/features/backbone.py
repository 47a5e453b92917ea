"""A network as a local model: images to square windows, and windows to tokens."""

import inspect
import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from subcat_torch.config.features import DEPTH_COUNT
from subcat_torch.errors import InputError, get_first_line
from subcat_torch.features.custom_module import CUSTOM_MODULE_LOCK, get_parameter_dtype
from subcat_torch.features.local import LocalFeatures, LocalModel, flatten_feature_map
from subcat_torch.features.networks import Preprocessing
from subcat_torch.features.precision import InferenceCopy, has_bfloat16, use_precision
from subcat_torch.ops.device import upload
from subcat_torch.ops.image_batch import ImageBatch
from subcat_torch.ops.memory import compute_block_length
from subcat_torch.ops.resize import resize_images

type Output = Literal["pooled", "tokens", "intermediate_tokens"]
type Box = tuple[float, float, float, float]  # left, top, width and height in the input image
type WindowPlan = tuple[Tensor, tuple[int, int], list[Box]]  # a region, its new size, its windows

MAX_WINDOWS = 16  # a longer strip is compressed along its length
MAX_BATCH_SIZE, MAX_CPU_BATCH_SIZE = 256, 64  # windows
BATCH_MULTIPLE = 8  # a GPU selects kernels for each batch size, so it gets few different ones
WINDOW_PIXEL_BYTES = 256  # an estimate of the activations; an underestimate costs a retry


@dataclass(frozen=True)
class TokenFeatures(LocalFeatures):
    """One run of equal length per window.

    Attributes:
        class_tokens: Shape (windows, width), if the network has a class token.
    """

    class_tokens: Tensor | None = None


class Backbone(LocalModel):
    """A network whose outputs on square windows of an image are that image's local features.

    Args:
        network: Maps normalized windows (B, 3, S, S) to (B, D), (B, n, D) or (B, D, h, w).
        preprocessing: The window size, and the normalization of pixels.
        output: "pooled" is the network's own output. "tokens" are the patch tokens, or cells of
            the feature map, of its `forward_features`. "intermediate_tokens" concatenates a
            transformer's patch tokens after each third of its blocks.
        view: "whole" covers the image with windows; "crop" takes the central square alone.
        precision: "mixed" multiplies in bfloat16 on devices that have instructions for it.
        use_fused_kernels: Whether a CPU runs linear layers on oneDNN's packed weights.
        is_custom: Whether `network` is a caller's. It then runs unmodified, one call at a time.

    Attributes:
        initial_checksum: If the weights came from a name or a file, their `compute_checksum`.
        batch_size: The most windows per call of the network. A GPU's free memory also limits it.
    """

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        output: Output = "tokens",
        view: Literal["whole", "crop"] = "whole",
        precision: Literal["full", "mixed"] = "full",
        use_fused_kernels: bool = True,
        is_custom: bool = False,
    ):
        super().__init__()
        self.network = network
        self.preprocessing = preprocessing
        self.output, self.view, self.precision = output, view, precision
        self.use_fused_kernels = use_fused_kernels
        self.is_thread_safe = not is_custom
        self.batch_size = MAX_BATCH_SIZE
        self._inference_copy = InferenceCopy()
        moments = torch.tensor([preprocessing.mean, preprocessing.std], device="cpu")
        self.moments: Tensor
        self.register_buffer("moments", moments[..., None, None], persistent=False)
        self.initial_checksum: int | None = None

    def compute_checksum(self) -> int:
        """Return a fast checksum of the network's values, which is the same on every device."""
        values = (value.detach().float() for value in self.network.state_dict().values())
        return int(sum(value.view(torch.int32).sum(dtype=torch.int32).long() for value in values))

    def train(self, mode: bool = True) -> "Backbone":
        """Leave a frozen network in evaluation mode, so that its batch statistics stay fixed."""
        super().train(mode)
        if not any(parameter.requires_grad for parameter in self.network.parameters()):
            self.network.eval()
        return self

    def is_mixed(self, device: torch.device) -> bool:
        """Return whether products are in bfloat16 on `device`."""
        return self.precision == "mixed" and has_bfloat16(device)

    def count(self, height: int, width: int) -> int:
        """Return the number of features of an image of this size. It runs the network once."""
        blank = self.moments.new_zeros(3, 1, 1)
        token_count = len(next(self.forward_features(ImageBatch([blank]))).values)
        return token_count * (count_windows(height, width) if self.view == "whole" else 1)

    def forward_features(
        self, images: ImageBatch, pooling_bytes: int | None = None
    ) -> Iterator[LocalFeatures]:
        """Yield the tokens of one batch of windows at a time, as `TokenFeatures`."""
        windows: list[Tensor] = []
        boxes: list[Box] = []
        image_indices: list[int] = []
        plan = _cover_with_windows if self.view == "whole" else _crop_center
        regions, shapes, box_lists = zip(
            *[plan(image, self.preprocessing) for image in images.images], strict=True
        )
        resized = resize_images(regions, shapes, self.preprocessing.resize_mode)
        for index, (image, image_boxes) in enumerate(zip(resized, box_lists, strict=True)):
            axis = 1 if image.shape[1] > image.shape[2] else 2
            windows += image.expand(3, -1, -1).split(self.preprocessing.size, axis)
            boxes += image_boxes
            image_indices += [index] * len(image_boxes)
        if len({window.dtype for window in windows}) > 1:
            windows = [_convert_to_float(window) for window in windows]
        start = 0
        while start < len(windows):
            tokens, class_tokens = self._run_next_batch(windows[start:])
            (window_count, token_count), end = tokens.shape[:2], start + len(tokens)
            yield TokenFeatures(
                tokens.flatten(0, 1),
                [token_count] * window_count,
                image_indices[start:end],
                len(images),
                partial(_locate_tokens, boxes[start:end], token_count, tokens.device),
                class_tokens,
            )
            start = end

    def _run_next_batch(self, windows: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Reduce `batch_size`, for later calls too, whenever the device runs out of memory."""
        if torch.compiler.is_compiling():
            return self._run_network(torch.stack(windows), self.network, False)
        device, size = windows[0].device, self.preprocessing.size
        is_mixed = self.is_mixed(device)
        network = self.network
        if self.is_thread_safe:
            network = self._inference_copy.get(network, is_mixed, self.use_fused_kernels)
        while True:
            limit = self._compute_batch_limit(device)
            count = min(limit, len(windows))
            is_padded = device.type != "cpu" and not network.training
            padding = min(-count % BATCH_MULTIPLE, limit - count) if is_padded else 0
            try:
                batch = torch.stack(windows[:count])
                with nullcontext() if self.is_thread_safe else CUSTOM_MODULE_LOCK:
                    return self._run_network(batch, network, is_mixed, padding)
            except torch.OutOfMemoryError:
                if count + padding == 1:
                    raise InputError(
                        f"device={device} has too little free memory to run the backbone on one"
                        f" image of {size} px. Free some, or use device=cpu."
                    ) from None
                self.batch_size = 1 << ((count + padding - 1).bit_length() - 1)  # a power of two
            except (AssertionError, RuntimeError) as error:
                raise InputError(
                    f"The backbone cannot run at backbone.size={size}: {get_first_line(error)}"
                ) from error

    def _compute_batch_limit(self, device: torch.device) -> int:
        if device.type == "cpu":
            return min(self.batch_size, MAX_CPU_BATCH_SIZE)
        window_bytes = WINDOW_PIXEL_BYTES * self.preprocessing.size**2
        limit = compute_block_length(device, window_bytes, self.batch_size)
        return limit - limit % BATCH_MULTIPLE or limit

    def _run_network(
        self, windows: Tensor, network: Any, is_mixed: bool, padding: int = 0
    ) -> tuple[Tensor, Tensor | None]:
        """Return the tokens (B, n, D) and class tokens (B, width) of windows (B, 3, S, S)."""
        count, class_tokens = len(windows), None
        pixels = (_convert_to_float(windows) - self.moments[0]) / self.moments[1]
        pixels = F.pad(pixels, (0, 0, 0, 0, 0, 0, 0, padding)) if padding else pixels
        pixels = pixels.to(get_parameter_dtype(self.network))
        with use_precision(pixels.device, is_mixed):
            if self.output == "pooled":
                tokens = flatten_feature_map(network(pixels))
            elif self.output == "tokens":
                tokens = flatten_feature_map(network.forward_features(pixels))
                if has_class_token(network):
                    class_tokens = tokens[:, 0]
                    tokens = tokens[:, getattr(network, "num_prefix_tokens", 1) :]
            else:
                layers = _compute_intermediates(network, pixels)
                tokens = torch.cat([patches[:count] for patches, _ in layers], 2)
                class_tokens = layers[-1][1][:, 0]
        dtype = torch.promote_types(pixels.dtype, torch.float32)
        return tokens[:count].to(dtype), (
            None if class_tokens is None else class_tokens[:count].to(dtype)
        )


def has_class_token(network: nn.Module) -> bool:
    """Return whether the network's first token is a class token."""
    return getattr(network, "cls_token", None) is not None


def has_intermediate_tokens(network: Any) -> bool:
    """Return whether the network supports `output="intermediate_tokens"`."""
    method = getattr(network, "forward_intermediates", None)
    if method is None or "return_prefix_tokens" not in inspect.signature(method).parameters:
        return False
    return len(network.blocks) >= DEPTH_COUNT


def count_windows(height: int, width: int) -> int:
    """Return the count that distorts the image least: by at most √2, below MAX_WINDOWS."""
    aspect = max(height, width) / min(height, width)
    count = math.floor(aspect)
    return min(MAX_WINDOWS, count + (aspect**2 > count * (count + 1)))


def _compute_intermediates(network: Any, pixels: Tensor) -> list[tuple[Tensor, Tensor]]:
    depths = [math.ceil(len(network.blocks) * (n + 1) / DEPTH_COUNT) for n in range(DEPTH_COUNT)]
    return network.forward_intermediates(
        pixels,
        indices=[depth - 1 for depth in depths],
        return_prefix_tokens=True,
        norm=True,
        output_fmt="NLC",
        intermediates_only=True,
    )


def _cover_with_windows(image: Tensor, preprocessing: Preprocessing) -> WindowPlan:
    """Make the whole image a row or column of windows, so that every pixel counts."""
    (_, height, width), size = image.shape, preprocessing.size
    count = count_windows(height, width)
    boxes: list[Box]
    if height > width:
        shape, boxes = (
            (count * size, size),
            [(0, n * height / count, width, height / count) for n in range(count)],
        )
    else:
        shape, boxes = (
            (size, count * size),
            [(n * width / count, 0, width / count, height) for n in range(count)],
        )
    return image, shape, boxes


def _crop_center(image: Tensor, preprocessing: Preprocessing) -> WindowPlan:
    """Plan the one window of the network's published preprocessing."""
    # Cropping before resizing bounds the work on long strips.
    side, size = max(1, round(preprocessing.crop * min(image.shape[1:]))), preprocessing.size
    top, left = ((length - side) // 2 for length in image.shape[1:])
    square = image[:, top : top + side, left : left + side]
    return square, (size, size), [(left, top, side, side)]


def _locate_tokens(
    boxes: list[Box], token_count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Tokens that form no square grid all get their window's position."""
    side = math.isqrt(token_count) if math.isqrt(token_count) ** 2 == token_count else 1
    origins, sizes = torch.tensor(boxes, dtype=torch.float32, device="cpu")[:, None].split(2, 2)
    indices = torch.arange(token_count, device="cpu")
    cells = torch.stack([indices % side, indices // side % side], 1)
    centers = origins + sizes * (cells + 0.5) / side
    scales = (sizes.prod(2).sqrt() / side).expand(-1, token_count)
    return upload(centers.flatten(0, 1), device), upload(scales.flatten(), device)


def _convert_to_float(pixels: Tensor) -> Tensor:
    return pixels / 255 if pixels.dtype == torch.uint8 else pixels
