"""Time VLFeat's dense SIFT and Fisher vectors on the inputs in a .npz file, and save its outputs.

Runs under cyvlfeat's Python 3.6: vlfeat_worker.py INPUT OUTPUT. Each line on standard input names
a job, "sift" or a number of components, and the reply is its CPU time in seconds.
"""

import sys
import time

import numpy as np
from cyvlfeat.fisher import fisher
from cyvlfeat.sift import dsift

BLOCK_ROWS = 2**16  # VLFeat holds all posteriors at once: 7 GB for a 12-megapixel image

inputs = dict(np.load(sys.argv[1]))
options = {"size": int(inputs["bin_size"]), "step": int(inputs["step"])}
levels = [inputs[name] for name in sorted(inputs) if name.startswith("level")]
descriptors, results = [], {}


def compute_sift():
    descriptors.clear()
    start = time.process_time()
    by_level = [dsift(level, fast=True, float_descriptors=True, **options)[1] for level in levels]
    seconds = time.process_time() - start
    descriptors.extend(
        d[first : first + BLOCK_ROWS] for d in by_level for first in range(0, len(d), BLOCK_ROWS)
    )
    results["descriptors"] = by_level[0][inputs["positions"]] / 512
    return seconds


def encode_descriptors(components):
    mean, basis, *mixture = (
        inputs[components + name] for name in ("mean", "basis", "means", "variances", "weights")
    )
    seconds, total = 0, 0
    for block in descriptors:
        points = (block / 512 - mean).dot(basis)  # not timed
        start = time.process_time()
        vector = fisher(points, *mixture)
        seconds += time.process_time() - start
        total = total + len(points) * vector.astype(float)
    root = np.sign(total) * np.sqrt(np.abs(total))
    results["image" + components] = root / np.linalg.norm(root)
    sample = (results["descriptors"] - mean).dot(basis)
    vector = fisher(sample, *mixture, improved=True).astype(float)
    results["sample" + components] = vector / np.linalg.norm(vector)
    return seconds


for job in map(str.strip, sys.stdin):
    print(compute_sift() if job == "sift" else encode_descriptors(job), flush=True)
np.savez(sys.argv[2], **results)
