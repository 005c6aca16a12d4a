"""Makes device functions of a call's traced functions, and gathers what they have captured as kernel arguments."""

import functools
import hashlib
import linecache
import math
import struct
from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import torch

from ....core.layout import TensorRef, leading_strides
from ....core.mods.bounds import Proof, divides_by_number, prove
from ....core.mods.graph import Node, nodes_of
from ....core.params import MAX_LENGTH, BlockClasses, FwdRefs, Mod
from ....runtime.launch import WIDE, Constant
from ...common.mods import CapturedGradients, ClassGrid, MaskMod, ScoreMod
from . import ops
from .source import field_suffix, gradients_body, mask_mod_body, score_mod_body

_LARGEST_FLOAT = torch.finfo(torch.float32).max
_Nodes = tuple[Node, ...]


def _jit(kind: str, parameters: str, lines: Sequence[str]) -> Constant:
    """Defines a function beside those of `ops`. Triton reads its source, which it finds in Python's cache of lines."""
    body = "\n    ".join(lines)
    name = f"{kind}_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, filename = f"@triton.jit\ndef {name}({parameters}):\n    {body}\n", f"<gemsattn {name}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = dict(vars(ops))
    exec(compile(source, filename, "exec"), namespace)
    return Constant(namespace[name])


@functools.cache
def _score_function(nodes: _Nodes, proof: Proof) -> tuple[Constant, bool]:
    lines, only_adds = score_mod_body(nodes, proof)
    return _jit("score_mod", "v0, position, args, TANH: tl.constexpr", lines), only_adds


@functools.cache
def _gradients_function(nodes: _Nodes, proof: Proof, places: tuple[int, ...]) -> Constant:
    body = gradients_body(nodes, proof, places)
    return _jit("add_gradients", "gradient, v0, position, args, TANH: tl.constexpr", body)


@functools.cache
def _mask_function(nodes: _Nodes, proof: Proof) -> Constant:
    return _jit("mask_mod", "position, args", mask_mod_body(nodes, proof))


@functools.cache
def _args_type(fields: tuple[str, ...]) -> Any:
    return namedtuple("ModArgs", fields)


def _as_argument(number: float) -> float:
    if isinstance(number, int):
        return int(number)
    return math.copysign(math.inf, number) if abs(number) > _LARGEST_FLOAT else number


def _reciprocal(divisor: int) -> tuple[int, int]:
    """Returns m, as the bits of an int32, and s, such that `x // divisor == x * m >> 31 + s` below 2 ** 31."""
    shift = (divisor - 1).bit_length()
    return -(-(2 ** (31 + shift)) // divisor) - 2**32, shift


def _args(mod: Mod[TensorRef], sizes: Sequence[int], proof: Proof, grads: Sequence[TensorRef | None] = ()) -> Any:
    wide = field_suffix(proof)
    fields: dict[str, Any] = {f"last{axis}": max(size - 1, 0) for axis, size in enumerate(sizes)}
    fields |= {f"number{place}{wide}": _as_argument(number) for place, number in enumerate(mod.numbers)}
    nodes = nodes_of(mod)
    if any(node.common == torch.float64 for node in nodes):  # a kernel's float arguments have 32 bits
        for place, number in enumerate(mod.numbers):
            fields[f"double{place}{WIDE}"] = struct.unpack("q", struct.pack("d", number))[0]
    for node in nodes:
        if proof.fits_int32 and divides_by_number(node, nodes):
            place = nodes[node.operands[1]].place
            fields[f"reciprocal{place}"], fields[f"shift{place}"] = _reciprocal(int(mod.numbers[place]))
    for place, tensor in enumerate(mod.tensors):
        fields[f"tensor{place}"] = tensor.as_dtype(torch.uint8) if tensor.dtype == torch.bool else tensor
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.strides, strict=True)):
            step = stride * tensor.dtype.itemsize * (size > 1)
            fields |= {f"size{place}_{axis}{wide}": size, f"step{place}_{axis}{wide}": step}
    fields |= {f"gradient{place}": grad for place, grad in enumerate(grads) if grad is not None}
    return _args_type(tuple(fields))(*fields.values())


def _proof(mod: Mod[TensorRef], sizes: Sequence[int], are_exact: bool) -> Proof:
    """Says what holds below these sizes. Loose bounds prove no index, or the binary would change with the batch."""
    fits_int32, is_in_range = prove(nodes_of(mod), mod.numbers, [tensor.shape for tensor in mod.tensors], sizes)
    for tensor in mod.tensors:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
        fits_int32 &= max(last * tensor.dtype.itemsize, math.prod(tensor.shape)) < 2**31
    return Proof(fits_int32, is_in_range and are_exact)


def _sizes(params: FwdRefs) -> tuple[int, ...]:
    """Bounds b, h, q_idx and kv_idx. Only a mask cuts the sequences to their stated maxima."""
    _, heads, rows, _ = params.q.shape
    lengths = params.longest if params.has_tensor_mask else (rows, min(params.key_capacity, MAX_LENGTH))
    return params.batch, heads, *lengths


def score_mod_of(params: FwdRefs) -> ScoreMod | None:
    if (mod := params.scoring.score_mod) is None:
        return None
    nodes, proof = nodes_of(mod), _proof(mod, sizes := _sizes(params), not params.has_sequences)
    function, only_adds = _score_function(nodes, proof)
    return ScoreMod(function, _args(mod, sizes, proof), Constant(only_adds))


def captured_gradients_of(params: FwdRefs, totals: Sequence[TensorRef | None]) -> CapturedGradients:
    """Returns what adds the gradients of the `score_mod`'s tensors to their `totals`, where they have one."""
    mod = params.scoring.score_mod
    assert mod is not None
    proof = _proof(mod, sizes := _sizes(params), not params.has_sequences)
    places = tuple(place for place, total in enumerate(totals) if total is not None)
    return CapturedGradients(_gradients_function(nodes_of(mod), proof, places), _args(mod, sizes, proof, totals))


def bound_mask_mod(mod: Mod[TensorRef], sizes: Sequence[int], are_exact: bool = True) -> MaskMod:
    proof = _proof(mod, sizes, are_exact)
    return MaskMod(_mask_function(nodes_of(mod), proof), _args(mod, sizes, proof))


def mask_mod_of(params: FwdRefs) -> MaskMod | None:
    mod = params.masking.mask_mod
    return None if mod is None else bound_mask_mod(mod, _sizes(params), not params.has_sequences)


def class_grid(blocks: BlockClasses[TensorRef]) -> ClassGrid:
    classes = blocks.classes
    return ClassGrid(classes, *leading_strides(classes), *classes.shape[2:], *map(Constant, blocks.block_size))
