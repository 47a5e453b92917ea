"""Vectors and codebooks are computed once, and reused only for the same inputs."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import CLASSIC, SMALL_CODEBOOK, write_grains

from subcat_torch import InputError, TextureClassifier
from subcat_torch.config.compose import compose_settings
from subcat_torch.data import image as image_module
from subcat_torch.data.image import ImageRecord
from subcat_torch.model.factory import build_detail_extractor
from subcat_torch.pipeline import codebooks, training_set, vector_store
from subcat_torch.pipeline.extract import load_batches
from subcat_torch.pipeline.fit import FitDriver
from subcat_torch.pipeline.training_set import Example, TrainingSet, scan_for_model
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.runtime import Runtime


@pytest.fixture
def paths(labeled_images):
    return labeled_images[0][::6]


def fit_extractors(*path_sets, fused=True, **overrides):
    defaults = {"features": "ifv", "codebook": SMALL_CODEBOOK, "orientations": 1}
    settings, sets = compose_settings(defaults | overrides), []
    for paths in path_sets:
        scan = scan_for_model(paths, settings)
        examples = [Example(record, index % 2, index) for index, record in scan.records.items()]
        sets.append(TrainingSet.from_examples(examples, scan, settings))
    with VectorStore(Runtime.from_device("cpu", fused)) as store:
        driver = FitDriver(settings, sets, store)
        driver.fit_codebooks(range(len(sets)))
    return driver.list_extractors(range(len(sets)))


def get_key(extractor, fused=True):
    return VectorStore(Runtime.from_device("cpu", fused)).get_key(extractor)


def get_vectors(extractor, paths):
    with VectorStore(Runtime.from_device("cpu")) as store:
        return store.get({"x": extractor}, list(map(ImageRecord.from_image, paths)))["x"]


def test_renamed_and_reordered_files_reuse_the_cache(paths, decoded_paths, tmp_path):
    expected = get_vectors(*fit_extractors(paths), paths)
    copies = [shutil.copy(path, tmp_path / f"{index}.png") for index, path in enumerate(paths)]
    decoded_paths.clear()
    (extractor,) = fit_extractors(copies[::-1], classifier="svm", weights={"ifv": 5})
    assert torch.equal(get_vectors(extractor, copies), expected)
    assert not decoded_paths


def test_new_content_under_an_old_name_gets_a_new_vector(paths, tmp_path):
    (extractor,), target = fit_extractors(paths), tmp_path / "image.png"
    vectors = [get_vectors(extractor, [shutil.copy(path, target)]) for path in paths[:2]]
    assert torch.equal(torch.cat(vectors), get_vectors(extractor, paths[:2]))
    assert not torch.equal(*vectors)


def test_file_that_changes_during_a_run_is_rejected(paths, tmp_path):
    (extractor,), record = (
        fit_extractors(paths),
        ImageRecord.from_image(shutil.copy(paths[0], tmp_path)),
    )
    shutil.copy(paths[1], record.path)
    with (
        VectorStore(Runtime.from_device("cpu")) as store,
        pytest.raises(InputError, match="changed"),
    ):
        store.get({"x": extractor}, [record])


def test_key_covers_everything_that_affects_a_vector(paths):
    descriptor = {"convention": "kornia", "bin_size": 5, "step": 3, "scales": [1.0], "root": False}
    descriptor |= {"contrast_floor": 0.01, "scaling": "bins"}
    codebook = {"components": 4, "dimensions": 8, "samples_per_component": 50, "iterations": 1}
    codebook["occupancy"] = 0
    variants = [{}, {"seed": 1}] + [{"descriptor": {k: v}} for k, v in descriptor.items()]
    variants += [{"codebook": SMALL_CODEBOOK | {key: value}} for key, value in codebook.items()]
    keys = [get_key(*fit_extractors(paths, **variant)) for variant in variants]
    keys += [get_key(*fit_extractors(paths[1:])), get_key(*fit_extractors(paths), fused=False)]
    assert len(set(keys)) == len(keys)


def test_all_splits_and_features_use_one_sampling_and_one_encoding_pass(paths, decoded_paths):
    extractors = fit_extractors(paths[:8], paths[4:], paths[::2], features=["ifv", "ifv_rgb"])
    with VectorStore(Runtime.from_device("cpu")) as store:
        store.fill(extractors, list(map(ImageRecord.from_image, paths)))
    assert sorted(decoded_paths) == sorted(2 * paths)


def test_codebook_is_independent_of_other_splits(paths, cache):
    expected = get_key(fit_extractors(paths[:3], paths)[1])
    shutil.rmtree(cache)
    assert get_key(*fit_extractors(paths)) == expected


@pytest.mark.parametrize("memory_fraction", [0, 0.1])
def test_only_missing_and_damaged_vectors_are_recomputed(
    paths, decoded_paths, cache, monkeypatch, memory_fraction
):
    monkeypatch.setattr(vector_store, "MEMORY_FRACTION", memory_fraction)
    (extractor,) = fit_extractors(paths)
    get_vectors(extractor, paths[:9])
    (shard,) = (cache / "features").rglob("*.safetensors")
    expected = extractor(
        [torch.from_numpy(ImageRecord.from_image(paths[0]).read_pixels()).permute(2, 0, 1)]
    )
    content = bytearray(shard.read_bytes())
    row = get_vectors(extractor, paths[:1]).numpy().tobytes()
    content[content.index(row)] ^= 1
    shard.write_bytes(content)
    decoded_paths.clear()
    vectors = get_vectors(extractor, [*paths, paths[0]])
    assert sorted(decoded_paths) == sorted([paths[0], *paths[9:]])
    torch.testing.assert_close(vectors[[0, -1]].float(), expected.expand(2, -1), atol=1e-3, rtol=0)


def test_fit_is_unchanged_without_memory_for_pixels_or_vectors(labeled_images, cache, monkeypatch):
    def fit_and_predict():
        model = TextureClassifier(features=["ifv", "lbp"], codebook=SMALL_CODEBOOK)
        return model.fit(*labeled_images).predict_proba(labeled_images[0][:9]).tolist()

    expected = fit_and_predict()
    shutil.rmtree(cache)
    monkeypatch.setattr(vector_store, "MEMORY_FRACTION", 0)
    monkeypatch.setattr(training_set, "PIXEL_MEMORY_FRACTION", 0)
    assert fit_and_predict() == expected


def test_fit_command_reads_hashes_and_decodes_each_image_once(subcat, cache, monkeypatch):
    contents = {path.read_bytes() for path in write_grains("data", dict.fromkeys("abc", 100))}
    counts = Counter()

    def count_calls(name):
        function = getattr(image_module, name)

        def wrapper(argument, *others):
            counts[name] += name == "read_bytes" or argument in contents
            return function(argument, *others)

        monkeypatch.setattr(image_module, name, wrapper)

    for name in ("read_bytes", "compute_digest", "decode_image"):
        count_calls(name)
    subcat("fit", "data", "-o", "model", *CLASSIC, "--set=codebook.iterations=2")
    assert counts == {"read_bytes": 300, "compute_digest": 300, "decode_image": 300}
    assert sum(path.is_file() for path in cache.rglob("*")) <= 40


@pytest.mark.parametrize(
    "overrides",
    [
        {"features": ["ifv", "ifv_rgb", "lbp"]},
        {"codebook": SMALL_CODEBOOK | {"components": 7, "dimensions": 5, "occupancy": 0}},
        {"features": "vlad", "features.vlad.words": 5, "descriptor": "mr8"},
        {"features": "llc", "features.llc.words": 9, "descriptor": "patch3"},
    ],
)
def test_small_images_in_one_task_get_the_codebook_and_vectors_of_single_images(
    paths, cache, monkeypatch, overrides
):
    images, results = list(map(ImageRecord.from_image, paths)), []
    for task_size in (1, 8):
        for module in (codebooks, vector_store):
            monkeypatch.setattr(module, "MAX_TASK_SIZE", task_size)
        extractors = fit_extractors(paths, **overrides)
        with VectorStore(Runtime.from_device("cpu")) as store:
            ((_, batch),) = load_batches(images, None, store.runtime.device)
            results.append(store.encode(extractors, images, batch))
            stored = store.get({store.get_key(e): e for e in extractors}, images)
        torch.testing.assert_close(stored, results[0], atol=0, rtol=0)
        shutil.rmtree(cache)
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("total", [1, 541, 25_000])
def test_smaller_sample_is_a_prefix_of_a_permutation(total):
    order = codebooks.sample_positions(total, total + 1, [0, 7]).tolist()
    assert sorted(order) == list(range(total))
    for count in (1, 60, total // 16, total // 16 + 1):
        assert codebooks.sample_positions(total, count, [0, 7]).tolist() == order[:count]


def test_sample_is_uniform_over_the_positions():
    positions = [codebooks.sample_positions(25_000, 50, [0, seed]) for seed in range(200)]
    counts = np.bincount(np.concatenate(positions) // 2500)
    np.testing.assert_allclose(counts, 1000, atol=120)  # 4 standard deviations


def test_shared_backbone_is_hashed_once(paths, resnet_weights, monkeypatch):
    backbone = {"name": "resnet10t", "weights": str(resnet_weights), "size": 32}
    (extractor,), sizes = fit_extractors(paths, features="deep", backbone=backbone), []
    monkeypatch.setattr(vector_store, "compute_tensor_digest", lambda s: sizes.append(len(s)))
    store = VectorStore(Runtime.from_device("cpu"))
    assert store.get_key(extractor) != store.get_key(build_detail_extractor(extractor, 64))
    assert sizes == [len(extractor.state_dict()), 0]
