"""Cache keys: digests of all inputs that affect a result."""

import hashlib
import json
from functools import cache
from importlib.metadata import version

import cv2
import torch

from subcat_torch.utils.runtime import Runtime

CODE_VERSION = 5  # increment it whenever equal settings start to give different features


def compute_cache_key(runtime: Runtime | None, *parts: object) -> str:
    """Return a digest of `parts`, the runtime, and the versions of the code and the libraries.

    Args:
        runtime: The device and kernel choice, which affect rounding. None if the result does not
            depend on them.
        *parts: JSON-serializable values.

    Returns:
        32 hexadecimal digits.
    """
    context = CODE_VERSION, runtime and (runtime.describe(), runtime.fused)
    text = json.dumps([context, _get_library_versions(), parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def _get_library_versions() -> tuple[str, ...]:
    return torch.__version__, cv2.__version__, version("timm")
