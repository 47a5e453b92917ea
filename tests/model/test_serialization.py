"""Model files of every released format, and invalid files."""

import json
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import FIXTURE_DIRECTORY, SMALL_CODEBOOK, write_fixed_weights
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from subcat_torch import InputError, TextureClassifier
from subcat_torch.model import serialization
from subcat_torch.model.file import FORMAT_VERSION, read_model_file, write_model_file
from subcat_torch.pipeline.results import match_training_images
from subcat_torch.pipeline.training_set import scan_for_model
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.runtime import Runtime


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_released_format_gives_the_recorded_prediction(version, tmp_path):
    expected = json.loads((FIXTURE_DIRECTORY / f"model_v{version}.json").read_text())
    weights = write_fixed_weights(tmp_path / "weights.safetensors")
    model = TextureClassifier.load(
        FIXTURE_DIRECTORY / f"model_v{version}.safetensors", backbone_weights=weights
    )
    assert model.classes_.tolist() == expected["classes"]
    probabilities = model.predict_proba([FIXTURE_DIRECTORY / "texture.png"])
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=2e-3)


def test_released_model_keeps_its_preprocessing_until_refitted(labeled_images, tmp_path):
    weights = write_fixed_weights(tmp_path / "weights.safetensors")
    model = TextureClassifier.load(
        FIXTURE_DIRECTORY / "model_v3.safetensors", backbone_weights=weights
    )
    features = model.settings.features
    assert (features["deep"].backbone.view, model.settings.decoding_version) == ("crop", 1)
    assert features["ifv"].codebook.min_gradient_to_noise == 0
    assert model.fit(*(part[::6] for part in labeled_images)).model_.settings.decoding_version == 2


def test_invalid_file_error_names_the_cause(tmp_path):
    valid_path, weights = (
        FIXTURE_DIRECTORY / "model_v1.safetensors",
        write_fixed_weights(tmp_path / "w.safetensors"),
    )
    tensors, metadata = load_file(valid_path), safe_open(valid_path, "pt").metadata()
    content = valid_path.read_bytes()
    for name, length in {"cut": -100, "stub": 40, "empty": 0}.items():
        (tmp_path / name).write_bytes(content[:length])
    (tmp_path / "flipped").write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    (tmp_path / "renamed").write_bytes(content.replace(b"dotted", b"potted"))
    (tmp_path / "text").write_text("hello")
    torch.save(tensors, tmp_path / "pickle")
    save_file(tensors, tmp_path / "foreign")
    save_file(tensors, tmp_path / "other", {"format": "pt"})
    save_file(tensors, tmp_path / "newer", metadata | {"format_version": "99"})
    del tensors["classifier.sharpness"]
    save_file(tensors, tmp_path / "partial", metadata)
    causes = {
        "is damaged": ["cut", "stub", "empty", "flipped", "renamed", "partial"],
        "not a subcat-torch model": ["text", "pickle", "foreign", "other"],
        "version 99, from a newer": ["newer"],
        "no model file": ["absent"],
    }
    for cause, names in causes.items():
        for name in names:
            with pytest.raises(InputError, match=cause):
                TextureClassifier.load(tmp_path / name, backbone_weights=weights)


def test_save_reproduces_the_released_tensor_names_and_values(tmp_path):
    path = FIXTURE_DIRECTORY / f"model_v{FORMAT_VERSION}.safetensors"
    weights = write_fixed_weights(tmp_path / "weights.safetensors")
    TextureClassifier.load(path, backbone_weights=weights).save(tmp_path / "model")
    torch.testing.assert_close(load_file(tmp_path / "model"), load_file(path))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION))
def test_earlier_format_keeps_its_outputs_when_saved_again(version, tmp_path):
    weights = write_fixed_weights(tmp_path / "weights.safetensors")
    model = TextureClassifier.load(
        FIXTURE_DIRECTORY / f"model_v{version}.safetensors", backbone_weights=weights
    )
    model.save(tmp_path / "model")
    expected, actual = (
        classifier.classify([FIXTURE_DIRECTORY / "texture.png"])
        for classifier in (model, TextureClassifier.load(tmp_path / "model"))
    )
    np.testing.assert_equal(actual, expected)


def fit_small_model(labeled_images, stored_bits=3, **classifier):
    codebook = SMALL_CODEBOOK | {"stored_bits": stored_bits}
    model = TextureClassifier(features="ifv", codebook=codebook, classifier=classifier)
    return model.fit(*(part[::2] for part in labeled_images))


@pytest.mark.parametrize("landmarks", [None, 20])
@pytest.mark.parametrize(("bits", "gram_dtype"), [(3, torch.float32), (None, torch.float64)])
def test_packed_tensors_are_restored_exactly(labeled_images, tmp_path, bits, gram_dtype, landmarks):
    model = fit_small_model(labeled_images, bits, term=0.5, landmarks=landmarks)
    model.save(tmp_path / "model")
    tensors, row_count = load_file(tmp_path / "model"), len(model.model_.labels)
    size, gram = landmarks or row_count, tensors["classifier.subcategories.gram"]
    assert (gram.shape, gram.dtype) == ((size * (size + 1) // 2,), gram_dtype)
    row_bytes = sum(t.nbytes for n, t in tensors.items() if "training.vectors" in n) / row_count
    assert row_bytes == (256 * 3 / 8 + 2 * 16 + 2 * 8 if bits else 2 * 264)
    loaded = TextureClassifier.load(tmp_path / "model").model_
    torch.testing.assert_close(loaded.state_dict(), model.model_.state_dict(), rtol=0, atol=0)


def test_modified_training_vectors_are_stored_in_float16(labeled_images, tmp_path):
    model = fit_small_model(labeled_images)
    vectors = model.model_.classifier.kernel.vectors["ifv"]
    vectors[3, 7] += 0.001
    model.save(tmp_path / "model")
    loaded = TextureClassifier.load(tmp_path / "model").model_
    assert torch.equal(loaded.classifier.kernel.vectors["ifv"], vectors)


def test_model_with_fusion_weight_zero_needs_no_gram_matrix(labeled_images, tmp_path):
    model = fit_small_model(labeled_images, term=0)
    model.save(tmp_path / "model")
    assert "classifier.subcategories.gram" not in load_file(tmp_path / "model")
    fitted, loaded = (
        m.model_.classifier for m in (model, TextureClassifier.load(tmp_path / "model"))
    )
    queries = fitted.kernel.vectors
    prediction, variants = loaded.ablate(queries)
    torch.testing.assert_close(
        (prediction, variants), fitted.ablate(queries), rtol=0, atol=0, equal_nan=True
    )
    assert len(variants) == 6 and all(torch.equal(v, variants["svm"]) for v in variants.values())
    exported = torch.export.export(loaded, (queries,)).module()
    torch.testing.assert_close(exported(queries).probabilities, prediction.probabilities)
    loaded.head.fusion_weight.fill_(0.5)
    with pytest.raises(InputError, match="Expected a fusion weight of 0"):
        loaded(queries)
    state = loaded.state_dict()
    loaded.load_state_dict(fitted.state_dict())
    assert torch.equal(loaded.head.within.gram, fitted.head.within.gram)
    fitted.load_state_dict(state)
    assert fitted.head.within.gram is None


def test_stored_bits_affect_only_the_training_vectors(labeled_images, cache):
    full = fit_small_model(labeled_images, None)
    cached_paths, paths = set(cache.rglob("*.safetensors")), labeled_images[0][1::2]
    quantized = fit_small_model(labeled_images)
    assert set(cache.rglob("*.safetensors")) == cached_paths
    np.testing.assert_array_equal(quantized.embed(paths), full.embed(paths))
    differences = np.abs(quantized.predict_proba(paths) - full.predict_proba(paths))
    assert 0 < differences.mean() < 0.02


def test_quantized_model_recognizes_exactly_its_training_images(labeled_images):
    model = fit_small_model(labeled_images).model_
    model.hashes = None  # leaves the comparison of the vectors
    scan = scan_for_model(labeled_images[0], model.settings)
    records = [scan.records[index] for index in range(72)]
    images = scan.prepare_records(records, None, {}, model.settings.max_pixels, 1)
    with VectorStore(Runtime(model.device)) as store:
        assert match_training_images(model, images, store).tolist() == [True, False] * 36


def test_exporter_examines_a_backbone_once(tmp_path, monkeypatch):
    weights = write_fixed_weights(tmp_path / "weights.safetensors")
    path = FIXTURE_DIRECTORY / f"model_v{FORMAT_VERSION}.safetensors"
    model = TextureClassifier.load(path, backbone_weights=weights).model_
    spies = {n: Mock(wraps=getattr(serialization, n)) for n in ("_compute_probe", "_is_modified")}
    for name, spy in spies.items():
        monkeypatch.setattr(serialization, name, spy)
    exporter = serialization.ModelExporter()
    torch.testing.assert_close(exporter.export_model(model)[1], exporter.export_model(model)[1])
    assert [spy.call_count for spy in spies.values()] == [1, 1]


def test_file_holds_shared_strided_and_empty_tensors_of_any_dtype(tmp_path):
    matrix = torch.arange(6.0).view(2, 3)
    tensors = {"a": matrix, "tied": matrix, "transposed": matrix.T, "column": matrix[:1, 1]}
    tensors |= {"é": matrix[0, 1].double(), "empty": matrix[:, 3:], "mask": matrix[0] > 0}
    tensors |= {"bfloat16": matrix.bfloat16(), "parameter": torch.nn.Parameter(matrix)}
    write_model_file(tmp_path / "model", {"name": "é"}, tensors)
    header, actual = read_model_file(tmp_path / "model", torch.device("cpu"))
    assert header == {"name": "é"}
    for restored in actual, load_file(tmp_path / "model"):
        torch.testing.assert_close(restored, tensors, rtol=0, atol=0)
