"""A vector of eight floats as a numba value, with `+ - * /`; or of eight integers, with `+ - *`.

LLVM does not vectorise short loops that carry state, which is what the BKT and DKVMN kernels are made of.
With this type they read like scalar code, and LLVM lowers them to whatever registers the processor has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from kt_core.jit import LANES

_INDEX = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    is_pointer = isinstance(array_type, types.CPointer)
    data = array if is_pointer else context.make_array(array_type)(context, builder, array).data
    vector = context.get_value_type(Vector(array_type.dtype))
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    empty = context.get_value_type(vector)(ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, value_type, vector.dtype), _INDEX(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INDEX, LANES)(None))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """`array.flat[index : index + LANES]` of a C-contiguous array, or of `registers`. Bounds are not checked."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, *args), align=4)

    return Vector(array.dtype)(array, types.intp), generate


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """`array.flat[index : index + LANES] = value`, for a vector or a number."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        vector = _broadcast(context, builder, args[2], value, Vector(array.dtype))
        builder.store(vector, _address(context, builder, array, args[0], args[1]), align=4)

    return types.void(array, types.intp, value), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Starts to bring `array.flat[index]` into the cache. An index out of bounds does no harm."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *args), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [address.type, _INDEX, _INDEX, _INDEX])
        to_write, keep_near, is_data = _INDEX(1), _INDEX(3), _INDEX(1)
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [address, to_write, keep_near, is_data])

    return types.void(array, types.intp), generate


@intrinsic
def zeros(_: Any, like: Any) -> Any:
    """A vector of zeros with the element type of the array `like`."""
    vector = Vector(like.dtype)
    return vector(like), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic(prefer_literal=True)
def registers(_: Any, like: Any, n: Any) -> Any:
    """Room for a constant number of vectors of zeros, to `load` and `store`, until the kernel returns.

    If every index is a constant too, LLVM keeps them in registers. It never does that for an array.
    """

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        room = ir.ArrayType(context.get_value_type(Vector(like.dtype)), n.literal_value)
        return builder.bitcast(cgutils.alloca_once_value(builder, room(None)), context.get_value_type(pointer))

    pointer = types.CPointer(like.dtype)
    return pointer(like, n), generate


@intrinsic
def log(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        signature = ir.FunctionType(args[0].type, [args[0].type])
        name = f"llvm.log.v{LANES}f{vector.dtype.bitwidth}"
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)

    return vector(vector), generate


def _define(operators: tuple[Callable[..., Any], ...], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, Vector) else right

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            a = _broadcast(context, builder, args[0], left, vector)
            b = _broadcast(context, builder, args[1], right, vector)
            if isinstance(vector.dtype, types.Integer):
                return getattr(builder, instruction.removeprefix("f"))(a, b)
            return getattr(builder, instruction)(a, b, flags=["contract"])  # Allows fused multiply-add.

        return vector(left, right), generate

    def implementation(left: Any, right: Any) -> Any:
        return apply(left, right)

    def choose(left: Any, right: Any) -> Any:
        return implementation if isinstance(left, Vector) or isinstance(right, Vector) else None

    for function in operators:
        overload(function)(choose)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub, operator.isub), "fsub")
_define((operator.mul, operator.imul), "fmul")
_define((operator.truediv,), "fdiv")
