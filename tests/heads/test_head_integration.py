"""The kernels and heads through TextureClassifier, the model file and the commands."""

import json
import shutil
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch
from helpers import SMALL_CODEBOOK, write_grains

from subcat_torch import InputError, TextureClassifier
from subcat_torch.config.compose import compose_settings
from subcat_torch.config.schema import KernelName
from subcat_torch.data.image import create_sources
from subcat_torch.heads import training_kernel
from subcat_torch.model.serialization import load_model
from subcat_torch.ops import memory
from subcat_torch.pipeline.fit import check_image_count
from subcat_torch.pipeline.predict import predict_sources
from subcat_torch.utils.runtime import Runtime

SMALL_OVERRIDES = ["features=ifv", "codebook.components=8", "codebook.samples_per_component=100"]

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", get_args(KernelName)[1:])
def test_each_kernel_classifies_and_survives_saving(name, tmp_path):
    paths = write_grains(tmp_path, {"a": 12, "b": 12, "c": 12})
    labels = [path.parent.name for path in paths]
    classifier = TextureClassifier(
        features=["ifv", "lbp"],
        kernel=name,
        codebook=SMALL_CODEBOOK,
        classifier={"subcategory_size": 3},
    )
    classifier.fit(paths[::2], labels[::2]).save(tmp_path / "model")
    probabilities = TextureClassifier.load(tmp_path / "model").predict_proba(paths[1::2])
    np.testing.assert_array_equal(probabilities, classifier.predict_proba(paths[1::2]))
    assert np.mean(classifier.classes_[probabilities.argmax(1)] == labels[1::2]) > 0.9


@pytest.mark.parametrize(
    "overrides",
    [
        {"orientations": 2},
        {"classifier": "svm"},
        {"classifier": "latent_svm"},
        {"classifier.feature": "lbp"},
    ],
)
def test_landmark_model_survives_saving(tmp_path, overrides):
    paths = write_grains(tmp_path, dict.fromkeys("abc", 16))
    labels = [path.parent.name for path in paths]
    settings = {"features": ["ifv", "lbp"], "codebook": SMALL_CODEBOOK, "classifier.landmarks": 15}
    classifier = TextureClassifier(**settings, **overrides).fit(paths[::2], labels[::2])
    classifier.save(tmp_path / "model")
    loaded, queries = TextureClassifier.load(tmp_path / "model"), paths[1::2]
    assert len(load_model(tmp_path / "model", Runtime(CPU)).classifier.landmark_indices) == 15
    assert (classifier.predict(queries) == labels[1::2]).mean() > 0.9
    np.testing.assert_array_equal(loaded.predict_proba(queries), classifier.predict_proba(queries))
    np.testing.assert_array_equal(loaded.novelty(queries), classifier.novelty(queries))


def test_subcategories_use_one_feature_while_the_svm_uses_both(
    labeled_images, resnet_weights, tmp_path
):
    paths, labels = labeled_images
    backbone = {"name": "resnet10t", "weights": resnet_weights, "size": 32}

    def compute_score_terms(features, **changes):
        changes |= {"subcategory_size": 3, "term": 1}
        settings = {"features": features, "backbone": backbone, "classifier": changes}
        estimator = TextureClassifier(codebook=SMALL_CODEBOOK, orientations=1, **settings)
        estimator.fit(paths[::2], labels[::2]).save(tmp_path / "model")
        model = load_model(tmp_path / "model", Runtime(CPU))
        records = list(predict_sources(model, create_sources(paths[1::6]), "Predicting"))
        svm_scores = np.stack([record.svm_scores for record in records])
        return svm_scores, np.stack([record.scores for record in records]) - svm_scores

    svm_scores, term = compute_score_terms("ifv_deep", feature="ifv")
    assert np.abs(term).max() > 0.1
    torch.testing.assert_close(svm_scores, compute_score_terms("ifv_deep")[0])
    torch.testing.assert_close(term, compute_score_terms("ifv")[1])
    with pytest.raises(InputError, match=r"classifier\.feature=deep: expected ifv"):
        compute_score_terms("ifv", feature="deep")


def test_fit_command_reports_on_a_landmark_fit(subcat, textures, tmp_path):
    options = "--preset=classic", "--set=features=lbp", "--set=classifier.landmarks=20"
    assert "Held-out accuracy" in subcat("fit", textures, "-o", "model", *options).out
    assert "dotted" in (tmp_path / "model.html").read_text()


def test_train_and_eval_support_joint_labels(subcat):
    """The classes a and b have the same texture, and their images have both labels."""
    write_grains("dtd/images", {"a": 24, "c": 12})
    Path("dtd/images/b").mkdir()
    for seed in range(12):
        shutil.move(f"dtd/images/a/{12 + seed}.png", f"dtd/images/b/{seed}.png")
    Path("dtd/labels").mkdir()
    names = [f"{label}/{seed}.png" for seed in range(12) for label in "abc"]
    for index, part in enumerate(("train", "val", "test")):
        Path(f"dtd/labels/{part}1.txt").write_text("\n".join(names[12 * index :][:12]))
    lines = (f"{name} {'c' if name[0] == 'c' else 'a b'} \n" for name in names)
    Path("dtd/labels/labels_joint_anno.txt").write_text("".join(lines))

    subcat("train", "dataset=dtd_joint", "dataset.root=dtd", *SMALL_OVERRIDES, "out=joint")
    subcat(
        "train",
        "dataset=dtd",
        "dataset.root=dtd",
        "classifier=one_vs_rest",
        *SMALL_OVERRIDES,
        "out=key",
    )
    model_override = "model=joint/split_1/model.safetensors"
    subcat("eval", "dataset=dtd_joint", "dataset.root=dtd", model_override, "out=evaluated")
    joint, key, evaluated = (
        json.loads(Path(run, "metrics.json").read_text()) for run in ("joint", "key", "evaluated")
    )
    assert [ap["mean"] for ap in joint["average_precision"].values()] == [100] * 3
    assert key["map"]["mean"] < 95
    assert (evaluated["map"], evaluated["C"]) == (joint["map"], joint["C"])
    assert TextureClassifier.load(model_override[6:]).settings.classifier.penalties == (10, 1, 100)


def test_fit_rejects_too_many_images_before_reading_any(
    monkeypatch, subcat, textures, labeled_images
):
    monkeypatch.setattr(training_kernel, "MAX_IMAGES", 100)
    monkeypatch.setattr("subcat_torch.data.image.read_bytes", None)
    with pytest.raises(InputError, match="limit is 100 training images, and there are 144"):
        TextureClassifier(orientations=2).fit(*labeled_images)
    assert (
        "orientations=1" in subcat("fit", textures, "-o", "m", "--set=orientations=4", status=1).err
    )


def test_train_rejects_too_many_images_before_reading_any(monkeypatch, subcat, textures):
    monkeypatch.setattr(training_kernel, "MAX_IMAGES", 50)
    monkeypatch.setattr("subcat_torch.data.image.read_bytes", None)
    result = subcat("train", "dataset=folder", f"dataset.root={textures}", status=1)
    assert "limit is 50 training images, and there are 57" in result.err


def test_size_check_counts_the_vectors_against_the_cgroup_limit(monkeypatch, tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in {"cgroup": "0::/job/step", "job/step/memory.max": "max"}.items():
        (tmp_path / name).write_text(f"{text}\n")
    (tmp_path / "job/memory.max").write_text(f"{10**9}\n")
    monkeypatch.setattr(memory, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    check_image_count(compose_settings({"features": "lbp"}), Runtime(CPU), 4800)
    with pytest.raises(InputError, match=r"takes 1.2 GB.* has 1.0"):
        check_image_count(compose_settings({}), Runtime(CPU), 4800)
