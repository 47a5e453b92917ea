"""Read the YAML in conf/ as Hydra composes it, without importing Hydra."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from subcat_torch.config.dataset import DatasetSettings
from subcat_torch.config.features import BackboneSettings
from subcat_torch.config.model import ModelSettings
from subcat_torch.errors import InputError, get_first_line

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries conf/ inside the package; a checkout has it alongside.
CONFIG_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
# The preset that stands for a caller's nn.Module.
CUSTOM_MODULE = "module"
CUSTOM_PRESETS: dict[str, dict[str, Any]] = {
    "descriptor": {"kind": "module"},
    "backbone": BackboneSettings(library="module", name="module", view="whole").model_dump(),
}


def list_preset_names(group: str) -> list[str]:
    """Return the names of the YAML files in conf/`group`."""
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))


def build_backbone_preset(name: str) -> dict[str, Any]:
    """Return the preset of a timm model that has no YAML file."""
    return BackboneSettings(name=name, view="whole").model_dump()


def load_dataset_preset(name: str, root: Path | None = None) -> DatasetSettings:
    """Read conf/dataset/`name`.yaml, for a dataset at `root`."""
    config = _load_preset("dataset", name)
    bases = [entry for entry in config.pop("defaults", []) if isinstance(entry, str)]
    parts = [
        *(_load_preset("dataset", b.partition("@")[0]) for b in bases),
        config.get("dataset", config),
    ]
    values = {key: value for part in parts for key, value in resolve_config(part).items()}
    return DatasetSettings.parse(values | {"root": root})


def compose_settings(overrides: Mapping[str, Any]) -> ModelSettings:
    """Compose conf/model.yaml with `overrides`.

    Args:
        overrides: For a config group, a string or list selects presets. Other values are merged
            over the presets, dotted keys last.

    Returns:
        The validated settings.
    """
    config = _read_yaml(CONFIG_DIRECTORY / "model.yaml")
    choices = _pop_defaults(config)
    overrides = json.loads(json.dumps(dict(overrides), default=_convert_for_json))
    dotted = {key: overrides.pop(key) for key in list(overrides) if "." in key}
    name = overrides.pop("experiment", None)
    experiment = _load_preset("experiment", name) if name else OmegaConf.create()
    choices |= _pop_defaults(experiment)
    if isinstance(backbone := overrides.get("backbone"), dict) and "name" in backbone:
        choices["backbone"] = backbone.pop("name")  # the default's size and pooling may not suit
    for group, choice in choices.items():
        selection = overrides.pop(group) if isinstance(overrides.get(group), str | list) else choice
        names = [selection] if isinstance(selection, str) else selection
        config[group] = OmegaConf.merge({}, *(_load_preset(group, name) for name in names))
    try:
        config.merge_with(experiment)
        OmegaConf.set_struct(config, True)
        config.merge_with(overrides)
        for key, value in dotted.items():
            OmegaConf.update(config, key, value)
        return parse_model_settings(resolve_config(config))
    except InputError:
        raise
    except (OmegaConfBaseException, TypeError, ValueError) as error:
        raise InputError(f"Invalid setting: {get_first_line(error)}") from None


def resolve_config(config: DictConfig) -> dict[str, Any]:
    """Convert `config` to plain containers, with interpolations resolved."""
    values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def parse_model_settings(values: Mapping[str, Any]) -> ModelSettings:
    """Validate the keys of a resolved config that concern the model."""
    return ModelSettings.parse({k: v for k, v in values.items() if k in ModelSettings.model_fields})


def list_model_keys() -> set[str]:
    """Return the top-level keys that conf/model.yaml defines."""
    config = _read_yaml(CONFIG_DIRECTORY / "model.yaml")
    return set(_pop_defaults(config)) | set(map(str, config))


def _convert_for_json(value: Any) -> Any:
    """OmegaConf takes neither NumPy's numbers nor its arrays."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _load_preset(group: str, name: str) -> DictConfig:
    if name not in list_preset_names(group):
        if name == CUSTOM_MODULE and group in CUSTOM_PRESETS:
            return OmegaConf.create(CUSTOM_PRESETS[group])
        if group == "backbone":
            return OmegaConf.create(build_backbone_preset(name))
        raise InputError(f"{group}={name}: expected one of {', '.join(list_preset_names(group))}.")
    return _read_yaml(CONFIG_DIRECTORY / group / f"{name}.yaml")


def _read_yaml(path: Path) -> DictConfig:
    config = OmegaConf.load(path)
    assert isinstance(config, DictConfig)
    return config


def _pop_defaults(config: DictConfig) -> dict[str, Any]:
    """Remove the `defaults` list, and return the presets that it selects in each group."""
    entries = [entry for entry in config.pop("defaults", []) if entry != "_self_"]
    return {key.removeprefix("override /"): name for e in entries for key, name in e.items()}
