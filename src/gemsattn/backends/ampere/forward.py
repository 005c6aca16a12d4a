"""The forward, as in FlashAttention-2. A program owns a tile of queries, and each of its warps some whole rows.

K and V have one buffer each: a block of V arrives during Q @ K.T, and the next of K during the softmax and P @ V.
That leaves the shared memory for a second program, whose products run during this one's softmax.
"""

from ..common.band import trim_to_window
from ..common.block_mask import block_at, make_block_iterator
from ..common.block_range import key_block_range
from ..common.call import Call
from ..common.dropout import apply_keep_scale, drop
from ..common.per_head import per_head
from ..common.scores import dropout_mask
from ..common.seqlen_info import TileOffset, flat_head
from ..common.softmax import finalize_softmax
from ..common.tile_scheduler import query_tile
from ..helpers.scores import DenseMask
from ..helpers.tiles import Rows, select_queries
from .gluon_compat import gl, gluon
from .products import accumulator_layout, add_from_registers, row_products, zero_slices
from .scores import block_scores, score_index
from .softmax import exact_softmax_block, initial_state, lag_correction, lagging_softmax_block, row_sum
from .tiles import await_copies, copy_keys, copy_rows, make_tile, store_rows


@gluon.jit
def ampere_forward(
    q_rows: Rows,
    k_rows: Rows,
    v_rows: Rows,
    mask_rows: Rows,
    out_rows: Rows,
    lse: gl.tensor,
    empty_lse: gl.tensor,
    call: Call,
    DIM: gl.constexpr,
    DIM_V: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
) -> None:
    """Writes one tile of the output, and of the log-sum-exp unless `lse` is null."""
    LAYOUT: gl.constexpr = accumulator_layout(gl.num_warps(), 1)
    seq, head, number = query_tile(gl.program_id(0), call.scheduler, call.sizes, call.seqlens, None, BLOCK_M)
    if call.seqlens.cu_seqlens_q is not None:  # noqa: SIM102
        if number < 0:
            return
    seq = trim_to_window(seq, call.band, call.trims_window)
    row, key_head = number * BLOCK_M, head // call.sizes.group
    q, k, v = make_tile(q_rows, BLOCK_M, DIM), make_tile(k_rows, BLOCK_N, DIM), make_tile(v_rows, BLOCK_N, DIM_V)
    copy_rows(q, select_queries(q_rows, seq, head), row, seq.len_q, DIM)
    block_range = key_block_range(row, call.band, seq, BLOCK_M, BLOCK_N)
    iterator = make_block_iterator(block_range, call.block_mask, seq.batch, head, number)
    first, stop = iterator.block_range.first, iterator.block_range.stop
    entry = block_at(first, iterator, call.block_mask, call.reads_whole_mask)
    copy_keys(k, k_rows, seq, key_head, entry.block * BLOCK_N, call, DIM)

    # A bias scales its blocks differently, and dropout may drop the P whose rounding is to be corrected.
    LAGS: gl.constexpr = call.scaling.pre_bias_scale is None and call.dropout is None
    acc, state = zero_slices(v, BLOCK_M, LAYOUT), initial_state(BLOCK_M, BLOCK_N, LAYOUT)
    for step in range(first, stop):
        following = block_at(gl.minimum(step + 1, stop - 1), iterator, call.block_mask, call.reads_whole_mask)
        offset = TileOffset(seq, head, row, entry.block * BLOCK_N)
        await_copies()
        copy_keys(v, v_rows, seq, key_head, offset.col, call, DIM_V)
        qk = row_products(q, k, LAYOUT)
        scores = block_scores(qk, offset, DenseMask(mask_rows, None), entry, iterator.block_range, call, False)
        await_copies()
        # The last step copies from past the end, which loads nothing. A branch would keep the copies in one clump.
        copy_keys(k, k_rows, seq, key_head, gl.where(step + 1 < stop, following.block * BLOCK_N, seq.len_k), call, DIM)
        if LAGS:
            p, state, acc = lagging_softmax_block(scores, state, acc, call)
        else:
            p, state, acc = exact_softmax_block(scores, state, acc, entry.partial, call)
        if call.dropout is not None:
            p = drop(p, dropout_mask(score_index(p, offset, call), call, False))
        acc = add_from_registers(acc, p, v, 0)
        entry = following
    await_copies()

    sink = None if call.sinks is None else per_head(call.sinks, seq.batch, head)
    norm, row_lse = finalize_softmax(state.row_max, row_sum(state), call.scaling, sink, empty_lse)
    if LAGS:
        norm *= lag_correction(state, call, v[0].dtype)
    norm = apply_keep_scale(norm, call.dropout)
    store_rows(select_queries(out_rows, seq, head), row, seq.len_q, [each * norm[:, None] for each in acc], DIM_V)
    queries = row + gl.arange(0, BLOCK_M, row_lse.type.layout)
    start = flat_head(seq, head, call.sizes, call.seqlens).to(gl.int64) * call.sizes.len_q + seq.q_start
    gl.store(lse + start + queries, row_lse, (queries < seq.len_q) & (lse.to(gl.int64) != 0))
