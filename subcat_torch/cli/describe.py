"""`subcat describe`: print the most probable words of images, or the most frequent of classes."""

import logging
from argparse import Namespace
from collections import defaultdict

import numpy as np

from subcat_torch.attributes.words import count_top_words
from subcat_torch.cli.command import list_images, list_labeled_images, resolve_attribute_model
from subcat_torch.cli.output import TableWriter, format_image_error
from subcat_torch.cli.predict import PredictionTable, write_predictions
from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.data.image import ImageSource
from subcat_torch.errors import InputError
from subcat_torch.model.serialization import load_model
from subcat_torch.model.texture_model import TextureModel
from subcat_torch.pipeline.predict import predict_sources
from subcat_torch.utils.runtime import Runtime
from subcat_torch.utils.text import format_count

logger = logging.getLogger(__name__)

CLASS_COLUMNS = ("class", "word", "images", "share")


def run(arguments: Namespace) -> None:
    """Run `subcat describe`."""
    if arguments.by_class:
        _describe_classes(arguments)
    else:
        _describe_images(arguments)


def _load_attribute_model(arguments: Namespace) -> TextureModel:
    runtime = Runtime.from_device(arguments.device)
    path = resolve_attribute_model(arguments, runtime)
    return load_model(path, runtime, arguments.weights, arguments.range)


def _describe_images(arguments: Namespace) -> None:
    paths = [image for path in arguments.paths for image in list_images(path)]
    if not any(path.exists() for path in paths):  # a mistyped path must not start a download
        raise InputError(f"There is no directory or file {paths[0]}.")
    model = _load_attribute_model(arguments)
    table = PredictionTable("word", model.classes.tolist(), arguments)
    write_predictions(
        model, paths, table, lambda result: table.rank_classes(result.presence), "Describing"
    )
    table.check_errors(len(paths))


def _describe_classes(arguments: Namespace) -> None:
    examples = [
        pair for path in arguments.paths for pair in list_labeled_images(path, arguments.encoding)
    ]
    model = _load_attribute_model(arguments)
    results = predict_sources(model, [ImageSource(path) for path, _ in examples], "Describing")
    presence_by_class, error_count = defaultdict(list), 0
    for (_, label), result in zip(examples, results, strict=True):
        if isinstance(result, ImageDecodeError):
            logger.warning(f"Skipped: {format_image_error(result)}")
            error_count += 1
        else:
            presence_by_class[label].append(result.presence)
    table, words = TableWriter(CLASS_COLUMNS, arguments.format), model.classes.tolist()
    for label, presence in sorted(presence_by_class.items()):
        for word_index, image_count in count_top_words(np.array(presence), arguments.top).items():
            values = label, words[word_index], image_count, image_count / len(presence)
            table.write_row(dict(zip(CLASS_COLUMNS, values, strict=True)))
    if error_count:
        images = format_count(len(examples), "image")
        raise InputError(f"{error_count} of {images} failed; the counts exclude them.")
