"""Between the interpreter's tensors, numpy's arrays, and the floating-point formats that numpy lacks."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

TORCH_FLOATS = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}


def plain(value):
    """A constant or a scalar as Python's own, also within a list."""
    if isinstance(value, list | tuple | tl.tuple):
        return [plain(each) for each in value]
    if isinstance(value, tl.constexpr):
        return plain(value.value)
    return value.handle.data.item() if isinstance(value, tl.tensor) else value


def bits_type(dtype):
    return np.dtype(f"i{dtype.primitive_bitwidth // 8}")


def bits(tensor):
    return np.ascontiguousarray(tensor.handle.data).view(bits_type(tensor.dtype))


def from_bits(array, dtype):
    data = array.copy().view(_get_np_dtype(dtype))
    return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def scalar(value, dtype):
    return tl.tensor(TensorHandle(np.array([value], _get_np_dtype(dtype)), dtype), dtype)


def to_floats(array, dtype):
    return torch.from_numpy(array.copy().view(bits_type(dtype))).view(TORCH_FLOATS[dtype]).float()


def rounded(floats, dtype):
    """The bits of the nearest `dtype`."""
    return floats.to(TORCH_FLOATS[dtype]).view(getattr(torch, f"int{dtype.primitive_bitwidth}")).numpy()
