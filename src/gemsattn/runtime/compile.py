"""Compiling the kernels of a pass: once for each key, side by side, and into Triton's cache on disk."""

import atexit
import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import runtime
from ..core.layout import TensorRef
from .cuda_launch import CudaKernel
from .device import Device
from .failures import is_circumstantial
from .launch import WIDE, Constant, FlatLaunch, Launch
from .wgmma import ARCH_WITHOUT_WGMMA, mixes_layouts

NOTICE_SECONDS = 2.0  # a longer wait for the compiler is explained on standard error
THREAD_NAME = "gemsattn-compile"
_GRACE_SECONDS = 1.0
_TENSOR_MEMORY_COLUMNS = 512  # on Blackwell


class CompileError(RuntimeError):
    pass


class Binary(NamedTuple):
    compiled: Any  # Triton's CompiledKernel
    fits: bool  # one that needs more memory than the device has still compiles
    loaded: CudaKernel | None  # on an NVIDIA GPU that is there


def _signature(value: Any, name: str) -> Any:
    if isinstance(value, tuple):
        return type(value)(*map(_signature, value, value._fields))  # type: ignore[attr-defined]
    if isinstance(value, int):
        return "i64" if name.endswith(("_stride", WIDE)) else "i32"
    if value is None or isinstance(value, Constant):
        return "constexpr"
    return runtime.triton_compat.type_name(value.dtype if isinstance(value, TensorRef) else value)


def _constants(value: Any, path: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Yields the path to each constant among the arguments, and its value. Triton takes `None` as one."""
    if value is None or isinstance(value, Constant):
        yield path, value and value.value
    elif isinstance(value, tuple):
        for index, field in enumerate(value):
            yield from _constants(field, (*path, index))


def _source(launch: Launch) -> Any:
    names = launch.kernel.arg_names
    signature = dict.fromkeys(names, "constexpr") | dict(zip(names, map(_signature, launch.args, names), strict=False))
    # The deepest come first: Triton 3.6 sees a nested tuple's constants only once it sets one of the outer tuple's.
    constants = dict(sorted(_constants(launch.args, ()), key=lambda item: -len(item[0])))
    for function in (launch.kernel, *filter(callable, constants.values())):
        runtime.triton_compat.hash_callees_first(function)
    constants |= {(place,): value for place, value in enumerate(launch.constants, len(launch.args))}
    return runtime.triton_compat.kernel_source(launch.kernel, signature, constants)


def _compile(launch: Launch, source: Any, device: Device) -> Any:
    # Newer Tritons fuse multiplies and adds only if asked.
    options: dict[str, Any] = {"enable_fp_fusion": True, **dict(launch.options)}
    if device.is_simulated:  # Hopper lacks some instructions of sm120, whose 16-bit products are those of sm89
        options["arch"] = device.arch if device.capability < 90 else ARCH_WITHOUT_WGMMA
    compiled = runtime.triton_compat.compile_source(source, device.target, options)
    if device.capability == 90 and not launch.kernel.is_gluon() and mixes_layouts(compiled.asm["ptx"]):
        return runtime.triton_compat.compile_source(source, device.target, {**options, "arch": ARCH_WITHOUT_WGMMA})
    return compiled


def _load(launch: Launch, compiled: Any, device: Device) -> Binary:
    columns = getattr(compiled.metadata, "tmem_size", None) or 0
    fits = compiled.metadata.shared <= device.shared_memory and columns <= _TENSOR_MEMORY_COLUMNS
    index = device.cuda_index
    return Binary(compiled, fits, CudaKernel(compiled, launch, index) if fits and index is not None else None)


def _announce(kernels: int) -> None:
    cache = runtime.triton_compat.knobs().cache.dir
    what = f"{kernels} kernel{'s' * (kernels > 1)} for a new kind of attention call"
    print(f"gemsattn: compiling {what}; later runs will load them from {cache}", file=sys.stderr, flush=True)


class _CompileThread(threading.Thread):
    """Runs one compile. It is a daemon, so that Python's exit does not wait for one that nobody wants any more."""

    def __init__(self, job: Callable[[], None]) -> None:
        super().__init__(name=THREAD_NAME, daemon=True)
        self._job = job
        self.ended = threading.Event()  # before Python 3.13, an interrupted `join` takes a live thread for dead

    def run(self) -> None:
        try:
            self._job()
        except SystemExit:  # from `interrupt`, and not for the program's `threading.excepthook`
            pass
        finally:
            self.ended.set()

    def interrupt(self) -> None:
        """Ends the thread when it next runs Python, which a compiler does between its passes."""
        # Under a debugger, Python 3.11 would stall this thread until the other has taken its exception.
        if self.ident is not None and not self.ended.is_set() and sys.gettrace() is None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident), ctypes.py_object(SystemExit))


def _wait(threads: Sequence[_CompileThread], seconds: float) -> bool:
    """Says whether they all ended in time."""
    deadline = time.monotonic() + seconds
    return all(thread.ended.wait(max(0.0, deadline - time.monotonic())) for thread in threads)


def _run_in_threads(jobs: Sequence[Callable[[], None]], began: float) -> None:
    """Runs each job in a thread of its own: the compiler's passes and ptxas release the GIL.

    An executor would refuse work once the main thread has ended, though other threads may go on training.
    """
    threads = [*map(_CompileThread, jobs)]
    try:
        for thread in threads:
            try:
                thread.start()
            except RuntimeError:  # the process is exiting, or may have no more threads
                thread.run()
        if not _wait(threads, began + NOTICE_SECONDS - time.monotonic()):
            _announce(len(jobs))
        for thread in threads:
            thread.ended.wait()
    except BaseException:  # Ctrl-C, or what another signal's handler raises
        for thread in threads:
            thread.interrupt()
        # A pass that returns while Python is being torn down aborts the process, so they get a moment to return first.
        atexit.register(_wait, [thread for thread in threads if thread.is_alive()], _GRACE_SECONDS)
        raise


_lock = threading.RLock()
_binaries: dict[tuple[Device, Hashable], Binary | Exception] = {}


def compile_missing(launches: Iterable[Launch], device: Device) -> None:
    """Compiles the launches that have no binary yet. A failure is kept for whoever needs that binary."""
    with _lock, runtime.triton_compat.without_inductors_ptxas():
        began = time.monotonic()
        keyed = {FlatLaunch(launch).key: launch for launch in launches}
        missing = {key: launch for key, launch in keyed.items() if (device, key) not in _binaries}
        results: dict[Hashable, Any] = {}

        def compile_one(key: Hashable, launch: Launch, source: Any) -> None:
            try:
                results[key] = _compile(launch, source, device)
            except Exception as error:  # a compiler fails in many ways, on GPUs and versions that we have not met
                results[key] = error

        jobs = [functools.partial(compile_one, key, launch, _source(launch)) for key, launch in missing.items()]
        if jobs and device.compiles_in_threads:
            runtime.triton_compat.hash_triton()  # or each thread would
            _run_in_threads(jobs, began)
        else:
            for job in jobs:
                job()
        for key, result in results.items():
            try:
                _binaries[device, key] = (
                    result if isinstance(result, Exception) else _load(missing[key], result, device)
                )
            except RuntimeError as error:  # the driver is too old for the binary, for example
                if is_circumstantial(error):
                    raise
                _binaries[device, key] = error


def forget_failures() -> bool:
    """Forgets the compile errors that the machine caused, such as a full disk's. Says whether there were any."""
    with _lock:
        failed = [key for key, found in _binaries.items() if isinstance(found, Exception) and is_circumstantial(found)]
        for key in failed:
            del _binaries[key]
    return bool(failed)


def find_binaries(
    launches: Sequence[FlatLaunch], device: Device, needed_later: Callable[[], Iterable[Launch]] = tuple
) -> list[Binary]:
    """Returns a binary for each launch. If any has to be compiled, those `needed_later` are compiled beside it."""
    found = [_binaries.get((device, flat.key)) for flat in launches]
    if None in found:
        with _lock:
            compile_missing([*(flat.launch for flat in launches), *needed_later()], device)
            found = [_binaries[device, flat.key] for flat in launches]
    for binary in found:
        if isinstance(binary, Exception):
            raise CompileError(f"{type(binary).__name__}: {binary}") from binary
    return found  # type: ignore[return-value]
