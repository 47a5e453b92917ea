import errno
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest
import torch
from helpers import FIXTURE_DIRECTORY
from runs import (
    assert_same_results,
    build_backbone_overrides,
    build_train_overrides,
    create_spy_environment,
    get_file_versions,
    read_csv_rows,
    read_metrics,
    read_predictions,
    start_script,
    wait_for_exit,
)
from safetensors.torch import load_file, save_file
from tensorboardX.proto.event_pb2 import Event as TensorBoardEvent

from subcat_torch.errors import InputError
from subcat_torch.experiment import run_directory
from subcat_torch.experiment.run_directory import (
    RunConfig,
    lock_run_directory,
    read_recorded_config,
)

OVERRIDES = build_train_overrides("data", "[1,2]")


@pytest.fixture
def run_train(subcat, textures):
    shutil.copytree(textures, "data")
    return lambda *overrides, **options: subcat("train", *OVERRIDES, *overrides, **options)


@pytest.fixture
def reference_run(run_train, tmp_path_factory):
    """The directory of an uninterrupted run, created once per session."""
    directory = tmp_path_factory.getbasetemp() / "reference_run"
    if not directory.exists():
        run_train(f"out={directory}")
    return directory


@pytest.mark.parametrize(
    "fault",
    [
        {"function": "FitDriver.fit_model", "signal": "SIGTERM"},
        {"renamed_path": "model.safetensors", "signal": "SIGKILL"},
    ],
    ids=["SIGTERM while fitting", "SIGKILL while saving"],
)
def test_killed_run_resumes_from_finished_split(run_train, reference_run, cache, fault):
    environment = create_spy_environment(**fault, skip_count=1, wait_for="a/split_1/result.npz")
    status, _, _ = wait_for_exit(start_script(*OVERRIDES, "out=a", **environment))
    assert status == -getattr(signal, fault["signal"])
    versions = get_file_versions("a")
    assert [path.parent.name for path in versions] == ["split_1"]
    assert not Path("a/metrics.json").exists()
    shutil.rmtree(cache)
    assert "already has 1 of 2 splits" in run_train("out=a").err
    assert versions.items() < get_file_versions("a").items()
    assert_same_results("a", reference_run)


def test_run_killed_after_extraction_reuses_cached_vectors(run_train, reference_run, cache):
    shutil.rmtree(cache, ignore_errors=True)
    environment = create_spy_environment(function="SplitModule.training_step", signal="SIGKILL")
    assert wait_for_exit(start_script(*OVERRIDES, "out=a", **environment))[0] == -signal.SIGKILL
    shards = set(cache.glob("features/**/*.safetensors"))
    assert shards
    run_train("out=a")
    assert set(cache.glob("features/**/*.safetensors")) == shards
    assert_same_results("a", reference_run)


def test_full_disk_at_any_file_loses_no_split(run_train, reference_run, monkeypatch):
    replace_path, versions = Path.replace, {}
    names = ["config.yaml", "split_2/model.safetensors", "split_2/result.npz", "report.html"]
    for name in [*names, "predictions.csv", "metrics.json", ".finished"]:

        def fail_replace(source, target, name=name):
            if target != Path("a", name):
                return replace_path(source, target)
            source.write_bytes(source.read_bytes()[:20])
            raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", fail_replace)
            assert f"a/{name}: No space left" in run_train("out=a", status=1).err
        assert not Path("a", name).exists()
        assert versions.items() <= get_file_versions("a", "*/result.npz").items()
        versions = get_file_versions("a", "*/result.npz")
    assert len(versions) == 2
    run_train("out=a")
    assert_same_results("a", reference_run)


def test_locked_directory_rejects_other_settings_and_queues_same(
    run_train, reference_run, monkeypatch
):
    is_waiting = Event()
    monkeypatch.setattr(run_directory, "LOCK_POLL_SECONDS", 0.05)
    monkeypatch.setattr(run_directory.logger, "info", lambda *_: is_waiting.set())
    lock = lock_run_directory(Path("a"), RunConfig(read_recorded_config(reference_run)))
    with ThreadPoolExecutor(1) as executor:
        executor.submit(lock.__enter__).result()
        assert "other settings is using a" in run_train("out=a", "seed=1", status=1).err
        assert read_recorded_config(Path("a"))["seed"] == 0

        def finish_first_run():
            assert is_waiting.wait(60)
            shutil.copytree(reference_run, "a", dirs_exist_ok=True)
            versions = get_file_versions("a")
            lock.__exit__(None, None, None)
            return versions

        versions = executor.submit(finish_first_run)
        assert "already has 2 of 2" in run_train("out=a").err
    assert get_file_versions("a") == versions.result()
    assert_same_results("a", reference_run)


def test_lock_rechecks_directory_after_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr(
        run_directory, "_acquire_lock", lambda *_: (tmp_path / "a" / "metrics.json").touch()
    )
    with pytest.raises(InputError, match="other settings"):
        lock_run_directory(tmp_path / "a", RunConfig({"seed": 0})).__enter__()


@pytest.mark.parametrize("name", ["config.yaml", "predictions.csv", "metrics.json"])
def test_train_preserves_user_file(run_train, name):
    Path(name).write_text("user data")
    assert "choose another out" in run_train("out=.", status=1).err
    assert Path(name).read_text() == "user data"


def test_results_of_other_settings_are_preserved(run_train, subcat, reference_run):
    shutil.copytree(reference_run, "a")
    versions = get_file_versions("a", "**/[!.]*")
    assert "other settings" in run_train("out=a", "seed=1", status=1).err
    overrides = [*OVERRIDES[:2], "model=a/split_1/model.safetensors", "out=a"]
    assert "other settings" in subcat("eval", *overrides, status=1).err
    run_train("out=a", "rank_timeout=5")
    assert get_file_versions("a", "**/[!.]*") == versions


def test_results_of_release_with_other_keys_are_preserved(run_train):
    Path("a").mkdir()
    shutil.copy(FIXTURE_DIRECTORY / "released_config.yaml", "a/config.yaml")
    Path("a/metrics.json").write_text("{}")
    assert "other settings" in run_train("out=a", status=1).err
    assert Path("a/metrics.json").read_text() == "{}"


def test_rerun_deletes_split_that_no_longer_exists(run_train, reference_run):
    shutil.copytree(reference_run, "a")
    shutil.copytree("a/split_1", "a/split_9")
    run_train("out=a")
    assert sorted(path.parent.name for path in get_file_versions("a")) == ["split_1", "split_2"]


@pytest.mark.parametrize("name", ["split_2/result.npz", "split_2/model.safetensors", "report.html"])
def test_rerun_regenerates_damaged_file(run_train, name):
    run_train("out=a", "ablations=true")
    shutil.copytree("a", "b")
    content, versions = Path("a", name).read_bytes(), get_file_versions("a", "split_1/*")
    middle = len(content) // 2
    Path("a", name).write_bytes(content[:middle] + bytes(200) + content[middle + 200 :])
    run_train("out=a", "ablations=true")
    assert get_file_versions("a", "split_1/*") == versions
    Path("a", f"{name}.1.bak").unlink(missing_ok=name.endswith("safetensors"))
    assert_same_results("a", "b")


def test_rerun_detects_renamed_and_changed_images(run_train, reference_run):
    shutil.copytree(reference_run, "a")
    versions, old_path = get_file_versions("a"), max(Path("data/wavy").iterdir())
    new_path = old_path.rename(old_path.with_name("z.png"))
    run_train("out=a")
    assert get_file_versions("a") == versions
    assert str(old_path) not in {row["path"] for row in read_predictions("a")}
    assert "z.png" in Path("a/report.html").read_text() + Path("a/predictions.csv").read_text()

    shutil.copy(next(Path("data/grid").iterdir()), new_path)
    assert "already has" not in run_train("out=a").err
    run_train("out=b")
    assert_same_results("a", "b")


def test_rerun_detects_changed_weights_and_model(run_train, subcat, resnet_weights):
    weights_path = shutil.copy(resnet_weights, "w.safetensors")
    overrides = ["features=deep", *build_backbone_overrides(weights_path), "splits=1", "out=a"]
    command = ["eval", *OVERRIDES[:2], "device=cpu", "model=a/split_1/model.safetensors", "out=e"]
    run_train(*overrides)
    subcat(*command)
    old_predictions = read_predictions("a")
    assert "already has 1 of 1" in subcat(*command).err
    weights = load_file(resnet_weights)
    weights["conv1.0.weight"] = torch.roll(weights["conv1.0.weight"], 1, 0)
    save_file(weights, weights_path)
    run_train(*overrides)
    subcat(*command)
    assert read_predictions("e") == read_predictions("a") != old_predictions


def test_run_config_matches_only_identical_settings(tmp_path):
    values = {"features": {"ifv": {"weight": 1}, "lbp": {"weight": 1}}, "seed": 0}
    with lock_run_directory(tmp_path, RunConfig(values)):
        assert RunConfig.from_config(values | {"out": "a", "devices": 2}).is_recorded_in(tmp_path)
        assert not RunConfig(values | {"new_key": 1}).is_recorded_in(tmp_path)
        reordered = {"features": dict(reversed(values["features"].items()))}
        assert not RunConfig(values | reordered).is_recorded_in(tmp_path)


def test_run_config_round_trips_ambiguous_yaml_values(tmp_path):
    config = RunConfig({"numbers": [1e-7, 1e20, 10], "texts": ["1e3", "no", "é: #", "${x}", "0x1"]})
    with lock_run_directory(tmp_path, config):
        assert read_recorded_config(tmp_path) == config.values


def read_tensorboard_accuracies(directory):
    (path,) = Path(directory, "lightning_logs/tensorboard").glob("events.*")
    content, accuracies = path.read_bytes(), {}
    assert b"classifier/C" in content
    while content:  # a record is its length, a checksum, the event and a checksum
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = TensorBoardEvent.FromString(content[12:end]), content[end + 4 :]
        for value in event.summary.value:
            if value.tag == "accuracy":
                accuracies[event.step] = value.simple_value
    return accuracies


@pytest.mark.parametrize("kinds", [("csv", "tensorboard"), ("tensorboard", "csv")])
def test_loggers_receive_every_split_also_of_finished_run(run_train, kinds):
    run_train("out=a", f"logger={kinds[0]}")
    versions, accuracy = get_file_versions("a"), read_metrics("a")["accuracy"]
    run_train("out=a", f"logger={kinds[1]}")
    assert get_file_versions("a") == versions
    expected = dict(enumerate(accuracy["splits"], 1))
    *split_rows, mean_row = read_csv_rows("a/lightning_logs/csv/metrics.csv")
    assert {int(row["step"]): float(row["accuracy"]) for row in split_rows} == expected
    assert (float(mean_row["mean_accuracy"]), mean_row["step"]) == (accuracy["mean"], "0")
    assert read_tensorboard_accuracies("a") == pytest.approx(expected)
    for kind in kinds:
        assert "components: 8" in Path(f"a/lightning_logs/{kind}/hparams.yaml").read_text()
