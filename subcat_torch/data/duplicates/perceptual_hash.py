"""A 128-byte hash by which a model recognizes re-encoded and resized copies of its training images.

The hash holds the signs of the 32 × 32 lowest DCT coefficients of an image's contrast-normalized
detail. Its inverse DCT is that detail with a flat spectrum, so two hashes can be compared cell by
cell, as `verification` compares two thumbnails. A crop has another hash.
"""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.typing import NDArray

from subcat_torch.data.duplicates.fingerprints import (
    HASH_SIDE,
    Fingerprint,
    compute_hash_spectrum,
    compute_lower_quartile,
    compute_square_detail,
)
from subcat_torch.data.duplicates.verification import (
    REPETITION_THRESHOLD,
    measure_cell_correlation,
    measure_repetition,
)

CANDIDATE_SIDE, MIN_CANDIDATE_CORRELATION, CANDIDATE_COUNT = 16, 0.3, 4
# By the side of the compared block of coefficients. Shrinking and JPEG corrupt the higher ones.
MIN_CELL_CORRELATIONS = {32: 0.35, 20: 0.5, 12: 0.65}
# Any two images of one regular pattern agree in its frequencies, so the weak ones must agree too.
# Hard edges between flat areas, which have a low evenness, spread into the weak ones as well.
EVENNESS_LIMITS, MIN_WEAK_CORRELATIONS = (0.1, 0.5), (0.9, 0.3)


def compute_hash(fingerprint: Fingerprint) -> NDArray[np.uint8]:
    """Return the packed signs (128). A blank image has all zeros."""
    return np.packbits(fingerprint["hash_bits"])


def match_hashes(hashes: NDArray[np.uint8], queries: Iterable[Fingerprint]) -> NDArray[np.bool_]:
    """Return which `queries` are copies of an image in `hashes` (N, 128), in any orientation."""
    low_signs = _unpack_signs(hashes)[:, :CANDIDATE_SIDE, :CANDIDATE_SIDE]
    low_signs = low_signs.reshape(len(hashes), -1).astype(np.float32)
    return np.array([_is_copy(query, hashes, low_signs) for query in queries], bool)


def _is_copy(query: Fingerprint, hashes: NDArray[np.uint8], low_signs: NDArray) -> bool:
    detail = compute_square_detail(query["thumbnail"])
    spectra = _enumerate_orientations(compute_hash_spectrum(detail))
    query_signs = np.sign(spectra[:, :CANDIDATE_SIDE, :CANDIDATE_SIDE]).reshape(len(spectra), -1)
    correlations = low_signs @ query_signs.T / CANDIDATE_SIDE**2
    rows, orientations = np.nonzero(correlations >= MIN_CANDIDATE_CORRELATION)
    for index in np.argsort(-correlations[rows, orientations])[:CANDIDATE_COUNT]:
        spectrum, signs = spectra[orientations[index]], _unpack_signs(hashes[rows[index]])[0]
        if _have_correlated_cells(np.sign(spectrum), signs) and (
            measure_repetition(detail) < REPETITION_THRESHOLD
            or _have_correlated_weak_signs(spectrum, signs, query["evenness"].item())
        ):
            return True
    return False


def _have_correlated_cells(first: NDArray, second: NDArray) -> bool:
    for side, minimum in MIN_CELL_CORRELATIONS.items():
        details = (cv2.idct(signs[:side, :side].astype(np.float32)) for signs in (first, second))
        if measure_cell_correlation(*details) >= minimum:
            return True
    return False


def _have_correlated_weak_signs(spectrum: NDArray, signs: NDArray, evenness: float) -> bool:
    is_weak = abs(spectrum) <= compute_lower_quartile(abs(spectrum))
    minimum = np.interp(evenness, EVENNESS_LIMITS, MIN_WEAK_CORRELATIONS)
    return bool((np.sign(spectrum) * signs)[is_weak].mean() >= minimum)


def _enumerate_orientations(spectrum: NDArray) -> NDArray:
    """Return the spectra of all 8 flips and rotations. A flip negates the odd frequencies."""
    odd = (-1) ** np.arange(HASH_SIDE, dtype=np.float32)
    flips = [spectrum * x * y for x in (1, odd) for y in (1, odd[:, None])]
    return np.stack(flips + [flip.T for flip in flips])


def _unpack_signs(hashes: NDArray[np.uint8]) -> NDArray[np.int8]:
    return np.unpackbits(hashes).reshape(-1, HASH_SIDE, HASH_SIDE).view(np.int8) * 2 - 1
