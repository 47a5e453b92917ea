"""A stand-in GPU for host_work.py, whose memory is the host's and whose arithmetic takes no time.

Descriptors and vectors are random. The other results in READY_FUNCTIONS are computed once, outside
the measurement, and serve every split, as all have the same sizes.
"""

import itertools
from functools import cache
from unittest.mock import patch

import torch

from subcat_torch.data.duplicates import search
from subcat_torch.features.descriptors.sift import DenseSIFT
from subcat_torch.features.extractor import VECTOR_DTYPE, extract_vectors
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.heads.kernels import WeightedKernelSum
from subcat_torch.model import serialization
from subcat_torch.model.factory import FisherKind
from subcat_torch.ops.image_batch import ImageBatch
from subcat_torch.ops.quantization import BlockQuantizer
from subcat_torch.pipeline import rotations, vector_store
from subcat_torch.pipeline.extract import GPU_BATCH_SIZE
from subcat_torch.utils.runtime import Runtime

MEMORY_BYTES = 80 * 2**30
MAX_CALL_COUNT = 2**16
READY_FUNCTIONS = [
    (search, "find_signature_candidates"),
    (search, "find_keypoint_candidates"),
    (BlockQuantizer, "quantize"),
    (WeightedKernelSum, "fit"),
    (WeightedKernelSum, "select_images"),
    (rotations, "assess_copies"),
    (VectorClassifier, "fit"),
    (BlockQuantizer, "pack"),
    (serialization, "_compute_probe"),
]


class StandInDevice(str):
    """torch reads it as "cpu", while the pipeline sees a type that is not."""

    type = "stand-in"


def replace_device(exclude_from_measurement) -> None:
    """Patch the package for the rest of the process. The argument returns a context manager."""
    offsets, vector_sizes = itertools.count(), {}

    def compute_once(function, get_key=lambda *arguments, **options: None):
        results = {}

        def get_result(*arguments, **options):
            if (key := get_key(*arguments, **options)) not in results:
                with exclude_from_measurement():
                    results[key] = function(*arguments, **options)
            return results[key]

        return get_result

    @cache
    def create_noise(size, max_row_count, dtype):
        with exclude_from_measurement():
            return (torch.randn(max_row_count * size + MAX_CALL_COUNT) / size**0.5).to(dtype)

    def get_random_rows(row_count, size, max_row_count, dtype):
        """Each call shifts the same noise, so that no two rows are equal."""
        noise = create_noise(size, max_row_count, dtype)
        return noise.as_strided((row_count, size), (size, 1), next(offsets))

    def plan_pyramids(descriptor, images):
        """The host's part of Triton's SIFT, up to its first launch."""
        with patch("subcat_torch.features.descriptors.sift.uses_triton", lambda device: True):
            descriptor._create_triton_batch(images)

    def sample_descriptors(descriptor, images, indices):
        plan_pyramids(descriptor, images)
        lengths = list(map(len, indices))
        max_row_count = GPU_BATCH_SIZE << max(lengths).bit_length()
        rows = get_random_rows(sum(lengths), descriptor.size, max_row_count, torch.float32)
        return list(rows.split(lengths))

    def get_vectors(extractors, images):  # a GPU gets one batch
        for local_model in {extractor.local_model for extractor in extractors}:
            if isinstance(local_model, DenseSIFT):
                plan_pyramids(local_model, images)
        if unknown := [extractor for extractor in extractors if extractor not in vector_sizes]:
            with exclude_from_measurement():
                vectors = extract_vectors(unknown, ImageBatch([torch.rand(3, 32, 32)]))
            vector_sizes.update(zip(unknown, (v.shape[1] for v in vectors), strict=True))
        sizes = map(vector_sizes.get, extractors)
        return [get_random_rows(len(images), s, GPU_BATCH_SIZE, VECTOR_DTYPE) for s in sizes]

    fit_one_codebook = compute_once(FisherKind.fit_codebook)

    def fit_codebook(kind, feature, *arguments):
        codebook = feature.codebook.model_copy(update={"iterations": 1})
        state = fit_one_codebook(
            kind, feature.model_copy(update={"codebook": codebook}), *arguments
        )
        return state | {"means": state["means"] + next(offsets)}  # equal ones would share vectors

    def count_rows(classifier, vectors, **options):
        return len(next(iter(vectors.values())))

    ready = [(owner, name, compute_once(getattr(owner, name))) for owner, name in READY_FUNCTIONS]

    def allocate_buffer(shape, dtype):
        return torch.empty(tuple(shape), dtype=dtype)

    for replacement in (
        patch.object(Runtime, "from_device", lambda *_: Runtime(StandInDevice("cpu"))),
        patch("subcat_torch.experiment.trainer.Trainer", create_cpu_trainer),
        patch("subcat_torch.ops.device._allocate_pinned", allocate_buffer),
        patch("subcat_torch.features.descriptors.sift_batch._pack_gray_images", lambda _: None),
        patch.object(vector_store, "get_total_memory", lambda device: MEMORY_BYTES),
        patch.object(vector_store, "extract_vectors", get_vectors),
        patch.object(vector_store, "quantize_vectors", lambda vectors: vectors),
        patch.object(DenseSIFT, "sample", sample_descriptors),
        patch.object(FisherKind, "fit_codebook", fit_codebook),
        *(patch.object(*arguments) for arguments in ready),
        patch.object(
            VectorClassifier, "forward", compute_once(VectorClassifier.forward, count_rows)
        ),
    ):
        replacement.start()


def create_cpu_trainer(**options):
    from lightning.pytorch import Trainer

    return Trainer(**options | {"accelerator": "cpu"})
