"""Worker processes for a sweep's jobs, and their allocation of GPUs and CPU threads."""

import gc
import logging
import multiprocessing
import multiprocessing.util
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import count
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout
from loky import BrokenProcessPool, ProcessPoolExecutor, cpu_count

logger = logging.getLogger(__name__)

VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)
POLL_INTERVAL_SECONDS = 0.25
SHUTDOWN_PRIORITY = 100  # multiprocessing closes the executor's queues at priority 10


class WorkerCrashError(RuntimeError):
    """A worker process terminated during a job."""


def get_core_count() -> int:
    """Return OMP_NUM_THREADS, or else the physical cores that affinity and cgroups allow."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    return int(value) if value.isdecimal() and int(value) else cpu_count(only_physical_cores=True)


def compute_thread_limits(process_count: int) -> dict[str, str]:
    """Return environment variables that divide the cores among `process_count` processes."""
    return dict.fromkeys(THREAD_VARIABLES, str(max(1, get_core_count() // process_count)))


def list_visible_gpus() -> list[str]:
    """Return the usable GPUs, as entries of CUDA_VISIBLE_DEVICES."""
    import torch

    # Like CUDA, torch ignores the first invalid entry of the variable and all later ones.
    gpu_count = torch.cuda.device_count()
    if VISIBLE_GPUS_VARIABLE not in os.environ:
        return list(map(str, range(gpu_count)))
    entries = os.environ[VISIBLE_GPUS_VARIABLE].split(",")[:gpu_count]
    return list(dict.fromkeys(entry.strip() for entry in entries))


@contextmanager
def acquire_gpu(gpus: Sequence[str], preferred_gpu: str | None = None) -> Iterator[str]:
    """Lock one of `gpus` against the jobs of all this user's sweeps, waiting if necessary.

    A job's number cannot determine its GPU, because jobs finish out of order.
    """
    user_id = os.getuid() if hasattr(os, "getuid") else "user"  # %TEMP% is per user on Windows
    # Slurm numbers the GPUs of each allocation from 0.
    scope = f"subcat-gpus-{user_id}-{os.environ.get('SLURM_JOB_ID', 'host')}"
    lock_directory = Path(tempfile.gettempdir(), scope)
    lock_directory.mkdir(mode=0o700, exist_ok=True)
    for attempt in count():
        for gpu in sorted(gpus, key=lambda gpu: gpu != preferred_gpu):
            lock_path = lock_directory / f"{quote(gpu, safe='')}.lock"
            try:
                lock = FileLock(lock_path).acquire(blocking=False)
            except Timeout:
                continue
            with lock:
                yield gpu
            return
        if attempt == 0:
            logger.info("Waiting for a GPU that another sweep is using.")
        time.sleep(POLL_INTERVAL_SECONDS)


@cache
def exit_with_parent(parent_pid: int) -> None:
    """Start a thread that terminates this process when its parent `parent_pid` is gone."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(POLL_INTERVAL_SECONDS)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


class Worker:
    """A subprocess that runs one job at a time, so that a crash fails only that job.

    The process is reused after a successful job, because importing torch takes seconds.
    """

    def __init__(self) -> None:
        self._executor: ProcessPoolExecutor | None = None
        self._environment: dict[str, str] = {}
        # A joblib process joins its children at exit, before it runs `atexit` handlers.
        multiprocessing.util.Finalize(None, self.shut_down, exitpriority=SHUTDOWN_PRIORITY)

    def run_job[Result](
        self, job: Callable[[], Result], environment: Mapping[str, str], gpus: Sequence[str] = ()
    ) -> Result:
        """Return the result of `job`, or raise its exception.

        Args:
            job: A picklable function.
            environment: Variables to set before the process starts.
            gpus: If not empty, the job has exclusive use of one of these and sees no other.

        Raises:
            WorkerCrashError: The process exited or was killed.
        """
        previous_gpu = self._environment.get(VISIBLE_GPUS_VARIABLE)
        with acquire_gpu(gpus, previous_gpu) if gpus else nullcontext() as gpu:
            environment = {**environment, **({VISIBLE_GPUS_VARIABLE: gpu} if gpu else {})}
            if environment != self._environment:
                self.shut_down()
            if self._executor is None:
                self._environment = environment
                self._executor = ProcessPoolExecutor(
                    1, initializer=_initialize_worker, initargs=(os.getpid(),), env=environment
                )
            try:
                return self._executor.submit(_run_and_free_memory, job).result()
            except BaseException as error:
                # A CUDA error persists for the lifetime of its process.
                self.shut_down(kill=isinstance(error, KeyboardInterrupt))
                if isinstance(error, BrokenProcessPool):
                    raise WorkerCrashError(_describe_crash(error)) from None
                raise

    def shut_down(self, kill: bool = False) -> None:
        """Stop the process. The next job starts a new one."""
        executor, self._executor = self._executor, None
        if executor:
            executor.shutdown(kill_workers=kill)


@cache
def get_worker() -> Worker:
    """Return the worker of this process: the main process, a joblib process or a Slurm task."""
    return Worker()


def _initialize_worker(parent_pid: int) -> None:
    exit_with_parent(parent_pid)
    signal.signal(signal.SIGINT, lambda *_: os._exit(128 + signal.SIGINT))
    # Spawned DDP ranks inherit the start method, and would not recognize loky's.
    multiprocessing.set_start_method("spawn", force=True)


def _run_and_free_memory[Result](job: Callable[[], Result]) -> Result:
    result = job()
    if torch := sys.modules.get("torch"):
        gc.collect()
        torch.cuda.empty_cache()  # the GPU's next job may run in another process
    return result


def _describe_crash(error: BrokenProcessPool) -> str:
    # loky provides the exit code only in its message, such as "{SIGKILL(-9)}".
    match = re.search(r"\{\w+\((-?\d+)\)\}", str(error))
    if not match:
        return "The worker process terminated unexpectedly."
    if (exit_code := int(match[1])) >= 0:
        return f"The worker process exited with status {exit_code}."
    hint = ", possibly because memory ran out" if -exit_code == signal.SIGKILL else ""
    return f"The worker process was killed by signal {-exit_code}{hint}."
