"""Top-k selection, and the search for the nearest of thousands of cluster centers."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.ops.onednn import repeated_linear
from subcat_torch.utils.threads import parallel_map

MAX_SORTED_ROW_LENGTH = 128  # a power of two
CPU_BLOCK_SCORES = 2**18  # fits the L2 cache
GPU_BLOCK_SCORES = 2**28
MIN_BLOCK_ROWS = 256  # amortizes reading the centers
ROWS_PER_THREAD = 8192
_MAGNITUDE_MASK = np.iinfo(np.int64).max


def select_top_k(scores: Tensor, k: int) -> Tensor:
    """Return the indices of the `k` largest scores per row, in descending order of score.

    On a CPU this uses NumPy's vectorized routines, which are several times as fast as `topk`.

    Args:
        scores: Shape (..., n). Modified in place.
        k: At most n. If a row has fewer scores above −inf, its remaining indices are arbitrary.

    Returns:
        An int64 tensor of shape (..., k).
    """
    is_numpy_dtype = scores.dtype in (torch.float32, torch.float64)
    if torch.compiler.is_compiling() or not scores.is_cpu or not is_numpy_dtype:
        return scores.topk(k).indices if k > 1 else scores.argmax(-1, keepdim=True)
    rows = scores.detach().flatten(0, -2).numpy()
    use_sort = rows.shape[1] <= MAX_SORTED_ROW_LENGTH and rows.dtype == np.float64 and k > 1
    indices = (_select_by_sorting if use_sort else _select_by_argmax)(rows, k)
    return torch.from_numpy(indices).view(*scores.shape[:-1], k)


def _select_by_argmax(rows: NDArray, k: int) -> NDArray[np.int64]:
    indices = np.empty((len(rows), k), np.int64)
    for rank in range(k):
        if rank:
            rows[np.arange(len(rows)), indices[:, rank - 1]] = -np.inf
        indices[:, rank] = rows.argmax(1)
    return indices


def _select_by_sorting(rows: NDArray, k: int) -> NDArray[np.int64]:
    """Sort integer keys that reverse the floats' order and hold the column in their low bits."""
    keys = rows.view(np.int64)
    keys ^= ~((keys >> 63) & _MAGNITUDE_MASK)
    keys &= -MAX_SORTED_ROW_LENGTH
    keys |= np.arange(rows.shape[1])
    keys.sort(1)
    return keys[:, :k] & (MAX_SORTED_ROW_LENGTH - 1)


class CenterSearch:
    """Exact Euclidean search among `centers` (K, D), which must not change afterwards.

    The nearest center c maximizes x · c − ‖c‖² / 2.
    """

    def __init__(self, centers: Tensor):
        self._centers = centers = centers.detach()
        self._bias = centers.square().sum(1) / -2
        if torch.compiler.is_compiling():
            return
        if centers.is_cpu:
            self._block_rows = max(MIN_BLOCK_ROWS, CPU_BLOCK_SCORES // len(centers))
        else:
            self._block_rows = max(1, GPU_BLOCK_SCORES // len(centers))
        self._compute_scores = repeated_linear(centers, self._bias, self._block_rows)

    def __call__(self, points: Tensor, k: int = 1) -> Tensor:
        """Return the indices (n, k) of the centers nearest to `points` (n, D), nearest first."""
        if torch.compiler.is_compiling():
            return select_top_k(F.linear(points.detach(), self._centers, self._bias), k)
        blocks = points.detach().split(self._block_rows)
        return torch.cat([select_top_k(self._compute_scores(block), k) for block in blocks])


def assign_to_centers(points: Tensor, centers: Tensor) -> Tensor:
    """Return the index (n,) of the nearest of `centers` (K, D) to `points` (n, D), on all cores."""
    search = CenterSearch(centers)
    if not points.is_cpu:
        return search(points)[:, 0]
    return torch.cat(list(parallel_map(search, points.split(ROWS_PER_THREAD))))[:, 0]
