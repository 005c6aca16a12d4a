"""The kernels that write the rows which no attention kernel does: zeros outside all sequences, NaN in malformed ones.

The rows are filled after the main kernels, which may have written anything to those of a malformed sequence.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from ...core.layout import TensorRef
from ...core.params import FwdRefs
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ..common.band import Band
from ..common.seqlen_info import SeqlenInfo, Sizes, load_clamped, sequence_at
from . import arguments
from .malformed import PAGES_AT_ONCE, has_bad_lengths, has_bad_offsets, has_bad_pages
from .tiles import Rows, loop_range, padded, select_head, store_tile

ROWS_AT_ONCE, SEQUENCES_AT_ONCE = tl.constexpr(16), tl.constexpr(512)


class FillTarget(NamedTuple):
    rows: Rows
    cu_seqlens: tl.tensor | None  # if it is packed
    heads: int
    height: int
    lse: tl.tensor | None  # may be null


@triton.jit
def _fill(
    target: FillTarget,
    batch: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    value: tl.tensor,
    lse_value: tl.tensor,
    program: tl.tensor,
    programs: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Writes this program's share of some rows, in all heads."""
    blocks = tl.cdiv(stop - start, ROWS_AT_ONCE) * target.heads
    for i in loop_range(0, tl.cdiv(blocks - program, programs)):
        block = i * programs + program
        head, row = block % target.heads, start + block // target.heads * ROWS_AT_ONCE
        tile = tl.zeros([ROWS_AT_ONCE, padded(DIM)], tl.float32) + value
        store_tile(select_head(target.rows, batch, head), row, stop, tile, DIM)
        if target.lse is not None:
            queries = row + tl.arange(0, ROWS_AT_ONCE)
            first = (batch * target.heads + head).to(tl.int64) * target.height
            tl.store(target.lse + first + queries, lse_value, (queries < stop) & (target.lse.to(tl.int64) != 0))


@triton.jit
def _fill_packed(
    target: FillTarget, sequences: tl.tensor, is_malformed: tl.tensor, empty_lse: tl.tensor, DIM: tl.constexpr
) -> None:
    """Zeroes the rows before the first sequence and after the last, or fills all rows with NaN if `is_malformed`."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    first = tl.where(is_malformed, 0, load_clamped(target.cu_seqlens, 0, target.height))
    last = tl.where(is_malformed, 0, load_clamped(target.cu_seqlens + sequences, 0, target.height))
    value, lse_value = tl.where(is_malformed, float("nan"), 0.0), tl.where(is_malformed, float("nan"), empty_lse)
    zero = first * 0
    for side in loop_range(0, 2):
        start, stop = tl.where(side == 0, zero, last), tl.where(side == 0, first, target.height)
        _fill(target, zero, start, stop, value, lse_value, program, programs, DIM)


@triton.jit
def _check_sequences(sequences: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo) -> tuple[tl.tensor, tl.tensor]:
    """Says whether any sequence has bad query offsets, and whether any has bad lengths."""
    bad_offsets, bad_lengths = tl.zeros([SEQUENCES_AT_ONCE], tl.int32), tl.zeros([SEQUENCES_AT_ONCE], tl.int32)
    for chunk in loop_range(0, tl.cdiv(sequences, SEQUENCES_AT_ONCE)):
        batch = tl.minimum(chunk * SEQUENCES_AT_ONCE + tl.arange(0, SEQUENCES_AT_ONCE), sequences - 1)
        if seqlens.cu_seqlens_q is not None:
            bad_offsets |= has_bad_offsets(seqlens.cu_seqlens_q + batch, sizes.len_q).to(tl.int32)
        bad_lengths |= has_bad_lengths(batch, sizes, seqlens).to(tl.int32)
    return tl.max(bad_offsets, 0) != 0, tl.max(bad_lengths, 0) != 0


@triton.jit
def fill_output_rows(
    out: FillTarget, empty_lse: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo, band: Band, DIM: tl.constexpr
) -> None:
    """Fills the output and the log-sum-exp.

    A malformed sequence leaves the others as they are. But with bad query offsets, no row has a sure owner.
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    any_bad_offsets, any_bad_lengths = _check_sequences(seqlens.sequences, sizes, seqlens)
    if out.cu_seqlens is not None:
        _fill_packed(out, seqlens.sequences, any_bad_offsets, empty_lse, DIM)
    num_to_check = seqlens.sequences if seqlens.pages is not None else tl.where(any_bad_lengths, seqlens.sequences, 0)
    for i in loop_range(0, tl.cdiv(num_to_check - program, programs)):
        batch = i * programs + program
        seq = sequence_at(batch, sizes, seqlens)
        has_bad_page = has_bad_pages(seq, seqlens.pages, band, tl.arange(0, PAGES_AT_ONCE), None)
        if has_bad_lengths(batch, sizes, seqlens) | has_bad_page:
            out_batch, start, stop = batch, batch * 0, batch * 0 + out.height
            if out.cu_seqlens is not None:
                out_batch, start = batch * 0, load_clamped(out.cu_seqlens + batch, 0, out.height)
                stop = load_clamped(out.cu_seqlens + batch + 1, start, out.height)
            _fill(out, out_batch, start, stop, float("nan"), float("nan"), batch * 0, 1, DIM)


@triton.jit
def fill_gradient_rows(
    first: FillTarget,
    second: FillTarget,
    third: FillTarget,
    sizes: Sizes,
    seqlens: SeqlenInfo,
    FIRST_DIM: tl.constexpr,
    SECOND_DIM: tl.constexpr,
    THIRD_DIM: tl.constexpr,
) -> None:
    """Fills packed gradients. One malformed sequence makes all rows NaN, since its keys may be those of any other."""
    any_bad_offsets, any_bad_lengths = _check_sequences(seqlens.sequences, sizes, seqlens)
    is_malformed = any_bad_offsets | any_bad_lengths
    _fill_packed(first, seqlens.sequences, is_malformed, 0.0, FIRST_DIM)
    if SECOND_DIM is not None:
        _fill_packed(second, seqlens.sequences, is_malformed, 0.0, SECOND_DIM)
        _fill_packed(third, seqlens.sequences, is_malformed, 0.0, THIRD_DIM)


def _target(tensor: TensorRef, cu_seqlens: TensorRef | None, lse: TensorRef | None = None) -> FillTarget:
    return FillTarget(arguments.rows(tensor), cu_seqlens, tensor.shape[1], tensor.shape[2], lse)


def fill_output(
    builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef, caps_len_q: bool = False
) -> None:
    """Adds the last launch of a forward with sequences. With `caps_len_q` that forward left out the overlong ones."""
    if not params.has_sequences or (params.query_sequences is not None and params.query_sequences.leaves_longer):
        return
    sequences = arguments.sizes(params), arguments.seqlens(params, caps_len_q), arguments.band(params)
    args = _target(out, params.query_offsets, lse), params.empty_lse, *sequences
    builder.add(Launch(fill_output_rows, builder.device.multiprocessors, args, (out.shape[3],)))


def fill_gradients(builder: PassBuilder, params: FwdRefs, grads: Sequence[tuple[TensorRef, TensorRef]]) -> None:
    """Adds one launch for one or three packed gradients, each given with its offsets."""
    absent = [None] * (3 - len(grads))
    args = (*(_target(*grad) for grad in grads), *absent, arguments.sizes(params), arguments.seqlens(params))
    dims = (*(grad.shape[3] for grad, _ in grads), *absent)
    builder.add(Launch(fill_gradient_rows, builder.device.multiprocessors, args, dims))
