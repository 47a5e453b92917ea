"""The planner's input: a file of annotations, and a directory with a subdirectory per key word."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from subcat_torch.data.dataset import is_image, normalize_label, walk_files
from subcat_torch.data.layouts import normalize_joint_name, read_joint_labels
from subcat_torch.errors import InputError
from subcat_torch.utils.text import format_list


class AnnotationTask(NamedTuple):
    """N exhaustively annotated images, and the images that remain to be annotated."""

    words: list[str]  # (Q,), sorted
    present: NDArray[np.bool_]  # (N, Q)
    keys: NDArray[np.int64]  # (N,)
    annotated_paths: list[Path | None]  # (N,); None where there is no file
    pending_keys: dict[Path, int]  # the key of each image without an annotation
    notes: list[str]  # warnings about the input


def read_annotation_task(labels_path: Path, image_directory: Path | None) -> AnnotationTask:
    """Read the annotations, and match them with the images.

    Args:
        labels_path: A file in the format of DTD's `labels_joint_anno.txt`. The first component
            of an image's name is its key word.
        image_directory: The directory to which those names are relative, if there is one.

    Raises:
        InputError: If a name has no key word, or a word is invalid or ambiguous.
    """
    annotations = dict(
        sorted(read_joint_labels(labels_path).items())
    )  # independent of the line order
    if invalid_names := [name for name in annotations if _get_key(name) in ("", "..")]:
        raise InputError(
            f"{labels_path}: {format_list(invalid_names)} must start with the key word's directory."
        )
    all_names = _list_image_names(image_directory) if image_directory else {}
    names = {path: name for path, name in all_names.items() if "/" in name}
    if image_directory and not names:
        raise InputError(
            f"{image_directory} has no subdirectory with images; expected one per key word."
        )
    annotated_keys = set(map(_get_key, annotations))
    keys = annotated_keys | set(map(_get_key, names.values()))
    words = sorted(keys.union(*annotations.values()))
    _check_words(words)
    word_indices = {word: index for index, word in enumerate(words)}
    present = np.zeros((len(annotations), len(words)), bool)
    for row, (name, image_words) in zip(present, annotations.items(), strict=True):
        row[[word_indices[word] for word in (_get_key(name), *image_words)]] = True

    paths = {name: path for path, name in names.items()}
    missing_names = annotations.keys() - paths.keys() if image_directory else ()
    items_by_note = {
        "Skipped, as they are outside any key word's directory": all_names.keys() - names.keys(),
        f"Annotated, but not in {image_directory}": missing_names,
        "No image has these words as its key; check their spelling": set(words) - keys,
        "Planned by overall frequency, for lack of annotated images": keys - annotated_keys,
    }
    return AnnotationTask(
        words=words,
        present=present,
        keys=np.array([word_indices[_get_key(name)] for name in annotations]),
        annotated_paths=[paths.get(name) for name in annotations],
        pending_keys={
            path: word_indices[_get_key(name)]
            for path, name in names.items()
            if name not in annotations
        },
        notes=[f"{note}: {format_list(items)}." for note, items in items_by_note.items() if items],
    )


def _list_image_names(directory: Path) -> dict[Path, str]:
    """Map each image to the name that it has in an annotation file."""
    if not directory.is_dir():
        raise InputError(
            f"There is no directory {directory}; expected one with a subdirectory per key word."
        )
    paths = filter(is_image, walk_files(directory))
    return {path: normalize_joint_name(path.relative_to(directory)) for path in paths}


def _get_key(name: str) -> str:
    return name.partition("/")[0]


def _check_words(words: Sequence[str]) -> None:
    if invalid_words := [word for word in words if word.split() != [word]]:
        raise InputError(
            f"A word cannot contain spaces; rename the directories {format_list(invalid_words)}."
        )
    spellings: dict[str, str] = {}
    for word in words:
        if (first := spellings.setdefault(normalize_label(word), word)) != word:
            raise InputError(f"{first!r} and {word!r} are spellings of one word; use only one.")
    if len(words) < 2:
        raise InputError(f"Expected two or more words, got {len(words)}: {format_list(words)}.")
