"""The schema of conf/dataset, and of a range of sample values."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Final, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from subcat_torch.config.schema import Schema

# A model decodes images as it did when it was fitted. Version 1 ignores gray and RGB profiles and
# no-data markers, and recovers an 8-bit original only from a copy that was scaled exactly.
DECODING_VERSION: Final = 2


def _expand_range(value: Any) -> Any:
    return (0, value) if isinstance(value, int | float | str) else value


def _check_range(limits: tuple[float, float]) -> tuple[float, float]:
    if limits[0] >= limits[1]:
        raise ValueError(f"expected black < white, got black={limits[0]:g} and white={limits[1]:g}")
    return limits


SampleRange = Annotated[
    tuple[float, float], BeforeValidator(_expand_range), AfterValidator(_check_range)
]


class Archive(Schema):
    """A downloadable archive and its digest."""

    url: str
    sha256: str | None = Field(None, pattern="^[0-9a-f]{64}$")
    md5: str | None = Field(None, pattern="^[0-9a-f]{32}$")

    @property
    def file_name(self) -> str:
        """The last component of the URL's path."""
        return PurePosixPath(urlsplit(self.url).path).name

    @property
    def checksum(self) -> str | None:
        """The strongest digest available."""
        return self.sha256 or self.md5

    @model_validator(mode="after")
    def _validate_checksum(self) -> Self:
        # A zip has internal checksums, while a tar truncated between files looks complete.
        if not self.checksum and not self.file_name.endswith(".zip"):
            raise ValueError("expected a sha256 or md5, which only a .zip may omit")
        return self


def _wrap_in_tuple(value: Any) -> Any:
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


class DatasetSettings(Schema):
    """A dataset's location, directory layout and evaluation protocol."""

    name: str
    root: Path | None
    layout: Literal["generated", "folder", "leaves", "lists", "samples"]
    protocol: Literal["lists", "halves", "train_on_one_sample", "test_on_one_sample", "folds"]
    split_count: PositiveInt = 1  # of halves or folds; the other protocols fix their own
    joint: bool = False  # whether an image has every class that its annotation names
    # Directories that may lie between `root` and the data, outermost first.
    inside: tuple[str, ...] = ()
    archive: Annotated[tuple[Archive, ...], BeforeValidator(_wrap_in_tuple)] = ()
    variant_of: str | None = None  # the dataset whose images and splits it shares
    song_components: PositiveInt | None = None  # read by conf/experiment/song2015.yaml

    @property
    def base_name(self) -> str:
        """The name of the dataset that defines the images and splits."""
        return self.variant_of or self.name

    @model_validator(mode="after")
    def _validate_joint(self) -> Self:
        if self.joint and self.layout != "lists":
            raise ValueError("joint=true needs DTD's layout, layout=lists")
        return self
