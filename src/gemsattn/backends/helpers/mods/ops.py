"""The ops of a traced function that Triton lacks, or defines otherwise than PyTorch."""

import triton
import triton.language as tl

from ....runtime import triton_compat
from ...common.score_mod import precise_tanh
from ..ptx import load_each
from ..tiles import INTERPRETED, round_to

__all__ = ["precise_tanh", "round_to", "tl", "triton"]

is_plain_triton_on_nvidia = triton_compat.nvidia_test()


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Rounds correctly, which `/` does only in float64."""
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def square_root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def remainder(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Has the sign of the divisor. Triton's has that of the dividend."""
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def floor_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        quotient = tl.floor((a - remainder(a, b)) / b + 0.5)
    else:
        quotient = a // b
        rest = a - quotient * b
        quotient -= ((rest != 0) & ((rest < 0) != (b < 0))).to(a.dtype)
    return quotient


@triton.jit
def divide_natural(a: tl.tensor, reciprocal: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Divides an int32 that is not negative by a number, in three instructions in place of twenty."""
    high = tl.umulhi(a.to(tl.uint32) * 2, tl.cast(reciprocal, tl.uint32))
    return (high >> tl.cast(shift, tl.uint32)).to(tl.int32)


@triton.jit
def divide_signed(a: tl.tensor, reciprocal: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Rounds down: for a negative a, `a // d` is `~(~a // d)`."""
    sign = a >> 31
    return divide_natural(a ^ sign, reciprocal, shift) ^ sign


@triton.jit
def trunc_divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        quotient = divide(a, b)
        quotient = tl.where(quotient < 0, tl.ceil(quotient), tl.floor(quotient))
    else:
        quotient = a // b
    return quotient


@triton.jit
def round_half_even(x: tl.tensor) -> tl.tensor:
    low = tl.floor(x)
    rest = x - low
    return tl.where((rest > 0.5) | ((rest == 0.5) & (tl.floor(low * 0.5) * 2.0 != low)), low + 1.0, low)


@triton.jit
def power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_floating():
        result = tl.exp2(b * tl.log2(tl.abs(a)))
        signed = tl.where(tl.floor(b) != b, float("nan"), tl.where(tl.floor(b * 0.5) * 2.0 != b, -result, result))
        result = tl.where((b == 0) | (a == 1), 1.0, tl.where(a < 0, signed, result))
    else:
        # Only 0, 1 and -1 have a power beyond the 63rd, or a negative one that is not cut to 0.
        result = ((b >= 0) & ((b < 64) | (a != 0)) | (a == 1) | (a == -1)).to(a.dtype)
        for bit in tl.static_range(6):
            result, a = tl.where(b >> bit & 1 != 0, result * a, result), a * a
    return result


@triton.jit
def exact_power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Goes through float64, so that a power that float32 can hold, such as `10.0 ** 3`, comes out exactly."""
    return power(a.to(tl.float64), b.to(tl.float64)).to(a.dtype) if a.dtype == tl.float32 else power(a, b)


@triton.jit
def shift_left(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    is_defined = (b >= 0) & (b < a.dtype.primitive_bitwidth)
    return tl.where(is_defined, a << tl.where(is_defined, b, 0), 0)


@triton.jit
def shift_right(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    is_defined = (b >= 0) & (b < a.dtype.primitive_bitwidth)
    return tl.where(is_defined, a >> tl.where(is_defined, b, 0), -(a < 0).to(a.dtype))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Takes a series near 0, where `1 + x` would lose the low bits of x."""
    return tl.where(tl.abs(x) < 2.0**-5, x - x * x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5)))), tl.log(1.0 + x))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120))))
    return tl.where(tl.abs(x) < 2.0**-3, series, tl.exp(x) - 1.0)


@triton.jit
def share_of_maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns the derivative of `maximum(a, b)` by a. PyTorch splits a tie."""
    return tl.where(a == b, 0.5, tl.where(a < b, 0.0, 1.0))


@triton.jit
def clamped(position: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Keeps a position within the call, which a block at an edge leaves. Unsigned, one instruction does both ends."""
    return tl.minimum(tl.cast(position, tl.uint32), tl.cast(last, tl.uint32))


@triton.jit
def is_within(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """Returns `abs(x) <= bound` by one unsigned comparison."""
    width = tl.where(bound < 0, 0, 2 * bound + 1)
    return (x + bound).to(tl.uint32) < width.to(tl.uint32)


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """Makes an int64 of an index or a stride, which has no sign to extend."""
    x = tl.cast(x, tl.uint32) if x.dtype == tl.int32 else x
    return x.to(tl.int64)


@triton.jit
def gather(base: tl.tensor, byte_offsets: tl.tensor) -> tl.tensor:
    """Loads from a captured tensor.

    Triton would coalesce a load for each score, and then take the block through shared memory to the scores' layout.
    """
    pointers = (base.to(tl.pointer_type(tl.int8)) + byte_offsets).to(base.dtype)
    IS_BLOCK: tl.constexpr = len(pointers.shape) == 2 and pointers.shape[0] > 1 and pointers.shape[1] > 1
    if not INTERPRETED and IS_BLOCK and is_plain_triton_on_nvidia(pointers):
        values = load_each(pointers)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def scatter_add(base: tl.tensor, offsets: tl.tensor, values: tl.tensor) -> None:
    """Adds a block of values at offsets that broadcast to it.

    Atomics on one address take turns, so what shares an offset by its shape is summed first. So is what shares a
    block's lowest or highest offset, as most of a table of clamped distances does.
    """
    if len(offsets.shape) == 0:
        tl.atomic_add(base + offsets, tl.sum(values), sem="relaxed")
    elif offsets.shape[0] == 1:
        tl.atomic_add(base + offsets, tl.sum(values, 0, keep_dims=True), sem="relaxed")
    elif offsets.shape[1] == 1:
        tl.atomic_add(base + offsets, tl.sum(values, 1, keep_dims=True), sem="relaxed")
    else:
        lowest, highest = tl.min(offsets), tl.max(offsets)
        if lowest == highest:
            tl.atomic_add(base + lowest, tl.sum(values), sem="relaxed")
        else:
            tl.atomic_add(base + lowest, tl.sum(tl.where(offsets == lowest, values, 0.0)), sem="relaxed")
            tl.atomic_add(base + highest, tl.sum(tl.where(offsets == highest, values, 0.0)), sem="relaxed")
            is_between = (offsets != lowest) & (offsets != highest)
            tl.atomic_add(base + offsets, values, is_between & (values != 0), sem="relaxed")
