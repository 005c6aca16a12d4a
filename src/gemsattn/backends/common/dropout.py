"""Which elements of P dropout keeps: a function of the seed, the head, the query and the key, whatever the config.

One Philox-2x32-7 block (Salmon et al., 2011) gives 16 bits to each of the four elements that differ only in bit 3 of
the query and bit 3 of the key. A tensor core hands those four to one thread, whether its rows are queries or keys,
so the compiler computes each block once, in both passes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .seqlen_info import SeqlenInfo, Sizes, TileOffset, flat_head

MULTIPLIER = tl.constexpr(0xD256D193)
KEY_STEP = tl.constexpr(0x9E3779B9)
ROUNDS = tl.constexpr(7)  # its authors know of no flaw from 6 on


class Dropout(NamedTuple):
    seed: tl.tensor  # points to an int64: a CUDA graph draws a new one at each replay
    threshold: int  # 16-bit draws below it are dropped
    keep_scale: float


@triton.jit
def philox(left: tl.tensor, right: tl.tensor, key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    for _ in tl.static_range(ROUNDS):
        product = left.to(tl.uint64) * MULTIPLIER
        left, right = (product >> 32).to(tl.uint32) ^ key ^ right, product.to(tl.uint32)
        key += KEY_STEP
    return left, right


@triton.jit
def keep_mask(
    dropout: Dropout, offset: TileOffset, queries: tl.tensor, keys: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo
) -> tl.tensor:
    """Says which elements dropout keeps. `queries` and `keys` count from `offset`, and broadcast to the block."""
    seed = tl.load(dropout.seed)
    head = flat_head(offset.seq, offset.head, sizes, seqlens)
    first_row = head.to(tl.uint32) * sizes.len_q + offset.seq.q_start + offset.row
    first_col = (seed >> 32).to(tl.uint32) + offset.col
    left, right = philox(first_row + (queries & -9), first_col + (keys & -9), seed.to(tl.uint32))
    draws = tl.where(queries & 8 == 0, left, right) << ((keys & 8) * 2).to(tl.uint32)
    return draws >= tl.cast(dropout.threshold, tl.uint32) << 16


@triton.jit
def drop(p: tl.tensor, keep: tl.tensor) -> tl.tensor:
    """Zeroes what is not kept. `apply_keep_scale` waits for the product with the values, which is smaller."""
    return tl.where(keep, p, 0.0)


@triton.jit
def apply_keep_scale(x: tl.tensor, dropout: Dropout) -> tl.tensor:
    if dropout is not None:
        x = x * dropout.keep_scale
    return x
