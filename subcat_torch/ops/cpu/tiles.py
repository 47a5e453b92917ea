"""Numba routines on cache-sized tiles: a matrix product, and lists of large entries.

On tiles this small, BLAS spends much of its time packing, so the product is register-blocked here.
An entry of a list packs a row and a column into one uint32.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, global_constant
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from subcat_torch.ops.cpu.simd import (
    VECTOR_WIDTH,
    inner,
    load,
    mask_greater_equal,
    multiply_add,
    store,
)

REGISTER_ROWS = 6  # rows of the product that are accumulated at once
COLUMN_BITS = 22  # leaves 10 bits for the row
_HAS_COMPRESS = VECTOR_WIDTH == 64  # AVX-512
COMPRESS_WIDTH = 16 if _HAS_COMPRESS else 8  # a list needs this much spare capacity
# Row m starts with the positions of the set bits of m.
_SET_BITS = [sorted(range(8), key=lambda bit: not mask >> bit & 1) for mask in range(256)]


def pad_to_vector_width(values: Tensor, fill: float = 0) -> Tensor:
    """Pad the last axis to a multiple of `VECTOR_WIDTH`."""
    return F.pad(values, (0, -values.shape[-1] % VECTOR_WIDTH), value=fill).contiguous()


def pack_panels(matrix: Tensor) -> NDArray:
    """Reorder (depth, columns) to (panels, depth, VECTOR_WIDTH), aligned by torch's allocator."""
    padded = pad_to_vector_width(matrix)
    panels = padded.unflatten(1, (padded.shape[1] // VECTOR_WIDTH, VECTOR_WIDTH)).transpose(0, 1)
    return panels.clone(memory_format=torch.contiguous_format).numpy()


@inner
def allocate_aligned(rows: int, columns: int) -> NDArray:
    """Allocate float32 at the start of a cache line; a load that spans two lines costs double."""
    memory = np.empty(rows * columns + 16, np.float32)
    start = (-np.int64(memory.ctypes.data) // 4) % 16
    return memory[start : start + rows * columns].reshape(rows, columns)


@inner
def multiply_panels(left: NDArray, panels: NDArray, bias: NDArray, output: NDArray) -> None:
    """Set output = left · panels + bias. `output` is padded to a multiple of `REGISTER_ROWS`."""
    last, depth, width = len(left) - 1, panels.shape[1], output.shape[1]
    for r in range(0, len(left), REGISTER_ROWS):
        # Past the end, the last row is repeated.
        x0, x1, x2 = left[r], left[min(r + 1, last)], left[min(r + 2, last)]
        x3, x4, x5 = left[min(r + 3, last)], left[min(r + 4, last)], left[min(r + 5, last)]
        for panel in range(len(panels)):
            s0 = s1 = s2 = s3 = s4 = s5 = load(bias, panel * VECTOR_WIDTH, VECTOR_WIDTH)
            for k in range(depth):
                right = load(panels, (panel * depth + k) * VECTOR_WIDTH, VECTOR_WIDTH)
                s0, s1 = multiply_add(right, x0[k], s0), multiply_add(right, x1[k], s1)
                s2, s3 = multiply_add(right, x2[k], s2), multiply_add(right, x3[k], s3)
                s4, s5 = multiply_add(right, x4[k], s4), multiply_add(right, x5[k], s5)
            offset = r * width + panel * VECTOR_WIDTH
            store(output, offset, s0)
            store(output, offset + width, s1)
            store(output, offset + 2 * width, s2)
            store(output, offset + 3 * width, s3)
            store(output, offset + 4 * width, s4)
            store(output, offset + 5 * width, s5)


@inner
def append_above_threshold(
    values: NDArray, threshold: float, row: int, entries: NDArray, count: int
) -> int:
    """Append (row, i) to entries[:count] wherever values[i] ≥ threshold. Return the new count."""
    # Without a branch, which would be mispredicted several times per row.
    for first in range(0, len(values), COMPRESS_WIDTH):
        lanes = mask_greater_equal(load(values, first, COMPRESS_WIDTH), threshold)
        count += _store_compressed(entries, count, row << COLUMN_BITS | first, lanes)
    return count


@inner
def get_row(entry: np.uint32) -> np.uint32:
    """Unpack the row of an entry."""
    return np.uint32(entry >> COLUMN_BITS)


@inner
def get_column(entry: np.uint32) -> np.uint32:
    """Unpack the column of an entry."""
    return np.uint32(entry & (2**COLUMN_BITS - 1))


@intrinsic
def _store_compressed(_: Any, entries: Any, offset: Any, first: Any, lanes: Any) -> Any:
    """Store first + i for each set bit i of `lanes`, and return the number of set bits."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, position, start, bits = values
        int32 = ir.IntType(32)
        vector_type = ir.VectorType(int32, COMPRESS_WIDTH)
        broadcast = builder.insert_element(vector_type(None), builder.trunc(start, int32), int32(0))
        broadcast = builder.shuffle_vector(broadcast, broadcast, vector_type(None))
        positions = (_emit_compress if _HAS_COMPRESS else _emit_lookup)(builder, vector_type, bits)
        data = context.make_array(entries)(context, builder, array).data
        pointer = builder.bitcast(builder.gep(data, [position]), vector_type.as_pointer())
        builder.store(builder.add(broadcast, positions), pointer, align=4)
        return builder.ctpop(bits)

    return types.intp(entries, types.intp, types.intp, types.uint64), emit


def _emit_compress(builder: Any, vector_type: Any, bits: Any) -> Any:
    """In a register: the form that writes to memory is very slow on AMD's processors."""
    mask_type = ir.VectorType(ir.IntType(1), COMPRESS_WIDTH)
    mask = builder.bitcast(builder.trunc(bits, ir.IntType(COMPRESS_WIDTH)), mask_type)
    function_type = ir.FunctionType(vector_type, [vector_type, vector_type, mask_type])
    name, lanes = "llvm.x86.avx512.mask.compress.v16i32", vector_type(list(range(COMPRESS_WIDTH)))
    return builder.call(
        get_or_insert_function(builder.module, function_type, name), [lanes, lanes, mask]
    )


def _emit_lookup(builder: Any, vector_type: Any, bits: Any) -> Any:
    row_type = ir.VectorType(ir.IntType(8), COMPRESS_WIDTH)
    rows = ir.ArrayType(row_type, len(_SET_BITS))(list(map(row_type, _SET_BITS)))
    table = global_constant(builder, builder.module.get_unique_name("set_bits"), rows)
    return builder.zext(builder.load(builder.gep(table, [bits.type(0), bits])), vector_type)
