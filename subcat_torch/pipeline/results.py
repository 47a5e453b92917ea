"""Test a fitted model on labeled images, and hold what it scored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.data.duplicates.perceptual_hash import match_hashes
from subcat_torch.data.image import ImageRecord
from subcat_torch.data.sketches import read_fingerprints
from subcat_torch.evaluation.metrics import compute_average_precisions, compute_mean_class_accuracy
from subcat_torch.heads.prediction import Prediction
from subcat_torch.model.texture_model import TextureModel, build_quantizers
from subcat_torch.ops.gram import compute_cross_gram, compute_squared_norms
from subcat_torch.pipeline.training_set import Example, get_extra_label_mask
from subcat_torch.pipeline.vector_store import VectorStore

type HeldOut = tuple[NDArray[np.int64], Prediction]  # training images, and their scores in folds
type BlockResult = tuple[Prediction, dict[str, NDArray[np.int64]]]

BLOCK_ROWS = 1024
# Squared distances between unit vectors that rounding can explain, also on another device.
ROUNDING_DISTANCES = {"full": 1e-6, "mixed": 1.5e-3}


class FitResult(NamedTuple):
    """A model, and the predictions for the training images that its calibration held out."""

    model: TextureModel
    held_out: HeldOut | None = None


@dataclass(frozen=True)
class FitSummary:
    """What a report needs of a model, which is too large to keep for every split."""

    classes: list[str]
    images: list[tuple[str, str]]  # each upright training image's digest and label
    subcategories: NDArray[np.int64] | None
    held_out: HeldOut | None
    penalty: float
    fusion_weight: float | None

    @classmethod
    def from_model(cls, model: TextureModel, held_out: HeldOut | None = None) -> Self:
        """Summarize `model`. The fields of a `FitResult` are the arguments."""
        classes, classifier = list(map(str, model.classes)), model.classifier
        count = model.upright_count
        labels = [classes[label] for label in model.training_labels[:count]]
        images = list(zip(model.training_digests[:count], labels, strict=True))
        clusters = getattr(classifier.head, "subcategories", None)
        assignment = None if clusters is None else clusters.assignment[:count].cpu().numpy()
        return cls(
            classes, images, assignment, held_out, classifier.penalty, classifier.fusion_weight
        )


@dataclass(frozen=True)
class SplitResult:
    """The predictions for one split's test images."""

    number: int
    examples: Sequence[Example]
    prediction: Prediction  # of arrays
    fit: FitSummary
    ablations: Mapping[str, NDArray[np.int64]]  # the class indices that each variant predicts

    @classmethod
    def from_blocks(
        cls,
        number: int,
        examples: Sequence[Example],
        blocks: Sequence[BlockResult],
        fit: FitSummary,
    ) -> Self:
        """Concatenate the results of `predict_block` for consecutive blocks of `examples`."""
        predictions, variants = zip(*blocks, strict=True)
        ablations = {name: np.concatenate([v[name] for v in variants]) for name in variants[0]}
        return cls(number, examples, Prediction.concatenate(predictions), fit, ablations)

    @property
    def predicted(self) -> list[str]:
        """The predicted class names."""
        return [self.fit.classes[index] for index in self.prediction.labels]

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        """The true class indices."""
        indices = {name: index for index, name in enumerate(self.fit.classes)}
        return np.array([indices[example.label] for example in self.examples])

    @cached_property
    def precisions(self) -> dict[str, float]:
        """The average precision of each class that applies to a test image."""
        relevance = get_extra_label_mask(self.examples, self.fit.classes)
        relevance[np.arange(len(relevance)), self.labels] = True
        values = compute_average_precisions(relevance, self.prediction.presence).tolist()
        return {c: ap for c, ap in zip(self.fit.classes, values, strict=True) if not np.isnan(ap)}

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The scores in percent, under their names in metrics.json."""
        labels, svm_labels = self.labels, self.prediction.svm_scores.argmax(1)
        return {
            "accuracy": compute_mean_class_accuracy(labels, self.prediction.labels),
            "map": float(np.mean(list(self.precisions.values()))),
            "svm_accuracy": compute_mean_class_accuracy(labels, svm_labels),
        } | {
            f"{name}_only_accuracy": compute_mean_class_accuracy(labels, predicted)
            for name, predicted in self.ablations.items()
        }


@torch.no_grad()
def predict_block(
    model: TextureModel, vectors: Mapping[str, Tensor], ablate: bool = False
) -> BlockResult:
    """Return the prediction as arrays, and with `ablate` the labels of Song's Fig. 5 variants."""
    if not ablate:
        return model.classifier(vectors, exact=False).numpy(), {}
    prediction, scores = model.classifier.ablate(vectors)
    variants = {name: value for name, value in scores.items() if name not in ("svm", "fused")}
    return prediction.numpy(), {n: value.argmax(1).cpu().numpy() for n, value in variants.items()}


def evaluate_model(
    number: int,
    examples: Sequence[Example],
    fit: FitResult,
    store: VectorStore,
    ablate: bool = False,
) -> SplitResult:
    """Test a model on prepared `examples`, as the split `number`."""
    blocks = store.iterate_blocks(fit.model.extractors, [e.image for e in examples], BLOCK_ROWS)
    results = [predict_block(fit.model, vectors, ablate) for vectors in blocks]
    return SplitResult.from_blocks(number, examples, results, FitSummary.from_model(*fit))


def match_training_images(
    model: TextureModel, images: Sequence[ImageRecord], store: VectorStore
) -> NDArray[np.bool_]:
    """Return a mask of the `images` that are the model's training images, or copies of them."""
    matches, quantizers = [], build_quantizers(model.settings, model.extractors)
    for vectors in store.iterate_blocks(model.extractors, images, BLOCK_ROWS):
        is_close = []
        for name, feature in model.settings.active_features.items():
            queries, train_vectors = vectors[name], model.classifier.kernel.vectors[name]
            cross, norms = compute_cross_gram(queries, train_vectors)
            if name in quantizers:  # a training image is this far from its stored vector
                norms -= compute_squared_norms(quantizers[name].quantize(queries).sub_(queries))
            distances = norms[:, None] + compute_squared_norms(train_vectors) - 2 * cross
            # A GPU computes Fisher vectors in float16.
            precisions = ["mixed" if feature.kind == "fisher" else "full"]
            precisions += [backbone.precision for backbone in feature.backbones]
            is_close.append(distances < max(ROUNDING_DISTANCES[p] for p in precisions))
        matches.append(torch.stack(is_close).all(0).any(1))
    has_same_pixels, hashes = torch.cat(matches).cpu().numpy(), model.training_hashes
    if hashes is None:
        return has_same_pixels
    return has_same_pixels | match_hashes(hashes, read_fingerprints(images))
