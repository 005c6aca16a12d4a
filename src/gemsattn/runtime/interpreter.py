"""A repair to Triton's interpreter, in force only while it runs our kernels."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def boolean_comparisons() -> Iterator[None]:
    """It broadcasts a comparison of scalars in the type of the operands, and Triton 3.9's refuses that as a mask."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    splat = interpreter_builder.create_splat

    def splat_as_it_is(result_type: Any, scalar: Any) -> Any:
        return splat(result_type, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    interpreter_builder.create_splat = splat_as_it_is
    try:
        yield
    finally:
        interpreter_builder.create_splat = splat
