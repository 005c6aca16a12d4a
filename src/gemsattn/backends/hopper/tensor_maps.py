"""The TMA descriptors through which the Hopper kernels read and write."""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from ...core.layout import leading_strides
from ...core.params import FwdParams
from ..common.dense_masks import WORD
from .gluon_compat import TensorDescriptor, gl
from .pipeline import ROWS
from .tiles import FAR
from .walking import QUERIES

_ROWS, _QUERIES, _FAR = ROWS.value, QUERIES.value, FAR.value


@functools.cache
def _layout(swizzle: int, element_size: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle, 8 * element_size, rank=rank)


def _blocks_of(tensor: Tensor, block: int, width: int, packed: bool) -> Any:
    """`backends.hopper.tiles` says how the descriptor of a packed tensor bounds its sequences."""
    _, heads, length, dim = shape = tensor.shape
    _, head_stride, row_stride = strides = leading_strides(tensor)
    size = tensor.element_size()
    if not packed:
        return TensorDescriptor(
            tensor, shape, [*strides, 1], [1, 1, block, width], _layout(min(128, width * size), size, 4)
        )
    bounds, steps = (
        [_FAR + 1, length + 1, heads, _FAR, dim],
        [2**64 // _FAR - row_stride, row_stride, head_stride, row_stride, 1],
    )
    return TensorDescriptor(tensor, bounds, steps, [1, 1, 1, block, width], _layout(128, size, 5))


class Blocks(NamedTuple):
    """Of one call's tensors. TMA fills the columns that a tensor lacks with zeros, and drops them on the way out."""

    params: FwdParams
    panel: int  # the width of a block

    def of_queries(self, tensor: Tensor) -> Any:
        return _blocks_of(tensor, _ROWS, self.panel, self.params.query_offsets is not None)

    def of_keys(self, tensor: Tensor, keys: int = _ROWS) -> Any:
        return _blocks_of(tensor, keys, self.panel, self.params.has_sequences and not self.params.has_cache)

    def of_mask(self, keys: int) -> Any:
        params = self.params
        if (mask := params.dense_mask) is None:
            return None
        size = mask.element_size()
        columns, swizzle = (keys, min(128, keys * size)) if mask.is_floating_point() else (keys // WORD.value, 0)
        shape = [params.batch, params.q.shape[1], params.longest[0], mask.shape[3]]
        strides = [*leading_strides(mask), 1]
        return TensorDescriptor(mask, shape, strides, [1, 1, _ROWS, columns], _layout(swizzle, size, 4))

    def of_transposed(self, values: Tensor, keys: int) -> Any:
        return TensorDescriptor(values, values.shape, values.stride(), [1, 1, self.panel, keys], _layout(keys, 1, 4))


def statistic_blocks(array: Tensor | None) -> Any:
    return None if array is None else TensorDescriptor(array, [array.numel()], [1], [_QUERIES], _layout(0, 4, 1))


def sum_blocks(dq_sum: Tensor, columns: int, block: list[int]) -> Any:
    return TensorDescriptor(dq_sum, [len(dq_sum), columns], dq_sum.stride(), block, _layout(128, 4, 2))
