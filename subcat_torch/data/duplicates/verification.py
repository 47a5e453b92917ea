"""Align two fingerprints, and decide whether they show one image or only one kind of texture.

Plain correlation cannot decide this: any two gratings in phase correlate. Copies also agree in
their irregular component, across the entire frame.

A transform is a (2, 3) matrix from the pixels of the first thumbnail to those of the second.
"""

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import fft

from subcat_torch.data.duplicates.fingerprints import (
    COMPARISON_SIDE,
    WINDOW,
    Fingerprint,
    compute_lower_quartile,
    normalize_detail,
)

MIN_INLIERS = 4
INLIER_PIXELS = 1.5
POSE_TOLERANCE = 0.25  # relative error of one keypoint's scale and angle
# A shift by a quarter along both axes leaves 0.56; tiles that overlap by half must not be linked.
MIN_OVERLAP = 0.52

BANDWIDTH = 0.6  # of the Nyquist frequency; resizing and JPEG corrupt higher frequencies
MIN_CORRELATION = 0.55
NARROW_BANDWIDTH, MIN_NARROW_CORRELATION = 0.4, 0.65  # for tiny, heavily compressed images
CORRELATED_CELL_COUNT = 13  # of 16, more than a watermark covers
PERIOD_LIMITS = (6, 36)  # pixels
REPETITION_THRESHOLD = 0.5  # above it, the weak components outside the pattern must agree too
MIN_WEAK_CORRELATION = 0.6
# The aliased edges of a synthetic pattern are irregular, but recur in every rendering of it.
MAX_SYNTHETIC_EVENNESS, MIN_SYNTHETIC_CORRELATION = 0.15, 0.95
NOISE_SCALE = 0.7  # pixels of the original
EPSILON = 1e-12
X_CYCLES = fft.rfftfreq(COMPARISON_SIDE, 1 / COMPARISON_SIDE)
Y_CYCLES = fft.fftfreq(COMPARISON_SIDE, 1 / COMPARISON_SIDE)[:, None]


def compute_frame_transform(first: Fingerprint, second: Fingerprint, orientation: int) -> NDArray:
    """Map frame onto frame. Bits 0 and 1 of `orientation` flip x and y, then bit 2 swaps them."""
    flips = np.diag([(-1) ** (orientation & 1), (-1) ** (orientation >> 1 & 1)])
    source_size, target_size = _get_size(first), _get_size(second)
    linear = flips[:: -1 if orientation & 4 else 1] * target_size[:, None] / source_size
    return np.column_stack([linear, (target_size - 1) / 2 - linear @ (source_size - 1) / 2])


def estimate_keypoint_transform(
    first: Fingerprint, second: Fingerprint, mirrored: int
) -> NDArray | None:
    """Return the complex similarity w = az + b with the most keypoint matches, or None."""
    queries, keys = (item["descriptors"].astype(np.float32) for item in (first, second))
    if mirrored:
        queries = np.roll(queries, queries.shape[1] // 2, 1)
    nearest = (queries @ keys.T).argmax(1)
    matches = convert_matches(first["frames"], second["frames"][nearest], mirrored)
    z, w, _ = matches
    support = are_consistent(matches[..., None], matches)
    inliers = support[support.sum(1).argmax()]
    for tolerance in (2 * INLIER_PIXELS, INLIER_PIXELS, INLIER_PIXELS / 2):
        sources, targets = z[inliers], w[inliers]
        if min(len(set(sources.tolist())), len(set(targets.tolist()))) < MIN_INLIERS:
            return None
        centered = sources - sources.sum() / len(sources)
        a = np.vdot(centered, targets) / np.vdot(centered, centered)
        b = (targets - a * sources).sum() / len(sources)
        inliers = abs(a * z + b - w) < tolerance
    flip = -1 if mirrored else 1
    return np.array([[a.real, -flip * a.imag, b.real], [a.imag, flip * a.real, b.imag]], float)


def convert_matches(first: NDArray, second: NDArray, mirrored: int | NDArray) -> NDArray:
    """Return the positions z and w of matched frames (M, 4), and the a that their poses imply."""
    z, w = (frames.view(np.complex64) for frames in (first, second))
    z = np.where(mirrored, z.T.conj(), z.T)
    return np.stack([z[0], w[:, 0], w[:, 1] / z[1]])


def are_consistent(hypotheses: NDArray, matches: NDArray) -> NDArray[np.bool_]:
    """Return whether `matches` fit the transforms of `hypotheses`, both from `convert_matches`."""
    (origin_z, origin_w, a), (z, w, match_a) = hypotheses, matches
    offsets = a * (z - origin_z)
    # The error of a grows with the distance from the keypoint.
    is_near = abs(w - origin_w - offsets) < INLIER_PIXELS + POSE_TOLERANCE / 2 * abs(offsets)
    return is_near & (abs(match_a - a) < POSE_TOLERANCE * abs(a))


def is_near_duplicate(first: Fingerprint, second: Fingerprint, transform: NDArray) -> bool:
    """Return whether two images overlap enough under `transform`, and agree in the overlap."""
    overlap = _resample_overlap(first, second, transform)
    if overlap is None:
        return False
    views, resolution = overlap
    frequency = np.sqrt((2 / resolution[0] * X_CYCLES) ** 2 + (2 / resolution[1] * Y_CYCLES) ** 2)
    band, narrow_band = frequency < BANDWIDTH, frequency < NARROW_BANDWIDTH
    details = np.stack([normalize_detail(view) for view in views])
    spectra = fft.rfft2(details * WINDOW)
    # A regular pattern has few frequencies, so after whitening the irregular component dominates.
    phases = spectra * (1 / (abs(spectra) + EPSILON))
    if (
        measure_cell_correlation(*fft.irfft2(phases * band)) < MIN_CORRELATION
        and measure_cell_correlation(*fft.irfft2(phases * narrow_band)) < MIN_NARROW_CORRELATION
    ):
        return False
    if measure_repetition(details.sum(0)) < REPETITION_THRESHOLD:
        return True
    is_synthetic = min(first["evenness"].item(), second["evenness"].item()) < MAX_SYNTHETIC_EVENNESS
    threshold = MIN_SYNTHETIC_CORRELATION if is_synthetic else MIN_WEAK_CORRELATION
    return (
        _correlate_weak_frequencies(views, band) >= threshold
        and _correlate_flat_regions(views, resolution) >= MIN_WEAK_CORRELATION
    )


def measure_cell_correlation(a: NDArray, b: NDArray) -> float:
    """Return the correlation that CORRELATED_CELL_COUNT of two images' 4 × 4 cells reach."""
    ab, aa, bb = (
        cv2.resize(product, (4, 4), interpolation=cv2.INTER_AREA)
        for product in (a * b, a * a, b * b)
    )
    return float(np.sort(ab / np.sqrt(aa * bb + EPSILON), axis=None)[-CORRELATED_CELL_COUNT])


def measure_repetition(detail: NDArray) -> float:
    """Return the highest autocorrelation at a shift where it exceeds that at half the shift.

    The condition excludes streaks, as in wood grain, which correlate along their length but are
    not periodic.
    """
    min_period, max_period = PERIOD_LIMITS
    shifts = np.arange(-max_period, max_period + 1)
    power = abs(fft.rfft2(detail, (COMPARISON_SIDE + max_period,) * 2)) ** 2
    overlaps = COMPARISON_SIDE - abs(shifts)
    means = fft.irfft2(power)[shifts][:, shifts] / (overlaps[:, None] * overlaps)
    halfway, is_distant = shifts // 2 + max_period, abs(shifts) >= min_period
    is_period = (is_distant[:, None] | is_distant) & (means > means[halfway][:, halfway])
    return float((means * is_period).max() / means[max_period, max_period])


def _resample_overlap(
    first: Fingerprint, second: Fingerprint, transform: NDArray
) -> tuple[NDArray, NDArray] | None:
    """Return the overlap in both images (2, side, side), or None if it is below MIN_OVERLAP.

    The second result is the overlap's width and height in pixels of the coarser image.
    """
    source_size, target_size = _get_size(first), _get_size(second)
    scale = np.hypot(*transform[:, :2])
    ones = np.ones(target_size[::-1], np.uint8)
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_NEAREST
    mask = cv2.warpAffine(ones, transform, source_size.tolist(), flags=flags)
    if cv2.countNonZero(mask) * min(1 / mask.size, scale.prod() / ones.size) < MIN_OVERLAP:
        return None
    x, y, width, height = cv2.boundingRect(mask)
    dx, dy = width / COMPARISON_SIDE, height / COMPARISON_SIDE
    box = np.array([[dx, 0, x + (dx - 1) / 2], [0, dy, y + (dy - 1) / 2], [0, 0, 1]])
    views = [_warp_thumbnail(first, box[:2]), _warp_thumbnail(second, transform @ box)]
    density = [min(1, (f["shape"].prod() / f["thumbnail"].size) ** 0.5) for f in (first, second)]
    resolution = np.array([width, height]) * np.minimum(density[0], density[1] * scale)
    return np.stack(views), resolution.clip(1, COMPARISON_SIDE)


def _warp_thumbnail(fingerprint: Fingerprint, matrix: NDArray) -> NDArray:
    return cv2.warpAffine(
        fingerprint["thumbnail"].astype(np.float32),
        matrix,
        (COMPARISON_SIDE, COMPARISON_SIDE),
        flags=cv2.WARP_INVERSE_MAP | cv2.INTER_CUBIC,
        borderMode=cv2.BORDER_REPLICATE,
    )


def _get_size(fingerprint: Fingerprint) -> NDArray:
    return np.array(fingerprint["thumbnail"].shape[::-1])


def _correlate_weak_frequencies(views: NDArray, band: NDArray) -> float:
    """Return the mean cosine of the phase difference over the weakest quarter of the spectrum."""
    a, b = fft.rfft2((views - views.mean((1, 2), keepdims=True)) * WINDOW)[:, band]
    is_weak = _mask_lowest_quartile(abs(a) ** 2 + abs(b) ** 2)
    return float(np.cos(np.angle(a * b.conj()))[is_weak].mean())


def _correlate_flat_regions(views: NDArray, resolution: NDArray) -> float:
    """Return the correlation of pixel-scale noise over the flattest quarter of the overlap."""
    sigma = NOISE_SCALE * COMPARISON_SIDE / resolution.min()
    a, b = (view - cv2.GaussianBlur(view, (0, 0), sigma) for view in views)
    is_flat = _mask_lowest_quartile(cv2.blur(a * a + b * b, (3, 3)))
    a, b = a[is_flat], b[is_flat]
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + EPSILON))


def _mask_lowest_quartile(energy: NDArray) -> NDArray[np.bool_]:
    return energy <= compute_lower_quartile(energy)
