"""Launching a cubin through the CUDA driver, with neither a C compiler nor Triton's launcher.

All that a layout fixes is packed into bytes once. A call copies those bytes into a block of memory, writes its stream
and its addresses there, and hands the block to `cuLaunchKernelEx`, which has read it by the time it returns. A block
holds, in this order:

    tensor maps | CUlaunchConfig, with the stream | numbers | a null pointer | pointers
"""

import ctypes
import re
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..core.layout import TensorRef
from .cuda_driver import (
    DEPENDENT_LAUNCH,
    TENSOR_MAP_BYTES,
    aligned_buffer,
    check,
    check_tensor_map_layout,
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
_WORD = 8  # bytes
_MAP_WORDS = TENSOR_MAP_BYTES // _WORD
_CONFIG = "7IQQQ"  # CUlaunchConfig: grid, block, shared memory, stream, attributes and their count
_STREAM_OFFSET = 32
_ENTRY = re.compile(r"\.entry \w+\((.*?)\)", re.DOTALL)
_PARAMETER = re.compile(r"\.param\b[^,]*?\.[a-z](\d+)\b[^,\[]*(?:\[(\d+)\])?")


def _parameter_kinds(args: Sequence[Any], signature: Sequence[Any]) -> Iterator[str]:
    """Lists a kernel's parameters as Triton flattens them. A tensor map is followed by its shape and its strides."""
    for arg, kind in zip(args, signature, strict=False):
        if isinstance(arg, tuple):
            yield from _parameter_kinds(arg, kind)
        elif isinstance(arg, TensorMap):
            yield from _TENSOR_MAP + "i" * len(arg.block) + "q" * len(arg.block)
        elif kind != "constexpr":
            yield _POINTER if isinstance(arg, TensorRef) else {"i32": "i", "i64": "q", "fp32": "f"}[kind]


def _check_convention(compiled: Any, kinds: Sequence[str]) -> None:
    """Checks the expected parameters against the PTX, so that a Triton that passes others corrupts nothing."""
    metadata, entry = compiled.metadata, _ENTRY.search(compiled.asm["ptx"])
    declared = [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(entry[1] if entry else "")]
    expected = [_SIZES[kind] for kind in (*kinds, *_POINTER * _SCRATCH_POINTERS)]
    if declared != expected or metadata.global_scratch_size or metadata.profile_scratch_size or metadata.num_ctas != 1:
        raise RuntimeError(f"this version of Triton launches {compiled.name} in a way that gemsattn does not know")


class _ThreadBlocks(threading.local):
    """Gives each thread a block of its own, so that none can write between another's packing and launch."""

    def __init__(self, size: int, offsets: Sequence[int], maps: int, index: int) -> None:
        ensure_context(index)
        memory = aligned_buffer(size)
        start, as_bytes = ctypes.addressof(memory), memoryview(memory).cast("B")
        parameters = (ctypes.c_void_p * len(offsets))(*[start + offset for offset in offsets])
        config = ctypes.c_void_p(start + maps * TENSOR_MAP_BYTES)
        self.block = as_bytes, as_bytes.cast("Q"), config, parameters
        self.spare_map = aligned_buffer(TENSOR_MAP_BYTES)  # where the driver encodes one


def _offsets(kinds: Sequence[str], numbers_start: int, pointers_start: int) -> list[int]:
    """Returns where in a block each parameter lies. Triton's scratch pointers share the null pointer."""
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
    """Loads a binary on one GPU, and prepares its launches."""

    def __init__(self, compiled: Any, launch: Launch, index: int) -> None:
        metadata = compiled.metadata
        kinds = list(_parameter_kinds(launch.args, list(compiled.src.signature.values())))
        _check_convention(compiled, kinds)
        self._action = f"launching {compiled.name}"
        self._function = load_function(compiled.kernel, compiled.name, metadata.shared, index)
        attributes = ctypes.addressof(DEPENDENT_LAUNCH), int(metadata.launch_pdl)
        self._config = (1, 1, 32 * metadata.num_warps, 1, 1, metadata.shared, 0, *attributes)  # after the programs
        self._boxes = [each["block_size"] for each in metadata.tensordesc_meta or ()]

        maps, pointers = kinds.count(_TENSOR_MAP), kinds.count(_POINTER)
        config = maps * TENSOR_MAP_BYTES
        self._template = struct.Struct(f"{config}s{_CONFIG}{_number_codes(kinds)}Q{pointers * _WORD}x")
        size, first_pointer = self._template.size, self._template.size - pointers * _WORD
        # Where a call writes, in words
        self._stream = (config + _STREAM_OFFSET) // _WORD
        self._places = [*range(first_pointer // _WORD, size // _WORD), *range(0, config // _WORD, _MAP_WORDS)]
        offsets = _offsets(kinds, config + struct.calcsize(_CONFIG), first_pointer)
        with torch.cuda.device(index):
            self._blocks = _ThreadBlocks(size, offsets, maps, index)
            if maps:
                check_tensor_map_layout()

    def _encode(self, tensor_maps: Sequence[TensorMap]) -> bytes:
        into = self._blocks.spare_map
        return b"".join(
            encode_tensor_map(into, each.base.dtype, each.shape, each.strides, box, each.swizzle)
            for each, box in zip(tensor_maps, self._boxes, strict=True)
        )

    def prepare(self, flat: FlatLaunch) -> Step:
        """Packs all that does not depend on addresses. The step must run while the kernel's GPU is the current one."""
        maps = self._encode(flat.tensor_maps) if flat.tensor_maps else b""
        template = self._template.pack(maps, flat.launch.programs, *self._config, *flat.numbers, 0)
        refs = (*flat.pointers, *[each.base for each in flat.tensor_maps])
        patches = [(word, ref.slot, ref.offset) for word, ref in zip(self._places, refs, strict=True)]
        blocks, stream_word, function, action = self._blocks, self._stream, self._function, self._action
        launch = driver().cuLaunchKernelEx

        def step(_tensors: Sequence[Any], addresses: Sequence[int], stream: int) -> None:
            memory, words, config, parameters = blocks.block
            memory[:] = template
            words[stream_word] = stream
            for word, slot, offset in patches:
                words[word] = addresses[slot] + offset
            if status := launch(config, function, parameters, None):
                check(status, action)

        return step
