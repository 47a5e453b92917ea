"""k-means by Lloyd's algorithm, for batches of small sets and for large vocabularies."""

import numpy as np
import torch
from torch import Tensor

from subcat_torch.ops.device import upload
from subcat_torch.ops.memory import compute_block_length
from subcat_torch.ops.nearest import assign_to_centers, select_top_k

SEEDING_POINTS_PER_CLUSTER = 32
CPU_BLOCK_DISTANCES = 2**20
MAX_GPU_BLOCK_DISTANCES = 2**26
MAX_ONE_HOT_CLUSTERS = 1024  # with more, a GPU sums by index rather than by a matrix product


def fit_kmeans(
    points: Tensor, cluster_count: int, iterations: int, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """Minimize the inertia Σ‖x − nearest center‖² of each set, from a k-means++ initialization.

    Args:
        points: B sets, of shape (B, n, D).
        cluster_count: K.
        iterations: The maximum number of updates. An empty cluster keeps its center.
        generator: A CPU generator, so that every device draws the same initialization.

    Returns:
        The centers (B, K, D), the labels (B, n) and the inertia (B,).
    """
    origin = points.mean(1, keepdim=True)
    points = points - origin
    centers = _initialize_plus_plus(points, cluster_count, generator)
    block_rows = _compute_block_rows(points, cluster_count)
    centers, labels = _run_lloyd(points, centers, iterations, block_rows)
    if labels is None:
        labels = _assign_labels(points, centers, block_rows)
    sums, counts = sum_by_cluster(points, labels, cluster_count, block_rows)
    inertia = points.square().sum((1, 2)) + (centers * (counts * centers - 2 * sums)).sum((1, 2))
    return centers + origin, labels, inertia


def fit_large_kmeans(points: Tensor, cluster_count: int, iterations: int, seed: int) -> Tensor:
    """Return the centers (K, D) of `points` (n, D), initialized with distinct random points.

    With thousands of clusters, k-means++ would take far longer than the iterations. For precision,
    `points` should be centered on the origin.
    """
    centers = _sample_distinct(points, cluster_count, seed)
    block_rows = _compute_block_rows(points[None], cluster_count)
    return _run_lloyd(points[None], centers[None], iterations, block_rows)[0][0]


def _run_lloyd(
    points: Tensor, centers: Tensor, iterations: int, block_rows: int
) -> tuple[Tensor, Tensor | None]:
    """Return the final centers, and their labels if the iteration has converged."""
    previous_labels = None
    for _ in range(iterations):
        labels = _assign_labels(points, centers, block_rows)
        # On a GPU, the comparison would synchronize.
        if points.is_cpu and previous_labels is not None and torch.equal(previous_labels, labels):
            return centers, labels
        sums, counts = sum_by_cluster(points, labels, centers.shape[1], block_rows)
        centers = torch.where(counts > 0, sums / counts.clamp(min=1), centers)
        previous_labels = labels
    return centers, None


def sum_by_cluster(
    values: Tensor, labels: Tensor, cluster_count: int, block_rows: int | None = None
) -> tuple[Tensor, Tensor]:
    """Sum `values` (B, n, D) by their `labels` (B, n), in a deterministic order.

    Returns:
        The sums (B, K, D) and the counts (B, K, 1), both in the dtype of `values`.
    """
    set_count, _, dimension_count = values.shape
    if values.is_cpu or cluster_count > MAX_ONE_HOT_CLUSTERS:
        offsets = cluster_count * torch.arange(set_count, device=values.device)
        indices, size = (labels + offsets[:, None]).flatten(), set_count * cluster_count
        sums = sum_by_index(values.flatten(0, 1), indices, size)
        if values.is_cpu:
            counts = indices.bincount(minlength=size).to(values.dtype)
        else:  # bincount would synchronize
            counts = sum_by_index(values.new_ones(len(indices)), indices, size)
        return sums.view(set_count, cluster_count, -1), counts.view(set_count, cluster_count, 1)
    sums = values.new_zeros(set_count, cluster_count, dimension_count)
    counts = values.new_zeros(set_count, cluster_count, 1)
    block_rows = block_rows or _compute_block_rows(values, cluster_count)
    blocks = zip(values.split(block_rows, 1), labels.split(block_rows, 1), strict=True)
    for block, block_labels in blocks:
        one_hot = block.new_zeros(*block_labels.shape, cluster_count)
        one_hot.scatter_(2, block_labels[..., None], 1)
        sums.baddbmm_(one_hot.mT, block)
        counts += one_hot.sum(1)[..., None]
    return sums, counts


def sum_by_index(values: Tensor, indices: Tensor, size: int) -> Tensor:
    """Return sums (size, ...) whose row i adds up the `values` (n, ...) with index i."""
    sums = values.new_zeros(size, *values.shape[1:])
    # Only index_add_ is deterministic on a CPU, and only index_put_ on a GPU.
    if values.is_cpu:
        return sums.index_add_(0, indices, values)
    return sums.index_put_((indices,), values, accumulate=True)


def _compute_block_rows(points: Tensor, cluster_count: int) -> int:
    row_distances = len(points) * cluster_count
    max_rows = (CPU_BLOCK_DISTANCES if points.is_cpu else MAX_GPU_BLOCK_DISTANCES) // row_distances
    return compute_block_length(points.device, 2 * row_distances * points.element_size(), max_rows)


def _assign_labels(points: Tensor, centers: Tensor, block_rows: int) -> Tensor:
    if len(points) == 1 and points.is_cpu:
        return assign_to_centers(points[0], centers[0])[None]
    bias = centers.square().sum(2)[:, None] / -2
    scores = (torch.baddbmm(bias, block, centers.mT) for block in points.split(block_rows, 1))
    return torch.cat([select_top_k(block, 1)[..., 0] for block in scores], 1)


def _initialize_plus_plus(points: Tensor, cluster_count: int, generator: torch.Generator) -> Tensor:
    order = torch.randperm(points.shape[1], generator=generator, device="cpu")
    points = points[:, upload(order[: SEEDING_POINTS_PER_CLUSTER * cluster_count], points.device)]
    # The argmax of weight / Exp(1) is a sample in proportion to the weights.
    noise = torch.empty(cluster_count, *points.shape[:2], device="cpu")
    noise.exponential_(generator=generator)
    min_distances = torch.ones_like(points[..., 0])
    centers: list[Tensor] = []
    for exponentials in upload(noise.clamp(min=1e-12), points.device):
        center = points.take_along_dim((min_distances / exponentials).argmax(1)[:, None, None], 1)
        distances = (points - center).square().sum(2)
        min_distances = torch.minimum(min_distances, distances) if centers else distances
        centers.append(center)
    return torch.cat(centers, 1)


def _sample_distinct(points: Tensor, count: int, seed: int) -> Tensor:
    """Sample duplicates last: flat regions give many, and their clusters would stay empty."""
    generator = np.random.default_rng(seed)
    order = generator.permutation(len(points))
    direction = points.new_tensor(generator.normal(size=points.shape[1]))
    hashes = (points * direction).sum(1).cpu().numpy()[order]
    is_duplicate = np.ones(len(points), bool)
    is_duplicate[np.unique(hashes, return_index=True)[1]] = False
    indices = order[is_duplicate.argsort(kind="stable")[:count]]
    return points[torch.from_numpy(indices).to(points.device)]
