"""Device placement and synchronization in the pipeline, mostly on the simulated GPU."""

import copy
import json
import os
import subprocess
import sys
import threading
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from fake_cuda import GPU, DeviceMismatchError, FakeCudaMode
from head_helpers import fit_classifier, generate_clustered_vectors
from helpers import ROOT, SMALL_CODEBOOK, generate_grain

from subcat_torch import DenseSIFT, FisherEncoder, InputError, TextureClassifier
from subcat_torch.cache.writer import ShardWriter
from subcat_torch.config.compose import compose_settings
from subcat_torch.data.image import ImageRecord, ImageSource
from subcat_torch.data.render import Views
from subcat_torch.features.extractor import FeatureExtractor
from subcat_torch.ops.image_batch import ImageBatch
from subcat_torch.pipeline import extract
from subcat_torch.pipeline.cross_validate import CrossValidation
from subcat_torch.pipeline.fit import FitDriver
from subcat_torch.pipeline.results import match_training_images, predict_block
from subcat_torch.pipeline.tiles import classify_tiles
from subcat_torch.pipeline.training_set import Example, TrainingSet, scan_for_model
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.runtime import Runtime

SHARED_MEMORY_BYTES = {"compact": 64 * 1024, "hopper": 227 * 1024}
KERNEL_COUNT = 9
SOLVER_OVERRIDES = [{}, {"neighbors": "faiss", "svdd": "cvxpylayers"}]
MEAN_OVERRIDES = {"features": "mean", "descriptor": "patch3", "orientations": 1}
PORTABLE_GPU = Runtime(GPU, fused=False)

simulated = pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU is checked instead")


def build_overrides(weights, **changes):
    backbone = {"name": "resnet10t", "weights": str(weights), "size": 32}
    classifier = {"subcategory_size": 4}
    return {"codebook": SMALL_CODEBOOK, "backbone": backbone, "classifier": classifier} | changes


def create_training_set(settings, image_count):
    """Return images of distinct sizes, in two classes."""
    images = [generate_grain(index % 2, index, 20 + index) for index in range(image_count)]
    scan = scan_for_model(images, settings)
    examples = [Example(record, "ab"[index % 2], index) for index, record in scan.records.items()]
    return TrainingSet.from_examples(examples, scan, settings)


def prepare_extraction(store, image_count):
    """Return the extractors of a feature without a codebook, and images."""
    settings = compose_settings(MEAN_OVERRIDES)
    training = create_training_set(settings, image_count)
    return FitDriver(settings, [training], store).shared_extractors, training.images


@simulated
@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + torch.arange(3),
        lambda x: x @ torch.from_numpy(np.ones(3, np.float32)),
        lambda x: torch.cat([x, x.cpu()]),
        lambda x: torch.arange(3)[x.long()],
        lambda x: (x * 2).numpy(),
        lambda x: torch.nn.Linear(3, 1).to(GPU).cpu()(x),
    ],
)
def test_fake_cuda_detects_mixed_devices(operation):
    with FakeCudaMode(), pytest.raises(DeviceMismatchError):
        operation(torch.ones(3, device=GPU))


@simulated
@pytest.mark.parametrize(
    ("kind", "kernel"),
    [("bovw", "exp_chi2"), ("vlad", "hellinger"), ("llc", "rbf"), ("kcb", "polynomial")],
)
def test_encoders_and_kernels_stay_on_the_device(labeled_images, kind, kernel):
    paths, labels = labeled_images
    overrides = {"features": [kind, "lbp"], "kernel": kernel, "classifier": "one_vs_rest"}
    overrides[f"features.{kind}.words"], probabilities = 24, []
    for device, context in (("cuda:0", FakeCudaMode()), ("cpu", nullcontext())):
        with context:
            classifier = TextureClassifier(device=device, fused=False, **overrides)
            probabilities.append(
                classifier.fit(paths[:24], labels[:24]).predict_proba(paths[24:30])
            )
    np.testing.assert_allclose(*probabilities, atol=0.02)


@simulated
@pytest.mark.parametrize("solvers", SOLVER_OVERRIDES)
def test_fit_save_load_and_predict_stay_on_the_device(
    labeled_images, resnet_weights, tmp_path, solvers
):
    paths, labels = labeled_images
    overrides = build_overrides(resnet_weights, **solvers)
    with FakeCudaMode():
        classifier = TextureClassifier(device="cuda:0", fused=False, **overrides)
        classifier.fit(paths[:36], labels[:36]).save(tmp_path / "model")
        loaded = TextureClassifier.load(tmp_path / "model", "cuda:0", fused=False)
        assert {tensor.device for tensor in loaded.model_.buffers()} == {GPU}
        actual, _ = loaded.predict_proba(paths), loaded.embed(paths[:2])
        assert len(classify_tiles(loaded.model_, ImageSource(paths[0]), 40).labels) == 4
    expected = TextureClassifier.load(tmp_path / "model", "cpu").predict_proba(paths)
    np.testing.assert_allclose(actual, expected, atol=0.01)


@simulated
def test_model_moves_between_devices_after_a_call(labeled_images, resnet_weights):
    paths, labels = labeled_images
    classifier = TextureClassifier(device="cpu", fused=False, **build_overrides(resnet_weights))
    model = copy.deepcopy(classifier.fit(paths[:24], labels[:24]).model_)
    images = torch.from_numpy(np.stack([generate_grain(n, 0) for n in range(2)]))[:, None]
    expected = model(images).probabilities  # fills the modules' derived caches
    with FakeCudaMode():
        prediction = model.to(GPU)(images.to(GPU))
        assert {field.device for field in prediction} == {GPU}
        on_gpu, on_cpu = prediction.probabilities.cpu(), model.cpu()(images).probabilities
    torch.testing.assert_close(on_gpu, expected, atol=0.01, rtol=0)
    torch.testing.assert_close(on_cpu, expected, atol=1e-4, rtol=0)


@simulated
@pytest.mark.parametrize(
    "head", [{"classifier": "latent_svm"}, {"classifier": "svm"}, {"classifier.landmarks": 6}, {}]
)
def test_cross_validation_and_evaluation_stay_on_the_device(head):
    settings = compose_settings({"features": "lbp"} | head)
    training = create_training_set(settings, 12)
    with FakeCudaMode(), VectorStore(PORTABLE_GPU) as store:
        validation = CrossValidation(training, np.arange(12) >= 8, settings, store, False)
        validation.fit_codebooks()
        (result,) = validation.run()
        model = validation.fit_final_model().model
        assert match_training_images(model, training.images, store).all()
        predict_block(model, store.get(model.extractors, training.images), ablate=not head)
    np.testing.assert_allclose(result.prediction.probabilities.sum(1), np.ones(4))


@simulated
def test_triton_kernels_get_only_gpu_tensors():
    pytest.importorskip("triton")
    with FakeCudaMode() as gpu:
        descriptors = DenseSIFT()(torch.rand(1, 1, 30, 30, device=GPU))
        sift, images = DenseSIFT(scaling="bins"), ImageBatch([torch.rand(3, 20, 20)]).to(GPU)
        sift.sample(images, [np.arange(1)])
        encoder = FisherEncoder.fit(descriptors[0], 2, 4, iterations=1, use_float16=True)
        encoder(descriptors)
        FeatureExtractor(sift, encoder)(images)
        fit_classifier(*generate_clustered_vectors([2, 2])[:2], device=GPU)
    assert len(gpu.meter.kernel_counts) == KERNEL_COUNT


@simulated
def test_gpu_batches_are_bounded_in_images_and_in_pixels():
    sides = [200] * (extract.GPU_BATCH_SIZE + 1) + [3000] * 5

    def load_image(side):
        return Views(np.empty((side, side, 1), np.uint8))

    with FakeCudaMode():
        batch_sizes = [len(batch) for batch, _ in extract._load_in_batches(sides, load_image, GPU)]
    assert batch_sizes == [extract.GPU_BATCH_SIZE, 3, 2, 1]


@simulated
@pytest.mark.parametrize(
    "overrides",
    [
        {"features": "classic", "features.fine.weight": 0},
        {"features": "vlad", "features.vlad.words": 4},
    ],
)
def test_sampling_and_extraction_do_not_synchronize_per_image(overrides):
    # Dense SIFT would need Triton's interpreter.
    common = {"descriptor": "patch3", "codebook": SMALL_CODEBOOK | {"iterations": 2}}
    settings, sync_counts = compose_settings(overrides | common), []
    images = ImageBatch([torch.rand(3, side, side) for side in (20, 21)])
    for image_count in (2, 5):
        training = create_training_set(settings, image_count)
        with FakeCudaMode(metered=True) as gpu, VectorStore(PORTABLE_GPU) as store:
            driver = FitDriver(settings, [training], store)
            driver.fit_codebooks([0])
            for extractor in driver.get_extractors(0).values():
                extractor(images.select([0]).to(GPU))  # constants are uploaded on first use
                assert "syncs" not in gpu.meter.measure_counts(extractor, images.to(GPU))
        sync_counts.append(gpu.meter.counts["syncs"])
    assert sync_counts[1] <= sync_counts[0]


@simulated
def test_store_synchronizes_only_to_upload_cached_vectors():
    with FakeCudaMode(metered=True) as gpu:
        measure_counts = gpu.meter.measure_counts
        with VectorStore(Runtime(GPU)) as store:
            extractors, images = prepare_extraction(store, 5)
            counts = measure_counts(store.fill, extractors.values(), images)
            assert (counts["downloads"], counts["syncs"]) == (1, 0)
            assert measure_counts(store.get, extractors, images) == {"launches": 1}
        with VectorStore(Runtime(GPU)) as store:
            counts = measure_counts(store.get, extractors, images)
            assert (counts["uploads"], counts["syncs"], counts["downloads"]) == (1, 1, 0)


@simulated
def test_store_writes_a_batch_while_later_ones_are_launched(monkeypatch):
    monkeypatch.setattr(extract, "GPU_BATCH_SIZE", 2)
    encoded_batches, is_second_launched = [], threading.Event()
    encode, write_rows = VectorStore.encode, ShardWriter.write_rows

    def encode_and_signal(*arguments):
        if encoded_batches:
            is_second_launched.set()
        encoded_batches.append(encode(*arguments))
        return encoded_batches[-1]

    def wait_and_write_rows(*arguments):
        assert is_second_launched.wait(60)
        write_rows(*arguments)

    with FakeCudaMode(metered=True) as gpu:
        with VectorStore(Runtime(GPU)) as store:
            extractors, images = prepare_extraction(store, 21)
            monkeypatch.setattr(VectorStore, "encode", encode_and_signal)
            monkeypatch.setattr(ShardWriter, "write_rows", wait_and_write_rows)
            counts = gpu.meter.measure_counts(store.fill, extractors.values(), images)
            expected = store.get(extractors, images)["mean"].cpu()
        with VectorStore(Runtime(GPU)) as store:
            actual = store.get(extractors, images)["mean"].cpu()
    assert torch.equal(actual, expected) and len(encoded_batches) == 11
    assert "syncs" not in counts and counts["event_waits"] <= 2 * len(encoded_batches)


@simulated
@pytest.mark.parametrize(
    ("owner", "method"), [(ImageRecord, "read_views"), (ShardWriter, "write_rows")]
)
def test_store_failure_stops_the_pass_and_keeps_the_other_batches(monkeypatch, owner, method):
    monkeypatch.setattr(extract, "GPU_BATCH_SIZE", 1)
    original = getattr(owner, method)

    def fail_on_last_image(instance, *arguments):
        keys = [instance.key] if owner is ImageRecord else arguments[1]
        if images[-1].key in keys:
            raise OSError(method)
        return original(instance, *arguments)

    with FakeCudaMode():
        with pytest.raises(OSError, match=method), VectorStore(Runtime(GPU)) as store:
            extractors, images = prepare_extraction(store, 3)
            monkeypatch.setattr(owner, method, fail_on_last_image)
            store.fill(extractors.values(), images)
        assert store.find_missing(extractors.values(), images) == images[-1:]


@pytest.mark.cuda
@pytest.mark.parametrize("solvers", SOLVER_OVERRIDES)
def test_gpu_fit_is_deterministic_and_loads_on_a_cpu(
    labeled_images, resnet_weights, tmp_path, monkeypatch, solvers
):
    paths, labels = labeled_images
    runs = []
    for cache in ("first", "second"):
        monkeypatch.setenv("SUBCAT_CACHE", str(tmp_path / cache))
        classifier = TextureClassifier(device="cuda", **build_overrides(resnet_weights, **solvers))
        runs.append(classifier.fit(paths[::2], labels[::2]).predict_proba(paths))
    np.testing.assert_array_equal(*runs)
    classifier.save(tmp_path / "model")
    on_cpu = TextureClassifier.load(tmp_path / "model", "cpu").predict_proba(paths)
    np.testing.assert_allclose(on_cpu, runs[0], atol=0.02)


@pytest.mark.parametrize("tiling", SHARED_MEMORY_BYTES)
def test_triton_kernels_compile_for_sm_90(tiling):
    pytest.importorskip("triton")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compile_kernels", tiling]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0 and "Warning" not in process.stderr, process.stderr
    reports = list(map(json.loads, process.stdout.splitlines()))
    assert len({report["kernel"] for report in reports}) == KERNEL_COUNT
    assert max(report["shared"] for report in reports) <= SHARED_MEMORY_BYTES[tiling]
    if tiling == "hopper":
        tensor_core_kernels = {report["kernel"] for report in reports if report["wgmma"]}
        assert tensor_core_kernels == {"pool", "compute_normalizers", "accumulate_moments"}


@pytest.mark.parametrize("name", ["tpu", "cuda:x", "cuda:99"])
def test_runtime_names_an_unavailable_device(name):
    with pytest.raises(InputError, match=f"device={name}"):
        Runtime.from_device(name)
