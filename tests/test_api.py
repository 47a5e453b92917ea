"""TextureClassifier."""

import copy
import os
import pickle
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from helpers import SMALL_CODEBOOK, write_grains
from PIL import Image
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GridSearchCV
from torch import nn

from subcat_torch import DenseSIFT, InputError, TextureClassifier


def build_classifier(**settings):
    return TextureClassifier(**{"features": "ifv", "codebook": SMALL_CODEBOOK} | settings)


def write_image(path, pixels):
    cv2.imwrite(str(path), pixels)
    return path


@pytest.mark.parametrize("classifier", ["svm", "subcategory"])
def test_saved_model_predicts_identically(labeled_images, tmp_path, cache, classifier, device):
    paths, labels = labeled_images
    model = build_classifier(classifier=classifier, device=device).fit(paths[::2], labels[::2])
    before = model.predict_proba(paths)
    assert (model.predict(paths[1::2]) == labels[1::2]).mean() > 0.3  # chance is 1/6
    model.save(tmp_path / "model.safetensors")
    shutil.rmtree(cache)
    loaded = TextureClassifier.load(tmp_path / "model.safetensors", device)
    np.testing.assert_array_equal(loaded.predict_proba(paths), before)
    assert loaded.settings == model.settings
    assert loaded.classes_.tolist() == sorted(set(labels))


@pytest.mark.parametrize("svdd", ["batched", "cvxpylayers"])
def test_fit_depends_only_on_the_seed(labeled_images, cache, svdd):
    paths, labels = labeled_images

    def fit_and_predict(seed):
        shutil.rmtree(cache, ignore_errors=True)
        torch.manual_seed(int.from_bytes(os.urandom(4)))
        model = build_classifier(seed=seed, svdd=svdd, classifier={"subcategory_size": 4})
        return model.fit(paths[:36], labels[:36]).predict_proba(paths[:8])

    first = fit_and_predict(0)
    np.testing.assert_array_equal(fit_and_predict(0), first)
    assert not np.array_equal(fit_and_predict(1), first)


def test_fused_and_portable_paths_give_the_same_vectors(labeled_images, tmp_path, device):
    paths, labels = labeled_images
    build_classifier(device=device).fit(paths[::3], labels[::3]).save(tmp_path / "model")
    fused, portable = (
        TextureClassifier.load(tmp_path / "model", device, fused).embed(paths[:10])
        for fused in (True, False)
    )
    assert (fused * portable).sum(1).min() > 0.9995


def test_feature_weights_scale_the_kernel(labeled_images, resnet_weights):
    paths, labels = labeled_images
    backbone = {"name": "resnet10t", "weights": str(resnet_weights), "size": 32}
    model = build_classifier(
        features="ifv_deep",
        backbone=backbone,
        weights={"ifv": 1, "deep": 3},
        kernel="linear",
        orientations=1,
        **{"codebook.stored_bits": None},
    )
    vectors = model.fit(paths[::4], labels[::4]).embed(paths[::4])
    np.testing.assert_allclose((vectors[:, :264] ** 2).sum(1), 0.25, atol=1e-3)
    gram = model.model_.classifier.head.within.gram.cpu()
    np.testing.assert_allclose(vectors @ vectors.T, gram, atol=1e-5)


def test_feature_of_weight_zero_is_not_loaded(labeled_images):
    paths, labels = labeled_images
    model = build_classifier(features="ifv_deep", backbone="no_such_network", weights={"deep": 0})
    assert model.fit(paths[::4], labels[::4]).embed(paths[:1]).shape == (1, 264)


def test_prediction_is_independent_of_the_batch(labeled_images, tmp_path, cache, device):
    paths, labels = labeled_images
    random = np.random.default_rng(0)
    sizes = [(1, 1), (16, 16), (5, 200), (71, 158), (16, 16), (90, 33)]
    unusual_paths = [
        write_image(tmp_path / f"{index}.png", random.integers(0, 256, size, np.uint8))
        for index, size in enumerate(sizes)
    ]
    unusual_paths.append(write_image(tmp_path / "blank.png", np.full((40, 50), 77, np.uint8)))
    model = build_classifier(device=device).fit(
        paths[::3] + unusual_paths, labels[::3] + labels[:70:10]
    )
    batched = model.predict_proba(unusual_paths)
    assert np.isfinite(batched).all()
    shutil.rmtree(cache)
    np.testing.assert_allclose(
        [model.predict_proba([p])[0] for p in unusual_paths], batched, atol=1e-4
    )


@pytest.mark.parametrize("counts", [(5, 5), (3, 3, 3), (30, 30, 1)])
def test_classes_with_exclusive_components_are_separated(tmp_path, counts):
    """Their plain Fisher vectors average to zero, and every new image is then misclassified."""
    train_paths = write_grains(tmp_path / "train_paths", dict(zip("abc", counts, strict=False)))
    test_paths = write_grains(
        tmp_path / "test_paths", dict.fromkeys("abc"[: len(counts)], 8), first_seed=100
    )
    model = TextureClassifier(features="ifv").fit(
        train_paths, [path.parent.name for path in train_paths]
    )
    assert model.predict(test_paths).tolist() == [path.parent.name for path in test_paths]


def test_fit_rejects_only_blank_images(tmp_path):
    blanks = [write_image(tmp_path / f"{v}.png", np.full((50, 50), v, np.uint8)) for v in (9, 99)]
    with pytest.raises(InputError, match="blank"):
        build_classifier().fit(blanks, ["dark", "light"])


def test_fit_accepts_array_labels_and_save_expands_the_home_directory(
    labeled_images, tmp_path, monkeypatch
):
    paths, labels = labeled_images
    monkeypatch.setenv("HOME", str(tmp_path))
    groups = [index // 12 for index in range(36)]
    plain = build_classifier(seed=1, classifier={"C": 2.0}).fit(paths[:36], labels[:36], groups)
    converted = build_classifier(seed=np.int64(1), classifier={"C": np.float64(2)})
    converted.fit(paths[:36], np.array(labels[:36], object), torch.tensor(groups)).save("~/model")
    assert (tmp_path / "model").is_file()
    loaded = TextureClassifier.load("~/model")
    shutil.copy(paths[0], tmp_path / "image.png")
    assert loaded.predict(["~/image.png"]) == plain.predict(paths[:1])
    np.testing.assert_array_equal(loaded.predict_proba(paths[:3]), plain.predict_proba(paths[:3]))


def test_model_supports_pickling_and_undecodable_file_names(labeled_images, tmp_path):
    paths, labels = labeled_images
    model = build_classifier().fit(paths[::4], labels[::4])
    model.save(path := tmp_path / os.fsdecode(b"caf\xe9"))
    for restored in (pickle.loads(pickle.dumps(model)), TextureClassifier.load(path)):
        np.testing.assert_array_equal(
            restored.predict_proba(paths[:3]), model.predict_proba(paths[:3])
        )


@pytest.mark.parametrize(("images", "components"), [(72, 256), (36, 128), (3, 16)])
def test_few_descriptors_get_fewer_components(labeled_images, images, components):
    paths, labels = (part[:: 72 // images] for part in labeled_images)
    model = build_classifier(
        codebook={"dimensions": 2, "iterations": 1, "samples_per_component": 70}, orientations=1
    ).fit(paths, labels)
    assert model.embed(paths[:1]).shape[1] == components * (2 * 2 + 1)


def test_integer_labels_stay_integers(labeled_images, tmp_path):
    paths, _ = labeled_images
    build_classifier().fit(paths[:24], np.repeat([10, 2], 12)).save(tmp_path / "model")
    assert TextureClassifier.load(tmp_path / "model").predict(paths[:1]).tolist() == [10]


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda paths: build_classifier().predict(paths), "not been fitted"),
        (lambda paths: build_classifier().fit(paths, ["a"]), "72 images but 1 labels"),
        (lambda paths: build_classifier().fit(paths, ["a"] * 72), "two classes"),
        (lambda paths: build_classifier().fit(paths[0], ["a"]), "single"),
        (lambda paths: build_classifier().fit(["absent.png", paths[0]], "ab"), "absent.png"),
        (lambda paths: build_classifier().fit(paths[:3], ["a", "b", np.nan]), "not float, str"),
        (lambda paths: build_classifier().fit([], []), "at least 1 image"),
        (lambda paths: build_classifier().fit(paths[:24], [1, 2] * 12).predict([]), "at least 1"),
        (lambda paths: build_classifier().fit(paths[:4], [1, 2] * 2).score(paths[:1], "1"), "type"),
        (lambda paths: build_classifier(backbone=nn.ReLU()), "none of the features ifv uses"),
        (
            lambda paths: build_classifier(
                features="mean", descriptor=nn.Threshold(0.5, np.nan)
            ).fit(paths[:4], "aabb"),
            "finite",
        ),
        (lambda paths: build_classifier(featurs="ifv"), "featurs"),
        (lambda paths: build_classifier(features="sfit"), "ifv_deep"),
        (lambda paths: build_classifier(classifier={"C": -1}), "C=-1"),
        (lambda paths: build_classifier(weights={"ifv": 0}), "weight above 0"),
    ],
)
def test_invalid_argument_error_names_the_cause(labeled_images, operation, message):
    with pytest.raises(InputError, match=message):
        operation(labeled_images[0])


CONVERTERS = {
    "bytes": lambda path: path.read_bytes(),
    "pil": Image.open,
    "array": lambda path: np.array(Image.open(path).convert("RGB")),
    "tensor": lambda path: torch.tensor(np.array(Image.open(path).convert("RGB"))).permute(2, 0, 1),
}


@pytest.mark.parametrize("kind", CONVERTERS)
def test_every_input_type_gives_the_result_of_paths(labeled_images, kind):
    paths, labels = (part[::2] for part in labeled_images)
    images = list(map(CONVERTERS[kind], paths))
    expected, actual = (
        build_classifier(features=["ifv", "lbp"]).fit(inputs, labels) for inputs in (paths, images)
    )
    for method in ("predict", "predict_proba", "novelty", "embed"):
        np.testing.assert_array_equal(
            getattr(actual, method)(images[:6]), getattr(expected, method)(paths[:6])
        )


def test_classify_returns_labels_probabilities_and_novelty_from_one_pass(labeled_images):
    paths, labels = labeled_images
    model = TextureClassifier(features="lbp").fit(paths[::2], labels[::2])
    prediction = model.classify(iter(paths[1::2]))  # an iterator cannot be read twice
    assert prediction.labels.tolist() == model.classes_[prediction.probabilities.argmax(1)].tolist()
    np.testing.assert_array_equal(prediction.novelty, model.novelty(paths[1::2]))
    assert (
        model.score(paths[1::2], labels[1::2]) == np.mean(prediction.labels == labels[1::2]) > 0.3
    )
    assert model.score(paths[1:4:2], ["?", prediction.labels[1]], sample_weight=[1, 3]) == 0.75


def test_clone_and_grid_search_follow_the_parameters(labeled_images):
    paths, labels = (part[:36] for part in labeled_images)
    model = TextureClassifier(features="lbp", classifier={"C": 2.0}).fit(paths, labels)
    cloned = clone(model).set_params(classifier__C=5.0)
    assert is_classifier(cloned) and not hasattr(cloned, "classes_")
    assert (model.settings.classifier.C, cloned.settings.classifier.C) == (2, 5)
    assert TextureClassifier(**cloned.get_params()).settings == cloned.settings
    search = GridSearchCV(model, {"gamma": [0.5, 2.0]}, cv=2, error_score="raise").fit(
        paths, labels
    )
    assert search.best_estimator_.model_.settings.gamma == search.best_params_["gamma"]
    assert search.best_score_ == search.cv_results_["mean_test_score"].max() > 1 / 3
    with pytest.raises(InputError, match="gamma"):
        model.set_params(gamma=-1)
    assert "gamma" not in model.get_params()


def test_clone_of_a_loaded_model_keeps_its_settings(labeled_images, tmp_path):
    TextureClassifier(features="lbp", seed=3).fit(*labeled_images).save(tmp_path / "model")
    loaded = TextureClassifier.load(tmp_path / "model")
    assert clone(loaded).set_params(fused=False).settings == loaded.settings
    with pytest.raises(InputError, match="expected device or fused, got seed"):
        loaded.set_params(seed=1)


def build_convolution(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 24, 7, stride=2), nn.BatchNorm2d(24), nn.ReLU())


@pytest.mark.parametrize(
    ("role", "features"), [("descriptor", "ifv"), ("descriptor", "mean"), ("backbone", "deep")]
)
def test_custom_module_is_fitted_saved_and_left_unchanged(role, features, tmp_path):
    paths = write_grains(tmp_path / "train", {"a": 6, "b": 6})
    test_paths = write_grains(tmp_path / "test", {"a": 4, "b": 4}, first_seed=100)
    labels, module = [path.parent.name for path in paths], build_convolution(0)
    state, options = copy.deepcopy(module.state_dict()), {"orientations": 1, "backbone.size": 48}
    model = build_classifier(features=features, **options, **{role: module}).fit(paths, labels)
    assert model.predict(test_paths).tolist() == [path.parent.name for path in test_paths]
    assert module.training and all(parameter.requires_grad for parameter in module.parameters())
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    model.save(tmp_path / "model")
    loaded = TextureClassifier.load(tmp_path / "model", **{role: build_convolution(1)})
    np.testing.assert_array_equal(loaded.predict_proba(test_paths), model.predict_proba(test_paths))
    with pytest.raises(InputError, match=f"pass {role}=MODULE"):
        TextureClassifier.load(tmp_path / "model")
    with pytest.raises(InputError, match="architecture"):
        TextureClassifier.load(tmp_path / "model", **{role: nn.Conv2d(3, 4, 1)})


def test_custom_modules_with_equal_weights_do_not_share_cached_vectors(labeled_images):
    paths, labels = (part[::4] for part in labeled_images)
    for pooling in (nn.AvgPool2d(4), nn.MaxPool2d(4)):
        model = TextureClassifier(features="mean", descriptor=pooling, orientations=1)
        stored = model.fit(paths, labels).model_.classifier.kernel.vectors["mean"]
        np.testing.assert_array_equal(stored.float().cpu(), model.embed(paths))


def test_builtin_descriptor_instance_equals_its_settings(labeled_images):
    paths, labels = (part[::3] for part in labeled_images)
    by_settings = build_classifier().fit(paths, labels)
    options = by_settings.settings.features["ifv"].descriptor.model_dump(exclude={"kind"})
    by_instance = build_classifier(descriptor=DenseSIFT(**options)).fit(paths, labels)
    np.testing.assert_array_equal(by_instance.embed(paths), by_settings.embed(paths))


def test_library_prints_nothing(labeled_images, capfd):
    build_classifier().fit(*labeled_images).predict(labeled_images[0])
    assert capfd.readouterr() == ("", "")


class HookedNetwork(nn.Module):
    """Returns an intermediate output, which a hook stores on the module."""

    def __init__(self, use_closure=False):
        super().__init__()
        self.layers = build_convolution(0)
        closure = lambda *arguments: self.store_output(*arguments)  # noqa: E731
        self.layers[0].register_forward_hook(closure if use_closure else self.store_output)

    def store_output(self, layer, inputs, output):
        self.output = output.abs()

    def forward(self, images):
        self.layers(images)
        time.sleep(0.002)  # lets another thread overwrite the output
        return self.output


@pytest.mark.parametrize(("role", "features"), [("descriptor", "mean"), ("backbone", "deep")])
def test_stateful_custom_module_never_mixes_images(labeled_images, role, features):
    paths, labels = (part[::4] for part in labeled_images)
    options = {"features": features, "orientations": 1, "backbone.size": 48}
    model = TextureClassifier(**options, **{role: HookedNetwork()}).fit(paths, labels)
    expected = np.concatenate([model.embed([path]) for path in paths])
    stored = model.model_.classifier.kernel.vectors[features].float().cpu()
    with ThreadPoolExecutor(2) as pool:
        for actual in (stored, *pool.map(model.embed, [paths] * 2)):
            np.testing.assert_allclose(actual, expected, atol=5e-4)
    with pytest.raises(InputError, match="not closures"):
        TextureClassifier(**options, **{role: HookedNetwork(use_closure=True)}).fit(paths, labels)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_custom_backbone_runs_in_its_own_dtype(labeled_images, dtype):
    paths, labels = (part[::6] for part in labeled_images)
    expected, actual = (
        TextureClassifier(features="deep", backbone=module, **{"backbone.size": 48})
        .fit(paths, labels)
        .embed(paths)
        for module in (build_convolution(0), build_convolution(0).to(dtype))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-2)


def test_caller_autocast_and_inference_mode_have_no_effect(labeled_images, cache):
    paths, labels = (part[::4] for part in labeled_images)
    expected = build_classifier().fit(paths, labels).predict_proba(paths)
    shutil.rmtree(cache)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        model = build_classifier().fit(paths, labels)
        np.testing.assert_array_equal(model.predict_proba(paths), expected)
    model.model_.load_state_dict(copy.deepcopy(model.model_.state_dict()))
