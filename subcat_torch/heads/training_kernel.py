"""The Gram matrices of a training set, and the choice between exact and landmark fitting.

The multiclass SVM always learns from every image. Subcategories and novelty learn from the
landmarks: every image in an exact fit, and a stratified sample of a large training set.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.config.classifier import ClassifierSettings
from subcat_torch.errors import InputError
from subcat_torch.heads.kernels import WeightedKernelSum
from subcat_torch.ops.gram import mirror_lower_triangle
from subcat_torch.ops.linalg import CholeskyRidgeSolver, ConjugateGradientRidgeSolver, RidgeSolver
from subcat_torch.ops.memory import get_total_memory

MAX_IMAGES = 100_000
TILE_SIZE = 4096
LANDMARK_PAIR_BYTES = 40  # five float64 matrices
IMAGE_PAIR_BYTES = 4  # the float32 matrix of a landmark fit


class TrainingKernel(NamedTuple):
    """The Gram matrices of N training images, of which L are landmarks.

    Attributes:
        gram: (N, N), float64 in an exact fit and otherwise float32.
        landmark_indices: (L,) ascending indices, which are `arange(N)` in an exact fit.
        landmark_gram: (L, L) float64, of the features from which subcategories are made.
        novelty_gram: (L, L) float64, of the novelty features, or None without any.
        solver: The least-squares solver for `gram`.
    """

    gram: Tensor
    landmark_indices: Tensor
    landmark_gram: Tensor
    novelty_gram: Tensor | None
    solver: type[RidgeSolver]

    @property
    def landmark_fraction(self) -> float:
        """L / N."""
        return len(self.landmark_indices) / len(self.gram)

    def find_nearest_landmarks(self, labels: Tensor) -> Tensor:
        """Return the index (N,) into `landmark_indices` of each image's nearest in its class."""
        gram, landmarks = self.gram, self.landmark_indices
        nearest = torch.empty_like(labels)
        nearest[landmarks] = torch.arange(len(landmarks), device=gram.device)
        others = torch.ones_like(labels, dtype=torch.bool).index_fill_(0, landmarks, False)
        half_norms = gram.diagonal()[landmarks] / 2
        for rows in others.nonzero()[:, 0].split(TILE_SIZE):
            similarities = gram[rows[:, None], landmarks] - half_norms
            similarities.masked_fill_(labels[rows, None] != labels[landmarks], -torch.inf)
            nearest[rows] = similarities.argmax(1)
        return nearest


def build_training_kernel(
    kernel: WeightedKernelSum,
    labels: NDArray[np.int64],
    landmark_count: int | None,
    seed: int = 0,
    ridge: float = 0.0,
    upright_count: int = 0,
    grams: Mapping[str, Tensor] | None = None,
) -> TrainingKernel:
    """Fit `kernel` in place and compute its Gram matrices, exactly or with landmarks.

    Args:
        kernel: The kernel, which holds the training vectors.
        labels: (N,) class indices.
        landmark_count: The largest N that is fitted exactly, or None for no limit.
        seed: The seed of the landmark sample.
        ridge: Added to the diagonal of `gram` at the rotated copies.
        upright_count: The index of the first rotated copy.
        grams: For an exact fit of a `kernel` that is already fitted, its Gram matrices by sum.
    """
    landmarks = choose_landmarks(labels, landmark_count, seed, kernel.device)
    grams = grams or kernel.fit(landmarks)
    solver: type[RidgeSolver]
    if landmarks is None:
        gram, solver = grams["all"], CholeskyRidgeSolver
        landmarks = torch.arange(len(labels), device=kernel.device)
    else:
        gram, solver = _compute_float32_gram(kernel, len(labels)), ConjugateGradientRidgeSolver
    gram.diagonal()[upright_count:].add_(ridge)
    landmark_gram = grams.get("subcategories", grams["all"])
    return TrainingKernel(gram, landmarks, landmark_gram, grams.get("novelty"), solver)


def choose_landmarks(
    labels: NDArray[np.int64], count: int | None, seed: int, device: torch.device
) -> Tensor | None:
    """Sample `count` images, but at least one per class.

    Half are divided equally among the classes, so that a rare class is included completely, and
    the rest in proportion to the class sizes.

    Returns:
        Ascending indices on `device`, or None if `count` is None or covers all of `labels`.
    """
    if count is None or len(labels) <= count:
        return None
    sizes = np.bincount(labels)
    order = np.lexsort([np.random.default_rng(seed).random(len(labels)), labels])
    ranks = np.arange(len(labels)) - (sizes.cumsum() - sizes)[labels[order]]
    min_per_class = max(1, count // (2 * len(sizes)))
    sort_keys = (ranks + 1 - min_per_class).clip(min=0) / sizes[labels[order]]
    selected = order[sort_keys.argsort(kind="stable")[: max(count, len(sizes))]]
    return torch.as_tensor(np.sort(selected), device=device)


def check_size(
    image_count: int, vector_bytes: int, settings: ClassifierSettings, device: torch.device
) -> None:
    """Raise an InputError if the vectors and Gram matrices of a training set exceed the memory.

    Args:
        image_count: The number of training images, including rotated copies.
        vector_bytes: The size of one image's vectors.
        settings: The classifier's settings.
        device: The device of the fit.
    """
    advice = "Train on fewer images, or with orientations=1 if it is higher"
    if image_count > MAX_IMAGES:
        raise InputError(
            f"The limit is {MAX_IMAGES:,} training images, and there are {image_count:,}. {advice}."
        )
    landmark_count = min(image_count, settings.landmarks or image_count)
    landmark_bytes = LANDMARK_PAIR_BYTES * landmark_count**2
    required_bytes = landmark_bytes + image_count * vector_bytes
    if landmark_count < image_count:
        required_bytes += IMAGE_PAIR_BYTES * image_count**2
    if required_bytes > (total_bytes := get_total_memory(device)):
        raise InputError(
            f"Fitting {image_count:,} images takes {required_bytes / 1e9:.1f} GB, and"
            f" device={device} has {total_bytes / 1e9:.1f} GB. {advice}; or lower"
            f" classifier.landmarks, which takes {landmark_bytes / 1e9:.1f} GB of that."
        )


def _compute_float32_gram(kernel: WeightedKernelSum, image_count: int) -> Tensor:
    gram = torch.empty(image_count, image_count, dtype=torch.float32, device=kernel.device)
    tiles = [slice(start, start + TILE_SIZE) for start in range(0, image_count, TILE_SIZE)]
    for index, rows in enumerate(tiles):
        for columns in tiles[: index + 1]:
            gram[rows, columns] = kernel.compute_gram_tile(rows, columns)
    mirror_lower_triangle(gram)
    return gram
