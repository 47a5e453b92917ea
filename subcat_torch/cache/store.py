"""A key-value store of NumPy arrays, in immutable shards.

A namespace is a directory of shards, and a write adds one by an atomic rename, so readers need no
locks. Shard names start with a timestamp: if several shards have a key, the last name is current.
"""

import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from subcat_torch.cache.eviction import EVICTABLE_PARTS, reserve_space
from subcat_torch.cache.locks import Backoff, compute_name_digest, get_lock_path, remove_stale_locks
from subcat_torch.cache.shards import (
    ROW_ARRAY_NAME,
    SHARD_BYTES,
    Block,
    DamagedShardError,
    Entry,
    Shard,
    delete_shard,
    unpack_entry,
    write_shard,
)
from subcat_torch.utils.files import get_cache_root, hold_lock, list_file_names, reserve_temp_path
from subcat_torch.utils.progress import create_progress_bar

FORMAT_VERSION = 1
SHARD_NAME = re.compile(r"shard-[0-9a-f]{32}\.safetensors")
# A write merges the shards below this size once there are more than this many.
SMALL_SHARD_BYTES, MAX_SMALL_SHARD_COUNT = 4 * 2**20, 8
TOUCH_INTERVAL_NS = 60 * 10**9
# Another job may merge a shard away, or remove an empty directory, between two system calls.
MAX_ATTEMPTS = 3

# Reads `rows` of a shard for the requested keys at `indices`, and returns which are intact.
RowReader = Callable[[Shard, NDArray[np.int64], NDArray[np.int64]], NDArray[np.bool_]]


class CacheNamespace:
    """The cache entries that were computed with the same settings.

    An entry is a dictionary of arrays under a string key. Any entry can become absent at any time,
    through eviction or damage. Threads can share an instance, and processes can share a namespace.
    An instance keeps the shard indexes in memory, so reuse it. Its writes do not evict any shard
    that was used after its creation.

    Args:
        part: One of `EVICTABLE_PARTS`.
        *keys: Strings that identify the namespace in `part`, usually from `compute_cache_key`.
    """

    def __init__(self, part: str, *keys: str):
        if part not in EVICTABLE_PARTS:
            raise ValueError(f"part must be one of {', '.join(EVICTABLE_PARTS)}, got {part!r}.")
        self.name = compute_name_digest(FORMAT_VERSION, part, *keys)
        self.directory = get_cache_root().absolute() / part / self.name
        self._arguments = part, *keys
        self._creation_time_ns = time.time_ns()
        self._lock = threading.RLock()
        self._shards: dict[str, Shard] = {}  # by file name, in ascending order
        self._locations: dict[str, tuple[Shard, int]] = {}
        self._ignored_names: set[str] = set()  # of files that are not valid shards
        self._damaged_rows: set[tuple[Shard, int]] = set()
        self._touch_times_ns: dict[Shard, int] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CacheNamespace) and self.directory == other.directory

    def __hash__(self) -> int:
        return hash(self.directory)

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return type(self), self._arguments

    def find(self, keys: Iterable[str]) -> set[str]:
        """Return the `keys` that have an entry, and mark them as used, without verifying them."""
        with self._lock:
            self._refresh_index()
            present_keys = self._locations.keys() & keys
            self._touch_shards({self._locations[key][0] for key in present_keys})
        return present_keys

    def list_keys(self) -> list[str]:
        """Return the keys of all entries, sorted."""
        with self._lock:
            self._refresh_index()
            return sorted(self._locations)

    def read(self, keys: Iterable[str]) -> dict[str, Entry]:
        """Return the entries of `keys`, in order, omitting those that are absent or damaged."""
        unique_keys = list(dict.fromkeys(keys))
        entries: dict[int, Entry] = {}

        def read_entries(shard: Shard, rows: NDArray, indices: NDArray) -> NDArray[np.bool_]:
            runs = [(row, shard.allocate_entry(row)) for row in rows.tolist()]
            is_intact = shard.read_into(runs)
            for index, (row, buffer) in zip(indices.tolist(), runs, strict=True):
                entries[index] = unpack_entry(shard.get_layout(row), buffer[0])
            return is_intact

        is_present = self._read_shards(unique_keys, read_entries)
        return {key: entries[i] for i, key in enumerate(unique_keys) if is_present[i]}

    def read_rows(self, keys: Sequence[str]) -> tuple[NDArray, NDArray[np.bool_]]:
        """Read equal-length vectors from `write_rows` directly into one matrix.

        Args:
            keys: N keys, which may repeat.

        Returns:
            The matrix (N, D), and a mask (N,) of the keys that are present and intact. The other
            rows are zero. D is 0 if the namespace has none of the keys.
        """
        matrix: NDArray | None = None

        def read_vectors(shard: Shard, rows: NDArray, indices: NDArray) -> NDArray[np.bool_]:
            nonlocal matrix
            for layout_id in set(shard.layout_ids[rows].tolist()):
                layout = shard.layouts[layout_id]
                if matrix is None:
                    matrix = np.zeros((len(keys), *layout[0][2]), layout[0][1])
                expected = ((ROW_ARRAY_NAME, matrix.dtype.str, matrix.shape[1:]),)
                if layout != expected:
                    raise ValueError(f"{shard.path} must have layout {expected}, got {layout}.")
            assert matrix is not None
            data = matrix.view(np.uint8)
            breaks = np.flatnonzero((np.diff(rows) != 1) | (np.diff(indices) != 1)) + 1
            bounds = pairwise([0, *breaks.tolist(), len(rows)])
            return shard.read_into(
                [(rows[start], data[indices[start] :][: stop - start]) for start, stop in bounds]
            )

        is_present = self._read_shards(keys, read_vectors)
        if matrix is None:
            return np.zeros((len(keys), 0), np.float16), is_present
        matrix[~is_present] = 0
        return matrix, is_present

    def write(self, entries: Mapping[str, Mapping[str, NDArray]]) -> None:
        """Store `entries`, by key, in one shard. They replace any entries with the same keys."""
        self.write_blocks([Block.from_entry(key, entry) for key, entry in entries.items()])

    def write_rows(self, keys: Sequence[str], matrix: NDArray) -> None:
        """Store row i of `matrix` (N, D) as the entry of `keys[i]`, in one shard."""
        self.write_blocks([Block.from_rows(keys, matrix)])

    def write_blocks(self, blocks: Sequence[Block]) -> list[str]:
        """Store serialized entries in one shard.

        Returns:
            The file name of the shard, for `merge_shards`, or an empty list if there is no entry.

        Raises:
            DiskFullError: If the disk is full. No partial file remains.
        """
        if not any(block.keys for block in blocks):
            return []
        with self._lock:
            self._refresh_index()
            # The clock of the job that wrote the latest shard may be ahead of this one.
            timestamp = max([time.time_ns(), *(_get_timestamp(n) + 1 for n in self._shards)])
        name = self._add_shard(blocks, timestamp)
        with self._lock:
            self._refresh_index()
            small_names = [n for n, s in self._shards.items() if s.size < SMALL_SHARD_BYTES]
        if len(small_names) > MAX_SMALL_SHARD_COUNT:
            self.merge_shards(small_names[: SHARD_BYTES // SMALL_SHARD_BYTES])
        return [name]

    def merge_shards(self, names: Collection[str]) -> None:
        """Replace the shards with these file names by one, if they total at most `SHARD_BYTES`."""
        with self._lock:
            self._refresh_index()
            shards = [shard for name, shard in self._shards.items() if name in names]
        if len(shards) > 1 and sum(shard.size for shard in shards) <= SHARD_BYTES:
            self._rewrite_shards(shards)

    def get_or_compute(
        self,
        keys: Iterable[str],
        compute: Callable[[str], Entry],
        description: str = "Computing",
        unit: str = "entry",
    ) -> dict[str, Entry]:
        """Return the entries of `keys`, computing and storing those that are absent.

        Concurrent jobs divide the absent keys, with one lock per key, and each entry is written
        immediately. For many inexpensive entries, use `compute_missing_entries`.

        Args:
            keys: The keys of the entries.
            compute: Returns the entry of one key.
            description: The label of the progress bar.
            unit: The unit of the progress bar.

        Returns:
            The entry of every key, in order.
        """
        keys = list(dict.fromkeys(keys))
        entries = self.read(keys)
        if not (missing_count := len(keys) - len(entries)):
            return entries
        remove_stale_locks()
        backoff, shard_names = Backoff(description), []
        with create_progress_bar(description, missing_count, unit, missing_count == 1) as bar:
            while missing_keys := [key for key in keys if key not in entries]:
                for key in missing_keys:
                    with hold_lock(get_lock_path(self.name, key), timeout=0) as is_acquired:
                        if not is_acquired:
                            continue
                        entries |= self.read([key])  # the previous holder may have written it
                        if key not in entries:
                            entries[key] = compute(key)
                            shard_names += self.write_blocks([Block.from_entry(key, entries[key])])
                    bar.update()
                if len(entries) < len(keys):
                    backoff.sleep()
        self.merge_shards(shard_names)
        return {key: entries[key] for key in keys}

    def _refresh_index(self) -> None:
        names = set(list_file_names(self.directory)) - self._ignored_names
        if names == self._shards.keys():
            return
        previous_shards, shards = list(self._shards.values()), {}
        for name in sorted(filter(SHARD_NAME.fullmatch, names)):
            try:
                shards[name] = self._shards.get(name) or Shard.from_file(self.directory / name)
            except DamagedShardError:
                self._ignored_names.add(name)
                delete_shard(self.directory / name)
            except OSError:
                continue
        self._shards, new_shards = shards, list(shards.values())
        if new_shards[: len(previous_shards)] == previous_shards:
            del new_shards[: len(previous_shards)]
        else:
            self._locations = {}
            self._touch_times_ns = {s: self._touch_times_ns.get(s, 0) for s in new_shards}
        for shard in new_shards:
            self._locations.update({key: (shard, row) for row, key in enumerate(shard.keys)})
        self._drop_damaged_locations()

    def _drop_damaged_locations(self) -> None:
        for shard, row in self._damaged_rows:
            if self._locations.get(shard.keys[row]) == (shard, row):
                del self._locations[shard.keys[row]]

    def _touch_shards(self, shards: Iterable[Shard]) -> None:
        now = time.time_ns()
        for shard in shards:
            if now - self._touch_times_ns.get(shard, 0) > TOUCH_INTERVAL_NS:
                self._touch_times_ns[shard] = now
                _touch_file(shard.path)

    def _group_by_shard(
        self, keys: Sequence[str], indices: Iterable[int]
    ) -> Iterator[tuple[Shard, NDArray[np.int64], NDArray[np.int64]]]:
        """Yield each shard that has any of `keys[indices]`, its ascending rows, and the indices."""
        groups: dict[Shard, list[tuple[int, int]]] = {}
        with self._lock:
            self._refresh_index()
            for index in indices:
                if location := self._locations.get(keys[index]):
                    groups.setdefault(location[0], []).append((location[1], index))
            self._touch_shards(groups)
        for shard, pairs in groups.items():
            rows, key_indices = np.array(sorted(pairs)).T
            yield shard, rows, key_indices

    def _read_shards(self, keys: Sequence[str], read_rows: RowReader) -> NDArray[np.bool_]:
        """Call `read_rows` for each shard that has any of `keys`, and return which were read."""
        is_present = np.zeros(len(keys), bool)
        for _ in range(MAX_ATTEMPTS):
            has_failed = False
            missing_indices = np.flatnonzero(~is_present).tolist()
            for shard, rows, indices in self._group_by_shard(keys, missing_indices):
                try:
                    is_present[indices] = is_intact = read_rows(shard, rows, indices)
                except OSError:
                    has_failed = True
                    continue
                if not is_intact.all():
                    with self._lock:
                        self._damaged_rows.update((shard, row) for row in rows[~is_intact].tolist())
                        self._drop_damaged_locations()
                    self._rewrite_shards([shard])  # so that `find` in other jobs omits them too
            if not has_failed:
                break
        return is_present

    def _rewrite_shards(self, shards: Sequence[Shard]) -> None:
        """Replace `shards` by one shard of their intact, current entries, or else leave them."""
        with self._lock:
            current_rows = {
                shard: [
                    r for r, key in enumerate(shard.keys) if self._locations.get(key) == (shard, r)
                ]
                for shard in shards
            }
        with suppress(OSError):
            blocks = []
            for shard, rows in current_rows.items():
                runs = [(row, shard.allocate_entry(row)) for row in rows]
                blocks += [
                    Block([shard.keys[row]], shard.get_layout(row), data)
                    for (row, data), is_intact in zip(runs, shard.read_into(runs), strict=True)
                    if is_intact
                ]
            if blocks:
                # This timestamp overrides the sources, but not a concurrent write.
                self._add_shard(blocks, max(_get_timestamp(s.path.name) for s in shards) + 1)
            for shard in shards:
                delete_shard(shard.path)

    def _add_shard(self, blocks: Sequence[Block], timestamp: int) -> str:
        path = self.directory / f"shard-{timestamp:016x}{secrets.token_hex(8)}.safetensors"
        reserve_space(sum(block.estimate_size() for block in blocks), self._creation_time_ns)
        # In the part's directory, the next write to any of its namespaces cleans up after a kill.
        with reserve_temp_path(path, self.directory.parent) as temp_path:
            write_shard(temp_path, blocks)
            _touch_file(temp_path)
            for attempt in range(1, MAX_ATTEMPTS + 1):
                try:
                    self.directory.mkdir(parents=True, exist_ok=True)
                    temp_path.replace(path)
                    break
                except FileNotFoundError:
                    if attempt == MAX_ATTEMPTS:
                        raise
        return path.name


def _get_timestamp(shard_name: str) -> int:
    return int(shard_name.removeprefix("shard-")[:16], 16)


def _touch_file(path: Path) -> None:
    with suppress(OSError):
        try:
            # The file system's clock is coarser than the one that `reserve_space` compares with.
            os.utime(path, ns=(time.time_ns(),) * 2)
        except PermissionError:  # only the owner may set explicit times
            os.utime(path)
