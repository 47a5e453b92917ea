"""A run directory's recorded settings, lock and completion marker. Does not import torch."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout
from omegaconf import OmegaConf

from subcat_torch.errors import InputError
from subcat_torch.utils.manifests import compute_crc32, write_owned_file

logger = logging.getLogger(__name__)

CONFIG_HEADER = "# The settings of a subcat-torch run.\n"
CONFIG_FILENAME = "config.yaml"
MODEL_FILENAME = "model.safetensors"
METRICS_FILENAME = "metrics.json"
PREDICTIONS_FILENAME = "predictions.csv"
REPORT_FILENAME = "report.html"
SUMMARY_FILENAMES = (METRICS_FILENAME, PREDICTIONS_FILENAME, REPORT_FILENAME)
# Written last: the summary's key, then the checksum of each summary file.
MARKER_FILENAME = ".finished"
# These determine where a run executes and writes, but not its results.
EXECUTION_KEYS = ("out", "launcher", "logger", "devices", "nodes", "rank_timeout")
LOCK_POLL_SECONDS = 1


@dataclass(frozen=True)
class RunConfig:
    """The settings that determine a run's results, as recorded in config.yaml."""

    values: Mapping[str, Any]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Create it from a resolved Hydra config, omitting `EXECUTION_KEYS`."""
        return cls({key: value for key, value in config.items() if key not in EXECUTION_KEYS})

    def is_recorded_in(self, directory: Path) -> bool:
        """Return whether the config.yaml in `directory` has exactly these settings."""
        recorded = read_recorded_config(directory)
        if recorded != self.values:
            return False
        # Dictionaries compare equal in any order, but the order of features is part of a model.
        return list(recorded.get("features", ())) == list(self.values.get("features", ()))


def read_recorded_config(directory: Path) -> dict[str, Any] | None:
    """Return the settings of the last run in `directory`, or None if no run recorded any."""
    try:
        text = (directory / CONFIG_FILENAME).read_text("utf-8")
        values = yaml.safe_load(text) if text.startswith(CONFIG_HEADER) else None
    except (OSError, ValueError, yaml.YAMLError):
        return None
    return values if isinstance(values, dict) else None


def contains_results(directory: Path) -> bool:
    """Return whether `directory` has a summary file or a split's model."""
    patterns = (*SUMMARY_FILENAMES, f"split_*/{MODEL_FILENAME}")
    return any(path for pattern in patterns for path in directory.glob(pattern))


@contextmanager
def lock_run_directory(directory: Path, config: RunConfig) -> Iterator[None]:
    """Lock `directory` and record `config` in it, after waiting for a run with equal settings.

    Raises:
        InputError: The directory is in use with other settings, has results of other settings,
            or has a config.yaml that no run wrote.
    """
    _check_directory(directory, config)
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".subcat.lock")  # the kernel releases it if the process dies
    _acquire_lock(lock, directory, config)
    try:
        _check_directory(directory, config)
        if not config.is_recorded_in(directory):
            text = CONFIG_HEADER + OmegaConf.to_yaml(dict(config.values))
            with write_owned_file(directory / CONFIG_FILENAME) as temporary_path:
                temporary_path.write_bytes(text.encode())
        yield
    finally:
        lock.release()


def _check_directory(directory: Path, config: RunConfig) -> None:
    if contains_results(directory) and not config.is_recorded_in(directory):
        raise InputError(f"{directory} contains results with other settings; choose another out.")
    path = directory / CONFIG_FILENAME
    if path.is_file() and not path.read_bytes().startswith(CONFIG_HEADER.encode()):
        raise InputError(f"{path} was not written by a run; choose another out.")


def _acquire_lock(lock: FileLock, directory: Path, config: RunConfig) -> None:
    for attempt in count():
        with suppress(Timeout):
            lock.acquire(LOCK_POLL_SECONDS)  # meanwhile, the lock's owner records its settings
            return
        if read_recorded_config(directory) and not config.is_recorded_in(directory):
            raise InputError(f"A run with other settings is using {directory}; choose another out.")
        if attempt == 0:
            logger.info("Waiting for the run that is using %s.", directory)


def compute_file_checksum(path: Path) -> str | None:
    """Return the size and CRC-32 of `path`, or None unless it is a readable file."""
    crc = compute_crc32(path)
    return None if crc is None else f"{path.stat().st_size} {crc:08x}"


def mark_run_finished(directory: Path, summary_key: str) -> None:
    """Record that the summary files are complete, and describe the data with `summary_key`."""
    with write_owned_file(directory / MARKER_FILENAME) as temporary_path:
        temporary_path.write_text("\n".join([summary_key, *_list_checksums(directory)]) + "\n")


def read_summary_key(directory: Path) -> str | None:
    """Return the key that `mark_run_finished` recorded, if any."""
    return next(iter(_read_marker(directory)), None)


def is_run_finished(directory: Path) -> bool:
    """Return whether a run completed in `directory`, and its summary files are unmodified."""
    return _read_marker(directory)[1:] == _list_checksums(directory)


def _read_marker(directory: Path) -> list[str]:
    path = directory / MARKER_FILENAME
    return path.read_text("ascii", "replace").splitlines() if path.is_file() else []


def _list_checksums(directory: Path) -> list[str]:
    return [f"{name} {compute_file_checksum(directory / name)}" for name in SUMMARY_FILENAMES]
