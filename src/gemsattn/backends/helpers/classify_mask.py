"""The first pre-pass over a dense mask or a bias, which classifies each word: 32 keys of one query.

A class is 0 if the word is empty, -1 if it is full, and anything else if it is partial. A bool mask's bits are such
classes already. `build_block_mask` goes on from there.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...core.layout import TensorRef, as_stored, has_aligned_rows
from ...core.params import FwdRefs
from ...runtime.launch import Launch
from ...runtime.passes import PassBuilder
from ..common.masking import WORD
from .arguments import rows
from .tiles import Rows, RowsShape, load_columns, loop_range, row_block_at, select_head

# A program of a memory-bound kernel reads 8 KB at a time.
_ROWS, _PACKED_KEYS, _BIAS_ELEMENTS = 16, 512, 4096
_VECTOR = 4  # words: TMA moves 16 bytes or more
_KEYS_PER_VECTOR = _VECTOR * WORD.value

# A key with a bias this low has no weight, unless its row has nothing much better.
MASKED_BIAS = tl.constexpr(-65504.0)
# A row whose best bias is further than this from 0 loses its sum in a float32 log-sum-exp.
LARGE_BIAS = tl.constexpr(4096.0)
EMPTY, PARTIAL, FULL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(-1)


@triton.jit
def _store_classes(
    class_rows: Rows, row: tl.tensor, col: tl.tensor, classes: tl.tensor, wanted: tl.tensor, shape: RowsShape
) -> None:
    rows, words = row + tl.arange(0, classes.shape[0]), col // WORD + tl.arange(0, classes.shape[1])
    pointers = class_rows.base + rows[:, None] * class_rows.row_stride + words[None, :]
    inside = ((rows < shape.rows) & wanted)[:, None] & (words < tl.cdiv(shape.columns, 4 * WORD) * 4)
    tl.store(pointers, classes, inside)


@triton.jit
def _pack(fields: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Joins fields of WIDTH bits into words."""
    fields = fields.to(tl.int32).reshape(fields.shape[0], fields.shape[1] * WIDTH // WORD, WORD // WIDTH)
    return tl.sum(fields << (tl.arange(0, WORD // WIDTH) * WIDTH)[None, None, :], 2)


@triton.jit
def _nibbles(quads: tl.tensor) -> tl.tensor:
    """Returns a bit for each of four bytes. Byte by byte, the arithmetic would take as long as the loads."""
    nonzero = (((quads & 0x7F7F7F7F) + 0x7F7F7F7F) | quads) & 0x80808080
    return (nonzero.to(tl.uint64) * 0x00204081).to(tl.uint32) >> 28


@triton.jit
def pack_mask(
    mask_rows: Rows, bit_rows: Rows, shape: RowsShape, vectorised: tl.tensor, ROWS: tl.constexpr, KEYS: tl.constexpr
) -> None:
    """Packs a block of a bool mask's bytes into bits."""
    chunks = tl.cdiv(shape.columns, KEYS)
    batch, head, row = row_block_at(tl.program_id(0) // chunks, shape, ROWS)
    col = tl.program_id(0) % chunks * KEYS
    mask_rows, bit_rows = select_head(mask_rows, batch, head), select_head(bit_rows, batch, head)
    if vectorised:
        quad_rows = Rows(mask_rows.base.to(tl.pointer_type(tl.uint32)), 0, 0, mask_rows.row_stride // 4)
        quads = load_columns(quad_rows, row, col // 4, shape.rows, tl.cdiv(shape.columns, 4), ROWS, KEYS // 4, 16)
        _store_classes(bit_rows, row, col, _pack(_nibbles(quads), 4), True, shape)
    else:
        for start in range(KEYS // (4 * WORD)):
            first = col + start * (4 * WORD)
            flags = load_columns(mask_rows, row, first, shape.rows, shape.columns, ROWS, 4 * WORD, 1)
            _store_classes(bit_rows, row, first, _pack(flags != 0, 1), True, shape)


@triton.jit
def _classify_rows(
    bias_rows: Rows,
    class_rows: Rows,
    row: tl.tensor,
    shape: RowsShape,
    false_value: tl.tensor,
    floor: tl.tensor,
    if_zero: tl.constexpr,
    wanted: tl.tensor,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Writes the classes of the `wanted` rows, and returns each row's largest bias.

    A word is empty if no bias in it is above `floor`, and of class `if_zero` if all are 0.
    """
    ROWS: tl.constexpr = wanted.shape[0]
    running_max = tl.full([ROWS, KEYS // WORD], -float("inf"), tl.float32)
    next_bias = load_columns(bias_rows, row, row * 0, shape.rows, shape.columns, ROWS, KEYS, 16)
    for chunk in loop_range(0, tl.cdiv(shape.columns, KEYS)):
        col = chunk * KEYS
        bias = next_bias.to(tl.float32)
        next_bias = load_columns(bias_rows, row, col + KEYS, shape.rows, shape.columns, ROWS, KEYS, 16)
        if col + KEYS > shape.columns:
            bias = tl.where(tl.arange(0, KEYS)[None, :] < shape.columns - col, bias, -float("inf"))
        bias = bias.reshape(ROWS, KEYS // WORD, WORD)
        word_max, abs_sum = tl.max(bias, 2), tl.sum(tl.abs(bias), 2)  # the sum keeps a NaN, which the maximum drops
        if false_value is not None:  # nothing above it, and by the sum nothing below
            word_max = tl.where((word_max == false_value) & (abs_sum == -WORD * false_value), -float("inf"), word_max)
        classes = tl.where(abs_sum == 0, if_zero, tl.where((word_max > floor) | (abs_sum != abs_sum), PARTIAL, EMPTY))
        _store_classes(class_rows, row, col, classes.to(tl.int8), wanted, shape)
        running_max = tl.maximum(running_max, word_max)
    return tl.max(running_max, 1)


@triton.jit
def classify_bias(
    bias_rows: Rows,
    class_rows: Rows,
    shape: RowsShape,
    false_value: tl.tensor,
    floor: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    # From the end: a bias has often just been written, and that part is still in L2.
    batch, head, row = row_block_at(tl.num_programs(0) - 1 - tl.program_id(0), shape, ROWS)
    bias_rows, class_rows = select_head(bias_rows, batch, head), select_head(class_rows, batch, head)
    all_rows = tl.full([ROWS], 1, tl.int1)
    max_bias = _classify_rows(bias_rows, class_rows, row, shape, false_value, floor, FULL, all_rows, KEYS)
    # A row of nothing but masked biases may skip none. One with a large bias needs `score_base` in all its blocks.
    must_redo = ((max_bias > -float("inf")) & (max_bias < floor / 2)) | (max_bias > LARGE_BIAS)
    if tl.max(must_redo.to(tl.int32)) != 0:
        tl.debug_barrier()
        _classify_rows(bias_rows, class_rows, row, shape, false_value, -float("inf"), PARTIAL, must_redo, KEYS)


def _classes_shape(mask: TensorRef) -> tuple[int, ...]:
    return *mask.shape[:3], -(-mask.shape[3] // _KEYS_PER_VECTOR) * _VECTOR


def mask_bytes(builder: PassBuilder, mask: TensorRef, len_k: int) -> TensorRef:
    """Returns a bool mask as bytes whose keys are adjacent. Dimensions that broadcast get size 1."""
    mask = as_stored(mask, len_k)
    if mask.strides[3] != 1 and len_k > 1:
        copy = builder.scratch(mask.shape, torch.bool)
        builder.call(Tensor.copy_, copy, mask)
        mask = copy
    return mask.as_dtype(torch.uint8)


def mask_bits(builder: PassBuilder, mask: TensorRef, len_k: int, *, is_result: bool = False) -> TensorRef:
    """Packs a bool mask into bits, 32 keys to an int32."""
    source = mask_bytes(builder, mask, len_k)
    batch, heads, height, _ = source.shape
    bits = (builder.result if is_result else builder.scratch)(_classes_shape(source), torch.int32)
    args = (rows(source), rows(bits), RowsShape(heads, height, len_k), int(has_aligned_rows(source)))
    programs = batch * heads * -(-height // _ROWS) * -(-len_k // _PACKED_KEYS)
    builder.add(Launch(pack_mask, programs, args, (_ROWS, _PACKED_KEYS)))
    return bits


def bias_classes(builder: PassBuilder, params: FwdRefs, bias: TensorRef, few_rows: bool) -> TensorRef:
    """Adds the launch that classifies a bias, and returns the classes."""
    masking, block = params.masking, 1 if few_rows else _ROWS
    batch, heads, height, len_k = bias.shape
    classes = builder.scratch(_classes_shape(bias), torch.int8)
    # The kernel cannot tell whether a row's better keys lie inside a band, a mask or a sequence.
    limits = masking.left, masking.right, masking.mask, masking.segment_ids, params.key_sequences
    floor = MASKED_BIAS.value if all(limit is None for limit in limits) else -torch.inf
    args = (rows(bias), rows(classes), RowsShape(heads, height, len_k), masking.false_value, floor)
    builder.add(Launch(classify_bias, batch * heads * -(-height // block), args, (block, _BIAS_ELEMENTS // block)))
    return classes
