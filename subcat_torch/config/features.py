"""The schema of conf/features and conf/backbone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, override

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from subcat_torch.config.descriptors import DescriptorSettings
from subcat_torch.config.schema import KernelName, Schema

MAX_NEIGHBORS = 64
DEPTH_COUNT = 3
# "network" is the input of its classifier. The others join a transformer's class token to the mean
# of its patch tokens; to their means and deviations at several depths; or also to their extremes.
BackbonePooling = Literal["network", "class_and_mean", "statistics", "extremes"]
# Each part's weight in an RBF kernel's distances, in the order of `TokenStatistics`. With more
# weight on the earlier depths, accuracy on few images per class falls below a linear probe's.
TOKEN_PART_WEIGHTS = {
    "statistics": (0.5, 0.05, 0.05, 0.05, 0.05, 0.25, 0.05),
    "extremes": (0.4, 0.05, 0.05, 0.05, 0.05, 0.15, 0.05, 0.1, 0.1),
}
# Absolute, because a model file keeps it.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
FeatureName = Annotated[str, Field(pattern=r"^\w+$")]
MaxPixels = Annotated[int, Field(ge=2**16)] | None


class CodebookSettings(Schema):
    """The PCA and Gaussian mixture of a Fisher vector."""

    dimensions: int = Field(ge=1, le=128)
    components: PositiveInt
    adaptive: bool
    samples_per_component: PositiveInt
    iterations: PositiveInt
    occupancy: float = Field(ge=0, le=1)
    min_gradient_to_noise: NonNegativeFloat = 0  # absent before model format 4
    approximate: bool = False  # absent before model format 5
    # Per entry of the training images' gradients. None keeps float16, as before model format 5.
    stored_bits: Annotated[int, Field(ge=2, le=5)] | None = None


class BackboneSettings(Schema):
    """A pretrained network, its input and its pooling."""

    library: Literal["timm", "torchvision", "module"] = "timm"
    name: str
    published: str | None = None  # the file in its hub repository, if not timm's default
    weights: AbsolutePath | None = None
    size: PositiveInt | None = None  # None takes the size that the weights were trained at
    pooling: BackbonePooling = "network"
    # "whole" covers the image with square windows; "crop" takes the central square alone.
    view: Literal["crop", "whole"] = "crop"
    precision: Literal["full", "mixed"] = (
        "full"  # "mixed" multiplies in bfloat16 where that is faster
    )


class VocabularySettings(Schema):
    """The k-means fit of a vocabulary."""

    samples_per_word: PositiveInt
    iterations: PositiveInt


class DetailSettings(Schema):
    """The input of the full-resolution feature."""

    source: FeatureName  # the feature whose extractor is applied to the mosaic
    side: PositiveInt  # of the mosaic, in pixels


class FeatureSettings(Schema):
    """The settings that every kind of feature has."""

    has_codebook: ClassVar[bool] = False  # whether it is fitted on the training images

    weight: NonNegativeFloat
    kernel: KernelName = "linear"
    detail: DetailSettings | None = None  # set by `ModelSettings.add_detail_feature`

    @property
    def encoding_settings(self) -> dict[str, Any]:
        """The settings that affect the vectors, as opposed to their use in the kernel."""
        excluded: Any = dict.fromkeys(("weight", "kernel", "detail"), True)
        return self.model_dump(mode="json", exclude=excluded | {"codebook": {"stored_bits"}})

    @property
    def backbones(self) -> list[BackboneSettings]:
        """The networks that the feature runs."""
        return []

    @property
    def uses_custom_module(self) -> bool:
        """Whether it runs a module that the caller passed in Python."""
        return bool(self.custom_roles)

    @property
    def custom_roles(self) -> set[str]:
        """Which of "descriptor" and "backbone" are such modules."""
        return {"backbone" for backbone in self.backbones if backbone.library == "module"}

    @property
    def part_weights(self) -> tuple[float, ...]:
        """The weight of each part, if the vector concatenates parts of equal length."""
        return ()


class DescriptorFeature(FeatureSettings):
    """A feature that pools local descriptors."""

    descriptor: DescriptorSettings

    @property
    @override
    def custom_roles(self) -> set[str]:
        return {"descriptor"} if self.descriptor.kind == "module" else set()


class MeanFeature(DescriptorFeature):
    """The mean descriptor."""

    kind: Literal["mean"]


class FisherFeature(DescriptorFeature):
    """The improved Fisher vector."""

    has_codebook = True

    kind: Literal["fisher"]
    codebook: CodebookSettings


class VocabularyFeature(DescriptorFeature):
    """A feature that encodes descriptors by their nearest k-means centers."""

    has_codebook = True

    kind: str
    words: PositiveInt
    whitened: PositiveInt | None  # principal components; None takes descriptors as they are
    vocabulary: VocabularySettings
    root: bool


class HardAssignmentFeature(VocabularyFeature):
    """The bag of visual words, or VLAD."""

    kind: Literal["bovw", "vlad"]


class LlcFeature(VocabularyFeature):
    """Locality-constrained linear coding."""

    kind: Literal["llc"]
    nearest: int = Field(ge=1, le=MAX_NEIGHBORS)
    ridge: float = Field(ge=1e-6)  # less is lost in the rounding of a singular system


class KcbFeature(VocabularyFeature):
    """The kernel codebook."""

    kind: Literal["kcb"]
    nearest: int = Field(ge=1, le=MAX_NEIGHBORS)
    width: float = Field(ge=1e-3)


class BackboneFeature(FeatureSettings):
    """The pooled output of a pretrained network."""

    kind: Literal["backbone"]
    backbone: BackboneSettings

    @property
    @override
    def backbones(self) -> list[BackboneSettings]:
        return [self.backbone]

    @property
    @override
    def part_weights(self) -> tuple[float, ...]:
        return TOKEN_PART_WEIGHTS.get(self.backbone.pooling, ())


_ImageFeature = (
    MeanFeature | FisherFeature | HardAssignmentFeature | LlcFeature | KcbFeature | BackboneFeature
)


class AttributeFeature(FeatureSettings):
    """The scores of linear SVMs that were fitted on another dataset's classes."""

    kind: Literal["attributes"]
    dataset: str
    root: AbsolutePath | None
    max_pixels: MaxPixels
    features: dict[FeatureName, Annotated[_ImageFeature, Field(discriminator="kind")]]

    @property
    def active_features(self) -> dict[str, _ImageFeature]:
        """The features that the SVMs take: those with a weight above 0."""
        return {name: feature for name, feature in self.features.items() if feature.weight}

    @property
    @override
    def custom_roles(self) -> set[str]:
        return {role for part in self.active_features.values() for role in part.custom_roles}

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        check_weights(self.features)
        return self

    @property
    @override
    def backbones(self) -> list[BackboneSettings]:
        return [b for part in self.active_features.values() for b in part.backbones]


Feature = Annotated[_ImageFeature | AttributeFeature, Field(discriminator="kind")]


def check_weights(features: Mapping[str, FeatureSettings]) -> None:
    """Raise ValueError if every weight is 0."""
    if not any(feature.weight for feature in features.values()):
        raise ValueError("at least one feature needs a weight above 0")
