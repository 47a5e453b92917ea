"""The fitted model as an nn.Module on tensors."""

import copy

import numpy as np
import pytest
import timm
import torch
from helpers import SMALL_CODEBOOK, generate_grain
from safetensors.torch import save_file

from subcat_torch import TextureClassifier


def generate_images(seeds, side=48):
    grains = [generate_grain(seed % 3, seed, side) for seed in seeds]
    return torch.from_numpy(np.stack(grains))[:, None].repeat(1, 3, 1, 1)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    save_file(timm.create_model("test_vit").state_dict(), directory / "vit.safetensors")
    backbone = {"name": "test_vit", "weights": directory / "vit.safetensors", "size": 32}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("SUBCAT_CACHE", str(directory / "cache"))
        return TextureClassifier(
            device="cpu",
            backbone=backbone | {"pooling": "extremes"},
            codebook=SMALL_CODEBOOK,
            descriptor={"scales": [1.0]},
            classifier={"subcategory_size": 4, "term": 1},
            max_pixels=2**16,
        ).fit(generate_images(range(24)), [seed % 3 for seed in range(24)])


def assert_predictions_close(actual, expected, tolerance=2e-3):
    assert actual.labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(actual.probabilities.cpu(), expected.probabilities, atol=tolerance)
    np.testing.assert_allclose(actual.novelty.cpu(), expected.novelty, atol=10 * tolerance)


def test_forward_equals_the_estimator_for_any_sizes(classifier, device):
    model, images = copy.deepcopy(classifier.model_).to(device), generate_images(range(50, 54))
    assert_predictions_close(model(images.to(device)), classifier.classify(images), 5e-3)
    large = generate_images([7], 330)[0, :, :300]  # over max_pixels
    mixed = [images[0, :, :20], images[1, :1], images[2] / 255, large]
    actual = model([image.to(device) for image in mixed])
    assert_predictions_close(actual, classifier.classify([*mixed[:2], images[2], large]), 1e-2)


def test_export_and_compile_equal_eager(classifier):
    model, (example, images) = classifier.model_, generate_images(range(50, 54)).split(2)
    expected = model(images)
    assert_predictions_close(torch.export.export(model, (example,)).module()(images), expected)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_predictions_close(compiled(images), expected)


def test_autocast_does_not_change_the_result(classifier):
    images = generate_images(range(50, 54))
    with torch.autocast("cpu", torch.bfloat16):
        actual = classifier.model_(images)
    assert_predictions_close(actual, classifier.model_(images), 0)


@pytest.mark.parametrize("suffix", ["pooling.means", "blocks.0.mlp.fc1.weight", "head.sharpness"])
def test_output_follows_the_state_dict(classifier, suffix):
    model, images = copy.deepcopy(classifier.model_), generate_images(range(50, 54))
    expected, state = model(images), copy.deepcopy(model.state_dict())
    (key,) = (key for key in state if key.endswith(suffix))
    model.load_state_dict(state | {key: state[key] / 2})
    assert not torch.equal(model(images).probabilities, expected.probabilities)
    model.load_state_dict(state)
    assert_predictions_close(model(images), expected, 0)


def test_half_precision_model_stays_close(classifier):
    model, images = copy.deepcopy(classifier.model_), generate_images(range(50, 54))
    assert_predictions_close(model.half()(images), classifier.model_(images), 2e-2)


def test_backbone_follows_data_writes_and_hooks_and_is_saved_once_changed(classifier, tmp_path):
    classifier, images = copy.deepcopy(classifier), generate_images(range(50, 54))
    original, calls = classifier.predict_proba(images), []
    layer = classifier.model_.extractors["deep"].local_model.network.blocks[0].mlp.fc1
    layer.weight.data.mul_(1.05)
    changed = classifier.predict_proba(images)
    assert not np.array_equal(changed, original)
    classifier.save(tmp_path / "model")
    loaded = TextureClassifier.load(tmp_path / "model", "cpu")
    np.testing.assert_array_equal(loaded.predict_proba(images), changed)
    layer.register_forward_hook(lambda *_: calls.append(1))
    classifier.model_(images)
    assert calls == [1]
