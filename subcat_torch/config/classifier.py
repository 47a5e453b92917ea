"""The schema of conf/classifier."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
)

from subcat_torch.config.schema import Schema
from subcat_torch.errors import InputError

Multiclass = Literal["one_vs_one", "one_vs_rest", "least_squares"]


def _validate_union(value: Any, validate: Callable[[Any], Any], expected: str) -> Any:
    """Raise one error, where pydantic would list one for each member of the union."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"expected {expected}") from None


class SharedSettings(Schema):
    """The settings of the multiclass SVM, which every classifier has."""

    multiclass: Multiclass = "one_vs_one"
    C: PositiveFloat | Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
    balanced: bool
    folds: int = Field(ge=2)
    landmarks: PositiveInt | None = None  # None fits exactly at any size

    @field_validator("C", mode="wrap")
    @classmethod
    def _validate_penalty(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        return _validate_union(value, validate, "a number above 0, or a list of them")

    def check_joint_labels(self) -> None:
        """Raise InputError if the SVMs cannot learn several labels per image."""
        if self.multiclass == "one_vs_one":
            raise InputError("Images with several labels need classifier.multiclass=one_vs_rest.")

    @property
    def penalties(self) -> tuple[float, ...]:
        """The candidates for C."""
        return self.C if isinstance(self.C, tuple) else (self.C,)

    @property
    def penalty(self) -> float:
        """C, once it has been selected."""
        (penalty,) = self.penalties
        return penalty


class SvmSettings(SharedSettings):
    """The multiclass SVM alone."""

    kind: Literal["svm"]


class ClusteredSettings(SharedSettings):
    """The settings of classifiers that cluster each class into subcategories."""

    feature: str | None  # the feature that is clustered; None for all together
    clustering: Literal["llc", "kmeans", "spectral", "ssc"]
    subcategory_size: PositiveInt
    sparsity: PositiveInt  # P
    locality: PositiveFloat  # λ


class LatentSvmSettings(ClusteredSettings):
    """The latent SVM of Song et al.'s Fig. 6."""

    kind: Literal["latent_svm"]
    rounds: PositiveInt


class SubcategorySettings(ClusteredSettings):
    """Song et al.'s subcategory fusion classifier."""

    kind: Literal["subcategory"]
    averaged: PositiveInt  # M
    beta: float = Field(ge=0, le=1)
    # The weight of Eq. 7's sum, or candidates for it.
    term: NonNegativeFloat | Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1)] = 1
    neighbors: Literal["gram", "faiss"]
    svdd: Literal["batched", "cvxpylayers"]

    @field_validator("term", mode="wrap")
    @classmethod
    def _validate_term(cls, value: Any, validate: Callable[[Any], Any]) -> Any:
        return _validate_union(value, validate, "a number of at least 0, or a list of them")

    @property
    def term_candidates(self) -> tuple[float, ...]:
        """The candidates for the fusion weight."""
        return self.term if isinstance(self.term, tuple) else (self.term,)

    @property
    def fusion_weight(self) -> float:
        """`term`, once it has been selected."""
        (weight,) = self.term_candidates
        return weight


ClassifierSettings = Annotated[
    SvmSettings | SubcategorySettings | LatentSvmSettings, Field(discriminator="kind")
]
