"""Manifests: checksums which prove that this package wrote a file, and that it is unmodified.

The manifest of NAME is `.NAME.subcat`. It maps each file's path, relative to NAME, to its CRC-32.
A file that does not match its manifest is never deleted. It is renamed before its path is reused.
"""

import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from subcat_torch.utils.files import (
    copy_permissions,
    reserve_temp_path,
    resolve_symlink,
    write_atomically,
)

logger = logging.getLogger(__name__)

BLOCK_BYTES = 2**20
MANIFEST_SUFFIX = ".subcat"


def compute_crc32(path: Path) -> int | None:
    """Return the CRC-32 of a file, or None unless `path` is a readable regular file."""
    if not path.is_file():
        return None
    with suppress(OSError), path.open("rb") as file:
        checksum = 0
        while block := file.read(BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
        return checksum
    return None


def get_manifest_path(path: Path) -> Path:
    """Return the path of the manifest of the file or directory `path`."""
    return path.with_name(f".{path.name}{MANIFEST_SUFFIX}")


def list_paths_with_manifests(directory: Path, pattern: str = "*") -> list[Path]:
    """Return the paths matching the glob `pattern` that have a manifest. They may not exist."""
    manifests = sorted(directory.glob(f".{pattern}{MANIFEST_SUFFIX}"))
    return [directory / manifest.stem[1:] for manifest in manifests if manifest.stem[1:].strip(".")]


def read_manifest(path: Path) -> dict[Path, int] | None:
    """Return each file's CRC-32, or None if the manifest of `path` is missing or malformed."""
    try:
        checksums = dict(json.loads(get_manifest_path(path).read_bytes()))
        return {path / name: int(checksum) for name, checksum in checksums.items()}
    except (OSError, ValueError, TypeError):
        return None


def write_manifest(path: Path, source: Path) -> None:
    """Record the file or directory `source` as the contents of `path`."""
    files = filter(Path.is_file, [source, *source.rglob("*")])
    checksums = {file.relative_to(source).as_posix(): compute_crc32(file) for file in files}
    with write_atomically(get_manifest_path(path)) as temp_path:
        temp_path.write_text(json.dumps(checksums))


def matches_manifest(path: Path) -> bool:
    """Return whether `path` has a manifest, and each file in it has the recorded checksum."""
    checksums = read_manifest(path) or {}
    return bool(checksums) and all(compute_crc32(f) == crc for f, crc in checksums.items())


def list_owned_files(path: Path) -> list[Path]:
    """Return the files that match the manifest of `path`.

    Files behind a symlink are excluded, because they may be the user's identical copies.
    """
    real_parent = path.parent.resolve()
    return [
        file
        for file, checksum in (read_manifest(path) or {}).items()
        if compute_crc32(file) == checksum
        and file.resolve() == real_parent / file.relative_to(path.parent)
    ]


def delete_owned_files(path: Path, files: Iterable[Path]) -> None:
    """Delete `files`, from `list_owned_files(path)`, and the directories that this leaves empty."""
    directories: set[Path] = set()
    for file in files:
        file.unlink(missing_ok=True)
        directories.update(parent for parent in file.parents if parent.is_relative_to(path))
    for directory in sorted(directories, reverse=True):
        with suppress(OSError):
            directory.rmdir()
    # A directory that remains keeps its manifest, which shows that it is incomplete.
    if not path.exists():
        get_manifest_path(path).unlink(missing_ok=True)


def back_up_file(path: Path) -> None:
    """Rename `path`, if it exists, to the first unused name `NAME.N.bak`."""
    if not os.path.lexists(path):
        return
    candidates = (path.with_name(f"{path.name}.{index}.bak") for index in count(1))
    backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    path.rename(backup_path)
    logger.warning(
        "Renamed %s to %s: it is modified, or has no subcat-torch manifest.", path, backup_path.name
    )


def remove_outdated_file(path: Path) -> None:
    """Remove an outdated file. Its manifest holds its permissions for `write_owned_file`."""
    if not path.exists():
        return
    if not get_manifest_path(path).exists():
        get_manifest_path(path).touch()
    copy_permissions(path.stat(), get_manifest_path(path))
    if matches_manifest(path):
        resolve_symlink(path).unlink()
    else:
        back_up_file(resolve_symlink(path))


@contextmanager
def write_owned_file(path: Path) -> Iterator[Path]:
    """Like `write_atomically`, but write a manifest, and back up a file that does not match it."""
    with write_atomically(path) as temp_path:
        yield temp_path
        if path.exists() and not matches_manifest(path):
            back_up_file(resolve_symlink(path))
        write_manifest(path, temp_path)
        if not path.exists():
            copy_permissions(get_manifest_path(path).stat(), temp_path)


def write_owned_directory(directory: Path, fill: Callable[[Path], None]) -> int:
    """Run `fill` on an empty directory, and merge its files into `directory`, with a manifest.

    Returns:
        The number of files that were added to, or replaced in, an existing `directory`.
    """
    with reserve_temp_path(resolve_symlink(directory)) as temp_path:
        temp_path.mkdir()
        fill(temp_path)
        previous_checksums = read_manifest(directory) or {}
        write_manifest(directory, temp_path)
        if not directory.is_dir():
            temp_path.replace(resolve_symlink(directory))
            return 0
        # File by file, since other jobs may be reading the rest.
        written_count = 0
        for file, expected in (read_manifest(directory) or {}).items():
            if (actual := compute_crc32(file)) == expected:
                continue
            if actual is None or actual != previous_checksums.get(file):
                back_up_file(file)
            with write_atomically(file) as temp_file:
                shutil.copyfile(temp_path / file.relative_to(directory), temp_file)
            written_count += 1
        return written_count
