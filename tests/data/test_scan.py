"""A scan reads, hashes and decodes each image once, and retention does not change any result."""

import pickle
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from helpers import generate_grain, save_image
from image_files import RGB, encode_png, encode_with_pillow
from imagecodecs import cms_profile
from PIL import Image

from subcat_torch.cache import digests
from subcat_torch.data import image as image_module
from subcat_torch.data.errors import ImageDecodeError, UnreadableImagesError, ValueRangeError
from subcat_torch.data.scan import scan_images
from subcat_torch.data.sketches import read_fingerprints, read_thumbnail, read_thumbnails

IMAGE_COUNT = 6
IMAGE_BYTES = 48 * 48
LARGE_BUDGET = 2**30


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """Gray images whose file status is conclusive immediately."""
    monkeypatch.setattr(digests, "MIN_FILE_AGE_SECONDS", 0)
    return [save_image(tmp_path / f"{i}.png", generate_grain(0, i)) for i in range(IMAGE_COUNT)]


@pytest.fixture
def pop_counts(monkeypatch):
    """A function that returns the numbers of reads, hashes and decodes since its last call."""
    calls, names = [], ("read_bytes", "compute_digest", "decode_image")

    def count_calls(name, function):
        return lambda *arguments: calls.append(name) or function(*arguments)

    for name in names:
        monkeypatch.setattr(image_module, name, count_calls(name, getattr(image_module, name)))

    def pop_counts():
        counts = Counter(calls)
        calls.clear()
        return tuple(counts[name] for name in names)

    return pop_counts


def read_all(scan, detail_side=None, **changes):
    return [replace(record, **changes).read_views(detail_side) for record in scan.records.values()]


def test_scan_reads_hashes_and_decodes_once(paths, pop_counts):
    scan = scan_images(paths, pixel_budget=LARGE_BUDGET)
    assert pop_counts() == (IMAGE_COUNT,) * 3
    read_all(scan)
    read_all(scan, 16, quarter_turns=1)
    thumbnails = list(read_thumbnails(scan.records.values()))
    assert len(list(read_fingerprints(scan.records.values()))) == IMAGE_COUNT
    assert pop_counts() == (0, 0, 0)
    np.testing.assert_array_equal(thumbnails[2][..., 0], generate_grain(0, 2))


def test_second_scan_reads_nothing_and_first_read_retains(paths, pop_counts):
    first = scan_images(paths)
    pop_counts()
    second = scan_images(paths, pixel_budget=LARGE_BUDGET)
    assert pop_counts() == (0, 0, 0)
    assert second.records == first.records
    np.testing.assert_equal(second.metadata, first.metadata)
    read_all(second)
    read_all(second, quarter_turns=3)
    assert pop_counts() == (IMAGE_COUNT, 0, IMAGE_COUNT)


def test_scan_decodes_equal_content_once(paths, pop_counts):
    copy = shutil.copy(paths[0], paths[0].with_name("copy.png"))
    scan = scan_images([paths[0], paths[1], copy, paths[0]])
    assert pop_counts() == (3, 3, 2)
    assert scan.group_duplicates(list(scan.records.values())).tolist() == [0, 1, 0, 0]
    scan_images([shutil.copy(paths[1], paths[1].with_name("renamed.png"))])
    assert pop_counts() == (1, 1, 0)


def test_images_past_budget_are_decoded_again_but_not_hashed(paths, pop_counts):
    scan = scan_images(paths, pixel_budget=2 * IMAGE_BYTES + 1)
    pop_counts()
    read_all(scan)
    assert pop_counts() == (IMAGE_COUNT - 2, 0, IMAGE_COUNT - 2)
    assert scan.pixel_cache.byte_count == 2 * IMAGE_BYTES


def test_release_pixels_frees_memory_permanently(paths, pop_counts):
    scan = scan_images(paths, pixel_budget=LARGE_BUDGET)
    expected = read_all(scan)
    scan.release_pixels()
    pop_counts()
    np.testing.assert_equal(read_all(scan), expected)
    assert pop_counts() == (IMAGE_COUNT, 0, IMAGE_COUNT)
    assert scan.pixel_cache.byte_count == 0


def test_recently_modified_file_is_verified_by_hash(paths, pop_counts, monkeypatch):
    monkeypatch.setattr(digests, "MIN_FILE_AGE_SECONDS", 3600)
    scan = scan_images(paths)
    assert pop_counts() == (IMAGE_COUNT,) * 3
    read_all(scan)
    assert pop_counts() == (IMAGE_COUNT,) * 3


@pytest.mark.parametrize("min_age", [0, 3600])
def test_changed_file_is_rejected_and_rescanned(paths, monkeypatch, min_age):
    monkeypatch.setattr(digests, "MIN_FILE_AGE_SECONDS", min_age)
    record = scan_images(paths).records[0]
    save_image(paths[0], RGB)
    with pytest.raises(ImageDecodeError, match="changed while the run") as caught:
        record.read_pixels()
    assert caught.value.path == paths[0]
    assert scan_images(paths).records[0].read_pixels().shape == RGB.shape


def test_changed_array_is_rejected_unless_retained():
    array = RGB.copy()
    retained, unretained = (scan_images([array], pixel_budget=b) for b in (LARGE_BUDGET, 0))
    array[0, 0] += 1
    np.testing.assert_array_equal(retained.records[0].read_pixels(), RGB)
    with pytest.raises(ImageDecodeError, match=r"images\[0\] changed"):
        unretained.records[0].read_pixels()


LARGE = np.random.default_rng(0).integers(0, 256, (150, 200, 3), np.uint8)
RETAINED_FILES = {
    "rgb": lambda: encode_png(LARGE),
    "gray": lambda: encode_png(LARGE[..., 0]),
    "small": lambda: encode_png(LARGE[:40, :50]),
    "strip": lambda: encode_png(LARGE.reshape(1, -1, 3)),
    "profile": lambda: encode_with_pillow(LARGE, "PNG", icc_profile=cms_profile("displayp3")),
    "12-bit copy": lambda: encode_png(LARGE * np.uint16(16)),
    "12-bit": lambda: encode_png(LARGE * np.uint16(15) + LARGE[::-1] // 16),
}


@pytest.mark.parametrize("decoding_version", [1, 2])
@pytest.mark.parametrize("name", RETAINED_FILES)
def test_retention_does_not_change_views(name, decoding_version, pop_counts):
    options = {"max_pixels": 5000, "detail_side": 32, "decoding_version": decoding_version}
    images = [RETAINED_FILES[name]()]
    retained = scan_images(images, pixel_budget=LARGE_BUDGET, **options)
    unretained = scan_images(images, **options)
    read_all(retained)
    for detail_side, changes, is_retained in [
        (None, {}, True),
        (32, {"quarter_turns": 1, "range": (0, 4095)}, True),
        (32, {"range": (0, 8000)}, True),
        (24, {}, False),
        (32, {"max_pixels": None}, False),
    ]:
        pop_counts()
        (actual,) = read_all(retained, detail_side, **changes)
        assert pop_counts() == (0, 0, 0) or not is_retained
        (expected,) = read_all(unretained, detail_side, **changes)
        np.testing.assert_array_equal(actual.image, expected.image, strict=True)
        np.testing.assert_array_equal(actual.detail, expected.detail, strict=True)


def test_large_image_is_retained_downscaled():
    scan = scan_images([LARGE], pixel_budget=20_000, max_pixels=5000, detail_side=32)
    assert scan.pixel_cache.byte_count == 3 * (61 * 82 + 32 * 32)


def test_views_do_not_alias_retained_pixels():
    record = scan_images([RGB], pixel_budget=LARGE_BUDGET).records[0]
    record.read_pixels()[:] = 0
    np.testing.assert_array_equal(record.read_pixels(), RGB)


@pytest.mark.parametrize("quarter_turns", range(5))
def test_rotated_record_has_rotated_pixels_and_own_key(quarter_turns):
    record = scan_images([RGB], pixel_budget=LARGE_BUDGET).records[0]
    upright_key = record.key
    rotated = replace(record, quarter_turns=quarter_turns)
    np.testing.assert_array_equal(rotated.read_pixels(), np.rot90(RGB, quarter_turns))
    assert (rotated.key == upright_key) == (quarter_turns == 0)


def test_scan_is_pickled_without_pixels():
    scan = scan_images([LARGE], pixel_budget=LARGE_BUDGET)
    content = pickle.dumps(scan)
    assert len(content) < 2000
    assert pickle.loads(content).records == scan.records


def test_scan_groups_one_image_across_input_types(paths):
    array = generate_grain(0, 0)
    images = [paths[0], paths[0].read_bytes(), array, Image.fromarray(array), array / 255, paths[1]]
    scan = scan_images(images)
    records = list(scan.records.values())
    assert scan.group_duplicates(records).tolist() == [0, 0, 0, 0, 0, 1]
    for record in scan.prepare_records(records[:5], None, scan.learn_ranges(records), None):
        np.testing.assert_array_equal(record.read_pixels()[..., 0], array, strict=True)
        np.testing.assert_array_equal(read_thumbnail(record)[..., 0], array)


def test_scan_lists_or_skips_all_unusable_images(paths):
    paths[1].write_bytes(b"not an image")
    paths[2].write_bytes(b"not an image")
    paths[3].unlink()
    images = [*paths, generate_grain(0, 9) * np.uint16(257)]
    with pytest.raises(UnreadableImagesError, match="4 images cannot be used") as caught:
        scan_images(images, (0, 255))
    assert [error.path for error in caught.value.errors] == [*paths[1:4], None]
    assert isinstance(caught.value.errors[3], ValueRangeError)
    assert "images[6] has values from" in str(pickle.loads(pickle.dumps(caught.value)))
    scan = scan_images(images, (0, 255), skip_unreadable=True)
    assert list(scan.records) == [0, 4, 5]
    assert list(map(str, scan.errors)) == list(map(str, caught.value.errors))


def test_deleted_summaries_are_recomputed(paths, cache, pop_counts):
    record = scan_images(paths).records[0]
    expected = read_thumbnail(record)
    shutil.rmtree(cache / "sketches")
    pop_counts()
    for _ in range(2):
        np.testing.assert_array_equal(read_thumbnail(record), expected)
    assert pop_counts() == (1, 0, 1)
    assert len(scan_images(paths).records) == IMAGE_COUNT


def test_concurrent_scans_divide_files(paths, pop_counts):
    barrier = threading.Barrier(3)

    def scan_after_barrier(_):
        barrier.wait()
        return scan_images(paths).records

    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(scan_after_barrier, range(3))
    assert others == [first] * 2
    assert pop_counts() == (IMAGE_COUNT,) * 3


def test_scan_accepts_no_images():
    assert scan_images([]).records == {}
