"""Novelty: an image's percentile among held-out training images, in dissimilarity to the classes.

Two similarity scores are summed, each divided by its standard deviation over those images: the
largest least-squares logit, and the kernel value of the nearest training image.
"""

from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.heads.least_squares import fit_balanced_ridge
from subcat_torch.heads.module import FixedDtypeModule
from subcat_torch.heads.svm import BinarySvms

MIN_STANDARD_DEVIATION = 1e-3
MIN_REFERENCE_COUNT = 2
BLOCK_ROWS = 1024


class NoveltyDetector(FixedDtypeModule):
    """Converts kernel values to novelty percentiles.

    Args:
        svms: One least-squares SVM per class.
        reference_scores: (n, 2) similarity scores of training images, each computed without its
            group.
    """

    reference_scores: Tensor

    def __init__(self, svms: BinarySvms, reference_scores: Tensor):
        super().__init__()
        self.svms = svms
        self.register_buffer("reference_scores", reference_scores)

    @classmethod
    def fit(
        cls, gram: Tensor, labels: NDArray[np.int64], groups: NDArray[np.int64], upright_count: int
    ) -> Self | None:
        """Fit the detector. Its reference images are the upright ones of classes with 2+ groups.

        Args:
            gram: (N, N) float64 Gram matrix of the upright images, followed by rotated copies.
            labels: (N,) class indices.
            groups: (N,) group indices.
            upright_count: The number of upright images.

        Returns:
            The detector, or None with fewer than MIN_REFERENCE_COUNT reference images.
        """
        first_groups = groups[np.unique(labels, return_index=True)[1]]
        has_several_groups = np.bincount(labels, groups != first_groups[labels]) > 0
        is_reference = has_several_groups[labels[:upright_count]]
        rows = torch.as_tensor(np.flatnonzero(is_reference), device=gram.device)
        if len(rows) < MIN_REFERENCE_COUNT:
            return None
        group_ids = torch.as_tensor(groups, device=gram.device)
        system = fit_balanced_ridge(gram, labels)
        max_values = [
            mask_same_group(gram, block, group_ids).amax(1) for block in rows.split(BLOCK_ROWS)
        ]
        max_logits = system.compute_left_out_logits(groups)[rows].amax(1)
        return cls(system.build_svms(), torch.stack([max_logits, torch.cat(max_values)], 1))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """Rebuild the module from the entries of `state` whose keys start with `prefix`."""
        svms = BinarySvms.from_state_dict(state, f"{prefix}svms.")
        return cls(svms, state[f"{prefix}reference_scores"])

    def forward(self, cross: Tensor) -> Tensor:
        """Convert K(query, training) (T, N) to novelty (T,), between 0 and 1."""
        scores = torch.stack([self.svms.compute_logits(cross).amax(1), cross.amax(1)], 1)
        return compute_novelty_percentile(scores, self.reference_scores)


def mask_same_group(gram: Tensor, rows: Tensor, groups: Tensor) -> Tensor:
    """Return a copy of `gram[rows]` with −inf wherever the row and column share a group."""
    return gram[rows].masked_fill_(groups[rows, None] == groups, -torch.inf)


def compute_novelty_percentile(scores: Tensor, reference_scores: Tensor) -> Tensor:
    """Return the fraction (T,) of images of the training classes that are less novel.

    The k-th most novel of n reference images gets 1 − k/(n + 1), which a new image of a training
    class exceeds with probability k/(n + 1). Between and beyond them it is strictly monotonic.

    Args:
        scores: (T, 2) similarity scores of the queries.
        reference_scores: (n, 2) similarity scores of the reference images.
    """
    weights = -1 / reference_scores.std(0).clamp(min=MIN_STANDARD_DEVIATION)
    values, references = (scores * weights).sum(1), (reference_scores * weights).sum(1).sort()[0]
    rank = torch.searchsorted(references, values)
    low = references[(rank - 1).clamp(min=0)]
    high = references[rank.clamp(max=len(references) - 1)]
    distance = (values - low).abs()
    tails = torch.where(rank == 0, 1 / (1 + distance), distance / (1 + distance))
    fraction = torch.where(high > low, (values - low) / (high - low), tails)
    return (rank + fraction) / (len(references) + 1)
