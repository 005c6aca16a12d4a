"""All that the host code takes from Triton, its private names included.

Each name is looked up when it is used, so one that a release renames or a vendor's build lacks fails only that use.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from types import CodeType
from typing import Any

import torch
import triton
from torch import Tensor

from .launch import TensorMap

_PTXAS = "TRITON_PTXAS_PATH"


def version() -> str:
    return str(triton.__version__)


def knobs() -> Any:
    """Returns Triton's settings."""
    return triton.knobs


def active_driver() -> Any:
    """Starts the driver of this machine's accelerator if need be, and returns it. Raises if Triton has none."""
    return triton.runtime.driver.active


def gpu_target(backend: str, arch: int | str, warp_size: int) -> Any:
    return triton.backends.compiler.GPUTarget(backend, arch, warp_size)


def constexpr(value: Any) -> Any:
    return triton.language.constexpr(value)


def nvidia_test() -> Any:
    """Returns a builtin that tells a device function whether a tensor is plain Triton's, not Gluon's, on NVIDIA.

    `tl.target_info` would ask the driver, which `gemsattn compile` may lack.
    """

    def is_plain_triton_on_nvidia(tensor: Any, _semantic: Any = None) -> Any:
        return constexpr(_semantic.builder.options.backend_name == "cuda" and not hasattr(tensor.type, "layout"))

    return triton.language.core.builtin(is_plain_triton_on_nvidia)


def compile_source(source: Any, target: Any, options: dict[str, Any]) -> Any:
    return triton.compile(source, target, options)


def _names_in(code: CodeType) -> Iterator[str]:
    """Lists the global names that a function uses. Before Python 3.12 a comprehension has code of its own."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def hash_callees_first(function: Any) -> None:
    """Hashes a JIT function after all that it calls.

    Triton 3.6's hash of a function depends on which callees it has hashed already, and so on the order of a program's
    calls. A second process would miss the cache on disk.
    """
    if function.hash is None:
        for name in _names_in(function.fn.__code__):
            callee = function.__globals__.get(name)
            if isinstance(callee, resolve_name("triton.runtime.jit:JITCallable")) and callee is not function:
                hash_callees_first(callee)
        hash(function)


def hash_triton() -> None:
    """Has Triton hash its own library, of hundreds of MB. It keeps the result for the key of every binary."""
    resolve_name("triton.runtime.cache:triton_key")()


@contextlib.contextmanager
def without_inductors_ptxas() -> Iterator[None]:
    """Gives Triton its own ptxas back for a while, unless the user chose another.

    Inductor points the whole process at PyTorch's ptxas as soon as it compiles. Our binaries, and their keys on disk,
    must not depend on whether it has.
    """
    path = os.environ.get(_PTXAS)
    if path is None or not Path(path).is_relative_to(Path(torch.__file__).absolute().parent):
        yield
        return
    cached_version = resolve_name("triton.backends.nvidia.compiler:get_ptxas_version")
    del os.environ[_PTXAS]
    cached_version.cache_clear()
    try:
        yield
    finally:
        os.environ[_PTXAS] = path
        cached_version.cache_clear()


def ptxas_version(capability: int) -> str:
    """Returns the version of the ptxas that assembles for a target, as in "12.8"."""
    with without_inductors_ptxas():
        return str(resolve_name("triton.backends.nvidia.compiler:get_ptxas")(capability).version)


@functools.cache
def _unchecked_descriptor() -> Any:
    class Unchecked(resolve_name("triton.experimental.gluon.nvidia.hopper:TensorDescriptor")):  # type: ignore[misc]
        def __post_init__(self) -> None:
            """Skips Triton's checks, which refuse the wrapping strides of a packed tensor. The driver has its own."""

    return Unchecked


def tensor_descriptor(tensor_map: TensorMap, base: Tensor) -> Any:
    """Returns a tensor map in the form that Triton's compiler and launcher take."""
    shared_layout = resolve_name("triton.experimental.gluon.language:NVMMASharedLayout")
    layout = shared_layout(tensor_map.swizzle, 8 * base.itemsize, rank=len(tensor_map.block))
    return _unchecked_descriptor()(base, tensor_map.shape, tensor_map.strides, list(tensor_map.block), layout)


def type_name(value: float | torch.dtype | TensorMap) -> str:
    """Names the type of a kernel's argument as a signature does. A dtype stands for a pointer to it."""
    mangle_type = resolve_name("triton.runtime.jit:mangle_type")
    if isinstance(value, TensorMap):
        return mangle_type(tensor_descriptor(value, torch.empty(0, dtype=value.base.dtype, device="meta")))
    return mangle_type(torch.empty(0, dtype=value, device="meta") if isinstance(value, torch.dtype) else value)


def kernel_source(kernel: Any, signature: dict[str, Any], constants: dict[tuple[int, ...], Any]) -> Any:
    source = "triton.experimental.gluon._runtime:GluonASTSource" if kernel.is_gluon() else "triton.compiler:ASTSource"
    return resolve_name(source)(kernel, signature, constants)


@contextlib.contextmanager
def boolean_comparisons() -> Iterator[None]:
    """Has the interpreter broadcast a comparison of scalars as booleans.

    It would keep the type of the operands, and Triton 3.9's refuses that as a mask.
    """
    interpreter = resolve_name("triton.runtime.interpreter")
    builder = interpreter.interpreter_builder
    splat = builder.create_splat

    def splat_as_it_is(result_type: Any, scalar: Any) -> Any:
        is_bool = scalar.data.dtype == bool
        return splat(result_type, interpreter.TensorHandle(scalar.data, triton.language.int1) if is_bool else scalar)

    builder.create_splat = splat_as_it_is
    try:
        yield
    finally:
        builder.create_splat = splat
