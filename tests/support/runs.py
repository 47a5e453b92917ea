"""Start train.py, and read a run's files."""

import csv
import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
from helpers import ROOT, SMALL_CODEBOOK
from safetensors.torch import load_file

SUPPORT_DIRECTORY = Path(__file__).parent
SMALL_CODEBOOK_OVERRIDES = [f"codebook.{key}={value}" for key, value in SMALL_CODEBOOK.items()]
TIMEOUT_SECONDS = 300
SPY_LOG = Path("calls.log")


def build_train_overrides(root, splits="[1,2,3]"):
    """Return the overrides of a fast run on random halves of the images in `root`."""
    dataset = ["dataset=fmd", f"dataset.root={root}", f"splits={splits}"]
    return [*dataset, *SMALL_CODEBOOK_OVERRIDES, "features=ifv", "orientations=1", "device=cpu"]


def build_backbone_overrides(weights_path):
    return ["backbone=resnet10t", f"backbone.weights={weights_path}", "backbone.size=32"]


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_predictions(directory):
    return read_csv_rows(Path(directory, "predictions.csv"))


def read_metrics(directory):
    return json.loads(Path(directory, "metrics.json").read_text())


def get_file_versions(directory, pattern="split_*/model.safetensors"):
    """Return each file's inode and modification time, which change when it is rewritten."""
    return {p: (p.stat().st_ino, p.stat().st_mtime_ns) for p in Path(directory).glob(pattern)}


def assert_same_results(actual_directory, expected_directory, tolerance=0):
    directories = actual, expected = Path(actual_directory), Path(expected_directory)
    names, expected_names = ({p.relative_to(d) for p in d.rglob("*")} for d in directories)
    assert names == expected_names
    for name in ("predictions.csv", "report.html", "config.yaml"):
        assert (actual / name).read_bytes() == (expected / name).read_bytes(), name
    metrics = read_metrics(expected) | {"seconds": ANY}
    metrics["calibration_error"] = pytest.approx(metrics["calibration_error"], abs=tolerance)
    assert read_metrics(actual) == metrics, (read_metrics(actual), metrics)
    for name in (name for name in names if name.suffix == ".safetensors"):
        models = (load_file(directory / name) for directory in directories)
        torch.testing.assert_close(*models, atol=tolerance, rtol=0)


def create_spy_environment(**fault):
    """Return the variables that load spy/sitecustomize.py into new processes.

    Args:
        **fault: The trigger is `function` (a qualified name) or `renamed_path` (a suffix),
            optionally only on `local_rank`, and after `skip_count` occurrences. It blocks until
            the path `wait_for` exists. The effect is `delay_seconds`, `signal` (a name) or
            `error` (the message of an OSError).
    """
    settings = {"log": str(SPY_LOG.absolute()), "fault": fault}
    paths = [str(SUPPORT_DIRECTORY / "spy"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "SPY": json.dumps(settings)}


def count_calls(function):
    """Return the number of calls to `function` in each process that made any, in sorted order."""
    calls = map(json.loads, SPY_LOG.read_text().splitlines())
    return sorted(Counter(pid for pid, name, _ in calls if name == function).values())


def list_encoded_images():
    """Return (process ID, path) for each image that went through `predict_step`."""
    calls = map(json.loads, SPY_LOG.read_text().splitlines())
    return [(pid, path) for pid, _, image_paths in calls for path in image_paths]


def start_script(*arguments, script=ROOT / "train.py", **variables):
    command, pipe = [sys.executable, script, *arguments], subprocess.PIPE
    environment = os.environ | variables
    return subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True)


def wait_for_exit(process):
    """Return the exit status, standard output and standard error."""
    try:
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    return process.returncode, stdout, stderr


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def create_node_environments():
    """Return the variables of two nodes on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    common |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    return [common | {"NODE_RANK": rank} for rank in "01"]
