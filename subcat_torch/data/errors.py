"""Errors in input images and label files. Importing this module loads no numerical library."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, Self

from subcat_torch.errors import InputError
from subcat_torch.utils.text import format_count


class NamedImage(Protocol):
    """Identifies an image in messages."""

    @property
    def name(self) -> str:
        """The path, or an expression such as `images[3]`."""

    @property
    def path(self) -> Path | None:
        """The file, or None for an image in memory."""


class ImageDecodeError(InputError):
    """An image cannot be read, decoded or converted to a model's input.

    Attributes:
        reason: The predicate of the message, such as "is damaged".
        name: The subject of the message: a path, or an expression such as `images[3]`.
        path: The file, or None if the image is in memory or has not been identified.
    """

    def __init__(self, reason: str, name: str | None = None, path: Path | None = None):
        self.reason, self.path = reason, path
        self.name = name or (str(path) if path else "The image")
        super().__init__(f"{self.name} {reason}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.reason, self.name, self.path)

    def with_source(self, source: NamedImage) -> Self:
        """Return a copy that names `source`, without the traceback that references the pixels."""
        return type(self)(self.reason, source.name, source.path)


class ValueRangeError(ImageDecodeError):
    """An image's sample values do not fit the value range, or no range is known for its type."""


class UnreadableImagesError(InputError):
    """Lists all the images of a dataset that cannot be used.

    Attributes:
        errors: One error per image.
    """

    def __init__(self, errors: Sequence[ImageDecodeError]):
        heading = f"{format_count(len(errors), 'image')} cannot be used:"
        super().__init__("\n  ".join([heading, *map(str, errors)]))
        self.errors = list(errors)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.errors,)


class LabelEncodingError(InputError):
    """A label file is not text in the expected encoding."""
