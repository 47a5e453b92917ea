"""Rank vectors by cosine similarity to a query, and score such rankings against labels."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from types import ModuleType

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.errors import InputError
from subcat_torch.evaluation.metrics import compute_average_precision

MAX_BLOCK_ELEMENTS = 2**22


def find_nearest_neighbors(
    query: NDArray, vectors: Sequence[NDArray], count: int
) -> tuple[NDArray, NDArray]:
    """Find the `vectors` with the highest cosine similarity to `query`.

    Args:
        query: A vector of shape (D,).
        vectors: N vectors of shape (D,), which are read one block at a time.
        count: Maximum number of results.

    Returns:
        Indices into `vectors` and their similarities, the most similar first.
    """
    (unit_query,), offset, candidates = _iterate_unit_blocks([query]), 0, []
    for block in _iterate_unit_blocks(vectors):
        similarities, rows = _select_top_rows(unit_query, block, min(count, len(block)))
        candidates.append((offset + rows[0], similarities[0]))
        offset += len(block)
    indices, similarities = map(np.concatenate, zip(*candidates, strict=True))
    order = np.lexsort((indices, -similarities))[:count]
    return indices[order], similarities[order].clip(-1, 1)


def compute_retrieval_precisions(vectors: Sequence[NDArray], labels: Sequence[str]) -> NDArray:
    """Compute each vector's average precision as a query among the other vectors.

    Args:
        vectors: N vectors of shape (D,).
        labels: Class of each vector. A result is relevant if it has the query's class.

    Returns:
        A fraction for each vector whose class has at least two vectors.

    Raises:
        InputError: If every class has a single vector.
    """
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    query_indices = np.flatnonzero(class_sizes[class_indices] > 1)
    if not len(query_indices):
        raise InputError(
            "Retrieval needs a class with at least two readable images, but no class has more"
            " than one."
        )
    step, precisions = _compute_block_row_count(max(len(vectors), len(vectors[0]))), []
    for indices in np.split(query_indices, range(step, len(query_indices), step)):
        (queries,) = _iterate_unit_blocks([vectors[index] for index in indices.tolist()])
        similarities = torch.cat([queries @ block.T for block in _iterate_unit_blocks(vectors)], 1)
        for index, row in zip(indices, similarities.numpy(), strict=True):
            is_relevant = np.delete(class_indices, index) == class_indices[index]
            precisions.append(compute_average_precision(is_relevant, np.delete(row, index)))
    return np.array(precisions)


def _load_faiss() -> ModuleType | None:
    try:
        return import_module("faiss")
    except (ImportError, OSError, RuntimeError):  # the last two from faiss-gpu without CUDA
        return None


def _select_top_rows(query: Tensor, block: Tensor, count: int) -> tuple[NDArray, NDArray]:
    if (faiss := _load_faiss()) is None:
        top = (query @ block.T).topk(count)
        return top.values.numpy(), top.indices.numpy()
    # Building an index would take longer than the single query.
    return faiss.knn(query.numpy(), block.numpy(), count, faiss.METRIC_INNER_PRODUCT)


def _iterate_unit_blocks(vectors: Sequence[NDArray]) -> Iterator[Tensor]:
    step = _compute_block_row_count(len(vectors[0]))
    for start in range(0, len(vectors), step):
        yield F.normalize(torch.from_numpy(np.array(vectors[start : start + step])).float())


def _compute_block_row_count(column_count: int) -> int:
    return max(1, MAX_BLOCK_ELEMENTS // column_count)
