"""Duplicate detection on a directory: the linked images, the time, and the recall per edit.

With --scan, it instead times the whole scan with an empty cache: reading, hashing, decoding,
summaries, cache writes and the search. Each scan is a new process. The time excludes importing the
package, and includes loading the Numba kernels.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from generated_files import write_jpegs
from scipy.cluster.hierarchy import DisjointSet
from threadpoolctl import threadpool_limits

from subcat_torch.cache.digests import MIN_FILE_AGE_SECONDS
from subcat_torch.data.duplicates.fingerprints import FINGERPRINT_SIDE, compute_fingerprint
from subcat_torch.data.duplicates.search import find_duplicate_pairs

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
GENERATED_SHAPE, GENERATED_CLASS_COUNT = (72, 96), 47
SCAN_PROGRAM = """
import sys, time
from pathlib import Path
try:
    from subcat_torch.data.scan import scan_images
except ModuleNotFoundError:  # release 0.3.1
    from subcat_torch.features.survey import Survey
    scan_images = Survey.of
paths = list(map(Path, sys.stdin.read().splitlines()))
wall_start, cpu_start = time.perf_counter(), time.process_time()
scan_images(paths, None)
print(time.perf_counter() - wall_start, time.process_time() - cpu_start)
"""


def compress_jpeg(image, quality):
    return cv2.imdecode(cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], -1)


def resize_image(image, x, y):
    method = cv2.INTER_AREA if x * y < 1 else cv2.INTER_LINEAR
    size = max(1, round(image.shape[1] * x)), max(1, round(image.shape[0] * y))
    return cv2.resize(image, size, interpolation=method)


def crop_image(image, fraction, random):
    """Remove `fraction` of the width and of the height, at a random offset."""
    height, width = image.shape[:2]
    dy, dx = int(fraction * height), int(fraction * width)
    y, x = random.integers(dy + 1), random.integers(dx + 1)
    return image[y : y + height - dy, x : x + width - dx]


def crop_shifted_pair(image, fraction):
    """Return two crops that are offset by `fraction` of their width and height."""
    height, width = image.shape[:2]
    dy, dx = (int(side * fraction / (1 + fraction)) for side in (height, width))
    return image[: height - dy, : width - dx], image[dy:, dx:]


def rotate_image(image, degrees):
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    return cv2.warpAffine(image, matrix, (width, height))


def convert_to_uint8(values):
    return values.round().clip(0, 255).astype(np.uint8)


# Each maps an image and a random generator to two images that should be linked.
EDITS = {
    "JPEG 50": lambda x, r: (x, compress_jpeg(x, 50)),
    "half size": lambda x, r: (x, resize_image(x, 0.5, 0.5)),
    "other aspect": lambda x, r: (x, resize_image(x, 1.2, 0.8)),
    "contrast": lambda x, r: (x, convert_to_uint8(0.7 * x + 50)),
    "gamma": lambda x, r: (x, convert_to_uint8(255 * (x / 255) ** r.choice([0.6, 1.6]))),
    "channel mean": lambda x, r: (x, convert_to_uint8(x.mean(2))),
    "noise 5": lambda x, r: (x, convert_to_uint8(x + r.normal(0, 5, x.shape))),
    "blur 1": lambda x, r: (x, cv2.GaussianBlur(x, (0, 0), 1)),
    "flip, turn": lambda x, r: (x, np.rot90(x[::-1], r.integers(4))),
    "crop 10%": lambda x, r: (x, crop_image(x, 0.1, r)),
    "crop 25%": lambda x, r: (x, crop_image(x, 0.25, r)),
    "shift 10%": lambda x, r: crop_shifted_pair(x, 0.1),
    "shift 25%": lambda x, r: crop_shifted_pair(x, 0.25),
    "rotate 2-5°": lambda x, r: (x, rotate_image(x, r.choice([-1, 1]) * r.uniform(2, 5))),
    "crop, flip, JPEG": lambda x, r: (
        x,
        compress_jpeg(resize_image(crop_image(x, 0.15, r)[:, ::-1], 0.8, 0.8), 75),
    ),
}


def shrink_to_gray(image):
    gray = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.ndim == 3 else image
    scale = min(1, FINGERPRINT_SIDE / min(gray.shape))
    return resize_image(gray.astype(np.float32), scale, scale)


def group_pairs(count, pairs):
    groups = DisjointSet(range(count))
    for pair in pairs.tolist():
        groups.merge(*pair)
    return groups


def compute_recall(edit, paths, fingerprints, count, random):
    """Return the fraction of edited pairs that are linked, with the other images as distractors."""
    selected = random.permutation(len(paths))[:count]
    fingerprints = list(fingerprints)
    for index in selected:
        first, second = edit(cv2.imread(paths[index]), random)
        fingerprints[index] = compute_fingerprint(shrink_to_gray(first))
        fingerprints.append(compute_fingerprint(shrink_to_gray(second)))
    groups = group_pairs(len(fingerprints), find_duplicate_pairs(fingerprints))
    return np.mean([groups.connected(i, j) for j, i in enumerate(selected, len(paths))])


def time_scan(paths, checkout):
    """Return the wall and CPU seconds of a cold scan by the package in the directory `checkout`."""
    with tempfile.TemporaryDirectory() as cache:
        output = subprocess.check_output(
            [sys.executable, "-c", SCAN_PROGRAM],
            input="\n".join(str(path.absolute()) for path in paths),
            cwd=checkout,  # first on the module search path
            env=os.environ | {"SUBCAT_CACHE": cache},
            text=True,
        )
    return map(float, output.split())


def report_scans(paths, counts, checkouts):
    time_scan(paths[:2], checkouts[0])  # compiles the kernels
    for count in counts:
        for checkout in checkouts:
            wall, cpu = time_scan(paths[:count], checkout)
            print(
                f"{count} images, {checkout}: {wall:.1f} s; per image"
                f" {1000 * wall / count:.2f} ms, and {1000 * cpu / count:.2f} ms of CPU time",
                flush=True,
            )


def report_generated_scans(counts, checkouts):
    with tempfile.TemporaryDirectory() as directory:
        indices = np.arange(max(counts))
        paths = [Path(directory, str(index // 1000), f"{index}.jpg") for index in indices]
        write_jpegs(paths, [GENERATED_SHAPE] * len(paths), indices % GENERATED_CLASS_COUNT)
        time.sleep(MIN_FILE_AGE_SECONDS)
        report_scans(paths, counts, checkouts)


def report_detection(directory, paths, copy_count):
    fingerprints, fingerprint_seconds = [], 0.0
    compute_fingerprint(np.eye(FINGERPRINT_SIDE))  # loads the kernels
    for path in paths:
        gray = shrink_to_gray(cv2.imread(path))
        start = time.process_time()
        fingerprints.append(compute_fingerprint(gray))
        fingerprint_seconds += time.process_time() - start
    start = time.process_time()
    pairs = find_duplicate_pairs(fingerprints)
    search_seconds = time.process_time() - start
    for pair in pairs:
        print(*(paths[index].relative_to(directory) for index in pair))
    largest = max(map(len, group_pairs(len(paths), pairs).subsets()))
    print(f"{len(paths)} images, {len(pairs)} links, largest group {largest}")
    print(
        f"CPU time: {1000 * fingerprint_seconds / len(paths):.1f} ms a fingerprint,"
        f" {search_seconds:.2f} s to search"
    )
    random = np.random.default_rng(0)
    for name, edit in EDITS.items() if copy_count else ():
        print(
            f"{name:18}{compute_recall(edit, paths, fingerprints, copy_count, random):5.0%}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", type=Path, nargs="?", help="--scan generates images without it"
    )
    parser.add_argument("--copies", type=int, default=100, help="images edited in each way")
    parser.add_argument("--scan", type=int, nargs="+", metavar="COUNT", help="numbers of images")
    parser.add_argument(
        "--baseline", type=Path, nargs="+", default=[], help="other checkouts to time"
    )
    arguments = parser.parse_args()
    checkouts = [Path(__file__).resolve().parents[1], *arguments.baseline]
    if arguments.directory is None:
        if not arguments.scan:
            parser.error("directory is required without --scan")
        report_generated_scans(arguments.scan, checkouts)
        return
    paths = sorted(p for p in arguments.directory.rglob("*") if p.suffix.lower() in SUFFIXES)
    if not paths:
        raise SystemExit(f"There are no images under {arguments.directory}.")
    if arguments.scan:
        report_scans(paths, [min(count, len(paths)) for count in arguments.scan], checkouts)
        return
    cv2.setNumThreads(1)
    torch.set_num_threads(1)
    with threadpool_limits(1):
        report_detection(arguments.directory, paths, arguments.copies)


if __name__ == "__main__":
    main()
