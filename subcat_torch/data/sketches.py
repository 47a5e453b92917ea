"""The cached summary of an image: its metadata, its fingerprint and its thumbnail.

Each part has a separate cache namespace, keyed by digest, so that it is read without the others.
Users know these namespaces as the cache part `sketches`.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from subcat_torch.cache.keys import compute_cache_key
from subcat_torch.cache.shards import Entry, decode_json, encode_json
from subcat_torch.cache.store import CacheNamespace
from subcat_torch.config.dataset import DECODING_VERSION
from subcat_torch.data.duplicates.fingerprints import (
    FINGERPRINT_SIDE,
    FINGERPRINT_VERSION,
    Fingerprint,
    compute_fingerprint,
)
from subcat_torch.data.duplicates.perceptual_hash import compute_hash
from subcat_torch.data.image import ImageRecord
from subcat_torch.data.pixels import DecodedImage, crop_center, recover_8_bit, shrink_image
from subcat_torch.data.render import convert_to_uint8, render_image
from subcat_torch.data.value_range import PixelStatistics, infer_single_image_range
from subcat_torch.utils.files import get_cache_root
from subcat_torch.utils.threads import parallel_map

SummaryPart = Literal["metadata", "fingerprint", "thumbnail"]
Summary = dict[SummaryPart, Entry]

THUMBNAIL_SIDE = 128
MAX_FINGERPRINT_ASPECT_RATIO = 8
# ITU-R BT.601. The perceptual hashes in model files depend on these weights.
FINGERPRINT_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
READ_BATCH_SIZE = 256


class ImageMetadata(NamedTuple):
    """The part of a summary that stays in memory."""

    statistics: PixelStatistics
    perceptual_hash: NDArray[np.uint8]  # (128,)
    pixel_count: int  # before downscaling

    @classmethod
    def from_entry(cls, entry: Entry) -> Self:
        """Parse the metadata part of `compute_summary`."""
        statistics, pixel_count = decode_json(entry["fields"])
        return cls(PixelStatistics(*statistics), entry["hash"].copy(), pixel_count)


def create_summary_namespace(name: str) -> CacheNamespace:
    """Return a new instance of the cache namespace of a summary part."""
    key = compute_cache_key(
        None, THUMBNAIL_SIDE, FINGERPRINT_SIDE, FINGERPRINT_VERSION, DECODING_VERSION
    )
    return CacheNamespace("sketches", name, key)


def compute_summary(decoded: DecodedImage) -> Summary:
    """Return the cache entries of an image that was decoded with the current decoding version."""
    statistics, small = PixelStatistics.from_image(decoded), _shrink_for_summary(decoded.values)
    values = small
    if small.dtype != np.uint8:  # a copy with more bits must be grouped exactly as its original is
        original = recover_8_bit(decoded.values, *infer_single_image_range(statistics))
        values = small if original is None else _shrink_for_summary(original)
    values = shrink_image(values, FINGERPRINT_SIDE / min(small.shape[:2])).astype(np.float32)
    gray = values @ FINGERPRINT_LUMA if values.shape[2] == 3 else values[..., 0]
    fingerprint = compute_fingerprint(-gray if decoded.inverted else gray)
    square = crop_center(small, 1)
    return {
        "metadata": {
            "fields": encode_json([statistics, decoded.values[..., 0].size]),
            "hash": compute_hash(fingerprint),
        },
        "fingerprint": fingerprint,
        "thumbnail": {
            "values": shrink_image(square, THUMBNAIL_SIDE / len(square)).copy(),
            "inverted": np.array(decoded.inverted),
            "profile": np.frombuffer(decoded.profile or b"", np.uint8),
        },
    }


def _shrink_for_summary(values: NDArray) -> NDArray:
    center = crop_center(values, MAX_FINGERPRINT_ASPECT_RATIO)
    small = shrink_image(center, max(FINGERPRINT_SIDE, THUMBNAIL_SIDE) / min(center.shape[:2]))
    return small if small.dtype == np.uint8 else small.astype(np.float32)


def read_thumbnails(records: Iterable[ImageRecord]) -> Iterator[NDArray[np.uint8]]:
    """Yield the central square of each image, upright, as sRGB (side, side, 3).

    The side is at most THUMBNAIL_SIDE. An image is decoded only if its summary is not in the cache.
    """
    for record, entry in _read_entries("thumbnail", records):
        profile = entry["profile"].tobytes() or None
        decoded = DecodedImage(entry["values"], inverted=bool(entry["inverted"]), profile=profile)
        yield convert_to_uint8(render_image(decoded, record.range, None))


def read_thumbnail(record: ImageRecord) -> NDArray[np.uint8]:
    """Return the result of `read_thumbnails` for one image."""
    return next(read_thumbnails([record]))


def read_fingerprints(records: Iterable[ImageRecord]) -> Iterator[Fingerprint]:
    """Yield the fingerprint of each image, decoding it only if its summary is not in the cache."""
    return (entry for _, entry in _read_entries("fingerprint", records))


def _read_entries(
    part: SummaryPart, records: Iterable[ImageRecord]
) -> Iterator[tuple[ImageRecord, Entry]]:
    def compute_entry(record: ImageRecord) -> Entry:
        cache = record.pixel_cache
        decoded = cache.get_full_image(record.digest, DECODING_VERSION) if cache else None
        return compute_summary(decoded or record.source.decode(DECODING_VERSION, record.digest))[
            part
        ]

    namespace = _get_reader_namespace(part, get_cache_root().absolute())
    for batch in batched(records, READ_BATCH_SIZE):
        entries = namespace.read(record.digest for record in batch)
        if missing := {record.digest: record for record in batch if record.digest not in entries}:
            results = parallel_map(compute_entry, list(missing.values()))
            new_entries = dict(zip(missing, results, strict=True))
            with suppress(OSError):  # the caller does not depend on the write
                create_summary_namespace(part).write(new_entries)
            entries |= new_entries
        yield from ((record, entries[record.digest]) for record in batch)


@lru_cache(2)
def _get_reader_namespace(part: SummaryPart, cache_root: Path) -> CacheNamespace:
    """An instance holds the shard indexes, which are too slow to load for every thumbnail."""
    return create_summary_namespace(part)
