"""CacheNamespace and the shard format."""

import errno
import pickle
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from jobs import flip_bit, list_temp_files, start_script
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

from subcat_torch.cache import store
from subcat_torch.cache.locks import Backoff
from subcat_torch.cache.shards import Shard, decode_json, encode_json
from subcat_torch.cache.store import MAX_SMALL_SHARD_COUNT, CacheNamespace
from subcat_torch.utils.files import DiskFullError

KEYS = [f"key{index}" for index in range(20)]
MATRIX = np.random.default_rng(0).normal(size=(20, 7)).astype(np.float16)
ENTRY = {
    "odd_bytes": np.arange(3, dtype=np.uint8),
    "transposed": np.arange(6.0).reshape(2, 3).T,
    "scalar": np.array(True),
    "empty": np.zeros((0, 2), np.int64),
}

KILLED_WRITER_SCRIPT = """
import os
import numpy as np
from subcat_torch.cache import store
def write_and_exit(path, blocks):
    path.write_bytes(b"partial")
    os.kill(os.getpid(), 9)
store.write_shard = write_and_exit
store.CacheNamespace("features", "killed").write({"key": {"value": np.ones(1)}})
"""

LOCK_HOLDER_SCRIPT = """
import time
from subcat_torch.cache.store import CacheNamespace
def compute(key):
    print("locked", flush=True)
    time.sleep(120)
CacheNamespace("features", "test").get_or_compute(["shared"], compute)
"""


def open_namespace():
    return CacheNamespace("features", "test")


def list_shards():
    return sorted(open_namespace().directory.glob("*"))


def create_entry(value):
    return {"value": np.array(value)}


def test_read_returns_written_arrays():
    entries = {"first": ENTRY, "a/../b": {"json": encode_json({"é": [1, None]})}, "none": {}}
    open_namespace().write(entries)

    actual = open_namespace().read(["absent", *entries])

    assert list(actual) == list(entries)
    assert decode_json(actual["a/../b"]["json"]) == {"é": [1, None]}
    for name, array in actual["first"].items():
        assert_array_equal(array, ENTRY[name], strict=True)
        assert array.flags.writeable and array.flags.aligned
    assert open_namespace().find(["first", "absent"]) == {"first"}
    assert open_namespace().list_keys() == sorted(entries)
    assert CacheNamespace("features", "other").list_keys() == []


def test_read_rows_follows_key_order_across_shards():
    namespace = open_namespace()
    namespace.write_rows(KEYS[:10], MATRIX[:10])
    namespace.write_rows(KEYS[10:], np.asfortranarray(MATRIX[10:]))
    order = [8, 9, 10, 11, 3, 3, 19, 2, 1, 4]

    matrix, is_present = namespace.read_rows(["absent", *(KEYS[index] for index in order)])

    assert is_present.tolist() == [False] + [True] * len(order)
    assert_array_equal(matrix[1:], MATRIX[order], strict=True)
    assert not matrix[0].any()
    assert_array_equal(namespace.read([KEYS[5]])[KEYS[5]]["vector"], MATRIX[5])
    assert namespace.read_rows(["absent"])[0].shape == (1, 0)


def test_row_methods_reject_inconsistent_shapes():
    namespace = open_namespace()
    with pytest.raises(ValueError, match=r"\(2, D\), got \(20, 7\)"):
        namespace.write_rows(KEYS[:2], MATRIX)
    namespace.write_rows(["short"], MATRIX[:1, :2])
    namespace.write_rows(["long"], MATRIX[:1])
    with pytest.raises(ValueError, match="layout"):
        namespace.read_rows(["short", "long"])


def test_namespace_rejects_unknown_part():
    with pytest.raises(ValueError, match="got 'datasets'"):
        CacheNamespace("datasets")


def test_namespace_is_picklable_and_reading_creates_no_files(cache):
    namespace = pickle.loads(pickle.dumps(open_namespace()))
    namespace.write({})
    assert {namespace} == {open_namespace()}
    assert namespace.read(KEYS) == {}
    assert not cache.exists()


def test_shard_is_valid_safetensors_file():
    open_namespace().write_rows(KEYS, MATRIX)
    tensors = load_file(*list_shards())
    assert decode_json(tensors["index"])["keys"] == KEYS
    assert tensors["data"].tobytes() == MATRIX.tobytes()


def test_latest_write_wins_despite_clock_skew(monkeypatch):
    reader = open_namespace()
    for value in range(3 * MAX_SMALL_SHARD_COUNT):
        monkeypatch.setattr(store.time, "time_ns", lambda value=value: 10**18 - value * 10**9)
        open_namespace().write({"key": create_entry(value)})
        assert reader.read(["key"])["key"]["value"] == value


def test_small_writes_are_merged():
    reader = open_namespace()
    for index, key in enumerate(KEYS):
        open_namespace().write_rows([key], MATRIX[index : index + 1])
        assert len(list_shards()) <= MAX_SMALL_SHARD_COUNT
        assert_array_equal(reader.read_rows(KEYS[: index + 1])[0], MATRIX[: index + 1])


def test_concurrent_writes_and_merges_lose_no_entry():
    def write_entries(thread_index):
        for index in range(15):
            open_namespace().write({f"{thread_index}-{index}": create_entry(index)})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_entries, range(4)))

    namespace = open_namespace()
    assert len(namespace.read(namespace.list_keys())) == 60


def test_read_follows_concurrent_merge(monkeypatch):
    namespace, read_into = open_namespace(), Shard.read_into
    namespace.write_rows(KEYS[:10], MATRIX[:10])
    namespace.write_rows(KEYS[10:], MATRIX[10:])

    def merge_and_read(shard, runs):
        monkeypatch.setattr(Shard, "read_into", read_into)
        open_namespace().merge_shards([path.name for path in list_shards()])
        return read_into(shard, runs)

    monkeypatch.setattr(Shard, "read_into", merge_and_read)
    assert_array_equal(namespace.read_rows(KEYS)[0], MATRIX)
    assert len(list_shards()) == 1


def test_read_detects_any_changed_byte_or_truncation():
    open_namespace().write({"key": ENTRY})
    (path,) = list_shards()
    content = path.read_bytes()
    for offset in range(len(content)):
        for damaged_content in flip_bit(content, offset), content[:offset]:
            path.write_bytes(damaged_content)
            assert open_namespace().read(["key"]) == {}, offset


@pytest.mark.parametrize("is_writable", [True, False])
def test_damaged_entry_becomes_absent_and_others_remain(monkeypatch, is_writable):
    def raise_read_only(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    namespace = open_namespace()
    namespace.write_rows(KEYS, MATRIX)
    (path,) = list_shards()
    path.write_bytes(flip_bit(path.read_bytes(), -1))

    with monkeypatch.context() as patch:
        if not is_writable:
            patch.setattr(store, "write_shard", raise_read_only)
        matrix, is_present = namespace.read_rows(KEYS)

    assert is_present.tolist() == [True] * 19 + [False]
    assert_array_equal(matrix[:-1], MATRIX[:-1])
    assert not matrix[-1].any()
    assert (open_namespace() if is_writable else namespace).find(KEYS) == set(KEYS[:-1])
    namespace.write_rows(KEYS[-1:], MATRIX[-1:])
    assert_array_equal(open_namespace().read_rows(KEYS)[0], MATRIX)


def test_namespace_survives_deletion_of_cache(cache):
    namespace = open_namespace()
    namespace.write_rows(KEYS, MATRIX)
    shutil.rmtree(cache)
    assert namespace.find(KEYS) == set()
    namespace.write_rows(KEYS, MATRIX)
    assert namespace.find(KEYS) == set(KEYS)


def test_write_survives_removal_of_new_directory(monkeypatch):
    namespace, mkdir, removals = open_namespace(), Path.mkdir, []

    def create_and_remove(path, *arguments, **options):
        mkdir(path, *arguments, **options)
        if path == namespace.directory and not removals:
            removals.append(path.rmdir())

    monkeypatch.setattr(Path, "mkdir", create_and_remove)
    namespace.write({"key": ENTRY})
    assert removals and namespace.list_keys() == ["key"]


def test_write_removes_temp_files_of_killed_writer(cache):
    assert start_script(KILLED_WRITER_SCRIPT).wait() != 0
    assert list_temp_files(cache)
    assert CacheNamespace("features", "killed").list_keys() == []
    open_namespace().write({"key": ENTRY})
    assert not list_temp_files(cache)


def test_write_names_shard_on_full_disk(cache, monkeypatch):
    def write_until_full(path, blocks):
        path.write_bytes(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "write_shard", write_until_full)
    with pytest.raises(DiskFullError, match=r"No space.*SUBCAT_CACHE") as caught:
        open_namespace().write({"key": ENTRY})
    assert str(caught.value).startswith(f"Cannot write {open_namespace().directory / 'shard-'}")
    assert not list_temp_files(cache)


def test_get_or_compute_computes_each_key_once(cache):
    computed_keys = []

    def compute(key):
        computed_keys.append(key)
        return create_entry(KEYS.index(key))

    def get_values(_):
        entries = open_namespace().get_or_compute(KEYS[:6] * 2, compute)
        return [entry["value"] for entry in entries.values()]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(get_values, range(4))) == [list(range(6))] * 4
    assert sorted(computed_keys) == KEYS[:6]
    assert not list(cache.rglob("*.lock"))


def test_get_or_compute_takes_over_from_killed_job(cache, monkeypatch):
    is_holder_running = {}
    with start_script(LOCK_HOLDER_SCRIPT, stdout=subprocess.PIPE) as holder:

        def compute(key):
            is_holder_running[key] = holder.poll() is None
            return ENTRY

        try:
            assert holder.stdout.readline()
            monkeypatch.setattr(Backoff, "sleep", lambda _: (holder.kill(), holder.wait()))
            open_namespace().get_or_compute(["shared", "other"], compute)
        finally:
            holder.kill()
    assert is_holder_running == {"other": True, "shared": False}
    assert len(list_shards()) == 1
    assert not list(cache.rglob("*.lock"))
