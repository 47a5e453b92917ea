"""Approximate nearest neighbors among the keypoint descriptors of a set of images.

Descriptors are compared only within small Voronoi cells, so the time is nearly linear. All
products are of small integers, and therefore exact in float32 and TF32: the result depends on
neither the device, the block size nor the thread count.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.utils.threads import parallel_map

PARTITION_COUNT = 2  # a match that one partition separates is found in the next
MEAN_CELL_SIZE, MAX_CELL_SIZE = 64, 512  # descriptors
MAX_BRANCH_RATIO = 8  # bounds the centers of a node with many equal descriptors
CPU_BLOCK_ELEMENTS, GPU_BLOCK_ELEMENTS = 2**19, 2**25  # similarities that are computed at once


def match_descriptors(
    descriptors: NDArray[np.uint8], image_ids: NDArray, device: torch.device
) -> NDArray[np.int64]:
    """Find up to `PARTITION_COUNT` neighbors of each descriptor in images with a lower id.

    Args:
        descriptors: (N, D), whose halves are swapped in a mirror image.
        image_ids: (N,), ascending.
        device: Where the products are computed.

    Returns:
        Sorted matches (3, M): a descriptor's index, its neighbor's, and 1 if that is mirrored.
    """
    left, right = torch.from_numpy(descriptors).to(device).chunk(2, 1)
    # Mirroring preserves the first component, and negates the second.
    even, odd = left.short().add_(right), left.short().sub_(right)
    shape, batches = (len(image_ids), len(image_ids), 2), []
    for seed in range(PARTITION_COUNT):
        labels = _partition_points(even, np.random.default_rng(seed))
        batches += _match_in_cells(even, odd, image_ids, labels)
    match_ids = np.sort(np.concatenate([np.ravel_multi_index(tuple(b), shape) for b in batches]))
    return np.array(np.unravel_index(match_ids[np.diff(match_ids, prepend=-1) > 0], shape))


def _get_block_elements(device: torch.device) -> int:
    """Return the size of a block: within a core's cache, or large enough to occupy a GPU."""
    return CPU_BLOCK_ELEMENTS if device.type == "cpu" else GPU_BLOCK_ELEMENTS


def _map_blocks[Block, Result](
    function: Callable[[Block], Result], blocks: Sequence[Block], device: torch.device
) -> list[Result]:
    """Apply `function` to each block, on all cores if `device` is the CPU."""
    return list(parallel_map(function, blocks) if device.type == "cpu" else map(function, blocks))


def _partition_points(points: Tensor, random: np.random.Generator) -> NDArray[np.int64]:
    """Return the leaf of each point in a two-level tree of Voronoi cells around sampled points."""
    branch_count = math.ceil(math.sqrt(len(points) / MEAN_CELL_SIZE))
    roots = _select_rows(points, random.integers(len(points), size=branch_count))
    blocks = points.split(_get_block_elements(points.device) // max(branch_count, points.shape[1]))
    labels = np.concatenate(_map_blocks(lambda b: _assign_points(b, roots), blocks, points.device))

    def split_node(indices: NDArray) -> None:
        members = _select_rows(points, indices)
        step = max(MEAN_CELL_SIZE, len(indices) // (MAX_BRANCH_RATIO * branch_count))
        labels[indices] += branch_count * _assign_points(members, members[::step])

    order, sizes = _sort_by_label(labels)
    _map_blocks(split_node, np.split(order, sizes.cumsum()[:-1]), points.device)
    return labels


def _assign_points(points: Tensor, centers: Tensor) -> NDArray[np.int64]:
    """Return the index of the center that is nearest to each point."""
    biases = centers.square().sum(1) / -2
    blocks = points.split(_get_block_elements(points.device) // len(centers))
    return np.concatenate([_find_maxima((b.float() @ centers.T).add_(biases)) for b in blocks])


def _match_in_cells(
    even: Tensor, odd: Tensor, image_ids: NDArray, labels: NDArray
) -> list[NDArray]:
    """Return the matches within the cells of `labels`, in batches (3, M)."""
    device = even.device

    def match_batch(cells: NDArray) -> NDArray:
        cell_even, cell_odd = _select_rows(even, cells), _select_rows(odd, cells)
        ids = torch.from_numpy(image_ids[cells, None]).to(device, torch.float32)
        odd_scores = cell_odd @ cell_odd.mT
        scores = odd_scores.abs().baddbmm_(cell_even, cell_even.mT)
        nearest = _find_maxima(scores.mul_((ids - ids.mT).clamp_(0, 1)))
        signs = odd_scores.gather(2, torch.from_numpy(nearest[..., None]).to(device))
        neighbors = np.take_along_axis(cells, nearest, 1)
        matches = np.stack([cells, neighbors, signs.cpu().numpy()[..., 0] < 0])
        return matches[:, image_ids[neighbors] < image_ids[cells]]

    return _map_blocks(match_batch, list(_batch_cells(labels, _get_block_elements(device))), device)


def _batch_cells(labels: NDArray, element_count: int) -> Iterator[NDArray]:
    """Yield the indices (cells, size) in cells of similar size. A cell's last index pads it."""
    order, sizes = _sort_by_label(labels)
    positions = np.arange(len(labels)) - (sizes.cumsum() - sizes).repeat(sizes)
    starts = np.flatnonzero(positions % MAX_CELL_SIZE == 0)
    sizes = np.diff(starts, append=len(labels))
    remaining = (-sizes).argsort()
    while len(remaining):
        size = sizes[remaining[0]]
        cell_count = max(1, element_count // (size * (size + MEAN_CELL_SIZE)))
        batch, remaining = remaining[:cell_count], remaining[cell_count:]
        yield order[starts[batch, None] + np.minimum(np.arange(size), sizes[batch, None] - 1)]


def _sort_by_label(labels: NDArray) -> tuple[NDArray, NDArray]:
    """Return the stable order, and the size of each group. Distinct keys allow a faster sort."""
    order = np.sort(labels * len(labels) + np.arange(len(labels))) % len(labels)
    sizes = np.bincount(labels)
    return order, sizes[sizes > 0]


def _select_rows(points: Tensor, indices: NDArray) -> Tensor:
    rows = points.index_select(0, torch.from_numpy(indices.ravel()).to(points.device))
    return rows.float().view(*indices.shape, -1)


def _find_maxima(scores: Tensor) -> NDArray[np.int64]:
    """Return the index of the first maximum along the last axis. On a CPU, NumPy is faster."""
    if scores.device.type == "cpu":
        return scores.numpy().argmax(-1)
    return scores.argmax(-1).cpu().numpy()
