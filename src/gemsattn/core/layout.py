"""Where tensors lie in memory, and the kernels' two demands on that: a last stride of 1, and aligned rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

ROW_PADDING = 128  # each head, and each packed sequence, is padded to a multiple. No query block is larger

VECTOR = 16  # bytes of the widest load, and the alignment that TMA needs
_BIAS_PADDING = 16  # elements, as PyTorch pads the rows of a bias gradient


@dataclass(slots=True, eq=False)
class TensorRef:
    """Names a view of one of a pass's tensors. It has a layout but no address, so it serves every call of a layout."""

    slot: int  # the tensor's place among the pass's arguments and results
    offset: int  # in bytes from that tensor's address
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0  # the address modulo VECTOR
    is_neg: bool = False  # PyTorch has negated it lazily, which memory does not show
    ends_in_padding: bool = False  # the last row can be read in whole vectors although it does not fill them

    def narrow(self, axis: int, start: int, length: int) -> "TensorRef":
        step = start * self.strides[axis] * self.dtype.itemsize
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return replace(self, offset=self.offset + step, shape=shape, misalignment=(self.misalignment + step) % VECTOR)

    def as_dtype(self, dtype: torch.dtype) -> "TensorRef":
        """Names the same memory as another dtype of the same size."""
        layout = self.slot, self.offset, self.shape, self.strides
        return TensorRef(*layout, dtype, self.misalignment, self.is_neg, self.ends_in_padding)

    def in_memory(self, tensors: Sequence[Tensor | None]) -> Tensor:
        """Returns the view itself, given the tensors of one call."""
        base = tensors[self.slot]
        assert base is not None
        if base.requires_grad:
            base = base.detach()
        if base.dtype != self.dtype:
            base = base.view(self.dtype)
        if not self.offset and base.shape == self.shape and base.stride() == self.strides:
            return base
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset // self.dtype.itemsize)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def leading_strides(ref: TensorRef) -> tuple[int, int, int]:
    """Returns the batch, head and row strides. A dimension of size 1 may carry any stride; it counts as 0."""
    shape, strides = ref.shape, ref.strides
    return strides[0] if shape[0] > 1 else 0, strides[1] if shape[1] > 1 else 0, strides[2] if shape[2] > 1 else 0


def is_addressable(ref: TensorRef) -> bool:
    """Says whether the rows are as well aligned as a dense tensor's, which is all that the kernels assume."""
    batch, head, row, column = ref.strides
    dim, size = ref.shape[3], ref.dtype.itemsize
    if (column != 1 and dim != 1) or ref.is_neg:
        return False
    if (ref.misalignment | (batch | head | row) * size) % VECTOR == 0:  # nearly always, and quickly seen
        return True
    batch, head, row = leading_strides(ref)
    return (ref.misalignment | (batch | head | row) * size) % math.gcd(dim * size, VECTOR) == 0


def has_aligned_rows(mask: TensorRef) -> bool:
    """Says whether every row of a mask or a bias can be read in whole vectors, the last one included."""
    (batch, head, row), size, length = leading_strides(mask), mask.dtype.itemsize, mask.shape[3]
    if (mask.strides[3] != 1 and length != 1) or mask.is_neg or (mask.misalignment | (batch | head | row) * size) % 16:
        return False
    return length * size % VECTOR == 0 or mask.ends_in_padding


def ends_in_padding(tensor: Tensor) -> bool:
    """Says whether padded rows end inside a vector, and the storage has the rest of the last row's."""
    shape, strides, size = tensor.shape, tensor.stride(), tensor.itemsize
    if len(shape) < 2 or not (missing := -shape[-1] * size % VECTOR) or strides[-2] == shape[-1]:
        return False
    last = tensor.storage_offset() + sum(stride * (length - 1) for stride, length in zip(strides, shape, strict=True))
    return (last + 1) * size + missing <= tensor.untyped_storage().nbytes()


def as_stored(mask: TensorRef, len_k: int) -> TensorRef:
    """Gives a mask size 1 wherever it broadcasts, except along the keys."""
    shape, strides = mask.shape, mask.strides
    if 0 not in strides and shape[3] == len_k:
        return mask
    leading = [size if stride else 1 for size, stride in zip(shape[:3], strides, strict=False)]
    if shape[3] == len_k:
        return replace(mask, shape=(*leading, len_k))
    return replace(mask, shape=(*leading, len_k), strides=(*strides[:3], 0))


def padded_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape of a bias whose rows are padded to whole vectors."""
    return *shape[:-1], (shape[-1] + _BIAS_PADDING - 1) // _BIAS_PADDING * _BIAS_PADDING


def empty_with_padded_rows(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty(padded_shape(shape))[..., : shape[-1]]


def unexpanded(tensor: Tensor) -> Tensor:
    """Returns a view of size 1 in the dimensions along which a tensor is expanded."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def stored_copy(tensor: Tensor) -> Tensor:
    """Copies a tensor without filling in the dimensions along which it is expanded."""
    return unexpanded(tensor).clone().expand(tensor.shape)


def empty_like_rows(tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Allocates rows of `dim` elements in the dimension order of `tensor`: callers `view` the result."""
    if tensor.shape[3] == dim:
        result = torch.empty_like(tensor, dtype=dtype)
        if result.stride(3) == 1:
            return result
    order = [*sorted(range(3), key=lambda axis: -tensor.stride()[axis]), 3]
    return torch.empty_permuted((*tensor.shape[:3], dim), order, dtype=dtype or tensor.dtype, device=tensor.device)


def padded_length(rows: int, packed_sequences: int | None) -> int:
    """Returns the number of rows of a head's statistics, such as delta, once they are padded to `ROW_PADDING`."""
    slots = (
        (rows + ROW_PADDING - 1) // ROW_PADDING if packed_sequences is None else rows // ROW_PADDING + packed_sequences
    )
    return slots * ROW_PADDING
