import subprocess
import sys

import pytest
from helpers import ROOT
from hydra import compose, initialize_config_dir

from subcat_torch.cli.hydra_main import create_eval_job, create_train_job
from subcat_torch.cli.overrides import prepare_overrides
from subcat_torch.config.compose import (
    CONFIG_DIRECTORY,
    compose_settings,
    list_preset_names,
    parse_model_settings,
    resolve_config,
)
from subcat_torch.config.dataset import DatasetSettings

MODEL_GROUPS = ("features", "backbone", "classifier", "experiment")


def compose_with_hydra(*overrides, config_name="train"):
    overrides = prepare_overrides(list(overrides))
    with initialize_config_dir(str(CONFIG_DIRECTORY)):
        return resolve_config(compose(config_name, overrides))


@pytest.mark.parametrize(
    ("group", "name"),
    [(group, name) for group in MODEL_GROUPS for name in list_preset_names(group)]
    + [("backbone", "convnext_tiny.fb_in22k"), ("backbone", "hf-hub:timm/resnet18.a1_in1k")],
)
def test_compose_settings_matches_hydra(group, name):
    expected = parse_model_settings(compose_with_hydra("dataset=fmd", f"{group}={name}"))
    assert compose_settings({group: name}) == expected


@pytest.mark.parametrize("name", list_preset_names("dataset"))
def test_dataset_preset_is_valid_and_only_demo_omits_backbone(name):
    config = compose_with_hydra(f"dataset={name}")
    assert DatasetSettings.parse(config["dataset"]).name == name
    assert list(config["features"]) == (["ifv"] if name == "demo" else ["ifv", "deep"])


@pytest.mark.parametrize(("dataset", "component_count"), [("dtd", 256), ("fmd", 64), ("demo", 64)])
def test_song2015_preset_matches_paper(dataset, component_count):
    settings = parse_model_settings(compose_with_hydra("experiment=song2015", f"dataset={dataset}"))
    ifv, head = settings.features["ifv"], settings.classifier
    assert settings.weights == {"ifv": 0.5, "deep": 0.5}
    assert settings.features["deep"].backbone.name == "alexnet"
    assert (ifv.descriptor.bin_size, ifv.descriptor.step, ifv.descriptor.root) == (6, 2, False)
    assert ifv.descriptor.scales == pytest.approx([2 ** (i / 3) for i in range(5)], abs=1e-6)
    assert (ifv.codebook.dimensions, ifv.codebook.components) == (64, component_count)
    assert (ifv.codebook.occupancy, settings.max_pixels, head.balanced) == (0, None, False)
    assert (head.sparsity, head.locality, head.averaged) == (15, 0.01, 6)
    assert (head.beta, head.C) == (0.2, 1.6)
    assert (head.multiclass, head.term, ifv.kernel) == ("one_vs_rest", 1, "linear")
    assert (head.subcategory_size, head.neighbors, head.svdd) == (20, "faiss", "cvxpylayers")


@pytest.mark.parametrize(
    "path", ["2024", "été (new), [1]=x", "it's", "a\\b", "${x}", "a\\${", "#1 é", "'90s fabrics"]
)
def test_path_override_is_verbatim(path):
    assert compose_with_hydra(f"dataset.root={path}")["dataset"]["root"] == path


def test_weights_override_of_second_backbone_is_verbatim():
    config = compose_with_hydra("experiment=best", "features.clip.backbone.weights=José/clip (1)")
    assert config["features"]["clip"]["backbone"]["weights"] == "José/clip (1)"


@pytest.mark.parametrize(
    ("config_name", "create_job", "overrides"),
    [("train", create_train_job, []), ("eval", create_eval_job, ["model=m"])],
)
@pytest.mark.parametrize("group", ["launcher", "logger"])
def test_launchers_and_loggers_do_not_change_run_config(config_name, create_job, overrides, group):
    run_configs = []
    for name in list_preset_names(group):
        config = compose_with_hydra(*overrides, f"{group}={name}", config_name=config_name)
        settings, *_, run_config = create_job(config).args
        assert getattr(settings, group).kind == name
        run_configs.append(run_config)
    assert run_configs == [run_configs[0]] * 3


def test_imports_are_lazy():
    script = """
import sys, subcat_torch.cli.command
subcat_torch.cli.command.build_parser().format_help()
assert not {"torch", "numpy", "omegaconf"} & set(sys.modules)
import subcat_torch.cli.fit, subcat_torch.cli.predict
subcat_torch.TextureClassifier()
assert not {"lightning", "hydra", "timm", "faiss", "cvxpy", "kornia", "sklearn"} & set(sys.modules)
import subcat_torch.experiment.runner
assert "lightning" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
