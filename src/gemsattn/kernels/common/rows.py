"""Strided `(B, H, L, D)` tensors, and where a head's or a sequence's rows begin in one."""

from typing import NamedTuple

import triton
import triton.language as tl

from .sequences import Sequence


class Rows(NamedTuple):
    """A tensor whose last stride is 1, and whose rows start on `row_alignment` bytes."""

    base: tl.tensor
    batch_stride: int
    head_stride: int
    row_stride: int


@triton.jit
def select_head(rows: Rows, batch: tl.tensor, head: tl.tensor) -> Rows:
    base = rows.base + batch.to(tl.int64) * rows.batch_stride + head.to(tl.int64) * rows.head_stride
    return Rows(base, rows.batch_stride, rows.head_stride, rows.row_stride)


@triton.jit
def _from_row(rows: Rows, row: tl.tensor) -> Rows:
    base = rows.base + tl.cast(row, tl.int64) * rows.row_stride
    return Rows(base, rows.batch_stride, rows.head_stride, rows.row_stride)


@triton.jit
def select_queries(rows: Rows, seq: Sequence, head: tl.tensor) -> Rows:
    return _from_row(select_head(rows, seq.batch, head), seq.q_start)


@triton.jit
def select_keys(rows: Rows, seq: Sequence, head: tl.tensor) -> Rows:
    return _from_row(select_head(rows, seq.k_batch, head), seq.k_start)
