"""The backbone sees every pixel, and large images also at their full resolution."""

import cv2
import numpy as np
import pytest
import timm
import torch
from helpers import compute_cosine, save_image
from safetensors.torch import save_file

from subcat_torch import FeatureExtractor, FisherEncoder, TextureClassifier
from subcat_torch.config.compose import compose_settings
from subcat_torch.config.model import DETAIL_FEATURE
from subcat_torch.data.pixels import DecodedImage
from subcat_torch.data.render import render_views
from subcat_torch.data.value_range import EIGHT_BITS
from subcat_torch.features.backbone import MAX_WINDOWS, count_windows
from subcat_torch.model.factory import build_extractor, build_local_model
from subcat_torch.ops.resize import build_mosaic, limit_pixel_count
from subcat_torch.utils.runtime import Runtime

SIZE = 64


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """The settings of a small transformer with random weights."""
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("weights") / "vit.safetensors"
    save_file(timm.create_model("test_vit").state_dict(), path)
    return {"name": "test_vit", "weights": str(path), "size": SIZE, "pooling": "extremes"}


def load_extractor(backbone, device="cpu", **overrides):
    settings = compose_settings({"features": "deep", "backbone": backbone | overrides})
    feature, runtime = settings.features["deep"], Runtime.from_device(device)
    return build_extractor(feature, build_local_model(feature, runtime, {}), {}, runtime)


def embed_images(extractor, images):
    return extractor([image.to(extractor.local_model.moments.device) for image in images]).cpu()


def generate_noise(height, width):
    generator = torch.Generator().manual_seed(height * width)
    return torch.randint(100, 150, (3, height, width), dtype=torch.uint8, generator=generator)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((9, 9), 1), ((3, 4), 1), ((3, 2), 2), ((9, 16), 2), ((1, 4), 4), ((16, 1), 16)],
)
def test_window_count_follows_the_aspect_ratio(shape, expected):
    assert count_windows(*shape) == expected


def test_window_count_is_bounded():
    assert count_windows(2, 8000) == MAX_WINDOWS


@pytest.mark.parametrize("shape", [(48, 64), (256, 64), (32, 512), (8, 400)])
@pytest.mark.parametrize("corner", [np.s_[:, :3, :3], np.s_[:, -3:, -3:]])
def test_corners_count_unless_the_view_is_a_crop(backbone, shape, corner):
    clean = generate_noise(*shape)
    marked = clean.clone()
    marked[corner] = 255
    covered, cropped = (
        embed_images(load_extractor(backbone, view=view), [clean, marked])
        for view in ("whole", "crop")
    )
    assert torch.dist(*cropped) < 1e-5 and torch.dist(*covered) > 1e-3


def test_statistics_cover_the_tokens_of_all_windows(backbone, device):
    extractor, strip = load_extractor(backbone, device), generate_noise(SIZE, 3 * SIZE)
    strip[..., :SIZE] //= 2
    network, outputs = load_extractor(backbone).local_model.network, []
    for block in network.blocks[1::2]:
        block.register_forward_hook(lambda _, __, tokens: outputs.append(network.norm(tokens)))
    mean, std = torch.tensor(extractor.local_model.preprocessing[-2:])[..., None, None]
    network((torch.stack(strip.split(SIZE, 2)) / 255 - mean) / std)
    tokens = [output[:, 1:].flatten(0, 1) for output in outputs]
    parts = [part for t in tokens for part in (t.mean(0), t.std(0))]
    parts += [tokens[-1].amax(0), tokens[-1].amin(0)]
    class_token = outputs[-1][:, 0].mean(0)
    expected = [class_token / class_token.norm(), *(p / p.norm() / 8**0.5 for p in parts)]
    torch.testing.assert_close(
        embed_images(extractor, [strip])[0], torch.cat(expected), atol=1e-4, rtol=0
    )


def test_a_batch_of_mixed_shapes_keeps_its_order(backbone, device):
    extractor = load_extractor(backbone, device)
    images = [generate_noise(*shape) for shape in ((40, 160), (50, 50), (90, 30), (30, 120))]
    images[1] = images[1] / 255
    expected = torch.cat([embed_images(extractor, [image]) for image in images])
    torch.testing.assert_close(embed_images(extractor, images), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("experiment", "view"),
    [
        (None, "whole"),
        ("fast", "whole"),
        ("best", "whole"),
        ("song2015", "crop"),
        ("cimpoi2014", "crop"),
    ],
)
@pytest.mark.parametrize("choice", [{}, {"backbone": "vgg16"}, {"backbone": "convnext_tiny"}])
def test_only_the_papers_crop(experiment, view, choice):
    settings = compose_settings({"experiment": experiment} | choice)
    assert {b.view for feature in settings.active_features.values() for b in feature.backbones} == {
        view
    }
    has_detail = DETAIL_FEATURE in settings.add_detail_feature(12e6).features
    assert has_detail == (view == "whole")


def test_detail_mosaic_holds_unscaled_patches_from_across_the_image():
    rows, columns = np.mgrid[:240, :40]
    values = np.stack([rows, columns, rows], 2).astype(np.uint8)
    mosaic = render_views(DecodedImage(values), EIGHT_BITS, 2**8, 60).detail
    np.testing.assert_array_equal(mosaic[:, 0, 0], np.r_[45:65, 110:130, 175:195])
    np.testing.assert_array_equal(mosaic[0, :, 1], np.arange(40))


def test_detail_feature_takes_its_weight_from_large_images_only():
    settings = compose_settings({})
    adapted = settings.add_detail_feature(1e6)
    assert adapted.weights == pytest.approx({"ifv": 0.07, "deep": 0.63, DETAIL_FEATURE: 0.3})
    assert adapted.add_detail_feature(1e6) == adapted
    assert adapted.add_detail_feature(1024 * 768) == settings
    fast = compose_settings({"experiment": "fast"})
    assert list(fast.add_detail_feature(640 * 640).features) == ["deep"]
    assert fast.add_detail_feature(1024 * 768).features[DETAIL_FEATURE].detail.side == 182


def write_weaves(directory, seeds):
    """Both periods vanish when the images are shrunk, which leaves only random illumination."""
    y, x = np.ogrid[:1000, :1100]
    paths = []
    for seed in seeds:
        period = 3 + seed % 2
        weave = 60 * np.sin(2 * np.pi * x / period) * np.sin(2 * np.pi * y / period)
        illumination = cv2.resize(np.random.default_rng(seed).normal(128, 9, (6, 6)), (1100, 1000))
        paths.append(save_image(directory / f"{seed}.png", (illumination + weave).astype(np.uint8)))
    return paths, [seed % 2 for seed in seeds]


@pytest.mark.parametrize("features", ["deep", "lbp"])
def test_fine_texture_survives_shrinking_and_saving(backbone, features, tmp_path, decoded_paths):
    (train, labels), (test, expected) = (
        write_weaves(tmp_path, s) for s in (range(8), range(8, 14))
    )
    model = TextureClassifier(
        features=features, backbone=backbone, max_pixels=2**16, orientations=1
    )
    model.fit(train, labels).save(tmp_path / "model", with_backbone=True)
    assert sorted(decoded_paths) == sorted(train)  # one decoding serves both views
    loaded = TextureClassifier.load(tmp_path / "model")
    assert loaded.predict(test).tolist() == expected
    np.testing.assert_array_equal(loaded.predict_proba(test), model.predict_proba(test))
    vectors = loaded.model_.encode(
        torch.from_numpy(cv2.imread(train[0], 0))[None, None].to(loaded.model_.device)
    )
    for name, train_vectors in loaded.model_.classifier.kernel.vectors.items():
        assert compute_cosine(vectors[name], train_vectors[0]) > 0.999


@pytest.mark.parametrize("shape", [(300, 500), (777, 91), (1, 70_000), (100, 100)])
def test_tensor_preprocessing_equals_that_of_files(shape):
    image = generate_noise(*shape)
    views = render_views(DecodedImage(image.permute(1, 2, 0).numpy()), EIGHT_BITS, 20_000, 60)
    np.testing.assert_array_equal(build_mosaic(image, 60).permute(1, 2, 0), views.detail)
    shrunk = limit_pixel_count(image, 20_000).permute(1, 2, 0)
    np.testing.assert_allclose(shrunk.int(), views.image.astype(int), atol=1)


@pytest.mark.parametrize("view", ["whole", "crop"])
@pytest.mark.parametrize("shape", [(128, 256), (390, 130)])
def test_token_positions_locate_a_changed_patch(backbone, view, shape):
    extractor, image = load_extractor(backbone, view=view), generate_noise(*shape)
    x, y, marked = shape[1] // 2 + 14, shape[0] // 2 - 18, image.clone()
    marked[:, y - 6 : y + 6, x - 6 : x + 6] = 255
    (before,), (after,) = (extractor.forward_features([pixels]) for pixels in (image, marked))
    index = (after.values - before.values).norm(dim=1).argmax()
    assert (after.centers[index] - torch.tensor([x, y])).abs().max() <= after.scales[index] / 2
    assert len(after.values) == extractor.local_model.count(*shape)


def test_token_statistics_of_segments_equal_those_of_images(backbone):
    extractor, images = load_extractor(backbone), [generate_noise(64, 128), generate_noise(64, 64)]
    (features,) = extractor.forward_features(images)
    statistics = extractor.pooling.accumulate(features, 2 * features.image_indices, 3)
    vectors = extractor.pooling.finalize(statistics)
    torch.testing.assert_close(vectors[::2], extractor(images), atol=1e-5, rtol=0)
    assert vectors[1].abs().max() == 0


def test_backbone_tokens_work_with_a_fisher_encoder(backbone):
    local_model, images = (
        load_extractor(backbone).local_model,
        [generate_noise(64, 192), generate_noise(64, 64)],
    )
    (features,) = FeatureExtractor(local_model, None).forward_features(images)
    encoder = FisherEncoder.fit(features.values, components=2, dimensions=4)
    expected = encoder(features.values.split([local_model.count(64, w) for w in (192, 64)]))
    torch.testing.assert_close(FeatureExtractor(local_model, encoder)(images), expected)
