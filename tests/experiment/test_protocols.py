"""eval.py finds a model's split, and excludes its training images on other data."""

import io
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import generate_grain, save_image
from PIL import Image
from runs import read_predictions

from subcat_torch import TextureClassifier
from subcat_torch.data.synthetic import write_textures
from subcat_torch.model.serialization import load_model, save_model
from subcat_torch.utils.runtime import Runtime


def recompress(pixels, quality=85):
    buffer = io.BytesIO()
    Image.fromarray(np.ascontiguousarray(pixels)).save(buffer, "JPEG", quality=quality)
    return np.array(Image.open(buffer))


EDITS = [
    lambda pixels: recompress(pixels, 75),
    lambda pixels: recompress(cv2.resize(pixels, (48, 48), interpolation=cv2.INTER_AREA), 75),
    lambda pixels: recompress(cv2.resize(pixels, (224, 160))),
    lambda pixels: recompress(np.rot90(pixels)),
    lambda pixels: recompress(pixels[:, ::-1]),
]


@pytest.fixture
def run_eval(subcat):
    """Fit a model on dataset/train. dataset/test has 10 copies of its images, and 6 new images."""
    images = [generate_grain(index % 2, index, 96) for index in range(16)]
    paths = [save_image(f"dataset/train/{i % 2}/{i}.png", images[i]) for i in range(10)]
    for index, edit in enumerate(EDITS * 2):
        save_image(f"dataset/test/{index % 2}/copy_{index}.jpg", edit(images[index]))
    for index in range(10, 16):
        save_image(f"dataset/test/{index % 2}/new_{index}.png", images[index])
    TextureClassifier(features="lbp").fit(paths, ["0", "1"] * 5).save("model")

    def run_eval(directory, **options):
        overrides = "model=model", "dataset=folder", f"dataset.root={directory}", "out=run"
        return subcat("eval", *overrides, **options).err

    return run_eval


def read_scored_names():
    return {Path(row["path"]).name for row in read_predictions("run")}


@pytest.mark.parametrize("directory", ["dataset", "dataset/test"])
def test_eval_excludes_and_counts_copies(run_eval, cache, directory):
    if directory == "dataset/test":
        shutil.rmtree("dataset/train")
        shutil.rmtree(cache)
    assert "Leaving out 10 images" in run_eval(directory)
    assert read_scored_names() == {f"new_{index}.png" for index in range(10, 16)}


def test_eval_excludes_identical_pixels_and_files(run_eval):
    save_image("dataset/test/0/same pixels.bmp", cv2.imread("dataset/train/0/0.png"))
    shutil.copy("dataset/train/1/1.png", "dataset/test/1/same file.png")
    assert "Leaving out 12 images" in run_eval("dataset/test")


def test_eval_excludes_group_of_copy(run_eval):
    Path("dataset/test/0/specimen").mkdir()
    for name in "copy_0.jpg", "new_10.png":
        Path("dataset/test/0", name).rename(Path("dataset/test/0/specimen", name))
    run_eval("dataset/test")
    assert read_scored_names() == {f"new_{index}.png" for index in range(11, 16)}


def test_eval_rejects_dataset_of_training_images(run_eval):
    assert "fitted on every test image" in run_eval("dataset/train", status=1)


def test_eval_reports_model_without_hashes(run_eval):
    model = load_model(Path("model"), Runtime.from_device("cpu"))
    model.hashes = None
    save_model(model, Path("model"))
    assert "no hashes of its training images" in run_eval("dataset/test")


def test_eval_on_other_protocol_excludes_training_images(subcat, textures):
    root = f"dataset.root={textures}"
    subcat("train", "dataset=fmd", root, "features=lbp", "splits=2", "out=a")
    result = subcat("eval", "model=a/split_2/model.safetensors", "dataset=folder", root, "out=b")
    assert "Leaving out" in result.err
    expected, actual = ({row["path"] for row in read_predictions(run)} for run in "ab")
    assert actual == expected


def test_eval_finds_split_among_any_number_of_folds(subcat, textures):
    dataset = ["dataset=folder", f"dataset.root={textures}"]
    subcat("train", *dataset, "features=lbp", "dataset.split_count=7", "splits=6", "out=a")
    model = "model=a/split_6/model.safetensors"
    subcat("eval", *dataset, model, "out=b")
    assert read_predictions("a") == read_predictions("b")
    for seed, subset in enumerate(("train", "test"), 1):
        write_textures(Path("other", subset), per_class=1, side=48, seed=seed)
    subcat("eval", "dataset=folder", "dataset.root=other", model, "out=c")
    assert [row["split"] for row in read_predictions("c")] == ["1"] * 6
