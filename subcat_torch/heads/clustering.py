"""Divide each class into subcategories: by Eq. 2 and 3, or by the baselines of Song's Fig. 6."""

import math
from collections.abc import Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from subcat_torch.config.classifier import ClusteredSettings
from subcat_torch.heads.module import FixedDtypeModule
from subcat_torch.heads.training_kernel import TrainingKernel
from subcat_torch.ops.device import upload
from subcat_torch.ops.groups import (
    build_member_table,
    compute_squared_distances,
    gather_gram_blocks,
)
from subcat_torch.ops.kmeans import fit_kmeans
from subcat_torch.ops.llc import compute_locality_codes, compute_sparse_codes

KMEANS_RESTARTS = 10
KMEANS_ITERATIONS = 20
MIN_SCALED_SUBCATEGORY_SIZE = 8  # smaller subcategories cost time and gain little
# The weight of a complete graph that is added to the affinities. If they have more components than
# there are clusters, it joins the nearest ones; without it, rounding error would decide.
GRAPH_REGULARIZATION = 1e-6


class SubcategoryAssignment(FixedDtypeModule):
    """A partition of N images into J subcategories.

    Args:
        assignment: (N,) subcategory of each image.
        classes: (J,) class of each subcategory.
    """

    assignment: Tensor
    classes: Tensor

    def __init__(self, assignment: Tensor, classes: Tensor):
        super().__init__()
        self.register_buffer("assignment", assignment)
        self.register_buffer("classes", classes)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """Rebuild the module from the entries of `state` whose keys start with `prefix`."""
        return cls(state[f"{prefix}assignment"], state[f"{prefix}classes"])

    def build_signs(self) -> Tensor:
        """Return the signs (J, N) of each subcategory's SVM: 0 for the rest of its class."""
        indices = torch.arange(len(self.classes), device=self.classes.device)
        is_member = self.assignment == indices[:, None]
        return is_member.char() - (self.classes[self.assignment] != self.classes[:, None]).char()


def cluster_landmarks(
    training_kernel: TrainingKernel, labels: Tensor, settings: ClusteredSettings, seed: int
) -> SubcategoryAssignment:
    """Cluster the landmarks into as many subcategories as all N images with `labels` would give.

    There are fewer if their mean size would fall below MIN_SCALED_SUBCATEGORY_SIZE.
    """
    size = settings.subcategory_size
    size = max(
        round(size * training_kernel.landmark_fraction), min(size, MIN_SCALED_SUBCATEGORY_SIZE)
    )
    assignment, classes = find_subcategories(
        training_kernel.landmark_gram,
        labels[training_kernel.landmark_indices],
        int(labels.max()) + 1,
        settings.model_copy(update={"subcategory_size": size}),
        seed,
    )
    return SubcategoryAssignment(assignment, classes)


def find_subcategories(
    gram: Tensor, labels: Tensor, class_count: int, settings: ClusteredSettings, seed: int
) -> tuple[Tensor, Tensor]:
    """Cluster each class.

    Args:
        gram: (N, N) float64 Gram matrix.
        labels: (N,) class indices.
        class_count: The number of classes.
        settings: The clustering method and its parameters.
        seed: The seed of k-means.

    Returns:
        Each image's subcategory (N,), and each subcategory's class (J,), which is ascending.
    """
    members = build_member_table(labels, class_count)
    sizes = (members >= 0).sum(1).cpu()
    generator = torch.Generator().manual_seed(seed)
    clusters = torch.zeros_like(labels)
    for size in sizes.unique().tolist():  # classes of one size are one batch
        cluster_count = count_subcategories(size, settings.subcategory_size)
        if cluster_count > 1:
            batch = members[upload((sizes == size).nonzero()[:, 0], labels.device), :size]
            points = _embed_images(gather_gram_blocks(gram, batch), cluster_count, settings)
            clusters[batch] = _run_kmeans_with_restarts(points, cluster_count, generator)
    keys, assignment = (labels * len(labels) + clusters).unique(return_inverse=True)
    return assignment, keys // len(labels)


def count_subcategories(image_count: int, subcategory_size: int) -> int:
    """Return the integer nearest to the ratio, with halves rounded down, and at least 1."""
    return max(1, math.ceil(image_count / subcategory_size - 0.5))


def compute_affinities(blocks: Tensor, sparsity: int, locality: float) -> Tensor:
    """Return A = (|Z| + |Z|ᵀ) / 2, where Z codes each image over its P nearest neighbors.

    Args:
        blocks: (classes, n, n) Gram matrix of each class. A has the same shape.
        sparsity: P.
        locality: λ.
    """
    class_count, size, _ = blocks.shape
    is_diagonal = torch.eye(size, dtype=torch.bool, device=blocks.device)
    distances = compute_squared_distances(blocks).masked_fill(is_diagonal, torch.inf)
    nearest = distances.topk(min(sparsity, size - 1), largest=False).indices
    classes = torch.arange(class_count, device=blocks.device)[:, None, None, None]
    atom_gram = blocks[classes, nearest[..., :, None], nearest[..., None, :]].flatten(0, 1)
    cross = blocks.gather(2, nearest).flatten(0, 1)
    norms = blocks.diagonal(dim1=1, dim2=2).flatten()
    valid = torch.ones_like(cross, dtype=torch.bool)
    codes = compute_locality_codes(atom_gram, cross, norms, valid, locality)
    return _symmetrize_codes(torch.zeros_like(blocks).scatter(2, nearest, codes.view_as(nearest)))


def _embed_images(blocks: Tensor, cluster_count: int, settings: ClusteredSettings) -> Tensor:
    """Return the points that k-means clusters."""
    if settings.clustering == "kmeans":  # the images' coordinates in a basis of their span
        variances, axes = torch.linalg.eigh(blocks)
        return axes * variances.clamp(min=0).sqrt()[:, None]
    distances = compute_squared_distances(blocks)
    similarities = (-distances / distances.mean((1, 2), keepdim=True).clamp(min=1e-30)).exp()
    if settings.clustering == "spectral":
        graph = similarities - torch.diag_embed(similarities.diagonal(dim1=1, dim2=2))
    elif settings.clustering == "ssc":
        graph = _symmetrize_codes(compute_sparse_codes(blocks))
    else:
        graph = compute_affinities(blocks, settings.sparsity, settings.locality)
    return _compute_spectral_embedding(graph + GRAPH_REGULARIZATION * similarities, cluster_count)


def _symmetrize_codes(codes: Tensor) -> Tensor:
    return (codes.abs() + codes.abs().mT) / 2


def _compute_spectral_embedding(graph: Tensor, dimension_count: int) -> Tensor:
    """Return the unit rows of the leading eigenvectors of D^−½ A D^−½ (Ng, Jordan and Weiss)."""
    scale = graph.sum(2).rsqrt()
    eigenvectors = torch.linalg.eigh(graph * scale[:, :, None] * scale[:, None]).eigenvectors
    return F.normalize(eigenvectors[..., -dimension_count:], dim=2)


def _run_kmeans_with_restarts(
    points: Tensor, cluster_count: int, generator: torch.Generator
) -> Tensor:
    repeated = points.repeat_interleave(KMEANS_RESTARTS, 0)
    _, clusters, inertias = fit_kmeans(repeated, cluster_count, KMEANS_ITERATIONS, generator)
    best = inertias.view(-1, KMEANS_RESTARTS).argmin(1)
    return clusters.unflatten(0, (-1, KMEANS_RESTARTS)).take_along_dim(best[:, None, None], 1)[:, 0]
