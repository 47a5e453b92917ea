"""Timers, inputs and short pipelines that several benchmarks use."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from subcat_torch import FisherEncoder
from subcat_torch.config.compose import compose_settings
from subcat_torch.config.model import ModelSettings
from subcat_torch.data.image import ImageRecord
from subcat_torch.features.extractor import FeatureExtractor
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.heads.kernels import Kernel, WeightedKernelSum
from subcat_torch.heads.prediction import Prediction
from subcat_torch.ops.image_batch import as_image_batch
from subcat_torch.pipeline.fit import FitDriver
from subcat_torch.pipeline.training_set import Example, TrainingSet, scan_for_model
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.runtime import Runtime


def measure_seconds(function: Callable[[], object], repeat_count: int = 3) -> float:
    """Return the median wall time of `repeat_count` calls, after one warm-up call."""
    times = []
    for _ in range(repeat_count + 1):
        start = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return sorted(times[1:])[repeat_count // 2]


def create_records(paths: Iterable[Path], max_pixels: int | None = None) -> list[ImageRecord]:
    """Hash the files, without decoding them."""
    return [replace(ImageRecord.from_image(path), max_pixels=max_pixels) for path in paths]


def read_tensor(record: ImageRecord) -> Tensor:
    """Decode an image to uint8 (3, H, W)."""
    return torch.from_numpy(record.read_pixels()).permute(2, 0, 1)


def read_images(directory: Path, count: int) -> list[Tensor]:
    """Return images (1, 3, H, W), evenly spaced among the JPEG and PNG files in `directory`."""
    paths = sorted(path for path in directory.rglob("*") if path.suffix in (".jpg", ".png"))
    if not paths:
        raise SystemExit(f"There are no images under {directory}.")
    selected = paths[:: max(1, len(paths) // count)][:count]
    return [read_tensor(record)[None] for record in create_records(selected)]


def get_song_sift_options() -> dict:
    """Return Song's DenseSIFT arguments, with scales that shrink the image."""
    descriptor = compose_settings({"experiment": "song2015"}).features["ifv"].descriptor
    downscaling = {"scales": [1 / scale for scale in descriptor.scales]}
    return descriptor.model_dump(exclude={"kind"}) | downscaling


def create_driver(
    settings: ModelSettings, training_sets: Sequence[TrainingSet], store: VectorStore
) -> FitDriver:
    """Return a driver with fitted codebooks, and without the full-resolution feature."""
    driver = FitDriver(settings, training_sets, store, pixel_count=1)
    driver.fit_codebooks(range(len(training_sets)))
    return driver


def fit_extractors(settings: ModelSettings, paths: Sequence[Path], runtime: Runtime) -> dict:
    """Return the extractors by feature name, with codebooks fitted on `paths`."""
    scan = scan_for_model(paths, settings)
    examples = [Example(record, 0, index) for index, record in scan.records.items()]
    training = TrainingSet.from_examples(examples, scan, settings)
    with VectorStore(runtime) as store:
        return create_driver(settings, [training], store).get_extractors(0)


def encode_images(descriptor, encoder, images: Sequence[Tensor], device: torch.device) -> Tensor:
    """Upload `images` (3, H, W) and return their vectors (B, D), as a model computes them."""
    return FeatureExtractor(descriptor, encoder)(as_image_batch(images).to(device))


def copy_as_float64(encoder: FisherEncoder) -> FisherEncoder:
    """Return the same codebook in float64, which takes the portable path."""
    return FisherEncoder.from_state_dict(encoder.state_dict()).double()


def generate_vectors(
    class_count: int, train_count: int, test_count: int, size: int, device="cpu"
) -> tuple[Tensor, ...]:
    """Return nearly orthogonal unit vectors, like Fisher vectors: train x and y, test x and y."""
    generator = torch.Generator().manual_seed(0)
    centers = torch.randn(class_count, 4, 48, generator=generator)
    centers += 0.7 * torch.randn(class_count, 1, 48, generator=generator)
    mixing = torch.randn(48, size, generator=generator) / 48**0.5
    parts = []
    for count in (train_count, test_count):
        labels = torch.arange(count) % class_count
        latent = centers[labels, torch.arange(count) // class_count % 4]
        latent = latent + 1.6 * torch.randn(count, 48, generator=generator)
        x = latent @ mixing + 2 * torch.randn(count, size, generator=generator)
        parts += [torch.nn.functional.normalize(x).half().to(device), labels]
    return tuple(parts)


def classify_vectors(
    x: Tensor, y: Tensor, queries: Tensor, use_fused_kernels: bool = True, **overrides
) -> Prediction:
    """Fit and predict with a linear kernel, as a run does per split; by default, one-vs-one."""
    paper = {"multiclass": "one_vs_one", "C": 1.6, "term": 1}
    settings = compose_settings({"fusion": paper} | overrides).classifier
    kernel = WeightedKernelSum({"x": Kernel("linear", x)}, {"all": {"x": 1.0}})
    classifier, _ = VectorClassifier.fit(
        kernel, y.numpy(), settings, use_fused_kernels=use_fused_kernels
    )
    return classifier({"x": queries}, exact=False)
