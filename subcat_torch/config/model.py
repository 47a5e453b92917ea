"""The schema of conf/model.yaml: the settings that determine a fitted model."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from subcat_torch.config.classifier import ClassifierSettings
from subcat_torch.config.dataset import DECODING_VERSION, SampleRange
from subcat_torch.config.features import (
    DetailSettings,
    Feature,
    FeatureName,
    MaxPixels,
    check_weights,
)
from subcat_torch.config.schema import Schema

DETAIL_FEATURE = "full_resolution"
# The feature is added from this many pixels on, or where its source shrinks each side this much.
DETAIL_PIXELS, DETAIL_SHRINK_FACTOR = 10**6, 4
DETAIL_SIDE = 336  # for a feature without an fixed input size


class ModelSettings(Schema):
    """The features, kernel, classifier and preprocessing of a model."""

    features: dict[FeatureName, Feature]
    gamma: PositiveFloat = 1
    degree: PositiveInt = 3
    classifier: ClassifierSettings
    seed: int = Field(ge=0, lt=2**63)
    range: SampleRange | None
    max_pixels: MaxPixels
    detail_weight: float = Field(0, ge=0, lt=1)
    orientations: Literal[1, 2, 4, "auto"] = 1
    decoding_version: Literal[1, 2] = DECODING_VERSION

    @model_validator(mode="after")
    def _validate_features(self) -> Self:
        check_weights(self.features)
        name = self.subcategory_feature
        if name is not None and name not in self.active_features:
            raise ValueError(
                f"classifier.feature={name}: expected {' or '.join(self.active_features)}"
            )
        return self

    @property
    def subcategory_feature(self) -> str | None:
        """The feature that is clustered into subcategories, or None for all."""
        return getattr(self.classifier, "feature", None)

    @property
    def orientation_count(self) -> int:
        """The number of orientations in which every training image is used."""
        return 1 if self.orientations == "auto" else self.orientations

    @property
    def active_features(self) -> dict[str, Feature]:
        """The features with a weight above 0."""
        return {name: feature for name, feature in self.features.items() if feature.weight}

    @property
    def codebook_free_features(self) -> list[str]:
        """The active features that are not fitted on the training images."""
        return [name for name, feature in self.active_features.items() if not feature.has_codebook]

    @property
    def weights(self) -> dict[str, float]:
        """The normalized weights of the active features."""
        return self.compute_weights(list(self.active_features))

    def compute_weights(self, names: Sequence[str]) -> dict[str, float]:
        """Return the weights of the features `names`, normalized to sum to 1."""
        total = sum(self.features[name].weight for name in names)
        return {name: self.features[name].weight / total for name in names}

    def add_detail_feature(self, pixel_count: float) -> Self:
        """For images of `pixel_count` pixels, add a feature that sees them at full resolution.

        It repeats the heaviest feature without a codebook, and has the weight `detail_weight`.
        """
        features = {name: f for name, f in self.features.items() if f.detail is None}
        sources = [n for n, f in features.items() if f.weight and f.kind in ("backbone", "mean")]
        if not (self.detail_weight and sources):
            return self
        name = max(sources, key=lambda name: features[name].weight)
        side = next((b.size for b in features[name].backbones if b.size), DETAIL_SIDE)
        if pixel_count >= min(DETAIL_PIXELS, (DETAIL_SHRINK_FACTOR * side) ** 2):
            total = sum(feature.weight for feature in features.values())
            changes = {
                "weight": total * self.detail_weight / (1 - self.detail_weight),
                "detail": DetailSettings(source=name, side=side),
            }
            features[DETAIL_FEATURE] = features[name].model_copy(update=changes)
        return self.model_copy(update={"features": features})


def relocate_weights(settings: Mapping[str, Any], weights: Path) -> None:
    """Point unparsed `settings` to the new location of backbone weights, in place.

    Args:
        settings: A model file's settings.
        weights: A directory that has each network's file under its original name; or the file of
            the first network that had one, or else of the first network.
    """
    backbones = list(_iterate_backbones(settings))
    candidates = [backbone for backbone in backbones if backbone["weights"]] + backbones
    for backbone in backbones:
        if weights.expanduser().is_dir() and backbone["weights"]:
            original_path = PureWindowsPath(backbone["weights"])  # it accepts either separator
            backbone["weights"] = weights / original_path.name
        elif backbone["name"] == candidates[0]["name"]:
            backbone["weights"] = weights


def _iterate_backbones(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    if "backbone" in settings:
        yield settings["backbone"]
    for feature in settings.get("features", {}).values():
        if feature["weight"]:
            yield from _iterate_backbones(feature)
