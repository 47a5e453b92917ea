"""The scores of one dataset's classes as a feature of another's images."""

import shutil

import numpy as np
import pytest
import torch
from helpers import SMALL_CODEBOOK, write_grains
from sklearn.svm import SVC

from subcat_torch import InputError, TextureClassifier
from subcat_torch.data.image import ImageRecord
from subcat_torch.pipeline.vector_store import VectorStore


@pytest.fixture
def settings(textures, resnet_weights, tmp_path):
    source = shutil.copytree(textures, tmp_path / "source")
    return {
        "attributes": {"dataset": "folder", "root": source},
        "codebook": SMALL_CODEBOOK,
        "backbone": {"name": "resnet10t", "weights": resnet_weights, "size": 32},
    }


@pytest.fixture
def grains(tmp_path):
    paths = write_grains(tmp_path / "grains", {"a": 6, "b": 6})
    return paths, [path.parent.name for path in paths]


def test_vector_is_the_centered_scores_of_linear_svms(settings, labeled_images, grains):
    direct = TextureClassifier(
        features="ifv_deep", classifier="one_vs_rest", kernel="linear", orientations=1, **settings
    )
    train_vectors, queries = (
        direct.fit(*labeled_images).embed(labeled_images[0]),
        direct.embed(grains[0]),
    )
    svm = SVC(C=direct.model_.classifier.penalty, kernel="linear", tol=1e-6)
    expected = np.stack(
        [
            (queries - train_vectors.mean(0))
            @ svm.fit(train_vectors, np.array(labeled_images[1]) == attribute).coef_[0]
            for attribute in direct.classes_
        ],
        1,
    )
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    model = TextureClassifier(features="attributes", **settings).fit(*grains)
    np.testing.assert_allclose(model.embed(grains[0]), expected, atol=0.02)
    cached = model.model_.classifier.kernel.vectors["attributes"][
        : len(grains[0])
    ]  # without rotated copies
    assert torch.equal(cached.float(), torch.from_numpy(model.embed(grains[0])))


def test_saved_model_needs_neither_the_dataset_nor_the_cache(settings, grains, tmp_path, cache):
    model = TextureClassifier(features=["attributes", "ifv"], kernel="rbf", **settings).fit(*grains)
    model.save(tmp_path / "model")
    for directory in (cache, settings["attributes"]["root"]):
        shutil.rmtree(directory)
    moved = shutil.copy(settings["backbone"]["weights"], tmp_path)
    loaded = TextureClassifier.load(tmp_path / "model", backbone_weights=moved)
    assert loaded.settings.features["attributes"].backbones[0].weights.parent == tmp_path
    np.testing.assert_array_equal(loaded.predict_proba(grains[0]), model.predict_proba(grains[0]))


def test_part_vectors_are_reused_from_the_cache(settings, grains, decoded_paths):
    TextureClassifier(features="attributes", **settings).fit(*grains)
    decoded_paths.clear()
    for features in ("attributes_ifv", "deep"):
        TextureClassifier(features=features, **settings).fit(*grains)
    assert not decoded_paths


def test_fit_rejects_the_attribute_training_images(settings, labeled_images):
    with pytest.raises(InputError, match="its own images"):
        TextureClassifier(features="attributes_ifv", **settings).fit(*labeled_images)


def test_evaluation_rejects_the_attribute_training_images(settings, grains, labeled_images):
    model = TextureClassifier(features="attributes_ifv", **settings).fit(*grains)
    with VectorStore(model.runtime) as store, pytest.raises(InputError, match="its own images"):
        store.get(model.model_.extractors, [ImageRecord.from_image(labeled_images[0][0])])
    assert len(model.predict(labeled_images[0][:2])) == 2
