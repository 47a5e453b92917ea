"""The schema of conf/descriptor."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from subcat_torch.config.schema import Schema

Scales = Annotated[tuple[Annotated[float, Field(gt=0, le=8)], ...], Field(min_length=1)]


class SiftSettings(Schema):
    """The arguments of `DenseSIFT`."""

    kind: Literal["sift"]
    convention: Literal["vlfeat", "kornia"]
    bin_size: PositiveInt
    step: PositiveInt
    scales: Scales
    scaling: Literal["image", "bins"]
    root: bool
    contrast_floor: PositiveFloat


class FilterBankSettings(Schema):
    """The arguments of `LeungMalik` and `MR8`."""

    kind: Literal["lm", "mr8"]
    step: PositiveInt
    scales: Scales


class PatchSettings(Schema):
    """The arguments of `Patches`."""

    kind: Literal["patch"]
    side: PositiveInt
    rgb: bool
    step: PositiveInt
    scales: Scales


class LbpSettings(Schema):
    """The arguments of `InvariantLBP`."""

    kind: Literal["lbp"]
    # Each circle's number of points, and its radius.
    circles: tuple[tuple[PositiveInt, PositiveFloat], ...] = Field(min_length=1)
    cell: PositiveInt
    step: PositiveInt
    scales: Scales


class LbpVqSettings(Schema):
    """The arguments of `UniformLBP`."""

    kind: Literal["lbp_vq"]
    cell: PositiveInt
    step: PositiveInt
    scales: Scales


class ModuleSettings(Schema):
    """A module that the caller passes in Python."""

    kind: Literal["module"]


DescriptorSettings = Annotated[
    SiftSettings
    | FilterBankSettings
    | PatchSettings
    | LbpSettings
    | LbpVqSettings
    | ModuleSettings,
    Field(discriminator="kind"),
]
