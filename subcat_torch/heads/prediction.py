"""The record that every classifier and model returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import _register_namedtuple

NEIGHBOR_COUNT = 3


class Prediction(NamedTuple):
    """The outputs for T images: tensors, or NumPy arrays after `numpy`.

    Attributes:
        labels: (T,) index of the most probable class.
        probabilities: (T, classes) calibrated probabilities, which sum to 1.
        scores: (T, classes) uncalibrated scores of the head, such as those of Eq. 7.
        svm_scores: (T, classes) probabilities of the multiclass SVM alone (the paper's Pm).
        presence: (T, classes) probability that each class applies. One-vs-rest SVMs estimate it
            for each class independently; for other heads it equals `probabilities`.
        novelty: (T,) fraction of images of the training classes that are less novel, or NaN if
            the model has no novelty detector.
        neighbor_indices: (T, NEIGHBOR_COUNT) nearest upright training images, padded with -1.
    """

    labels: Any
    probabilities: Any
    scores: Any
    svm_scores: Any
    presence: Any
    novelty: Any
    neighbor_indices: Any

    def numpy(self) -> Self:
        """Return the same record with NumPy arrays as fields."""
        return type(self)(*(f.numpy(force=True) if isinstance(f, Tensor) else f for f in self))

    def select(self, rows: Any) -> Self:
        """Index every field by `rows`. An integer removes the batch dimension."""
        return type(self)(*(field[rows] for field in self))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join one or more records along the batch dimension."""
        join: Any = torch.cat if isinstance(parts[0].labels, Tensor) else np.concatenate
        return cls._make(join(fields) for fields in zip(*parts, strict=True))


# torch.export.save rejects a named tuple without a registered name.
_register_namedtuple(Prediction, serialized_type_name="subcat_torch.Prediction")
