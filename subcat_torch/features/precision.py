"""Run a network's products in the fastest form that its device has instructions for."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from subcat_torch.ops import onednn

SAMPLED_VALUE_COUNT = 16


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def use_precision(device: torch.device, is_mixed: bool) -> Any:
    """Return a context that multiplies in bfloat16 if `is_mixed`, else in the weights' dtype."""
    autocast = torch.autocast(device.type, torch.bfloat16, is_mixed)
    if device.type != "cuda" or is_mixed or torch.compiler.is_compiling():
        return autocast
    return _TF32.disable(autocast)


class _Tf32Switch:
    """cuDNN's setting is global, so only the last of overlapping calls restores it."""

    def __init__(self) -> None:
        self._lock, self._user_count, self._original = threading.Lock(), 0, ""

    @contextmanager
    def disable(self, autocast: torch.autocast) -> Iterator[None]:
        convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        with self._lock:
            if not self._user_count:
                self._original, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
            self._user_count += 1
        try:
            with autocast:
                yield
        finally:
            with self._lock:
                self._user_count -= 1
                if not self._user_count:
                    convolutions.fp32_precision = self._original


_TF32 = _Tf32Switch()


class InferenceCopy:
    """Caches `optimize_for_inference` of a network until its tensors change."""

    def __init__(self) -> None:
        self._cached: tuple[list, nn.Module] | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()

    def get(self, network: nn.Module, is_mixed: bool, use_fused_kernels: bool) -> nn.Module:
        """Return the copy, or `network` itself if it is trainable, hooked or not float32."""
        signature: list = [is_mixed, use_fused_kernels]
        layers: list[Any] = [network]
        for layer in layers:  # one traversal, as this runs for every image
            if layer.training or layer._forward_hooks or layer._forward_pre_hooks:
                return network
            for parameter in layer._parameters.values():
                if parameter is None:
                    continue
                # Fused optimizers change parameters without incrementing their version counters.
                if parameter.requires_grad or parameter.dtype != torch.float32:
                    return network
                signature.append(_identify_tensor(parameter))
                # Writes through `.data` have no version. Reading a GPU's values would synchronize.
                if parameter.is_cpu and parameter.ndim > 1:
                    signature.append(parameter.numpy().flat[:SAMPLED_VALUE_COUNT].tobytes())
            signature += [_identify_tensor(b) for b in layer._buffers.values() if b is not None]
            signature.append(id(layer))
            layers += [child for child in layer._modules.values() if child is not None]
        if (cached := self._cached) is None or cached[0] != signature:
            optimized = optimize_for_inference(network, is_mixed, use_fused_kernels)
            cached = self._cached = signature, optimized
        return cached[1]


def _identify_tensor(tensor: torch.Tensor) -> tuple[int, int]:
    """The copy keeps its source's storage alive, so no new tensor can have the same address."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def optimize_for_inference(
    network: nn.Module, is_mixed: bool, use_fused_kernels: bool
) -> nn.Module:
    """Return a copy with converted or packed weights, which shares all other tensors.

    If `is_mixed`, call it under `use_precision`, which alone would convert the weights each time.
    Norms and residual sums stay in float32.
    """
    from timm.layers import Mlp  # slow to import

    shared = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
    is_cpu = all(tensor.is_cpu for tensor in shared.values())
    optimized = copy.deepcopy(network, dict(shared))
    optimized.__dict__["_source_storages"] = [tensor.detach() for tensor in shared.values()]
    dtype = torch.bfloat16 if is_mixed else torch.float32
    should_pack = use_fused_kernels and is_cpu and onednn.AVAILABLE
    for layer in list(optimized.modules()):
        if should_pack and type(layer) is Mlp and _is_linear_then_gelu(layer):
            onednn.PackedLinear.convert(layer.fc1, dtype, gelu=True)
            layer.act = nn.Identity()
        elif should_pack and type(layer) is nn.Linear:
            onednn.PackedLinear.convert(layer, dtype, gelu=False)
        elif is_mixed and (type(layer) is nn.Linear or isinstance(layer, nn.Conv2d)):
            for name, tensor in list(layer.named_parameters(recurse=False)):
                layout = torch.channels_last if tensor.ndim == 4 else torch.preserve_format
                setattr(layer, name, nn.Parameter(tensor.to(dtype, memory_format=layout), False))
    return optimized


def _is_linear_then_gelu(mlp: Any) -> bool:
    from timm.layers import GELU

    is_exact = type(mlp.act) is GELU or (type(mlp.act) is nn.GELU and mlp.act.approximate == "none")
    return is_exact and type(mlp.fc1) is nn.Linear
