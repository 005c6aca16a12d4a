"""Writing what no attention kernel does: zeros outside all packed sequences, NaN in malformed ones, a tile counter.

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
from .malformed import has_bad_lengths, has_bad_offsets, has_bad_pages
from .tiles import Rows, padded, select_head, steps, store_tile

ROWS_AT_ONCE, SEQUENCES_AT_ONCE = tl.constexpr(16), tl.constexpr(512)


class Target(NamedTuple):
    rows: Rows
    offsets: tl.tensor | None  # if it is packed
    heads: int
    height: int
    lse: tl.tensor | None  # may be null


@triton.jit
def _fill(
    target: Target,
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
    for turn in steps(0, tl.cdiv(blocks - program, programs)):
        block = turn * programs + program
        head, row = block % target.heads, start + block // target.heads * ROWS_AT_ONCE
        tile = tl.zeros([ROWS_AT_ONCE, padded(DIM)], tl.float32) + value
        store_tile(select_head(target.rows, batch, head), row, stop, tile, DIM)
        if target.lse is not None:
            queries, first = (
                row + tl.arange(0, ROWS_AT_ONCE),
                (batch * target.heads + head).to(tl.int64) * target.height,
            )
            tl.store(target.lse + first + queries, lse_value, (queries < stop) & (target.lse.to(tl.int64) != 0))


@triton.jit
def _fill_packed(
    target: Target, sequences: tl.tensor, is_void: tl.tensor, empty_lse: tl.tensor, DIM: tl.constexpr
) -> None:
    """Zeroes the rows before the first sequence and after the last, or fills all rows with NaN if `is_void`."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    first = tl.where(is_void, 0, load_clamped(target.offsets, 0, target.height))
    last = tl.where(is_void, 0, load_clamped(target.offsets + sequences, 0, target.height))
    value, lse_value, zero = tl.where(is_void, float("nan"), 0.0), tl.where(is_void, float("nan"), empty_lse), first * 0
    for side in steps(0, 2):
        start, stop = tl.where(side == 0, zero, last), tl.where(side == 0, first, target.height)
        _fill(target, zero, start, stop, value, lse_value, program, programs, DIM)


@triton.jit
def _survey(sequences: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo) -> tuple[tl.tensor, tl.tensor]:
    """Says whether any sequence has bad query offsets, and whether any has bad lengths."""
    offsets, lengths = tl.zeros([SEQUENCES_AT_ONCE], tl.int32), tl.zeros([SEQUENCES_AT_ONCE], tl.int32)
    for chunk in steps(0, tl.cdiv(sequences, SEQUENCES_AT_ONCE)):
        batch = tl.minimum(chunk * SEQUENCES_AT_ONCE + tl.arange(0, SEQUENCES_AT_ONCE), sequences - 1)
        if seqlens.query_offsets is not None:
            offsets |= has_bad_offsets(seqlens.query_offsets + batch, sizes.len_q).to(tl.int32)
        lengths |= has_bad_lengths(batch, sizes, seqlens).to(tl.int32)
    return tl.max(offsets, 0) != 0, tl.max(lengths, 0) != 0


@triton.jit
def fill_output_rows(
    out: Target, empty_lse: tl.tensor, sizes: Sizes, seqlens: SeqlenInfo, band: Band, DIM: tl.constexpr
) -> None:
    """A malformed sequence leaves the others as they are. But with bad query offsets, no row has a sure owner."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    any_bad_offsets, any_bad_lengths = _survey(seqlens.sequences, sizes, seqlens)
    if out.offsets is not None:
        _fill_packed(out, seqlens.sequences, any_bad_offsets, empty_lse, DIM)
    suspects = seqlens.sequences if seqlens.pages is not None else tl.where(any_bad_lengths, seqlens.sequences, 0)
    for turn in steps(0, tl.cdiv(suspects - program, programs)):
        batch = turn * programs + program
        seq = sequence_at(batch, sizes, seqlens)
        if has_bad_lengths(batch, sizes, seqlens) | has_bad_pages(seq, seqlens.pages, band):
            entry, start, stop = batch, batch * 0, batch * 0 + out.height
            if out.offsets is not None:
                entry, start = batch * 0, load_clamped(out.offsets + batch, 0, out.height)
                stop = load_clamped(out.offsets + batch + 1, start, out.height)
            _fill(out, entry, start, stop, float("nan"), float("nan"), batch * 0, 1, DIM)


@triton.jit
def fill_gradient_rows(
    first: Target,
    second: Target,
    third: Target,
    sizes: Sizes,
    seqlens: SeqlenInfo,
    FIRST_DIM: tl.constexpr,
    SECOND_DIM: tl.constexpr,
    THIRD_DIM: tl.constexpr,
) -> None:
    """One malformed sequence voids all rows, since its keys may be those of any other."""
    any_bad_offsets, any_bad_lengths = _survey(seqlens.sequences, sizes, seqlens)
    is_void = any_bad_offsets | any_bad_lengths
    _fill_packed(first, seqlens.sequences, is_void, 0.0, FIRST_DIM)
    if SECOND_DIM is not None:
        _fill_packed(second, seqlens.sequences, is_void, 0.0, SECOND_DIM)
        _fill_packed(third, seqlens.sequences, is_void, 0.0, THIRD_DIM)


def _target(tensor: TensorRef, offsets: TensorRef | None, lse: TensorRef | None = None) -> Target:
    return Target(arguments.rows(tensor), offsets, tensor.shape[1], tensor.shape[2], lse)


def fill_output(builder: PassBuilder, params: FwdRefs, out: TensorRef, lse: TensorRef, bounded: bool = False) -> None:
    """States the last launch of a forward with sequences. If it was `bounded`, it left out those of excess length."""
    if not params.has_sequences or (params.query_sequences is not None and params.query_sequences.leaves_longer):
        return
    sequences = arguments.sizes(params), arguments.seqlens(params, bounded), arguments.band(params)
    args = _target(out, params.query_offsets, lse), params.empty_lse, *sequences
    builder.add(Launch(fill_output_rows, builder.device.multiprocessors, args, (out.shape[3],)))


def fill_gradients(builder: PassBuilder, params: FwdRefs, grads: Sequence[tuple[TensorRef, TensorRef]]) -> None:
    """States one launch for one or three packed gradients, each given with its offsets."""
    absent = [None] * (3 - len(grads))
    args = (*(_target(*grad) for grad in grads), *absent, arguments.sizes(params), arguments.seqlens(params))
    dims = (*(grad.shape[3] for grad, _ in grads), *absent)
    builder.add(Launch(fill_gradient_rows, builder.device.multiprocessors, args, dims))
