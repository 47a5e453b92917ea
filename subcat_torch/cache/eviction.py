"""Listing, evicting and clearing the files of the cache, whose directory may hold other files.

Writers add to a size estimate before they write, so it errs upward even after a kill. The files
are scanned only when the estimate is missing or exceeds the limit.
"""

import json
import logging
import os
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from subcat_torch.cache.locks import (
    get_lock_path,
    get_state_directory,
    is_in_use,
    remove_stale_locks,
)
from subcat_torch.cache.shards import delete_shard
from subcat_torch.errors import InputError
from subcat_torch.utils.files import (
    get_cache_root,
    hold_lock,
    list_file_names,
    remove_stale_temp_files,
)
from subcat_torch.utils.manifests import (
    delete_owned_files,
    list_owned_files,
    list_paths_with_manifests,
    read_manifest,
)
from subcat_torch.utils.progress import create_progress_bar

logger = logging.getLogger(__name__)

EVICTABLE_PARTS = (
    "features",
    "sketches",
    "copies",
    "codebooks",
    "fits",
    "attributes",
    "search",
    "digests",
)
# Never evicted, since recreating them may need a network, or local files that no longer exist.
# The values are the directory and the glob of the paths that have manifests.
PERMANENT_PARTS = {"datasets": ("datasets", "*"), "model": ("attributes", "dtd-*.safetensors")}

# Both also match the single-entry files of release 0.4.0, which are never read.
DIRECTORY_NAME = re.compile("[0-9a-f]{32}|stamps|scores|vectors")
FILE_NAME = re.compile(r"((shard-)?[0-9a-f]{32}|[0-9a-f]{64}|model)\.safetensors")

DEFAULT_LIMIT = "20GB"
UNIT_EXPONENTS = {"k": 1, "m": 2, "g": 3, "t": 4}
# Fractions of the limit. The gaps between them and 1 make scans rare.
EVICTION_THRESHOLD, EVICTION_TARGET = 0.9, 0.8
# While one job's shards exceed the limit, it scans again after growth by this factor.
RESCAN_GROWTH = 1.1
SIZE_LOCK_TIMEOUT_SECONDS = 30


class ShardFile(NamedTuple):
    """The status of an evictable file. The least recently used one sorts first."""

    mtime_ns: int
    size: int
    path: str  # constructing a Path takes longer than the stat call


class PartUsage(NamedTuple):
    """The number of files in a part of the cache, and their size in bytes."""

    file_count: int
    size: int


class SizeEstimate(NamedTuple):
    """An upper bound on the size of the evictable parts, and the result of the last scan."""

    size: int
    scanned_size: int
    scan_time_ns: int


def get_size_limit() -> int | None:
    """Return `$SUBCAT_CACHE_LIMIT` in bytes, or None for no limit."""
    text = os.environ.get("SUBCAT_CACHE_LIMIT", "").strip() or DEFAULT_LIMIT
    if text.lower() == "none":
        return None
    if not (match := re.fullmatch(r"(\d*\.?\d+) *([kmgt])(i?)b?", text.lower())):
        raise InputError(f"SUBCAT_CACHE_LIMIT={text}: expected a size such as 50GB, or none.")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** UNIT_EXPONENTS[match[2]])


def format_size(size: int) -> str:
    """Return a size in bytes as text, such as "1.50 GB"."""
    return re.sub(r"(?<=\d)(?=[a-zA-Z])", " ", tqdm.format_sizeof(size, "B")) if size else "0 B"


def list_shard_files(parts: Collection[str] = EVICTABLE_PARTS) -> Iterator[ShardFile]:
    """Yield the files of `parts` that are named like shards. `delete_shard` checks the content."""
    for directory in _list_directories(parts):
        with suppress(OSError), os.scandir(directory) as files:
            for file in files:
                with suppress(OSError):
                    if FILE_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                        status = file.stat()
                        yield ShardFile(status.st_mtime_ns, status.st_size, file.path)


def measure_part(part: str) -> PartUsage:
    """Return the disk usage of one of `EVICTABLE_PARTS` or `PERMANENT_PARTS`."""
    if part in PERMANENT_PARTS:
        files = (file for path in _list_permanent_paths(part) for file in read_manifest(path) or ())
        sizes = [file.stat().st_size for file in files if file.is_file()]
    else:
        sizes = [file.size for file in list_shard_files([part])]
    return PartUsage(len(sizes), sum(sizes))


def reserve_space(size: int, job_start_ns: int) -> None:
    """Account for a write, and evict shards if the write would exceed the limit.

    Args:
        size: The number of bytes about to be written.
        job_start_ns: Shards used since this time are not evicted. Otherwise a job that exceeds
            the limit by itself would evict its results before reading them.
    """
    limit = get_size_limit()
    with hold_lock(get_lock_path("size"), SIZE_LOCK_TIMEOUT_SECONDS):
        if estimate := _read_estimate():
            _write_estimate(estimate := estimate._replace(size=estimate.size + size))
        if limit is None or (estimate and not _needs_scan(estimate, limit, job_start_ns)):
            return
        if _evict(limit, size, job_start_ns) > limit:
            _warn_limit_exceeded(get_cache_root(), limit)


def evict_to_limit(limit: int) -> None:
    """Evict the least recently used shards if the cache exceeds `EVICTION_THRESHOLD * limit`."""
    with hold_lock(get_lock_path("size"), SIZE_LOCK_TIMEOUT_SECONDS):
        _evict(limit, 0, None)


def clear_parts(parts: Collection[str]) -> None:
    """Delete the files of `parts`, except datasets and models that a running job uses."""
    with create_progress_bar("Clearing", None, " files") as bar:
        for file in list_shard_files([part for part in parts if part in EVICTABLE_PARTS]):
            bar.update(delete_shard(Path(file.path)))
    for part in PERMANENT_PARTS.keys() & parts:
        for path in _list_permanent_paths(part):
            files = list_owned_files(path)  # slow, so it precedes the check for running jobs
            if not is_in_use(path):
                with suppress(OSError):
                    delete_owned_files(path, files)
    _remove_garbage()


def _needs_scan(estimate: SizeEstimate, limit: int, job_start_ns: int) -> bool:
    if estimate.size <= limit:
        return False
    # After a scan in which too little was evictable, only a later job can evict more.
    is_blocked = (
        estimate.scanned_size > EVICTION_THRESHOLD * limit and estimate.scan_time_ns >= job_start_ns
    )
    return not is_blocked or estimate.size > RESCAN_GROWTH * estimate.scanned_size


def _evict(limit: int, reserved_size: int, job_start_ns: int | None) -> int:
    """Evict, store a new estimate, and return the remaining size including `reserved_size`."""
    files = sorted(list_shard_files())
    size = reserved_size + sum(file.size for file in files)
    if size > EVICTION_THRESHOLD * limit:
        target_size = int(EVICTION_TARGET * limit)
        with create_progress_bar("Evicting", size - target_size, "B", unit_scale=True) as bar:
            for file in files:
                if size <= target_size or (job_start_ns and file.mtime_ns >= job_start_ns):
                    break
                if delete_shard(Path(file.path)):
                    size -= file.size
                    bar.update(file.size)
    _remove_garbage()
    _write_estimate(SizeEstimate(size, size, time.time_ns()))
    return size


@cache  # once per process
def _warn_limit_exceeded(root: Path, limit: int) -> None:
    logger.warning(
        "Running jobs need more than the limit of %s for %s, so the cache grows until a later job"
        " evicts from it. To keep all results, raise SUBCAT_CACHE_LIMIT.",
        format_size(limit),
        root,
    )


def _read_estimate() -> SizeEstimate | None:
    with suppress(OSError, ValueError, TypeError):
        values = json.loads((get_state_directory() / "size.json").read_bytes())
        return SizeEstimate(*map(int, values))
    return None


def _write_estimate(estimate: SizeEstimate) -> None:
    # A truncated file only causes a scan. If the cache is not writable, the shard write reports it.
    with suppress(OSError):
        (get_state_directory() / "size.json").write_text(json.dumps(estimate))


def _remove_garbage() -> None:
    """Remove empty namespace directories, and the temporary and lock files of killed jobs."""
    root = get_cache_root()
    for directory in _list_directories(EVICTABLE_PARTS):
        remove_stale_temp_files(directory)
        if directory.parent != root:
            with suppress(OSError):
                directory.rmdir()
    remove_stale_temp_files(root / "datasets")
    remove_stale_locks()


def _list_directories(parts: Collection[str]) -> Iterator[Path]:
    """Yield the directories that may hold shards, children before parents."""

    def walk(directory: Path, depth: int) -> Iterator[Path]:
        if depth:
            for name in filter(DIRECTORY_NAME.fullmatch, list_file_names(directory)):
                yield from walk(directory / name, depth - 1)
        yield directory

    for part in parts:
        yield from walk(get_cache_root() / part, 2 if part == "search" else 1)


def _list_permanent_paths(part: str) -> list[Path]:
    directory_name, pattern = PERMANENT_PARTS[part]
    return list_paths_with_manifests(get_cache_root() / directory_name, pattern)
