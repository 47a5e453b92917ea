"""Content digests by file status, so that an unchanged file is not read and hashed again."""

import os
import stat
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Self

from subcat_torch.cache.shards import decode_json, encode_json
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.utils.files import list_file_names

# The coarsest timestamp resolution (FAT). A younger file could change and keep its status.
MIN_FILE_AGE_SECONDS = 2


def get_file_signature(path: Path) -> str | None:
    """Return a string that changes whenever the content of `path` changes.

    It includes the status change time, because copying tools restore the modification time.

    Returns:
        None unless `path` is a regular file that is at least `MIN_FILE_AGE_SECONDS` old.
    """
    now = time.time()
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    age = min(abs(now - status.st_mtime), abs(now - status.st_ctime))
    if age < MIN_FILE_AGE_SECONDS or not stat.S_ISREG(status.st_mode):
        return None
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class DigestCache:
    """A context manager that looks up the digests of files, and stores new ones on exit.

    Create it before reading the files: a digest is stored only if the file's signature is the same
    before and after the read. The methods are thread-safe. A cache that is not writable is ignored.

    Args:
        paths: The files that `get` and `record` apply to.

    Attributes:
        signatures: The `get_file_signature` of each of `paths` when this object was created.
    """

    def __init__(self, paths: Iterable[Path]):
        self._namespace = CacheNamespace("digests")
        self.signatures = {path: get_file_signature(path) for path in paths}
        self._locations = {
            path: os.path.split(path.absolute())
            for path, signature in self.signatures.items()
            if signature
        }
        # One entry per directory maps file names to [signature, digest], so a lookup reads only
        # the directories involved, and a file's new signature replaces its previous one.
        directories = {directory for directory, _ in self._locations.values()}
        self._tables = self._read_tables(directories)
        self._updates: dict[str, dict[str, list[str]]] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            updates, self._updates = self._updates, {}
        if not updates:
            return
        tables, entries = self._read_tables(updates), {}  # another job may have added to them
        for directory, new_table in updates.items():
            table = tables.get(directory, {})
            existing_names = table.keys() & list_file_names(Path(directory)) if table else ()
            table = {name: table[name] for name in existing_names} | new_table
            entries[directory] = {"table": encode_json(table)}
        with suppress(OSError):
            self._namespace.write(entries)

    def get(self, path: Path) -> str | None:
        """Return the digest that an earlier run stored for `path`, or None if it may be stale."""
        if path not in self._locations:
            return None
        directory, name = self._locations[path]
        signature, digest = self._tables.get(directory, {}).get(name, (None, None))
        return digest if signature == self.signatures[path] else None

    def record(self, path: Path, digest: str) -> None:
        """Store the `digest` of content that was read from `path` after this object was created."""
        signature = self.signatures.get(path)
        if signature and digest != self.get(path) and signature == get_file_signature(path):
            directory, name = self._locations[path]
            with self._lock:
                self._updates.setdefault(directory, {})[name] = [signature, digest]

    def _read_tables(self, directories: Iterable[str]) -> dict[str, dict[str, list[str]]]:
        entries = self._namespace.read(directories)
        return {directory: decode_json(entry["table"]) for directory, entry in entries.items()}
