"""The default attribute model: DTD's 47 words, fitted on first use and stored in the cache."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from subcat_torch.cache.locks import mark_in_use
from subcat_torch.config.compose import compose_settings, load_dataset_preset
from subcat_torch.config.dataset import DatasetSettings
from subcat_torch.data.image import compute_digest
from subcat_torch.data.layouts import JOINT_LABELS
from subcat_torch.errors import InputError
from subcat_torch.model.file import read_model_file
from subcat_torch.model.serialization import save_model
from subcat_torch.utils.files import get_cache_root, hold_lock
from subcat_torch.utils.manifests import get_manifest_path, write_manifest, write_owned_file
from subcat_torch.utils.runtime import Runtime

logger = logging.getLogger(__name__)

SETTINGS: dict[str, Any] = {"experiment": "fast", "classifier": "one_vs_rest"}


def get_default_model_path() -> Path:
    """Return the model's path in the cache, which depends only on the resolved `SETTINGS`."""
    key = compute_digest(compose_settings(SETTINGS).model_dump_json().encode())[:12]
    return get_cache_root() / "attributes" / f"dtd-{key}.safetensors"


def find_default_model() -> Path | None:
    """Return the path of the cached model, or None if it is absent or damaged."""
    path = get_default_model_path()
    mark_in_use(path)
    try:
        read_model_file(path, torch.device("cpu"))
    except InputError:
        return None
    # The name and the checksum identify a model that was cached without a manifest.
    if not get_manifest_path(path).exists():
        with suppress(OSError):
            write_manifest(path, path)
    return path


def fit_default_model(
    runtime: Runtime, dtd_root: Path | None = None, backbone_weights: Path | None = None
) -> Path:
    """Fit the model, unless a concurrent process does so first, and return its path.

    Args:
        runtime: The device to fit on.
        dtd_root: An unpacked copy of DTD. By default DTD is downloaded.
        backbone_weights: A local weights file. The model then stores the network, so that later
            calls need neither argument.
    """
    from subcat_torch.pipeline.fit import fit_on_dataset  # slow to import

    path, dataset, overrides = get_default_model_path(), _select_dataset(dtd_root), dict(SETTINGS)
    if backbone_weights:
        overrides["backbone"] = SETTINGS.get("backbone", {}) | {"weights": backbone_weights}
    path.parent.mkdir(parents=True, exist_ok=True)
    with hold_lock(path.with_name(f".{path.stem}.subcat.lock")):
        if not find_default_model():
            model = fit_on_dataset(compose_settings(overrides), dataset, runtime)
            with write_owned_file(path) as temp_path:
                save_model(model, temp_path, with_backbone=backbone_weights is not None)
    return path


def _select_dataset(root: Path | None) -> DatasetSettings:
    joint = load_dataset_preset("dtd_joint", root)
    if root is None or any((root / name / JOINT_LABELS).is_file() for name in ("", *joint.inside)):
        return joint
    logger.warning(f"{root} has no {JOINT_LABELS}, so each image has only its directory's word.")
    return load_dataset_preset("dtd", root)
