"""Time processes with start-up: each entry point, and `subcat predict` against the backbone."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from commands import SUBCAT, measure_command

ROOT = Path(__file__).resolve().parents[1]
IMAGE_SETS = {
    "50 of 72 px": (50, 72, 72),
    "50 of 200 px": (50, 200, 200),
    "50 of 640 px": (50, 480, 640),
    "50 of 12 MP": (50, 3000, 4000),
    "5000 of 72 px": (5000, 72, 72),
    "5000 of 200 px": (5000, 200, 200),
    "5000 of 640 px": (5000, 480, 640),
}
OPT_IN_SETS = ("5000 of 200 px", "5000 of 640 px")  # they run only if named
BACKBONE_SCRIPT = """import timm, torch
network = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size={0})
with torch.inference_mode():
    network.eval()(torch.zeros(1, 3, {0}, {0}))"""
API_SCRIPT = """import sys, pathlib
from subcat_torch import TextureClassifier
train, test = (sorted(pathlib.Path(sys.argv[1], part).rglob("*.jpg")) for part in ("train", "test"))
model = TextureClassifier(features=sys.argv[2]).fit(train, [path.parent.name for path in train])
print(*model.predict(test), sep="\\n")"""
WRITE_SCRIPT = """import sys, pathlib
sys.path.insert(0, {0!r})
from generated_files import write_jpegs
directory, (count, *size) = pathlib.Path(sys.argv[1]), map(int, sys.argv[2:])
paths = [directory / ("train", "test")[n // 5 % 2] / f"{{n % 5}}/{{n}}.jpg" for n in range(count)]
write_jpegs(paths, [size] * count, [8 * (n % 5) for n in range(count)])"""


def write_dataset(directory, shape):
    measure_command(
        sys.executable, "-c", WRITE_SCRIPT.format(str(ROOT / "benchmarks")), directory, *shape
    )


def measure_min_seconds(*command):
    return min(measure_command(*command).seconds for _ in range(3))


def measure_startup(temp_directory):
    print(f"subcat --help: {measure_min_seconds(SUBCAT, '--help'):.2f} s (target 0.3 s)")
    write_dataset(temp_directory / "data", (20, 384, 512))
    image, model = next(temp_directory.rglob("*.jpg")), temp_directory / "model"
    for preset, size in (("fast", 182), ("default", 336)):
        measure_command(SUBCAT, "fit", temp_directory / "data", "-o", model, "--preset", preset)
        subcat_seconds = measure_min_seconds(SUBCAT, "predict", model, image)
        backbone_seconds = measure_min_seconds(sys.executable, "-c", BACKBONE_SCRIPT.format(size))
        print(
            f"subcat predict, one image, {preset}: {subcat_seconds:.1f} s,"
            f" bare backbone {backbone_seconds:.1f} s,"
            f" {subcat_seconds / backbone_seconds:.2f} of its time (target 1.3)",
            flush=True,
        )


def measure_entry_points(temp_directory, title, features):
    """Train on half of the images. Every command but the rerun starts with an empty cache."""
    data, model, costs = temp_directory / "data", temp_directory / "model", {}
    write_dataset(data, IMAGE_SETS[title])
    dataset = "dataset=folder", f"dataset.root={data}"
    train = sys.executable, ROOT / "train.py", *dataset, f"features={features}"
    split_model = temp_directory / "run" / "split_1" / "model.safetensors"
    commands = {
        "train.py": (*train, f"out={temp_directory / 'run'}"),
        "again with another C": (*train, "classifier.C=1", f"out={temp_directory / 'again'}"),
        "eval.py": (
            sys.executable,
            ROOT / "eval.py",
            f"model={split_model}",
            *dataset,
            f"out={temp_directory}/e",
        ),
        "subcat fit": (SUBCAT, "fit", data, "-o", model, f"--set=features={features}"),
        "subcat predict": (SUBCAT, "predict", split_model, data / "test"),
        "Python": (sys.executable, "-c", API_SCRIPT, data, features),
    }
    for name, command in commands.items():
        if name != "again with another C":
            os.environ["SUBCAT_CACHE"] = str(cache := temp_directory / name)
        previous_shards = set(cache.glob("features/*/*"))
        costs[name] = measure_command(*command)
        assert not previous_shards or previous_shards == set(cache.glob("features/*/*")), (
            "The rerun wrote shards"
        )
    rows = costs["subcat predict"].output.splitlines()[1:]
    assert sorted(row.split(",")[1] for row in rows) == sorted(costs["Python"].output.split())
    stages = json.loads((temp_directory / "run" / "metrics.json").read_text())["seconds"]
    print(
        f"{title}, {features}:", "; ".join(f"{name} {c.seconds:.1f} s" for name, c in costs.items())
    )
    print(f"  train.py's stages: {stages}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["start-up", *IMAGE_SETS])
    parser.add_argument("--features", default="ifv", help="ifv_deep is train.py's default")
    arguments = parser.parse_args()
    default_titles = ["start-up", *(name for name in IMAGE_SETS if name not in OPT_IN_SETS)]
    for title in arguments.only or default_titles:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["SUBCAT_CACHE"] = str(Path(directory, "cache"))
            if title == "start-up":
                measure_startup(Path(directory))
            else:
                measure_entry_points(Path(directory), title, arguments.features)
