"""Splitting a head dim in two, where that pads less than one tile does, as 96 = 64 + 32."""

import triton
import triton.language as tl

from ..helpers.tiles import Rows, padded


@triton.constexpr_function
def splits_forward(dim: int, block_m: int, is_float8: bool) -> bool:
    """Says whether a forward splits its head dims.

    Padding costs decoding shared memory and products. Taller tiles use wgmma instead, unless that would pad to 1024.
    """
    return (block_m < 64 or dim > 512) and not is_float8


@triton.constexpr_function
def first_split_width(dim: int) -> int:
    """Returns the first split's columns: all of them where a second gains little or nothing.

    A load takes its rows' alignment from its width, so the whole must be as well aligned as the split.
    """
    half = padded(dim) // 2
    return half if half >= 64 and dim % 8 == 0 and padded(dim - half) < half else dim


@triton.jit
def from_column(rows: Rows, COLUMN: tl.constexpr) -> Rows:
    return Rows(rows.base + COLUMN, rows.batch_stride, rows.head_stride, rows.row_stride)


@triton.jit
def side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Concatenates two tiles along their columns. Zeros make `right` as wide as `left`."""
    if right.shape[1] < left.shape[1]:
        joined = side_by_side(left, side_by_side(right, tl.zeros_like(right)))
    else:
        joined = tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])
    return joined
