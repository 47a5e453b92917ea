"""Fixed-width float32 vectors for Numba, which does not keep arrays in registers.

They are LLVM's generic vectors, so they compile for any processor. `load` and `store` take a
C-contiguous array and a flat offset, and check no bounds. A vector can also carry the bits of
integers, from `pack_int16_pairs` or an int32 array through `multiply_add` to `convert_to_float`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core.cgutils import get_or_insert_function
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

from subcat_torch.utils.jit import compile_kernel

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
# Six vectors of this width and one more fit the register file: 32 × 16 floats with AVX-512,
# 16 × 8 with AVX2, 32 × 4 with NEON.
VECTOR_WIDTH = 64 if "+avx512f" in _FEATURES else 16
HAS_VNNI = "+avx512vnni" in _FEATURES
# Whether `multiply_add` takes integers.
HAS_PAIR_PRODUCTS = HAS_VNNI or ("+avx2" in _FEATURES and VECTOR_WIDTH == 16)

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FASTMATH_FLAGS = {"contract", "reassoc", "nsz", "arcp"}
_OPTIONS: dict[str, Any] = {
    "fastmath": _FASTMATH_FLAGS,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}

kernel = compile_kernel(**_OPTIONS)
# For functions that only kernels call. Omitting the Python wrapper halves the compile time.
inner = njit(no_cpython_wrapper=True, **_OPTIONS)


def inline_kernel(function: Any) -> Any:
    """Return a copy of a kernel for another kernel to call.

    A direct call would bind to whichever of two differently optimized copies a process loaded
    first, so its rounding would depend on that order.
    """
    return njit(inline="always", **_OPTIONS)(function.py_func)


class Vector(types.Type):
    """The Numba type of a vector of `width` float32 lanes."""

    def __init__(self, width: int):
        super().__init__(name=f"Vector{width}")
        self.width = width
        self.llvm = ir.VectorType(_FLOAT, width)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector):
        super().__init__(manager, vector, vector.llvm)


def _get_pointer(
    context: Any, builder: Any, value_type: Any, array: Any, offset: Any, vector: Vector
) -> Any:
    data = context.make_array(value_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), vector.llvm.as_pointer())


def _broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    first = builder.insert_element(vector.llvm(None), scalar, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, vector.width)(None))


def _call_llvm(
    builder: Any, name: str, vector: Vector, result: Any, *values: Any, **flags: Any
) -> Any:
    value_type = ir.FunctionType(result, [value.type for value in values])
    function = get_or_insert_function(builder.module, value_type, f"llvm.{name}.v{vector.width}f32")
    return builder.call(function, values, **flags)


def _is_supported_array(array: Any) -> bool:
    return array.dtype in (types.float32, types.int32) and array.layout == "C"


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, width: Any) -> Any:
    """Load a vector at flat `offset`. `width` is a constant, or a vector of that width."""
    vector = width if isinstance(width, Vector) else Vector(width.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _get_pointer(context, builder, array, values[0], values[1], vector)
        return builder.load(pointer, align=4, typ=vector.llvm)

    return (vector(array, types.intp, width), emit) if _is_supported_array(array) else None


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` at flat `offset`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _get_pointer(context, builder, array, values[0], values[1], vector)
        builder.store(values[2], pointer, align=4)

    return (types.void(array, types.intp, vector), emit) if _is_supported_array(array) else None


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, width: Any) -> Any:
    """Broadcast the scalar `value` to a vector of constant `width`."""
    vector = Vector(width.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _broadcast(context, builder, values[0], value, vector)

    return vector(value, width), emit


def _define_binary(build: Callable[..., Any], result: Any = None) -> Any:
    """Return an intrinsic on two vectors, or on a vector and a scalar."""

    @intrinsic
    def operation(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            a = _broadcast(context, builder, values[0], left, vector)
            return build(builder, a, _broadcast(context, builder, values[1], right, vector))

        return (result or vector)(left, right), emit

    return operation


def _define_unary(build: Callable[..., Any], result: Any = None) -> Any:
    @intrinsic
    def operation(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return build(builder, values[0], vector)

        return (result or vector)(vector), emit

    return operation


def _overload_operator(symbol: Callable[..., Any], instruction: str) -> None:
    operation = _define_binary(lambda b, x, y: getattr(b, instruction)(x, y, flags=["contract"]))

    @overload(symbol)
    def _(left: Any, right: Any) -> Any:
        def apply(left: Any, right: Any) -> Any:
            return operation(left, right)

        return apply if isinstance(left, Vector) or isinstance(right, Vector) else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")


@intrinsic
def multiply_add(_: Any, vector: Any, factor: Any, sums: Any) -> Any:
    """Return sums + vector · factor; with an int32 `factor`, dot products of int16 pairs."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if factor == types.int32:
            bits = builder.bitcast(values[1], _FLOAT)
            factors = _broadcast(context, builder, bits, types.float32, vector)
            return _emit_add_pair_products(builder, values[2], values[0], factors)
        factors = _broadcast(context, builder, values[1], factor, vector)
        product = builder.fmul(values[0], factors, flags=["contract"])
        return builder.fadd(values[2], product, flags=["contract"])

    return vector(vector, factor, sums), emit


def _emit_add_pair_products(builder: Any, *vectors: Any) -> Any:
    """Emit vpdpwssd, or vpmaddwd and an addition, per register: LLVM has no generic form."""
    lane_count = 16 if HAS_VNNI else 8
    register = ir.VectorType(_INT, lane_count)

    def call(name: str, *values: Any) -> Any:
        value_type = ir.FunctionType(register, [value.type for value in values])
        return builder.call(get_or_insert_function(builder.module, value_type, name), values)

    def add_products(sums: Any, *factors: Any) -> Any:
        if HAS_VNNI:
            return call("llvm.x86.avx512.vpdpwssd.512", sums, *factors)
        halves = (builder.bitcast(x, ir.VectorType(ir.IntType(16), 16)) for x in factors)
        return builder.add(sums, call("llvm.x86.avx2.pmadd.wd", *halves))

    def select_lanes(x: Any, y: Any, first: int, count: int) -> Any:
        indices = ir.VectorType(_INT, count)(list(range(first, first + count)))
        return builder.shuffle_vector(x, y, indices)

    parts = [
        add_products(
            *(builder.bitcast(select_lanes(v, v, offset, lane_count), register) for v in vectors)
        )
        for offset in range(0, vectors[0].type.count, lane_count)
    ]
    while len(parts) > 1:
        halves = zip(parts[::2], parts[1::2], strict=True)
        parts = [select_lanes(x, y, 0, 2 * x.type.count) for x, y in halves]
    return builder.bitcast(parts[0], vectors[0].type)


def _emit_pack_int16_pairs(builder: Any, low: Any, high: Any) -> Any:
    vector, integers = Vector(low.type.count), ir.VectorType(_INT, low.type.count)
    low, high = (
        builder.fptosi(_call_llvm(builder, "rint", vector, vector.llvm, x), integers)
        for x in (low, high)
    )
    low = builder.and_(low, integers([0xFFFF] * vector.width))
    high = builder.shl(high, integers([16] * vector.width))
    return builder.bitcast(builder.or_(low, high), vector.llvm)


def _emit_mask_greater_equal(builder: Any, x: Any, y: Any) -> Any:
    mask = builder.bitcast(builder.fcmp_ordered(">=", x, y), ir.IntType(x.type.count))
    return builder.zext(mask, ir.IntType(64))


def _emit_power_of_two(builder: Any, x: Any, vector: Vector) -> Any:
    integers = ir.VectorType(_INT, vector.width)
    exponent = builder.add(builder.fptosi(x, integers), integers([127] * vector.width))
    return builder.bitcast(builder.shl(exponent, integers([23] * vector.width)), vector.llvm)


maximum = _define_binary(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))
minimum = _define_binary(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y))
mask_greater_equal = _define_binary(_emit_mask_greater_equal, types.uint64)  # bit i: x[i] ≥ y[i]
pack_int16_pairs = _define_binary(_emit_pack_int16_pairs)  # x in the low half, y in the high
convert_to_float = _define_unary(
    lambda b, x, v: b.sitofp(b.bitcast(x, ir.VectorType(_INT, v.width)), v.llvm)
)
absolute = _define_unary(lambda b, x, v: _call_llvm(b, "fabs", v, v.llvm, x))
sqrt = _define_unary(lambda b, x, v: _call_llvm(b, "sqrt", v, v.llvm, x))
round_to_nearest = _define_unary(lambda b, x, v: _call_llvm(b, "rint", v, v.llvm, x))
compute_power_of_two = _define_unary(_emit_power_of_two)  # for integers from −126 to 127
reduce_max = _define_unary(
    lambda b, x, v: _call_llvm(b, "vector.reduce.fmax", v, _FLOAT, x, fastmath=["nnan"]),
    types.float32,
)
reduce_sum = _define_unary(
    lambda b, x, v: _call_llvm(
        b, "vector.reduce.fadd", v, _FLOAT, _FLOAT(0), x, fastmath=["reassoc"]
    ),
    types.float32,
)
