"""Count kernel launches, synchronizations and peak memory on the simulated GPU, at DTD's size.

It times nothing, and runs only on a machine without a GPU. The exit status is 1 if a workload
exceeds its budget.

python -m benchmarks.gpu_counts
"""

import math
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timm
import torch

from subcat_torch import FisherEncoder
from subcat_torch.config.compose import compose_settings
from subcat_torch.features.backbone import Backbone
from subcat_torch.features.extractor import FeatureExtractor, extract_vectors
from subcat_torch.features.gmm import run_em_step
from subcat_torch.features.networks import infer_preprocessing
from subcat_torch.features.token_pooling import TokenStatistics
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.ops.gmm import Mixture
from subcat_torch.ops.gram import compute_cross_gram, compute_training_gram
from subcat_torch.pipeline.extract import GPU_BATCH_SIZE
from tests.support.fake_cuda import GIB, GPU, FakeCudaMode
from tests.support.gpu_workloads import (
    DOWNSCALING_OVERRIDES,
    SONG_OVERRIDES,
    allocate_images,
    build_fisher_extractors,
    sample_dtd_sizes,
)
from tests.support.head_helpers import build_kernel, generate_clustered_vectors

SMALL_GPU_BYTES = 7 * GIB  # of an 8 GB card, after the driver and the libraries
TRAIN_COUNT, TEST_COUNT, VECTOR_SIZE, CLASS_COUNT = 3760, 1880, 33_000, 47
MAX_BATCH_LAUNCHES = 70
MAX_BINS_BATCH_LAUNCHES = 9 * 60  # scaling=bins launches one set of kernels per bin size
MAX_BACKBONE_LAUNCHES = 8 * GPU_BATCH_SIZE
SPLIT_COUNT, EM_STEP_COUNT = 10, 30
BATCH_COUNT = 6500 / GPU_BATCH_SIZE  # DTD's images, and the splits' rotated copies
# How often `train.py dataset=dtd` runs each workload, at most. Sampling is less than one encoding.
RUN_REPEAT_COUNTS = {
    "64 of DTD's sizes, default": BATCH_COUNT,
    "64 of DTD's sizes, default, 10 codebooks": BATCH_COUNT,
    "64 of DTD's sizes, backbone": BATCH_COUNT,
    "EM iteration": SPLIT_COUNT * EM_STEP_COUNT,
    "8 GB: a codebook": SPLIT_COUNT,
    "8 GB: Gram matrices": SPLIT_COUNT,
    "8 GB: classifier, default": SPLIT_COUNT,
}
ASSUMED_LAUNCH_MILLISECONDS = 0.01

type Measurement = tuple[Counter, int]  # the counts, and the peak bytes


class Workload(NamedTuple):
    title: str
    measure: Callable[[], Measurement]
    max_launches: float = math.inf
    max_bytes: float = math.inf


def measure_extraction(overrides, sizes, codebook_count=1, memory_bytes=80 * GIB) -> Measurement:
    with FakeCudaMode(memory_bytes, metered=True, shapes_only=True) as gpu:
        extractors = build_fisher_extractors(overrides, GPU, codebook_count)

        def encode_batch():
            extract_vectors(extractors, allocate_images(sizes).to(GPU))

        encode_batch()  # the first batch also prepares the codebooks
        return gpu.meter.measure_counts(encode_batch), gpu.meter.peak_bytes


def measure_backbone(sizes, memory_bytes=80 * GIB) -> Measurement:
    settings = compose_settings({}).features["deep"].backbone
    network = timm.create_model(settings.name, num_classes=0, img_size=settings.size)
    preprocessing = infer_preprocessing(network, settings.size)
    with FakeCudaMode(memory_bytes, metered=True, shapes_only=True) as gpu, torch.no_grad():
        state = {name: value.to(GPU) for name, value in network.state_dict().items()}
        network.load_state_dict(state, assign=True)
        for parameter in network.parameters():
            parameter.is_fake_cuda = True
        backbone = Backbone(network.eval(), preprocessing, "intermediate_tokens")
        backbone.moments = backbone.moments.to(GPU)
        extractor = FeatureExtractor(backbone, TokenStatistics(settings.pooling))
        counts = gpu.meter.measure_counts(lambda: extractor(allocate_images(sizes).to(GPU)))
        return counts, gpu.meter.peak_bytes


def measure_em_step() -> Measurement:
    with FakeCudaMode(metered=True, shapes_only=True) as gpu:
        points = torch.empty(256_000, 64, device=GPU)
        mixture = Mixture(points[:256, 0], points[:256], points[:256])
        return gpu.meter.measure_counts(run_em_step, points, mixture, 1e-6), gpu.meter.peak_bytes


def measure_codebook_fit() -> Measurement:
    with FakeCudaMode(SMALL_GPU_BYTES, metered=True, shapes_only=True) as gpu:
        samples = torch.empty(TRAIN_COUNT + TEST_COUNT, 69, 128, device=GPU)  # of all ten splits
        descriptors = samples[:TRAIN_COUNT].flatten(0, 1).clone()
        return gpu.meter.measure_counts(FisherEncoder.fit, descriptors, 256), gpu.meter.peak_bytes


def measure_gram_matrices() -> Measurement:
    with FakeCudaMode(SMALL_GPU_BYTES, metered=True, shapes_only=True) as gpu:
        train_vectors, queries = allocate_vectors(TRAIN_COUNT), allocate_vectors(TEST_COUNT)
        counts = gpu.meter.measure_counts(
            lambda: (
                compute_training_gram(train_vectors),
                compute_cross_gram(queries, train_vectors),
            )
        )
        return counts, gpu.meter.peak_bytes


def measure_classifier(overrides) -> Measurement:
    """Fit and predict on short vectors, while full-length ones occupy the memory."""
    x, labels, queries, _ = generate_clustered_vectors(
        [TRAIN_COUNT // CLASS_COUNT] * CLASS_COUNT, test_count=TEST_COUNT // CLASS_COUNT
    )
    settings = compose_settings(overrides).classifier
    mode = FakeCudaMode(SMALL_GPU_BYTES, metered=True, run_kernels=False)
    # The QP kernel does not run, so the solver warns that it has not converged.
    with mode as gpu, warnings.catch_warnings(action="ignore"):
        vectors = allocate_vectors(TRAIN_COUNT + TEST_COUNT)
        kernel, queries = build_kernel(x, device=GPU), torch.as_tensor(queries, device=GPU)

        def fit_and_predict():
            classifier, _ = VectorClassifier.fit(kernel, labels, settings, with_novelty=False)
            classifier({"x": queries}, exact=False)

        counts = gpu.meter.measure_counts(fit_and_predict)
        del vectors
        return counts, gpu.meter.peak_bytes


def allocate_vectors(count: int) -> torch.Tensor:
    return torch.empty(count, VECTOR_SIZE, dtype=torch.float16, device=GPU)


def list_workloads() -> list[Workload]:
    equal, mixed = [(384, 512)] * GPU_BATCH_SIZE, sample_dtd_sizes(GPU_BATCH_SIZE)
    largest, bins = [(640, 640)] * GPU_BATCH_SIZE, {"descriptor": {"scaling": "bins"}}
    batches = [
        (
            "1 image of 512 x 384, downscaling",
            DOWNSCALING_OVERRIDES,
            equal[:1],
            1,
            MAX_BATCH_LAUNCHES,
        ),
        ("64 of 512 x 384, downscaling", DOWNSCALING_OVERRIDES, equal, 1, math.inf),
        ("64 of DTD's sizes, downscaling", DOWNSCALING_OVERRIDES, mixed, 1, math.inf),
        ("12 of DTD's sizes, default", {}, mixed[:12], 1, MAX_BATCH_LAUNCHES),
        ("12 of DTD's sizes, scaling=bins", bins, mixed[:12], 1, MAX_BINS_BATCH_LAUNCHES),
        ("64 of DTD's sizes, default", {}, mixed, 1, math.inf),
        ("64 of DTD's sizes, default, 10 codebooks", {}, mixed, 10, math.inf),
        ("64 of DTD's sizes, song2015", SONG_OVERRIDES, mixed, 1, math.inf),
    ]
    small_gpu_batches = [
        ("8 GB: 64 of 640 x 640, default, 10 codebooks", {}, largest, 10, SMALL_GPU_BYTES),
        ("8 GB: the same, song2015", SONG_OVERRIDES, largest, 10, SMALL_GPU_BYTES),
        ("2 GB: 32 of 640 x 640, default, 10 codebooks", {}, largest[:32], 10, 2 * GIB),
        ("2 GB: 4 of 640 x 640, song2015", SONG_OVERRIDES, largest[:4], 1, 2 * GIB),
    ]
    return [
        *(
            Workload(title, partial(measure_extraction, *arguments), max_launches)
            for title, *arguments, max_launches in batches
        ),
        Workload(
            "64 of DTD's sizes, backbone", partial(measure_backbone, mixed), MAX_BACKBONE_LAUNCHES
        ),
        Workload("EM iteration", measure_em_step),
        Workload(
            "8 GB: 64 of DTD's sizes, backbone",
            partial(measure_backbone, mixed, SMALL_GPU_BYTES),
            max_bytes=SMALL_GPU_BYTES / 2,
        ),
        *(
            Workload(title, partial(measure_extraction, *arguments, memory), max_bytes=memory / 2)
            for title, *arguments, memory in small_gpu_batches
        ),
        Workload("8 GB: a codebook", measure_codebook_fit, max_bytes=SMALL_GPU_BYTES / 4),
        Workload("8 GB: Gram matrices", measure_gram_matrices, max_bytes=SMALL_GPU_BYTES / 4),
        *(
            Workload(
                f"8 GB: classifier, {name}",
                partial(measure_classifier, overrides),
                max_bytes=SMALL_GPU_BYTES / 2,
            )
            for name, overrides in (("default", {}), ("song2015", SONG_OVERRIDES))
        ),
    ]


def main() -> int:
    status, launch_counts = 0, {}
    for workload in list_workloads():
        counts, peak_bytes = workload.measure()
        launch_counts[workload.title] = counts["launches"]
        figures = [f"{counts[name]} {name}" for name in ("launches", "uploads", "syncs")]
        figures.append(f"{peak_bytes / GIB:.2f} GiB")
        if counts["launches"] >= workload.max_launches or peak_bytes >= workload.max_bytes:
            figures.append("OVER BUDGET")
            status = 1
        print(f"{workload.title}: {', '.join(figures)}", flush=True)
    total = sum(count * launch_counts[title] for title, count in RUN_REPEAT_COUNTS.items())
    per_image = total / (TRAIN_COUNT + TEST_COUNT)
    print(
        f"train.py dataset=dtd: about {per_image:.0f} launches per image, which host_work.py leaves"
        f" out: {per_image * ASSUMED_LAUNCH_MILLISECONDS:.1f} ms at an assumed"
        f" {ASSUMED_LAUNCH_MILLISECONDS} ms each"
    )
    return status


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"  # the simulation intercepts the interpreter's launches
    sys.exit(main())
