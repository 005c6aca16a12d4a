"""A Triton back end for the `acme` device, whose binaries run the real kernels in the interpreter.

Loading and launching go through Triton's own `CompiledKernel`. The launcher takes nothing but what a call of a kernel
would hand it: tensors on its device, and the tuples that the signature names.
"""

import inspect
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import KernelParam, mangle_type

from gemsattn.runtime.device import interpreting
from tests.runtime.other_vendor.host_device import NAME, on_host

TARGET = GPUTarget(NAME, "Mk II", 32)
SHARED_MEMORY = 64 * 1024
STREAM = object()
launched = []  # the kernels' names and their constants


def _checked(value, kind):
    if isinstance(kind, tuple):
        assert type(value) is type(kind)
        return type(value)(*map(_checked, value, kind))
    if kind.startswith("*"):
        assert isinstance(value, torch.Tensor)
        assert (value.device.type, mangle_type(value)) == (NAME, kind)
    return on_host(value)


class Launcher:
    def __init__(self, source, _metadata):
        self.source = source

    def __call__(self, x, y, z, stream, _function, _metadata, _launch_metadata, _on_enter, _on_exit, *args):
        assert (stream, torch.acme.selected) == (STREAM, 0)
        kernel, kinds = self.source.fn, self.source.signature.values()
        constants = {kernel.arg_names[path[0]]: v for path, v in self.source.constants.items() if len(path) == 1}
        assert all(args[kernel.arg_names.index(name)] == value for name, value in constants.items())
        launched.append((kernel.__name__, constants))
        with np.errstate(all="ignore"):
            kernel[x, y, z](*(_checked(value, kind) for value, kind in zip(args, kinds, strict=True)))


class Binary(CompiledKernel):
    """It asks for 4 bytes of shared memory for each score of a tile."""

    def __init__(self, source, target, options):
        assert target is TARGET
        constants = {source.fn.arg_names[path[0]]: value for path, value in source.constants.items()}
        shared = 4 * constants.get("BLOCK_M", 0) * constants.get("BLOCK_N", 0)
        self.src, self.name, self.kernel, self.hash, self.metadata_group = source, source.name, b"", "", {}
        self.metadata = self.packed_metadata = SimpleNamespace(shared=shared, num_warps=options.get("num_warps", 4))
        self.module = self.function = self._run = None


class Driver:
    launcher_cls = Launcher
    utils = SimpleNamespace(
        get_device_properties=lambda _index: {"max_shared_mem": SHARED_MEMORY, "multiprocessor_count": 2},
        load_binary=lambda *_: ("module", "function", 0, 0, 1024),
    )

    def get_current_target(self):
        return TARGET

    def get_active_torch_device(self):
        return torch.device(NAME, 0)

    def get_current_device(self):
        return 0

    def get_current_stream(self, _index):
        return STREAM


def _params(kernel):
    return [KernelParam(i, p, False, False) for i, p in enumerate(inspect.signature(kernel.fn).parameters.values())]


def install():
    """In a process that has TRITON_INTERPRET=1. From here on gemsattn takes the kernels for compiled ones."""
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        interpreting.cache_clear()
        assert not interpreting()
    InterpretedFunction.params = property(_params)
    InterpretedFunction.is_gluon = lambda _: False
    InterpretedFunction.launch_metadata = None
    InterpretedFunction.hash = "no cache on disk"
    triton.compile = Binary
    driver.set_active(Driver())
