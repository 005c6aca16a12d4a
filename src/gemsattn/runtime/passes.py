"""A pass, planned once for a layout and then run on the addresses of each call.

A pass's tensors have slots: first its arguments, then its results, and last one workspace for all scratch memory.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core import torch_compat
from ..core.layout import VECTOR, TensorRef, dense_strides, ends_in_padding, padded_shape
from .compile import Binary, find_binaries
from .counters import Counters
from .cuda_launch import Step
from .device import Device, selected
from .launch import FlatLaunch, Launch
from .triton_launch import compiled_step, interpreted_step

WORKSPACE, NULL = -2, -1  # slots
_SCRATCH_ALIGNMENT = 256  # bytes, as cudaMalloc gives
_Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape and strides

passes_run = Counters()  # as in "hopper backward"


class PreparedPass:
    """Allocates a pass's results and runs its steps, for any call of one layout. It keeps no tensor."""

    __slots__ = ("_allocations", "_counters", "_steps", "_where")

    def __init__(
        self, allocations: list[_Allocation], steps: list[Step], names: list[str], where: torch.device
    ) -> None:
        self._allocations, self._steps, self._where = allocations, steps, where
        self._counters = [passes_run.of(name) for name in names]

    def run(self, arguments: Sequence[Tensor | None], addresses: list[int]) -> list[Any]:
        """Runs the pass and returns the tensors of all slots. It may append to `addresses`, those of the arguments."""
        where = self._where
        with contextlib.nullcontext() if where.type == "cpu" else selected(where):
            results = [torch.empty_strided(*layout, dtype=dtype, device=where) for *layout, dtype in self._allocations]
            tensors = [*arguments, *results, None]
            for step in self._steps:
                step(tensors, addresses, 0)
        for counter in self._counters:
            counter.count += 1
        return tensors


class CudaPass(PreparedPass):
    """Allocates without the dispatcher, and launches through the driver on the current stream."""

    __slots__ = ("_cuda",)

    def __init__(
        self, allocations: list[_Allocation], steps: list[Step], names: list[str], where: torch.device, index: int
    ) -> None:
        super().__init__(allocations, steps, names, where)
        self._cuda = (*torch_compat.cuda(), index)

    def run(self, arguments: Sequence[Tensor | None], addresses: list[int]) -> list[Any]:
        empty_strided, current_device, current_stream, index = self._cuda
        if current_device() != index:
            with torch.cuda.device(index):
                return self.run(arguments, addresses)
        tensors = [*arguments]
        for allocation in self._allocations:
            tensors.append(result := empty_strided(*allocation))
            addresses.append(result.data_ptr())
        tensors.append(None)
        addresses.append(0)
        stream = current_stream(index)
        for step in self._steps:
            step(tensors, addresses, stream)
        for counter in self._counters:
            counter.count += 1
        return tensors


@dataclass(slots=True)
class _TorchStep:
    function: Callable[..., object]
    refs: Sequence[TensorRef | None]

    def __call__(self, tensors: Sequence[Any], _addresses: Sequence[int], _stream: int) -> None:
        self.function(*[None if ref is None else ref.in_memory(tensors) for ref in self.refs])


class PassBuilder:
    """Collects what a pass allocates and launches. It reads the layouts of one call's tensors, and no memory."""

    def __init__(self, arguments: Sequence[Tensor | None], where: torch.device, device: Device) -> None:
        self.where, self.device = where, device
        self._tensors = [*arguments]
        self._allocations: list[_Allocation] = []
        self._workspace_bytes = 0
        self._steps: list[Launch | _TorchStep] = []
        self._last_steps: list[_TorchStep] = []
        self._names: list[str] = []
        self._compiled: dict[int, tuple[FlatLaunch, Binary]] = {}  # by the number of the step

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self._steps if isinstance(step, Launch)]

    def add_result(self, example: Tensor) -> int:
        """Has each call allocate a tensor that is laid out like `example`. Returns its slot."""
        self._tensors.append(example)
        self._allocations.append((tuple(example.shape), example.stride(), example.dtype))
        return len(self._tensors) - 1

    def ref(self, slot: int, view: Tensor | None = None) -> TensorRef:
        """Names the tensor in a slot, or a view of it."""
        base = self._tensors[slot]
        assert base is not None
        if view is None or view is base:
            view, offset = base, 0
        else:
            offset = int(view.storage_offset() * view.itemsize - base.storage_offset() * base.itemsize)
        shape, misalignment = view.shape, view.data_ptr() % VECTOR
        # This asks the base, which is what the key of a prepared pass describes.
        is_padded = bool(shape and shape[-1] % VECTOR) and not offset and ends_in_padding(base)
        return TensorRef(slot, offset, shape, view.stride(), view.dtype, misalignment, view.is_neg(), is_padded)

    def start_together(self, first: TensorRef, second: TensorRef) -> bool:
        """Says whether two views have one address in every call. A prepared pass's key tells that of adjacent slots."""
        if first.offset != second.offset or first.slot < 0 or second.slot - first.slot not in (0, 1):
            return False
        one, other = self._tensors[first.slot], self._tensors[second.slot]
        return one is not None and other is not None and self._address(one) == self._address(other)

    def _address(self, tensor: Tensor) -> int:
        return tensor.data_ptr()

    def result(self, shape: Sequence[int], dtype: torch.dtype) -> TensorRef:
        """Has each call allocate a contiguous tensor that outlives the pass."""
        strides = dense_strides(shape)
        self._tensors.append(None)
        self._allocations.append((tuple(shape), strides, dtype))
        return TensorRef(len(self._tensors) - 1, 0, tuple(shape), strides, dtype)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype) -> TensorRef:
        """Reserves uninitialised, contiguous memory in the workspace."""
        offset, size = self._workspace_bytes, math.prod(shape) * dtype.itemsize
        self._workspace_bytes += -(-max(size, 1) // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return TensorRef(WORKSPACE, offset, tuple(shape), dense_strides(shape), dtype)

    def padded_scratch(self, shape: Sequence[int], dtype: torch.dtype) -> TensorRef:
        """Reserves a bias, or its gradient, whose rows can be read in whole vectors."""
        matrix = self.scratch(padded_shape(shape), dtype).narrow(3, 0, shape[3])
        matrix.ends_in_padding = True
        return matrix

    def unwanted(self, shape: Sequence[int], dtype: torch.dtype) -> TensorRef:
        """Names a result that nobody reads, for a kernel that skips a null pointer. Only the driver can pass one."""
        if self.device.cuda_index is None:
            return self.scratch(shape, dtype)
        return TensorRef(NULL, 0, tuple(shape), (0,) * len(shape), dtype)

    def add(self, launch: Launch) -> None:
        """Adds a launch. One without programs never runs, but is compiled with the rest for layouts that need it."""
        self._steps.append(launch)

    def call(self, function: Callable[..., object], *refs: TensorRef | None) -> None:
        """Adds a step that PyTorch computes, such as a copy. The function gets the tensors, and writes in place."""
        self._steps.append(_TorchStep(function, refs))

    def finish_with(self, function: Callable[..., object], *refs: TensorRef) -> None:
        """Adds a step as `call` does, but one that runs after all others."""
        self._last_steps.append(_TorchStep(function, refs))

    def count_as(self, name: str) -> None:
        """Has each run count under this name in `passes_run`."""
        self._names.append(name)

    def mark(self) -> tuple[int, ...]:
        """Notes how much has been added, for `roll_back_to`."""
        return self._workspace_bytes, len(self._allocations), len(self._steps), len(self._names)

    def roll_back_to(self, mark: tuple[int, ...]) -> None:
        """Removes the launches and allocations that were added since a `mark`."""
        self._workspace_bytes, allocations, steps, names = mark
        del self._tensors[len(self._tensors) - len(self._allocations) + allocations :]
        del self._allocations[allocations:], self._steps[steps:], self._names[names:]
        self._compiled = {number: found for number, found in self._compiled.items() if number < steps}

    def compile(self, needed_later: Callable[[], Iterable[Launch]] = tuple) -> bool:
        """Finds the binaries of the launches so far, and says whether they fit the device."""
        if self.device.target is None:
            return True
        new = {
            number: FlatLaunch(step)
            for number, step in enumerate(self._steps)
            if isinstance(step, Launch) and step.programs and number not in self._compiled
        }
        if not new:
            return True
        binaries = find_binaries([*new.values()], self.device, lambda: [*self.launches, *needed_later()])
        for (number, flat), binary in zip(new.items(), binaries, strict=True):
            if not binary.fits:
                return False
            self._compiled[number] = flat, binary
        return True

    def _launch_step(self, number: int, launch: Launch) -> Step:
        if self.device.target is None:
            return interpreted_step(launch)
        if number not in self._compiled:  # it belongs to no rule
            self.compile()
        flat, binary = self._compiled[number]
        if binary.loaded is None:
            return compiled_step(launch, binary.compiled, self.where)
        return binary.loaded.prepare(flat)

    def build(self) -> PreparedPass:
        index = self.device.cuda_index
        if index is not None and torch_compat.cuda().current_device() != index:
            with torch.cuda.device(index):  # the driver encodes tensor maps in the current context
                return self.build()
        steps: list[Step] = []
        for number, step in enumerate(self._steps):
            if isinstance(step, _TorchStep):
                steps.append(step)
            elif step.programs:
                steps.append(self._launch_step(number, step))
        steps += self._last_steps
        if self._workspace_bytes:
            self._allocations.append(((self._workspace_bytes,), (1,), torch.uint8))
        if index is None:
            return PreparedPass(self._allocations, steps, self._names, self.where)
        return CudaPass(self._allocations, steps, self._names, self.where, index)
