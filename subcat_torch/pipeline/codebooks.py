"""Sample descriptors in one pass, and fit every feature's codebook for every training set."""

import math
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.cache.keys import compute_cache_key
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.data.image import ImageRecord
from subcat_torch.data.render import Views
from subcat_torch.errors import InputError
from subcat_torch.features.descriptors.base import LocalDescriptor
from subcat_torch.features.local import LocalModel
from subcat_torch.model.factory import POOLING_KINDS, State
from subcat_torch.ops.image_batch import ImageBatch
from subcat_torch.pipeline.extract import MAX_TASK_SIZE, map_images
from subcat_torch.pipeline.vector_store import VectorStore

MAX_PERMUTED_COUNT = 4096  # of an image's positions; permuting more takes longer than selecting
SELECTED_FRACTION = 1 / 16


class CodebookRequest(NamedTuple):
    """One codebook to fit."""

    feature_name: str
    image_keys: list[str]  # sorted, so that neither the names nor the order of files matter
    samples_per_image: int


class ImageSample(NamedTuple):
    """One image's descriptors, in an order that is seeded by its pixels.

    The pixels decide, not the file's bytes, so a lossless copy gives the same codebook. A smaller
    sample is a prefix of a larger one, so no codebook depends on the other training sets.
    """

    pixel_checksum: int
    descriptors: dict[str, Tensor]  # (n, F) by feature name


def fit_codebooks(
    features: Mapping[str, Any],
    local_models: Mapping[str, LocalModel],
    image_sets: Sequence[Sequence[ImageRecord]],
    seed: int,
    store: VectorStore,
) -> list[dict[str, State]]:
    """Fit the codebooks that the cache lacks. Concurrent jobs divide them among themselves.

    Args:
        features: The settings of the features that have a codebook, by name.
        local_models: Their descriptors.
        image_sets: The training images of each model, rotated copies included. A codebook that had
            not seen those would make them resemble every new image.
        seed: Seeds the sample and the fit.
        store: Supplies the runtime.

    Returns:
        For each of the `image_sets`, each feature's pooling state.
    """
    requests: dict[str, CodebookRequest] = {}
    keys: list[dict[str, str]] = [{} for _ in image_sets]
    for images, set_keys in zip(image_sets, keys, strict=True):
        image_keys = sorted({image.key for image in images})
        for name, feature in features.items():
            kind, run_id = POOLING_KINDS[feature.kind], feature.uses_custom_module and store.run_id
            settings = kind.get_codebook_settings(feature)
            key = set_keys[name] = compute_cache_key(
                store.runtime, settings, seed, image_keys, run_id
            )
            count = math.ceil(kind.get_sample_count(feature) / len(image_keys))
            requests[key] = CodebookRequest(name, image_keys, count)
    namespace = CacheNamespace("codebooks")
    entries = namespace.read(list(requests))
    missing = [key for key in requests if key not in entries]

    @cache
    def get_samples() -> dict[str, ImageSample]:
        records = {image.key: image for images in image_sets for image in images}
        pending = [requests[key] for key in missing]
        return _sample_descriptors(pending, records, local_models, seed, store.runtime.device)

    def fit_codebook(key: str) -> dict[str, NDArray]:
        name, image_keys, count = requests[key]
        samples = sorted((get_samples()[k] for k in image_keys), key=lambda s: s.pixel_checksum)
        parts = [sample.descriptors[name] for sample in samples]
        descriptors = torch.cat([part[:count] if part.shape[0] > count else part for part in parts])
        if torch.equal(*descriptors.aminmax(dim=0)):
            raise InputError("The training images are blank: there is no texture to learn from.")
        kind = POOLING_KINDS[features[name].kind]
        return convert_to_entry(kind.fit_codebook(features[name], descriptors, seed, store.runtime))

    entries |= namespace.get_or_compute(missing, fit_codebook, "Codebooks", "codebook")
    return [{name: convert_to_state(entries[key]) for name, key in k.items()} for k in keys]


def sample_positions(total: int, count: int, seed: Sequence[int]) -> NDArray[np.int64]:
    """Return the first `count` entries of a random permutation of range(`total`)."""
    random = np.random.default_rng(seed)
    if total <= MAX_PERMUTED_COUNT:
        return random.permutation(total)[:count].copy()
    # The length of the selection must not depend on `count`, or its order would.
    order = random.choice(total, int(SELECTED_FRACTION * total), replace=False)
    if count > len(order):
        order = np.r_[order, random.permutation(np.delete(np.arange(total), order))]
    return order[:count].copy()


def convert_to_entry(state: State) -> dict[str, NDArray]:
    """Convert a state dict to the arrays of a cache entry."""
    return {name: value.cpu().numpy() for name, value in state.items()}


def convert_to_state(entry: Mapping[str, NDArray]) -> dict[str, Tensor]:
    """Convert a cache entry to CPU tensors."""
    return {name: torch.from_numpy(value) for name, value in entry.items()}


def _sample_descriptors(
    requests: Sequence[CodebookRequest],
    records: Mapping[str, ImageRecord],
    local_models: Mapping[str, LocalModel],
    seed: int,
    device: torch.device,
) -> dict[str, ImageSample]:
    counts: dict[str, dict[str, int]] = defaultdict(dict)  # by image key, then feature name
    for name, image_keys, count in requests:
        for image_key in image_keys:
            counts[image_key][name] = max(counts[image_key].get(name, 0), count)
    checksums: dict[str, int] = {}
    indices: dict[tuple[str, str], NDArray] = {}

    def load(image_key: str) -> Views:
        pixels = records[image_key].read_views(None).image
        checksums[image_key] = zlib.crc32(pixels.data)
        for name, count in counts[image_key].items():
            total = local_models[name].count(*pixels.shape[:2])
            indices[image_key, name] = sample_positions(total, count, [seed, checksums[image_key]])
        return Views(pixels)

    def sample(image_keys: list[str], images: ImageBatch) -> list[ImageSample]:
        samples = [ImageSample(checksums[image_key], {}) for image_key in image_keys]
        for name, local_model in local_models.items():
            if rows := [row for row, key in enumerate(image_keys) if name in counts[key]]:
                selected = [indices.pop((image_keys[row], name)) for row in rows]
                descriptors = local_model.sample(images.select(rows), selected)
                for row, values in zip(rows, descriptors, strict=True):
                    samples[row].descriptors[name] = values
        return samples

    is_thread_safe = all(model.is_thread_safe for model in local_models.values())
    # A LocalDescriptor samples each image of a CPU batch alone.
    is_separate = all(isinstance(model, LocalDescriptor) for model in local_models.values())
    task_size = MAX_TASK_SIZE if is_separate else 1
    results: Any = map_images(
        list(counts), load, sample, device, "Sampling descriptors", is_thread_safe, task_size
    )
    return dict(zip(counts, results, strict=True))
