"""The private names of Triton that we rely on. Each is looked up when it is needed, and Triton imported then."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from .launch import TensorMap

_PTXAS = "TRITON_PTXAS_PATH"


def _names_in(code: CodeType) -> Iterator[str]:
    """Before Python 3.12 a comprehension has code of its own."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def hash_callees_first(function: Any) -> None:
    """Triton 3.6's hash of a function depends on which callees it has hashed already, and so on the order of a
    program's calls. A second process would miss the cache on disk."""
    from triton.runtime.jit import JITCallable

    if function.hash is None:
        for name in _names_in(function.fn.__code__):
            if isinstance(callee := function.__globals__.get(name), JITCallable) and callee is not function:
                hash_callees_first(callee)
        hash(function)


def hash_triton() -> None:
    """The key of every binary covers Triton's own library, which has hundreds of MB. Triton keeps the result."""
    from triton.runtime.cache import triton_key

    triton_key()


@contextlib.contextmanager
def without_inductors_ptxas() -> Iterator[None]:
    """Inductor points the whole process at PyTorch's ptxas as soon as it compiles. Our binaries, and their keys on
    disk, must not depend on whether it has, so Triton gets its own back for the while. A user's choice stays."""
    path = os.environ.get(_PTXAS)
    if path is None or not Path(path).is_relative_to(Path(torch.__file__).absolute().parent):
        yield
        return
    from triton.backends.nvidia.compiler import get_ptxas_version

    del os.environ[_PTXAS]
    get_ptxas_version.cache_clear()
    try:
        yield
    finally:
        os.environ[_PTXAS] = path
        get_ptxas_version.cache_clear()


def hopper_ptxas_version() -> str:
    """Returns it as in "12.8"."""
    from triton.backends.nvidia.compiler import get_ptxas

    with without_inductors_ptxas():
        return str(get_ptxas(90).version)


@functools.cache
def _unchecked_descriptor() -> Any:
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    class Unchecked(TensorDescriptor):  # type: ignore[misc]
        def __post_init__(self) -> None:
            """Triton's checks refuse the strides of a packed tensor, which wrap around. The driver makes its own."""

    return Unchecked


def tensor_descriptor(tensor_map: TensorMap, base: Tensor) -> Any:
    """Returns a tensor map in the form that Triton's compiler and launcher take."""
    from triton.experimental.gluon.language import NVMMASharedLayout

    layout = NVMMASharedLayout(tensor_map.swizzle, 8 * base.itemsize, rank=len(tensor_map.block))
    return _unchecked_descriptor()(base, tensor_map.shape, tensor_map.strides, list(tensor_map.block), layout)


def type_name(value: float | torch.dtype | TensorMap) -> str:
    """Names the type of a kernel's argument as a signature does. A dtype stands for a pointer to it."""
    from triton.runtime.jit import mangle_type

    if isinstance(value, TensorMap):
        return mangle_type(tensor_descriptor(value, torch.empty(0, dtype=value.base.dtype, device="meta")))
    return mangle_type(torch.empty(0, dtype=value, device="meta") if isinstance(value, torch.dtype) else value)


def kernel_source(kernel: Any, signature: dict[str, Any], constants: dict[tuple[int, ...], Any]) -> Any:
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as Source
    else:
        from triton.compiler import ASTSource as Source

    return Source(kernel, signature, constants)
