"""fp8 values as Hopper's tensor cores want them: with the keys along the rows, and in the order of P."""

import triton
import triton.language as tl

from ...core.layout import TensorRef
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ..helpers.arguments import rows
from ..helpers.tiles import Rows, load_tile, padded, select_head


@triton.jit
def transpose_values(
    v_rows: Rows,
    transposed: tl.tensor,
    tile_counter: tl.tensor,
    heads: tl.tensor,
    len_k: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copies V into `(B, H, DIM, len_k rounded up to BLOCK)`. Also zeroes the counter of the persistent kernel.

    Of 16 scores a thread holds those at 2t, 2t + 1, 2t + 8 and 2t + 9, but an fp8 product takes its P for 4t to 4t + 3.
    With the values in that order, no element of P has to change threads.
    """
    blocks = tl.cdiv(len_k, BLOCK)
    flat_head, col = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    tile = load_tile(select_head(v_rows, flat_head // heads, flat_head % heads), col, len_k, BLOCK, DIM)
    tile = tile.reshape(BLOCK // 16, 2, 4, 2, padded(DIM)).permute(4, 0, 2, 1, 3).reshape(padded(DIM), BLOCK)
    dims = tl.arange(0, padded(DIM))
    starts = tl.multiple_of(transposed + ((flat_head.to(tl.int64) * DIM + dims) * (blocks * BLOCK) + col), 16)
    tl.store(starts[:, None] + tl.arange(0, BLOCK)[None, :], tile, (dims < DIM)[:, None])
    tl.store(tile_counter, 0, tl.program_id(0) == 0)


def transposed_values(builder: PassBuilder, v: TensorRef, block: int, tile_counter: TensorRef) -> TensorRef:
    batch, heads, len_k, dim = v.shape
    blocks = -(-len_k // block)
    copy = builder.scratch((batch, heads, dim, blocks * block), v.dtype)
    args = (rows(v), copy, tile_counter, heads, len_k)
    builder.add(Launch(transpose_values, batch * heads * blocks, args, (dim, block)))
    return copy
