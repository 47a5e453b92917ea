"""Novelty, the label "unknown", and rotated images, from the fit to the command."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CLASSIC,
    FIXTURE_DIRECTORY,
    SMALL_CODEBOOK,
    generate_grain,
    parse_csv_rows,
    save_image,
    write_fixed_weights,
    write_grains,
)

from subcat_torch import InputError, TextureClassifier


def test_codebook_feature_does_not_bias_novelty(tmp_path):
    train_paths = write_grains(tmp_path / "train_paths", {"a": 40, "b": 40})
    labels, test_paths = (
        [p.parent.name for p in train_paths],
        write_grains(tmp_path, {"a": 40, "b": 40}, 100),
    )
    model = TextureClassifier(features=["ifv", "lbp"], codebook=SMALL_CODEBOOK).fit(
        train_paths, labels
    )
    assert np.median(model.novelty(test_paths)) == pytest.approx(0.5, abs=0.15)
    with pytest.raises(InputError, match="without a codebook"):
        TextureClassifier(features="ifv", codebook=SMALL_CODEBOOK).fit(train_paths, labels).novelty(
            test_paths
        )


def test_predict_outputs_unknown_for_images_and_tiles(subcat):
    write_grains("data", {"a": 40, "b": 40})
    write_grains("new", {"a": 40, "b": 40, "c": 10}, first_seed=100)
    subcat("fit", "data", "-o", "model", *CLASSIC)
    plain = parse_csv_rows(subcat("predict", "model", "new"))
    thresholded = parse_csv_rows(subcat("predict", "model", "new", "--unknown", "5%"))
    unknown = [row["predicted"] == "unknown" for row in thresholded]
    assert sum(unknown[:80]) < 16  # a scale from 80 images is good to about ±3 points
    assert all(unknown[80:])
    for before, after, is_unknown in zip(plain, thresholded, unknown, strict=True):
        assert is_unknown == (float(before["novelty"]) > 0.95)
        assert after == before | ({"predicted": "unknown", "probability": ""} if is_unknown else {})
    scores = TextureClassifier.load("model").novelty([row["path"] for row in plain])
    np.testing.assert_allclose(scores, [float(row["novelty"]) for row in plain], atol=1e-7)

    save_image("strip.png", np.hstack([generate_grain(0, 100), generate_grain(2, 100)]))
    result = subcat("predict", "model", "strip.png", "--tile=48", "--unknown=0.05")
    assert [row["predicted"] for row in parse_csv_rows(result)] == [
        thresholded[0]["predicted"],
        "unknown",
    ]
    assert f"unknown {float(parse_csv_rows(result)[1]['share']):.1%}" in result.err
    assert "at least 999" in subcat("predict", "model", "new", "--unknown=0.001", status=1).err
    assert "between 0 and 1" in subcat("predict", "model", "new", "--unknown=5", status=2).err


def test_novelty_requires_two_groups_in_a_class(subcat):
    for path in write_grains("flat", {"a": 12, "b": 12}):
        save_image(
            Path("data", path.parent.name, "only", path.name),
            generate_grain(path.parent.name == "b", int(path.stem)),
        )
    subcat("fit", "data", "-o", "model", *CLASSIC)
    result = subcat("predict", "model", "flat/a/0.png", "--format=jsonl")
    assert json.loads(result.out)["novelty"] is None
    assert (
        "Novelty is not calibrated"
        in subcat("predict", "model", "flat", "--unknown=0.5", status=1).err
    )


def test_format_1_model_has_no_novelty(tmp_path):
    weights = write_fixed_weights(tmp_path / "weights.safetensors")
    model = TextureClassifier.load(
        FIXTURE_DIRECTORY / "model_v1.safetensors", backbone_weights=weights
    )
    with pytest.raises(InputError, match="Novelty is not calibrated"):
        model.novelty([FIXTURE_DIRECTORY / "texture.png"])


@pytest.mark.parametrize("orientations", [1, 2, 4, "auto"])
def test_rotated_copies_give_rotation_invariance(subcat, orientations):
    """The classes differ in direction by 61°, so a quarter turn brings each near the other."""
    write_grains("data", {"a": 10, "b": 10})
    for kind, name in enumerate("ab"):
        for seed in range(50, 55):
            save_image(f"rotated/{name}/{seed}.png", np.rot90(generate_grain(kind, seed)))
    result = subcat("fit", "data", "-o", "model", *CLASSIC, f"--set=orientations={orientations}")
    assert "on 20 images" in result.out
    rows = parse_csv_rows(subcat("predict", "model", "rotated"))
    correct_count = sum(row["predicted"] == Path(row["path"]).parent.name for row in rows)
    nearest = TextureClassifier.load("model").classify(["data/a/0.png"]).neighbor_indices
    assert len(set(nearest[0]) & set(range(20))) == 3
    assert correct_count == 10 if orientations != 1 else correct_count < 5
