"""Writes on a thread: their order, their bound and their errors."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event

import pytest

from subcat_torch.experiment.background_writer import MAX_PENDING_WRITES, BackgroundWriter


def test_full_queue_blocks_and_writes_keep_their_order():
    is_released, written = Event(), []
    with BackgroundWriter() as writer, ThreadPoolExecutor(1) as pool:
        writer.submit(partial(is_released.wait, 60))
        for index in range(1, MAX_PENDING_WRITES):
            writer.submit(partial(written.append, index))
        blocked = pool.submit(writer.submit, partial(written.append, MAX_PENDING_WRITES))
        with pytest.raises(TimeoutError):
            blocked.result(0.05)
        assert not written
        is_released.set()
    assert written == list(range(1, MAX_PENDING_WRITES + 1))


def test_failed_write_cancels_later_ones_and_is_raised():
    is_released, written = Event(), []

    def fail_write():
        is_released.wait(60)
        raise OSError("disk error")

    with pytest.raises(OSError, match="disk error"), BackgroundWriter() as writer:
        writer.submit(fail_write)
        writer.submit(partial(written.append, "result"))
        is_released.set()
    assert not written


def test_pending_writes_complete_after_an_error_of_the_caller():
    is_released, written = Event(), []
    with pytest.raises(KeyboardInterrupt), BackgroundWriter() as writer:
        writer.submit(partial(is_released.wait, 0.05))
        writer.submit(partial(written.append, "result"))
        raise KeyboardInterrupt
    assert written == ["result"]
