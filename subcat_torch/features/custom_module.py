"""A caller's nn.Module as a descriptor or backbone."""

import copy
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import override

import torch
from torch import Tensor, nn

from subcat_torch.errors import InputError, get_first_line
from subcat_torch.features.local import LocalFeatures, LocalModel, flatten_feature_map
from subcat_torch.features.precision import use_precision
from subcat_torch.ops.image_batch import ImageBatch

# A caller's module may keep state between its hooks and its forward, so calls must not overlap.
CUSTOM_MODULE_LOCK = threading.RLock()


class ModuleDescriptor(LocalModel):
    """Run a module on each image at its full size.

    Args:
        module: Maps RGB floats (1, 3, H, W) in [0, 1] to a feature map (1, D, h, w), whose cells
            are taken to tile the image, or to features (1, n, D) without positions.
    """

    is_thread_safe = False

    def __init__(self, module: nn.Module):
        super().__init__()
        self.module = module
        self._counts: dict[tuple[int, int], int] = {}

    @override
    @torch.no_grad()
    def count(self, height: int, width: int) -> int:
        """It runs the module once for each new size."""
        if (height, width) not in self._counts:
            tensors = [*self.module.parameters(), *self.module.buffers()]
            blank = torch.zeros(3, height, width, device=tensors[0].device if tensors else None)
            self._counts[height, width] = len(
                next(self.forward_features(ImageBatch([blank]))).values
            )
        return self._counts[height, width]

    @override
    def forward_features(
        self, images: ImageBatch, pooling_bytes: int | None = None
    ) -> Iterator[LocalFeatures]:
        dtype = get_parameter_dtype(self.module)
        lock = nullcontext() if torch.compiler.is_compiling() else CUSTOM_MODULE_LOCK
        for index, image in enumerate(images.images):
            pixels = image.to(dtype) / 255 if image.dtype == torch.uint8 else image.to(dtype)
            with lock, use_precision(image.device, False):
                output = self.module(pixels.expand(1, 3, -1, -1).clone())  # it may work in place
            values = flatten_feature_map(output)[0].contiguous()
            values = values.to(torch.promote_types(values.dtype, torch.float32))
            if not len(values):
                raise InputError(f"descriptor: got no features for size {tuple(image.shape[1:])}.")
            locate = partial(_locate_cells, image, output) if output.ndim == 4 else None
            yield LocalFeatures(values, [len(values)], [index], len(images), locate)


def get_parameter_dtype(module: nn.Module) -> torch.dtype:
    """Return the dtype of the module's first floating-point parameter, or float32."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            return parameter.dtype
    return torch.float32


def copy_custom_module(module: nn.Module, role: str, input_size: int) -> nn.Module:
    """Return a frozen copy in evaluation mode, after checking that it computes the same.

    Args:
        module: The caller's module, which is not modified.
        role: "descriptor" or "backbone", for messages.
        input_size: The side of the image on which the two are compared.
    """
    try:
        frozen = copy.deepcopy(module).eval().requires_grad_(False)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{role}: cannot copy the module: {get_first_line(error)}") from None
    # A copied closure still refers to the original module, so the copy would return stale values.
    if any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules()):
        modes = {layer: layer.training for layer in module.modules()}
        generator, tensors = torch.Generator().manual_seed(0), list(module.state_dict().values())
        image = torch.rand(1, 3, input_size, input_size, generator=generator, device="cpu")
        image = image.to(tensors[0].device if tensors else "cpu", get_parameter_dtype(module))
        try:
            with CUSTOM_MODULE_LOCK, torch.no_grad():
                actual, expected = frozen(image.clone()), module.eval()(image)
            torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-4)
        except (AssertionError, AttributeError, LookupError, TypeError) as error:
            raise InputError(
                f"{role}: a deep copy of the module does not compute the same output"
                f" ({get_first_line(error)}). Register its methods as the hooks, not closures."
            ) from None
        finally:
            for layer, mode in modes.items():
                layer.training = mode
    return frozen


def _locate_cells(image: Tensor, feature_map: Tensor) -> tuple[Tensor, Tensor]:
    row_count, column_count = feature_map.shape[2:]
    cell_height, cell_width = image.shape[1] / row_count, image.shape[2] / column_count
    indices = torch.arange(row_count * column_count, device=image.device)
    x, y = (
        (indices % column_count + 0.5) * cell_width,
        (indices // column_count + 0.5) * cell_height,
    )
    return torch.stack([x, y], 1), torch.full_like(x, (cell_height * cell_width) ** 0.5)
