"""Validate, identify and summarize a dataset's images in one pass.

Each image is read, hashed, decoded and summarized at most once, and its pixels are retained for
feature extraction while they fit a budget. A file that an earlier run has scanned is not read.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, chain
from typing import get_args

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from subcat_torch.cache.digests import DigestCache
from subcat_torch.cache.keys import compute_cache_key
from subcat_torch.cache.shards import Entry, decode_json, encode_json
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.cache.writer import MissingKeys, ShardWriter, compute_missing_entries
from subcat_torch.config.dataset import DECODING_VERSION
from subcat_torch.data.duplicates.fingerprints import (
    FINGERPRINT_SIDE,
    FINGERPRINT_VERSION,
    Fingerprint,
)
from subcat_torch.data.duplicates.search import find_duplicate_pairs
from subcat_torch.data.errors import ImageDecodeError, UnreadableImagesError
from subcat_torch.data.image import (
    ImageInput,
    ImageRecord,
    ImageSource,
    PixelCache,
    create_sources,
)
from subcat_torch.data.sketches import (
    ImageMetadata,
    Summary,
    SummaryPart,
    compute_summary,
    create_summary_namespace,
    read_fingerprints,
)
from subcat_torch.data.value_range import (
    ValueRange,
    choose_range,
    infer_single_image_range,
    learn_ranges,
)
from subcat_torch.utils.progress import create_progress_bar
from subcat_torch.utils.threads import parallel_map

logger = logging.getLogger(__name__)

PROGRESS_DESCRIPTION = "Reading images"
MAX_TASK_SIZE, MIN_TASKS_PER_THREAD = 8, 16


@dataclass(frozen=True)
class DatasetScan:
    """The result of `scan_images`.

    Attributes:
        records: The usable images, by their index in the input.
        metadata: The statistics, perceptual hash and size of each usable image, by digest.
        duplicate_pairs: The digests of near-duplicates.
        errors: One error for each image that was skipped.
        pixel_cache: The decoded pixels that the records have retained.
    """

    records: Mapping[int, ImageRecord]
    metadata: Mapping[str, ImageMetadata]
    duplicate_pairs: Sequence[tuple[str, str]] = ()
    errors: Sequence[ImageDecodeError] = ()
    pixel_cache: PixelCache = field(default_factory=lambda: PixelCache(0))

    def learn_ranges(self, records: Iterable[ImageRecord]) -> dict[str, ValueRange]:
        """Return the value range of each sample type among the training images `records`."""
        return learn_ranges(self.metadata[record.digest].statistics for record in records)

    def prepare_records(
        self,
        records: Iterable[ImageRecord],
        value_range: ValueRange | None,
        learned_ranges: Mapping[str, ValueRange],
        max_pixels: int | None,
        max_outlier_count: int = 0,
    ) -> list[ImageRecord]:
        """Return `records` with the value range and size limit with which a model reads them.

        Args:
            records: Images of this scan.
            value_range: The `range` setting, or None.
            learned_ranges: The result of `learn_ranges` on the training images.
            max_pixels: The `max_pixels` setting.
            max_outlier_count: The number of images that may fit none of these ranges. Each gets
                the range that it would have as the only training image.

        Raises:
            UnreadableImagesError: More than `max_outlier_count` images fit no range.
        """
        prepared_records, errors = [], []
        for record in records:
            statistics = self.metadata[record.digest].statistics
            try:
                image_range = choose_range(statistics, value_range, learned_ranges)
            except ImageDecodeError as error:
                errors.append(error.with_source(record))
                image_range = infer_single_image_range(statistics)
            if (record.range, record.max_pixels) != (image_range, max_pixels):
                record = replace(record, range=image_range, max_pixels=max_pixels)
            prepared_records.append(record)
        if len(errors) > max_outlier_count:
            raise UnreadableImagesError(errors)
        return prepared_records

    def group_duplicates(self, records: Sequence[ImageRecord]) -> NDArray[np.int64]:
        """Return group ids (N,) that are equal for the exact and near-duplicates in `records`."""
        indices: dict[str, int] = {}
        links = [(i, indices.setdefault(record.digest, i)) for i, record in enumerate(records)]
        links += [
            (indices[first], indices[second])
            for first, second in self.duplicate_pairs
            if first in indices and second in indices
        ]
        endpoints = tuple(np.array(links, np.int64).reshape(-1, 2).T)
        graph = coo_array((np.ones(len(links)), endpoints), shape=(len(records), len(records)))
        return connected_components(graph, directed=False)[1].astype(np.int64)

    def release_pixels(self) -> None:
        """Free the retained pixels. The records remain usable, and decode on every read."""
        self.pixel_cache.release()


def scan_images(
    images: Iterable[ImageInput],
    value_range: ValueRange | None = None,
    *,
    skip_unreadable: bool = False,
    pixel_budget: int = 0,
    max_pixels: int | None = None,
    detail_side: int | None = None,
    decoding_version: int = DECODING_VERSION,
    device: torch.device | str = "cpu",
) -> DatasetScan:
    """Scan images on all cores, and find their near-duplicates.

    Args:
        images: Paths, or any other input of `ImageSource`.
        value_range: The `range` setting. An image far outside it is unusable.
        skip_unreadable: Whether to log unusable images and omit them, instead of raising.
        pixel_budget: The maximum size in bytes of the decoded pixels that stay in memory. It
            affects only the number of times that an image is decoded.
        max_pixels: The `max_pixels` of the records.
        detail_side: The mosaic size that `ImageRecord.read_views` may be called with.
        decoding_version: The `decoding_version` of the records.
        device: Where the duplicate search matches keypoints. It does not affect the result.

    Raises:
        InputError: An element of `images` has an unsupported type, shape or dtype.
        UnreadableImagesError: Images are unusable. The message lists all of them.
    """
    sources = create_sources(images)
    sources_by_path = {source.path: source for source in sources}
    sources = [sources_by_path[source.path] if source.path else source for source in sources]
    pixel_cache = PixelCache(pixel_budget, max_pixels, detail_side)
    # Summaries use the current decoding version, whose pixels are of no use to an older model.
    scanner = _Scanner(pixel_cache if decoding_version == DECODING_VERSION else None)
    scanner.scan_sources(list(dict.fromkeys(sources)))
    records, metadata, errors = {}, {}, {}
    for index, source in enumerate(sources):
        result = scanner.get_result(source, value_range)
        if isinstance(result, ImageDecodeError):
            errors[source] = result.with_source(source)
            continue
        metadata[source.digest] = result
        records[index] = ImageRecord(
            source,
            source.digest,
            max_pixels=max_pixels,
            decoding_version=decoding_version,
            pixel_cache=pixel_cache,
        )
    if errors and not skip_unreadable:
        raise UnreadableImagesError(list(errors.values()))
    for error in errors.values():
        logger.warning("Skipped: %s", error)
    pairs = scanner.find_duplicates(records.values(), device)
    return DatasetScan(records, metadata, pairs, list(errors.values()), pixel_cache)


class _Scanner:
    """The state of one scan. `_scan_source` runs on worker threads."""

    def __init__(self, pixel_cache: PixelCache | None):
        self._pixel_cache = pixel_cache
        self._namespaces = {part: create_summary_namespace(part) for part in get_args(SummaryPart)}
        self._pair_namespace = CacheNamespace("copies")
        self._signatures: dict[ImageSource, str | None] = {}  # from before any file is read
        self._digests: dict[ImageSource, str] = {}
        self._read_errors: dict[ImageSource, ImageDecodeError] = {}
        self._results: dict[str, ImageMetadata | ImageDecodeError] = {}  # by digest
        self._fingerprints: dict[str, Fingerprint] = {}  # of the images decoded by this scan
        self._first_sources: dict[str, ImageSource] = {}  # the one that is decoded, by digest
        self._cached_digests: set[str] = set()

    def scan_sources(self, sources: Sequence[ImageSource]) -> None:
        """Give each source a result, from the cache if possible."""
        paths = {source: source.path for source in sources if source.path}
        with DigestCache(paths.values()) as digest_cache:
            self._signatures = {s: digest_cache.signatures[path] for s, path in paths.items()}
            digests = {source: digest_cache.get(path) for source, path in paths.items()}
            self._load_metadata({s: digest for s, digest in digests.items() if digest})
            if not (pending := self._list_pending(sources)):
                return
            self._cached_digests = set(self._namespaces["metadata"].list_keys())
            self._scan_with_other_jobs([s for s in pending if self._signatures.get(s)])
            if remaining := self._list_pending(pending):
                bar = create_progress_bar(PROGRESS_DESCRIPTION, len(remaining), "image")
                with bar, ShardWriter() as writer:
                    for _ in self._scan_on_threads(remaining, writer):
                        bar.update()
            for source in pending:
                if source.path and source in self._digests:
                    digest_cache.record(source.path, self._digests[source])

    def get_result(
        self, source: ImageSource, value_range: ValueRange | None
    ) -> ImageMetadata | ImageDecodeError:
        """Return the metadata of a scanned source, or the reason why it is unusable."""
        result = self._read_errors.get(source) or self._results[self._digests[source]]
        if value_range and isinstance(result, ImageMetadata):
            try:
                choose_range(result.statistics, value_range, {})
            except ImageDecodeError as error:
                return error
        return result

    def find_duplicates(
        self, records: Iterable[ImageRecord], device: torch.device | str
    ) -> list[tuple[str, str]]:
        """Return the digests of near-duplicates, which are cached for the set of images."""
        records_by_digest = {record.digest: record for record in records}
        digests = sorted(records_by_digest)
        if len(digests) < 2:
            return []

        def compute_pairs(_: str) -> Entry:
            missing = [d for d in records_by_digest if d not in self._fingerprints]
            cached = read_fingerprints(records_by_digest[digest] for digest in missing)
            fingerprints = self._fingerprints | dict(zip(missing, cached, strict=True))
            return {
                "pairs": find_duplicate_pairs([fingerprints[digest] for digest in digests], device)
            }

        key = compute_cache_key(None, FINGERPRINT_SIDE, FINGERPRINT_VERSION, digests)
        entries = self._pair_namespace.get_or_compute([key], compute_pairs, "Finding copies")
        return [(digests[i], digests[j]) for i, j in entries[key]["pairs"].tolist()]

    def _list_pending(self, sources: Iterable[ImageSource]) -> list[ImageSource]:
        return [
            source
            for source in sources
            if source not in self._read_errors and self._digests.get(source) not in self._results
        ]

    def _load_metadata(self, digests: Mapping[ImageSource, str]) -> None:
        self._digests |= digests
        for source, digest in digests.items():
            source.set_digest(digest, self._signatures[source])
        for digest, entry in self._namespaces["metadata"].read(digests.values()).items():
            self._results[digest] = ImageMetadata.from_entry(entry)

    def _scan_with_other_jobs(self, files: Iterable[ImageSource]) -> None:
        """Divide files among concurrent jobs by signature, as their digests are not known yet."""
        sources = {f"{s.path.absolute()} {self._signatures[s]}": s for s in files if s.path}
        namespace = create_summary_namespace("digest")

        def scan_files(keys: list[str], _: MissingKeys, writer: ShardWriter) -> None:
            digests = self._scan_on_threads([sources[key] for key in keys], writer)
            for key, digest in zip(keys, digests, strict=True):
                if digest:
                    writer.write(namespace, {key: {"digest": encode_json(digest)}})

        compute_missing_entries([namespace], sources, scan_files, PROGRESS_DESCRIPTION, "image")
        pending = set(self._list_pending(sources.values()))
        entries = namespace.read(key for key, source in sources.items() if source in pending)
        digests = {sources[key]: decode_json(entry["digest"]) for key, entry in entries.items()}
        self._load_metadata(digests)

    def _scan_on_threads(
        self, sources: Sequence[ImageSource], writer: ShardWriter
    ) -> Iterator[str | None]:
        """Yield the digests. A task has several sources, since each task wakes the main thread."""
        task_size = min(
            MAX_TASK_SIZE, 1 + len(sources) // (MIN_TASKS_PER_THREAD * torch.get_num_threads())
        )

        def run_task(task: Sequence[ImageSource]) -> list[str | None]:
            summaries: dict[str, Summary] = {}
            digests = [self._scan_source(source, summaries) for source in task]
            for part, namespace in self._namespaces.items():
                writer.write(namespace, {key: value[part] for key, value in summaries.items()})
            for digest, summary in summaries.items():
                self._results[digest] = ImageMetadata.from_entry(summary["metadata"])
                self._fingerprints[digest] = summary["fingerprint"]
            return digests

        return chain.from_iterable(parallel_map(run_task, list(batched(sources, task_size))))

    def _scan_source(self, source: ImageSource, summaries: dict[str, Summary]) -> str | None:
        """Read and hash one source, add the summary of new content, and return its digest."""
        try:
            content, digest = source.read_and_hash(self._signatures.get(source))
        except ImageDecodeError as error:
            self._read_errors[source] = error.with_source(source)
            return None
        self._digests[source] = digest
        if digest in self._results or self._first_sources.setdefault(digest, source) is not source:
            return digest
        entries = (
            self._namespaces["metadata"].read([digest]) if digest in self._cached_digests else {}
        )
        if entries:
            self._results[digest] = ImageMetadata.from_entry(entries[digest])
            return digest
        try:
            decoded = source.decode_content(content)
            summaries[digest] = compute_summary(decoded)
        except ImageDecodeError as error:
            self._results[digest] = error.with_source(source)
            return digest
        if self._pixel_cache:
            self._pixel_cache.add(digest, decoded)
        return digest
