"""The model file: one safetensors file, whose metadata is JSON. Opening one runs no code."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from subcat_torch.errors import InputError
from subcat_torch.utils.files import check_replaceable, write_atomically
from subcat_torch.utils.tensors import compute_tensor_digest

FORMAT = "subcat-torch"
FORMAT_VERSION = 5
MAX_HEADER_BYTES = 10**8  # the limit of safetensors
HEADER_START = b'{"__metadata__"'  # after the 8 bytes that give its length


def write_model_file(path: Path, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write atomically. An existing file is replaced only if it is a model."""
    # By descending element size, which aligns every tensor.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    tensors = {name: _convert_for_writing(tensors[name]) for name in names}
    text = json.dumps(header)
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "model": text,
        "checksum": _compute_checksum(text, tensors),
    }
    path = path.expanduser()
    check_replaceable(path, "model", is_model_file)
    with write_atomically(path) as temp_path, temp_path.open("wb") as file:
        # safetensors would copy the tensors twice, or open only a name that is valid text.
        file.write(_encode_header(metadata, tensors))
        for value in tensors.values():
            file.write(value.reshape(-1).view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave neither the old model nor the new


def read_model_file(path: Path, device: torch.device) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the verified header, and the tensors on `device`."""
    path = path.expanduser()
    if not path.is_file():
        raise InputError(f"There is no model file {path}.")
    if not (is_model_file(path) or _is_truncated_header(path)):
        raise InputError(f"{path} is not a {FORMAT} model, but another kind of file.")
    try:
        content = path.read_bytes()  # safetensors would open only a name that is valid text
        metadata = json.loads(content[8 : _get_header_end(content)])["__metadata__"]
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {metadata['format_version']}, from a newer"
                f" {FORMAT}; this one reads up to {FORMAT_VERSION}. Upgrade to open it."
            )
        tensors = load(content)
        if metadata["checksum"] != _compute_checksum(metadata["model"], tensors):
            raise ValueError("its checksum does not match")
    except InputError:
        raise
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Copy it again, or fit the model again."
        ) from None
    return json.loads(metadata["model"]), {name: t.to(device) for name, t in tensors.items()}


def is_model_file(path: Path) -> bool:
    """Return whether the file is empty, or names this format in its header. It may be damaged."""
    header = _read_header(path)
    signature = f'"format":"{FORMAT}"'.encode()
    return not header or (header.startswith(HEADER_START, 8) and signature in header)


def _convert_for_writing(tensor: Tensor) -> Tensor:
    """Return `tensor` in host memory with the strides that a view of its bytes requires."""
    tensor = tensor.detach().cpu().contiguous()  # this keeps any stride of a dimension of size 1
    return tensor.as_strided((tensor.numel(),), (1,)).view(tensor.shape)


def _encode_header(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> bytes:
    """Return the length field and the JSON header of a file with `tensors` in their order."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    start = 0
    for name, value in tensors.items():
        dtype, offsets = _get_dtype_name(value.dtype), (start, start + value.nbytes)
        entries[name] = {"dtype": dtype, "shape": list(value.shape), "data_offsets": offsets}
        start += value.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@cache
def _get_dtype_name(dtype: torch.dtype) -> str:
    content = save({"value": torch.zeros(1, dtype=dtype, device="cpu")})
    return json.loads(content[8 : _get_header_end(content)])["value"]["dtype"]


def _is_truncated_header(path: Path) -> bool:
    header = _read_header(path)
    has_prefix = HEADER_START.startswith(header[8 : 8 + len(HEADER_START)])
    return has_prefix and 8 < len(header) < _get_header_end(header)


def _read_header(path: Path) -> bytes:
    """Return the length field and the JSON header, or the first bytes of another kind of file."""
    with path.open("rb") as file:
        header = file.read(8 + len(HEADER_START))
        if header.endswith(HEADER_START):
            header += file.read(
                max(0, min(_get_header_end(header), MAX_HEADER_BYTES) - len(header))
            )
    return header


def _get_header_end(content: bytes) -> int:
    return 8 + int.from_bytes(content[:8], "little")


def _compute_checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    layout = sorted((name, list(value.shape)) for name, value in tensors.items())
    return hashlib.sha256(
        json.dumps([header, layout, compute_tensor_digest(tensors)]).encode()
    ).hexdigest()
