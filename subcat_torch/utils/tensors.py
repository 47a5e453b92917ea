"""Flat mappings of named tensors, as model files and cache entries store them."""

import hashlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def add_key_prefix[Value](prefix: str, entries: Mapping[str, Value]) -> dict[str, Value]:
    """Return `entries` with each key as `prefix.key`."""
    return {f"{prefix}.{name}": value for name, value in entries.items()}


def select_by_prefix[Value](prefix: str, entries: Mapping[str, Value]) -> dict[str, Value]:
    """Return the entries whose keys start with `prefix.`, without that prefix."""
    start = f"{prefix}."
    return {name[len(start) :]: value for name, value in entries.items() if name.startswith(start)}


def compute_tensor_digest(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of the tensors' bytes, in the order of their names."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(tensors[name].detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def pack_digests(digests: Sequence[str]) -> Tensor:
    """Convert hexadecimal digests to rows of bytes."""
    packed = torch.frombuffer(bytearray.fromhex("".join(digests)), dtype=torch.uint8)
    return packed.view(len(digests), -1)


def unpack_digests(packed: Tensor) -> list[str]:
    """Invert `pack_digests`."""
    return [row.tobytes().hex() for row in packed.cpu().numpy()]
