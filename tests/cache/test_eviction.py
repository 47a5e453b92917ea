"""The size limit, and `subcat cache`."""

import os
import subprocess

import numpy as np
import pytest
from jobs import start_script
from safetensors.numpy import save

from subcat_torch import InputError
from subcat_torch.cache import eviction
from subcat_torch.cache.eviction import get_size_limit, list_shard_files
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.utils.manifests import write_manifest

ENTRIES = {"key": {"value": np.ones(9_640, np.uint8)}}  # about 10 kB as a shard
# A single-entry file of release 0.4.0, of 10 kB.
LEGACY_CONTENT = save(ENTRIES["key"], {"crc32": "00000000"}).ljust(10_000)
DIGEST = "0123456789abcdef" * 2
LEGACY_NAMES = [
    *(f"{part}/{DIGEST}.safetensors" for part in ("copies", "codebooks", "attributes")),
    *(f"{part}/{DIGEST}/{DIGEST * 2}.safetensors" for part in ("features", "sketches", "fits")),
    f"search/stamps/{DIGEST * 2}.safetensors",
    f"search/{DIGEST}/vectors/{DIGEST * 2}.safetensors",
    f"search/{DIGEST}/model.safetensors",
]
MODEL_NAME = "attributes/dtd-0123456789ab.safetensors"
USER_NAMES = [
    "notes.txt",
    ".subcat/user.lock",
    "features/user.safetensors",
    f"features/user/{DIGEST * 2}.safetensors",
    f"features/{DIGEST}/user.safetensors",
    f"features/{DIGEST}/.user.partial",
    "codebooks/user.safetensors",
    "attributes/dtd-user.safetensors",
    "search/notes/model.safetensors",
    "datasets/dtd/images/1.jpg",
    "datasets/user-0123456789ab/1.png",
    "datasets/FMD.zip",
]

DATASET_USER_SCRIPT = """
import sys
from subcat_torch.data.dataset_cache import get_cached_dataset
get_cached_dataset("some", "some", lambda directory: (directory / "1.png").write_text("1"))
print("running", flush=True)
sys.stdin.read()
"""


def write_legacy_files(cache, *names):
    paths = [cache / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(LEGACY_CONTENT)
        os.utime(path, (1, 1))
    return paths


def open_namespaces(indices):
    return [CacheNamespace("features", str(index)) for index in indices]


def write_shards(indices):
    """Write one shard per index, as a single job."""
    for namespace in open_namespaces(indices):
        namespace.write(ENTRIES)


def measure_size():
    return sum(file.size for file in list_shard_files())


@pytest.fixture
def scans(monkeypatch):
    calls = []
    monkeypatch.setattr(eviction, "list_shard_files", lambda: calls.append(1) or list_shard_files())
    return calls


def test_write_evicts_lru_shards(monkeypatch):
    write_shards(range(10))
    monkeypatch.setenv("SUBCAT_CACHE_LIMIT", "105kB")
    assert CacheNamespace("features", "0").find(["key"])
    assert CacheNamespace("features", "2").read(["key"])
    write_shards([10])
    namespaces = open_namespaces(range(11))
    assert [i for i, namespace in enumerate(namespaces) if not namespace.list_keys()] == [1, 3, 4]
    assert not namespaces[1].directory.exists()


def test_successive_jobs_stay_within_limit_and_rarely_scan(monkeypatch, scans):
    monkeypatch.setenv("SUBCAT_CACHE_LIMIT", "500kB")
    for job_index in range(30):
        write_shards(range(5 * job_index, 5 * job_index + 5))
        assert measure_size() <= 500_000
        assert len(scans) == 1 or job_index >= 9
    assert measure_size() > 350_000
    assert len(scans) < 15


def test_job_above_limit_retains_its_shards_until_later_job(monkeypatch, scans, caplog):
    monkeypatch.setattr(eviction.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(eviction.logger, "propagate", False)
    monkeypatch.setenv("SUBCAT_CACHE_LIMIT", "500kB")
    write_shards(range(100))
    assert len(list(list_shard_files())) == 100
    assert len(scans) < 12
    assert caplog.text.count("raise SUBCAT_CACHE_LIMIT") == 1
    write_shards([100])
    assert measure_size() <= 400_000


def test_damaged_size_estimate_causes_scan(cache, monkeypatch):
    write_shards(range(20))
    monkeypatch.setenv("SUBCAT_CACHE_LIMIT", "100kB")
    (cache / ".subcat" / "size.json").write_bytes(bytes(9))
    write_shards([20])
    assert measure_size() <= 100_000


def test_writes_without_limit_count_toward_later_limit(monkeypatch):
    write_shards([0])
    monkeypatch.setenv("SUBCAT_CACHE_LIMIT", "none")
    write_shards(range(1, 20))
    monkeypatch.setenv("SUBCAT_CACHE_LIMIT", "100kB")
    write_shards([20])
    assert measure_size() <= 100_000


def test_trim_and_clear_delete_only_package_files(cache, subcat, monkeypatch):
    user_paths = write_legacy_files(cache, *USER_NAMES)
    permanent_paths = write_legacy_files(cache, MODEL_NAME, "datasets/demo-1/a/1.png")
    for path in (cache / MODEL_NAME, cache / "datasets/demo-1"):
        write_manifest(path, path)
    evictable_paths = write_legacy_files(cache, *LEGACY_NAMES, f"fits/{DIGEST}/.{DIGEST}.partial")

    output = subcat("cache").out
    assert str(cache) in output and "Used: 90.0 kB of 20.0 GB" in output
    assert ["search", "3", "30.0", "kB"] in [line.split()[:4] for line in output.splitlines()]

    monkeypatch.setenv("SUBCAT_CACHE_LIMIT", "1kB")
    assert "Used: 0 B" in subcat("cache", "trim").out
    assert not any(path.exists() for path in evictable_paths)
    assert "subcat cache clear datasets model" in subcat("cache", "clear").out
    assert all(path.exists() for path in permanent_paths)

    assert "Freed 20.0 kB" in subcat("cache", "clear", "all").out
    assert not any(path.exists() for path in permanent_paths)
    assert all(path.exists() for path in user_paths)


def test_clear_deletes_only_named_parts(cache, subcat):
    namespaces = [CacheNamespace(part) for part in ("features", "digests", "copies")]
    for namespace in namespaces:
        namespace.write(ENTRIES)
    (legacy_path,) = write_legacy_files(cache, f"features/{DIGEST}/{DIGEST * 2}.safetensors")
    subcat("cache", "clear", "features", "digests")
    assert [namespace.list_keys() for namespace in namespaces] == [[], [], ["key"]]
    assert not legacy_path.parent.exists()


def test_clear_skips_dataset_of_running_job(cache, subcat):
    image_path = cache / "datasets" / "some" / "1.png"
    with start_script(DATASET_USER_SCRIPT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert job.stdout.readline()
        assert "in use by running jobs" in subcat("cache", "clear", "datasets").out
        assert image_path.exists()
        job.kill()
    assert "in use" not in subcat("cache", "clear", "all").out
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_finished_job_leaves_no_lock_files(cache):
    assert start_script(DATASET_USER_SCRIPT, stdin=subprocess.DEVNULL).wait() == 0
    assert not list(cache.rglob("*.lock"))


def test_command_does_not_create_cache(cache, subcat):
    for action in ("show", "trim", "clear"):
        assert "0 B" in subcat("cache", action).out
    assert not cache.exists()


def test_command_rejects_invalid_parts(subcat):
    assert "no part 'feature'" in subcat("cache", "clear", "feature", status=1).err
    assert "Only clear" in subcat("cache", "trim", "search", status=1).err


def test_size_limit_requires_unit(monkeypatch):
    for text, expected in {"": 20 * 10**9, "1.5 tb": 1.5e12, "2GiB": 2**31, "None": None}.items():
        monkeypatch.setenv("SUBCAT_CACHE_LIMIT", text)
        assert get_size_limit() == expected
    for text in ("20", "1,5GB", "-1GB", "much"):
        monkeypatch.setenv("SUBCAT_CACHE_LIMIT", text)
        with pytest.raises(InputError, match="SUBCAT_CACHE_LIMIT"):
            get_size_limit()
