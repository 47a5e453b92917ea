"""Write a run's files on a thread, while the next split is computed."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

MAX_PENDING_WRITES = 3  # two models, and the result between them


class BackgroundWriter:
    """Runs writes in order, and none after one has failed. Use it as a context manager.

    Its exit waits for the pending writes also after an error, so that no finished split is lost.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()
        self._has_failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._pool.shutdown()
        if error[0] is None:
            self.wait()

    def submit(self, write: Callable[[], None]) -> None:
        """Queue `write`, blocking while the queue is full. Raises the error of an earlier write."""
        self.wait(0 if self._has_failed else MAX_PENDING_WRITES - 1)
        self._pending.append(self._pool.submit(self._run_write, write))

    def wait(self, max_pending: int = 0) -> None:
        """Block until at most `max_pending` writes remain, and raise the error of a failed one."""
        while len(self._pending) > max_pending:
            self._pending.popleft().result()

    def _run_write(self, write: Callable[[], None]) -> None:
        if not self._has_failed:
            try:
                write()
            except BaseException:
                self._has_failed = True
                raise
