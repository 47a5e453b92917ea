"""Load a pretrained network without its classifier, along with its preprocessing."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from subcat_torch.config.features import BackboneSettings
from subcat_torch.errors import InputError, WeightsUnavailableError, get_first_line

FC7_MODELS = ("alexnet", "vgg11", "vgg13", "vgg16", "vgg19")
DEFAULT_MODULE_SIZE = 224


class Preprocessing(NamedTuple):
    """The input that a network expects."""

    size: int
    crop: float  # the fraction of the short side that the central square covers
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def resize_mode(self) -> str:
        """The nearest mode that torch has with antialiasing."""
        return "bilinear" if self.interpolation == "bilinear" else "bicubic"


def load_network(
    settings: BackboneSettings, state: Mapping[str, Tensor] | None = None
) -> tuple[nn.Module, Preprocessing]:
    """Build a frozen network in evaluation mode, on the CPU.

    Args:
        settings: Its library, name and weights.
        state: Its state dict, if a model file has it. No weights are then read or downloaded.

    Returns:
        The network, and its preprocessing.
    """
    weights = None if state else settings.weights
    if weights and not weights.is_file():
        raise InputError(f"backbone.weights: there is no file {weights}, for {settings.name}.")
    load = _load_from_timm if settings.library == "timm" else _load_from_torchvision
    try:
        with torch.random.fork_rng(devices=[]):  # building a network draws initial weights
            network, preprocessing = load(settings, weights, not (weights or state))
        if state:
            _load_all_weights(network, state, ())
    except InputError:
        raise
    except Exception as error:  # hubs, HTTP clients and unpicklers raise many types
        if weights or state:
            source = weights or "the model file's weights"
            raise InputError(
                f"Cannot load {source} into {settings.name}: {get_first_line(error)}"
            ) from None
        raise WeightsUnavailableError(
            f"Cannot get the weights of {settings.name}: {get_first_line(error)}. Without network"
            " access, set backbone.weights=FILE (for a second backbone,"
            " features.NAME.backbone.weights=FILE), or use the preset classic, which needs none."
        ) from None
    return network.eval().requires_grad_(False), preprocessing


def infer_preprocessing(network: nn.Module | None, size: int | None) -> Preprocessing:
    """Return a timm network's preprocessing. Any other module gets pixels in [0, 1]."""
    if not hasattr(network, "pretrained_cfg"):
        return Preprocessing(size or DEFAULT_MODULE_SIZE, 1.0, "bicubic", (0.0,) * 3, (1.0,) * 3)
    from timm.data import resolve_model_data_config

    data = resolve_model_data_config(network)
    size, crop = size or data["input_size"][-1], min(data["crop_pct"], 1.0)
    return Preprocessing(size, crop, data["interpolation"], data["mean"], data["std"])


def check_storable(settings: BackboneSettings) -> None:
    """Raise InputError if a model file cannot rebuild this network from its name alone."""
    if ":" in settings.name:
        raise InputError(
            f"{settings.name} cannot be stored in a model, as its architecture is described"
            " elsewhere. Use its timm name, with a weights file if necessary."
        )


def _load_from_timm(
    settings: BackboneSettings, weights: Path | None, download: bool
) -> tuple[nn.Module, Preprocessing]:
    import timm  # takes seconds

    options: dict[str, Any] = {}
    overlay: dict[str, Any] = {"hf_hub_filename": settings.published} if settings.published else {}
    if ":" not in settings.name:  # hf-hub: and local-dir: names are not in timm's registry
        if not timm.is_model(settings.name):
            raise InputError(
                f"backbone={settings.name} is neither a preset nor a timm model. For a weights"
                " file, name its architecture and add backbone.weights=FILE."
            )
        pretrained_config = timm.get_pretrained_cfg(settings.name)
        if settings.size and pretrained_config and pretrained_config.fixed_input_size:
            options["img_size"] = settings.size
        if download and (path := _find_downloaded_weights(pretrained_config, settings.published)):
            overlay |= {"file": path, "custom_load": False}
    if overlay:
        options["pretrained_cfg_overlay"] = overlay
    network: Any = timm.create_model(settings.name, pretrained=download, num_classes=0, **options)
    if weights:
        state = _convert_to_timm_names(timm.models.load_state_dict(str(weights)), network)
        heads = network.pretrained_cfg.get("classifier") or ()
        _load_all_weights(network, state, (heads,) if isinstance(heads, str) else tuple(heads))
    return network, infer_preprocessing(network, settings.size)


def _find_downloaded_weights(pretrained_config: Any, filename: str | None) -> str | None:
    """timm would ask the hub for a newer revision first, which can stall or fail."""
    from huggingface_hub import try_to_load_from_cache

    if pretrained_config is None or not pretrained_config.hf_hub_id:
        return None
    filename = filename or pretrained_config.hf_hub_filename or "model.safetensors"
    repository, _, revision = pretrained_config.hf_hub_id.partition("@")
    path = try_to_load_from_cache(repository, filename, revision=revision or None)
    return path if isinstance(path, str) and filename.endswith(".safetensors") else None


def _convert_to_timm_names(state: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Apply the architecture's converter, which also resizes position embeddings."""
    source_module = inspect.getmodule(type(network))
    convert = getattr(source_module, "checkpoint_filter_fn", None) or getattr(
        source_module, "_filter_fn", None
    )
    if convert is None:
        return state
    return convert(*(state, network)[: len(inspect.signature(convert).parameters)])


def _load_from_torchvision(
    settings: BackboneSettings, weights: Path | None, download: bool
) -> tuple[nn.Module, Preprocessing]:
    from timm.models import load_state_dict
    from torchvision.models import get_model, get_model_weights

    if settings.name not in FC7_MODELS:
        raise InputError(
            f"backbone.name={settings.name}: with library=torchvision, expected one of"
            f" {', '.join(FC7_MODELS)}."
        )
    published = get_model_weights(settings.name)["IMAGENET1K_V1"]
    network = get_model(settings.name, weights=published if download else None)
    network.classifier[6] = nn.Identity()  # leaves fc7, after its ReLU
    if weights:
        _load_all_weights(network, load_state_dict(str(weights)), ("classifier.6",))
    transforms = published.transforms()
    size, crop = (
        settings.size or transforms.crop_size[0],
        transforms.crop_size[0] / transforms.resize_size[0],
    )
    return network, Preprocessing(
        size, crop, transforms.interpolation.value, transforms.mean, transforms.std
    )


def _load_all_weights(
    network: nn.Module, state: Mapping[str, Tensor], heads: tuple[str, ...]
) -> None:
    """Every tensor but the classifier's must fit, or part of the network would stay random."""
    prefixes = tuple(f"{head}." for head in heads)
    body = {name: value for name, value in state.items() if not name.startswith(prefixes)}
    missing, unexpected = network.load_state_dict(body, strict=False)
    if missing or unexpected:
        raise ValueError(
            f"{len(missing)} tensors are missing and {len(unexpected)} are unexpected, such as"
            f" {(missing + unexpected)[0]}."
        )
