"""A Hydra multirun: each job's directory and resources, its status, and the summary files."""

import csv
import json
import shutil
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count, product
from pathlib import Path
from typing import Any, NamedTuple

from hydra import compose
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from subcat_torch.config.compose import resolve_config
from subcat_torch.errors import InputError
from subcat_torch.experiment.run_directory import METRICS_FILENAME, RunConfig, contains_results
from subcat_torch.experiment.tables import format_markdown_table, format_metric
from subcat_torch.experiment.workers import (
    VISIBLE_GPUS_VARIABLE,
    compute_thread_limits,
    get_core_count,
    list_visible_gpus,
)
from subcat_torch.report.plots import SweepRow, render_sweep_plot
from subcat_torch.report.text import escape_unprintable
from subcat_torch.utils.files import write_atomically
from subcat_torch.utils.manifests import back_up_file, write_owned_file
from subcat_torch.utils.text import escape_csv_formula

TABLE_FILENAME = "sweep.csv"
PLOT_FILENAME = "sweep.svg"
HYDRA_RECORD_FILENAME = "multirun.yaml"
# The callback's name identifies a multirun.yaml as ours. The second is that of release 0.4.
RECORD_SIGNATURES = (
    b"_target_: subcat_torch.cli.hydra_main.SweepCallback",
    b"_target_: subcat_torch.cli.multirun.PlanSweep",
)
DEFAULT_SUBDIRECTORY = "${hydra.job.num}"
METRIC_TITLES = {"svm_accuracy": "SVM", "accuracy": "accuracy", "map": "mAP"}
MAX_CPU_JOBS = 4  # each needs the memory of a run, and one job already uses many cores
MISSING_STATUS_ERROR = "The job did not finish: it was canceled, or its launcher process died."


class SweepResult(NamedTuple):
    """One job's row in the summary."""

    name: str  # of its directory
    varied_settings: Mapping[str, str]  # its values of the keys in which the jobs differ
    metrics: Mapping[str, Any]  # empty if it failed
    error: str

    @property
    def label(self) -> str:
        """The name, followed by the varied settings."""
        settings = (f"{key}={value}" for key, value in self.varied_settings.items())
        return escape_unprintable(" ".join([self.name, *settings]))


class Sweep:
    """The jobs of a multirun. Hydra's launcher pickles it to the processes that run them.

    Args:
        config: The multirun's config. The constructor adds the Hydra overrides from which each
            job gets its directory and its environment.

    Raises:
        InputError: A job cannot run under the launcher, or a user's file would be replaced.
    """

    def __init__(self, config: DictConfig):
        self.directory = Path(config.hydra.sweep.dir).absolute()
        # A launcher returns no results if it loses one job, so each job writes a status file.
        self._status_directory = self.directory / f".jobs-{uuid.uuid4().hex}"
        job_overrides = _expand_overrides(config)
        job_configs = [_compose_job(config, overrides) for overrides in job_overrides]
        for job_config in job_configs:
            _check_job(job_config, config.launcher.kind)
        _protect_existing_files(self.directory)
        self._varied_settings = _find_varied_settings(job_overrides)
        self._names = list(map(str, range(len(job_configs))))

        overrides = []
        sweep_config: Any = OmegaConf.to_container(config.hydra.sweep)
        if sweep_config["subdir"] == DEFAULT_SUBDIRECTORY:
            self._names = _assign_directories(job_configs, self.directory)
            overrides += [
                f"++hydra.callbacks.sweep.directories={self._names}",
                "hydra.sweep.subdir='${hydra.callbacks.sweep.directories.${hydra.job.num}}'",
            ]
        with read_write(config.hydra):
            if config.launcher.kind == "gpus":
                overrides += _allocate_resources(job_configs, config.hydra.launcher)
            config.hydra.overrides.hydra.extend(overrides)

        self._submitit_directory: Path | None = None
        if config.hydra.launcher._target_.endswith("SlurmLauncher"):
            self._submitit_directory = Path(config.hydra.launcher.submitit_folder).parent
        self._previous_slurm_jobs = self._list_slurm_jobs()

    @property
    def has_started(self) -> bool:
        """Whether any job has started or been submitted to Slurm."""
        return self._status_directory.exists() or bool(
            self._list_slurm_jobs() - self._previous_slurm_jobs
        )

    def record_job_start(self) -> None:
        """Make `has_started` true in all processes."""
        self._status_directory.mkdir(exist_ok=True)

    def record_job_end(self, job_index: int, job_directory: Path, error: str) -> None:
        """Write the status file of a job. `error` is empty if it succeeded."""
        with suppress(OSError):
            job_directory.rmdir()  # Hydra creates it before the job validates its settings
        is_inside = job_directory.is_relative_to(self.directory)
        name = job_directory.relative_to(self.directory) if is_inside else job_directory
        with suppress(OSError), write_atomically(self._status_directory / str(job_index)) as path:
            path.write_text(json.dumps({"name": str(name), "error": error}))

    def collect_results(self) -> list[SweepResult]:
        """Wait for all jobs, and return their results in the order of the job numbers."""
        # Hydra stops waiting at the first job that Slurm cancels, while the others continue.
        for job_directory in sorted(self._list_slurm_jobs() - self._previous_slurm_jobs):
            from submitit import SlurmJob

            SlurmJob(job_directory, job_directory.name).wait()
        return [self._read_result(index) for index in range(len(self._names))]

    def delete_status_files(self) -> None:
        """Delete the files from which `collect_results` reads."""
        shutil.rmtree(self._status_directory, ignore_errors=True)

    def _read_result(self, job_index: int) -> SweepResult:
        status = {"name": self._names[job_index], "error": MISSING_STATUS_ERROR}
        with suppress(FileNotFoundError):
            status = json.loads((self._status_directory / str(job_index)).read_text())
        name, error, metrics = status["name"], status["error"], {}
        if not error:  # a failed job's directory may have the metrics of a previous run
            try:
                metrics = json.loads((self.directory / name / METRICS_FILENAME).read_text())
            except (OSError, ValueError) as cause:
                error = f"Cannot read {METRICS_FILENAME}: {cause}"
        return SweepResult(name, self._varied_settings[job_index], metrics, error)

    def _list_slurm_jobs(self) -> set[Path]:
        if self._submitit_directory is None:
            return set()
        return {path.parent for path in self._submitit_directory.glob("*/*_submitted.pkl")}


def _expand_overrides(config: DictConfig) -> list[tuple[str, ...]]:
    """Return each job's overrides: the Cartesian product of the values, in Hydra's order."""
    arguments = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
    arguments += OmegaConf.to_container(config.hydra.overrides.task)  # type: ignore[arg-type]
    choices = {}
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    for override in parser.parse_overrides(arguments):
        key = override.get_key_element()
        if not override.is_sweep_override():
            choices[key] = [f"{key}={override.get_value_element_as_str()}"]
        elif override.is_discrete_sweep():
            choices[key] = [f"{key}={value}" for value in override.sweep_string_iterator()]
        else:
            raise InputError(f"{override.input_line}: expected a list of values or a range.")
    return list(product(*choices.values()))


def _compose_job(config: DictConfig, overrides: Sequence[str]) -> dict[str, Any]:
    composed = compose(config.hydra.job.config_name, list(overrides))
    try:
        return resolve_config(composed)
    except OmegaConfBaseException:
        return {}  # the job will report the error, and the other jobs will run


def _find_varied_settings(job_overrides: Sequence[Sequence[str]]) -> list[dict[str, str]]:
    def format_value(override: Override) -> str:
        value = override.value()
        return value if isinstance(value, str) else override.get_value_element_as_str()

    parser = OverridesParser.create()
    jobs = [
        {parsed.key_or_group: format_value(parsed) for parsed in parser.parse_overrides(list(job))}
        for job in job_overrides
    ]
    keys = [key for key in jobs[0] if len({job[key] for job in jobs}) > 1]
    return [{key: job[key] for key in keys} for job in jobs]


def _check_job(config: Mapping[str, Any], launcher: str) -> None:
    if (node_count := config.get("nodes", 1)) != 1:
        raise InputError(
            f"nodes={node_count}: a sweep's jobs run on one node each; omit nodes or -m."
        )
    device_count, device = config.get("devices", 1), str(config.get("device"))
    if launcher == "gpus" and (device_count != 1 or device.startswith("cuda:")):
        raise InputError(
            f"launcher=gpus gives each job one GPU, got devices={device_count} device={device}."
            f" Omit devices and device=cuda:N, and select the GPUs with {VISIBLE_GPUS_VARIABLE}."
        )


def _protect_existing_files(directory: Path) -> None:
    record_path = directory / HYDRA_RECORD_FILENAME
    if not record_path.exists():
        for path in (directory / TABLE_FILENAME, directory / PLOT_FILENAME):
            if path.exists():
                raise InputError(f"{path} was not written by a sweep; choose another out.")
    elif not any(signature in record_path.read_bytes() for signature in RECORD_SIGNATURES):
        back_up_file(record_path)  # Hydra overwrites it unconditionally


def _assign_directories(job_configs: Sequence[Mapping[str, Any]], directory: Path) -> list[str]:
    """Give each job the directory with its settings, or else the lowest number without results."""
    existing = [path.name for path in directory.glob("*") if path.name.isdecimal()]
    existing.sort(key=int)
    assigned: list[str | None] = []
    for config in map(RunConfig.from_config, job_configs):
        candidates = (name for name in existing if name not in assigned)
        matches = (name for name in candidates if config.is_recorded_in(directory / name))
        assigned.append(next(matches, None))
    unassigned = (name for name in map(str, count()) if name not in assigned)
    unused = (name for name in unassigned if not contains_results(directory / name))
    return [name or next(unused) for name in assigned]


def _allocate_resources(
    job_configs: Sequence[Mapping[str, Any]], launcher: DictConfig
) -> list[str]:
    """Set `launcher.n_jobs`, and return the overrides that give the jobs their environment."""
    needs_gpu = any(config.get("device") != "cpu" for config in job_configs)
    gpus = list_visible_gpus() if needs_gpu else []
    requested_count = launcher.get("n_jobs", -1)
    if requested_count < 1:
        requested_count = len(gpus) or MAX_CPU_JOBS
    concurrency = min(requested_count, len(gpus) or get_core_count(), len(job_configs))
    environment = compute_thread_limits(concurrency)
    if gpus:
        environment[VISIBLE_GPUS_VARIABLE] = ",".join(gpus)
    overrides = [f"++hydra.job.env_set.{name}='{value}'" for name, value in environment.items()]
    if "n_jobs" in launcher:
        # Hydra rejects a job whose launcher config differs from that of the multirun.
        launcher.n_jobs = concurrency
        overrides.append(f"hydra.launcher.n_jobs={concurrency}")
    return overrides


def format_sweep_table(results: Sequence[SweepResult]) -> str:
    """Return a Markdown table with one row per job."""
    rows = [
        [
            result.name,
            *map(escape_unprintable, result.varied_settings.values()),
            *(
                "failed" if result.error else format_metric(result.metrics[n])
                for n in METRIC_TITLES
            ),
        ]
        for result in results
    ]
    headers = ["run", *results[0].varied_settings, *METRIC_TITLES.values()]
    return f"Percent ± its deviation (splits).\n\n{format_markdown_table(headers, rows)}"


def write_sweep_summary(results: Sequence[SweepResult], directory: Path) -> None:
    """Write sweep.csv and sweep.svg to `directory`."""
    ablations = [name for r in results for name in r.metrics if name.endswith("_only_accuracy")]
    columns = list(product(dict.fromkeys([*METRIC_TITLES, *ablations]), ("mean", "std")))
    with (
        write_owned_file(directory / TABLE_FILENAME) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        setting_names = map(escape_csv_formula, results[0].varied_settings)
        writer.writerow(["run", *setting_names, *map("_".join, columns), "error"])
        for result in results:
            texts = map(escape_csv_formula, (result.name, *result.varied_settings.values()))
            scores = [result.metrics.get(name, {}).get(field, "") for name, field in columns]
            writer.writerow([*texts, *scores, escape_csv_formula(result.error)])
    rows = [
        SweepRow(r.label, r.metrics.get("accuracy"), r.metrics.get("svm_accuracy")) for r in results
    ]
    with write_owned_file(directory / PLOT_FILENAME) as temporary_path:
        temporary_path.write_bytes(render_sweep_plot(rows).encode())
