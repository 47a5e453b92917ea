"""Writing many entries: on a background thread, and divided among concurrent jobs."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Self

from numpy.typing import NDArray

from subcat_torch.cache.eviction import get_size_limit
from subcat_torch.cache.locks import Backoff, get_lock_path, remove_stale_locks
from subcat_torch.cache.shards import SHARD_BYTES, Block, check_rows
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.utils.files import hold_lock
from subcat_torch.utils.progress import create_progress_bar

# The age at which buffered entries are written, and so the most work that a kill loses.
FLUSH_SECONDS = 60.0
# In shards, over all namespaces: from the first the largest buffer is written, and from the
# second the producers block.
FLUSH_BUFFERED_SHARDS, MAX_BUFFERED_SHARDS = 3, 4

MIN_CHUNK_KEYS, MAX_CHUNK_COUNT = 64, 32
# The number of chunks per `compute` call doubles until a call takes this long.
TARGET_CALL_SECONDS = 3
MAX_LOCK_COUNT = 128  # each takes a file descriptor

MissingKeys = dict[CacheNamespace, set[str]]


@dataclass
class _Buffer:
    deadline: float
    blocks: list[Block] = field(default_factory=list)
    size: int = 0


class ShardWriter:
    """A context manager that buffers entries, and writes them as shards on a background thread.

    A namespace's buffer is written when it reaches `shard_bytes` or the age `flush_seconds`, and
    on exit, also after an exception. Until then its entries are not visible to readers. The
    methods are thread-safe, and copy their arguments. An error of the background thread, such as
    DiskFullError, is raised by the next call or on exit.

    Args:
        shard_bytes: The target size of a shard. Calls block while `MAX_BUFFERED_SHARDS` times this
            size is unwritten.
        flush_seconds: The maximum time for which an entry is buffered.
    """

    def __init__(self, shard_bytes: int = SHARD_BYTES, flush_seconds: float = FLUSH_SECONDS):
        get_size_limit()  # reports an invalid limit before any result is computed
        self._shard_bytes, self._flush_seconds = shard_bytes, flush_seconds
        self._condition = threading.Condition()
        self._buffers: dict[CacheNamespace, _Buffer] = {}
        self._queue: deque[tuple[CacheNamespace, _Buffer]] = deque()  # the first is being written
        self._shard_names: dict[CacheNamespace, list[str]] = {}
        self._unwritten_size = 0
        self._is_open = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._write_queue, name="ShardWriter", daemon=True)

    def __enter__(self) -> Self:
        self._is_open = True
        self._thread.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._condition:
            self._is_open = False
            self._enqueue_buffers(self._buffers)
            self._condition.notify_all()
        self._thread.join()
        if error_type is None:
            self._raise_write_error()
            # The number of files should depend on the size of the results, not on the duration.
            for namespace, names in self._shard_names.items():
                namespace.merge_shards(names)

    def write(
        self, namespace: CacheNamespace, entries: Mapping[str, Mapping[str, NDArray]]
    ) -> None:
        """Buffer `entries`, by key, for `namespace`."""
        for key, entry in entries.items():
            self._add_block(namespace, Block.from_entry(key, entry))

    def write_rows(self, namespace: CacheNamespace, keys: Sequence[str], matrix: NDArray) -> None:
        """Buffer row i of `matrix` (N, D) as the entry of `keys[i]` in `namespace`."""
        check_rows(keys, matrix)
        step = max(1, self._shard_bytes // 4 // max(1, matrix[:1].nbytes))
        for start in range(0, len(keys), step):
            rows = slice(start, start + step)
            self._add_block(namespace, Block.from_rows(keys[rows], matrix[rows]))

    def flush(self) -> None:
        """Write all buffered entries, and wait until they are visible to readers."""
        with self._condition:
            self._enqueue_buffers(self._buffers)
            self._condition.wait_for(lambda: self._error or not self._queue)
            self._raise_write_error()

    def _add_block(self, namespace: CacheNamespace, block: Block) -> None:
        size, max_size = block.estimate_size(), MAX_BUFFERED_SHARDS * self._shard_bytes
        with self._condition:
            self._condition.wait_for(lambda: self._error or self._unwritten_size < max_size)
            self._raise_write_error()
            if not self._is_open:
                raise RuntimeError("ShardWriter must be used inside its `with` block.")
            if (buffer := self._buffers.get(namespace)) is None:
                buffer = self._buffers[namespace] = _Buffer(time.monotonic() + self._flush_seconds)
                self._condition.notify_all()
            buffer.blocks.append(block)
            buffer.size += size
            self._unwritten_size += size
            buffered_size = sum(buffer.size for buffer in self._buffers.values())
            if buffer.size >= self._shard_bytes:
                self._enqueue_buffers([namespace])
            elif buffered_size >= FLUSH_BUFFERED_SHARDS * self._shard_bytes:
                self._enqueue_buffers([max(self._buffers, key=lambda n: self._buffers[n].size)])

    def _enqueue_buffers(self, namespaces: Iterable[CacheNamespace]) -> None:
        for namespace in list(namespaces):
            self._queue.append((namespace, self._buffers.pop(namespace)))
            self._condition.notify_all()

    def _raise_write_error(self) -> None:
        if self._error:
            raise self._error

    def _wait_for_queue(self) -> bool:
        """Return True when the queue has a buffer, or False when the writer is closed."""
        with self._condition:
            while True:
                now = time.monotonic()
                self._enqueue_buffers(n for n, b in self._buffers.items() if b.deadline <= now)
                if self._queue or not self._is_open:
                    return bool(self._queue)
                timeouts = (buffer.deadline - now for buffer in self._buffers.values())
                self._condition.wait(min(timeouts, default=None))

    def _write_queue(self) -> None:
        try:
            while self._wait_for_queue():
                self._write_first_buffer()
        except BaseException as error:
            with self._condition:
                self._error = error
                self._condition.notify_all()

    def _write_first_buffer(self) -> None:
        namespace, buffer = self._queue[0]
        self._shard_names.setdefault(namespace, []).extend(namespace.write_blocks(buffer.blocks))
        with self._condition:
            self._queue.popleft()
            self._unwritten_size -= buffer.size
            self._condition.notify_all()


@dataclass
class _Chunk:
    """Consecutive keys, and the namespaces in which they may still have to be computed."""

    keys: list[str]
    namespaces: list[CacheNamespace]


def compute_missing_entries(
    namespaces: Iterable[CacheNamespace],
    keys: Iterable[str],
    compute: Callable[[list[str], MissingKeys, ShardWriter], None],
    description: str = "Computing",
    unit: str = "entry",
) -> None:
    """Compute the entries of `keys` that `namespaces` lack, sharing the work with other jobs.

    `keys` is split into chunks, and a job locks a chunk of a namespace until its entries are
    written. Jobs with equal `keys` therefore divide the namespaces that they have in common. A job
    waits only if all of its remaining chunks are locked, and takes over from one that fails or is
    killed. Jobs with different `keys` do not wait, and may both compute an entry.

    Args:
        namespaces: The namespaces that need an entry for every key.
        keys: All keys, including those that are present.
        compute: Called with some of the keys, in order; the subset of these that each namespace
            lacks, if any; and the writer for the results. A key that it omits is not retried.
        description: The label of the progress bar.
        unit: The unit of the progress bar.
    """
    keys = list(dict.fromkeys(keys))
    missing = {namespace: set(keys) - namespace.find(keys) for namespace in namespaces}
    if not (missing_keys := set[str]().union(*missing.values())):
        return
    queue = deque(_split_into_chunks(keys, missing))
    blocked_chunks: list[_Chunk] = []
    chunks_per_call, backoff = 1, Backoff(description)
    remove_stale_locks()
    # The writer exits first, so a lock is never released before its entries are written.
    with (
        create_progress_bar(description, len(missing_keys), unit, len(missing_keys) == 1) as bar,
        _ChunkLocks() as locks,
        ShardWriter() as writer,
    ):
        while queue or blocked_chunks:
            if not queue or locks.should_release():
                writer.flush()
                locks.close()
            if not queue:
                backoff.sleep()
                queue, blocked_chunks = deque(blocked_chunks), []
            chunks: list[_Chunk] = []
            locked_keys: dict[CacheNamespace, list[str]] = {}
            while queue and len(chunks) < chunks_per_call and not (chunks and locks.is_full()):
                chunk = queue.popleft()
                if acquired_namespaces := locks.acquire(chunk):
                    chunks.append(chunk)
                for namespace in acquired_namespaces:
                    chunk.namespaces.remove(namespace)
                    locked_keys.setdefault(namespace, []).extend(chunk.keys)
                if chunk.namespaces:
                    blocked_chunks.append(chunk)
            # Look again, because the previous holder of a lock may have written the entries.
            missing = {n: absent for n, k in locked_keys.items() if (absent := set(k) - n.find(k))}
            if call_keys := set[str]().union(*missing.values()):
                start_time = time.monotonic()
                compute([k for c in chunks for k in c.keys if k in call_keys], missing, writer)
                if time.monotonic() - start_time < TARGET_CALL_SECONDS:
                    chunks_per_call *= 2
            bar.update(sum(len(missing_keys & set(c.keys)) for c in chunks if not c.namespaces))


def _split_into_chunks(keys: list[str], missing: MissingKeys) -> Iterable[_Chunk]:
    """The boundaries depend on `keys` alone, so that all jobs derive the same locks."""
    size = max(MIN_CHUNK_KEYS, math.ceil(len(keys) / MAX_CHUNK_COUNT))
    for start in range(0, len(keys), size):
        chunk_keys = keys[start : start + size]
        if namespaces := [n for n, absent in missing.items() if not absent.isdisjoint(chunk_keys)]:
            yield _Chunk(chunk_keys, namespaces)


class _ChunkLocks(ExitStack):
    """The locks of the chunks that are being computed, or whose entries are buffered."""

    def __init__(self) -> None:
        super().__init__()
        self._acquisition_times: list[float] = []

    def acquire(self, chunk: _Chunk) -> list[CacheNamespace]:
        """Lock `chunk` in each namespace in which it is free, and return these namespaces."""
        chunk_name, namespaces = get_lock_path(chunk.keys).stem, []
        for namespace in chunk.namespaces:
            if self.enter_context(hold_lock(get_lock_path(namespace.name, chunk_name), timeout=0)):
                namespaces.append(namespace)
                self._acquisition_times.append(time.monotonic())
                self.callback(self._acquisition_times.pop)
        return namespaces

    def is_full(self) -> bool:
        return len(self._acquisition_times) >= MAX_LOCK_COUNT

    def should_release(self) -> bool:
        times = self._acquisition_times
        return self.is_full() or (bool(times) and time.monotonic() - times[0] > FLUSH_SECONDS)
