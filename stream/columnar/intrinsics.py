"""Machine instructions that Numba does not expose. They can be called only from kernels."""

from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

SIMD_BLOCK_BYTES = 32


def _emit_pointer(
    context: Any, builder: Any, signature: Any, arguments: Any, item_type: Any, item_count: int = 1
) -> Any:
    """Return an `item_type` pointer to element `arguments[1]` of the array or raw address `arguments[0]`.

    With `NUMBA_BOUNDSCHECK=1`, the code raises `IndexError` unless the array has `item_count` items there.
    """
    index = context.cast(builder, arguments[1], signature.args[1], types.int64)
    if isinstance(signature.args[0], types.Integer):
        base = builder.inttoptr(arguments[0], cgutils.voidptr_t)
    else:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        base = array.data
        if config.BOUNDSCHECK and item_count:
            first_byte = builder.mul(index, array.itemsize)
            last_byte = builder.add(first_byte, index.type(item_count * item_type.bitwidth // 8 - 1))
            for byte_offset in (first_byte, last_byte):
                cgutils.do_boundscheck(
                    context, builder, byte_offset, builder.mul(array.nitems, array.itemsize)
                )
    return builder.bitcast(builder.gep(base, [index]), context.get_value_type(item_type).as_pointer())


def _define_load(item_type: Any, result_type: Any) -> Any:
    def load_item(_: Any, data: Any, offset: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = builder.load(_emit_pointer(context, builder, signature, arguments, item_type), align=1)
            return context.cast(builder, value, item_type, result_type)

        return result_type(data, types.int64), codegen

    return intrinsic(load_item)


def _store_word(_: Any, data: Any, offset: Any, word: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _emit_pointer(context, builder, signature, arguments, types.uint64)
        builder.store(arguments[2], pointer, align=1)

    return types.void(data, types.int64, types.uint64), codegen


def _define_block_comparison(operator: str) -> Any:
    def compare_block(_: Any, data: Any, offset: Any, byte: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            block_type = ir.VectorType(ir.IntType(8), SIMD_BLOCK_BYTES)
            shuffle_type = ir.VectorType(ir.IntType(32), SIMD_BLOCK_BYTES)
            pointer = _emit_pointer(context, builder, signature, arguments, types.uint8, SIMD_BLOCK_BYTES)
            block = builder.load(builder.bitcast(pointer, block_type.as_pointer()), align=1)
            operand = builder.insert_element(
                block_type(None), builder.trunc(arguments[2], block_type.element), shuffle_type.element(0)
            )
            broadcast = builder.shuffle_vector(operand, operand, shuffle_type(None))
            mask = builder.icmp_signed(operator, block, broadcast)
            return builder.zext(builder.bitcast(mask, ir.IntType(SIMD_BLOCK_BYTES)), ir.IntType(64))

        return types.int64(data, types.int64, types.int64), codegen

    return intrinsic(compare_block)


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, int32 = _emit_pointer(context, builder, signature, arguments, types.uint8, 0), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, int32(0), int32(3), int32(1)])  # Read, all cache levels, data cache.

    return types.void(array, types.int64), codegen


def _count_set_bits(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, arguments: builder.ctpop(*arguments)


def _multiply_and_fold(_: Any, left: Any, right: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        int128, int64 = ir.IntType(128), ir.IntType(64)
        product = builder.mul(*(builder.zext(argument, int128) for argument in arguments))
        return builder.trunc(builder.xor(product, builder.lshr(product, int128(64))), int64)

    return types.uint64(types.uint64, types.uint64), codegen


# Unaligned access at `(data, offset)`, where `data` is an array or a raw address. Unlike
# `data[offset]`, these have no branch for a negative index, which costs both compile time and run time.
# Arrays are bounds-checked only with `NUMBA_BOUNDSCHECK=1`, and raw addresses never.
load_byte = _define_load(types.uint8, types.int64)
load_word = _define_load(types.uint64, types.uint64)
store_word = intrinsic(_store_word)
# `(data, offset, byte)`: bit i is set if `data[offset + i]` equals `byte`, for i below `SIMD_BLOCK_BYTES`.
mask_bytes_equal = _define_block_comparison("==")
# The same for bytes below `byte`. The comparison is signed, so non-ASCII bytes match too.
mask_bytes_below = _define_block_comparison("<")
# `(array, index)`: start loading the element into the CPU cache. An out-of-bounds index is safe.
prefetch = intrinsic(_prefetch)
count_set_bits = intrinsic(_count_set_bits)
# The XOR of the high and low halves of a 128-bit product.
multiply_and_fold = intrinsic(_multiply_and_fold)
