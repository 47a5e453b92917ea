"""The shard file format.

A shard is a safetensors file with two uint8 tensors:

- `index`: JSON with each entry's key, layout and CRC-32. The CRC-32 of the JSON is in the metadata.
- `data`: the bytes of the entries, concatenated. Equal-length vectors therefore form a matrix.

The file is written and read directly. The safetensors library would copy the whole shard while
holding the GIL, and its memory map raises SIGBUS if a network file system removes the file.
"""

import json
import math
import sys
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Entry = dict[str, NDArray]
# The name, dtype and shape of each array of an entry, in storage order.
Layout = tuple[tuple[str, str, tuple[int, ...]], ...]

SHARD_BYTES = 64 * 2**20
ROW_ARRAY_NAME = "vector"
# Follows the 8-byte header length, in shards and in the single-entry files of release 0.4.0.
SIGNATURE = b'{"__metadata__":{"crc32":"'
HEADER_BYTES = 256
INDEX_BYTES_PER_ENTRY = 128  # an estimate
_JSON_ENCODER = json.JSONEncoder(separators=(",", ":"))


class DamagedShardError(Exception):
    """The header, index or size of a shard is invalid."""


class Block(NamedTuple):
    """Serialized entries that have the same layout."""

    keys: Sequence[str]
    layout: Layout
    data: NDArray[np.uint8]  # (len(keys), bytes per entry)

    @classmethod
    def from_entry(cls, key: str, entry: Mapping[str, NDArray]) -> Self:
        """Serialize a copy of `entry`."""
        # In descending alignment, every array is aligned without padding.
        arrays = sorted(entry.items(), key=lambda item: -item[1].dtype.alignment)
        layout = tuple((name, array.dtype.str, array.shape) for name, array in arrays)
        parts = [array.ravel().view(np.uint8) for _, array in arrays]
        return cls([key], layout, np.concatenate(parts or [np.empty(0, np.uint8)])[None])

    @classmethod
    def from_rows(cls, keys: Sequence[str], matrix: NDArray) -> Self:
        """Serialize a copy of each row of `matrix` as the entry `{ROW_ARRAY_NAME: row}`."""
        check_rows(keys, matrix)
        layout = ((ROW_ARRAY_NAME, matrix.dtype.str, matrix.shape[1:]),)
        return cls(list(keys), layout, np.array(matrix, order="C").view(np.uint8))

    def estimate_size(self) -> int:
        """Return the approximate number of bytes that this block adds to a shard."""
        return self.data.size + INDEX_BYTES_PER_ENTRY * len(self.keys) + HEADER_BYTES


def check_rows(keys: Sequence[str], matrix: NDArray) -> None:
    """Raise ValueError unless `matrix` has one row per key."""
    if matrix.ndim != 2 or len(matrix) != len(keys):
        raise ValueError(f"matrix must have shape ({len(keys)}, D), got {matrix.shape}.")


def unpack_entry(layout: Layout, data: NDArray[np.uint8]) -> Entry:
    """Return the arrays of one entry, as views of its bytes `data`."""
    entry, offset = {}, 0
    for name, dtype, shape in layout:
        entry[name] = np.ndarray(shape, dtype, data, offset)
        offset += entry[name].nbytes
    return entry


def compute_entry_size(layout: Layout) -> int:
    """Return the size in bytes of an entry with this layout."""
    return sum(np.dtype(dtype).itemsize * math.prod(shape) for _, dtype, shape in layout)


def encode_json(value: Any) -> NDArray[np.uint8]:
    """Return a JSON-serializable `value` as an array that an entry can hold."""
    return np.frombuffer(bytearray(_JSON_ENCODER.encode(value), "ascii"), np.uint8)


def decode_json(array: NDArray[np.uint8]) -> Any:
    """Invert `encode_json`."""
    return json.loads(array.tobytes())


def write_shard(path: Path, blocks: Sequence[Block]) -> None:
    """Write `blocks` to the file `path`. The caller makes the write atomic."""
    layout_ids: dict[Layout, int] = {}
    columns: dict[str, list] = {"keys": [], "layout_ids": [], "checksums": []}
    for keys, layout, data in blocks:
        columns["keys"] += keys
        columns["layout_ids"] += [layout_ids.setdefault(layout, len(layout_ids))] * len(keys)
        columns["checksums"] += map(zlib.crc32, data)
    index = encode_json(columns | {"layouts": list(layout_ids)}).tobytes()
    with path.open("wb") as file:
        file.write(_build_header(index, sum(block.data.size for block in blocks)) + index)
        for block in blocks:
            file.write(block.data.reshape(-1).data)


def _build_header(index: bytes, data_size: int) -> bytes:
    header: dict[str, object] = {"__metadata__": {"crc32": f"{zlib.crc32(index):08x}"}}
    for name, start, size in ("index", 0, len(index)), ("data", len(index), data_size):
        header[name] = {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]}
    json_size = HEADER_BYTES - 8
    return json_size.to_bytes(8, "little") + encode_json(header).tobytes().ljust(json_size)


def delete_shard(path: Path) -> bool:
    """Delete `path` only if it has the `SIGNATURE`, and return whether it is now absent."""
    try:
        with path.open("rb") as file:
            if file.read(8 + len(SIGNATURE))[8:] != SIGNATURE:
                return False
        path.unlink()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


@dataclass(eq=False)
class Shard:
    """The index of a shard file. A row is the position of an entry in it."""

    path: Path
    keys: list[str]
    layouts: list[Layout]
    layout_ids: NDArray[np.int64]  # (rows,)
    checksums: NDArray[np.uint32]  # (rows,)
    offsets: NDArray[np.int64]  # (rows + 1,), in bytes from the start of the file

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read and verify the index of `path`.

        Raises:
            DamagedShardError: If the header or the index is damaged, or the file is truncated.
            OSError: If the file cannot be read.
        """
        with path.open("rb") as file:
            file_size, header, index = path.stat().st_size, file.read(HEADER_BYTES), b""
            with suppress(ValueError, LookupError, TypeError):
                index = file.read(min(json.loads(header[8:])["index"]["shape"][0], file_size))
        data_offset = HEADER_BYTES + len(index)
        if header != _build_header(index, file_size - data_offset):
            raise DamagedShardError(f"{path} has an invalid header or index.")
        columns = json.loads(index)
        layouts = [
            tuple((name, dtype, tuple(shape)) for name, dtype, shape in layout)
            for layout in columns["layouts"]
        ]
        layout_ids = np.array(columns["layout_ids"], np.int64)
        sizes = np.array(list(map(compute_entry_size, layouts)), np.int64)[layout_ids]
        offsets = np.cumsum(np.append(data_offset, sizes))
        # Interned, because the namespaces of a job have the same keys.
        keys = list(map(sys.intern, columns["keys"]))
        checksums = np.array(columns["checksums"], np.uint32)
        return cls(path, keys, layouts, layout_ids, checksums, offsets)

    @property
    def size(self) -> int:
        """The file size in bytes."""
        return int(self.offsets[-1])

    def get_layout(self, row: int) -> Layout:
        """Return the layout of the entry in `row`."""
        return self.layouts[self.layout_ids[row]]

    def allocate_entry(self, row: int) -> NDArray[np.uint8]:
        """Return an uninitialized buffer of shape (1, bytes) for the entry in `row`."""
        return np.empty((1, self.offsets[row + 1] - self.offsets[row]), np.uint8)

    def read_into(self, runs: Sequence[tuple[int, NDArray[np.uint8]]]) -> NDArray[np.bool_]:
        """Read runs of consecutive entries of equal size, and verify their checksums.

        Args:
            runs: The first row of each run, and a contiguous buffer (entries, bytes per entry).

        Returns:
            Whether each entry is intact, in the order of `runs`.
        """
        is_intact = [np.empty(0, bool)]
        with self.path.open("rb") as file:
            for row, buffer in runs:
                file.seek(self.offsets[row])
                is_complete = file.readinto(buffer.reshape(-1).data) == buffer.size
                actual = np.fromiter(map(zlib.crc32, buffer), np.uint32, len(buffer))
                is_intact.append((actual == self.checksums[row : row + len(buffer)]) & is_complete)
        return np.concatenate(is_intact)
