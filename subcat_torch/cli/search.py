"""`subcat search`: rank a directory's images by words, or by similarity to an image."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from subcat_torch.attributes.index import IndexEntry, SearchIndex
from subcat_torch.attributes.words import parse_words, rank_by_words, select_top_indices
from subcat_torch.cli.command import list_images, list_labeled_images, resolve_attribute_model
from subcat_torch.cli.output import (
    TableWriter,
    check_output_path,
    format_image_error,
    list_ranked_columns,
)
from subcat_torch.data.errors import ImageDecodeError
from subcat_torch.errors import InputError
from subcat_torch.evaluation.retrieval import compute_retrieval_precisions, find_nearest_neighbors
from subcat_torch.report.pages import SearchHit, is_contact_sheet, write_contact_sheet
from subcat_torch.utils.runtime import Runtime
from subcat_torch.utils.text import format_count

logger = logging.getLogger(__name__)

SHEET_WORD_COUNT = 3  # under each thumbnail


class _Match(NamedTuple):
    path: Path
    entry: IndexEntry
    score: float | None  # None for the query image


def run(arguments: Namespace) -> None:
    """Run `subcat search`."""
    _check_arguments(arguments)
    if arguments.map:
        _print_retrieval_score(arguments)
        return
    paths, index = list_images(arguments.directory), _open_index(arguments)
    # The query is checked first, as indexing may take long.
    query = _read_query_image(index, arguments) if arguments.like else None
    word_indices = [] if query else parse_words(arguments.words, index.words)
    entries = _read_entries(index, paths, arguments)
    if query:
        vectors = [_get_vector(entry) for entry in entries.values()]
        order, scores = find_nearest_neighbors(_get_vector(query.entry), vectors, arguments.top)
    else:
        presence = np.array([entry.presence for entry in entries.values()])
        order, scores = rank_by_words(presence[:, word_indices])
        order = order[: arguments.top]
        scores = scores[order]
    paths = list(entries)
    matches = [
        _Match(paths[i], entries[paths[i]], score)
        for i, score in zip(order, scores.tolist(), strict=True)
    ]
    if arguments.html:  # before the rows, whose reader may close the pipe early
        sheet_matches = [query, *matches] if query else matches
        _write_sheet(index, sheet_matches, word_indices, len(entries), arguments)
    _print_matches(matches, word_indices, arguments.format)


def _check_arguments(arguments: Namespace) -> None:
    if not (arguments.map or arguments.directory.is_dir()):
        raise InputError(f"There is no directory {arguments.directory}.")
    if arguments.like and not arguments.like.is_file():
        raise InputError(f"--like: there is no file {arguments.like}.")
    if arguments.by and arguments.words is not None:
        raise InputError("--by requires --like or --map, got --words.")
    if arguments.html and arguments.map:
        raise InputError("--html requires --like or --words, got --map.")
    if arguments.html:
        check_output_path(arguments.html, "contact sheet", is_contact_sheet)


def _open_index(arguments: Namespace) -> SearchIndex:
    runtime = Runtime.from_device(arguments.device)
    model_path = resolve_attribute_model(arguments, runtime)
    return SearchIndex(model_path, runtime, arguments.weights, arguments.range)


def _needs_features(arguments: Namespace) -> bool:
    return arguments.words is None and arguments.by != "words"


def _get_vector(entry: IndexEntry) -> NDArray:
    # The square root gives less probable words some weight.
    return np.sqrt(entry.presence) if entry.vector is None else entry.vector


def _read_query_image(index: SearchIndex, arguments: Namespace) -> _Match:
    (entry,) = index.get_entries([arguments.like], _needs_features(arguments))
    if isinstance(entry, ImageDecodeError):
        raise entry
    return _Match(arguments.like, entry, None)


def _read_entries(
    index: SearchIndex, paths: Sequence[Path], arguments: Namespace
) -> dict[Path, IndexEntry]:
    """Return the entries of the readable images, and log the others."""
    entries, results = {}, index.get_entries(paths, _needs_features(arguments))
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, ImageDecodeError):
            logger.warning(f"Skipped: {format_image_error(result)}")
        else:
            entries[path] = result
    if not entries:
        raise InputError(f"No image in {arguments.directory} can be read.")
    return entries


def _print_retrieval_score(arguments: Namespace) -> None:
    labels = dict(list_labeled_images(arguments.directory, arguments.encoding))
    entries = _read_entries(_open_index(arguments), list(labels), arguments)
    vectors = [_get_vector(entry) for entry in entries.values()]
    precisions = compute_retrieval_precisions(vectors, [labels[path] for path in entries])
    print(
        f"Retrieval mAP {precisions.mean():.2%} by {arguments.by or 'features'}:"
        f" {len(precisions)} queries, each among {format_count(len(entries) - 1, 'other image')}."
    )


def _print_matches(
    matches: Sequence[_Match], word_indices: Sequence[int], output_format: str
) -> None:
    columns = ["path", "score", *list_ranked_columns("probability", len(word_indices))]
    table = TableWriter(columns, output_format)
    for path, entry, score in matches:
        values = str(path), score, *(float(entry.presence[index]) for index in word_indices)
        table.write_row(dict(zip(columns, values, strict=True)))


def _write_sheet(
    index: SearchIndex,
    matches: Sequence[_Match],
    word_indices: Sequence[int],
    image_count: int,
    arguments: Namespace,
) -> None:
    hits, thumbnails = [], index.read_thumbnails([match.path for match in matches])
    for (path, entry, score), thumbnail in zip(matches, thumbnails, strict=True):
        top_indices = select_top_indices(entry.presence, SHEET_WORD_COUNT)
        words = [(index.words[i], entry.presence[i], i in word_indices) for i in top_indices]
        hits.append(SearchHit(path, score, words, thumbnail))
    if arguments.like:
        title = f"Like {arguments.like.name}"
        score_description = f"the cosine of the two images' {arguments.by or 'features'}"
    else:
        title = ", ".join(index.words[i] for i in word_indices)
        score_description = "recalibrated on this directory"
    write_contact_sheet(
        arguments.html, title, hits, arguments.directory, image_count, score_description
    )
    logger.info(f"Contact sheet: {arguments.html}")
