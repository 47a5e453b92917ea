"""Select the training images that are also used as rotated copies."""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.heads.rotations import assess_copies
from subcat_torch.heads.training_kernel import choose_landmarks

COPIES_PER_CLASS = 10  # more gain little on rotated images, and cost upright ones
MAX_COPIES = 2000
MAX_COMPARED = 1500  # upright images that test the copies, besides their originals
MIN_COPIES = 3  # of a class; fewer cannot show whether its direction matters


class Rotations(NamedTuple):
    """The rows of a training set. Upright images come first."""

    sources: NDArray[np.int64]  # the index of each row's upright image
    quarter_turns: NDArray[np.int64]  # counterclockwise

    def select(self, rows: NDArray) -> "Rotations":
        """Return the rows at these indices, or in this mask."""
        return Rotations(self.sources[rows], self.quarter_turns[rows])


def sample_rotations(labels: NDArray, hashes: Sequence[NDArray[np.uint8]]) -> NDArray[np.int64]:
    """Return the quarter turns of each image's copy under `orientations=auto`, or 0 for none.

    The perceptual `hashes` order the images, so that the sample depends on the pixels alone, and
    overlapping training sets share most of their copies.
    """
    checksums = np.array([zlib.crc32(image_hash.data) for image_hash in hashes])
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    order, ranks = np.lexsort([checksums, classes]), np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - (sizes.cumsum() - sizes)[classes[order]]
    count = min(COPIES_PER_CLASS, MAX_COPIES // len(sizes))
    is_sampled = (ranks < count) & (sizes[classes].clip(max=count) >= MIN_COPIES)
    return is_sampled * (1 + 2 * (checksums % 2))


def select_copies(
    rotations: Rotations,
    labels: NDArray[np.int64],
    groups: NDArray[np.int64],
    compute_gram: Callable[[NDArray[np.int64]], Tensor],
) -> tuple[NDArray[np.bool_], float]:
    """Exclude the copies of classes that differ from another class by direction alone.

    Args:
        rotations: The candidate rows.
        labels: The class indices of the upright images.
        groups: Their group indices.
        compute_gram: Returns the Gram matrix of the rows at some indices.

    Returns:
        A mask of the rows to use, and the ridge that is added to the kernel's diagonal at copies.
    """
    copies = np.flatnonzero(rotations.quarter_turns)
    if not len(copies):
        return np.ones(len(rotations.sources), bool), 0.0
    sampled = choose_landmarks(labels, MAX_COMPARED, 0, torch.device("cpu"))
    upright = np.arange(len(labels)) if sampled is None else sampled.numpy()
    upright = np.union1d(upright, rotations.sources[copies])
    rows = np.r_[upright, copies]
    compared = rotations.select(rows)
    compared_labels, compared_groups = labels[compared.sources], groups[compared.sources]
    # A class with one specimen is held out image by image.
    group_counts = np.bincount(np.unique(np.c_[compared_labels, compared_groups], axis=0)[:, 0])
    is_single = group_counts[compared_labels] == 1
    compared_groups = np.where(is_single, groups.max() + 1 + compared.sources, compared_groups)
    gram = compute_gram(rows)
    is_directional, ridge = assess_copies(gram, compared_labels, compared_groups, len(upright))
    mask = (rotations.quarter_turns == 0) | ~is_directional[labels[rotations.sources]]
    return mask, ridge
