"""Time two whole commands in this checkout and in another, alternately, each from an empty cache.

Create the other with `git worktree add DIRECTORY COMMIT`. Numba's code is compiled beforehand.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from commands import measure_command
from own_images import copy_images

ROOT = Path(__file__).resolve().parents[1]
SUBCAT_SCRIPT = "from subcat_torch.cli.command import main; main()"


def measure_training(python, root, dtd, output_directory):
    overrides = "dataset=dtd", f"dataset.root={dtd}", "splits=[1]", "features=ifv"
    cost = measure_command(python, root / "train.py", *overrides, f"out={output_directory}")
    stages = json.loads((output_directory / "metrics.json").read_text())["seconds"]
    return cost, stages


def measure_fit(python, _, images, output_directory):
    output_directory.mkdir()
    model = output_directory / "model"
    arguments = "fit", images, "-o", model, "--preset", "classic"
    cost = measure_command(python, "-P", "-c", SUBCAT_SCRIPT, *arguments)
    return cost, f"{model.stat().st_size / 1e6:.1f} MB"


def measure_cold(measure, python, root, images):
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(PYTHONPATH=str(root), SUBCAT_CACHE=f"{directory}/cache")
        return measure(python, root, images, Path(directory, "output"))


def compare_checkouts(title, measure, images, checkouts, round_count):
    times = {name: [] for name in checkouts}
    for _ in range(round_count):
        for name, checkout in checkouts.items():
            cost, details = measure_cold(measure, *checkout, images)
            times[name].append(cost.seconds)
            print(f"{title}, {name}: {cost}; {details}", flush=True)
    print(f"{title}: {min(times['baseline']) / min(times['current']):.2f}x (target 2x)", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="the other checkout")
    parser.add_argument("--python", default=sys.executable, help="the interpreter of the baseline")
    parser.add_argument("--dtd", type=Path, help="a directory with DTD's layout")
    parser.add_argument("--fmd", type=Path, help="FMD's class directories")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    checkouts = {
        "baseline": (arguments.python, arguments.baseline.resolve()),
        "current": (sys.executable, ROOT),
    }
    with tempfile.TemporaryDirectory() as name:
        textures = Path(name, "textures")
        measure_command(sys.executable, "-c", SUBCAT_SCRIPT, "demo", textures)
        for checkout in checkouts.values():
            measure_cold(measure_fit, *checkout, textures)
        if arguments.dtd:
            title = "train.py, features=ifv"
            compare_checkouts(title, measure_training, arguments.dtd, checkouts, arguments.rounds)
        if arguments.fmd:
            copy_images(arguments.fmd, 30, Path(name))
            title, images = "subcat fit --preset classic", Path(name, "data")
            compare_checkouts(title, measure_fit, images, checkouts, arguments.rounds)


if __name__ == "__main__":
    main()
