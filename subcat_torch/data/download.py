"""Download, verify and unpack the archives of a dataset."""

import ftplib
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from subcat_torch.cache.locks import mark_in_use
from subcat_torch.config.dataset import Archive
from subcat_torch.data.dataset_cache import get_cached_dataset, get_datasets_directory
from subcat_torch.errors import InputError, get_first_line
from subcat_torch.utils.files import DiskFullError, translate_disk_full_error
from subcat_torch.utils.manifests import get_manifest_path, write_owned_file
from subcat_torch.utils.progress import create_progress_bar

TIMEOUT_SECONDS = 30
CHUNK_BYTES = 2**20
# The exceptions of requests, which pooch uses, derive from OSError.
DOWNLOAD_ERRORS = (OSError, EOFError, ValueError, ftplib.Error)
ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError)


class DownloadError(InputError):
    """An archive could not be downloaded, or the downloaded file is invalid."""


def download_dataset(name: str, archives: Sequence[Archive]) -> Path:
    """Return the cached directory with the contents of all `archives`, downloading them once.

    Args:
        name: The name of the dataset.
        archives: The URLs and checksums of its zip or tar files.

    Raises:
        DownloadError: If a download fails, or has the wrong checksum.
        InputError: If an archive that the user supplied is invalid, or one cannot be unpacked.
    """

    def unpack_archives(directory: Path) -> None:
        for path in list(map(_get_verified_archive, archives)):
            _unpack_archive(path, directory)

    checksums = (archive.checksum[:12] for archive in archives if archive.checksum)
    return get_cached_dataset(name, "-".join([name, *checksums]), unpack_archives)


def _get_verified_archive(archive: Archive) -> Path:
    """Download a missing or damaged archive, but never replace one that the user supplied."""
    path = get_datasets_directory() / archive.file_name
    mark_in_use(path)
    if path.is_file():
        if not (defect := _find_defect(path, archive)):
            return path
        if not get_manifest_path(path).is_file():
            raise InputError(f"{path} {defect}; delete it.")
    advice = f"Get it another way and save it as {path}, or set dataset.root to an unpacked copy."
    # `pooch.retrieve` would leave its temporary file after a kill, and create a private file.
    with write_owned_file(path) as temp_path:
        try:
            with translate_disk_full_error(path):
                _download_file(archive.url, temp_path, path.name)
        except DiskFullError:
            raise
        except DOWNLOAD_ERRORS as error:
            reason = get_first_line(error)
            raise DownloadError(f"Cannot download {archive.url}: {reason}. {advice}") from None
        if defect := _find_defect(temp_path, archive):
            raise DownloadError(f"The file from {archive.url} {defect}. {advice}")
    return path


def _download_file(url: str, target: Path, description: str) -> None:
    # Slow to import, and most runs download nothing.
    from urllib.request import urlopen

    import pooch

    scheme = urlsplit(url).scheme
    with target.open("wb") as file:
        if scheme == "file":  # pooch has no downloader for it
            with urlopen(url) as source:
                shutil.copyfileobj(source, file)
            return
        if scheme not in ("http", "https", "ftp"):
            raise ValueError(f"expected the scheme http, https, ftp or file, got {scheme!r}")
        with create_progress_bar(description, None, "B", unit_scale=True) as bar:
            options = {"timeout": TIMEOUT_SECONDS, "chunk_size": CHUNK_BYTES}
            if scheme == "ftp":
                downloader = pooch.FTPDownloader(**options)
            else:
                downloader = pooch.HTTPDownloader(
                    progressbar=False if bar.disable else _DownloadProgress(bar, file),
                    headers={"Accept-Encoding": "identity"},
                    hooks={"response": _disable_decompression},
                    **options,
                )
            downloader(url, file, None)


class _DownloadProgress:
    """Adapts a progress bar to pooch, which would count a short chunk as `CHUNK_BYTES`."""

    total = 0  # set by pooch

    def __init__(self, bar: Any, file: Any):
        self._bar, self._file = bar, file

    def update(self, _: int) -> None:
        self._bar.total = self.total or None
        self._bar.update(self._file.tell() - self._bar.n)

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass


def _disable_decompression(response: Any, **_: object) -> None:
    """Some servers declare a .tar.gz as gzip-encoded, but its checksum is of the stored bytes."""
    response.raw.headers.pop("Content-Encoding", None)


def _find_defect(path: Path, archive: Archive) -> str | None:
    """Return the predicate of a sentence that says why `path` is invalid, or None."""
    import pooch

    if not archive.checksum:
        return None if _is_intact_zip(path) else "is not a complete zip archive"
    algorithm, label = ("sha256", "SHA-256") if archive.sha256 else ("md5", "MD5")
    if (actual := pooch.file_hash(str(path), algorithm)) != archive.checksum:
        return f"has the {label} {actual}, expected {archive.checksum}"
    return None


def _is_intact_zip(path: Path) -> bool:
    """The central directory is at the end of the file, and has the CRC-32 of every member."""
    try:
        with zipfile.ZipFile(path) as zip_file:
            return bool(zip_file.namelist()) and zip_file.testzip() is None
    except (*ARCHIVE_ERRORS, OSError, NotImplementedError):  # a damaged directory can cause any
        return False


def _unpack_archive(path: Path, directory: Path) -> None:
    """Write only inside `directory`: zipfile strips other paths, and tar's filter rejects them."""
    try:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as zip_file:
                zip_file.extractall(directory)
        else:
            with tarfile.open(path) as tar_file:
                tar_file.extractall(directory, filter="data")
    except ARCHIVE_ERRORS as error:
        raise InputError(f"Cannot unpack {path}: {get_first_line(error)}.") from None
