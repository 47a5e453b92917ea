"""The host's share of `train.py dataset=dtd` on a GPU, measured without a GPU.

It runs the default settings with an empty cache and random weights, on generated JPEG files with
DTD's sizes and ten splits. The pipeline takes its batched GPU path, and ready results of the true
sizes replace the device's arithmetic; see ready_results.py. The target is 1.5 ms under the GIL per
image, for all splits together.

A profiling timer interrupts whichever thread is running, and counts whether it holds the GIL. The
timer follows CPU time, so other processes barely affect the result. Needs Linux and a C compiler.

Left out: the Python and the driver calls that launch the replaced kernels, whose time
gpu_counts.py estimates; Triton's compilation and self-check; CUDA's start; waiting for the GIL, the
device or the disk. Counted as CPU time, though not under the GIL: copies that a GPU would make
within its own memory, such as gathering a split's vectors.
"""

import argparse
import ctypes
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest.mock import patch

CLASS_COUNT, SIDE_RANGE, SPLIT_COUNT = 47, (300, 640), 10
TICK_SECONDS = 0.001  # the kernel may round it up to its own tick
# Python defers its own signal handlers until the main thread holds the GIL.
HANDLER_SOURCE = """
int PyGILState_Check(void);
long tick_counts[2];
void count_tick(int signal) { __sync_fetch_and_add(&tick_counts[PyGILState_Check()], 1); }
"""
# Those that a run on a GPU imports at different times.
MODULES = (
    "subcat_torch.cli.hydra_main",
    "subcat_torch.experiment.runner",
    "subcat_torch.experiment.module",
    "subcat_torch.features.descriptors.sift_batch",
    "subcat_torch.data.duplicates.keypoints",
    "timm",
)
EXCLUDED_STAGE = "excluded"


class GilMeter:
    """Attributes the process's CPU time and timer ticks to the innermost open stage."""

    def __init__(self, directory: Path):
        path = directory / "ticks.so"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path]
        subprocess.run(command, input=HANDLER_SOURCE, text=True, check=True)
        library = ctypes.CDLL(path)
        self._tick_counts = (ctypes.c_long * 2).in_dll(library, "tick_counts")
        self._stages, self._previous = ["other"], self._read_counters()
        self.totals: defaultdict[str, Counter] = defaultdict(Counter)
        ctypes.CDLL(None).signal(signal.SIGPROF, library.count_tick)
        # Lightning resets each valid signal to the handler that Python knows of.
        other_signals = signal.valid_signals() - {signal.SIGPROF}
        signal.valid_signals = lambda: other_signals
        signal.setitimer(signal.ITIMER_PROF, TICK_SECONDS, TICK_SECONDS)

    @contextmanager
    def measure(self, stage: str):
        self._update_totals()
        self._stages.append("other" if stage == "total" else stage)
        try:
            yield
        finally:
            self._update_totals()
            self._stages.pop()

    def _read_counters(self) -> Counter:
        counts = self._tick_counts
        return Counter(seconds=time.process_time(), ticks=sum(counts), gil_ticks=counts[1])

    def _update_totals(self) -> None:
        previous, self._previous = self._previous, self._read_counters()
        self.totals[self._stages[-1]] += self._previous - previous


def write_inputs(directory: Path, images_per_class: int) -> None:
    from generated_files import write_like_dtd, write_random_weights

    write_like_dtd(directory / "dtd", CLASS_COUNT, images_per_class, SIDE_RANGE, SPLIT_COUNT)
    write_random_weights(directory / "weights.safetensors", "dinov2_small")


def run_training(meter: GilMeter, inputs: Path, directory: Path) -> None:
    os.environ["SUBCAT_CACHE"] = str(directory / "cache")
    with meter.measure("imports"):
        from subcat_torch.cli.output import configure_garbage_collector

        configure_garbage_collector()  # as train.py does before it imports torch
        hydra_main, *_ = map(importlib.import_module, MODULES)
    with meter.measure(EXCLUDED_STAGE):
        from ready_results import replace_device

        replace_device(lambda: meter.measure(EXCLUDED_STAGE))
    sys.argv[1:] = ["dataset=dtd", f"dataset.root={inputs / 'dtd'}", f"out={directory / 'run'}"]
    sys.argv.append(f"backbone.weights={inputs / 'weights.safetensors'}")
    stopwatch = patch("subcat_torch.utils.progress.Stopwatch.measure", meter.measure)
    with stopwatch, redirect_stdout(None), meter.measure("other"):
        hydra_main.train()


def print_table(totals: dict[str, Counter], image_count: int) -> None:
    rows = {
        stage: (total["seconds"], total["seconds"] * total["gil_ticks"] / max(1, total["ticks"]))
        for stage, total in totals.items()
        if stage != EXCLUDED_STAGE
    }
    imports = rows.pop("imports")
    subtotal = tuple(map(sum, zip(*rows.values(), strict=True)))
    total = tuple(map(sum, zip(subtotal, imports, strict=True)))
    print(f"{SPLIT_COUNT} splits of {image_count} images")
    print(f"{'':24}{'CPU s':>8}{'GIL s':>8}{'CPU ms/image':>14}{'GIL ms/image':>14}")
    rows |= {"total without imports": subtotal, "imports": imports, "total": total}
    for stage, seconds in rows.items():
        per_image = "".join(f"{1000 * value / image_count:14.2f}" for value in seconds)
        print(f"{stage:24}{seconds[0]:8.2f}{seconds[1]:8.2f}{per_image}")
    print(__doc__[__doc__.index("\nLeft out") :], end="")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--images-per-class",
        type=int,
        default=120,
        help="a multiple of 3; below DTD's 120, fixed costs weigh more on each image",
    )
    parser.add_argument("--inputs", type=Path, help="a directory that keeps the generated files")
    arguments = parser.parse_args()
    if arguments.images_per_class < 3 or arguments.images_per_class % 3:
        parser.error(f"--images-per-class={arguments.images_per_class}: expected 3, 6, 9, ...")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        inputs = (arguments.inputs or directory).absolute() / str(arguments.images_per_class)
        if not (inputs / "weights.safetensors").exists():
            with ProcessPoolExecutor(1) as pool:  # this process must not import torch yet
                pool.submit(write_inputs, inputs, arguments.images_per_class).result()
        meter = GilMeter(directory)
        try:
            run_training(meter, inputs, directory)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    print_table(meter.totals, CLASS_COUNT * arguments.images_per_class)


if __name__ == "__main__":
    main()
