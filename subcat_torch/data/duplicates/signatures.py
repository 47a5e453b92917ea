"""Compare all pairs of signatures in all eight orientations, by counting bits in a Numba kernel.

A flip negates the odd frequencies along one axis. Each of the four parity classes of a signature
fits one word, so four Hamming distances give the correlations under all four flips.
"""

from typing import Any

import numpy as np
from numba import njit
from numba.extending import intrinsic
from numpy.typing import NDArray

from subcat_torch.data.duplicates.fingerprints import SIGNATURE_SIDE
from subcat_torch.utils.jit import compile_kernel
from subcat_torch.utils.threads import parallel_map

BLOCK_ROWS = 256


def find_similar_signatures(
    signatures: NDArray[np.int8], min_correlation: float, count: int
) -> NDArray[np.int64]:
    """Find the most similar predecessors of each signature.

    Args:
        signatures: Signs (N, SIGNATURE_SIDE, SIGNATURE_SIDE).
        min_correlation: The least correlation in the best orientation.
        count: The maximum number of predecessors.

    Returns:
        Indices (N, count) by descending correlation and then ascending, padded with -1.
    """
    words, transposed_words = _pack_by_parity(signatures), _pack_by_parity(signatures.mT)
    indices = np.full((len(signatures), count), -1)
    best_scores = np.full_like(indices, np.ceil(min_correlation * SIGNATURE_SIDE**2) - 1)

    def search_block(start: int) -> None:
        stop = min(start + BLOCK_ROWS, len(signatures))
        scores, bit_count = np.empty(stop, np.int64), SIGNATURE_SIDE**2 // 4
        _search_rows(words, transposed_words, bit_count, start, scores, best_scores, indices)

    list(parallel_map(search_block, range(0, len(signatures), BLOCK_ROWS)))
    return indices


def _pack_by_parity(signatures: NDArray[np.int8]) -> NDArray[np.int64]:
    """Return the words (4, N) of the even, x-odd, y-odd and doubly odd frequencies."""
    bits = np.zeros((4, len(signatures), 8, 8), bool)
    classes = [signatures[:, y::2, x::2] > 0 for y in (0, 1) for x in (0, 1)]
    bits[..., : SIGNATURE_SIDE // 2, : SIGNATURE_SIDE // 2] = classes
    return np.packbits(bits).view(np.int64).reshape(4, -1)


@intrinsic
def _count_bits(context: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, arguments: builder.ctpop(*arguments)


@njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _correlate_best_flip(query: tuple[int, ...], key: tuple[int, ...], bit_count: int) -> int:
    even = bit_count - 2 * _count_bits(query[0] ^ key[0])
    x_odd = bit_count - 2 * _count_bits(query[1] ^ key[1])
    y_odd = bit_count - 2 * _count_bits(query[2] ^ key[2])
    odd = bit_count - 2 * _count_bits(query[3] ^ key[3])
    return even + max(abs(x_odd + y_odd) + odd, abs(x_odd - y_odd) - odd)


@compile_kernel(no_cfunc_wrapper=True)
def _search_rows(
    words: NDArray,
    transposed_words: NDArray,
    bit_count: int,
    start: int,
    scores: NDArray,
    best_scores: NDArray,
    indices: NDArray,
) -> None:
    """Fill the rows of `best_scores` and `indices` from `start` to `len(scores)`."""
    for i in range(start, len(scores)):
        query = words[0, i], words[1, i], words[2, i], words[3, i]
        transposed = (
            transposed_words[0, i],
            transposed_words[1, i],
            transposed_words[2, i],
            transposed_words[3, i],
        )
        for j in range(i):
            key = words[0, j], words[1, j], words[2, j], words[3, j]
            scores[j] = max(
                _correlate_best_flip(query, key, bit_count),
                _correlate_best_flip(transposed, key, bit_count),
            )
        row_scores, row_indices = best_scores[i], indices[i]
        threshold = row_scores[-1]
        for j in range(i):
            if scores[j] <= threshold:
                continue
            rank = len(row_scores) - 1
            while rank and row_scores[rank - 1] < scores[j]:
                row_scores[rank], row_indices[rank] = row_scores[rank - 1], row_indices[rank - 1]
                rank -= 1
            row_scores[rank], row_indices[rank] = scores[j], j
            threshold = row_scores[-1]
