"""The cache of content digests by file status."""

import os
import time

import pytest

from subcat_torch.cache import digests
from subcat_torch.cache.digests import DigestCache, get_file_signature
from subcat_torch.cache.store import CacheNamespace

SHORT_AGE_SECONDS = 0.03


@pytest.fixture
def paths(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "MIN_FILE_AGE_SECONDS", SHORT_AGE_SECONDS)
    paths = [tmp_path / directory / name for directory in "ab" for name in ("1.png", "é.png")]
    for index, path in enumerate(paths):
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(index))
    wait_for_min_age()
    return paths


def wait_for_min_age():
    time.sleep(2 * SHORT_AGE_SECONDS)


def record_digests(paths):
    """The text of a file serves as its digest."""
    with DigestCache(paths) as digest_cache:
        for path in paths:
            digest_cache.record(path, path.read_text())


def get_digests(paths):
    return list(map(DigestCache(paths).get, paths))


def test_digests_accumulate_across_runs(paths, cache):
    record_digests(paths[::2])
    assert get_digests(paths) == ["0", None, "2", None]
    record_digests(paths[1::2])
    record_digests(paths)
    assert get_digests(paths) == ["0", "1", "2", "3"]
    assert len(list(cache.rglob("*.safetensors"))) == 2


def test_digest_is_invalidated_despite_equal_size_and_mtime(paths):
    record_digests(paths)
    status = paths[0].stat()
    paths[0].write_text("9")
    os.utime(paths[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    paths[1].unlink()
    wait_for_min_age()
    assert get_digests(paths) == [None, None, "2", "3"]


def test_digest_is_not_stored_if_file_changes_during_read(paths, tmp_path):
    (link := tmp_path / "link").symlink_to(paths[0])
    with DigestCache([link]) as digest_cache:
        link.unlink()
        link.symlink_to(paths[1])
        digest_cache.record(link, link.read_text())
    link.unlink()
    link.symlink_to(paths[0])
    assert get_digests([link]) == [None]


def test_digests_are_stored_after_exception(paths):
    with pytest.raises(KeyboardInterrupt), DigestCache(paths) as digest_cache:
        digest_cache.record(paths[0], "0")
        raise KeyboardInterrupt
    assert get_digests(paths[:2]) == ["0", None]


def test_digests_of_deleted_files_are_dropped(paths):
    record_digests(paths[:1])
    paths[0].unlink()
    record_digests(paths[1:2])
    (entry,) = CacheNamespace("digests").read([str(paths[0].parent)]).values()
    assert b"1.png" not in entry["table"].tobytes()


def test_digest_cache_ignores_unwritable_cache(paths, cache):
    cache.write_text("not a directory")
    record_digests(paths)
    assert get_digests(paths) == [None] * 4


@pytest.mark.parametrize("mtime_offset", [0, -3600, 3600])
def test_recently_changed_file_has_no_signature(tmp_path, monkeypatch, mtime_offset):
    monkeypatch.setattr(digests, "MIN_FILE_AGE_SECONDS", 600)
    (path := tmp_path / "file").touch()
    os.utime(path, (time.time() + mtime_offset,) * 2)
    assert get_file_signature(path) is None


def test_only_regular_files_have_signatures(paths):
    assert get_file_signature(paths[0]) is not None
    assert get_file_signature(paths[0].parent) is None
    assert get_file_signature(paths[0].with_name("absent")) is None
