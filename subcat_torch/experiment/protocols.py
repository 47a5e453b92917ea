"""Divide a dataset into the numbered splits of its protocol, or select a model's test images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from subcat_torch.config.dataset import DatasetSettings
from subcat_torch.config.model import ModelSettings
from subcat_torch.data.dataset import LabeledDataset
from subcat_torch.data.layouts import read_dataset
from subcat_torch.data.scan import DatasetScan
from subcat_torch.errors import InputError
from subcat_torch.evaluation.splits import assign_grouped_folds, sample_training_half
from subcat_torch.model.texture_model import TextureModel
from subcat_torch.pipeline.results import match_training_images
from subcat_torch.pipeline.training_set import (
    Example,
    find_related_examples,
    group_examples,
    list_examples,
    prepare_examples,
    scan_for_model,
)
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.text import format_count, format_list

NO_HASHES_NOTE = (
    "The model file has no hashes of its training images, so a resized or recompressed copy of one"
    " is scored unless the original is in the dataset. Fit the model again to store them."
)

type SplitIndices = dict[int, tuple[list[int], list[int]]]  # split number -> (train, test)


@dataclass(frozen=True)
class Split:
    """One division of a dataset. Splits are numbered from 1."""

    number: int
    train: Sequence[Example]
    test: Sequence[Example]
    validation: frozenset[Path] = frozenset()  # the training images in the dataset's validation set


class Protocol(NamedTuple):
    """The splits of a run."""

    description: str
    root: Path
    splits: list[Split]
    scan: DatasetScan
    notes: list[str]  # caveats on the scores


def load_protocol(
    settings: DatasetSettings,
    split_numbers: Sequence[int] | None,
    model_settings: ModelSettings,
    check_image_count: Callable[[int], None] | None = None,
    device: torch.device | str = "cpu",
) -> Protocol:
    """Read and scan a dataset, and divide it into splits.

    Args:
        settings: The dataset and its protocol.
        split_numbers: The splits to return; None for all.
        model_settings: Provides the seed and the decoding settings.
        check_image_count: Called with the size of the smallest training set, before any image is
            read. It may raise InputError.
        device: Where candidates for near-duplicates are searched.
    """
    dataset = read_dataset(settings)
    if check_image_count:
        check_image_count(_estimate_min_train_count(dataset, settings))
    scan = scan_for_model(dataset.paths, model_settings, device=device)
    return _split_dataset(dataset, scan, settings, split_numbers, model_settings.seed)


def load_test_protocol(
    settings: DatasetSettings, model: TextureModel, store: VectorStore
) -> tuple[Protocol, list[Example]]:
    """Select the images on which to test `model`.

    They are the test images of the split that the model was fitted on, if the dataset has it.
    Otherwise they are those of split 1, or all of an undivided directory, without the training
    images, their near-duplicates and their groups.

    Returns:
        A protocol with one split, and the model's training images that the dataset contains. These
        and the test images are prepared.
    """
    dataset = read_dataset(settings)
    scan = scan_for_model(dataset.paths, model.settings, device=store.runtime.device)
    train_digests = set(model.training_digests)
    has_training_images = train_digests <= scan.metadata.keys()
    examples = list(list_examples(dataset, scan).values())
    train_examples = [example for example in examples if example.image.digest in train_digests]
    train_examples = prepare_examples(
        train_examples, scan, model.settings, model.ranges, len(examples)
    )

    is_same_dataset, number = model.origin.get("name") == settings.base_name, 1
    if is_same_dataset:
        number = model.origin["split"]
        settings = settings.model_copy(update={"split_count": model.origin["split_count"]})
    protocol = unsplit = Protocol("all images", dataset.root, [Split(1, [], examples)], scan, [])
    # Cross-validation folds are used only to recover the model's split.
    is_undivided = settings.protocol == "folds" and not dataset.predefined_splits
    if not is_undivided or (is_same_dataset and has_training_images):
        protocol = _split_dataset(dataset, scan, settings, None, model.settings.seed)
    split = protocol.splits[number - 1 if number <= len(protocol.splits) else 0]
    # Only a model from train.py has a split whose predictions must be reproduced.
    is_model_split = bool(model.origin) and train_digests == {e.image.digest for e in split.train}
    if is_undivided and not is_model_split:
        protocol, split = unsplit, unsplit.splits[0]

    if unknown_labels := {e.label for e in split.test} - set(map(str, model.classes)):
        raise InputError(f"The model does not have the classes {format_list(unknown_labels)}.")
    max_outlier_count, notes = int(is_model_split), protocol.notes
    test = prepare_examples(split.test, scan, model.settings, model.ranges, max_outlier_count)
    if not is_model_split:
        test, notes = _exclude_training_images(test, train_examples, model, store, scan), []
        if excluded_count := len(split.test) - len(test):
            notes.append(
                f"Leaving out {format_count(excluded_count, 'image')} with a copy or the same"
                " specimen among the model's training images."
            )
        if model.training_hashes is None and not has_training_images:
            notes.append(NO_HASHES_NOTE)
    return protocol._replace(splits=[replace(split, test=test)], notes=notes), train_examples


def _exclude_training_images(
    test: list[Example],
    train: list[Example],
    model: TextureModel,
    store: VectorStore,
    scan: DatasetScan,
) -> list[Example]:
    is_copy = match_training_images(model, [example.image for example in test], store)
    is_related = find_related_examples([*train, *compress(test, is_copy)], test, scan)
    if is_related.all():
        raise InputError("The model was fitted on every test image, or on a copy of it.")
    return list(compress(test, ~is_related))


def _estimate_min_train_count(dataset: LabeledDataset, settings: DatasetSettings) -> int:
    if dataset.predefined_splits:
        return min(len(train) for train, _ in dataset.predefined_splits.values())
    if settings.protocol == "train_on_one_sample":
        return min(int(mask.sum()) for mask in _list_sample_masks(dataset))
    if settings.protocol == "folds":
        return len(dataset.paths) - math.ceil(len(dataset.paths) / settings.split_count)
    return len(dataset.paths) // 2


def _split_dataset(
    dataset: LabeledDataset,
    scan: DatasetScan,
    settings: DatasetSettings,
    split_numbers: Sequence[int] | None,
    seed: int,
) -> Protocol:
    examples = list(list_examples(dataset, scan).values())
    description, indices = _compute_split_indices(dataset, examples, scan, settings, seed)
    splits = []
    for number in dict.fromkeys(split_numbers or indices):
        if number not in indices:
            raise InputError(f"There is no split {number}: {dataset.root} has 1 to {len(indices)}.")
        train, test = ([examples[index] for index in subset] for subset in indices[number])
        validation = frozenset(dataset.paths[i] for i in dataset.validation_indices.get(number, ()))
        splits.append(Split(number, train, test, validation))
        _check_split(splits[-1])
    notes = _describe_untested_classes(examples, indices) + _describe_leakage(splits, scan)
    return Protocol(description, dataset.root, splits, scan, notes)


def _compute_split_indices(
    dataset: LabeledDataset,
    examples: Sequence[Example],
    scan: DatasetScan,
    settings: DatasetSettings,
    seed: int,
) -> tuple[str, SplitIndices]:
    if dataset.predefined_splits:
        return "the dataset's own splits", dataset.predefined_splits
    if settings.protocol == "halves":
        description, labels = "random halves of each class", np.array(dataset.labels)
        numbers = range(1, settings.split_count + 1)
        train_masks = [sample_training_half(labels, seed, number) for number in numbers]
    elif settings.protocol == "train_on_one_sample":
        description = "train on one sample, test on the others"
        train_masks = _list_sample_masks(dataset)
    elif settings.protocol == "test_on_one_sample":
        description = "test on one sample, train on the others"
        train_masks = [~mask for mask in _list_sample_masks(dataset)]
    else:
        train_masks = _list_fold_train_masks(examples, scan, settings.split_count, seed)
        description = f"{len(train_masks)}-fold cross-validation"
    return description, {
        number: (np.flatnonzero(mask).tolist(), np.flatnonzero(~mask).tolist())
        for number, mask in enumerate(train_masks, 1)
    }


def _list_sample_masks(dataset: LabeledDataset) -> list[NDArray[np.bool_]]:
    """Return a mask for each of sample_a, sample_b, …, across all classes."""
    names = np.array([path.relative_to(dataset.root).parts[1] for path in dataset.paths])
    return [names == name for name in np.unique(names)]


def _list_fold_train_masks(
    examples: Sequence[Example], scan: DatasetScan, fold_count: int, seed: int
) -> list[NDArray[np.bool_]]:
    if fold_count < 2:
        raise InputError(
            f"dataset.split_count={fold_count}: cross-validation needs at least 2 folds."
        )
    labels = np.array([example.label for example in examples])
    folds = assign_grouped_folds(labels, group_examples(examples, scan), fold_count, seed)
    if folds.max() < 0:
        raise InputError("No class has a second image or specimen to test on.")
    return [folds != fold for fold in range(folds.max() + 1)]


def _describe_untested_classes(examples: Sequence[Example], indices: SplitIndices) -> list[str]:
    tested_labels = {examples[index].label for _, test in indices.values() for index in test}
    if labels := {example.label for example in examples} - tested_labels:
        return [f"Not tested, for lack of a second specimen: {format_list(labels)}."]
    return []


def _describe_leakage(splits: Sequence[Split], scan: DatasetScan) -> list[str]:
    """A prescribed split is run unchanged, so its leakage is reported instead."""
    leaked_paths = set()
    for split in splits:
        is_related = find_related_examples(split.train, split.test, scan)
        leaked_paths |= {example.image.path for example in compress(split.test, is_related)}
    if not leaked_paths:
        return []
    return [
        f"The protocol tests on {format_count(len(leaked_paths), 'image')} with a copy or the same"
        " specimen among the training images."
    ]


def _check_split(split: Split) -> None:
    train_labels = {example.label for example in split.train}
    if not split.test:
        raise InputError(f"Split {split.number} has no test images.")
    if labels := sorted({example.label for example in split.test} - train_labels):
        raise InputError(f"Split {split.number} has no training images of {', '.join(labels)}.")
    if len(train_labels) < 2:
        raise InputError(f"Split {split.number} needs training images of at least two classes.")
