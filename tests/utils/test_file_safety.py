"""Only files that the package provably wrote are deleted or replaced, and permissions persist."""

import os
import shutil
import stat
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from helpers import FIXTURE_DIRECTORY
from runs import read_csv_rows, read_metrics
from safetensors.torch import save_file

from subcat_torch import InputError, TextureClassifier
from subcat_torch.data.dataset_cache import get_cached_dataset
from subcat_torch.model.file import read_model_file, write_model_file
from subcat_torch.utils.manifests import write_owned_file

USER_TEXT = "written by the user\n"
DIGEST = "0123456789abcdef" * 2
FIT_OPTIONS = "--preset", "classic", "--set", "features=lbp"


def write_user_file(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(USER_TEXT)
    return Path(path)


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def list_backups(directory):
    return {p.relative_to(directory).as_posix(): p.read_text() for p in directory.rglob("*.bak")}


def create_dataset():
    def write_files(directory):
        for label in "ab":
            (directory / label).mkdir()
            (directory / label / "1.png").write_text(label)

    # Otherwise `cache clear` would skip the dataset, as being in use by this process.
    with patch("subcat_torch.data.dataset_cache.mark_in_use"):
        return get_cached_dataset("demo", "demo-1", write_files)


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


@pytest.fixture
def run_train(subcat, textures):
    shutil.copytree(textures, "data")
    overrides = "dataset=fmd", "dataset.root=data", "features=lbp", "splits=1", "out=run"
    return lambda *extra_overrides: subcat("train", *overrides, "device=cpu", *extra_overrides)


def rename_image():
    """Invalidate the summary of a run."""
    path = max(Path("data/wavy").iterdir())
    path.rename(path.with_stem(f"{path.stem}z"))


@pytest.mark.parametrize(
    "name",
    [
        "datasets/demo-1/a/1.png",
        "datasets/dtd-202401151230/a/1.png",
        "attributes/dtd-202401151230.safetensors",
        f"codebooks/{DIGEST}.safetensors",
        f"search/{DIGEST}/model.safetensors",
    ],
)
def test_cache_commands_preserve_user_file_with_matching_name(name, cache, subcat, monkeypatch):
    path = write_user_file(cache / name)
    monkeypatch.setenv("SUBCAT_CACHE_LIMIT", "0.001kB")
    subcat("cache", "trim")
    subcat("cache", "clear", "all")
    assert path.read_text() == USER_TEXT


def test_clear_preserves_added_and_modified_dataset_files(subcat):
    directory = create_dataset()
    user_paths = {write_user_file(directory / name) for name in ("a/1.png", "a/notes.txt")}

    subcat("cache", "clear", "datasets")
    assert set(directory.rglob("*")) == {directory / "a", *user_paths}

    create_dataset()
    assert [(directory / label / "1.png").read_text() for label in "ab"] == ["a", "b"]
    assert list_backups(directory) == {"a/1.png.1.bak": USER_TEXT}


def test_clear_does_not_follow_symlink_to_identical_dataset(subcat, tmp_path):
    directory = create_dataset()
    directory.symlink_to(directory.rename(tmp_path / "copy"))
    subcat("cache", "clear", "datasets")
    assert (directory / "a" / "1.png").read_text() == "a"


def test_clear_deletes_downloaded_archive_but_not_its_replacement(subcat, cache):
    downloaded, replaced = cache / "datasets" / "1.zip", cache / "datasets" / "2.zip"
    for path in (downloaded, replaced):
        with write_owned_file(path) as temp_path:
            temp_path.write_text("archive")
    write_user_file(replaced)
    subcat("cache", "clear", "datasets")
    assert list(cache.glob("datasets/*.zip")) == [replaced]


def test_rerun_preserves_user_logs_and_removes_outdated_logs(run_train):
    user_path = write_user_file("run/lightning_logs/csv/version_0/metrics.csv")
    log_path = Path("run/lightning_logs/csv/metrics.csv")
    run_train("logger=csv")
    assert (
        float(read_csv_rows(log_path)[-1]["mean_accuracy"])
        == read_metrics("run")["accuracy"]["mean"]
    )
    rename_image()
    run_train()
    assert not log_path.exists()
    assert user_path.read_text() == USER_TEXT


@pytest.mark.parametrize("is_outdated", [False, True])
def test_rerun_backs_up_modified_files(run_train, is_outdated):
    run_train("logger=csv")
    names = ["predictions.csv", "report.html", "metrics.json", "lightning_logs/csv/metrics.csv"]
    names += ["split_1/model.safetensors", "split_1/result.npz"]
    for name in names:
        write_user_file(f"run/{name}")
    if is_outdated:
        rename_image()
    run_train("logger=csv")
    assert list_backups(Path("run")) == {f"{name}.1.bak": USER_TEXT for name in names}
    assert len(read_csv_rows("run/predictions.csv")) == 36


def test_rerun_preserves_modes_and_symlinks_and_makes_no_backups(run_train):
    run_train()
    Path("run/predictions.csv").chmod(0o600)
    Path("run/report.html").symlink_to(Path("run/report.html").rename("moved.html").absolute())
    rename_image()
    run_train()
    assert [get_mode("run/predictions.csv"), get_mode("run/metrics.json")] == [0o600, 0o644]
    assert Path("run/report.html").readlink() == Path("moved.html").absolute()
    assert list_backups(Path.cwd()) == {}


def test_rerun_deletes_only_obsolete_splits_of_this_run(run_train):
    user_paths = [write_user_file(f"run/{name}") for name in (".lock", "split_7/result.npz")]
    run_train()
    for name in ("split_1_copy", "split_2", "split_3"):
        shutil.copytree("run/split_1", f"run/{name}")
    shutil.copy(FIXTURE_DIRECTORY / "model_v1.safetensors", "run/split_3/model.safetensors")
    run_train()
    remaining = {path.parent.name for path in Path("run").glob("*/model.safetensors")}
    assert remaining == {"split_1", "split_1_copy", "split_3"}
    assert [path.read_text() for path in user_paths] == [USER_TEXT] * 2


def test_run_without_manifests_is_resumed(run_train):
    run_train()
    for manifest_path in list(Path("run").glob(".*.subcat")):
        manifest_path.unlink()
    assert "already has 1 of 1" in run_train().err
    assert list_backups(Path("run")) == {}


def test_sweep_backs_up_files_of_another_program(run_train):
    names = "multirun.yaml", "sweep.csv", "sweep.svg"
    for name in names:
        write_user_file(f"run/{name}")
    for _ in range(2):
        run_train("-m", "seed=1")
    assert list_backups(Path("run")) == {f"{name}.1.bak": USER_TEXT for name in names}


def test_refit_follows_symlinks_and_preserves_modes(subcat, textures):
    subcat("fit", textures, "-o", "target.safetensors", *FIT_OPTIONS)
    expected = {}
    for suffix in (".safetensors", ".html"):
        target = Path(f"target{suffix}")
        target.chmod(0o600)
        Path(f"link{suffix}").symlink_to(target)
        expected[target] = target.stat().st_ino
    subcat("fit", textures, "-o", "link.safetensors", *FIT_OPTIONS)
    for target, previous_inode in expected.items():
        assert target.with_stem("link").readlink() == target
        assert target.stat().st_ino != previous_inode
        assert get_mode(target) == 0o600


def test_predict_backs_up_modified_overlay(subcat, labeled_images):
    TextureClassifier(features="lbp").fit(*labeled_images).save("model")
    command = "predict", "model", labeled_images[0][0], "--tile", 24, "--overlays", "overlays"
    subcat(*command)
    (overlay,) = Path("overlays").glob("*.png")
    write_user_file(overlay)
    for _ in range(2):
        subcat(*command)
    assert list_backups(Path("overlays")) == {f"{overlay.name}.1.bak": USER_TEXT}


def test_save_replaces_only_a_model(labeled_images, tmp_path):
    model = TextureClassifier(features="lbp").fit(*labeled_images)
    path = Path(shutil.copy(FIXTURE_DIRECTORY / "model_v1.safetensors", tmp_path))
    model.save(path)
    assert TextureClassifier.load(path).classes_.tolist() == model.classes_.tolist()

    write_user_file(tmp_path / "labels.csv")
    for name, metadata_text in {"mention": "subcat-torch", "long_header": "x" * 2**21}.items():
        save_file({"weight": torch.ones(1)}, tmp_path / name, {"note": metadata_text})
    for name in ("labels.csv", "mention", "long_header"):
        expected = (tmp_path / name).read_bytes()
        with pytest.raises(InputError, match=f"{name} is not a model"):
            model.save(tmp_path / name)
        assert (tmp_path / name).read_bytes() == expected


def test_model_with_long_header_is_replaceable(tmp_path):
    for text in ("x" * 2**21, "new"):
        write_model_file(tmp_path / "model", {"text": text}, {"weight": torch.ones(1)})
    assert read_model_file(tmp_path / "model", torch.device("cpu"))[0] == {"text": "new"}
