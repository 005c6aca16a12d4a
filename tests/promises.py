"""Holds the interpreter to `tl.multiple_of`, which it ignores. On a GPU a false promise is a misaligned address."""

import numpy as np
from triton.runtime.interpreter import TensorHandle


def _checked(handle, key, values):
    """A run of consecutive elements needs the alignment only at its start."""
    handle.attr[key] = values
    if key == "tt.divisibility" and handle.dtype.is_ptr():
        addresses, size = np.atleast_1d(handle.data), max(1, handle.dtype.element_ty.primitive_bitwidth // 8)
        starts = np.diff(addresses, prepend=addresses[..., :1]) != size
        assert not (addresses[starts] % values[-1]).any(), f"a pointer is not aligned to {values[-1]} bytes"


def install():
    TensorHandle.set_attr = _checked
