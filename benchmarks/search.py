"""Time `subcat search` processes on generated images: the first query, then later ones."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from common import measure_seconds

from subcat_torch.cache.digests import MIN_FILE_AGE_SECONDS
from subcat_torch.data.synthetic import write_textures

SUBCAT = Path(sys.executable).with_name("subcat")
CLASS_COUNT = 6  # that write_textures makes


def run_subcat(*arguments):
    process = subprocess.run([SUBCAT, *arguments], capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)


def measure_queries(model, directory, size):
    write_textures(directory, per_class=-(-size // CLASS_COUNT), side=48)
    time.sleep(MIN_FILE_AGE_SECONDS)
    images = sorted(directory.glob("*/*.png"))
    run_search = partial(run_subcat, "search", directory, "--model", model)
    word, start = images[0].parent.name, time.perf_counter()
    run_search("--words", word)
    print(f"{len(images)} images, first query: {time.perf_counter() - start:.1f} s", flush=True)

    def add_image_and_search():
        # Bytes after the end of a PNG change its digest.
        name = str(time.time_ns())
        (directory / f"{name}.png").write_bytes(images[0].read_bytes() + name.encode())
        run_search("--words", word)

    for title, query in (
        ("by words", partial(run_search, "--words", word)),
        ("by similarity", partial(run_search, "--like", images[0])),
        ("with a sheet", partial(run_search, "--words", word, "--html", directory / "sheet.html")),
        ("after adding an image", add_image_and_search),
    ):
        print(f"  {title}: {measure_seconds(query):.2f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[120, 6000])
    parser.add_argument("--preset", default="fast")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        temp_directory = Path(name)
        os.environ["SUBCAT_CACHE"] = str(temp_directory / "cache")
        write_textures(temp_directory / "training", per_class=10, side=48)
        options = "--preset", arguments.preset, "--set", "classifier=one_vs_rest"
        run_subcat("fit", temp_directory / "training", "-o", temp_directory / "model", *options)
        for size in arguments.sizes:
            measure_queries(temp_directory / "model", temp_directory / str(size), size)
