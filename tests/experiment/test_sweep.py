import os
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
import torch
from fake_job import (
    EXCEPTION_SEED,
    FINISH_LAST_SEED,
    HANG_SEED,
    INPUT_ERROR_SEED,
    KILL_PARENT_SEED,
    SIGKILL_SEED,
    create_fake_job,
)
from helpers import ROOT
from joblib.externals.loky import get_reusable_executor
from runs import (
    SUPPORT_DIRECTORY,
    build_train_overrides,
    count_calls,
    create_spy_environment,
    get_file_versions,
    list_encoded_images,
    read_csv_rows,
    read_metrics,
    start_script,
    wait_for_exit,
    wait_until,
)
from submitit.core.core import Job

from subcat_torch.cli import hydra_main
from subcat_torch.experiment.workers import acquire_gpu, list_visible_gpus

# Runs the tasks of the array in sequence, except for CANCELED_TASK.
SBATCH_SCRIPT = """#!/bin/bash
(for task in 0 1; do
  if [ $task = "$CANCELED_TASK" ]; then continue; fi
  sleep 3
  SLURM_JOB_ID=7$task SLURM_ARRAY_JOB_ID=7 SLURM_ARRAY_TASK_ID=$task bash "$1"
done) > slurm.log 2>&1 &
cp "$1" submitted.sh
echo Submitted batch job 7
"""
SRUN_SCRIPT = '#!/bin/bash\nshift 5\nexec "$@"\n'
SACCT_SCRIPT = '#!/bin/bash\nprintf "JobID|State|NodeList\\n7_$CANCELED_TASK|CANCELLED|\\n"\n'


@pytest.fixture(autouse=True)
def isolate_processes(tmp_path, monkeypatch):
    """Use separate GPU locks, and stop joblib's processes, which retain their environment."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    yield
    get_reusable_executor(reuse=True).shutdown()


@pytest.fixture
def run_sweep(subcat, monkeypatch):
    monkeypatch.setattr(hydra_main, "create_train_job", create_fake_job)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ROOT, SUPPORT_DIRECTORY))))
    return lambda *arguments, **options: subcat("train", "-m", "out=s", *arguments, **options)


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-a1,-1,3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)


def read_column(name, directory="s"):
    return [row[name] for row in read_csv_rows(Path(directory, "sweep.csv"))]


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_sweep_extracts_once_and_extends_without_refitting(subcat, textures, monkeypatch):
    for name, value in create_spy_environment().items():
        monkeypatch.setenv(name, value)
    command = ["train", "-m", *build_train_overrides(textures, splits=1), "out=s"]
    subcat(*command, "classifier=svm,subcategory", "launcher=gpus")
    assert sorted(path for _, path in list_encoded_images()) == sorted(
        map(str, textures.glob("*/*.png"))
    )
    assert count_calls("GaussianMixture.fit") == [1]
    assert count_calls("FitDriver.fit_model") == [1, 1]
    svm, fused = read_metrics("s/0"), read_metrics("s/1")
    assert svm["accuracy"] == svm["svm_accuracy"] == fused["svm_accuracy"]

    versions = get_file_versions("s", "[01]/**/[mpr]*.*")
    output = subcat(*command, "classifier=one_vs_rest,svm,subcategory").out
    assert len(versions) == 10
    assert get_file_versions("s", "[01]/**/[mpr]*.*") == versions
    assert read_column("run") == ["2", "0", "1"]
    assert float(read_column("map_mean")[2]) == fused["map"]["mean"]
    cells = [[cell.strip() for cell in line.split("|")[1:4]] for line in output.splitlines()]
    assert ["1", "subcategory", f"{fused['svm_accuracy']['mean']:.1f} (1)"] in cells


def test_sweep_isolates_failures_and_retries_them(run_sweep):
    seeds = f"seed=-1,{INPUT_ERROR_SEED},{EXCEPTION_SEED},{SIGKILL_SEED},1,2"
    stderr = run_sweep(seeds, status=1).err
    failures = stderr.partition("Error: 4 of 6 runs failed")[2].splitlines()[1:]
    causes = ["setting: seed=-1", "=invalid input", "ZeroDivisionError: a bug", "by signal 9"]
    for number, (line, cause) in enumerate(zip(failures, causes, strict=True)):
        assert line.startswith(f"  {number} seed=")
        assert cause in line
    assert read_column("accuracy_mean") == [""] * 4 + ["10"] * 2
    assert read_metrics("s/4")["pid"] == read_metrics("s/5")["pid"]
    assert (read_column("seed")[0], read_column("error")[1]) == ("'-1", "'=invalid input")
    run_sweep(seeds.replace("-1,", ""))
    assert read_column("run") == list("12345")
    assert sorted(path.name for path in Path("s").iterdir()) == [
        ".sweep.csv.subcat",
        ".sweep.svg.subcat",
        *"12345",
        *("multirun.yaml", "sweep.csv", "sweep.svg"),
    ]


def test_sweep_summary_escapes_user_text(run_sweep):
    run_sweep("classifier.C=20,60", "dataset.root==1+1,<b>&é")
    assert read_column("dataset.root") == ["'=1+1", "<b>&é"] * 2
    assert read_column("accuracy_mean") == ["20", "20", "60", "60"]
    plot_texts = ElementTree.parse("s/sweep.svg").getroot().itertext()
    assert "3 classifier.C=60 dataset.root=<b>&é" in plot_texts


def test_sweep_preserves_user_table(run_sweep):
    Path("s").mkdir()
    Path("s/sweep.csv").write_text("user data")
    assert "choose another out" in run_sweep("seed=1,2", status=1).err
    assert Path("s/sweep.csv").read_text() == "user data"


def test_sweep_resumes_directory_of_previous_release(run_sweep):
    run_sweep("seed=1,2")
    Path("s/multirun.yaml").write_text("_target_: subcat_torch.cli.multirun.PlanSweep\n")
    run_sweep("seed=2,1")
    assert read_column("run") == ["1", "0"]
    assert not list(Path("s").glob("*.bak"))


def test_sweep_uses_custom_subdirectories(run_sweep):
    run_sweep("seed=range(1,3)", "hydra.sweep.subdir=seed${seed}")
    assert read_column("run") == ["seed1", "seed2"]
    assert Path("s/seed2/metrics.json").is_file()


def test_gpus_launcher_runs_one_job_per_gpu(run_sweep, two_gpus):
    run_sweep("launcher=gpus", "hydra.launcher.n_jobs=8", f"seed={FINISH_LAST_SEED},1,2,3")
    slow_job, *other_jobs = (read_metrics(f"s/{number}") for number in range(4))
    assert {job["gpu"] for job in (slow_job, *other_jobs)} == {"5", "GPU-a1"}
    for job in other_jobs:
        assert job["gpu"] != slow_job["gpu"] or job["interval"][1] < slow_job["interval"][0]
    assert {job["thread_count"] for job in other_jobs} == {"1"}


def test_gpus_launcher_skips_gpu_locked_by_another_sweep(run_sweep, subcat, two_gpus):
    with acquire_gpu(list_visible_gpus(), preferred_gpu="5"):
        subcat("train", "-m", "launcher=gpus", "seed=1,2")
    (directory,) = Path("runs").iterdir()
    assert [read_metrics(directory / number)["gpu"] for number in "01"] == ["GPU-a1"] * 2


def test_gpus_launcher_reports_dead_joblib_process_and_resumes(run_sweep, two_gpus):
    overrides = "launcher=gpus", f"seed={KILL_PARENT_SEED},1"
    assert f"0 seed={KILL_PARENT_SEED}: The job did not" in run_sweep(*overrides, status=1).err
    run_sweep(*overrides)
    assert read_column("error") == ["", ""]


def test_gpus_launcher_divides_cores_on_cpu(run_sweep, two_gpus, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    overrides = "launcher=gpus", "device=cpu", f"seed={SIGKILL_SEED},1"
    assert "1 of 2" in run_sweep(*overrides, status=1).err
    assert read_metrics("s/1")["thread_count"] == "3"


@pytest.mark.parametrize(
    ("launcher", "signal_number", "expected_status"),
    [("plain", signal.SIGKILL, -9), ("gpus", signal.SIGKILL, -9), ("plain", signal.SIGINT, 130)],
)
def test_workers_exit_with_main_process(run_sweep, launcher, signal_number, expected_status):
    overrides = "-m", f"launcher={launcher}", "device=cpu", f"seed={HANG_SEED},1", "out=s"
    # A shell's background job ignores SIGINT, and its children would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start_script(*overrides, script=SUPPORT_DIRECTORY / "fake_job.py")
    signal.signal(signal.SIGINT, previous_handler)
    wait_until(lambda: Path("s/0/config.yaml").exists() or process.poll() is not None)
    worker_and_parent = list(map(int, Path(f"attempt-{HANG_SEED}").read_text().split()))
    process.send_signal(signal_number)
    assert wait_for_exit(process)[0] == expected_status
    wait_until(lambda: not any(map(is_running, worker_and_parent)))


def test_submitit_local_launcher_isolates_killed_job(run_sweep):
    overrides = "launcher=slurm", "hydra/launcher=submitit_local", f"seed={SIGKILL_SEED},1"
    assert "0 seed=103: The worker process was killed" in run_sweep(*overrides, status=1).err
    assert read_column("accuracy_mean") == ["", "10"]


def test_slurm_launcher_submits_array_and_waits_after_cancellation(
    run_sweep, tmp_path, monkeypatch
):
    for name, text in {"sbatch": SBATCH_SCRIPT, "srun": SRUN_SCRIPT, "sacct": SACCT_SCRIPT}.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CANCELED_TASK", "0")
    monkeypatch.setattr(Job, "_results_timeout_s", 0)
    overrides = "launcher=slurm", "hydra.launcher.partition=gpu", "devices=2", "seed=1,2"
    assert "0 seed=1: The job did not finish" in run_sweep(*overrides, status=1).err
    assert read_column("accuracy_mean") == ["", "10"]
    script = Path("submitted.sh").read_text()
    flags = "array=0-1%2 gpus-per-node=2 ntasks-per-node=1 cpus-per-task=8 mem=32GB time=240"
    for flag in [*flags.split(), "partition=gpu", "job-name=subcat"]:
        assert f"#SBATCH --{flag}\n" in script
    assert f"{sys.executable} -u -m submitit.core._submit" in script
