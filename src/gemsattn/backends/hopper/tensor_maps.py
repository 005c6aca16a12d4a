"""The TMA descriptors through which the Hopper kernels read and write."""

import math
from typing import NamedTuple

from ...core.layout import TensorRef, leading_strides
from ...core.params import FwdRefs
from ...runtime.launch import TensorMap
from ..common.masking import WORD
from .backward_producer import QUERIES
from .pipeline import ROWS
from .tma_coordinates import VIRTUAL_ROWS

_ROWS, _QUERIES, _VIRTUAL_ROWS = ROWS.value, QUERIES.value, VIRTUAL_ROWS.value


def _tensor_map(tensor: TensorRef, block: int, width: int, packed: bool) -> TensorMap:
    """Returns the descriptor of a `(B, H, L, D)` tensor. `tma_coordinates` explains that of a packed one."""
    _, heads, length, dim = shape = tensor.shape
    _, head_stride, row_stride = strides = leading_strides(tensor)
    if not packed:
        return TensorMap(tensor, shape, (*strides, 1), (1, 1, block, width), min(128, width * tensor.dtype.itemsize))
    ragged_shape = _VIRTUAL_ROWS + 1, length + 1, heads, _VIRTUAL_ROWS, dim
    ragged_strides = 2**64 // _VIRTUAL_ROWS - row_stride, row_stride, head_stride, row_stride, 1
    return TensorMap(tensor, ragged_shape, ragged_strides, (1, 1, 1, block, width), 128)


class TensorMaps(NamedTuple):
    """Makes one call's descriptors. TMA reads zeros for the columns that a tensor lacks, and does not write them."""

    params: FwdRefs
    box: int  # the width of a TMA box

    def of_queries(self, tensor: TensorRef) -> TensorMap:
        return _tensor_map(tensor, _ROWS, self.box, self.params.query_offsets is not None)

    def of_keys(self, tensor: TensorRef, keys: int = _ROWS) -> TensorMap:
        return _tensor_map(tensor, keys, self.box, self.params.has_sequences and not self.params.has_cache)

    def of_pool(self, tensor: TensorRef, keys: int) -> TensorMap:
        """Describes keys or values whose blocks are loaded only if they lie within a sequence."""
        return _tensor_map(tensor, keys, self.box, False)

    def of_mask(self, keys: int) -> TensorMap | None:
        params = self.params
        if (mask := params.dense_mask) is None:
            return None
        is_bias = mask.dtype.is_floating_point
        columns, swizzle = (keys, min(128, keys * mask.dtype.itemsize)) if is_bias else (keys // WORD.value, 0)
        shape = params.batch, params.q.shape[1], params.longest[0], mask.shape[3]
        return TensorMap(mask, shape, (*leading_strides(mask), 1), (1, 1, _ROWS, columns), swizzle)

    def of_transposed(self, values: TensorRef, keys: int) -> TensorMap:
        return TensorMap(values, values.shape, values.strides, (1, 1, self.box, keys), keys)


def row_stat_map(array: TensorRef | None) -> TensorMap | None:
    return None if array is None else TensorMap(array, (math.prod(array.shape),), (1,), (_QUERIES,), 0)


def dq_accum_map(dq_accum: TensorRef, columns: int, block: tuple[int, int]) -> TensorMap:
    return TensorMap(dq_accum, (dq_accum.shape[0], columns), dq_accum.strides, block, 128)
