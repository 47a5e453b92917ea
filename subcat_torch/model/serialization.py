"""Convert between a TextureModel and the header and named tensors of a model file.

The tables give each stored name explicitly, so renaming an attribute cannot change the format.
"""

import copy
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from subcat_torch.config.model import ModelSettings, relocate_weights
from subcat_torch.errors import InputError
from subcat_torch.features.backbone import Backbone
from subcat_torch.features.custom_module import ModuleDescriptor
from subcat_torch.features.extractor import FeatureExtractor
from subcat_torch.features.fisher import FisherEncoder
from subcat_torch.features.networks import check_storable
from subcat_torch.heads.classifier import VectorClassifier
from subcat_torch.model.attribute_feature import AttributeExtractor, Extractor
from subcat_torch.model.factory import (
    CustomModules,
    State,
    build_detail_extractor,
    build_extractor,
    build_local_model,
)
from subcat_torch.model.file import read_model_file, write_model_file
from subcat_torch.model.texture_model import TextureModel, build_quantizers
from subcat_torch.ops.gram import pack_lower_triangle, unpack_lower_triangle
from subcat_torch.ops.quantization import BlockQuantizer
from subcat_torch.utils.runtime import Runtime
from subcat_torch.utils.tensors import add_key_prefix, select_by_prefix

PROBE_TOLERANCE = 0.02  # relative; above the rounding of a GPU's TF32 convolutions
VECTORS_NAME, GRAM_NAME = "training.vectors.{}", "classifier.subcategories.gram"

# State dict key to stored name.
_SVM_FIELDS = ("coefficients", "biases", "slopes", "offsets", "rows")
CLASSIFIER_TENSOR_NAMES = {
    "sources": "training.sources",
    "landmark_indices": "classifier.landmarks",
    "head.sharpness": "classifier.sharpness",
    "head.penalty": "classifier.C",
    "head.fusion_weight": "classifier.term",
    **{f"head.multiclass.{field}": f"classifier.pairs.{field}" for field in _SVM_FIELDS},
    "head.subcategories.assignment": "classifier.division.assignment",
    "head.subcategories.classes": "classifier.division.classes",
    **{f"head.between.{field}": f"classifier.between.{field}" for field in _SVM_FIELDS},
    "head.within.gram": GRAM_NAME,
    "head.within.members": "classifier.subcategories.members",
    "head.within.centers": "classifier.subcategories.centres",
    "head.quality": "classifier.subcategories.quality",
    **{f"novelty.svms.{field}": f"novelty.{field}" for field in _SVM_FIELDS},
    "novelty.reference_scores": "novelty.held_out",
}
KERNEL_TENSOR_NAMES = {  # for each feature
    "kernel.kernels.feature_{}.vectors": VECTORS_NAME,
    "kernel.kernels.feature_{}.spread": "training.kernels.{}.spread",
    "kernel.kernels.feature_{}.scales": "training.kernels.{}.scales",
}
POOLING_TENSOR_NAMES = {  # under features.FEATURE
    "weights": "mixture.weights",
    "means": "mixture.means",
    "variances": "mixture.variances",
    "pca_mean": "pca.mean",
    "pca_basis": "pca.basis",
    "words": "words",
    "radius": "radius",
    "origin": "origin",
    "basis": "basis",
}


class ModelExporter:
    """Converts models to file contents. Their backbones must not change during its lifetime."""

    def __init__(self) -> None:
        self._compute_probe, self._is_modified = cache(_compute_probe), cache(_is_modified)

    def export_model(
        self, model: TextureModel, with_backbone: bool = False
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the header and tensors of `write_model_file`, which share the model's memory."""
        backbones = (module for module in model.modules() if isinstance(module, Backbone))
        with_backbone = with_backbone or model.with_backbone
        with_backbone = with_backbone or any(map(self._is_modified, backbones))
        header = {
            "settings": model.settings.model_dump(mode="json"),
            "classes": model.classes.tolist(),
            "ranges": model.ranges,
            "origin": model.origin,
            "with_backbone": with_backbone,
        }
        names = _list_classifier_names(model.settings)
        tensors = {names[key]: value for key, value in model.classifier.state_dict().items()}
        _pack_tensors(tensors, model)
        tensors |= {"training.digests": model.digests, "training.labels": model.labels}
        if model.hashes is not None:
            tensors["training.hashes"] = model.hashes
        for name, extractor in model.extractors.items():
            if model.settings.features[name].detail is None:
                stored = self._export_extractor(extractor, with_backbone)
                tensors |= add_key_prefix(f"features.{name}", stored)
        return header, tensors

    def _export_extractor(self, extractor: Any, with_backbone: bool) -> dict[str, Tensor]:
        if isinstance(extractor, AttributeExtractor):
            tensors = {"svms.bias": extractor.bias, "svms.learnt_from": extractor.training_digests}
            for name, part in zip(extractor.part_names, extractor.parts, strict=True):
                tensors[f"svms.weights.{name}"] = getattr(extractor, f"weights_{name}")
                tensors |= add_key_prefix(
                    f"features.{name}", self._export_extractor(part, with_backbone)
                )
            return tensors
        pooling = extractor.pooling
        if isinstance(pooling, FisherEncoder):  # it has extra parameters once it is trainable
            pooling = copy.deepcopy(pooling).merge_offsets()
        tensors = {POOLING_TENSOR_NAMES[key]: value for key, value in pooling.state_dict().items()}
        feature, network = extractor.settings, extractor.local_model
        if isinstance(network, Backbone):
            tensors["probe"], network = self._compute_probe(extractor), network.network
        elif isinstance(network, ModuleDescriptor):
            network = network.module
        if with_backbone:
            for backbone in feature.backbones:
                check_storable(backbone)
        if with_backbone or feature.uses_custom_module:
            tensors |= add_key_prefix("network", network.state_dict())
        return tensors


def save_model(model: TextureModel, path: Path, with_backbone: bool = False) -> None:
    """Write `model` to `path`, with its backbones' weights if requested or if they have changed."""
    write_model_file(path, *ModelExporter().export_model(model, with_backbone))


def load_model(
    path: Path,
    runtime: Runtime,
    backbone_weights: Path | None = None,
    value_range: Any = None,
    modules: CustomModules | None = None,
) -> TextureModel:
    """Read a model file of any released format.

    Args:
        path: The file.
        runtime: The device and kernel selection.
        backbone_weights: The current location of the backbone's weights, if they have moved.
        value_range: Replaces the model's `range` setting.
        modules: The caller's modules, if the model was fitted with any. They get its weights.

    Returns:
        The model, on the runtime's device.
    """
    header, tensors = read_model_file(path, runtime.device)
    try:
        if backbone_weights:
            relocate_weights(header["settings"], backbone_weights)
        overrides = {} if value_range is None else {"range": value_range}
        # Formats before 4 have no decoding_version. Their other absent settings have defaults.
        settings = ModelSettings.parse({"decoding_version": 1} | header["settings"] | overrides)
        extractors = _restore_extractors(settings.active_features, tensors, runtime, modules or {})
        _unpack_tensors(tensors, build_quantizers(settings, extractors))
        state = _rename_stored(tensors, _list_classifier_names(settings))
        classes = np.asarray(header["classes"])
        model = TextureModel(
            settings,
            classes,
            extractors,
            VectorClassifier.from_state_dict(
                state, settings, len(classes), settings.codebook_free_features
            ),
            {name: tuple(limits) for name, limits in header["ranges"].items()},
            tensors["training.digests"],
            tensors["training.labels"],
            tensors.get("training.hashes"),
        )
        model.origin, model.with_backbone = header["origin"], header["with_backbone"]
    except KeyError as error:
        raise InputError(f"{path} is damaged: it lacks {error}.") from None
    return model


def _is_modified(backbone: Backbone) -> bool:
    checksum = backbone.initial_checksum
    return checksum is not None and checksum != backbone.compute_checksum()


def _list_classifier_names(settings: ModelSettings) -> dict[str, str]:
    return CLASSIFIER_TENSOR_NAMES | {
        key.format(feature): name.format(feature)
        for key, name in KERNEL_TENSOR_NAMES.items()
        for feature in settings.active_features
    }


def _rename_stored(tensors: State, names: Mapping[str, str]) -> dict[str, Tensor]:
    return {key: tensors[name] for key, name in names.items() if name in tensors}


def _pack_tensors(tensors: dict[str, Tensor], model: TextureModel) -> None:
    """Replace the large tensors by smaller forms, where those give identical predictions."""
    for feature, quantizer in build_quantizers(model.settings, model.extractors).items():
        name = VECTORS_NAME.format(feature)
        if packed := quantizer.pack(tensors[name]):
            tensors |= add_key_prefix(name, packed)
            del tensors[name]
    gram = tensors.pop(GRAM_NAME, None)
    if gram is not None and model.classifier.fusion_weight != 0:
        # Before format 5 the matrix could be asymmetric by a rounding error.
        tensors[GRAM_NAME] = pack_lower_triangle(gram) if torch.equal(gram, gram.T) else gram


def _unpack_tensors(tensors: dict[str, Tensor], quantizers: Mapping[str, BlockQuantizer]) -> None:
    for feature, quantizer in quantizers.items():
        if (name := VECTORS_NAME.format(feature)) not in tensors:
            tensors[name] = quantizer.unpack(select_by_prefix(name, tensors))
    if GRAM_NAME in tensors and tensors[GRAM_NAME].ndim == 1:
        tensors[GRAM_NAME] = unpack_lower_triangle(tensors[GRAM_NAME])


def _restore_extractors(
    features: Mapping[str, Any], tensors: State, runtime: Runtime, modules: CustomModules
) -> dict[str, Extractor]:
    extractors: dict[str, Any] = {}
    for name, feature in features.items():
        stored = select_by_prefix(f"features.{name}", tensors)
        if feature.detail:
            source = extractors[feature.detail.source]
            extractors[name] = build_detail_extractor(source, feature.detail.side)
        elif feature.kind == "attributes":
            parts: Any = _restore_extractors(feature.active_features, stored, runtime, modules)
            weights = select_by_prefix("svms.weights", stored)
            svms = weights, stored["svms.bias"], stored["svms.learnt_from"]
            extractors[name] = AttributeExtractor(parts, *svms)
        else:
            network_state = select_by_prefix("network", stored) or None
            local_model = build_local_model(feature, runtime, modules, network_state)
            pooling_state = _rename_stored(stored, POOLING_TENSOR_NAMES)
            extractors[name] = build_extractor(feature, local_model, pooling_state, runtime)
            if feature.kind == "backbone":
                _check_probe(extractors[name], stored["probe"])
    return extractors


def _check_probe(extractor: Any, expected: Tensor) -> None:
    actual = _compute_probe(extractor)
    if (
        actual.shape != expected.shape
        or (actual - expected).norm() > PROBE_TOLERANCE * expected.norm()
    ):
        backbone = extractor.settings.backbone
        source = backbone.weights or backbone.name
        raise InputError(f"The model was fitted with other weights than {source} has now.")


@torch.no_grad()
def _compute_probe(extractor: Any) -> Tensor:
    """Return the feature of a fixed image, by which a model file identifies its backbone.

    A digest would not do: resized position embeddings round differently between machines.
    """
    backbone, axis = extractor.local_model, torch.arange(256, device="cpu")
    x, y = axis, axis[:, None]
    image = torch.stack([x ^ y, x * y // 32, 3 * x + 5 * y]).remainder(256).byte()
    full_precision = Backbone(
        backbone.network,
        backbone.preprocessing,
        backbone.output,
        backbone.view,
        use_fused_kernels=backbone.use_fused_kernels,
        is_custom=not backbone.is_thread_safe,
    )
    full_precision.batch_size, full_precision.moments = 1, backbone.moments
    return FeatureExtractor(full_precision, extractor.pooling)([image.to(backbone.moments.device)])[
        0
    ]
