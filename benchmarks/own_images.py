"""Time commands on class directories of JPEGs against probe.py, starting with an empty cache."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
from commands import SUBCAT, measure_command

PROBE = [sys.executable, Path(__file__).with_name("probe.py")]


def copy_images(source, per_class, temp_directory):
    """Create `data` to fit on, `held_out` with ten more images per class, and a 50 MP image."""
    for directory in sorted(filter(Path.is_dir, source.iterdir())):
        for number, path in enumerate(sorted(directory.glob("*.jpg"))[: per_class + 10]):
            target = (
                temp_directory / ("data" if number < per_class else "held_out") / directory.name
            )
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target)
    # Allocate little, because a child's peak memory starts at this process's.
    image = cv2.resize(cv2.imread(str(path)), (512, 384))
    cv2.imwrite(str(temp_directory / "huge.jpg"), np.tile(image, (16, 16, 1)))


def measure_commands(name, source, per_class, temp_directory):
    copy_images(source, per_class, temp_directory)
    os.environ["SUBCAT_CACHE"] = str(temp_directory / "cache")
    data, held_out, model = (temp_directory / part for part in ("data", "held_out", "model"))
    program = PROBE if name == "probe" else [SUBCAT]
    fit = [
        *program,
        "fit",
        data,
        *([model] if name == "probe" else ["-o", model, "--preset", name]),
    ]
    print(name, "fit:", measure_command(*fit), flush=True)
    held_out_paths = sorted(held_out.rglob("*.jpg"))
    for title, input_path in (
        ("1", held_out_paths[0]),
        (len(held_out_paths), held_out),
        ("50 MP", temp_directory / "huge.jpg"),
    ):
        cost = measure_command(*program, "predict", model, input_path)
        print(name, f"predict {title}:", cost, flush=True)
    if name != "probe":
        for path in held_out_paths[:5]:
            shutil.copy(path, data / path.parent.name)
        shutil.move(
            next((data / held_out_paths[0].parent.name).iterdir()),
            data / held_out_paths[-1].parent.name,
        )
        print(name, "refit, 5 added and 1 relabeled:", measure_command(*fit), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--per-class", type=int, default=30)
    parser.add_argument(
        "--only", nargs="+", default=["probe", "classic", "fast", "default", "best"]
    )
    arguments = parser.parse_args()
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as directory:
            measure_commands(name, arguments.directory, arguments.per_class, Path(directory))
