"""Build feature extractors from settings. Settings name parts by `kind`, never by import path.

A new part needs a schema in config/, a YAML file in conf/, and:

- descriptor: a LocalDescriptor (or WindowDescriptor), in features.descriptors.factory's table;
- pooling: a Pooling, a PoolingKind in POOLING_KINDS, and its POOLING_TENSOR_NAMES;
- head: a heads.head.Head, in heads.classifier.HEAD_CLASSES, and its CLASSIFIER_TENSOR_NAMES.

The two tables of tensor names are in model/serialization.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, override

from torch import Tensor, nn

from subcat_torch.config.features import (
    TOKEN_PART_WEIGHTS,
    BackboneFeature,
    BackboneSettings,
    DescriptorFeature,
    FisherFeature,
    VocabularyFeature,
)
from subcat_torch.errors import InputError, get_first_line
from subcat_torch.features.backbone import (
    Backbone,
    Output,
    has_class_token,
    has_intermediate_tokens,
)
from subcat_torch.features.codebook_encoders import (
    BagOfWords,
    CodebookEncoder,
    KernelCodebook,
    LocalityCoding,
    Vlad,
    Vocabulary,
)
from subcat_torch.features.custom_module import ModuleDescriptor, copy_custom_module
from subcat_torch.features.descriptors.factory import build_descriptor
from subcat_torch.features.extractor import FeatureExtractor
from subcat_torch.features.fisher import FisherEncoder
from subcat_torch.features.local import LocalModel
from subcat_torch.features.networks import DEFAULT_MODULE_SIZE, infer_preprocessing, load_network
from subcat_torch.features.pooling import MeanPooling, Pooling
from subcat_torch.features.token_pooling import TokenStatistics
from subcat_torch.utils.runtime import Runtime

type State = Mapping[str, Tensor]
type CustomModules = Mapping[str, nn.Module]  # the caller's, under "descriptor" and "backbone"

MIN_COMPONENTS = 16
FISHER_ENCODING_KEYS = {"occupancy", "min_gradient_to_noise"}  # they do not affect the codebook


class PoolingKind:
    """How a pooling is built from a feature's settings. One with a codebook is also fitted."""

    def build(self, feature: Any, state: State, runtime: Runtime) -> Pooling:
        """Return the pooling whose state dict is `state`."""
        raise NotImplementedError

    def get_codebook_settings(self, feature: Any) -> dict[str, Any]:
        """Return the settings that affect `fit_codebook`, for its cache key."""
        raise NotImplementedError

    def get_sample_count(self, feature: Any) -> int:
        """Return the number of descriptors to fit the codebook on."""
        raise NotImplementedError

    def fit_codebook(self, feature: Any, descriptors: Tensor, seed: int, runtime: Runtime) -> State:
        """Return the state dict of the pooling, fitted on `descriptors` (n, F)."""
        raise NotImplementedError


class MeanKind(PoolingKind):
    """The mean descriptor."""

    @override
    def build(self, feature: Any, state: State, runtime: Runtime) -> Pooling:
        return MeanPooling()


class FisherKind(PoolingKind):
    """The improved Fisher vector."""

    @override
    def build(self, feature: FisherFeature, state: State, runtime: Runtime) -> Pooling:
        options = feature.codebook.model_dump(include={*FISHER_ENCODING_KEYS, "approximate"})
        return FisherEncoder.from_state_dict(state, fused=runtime.fused, **options)

    @override
    def get_codebook_settings(self, feature: FisherFeature) -> dict[str, Any]:
        codebook = feature.codebook.model_dump(exclude={*FISHER_ENCODING_KEYS, "stored_bits"})
        return feature.encoding_settings | {"codebook": codebook}

    @override
    def get_sample_count(self, feature: FisherFeature) -> int:
        return feature.codebook.components * feature.codebook.samples_per_component

    @override
    def fit_codebook(
        self, feature: FisherFeature, descriptors: Tensor, seed: int, runtime: Runtime
    ) -> State:
        codebook, count = feature.codebook, feature.codebook.components
        # On few descriptors, each of many components would describe a single image.
        max_count = 2 * len(descriptors) / codebook.samples_per_component
        while codebook.adaptive and count > max_count and count // 2 >= MIN_COMPONENTS:
            count //= 2
        _check_sample_count(descriptors, count, f"codebook.components={codebook.components}")
        options = codebook.dimensions, codebook.iterations, seed, runtime.fused
        return FisherEncoder.fit(
            descriptors, count, *options, use_float16=True, approximate=codebook.approximate
        ).state_dict()


@dataclass(frozen=True)
class VocabularyKind(PoolingKind):
    """An encoder over k-means centers."""

    encoder_class: type[CodebookEncoder]

    @override
    def build(self, feature: VocabularyFeature, state: State, runtime: Runtime) -> Pooling:
        options = feature.model_dump(include={"root", "nearest", "ridge", "width"})
        return self.encoder_class.from_state_dict(state, **options)

    @override
    def get_codebook_settings(self, feature: VocabularyFeature) -> dict[str, Any]:
        return feature.model_dump(include={"descriptor", "words", "whitened", "vocabulary"})

    @override
    def get_sample_count(self, feature: VocabularyFeature) -> int:
        return feature.words * feature.vocabulary.samples_per_word

    @override
    def fit_codebook(
        self, feature: VocabularyFeature, descriptors: Tensor, seed: int, runtime: Runtime
    ) -> State:
        _check_sample_count(descriptors, feature.words, f"words={feature.words}")
        vocabulary = Vocabulary.fit(
            descriptors, feature.words, feature.whitened, feature.vocabulary.iterations, seed
        )
        return {name: value for name, value in vocabulary._asdict().items() if value is not None}


POOLING_KINDS: dict[str, PoolingKind] = {
    "mean": MeanKind(),
    "fisher": FisherKind(),
    "bovw": VocabularyKind(BagOfWords),
    "vlad": VocabularyKind(Vlad),
    "llc": VocabularyKind(LocalityCoding),
    "kcb": VocabularyKind(KernelCodebook),
}


def build_local_model(
    feature: Any, runtime: Runtime, modules: CustomModules, state: State | None = None
) -> LocalModel:
    """Build a feature's descriptor or backbone, on the runtime's device.

    Args:
        feature: The settings of any feature but the attributes.
        runtime: The device and kernel selection.
        modules: The caller's modules, of which the model takes frozen copies.
        state: The state dict of the network or the caller's module, if a model file has it.
    """
    if isinstance(feature, BackboneFeature):
        return _build_backbone(feature.backbone, runtime, modules, state).to(runtime.device)
    assert isinstance(feature, DescriptorFeature)
    if feature.descriptor.kind != "module":
        return build_descriptor(feature.descriptor, runtime.fused).to(runtime.device)
    module = _restore_custom_module(modules, "descriptor", state)
    descriptor = module if isinstance(module, LocalModel) else ModuleDescriptor(module)
    return descriptor.to(runtime.device)


def build_extractor(
    feature: Any, local_model: LocalModel, pooling_state: State, runtime: Runtime
) -> FeatureExtractor:
    """Join `local_model` to the feature's pooling, whose state dict is `pooling_state`."""
    if isinstance(feature, BackboneFeature):
        pooling: Pooling = TokenStatistics(feature.backbone.pooling)
    else:
        state = {name: value.to(runtime.device) for name, value in pooling_state.items()}
        pooling = POOLING_KINDS[feature.kind].build(feature, state, runtime)
    return FeatureExtractor(local_model, pooling, settings=feature)


def build_detail_extractor(source: Any, side: int) -> FeatureExtractor:
    """Return an extractor that shares the modules of `source`, and reads mosaics of `side` px."""
    return FeatureExtractor(source.local_model, source.pooling, side, source.settings)


def _build_backbone(
    settings: BackboneSettings, runtime: Runtime, modules: CustomModules, state: State | None
) -> Backbone:
    if settings.library == "module":
        preprocessing = infer_preprocessing(modules.get("backbone"), settings.size)
        network = _restore_custom_module(modules, "backbone", state, preprocessing.size)
    else:
        network, preprocessing = load_network(settings, state)
    output: Output = "pooled"
    if settings.pooling != "network":
        prefix = f"backbone.pooling={settings.pooling}: {settings.name}"
        if not has_class_token(network):
            raise InputError(f"{prefix} has no class token. Use backbone.pooling=network.")
        output = "intermediate_tokens" if settings.pooling in TOKEN_PART_WEIGHTS else "tokens"
        if output == "intermediate_tokens" and not has_intermediate_tokens(network):
            raise InputError(f"{prefix} does not expose intermediate tokens.")
    options = output, settings.view, settings.precision, runtime.fused
    backbone = Backbone(network, preprocessing, *options, is_custom=settings.library == "module")
    if state is None and settings.library != "module":
        backbone.initial_checksum = backbone.compute_checksum()
    return backbone


def _restore_custom_module(
    modules: CustomModules, role: str, state: State | None, input_size: int | None = None
) -> nn.Module:
    if role not in modules:
        raise InputError(
            f"The {role} is a custom nn.Module, which only Python can supply: pass"
            f" {role}=MODULE to TextureClassifier or TextureClassifier.load."
        )
    module = copy_custom_module(modules[role], role, input_size or DEFAULT_MODULE_SIZE)
    try:
        if state is not None:
            module.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(
            f"{role}: expected a module with the architecture that the model was fitted with, got"
            f" {type(module).__name__}: {get_first_line(error)}"
        ) from None
    return module


def _check_sample_count(descriptors: Tensor, min_count: int, setting: str) -> None:
    if len(descriptors) < min_count:
        raise InputError(
            f"The training images give {len(descriptors)} descriptors, too few for {setting}."
        )
