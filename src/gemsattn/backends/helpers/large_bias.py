"""What only the backward of a call with a bias needs, for both families."""

import triton
import triton.language as tl

from ...core.layout import TensorRef
from ...core.params import BwdRefs
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ...runtime.tables.config import KernelConfig
from ..common.block_mask import as_bias
from ..common.block_range import key_span
from ..common.call import Call
from ..common.masking import mask_by_query
from ..common.score_mod import per_head
from ..common.seqlen_info import Corner
from ..common.softmax import LOG2_E, NO_SHIFT
from ..common.tile_scheduler import query_tile
from .arguments import describe_call, precision, query_schedule, rows
from .classify_mask import FAR
from .kv_loads import load_keys
from .scores import apply_extra_masks, load_bias, unmasked_scores
from .statistics import Statistics, load_statistic, row_pointers, statistic_pointers
from .tiles import Rows, dot, load_tile, select_queries, steps


@triton.jit
def remeasure_far_rows(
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
    """A row whose best bias is `FAR` from 0, as a finite fill is, gets its top score as its origin, and a new shift.

    Such a row lies in partial blocks only, so the others need not know of origins. Most programs end at once.
    """
    sizes = call.sizes
    seq, head, tile = query_tile(tl.program_id(0), call.schedule, sizes, call.extents, None, BLOCK_M)
    if call.extents.sequences is not None:  # noqa: SIM102
        if tile < 0:
            return
    row = tile * BLOCK_M
    start = Corner(seq, head, row, row * 0)
    shift = load_statistic(stats.shift, stats, start, call, BLOCK_M)
    # Where sinks or keys elsewhere keep the log-sum-exp near 0, it holds the sum well enough.
    far = (shift < float("inf")) & (tl.abs(shift) > FAR)
    if tl.max(far.to(tl.int32)) != 0:
        queries = row + tl.arange(0, BLOCK_M)
        q = load_tile(select_queries(q_rows, seq, head), row, seq.len_q, BLOCK_M, DIM)
        origin, total = tl.full([BLOCK_M], NO_SHIFT, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        if call.sinks is not None:
            sink = per_head(call.sinks, seq.batch, head)
            origin = tl.maximum(origin, sink)
            total = tl.exp(sink - origin)
        top_bias = tl.full([BLOCK_M], -float("inf"), tl.float32)
        span = key_span(row, call.band, seq, BLOCK_M, BLOCK_N)
        for block in steps(span.first, span.stop):
            col = block * BLOCK_N
            corner = Corner(seq, head, row, col)
            bias = as_bias(load_bias(bias_rows, corner, queries, BLOCK_N), call.false_value)
            bias = apply_extra_masks(bias, corner, queries, call, False)
            bias = mask_by_query(bias, queries, col, tl.arange(0, BLOCK_N), call.band, seq)
            k = load_keys(k_rows, seq, head // sizes.group, col, call, BLOCK_N, DIM)
            product = dot(q, k.T, None, PRECISION)
            scores = unmasked_scores(product, corner, call, False) * call.scaling.unit + bias
            top = tl.maximum(origin, tl.max(scores, 1))
            total = total * tl.exp(origin - top) + tl.sum(tl.exp(scores - top[:, None]), 1)
            origin = top
            top_bias = tl.maximum(top_bias, tl.max(bias, 1))
        far &= (tl.abs(top_bias) > FAR) & (total > 0)
        # What the log-sum-exp holds beyond this sum and its own rounding is the share of keys elsewhere.
        lse = tl.load(row_pointers(lse_rows, seq, head, queries), far, 0.0)
        is_shared = (has_all_keys == 0) & (lse - origin - tl.log(total) > tl.abs(lse) * 2.0**-21)
        shift = tl.where(is_shared, (lse - origin) * LOG2_E, tl.log2(total))
        tl.store(statistic_pointers(stats.origin, stats, start, call, BLOCK_M), origin, far)
        tl.store(statistic_pointers(stats.shift, stats, start, call, BLOCK_M), shift, far)


def correct_large_bias_rows(
    builder: PassBuilder, params: BwdRefs, bias: TensorRef, stats: Statistics, tiles: KernelConfig
) -> None:
    call, device = params.forward._replace(dropout=None), builder.device
    order = query_schedule(call, tiles.block_m, tiles, device)
    tensors = map(rows, (call.q, call.k, bias, params.outputs.lse))
    args = (*tensors, int(params.has_all_keys), stats, describe_call(call, order))
    constants = (call.q.shape[3], tiles.block_m, tiles.block_m, precision(call, tiles, device))
    builder.add(
        Launch(remeasure_far_rows, order.tiles, args, constants, (("num_warps", tiles.warps), ("num_stages", 1)))
    )
