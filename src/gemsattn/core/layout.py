"""Allocating results, and meeting the kernels' two demands on memory: a last stride of 1, and aligned rows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORDS = {4: torch.int32, 8: torch.int64}


def empty_like_rows(tensor: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Rows of `dim` elements in the dimension order of `tensor`: callers `view` the result."""
    if tensor.shape[3] == dim:
        result = torch.empty_like(tensor, dtype=dtype)
        if result.stride(3) == 1:
            return result
    order = [*sorted(range(3), key=lambda axis: -tensor.stride()[axis]), 3]
    return torch.empty_permuted((*tensor.shape[:3], dim), order, dtype=dtype or tensor.dtype, device=tensor.device)


def is_addressable(tensor: Tensor) -> bool:
    """Whether the rows are as well aligned as a dense tensor's, which is all that the kernels assume."""
    batch, head, row, column = tensor.stride()
    dim, size, address = tensor.shape[3], tensor.element_size(), tensor.data_ptr()
    if (column != 1 and dim != 1) or tensor.is_neg():  # a lazy negation is not in memory
        return False
    if (address | (batch | head | row) * size) % 16 == 0:  # nearly always, and quickly seen
        return True
    batch, head, row = leading_strides(tensor)
    return (address | (batch | head | row) * size) % math.gcd(dim * size, 16) == 0


def leading_strides(tensor: Tensor) -> tuple[int, int, int]:
    """A dimension of size 1 may carry any stride; it counts as 0."""
    shape, strides = tensor.shape, tensor.stride()
    if 1 not in shape:
        return strides[0], strides[1], strides[2]
    return strides[0] * (shape[0] > 1), strides[1] * (shape[1] > 1), strides[2] * (shape[2] > 1)


def readable(tensor: Tensor) -> Tensor:
    """The tensor itself, unless its layout forces a copy."""
    return tensor if is_addressable(tensor) else empty_like_rows(tensor, tensor.shape[3]).copy_(tensor)


def writable(tensor: Tensor) -> Tensor:
    """The tensor itself, or a stand-in for `deliver` to copy from."""
    return tensor if is_addressable(tensor) else empty_like_rows(tensor, tensor.shape[3])


def deliver(written: Tensor, destination: Tensor) -> None:
    if written is not destination:
        destination.copy_(written)


def as_stored(mask: Tensor, len_k: int) -> Tensor:
    """A mask with size 1 wherever it broadcasts, except along the keys."""
    shape, strides = mask.shape, mask.stride()
    if 0 in strides or shape[3] != len_k:
        leading = [size if stride else 1 for size, stride in zip(shape[:3], strides, strict=False)]
        mask = mask[: leading[0], : leading[1], : leading[2]].expand(*leading, len_k)
    return mask


def has_aligned_rows(mask: Tensor) -> bool:
    """Whether every row can be read in whole 16-byte vectors, the last one included."""
    batch, head, row = strides = leading_strides(mask)
    size, length = mask.element_size(), mask.shape[3]
    if (mask.stride(3) != 1 and length != 1) or mask.is_neg() or (mask.data_ptr() | (batch | head | row) * size) % 16:
        return False
    if length * size % 16 == 0:
        return True
    last_row = mask.storage_offset() + sum(stride * (n - 1) for stride, n in zip(strides, mask.shape, strict=False))
    return (last_row + length) * size + -length * size % 16 <= mask.untyped_storage().nbytes()


def empty_with_padded_rows(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Rows padded to 16 elements, as PyTorch lays out a bias gradient."""
    return like.new_empty((*shape[:-1], (shape[-1] + 15) // 16 * 16))[..., : shape[-1]]


def _widest_word(matrix: Tensor) -> torch.dtype | None:
    """As which its rows can be viewed, if as any."""
    if matrix.stride(3) != 1 or matrix.is_neg():
        return None
    elements = math.gcd(matrix.shape[3], matrix.storage_offset(), *matrix.stride()[:3])
    return _WORDS.get(math.gcd(elements * matrix.element_size(), matrix.data_ptr(), 8))


def readable_bias(bias: Tensor, len_k: int) -> Tensor:
    bias = as_stored(bias, len_k)
    if has_aligned_rows(bias):
        return bias
    aligned, word = empty_with_padded_rows(bias, bias.shape), _widest_word(bias)
    if word is None:
        return aligned.copy_(bias)
    aligned.view(word).copy_(bias.view(word))  # PyTorch's strided copy works out an address for each element
    return aligned


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
