"""Subprocesses, polling and file damage, for tests of concurrency and faults."""

import os
import subprocess
import sys
import time
from pathlib import Path

SUPPORT_DIRECTORY = Path(__file__).resolve().parent
TIMEOUT_SECONDS = 120


def start_script(script, *arguments, launcher=(), **options):
    """Start Python on the source text `script`, through the command prefix `launcher`."""
    python_path = os.pathsep.join(map(str, (SUPPORT_DIRECTORY.parents[1], SUPPORT_DIRECTORY)))
    environment = os.environ | {"PYTHONPATH": python_path, "OMP_NUM_THREADS": "1"}
    command = [*launcher, sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, **options)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def list_temp_files(directory):
    return list(directory.rglob("*.partial*"))


def flip_bit(content, offset):
    """Return `content` with one bit of the byte at `offset` inverted."""
    modified = bytearray(content)
    modified[offset] ^= 0x40
    return bytes(modified)
