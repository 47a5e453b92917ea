"""Time dense SIFT and Fisher vectors on one core, against VLFeat and kornia, at Song's settings.

The implementations run alternately. subcat's time covers gray conversion, resizing, SIFT, PCA and
encoding. The peers' times exclude gray conversion, resizing and PCA. SIFT's floor is writing its
descriptors to cache; the Fisher vector's is the two matrix products. Small images are timed in a
batch of copies, and the times are per image. Fisher vectors are approximate unless `--exact`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from common import get_song_sift_options
from kornia.feature import DenseSIFTDescriptor
from side_by_side import (
    SIZES,
    compute_mixture_floor,
    create_image,
    create_timer,
    encode_blocks,
    measure_write_rate,
    print_row,
    run_timers,
    sample_sift,
    use_one_thread,
)

from subcat_torch import DenseSIFT, FisherEncoder
from subcat_torch.features.descriptors.pyramid import convert_to_gray

COMPONENT_COUNTS = 64, 256
BATCH_PIXELS = 2**15
MAX_KORNIA_PIXELS = 2**21  # it holds several copies of all descriptors in memory
FIRST_CALL = """
import time, torch
from subcat_torch import DenseSIFT, FisherEncoder
from subcat_torch.ops.gmm import Mixture
torch.set_num_threads(1)
mixture = Mixture(torch.ones(256) / 256, torch.rand(256, 128), torch.ones(256, 128))
start = time.process_time()
FisherEncoder(mixture)(DenseSIFT(scales=(1, 0.5))(torch.rand(1, 1, 72, 72)))
print(time.process_time() - start)
"""


def measure_first_calls():
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": directory}
        command = [sys.executable, "-c", FIRST_CALL]
        cold, cached = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
    print(
        f"First Fisher vector, with Numba's import: {cold:.1f} s to compile, {cached:.2f} s cached"
    )


def compare_with_vlfeat(python, arrays, jobs, timers):
    """Return the minimum times of VLFeat's `jobs` and then of `timers`, and VLFeat's outputs."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input.npz"), Path(directory, "output.npz")
        np.savez(input_path, **arrays)
        command = [python, Path(__file__).with_name("vlfeat_worker.py"), input_path, output_path]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as worker:

            def run_job(job):
                print(job, file=worker.stdin, flush=True)
                return float(worker.stdout.readline())

            job_timers = [lambda job=job: run_job(job) for job in jobs]
            times = run_timers(
                *job_timers, *timers, min_rounds=2 if arrays["level0"].size < 10**6 else 1
            )
        return times, dict(np.load(output_path))


def compare_on_image(python, image, options, encoders):
    sift, size = DenseSIFT(**options), image.shape[2:]
    gray, count = convert_to_gray(image)[None], sift.count(*size)
    levels = [
        F.interpolate(gray, s, mode="bilinear", antialias=True) for _, s in sift.plan_levels(*size)
    ]
    positions = torch.randperm(DenseSIFT(**options | {"scales": [1]}).count(*size))[:2000]
    arrays = {"bin_size": options["bin_size"], "step": options["step"], "positions": positions}
    arrays |= {f"level{index}": level[0, 0].numpy() for index, level in enumerate(levels)}
    vectors, batch = {}, torch.cat([image] * max(1, BATCH_PIXELS // gray.numel()))

    def encode_image(components):
        vectors[components] = encode_blocks(encoders[components], sift.blocks(batch))[0]

    timers = [create_timer(lambda: sum(1 for _ in sift.blocks(batch)))]
    for components, encoder in encoders.items():
        parts = encoder.mixture._asdict() | encoder.projection._asdict()
        arrays |= {f"{components}{name}": part for name, part in parts.items()}
        timers.append(create_timer(lambda components=components: encode_image(components)))
    kornia = DenseSIFTDescriptor(8, 4, options["bin_size"], False, stride=options["step"])
    if gray.numel() <= MAX_KORNIA_PIXELS:
        timers.append(create_timer(lambda: [kornia(level) for level in levels]))
        actual = DenseSIFT(**options | {"scales": [1], "convention": "kornia"})(image)
        if F.cosine_similarity(kornia(gray).flatten(2).mT, actual, dim=2).median() < 0.9999:
            raise SystemExit("Dense SIFT: expected a median cosine to kornia of at least 0.9999.")
    jobs = ["sift", *encoders]
    times, vlfeat_outputs = compare_with_vlfeat(python, arrays, jobs, timers)
    vlfeat_sift, *vlfeat_encoding = times[: len(jobs)]
    sift_seconds, *total_times = (t / len(batch) for t in times[len(jobs) : 2 * len(jobs)])

    title, sample = f"{size[1]} x {size[0]}", torch.from_numpy(vlfeat_outputs["descriptors"])
    peers = sorted(zip([vlfeat_sift, *times[2 * len(jobs) :]], ("VLFeat", "kornia"), strict=False))
    cosine = F.cosine_similarity(sift.at(image, positions)[0], sample).median()
    floor = "memory", count * sift.size / measure_write_rate()
    agreement = f"median cosine to VLFeat {cosine:.5f}"
    agreement += "".join(f"; {name} {1000 * seconds:.2f} ms" for seconds, name in peers[1:])
    fastest, peer = peers[0]
    print_row(
        f"Dense SIFT, {title}", sift_seconds, peer, fastest, "10x", floor, agreement, cosine > 0.999
    )
    for components, total_seconds, encoding in zip(
        encoders, total_times, vlfeat_encoding, strict=True
    ):
        approximate = encoders[components].approximate
        image_cosine = vectors[components].numpy() @ vlfeat_outputs[f"image{components}"]
        sample_cosine = encoders[components](sample).numpy() @ vlfeat_outputs[f"sample{components}"]
        print_row(
            f"Fisher vector, {components} components, {title}",
            total_seconds,
            "VLFeat",
            vlfeat_sift + encoding,
            "10x",
            ("arithmetic", compute_mixture_floor(count, components, 64, approximate, sift.size)),
            f"cosine {image_cosine:.4f} from the image,"
            f" {sample_cosine:.6f} from the same descriptors",
            image_cosine > 0.99 and sample_cosine > (0.999 if approximate else 0.9999),
        )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of images, such as FMD's")
    parser.add_argument("--vlfeat", required=True, help="a Python that has cyvlfeat")
    parser.add_argument("--all", action="store_true", help="add 256 components at 12 megapixels")
    parser.add_argument("--exact", action="store_true", help="use approximate=False")
    arguments = parser.parse_args()

    use_one_thread()
    options = get_song_sift_options()
    samples = sample_sift(arguments.images, 128_000)
    encoders = {
        k: FisherEncoder.fit(samples[: 500 * k], k, iterations=10, approximate=not arguments.exact)
        for k in COMPONENT_COUNTS
    }
    measure_first_calls()
    for size in SIZES:
        # VLFeat takes longer for that one row than for all the others.
        selected = encoders if arguments.all or size != SIZES[-1] else {64: encoders[64]}
        compare_on_image(arguments.vlfeat, create_image(arguments.images, size), options, selected)


if __name__ == "__main__":
    main()
