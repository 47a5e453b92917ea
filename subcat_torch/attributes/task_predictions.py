"""A model's word probabilities for the images of an annotation task."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from subcat_torch.attributes.annotations import AnnotationTask
from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.data.image import ImageRecord, ImageSource
from subcat_torch.errors import InputError
from subcat_torch.model.texture_model import TextureModel
from subcat_torch.pipeline.predict import decode_for_model, predict_sources
from subcat_torch.pipeline.results import match_training_images
from subcat_torch.pipeline.vector_store import VectorStore
from subcat_torch.utils.runtime import Runtime
from subcat_torch.utils.text import format_list


class TaskPredictions(NamedTuple):
    """Probabilities are NaN for `missing_words`, unreadable images and training images."""

    annotated_presence: NDArray[np.float64]  # (annotated images, words)
    pending_presence: NDArray[np.float64]  # (pending images, words)
    missing_words: set[str]  # those that are not classes of the model
    training_image_count: int  # the annotated images that the model was fitted on
    errors: list[ImageDecodeError]


def predict_task(model: TextureModel, task: AnnotationTask, runtime: Runtime) -> TaskPredictions:
    """Predict the words of the task's images, except annotated ones that the model was fitted on.

    Those would bias the measured recall upward.

    Raises:
        InputError: If no word of the task is a class of the model.
    """
    columns = {unicodedata.normalize("NFC", str(name)): i for i, name in enumerate(model.classes)}
    missing_words = set(task.words) - set(columns)
    if len(missing_words) == len(task.words):
        raise InputError(
            f"The model has none of the words {format_list(task.words)};"
            f" its classes are {format_list(columns)}."
        )
    training_paths = _find_training_paths(model, list(filter(None, task.annotated_paths)), runtime)
    test_paths = [None if path in training_paths else path for path in task.annotated_paths]
    paths = [*test_paths, *task.pending_keys]
    sources = {row: ImageSource(path) for row, path in enumerate(paths) if path}

    word_indices = [index for index, word in enumerate(task.words) if word in columns]
    class_indices = [columns[task.words[index]] for index in word_indices]
    presence, errors = np.full((len(paths), len(task.words)), np.nan), []
    results = predict_sources(model, list(sources.values()), "Predicting")
    for row, result in zip(sources, results, strict=True):
        if isinstance(result, ImageDecodeError):
            errors.append(result)
        else:
            presence[row, word_indices] = result.presence[class_indices]
    annotated, pending = np.split(presence, [len(test_paths)])
    return TaskPredictions(annotated, pending, missing_words, len(training_paths), errors)


def _find_training_paths(model: TextureModel, paths: Sequence[Path], runtime: Runtime) -> set[Path]:
    """Return the files that have a training image's bytes, or its pixels in another format."""
    training_digests, settings = set(model.training_digests), model.settings
    training_paths, candidates = set(), {}
    for path in paths:
        source = ImageSource(path)
        with suppress(ImageDecodeError):  # reported when the image is predicted
            _, value_range = decode_for_model(model, source)
            if source.digest in training_digests:
                training_paths.add(path)
            else:
                candidates[path] = ImageRecord(
                    source,
                    source.digest,
                    value_range,
                    settings.max_pixels,
                    decoding_version=settings.decoding_version,
                )
    if candidates:
        with VectorStore(runtime) as store:
            is_match = match_training_images(model, list(candidates.values()), store)
        training_paths.update(compress(candidates, is_match))
    return training_paths
