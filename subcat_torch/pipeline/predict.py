"""Predictions for a stream of new images. Nothing is cached, so memory stays constant."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.data.image import ImageSource
from subcat_torch.data.pixels import DecodedImage
from subcat_torch.data.render import Views, render_views
from subcat_torch.data.value_range import PixelStatistics, ValueRange, choose_range
from subcat_torch.heads.prediction import Prediction
from subcat_torch.model.attribute_feature import are_thread_safe
from subcat_torch.model.texture_model import TextureModel
from subcat_torch.ops.image_batch import ImageBatch
from subcat_torch.pipeline.extract import map_images
from subcat_torch.pipeline.vector_store import get_max_task_size

type Vectors = dict[str, Tensor]  # one image's vector (D,) for each feature

MAX_BLOCK_SIZE = 512
# Classifying a block has a fixed cost, so images are collected for this many times as long.
COLLECTION_TIME_FACTOR = 10


def predict_sources(
    model: TextureModel,
    sources: Sequence[ImageSource],
    title: str | None,
    low_latency: bool = False,
) -> Iterator[Prediction | ImageDecodeError]:
    """Yield each source's prediction as arrays, or the error that prevented it."""
    return classify_vectors(model, encode_sources(model, sources, title), low_latency)


def encode_sources(
    model: TextureModel,
    sources: Sequence[Any],
    title: str | None,
    load: Callable[[Any], Views] | None = None,
) -> Iterator[Vectors | ImageDecodeError]:
    """Yield each source's vectors, or the error that prevented them.

    Args:
        model: The model whose features to compute.
        sources: Instances of ImageSource, or whatever `load` takes.
        title: The title of the progress bar, or None for no bar.
        load: Returns a source's pixels or raises ImageDecodeError. The default is `load_views`.
    """
    load, errors = load or partial(load_views, model), {}

    def try_load(index: int) -> Views | None:
        try:
            return load(sources[index])
        except ImageDecodeError as error:
            errors[index] = error.with_source(error)  # a copy, without frames that hold the file
            return None

    def encode(_: list[int], images: ImageBatch) -> list[Vectors]:
        vectors = model.encode(images)
        if len(images) == 1:  # iterating over tensors is slow
            return [{name: matrix[0] for name, matrix in vectors.items()}]
        return [dict(zip(vectors, row, strict=True)) for row in zip(*vectors.values(), strict=True)]

    results = map_images(
        range(len(sources)),
        try_load,
        encode,
        model.device,
        title,
        are_thread_safe(model.extractors.values()),
        get_max_task_size(model.extractors.values()),
    )
    for index, vectors in enumerate(results):
        yield errors.pop(index) if vectors is None else vectors


def classify_vectors(
    model: TextureModel, items: Iterable[Vectors | ImageDecodeError], low_latency: bool = False
) -> Iterator[Prediction | ImageDecodeError]:
    """Yield each image's prediction as arrays. Errors pass through.

    With `low_latency`, blocks are classified as early as their fixed cost allows.
    """
    block, deadline = [], 0.0
    for item in items:
        block.append(item)
        now = time.perf_counter()
        if (low_latency and now >= deadline) or len(block) == MAX_BLOCK_SIZE:
            results = _classify_block(model, block)
            block, deadline = [], now + (1 + COLLECTION_TIME_FACTOR) * (time.perf_counter() - now)
            yield from results
    yield from _classify_block(model, block)


def stack_vectors(rows: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Convert N images' vectors to one matrix (N, D) per feature."""
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def load_views(
    model: TextureModel, source: ImageSource, expected_digest: str | None = None
) -> Views:
    """Decode `source` as the model's training images were, checking `expected_digest` if set."""
    return render_for_model(model, *decode_for_model(model, source, expected_digest))


def decode_for_model(
    model: TextureModel, source: ImageSource, expected_digest: str | None = None
) -> tuple[DecodedImage, ValueRange]:
    """Return the samples of `source` at full size, and the values that are black and white."""
    decoded = source.decode(model.settings.decoding_version, expected_digest)
    try:
        statistics = PixelStatistics.from_image(decoded)
        return decoded, choose_range(statistics, model.settings.range, model.ranges)
    except ImageDecodeError as error:
        raise error.with_source(source) from None


def render_for_model(model: TextureModel, decoded: DecodedImage, value_range: ValueRange) -> Views:
    """Return the pixels that the model's features read."""
    return render_views(decoded, value_range, model.settings.max_pixels, model.mosaic_side)


@torch.no_grad()
def _classify_block(
    model: TextureModel, block: list[Vectors | ImageDecodeError]
) -> list[Prediction | ImageDecodeError]:
    rows = [item for item in block if not isinstance(item, ImageDecodeError)]
    predictions: Iterator[Prediction] = iter(())
    if rows:
        predictions = map(model.classifier(stack_vectors(rows)).numpy().select, range(len(rows)))
    return [item if isinstance(item, ImageDecodeError) else next(predictions) for item in block]
