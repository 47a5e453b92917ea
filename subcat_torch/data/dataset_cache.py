"""Datasets in the cache: created by one job, atomically, with a manifest."""

import logging
from collections.abc import Callable
from pathlib import Path

from subcat_torch.cache.locks import mark_in_use
from subcat_torch.utils.files import get_cache_root, hold_lock
from subcat_torch.utils.manifests import get_manifest_path, read_manifest, write_owned_directory
from subcat_torch.utils.text import format_count

logger = logging.getLogger(__name__)

EMPTY_CRC32 = 0


def get_datasets_directory() -> Path:
    """Return the directory of the cached datasets and their archives."""
    return get_cache_root() / "datasets"


def get_cached_dataset(name: str, directory_name: str, fill: Callable[[Path], None]) -> Path:
    """Return the directory of a dataset, creating it if it is absent or incomplete.

    Args:
        name: The name of the dataset. Concurrent jobs with the same name wait for each other.
        directory_name: The name of its directory in `get_datasets_directory()`.
        fill: Writes the files of the dataset into an empty directory.
    """
    directory = get_datasets_directory() / directory_name
    mark_in_use(directory)
    if _is_complete(directory):
        return directory
    with hold_lock(directory.with_name(f".{name}.subcat.lock")):
        # Another job may have finished while this one waited.
        if not _is_complete(directory) and (file_count := write_owned_directory(directory, fill)):
            files_text = format_count(file_count, "damaged or missing file")
            logger.warning("Restored %s in %s.", files_text, directory)
    return directory


def _is_complete(directory: Path) -> bool:
    """Detect missing and emptied files, as an interrupted `clear` or a power loss leaves them."""
    if not directory.is_dir():
        return False
    if not get_manifest_path(directory).exists():
        return True  # it may be the user's directory
    checksums = read_manifest(directory) or {}
    try:
        return bool(checksums) and all(
            file.stat().st_size or checksum == EMPTY_CRC32 for file, checksum in checksums.items()
        )
    except OSError:
        return False
