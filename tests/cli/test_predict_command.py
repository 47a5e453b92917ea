import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import timm
from helpers import (
    CLASSIC,
    SMALL_CODEBOOK,
    build_network_options,
    generate_grain,
    parse_csv_rows,
    save_image,
    write_grains,
)
from image_files import INVALID_FILES, LOSSLESS_FILES, LOSSY_FILES

from subcat_torch import TextureClassifier
from subcat_torch.model.file import FORMAT_VERSION
from subcat_torch.pipeline.tiles import compute_tile_boxes

CLASSES = ["=1+1", "plain", "été, [波]"]
ESCAPED_CLASSES = ["'=1+1", *CLASSES[1:]]


@pytest.fixture(scope="module")
def model(tmp_path_factory, resnet_weights):
    directory = tmp_path_factory.mktemp("model")
    paths = write_grains(directory, dict.fromkeys(CLASSES, 12))
    backbone = {"name": "resnet10t", "weights": resnet_weights, "size": 32}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SUBCAT_CACHE", str(directory / "cache"))
        classifier = TextureClassifier(
            codebook=SMALL_CODEBOOK, backbone=backbone, weights={"ifv": 1}
        )
        classifier.fit(paths, [path.parent.name for path in paths]).save(directory / "model")
    return directory / "model"


def parse_probabilities(row):
    ranked = [key.removeprefix("predicted") for key in row if key.startswith("predicted")]
    return {row[f"predicted{rank}"]: float(row[f"probability{rank}"]) for rank in ranked}


def test_predict_prints_rows_in_order_as_csv_or_jsonl(subcat, model, cache):
    paths = write_grains("new (1), é", {"a": 2, "b": 1, "c": 1}, first_seed=50)
    Path("new (1), é/notes.txt").write_text("no image")
    shutil.copy(paths[0], "+named")
    table = subcat("predict", model, "new (1), é", "+named")
    assert table.out.startswith("path,predicted,probability,error,novelty\n")
    rows = parse_csv_rows(table)
    assert [row["path"] for row in rows] == [*map(str, paths), "'+named"]
    assert [row["predicted"] for row in rows] == [ESCAPED_CLASSES[n] for n in (0, 0, 1, 2, 0)]
    lines = subcat("predict", model, paths[0], "--format=jsonl").out.splitlines()
    expected = {"predicted": "=1+1", "probability": float(rows[0]["probability"]), "error": None}
    expected["novelty"] = float(rows[0]["novelty"])
    assert list(map(json.loads, lines)) == [{"path": str(paths[0])} | expected]
    assert not cache.exists()


def test_predict_top_ranks_probabilities_that_sum_to_one(subcat, model):
    path = save_image("a.png", generate_grain(1, 50))
    (top_two,), (all_classes,) = (
        parse_csv_rows(subcat("predict", model, path, "--top", k)) for k in (2, 9)
    )
    assert list(top_two)[4:] == ["predicted_2", "probability_2", "novelty"]
    assert top_two.items() < all_classes.items()
    ranked = list(parse_probabilities(all_classes).values())
    assert ranked == sorted(ranked, reverse=True)
    assert sum(ranked) == pytest.approx(1, abs=1e-7)
    expected = TextureClassifier.load(model).predict_proba([path])[0]
    assert parse_probabilities(all_classes) == pytest.approx(
        dict(zip(ESCAPED_CLASSES, expected, strict=True)), abs=1e-8
    )


def test_predict_is_independent_of_batch(subcat):
    paths = write_grains("data", {"a": 40, "b": 40})
    subcat("fit", "data", "-o", "model", *CLASSIC, "--set=codebook.dimensions=64")  # long vectors
    others = write_grains("new", {"a": 30, "b": 30, "c": 30}, first_seed=100)
    batch_rows = parse_csv_rows(subcat("predict", "model", *others, paths[0], "--top=2"))
    for index, path in ((5, others[5]), (80, others[80]), (-1, paths[0])):
        assert parse_csv_rows(subcat("predict", "model", path, "--top=2")) == [batch_rows[index]]


def test_predict_is_independent_of_file_format(subcat, model):
    for index, (encode, reference) in enumerate((LOSSLESS_FILES | LOSSY_FILES).values()):
        Path(f"{index}.TIF").write_bytes(encode())  # the format is detected from the content
        save_image(f"{index}.png", np.atleast_3d(reference).astype(np.uint8)[..., ::-1])
    ranges = {"8 bits in 16": 255, "doubles to 255": 255} | {
        n: 4095 for n in LOSSY_FILES if n.startswith("12")
    }
    for white in (None, 255, 4095):
        names = {
            n: name
            for n, name in enumerate(LOSSLESS_FILES | LOSSY_FILES)
            if ranges.get(name) == white
        }
        files = [f"{index}.{suffix}" for index in names for suffix in ("TIF", "png")]
        options = [f"--range={white}"] if white else []
        rows = parse_csv_rows(subcat("predict", model, *files, "--top=3", *options))
        for name, encoded, reference in zip(names.values(), rows[::2], rows[1::2], strict=True):
            tolerance = 0 if name in LOSSLESS_FILES else 0.1
            assert parse_probabilities(encoded) == pytest.approx(
                parse_probabilities(reference), abs=tolerance
            ), name


def test_predict_accepts_any_image_size(subcat, model):
    generator = np.random.default_rng(0)
    for height, width in [(1, 1), (16, 16), (16, 20000), (30000, 2)]:
        save_image(
            f"sizes/{height}x{width}.png", generator.integers(0, 256, (height, width), np.uint8)
        )
    for value in (0, 255):
        save_image(f"sizes/blank{value}.png", np.full((60, 60), value, np.uint8))
    save_image("sizes/50 megapixels.jpg", np.tile(generate_grain(2, 0, 100), (60, 84)))
    rows = parse_csv_rows(subcat("predict", model, "sizes", "--top=3"))
    assert [sum(parse_probabilities(row).values()) for row in rows] == pytest.approx([1] * 7)


@pytest.mark.parametrize("options", [[], ["--tile=48"]])
def test_predict_reports_unreadable_images_and_continues(subcat, model, options):
    for name, (encode, _) in INVALID_FILES.items():
        Path(name).write_bytes(encode())
    valid_path = save_image("good.png", generate_grain(2, 50))
    result = subcat("predict", model, *INVALID_FILES, "absent.png", valid_path, *options, status=1)
    *failed, absent, last = parse_csv_rows(result)
    for row, (_, message) in zip(failed, INVALID_FILES.values(), strict=True):
        assert message in row["error"]
        assert row["predicted"] == row["probability"] == ""
    assert "No such file" in absent["error"]
    assert (last["predicted"], last["error"]) == (CLASSES[2], "")
    assert f"{len(INVALID_FILES) + 1} of {len(INVALID_FILES) + 2} images failed" in result.err


def test_predict_tile_finds_anomalous_tile(subcat, model):
    strip = np.hstack([generate_grain(1 if index == 3 else 2, 50 + index) for index in range(8)])
    for directory in ("a", "b"):
        save_image(f"{directory}/strip.png", strip)
    result = subcat("predict", model, ".", "--tile", 48)
    assert result.out.startswith(
        "path,predicted,probability,error,x,y,width,height,share,novelty\n"
    )
    rows = parse_csv_rows(result)[:8]
    assert [row["predicted"] for row in rows] == [CLASSES[1 if p == 3 else 2] for p in range(8)]
    assert list(rows[3].values())[4:9] == ["144", "0", "48", "48", "0.12500000"]
    assert "été, [波] 87.5%, plain 12.5%" in result.err
    (single_row,) = parse_csv_rows(
        subcat("predict", model, save_image(".tile.png", strip[:, 144:192]))
    )
    assert single_row["probability"] == rows[3]["probability"]
    overlays = list(Path("subcat-overlays").glob("*.png"))
    assert [cv2.imread(str(path)).ndim for path in overlays] == [3, 3]
    assert subcat("predict", model, ".", "--tile", 48).out == result.out  # overlays are not inputs
    assert "in 2 classes: a, b." in subcat("fit", ".", "-o", "model", *CLASSIC).out


@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_predict_with_stored_backbone_needs_no_weights_file(subcat, name, monkeypatch):
    from safetensors.torch import save_file

    save_file(timm.create_model(name).state_dict(), "weights.safetensors")
    write_grains("data", {"a": 3, "b": 3})
    options = [*build_network_options("weights.safetensors"), f"--backbone={name}"]
    subcat("fit", "data", "-o", "small", *options)
    subcat("fit", "data", "-o", "full", *options, "--with-backbone")
    expected = subcat("predict", "small", "data").out
    Path("weights.safetensors").rename("moved.safetensors")
    assert "no file" in subcat("predict", "small", "data", status=1).err
    assert subcat("predict", "small", "data", "--weights=moved.safetensors").out == expected
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)  # a download would fail
    assert subcat("predict", "full", "data").out == expected
    TextureClassifier.load("full").save("resaved")
    assert subcat("predict", "resaved", "data").out == expected


def test_predict_reports_invalid_model_file(subcat, model):
    image, content = save_image("a.png", generate_grain(0, 0)), model.read_bytes()
    Path("cut").write_bytes(content[:-1])
    Path("newer").write_bytes(
        content.replace(b'"format_version":"%d"' % FORMAT_VERSION, b'"format_version":"9"')
    )
    for file, message in {"cut": "damaged", "newer": "newer", image: "not a subcat-torch"}.items():
        result = subcat("predict", file, image, status=1)
        assert message in result.err
        assert not result.out


def test_predict_writes_utf8_and_handles_closed_pipe(model, tmp_path):
    (path,) = write_grains(tmp_path, {"other": 0, "b": 1})
    script = "from subcat_torch.cli.command import main; main()"
    command = [sys.executable, "-c", script, "predict", model, *[path] * 2000]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, **pipes
    ) as process:
        process.stdout.readline()
        assert CLASSES[1] in process.stdout.readline().decode()
        process.stdout.close()
        assert b"Error" not in process.stderr.read()
    assert process.returncode == 141


def test_tile_cells_partition_image_and_windows_keep_full_size():
    for width, height, side in np.random.default_rng(0).integers(1, 90, (200, 3)):
        windows, cells = compute_tile_boxes(width, height, side)
        coverage = np.zeros((height, width), int)
        for x, y, cell_width, cell_height in cells:
            coverage[y : y + cell_height, x : x + cell_width] += 1
        assert (coverage == 1).all()
        assert (windows[:, 2:] == [min(side, width), min(side, height)]).all()
        assert (windows[:, :2] >= 0).all()
        assert (windows[:, :2] + windows[:, 2:] == cells[:, :2] + cells[:, 2:]).all()
