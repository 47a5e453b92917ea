"""Detection of one tile of another class in strips of eight KTH-TIPS2-b tiles.

The model is fitted on sample a, and the strips are made from the other samples. They are
predicted with and without --tile.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

SIDE, TILE_COUNT, STRIP_COUNT, TRAINING_STRIDE = 200, 8, 30, 3


def run_subcat(*arguments):
    command = [Path(sys.executable).with_name("subcat"), *map(str, arguments)]
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.splitlines()


def sample_tiles(directory, count, random):
    images = (cv2.imread(str(path)) for path in random.permutation(sorted(directory.iterdir())))
    tiles = (image for image in images if image.shape[:2] == (SIDE, SIDE))
    return [next(tiles) for _ in range(count)]


def main(root, temp_directory):
    random, classes = np.random.default_rng(0), sorted(filter(Path.is_dir, root.iterdir()))
    with (temp_directory / "train.csv").open("w", newline="") as file:
        training_paths = sorted(root.glob("*/sample_a/*"))[::TRAINING_STRIDE]
        csv.writer(file).writerows((p, p.parts[-3], p.parent) for p in training_paths)
    run_subcat(
        "fit", temp_directory / "train.csv", "-o", temp_directory / "model", "--preset", "fast"
    )
    (strips := temp_directory / "strips").mkdir()
    expected = {}
    for number in range(STRIP_COUNT):
        majority_class, outlier_class = random.choice(classes, 2, replace=False)
        sample = f"sample_{random.choice(list('bcd'))}"
        tile_index = int(random.integers(TILE_COUNT))
        tiles = sample_tiles(majority_class / sample, TILE_COUNT - 1, random)
        tiles[tile_index:tile_index] = sample_tiles(outlier_class / sample, 1, random)
        cv2.imwrite(path := str(strips / f"{number}.png"), np.hstack(tiles))
        expected[path] = outlier_class.name, tile_index * SIDE
    predict = ["predict", temp_directory / "model", strips]
    untiled = csv.DictReader(run_subcat(*predict))
    detected_count = sum(row["predicted"] == expected[row["path"]][0] for row in untiled)
    print("Untiled:", detected_count, "of", STRIP_COUNT)
    tiled = csv.DictReader(run_subcat(*predict, "--tile", SIDE, "--overlays", temp_directory))
    detected_count = sum(
        (row["predicted"], int(row["x"])) == expected[row["path"]] for row in tiled
    )
    print("By tiles:", detected_count, "of", STRIP_COUNT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains CLASS/sample_X")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args().directory.resolve(), Path(temporary))
