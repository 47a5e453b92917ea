"""A thread pool that respects torch's thread count."""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

PREFETCH_PER_THREAD = 4

_STARTUP_LOCK = threading.Lock()
# By worker count. Starting threads would take much of a short call.
_idle_pools: defaultdict[int, list[ThreadPoolExecutor]] = defaultdict(list)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_pools.clear)  # a child has none of their threads


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], prefetch_count: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, using `torch.get_num_threads()` threads.

    At most `prefetch_count` results, by default `PREFETCH_PER_THREAD` per thread, are computed
    ahead of the consumer. Each worker limits torch to one thread, so nested calls run inline and
    the cores are not oversubscribed. A collection of one item runs on the calling thread.
    """
    thread_count = torch.get_num_threads()
    if thread_count == 1 or (isinstance(items, Sized) and len(items) <= 1):
        yield from map(function, items)
        return
    try:
        pool = _idle_pools[thread_count].pop()
    except IndexError:
        pool = _start_pool(thread_count)
    pending: deque[Future[Result]] = deque()

    def pop_result() -> Result:
        pending[0].result()  # if this is interrupted, the task is still awaited below
        return pending.popleft().result()

    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > (prefetch_count or PREFETCH_PER_THREAD * thread_count):
                yield pop_result()
        while pending:
            yield pop_result()
    finally:
        wait([future for future in pending if not future.cancel()])
        _idle_pools[thread_count].append(pool)


def _start_pool(worker_count: int) -> ThreadPoolExecutor:
    """A worker's limit also becomes the default of new threads, so restore that immediately."""
    pool, barrier = ThreadPoolExecutor(worker_count), threading.Barrier(worker_count + 1)

    def use_one_thread() -> None:
        # torch initializes a thread on its first query, which would reset a limit set before it.
        torch.get_num_threads()
        torch.set_num_threads(1)
        barrier.wait()

    with _STARTUP_LOCK:
        thread_count = torch.get_num_threads()
        try:
            for _ in range(worker_count):
                pool.submit(use_one_thread)
            barrier.wait()
        except BaseException:
            barrier.abort()
            raise
        finally:
            torch.set_num_threads(thread_count)
    return pool
