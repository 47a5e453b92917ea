"""Near-duplicate detection links edited copies, and nothing else."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from helpers import generate_grain
from scipy.cluster.hierarchy import DisjointSet

from subcat_torch.data.duplicates.fingerprints import FINGERPRINT_SIDE, compute_fingerprint
from subcat_torch.data.duplicates.perceptual_hash import compute_hash, match_hashes
from subcat_torch.data.duplicates.search import find_duplicate_pairs
from subcat_torch.data.synthetic import write_textures


def generate_noise(seed, shape=(96, 96)):
    return np.random.default_rng(seed).normal(size=shape)


def generate_texture(seed, shape=(96, 96), contrast=35):
    smooth = cv2.GaussianBlur(generate_noise(seed, shape), (0, 0), 1.5)
    return 128 + contrast * smooth / smooth.std()


def generate_pattern(kind, angle=0.4, period=11.0, phase=0.0, side=64):
    y, x = np.mgrid[:side, :side] * 2 * np.pi / period
    u = np.sin(x * np.cos(angle) + y * np.sin(angle) + phase)
    v = np.sin(y * np.cos(angle) - x * np.sin(angle) + phase)
    return 128 + 60 * {"grating": u, "checkers": np.sign(u * v), "dots": np.sign(u + v - 1)}[kind]


def compress_jpeg(image, quality=50):
    pixels = image.clip(0, 255).astype(np.uint8)
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 0)


def find_pairs(images):
    actual = find_duplicate_pairs(
        [compute_fingerprint(image.astype(np.float32)) for image in images]
    )
    assert actual.dtype == np.int64 and actual.shape[1:] == (2,)
    return actual.tolist()


def list_groups(names, links):
    components = DisjointSet(names)
    for i, j in links:
        components.merge(names[i], names[j])
    return sorted(sorted(group) for group in components.subsets())


EDITS = {
    "jpeg": compress_jpeg,
    "smaller": lambda x: cv2.resize(x, (48, 48), interpolation=cv2.INTER_AREA),
    "stretched": lambda x: cv2.resize(x, (128, 80)),
    "twelve bits": lambda x: 16 * x + 1000,
    "tiny values": lambda x: 1e-9 * x,
    "gamma": lambda x: x.clip(0) ** 0.6,
    "noise": lambda x: x + 5 * generate_noise(99),
    "blur": lambda x: cv2.GaussianBlur(x, (0, 0), 1),
    "crop": lambda x: x[20:92, 4:76],
    "mirrored crop": lambda x: x[:80, :15:-1],
    "rotated crop": lambda x: np.rot90(x[10:, :80]),
    "rotated": lambda x: cv2.warpAffine(x, cv2.getRotationMatrix2D((48, 48), 4, 1), (96, 96)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_search_links_edited_copy_only_to_original(edit):
    images = [generate_texture(seed) for seed in range(6)]
    assert find_pairs([*images, EDITS[edit](images[2])]) == [[2, 6]]


def test_search_does_not_treat_streaks_as_periodic():
    images = [generate_grain(kind, seed) for kind in (0, 1) for seed in range(5)]
    assert find_pairs(images + [compress_jpeg(x, 85) for x in images]) == [
        [n, n + 10] for n in range(10)
    ]


@pytest.mark.parametrize("orientation", range(8))
@pytest.mark.parametrize("kind", ["grating", "checkers"])
def test_search_links_flipped_and_rotated_periodic_pattern(kind, orientation):
    image = (generate_pattern(kind) + 8 * generate_noise(0, (64, 64)))[:48]
    assert find_pairs([image, np.rot90(image.T if orientation > 3 else image, orientation)]) == [
        [0, 1]
    ]


@pytest.mark.parametrize(("shift", "expected"), [((24, 24), [[0, 1]]), ((0, 48), [])])
def test_search_links_crops_with_majority_overlap(shift, expected):
    scene = generate_texture(0, (144, 144))
    assert find_pairs([scene[:96, :96], scene[shift[0] :, shift[1] :][:96, :96]]) == expected


@pytest.mark.parametrize("side", [32, 48, 96])
def test_search_separates_synthetic_textures_and_links_copies(tmp_path, side):
    write_textures(tmp_path, 9, side)
    images = [cv2.imread(path, cv2.IMREAD_GRAYSCALE) for path in sorted(tmp_path.rglob("*.png"))]
    copies = [image[2:, 3:] for image in images[::9]]
    assert find_pairs(images + copies) == [[9 * index, 54 + index] for index in range(6)]


@pytest.mark.parametrize("kind", ["grating", "checkers", "dots"])
@pytest.mark.parametrize("deviation", [2, 20])
@pytest.mark.parametrize("step", [0, 0.7])
def test_search_separates_pattern_with_different_noise(kind, deviation, step):
    images = [
        generate_pattern(kind, phase=step * i) + deviation * generate_noise(i, (64, 64))
        for i in range(8)
    ]
    assert find_pairs(images) == []


def test_search_separates_noiseless_gratings():
    parameters = np.random.default_rng(0).uniform((0, 7, 0), (0.3, 9, 6), (40, 3))
    assert find_pairs([generate_pattern("grating", *item).round() for item in parameters]) == []


@pytest.mark.parametrize("overlay", ["vignette", "border", "scale bar", "watermark"])
def test_search_separates_low_contrast_textures_with_same_overlay(overlay):
    drawing = np.zeros((96, 96), np.uint8)
    if overlay == "vignette":
        drawing = cv2.blur(cv2.circle(drawing, (48, 48), 60, 255, 24), (9, 9))
    elif overlay == "border":
        cv2.rectangle(drawing, (0, 0), (95, 95), 255, 20)
    else:
        text, row = ("|-| 5 um", 90) if overlay == "scale bar" else ("STOCK", 56)
        cv2.putText(drawing, text, (2, row), cv2.FONT_HERSHEY_SIMPLEX, 0.8, 255, 2)
    assert (
        find_pairs([generate_texture(i, contrast=6) * (1 - drawing / 255) for i in range(10)]) == []
    )


def test_search_uses_one_link_per_copy():
    image = generate_texture(0).astype(np.float32)
    fingerprints = [
        compute_fingerprint(item) for item in (image, image[10:, 10:], generate_texture(1))
    ]
    links = find_duplicate_pairs(
        [fingerprints[0]] * 200 + [fingerprints[1]] * 100 + [fingerprints[2]]
    )
    assert len(links) == 299
    assert list_groups(range(301), links) == [list(range(300)), [300]]


def test_search_is_independent_of_order():
    images = [
        generate_texture(seed)[margin:, margin:] for seed in range(4) for margin in (0, 6, 12)
    ]
    for seed in range(3):
        order = np.random.default_rng(seed).permutation(12).tolist()
        actual = list_groups(order, find_pairs([images[index] for index in order]))
        assert actual == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]


@pytest.mark.filterwarnings("error")
def test_search_accepts_empty_blank_and_tiny_inputs():
    assert find_pairs([]) == find_pairs([generate_texture(0)]) == []
    assert find_pairs([np.full((40, 50), level) for level in (0, 0.1, 0.1, 255)]) == []
    shapes = [(1, 1), (1, 8), (8, 1), (2, 2), (3, 5), (4, 4), (8, 64)]
    assert find_pairs([generate_noise(seed, shape) for seed, shape in enumerate(shapes)]) == []


def test_fingerprint_is_small_and_thread_independent():
    image = generate_texture(0, (FINGERPRINT_SIDE, 8 * FINGERPRINT_SIDE)).astype(np.float32)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(compute_fingerprint, [image] * 4)
    assert sum(array.nbytes for array in first.values()) < 20 * 1024
    assert all(array.flags.c_contiguous for array in first.values())
    for other in others:
        np.testing.assert_equal(other, first)


REENCODINGS = {
    "jpeg": compress_jpeg,
    "half size": lambda x: compress_jpeg(cv2.resize(x, (48, 48), interpolation=cv2.INTER_AREA), 75),
    "stretched": lambda x: compress_jpeg(cv2.resize(x, (224, 160)), 85),
    "rotated": lambda x: compress_jpeg(np.rot90(x), 85),
    "mirrored": lambda x: compress_jpeg(x[:, ::-1], 85),
}


def find_copies(training_images, images):
    hashes = np.stack([compute_hash(compute_fingerprint(image)) for image in training_images])
    assert hashes.nbytes == 128 * len(training_images)
    return match_hashes(hashes, map(compute_fingerprint, images)).tolist()


@pytest.mark.parametrize("edit", REENCODINGS)
def test_hashes_match_only_copies(edit):
    images = [generate_texture(seed) for seed in range(20)]
    assert find_copies(images[:10], map(REENCODINGS[edit], images)) == [True] * 10 + [False] * 10


@pytest.mark.parametrize("kind", ["grating", "checkers", "dots"])
@pytest.mark.parametrize("deviation", [2, 5, 8, 12, 20])
def test_hashes_distinguish_instances_of_one_pattern(kind, deviation):
    images = [
        generate_pattern(kind) + deviation * generate_noise(seed, (64, 64)) for seed in range(16)
    ]
    assert find_copies(images[:8], images) == [True] * 8 + [False] * 8


@pytest.mark.filterwarnings("error")
def test_hashes_ignore_blank_images_and_common_borders():
    images = [np.pad(generate_texture(seed, (76, 76), contrast=6), 10) for seed in range(10)]
    blank = np.zeros((96, 96))
    assert not any(find_copies([blank, *images[:5]], [blank + 9, *images[5:]]))
