"""Tile sizes and launch options of the SIFT and mixture kernels: defaults, and tuned ones."""

import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from subcat_torch.utils.files import get_cache_root, write_atomically

type Tilings = dict[tuple[str, torch.dtype], dict[str, Any]]

# Fits the 64 kB of shared memory that every supported GPU has.
COMPACT: Tilings = {
    ("pool", torch.float16): {"num_warps": 8},
    ("pool", torch.float32): {"num_warps": 8},
    ("read", torch.float16): {"BLOCK": 32, "num_warps": 4},
    ("read", torch.float32): {"BLOCK": 32, "num_warps": 4},
    ("normalize", torch.float16): {"BLOCK": 32, "BLOCK_K": 32, "num_warps": 4, "num_stages": 1},
    ("normalize", torch.float32): {"BLOCK": 16, "BLOCK_K": 16, "num_warps": 4, "num_stages": 1},
    ("accumulate", torch.float16): {"BLOCK": 32, "BLOCK_K": 32, "num_warps": 4, "num_stages": 1},
    ("accumulate", torch.float32): {"BLOCK": 16, "BLOCK_K": 16, "num_warps": 4, "num_stages": 1},
}
# Tiles that spill no registers at 64 dimensions. benchmarks/tune_kernels.py stores faster ones.
HOPPER: Tilings = COMPACT | {
    ("normalize", torch.float16): {"BLOCK": 64, "BLOCK_K": 128, "num_warps": 4, "num_stages": 2},
    ("normalize", torch.float32): {"BLOCK": 64, "BLOCK_K": 64, "num_warps": 4, "num_stages": 1},
    ("accumulate", torch.float16): {"BLOCK": 64, "BLOCK_K": 64, "num_warps": 4, "num_stages": 3},
    ("accumulate", torch.float32): {"BLOCK": 32, "BLOCK_K": 64, "num_warps": 4, "num_stages": 1},
}
HOPPER_SHARED_BYTES = 227 * 1024
MIN_DOT_SIDE = 16  # of tl.dot
OPTION_VALUES = {
    "BLOCK": (16, 32, 64, 128),
    "BLOCK_K": (16, 32, 64, 128, 256),
    "num_warps": (1, 2, 4, 8, 16),
    "num_stages": (1, 2, 3, 4),
}
# Triton 3.9 warns unless this is given, and 3.10 will default to separate multiplies and adds.
USE_FMA = {"enable_fp_fusion": True}


def get_tiling(kernel: str, data: Tensor) -> dict[str, Any]:
    """Return the options of `kernel` for the device and dtype of `data`."""
    return (load_tilings(data.device) if data.is_cuda else COMPACT)[kernel, data.dtype]


@cache
def load_tilings(device: torch.device) -> Tilings:
    """Return the tilings that `save_tilings` stored, or without a valid file the defaults."""
    shared_bytes = torch.cuda.get_device_properties(device).shared_memory_per_block_optin
    defaults = HOPPER if shared_bytes >= HOPPER_SHARED_BYTES else COMPACT
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(get_tilings_path(device).read_text())
        tilings = {
            (kernel, dtype): {name: stored[f"{kernel} {dtype}"][name] for name in options}
            for (kernel, dtype), options in defaults.items()
        }
        entries = (entry for options in tilings.values() for entry in options.items())
        if all(type(value) is int and value in OPTION_VALUES[name] for name, value in entries):
            return tilings
    return {key: dict(options) for key, options in defaults.items()}


def save_tilings(device: torch.device, tilings: Tilings) -> None:
    """Store `tilings` for later processes with the same GPU model and Triton version."""
    stored = {f"{kernel} {dtype}": options for (kernel, dtype), options in tilings.items()}
    with write_atomically(get_tilings_path(device)) as path:
        path.write_text(json.dumps(stored, indent=2) + "\n")


def get_tilings_path(device: torch.device) -> Path:
    """Return the file of the tuned tilings of `device`."""
    name = f"{torch.cuda.get_device_name(device)} triton {triton.__version__}"
    return get_cache_root() / "tilings" / f"{re.sub('[^A-Za-z0-9.]+', '-', name)}.json"
