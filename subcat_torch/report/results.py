"""Map the results of several models onto one list of images and classes, for a report."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from subcat_torch.config.features import Feature
from subcat_torch.config.model import ModelSettings
from subcat_torch.data.scan import DatasetScan
from subcat_torch.data.sketches import read_thumbnails
from subcat_torch.heads.prediction import NEIGHBOR_COUNT, Prediction
from subcat_torch.pipeline.results import FitSummary, SplitResult
from subcat_torch.pipeline.training_set import Example, group_examples
from subcat_torch.utils.text import format_count

ABSENT = -1  # in place of an image index or a subcategory
ENCODER_NAMES = {
    "fisher": "Fisher vectors",
    "bovw": "bag of words",
    "vlad": "VLAD",
    "llc": "LLC",
    "kcb": "kernel codebook",
    "mean": "mean",
}
DESCRIPTOR_NAMES = {
    "sift": "SIFT",
    "lm": "LM filters",
    "mr8": "MR8",
    "patch": "patches",
    "lbp": "LBP",
    "lbp_vq": "directed LBP",
    "module": "custom descriptors",
}


class ReportHeader(NamedTuple):
    """The text at the top of a report.

    Attributes:
        title: Name of the dataset.
        headline: The score in one sentence, or the reason that there is none.
        properties: Values by name, such as the protocol.
        notes: Sentences that qualify the score.
    """

    title: str
    headline: str
    properties: Mapping[str, str]
    notes: Sequence[str]


class HeldOutPredictions(NamedTuple):
    """T predictions, each by a model that was not fitted on the image. T may be 0.

    Attributes:
        image_indices: (T,) indices into `ReportData.paths`, once for each split that tested one.
        split_numbers: (T,) the split of each prediction, counted from 1.
        prediction: NumPy arrays. Classes index `ReportData.classes`, and `neighbor_indices` index
            `ReportData.paths` or are `ABSENT`. `scores` and `presence` have no columns.
    """

    image_indices: NDArray[np.int64]
    split_numbers: NDArray[np.int64]
    prediction: Prediction

    def select(self, rows: NDArray) -> Self:
        """Return the predictions at `rows`, which is a mask or an array of indices."""
        prediction = self.prediction.select(rows)
        return type(self)(self.image_indices[rows], self.split_numbers[rows], prediction)

    @classmethod
    def concatenate(cls, parts: Sequence[Self], class_count: int) -> Self:
        """Join zero or more records."""
        indices, scores = np.zeros(0, np.int64), np.zeros((0, class_count))
        empty = Prediction(
            labels=indices,
            probabilities=scores,
            scores=scores[:, :0],
            svm_scores=scores,
            presence=scores[:, :0],
            novelty=np.zeros(0),
            neighbor_indices=indices.reshape(0, NEIGHBOR_COUNT),
        )
        image_indices, split_numbers, predictions = zip(
            (indices, indices, empty), *parts, strict=True
        )
        return cls(
            np.concatenate(image_indices),
            np.concatenate(split_numbers),
            Prediction.concatenate(predictions),
        )


@dataclass(frozen=True)
class ReportData:
    """The input of a report on N images.

    Attributes:
        header: The text at the top.
        classes: The class names.
        paths: (N,) each image's path, as displayed.
        labels: (N,) indices into `classes`.
        groups: (N,) IDs that are equal for the images of one specimen, and for duplicates.
        duplicate_ids: (N,) IDs that are equal for duplicates.
        subcategories: (N,) IDs that are unique across classes, or `ABSENT` for an image that the
            model was not fitted on. None if the classifier has no subcategories.
        load_thumbnails: Maps image indices to square RGB images, at most 128 pixels a side.
        test_predictions: The predictions that are scored.
        inner_fold_predictions: Predictions from the calibration folds inside a fit. They only
            serve to check the labels of images without a test prediction.
        average_precisions: Percentages by class name. They override those computed from
            `test_predictions`, which lack the extra labels of multi-label datasets.
    """

    header: ReportHeader
    classes: Sequence[str]
    paths: Sequence[str]
    labels: NDArray[np.int64]
    groups: NDArray[np.int64]
    duplicate_ids: NDArray[np.int64]
    subcategories: NDArray[np.int64] | None
    load_thumbnails: Callable[[Sequence[int]], Iterable[NDArray[np.uint8]]]
    test_predictions: HeldOutPredictions
    inner_fold_predictions: HeldOutPredictions
    average_precisions: Mapping[str, float] = field(default_factory=dict)


def build_report_data(
    header: ReportHeader,
    examples: Sequence[Example],
    scan: DatasetScan,
    results: Sequence[SplitResult],
    fit: FitSummary,
    settings: ModelSettings,
    average_precisions: Mapping[str, float] | None = None,
) -> ReportData:
    """Index the predictions of all `results` by one list of images and one list of classes.

    The arguments are those of `html.write_report`.
    """
    examples = list({(e.image.name, e.label): e for e in examples}.values())
    records = [example.image for example in examples]
    classes = sorted({*fit.classes, *(example.label for example in examples)})
    index_by_name = {(e.image.name, e.label): index for index, e in enumerate(examples)}
    index_by_digest = {(e.image.digest, e.label): index for index, e in enumerate(examples)}

    def map_training_images(summary: FitSummary) -> NDArray[np.int64]:
        # The extra last entry maps the padding index -1.
        return np.array([index_by_digest.get(key, ABSENT) for key in summary.images] + [ABSENT])

    test_parts = []
    for result in results:
        indices = np.array([index_by_name[e.image.name, e.label] for e in result.examples])
        prediction = _reindex_prediction(
            result.prediction, result.fit.classes, classes, map_training_images(result.fit)
        )
        split_numbers = np.full_like(indices, result.number)
        test_parts.append(HeldOutPredictions(indices, split_numbers, prediction))

    training_indices, inner_parts = map_training_images(fit), []
    if fit.held_out is not None:
        rows, prediction = fit.held_out
        indices = training_indices[rows]
        prediction = _reindex_prediction(prediction, fit.classes, classes, training_indices)
        inner = HeldOutPredictions(indices, np.ones_like(indices), prediction)
        inner_parts.append(inner.select(indices != ABSENT))

    subcategories = None
    if fit.subcategories is not None:
        assignment = np.full(len(examples) + 1, ABSENT)  # the last entry takes the absent images
        assignment[training_indices[:-1]] = fit.subcategories
        subcategories = assignment[[index_by_digest[e.image.digest, e.label] for e in examples]]

    properties = {
        "Images": f"{len(examples)} in {format_count(len(classes), 'class')}",
        "Features": " + ".join(map(_describe_feature, settings.active_features.values())),
    }
    return ReportData(
        header=header._replace(properties=properties | dict(header.properties)),
        classes=classes,
        paths=[record.name for record in records],
        labels=np.searchsorted(classes, [example.label for example in examples]),
        groups=group_examples(examples, scan),
        duplicate_ids=scan.group_duplicates(records),
        subcategories=subcategories,
        load_thumbnails=lambda indices: read_thumbnails([records[index] for index in indices]),
        test_predictions=HeldOutPredictions.concatenate(test_parts, len(classes)),
        inner_fold_predictions=HeldOutPredictions.concatenate(inner_parts, len(classes)),
        average_precisions=average_precisions or {},
    )


def _reindex_prediction(
    prediction: Prediction,
    model_classes: Sequence[str],
    classes: list[str],
    training_indices: NDArray[np.int64],
) -> Prediction:
    """Convert a model's class and image indices to the report's. A missing class gets zeros."""
    columns = np.array([classes.index(name) for name in model_classes])
    probabilities, svm_scores = np.zeros((2, len(prediction.labels), len(classes)))
    probabilities[:, columns] = prediction.probabilities
    svm_scores[:, columns] = prediction.svm_scores
    unused = probabilities[:, :0]  # copying these two would double the memory
    return prediction._replace(
        labels=columns[prediction.labels],
        probabilities=probabilities,
        scores=unused,
        svm_scores=svm_scores,
        presence=unused,
        neighbor_indices=training_indices[prediction.neighbor_indices],
    )


def _describe_feature(feature: Feature) -> str:
    if feature.kind == "backbone":
        return feature.backbone.name
    if feature.kind == "attributes":
        return "attributes"
    return f"{ENCODER_NAMES[feature.kind]} of {DESCRIPTOR_NAMES[feature.descriptor.kind]}"
