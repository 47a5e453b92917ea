"""Time the GPU rows of docs/performance.md on generated data, and check their outputs.

Kernels are compiled into an empty cache, so each first call is cold. A part that fails does not
stop the others, and makes the exit status 1.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections import deque
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from common import (
    classify_vectors,
    copy_as_float64,
    create_records,
    encode_images,
    fit_extractors,
    generate_vectors,
    get_song_sift_options,
    measure_seconds,
    read_tensor,
)
from generated_files import write_jpegs, write_like_dtd, write_random_weights

from subcat_torch import DenseSIFT, FisherEncoder, GaussianMixture
from subcat_torch.config.compose import compose_settings
from subcat_torch.data.image import ImageRecord
from subcat_torch.features.gmm import (
    convert_to_float16,
    iterate_em,
    rescale_mixture,
    run_em_step,
)
from subcat_torch.ops.gmm import Mixture
from subcat_torch.pipeline.extract import GPU_BATCH_SIZE
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.runtime import Runtime
from subcat_torch.utils.threads import parallel_map

MIN_COSINE = 0.999
MIN_KORNIA_COSINE = 0.99  # cuDNN runs its convolutions in TF32
QUEUED_CALL_COUNT = 8  # between two synchronizations, since a run does not wait for each call
PARTS = ("fisher_vectors", "em_iteration", "classifier", "train")


class Sizes(NamedTuple):
    image_shape: tuple[int, int] = (384, 512)
    file_count: int = 2048
    component_count: int = 256
    class_count: int = 47
    images_per_class: int = 120
    vector_size: int = 33_000
    side_range: tuple[int, int] = (300, 640)
    split_count: int = 10
    train_overrides: tuple[str, ...] = ()


# An untrained backbone at 28 px is uninformative, so the dry run reduces its weight.
TINY_OVERRIDES = ("codebook.components=8", "backbone.size=28", "weights.deep=0.01")
TINY = Sizes((48, 64), 8, 8, 3, 12, 500, (40, 64), 2, TINY_OVERRIDES)


def measure_calls(function, queued_count=QUEUED_CALL_COUNT):
    """Return the first call's result and seconds, and the seconds per later call."""
    start = time.perf_counter()
    result = function().cpu()
    first_seconds = time.perf_counter() - start
    total_seconds = measure_seconds(lambda: [function() for _ in range(queued_count)])
    return result, first_seconds, total_seconds / queued_count


def check_cosine(actual, expected, name, min_cosine=MIN_COSINE):
    rows = (values.flatten(1).double().cpu() for values in (actual, expected))
    cosine = torch.cosine_similarity(*rows).min()
    print(f"  minimum cosine to {name}: {cosine:.6f}")
    if not cosine >= min_cosine:
        raise AssertionError(f"Expected a cosine to {name} of at least {min_cosine}, got {cosine}.")


def fit_encoder(options, images, sizes, device):
    """Fit on the portable path, so that the kernels remain uncompiled."""
    points = DenseSIFT(**options, fused=False)(torch.stack(images[:3]).to(device)).flatten(0, 1)
    fitted = FisherEncoder.fit(points, sizes.component_count, iterations=5, fused=False)
    return FisherEncoder(fitted.mixture, fitted.projection)


def measure_fisher_vectors(sizes, device, directory):
    paths = [directory / "jpegs" / f"{index}.jpg" for index in range(sizes.file_count)]
    labels = [index % sizes.class_count for index in range(len(paths))]
    write_jpegs(paths, [sizes.image_shape] * len(paths), labels)
    records, options = create_records(paths), get_song_sift_options()
    images = list(map(read_tensor, records[:GPU_BATCH_SIZE]))
    height, width = sizes.image_shape
    print(f"Image to Fisher vector, {width} x {height}, {sizes.component_count} components")
    sift, encoder = DenseSIFT(**options), fit_encoder(options, images, sizes, device)
    actual, first_seconds, seconds = measure_calls(
        partial(encode_images, sift, encoder, images, device)
    )
    rate = len(images) / seconds
    print(f"  from decoded pixels: {rate:.0f} images/s; first call {first_seconds:.1f} s")
    expected = copy_as_float64(encoder)(sift(torch.stack(images[:2]).to(device).double() / 255))
    check_cosine(actual[:2], expected, "float64")

    seconds = measure_seconds(
        lambda: deque(parallel_map(ImageRecord.read_pixels, records), maxlen=0), 1
    )
    print(f"  decoding alone: {len(records) / seconds:.0f} images/s")
    overrides = {
        "experiment": "song2015",
        "features": "ifv",
        "descriptor": {"scales": options["scales"]},
        "codebook": {"components": sizes.component_count},
    }
    runtime = Runtime(device)
    extractors = fit_extractors(compose_settings(overrides), paths[:GPU_BATCH_SIZE], runtime)
    start = time.perf_counter()
    with VectorStore(runtime) as store:
        store.fill(extractors.values(), records)
    seconds = time.perf_counter() - start
    print(f"  from JPEG files into the cache: {len(records) / seconds:.0f} images/s")
    compare_with_kornia(options | {"convention": "kornia"}, images, rate, sizes, device)


def compare_with_kornia(options, images, vlfeat_convention_rate, sizes, device):
    from kornia_fisher import compute_kornia_fisher_vectors  # only this part requires kornia

    sift, encoder = DenseSIFT(**options), fit_encoder(options, images, sizes, device)
    actual, _, seconds = measure_calls(partial(encode_images, sift, encoder, images, device))
    batch = torch.stack(images[:8]).to(device)  # the baseline holds every posterior in memory
    expected, _, kornia_seconds = measure_calls(
        partial(compute_kornia_fisher_vectors, batch, options, encoder)
    )
    kornia_rate = len(batch) / kornia_seconds
    print(
        f"  kornia and plain torch, from pixels on the device: {kornia_rate:.0f} images/s;"
        f" subcat is {vlfeat_convention_rate / kornia_rate:.1f}x, or"
        f" {len(images) / seconds / kornia_rate:.1f}x with kornia's cells"
    )
    check_cosine(actual[: len(batch)], expected, "kornia and plain torch", MIN_KORNIA_COSINE)


def measure_em_iteration(sizes, device):
    count = sizes.component_count
    points = (torch.randn(1000 * count, 64) / torch.arange(1, 65) ** 0.7).to(device)
    mixture = FisherEncoder.fit(points, count, iterations=3, fused=False).mixture
    expected, _ = run_em_step(points.double(), Mixture._make(t.double() for t in mixture), 1e-6)
    print(f"EM iteration, {len(points)} x 64, {count} components")
    inputs = {"float32": (points, torch.zeros((), device=device), 1.0)}
    if device.type == "cuda":
        inputs["float16"] = convert_to_float16(points, 1e-6)
    for name, (values, origin, scale) in inputs.items():
        initial = rescale_mixture(mixture, -origin * scale, scale)
        steps = iterate_em(values, initial, 1e-6 * scale**2, 10_000, use_fused_kernels=True)
        means, first_seconds, seconds = measure_calls(lambda s=steps: next(s)[0].means, 30)
        model = GaussianMixture(count, tolerance=0, use_float16=name == "float16")
        fit_seconds = measure_seconds(partial(model.fit, points))
        print(
            f"  {name}: {1000 * seconds:.2f} ms; first call {first_seconds:.1f} s; a fit with its"
            f" k-means start and 30 iterations {1000 * fit_seconds:.0f} ms"
        )
        check_cosine(means / scale + origin.cpu(), expected.means, "float64")


def measure_classifier(sizes, device):
    test_count = sizes.class_count * sizes.images_per_class // 3
    x, y, queries, _ = generate_vectors(
        sizes.class_count, 2 * test_count, test_count, sizes.vector_size, device
    )
    print(f"Classifier fit and predict, {len(x)} + {len(queries)} x {sizes.vector_size}")

    def compute_probabilities(fusion, use_fused_kernels=True):
        return classify_vectors(x, y, queries, use_fused_kernels, fusion=fusion).probabilities.cpu()

    for name, fusion in (("default", {}), ("one-vs-one", {"multiclass": "one_vs_one", "C": 1.6})):
        actual, first_seconds, seconds = measure_calls(partial(compute_probabilities, fusion), 1)
        print(f"  {name} SVMs: {seconds:.3f} s; first call {first_seconds:.1f} s")
    expected = compute_probabilities(fusion, use_fused_kernels=False)
    check_cosine(actual, expected, "the portable solver")


def measure_training_run(sizes, device, directory, deadline):
    """Time `train.py dataset=dtd` with default settings, random weights and an empty cache."""
    root, weights_path = directory / "dtd", directory / "weights.safetensors"
    write_like_dtd(
        root, sizes.class_count, sizes.images_per_class, sizes.side_range, sizes.split_count
    )
    write_random_weights(weights_path, "dinov2_small")
    if device.type == "cuda":
        torch.cuda.empty_cache()
    command = [sys.executable, Path(__file__).resolve().parents[1] / "train.py", "dataset=dtd"]
    command += [f"dataset.root={root}", f"backbone.weights={weights_path}", f"device={device}"]
    command += [f"out={directory / 'run'}", *sizes.train_overrides]
    environment = os.environ | {"SUBCAT_CACHE": str(directory / "train_cache")}
    image_count = sizes.class_count * sizes.images_per_class
    print(f"{sizes.split_count} splits of {image_count} JPEG files, to the report")
    start = time.perf_counter()
    subprocess.run(
        command, stdout=subprocess.DEVNULL, env=environment, timeout=deadline - start, check=True
    )
    seconds = time.perf_counter() - start
    metrics = json.loads((directory / "run/metrics.json").read_text())
    stages = ", ".join(f"{name} {value:.1f}" for name, value in metrics["seconds"].items())
    accuracy, chance = metrics["accuracy"]["mean"], 100 / sizes.class_count
    print(
        f"  {seconds:.1f} s with start-up ({stages}); accuracy {accuracy:.1f}%,"
        f" chance {chance:.1f}%"
    )
    if not accuracy > 1.5 * chance:
        raise AssertionError(f"Expected accuracy above {1.5 * chance:.1f}%, got {accuracy:.1f}%.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tiny", action="store_true", help="a dry run, with meaningless times")
    parser.add_argument(
        "--limit", type=float, default=165, help="seconds from the start until train.py is killed"
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    arguments = parser.parse_args()
    deadline, runtime = time.perf_counter() + arguments.limit, Runtime.from_device(arguments.device)
    sizes, device = TINY if arguments.tiny else Sizes(), runtime.device
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{runtime.describe()}, {torch.get_num_threads()} cores, torch {torch.__version__}")
    torch.manual_seed(0)
    has_failed = False
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(SUBCAT_CACHE=f"{name}/cache", TRITON_CACHE_DIR=f"{name}/triton")
        functions = {
            "fisher_vectors": partial(measure_fisher_vectors, directory=Path(name)),
            "em_iteration": measure_em_iteration,
            "classifier": measure_classifier,
            "train": partial(measure_training_run, directory=Path(name), deadline=deadline),
        }
        for part in dict.fromkeys(arguments.only):
            try:
                functions[part](sizes, device)
            except Exception:
                traceback.print_exc()
                has_failed = True
    sys.exit(int(has_failed))


if __name__ == "__main__":
    main()
