"""Time every command and Python method on a few and on all of the images in class directories.

Each starts from an empty cache, except those marked "again". `subcat predict`, which computes the
features once and little else, is the floor of the other commands that read every image.
"""

import argparse
import os
import shutil
import sys
import tempfile
from itertools import count
from pathlib import Path

from commands import SUBCAT, measure_command

SMALL_CLASS_COUNT, SMALL_CLASS_SIZE = 3, 6
METHOD_SCRIPT = """import os, pathlib, sys, time
from subcat_torch import TextureClassifier
images, directory, preset = map(pathlib.Path, sys.argv[1:])
paths = sorted(images.glob("*/*"))
labels, contents = [path.parent.name for path in paths], [path.read_bytes() for path in paths]
def measure_call(title, function, *arguments):
    os.environ["SUBCAT_CACHE"] = str(directory / title)
    start = time.perf_counter()
    result = function(*arguments)
    print(f"  {title}: {time.perf_counter() - start:.3f} s")
    return result
model = measure_call("fit", TextureClassifier(experiment=str(preset)).fit, paths, labels)
measure_call("save", model.save, directory / "model")
model = measure_call("load", TextureClassifier.load, directory / "model")
measure_call("first predict of one image", model.predict, paths[:1])
measure_call("predict one image", model.predict, paths[1:2])
for name in ("predict", "predict_proba", "novelty", "embed"):
    measure_call(name, getattr(model, name), paths)
measure_call("classify bytes", model.classify, contents)
measure_call("score", model.score, paths, labels)"""


def list_commands(images, directory, preset):
    """Yield each title and its arguments, in an order that creates the model first."""
    model, image = directory / "model", min(images.glob("*/*"))
    paths = [path.relative_to(images) for path in sorted(images.glob("*/*"))]
    lines = (f"{path} {paths[i * 7 % len(paths)].parent}\n" for i, path in enumerate(paths))
    (labels := directory / "labels.txt").write_text("".join(list(lines)[::2]))
    fit, with_model = ("fit", images, "-o", model, "--preset", preset), ("--model", model)
    dataset = "dataset=folder", f"dataset.root={images}"
    yield "fit", fit
    yield "fit again", fit
    yield "predict", ("predict", model, images)
    yield "predict --unknown --top", ("predict", model, images, "--unknown=0.2", "--top=3")
    yield "predict one image", ("predict", model, image)
    yield "predict --tile", ("predict", model, image, "--tile=32", "--overlays", directory)
    yield "describe", ("describe", images, *with_model)
    yield "describe --by-class", ("describe", images, "--by-class", *with_model)
    search = "search", images, *with_model
    yield "search --words", (*search, "--words", image.parent.name)
    yield "search --like again", (*search, "--like", image, "--html", directory / "sheet.html")
    yield "search --map again", (*search, "--map")
    yield "cache again", ("cache",)
    plan = "plan", labels, images, "--report", directory / "plan.html"
    yield "plan", plan
    yield "plan --model", (*plan, *with_model)
    yield "train", ("train", *dataset, f"experiment={preset}", "splits=[1]", f"out={directory}/t")
    split_model = directory / "t" / "split_1" / "model.safetensors"
    yield "eval", ("eval", f"model={split_model}", *dataset, f"out={directory}/e")
    yield "demo", ("demo", directory / "demo")


def measure_interfaces(images, preset):
    print(f"{len(list(images.glob('*/*')))} images, {preset}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        directory, cache_numbers = Path(name), count()
        for title, arguments in list_commands(images, directory, preset):
            if not title.endswith("again"):
                os.environ["SUBCAT_CACHE"] = str(directory / f"cache{next(cache_numbers)}")
            print(f"  subcat {title}: {measure_command(SUBCAT, *arguments)}", flush=True)
        command = sys.executable, "-c", METHOD_SCRIPT, images, directory, preset
        print(measure_command(*command).output, end="", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory per class")
    parser.add_argument("--preset", default="classic")
    parser.add_argument("--only", choices=("small", "large"))
    arguments = parser.parse_args()
    if arguments.only != "large":
        with tempfile.TemporaryDirectory() as name:
            for source in sorted(filter(Path.is_dir, arguments.images.iterdir()))[
                :SMALL_CLASS_COUNT
            ]:
                Path(name, source.name).mkdir()
                for path in sorted(source.iterdir())[:SMALL_CLASS_SIZE]:
                    shutil.copy(path, Path(name, source.name))
            measure_interfaces(Path(name), arguments.preset)
    if arguments.only != "small":
        measure_interfaces(arguments.images.resolve(), arguments.preset)


if __name__ == "__main__":
    main()
