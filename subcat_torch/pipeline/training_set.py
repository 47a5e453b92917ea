"""Labeled images with their groups and value ranges, ready to be fitted on."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from subcat_torch.config.model import DETAIL_FEATURE, ModelSettings
from subcat_torch.data.dataset import LabeledDataset
from subcat_torch.data.image import ImageInput, ImageRecord
from subcat_torch.data.scan import DatasetScan, scan_images
from subcat_torch.data.value_range import ValueRange
from subcat_torch.evaluation.splits import find_linked_groups
from subcat_torch.ops.memory import get_total_memory
from subcat_torch.pipeline.rotations import Rotations, sample_rotations

PIXEL_MEMORY_FRACTION = 0.25  # of the host's memory, for decoded images between passes


class Example(NamedTuple):
    """A labeled image."""

    image: ImageRecord
    label: Any
    group_id: Hashable  # names its specimen; unique to the image if none is given
    extra_labels: tuple[str, ...] = ()


@dataclass(frozen=True)
class TrainingSet:
    """The training images of one model."""

    examples: Sequence[Example]
    groups: NDArray[np.int64]  # shared by a specimen's images, and by duplicates
    ranges: Mapping[str, ValueRange]  # by sample type
    scan: DatasetScan
    settings: ModelSettings
    sampled_rotations: NDArray[np.int64]  # quarter turns of each image's copy under "auto", or 0
    validation: frozenset[Path] = frozenset()  # the images on which C is selected

    @classmethod
    def from_examples(
        cls, examples: Sequence[Example], scan: DatasetScan, settings: ModelSettings
    ) -> Self:
        """Group the examples, and fit the value ranges on them."""
        prepared, ranges = _fit_ranges(examples, scan, settings)
        labels = np.array([example.label for example in examples])
        hashes = [scan.metadata[example.image.digest].perceptual_hash for example in examples]
        groups = group_examples(examples, scan)
        return cls(prepared, groups, ranges, scan, settings, sample_rotations(labels, hashes))

    @property
    def images(self) -> list[ImageRecord]:
        """The upright images."""
        return [example.image for example in self.examples]

    @cached_property
    def labels(self) -> NDArray:
        """Their labels."""
        return np.array([example.label for example in self.examples])

    @property
    def pixel_count(self) -> float:
        """The median size of the images, before any shrinking."""
        return float(np.median([self.scan.metadata[i.digest].pixel_count for i in self.images]))

    def list_rotations(self) -> Rotations:
        """Return every image upright, followed by the copies that `orientations` requests."""
        indices, count = np.arange(len(self.examples)), self.settings.orientations
        if isinstance(count, int):
            return Rotations(np.tile(indices, count), np.arange(count).repeat(len(indices)))
        sampled = np.flatnonzero(self.sampled_rotations)
        quarter_turns = np.r_[0 * indices, self.sampled_rotations[sampled]]
        return Rotations(np.r_[indices, sampled], quarter_turns)

    def list_images(self) -> list[ImageRecord]:
        """Return the images of `list_rotations`: all that a fit reads."""
        return list(self._rotated_images)

    @cached_property
    def _rotated_images(self) -> list[ImageRecord]:
        images, (sources, quarter_turns) = self.images, self.list_rotations()
        return [
            replace(images[index], quarter_turns=count) if count else images[index]
            for index, count in zip(sources.tolist(), quarter_turns.tolist(), strict=True)
        ]

    def select(self, mask: NDArray[np.bool_]) -> Self:
        """Return the images in `mask`, with value ranges that are fitted on them alone."""
        selected = list(compress(self.examples, mask))
        examples, ranges = _fit_ranges(selected, self.scan, self.settings)
        groups, rotations = self.groups[mask], self.sampled_rotations[mask]
        return replace(
            self, examples=examples, groups=groups, ranges=ranges, sampled_rotations=rotations
        )

    def split(self, test_mask: NDArray[np.bool_]) -> tuple[Self, list[Example]]:
        """Return the remaining training set, and the test images with its value ranges."""
        remainder, test = self.select(~test_mask), list(compress(self.examples, test_mask))
        test = prepare_examples(test, self.scan, self.settings, remainder.ranges, len(test))
        return remainder, test

    def stack_hashes(self) -> NDArray[np.uint8]:
        """Return the perceptual hashes (distinct images, 128)."""
        digests = dict.fromkeys(image.digest for image in self.images)
        hashes = [self.scan.metadata[digest].perceptual_hash for digest in digests]
        return np.concatenate(hashes).reshape(len(hashes), -1)


def scan_for_model(
    images: Iterable[ImageInput],
    settings: ModelSettings,
    skip_unreadable: bool = False,
    device: torch.device | str = "cpu",
) -> DatasetScan:
    """Scan `images`, retaining the pixels that a model with `settings` reads.

    Candidates for near-duplicates are searched on `device`.
    """
    feature = settings.add_detail_feature(np.inf).features.get(DETAIL_FEATURE)
    return scan_images(
        images,
        settings.range,
        skip_unreadable=skip_unreadable,
        pixel_budget=int(PIXEL_MEMORY_FRACTION * get_total_memory(torch.device("cpu"))),
        max_pixels=settings.max_pixels,
        detail_side=feature.detail.side if feature and feature.detail else None,
        decoding_version=settings.decoding_version,
        device=device,
    )


def list_examples(dataset: LabeledDataset, scan: DatasetScan) -> dict[int, Example]:
    """Return the readable images of a scan of `dataset.paths`, by their index in the dataset."""
    return {
        index: Example(
            record,
            dataset.labels[index],
            dataset.groups[index] or dataset.paths[index],
            dataset.extra_labels.get(index, ()),
        )
        for index, record in sorted(scan.records.items())
    }


def prepare_examples(
    examples: Sequence[Example],
    scan: DatasetScan,
    settings: ModelSettings,
    ranges: Mapping[str, ValueRange],
    max_outlier_count: int = 1,
) -> list[Example]:
    """Assign each image its value range and size limit.

    Up to `max_outlier_count` images on another scale than `ranges` get an individual range.
    """
    images = scan.prepare_records(
        [e.image for e in examples], settings.range, ranges, settings.max_pixels, max_outlier_count
    )
    pairs = zip(examples, images, strict=True)
    return [e if image is e.image else e._replace(image=image) for e, image in pairs]


def get_extra_label_mask(examples: Sequence[Example], classes: Sequence[Any]) -> NDArray[np.bool_]:
    """Return a mask (images, classes) of the classes that apply besides each image's label."""
    mask = np.zeros((len(examples), len(classes)), bool)
    columns = {name: index for index, name in enumerate(classes)}
    for row, example in enumerate(examples):
        for name in columns.keys() & example.extra_labels:
            mask[row, columns[name]] = True
    return mask


def group_examples(examples: Sequence[Example], scan: DatasetScan) -> NDArray[np.int64]:
    """Return group indices that join each specimen's images, and duplicates."""
    duplicates = scan.group_duplicates([example.image for example in examples])
    return find_linked_groups(duplicates.tolist(), [example.group_id for example in examples])


def find_related_examples(
    reference: Sequence[Example], queries: Sequence[Example], scan: DatasetScan
) -> NDArray[np.bool_]:
    """Return a mask of the `queries` that have a duplicate or their specimen in `reference`."""
    groups = group_examples([*reference, *queries], scan)
    return np.isin(groups[len(reference) :], groups[: len(reference)])


def _fit_ranges(
    examples: Sequence[Example], scan: DatasetScan, settings: ModelSettings
) -> tuple[list[Example], dict[str, ValueRange]]:
    ranges = scan.learn_ranges([example.image for example in examples])
    return prepare_examples(examples, scan, settings, ranges, len(examples)), ranges
