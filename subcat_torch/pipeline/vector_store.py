"""The vectors of scanned images: on the device while they fit, and in the cache behind that."""

import math
import threading
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn

from subcat_torch.cache.keys import compute_cache_key
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.cache.writer import ShardWriter, compute_missing_entries
from subcat_torch.data.image import ImageRecord
from subcat_torch.errors import InputError
from subcat_torch.features.backbone import Backbone
from subcat_torch.features.extractor import FeatureExtractor, extract_vectors, quantize_vectors
from subcat_torch.model.attribute_feature import (
    AttributeExtractor,
    Extractor,
    are_thread_safe,
    list_image_extractors,
)
from subcat_torch.model.texture_model import get_mosaic_side
from subcat_torch.ops.device import AsyncHostCopy
from subcat_torch.ops.image_batch import ImageBatch
from subcat_torch.ops.memory import get_total_memory
from subcat_torch.pipeline.extract import (
    MAX_TASK_PIXELS,
    MAX_TASK_SIZE,
    group_by_pixels,
    map_images,
)
from subcat_torch.utils.runtime import Runtime
from subcat_torch.utils.tensors import compute_tensor_digest, unpack_digests
from subcat_torch.utils.threads import parallel_map

MEMORY_FRACTION = 1 / 8  # of the device's memory, for vectors between extraction and fitting
MAX_PENDING_DOWNLOADS = 4
ATTRIBUTE_BLOCK_ROWS = 256


class VectorStore:
    """Computes each image's vector once per extractor. Use it as a context manager.

    Extractors must not change while the store is in use. Every `images` holds prepared records.

    Args:
        runtime: The device of the extractors, and their kernel selection.
    """

    def __init__(self, runtime: Runtime):
        self.runtime = runtime
        # Nothing identifies the code of a caller's module, so its results are never reused.
        self.run_id = uuid.uuid4().hex
        self._keys: dict[Extractor, str] = {}
        self._state_digests: dict[nn.Module, str] = {}
        self._namespaces: dict[str, CacheNamespace] = {}  # by extractor key
        self._rows: dict[str, dict[str, Tensor]] = defaultdict(dict)  # then by image key
        self._cached: dict[str, set[str]] = defaultdict(set)  # image keys that need no encoding
        self._free_bytes = int(MEMORY_FRACTION * get_total_memory(runtime.device))
        self._lock = threading.Lock()
        self._downloads: deque[Future[None]] = deque()
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        self._writer = self._resources.enter_context(ShardWriter())
        self._pool = self._resources.enter_context(ThreadPoolExecutor(2))
        return self

    def __exit__(self, *error: Any) -> None:
        self._resources.__exit__(*error)
        if error[0] is None:
            self._wait_for_downloads()

    def get_key(self, extractor: Extractor) -> str:
        """Return a digest of everything but the image that affects the extractor's vectors."""
        if extractor not in self._keys:
            self._keys[extractor] = compute_cache_key(self.runtime, *self._identify(extractor))
        return self._keys[extractor]

    def find_missing(
        self, extractors: Iterable[Extractor], images: Sequence[ImageRecord]
    ) -> list[ImageRecord]:
        """Return the distinct images for which the cache lacks some extractor's vector."""
        records, missing = {image.key: image for image in images}, set[str]()
        for key in self._index_extractors(extractors):
            self._cached[key] = self._namespaces[key].find(list(records))
            missing |= records.keys() - self._cached[key]
        return [image for image_key, image in records.items() if image_key in missing]

    def fill(
        self,
        extractors: Iterable[Extractor],
        images: Sequence[ImageRecord],
        encode_missing: Callable[[list[ImageRecord]], None] | None = None,
    ) -> None:
        """Compute the vectors that the cache lacks. Concurrent jobs divide them among themselves.

        Args:
            extractors: Those that share a local model are computed in one pass.
            images: The images, possibly with repetitions.
            encode_missing: Replaces the loop. It must `encode` and `add` the images that it gets.
        """
        by_key = self._index_extractors(extractors)
        records = {image.key: image for image in images}

        def encode_images(batch: list[ImageRecord], pixels: ImageBatch) -> list[ImageRecord]:
            self.add(batch, self.encode(by_key.values(), batch, pixels))
            return batch

        def compute(
            image_keys: list[str], missing: Mapping[CacheNamespace, set[str]], writer: ShardWriter
        ) -> None:
            for key in by_key:
                self._cached[key] = set(image_keys) - missing.get(self._namespaces[key], set())
            portion = [records[image_key] for image_key in image_keys]
            default_writer, self._writer = self._writer, writer
            try:
                if encode_missing:
                    encode_missing(portion)
                else:
                    deque(self._map_records(by_key.values(), portion, encode_images), maxlen=0)
            finally:
                self._writer = default_writer
                self._wait_for_downloads()

        namespaces = [self._namespaces[key] for key in by_key]
        compute_missing_entries(namespaces, list(records), compute, "Features", "image")

    def encode(
        self, extractors: Iterable[Extractor], images: Sequence[ImageRecord], batch: ImageBatch
    ) -> dict[str, Tensor]:
        """Return the vectors (B, D) of `batch` by extractor key, omitting those that are cached."""
        image_keys = {image.key for image in images}
        by_key = self._index_extractors(extractors)
        needed = {key: e for key, e in by_key.items() if not image_keys <= self._cached[key]}

        @torch.no_grad()
        def encode_batches(batches: list[ImageBatch]) -> list[Tensor]:
            return list(map(quantize_vectors, extract_vectors(list(needed.values()), *batches)))

        if self.runtime.device.type != "cpu" or not are_thread_safe(needed.values()):
            return dict(zip(needed, encode_batches([batch]), strict=True))
        # Each image is its own batch, so that its rounding does not depend on its neighbors.
        singles = (batch.select([index]) for index in range(len(batch)))
        limits = get_max_task_size(needed.values()), MAX_TASK_PIXELS
        tasks = group_by_pixels(singles, lambda single: math.prod(*single.sizes), *limits)
        parts = list(parallel_map(encode_batches, tasks if len(batch) > 1 else list(tasks)))
        matrices = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        return dict(zip(needed, matrices, strict=True))

    def add(self, images: Sequence[ImageRecord], vectors: Mapping[str, Tensor]) -> None:
        """Store the result of `encode`. It reaches the cache without the caller waiting."""
        image_keys, writer = [image.key for image in images], self._writer
        for key, matrix in vectors.items():
            self._retain(key, image_keys, matrix)
        download = AsyncHostCopy(vectors.values(), self.runtime.device)

        def write_rows() -> None:
            for key, matrix in zip(vectors, download.wait(), strict=True):
                writer.write_rows(self._namespaces[key], image_keys, matrix.numpy())

        if self.runtime.device.type == "cpu":
            write_rows()
        else:
            self._downloads.append(self._pool.submit(write_rows))
            self._wait_for_downloads(MAX_PENDING_DOWNLOADS)

    def flush(self) -> None:
        """Wait until all vectors that were added are in the cache."""
        self._wait_for_downloads()
        self._writer.flush()

    def get(
        self, extractors: Mapping[str, Extractor], images: Sequence[ImageRecord]
    ) -> dict[str, Tensor]:
        """Return each extractor's unit vectors (N, D) on the device, computing absent ones."""
        for extractor in extractors.values():
            if isinstance(extractor, AttributeExtractor):
                check_unseen_by_attributes(set(unpack_digests(extractor.training_digests)), images)
        image_keys = {image.key for image in images}
        keys = self._index_extractors(extractors.values())
        if not all(self._rows[key].keys() >= image_keys for key in keys):
            self.flush()
            self.fill(extractors.values(), images)
        return {name: self._get_matrix(extractor, images) for name, extractor in extractors.items()}

    def iterate_blocks(
        self, extractors: Mapping[str, Extractor], images: Sequence[ImageRecord], block_size: int
    ) -> Iterator[dict[str, Tensor]]:
        """Yield the result of `get` for consecutive blocks of `images`."""
        for start in range(0, len(images), block_size):
            yield self.get(extractors, images[start : start + block_size])

    def _get_matrix(self, extractor: Extractor, images: Sequence[ImageRecord]) -> Tensor:
        if isinstance(extractor, AttributeExtractor):
            parts, scores = list_image_extractors([extractor]), []
            for start in range(0, len(images), ATTRIBUTE_BLOCK_ROWS):
                block = images[start : start + ATTRIBUTE_BLOCK_ROWS]
                scores.append(extractor.compute_scores([self._get_matrix(p, block) for p in parts]))
            return quantize_vectors(torch.cat(scores))
        key, image_keys = self.get_key(extractor), [image.key for image in images]
        retained = self._rows[key]
        if not (absent := [k for k in image_keys if k not in retained]):
            return torch.stack([retained[k] for k in image_keys])
        array, is_present = self._namespaces[key].read_rows(absent)
        matrix = torch.from_numpy(array).to(self.runtime.device)
        if is_present.all() and not self._retain(key, absent, matrix) and absent == image_keys:
            return matrix
        rows = {k: row for k, row, found in zip(absent, matrix, is_present, strict=True) if found}
        # Damaged, or evicted by another job since `fill`.
        invalid = {i.key: i for i in images if i.key not in rows and i.key not in retained}
        self._cached[key] -= invalid.keys()

        def encode_images(batch: list[ImageRecord], pixels: ImageBatch) -> list[Tensor]:
            self.add(batch, vectors := self.encode([extractor], batch, pixels))
            return list(vectors[key])

        recomputed = self._map_records([extractor], list(invalid.values()), encode_images)
        rows.update(zip(invalid, recomputed, strict=True))
        return torch.stack([rows[k] if k in rows else retained[k] for k in image_keys])

    def _map_records(
        self, extractors: Collection[Extractor], images: Sequence[ImageRecord], process: Callable
    ) -> Iterator[Any]:
        side = get_mosaic_side(extractors)
        return map_images(
            images,
            lambda image: image.read_views(side),
            process,
            self.runtime.device,
            None,
            are_thread_safe(extractors),
            get_max_task_size(extractors),
        )

    def _retain(self, key: str, image_keys: Sequence[str], matrix: Tensor) -> bool:
        with self._lock:
            if matrix.nbytes > self._free_bytes:
                return False
            self._free_bytes -= matrix.nbytes
            self._rows[key].update(zip(image_keys, matrix.unbind(), strict=True))
        return True

    def _wait_for_downloads(self, max_pending: int = 0) -> None:
        while len(self._downloads) > max_pending:
            self._downloads.popleft().result()

    def _index_extractors(self, extractors: Iterable[Extractor]) -> dict[str, FeatureExtractor]:
        """Return the distinct extractors that read pixels, by key, and create their namespaces."""
        by_key = {self.get_key(e): e for e in list_image_extractors(list(extractors))}
        for key in by_key.keys() - self._namespaces.keys():
            self._namespaces[key] = CacheNamespace("features", key)
        return by_key

    def _identify(self, extractor: Extractor) -> list:
        if isinstance(extractor, AttributeExtractor):
            state_digest = compute_tensor_digest(dict(extractor.named_buffers(recurse=False)))
            return [state_digest, *map(self.get_key, list_image_extractors([extractor]))]
        feature, local_model = extractor.settings, extractor.local_model
        assert feature is not None
        settings, run_id = feature.encoding_settings, feature.uses_custom_module and self.run_id
        if isinstance(local_model, Backbone):
            # The state digest identifies the weights, wherever their file is.
            is_mixed = local_model.is_mixed(self.runtime.device)
            settings["backbone"] |= {"weights": None, "precision": is_mixed}
            settings["preprocessing"] = local_model.preprocessing
        digests = list(map(self._get_state_digest, (local_model, extractor.pooling)))
        return [digests, settings, extractor.mosaic_side, run_id]

    def _get_state_digest(self, module: nn.Module) -> str:
        if module not in self._state_digests:  # extractors may share a backbone
            self._state_digests[module] = compute_tensor_digest(module.state_dict())
        return self._state_digests[module]


def get_max_task_size(extractors: Iterable[Extractor]) -> int:
    """Return `max_task_size` for `map_images`: 1 with a backbone, for which no image is small."""
    models = (extractor.local_model for extractor in list_image_extractors(list(extractors)))
    return 1 if any(isinstance(model, Backbone) for model in models) else MAX_TASK_SIZE


def check_unseen_by_attributes(training_digests: set[str], images: Iterable[ImageRecord]) -> None:
    """Refuse to train or test on images that the attribute SVMs were fitted on."""
    for image in images:
        if image.digest in training_digests:
            raise InputError(
                f"The attributes were learned from a dataset that also contains {image.name}. They"
                " cannot be a feature of its own images."
            )
