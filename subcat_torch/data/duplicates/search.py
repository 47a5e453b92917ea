"""Find the near-duplicates in a set of images.

Two approximate searches propose candidate pairs: one by the entire frame, for copies, and one by
keypoints, for crops and shifts. A pair is linked only if its pixels agree after alignment.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from subcat_torch.data.duplicates.candidates import (
    CANDIDATE_COUNT,
    find_keypoint_candidates,
    find_signature_candidates,
)
from subcat_torch.data.duplicates.fingerprints import Fingerprint
from subcat_torch.data.duplicates.verification import (
    compute_frame_transform,
    estimate_keypoint_transform,
    is_near_duplicate,
)
from subcat_torch.utils.threads import parallel_map


def find_duplicate_pairs(
    fingerprints: Sequence[Fingerprint], device: torch.device | str = "cpu"
) -> NDArray[np.int64]:
    """Return links whose connected components are the groups of near-duplicates.

    Args:
        fingerprints: One per image. Blank images are never linked.
        device: Where keypoints are matched. It does not affect the result.

    Returns:
        Sorted pairs (P, 2) of indices into `fingerprints`, with the lower index first.
    """
    # Sorted by content, so that the groups do not depend on the input order.
    digests = [hashlib.sha256(item["thumbnail"].tobytes()).digest() for item in fingerprints]
    nonblank = [index for index, item in enumerate(fingerprints) if item["signature"].any()]
    order = sorted(nonblank, key=digests.__getitem__)
    items, device = [fingerprints[index] for index in order], torch.device(device)
    if len(items) < 2:
        return np.empty((0, 2), np.int64)
    groups, pairs = DisjointSet(range(len(items))), []
    for candidates, compute_transform in (
        (find_signature_candidates(items), compute_frame_transform),
        (find_keypoint_candidates(items, device), estimate_keypoint_transform),
    ):
        verify = partial(_verify_candidate, items, compute_transform)
        # One round per rank, so that the links of a round make later candidates unnecessary.
        for rank in range(CANDIDATE_COUNT):
            ranked = candidates[candidates[:, 3] == rank, :3].tolist()
            pending = [row for row in ranked if not groups.connected(*row[:2])]
            for (i, j, _), is_copy in zip(pending, parallel_map(verify, pending), strict=True):
                if is_copy and groups.merge(i, j):
                    pairs.append(sorted((order[i], order[j])))
    return np.array(sorted(pairs), np.int64).reshape(-1, 2)


def _verify_candidate(
    items: Sequence[Fingerprint],
    compute_transform: Callable[[Fingerprint, Fingerprint, int], NDArray | None],
    candidate: Sequence[int],
) -> bool:
    i, j, orientation = candidate
    transform = compute_transform(items[i], items[j], orientation)
    return transform is not None and is_near_duplicate(items[i], items[j], transform)
