"""The entry points of train.py and eval.py: a single run, or a sweep through Hydra's callbacks."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from subcat_torch.cli.output import configure_garbage_collector, handle_cli_errors
from subcat_torch.cli.overrides import prepare_overrides
from subcat_torch.config.compose import (
    CONFIG_DIRECTORY,
    list_model_keys,
    parse_model_settings,
    resolve_config,
)
from subcat_torch.config.model import ModelSettings
from subcat_torch.config.run import EvalSettings, TrainSettings
from subcat_torch.errors import InputError, get_first_line
from subcat_torch.experiment.run_directory import RunConfig
from subcat_torch.experiment.sweep import (
    PLOT_FILENAME,
    TABLE_FILENAME,
    Sweep,
    format_sweep_table,
    write_sweep_summary,
)
from subcat_torch.experiment.workers import (
    VISIBLE_GPUS_VARIABLE,
    WorkerCrashError,
    exit_with_parent,
    get_worker,
)
from subcat_torch.utils.progress import configure_logging
from subcat_torch.utils.text import format_count

logger = logging.getLogger(__name__)

# A picklable run with validated settings. It returns the results table, except on nodes 1 and up.
type Job = Callable[[], str | None]
type JobFactory = Callable[[Mapping[str, Any]], Job]


def train() -> None:
    """Run train.py with the overrides in `sys.argv`."""
    _run_hydra("train", create_train_job)


def evaluate() -> None:
    """Run eval.py with the overrides in `sys.argv`."""
    _run_hydra("eval", create_eval_job)


def create_train_job(config: Mapping[str, Any]) -> Job:
    """Validate a resolved conf/train.yaml, without importing torch."""
    model_settings, model_keys = parse_model_settings(config), list_model_keys()
    settings = TrainSettings.parse({k: v for k, v in config.items() if k not in model_keys})
    return partial(_run_training, settings, model_settings, RunConfig.from_config(config))


def create_eval_job(config: Mapping[str, Any]) -> Job:
    """Validate a resolved conf/eval.yaml, without importing torch."""
    return partial(_run_evaluation, EvalSettings.parse(config), RunConfig.from_config(config))


def _run_training(
    settings: TrainSettings, model_settings: ModelSettings, config: RunConfig
) -> str | None:
    from subcat_torch.experiment.runner import run_training

    return run_training(settings, model_settings, config)


def _run_evaluation(settings: EvalSettings, config: RunConfig) -> str | None:
    from subcat_torch.experiment.runner import run_evaluation

    return run_evaluation(settings, config)


def _run_hydra(config_name: str, create_job: JobFactory) -> None:
    def run_task(config: DictConfig) -> str | None:
        is_sweep = HydraConfig.get().mode == RunMode.MULTIRUN
        return (_run_sweep_job if is_sweep else _run_single_job)(config, create_job)

    configure_logging()
    configure_garbage_collector()
    allowed_targets = [f"{__name__}.{SweepCallback.__name__}"]
    with handle_cli_errors():
        sys.argv[1:] = prepare_overrides(sys.argv[1:])
        hydra.main(str(CONFIG_DIRECTORY), config_name, execution_whitelist=allowed_targets)(
            run_task
        )()


def _resolve_job_config(config: DictConfig) -> dict[str, Any]:
    try:
        return resolve_config(config)
    except OmegaConfBaseException as error:
        raise InputError(get_first_line(error)) from None


@handle_cli_errors()
def _run_single_job(config: DictConfig, create_job: JobFactory) -> None:
    job = create_job(_resolve_job_config(config))
    if config.launcher.kind != "plain":
        raise InputError(f"launcher={config.launcher.kind} runs the jobs of a sweep; add -m.")
    if table := job():
        print(table)


def _run_sweep_job(config: DictConfig, create_job: JobFactory) -> str:
    """Return the job's error message, or "". An exception would make Hydra drop later jobs."""
    configure_logging()  # this may be a joblib process or a Slurm task
    hydra_config = HydraConfig.get()
    directory, environment = Path(hydra_config.runtime.output_dir), dict(hydra_config.job.env_set)
    gpus = []
    if config.launcher.kind == "gpus" and VISIBLE_GPUS_VARIABLE in environment:
        gpus = environment[VISIBLE_GPUS_VARIABLE].split(",")
    try:
        job = create_job(_resolve_job_config(config) | {"out": directory})
        error = get_worker().run_job(partial(_run_in_worker, job), environment, gpus)
    except (InputError, OSError, WorkerCrashError) as cause:
        error = get_first_line(cause)
    if error:
        get_worker().shut_down()
        logger.error("Run %s failed: %s", directory.name, error)
    return error


def _run_in_worker(job: Job) -> str:
    configure_logging()
    configure_garbage_collector()
    try:
        with handle_cli_errors():
            print(job(), flush=True)
    except SystemExit as error:
        return str(error.code).removeprefix("Error: ")
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {get_first_line(error)}"
    return ""


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Hydra turns a callback's exceptions into warnings, but propagates SystemExit."""
    try:
        with handle_cli_errors():
            yield
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(f"Error: {error}")
    except Exception:
        sys.exit(traceback.format_exc())


class SweepCallback(Callback):
    """Plans a multirun, records each job's status and prints the summary. See conf/run.yaml."""

    def __init__(self) -> None:
        self._sweep: Sweep | None = None
        self._main_pid = os.getpid()

    @_exit_on_error()
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Assign the jobs' directories and resources."""
        self._sweep = Sweep(config)

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        """Tie a joblib process to the lifetime of the main process."""
        if self._sweep:
            self._sweep.record_job_start()
            if config.launcher.kind == "gpus" and os.getppid() == self._main_pid:
                exit_with_parent(self._main_pid)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        """Record the job's status."""
        if self._sweep and job_return.status == JobStatus.COMPLETED:
            directory = Path(config.hydra.runtime.output_dir)
            self._sweep.record_job_end(config.hydra.job.num, directory, job_return.return_value)

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        """Write and print the summary, and exit with status 1 if a job failed."""
        if not self._sweep:
            return
        launcher_error = sys.exception()  # Hydra calls this hook in a `finally` block
        try:
            if self._sweep.has_started and isinstance(launcher_error, Exception | None):
                if launcher_error:
                    logger.error("The launcher failed: %s", get_first_line(launcher_error))
                _summarize_sweep(self._sweep)
        finally:
            get_worker().shut_down()
            self._sweep.delete_status_files()


@_exit_on_error()
def _summarize_sweep(sweep: Sweep) -> None:
    results = sweep.collect_results()
    print(format_sweep_table(results), flush=True)
    write_sweep_summary(results, sweep.directory)
    table_path, plot_path = sweep.directory / TABLE_FILENAME, sweep.directory / PLOT_FILENAME
    print(f"The table and the plot are {table_path} and {plot_path}")
    if failures := [f"  {r.label}: {r.error.splitlines()[0]}" for r in results if r.error]:
        headline = f"{len(failures)} of {format_count(len(results), 'run')} failed"
        raise InputError("\n".join([f"{headline}; the same command retries them.", *failures]))
