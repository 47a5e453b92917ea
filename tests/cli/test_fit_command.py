import re
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import (
    CLASSIC,
    ROOT,
    build_network_options,
    generate_grain,
    parse_accuracy,
    parse_csv_rows,
    save_image,
    write_grains,
)
from safetensors.torch import load_file

from subcat_torch import TextureClassifier
from subcat_torch.cli import fit as fit_command
from subcat_torch.pipeline import fit as fit_driver

CLASS_COUNTS = {"oak": 10, "ash": 10, "elm": 10}


@pytest.fixture
def fit(subcat):
    return lambda *options, images="data", status=0: subcat(
        "fit", images, "-o", "model", *CLASSIC, *options, status=status
    )


@pytest.fixture
def folds(monkeypatch):
    """The training paths and the test paths of each fold of the latest fit."""
    fold_paths, write_report = [], fit_command.write_report

    def record_folds(path, header, examples, scan, results, *arguments):
        write_report(path, header, examples, scan, results, *arguments)
        paths = {example.image.digest: example.image.path for example in examples}
        fold_paths[:] = [
            (
                {paths[digest] for digest, _ in result.fit.images},
                {example.image.path for example in result.examples},
            )
            for result in results
        ]

    monkeypatch.setattr(fit_command, "write_report", record_folds)
    return fold_paths


def count_training_files(model_path):
    return len(load_file(model_path)["training.sources"].unique())


def test_fit_scores_then_fits_on_all_images(fit, subcat):
    write_grains("data", CLASS_COUNTS)
    write_grains("new", CLASS_COUNTS, first_seed=100)
    result = fit()
    assert parse_accuracy(result) == (100, 88.6, 100)  # the Wilson interval for 30 of 30
    assert "30 images in 3 classes" in result.out
    assert count_training_files("model") == 30
    assert Path("model.html").is_file()
    rows = parse_csv_rows(subcat("predict", "model", "new"))
    assert [row["predicted"] for row in rows] == [Path(row["path"]).parent.name for row in rows]


def test_fit_holds_out_copies_together(fit, folds):
    for seed in range(30):
        pixels, stem = generate_grain(0, seed, 96), f"data/{'ab'[seed % 2]}/{seed}"
        save_image(f"{stem}.png", pixels)
        save_image(f"{stem}.1.jpg", pixels)
        save_image(f"{stem}.2.png", cv2.resize(pixels, (80, 80)))
        save_image(f"{stem}.3.png", pixels[4:, 3:] + np.uint8(3))
    result = fit()
    _, low, high = parse_accuracy(result)
    assert low < 50 < high
    assert "near-copies of another image: 90" in result.out
    for parts in folds:
        training_paths, test_paths = ({path.name.split(".")[0] for path in part} for part in parts)
        assert not training_paths & test_paths


@pytest.mark.parametrize("source", ["data", "data/labels.csv"])
def test_fit_holds_out_groups_together(fit, folds, source):
    lines = []
    for specimen in range(3):
        for path in write_grains("ungrouped", {"oak": 4, "ash": 4}, first_seed=10 * specimen):
            name = Path(path.parent.name, f"plank{specimen}", path.name)
            save_image("data" / name, cv2.imread(str(path)))
            lines.append(f"{name},{name.parts[0]},{name.parent}")
    Path("data/labels.csv").write_text("\n".join(["path,label,group", *lines]))
    result = fit(images=source)
    assert "3-fold cross-validation, on 24 images in 6 groups" in result.out
    assert parse_accuracy(result)[1] == 61.0  # six trials, not 24
    for training_paths, test_paths in folds:
        assert not {path.parent for path in training_paths} & {path.parent for path in test_paths}


@pytest.mark.parametrize(
    "counts", [{"a": 1, "b": 1}, {"a/plank": 5, "b/plank": 5}, {"a": 8, "b": 1}]
)
def test_fit_reports_when_no_score_is_possible(fit, subcat, counts):
    paths = write_grains("data", counts)
    result = fit()
    assert "No honest score is possible" in result.out
    assert "%" not in result.out
    assert "No honest score" in Path("model.html").read_text()
    assert [r["predicted"] for r in parse_csv_rows(subcat("predict", "model", *paths))] == [
        path.parts[1] for path in paths
    ]


@pytest.mark.parametrize("test_name", ["test", "Val_set"])
def test_fit_excludes_leaked_images_from_predefined_split(fit, folds, test_name):
    train_paths = write_grains("data/train", CLASS_COUNTS)
    test_paths = write_grains(f"data/{test_name}", {"oak": 3, "ash": 3, "elm": 3}, first_seed=50)
    save_image(f"data/{test_name}/oak/copy.jpg", generate_grain(0, 0))
    save_image(f"data/{test_name}/fir/only.png", generate_grain(3, 0))
    result = fit()
    ((training_paths, test_fold_paths),) = folds
    assert test_fold_paths == set(test_paths)
    assert set(train_paths) <= training_paths
    assert "Not scored: 1 test image with a copy" in result.out
    assert re.search(r"not scored, .*: fir", result.out)
    assert count_training_files("model") == 41


def test_fit_cross_validates_when_all_test_images_are_copies(fit):
    write_grains("data/train", CLASS_COUNTS)
    shutil.copytree("data/train", "data/test")
    assert "5-fold cross-validation, on 60 images in 30 groups" in fit().out


def test_fit_predicts_rare_class(subcat):
    write_grains("data", {"intact": 100, "cracked": 1})
    write_grains("new", {"intact": 20, "cracked": 20}, first_seed=500)
    subcat("fit", "data", "-o", "model", "--preset=classic")
    rows = parse_csv_rows(subcat("predict", "model", "new"))
    is_cracked = [row["predicted"] == "cracked" for row in rows]
    assert sum(is_cracked[:20]) >= 16
    assert not any(is_cracked[20:])


def test_fit_supports_200_classes(subcat, resnet_weights):
    colors = np.random.default_rng(0).permutation(216)[:200, None] // [36, 6, 1] % 6 * 40 + 25
    for index, color in enumerate(colors):
        for seed in range(2):
            pixels = color + generate_grain(index, seed, 16)[..., None] / 35 - 4
            save_image(f"data/{index}/{seed}.png", pixels.astype(np.uint8))
    result = subcat("fit", "data", "-o", "model", *build_network_options(resnet_weights))
    assert parse_accuracy(result)[0] > 80
    (row,) = parse_csv_rows(subcat("predict", "model", "data/7/0.png", "--top", 200))
    assert row["predicted"] == "7"
    assert sum(float(v) for k, v in row.items() if "probability" in k) == pytest.approx(1, abs=1e-6)


def test_refit_decodes_only_new_images_without_leakage(fit, folds, decoded_paths, monkeypatch):
    codebook_names, fit_codebooks = [], fit_driver.fit_codebooks

    def record_codebooks(features, local_models, image_sets, *arguments):
        codebook_names.extend({image.path.name for image in images} for images in image_sets)
        return fit_codebooks(features, local_models, image_sets, *arguments)

    monkeypatch.setattr(fit_driver, "fit_codebooks", record_codebooks)
    for path in write_grains("data", CLASS_COUNTS):
        path.rename(path.with_stem(path.parent.name + path.stem))
    fit()
    decoded_paths.clear()
    added = write_grains("data", {"oak": 2, "ash": 1}, first_seed=50)
    Path("data/elm/elm0.png").rename("data/oak/elm0.png")
    Path("data/elm/elm1.png").unlink()
    assert "Keeping the codebooks" in fit().out
    assert set(decoded_paths) == set(added) and len(decoded_paths) <= 2 * len(
        added
    )  # with rotated copies
    assert sum(len(test_paths) for _, test_paths in folds) == count_training_files("model") == 32
    assert len(codebook_names) == 3  # for the even folds, the odd folds and the final model
    for fold, (_, test_paths) in enumerate(folds):
        assert not {path.name for path in test_paths} & codebook_names[fold % 2]


@pytest.mark.parametrize("added", [CLASS_COUNTS, {"oak": 0, "ash": 0, "elm": 0, "fir": 1}])
def test_refit_replaces_codebooks_after_large_change(fit, added):
    write_grains("data", CLASS_COUNTS)
    fit()
    write_grains("data", added, first_seed=100)
    assert "Keeping" not in fit().out


def test_fit_fresh_matches_empty_cache(fit, cache):
    write_grains("data", CLASS_COUNTS)
    fit()
    write_grains("data", {"oak": 1}, first_seed=50)
    fit("--fresh")
    fresh = load_file("model")
    shutil.rmtree(cache)
    fit()
    torch.testing.assert_close(load_file("model"), fresh, atol=0, rtol=0)


def test_fit_failure_keeps_previous_model(fit, monkeypatch):
    write_grains("data", CLASS_COUNTS)
    fit()
    before = Path("model").read_bytes()

    def fail_fsync(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", fail_fsync)
    assert "No space" in fit("--seed=1", status=1).err
    assert Path("model").read_bytes() == before
    assert not list(Path().glob(".*"))


def test_fit_lists_all_unreadable_images_before_extraction(fit, decoded_paths):
    valid_content = write_grains("data", CLASS_COUNTS)[0].read_bytes()
    invalid_files = {
        "oak/cut.png": valid_content[:200],
        "ash/empty.JPG": b"",
        "fir/page.jpg": b"<html>",
    }
    for name, content in invalid_files.items():
        Path("data", name).parent.mkdir(exist_ok=True)
        Path("data", name).write_bytes(content)
    cv2.imwritemulti("data/elm/stack.tif", [generate_grain(0, 0)] * 2)
    Path("data/elm/gone.png").symlink_to("nowhere")
    names = [*invalid_files, "elm/stack.tif", "elm/gone.png"]
    error = fit(status=1).err
    assert all(name in error for name in [*names, "--skip-unreadable"])
    assert not decoded_paths
    assert not Path("model").exists()
    result = fit("--skip-unreadable")
    assert all(name in result.err for name in names)
    assert "30 images in 3 classes" in result.out
    assert "readable image: fir" in result.out


def test_fit_ignores_hidden_and_non_image_files(fit):
    paths = write_grains("data", CLASS_COUNTS)
    paths[0].rename(paths[0].with_suffix(".PNG"))
    for name in (".git/a.png", "__MACOSX/oak/a.png", "oak/.ipynb_checkpoints/a.png", "cover.png"):
        save_image(f"data/{name}", generate_grain(0, 99))
    for name in ("oak/Thumbs.db", "oak/._0.png", "oak/notes.docx", "docs/a.pdf", ".DS_Store"):
        Path("data", name).parent.mkdir(exist_ok=True)
        Path("data", name).write_text("not an image")
    Path("data/oak/loop").symlink_to("..")
    output = fit().out
    assert "30 images in 3 classes" in output
    assert "1 image outside any class: data/cover.png" in output
    assert "2 files of other kinds: .docx, .pdf" in output


def test_fit_preserves_brightness_of_high_bit_depth_images(subcat, resnet_weights):
    def write_images(directory, first_seed, factor=1):
        for name, gain in (("dark", 3), ("light", 15)):
            for seed in range(first_seed, first_seed + 8):
                pixels = generate_grain(0, seed + 100 * gain) * np.uint16(gain * factor)
                save_image(f"{directory}/{name}/{seed}.tif", pixels)

    write_images("data", 0)
    write_images("new", 20)
    write_images("wider", 20, factor=16)
    options = ["fit", "data", "-o", "model", *build_network_options(resnet_weights)]
    result = subcat(*options)
    assert "16 high-bit-depth images with black 0 and white 4095" in result.out
    assert parse_accuracy(result)[0] == 100
    # The dark images fit in 10 bits, so the range must come from the model.
    dark = parse_csv_rows(subcat("predict", "model", "new/dark"))
    assert {row["predicted"] for row in dark} == {"dark"}
    assert "outside the range" in subcat("predict", "model", "wider/light", status=1).out
    wider = parse_csv_rows(subcat("predict", "model", "wider/dark", "--range", 65520))
    assert [row["probability"] for row in wider] == [row["probability"] for row in dark]

    before = load_file("model")["training.vectors.deep"]
    assert "white 16383" in subcat(*options, "--range=16383").out
    assert not torch.equal(load_file("model")["training.vectors.deep"], before)
    assert "16 images cannot be used" in subcat(*options, "--range=12", status=1).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "data"], "is a directory"),
        (["-o", "data/oak/0.png"], "not a model, and would be lost"),
        (["--report", "data/oak/0.png"], "not a report, and would be lost"),
        (["--report", "model"], "two files"),
        (["-o", "data/oak/0.png/model"], "Cannot write the model"),
        (["--range", "9,1"], "expected black < white"),
        (["--set", "color=red"], "color"),
        (["--set", "color"], "KEY=VALUE"),
        (["--set", "seed=[1"], "--set"),
        (["--backbone", "resnet18"], "no network"),
        (["--device", "tpu"], "device=tpu"),
        (["--preset=fast", "--backbone=hf-hub:a/b", "--with-backbone"], "cannot be stored"),
    ],
)
def test_fit_rejects_invalid_option_before_any_work(fit, cache, options, message):
    first, *_ = write_grains("data", {"oak": 2, "ash": 2})
    before = first.read_bytes()
    assert message in fit(*options, status=1).err
    assert first.read_bytes() == before
    assert not cache.exists()


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("absent", "no directory or file"),
        ("data/oak", "one per class"),
        ("data/oak/0.png", "one image"),
    ],
)
def test_fit_rejects_invalid_images_argument(fit, images, message):
    write_grains("data", {"oak": 2})
    assert message in fit(images=images, status=1).err
    assert "one class, 'oak'" in fit(status=1).err


def test_fit_suggests_encoding_flag(subcat):
    write_grains("data", {"chêne": 2, "ash": 2})
    lines = [f"{path},{path.parent.name}" for path in Path("data").glob("*/*")]
    Path("labels.csv").write_text("\n".join(lines), "cp1252")
    options = "fit", "labels.csv", "-o", "model", "--set=features=lbp"
    assert "--encoding cp1252" in subcat(*options, status=1).err
    assert "ash, chêne" in subcat(*options, "--encoding=cp1252").out


def test_fit_suggests_weights_flag(subcat, monkeypatch):
    def fail_download(*_, **__):
        raise OSError("The network is unreachable")

    monkeypatch.setattr("timm.models._builder.load_pretrained", fail_download)
    write_grains("data", {"oak": 2, "ash": 2})
    result = subcat("fit", "data", "-o", "model", "--preset=fast", "--backbone=resnet10t", status=1)
    assert "--weights FILE" in result.err
    assert "--preset classic" in result.err


def test_fit_and_predict_import_neither_lightning_nor_hydra(tmp_path):
    write_grains(tmp_path / "data", {"oak": 3, "ash": 3})
    images, model = str(tmp_path / "data"), str(tmp_path / "model")
    commands = ["fit", images, "-o", model, "--set=features=lbp"], ["predict", model, images]
    script = f"""
import sys
from subcat_torch.cli.command import main
for arguments in {commands!r}:
    sys.argv[1:] = arguments
    main()
assert not {{"lightning", "pytorch_lightning", "hydra"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_demo_images_can_be_fitted_and_predicted(subcat):
    subcat("demo", "textures")
    # Here the folds' codebooks have fewer components than the model's.
    assert parse_accuracy(subcat("fit", "textures", "-o", "model", "--preset", "classic"))[0] > 80
    rows = parse_csv_rows(subcat("predict", "model", "textures/dotted"))
    assert [row["predicted"] for row in rows] == ["dotted"] * 60
    assert [len(list(directory.iterdir())) for directory in Path("textures").iterdir()] == [60] * 6
    assert "exists" in subcat("demo", "textures", status=1).err


@pytest.mark.parametrize("order", [1, -1])
def test_fit_set_accepts_preset_and_keys_in_any_order(subcat, order):
    write_grains("data", {"a": 3, "b": 3})
    overrides = [
        "descriptor=patch3",
        "descriptor.step=4",
        "classifier=one_vs_rest",
        "classifier.C=1",
    ]
    overrides += ["features=[vlad,lbp]", "features.vlad.words=8", "features.lbp.kernel=chi2"]
    subcat("fit", "data", "-o", "model", *(f"--set={override}" for override in overrides[::order]))
    settings = TextureClassifier.load("model").settings
    vlad, classifier = settings.features["vlad"], settings.classifier
    assert (vlad.descriptor.kind, vlad.descriptor.step, vlad.words) == ("patch", 4, 8)
    assert (classifier.multiclass, classifier.C) == ("one_vs_rest", 1)
    assert settings.features["lbp"].kernel == "chi2"
