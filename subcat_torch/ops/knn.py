"""Nearest-neighbor search within groups, from inner products alone."""

from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from subcat_torch.errors import InputError, get_first_line
from subcat_torch.ops.groups import PADDING, center_gram_blocks, compute_mean_weights
from subcat_torch.ops.nearest import select_top_k

SearchMethod = Literal["gram", "faiss"]

RANK_TOLERANCE = 1e-10  # smaller eigenvalues, relative to the largest, are rounding error


def find_nearest_members(
    blocks: Tensor, cross: Tensor, valid: Tensor, count: int, method: SearchMethod
) -> Tensor:
    """Find the members of G groups that are nearest to T queries per group.

    Args:
        blocks: member·member, of shape (G, m, m).
        cross: query·member, of shape (G, T, m).
        valid: (G, m) mask of the members, which precede the padding.
        count: The number of neighbors.
        method: "gram" or "faiss". Compiled and exported code always uses "gram".

    Returns:
        Indices (G, T, min(count, m)) into each group, nearest first, followed by `PADDING` if the
        group has too few members.
    """
    count, is_compiling = min(count, valid.shape[1]), torch.compiler.is_compiling()
    if method == "faiss" and not is_compiling:
        return _search_faiss(*_compute_coordinates(blocks, cross, valid), valid, count)
    norms = blocks.diagonal(dim1=1, dim2=2).masked_fill(~valid, torch.inf)
    similarities = torch.add(-norms[:, None], cross, alpha=2)
    nearest = similarities.topk(count)[1] if is_compiling else select_top_k(similarities, count)
    return nearest.masked_fill_(~valid[:, None, :count], PADDING)


def import_faiss() -> Any:
    """Return the faiss module, or raise an InputError that explains how to install it."""
    try:
        import faiss  # lazily: it is optional, and its OpenMP can conflict with torch's
    except ImportError:
        raise InputError(
            "neighbors=faiss needs faiss: install faiss-cpu or faiss-gpu, or use neighbors=gram."
        ) from None
    except (OSError, RuntimeError) as error:  # faiss-gpu without its CUDA libraries
        raise InputError(
            f"faiss is installed but cannot be loaded: {get_first_line(error)}. Install its CUDA"
            " libraries, replace faiss-gpu with faiss-cpu, or use neighbors=gram."
        ) from None
    return faiss


def _compute_coordinates(blocks: Tensor, cross: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """Return members and queries in an orthonormal basis of each centered group's span.

    A query's component outside that span adds equally to all its squared distances.
    """
    mean = compute_mean_weights(valid, blocks.dtype)[:, None]
    offsets = cross - mean @ blocks
    offsets = (offsets - offsets @ mean.mT) * valid[:, None]
    variances, axes = torch.linalg.eigh(center_gram_blocks(blocks, valid))
    is_in_span = variances > RANK_TOLERANCE * variances[:, -1:].abs()
    lengths = variances.masked_fill(~is_in_span, 1).sqrt()
    members = axes * (lengths * is_in_span)[:, None]
    return members, offsets @ (axes * (is_in_span / lengths)[:, None])


def _search_faiss(members: Tensor, queries: Tensor, valid: Tensor, count: int) -> Tensor:
    index = _create_flat_index(members.shape[2], members.device)
    neighbors = []
    for group_members, group_queries, member_count in zip(
        members.detach().float().cpu().numpy(),
        queries.detach().float().cpu().numpy(),
        valid.sum(1).tolist(),
        strict=True,
    ):
        index.reset()
        index.add(group_members[:member_count])
        neighbors.append(index.search(group_queries, count)[1])  # faiss also pads with −1
    return torch.as_tensor(np.stack(neighbors), device=members.device)


def _create_flat_index(dimension_count: int, device: torch.device) -> Any:
    faiss = import_faiss()
    index = faiss.IndexFlatL2(dimension_count)
    if device.type != "cuda" or faiss.get_num_gpus() == 0:
        return index
    return faiss.index_cpu_to_gpu(_get_gpu_resources(), device.index, index)


@cache
def _get_gpu_resources() -> Any:
    resources = import_faiss().StandardGpuResources()
    resources.noTempMemory()  # the indexes are tiny, and torch needs the memory
    return resources
