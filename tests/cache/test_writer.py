"""ShardWriter and compute_missing_entries."""

import errno
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from filelock import FileLock
from jobs import TIMEOUT_SECONDS, start_script, wait_until
from numpy.testing import assert_array_equal

from subcat_torch.cache import store
from subcat_torch.cache.locks import Backoff
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.cache.writer import (
    MAX_BUFFERED_SHARDS,
    MAX_LOCK_COUNT,
    MIN_CHUNK_KEYS,
    ShardWriter,
    compute_missing_entries,
)
from subcat_torch.utils.files import DiskFullError

KEYS = list(map(str, range(300)))
MATRIX = np.arange(300, dtype=np.float16)[:, None].repeat(500, 1)

LOCK_HOLDER_SCRIPT = """
import time
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.cache.writer import compute_missing_entries
def compute(keys, missing, writer):
    print("locked", flush=True)
    time.sleep(120)
compute_missing_entries([CacheNamespace("features", "a")], map(str, range(300)), compute)
"""


def open_namespace(name="a"):
    return CacheNamespace("features", name)


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def assert_complete(name="a"):
    assert_array_equal(open_namespace(name).read_rows(KEYS)[0], MATRIX)


def fill_namespaces(names="a", keys=KEYS, before_compute=lambda names: None):
    """Return how often each (namespace name, key) was computed."""
    namespace_names, counts = {open_namespace(name): name for name in names}, Counter()

    def compute(keys, missing, writer):
        assert keys == sorted(set().union(*missing.values()), key=int)
        before_compute([namespace_names[namespace] for namespace in missing])
        for namespace, missing_keys in missing.items():
            writer.write_rows(namespace, list(missing_keys), MATRIX[list(map(int, missing_keys))])
            counts.update((namespace_names[namespace], key) for key in missing_keys)

    compute_missing_entries(namespace_names, keys, compute)
    return counts


def test_writer_copies_input_from_several_threads():
    def write_row(index):
        row = MATRIX[index].copy()
        writer.write(namespace, {KEYS[index]: {"vector": row}})
        row[:] = -1

    namespace = open_namespace()
    with ShardWriter() as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(write_row, range(len(KEYS))))
        assert namespace.list_keys() == []
    assert_complete()
    assert len(list_files(namespace.directory)) == 1
    with pytest.raises(RuntimeError, match="with"):
        write_row(0)


def test_writer_flushes_by_size():
    with ShardWriter(shard_bytes=100_000) as writer:
        writer.write_rows(open_namespace(), KEYS, MATRIX)
        wait_until(lambda: len(open_namespace().list_keys()) > 200)
    assert_complete()


def test_writer_flushes_by_age_and_merges_on_exit():
    namespace = open_namespace()
    with ShardWriter(flush_seconds=0.01) as writer:
        for stop in (100, 200, 300):
            writer.write_rows(namespace, KEYS[stop - 100 : stop], MATRIX[stop - 100 : stop])
            wait_until(lambda stop=stop: len(namespace.list_keys()) == stop)
    assert len(list_files(namespace.directory)) == 1
    assert_complete()


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, ValueError])
def test_writer_flushes_after_exception(error_type):
    with pytest.raises(error_type), ShardWriter() as writer:
        writer.write_rows(open_namespace(), KEYS, MATRIX)
        raise error_type
    assert_complete()


@pytest.mark.parametrize("namespace_count", [1, 60])
def test_writer_blocks_producer_while_disk_is_slow(monkeypatch, namespace_count):
    can_write, write_shard, accepted_keys = threading.Event(), store.write_shard, []
    namespaces = [open_namespace(str(index)) for index in range(namespace_count)]

    def write_slowly(path, blocks):
        assert can_write.wait(TIMEOUT_SECONDS)
        write_shard(path, blocks)

    def write_rows():
        for index, key in enumerate(KEYS[:100]):
            writer.write_rows(namespaces[index % namespace_count], [key], MATRIX[:1])
            accepted_keys.append(key)

    monkeypatch.setattr(store, "write_shard", write_slowly)
    with ShardWriter(shard_bytes=10 * MATRIX[0].nbytes) as writer, ThreadPoolExecutor() as pool:
        wait([future := pool.submit(write_rows)], timeout=0.3)
        accepted_count = len(accepted_keys)
        can_write.set()
        future.result()
    assert accepted_count <= 10 * MAX_BUFFERED_SHARDS
    assert sum(len(namespace.list_keys()) for namespace in namespaces) == 100


@pytest.mark.parametrize("shard_bytes", [2_000, 10**6])
def test_writer_raises_background_error(monkeypatch, shard_bytes):
    def raise_disk_full(path, blocks):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "write_shard", raise_disk_full)
    with pytest.raises(DiskFullError) as caught, ShardWriter(shard_bytes) as writer:
        writer.write_rows(open_namespace(), KEYS, MATRIX)
    assert str(open_namespace().directory) in str(caught.value)


def test_compute_missing_entries_writes_one_shard_per_namespace(cache):
    names = "abcdefghijklmn"
    assert fill_namespaces(names) == Counter((name, key) for name in names for key in KEYS)
    assert len(list_files(cache / "features")) == len(names)
    assert len(list_files(cache)) == len(names) + 1
    assert not fill_namespaces(names)
    assert_complete("n")


def test_compute_missing_entries_skips_present_entries():
    open_namespace().write_rows(KEYS[1:], MATRIX[1:])
    assert fill_namespaces("ab") == Counter([("a", "0"), *(("b", key) for key in KEYS)])


def test_compute_missing_entries_does_not_retry_omitted_keys():
    computed_keys = []
    compute_missing_entries([open_namespace()], KEYS, lambda keys, *_: computed_keys.extend(keys))
    assert computed_keys == KEYS


def test_compute_missing_entries_limits_open_locks(cache):
    names, lock_counts = KEYS[:50], []
    fill_namespaces(names, KEYS, lambda _: lock_counts.append(len(list(cache.rglob("*.lock")))))
    assert max(lock_counts) <= MAX_LOCK_COUNT + len(names)
    assert len(list_files(cache / "features")) == len(names)


def test_jobs_with_equal_keys_divide_work(cache):
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def run_job(_):
        first_call = [barrier.wait]
        counts = fill_namespaces(before_compute=lambda _: first_call and first_call.pop()())
        assert_complete()
        return counts

    with ThreadPoolExecutor(2) as pool:
        first_counts, second_counts = pool.map(run_job, range(2))
    assert first_counts and second_counts
    assert first_counts + second_counts == Counter(("a", key) for key in KEYS)
    assert not list(cache.rglob("*.lock"))


def test_jobs_with_different_keys_run_concurrently():
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda key: fill_namespaces("a", [key], lambda _: barrier.wait()), "01"))
    assert open_namespace().list_keys() == ["0", "1"]


def test_job_computes_free_namespace_while_shared_one_is_locked():
    is_locked, is_computed = threading.Event(), threading.Event()

    def wait_for_other_job(_):
        is_locked.set()
        assert is_computed.wait(TIMEOUT_SECONDS)

    with ThreadPoolExecutor(1) as pool:
        other_job = pool.submit(fill_namespaces, "a", ["0"], wait_for_other_job)
        assert is_locked.wait(TIMEOUT_SECONDS)
        assert fill_namespaces("ab", ["0"], lambda _: is_computed.set()) == {("b", "0"): 1}
        assert open_namespace().list_keys() == ["0"]
        other_job.result()


def test_waiting_job_takes_over_from_killed_job(cache, monkeypatch):
    counts_at_wait = []
    with start_script(LOCK_HOLDER_SCRIPT, stdout=subprocess.PIPE) as holder:

        def kill_holder(_):
            counts_at_wait.append(len(open_namespace().list_keys()))
            holder.kill()
            holder.wait()

        try:
            assert holder.stdout.readline()
            monkeypatch.setattr(Backoff, "sleep", kill_holder)
            fill_namespaces()
        finally:
            holder.kill()
    assert counts_at_wait == [len(KEYS) - MIN_CHUNK_KEYS]
    assert_complete()
    assert not list(cache.rglob("*.lock"))


def test_failed_job_stores_results_and_releases_locks(monkeypatch):
    divisors = iter([1, 0])
    with pytest.raises(ZeroDivisionError) as caught:
        fill_namespaces(before_compute=lambda _: 1 / next(divisors))
    monkeypatch.setattr(Backoff, "sleep", None)
    assert len(fill_namespaces()) == len(KEYS) - MIN_CHUNK_KEYS
    assert caught.traceback  # which still references the objects of the failed call


def test_compute_missing_entries_works_without_file_locks(monkeypatch):
    def raise_no_locks(*arguments, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(FileLock, "acquire", raise_no_locks)
    fill_namespaces()
    assert_complete()
