"""The backward in one pass. A program owns a tile of keys, keeps its dK and dV in registers, and adds to dQ by atomics.

The scores are transposed: a row is a key. A warp with whole rows then has P.T and dS.T as the left operands of dV and
dK, and only dS passes through shared memory, for dQ. With `column_warps` P does too.

Q and dO have one buffer each. dQ needs neither, so it comes last, while the next block arrives.
"""

from typing import NamedTuple

from ..common.block_mask import block_at, make_block_iterator
from ..common.call import Call
from ..common.dropout import apply_keep_scale
from ..common.gqa_split import gqa_split_of
from ..common.scores import score_mod_backward
from ..common.seqlen_info import TileOffset
from ..common.tile_scheduler import Tile, key_tile, padded_row
from ..helpers.postprocess import fragment_offsets
from ..helpers.ptx import fast_tanh
from ..helpers.score_gradient import softmax_backward
from ..helpers.scores import DenseMask
from ..helpers.statistics import Statistics
from ..helpers.tiles import Rows, select_keys, select_queries
from .gluon_compat import Shared, async_load, barrier, gl, gluon
from .products import (
    accumulator_layout,
    add_from_registers,
    add_from_shared,
    row_products,
    rows_and_columns,
    zero_slices,
)
from .scores import block_scores, score_index
from .tiles import await_copies, copy_keys, copy_rows, make_buffer, make_tile, slice_width, store_rows


class QueryBlock(NamedTuple):
    """Holds the buffers of what a step reads."""

    q: gl.tuple
    dout: gl.tuple
    lse_log2: Shared
    delta: Shared


@gluon.constexpr_function
def _dq_row_warps(queries: int, dim: int, warps: int) -> int:
    """Returns how many warps share out dQ's rows. The squarest part for a warp takes the fewest operands."""
    least, most = max(1, 8 * warps // slice_width(dim)), min(warps, queries // 16)
    choices = [count for count in (1, 2, 4, 8) if least <= count <= most] or [most]
    return min(choices, key=lambda count: queries / count + dim * count / warps)


@gluon.jit
def _make_row_stat(BLOCK_M: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(gl.float32, [BLOCK_M], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _copy_queries(
    block: QueryBlock,
    q_rows: Rows,
    dout_rows: Rows,
    stats: Statistics,
    offset: TileOffset,
    length: gl.tensor,
    call: Call,
    DIM: gl.constexpr,
    DIM_V: gl.constexpr,
) -> None:
    copy_rows(block.q, select_queries(q_rows, offset.seq, offset.head), offset.row, length, DIM)
    copy_rows(block.dout, select_queries(dout_rows, offset.seq, offset.head), offset.row, length, DIM_V)
    first = padded_row(offset.seq, offset.head, offset.row, stats.padded_len, call.sizes, call.seqlens)
    rows = first + gl.arange(0, block.delta.shape[0], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    async_load(block.lse_log2, gl.multiple_of(stats.lse_log2 + rows, 16))
    async_load(block.delta, gl.multiple_of(stats.delta + rows, 16))


@gluon.jit
def _add_to_dq(dq_accum: gl.tensor, dq: gl.tuple, WIDTH: gl.constexpr, ROW_WARPS: gl.constexpr) -> None:
    """Adds a block to the accumulator. With the bits that come from the thread set apart, one pointer serves all."""
    # A lane gives bits 0 to 2 of the row and bits 1 and 2 of the column, and a warp which 16 x 8 tile it starts at.
    THREAD_ROW: gl.constexpr = 0b111 + 16 * (ROW_WARPS - 1)
    THREAD_COL: gl.constexpr = 0b110 + 8 * (gl.num_warps() // ROW_WARPS - 1)
    down, across = rows_and_columns(dq[0])
    down, across = down[:, None], across[None, :]
    pointers = dq_accum + fragment_offsets(down & THREAD_ROW, across & THREAD_COL, WIDTH)
    for number in gl.static_range(len(dq)):
        offsets = fragment_offsets(down & ~THREAD_ROW, (across & ~THREAD_COL) + number * dq[0].shape[1], WIDTH)
        gl.atomic_add(pointers + offsets, dq[number], sem="relaxed")


@gluon.jit
def ampere_backward(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    dout_rows: Rows,
    mask_rows: Rows,
    dq_accum: gl.tensor,
    dk_rows: Rows,
    dv_rows: Rows,
    stats: Statistics,
    call: Call,
    DIM: gl.constexpr,
    DIM_V: gl.constexpr,
    ACCUM_WIDTH: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    COLUMN_WARPS: gl.constexpr,
) -> None:
    """Computes dk and dv for one tile of keys, over the queries of its GQA split, and adds its share of dq."""
    LAYOUT: gl.constexpr = accumulator_layout(gl.num_warps() // COLUMN_WARPS, COLUMN_WARPS)
    BY_QUERY: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    DQ_ROW_WARPS: gl.constexpr = _dq_row_warps(BLOCK_M, DIM, gl.num_warps())
    DTYPE: gl.constexpr = q_rows.base.dtype.element_ty
    seq, gradient_head, number = key_tile(gl.program_id(0), call.scheduler, call.sizes, call.seqlens, BLOCK_N)
    if call.seqlens.sequences is not None:  # noqa: SIM102
        if number < 0:
            return
    first_head, heads, block_range = gqa_split_of(Tile(seq, gradient_head, number), call, BLOCK_M, BLOCK_N)
    col, key_head = number * BLOCK_N, first_head // call.sizes.group
    k, v = make_tile(k_rows, BLOCK_N, DIM), make_tile(v_rows, BLOCK_N, DIM_V)
    q, dout = make_tile(q_rows, BLOCK_M, DIM), make_tile(dout_rows, BLOCK_M, DIM_V)
    block = QueryBlock(q, dout, _make_row_stat(BLOCK_M), _make_row_stat(BLOCK_M))
    ds_buffer = make_buffer(DTYPE, BLOCK_N, BLOCK_M)
    p_buffer = make_buffer(DTYPE, BLOCK_N, BLOCK_M) if COLUMN_WARPS > 1 else None
    copy_keys(k, k_rows, seq, key_head, col, call, DIM)
    copy_keys(v, v_rows, seq, key_head, col, call, DIM_V)
    iterator = make_block_iterator(block_range, call.block_mask, seq.batch, key_head, number)
    first, stop = iterator.block_range.first, iterator.block_range.stop
    step, head = first, first_head
    entry = block_at(step, iterator, call.block_mask, call.reads_whole_mask)
    start = TileOffset(seq, head, entry.block * BLOCK_M, col)
    _copy_queries(block, q_rows, dout_rows, stats, start, seq.len_q, call, DIM, DIM_V)

    dk, dv = zero_slices(k, BLOCK_N, LAYOUT), zero_slices(v, BLOCK_N, LAYOUT)
    for remaining in range((stop - first) * heads - 1, -1, -1):
        offset = TileOffset(seq, head, entry.block * BLOCK_M, col)
        ends_head = step + 1 == stop
        step, head = gl.where(ends_head, first, step + 1), gl.where(ends_head & (remaining > 0), head + 1, head)
        following = block_at(step, iterator, call.block_mask, call.reads_whole_mask)

        await_copies()
        qk = row_products(k, q, LAYOUT)
        scores = block_scores(qk, offset, DenseMask(mask_rows, stats), entry, iterator.block_range, call, True)
        dp, index = row_products(v, dout, LAYOUT), score_index(qk, offset, call)
        lse_log2, delta = block.lse_log2.load(BY_QUERY), block.delta.load(BY_QUERY)
        p, ds = softmax_backward(scores, dp, lse_log2, delta, index, entry.partial, call, True)
        ds = score_mod_backward(ds, qk, index, call, True, fast_tanh)
        ds_buffer.store(ds.to(DTYPE))
        if p_buffer is None:
            dv = add_from_registers(dv, p, dout, 0)
            dk = add_from_registers(dk, ds, q, 0)
        else:
            p_buffer.store(p.to(DTYPE))
            barrier()
            dv = add_from_shared(dv, p_buffer, dout)
            dk = add_from_shared(dk, ds_buffer, q)
        barrier()

        upcoming, length = TileOffset(seq, head, following.block * BLOCK_M, col), gl.where(remaining > 0, seq.len_q, 0)
        _copy_queries(block, q_rows, dout_rows, stats, upcoming, length, call, DIM, DIM_V)
        dq = zero_slices(k, BLOCK_M, accumulator_layout(DQ_ROW_WARPS, gl.num_warps() // DQ_ROW_WARPS))
        dq = add_from_shared(dq, ds_buffer.permute([1, 0]), k)
        flat_row = padded_row(seq, offset.head, offset.row, stats.padded_len, call.sizes, call.seqlens)
        _add_to_dq(dq_accum + flat_row * ACCUM_WIDTH, dq, ACCUM_WIDTH, DQ_ROW_WARPS)
        entry = following
    await_copies()

    dk, dv = [each * call.scaling.scale for each in dk], [apply_keep_scale(each, call.dropout) for each in dv]
    store_rows(select_keys(dk_rows, seq, gradient_head), col, seq.len_k, dk, DIM)
    store_rows(select_keys(dv_rows, seq, gradient_head), col, seq.len_k, dv, DIM_V)
