"""Compiling a kernel once, and launching it without Triton's argument binding.

Triton specialises on values: an integer that is 1 or a multiple of 16, a pointer that happens to be aligned. We
compile from the types alone, so a binary is valid for every length and address, and a kernel states what it
assumes. Integers are 32 bits wide, except in tuple fields named `*_stride`.
"""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch

from .device import Device, selected
from .interpreter import boolean_comparisons
from .startup import build_launcher, meanwhile
from .wgmma import ARCH_WITHOUT_WGMMA, mixes_layouts

_TENSOR_MEMORY_COLUMNS = 512  # on Blackwell


class Launch(NamedTuple):
    kernel: Any
    programs: int
    args: tuple[Any, ...]  # constexprs included
    options: Mapping[str, int]


def _signature(value: Any, name: str) -> Any:
    from triton.runtime.jit import mangle_type

    if isinstance(value, tuple):
        return type(value)(*map(_signature, value, value._fields))  # type: ignore[attr-defined]
    if isinstance(value, int):
        return "i64" if name.endswith("_stride") else "i32"
    return "constexpr" if value is None else mangle_type(value)


def _absent(value: Any, path: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    if value is None:
        yield path
    elif isinstance(value, tuple):
        for index, field in enumerate(value):
            yield from _absent(field, (*path, index))


def _names_in(code: CodeType) -> Iterator[str]:
    """Before Python 3.12 a comprehension has code of its own."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _hash_callees_first(function: Any) -> None:
    """Triton 3.6's hash of a function depends on which callees it has hashed already, and so on the order of a
    program's calls. A second process would miss the cache on disk."""
    from triton.runtime.jit import JITCallable

    if function.hash is None:
        for name in _names_in(function.fn.__code__):
            if isinstance(callee := function.__globals__.get(name), JITCallable) and callee is not function:
                _hash_callees_first(callee)
        hash(function)


class _Variant(NamedTuple):
    """All that a binary depends on."""

    device: Device
    kernel: Any
    signature: tuple[tuple[str, Any], ...]
    constants: tuple[tuple[tuple[int, ...], Any], ...]
    options: tuple[tuple[str, int], ...]


def _variant(launch: Launch, device: Device) -> _Variant:
    _hash_callees_first(launch.kernel)
    signature: dict[str, Any] = {}
    constants: dict[tuple[int, ...], Any] = {}
    for param, value in zip(launch.kernel.params, launch.args, strict=True):
        if param.is_constexpr:
            signature[param.name], constants[param.num,] = "constexpr", value
        else:
            signature[param.name] = _signature(value, param.name)
            constants.update(dict.fromkeys(_absent(value, (param.num,))))
    options = tuple(launch.options.items())
    return _Variant(device, launch.kernel, tuple(signature.items()), tuple(constants.items()), options)


def _source(variant: _Variant) -> Any:
    if variant.kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as Source
    else:
        from triton.compiler import ASTSource as Source

    return Source(variant.kernel, dict(variant.signature), dict(variant.constants))


def _compile(variant: _Variant) -> Any:
    import triton

    device, source = variant.device, _source(variant)
    # Newer Tritons no longer fuse multiplies and adds unless asked.
    fused = {**dict(variant.options), "enable_fp_fusion": True}
    binary = triton.compile(source, device.target, fused)
    if device.capability == 90 and not variant.kernel.is_gluon() and mixes_layouts(binary.asm["ptx"]):
        return triton.compile(source, device.target, {**fused, "arch": ARCH_WITHOUT_WGMMA})
    return binary


_binaries: dict[_Variant, Any] = {}


def _binary(variant: _Variant) -> Any:
    if variant not in _binaries:
        _binaries[variant] = _compile(variant)
    return _binaries[variant]


def compile_launch(launch: Launch, device: Device) -> Any:
    """The binary for a launch. This needs neither the GPU nor real tensors."""
    return _binary(_variant(launch, device))


def _launcher(variant: _Variant) -> None:
    build_launcher(_source(variant), variant.device.target)


def compile_ahead(launches: Iterable[Launch], device: Device) -> None:
    """Kernels and C launchers, all side by side. Only the CUDA and ROCm back ends are known to compile in threads."""
    if device.launches_directly:
        missing = {_variant(launch, device) for launch in launches} - _binaries.keys()
        with meanwhile(*(functools.partial(build, variant) for variant in missing for build in (_launcher, _binary))):
            pass


def fits(binary: Any, device: Device) -> bool:
    """One that does not still compiles, and fails only when it is loaded."""
    columns = getattr(binary.metadata, "tmem_size", None) or 0
    return binary.metadata.shared <= device.shared_memory and columns <= _TENSOR_MEMORY_COLUMNS


class Batch(NamedTuple):
    """Launches that run together, and the name under which they are counted."""

    name: str | None
    binaries: Sequence[Any]
    launches: Sequence[Launch]
    device: Device


class Recording(NamedTuple):
    batches: list[Batch]
    scratch: list[torch.Tensor]
    optional: list[torch.Tensor]


class _ThreadState(threading.local):
    device: int | None = None
    recording: Recording | None = None


_thread = _ThreadState()
_one_at_a_time = threading.RLock()
_counter_lock = threading.Lock()
_passes_run: Counter[str] = Counter()


def _run_compiled(batch: Batch, arguments: Iterable[tuple[Any, ...]], index: int) -> None:
    """Launch on the tensors' device and its current stream."""
    if torch._C._cuda_getDevice() != index:
        with torch.cuda.device(index):
            _run_compiled(batch, arguments, index)
        return
    if _thread.device != index:
        # A fresh thread has no context until the runtime makes one current, and Triton calls the driver directly.
        torch.cuda.set_device(index)
        _thread.device = index
    stream = torch._C._cuda_getCurrentRawStream(index)
    for binary, launch, args in zip(batch.binaries, batch.launches, arguments, strict=True):
        if programs := launch.programs:
            if binary.function is None:
                with _one_at_a_time:
                    binary[1, 1, 1]  # loads it
            binary.run(programs, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *args)


def _run_through_triton(batch: Batch, arguments: Iterable[tuple[Any, ...]], where: torch.device) -> None:
    """By the one call that every back end supports. Triton finds the current device and its stream."""
    with selected(where):
        for binary, launch, args in zip(batch.binaries, batch.launches, arguments, strict=True):
            if launch.programs:
                with _one_at_a_time:
                    launcher = binary[launch.programs, 1, 1]  # the first time, this loads it
                launcher(*args)


def _run_interpreted(launches: Sequence[Launch], arguments: Iterable[tuple[Any, ...]]) -> None:
    import numpy as np

    # The interpreter keeps its state in globals, and numpy warns of the infinities that a softmax relies on.
    with _one_at_a_time, np.errstate(all="ignore"), boolean_comparisons():
        for launch, args in zip(launches, arguments, strict=True):
            if launch.programs:
                launch.kernel[launch.programs,](*args)


def run_with(batch: Batch, arguments: Iterable[tuple[Any, ...]], where: torch.device) -> None:
    if batch.device.launches_directly:
        _run_compiled(batch, arguments, where.index)
    elif batch.device.target is None:
        _run_interpreted(batch.launches, arguments)
    else:
        _run_through_triton(batch, arguments, where)
    if batch.name is not None:
        with _counter_lock:
            _passes_run[batch.name] += 1


def run(batch: Batch, where: torch.device) -> None:
    run_with(batch, [launch.args for launch in batch.launches], where)
    if _thread.recording is not None:
        _thread.recording.batches.append(batch)


_sole_binaries: dict[tuple[Device, Any, Hashable], Any] = {}


def run_alone(
    launch: Launch, device: Device, where: torch.device, kind: Hashable = None, name: str | None = None
) -> None:
    """For a kernel that needs no plan. Launches of one `kind` have the same types and constants."""
    key = device, launch.kernel.fn, kind  # not the kernel, which `compile_launch` must be the first to hash
    if device.target is not None and key not in _sole_binaries:
        with _one_at_a_time:
            _sole_binaries[key] = compile_launch(launch, device)
    run(Batch(name, [_sole_binaries.get(key)], [launch], device), where)


def scratch(empty: torch.Tensor, optional: bool = False) -> torch.Tensor:
    """Marks fresh memory that only launches will write to, so that they can be replayed.

    For `optional` memory that the call does not return, a replay may pass a null pointer on CUDA and ROCm.
    """
    if _thread.recording is not None and not empty.is_meta:  # as those are on which a plan is tried
        _thread.recording.scratch.append(empty)
        _thread.recording.optional.extend([empty] * optional)
    return empty


@contextlib.contextmanager
def recording() -> Iterator[Recording]:
    """All that this thread runs."""
    before, _thread.recording = _thread.recording, Recording([], [], [])
    try:
        yield _thread.recording
    finally:
        _thread.recording = before


def passes_run() -> dict[str, int]:
    with _counter_lock:
        return dict(_passes_run)


def reset_passes_run() -> None:
    with _counter_lock:
        _passes_run.clear()
