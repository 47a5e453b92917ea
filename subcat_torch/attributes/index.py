"""The search index: one model's word probabilities and vectors of images, cached by content.

The model, which is slow to import, is loaded only if some content is not indexed yet.
"""

import hashlib
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from subcat_torch.cache.digests import DigestCache
from subcat_torch.cache.keys import compute_cache_key
from subcat_torch.cache.shards import decode_json, encode_json
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.cache.writer import ShardWriter, compute_missing_entries
from subcat_torch.data.errors import ImageDecodeError, ValueRangeError
from subcat_torch.data.image import ImageSource, compute_digest, read_bytes
from subcat_torch.data.render import Views
from subcat_torch.data.value_range import ValueRange
from subcat_torch.errors import InputError
from subcat_torch.features.precision import has_bfloat16
from subcat_torch.utils.progress import create_progress_bar
from subcat_torch.utils.runtime import Runtime

if TYPE_CHECKING:
    from subcat_torch.model.texture_model import TextureModel
    from subcat_torch.pipeline.predict import Vectors

MAX_BATCH_SIZE = 512  # images that are classified and stored together
FLUSH_SECONDS = 30  # the most work that a killed process loses


class IndexEntry(NamedTuple):
    """What the index holds for one image."""

    presence: NDArray[np.float64]  # (words,): the probability of each word
    vector: NDArray[np.float16] | None  # (D,): the weighted features, if they were requested


type IndexResult = IndexEntry | ImageDecodeError


class SearchIndex:
    """Looks up images by content, and indexes those that are new. Processes can share an index.

    Args:
        model_path: A model file, whose classes are the words.
        runtime: The device on which new images are indexed.
        backbone_weights: As for `load_model`.
        value_range: As for `load_model`.
    """

    def __init__(
        self,
        model_path: Path,
        runtime: Runtime,
        backbone_weights: Path | None = None,
        value_range: ValueRange | None = None,
    ):
        self._model_path, self._model_digest = model_path, _compute_model_digest(model_path)
        self._load_arguments = runtime, backbone_weights, value_range
        key = compute_cache_key(
            runtime, self._model_digest, value_range, has_bfloat16(runtime.device)
        )
        # Vectors have their own namespace, so that a search by words does not read them.
        self._presence_cache = CacheNamespace("search", key, "presence")
        self._vector_cache = CacheNamespace("search", key, "vectors")
        self._error_cache = CacheNamespace("search", key, "errors")
        self._metadata_cache = CacheNamespace("search", key, "metadata")
        self._flush_deadline = 0.0

    @property
    def words(self) -> list[str]:
        """The model's classes."""
        return self._model_metadata["words"]

    def get_entries(self, paths: Sequence[Path], with_vectors: bool) -> list[IndexResult]:
        """Return each file's entry, or the error that makes it unusable.

        Args:
            paths: Image files. Those that are unchanged since they were indexed are not read.
            with_vectors: Whether to fill `IndexEntry.vector`.
        """
        digests = _compute_digests(paths)
        path_by_digest = {d: p for d, p in zip(digests, paths, strict=True) if isinstance(d, str)}
        results = self._read_or_index(path_by_digest, with_vectors)
        path_results = (results[d] if isinstance(d, str) else d for d in digests)
        return [
            result.with_source(ImageSource(path))
            if isinstance(result, ImageDecodeError)
            else result
            for path, result in zip(paths, path_results, strict=True)
        ]

    def read_thumbnails(self, paths: Sequence[Path]) -> list[NDArray[np.uint8]]:
        """Return an RGB thumbnail of each image, rendered with the model's value ranges."""
        from subcat_torch.data.scan import scan_images
        from subcat_torch.data.sketches import read_thumbnails

        value_range, learned_ranges = self._model_metadata["range"], self._model_metadata["ranges"]
        scan = scan_images(paths, value_range)
        records = [scan.records[index] for index in range(len(paths))]
        records = scan.prepare_records(records, value_range, learned_ranges, None)
        return list(read_thumbnails(records))

    @cached_property
    def _model(self) -> "TextureModel":
        from subcat_torch.model.serialization import load_model

        model = load_model(self._model_path, *self._load_arguments)
        if _compute_model_digest(self._model_path) != self._model_digest:  # part of the cache key
            raise InputError(f"{self._model_path} changed while it was in use; run again.")
        return model

    @cached_property
    def _model_metadata(self) -> dict[str, Any]:
        def describe_model(_: str) -> dict[str, NDArray]:
            model = self._model
            words = list(map(str, model.classes))
            metadata = {"words": words, "range": model.settings.range, "ranges": model.ranges}
            return {"json": encode_json(metadata)}

        entries = self._metadata_cache.get_or_compute(["model"], describe_model)
        return decode_json(entries["model"]["json"])

    def _read_or_index(
        self, path_by_digest: Mapping[str, Path], with_vectors: bool
    ) -> dict[str, IndexResult]:
        results = self._read_results(list(path_by_digest), with_vectors)
        if len(results) == len(path_by_digest):
            return results

        def list_missing() -> list[str]:
            return [digest for digest in path_by_digest if digest not in results]

        def index_images(digests: list[str], _: object, writer: ShardWriter) -> None:
            paths = {digest: path_by_digest[digest] for digest in digests}
            results.update(self._index_images(paths, with_vectors, writer))

        self._flush_deadline = time.monotonic() + FLUSH_SECONDS
        namespaces = [self._presence_cache, *([self._vector_cache] if with_vectors else [])]
        digests = [d for d in path_by_digest if not isinstance(results.get(d), ImageDecodeError)]
        compute_missing_entries(namespaces, digests, index_images, "Indexing", "image")
        results.update(self._read_results(list_missing(), with_vectors))  # from concurrent jobs
        if missing_digests := list_missing():  # damaged, or evicted in the meantime
            with ShardWriter() as writer:
                index_images(missing_digests, None, writer)
        return results

    def _read_results(self, digests: list[str], with_vectors: bool) -> dict[str, IndexResult]:
        presence, is_present = self._presence_cache.read_rows(digests)
        if with_vectors:
            vectors, has_vector = self._vector_cache.read_rows(digests)
            is_present &= has_vector
        results: dict[str, IndexResult] = {
            digests[row]: IndexEntry(presence[row], vectors[row] if with_vectors else None)
            for row in np.flatnonzero(is_present).tolist()
        }
        for digest, entry in self._error_cache.read(d for d in digests if d not in results).items():
            reason, is_range_error = decode_json(entry["json"])
            results[digest] = (ValueRangeError if is_range_error else ImageDecodeError)(reason)
        return results

    def _index_images(
        self, path_by_digest: Mapping[str, Path], with_vectors: bool, writer: ShardWriter
    ) -> dict[str, IndexResult]:
        from subcat_torch.pipeline.predict import encode_sources, load_views

        model, digests = self._model, list(path_by_digest)
        verified_digests: set[str] = set()

        def load_verified(digest: str) -> Views:
            content = read_bytes(path_by_digest[digest])
            if compute_digest(content) != digest:
                raise ImageDecodeError("changed while it was being indexed")
            verified_digests.add(digest)
            return load_views(model, ImageSource(content))

        results: dict[str, IndexResult] = {}
        batch: dict[str, Vectors] = {}
        try:
            items = encode_sources(model, digests, None, load_verified)
            for digest, item in zip(digests, items, strict=True):
                if not isinstance(item, ImageDecodeError):
                    batch[digest] = item
                else:
                    results[digest] = item
                    if digest in verified_digests:  # other errors are not caused by the content
                        entry = encode_json([item.reason, isinstance(item, ValueRangeError)])
                        writer.write(self._error_cache, {digest: {"json": entry}})
                is_flush_needed = time.monotonic() > self._flush_deadline
                if len(batch) == MAX_BATCH_SIZE or is_flush_needed:
                    full_batch, batch = batch, {}
                    results.update(self._store_batch(full_batch, with_vectors, writer))
                if is_flush_needed:
                    writer.flush()
                    self._flush_deadline = time.monotonic() + FLUSH_SECONDS
        finally:  # also on Ctrl-C
            results.update(self._store_batch(batch, with_vectors, writer))
        return results

    def _store_batch(
        self, batch: Mapping[str, "Vectors"], with_vectors: bool, writer: ShardWriter
    ) -> dict[str, IndexEntry]:
        from subcat_torch.pipeline.predict import stack_vectors

        if not batch:
            return {}
        digests, features = list(batch), stack_vectors(list(batch.values()))
        with torch.no_grad():
            presence = self._model.classifier(features).numpy().presence
            vectors = self._model.join_vectors(features).half().cpu().numpy()
        writer.write_rows(self._vector_cache, digests, vectors)
        writer.write_rows(self._presence_cache, digests, presence)
        return {
            digest: IndexEntry(presence[row], vectors[row] if with_vectors else None)
            for row, digest in enumerate(digests)
        }


def _compute_digests(paths: Sequence[Path]) -> list[str | ImageDecodeError]:
    digests: list[str | ImageDecodeError] = []
    with (
        DigestCache(paths) as digest_cache,
        create_progress_bar("Checking images", len(paths), "image") as bar,
    ):
        for path in paths:
            try:
                if not (digest := digest_cache.get(path)):
                    digest = compute_digest(read_bytes(path))
                    digest_cache.record(path, digest)
                digests.append(digest)
            except ImageDecodeError as error:
                digests.append(error)
            bar.update()
    return digests


def _compute_model_digest(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"There is no model file {path}.")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
