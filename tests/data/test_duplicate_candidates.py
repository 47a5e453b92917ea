"""The keypoints and the searches that propose near-duplicates, against plain references."""

import cv2
import numpy as np
import pytest
import torch
from fake_cuda import FakeCudaMode

from subcat_torch.data.duplicates import neighbors
from subcat_torch.data.duplicates.fingerprints import SIGNATURE_SIDE, compute_fingerprint
from subcat_torch.data.duplicates.keypoints import MAX_KEYPOINT_COUNT, detect_keypoints
from subcat_torch.data.duplicates.perceptual_hash import compute_hash
from subcat_torch.data.duplicates.search import find_duplicate_pairs
from subcat_torch.data.duplicates.signatures import find_similar_signatures

CPU = torch.device("cpu")


def generate_thumbnail(seed, shape=(64, 80)):
    smooth = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=shape), (0, 0), 1.5)
    return ((smooth - smooth.mean()) / smooth.std()).astype(np.float32)


def find_nearest_frames(positions, frames):
    distances = np.linalg.norm(positions[:, None] - frames[:, : positions.shape[1]], axis=2)
    return distances.argmin(1), distances.min(1)


@pytest.mark.parametrize("scale", [1.5, 2.5, 4])
@pytest.mark.parametrize("amplitude", [-3, 3])
def test_keypoint_has_position_and_scale_of_blob(scale, amplitude):
    y, x = np.mgrid[:64, :80]
    blob = amplitude * np.exp(-((x - 40.3) ** 2 + (y - 29.8) ** 2) / (2 * scale**2))
    frame = detect_keypoints(blob.astype(np.float32))[0][0]
    np.testing.assert_allclose(frame[:2], [40.3, 29.8], atol=0.1)
    assert np.hypot(*frame[2:]) == pytest.approx(scale, rel=0.2)


def test_keypoints_are_among_those_of_opencv():
    thumbnail = generate_thumbnail(0)
    frames, descriptors = detect_keypoints(thumbnail)
    sift = cv2.SIFT.create(0, 3, 0.01, enable_precise_upscale=True)
    points = sift.detect((128 + 40 * thumbnail).clip(0, 255).astype(np.uint8))
    distances = find_nearest_frames(frames[:, :2], np.array([point.pt for point in points]))[1]
    assert len(frames) == MAX_KEYPOINT_COUNT
    assert np.mean(distances < 0.5) > 0.7
    np.testing.assert_allclose(np.linalg.norm(descriptors, axis=1), 255, atol=2)


def test_mirroring_swaps_descriptor_halves():
    thumbnail = generate_thumbnail(0)
    frames, descriptors = (array[:32] for array in detect_keypoints(thumbnail))
    mirrored_frames, mirrored_descriptors = detect_keypoints(thumbnail[::-1])
    expected_frames = frames * [1, -1, 1, -1] + [0, len(thumbnail) - 1, 0, 0]
    indices, distances = find_nearest_frames(expected_frames, mirrored_frames)
    assert distances.max() < 0.05
    np.testing.assert_allclose(mirrored_descriptors[indices], np.roll(descriptors, 32, 1), atol=1)


@pytest.mark.parametrize("shape", [(1, 1), (1, 200), (200, 1), (5, 5), (72, 72)])
def test_keypoints_of_degenerate_thumbnails_are_finite(shape):
    checkers = np.indices(shape).sum(0) % 2 * 2 - 1
    for thumbnail in np.zeros(shape), checkers, 70 * np.eye(*shape):
        assert np.isfinite(detect_keypoints(thumbnail.astype(np.float32))[0]).all()


def test_hash_keeps_bits_of_released_models():
    actual = compute_hash(compute_fingerprint(generate_thumbnail(0)))
    assert actual[:16].tobytes().hex() == "5e55b712fa06feba95494a54cecdb7bf"


def test_similar_signatures_equal_exhaustive_search():
    shape = 300, SIGNATURE_SIDE, SIGNATURE_SIDE
    signatures = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), shape)
    odd = (-1) ** np.arange(SIGNATURE_SIDE)
    flips = [signatures * np.outer(odd**y, odd**x) for y in (0, 1) for x in (0, 1)]
    orientations = np.array(flips + [flip.mT for flip in flips])
    scores = np.tril(np.einsum("oiyx,jyx->oij", orientations, signatures).max(0), -1)
    expected = (-scores).argsort(1, kind="stable")[:, :3]
    expected[np.take_along_axis(scores, expected, 1) < 0.21 * SIGNATURE_SIDE**2] = -1
    assert 0.2 < np.mean(expected < 0) < 0.8
    np.testing.assert_array_equal(find_similar_signatures(signatures, 0.21, 3), expected)


@pytest.fixture
def copied_descriptors():
    """Images 0 to 49 are distinct, 50 to 74 copy the first half, and 75 to 99 mirror the rest."""
    originals = np.concatenate([detect_keypoints(generate_thumbnail(s))[1][:40] for s in range(50)])
    descriptors = np.vstack([originals, originals[:1000], np.roll(originals[1000:], 32, 1)])
    return descriptors, np.arange(100).repeat(40)


def test_descriptors_match_their_copies_in_earlier_images(copied_descriptors):
    descriptors, image_ids = copied_descriptors
    matches = neighbors.match_descriptors(descriptors, image_ids, CPU)
    assert (image_ids[matches[1]] < image_ids[matches[0]]).all()
    expected = {(2000 + index, index, int(index >= 1000)) for index in range(2000)}
    assert expected <= set(map(tuple, matches.T.tolist()))


def test_matches_are_independent_of_blocks_and_device(copied_descriptors, monkeypatch, device):
    expected = neighbors.match_descriptors(*copied_descriptors, CPU)
    monkeypatch.setattr(neighbors, "CPU_BLOCK_ELEMENTS", 2**10)
    actual = neighbors.match_descriptors(*copied_descriptors, torch.device(device))
    np.testing.assert_array_equal(actual, expected)


def test_matching_mixes_no_devices(copied_descriptors):
    expected = neighbors.match_descriptors(*copied_descriptors, CPU)
    with FakeCudaMode():
        actual = neighbors.match_descriptors(*copied_descriptors, torch.device("cuda", 0))
    np.testing.assert_array_equal(actual, expected)


def test_links_are_independent_of_thread_count():
    images = [generate_thumbnail(seed)[m:, m:] for seed in range(10) for m in (0, 6, 12)]
    fingerprints = list(map(compute_fingerprint, images))
    thread_count, links = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            links.append(find_duplicate_pairs(fingerprints))
    finally:
        torch.set_num_threads(thread_count)
    assert len(links[0]) == 20
    np.testing.assert_array_equal(*links)
