"""Groups of unequal sizes as one padded index table, and their blocks of a Gram matrix."""

import torch
from torch import Tensor

PADDING = -1  # as an index it selects the last row, which callers then mask


def build_member_table(labels: Tensor, group_count: int) -> Tensor:
    """List the members of each group.

    Args:
        labels: (N,) group of each item. An item with a negative label belongs to no group.
        group_count: The number of groups, G.

    Returns:
        (G, m) ascending item indices followed by `PADDING`, where m is the largest group's size.
    """
    is_member = labels == torch.arange(group_count, device=labels.device)[:, None]
    width = max(1, int(is_member.sum(1).max()))
    ordered = is_member.byte().sort(dim=1, descending=True, stable=True)
    return ordered.indices[:, :width].masked_fill(ordered.values[:, :width] == 0, PADDING)


def gather_gram_blocks(gram: Tensor, members: Tensor) -> Tensor:
    """Return the blocks (..., m, m) of `gram` (N, N) for each list of `members` (..., m)."""
    members = members % len(gram)
    flat_indices = members[..., :, None] * len(gram) + members[..., None, :]
    # Three times as fast as indexing by rows and columns.
    return gram.reshape(-1).index_select(0, flat_indices.flatten()).view_as(flat_indices)


def compute_squared_distances(gram: Tensor) -> Tensor:
    """Convert inner products (..., m, m) to squared distances of the same shape."""
    norms = gram.diagonal(dim1=-2, dim2=-1)
    return (norms[..., :, None] + norms[..., None, :] - 2 * gram).clamp(min=0)


def compute_mean_weights(valid: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the weights that average the entries marked in `valid` along its last dimension."""
    return valid.to(dtype) / valid.sum(-1, keepdim=True).clamp(min=1)


def center_gram_blocks(blocks: Tensor, valid: Tensor) -> Tensor:
    """Return `blocks` (G, m, m) with each group's mean at the origin, and 0 outside `valid`."""
    mean = compute_mean_weights(valid, blocks.dtype)[..., None]
    mean_products = blocks @ mean
    centered = blocks - mean_products - mean_products.mT + mean.mT @ mean_products
    return centered * (valid[:, :, None] & valid[:, None, :])
