"""A sweep job that does not import torch. Its seed selects a behavior, and C is its accuracy."""

import json
import os
import signal
import time
from functools import partial
from pathlib import Path

from subcat_torch.cli.hydra_main import create_train_job
from subcat_torch.errors import InputError
from subcat_torch.experiment.run_directory import lock_run_directory

# All but the last apply only to the first attempt.
INPUT_ERROR_SEED, EXCEPTION_SEED, SIGKILL_SEED, KILL_PARENT_SEED, HANG_SEED = range(101, 106)
FINISH_LAST_SEED = 106


def create_fake_job(config):
    settings, _, run_config = create_train_job(config).args
    return partial(run_fake_job, settings.out, run_config)


def run_fake_job(directory, config):
    seed = config.values["seed"]
    attempt_path = Path(f"attempt-{seed}")
    is_first_attempt = not attempt_path.exists()
    attempt_path.write_text(f"{os.getpid()} {os.getppid()}")
    with lock_run_directory(directory, config):
        if is_first_attempt:
            _inject_failure(seed)
        start = time.monotonic_ns()
        while seed == FINISH_LAST_SEED and len(list(directory.parent.glob("*/metrics.json"))) < 3:
            time.sleep(0.05)
        score = {"mean": config.values["classifier"]["C"], "std": 0, "splits": [50]}
        metrics = dict.fromkeys(("accuracy", "svm_accuracy", "map"), score) | {
            "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "thread_count": os.environ.get("OMP_NUM_THREADS"),
            "pid": os.getpid(),
            "interval": (start, time.monotonic_ns()),
        }
        (directory / "metrics.json").write_text(json.dumps(metrics))
    return f"Results are in {directory}"


def _inject_failure(seed):
    if seed == INPUT_ERROR_SEED:
        raise InputError("=invalid input")
    if seed == EXCEPTION_SEED:
        raise ZeroDivisionError("a bug")
    if seed == SIGKILL_SEED:
        os.kill(os.getpid(), signal.SIGKILL)
    if seed == KILL_PARENT_SEED:
        os.kill(os.getppid(), signal.SIGKILL)
    if seed in (KILL_PARENT_SEED, HANG_SEED):
        signal.pause()


if __name__ == "__main__":
    import fake_job

    from subcat_torch.cli import hydra_main

    hydra_main.create_train_job = fake_job.create_fake_job
    hydra_main.train()
