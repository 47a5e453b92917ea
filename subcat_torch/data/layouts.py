"""Read the directory layouts of datasets into lists of labeled images."""

import re
from collections.abc import Callable
from pathlib import Path
from unicodedata import normalize

from subcat_torch.config.dataset import DatasetSettings
from subcat_torch.data.csv_labels import read_csv_labels
from subcat_torch.data.dataset import LabeledDataset, is_image, list_visible_entries, walk_files
from subcat_torch.data.download import download_dataset
from subcat_torch.data.synthetic import generate_textures
from subcat_torch.errors import InputError
from subcat_torch.utils.text import format_list

JOINT_LABELS = "labels/labels_joint_anno.txt"
# The directory names of a predefined split, and their order.
STAGES = {"train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "test": 2, "testing": 2}
STAGE_SUFFIX = r"[-_ ]?(set|data|images)$"
# If one of these is the only subdirectory of every class, it does not name a group.
WRAPPERS = {"data", "image", "images", "img", "imgs", "photo", "photos", "pictures", "jpg", "png"}


def read_dataset(settings: DatasetSettings) -> LabeledDataset:
    """List the images of a configured dataset, after downloading or generating it if necessary."""
    root = _resolve_root(settings)
    for name in settings.inside:
        if (root / name).is_dir():
            root = root / name
    dataset = _LAYOUT_READERS[settings.layout](root)
    _check_class_count(root, dataset)
    if settings.joint:
        _add_joint_labels(dataset, root / JOINT_LABELS)
    return dataset


def read_labeled_images(source: Path, encoding: str | None = None) -> LabeledDataset:
    """List a user's images.

    Args:
        source: A directory with one subdirectory per class, or a CSV of paths and labels.
        encoding: The CSV's encoding. The default is UTF-8.
    """
    if not source.exists():
        raise InputError(f"There is no directory or file {source}.")
    if source.is_file() and is_image(source):
        raise InputError(f"{source} is one image; expected a directory per class, or a CSV.")
    is_directory = source.is_dir()
    dataset = read_class_directories(source) if is_directory else read_csv_labels(source, encoding)
    _check_class_count(source, dataset)
    return dataset


def _check_class_count(source: Path, dataset: LabeledDataset) -> None:
    if len(set(dataset.labels)) < 2:
        raise InputError(f"{source} has one class, {dataset.labels[0]!r}; expected two or more.")


def _resolve_root(settings: DatasetSettings) -> Path:
    if settings.root is not None:
        root = settings.root.expanduser()
        if not root.is_dir():
            raise InputError(f"dataset.root must be a directory, but there is no directory {root}.")
        return root
    if settings.layout == "generated":
        return generate_textures()
    if not settings.archive:
        raise InputError(f"dataset={settings.name} needs dataset.root=DIRECTORY.")
    return download_dataset(settings.base_name, settings.archive)


def read_class_directories(root: Path) -> LabeledDataset:
    """Read one directory per class, directly in `root` or inside train/, val/ and test/.

    Of two or three such stages, the last is the test set of split 1.
    """
    dataset, entries = LabeledDataset(root), list_visible_entries(root)
    names = {e: re.sub(STAGE_SUFFIX, "", e.name.lower()) for e in entries if e.is_dir()}
    stages = {directory: STAGES[name] for directory, name in names.items() if name in STAGES}
    if not any(stage == 0 and _has_classes(directory) for directory, stage in stages.items()):
        _add_classes(dataset, root)
        return dataset
    ignored_entries = [entry for entry in entries if entry not in stages]
    indices_by_stage: dict[int, list[int]] = {}
    for directory in sorted(stages, key=stages.__getitem__):
        if _has_classes(directory):
            indices = _add_classes(dataset, directory)
            indices_by_stage.setdefault(stages[directory], []).extend(indices)
        else:  # empty or unlabeled
            ignored_entries.append(directory)
    for entry in ignored_entries:
        dataset.ignored_paths += walk_files(entry) if entry.is_dir() else [entry]
    *training_stages, test_indices = indices_by_stage.values()
    if training_stages:
        dataset.predefined_splits[1] = [i for stage in training_stages for i in stage], test_indices
    if len(training_stages) > 1:
        dataset.validation_indices[1] = training_stages[1]
    return dataset


def _has_classes(directory: Path) -> bool:
    return any(is_image(path) and path.parent != directory for path in walk_files(directory))


def _add_classes(dataset: LabeledDataset, directory: Path) -> list[int]:
    """Add the images in `directory`/CLASS/, and return their indices.

    The subdirectories of a class are groups, except for wrappers such as CLASS/images/.
    """
    parents = {}
    for path in walk_files(directory):
        if is_image(path) and path.parent != directory:
            parts = path.relative_to(directory).parent.parts
            parents[path] = tuple(map(dataset.unify_spelling, parts))
        else:
            dataset.ignored_paths.append(path)
    if not parents:
        raise InputError(f"{directory} has no subdirectory with images; expected one per class.")
    depth = 1
    while _is_wrapper({parts[depth:] for parts in parents.values()}):
        depth += 1
    return [
        dataset.add_image(path, parts[0], (parts[0], parts[depth]) if parts[depth:] else None)
        for path, parts in parents.items()
    ]


def _is_wrapper(relative_parents: set[tuple[str, ...]]) -> bool:
    names = {parts[0].lower() if parts else "" for parts in relative_parents}
    return len(names) == 1 and names <= WRAPPERS


def _read_leaves(root: Path) -> LabeledDataset:
    """An image's parent directory is its class, at whatever depth the archive was extracted."""
    dataset, directories = LabeledDataset(root), dict[str, Path]()
    for path in sorted(walk_files(root), key=lambda path: (path.parent.name, path.name)):
        label = path.parent.name
        if not is_image(path) or path.parent == root:
            dataset.ignored_paths.append(path)
        elif directories.setdefault(label, path.parent) != path.parent:
            raise InputError(
                f"{directories[label]} and {path.parent} have the same name; expected one"
                " directory per class."
            )
        else:
            dataset.add_image(path, label)
    if not directories:
        raise InputError(f"{root} has no subdirectory with images; expected one per class.")
    return dataset


def _read_samples(root: Path) -> LabeledDataset:
    """KTH-TIPS2's layout: CLASS/sample_X/FILE."""
    dataset = LabeledDataset(root)
    _add_classes(dataset, root)
    for path, group in zip(dataset.paths, dataset.groups, strict=True):
        if not (isinstance(group, tuple) and group[1].startswith("sample_")):
            raise InputError(f"{path} does not match the layout {root}/CLASS/sample_X/IMAGE.")
    return dataset


def _read_lists(root: Path) -> LabeledDataset:
    """DTD's layout: images/CLASS/FILE, listed in labels/{train,val,test}N.txt."""
    if not (root / "labels" / "train1.txt").is_file():
        raise InputError(f"{root} has no labels/train1.txt; expected images/ and labels/ in it.")
    dataset = LabeledDataset(root / "images")
    indices: dict[str, int] = {}

    def read_indices(filename: str) -> list[int]:
        lines = (root / "labels" / filename).read_text("utf-8-sig").split()
        return [indices.setdefault(line, len(indices)) for line in lines]

    number = 1
    while (root / "labels" / f"train{number}.txt").is_file():
        train, val, test = (read_indices(f"{s}{number}.txt") for s in ("train", "val", "test"))
        dataset.predefined_splits[number] = train + val, test
        dataset.validation_indices[number] = val
        number += 1
    if not indices:
        raise InputError(f"The lists in {root / 'labels'} are empty.")
    for line in indices:
        dataset.add_image(dataset.root / line, Path(line).parent.name)
    return dataset


_LAYOUT_READERS: dict[str, Callable[[Path], LabeledDataset]] = {
    "generated": read_class_directories,
    "folder": read_class_directories,
    "leaves": _read_leaves,
    "lists": _read_lists,
    "samples": _read_samples,
}


def read_joint_labels(file: Path) -> dict[str, tuple[str, ...]]:
    """Read DTD's joint annotations, which have lines of the form `class/file.jpg word word`.

    Returns:
        The attributes of each image, by `normalize_joint_name`. Lines for one image are merged.
    """
    if not file.is_file():
        raise InputError(f"There is no file {file} with the attributes of each image.")
    try:
        text = normalize("NFC", file.read_text("utf-8"))
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8.") from None
    annotations: dict[str, tuple[str, ...]] = {}
    # Concatenated files also have byte-order marks in the middle.
    for number, line in enumerate(text.replace("\ufeff", "").split("\n"), 1):
        if not line.strip():
            continue
        # A filename may contain spaces, so it extends to the last token with an image suffix.
        ends = (token.end() for token in re.finditer(r"\S+", line) if is_image(Path(token[0])))
        end = max(ends, default=0)
        name = normalize_joint_name(line[:end].strip())
        if "/" not in name:
            raise InputError(
                f"{file}, line {number}: expected 'class/file.jpg word word', got {line[:80]!r}."
            )
        annotations[name] = tuple(dict.fromkeys([*annotations.get(name, ()), *line[end:].split()]))
    if not annotations:
        raise InputError(f"{file} lists no images.")
    return annotations


def normalize_joint_name(path: Path | str) -> str:
    """Return a path relative to the image directory in NFC form, with forward slashes."""
    return normalize("NFC", Path(str(path).replace("\\", "/")).as_posix())


def _add_joint_labels(dataset: LabeledDataset, file: Path) -> None:
    annotations = read_joint_labels(file)
    classes = {normalize_joint_name(label): label for label in set(dataset.labels)}
    names = [normalize_joint_name(path.relative_to(dataset.root)) for path in dataset.paths]
    if missing := set(names) - set(annotations):
        raise InputError(f"{file} has no line for {format_list(missing)}.")
    for index, (name, label) in enumerate(zip(names, dataset.labels, strict=True)):
        if unknown := set(annotations[name]) - set(classes):
            raise InputError(f"{file}, {name}: there is no class called {format_list(unknown)}.")
        labels = (classes[attribute] for attribute in annotations[name])
        if extra_labels := tuple(other for other in labels if other != label):
            dataset.extra_labels[index] = extra_labels
