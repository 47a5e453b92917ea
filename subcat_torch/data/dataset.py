"""A list of labeled image files, and the directory traversal that finds them."""

import unicodedata
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from subcat_torch.utils.text import format_count, format_list

# A file with one of these suffixes is either decoded or reported, never silently ignored.
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
    | {".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
OVERLAY_SUFFIX = ".subcat-overlay.png"  # this package's output, which is never listed as input
# Created by archivers, file servers and operating systems.
IGNORED_FILENAMES = frozenset(
    {"__macosx", "@eadir", "$recycle.bin", "#recycle", "system volume information"}
    | {"thumbs.db", "desktop.ini", "__pycache__"}
)


@dataclass
class LabeledDataset:
    """Image files and their labels, independent of the layout on disk.

    Attributes:
        root: The directory relative to which paths are reported.
        paths: The image files.
        labels: The class of each image.
        groups: An identifier of the specimen in each image, or None if it is unspecified.
        predefined_splits: Training and test indices that the dataset prescribes, by split number.
        validation_indices: The training indices reserved for validation, by split number.
        extra_labels: The classes that apply in addition to an image's label, by image index.
        ignored_paths: Files that are not images, or are outside every class.
        unused_columns: CSV columns other than path, label and group.
    """

    root: Path
    paths: list[Path] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    groups: list[Hashable] = field(default_factory=list)
    predefined_splits: dict[int, tuple[list[int], list[int]]] = field(default_factory=dict)
    validation_indices: dict[int, list[int]] = field(default_factory=dict)
    extra_labels: dict[int, tuple[str, ...]] = field(default_factory=dict)
    ignored_paths: list[Path] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    _spellings: dict[str, str] = field(default_factory=dict)

    def add_image(self, path: Path, label: str, group: Hashable = None) -> int:
        """Append an image, and return its index."""
        self.paths.append(path)
        self.labels.append(self.unify_spelling(label))
        self.groups.append(group)
        return len(self.paths) - 1

    def unify_spelling(self, name: str) -> str:
        """Return the first registered name with the same NFC form, as macOS decomposes accents."""
        return self._spellings.setdefault(unicodedata.normalize("NFC", name), name)

    def describe_ignored_images(self) -> str | None:
        """Return a sentence that lists the images outside every class, or None if there is none."""
        if paths := list(filter(is_image, self.ignored_paths)):
            count = format_count(len(paths), "image")
            return f"Ignored {count} outside any class: {format_list(paths)}."
        return None


def normalize_label(name: str) -> str:
    """Remove differences in case, whitespace, Unicode form and trailing periods."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def is_image(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported image format."""
    return path.suffix.lower() in IMAGE_SUFFIXES


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries sorted by name, without hidden files, system files and overlays."""
    return sorted(
        (
            entry
            for entry in directory.iterdir()
            if not entry.name.startswith(".")
            and not entry.name.endswith(OVERLAY_SUFFIX)
            and entry.name.lower() not in IGNORED_FILENAMES
        ),
        key=lambda entry: entry.name,
    )


def walk_files(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the visible files recursively. Symbolic links are followed, except to `ancestors`."""
    ancestors |= {directory.resolve()}
    for entry in list_visible_entries(directory):
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in ancestors:
            yield from walk_files(entry, ancestors)
