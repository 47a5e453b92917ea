"""Decide for each class whether rotated copies of its images are added to the training set."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.heads.least_squares import compute_within_class_variance, fit_balanced_ridge

MAX_COPY_RIDGE, COPY_RIDGE_EXPONENT = 0.8, 8
MAX_RECALL_LOSS = 0.25  # summed over the classes that lose images to one class's copies
MAX_LOSS_Z_SCORE = 1.5  # of McNemar's test on those images
MIN_COPY_RECALL = 0.3  # relative to the recall of the upright images without any copies
MIN_DISTANCE_RATIO = 0.5  # of squared distances between class means, after and before a rotation
MAX_SMALL_CLASS_SIZE = 8  # with so few images, held-out predictions often miss a collision


def assess_copies(
    gram: Tensor, labels: NDArray[np.int64], groups: NDArray[np.int64], upright_count: int
) -> tuple[NDArray[np.bool_], float]:
    """Mark the classes whose copies would be mistaken for another, and choose the others' ridge.

    Copies also remove direction where it is informative. So their ridge, which lowers their
    influence, grows with the accuracy that a model of the upright images already has on them.

    Args:
        gram: (N, N) float64 Gram matrix of the upright images, followed by the copies.
        labels: (N,) class indices.
        groups: (N,) group indices. A copy has the group of its original.
        upright_count: The number of upright images.

    Returns:
        The mask (classes,) of the classes whose copies must be excluded, and the ridge.
    """
    upright, copies = slice(upright_count), slice(upright_count, None)
    upright_model = fit_balanced_ridge(gram[upright, upright], labels[upright])
    before = upright_model.compute_left_out_logits(groups[upright]).argmax(1).cpu().numpy()
    after = fit_balanced_ridge(gram, labels).compute_left_out_logits(groups).argmax(1).cpu().numpy()
    is_directional = _find_confused_copies(labels, before, after)
    is_directional |= _find_colliding_means(gram, labels, upright_count)
    predicted = (
        upright_model.build_svms().compute_logits(gram[copies, upright]).argmax(1).cpu().numpy()
    )
    accuracy = float(np.mean(predicted == labels[copies]))
    return is_directional, MAX_COPY_RIDGE * accuracy**COPY_RIDGE_EXPONENT


def _find_confused_copies(
    labels: NDArray[np.int64], before: NDArray[np.int64], with_copies: NDArray[np.int64]
) -> NDArray[np.bool_]:
    """Compare held-out predictions without and with the copies in training.

    Where copies overlap another class, either they attract its images or they are misclassified.
    """
    upright_labels, copy_labels = np.split(labels, [len(before)])
    after, copy_after = np.split(with_copies, [len(before)])
    was_correct, sizes = before == upright_labels, np.bincount(upright_labels)
    count_by_class = partial(np.bincount, minlength=len(sizes))
    losses = was_correct.astype(int) - (after == upright_labels)
    net_losses, changes = count_by_class(after, losses), count_by_class(after, abs(losses))
    is_significant = net_losses > MAX_LOSS_Z_SCORE * np.sqrt(changes)
    is_large = (net_losses > 1) & (
        count_by_class(after, losses / sizes[upright_labels]) > MAX_RECALL_LOSS
    )
    expected = count_by_class(copy_labels) * count_by_class(upright_labels, was_correct) / sizes
    is_unlearnable = (
        count_by_class(copy_labels, copy_after == copy_labels) < MIN_COPY_RECALL * expected
    )
    return is_significant | is_large | is_unlearnable


def _find_colliding_means(
    gram: Tensor, labels: NDArray[np.int64], upright_count: int
) -> NDArray[np.bool_]:
    """Mark classes whose mean rotates onto that of a small class."""
    class_count = int(labels.max()) + 1
    set_indices = labels + class_count * (np.arange(len(labels)) >= upright_count)
    members = F.one_hot(torch.as_tensor(set_indices, device=gram.device), 2 * class_count).double()
    weights = F.normalize(members, p=1, dim=0)
    products = weights.T @ gram @ weights
    targets = torch.as_tensor(labels[:upright_count], device=gram.device)
    variance = compute_within_class_variance(
        gram[:upright_count, :upright_count], targets, class_count
    )
    norms = products.diagonal() - variance / members.sum(0).clamp(min=1)  # unbiased
    upright, rotated = (norms[:, None] + norms - 2 * products)[:, :class_count].split(class_count)
    sizes, copy_counts = members.sum(0).split(class_count)
    # A collision is mutual, so two classes with copies give two estimates of one distance.
    rotated = torch.where(copy_counts > 0, (rotated + rotated.T) / 2, rotated)
    # Among many small classes some ratios are low by chance, but such copies stay near their own.
    is_small = (sizes <= MAX_SMALL_CLASS_SIZE) & (rotated < rotated.diagonal()[:, None])
    is_colliding = (rotated < MIN_DISTANCE_RATIO * upright) & ((sizes == 1) | is_small)
    return is_colliding.any(1).cpu().numpy()
