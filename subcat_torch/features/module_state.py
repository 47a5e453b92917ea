"""The base class of modules whose state is fitted, and a cache of values derived from it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from subcat_torch.errors import InputError

MAX_COMPARED_BYTES = 2**16


def disable_autocast(device: torch.device) -> AbstractContextManager:
    """Return a context without autocast on `device`, which costs nothing if autocast is off."""
    if device.type != "meta" and (
        torch.compiler.is_compiling() or torch.is_autocast_enabled(device.type)
    ):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


class _CacheEntry(NamedTuple):
    key: tuple
    tensors: list[Tensor]  # aliases, so that no other tensor can take an address in `key`
    host_copies: list[bytearray]
    host_views: list[memoryview]
    device_copies: list[Tensor]
    value: Any


class DerivedCache:
    """One value computed from some tensors, which is recomputed once they change.

    A write through `.data` bypasses a tensor's version counter, so the first MAX_COMPARED_BYTES
    of a CPU tensor are compared too, and all of one without a reliable counter. Comparing GPU
    tensors would synchronize, so only `verify` does that. An entry is replaced atomically, so
    threads may share the cache. Copies and pickles of the cache are empty.
    """

    def __init__(self) -> None:
        self._entry: _CacheEntry | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()

    def get[Value](
        self, tensors: Sequence[Tensor], compute: Callable[[], Value], options: tuple = ()
    ) -> Value:
        """Return `compute()`, which may depend only on `tensors` and `options`."""
        is_cpu = tensors[0].is_cpu
        signatures = [_get_signature(tensor, is_cpu) for tensor in tensors]
        key, entry = (options, signatures), self._entry
        if entry is not None and entry.key == key and entry.host_copies == entry.host_views:
            return entry.value
        with torch.no_grad():
            value = compute()
        if None in signatures:
            self._entry = None
            return value
        aliases = [tensor.detach() for tensor in tensors]
        views = [_view_compared_bytes(tensor) for tensor in tensors if is_cpu]
        copies = [alias.clone() for alias in aliases if not is_cpu]
        self._entry = _CacheEntry(key, aliases, list(map(bytearray, views)), views, copies, value)
        return value

    def verify(self) -> None:
        """Discard the value if its GPU tensors have changed in any way. This synchronizes."""
        entry = self._entry
        if entry is not None and entry.device_copies:
            pairs = zip(entry.tensors, entry.device_copies, strict=True)
            if torch.stack([(tensor != copy).any() for tensor, copy in pairs]).any():
                self._entry = None


def _get_version(tensor: Tensor) -> int | None:
    """Fused optimizers do not increment version counters, and inference tensors have none."""
    return None if tensor.requires_grad or tensor.is_inference() else tensor._version


def _get_signature(tensor: Tensor, is_cpu: bool) -> tuple | None:
    """Return None for a tensor whose changes cannot be detected."""
    version = _get_version(tensor)
    if not tensor.is_contiguous() or (version is None and not is_cpu):
        return None
    return tensor.data_ptr(), tensor.shape, tensor.dtype, version


def _view_compared_bytes(tensor: Tensor) -> memoryview:
    view = tensor.detach().reshape(-1).numpy().data.cast("B")
    return view if _get_version(tensor) is None else view[:MAX_COMPARED_BYTES]


class FittedModule(nn.Module):
    """A module with fitted buffers, which are never inference tensors."""

    def __init__(self) -> None:
        super().__init__()
        self._cache = DerivedCache()

    def _set_state(self, tensors: Mapping[str, Tensor | None]) -> None:
        """Register copies as buffers. A tensor that requires gradients is registered itself."""
        for name, tensor in tensors.items():
            if hasattr(self, name):
                delattr(self, name)
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
                continue
            if tensor is not None and not tensor.requires_grad:
                with torch.inference_mode(False):
                    tensor = tensor.clone(memory_format=torch.contiguous_format)
            self.register_buffer(name, tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Ignore a cast to half precision, in which the variances would underflow."""

        def apply_above_half(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            is_half = probe.dtype in (torch.float16, torch.bfloat16)
            return tensor.to(probe.device) if is_half else fn(tensor)

        self._cache = DerivedCache()  # releases the memory on the previous device
        with torch.inference_mode(False):
            return super()._apply(apply_above_half, recurse)

    def _get_derived[Value](
        self, compute: Callable[[], Value], inputs: Tensor, options: tuple = ()
    ) -> Value:
        """Return `compute()`, from the cache unless a graph over `inputs` is being recorded."""
        if torch.compiler.is_compiling():
            return compute()
        state = [t for t in (*self._buffers.values(), *self._parameters.values()) if t is not None]
        if torch.is_grad_enabled() and any(t.requires_grad for t in (inputs, *state)):
            self._cache = DerivedCache()
            return compute()
        if state[0].dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"{type(self).__name__} requires float32 or float64 state, got {state[0].dtype}."
                " Call .float() on it; its inputs may keep a lower precision."
            )
        return self._cache.get(state, compute, options)
