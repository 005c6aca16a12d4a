"""Loading keys and values wherever they lie, and the conversions that an fp8 cache needs."""

import triton
import triton.language as tl

from ..common.band import may_load
from ..common.call import Call
from ..common.seqlen_info import Sequence, find_pages
from .tiles import Rows, load_rows, load_tile, select_head, select_keys


@triton.jit
def load_kv(
    rows: Rows, seq: Sequence, head: tl.tensor, col: tl.tensor, call: Call, BLOCK: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Loads a block of keys or values, with zeros for what may not be loaded.

    fp8 becomes float16, which holds it exactly and takes one instruction.
    """
    pages = call.seqlens.pages
    if pages is None and (call.band.bottom_right is None or call.band.lowest is None):
        tile = load_tile(select_keys(rows, seq, head), col, seq.len_k, BLOCK, DIM)
    else:
        keys = col + tl.arange(0, BLOCK)
        if pages is None:
            source, row = select_keys(rows, seq, head), keys
        else:
            page, row = find_pages(keys, seq, pages)
            source = select_head(rows, page, head)
        tile = load_rows(source, row, may_load(keys, seq, call.band), DIM)
    if tile.dtype.is_fp8():
        tile = tile.to(tl.float16)
    return tile


@triton.jit
def _widen_byte(pairs: tl.tensor, HIGH: tl.constexpr, CAPABILITY: tl.constexpr) -> tl.tensor:
    if CAPABILITY:  # the compiler takes five instructions to do what one `prmt` does
        PICK: tl.constexpr = "prmt.b32 t, $1, 0, " + ("0x31;" if HIGH else "0x20;")
        CODE: tl.constexpr = (
            "{ .reg .b32 t; .reg .b16 a, b; " + PICK + " mov.b32 {a, b}, t; cvt.rn.f16x2.e4m3x2 $0, a; }"
        )
        wide = tl.inline_asm_elementwise(CODE, "=r,r", [pairs], tl.float16, True, 2)
    else:
        wide = (pairs >> 8 * HIGH).to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float16)
    return wide


@triton.jit
def load_column_pairs(
    rows: Rows,
    seq: Sequence,
    head: tl.tensor,
    col: tl.tensor,
    call: Call,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    CAPABILITY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Loads the even and the odd columns of fp8 values. Shared memory can transpose them only as 16-bit pairs."""
    base = rows.base.to(tl.pointer_type(tl.int16))
    pair_rows = Rows(base, rows.batch_stride // 2, rows.head_stride // 2, rows.row_stride // 2)
    pairs = load_kv(pair_rows, seq, head, col, call, BLOCK, DIM // 2)
    return _widen_byte(pairs, 0, CAPABILITY), _widen_byte(pairs, 1, CAPABILITY)


@triton.jit
def as_float16(q: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns q in float16 and each row's scale: a power of two that brings it into range without rounding."""
    wide = q.to(tl.float32)
    exponent = tl.max(wide.to(tl.int32, bitcast=True) >> 23 & 0xFF, 1)
    scale_exponent = tl.maximum(exponent - 15, 1)
    inverse = ((254 - scale_exponent) << 23).to(tl.float32, bitcast=True)
    return (wide * inverse[:, None]).to(tl.float16), (scale_exponent << 23).to(tl.float32, bitcast=True)
