"""Choose between a fused kernel and the portable torch code."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from subcat_torch.errors import get_first_line

_import_cached = cache(import_module)
_BACKENDS = {"cpu": "cpu"} | ({"cuda": "cuda"} if find_spec("triton") else {})


def uses_triton(device: torch.device) -> bool:
    """Return whether Triton's kernels, the only ones that take ragged batches, run on `device`.

    False under `torch.compile` and `torch.export`.
    """
    return _get_backend(device) == "cuda"


def get_fused_kernels(routine: str, data: Tensor, dtype: torch.dtype) -> ModuleType | None:
    """Return the module with the fused kernels of `routine`, if they support `data`.

    Args:
        routine: Name of a module in `ops.cpu` and `ops.cuda`.
        data: The input, whose device selects the backend.
        dtype: The dtype that the kernels are written for.

    Returns:
        None if the portable code must run: for another dtype, for a device without a backend, if
        `data` requires gradients, and under `torch.compile` and `torch.export`.
    """
    if data.dtype != dtype or data.requires_grad or not (backend := _get_backend(data.device)):
        return None
    return _import_cached(f"subcat_torch.ops.{backend}.{routine}")


def _get_backend(device: torch.device) -> str | None:
    if torch.compiler.is_compiling():  # the fused kernels cannot be traced
        return None
    backend = _BACKENDS.get(device.type)
    if backend and device.type == "cuda" and torch.cuda.is_available():
        index = torch.cuda.current_device() if device.index is None else device.index
        return backend if _passes_self_check(torch.device("cuda", index)) else None
    return backend


@cache
def _passes_self_check(device: torch.device) -> bool:
    """GPUs and Triton releases vary, so the kernels are checked once in each process."""
    try:
        with torch.autocast(device.type, enabled=False):
            _import_cached("subcat_torch.ops.cuda.self_check").check_kernels(device)
    except Exception as error:  # Triton and the C compiler that it calls raise many types
        warnings.warn(
            f"Triton's kernels failed their check on {device}, so the slower portable code runs"
            f" instead: {get_first_line(error)}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
