"""SIMD vectors that Numba keeps in registers.

Numba's automatic vectorization checks every short loop for overlapping arrays, which takes longer
than the loop.
"""

import math
import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 32  # The head_dim of Deformable DETR and DINO.
# Sums may be reordered. NaN and infinity keep their meaning.
_FAST_MATH_FLAGS = ("reassoc", "contract")


class Vector(types.Type):
    def __init__(self, dtype):
        super().__init__(f"Vector({dtype})")
        self.dtype = dtype


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, vector):
        lane_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane_type, LANES))


def _get_vector_pointer(context, builder, signature, values):
    array_type = signature.args[0]
    array = context.make_array(array_type)(context, builder, values[0])
    index = cgutils.unpack_tuple(builder, values[1])
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, context.get_value_type(Vector(array_type.dtype)).as_pointer())


def _make_int32_vector(number):
    return ir.Constant(ir.VectorType(cgutils.int32_t, LANES), [number] * LANES)


@intrinsic
def load(_, array, index):
    """Load `LANES` elements of a contiguous array, starting at the tuple `index`. int16 means bf16."""
    is_bf16 = array.dtype == types.int16

    def codegen(context, builder, signature, values):
        vector = builder.load(_get_vector_pointer(context, builder, signature, values), align=1)
        if not is_bf16:
            return vector
        bits = builder.shl(builder.zext(vector, _make_int32_vector(0).type), _make_int32_vector(16))
        return builder.bitcast(bits, context.get_value_type(signature.return_type))

    return Vector(types.float32 if is_bf16 else array.dtype)(array, index), codegen


@intrinsic
def store(_, array, index, vector):
    def codegen(context, builder, signature, values):
        address = _get_vector_pointer(context, builder, signature, values)
        stored = values[2]
        if array.dtype == types.int16:  # bf16: the upper half of fp32's bits, rounded to even.
            bits = builder.bitcast(stored, _make_int32_vector(0).type)
            is_odd = builder.and_(builder.lshr(bits, _make_int32_vector(16)), _make_int32_vector(1))
            rounded = builder.add(bits, builder.add(is_odd, _make_int32_vector(0x7FFF)))
            upper = builder.lshr(rounded, _make_int32_vector(16))
            stored = builder.trunc(upper, ir.VectorType(ir.IntType(16), LANES))
        builder.store(stored, address, align=1)

    return types.void(array, index, vector), codegen


@intrinsic
def prefetch(_, array, index):
    """Start caching what `load` would read. `index` may be out of bounds."""

    def codegen(context, builder, signature, values):
        address = _get_vector_pointer(context, builder, signature, values)
        start = builder.bitcast(address, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for byte_offset in range(0, LANES * array.dtype.bitwidth // 8, 64):
            cache_line = builder.gep(start, [cgutils.int32_t(byte_offset)])
            options = map(cgutils.int32_t, (0, 3, 1))  # Read, maximum locality, data cache.
            builder.call(function, [cache_line, *options])

    return types.void(array, index), codegen


@intrinsic
def broadcast(_, number):
    """Return a vector with `number` in every lane."""

    def codegen(context, builder, signature, values):
        vector = context.get_value_type(signature.return_type)(None)
        for lane in range(LANES):
            vector = builder.insert_element(vector, values[0], cgutils.int32_t(lane))
        return vector

    return Vector(number)(number), codegen


@intrinsic
def reduce_sum(_, vector):
    def codegen(context, builder, signature, values):
        lane_type = values[0].type.element
        name = f"llvm.vector.reduce.fadd.v{LANES}f{vector.dtype.bitwidth}"
        function_type = ir.FunctionType(lane_type, [lane_type, values[0].type])
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, [lane_type(-0.0), values[0]], fastmath=_FAST_MATH_FLAGS)

    return vector.dtype(vector), codegen


@intrinsic
def select_if_less(_, left, right, if_true, if_false):
    """Return `if_true if left < right else if_false` in each lane. NaN compares as false."""

    def codegen(context, builder, signature, values):
        return builder.select(builder.fcmp_ordered("<", *values[:2]), *values[2:])

    return left(left, right, if_true, if_false), codegen


@intrinsic
def exp2(_, exponent):
    """Return 2**exponent in fp32, within a few ULP. It is 0 from -127 down, and finite from 127 up."""

    def codegen(context, builder, signature, values):
        def make_constant(number):
            return ir.Constant(values[0].type, [number] * LANES)

        x = values[0]
        for comparison, limit in (("<", make_constant(-127.0)), (">", make_constant(127.0))):
            x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
        # Adding this leaves the nearest integer, plus the exponent's bias, in the lowest bits.
        rounding_offset = make_constant(1.5 * 2**23 + 127)
        rounded = builder.fadd(x, rounding_offset)
        integer_power = builder.shl(
            builder.bitcast(rounded, _make_int32_vector(0).type), _make_int32_vector(23)
        )
        fraction = builder.fsub(x, builder.fsub(rounded, rounding_offset))
        series = make_constant(0.0)
        for degree in range(6, -1, -1):
            term = make_constant(math.log(2) ** degree / math.factorial(degree))
            product = builder.fmul(series, fraction, flags=("contract",))
            series = builder.fadd(product, term, flags=("contract",)) if degree < 6 else term
        return builder.fmul(series, builder.bitcast(integer_power, x.type))

    return exponent(exponent), codegen


def _overload_operator(operation, instruction):
    @intrinsic
    def apply_instruction(_, left, right):
        def codegen(context, builder, signature, values):
            return instruction(builder, *values, flags=_FAST_MATH_FLAGS)

        return left(left, right), codegen

    @overload(operation)
    def find_implementation(left, right):
        is_vector_pair = isinstance(left, Vector) and left == right
        return (lambda left, right: apply_instruction(left, right)) if is_vector_pair else None


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)
