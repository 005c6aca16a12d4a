"""Recomputing the log-sum-exp of rows whose bias is so large that float32 has lost their sum, for the backward."""

import triton
import triton.language as tl

from ...core.layout import TensorRef
from ...core.params import BwdRefs
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import KernelConfig
from ..common.block_mask import BlockEntry
from ..common.block_range import key_block_range
from ..common.call import Call
from ..common.per_head import per_head
from ..common.score_mod import precise_tanh
from ..common.scores import apply_masks, score_mod
from ..common.seqlen_info import TileOffset
from ..common.softmax import LOG2_E, NO_MAX
from ..common.tile_scheduler import query_tile
from .arguments import describe_call, precision, query_scheduler, rows
from .classify_mask import LARGE_BIAS
from .kv_loads import load_kv
from .scores import DenseMask, apply_dense, score_index
from .statistics import Statistics, load_row_stat, row_pointers, row_stat_pointers
from .tiles import Rows, dot, load_tile, loop_range, select_queries


@triton.jit
def recompute_large_bias_lse(
    q_rows: Rows,
    k_rows: Rows,
    bias_rows: Rows,
    lse_rows: Rows,
    has_all_keys: tl.tensor,
    stats: Statistics,
    call: Call,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Gives each row whose best bias is beyond `LARGE_BIAS` a `score_base`, and an `lse_log2` relative to that.

    A finite mask value makes such rows. The base is the row's top score. The row lies in partial blocks only, so full
    ones need not subtract it. Most programs end at once.
    """
    sizes = call.sizes
    seq, head, tile = query_tile(tl.program_id(0), call.scheduler, sizes, call.seqlens, None, BLOCK_M)
    if call.seqlens.sequences is not None:  # noqa: SIM102
        if tile < 0:
            return
    row = tile * BLOCK_M
    start = TileOffset(seq, head, row, row * 0)
    lse_log2 = load_row_stat(stats.lse_log2, stats, start, call, BLOCK_M)
    # Where sinks or keys elsewhere keep the log-sum-exp near 0, it holds the sum well enough.
    is_large = (lse_log2 < float("inf")) & (tl.abs(lse_log2) > LARGE_BIAS)
    if tl.max(is_large.to(tl.int32)) != 0:
        queries = row + tl.arange(0, BLOCK_M)
        q = load_tile(select_queries(q_rows, seq, head), row, seq.len_q, BLOCK_M, DIM)
        score_base, row_sum = tl.full([BLOCK_M], NO_MAX, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        if call.sinks is not None:
            sink = per_head(call.sinks, seq.batch, head)
            score_base = tl.maximum(score_base, sink)
            row_sum = tl.exp(sink - score_base)
        max_bias = tl.full([BLOCK_M], -float("inf"), tl.float32)
        block_range = key_block_range(row, call.band, seq, BLOCK_M, BLOCK_N)
        for block in loop_range(block_range.first, block_range.stop):
            col = block * BLOCK_N
            offset, mask = TileOffset(seq, head, row, col), DenseMask(bias_rows, None)
            bias, entry = tl.zeros([BLOCK_M, BLOCK_N], tl.float32), BlockEntry(block, True)
            bias = apply_masks(bias, offset, mask, entry, block_range, call, False, score_index, apply_dense)
            k = load_kv(k_rows, seq, head // sizes.group, col, call, BLOCK_N, DIM)
            qk = dot(q, k.T, None, PRECISION)
            scores = score_mod(qk, score_index(qk, offset, call), call, False, precise_tanh)[0]
            scores = scores * call.scaling.pre_bias_scale + bias
            new_max = tl.maximum(score_base, tl.max(scores, 1))
            row_sum = row_sum * tl.exp(score_base - new_max) + tl.sum(tl.exp(scores - new_max[:, None]), 1)
            score_base = new_max
            max_bias = tl.maximum(max_bias, tl.max(bias, 1))
        is_large &= (tl.abs(max_bias) > LARGE_BIAS) & (row_sum > 0)
        # What the log-sum-exp holds beyond this sum and its own rounding is the share of keys elsewhere.
        lse = tl.load(row_pointers(lse_rows, seq, head, queries), is_large, 0.0)
        has_other_keys = (has_all_keys == 0) & (lse - score_base - tl.log(row_sum) > tl.abs(lse) * 2.0**-21)
        lse_log2 = tl.where(has_other_keys, (lse - score_base) * LOG2_E, tl.log2(row_sum))
        tl.store(row_stat_pointers(stats.score_base, stats, start, call, BLOCK_M), score_base, is_large)
        tl.store(row_stat_pointers(stats.lse_log2, stats, start, call, BLOCK_M), lse_log2, is_large)


def correct_large_bias_rows(
    builder: PassBuilder, params: BwdRefs, bias: TensorRef, stats: Statistics, config: KernelConfig
) -> None:
    fwd, device = params.forward._replace(dropout=None), builder.device
    scheduler = query_scheduler(fwd, config.block_m, config, device)
    tensors = map(rows, (fwd.q, fwd.k, bias, params.outputs.lse))
    args = (*tensors, int(params.has_all_keys), stats, describe_call(fwd, scheduler))
    constants = (fwd.q.shape[3], config.block_m, config.block_m, precision(fwd, config, device))
    options = ("num_warps", config.warps), ("num_stages", 1)
    builder.add(Launch(recompute_large_bias_lse, scheduler.tiles, args, constants, options))
