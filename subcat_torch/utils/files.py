"""The cache location, atomic writes and file locks."""

import errno
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from subcat_torch.errors import InputError

TEMP_NAME = re.compile(r"\.[0-9a-f]{32}\.partial(?P<lock>\.lock)?")
# The age at which a temporary file is deleted even if no lock shows that its writer has exited.
STALE_SECONDS = 24 * 3600
# A process scans a directory with more files than this for stale temporary files only once.
MAX_RESCANNED_FILE_COUNT = 1000

_large_directories: set[Path] = set()


class DiskFullError(OSError):
    """A write to `filename` failed because the disk is full or a quota is exceeded."""

    def __str__(self) -> str:
        advice = "Free disk space"
        if Path(self.filename).absolute().is_relative_to(get_cache_root().absolute()):
            advice += " (see `subcat cache`) or set SUBCAT_CACHE to a directory on another disk"
        return (
            f"Cannot write {self.filename}: {self.strerror}. {advice}, and run again."
            " Results that were already written are reused."
        )


@contextmanager
def translate_disk_full_error(target: Path) -> Iterator[None]:
    """Convert ENOSPC and EDQUOT, which name no file or a temporary one, to a DiskFullError."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or isinstance(error, DiskFullError):
            raise
        raise DiskFullError(error.errno, error.strerror, str(target)) from None


def get_cache_root() -> Path:
    """Return `$SUBCAT_CACHE`, or by default the user's cache directory for this package."""
    return Path(os.environ.get("SUBCAT_CACHE") or user_cache_path("subcat-torch")).expanduser()


def check_replaceable(path: Path, kind: str, is_same_kind: Callable[[Path], bool]) -> None:
    """Raise InputError if writing to `path` would replace something other than a `kind`.

    Args:
        path: The output path.
        kind: The type of the output, for the message, such as "model".
        is_same_kind: Returns whether an existing regular file is of that type.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory; specify a file for the {kind}.")
    if path.exists() and not (path.is_file() and is_same_kind(path)):
        raise InputError(f"{path} is not a {kind}, and would be lost; choose another name.")


def resolve_symlink(path: Path) -> Path:
    """Return the target of a symlink, and any other path unchanged, as messages should show it."""
    return path.resolve() if path.is_symlink() else path


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename the file or directory created there to `target`.

    As with an in-place write, a symlink is followed, and a file keeps its mode, owner and group.
    """
    target = resolve_symlink(target)
    with reserve_temp_path(target) as temp_path:
        previous_status = target.stat() if target.is_file() else None
        if previous_status:
            temp_path.touch(0o600)  # a private file must also be private while it is written
        yield temp_path
        if previous_status:
            copy_permissions(previous_status, temp_path)
        temp_path.replace(target)


def copy_permissions(status: os.stat_result, path: Path) -> None:
    """Apply the mode, owner and group in `status` to `path`, where the system permits it."""
    if hasattr(os, "chown"):
        # Separately: any member of a group may assign it, but only root may assign the owner.
        for owner, group in (-1, status.st_gid), (status.st_uid, -1):
            with suppress(OSError):
                os.chown(path, owner, group)
    with suppress(PermissionError):  # FAT and some network file systems have no modes
        path.chmod(stat.S_IMODE(status.st_mode))


@contextmanager
def reserve_temp_path(target: Path, directory: Path | None = None) -> Iterator[Path]:
    """Yield an unused path, and on exit remove the file or directory at that path.

    The temporary files of a killed process are removed by the next call for the same directory.

    Args:
        target: The final path of the data, which a DiskFullError names.
        directory: The parent of the temporary path. By default, the parent of `target`.
    """
    directory = directory or target.parent
    temp_path = directory / f".{uuid.uuid4().hex}.partial"
    with translate_disk_full_error(target):
        directory.mkdir(parents=True, exist_ok=True)
        remove_stale_temp_files(directory)
        with hold_lock(directory / f"{temp_path.name}.lock"):
            try:
                yield temp_path
            finally:
                remove_path(temp_path)


@contextmanager
def hold_lock(path: Path, timeout: float = -1) -> Iterator[bool]:
    """Hold an exclusive file lock, and delete the lock file on exit.

    The operating system releases the lock of a killed process. If the file system has no locks,
    or is read-only or full, the block runs without the lock.

    Args:
        path: The lock file. Its parent directories are created.
        timeout: The seconds to wait for another holder; negative for no limit.

    Yields:
        False if another holder still had the lock after `timeout`, and otherwise True.
    """
    with ExitStack() as stack:
        is_acquired = True
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path, timeout, thread_local=False, poll_interval=0.01))
        except Timeout:
            is_acquired = False
        except OSError as error:
            if error.errno == errno.ENOLCK:
                remove_path(path)
        else:
            # Unlinked before the release, so that it cannot be the next holder's file.
            stack.callback(remove_path, path)
        yield is_acquired


def remove_stale_lock(path: Path, *guarded_paths: Path) -> bool:
    """Remove the lock file `path` and `guarded_paths`, if it is certain that the lock is free.

    Returns:
        Whether the lock was free.
    """
    with suppress(OSError), FileLock(path, timeout=0):  # Timeout is an OSError
        for stale_path in (*guarded_paths, path):
            remove_path(stale_path)
        return True
    return False


def remove_stale_temp_files(directory: Path) -> None:
    """Remove the temporary files in `directory` whose writers have exited."""
    if directory in _large_directories:
        return
    names = list_file_names(directory)
    if len(names) > MAX_RESCANNED_FILE_COUNT:
        _large_directories.add(directory)
    for match in filter(None, map(TEMP_NAME.fullmatch, names)):
        path = directory / match[0]
        if match["lock"]:
            remove_stale_lock(path, path.with_suffix(""))
            continue
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > STALE_SECONDS:
                remove_path(path)


def list_file_names(directory: Path) -> list[str]:
    """Return the names in `directory`, or an empty list if it is missing or unreadable."""
    try:
        return os.listdir(directory)  # noqa: PTH208 (a Path per file takes several times as long)
    except OSError:
        return []


def remove_path(path: Path) -> None:
    """Remove a file or a directory tree, ignoring errors."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()
