"""The few functions of the CUDA driver that load and launch a cubin, through ctypes."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch

LIBRARY = "libcuda.so.1"
TENSOR_MAP_BYTES = 128
# Values of the enumerations in cuda.h
_MAX_DYNAMIC_SHARED_SIZE = 8
_PREFER_SHARED = 1
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_L2_PROMOTION_128B = 2
_SWIZZLE_MODES = {0: 0, 32: 1, 64: 2, 128: 3}
_ELEMENT_TYPES = {torch.float8_e4m3fn: 0, torch.int32: 3, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}

_DEFAULT_SHARED_LIMIT = 48 * 1024
_ANY_ALIGNED_ADDRESS = ctypes.c_void_p(256)
# A CUlaunchAttribute: an id, and from byte 8 a union of 64 bytes.
DEPENDENT_LAUNCH = (ctypes.c_uint64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)


class DriverError(RuntimeError):
    pass


@functools.cache
def driver() -> Any:
    """Loads the driver. Its calls release the GIL, as a launch must: it blocks while its stream's queue is full."""
    return ctypes.CDLL(LIBRARY)


def check(status: int, action: str) -> None:
    if status:
        name, message = ctypes.c_char_p(), ctypes.c_char_p()
        driver().cuGetErrorName(status, ctypes.byref(name))
        driver().cuGetErrorString(status, ctypes.byref(message))
        words = f"{(message.value or b'unknown error').decode()} ({(name.value or b'%d' % status).decode()})"
        raise DriverError(f"CUDA driver error while {action}: {words}")


def ensure_context(index: int) -> None:
    """Makes a GPU's primary context current in a new thread, which has none until the runtime first needs one."""
    context, device = ctypes.c_void_p(), ctypes.c_int()
    check(driver().cuCtxGetCurrent(ctypes.byref(context)), "looking for the context")
    if not context:
        check(driver().cuDeviceGet(ctypes.byref(device), index), "looking for the GPU")
        check(driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device), "retaining the context")
        check(driver().cuCtxSetCurrent(context), "selecting the context")


def load_function(cubin: bytes, name: str, shared_memory: int, index: int) -> ctypes.c_void_p:
    """Loads a kernel for the rest of the process: a CUDA graph may hold on to it."""
    module, function, action = ctypes.c_void_p(), ctypes.c_void_p(), f"loading {name}"
    with torch.cuda.device(index):
        ensure_context(index)
        check(driver().cuModuleLoadData(ctypes.byref(module), cubin), action)
        check(driver().cuModuleGetFunction(ctypes.byref(function), module, name.encode()), action)
        if shared_memory > _DEFAULT_SHARED_LIMIT:
            check(driver().cuFuncSetCacheConfig(function, _PREFER_SHARED), action)
            check(driver().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE, shared_memory), action)
    return function


def aligned_buffer(size: int) -> Any:
    """Returns zeroed memory that is aligned for a tensor map."""
    memory = ctypes.create_string_buffer(size + TENSOR_MAP_BYTES)
    return (ctypes.c_char * size).from_buffer(memory, -ctypes.addressof(memory) % TENSOR_MAP_BYTES)


def encode_tensor_map(
    into: Any, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: int
) -> bytes:
    """Returns a CUtensorMap that still lacks its address. The driver counts dimensions from the innermost."""
    rank, size = len(shape), dtype.itemsize
    status = driver().cuTensorMapEncodeTiled(
        into,
        _ELEMENT_TYPES[dtype],
        rank,
        _ANY_ALIGNED_ADDRESS,
        struct.pack(f"{rank}Q", *reversed(shape)),
        struct.pack(f"{rank}Q", *[stride * size for stride in strides[-2::-1]], 0),
        struct.pack(f"{rank}I", *reversed(box)),
        struct.pack("I", 1) * rank,
        0,  # not interleaved
        _SWIZZLE_MODES[swizzle],
        _L2_PROMOTION_128B,
        0,  # zeros lie beyond the bounds
    )
    if status:
        check(status, f"encoding a tensor map of shape {tuple(shape)} and strides {tuple(strides)}")
    return into.raw


def check_tensor_map_layout() -> None:
    """Makes sure that the driver keeps a tensor map's address in its first word, which is not documented.

    A launch writes the address there itself, since asking the driver would take a µs a map.
    """
    tensor_map, address = aligned_buffer(TENSOR_MAP_BYTES), 0x7ABC_DEF0_1230
    before = encode_tensor_map(tensor_map, torch.float16, (64, 64), (64, 1), (64, 64), 128)
    check(driver().cuTensorMapReplaceAddress(tensor_map, ctypes.c_void_p(address)), "changing a tensor map")
    if tensor_map.raw != struct.pack("Q", address) + before[8:]:
        raise DriverError("this CUDA driver lays out tensor maps in a way that gemsattn does not know")
