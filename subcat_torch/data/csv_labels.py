"""Read a CSV of path, label and optionally group, in the dialects that spreadsheets export."""

import csv
import io
import os
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from unicodedata import normalize

from subcat_torch.data.dataset import LabeledDataset, is_image, normalize_label
from subcat_torch.data.errors import LabelEncodingError
from subcat_torch.errors import InputError

DELIMITERS = ",;\t|"
COLUMNS = ("path", "label", "group")
MIN_MERGED_FRACTION = 0.75  # of the rows with a group; if shuffled, fewer precede an empty one

Row = tuple[int, list[str]]  # the line number and the cells


def read_csv_labels(file: Path, encoding: str | None = None) -> LabeledDataset:
    """Read a label file, detecting its delimiter and header.

    Args:
        file: The CSV. Relative paths in it are resolved against its directory.
        encoding: The file's encoding. The default is UTF-8.

    Raises:
        LabelEncodingError: The file is not text in `encoding`.
        InputError: The file is malformed, or appears to have merged cells.
    """
    text = _read_text(file, encoding)
    if "\0" in text:
        raise InputError(f"{file} contains NUL characters; save it as 'CSV UTF-8'.")
    tables = [_parse_rows(file, text, delimiter) for delimiter in DELIMITERS]
    header, rows = next(filter(None, map(_split_header, tables)), None) or _infer_header(
        file, tables
    )
    if repeated := [name for name in COLUMNS if header.count(name) > 1]:
        raise InputError(f"{file} has two columns called {repeated[0]}; keep one.")
    unused_columns = [name for name in header if name and name not in COLUMNS]
    dataset = LabeledDataset(file.parent, unused_columns=unused_columns)
    line_numbers = []
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise InputError(
                f"{file}, line {line}: there are more cells than columns ({len(header)}); quote"
                " any name that contains the delimiter."
            )
        if _lowercase_cells(cells) == header[: len(cells)]:  # concatenated files repeat the header
            continue
        path, label, group = map(dict(zip(header, cells, strict=False)).get, COLUMNS)
        if any("\n" in cell for cell in (path, label, group) if cell):
            raise InputError(f"{file}, line {line}: a name spans lines; look for a stray quote.")
        if not path or not label:
            raise InputError(f"{file}, line {line}: the {'label' if path else 'path'} is missing.")
        # Merging two groups is harmless, whereas splitting one leaks it into the test set.
        group_id = normalize_label(group) if group else None
        dataset.add_image(_resolve_path(file.parent, path), label, group_id)
        line_numbers.append(line)
    if not dataset.paths:
        raise InputError(f"{file} lists no images.")
    if (index := _find_merged_group_cell(dataset)) is not None:
        raise InputError(
            f"{file}, line {line_numbers[index]}: the group is empty below a group that is named"
            " once, as with merged cells. Fill in the group on every row; give an independent"
            " image a unique group."
        )
    return dataset


def _find_merged_group_cell(dataset: LabeledDataset) -> int | None:
    """Return the index of the first row whose empty group may be the rest of a merged cell.

    A spreadsheet exports a merged cell as its value in the first row, and nothing in the others.
    Names may repeat, and only some of the cells may be merged.
    """
    groups, labels = dataset.groups, dataset.labels
    named = [index for index, group in enumerate(groups) if group]
    empty = [index for index, group in enumerate(groups) if not group]
    if empty and 1 < len(named) == len({groups[index] for index in named}):
        return next((index for index in empty if index > named[0]), empty[0])
    # The rows that could start a merged cell.
    starts = [
        index - 1
        for index in empty
        if index > 0
        and groups[index - 1]
        and (index == 1 or groups[index - 2] != groups[index - 1])
    ]
    counts = Counter(zip(labels, groups, strict=True))
    unique_starts = [i for i in starts if counts[labels[i], groups[i]] == 1]
    unique_starts = [i for i in unique_starts if labels[i + 1] == labels[i]]
    if len(unique_starts) >= min(2, len(named)) > 0:
        return unique_starts[0] + 1
    if len(starts) < max(2, MIN_MERGED_FRACTION * len(named)) or not groups[0]:
        return None
    is_within_classes = all(labels[index] == labels[index - 1] for index in empty)
    is_regular = len({second - first for first, second in pairwise(named)}) == 1
    return starts[0] + 1 if is_within_classes or is_regular else None


def _read_text(file: Path, encoding: str | None) -> str:
    try:
        return file.read_bytes().decode(encoding or "utf-8").lstrip("\ufeff")
    except LookupError:
        raise InputError(f"There is no encoding called {encoding}.") from None
    except UnicodeError:
        raise LabelEncodingError(
            f"{file} is not {encoding or 'UTF-8'} text. Save it as 'CSV UTF-8', or specify its"
            " encoding."
        ) from None


def _parse_rows(file: Path, text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}.") from None
    return [(line, cells) for line, cells in rows if any(cells)]


def _lowercase_cells(cells: Iterable[str]) -> list[str]:
    return [cell.lower() for cell in cells]


def _split_header(rows: list[Row]) -> tuple[list[str], list[Row]] | None:
    """Return the column names and the rows below them. Rows above the header are a title."""
    for index, (_, cells) in enumerate(rows):
        if {"path", "label"} <= set(_lowercase_cells(cells)):
            return _lowercase_cells(cells), rows[index + 1 :]
    return None


def _infer_header(file: Path, tables: list[list[Row]]) -> tuple[list[str], list[Row]]:
    """Without a header, the delimiter is the one that leaves an image path in the first cell."""
    for rows in tables:
        if rows and len(first_row := rows[0][1]) > 1 and is_image(Path(first_row[0])):
            return list(COLUMNS[: max(2, len(first_row))]), rows
    actual = f"starts with {', '.join(tables[0][0][1])[:80]!r}" if tables[0] else "is empty"
    raise InputError(f"{file} {actual}; expected columns named path, label and optionally group.")


def _resolve_path(directory: Path, text: str) -> Path:
    """The CSV may use backslashes, or another Unicode normal form than the file system."""
    posix = os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111 (Path's raises on ~name)
    spellings = text, posix, normalize("NFC", posix), normalize("NFD", posix)
    return directory / next((s for s in spellings if os.path.lexists(directory / s)), posix)
