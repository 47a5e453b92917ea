"""Time subprocesses. Imports are minimal, as a child's peak memory starts at its parent's."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

SUBCAT = Path(sys.executable).with_name("subcat")


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    output: str

    def __str__(self):
        score = "".join(f", {match}" for match in re.findall(r"accuracy ([\d.]+%)", self.output))
        return f"{self.seconds:.1f} s, {self.gigabytes:.2f} GB{score}"


def measure_command(*command):
    start, command = time.perf_counter(), list(map(str, command))
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed with wait status {status}.")
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, output)
