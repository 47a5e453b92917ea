"""Propose the pairs of images that are worth verifying.

Each image is compared only with its predecessors, so a few links per image connect any number of
copies. Candidates are rows (C, 4): an image, a predecessor, an orientation, and the rank of that
predecessor among the image's candidates. They do not depend on the device.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from subcat_torch.data.duplicates.fingerprints import Fingerprint
from subcat_torch.data.duplicates.neighbors import match_descriptors
from subcat_torch.data.duplicates.verification import are_consistent, convert_matches

CANDIDATE_COUNT = 4  # per image and search
MIN_SIGNATURE_CORRELATION = 0.45
COMPARED_MATCH_COUNT = 4  # the later matches of the same two images that a match is checked against
MIN_MATCH_DISTANCE = 3  # pixels; nearer keypoints describe one patch, so they always agree


def find_signature_candidates(items: Sequence[Fingerprint]) -> NDArray:
    """Return the predecessors with the most similar signatures, in any orientation.

    The orientation is that of `compute_frame_transform`.
    """
    from subcat_torch.data.duplicates.signatures import find_similar_signatures  # loads Numba

    signatures = np.array([item["signature"] for item in items])
    similar = find_similar_signatures(signatures, MIN_SIGNATURE_CORRELATION, CANDIDATE_COUNT)
    images, ranks = np.nonzero(similar >= 0)
    predecessors = similar[images, ranks]
    odd = (-1) ** np.arange(signatures.shape[1])
    flips = np.stack([np.outer(odd**y, odd**x) for y in (0, 1) for x in (0, 1)])
    first, second = signatures[images], signatures[predecessors]
    scores = [np.einsum("nyx,fyx->nf", first * s, flips) for s in (second, second.mT)]
    return np.column_stack([images, predecessors, np.hstack(scores).argmax(1), ranks])


def find_keypoint_candidates(items: Sequence[Fingerprint], device: torch.device) -> NDArray:
    """Return the predecessors with which each image has the most consistent keypoint matches.

    The orientation is 1 for a mirror image, and otherwise 0.
    """
    frames, descriptors = (np.concatenate([i[k] for i in items]) for k in ("frames", "descriptors"))
    if not len(frames):
        return np.empty((0, 4), np.int64)
    image_ids = np.repeat(np.arange(len(items)), [len(item["frames"]) for item in items])
    first, second, mirrored = match_descriptors(descriptors, image_ids, device)
    shape = len(items), len(items), 2
    pair_ids = np.ravel_multi_index((image_ids[first], image_ids[second], mirrored), shape)
    order = pair_ids.argsort(kind="stable")
    pair_ids = pair_ids[order]
    is_repeated = np.diff(pair_ids, prepend=-1) * np.diff(pair_ids, append=-1) == 0
    pair_ids, order = pair_ids[is_repeated], order[is_repeated]
    matches = convert_matches(frames[first[order]], frames[second[order]], mirrored[order])
    votes = []
    for offset in range(1, COMPARED_MATCH_COUNT + 1):
        (indices,) = np.nonzero(pair_ids[offset:] == pair_ids[:-offset])
        left, right = matches[:, indices], matches[:, indices + offset]
        is_vote = are_consistent(left, right) & (abs(left[0] - right[0]) > MIN_MATCH_DISTANCE)
        votes.append(pair_ids[indices[is_vote]])
    pair_ids, counts = np.unique(np.concatenate(votes), return_counts=True)
    pairs = np.column_stack(np.unravel_index(pair_ids, shape))
    pairs = pairs[np.lexsort((-counts, pairs[:, 0]))]
    ranks = np.arange(len(pairs)) - np.searchsorted(pairs[:, 0], pairs[:, 0])
    return np.column_stack([pairs, ranks])[ranks < CANDIDATE_COUNT]
