"""Float64 Gram matrices of additive kernels: the inner product and χ².

On a CPU, long vectors are multiplied in float32, which is up to four times as fast. Rounding error
then dominates ‖x‖² + ‖y‖² − 2x·y for near-duplicates, so their rows are recomputed in float64.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from subcat_torch.ops.onednn import linear
from subcat_torch.utils.threads import parallel_map

BLOCK_ROWS = 512
BLOCK_COLUMNS = 4096
CPU_CACHE_VALUES = 2**16  # float64 values that fit well within a CPU's cache
NORM_BUFFER_VALUES = 2**19
CPU_TASK_PRODUCTS = 2**17  # small tasks keep all threads busy until a block of columns is done
NEAR_DUPLICATE_DISTANCE = 1e-3  # squared, and relative to the squared norms
GPU_ROW_FACTOR = 4  # a GPU takes the rows of this many CPU tasks at once

CHI2_CPU_TERMS = 2**17  # few enough to stay in the cache over three passes
CHI2_GPU_TERMS = 2**26
CHI2_PORTABLE_TERMS = 2**22  # per query
CHI2_CPU_ROWS = 8
CHI2_CPU_COLUMNS = 1024
# The overhead of torch's loop over the last dimension dominates for vectors this short.
CHI2_MAX_TRANSPOSED_LENGTH, CHI2_MIN_TRANSPOSED_COLUMNS = 128, 384
EPSILON = 1e-30  # turns 0 / 0 into 0

Products = tuple[Tensor, Tensor]  # query·training (T, N) and query·query (T,)


def requires_portable_path(*tensors: Tensor) -> bool:
    """Return whether a compiler or autograd records the operations on `tensors`.

    Neither can follow worker threads, `out=` arguments or shapes that depend on values.
    """
    return torch.compiler.is_compiling() or any(tensor.requires_grad for tensor in tensors)


def compute_chi2_products(rows: Tensor, columns: Tensor) -> Tensor:
    """Return Σ 2xy / (|x| + |y|) for each x of `rows` (T, D) and y of `columns` (N, D), as (T, N).

    For negative entries this is Vedaldi and Zisserman's extension, sign(xy) · k(|x|, |y|).
    """
    if requires_portable_path(rows, columns):
        return _compute_chi2_portable(rows, columns)
    is_short = rows.shape[1] <= CHI2_MAX_TRANSPOSED_LENGTH
    if rows.is_cpu and is_short and len(columns) >= CHI2_MIN_TRANSPOSED_COLUMNS:
        blocks = columns.tensor_split(math.ceil(len(columns) / CHI2_CPU_COLUMNS))
        return torch.cat([_compute_chi2_transposed(rows, block) for block in blocks], 1)
    return _compute_chi2_blocked(rows, columns)


def _compute_chi2_portable(rows: Tensor, columns: Tensor) -> Tensor:
    width = max(1, CHI2_PORTABLE_TERMS // columns.shape[0])
    total = rows.new_zeros(rows.shape[0], columns.shape[0])
    for x, y in zip(rows[:, None].split(width, 2), columns.split(width, 1), strict=True):
        total = total + (2 * x * y / (x.abs() + y.abs() + EPSILON)).sum(2)
    return total


def _compute_chi2_blocked(rows: Tensor, columns: Tensor) -> Tensor:
    height = CHI2_CPU_ROWS if rows.is_cpu else len(rows)
    term_count = CHI2_CPU_TERMS if rows.is_cpu else CHI2_GPU_TERMS
    width = max(1, term_count // (min(height, len(rows)) * rows.shape[1]))
    doubled, magnitudes = (x[:, None].split(height) for x in (2 * rows, rows.abs() + EPSILON))
    column_blocks = []
    for y in columns.split(width):
        y_magnitudes, row_blocks = y.abs(), []
        for x, x_magnitudes in zip(doubled, magnitudes, strict=True):
            divisors = x_magnitudes + y_magnitudes
            row_blocks.append(torch.bmm(x, torch.div(y, divisors, out=divisors).mT))
        column_blocks.append(torch.cat(row_blocks)[:, 0])
    return torch.cat(column_blocks, 1)


def _compute_chi2_transposed(rows: Tensor, columns: Tensor) -> Tensor:
    """Loop over D, with N innermost. A term is 2x / (sign y + |x| / y), which takes two passes."""
    y = columns.T.contiguous()
    signs = torch.ones_like(y).copysign_(y)
    per_entry = signs.unbind(), (signs / (y.abs() + EPSILON)).unbind()
    products = rows.new_zeros(len(rows), len(columns))
    height = CHI2_CPU_TERMS // (2 * len(columns))
    for block, sums in zip(rows.split(height), products.split(height), strict=True):
        x, divisors = block.T[:, :, None], torch.empty_like(sums)
        for doubled, magnitude, sign, inverse in zip(2 * x, x.abs(), *per_entry, strict=True):
            sums.addcdiv_(doubled, torch.addcmul(sign, magnitude, inverse, out=divisors))
    return products


class AdditiveKernel(NamedTuple):
    """A kernel that is a sum over the entries of two vectors."""

    compute_products: Callable[[Tensor, Tensor], Tensor]  # (T, D) and (N, D) to (T, N)
    degree: int  # K(x, x) = Σ |x| ** degree
    min_float32_length: int  # the vector length from which a CPU multiplies in float32
    rows_per_task: int


DOT = AdditiveKernel(linear, 2, BLOCK_COLUMNS, 256)
CHI2 = AdditiveKernel(compute_chi2_products, 1, 1, 64)


def compute_training_gram(vectors: Tensor, kernel: AdditiveKernel = DOT) -> Tensor:
    """Return the exactly symmetric float64 Gram matrix (N, N) of `vectors` (N, D)."""
    gram = _multiply_blocks(vectors, vectors, kernel, lower_only=True)
    mirror_lower_triangle(gram)
    if multiplies_in_float32(vectors, kernel):
        norms = compute_squared_norms(vectors, kernel)
        rows = _find_near_duplicate_rows(gram.fill_diagonal_(-torch.inf), norms, norms)
        gram.diagonal().copy_(norms)
        exact = _multiply_blocks(vectors[rows], vectors, kernel, exact=True)
        exact[:, rows] = (exact[:, rows] + exact[:, rows].T) / 2
        gram[rows], gram[:, rows] = exact, exact.T
    return gram


def compute_cross_gram(
    queries: Tensor,
    train_vectors: Tensor,
    kernel: AdditiveKernel = DOT,
    exact: bool = False,
    train_norms: Tensor | None = None,
) -> Products:
    """Evaluate `kernel` between queries and training vectors.

    Args:
        queries: (T, D), of any floating dtype.
        train_vectors: (N, D), of any floating dtype.
        kernel: `DOT` or `CHI2`.
        exact: Multiply in float64 throughout. Compiled and differentiated calls always do.
        train_norms: `compute_squared_norms(train_vectors, kernel)`, to avoid recomputing them.

    Returns:
        The float64 values query·training (T, N) and query·query (T,).
    """
    norms = compute_squared_norms(queries, kernel)
    if requires_portable_path(queries, train_vectors):
        return kernel.compute_products(queries.double(), train_vectors.double()), norms
    cross = _multiply_blocks(queries, train_vectors, kernel, exact=exact)
    if not exact and multiplies_in_float32(train_vectors, kernel):
        if train_norms is None:
            train_norms = compute_squared_norms(train_vectors, kernel)
        rows = _find_near_duplicate_rows(cross, norms, train_norms)
        cross[rows] = _multiply_blocks(queries[rows], train_vectors, kernel, exact=True)
    return cross, norms


def compute_squared_norms(vectors: Tensor, kernel: AdditiveKernel = DOT) -> Tensor:
    """Return K(x, x) as float64 (N,), for each row x of `vectors` (N, D)."""
    if requires_portable_path(vectors) or vectors.numel() <= CPU_CACHE_VALUES:
        return vectors.double().norm(kernel.degree, dim=1) ** kernel.degree
    height = max(1, NORM_BUFFER_VALUES // vectors.shape[1]) if vectors.is_cpu else BLOCK_ROWS
    # Allocating for each block would take several times as long as the sums.
    buffer = vectors.new_empty(min(height, len(vectors)), vectors.shape[1], dtype=torch.float64)
    norms = buffer.new_empty(len(vectors))
    for block, out in zip(vectors.split(height), norms.split(height), strict=True):
        torch.linalg.vector_norm(buffer[: len(block)].copy_(block), kernel.degree, 1, out=out)
    return norms**kernel.degree


def mirror_lower_triangle(gram: Tensor) -> None:
    """Copy the lower triangle to the upper in place, in bands that need no large temporary."""
    for start in range(0, len(gram), BLOCK_ROWS):
        band = slice(start, start + BLOCK_ROWS)
        gram[band, band] = gram[band, band].tril() + gram[band, band].tril(-1).T
        gram[:start, band] = gram[band, :start].T


def pack_lower_triangle(gram: Tensor) -> Tensor:
    """Return the rows of the lower triangle of `gram` (N, N), as N(N + 1)/2 values."""
    return torch.cat([gram[index, : index + 1] for index in range(len(gram))])


def unpack_lower_triangle(values: Tensor) -> Tensor:
    """Return the symmetric matrix whose `pack_lower_triangle` is `values`."""
    size = math.isqrt(2 * len(values))
    mask = values.new_ones(size, size, dtype=torch.bool).tril_()
    gram = values.new_empty(size, size).masked_scatter_(mask, values)
    mirror_lower_triangle(gram)
    return gram


def multiplies_in_float32(vectors: Tensor, kernel: AdditiveKernel) -> bool:
    """Return whether products with `vectors` are computed in float32 unless `exact` is set."""
    is_long = vectors.shape[1] >= kernel.min_float32_length
    return vectors.is_cpu and vectors.dtype != torch.float64 and is_long


def _multiply_blocks(
    queries: Tensor,
    train_vectors: Tensor,
    kernel: AdditiveKernel,
    lower_only: bool = False,
    exact: bool = False,
) -> Tensor:
    """With `lower_only`, most of the upper triangle is left uninitialized."""
    total = queries.new_empty(len(queries), len(train_vectors), dtype=torch.float64)
    if not len(total):
        return total
    height = kernel.rows_per_task * (1 if total.is_cpu else GPU_ROW_FACTOR)

    width = CPU_TASK_PRODUCTS // min(height, len(total)) if total.is_cpu else total.shape[1]
    tiles = []
    for top in range(0, len(total), height):
        stop = min(top + height, len(total)) if lower_only else total.shape[1]
        rows, starts = slice(top, top + height), range(0, stop, width)
        tiles += [(rows, slice(start, min(start + width, stop))) for start in starts]

    def accumulate_tile(left: Tensor, right: Tensor, is_first: bool, tile: tuple) -> None:
        rows, columns = tile
        with torch.autocast(total.device.type, enabled=False):
            products = kernel.compute_products(left[rows], right[columns])
        # Worker threads do not inherit the caller's inference mode.
        with torch.inference_mode() if total.is_inference() else nullcontext():
            block = total[rows, columns]
            (block.copy_ if is_first else block.add_)(products)

    # With one thread per tile, the core count cannot change the rounding.
    map_tasks = parallel_map if total.is_cpu else map
    use_float32 = multiplies_in_float32(train_vectors, kernel) and not exact
    dtype = torch.float32 if use_float32 else torch.float64
    query_blocks = _convert_column_blocks(queries, dtype)
    for index, right in enumerate(_convert_column_blocks(train_vectors, dtype)):
        left = right if queries is train_vectors else next(query_blocks)
        list(map_tasks(partial(accumulate_tile, left, right, index == 0), tiles))
    return total


def _convert_column_blocks(vectors: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """Yield blocks of columns in one buffer. Page faults would take longer than the conversion."""
    blocks = vectors.split(BLOCK_COLUMNS, 1)
    if vectors.dtype == dtype:
        yield from blocks
        return
    buffer = vectors.new_empty(blocks[0].numel(), dtype=dtype)
    for block in blocks:
        yield buffer[: block.numel()].view(block.shape).copy_(block)


def _find_near_duplicate_rows(products: Tensor, row_norms: Tensor, column_norms: Tensor) -> Tensor:
    block_rows = max(1, CPU_CACHE_VALUES // len(column_norms))
    factor = (1 - NEAR_DUPLICATE_DISTANCE) / 2
    thresholds = factor * column_norms
    margins = torch.cat([(block - thresholds).amax(1) for block in products.split(block_rows)])
    return (margins >= factor * row_norms).nonzero()[:, 0]
