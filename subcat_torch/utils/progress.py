"""Logging, progress bars and stage timings."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

# tqdm's own lock is a semaphore, which Python reports as leaked when a sweep's worker exits.
tqdm.set_lock(threading.RLock())


PACKAGE_LOGGER = logging.getLogger("subcat_torch")


class ProgressAwareHandler(logging.Handler):
    """Writes messages to the current standard error, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Write one record."""
        tqdm.write(self.format(record), file=sys.stderr)


def configure_logging() -> None:
    """Show the package's messages and progress bars on standard error. For entry points."""
    PACKAGE_LOGGER.handlers = [ProgressAwareHandler()]
    PACKAGE_LOGGER.setLevel(logging.INFO)
    PACKAGE_LOGGER.propagate = False


def create_progress_bar(
    description: str, total: int | None, unit: str, disable: bool = False, **options: Any
) -> tqdm:
    """Return a bar that appears after one second, if the package logs at level INFO."""
    interval = 0.2 if sys.stderr.isatty() else 10  # a log file keeps every redraw
    options |= {"disable": disable or not PACKAGE_LOGGER.isEnabledFor(logging.INFO)}
    return tqdm(desc=description, total=total, unit=unit, delay=1, mininterval=interval, **options)


class Stopwatch:
    """Wall-clock seconds, summed by stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def measure(self, name: str) -> Iterator[None]:
        """Add the duration of the block to the stage `name`."""
        start = time.perf_counter()
        yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start
