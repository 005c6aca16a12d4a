"""Appending new keys and values to a cache, and applying RoPE to keys and queries."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...core.layout import TensorRef
from ...core.params import FwdRefs, NewTokens
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ..common.per_head import Descales, PerHead, per_head
from ..common.seqlen_info import SeqlenInfo, Sizes, page_divmod
from .arguments import descales, seqlens, sizes
from .tiles import padded, round_to

_ELEMENTS = 1024  # of a program

FLOAT8_MAX = tl.constexpr(448.0)


class Strided(NamedTuple):
    """Points to a `(B, H, L, D)` tensor with any strides. A cache cannot be copied into a better layout."""

    base: tl.tensor
    batch_stride: int
    head_stride: int
    row_stride: int
    column_stride: int


class Rotary(NamedTuple):
    cos: Strided
    sin: Strided
    positions: int
    half: int  # of the dims that are rotated
    interleaved: int
    q_per_token: int  # or all queries are rotated as the first one is


@triton.jit
def _pointers(tensor: Strided, batch: tl.tensor, heads: tl.tensor, row: tl.tensor, cols: tl.tensor) -> tl.tensor:
    start = tensor.base + tl.cast(batch, tl.int64) * tensor.batch_stride + row.to(tl.int64) * tensor.row_stride
    return start + tl.cast(heads, tl.int64) * tensor.head_stride + cols.to(tl.int64) * tensor.column_stride


@triton.jit
def _load_rotated(
    tensor: Strided,
    batch: tl.tensor,
    heads: tl.tensor,
    token: tl.tensor,
    cols: tl.tensor,
    inside: tl.tensor,
    position: tl.tensor,
    rotary: Rotary,
) -> tl.tensor:
    x = tl.load(_pointers(tensor, batch, heads, token, cols), inside).to(tl.float32)
    if rotary is not None:
        is_rotated, interleaved = cols < 2 * rotary.half, rotary.interleaved != 0
        first = tl.where(interleaved, cols % 2 == 0, cols < rotary.half)
        partners = cols + tl.where(first, 1, -1) * tl.where(interleaved, 1, rotary.half)
        angles = tl.where(interleaved, cols // 2, tl.where(first, cols, partners))
        in_table = is_rotated & (position >= 0) & (position < rotary.positions)
        cos = tl.load(_pointers(rotary.cos, 0, 0, position, angles), in_table, float("nan")).to(tl.float32)
        sin = tl.load(_pointers(rotary.sin, 0, 0, position, angles), in_table, float("nan")).to(tl.float32)
        other = tl.load(_pointers(tensor, batch, heads, token, partners), inside & is_rotated).to(tl.float32)
        x = tl.where(is_rotated, x * cos + other * tl.where(first, -sin, sin), x)
    return x


@triton.jit
def _store(pointers: tl.tensor, x: tl.tensor, inside: tl.tensor) -> None:
    if pointers.dtype.element_ty.is_fp8():
        x = tl.where(x > FLOAT8_MAX, FLOAT8_MAX, tl.where(x < -FLOAT8_MAX, -FLOAT8_MAX, x))
    tl.store(pointers, round_to(x, pointers.dtype.element_ty), inside)


@triton.jit
def _slot(
    batch: tl.tensor, position: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the batch entry or page of a position, the row in it, and whether there is such a place."""
    entry, row = batch, position
    exists = (position >= 0) & (position < sizes.len_k)
    if seqlens.batch_index is not None:
        entry = tl.load(seqlens.batch_index + batch)
        exists &= (entry >= 0) & (entry <= seqlens.max_batch_index)
    if seqlens.pages is not None:
        column, row = page_divmod(position, seqlens.pages)
        entry = tl.load(seqlens.pages.table + entry.to(tl.int64) * seqlens.pages.table_stride + column, exists, -1)
        exists &= (entry >= 0) & (entry < seqlens.pages.num_pages)
    return entry, row, exists


@triton.jit
def _in_cache_units(x: tl.tensor, new: Strided, descale: PerHead, batch: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Divides new keys or values by the descale of the cache, unless they are in fp8 already."""
    if descale is not None and not new.base.dtype.element_ty.is_fp8():
        x = tl.div_rn(x, per_head(descale, batch, heads))
    return x


@triton.jit
def append_tokens(
    new_k: Strided,
    new_v: Strided,
    k_cache: Strided,
    v_cache: Strided,
    q: Strided,
    rotated_q: Strided,
    rotary: Rotary,
    descales: Descales,
    tokens: tl.tensor,
    sizes: Sizes,
    seqlens: SeqlenInfo,
    DIM: tl.constexpr,
    DIM_V: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """Writes the new tokens, and with RoPE the queries.

    A program takes HEADS heads of one token: of the keys and values, or else of the queries. A latent cache has no
    `v_cache`: its values are written as part of its keys.
    """
    key_heads = sizes.heads // sizes.group
    key_chunks = tl.cdiv(key_heads, HEADS)
    chunks = key_chunks if rotary is None else key_chunks + tl.cdiv(sizes.heads, HEADS)
    index = tl.program_id(0)
    chunk, token, batch = index % chunks, index // chunks % tokens, index // chunks // tokens
    used = tl.minimum(tl.load(seqlens.seqused_k + batch), sizes.len_k)
    lanes, cols = tl.arange(0, HEADS)[:, None], tl.arange(0, padded(DIM))[None, :]
    if chunk < key_chunks:
        entry, row, exists = _slot(batch, used + token, sizes, seqlens)
        valid = exists & (used >= 0) & (token < seqlens.appended) & (chunk * HEADS + lanes < key_heads)
        heads = tl.minimum(chunk * HEADS + lanes, key_heads - 1)
        k = _load_rotated(new_k, batch, heads, token, cols, valid & (cols < DIM), used + token, rotary)
        k = _in_cache_units(k, new_k, descales.k, batch, heads)
        if v_cache is not None:
            v_cols = tl.arange(0, padded(DIM_V))[None, :]
            v = _load_rotated(new_v, batch, heads, token, v_cols, valid & (v_cols < DIM_V), used, None)
            v = _in_cache_units(v, new_v, descales.v, batch, heads)
            _store(_pointers(v_cache, entry, heads, row, v_cols), v, valid & (v_cols < DIM_V))
        _store(_pointers(k_cache, entry, heads, row, cols), k, valid & (cols < DIM))
    elif rotary is not None:
        q_heads = (chunk - key_chunks) * HEADS + lanes
        inside = (token < sizes.len_q) & (q_heads < sizes.heads) & (cols < DIM)
        rotated = _load_rotated(q, batch, q_heads, token, cols, inside, used + token * rotary.q_per_token, rotary)
        _store(_pointers(rotated_q, batch, q_heads, token, cols), rotated, inside)


def _strided(tensor: TensorRef) -> Strided:
    return Strided(tensor, *(0,) * (4 - len(tensor.shape)), *tensor.strides)


def append(
    builder: PassBuilder, params: FwdRefs, new: NewTokens[TensorRef], rotated_q: TensorRef, q_per_token: bool
) -> None:
    """Adds the launch that appends `new` to the cache and, with RoPE, writes `rotated_q`."""
    (batch, heads, len_q, dim), (_, key_heads, tokens, dim_v) = params.q.shape, new.v.shape
    chunk = _ELEMENTS // padded(max(dim, dim_v))
    rotary, chunks = None, -(-key_heads // chunk)
    if new.cos is not None and new.sin is not None:
        positions, half = new.cos.shape
        rotary = Rotary(_strided(new.cos), _strided(new.sin), positions, half, int(new.interleaved), int(q_per_token))
        tokens, chunks = max(tokens, len_q), chunks + -(-heads // chunk)
    caches = _strided(params.k), None if params.is_latent else _strided(params.v)
    tensors = _strided(new.k), _strided(new.v), *caches, _strided(params.q), _strided(rotated_q)
    args = (*tensors, rotary, descales(params), tokens, sizes(params), seqlens(params))
    builder.add(Launch(append_tokens, batch * tokens * chunks, args, (dim, dim_v, chunk)))
