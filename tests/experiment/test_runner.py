"""train.py and eval.py, from their overrides to their files."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT
from runs import (
    SMALL_CODEBOOK_OVERRIDES,
    build_backbone_overrides,
    build_train_overrides,
    read_metrics,
    read_predictions,
)
from safetensors.torch import load_file

from subcat_torch.data.synthetic import write_textures
from subcat_torch.experiment import datamodule
from subcat_torch.experiment.module import ExtractionModule, SplitModule

FISHER_OVERRIDES = [*SMALL_CODEBOOK_OVERRIDES, "features=ifv"]
STEPS = [
    (ExtractionModule, "predict_step"),
    (SplitModule, "training_step"),
    (SplitModule, "test_step"),
]
EXIT_MARKER = "main returned\n"
MAIN_SCRIPT = f"""
from subcat_torch.cli.command import main
main()
print({EXIT_MARKER!r}, end="", flush=True)
"""


@pytest.fixture
def dataset_overrides(textures):
    return ["dataset=fmd", f"dataset.root={textures}"]


@pytest.fixture
def lbp_overrides(dataset_overrides):
    return [*dataset_overrides, "features=lbp", "splits=1", "out=a"]


def test_train_runs_demo_by_default(subcat):
    table = subcat("train").out.splitlines()
    (directory,) = Path("runs").iterdir()
    metrics = read_metrics(directory)
    assert metrics["accuracy"]["mean"] > 80
    assert table[0].split() == ["split", "SVM", "fused", "mAP"]
    means = [f"{metrics[name]['mean']:.1f}" for name in ("svm_accuracy", "accuracy", "map")]
    assert table[3].split() == ["mean", *means]
    rows = [row for row in read_predictions(directory) if row["split"] == "2"]
    assert list(rows[0]) == ["split", "path", "label", "predicted", "probability"]
    correct_count = sum(row["label"] == row["predicted"] for row in rows)
    assert metrics["accuracy"]["splits"][1] == pytest.approx(100 * correct_count / len(rows))
    assert {"seconds", "protocol", "versions", "device"} < set(metrics)


@pytest.mark.parametrize(
    ("override", "expected"), [("classifier.term=0.5", 0.5), ("classifier=svm", None)]
)
def test_metrics_record_penalty_and_fusion_weight(subcat, lbp_overrides, override, expected):
    subcat("train", *lbp_overrides, override, "classifier.C=3")
    Path("a/metrics.json").unlink()
    assert "already has 1 of 1" in subcat("train", *lbp_overrides, override, "classifier.C=3").err
    metrics = read_metrics("a")
    assert (metrics["C"], metrics["fusion_weight"]) == ([3], [expected])


def test_results_do_not_depend_on_vector_batch_size(subcat, lbp_overrides, monkeypatch):
    subcat("train", *lbp_overrides)
    monkeypatch.setattr(datamodule, "BLOCK_ROWS", 7)
    subcat("train", *lbp_overrides, "out=b")
    models = (load_file(f"{run}/split_1/model.safetensors") for run in "ab")
    torch.testing.assert_close(*models, atol=0, rtol=0)
    assert read_metrics("a")["accuracy"] == read_metrics("b")["accuracy"]
    assert len(read_predictions("b")) == 36


def test_eval_reproduces_split_without_cache(subcat, dataset_overrides, cache, device):
    overrides = [*dataset_overrides, f"device={device}"]
    subcat("train", *overrides, *FISHER_OVERRIDES, "splits=[1,3]", "seed=7", "out=a")
    shutil.rmtree(cache)
    subcat("eval", *overrides, "model=a/split_3/model.safetensors", "out=b")
    expected = [row for row in read_predictions("a") if row["split"] == "3"]
    assert read_predictions("b") == expected
    assert len(expected) == 36


def test_eval_reproduces_latent_svm(subcat, dataset_overrides, lbp_overrides):
    overrides = "classifier=latent_svm", "classifier.subcategory_size=3"
    assert "latent_svm" in subcat("train", *lbp_overrides, *overrides).out
    subcat("eval", *dataset_overrides, "model=a/split_1/model.safetensors", "out=b")
    assert read_predictions("a") == read_predictions("b")


def test_eval_locates_weights_file(subcat, dataset_overrides, resnet_weights, monkeypatch):
    weights_path = Path(shutil.copy(resnet_weights, "w.safetensors"))
    backbone = build_backbone_overrides(weights_path)
    subcat("train", *dataset_overrides, *backbone, "features=deep", "splits=1", "out=a")
    monkeypatch.chdir("a")
    command = ["eval", *dataset_overrides, "model=split_1/model.safetensors"]
    subcat(*command, "out=b")
    (".." / weights_path).unlink()
    subcat(*command, f"backbone.weights={resnet_weights}", "out=c")
    assert read_predictions(".") == read_predictions("b") == read_predictions("c")


def test_train_runs_inside_slurm_job(subcat, lbp_overrides, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_JOB_NAME", "job")
    assert "fused" in subcat("train", *lbp_overrides).out


def test_song2015_uses_faiss_and_cvxpylayers(subcat, dataset_overrides, resnet_weights):
    called_packages = set()

    def record_call(frame, event, argument):
        called_packages.add(frame.f_globals.get("__name__", "").partition(".")[0])

    overrides = [*dataset_overrides, *build_backbone_overrides(resnet_weights), "splits=[1]"]
    import cvxpylayers.torch  # noqa: F401  (so that only calls are recorded)
    import faiss  # noqa: F401

    sys.settrace(record_call)
    try:
        assert "fused" in subcat("train", "experiment=song2015", *overrides).out
    finally:
        sys.settrace(None)
    assert {"faiss", "cvxpylayers"} <= called_packages


def test_fitted_model_is_independent_of_test_images(subcat, cache, resnet_weights):
    overrides = ["dataset=folder", "dataset.root=data", "classifier.subcategory_size=4"]
    overrides += [*SMALL_CODEBOOK_OVERRIDES, *build_backbone_overrides(resnet_weights)]
    write_textures(Path("data/train"), per_class=8, side=40)
    for seed in (1, 2):
        shutil.rmtree("data/test", ignore_errors=True)
        shutil.rmtree(cache, ignore_errors=True)
        write_textures(Path("data/test"), per_class=seed, side=30 * seed, seed=seed)
        subcat("train", *overrides, f"out={seed}")
    models = (load_file(f"{run}/split_1/model.safetensors") for run in "12")
    torch.testing.assert_close(*models, atol=0, rtol=0)


def test_predictions_escape_spreadsheet_formulas(subcat, textures):
    for source, name in (("grid", "=1+1"), ("wavy", "été, 波")):
        shutil.copytree(textures / source, Path("data", name))
    subcat("train", *build_train_overrides("data", splits=1), "out=a")
    assert {row["label"] for row in read_predictions("a")} == {"'=1+1", "été, 波"}


@pytest.mark.parametrize(("module_class", "step"), STEPS)
def test_steps_keep_sigterm_handler_and_exit_130_on_interrupt(
    subcat, lbp_overrides, monkeypatch, module_class, step
):
    def get_handlers():
        return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)

    def interrupt(self, batch):
        assert get_handlers() == expected_handlers
        raise KeyboardInterrupt

    expected_handlers = get_handlers()
    monkeypatch.setattr(module_class, step, interrupt)
    subcat("train", *lbp_overrides, status=130)
    assert get_handlers() == expected_handlers
    assert not Path("a/metrics.json").exists()


def test_finished_run_does_not_import_lightning(subcat, lbp_overrides):
    subcat("train", *lbp_overrides, "logger=csv")
    script = MAIN_SCRIPT + "import sys; assert 'lightning' not in sys.modules"
    subprocess.run(
        [sys.executable, "-c", script, "train", *lbp_overrides, "logger=csv"], check=True
    )


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["dataset=folder"], "dataset.root"),
        (["dataset.root=nowhere"], "nowhere"),
        (["splits=[9]"], "no split 9"),
        (["splits=[0]"], "splits.0=0"),
        (["neighbors=annoy"], "neighbors='annoy'"),
        (["+color=red"], "color"),
        (["features=null"], "expected one of attributes"),
        (["~seed"], "seed: Field required"),
        (["-m", f"out={__file__}"], "is a file"),
        ([f"backbone={__file__}"], "backbone.weights="),
        (["device=tpu"], "tpu"),
        (["logger=null"], "expected one of csv, none, tensorboard"),
        (["launcher=slurm"], "add -m"),
        (["devices=0"], "devices=0"),
        (["devices=2", "device=cuda:1"], "CUDA_VISIBLE_DEVICES"),
        (["devices=99", "device=cuda"], "devices=99: torch sees"),
        (["nodes=2"], "needs MASTER_ADDR, MASTER_PORT, NODE_RANK"),
        (["-m", "nodes=2"], "one node each"),
        (["-m", "launcher=gpus", "devices=1,2"], "each job one GPU"),
        (["-m", "classifier=svm,svn"], "svn"),
        (["-m", "classifier.C=interval(1,2)"], "expected a list of values"),
        (["features=deep", "backbone=resnet19"], "resnet19"),
        (["codebook.components=100000", "codebook.adaptive=false"], "components=100000"),
    ],
)
def test_train_names_invalid_setting(subcat, textures, overrides, expected_message):
    root = [] if overrides[0].startswith("dataset") else [f"dataset.root={textures}"]
    assert expected_message in subcat("train", *root, *overrides, status=1).err


@pytest.mark.parametrize(
    ("command", "override", "expected_message"),
    [
        ("train", "datset=fmd", "datset"),
        ("train", "dataset=fdm", "fdm"),
        ("train", "classifier.c=1", "classifier.c"),
        ("train", "seed=x", "seed='x'"),
        ("train", "splits=[1", "splits=[1"),
        ("train", "splits=1,2", "splits=1,2"),
        ("eval", "dataset=fmd", "model"),
        ("eval", "model=absent", "absent"),
    ],
)
def test_invalid_override_fails_briefly_without_files(subcat, command, override, expected_message):
    stderr = subcat(command, override, status=1).err
    assert expected_message in stderr
    assert "Traceback" not in stderr
    assert len(stderr.splitlines()) < 30
    assert not list(Path().iterdir())


@pytest.mark.parametrize("script", ["train.py", "eval.py"])
def test_scripts_reject_invalid_setting_without_importing_torch(tmp_path, script):
    command = [sys.executable, "-X", "importtime", ROOT / script, "fused=x", "++model=m"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert "fused='x'" in result.stderr
    assert "torch" not in {line.split()[-1] for line in result.stderr.splitlines()}


@pytest.mark.parametrize("command", ["fit", "train", "sweep"])
def test_no_output_after_main_returns(command, textures, resnet_weights, tmp_path):
    # A timm network imports Triton, whose bindings report objects that outlive the interpreter.
    train = ["train", "dataset=fmd", f"dataset.root={textures}", "splits=1", "device=cpu"]
    train += ["features=deep", *build_backbone_overrides(resnet_weights)]
    fit = ["fit", textures, "-o", "model", "--preset=fast", "--backbone=resnet10t"]
    fit += [f"--weights={resnet_weights}", "--set=backbone.size=32"]
    sweep = [*train, "-m", "launcher=gpus", "seed=1,2"]
    arguments = {"fit": fit, "train": train, "sweep": sweep}[command]
    result = subprocess.run(
        [sys.executable, "-c", MAIN_SCRIPT, *arguments],
        cwd=tmp_path,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert result.returncode == 0, result.stdout
    assert result.stdout.endswith(EXIT_MARKER), result.stdout
    assert "leaked" not in result.stdout
