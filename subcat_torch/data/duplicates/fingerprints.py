"""The summary by which copies of an image are detected: a thumbnail, a signature and keypoints."""

import math
from collections.abc import Mapping

import cv2
import numpy as np
from numpy.typing import NDArray

Fingerprint = Mapping[str, NDArray]

FINGERPRINT_VERSION = 2  # in cache keys; increment it when fingerprints or their links change
FINGERPRINT_SIDE = 128  # of the input; larger images do not improve detection
WORKING_SIDE = 72  # every image is resized to the area of this square
SIGNATURE_SIDE = 14  # DCT frequencies along each axis
HASH_SIDE = 32  # the same, in the perceptual hash
COMPARISON_SIDE = 64  # detail is compared on a square
WINDOW = cv2.createHanningWindow((COMPARISON_SIDE, COMPARISON_SIDE), cv2.CV_32F)
DETAIL_SCALE = 2.0  # pixels; smoother variation is treated as illumination
CONTRAST_FLOOR = 0.03  # of the image's standard deviation; weaker detail is not amplified


def compute_fingerprint(gray: NDArray[np.float32]) -> dict[str, NDArray]:
    """Summarize an image, independently of the offset and scale of its values.

    Args:
        gray: Intensities (H, W).

    Returns:
        `thumbnail`, with zero mean and unit variance; `signature`, the signs of the lowest DCT
        coefficients of its windowed detail; `hash_bits`, those without the window; the `frames`
        and `descriptors` of `detect_keypoints`; and the `evenness` and `shape` of `gray`. A blank
        image has zeros and no keypoints.
    """
    from subcat_torch.data.duplicates.keypoints import detect_keypoints  # Numba is slow to import

    gray = _standardize_values(gray)
    thumbnail = _standardize_values(_resize_to_working_area(gray))
    frames, descriptors = detect_keypoints(thumbnail)
    stored_thumbnail = thumbnail.astype(np.float16)
    detail = compute_square_detail(stored_thumbnail)
    spectrum = cv2.dct(detail * WINDOW)[:SIGNATURE_SIDE, :SIGNATURE_SIDE]
    return {
        "thumbnail": stored_thumbnail,
        "signature": np.sign(spectrum).astype(np.int8),
        "hash_bits": compute_hash_spectrum(detail) > 0,
        "frames": frames,
        "descriptors": descriptors,
        "evenness": np.array([_measure_evenness(gray)], np.float32),
        "shape": np.array(gray.shape, np.int32),
    }


def compute_square_detail(thumbnail: NDArray[np.float16]) -> NDArray[np.float32]:
    """Return the detail of the entire frame. The hashes in model files depend on it."""
    size = COMPARISON_SIDE, COMPARISON_SIDE
    square = cv2.resize(thumbnail.astype(np.float32), size, interpolation=cv2.INTER_CUBIC)
    return normalize_detail(square)


def compute_hash_spectrum(detail: NDArray) -> NDArray:
    """Return the DCT coefficients whose signs form the perceptual hash."""
    return cv2.dct(detail)[:HASH_SIDE, :HASH_SIDE]


def normalize_detail(gray: NDArray) -> NDArray:
    """High-pass filter and divide by the local contrast, so a watermark counts only by its area."""
    detail = gray - cv2.GaussianBlur(gray, (0, 0), DETAIL_SCALE)
    return detail / np.sqrt(cv2.GaussianBlur(detail**2, (0, 0), DETAIL_SCALE) + CONTRAST_FLOOR**2)


def _standardize_values(gray: NDArray) -> NDArray[np.float32]:
    values = gray.astype(np.float64)
    if not math.isfinite(total := cv2.sumElems(values)[0]):
        total = np.nan_to_num(values, copy=False, posinf=0, neginf=0).sum()
    values -= total / values.size
    deviation = cv2.norm(values) / math.sqrt(values.size)
    values *= 1 / (deviation or 1)
    return values.astype(np.float32)


def _resize_to_working_area(gray: NDArray) -> NDArray:
    scale = WORKING_SIDE / gray.size**0.5
    height, width = (max(1, round(side * scale)) for side in gray.shape)
    if scale < 1:  # aliasing would differ between two crops of one image
        gray = cv2.GaussianBlur(gray, (0, 0), 0.5 * (scale**-2 - 1) ** 0.5)
    return cv2.resize(gray, (width, height), interpolation=cv2.INTER_CUBIC)


def _measure_evenness(gray: NDArray) -> float:
    """Return the gradient's lower quartile over its mean: near 0 for piecewise constant images."""
    padded = cv2.copyMakeBorder(gray, 1, 0, 1, 0, cv2.BORDER_WRAP)
    gradients = cv2.absdiff(gray, padded[:-1, 1:]) + cv2.absdiff(gray, padded[1:, :-1])
    return compute_lower_quartile(gradients) / (cv2.mean(gradients)[0] or 1)


def compute_lower_quartile(values: NDArray) -> float:
    """Return `np.quantile(values, 0.25, method="lower")`, without that function's overhead."""
    index = (values.size - 1) // 4
    return float(np.partition(values, index, None)[index])
