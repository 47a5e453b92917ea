"""Backbones against their libraries' own preprocessing and forward passes."""

import copy
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import compute_cosine
from PIL import Image
from safetensors.torch import load_file, save_file

from subcat_torch import InputError, TextureClassifier
from subcat_torch.config.compose import compose_settings
from subcat_torch.config.model import relocate_weights
from subcat_torch.data.image import ImageRecord
from subcat_torch.features.precision import has_bfloat16, optimize_for_inference
from subcat_torch.model.factory import build_extractor, build_local_model
from subcat_torch.ops import onednn
from subcat_torch.pipeline.results import match_training_images
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.runtime import Runtime


def load_extractor(preset="resnet18", device="cpu", **overrides):
    # The references' transforms crop.
    backbone = {"name": preset, "view": "crop"} | overrides
    feature = compose_settings({"features": "deep", "backbone": backbone}).features["deep"]
    runtime = Runtime.from_device(device)
    return build_extractor(feature, build_local_model(feature, runtime, {}), {}, runtime)


def get_key(extractor):
    return VectorStore(Runtime.from_device(extractor.local_model.moments.device)).get_key(extractor)


def embed_image(extractor, image):
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    return extractor([pixels.to(extractor.local_model.moments.device)])


@pytest.fixture
def image():
    coarse = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((384, 256), Image.Resampling.BICUBIC)


def test_alexnet_stops_at_fc7(tmp_path, image, device):
    network = torchvision.models.alexnet().eval()
    torch.save(network.state_dict(), tmp_path / "alexnet.pth")
    pixels = torchvision.models.AlexNet_Weights.IMAGENET1K_V1.transforms()(image)[None]
    network.classifier = network.classifier[:6]
    actual = embed_image(load_extractor("alexnet", device, weights=tmp_path / "alexnet.pth"), image)
    assert actual.shape == (1, 4096)
    assert compute_cosine(actual, network(pixels).detach()) > 0.9999


def test_timm_model_uses_its_published_preprocessing(resnet_weights, image, device):
    network = timm.create_model("resnet10t", checkpoint_path=resnet_weights).eval()
    network.reset_classifier(0)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    actual = embed_image(load_extractor("resnet10t", device, weights=resnet_weights), image)
    assert compute_cosine(actual, network(transform(image)[None]).detach()) > 0.999


def test_transformer_position_embeddings_are_resized(tmp_path, image):
    network = timm.create_model("test_vit", num_classes=0).eval()
    torch.nn.init.normal_(network.pos_embed)
    save_file(network.state_dict(), tmp_path / "vit.safetensors")
    network.set_input_size((64, 64))
    config = timm.data.resolve_model_data_config(network) | {"input_size": (3, 64, 64)}
    expected = network(timm.data.create_transform(**config)(image)[None]).detach()
    extractor = load_extractor("test_vit", weights=tmp_path / "vit.safetensors", size=64)
    assert compute_cosine(embed_image(extractor, image), expected) > 0.999


def test_class_and_mean_pooling(tmp_path, image, device):
    network = timm.create_model("test_vit").eval()
    save_file(network.state_dict(), tmp_path / "vit.safetensors")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    tokens = network.forward_features(transform(image)[None]).detach()[0]
    plain, joined = (
        load_extractor("test_vit", device, weights=tmp_path / "vit.safetensors", pooling=pooling)
        for pooling in ("network", "class_and_mean")
    )
    assert (
        compute_cosine(embed_image(joined, image), torch.cat([tokens[0], tokens[1:].mean(0)]))
        > 0.999
    )
    assert get_key(joined) != get_key(plain)


def test_class_and_mean_pooling_needs_a_class_token(resnet_weights):
    with pytest.raises(InputError, match="no class token"):
        load_extractor("resnet10t", weights=resnet_weights, pooling="class_and_mean")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {}),
        ("test_vit", {"act_layer": "quick_gelu"}),
        ("test_convnext", {}),
        ("beit_base_patch16_224", {"img_size": 160}),  # it uses a layer's weight by itself
    ],
)
@pytest.mark.parametrize("fuses_gelu", [False, True])
def test_optimized_network_differs_only_in_rounding(name, options, fuses_gelu, monkeypatch):
    monkeypatch.setattr(onednn, "FUSES_GELU", fuses_gelu)
    if name.startswith("beit"):
        network = timm.models.beit.Beit(embed_dim=32, depth=1, num_heads=2, **options).eval()
    else:
        network = timm.create_model(name, **options).eval()
    pixels = torch.randn(1, 3, 160, 160)
    with torch.no_grad():
        expected = network(pixels)
        optimized = optimize_for_inference(network, False, True)
        torch.testing.assert_close(optimized(pixels), expected, atol=1e-4, rtol=0)
        assert torch.equal(pickle.loads(pickle.dumps(optimized))(pixels), optimized(pixels))
        if has_bfloat16(pixels.device):
            with torch.autocast("cpu", torch.bfloat16):
                assert (
                    compute_cosine(optimize_for_inference(network, True, True)(pixels), expected)
                    > 0.999
                )
        assert torch.equal(network(pixels), expected)


def test_moved_weights_go_to_the_network_that_had_a_file(tmp_path):
    settings = compose_settings({"experiment": "best"}).model_dump()
    relocate_weights(settings, Path("first"))
    deep, clip = (settings["features"][name]["backbone"] for name in ("deep", "clip"))
    assert (deep["weights"], clip["weights"]) == (Path("first"), None)
    deep["weights"], clip["weights"] = None, "old"
    relocate_weights(settings, Path("new"))
    assert (deep["weights"], clip["weights"]) == (None, Path("new"))
    deep["weights"], clip["weights"] = "/old/a", "C:\\old\\b"
    relocate_weights(settings, tmp_path)
    assert (deep["weights"], clip["weights"]) == (tmp_path / "a", tmp_path / "b")


def test_key_and_model_file_follow_the_weights(resnet_weights, labeled_images, tmp_path):
    state, path = load_file(resnet_weights), tmp_path / "weights.safetensors"
    original_key = get_key(load_extractor("resnet10t", weights=resnet_weights))
    save_file(state, path)
    assert get_key(load_extractor("resnet10t", weights=path)) == original_key
    assert get_key(load_extractor("resnet10t", weights=path, size=64)) != original_key
    backbone = {"name": "resnet10t", "weights": path, "size": 32}
    model = TextureClassifier(features="deep", backbone=backbone)
    model.fit(*(part[8:16] for part in labeled_images)).save(tmp_path / "model")
    save_file({name: (value * (1 + 1e-6)).to(value.dtype) for name, value in state.items()}, path)
    assert get_key(load_extractor("resnet10t", weights=path)) != original_key
    assert TextureClassifier.load(tmp_path / "model").settings == model.settings
    save_file(state | {"bn1.bias": state["bn1.bias"] + 1}, path)
    with pytest.raises(InputError, match="other weights"):
        TextureClassifier.load(tmp_path / "model")


def test_weights_that_do_not_fit_are_refused(resnet_weights, tmp_path):
    state = load_file(resnet_weights)
    save_file(state | {"layer9.weight": torch.ones(1)}, tmp_path / "more.safetensors")
    del state["layer1.0.conv1.weight"]
    save_file(state, tmp_path / "less.safetensors")
    (tmp_path / "text.pth").write_text("not weights")
    messages = {
        "more.safetensors": "1 are unexpected",
        "less.safetensors": "1 tensors are missing",
        "text.pth": "Cannot load",
        "absent.pth": "no file",
    }
    for name, message in messages.items():
        with pytest.raises(InputError, match=message):
            load_extractor("resnet10t", weights=tmp_path / name)


def test_unknown_name_is_rejected():
    with pytest.raises(InputError, match="resnet19 is neither a preset nor a timm model"):
        load_extractor("resnet19")


def test_download_error_names_the_weights_setting(monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise ConnectionError("unreachable")

    monkeypatch.setattr(timm, "create_model", raise_connection_error)
    with pytest.raises(InputError, match=r"unreachable.*backbone\.weights=FILE"):
        load_extractor()


def test_statistics_are_those_of_the_tokens_after_each_third(tmp_path, image, device):
    network = timm.create_model("test_vit", num_classes=0).eval()
    save_file(network.state_dict(), tmp_path / "vit.safetensors")
    outputs = []
    for block in network.blocks[1::2]:
        block.register_forward_hook(lambda _, __, tokens: outputs.append(network.norm(tokens)[0]))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    network(transform(image)[None])
    parts = [outputs[2][0]] + [f(t[1:], 0) for t in outputs for f in (torch.mean, torch.std)]
    weights = [1 / 2] + [1 / 12] * 6
    expected = torch.cat([s**0.5 * p / p.norm() for s, p in zip(weights, parts, strict=True)])
    extractor = load_extractor(
        "test_vit", device, weights=tmp_path / "vit.safetensors", pooling="statistics"
    )
    assert compute_cosine(embed_image(extractor, image), expected.detach()) > 0.999


@pytest.mark.parametrize("native", [True, False])
def test_mixed_precision_is_close_and_keeps_float32_weights(
    resnet_weights, image, device, native, monkeypatch
):
    monkeypatch.setattr("subcat_torch.features.backbone.has_bfloat16", lambda _: native)
    full, mixed = (
        load_extractor("resnet10t", device, weights=resnet_weights, size=64, precision=precision)
        for precision in ("full", "mixed")
    )
    assert compute_cosine(embed_image(mixed, image), embed_image(full, image)) > 0.999
    assert torch.equal(embed_image(mixed, image), embed_image(full, image)) == (not native)
    assert (get_key(mixed) == get_key(full)) == (not native)
    torch.testing.assert_close(mixed.state_dict(), full.state_dict(), atol=0, rtol=0)


def test_training_images_match_in_another_precision(resnet_weights, labeled_images, monkeypatch):
    paths, labels = (part[8:16] for part in labeled_images)
    backbone = {"name": "resnet10t", "weights": resnet_weights, "size": 64, "precision": "mixed"}
    monkeypatch.setattr("subcat_torch.features.backbone.has_bfloat16", lambda _: True)
    classifier = TextureClassifier(features="deep", backbone=backbone).fit(paths, labels)
    monkeypatch.setattr("subcat_torch.features.backbone.has_bfloat16", lambda _: False)
    classifier.model_.hashes = None
    with VectorStore(classifier.runtime) as store:
        images = list(map(ImageRecord.from_image, paths))
        assert match_training_images(classifier.model_, images, store).all()


def test_frozen_network_keeps_its_batch_statistics_and_a_trainable_one_learns(resnet_weights):
    extractor, images = (
        load_extractor("resnet10t", weights=resnet_weights, size=32),
        torch.rand(4, 3, 32, 32),
    )
    expected, state = extractor(images), copy.deepcopy(extractor.state_dict())
    assert torch.equal(extractor.train()(images), expected)
    torch.testing.assert_close(extractor.state_dict(), state, rtol=0, atol=0)
    optimizer = torch.optim.SGD(extractor.eval().requires_grad_(True).parameters(), 0.01)
    extractor(images).square().sum().backward()
    optimizer.step()
    assert extractor.requires_grad_(False)(images).norm() < expected.norm()


def test_downloaded_weights_load_without_contacting_the_hub(resnet_weights, tmp_path, monkeypatch):
    repository_id, revision = timm.get_pretrained_cfg("resnet10t").hf_hub_id, "0" * 40
    repository = tmp_path / f"models--{repository_id.replace('/', '--')}"
    for directory in ("refs", f"snapshots/{revision}"):
        (repository / directory).mkdir(parents=True)
    (repository / "refs" / "main").write_text(revision)
    shutil.copy(resnet_weights, repository / "snapshots" / revision / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", None)
    expected = load_extractor("resnet10t", weights=resnet_weights).state_dict()
    torch.testing.assert_close(load_extractor("resnet10t").state_dict(), expected, rtol=0, atol=0)
