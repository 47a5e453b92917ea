"""The file locks by which concurrent jobs avoid duplicate work.

A lock file exists only while it is held, or after a kill until the next job removes it. No result
depends on a lock: where locks are unavailable, work may be done twice.
"""

import atexit
import hashlib
import json
import logging
import os
import re
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

from subcat_torch.utils.files import get_cache_root, hold_lock, list_file_names, remove_stale_lock

logger = logging.getLogger(__name__)

LOCK_NAME = re.compile(r"[0-9a-f]{32}(\.[0-9a-f]{32})?\.lock")
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.02, 1.0
WAIT_WARNING_SECONDS = 10

_usage_locks: dict[tuple[int, Path], ExitStack] = {}


def get_state_directory() -> Path:
    """Return the directory of the cache's lock files and of its size estimate."""
    return get_cache_root() / ".subcat"


def compute_name_digest(*parts: object) -> str:
    """Return 32 hexadecimal digits that identify the JSON-serializable `parts` in a file name."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def get_lock_path(*parts: object) -> Path:
    """Return the lock file that all jobs use for the JSON-serializable `parts`."""
    return get_state_directory() / f"{compute_name_digest(*parts)}.lock"


def remove_stale_locks() -> None:
    """Remove the lock files of killed jobs."""
    directory = get_state_directory()
    for name in filter(LOCK_NAME.fullmatch, list_file_names(directory)):
        remove_stale_lock(directory / name)


class Backoff:
    """Sleeps for increasing intervals between attempts to acquire a lock.

    Args:
        description: The name of the work, for the message that reports a long wait.
    """

    def __init__(self, description: str):
        self._description, self._total_seconds = description, 0.0

    def sleep(self) -> None:
        """Sleep for one interval."""
        seconds = min(max(self._total_seconds / 4, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
        if self._total_seconds < WAIT_WARNING_SECONDS <= self._total_seconds + seconds:
            logger.info("%s: waiting for another job with the same inputs.", self._description)
        time.sleep(seconds)
        self._total_seconds += seconds


def mark_in_use(path: Path) -> None:
    """Protect a cached dataset, archive or model from `clear_parts` until this process exits."""
    if (key := (os.getpid(), path.absolute())) not in _usage_locks:
        lock_path = get_lock_path(path.name).with_suffix(f".{uuid.uuid4().hex}.lock")
        _usage_locks[key] = stack = ExitStack()
        stack.enter_context(hold_lock(lock_path.absolute()))


def is_in_use(path: Path) -> bool:
    """Return whether a running process has called `mark_in_use(path)`."""
    lock_paths = get_state_directory().glob(f"{get_lock_path(path.name).stem}.*.lock")
    return not all(map(remove_stale_lock, lock_paths))


@atexit.register
def release_usage_locks() -> None:
    """Undo this process's calls of `mark_in_use`."""
    for key in list(_usage_locks):
        if key[0] == os.getpid():  # a forked child inherits its parent's dictionary
            _usage_locks.pop(key).close()
