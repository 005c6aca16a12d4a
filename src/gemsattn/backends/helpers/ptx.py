"""The inline PTX that NVIDIA's backends share."""

import triton
import triton.language as tl


@triton.jit
def fast_tanh(x: tl.tensor) -> tl.tensor:
    """Approximates tanh. Its relative error of 2 ** -11 is that of rounding a score to float16."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def load_each(pointers: tl.tensor) -> tl.tensor:
    """Loads elements that no kernel writes, in whatever layout the pointers have."""
    BITS: tl.constexpr = pointers.dtype.element_ty.primitive_bitwidth
    addresses = pointers.to(tl.int64)
    if BITS == 8:
        halves = tl.inline_asm_elementwise("ld.global.nc.u8 $0, [$1];", "=h,l", [addresses], tl.int16, True, 1)
        words = halves.to(tl.int8)
    elif BITS == 16:
        words = tl.inline_asm_elementwise("ld.global.nc.b16 $0, [$1];", "=h,l", [addresses], tl.int16, True, 1)
    elif BITS == 32:
        words = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [addresses], tl.int32, True, 1)
    else:
        words = tl.inline_asm_elementwise("ld.global.nc.b64 $0, [$1];", "=l,l", [addresses], tl.int64, True, 1)
    return words.to(pointers.dtype.element_ty, bitcast=True)


@triton.constexpr_function
def _any_code(flags: int) -> str:
    others = "".join(f" setp.ne.or.b32 ANY, ${flags + number}, 0, ANY;" for number in range(1, flags))
    return f"{{ .reg .pred ANY; setp.ne.b32 ANY, ${flags}, 0;{others}"


@triton.constexpr_function
def _any_constraints(flags: int) -> str:
    return ",".join(["=r"] * flags + ["r"] * flags)


@triton.jit
def warp_any(flags: tl.tensor, PER_THREAD: tl.constexpr) -> tl.tensor:
    """Says whether any thread of this warp has one of its flags set.

    Warps differ in it, so a branch on it must hold no barrier. Gluon has no way from a tile to a scalar but through all
    warps, so the two statements share a PTX scope.
    """
    TEST: tl.constexpr = _any_code(PER_THREAD)
    tl.inline_asm_elementwise(TEST, _any_constraints(PER_THREAD), [flags.to(tl.int32)], tl.int32, False, PER_THREAD)
    VOTE: tl.constexpr = "vote.sync.any.pred ANY, ANY, $1; selp.b32 $0, 1, 0, ANY; }"
    return tl.inline_asm_elementwise(VOTE, "=r,n", [tl.cast(-1, tl.int32)], tl.int32, False, 1) != 0
