"""Launching a cubin through the CUDA driver, with neither a C compiler nor Triton's launcher.

All that a layout fixes is packed into bytes once. A call copies those bytes and its addresses into a block of memory,
and hands that to `cuLaunchKernelEx`, which has read it by the time it returns. A block holds, in this order:

    tensor maps | CUlaunchConfig, with the stream | numbers | a null pointer | pointers
"""

import ctypes
import re
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..core.layout import TensorRef
from .cuda_driver import (
    DEPENDENT_LAUNCH,
    TENSOR_MAP_BYTES,
    aligned_buffer,
    check,
    driver,
    encode_tensor_map,
    ensure_context,
    load_function,
)
from .launch import FlatLaunch, Launch, TensorMap

Step = Callable[[Sequence[Any], Sequence[int], int], None]  # takes a call's tensors, their addresses and its stream

_POINTER, _TENSOR_MAP = "P", "M"  # the other kinds of parameter are `struct`'s codes
_SIZES = {"i": 4, "f": 4, "q": 8, _POINTER: 8, _TENSOR_MAP: TENSOR_MAP_BYTES}
_SCRATCH_POINTERS = 2  # Triton appends them to every kernel, for memory that ours do not use
_GRID = struct.Struct("8I")  # CUlaunchConfig before its stream: grid, block, shared memory and padding
_CONFIG_BYTES = _GRID.size + 24  # then the stream, the attributes and their count
_ENTRY = re.compile(r"\.entry \w+\((.*?)\)", re.DOTALL)
_PARAMETER = re.compile(r"\.param\b[^,]*?\.[a-z](\d+)\b[^,\[]*(?:\[(\d+)\])?")


def _parameter_kinds(args: Sequence[Any], signature: Sequence[Any]) -> Iterator[str]:
    """Lists a kernel's parameters as Triton flattens them. A tensor map is followed by its shape and its strides."""
    for arg, kind in zip(args, signature, strict=False):
        if isinstance(arg, tuple):
            yield from _parameter_kinds(arg, kind)
        elif isinstance(arg, TensorMap):
            yield from _TENSOR_MAP + "i" * len(arg.block) + "q" * len(arg.block)
        elif arg is not None:
            yield _POINTER if isinstance(arg, TensorRef) else {"i32": "i", "i64": "q", "fp32": "f"}[kind]


def _check_convention(compiled: Any, kinds: Sequence[str]) -> None:
    """Holds our idea of the parameters to the PTX, so that a Triton that passes them otherwise corrupts nothing."""
    metadata, entry = compiled.metadata, _ENTRY.search(compiled.asm["ptx"])
    declared = [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(entry[1] if entry else "")]
    expected = [_SIZES[kind] for kind in (*kinds, *_POINTER * _SCRATCH_POINTERS)]
    if declared != expected or metadata.global_scratch_size or metadata.profile_scratch_size or metadata.num_ctas != 1:
        raise RuntimeError(f"this version of Triton launches {compiled.name} in a way that gemsattn does not know")


class _Block(NamedTuple):
    memory: Any
    config: ctypes.c_void_p
    parameters: Any  # the address of each within `memory`
    tensor_maps: list[int]
    spare_map: Any  # where the driver encodes one


class _ThreadBlocks(threading.local):
    """Gives each thread a block of its own, so that none can write between another's packing and launch."""

    def __init__(self, size: int, offsets: Sequence[int], maps: int, index: int) -> None:
        ensure_context(index)
        memory = aligned_buffer(size)
        start = ctypes.addressof(memory)
        parameters = (ctypes.c_void_p * len(offsets))(*[start + offset for offset in offsets])
        *tensor_maps, config = range(start, start + maps * TENSOR_MAP_BYTES + 1, TENSOR_MAP_BYTES)
        self.block = _Block(memory, ctypes.c_void_p(config), parameters, tensor_maps, aligned_buffer(TENSOR_MAP_BYTES))


def _offsets(kinds: Sequence[str], numbers_start: int, pointers_start: int) -> list[int]:
    offsets, seen = [], ""
    for kind in kinds:
        if kind == _TENSOR_MAP:
            offsets.append(TENSOR_MAP_BYTES * seen.count(kind))
        elif kind == _POINTER:
            offsets.append(pointers_start + _SIZES[kind] * seen.count(kind))
        else:
            offsets.append(numbers_start + struct.calcsize(_number_codes(seen + kind)) - _SIZES[kind])
        seen += kind
    return [*offsets, *[pointers_start - _SIZES[_POINTER]] * _SCRATCH_POINTERS]


def _number_codes(kinds: Sequence[str]) -> str:
    return "".join(kind for kind in kinds if kind not in (_POINTER, _TENSOR_MAP))


class CudaKernel:
    """A binary that is loaded on one GPU."""

    def __init__(self, compiled: Any, launch: Launch, index: int) -> None:
        metadata = compiled.metadata
        kinds = list(_parameter_kinds(launch.args, list(compiled.src.signature.values())))
        _check_convention(compiled, kinds)
        self._action = f"launching {compiled.name}"
        self._function = load_function(compiled.kernel, compiled.name, metadata.shared, index)
        self._geometry = (1, 1, 32 * metadata.num_warps, 1, 1, metadata.shared, 0)
        self._attributes = (ctypes.addressof(DEPENDENT_LAUNCH), int(metadata.launch_pdl))
        self._boxes = [each["block_size"] for each in metadata.tensordesc_meta or ()]
        self._tail = struct.Struct(f"QQ{_number_codes(kinds)}Q")

        maps, pointers = kinds.count(_TENSOR_MAP), kinds.count(_POINTER)
        head = maps * TENSOR_MAP_BYTES + _GRID.size
        self._whole = struct.Struct(f"{head}sQ{self._tail.size}s{pointers}Q")
        offsets = _offsets(kinds, head - _GRID.size + _CONFIG_BYTES, self._whole.size - 8 * pointers)
        with torch.cuda.device(index):
            self._blocks = _ThreadBlocks(self._whole.size, offsets, maps, index)

    def _encode(self, tensor_maps: Sequence[TensorMap]) -> bytes:
        into = self._blocks.block.spare_map
        return b"".join(
            encode_tensor_map(into, each.base.dtype, each.shape, each.strides, box, each.swizzle)
            for each, box in zip(tensor_maps, self._boxes, strict=True)
        )

    def prepare(self, flat: FlatLaunch) -> Step:
        """Packs all that does not depend on addresses. The step must run while the kernel's GPU is the current one."""
        head = _GRID.pack(flat.launch.programs, *self._geometry)
        tail = self._tail.pack(*self._attributes, *flat.numbers, 0)
        pointers, map_bases = flat.pointers, []
        if flat.tensor_maps:
            head = self._encode(flat.tensor_maps) + head
            map_bases = [(each.base.slot, each.base.offset) for each in flat.tensor_maps]
        blocks, pack, function, action = self._blocks, self._whole.pack_into, self._function, self._action
        library = driver()

        def step(_tensors: Sequence[Any], addresses: Sequence[int], stream: int) -> None:
            memory, config, parameters, maps, _ = blocks.block
            pack(memory, 0, head, stream, tail, *[addresses[slot] + offset for slot, offset in pointers])
            if maps:
                replace_address = library.cuTensorMapReplaceAddress
                for place, (slot, offset) in zip(maps, map_bases, strict=False):
                    if status := replace_address(place, addresses[slot] + offset):
                        check(status, action)
            if status := library.cuLaunchKernelEx(config, function, parameters, None):
                check(status, action)

        return step
