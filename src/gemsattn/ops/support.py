"""What is refused, and why. One list of objections serves the fallback, its counter and the error text."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.device import describe
from .params import FwdParams

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_HEAD_DIM = 512
MAX_LENGTH = 2**29  # a position plus a diagonal plus a tile stays within 32 bits


class Objection(NamedTuple):
    reason: str  # short and free of sizes: `stats()` counts by it
    message: str
    error: type[Exception] = NotImplementedError


class Names(NamedTuple):
    """What a front door calls its arguments."""

    q: str = "q"
    k: str = "k"
    v: str = "v"
    scale: str = "softmax_scale"
    dropout: str = "dropout_p"
    causal: str = "causal"
    mask: str = "attn_mask"


def invalid(message: str, error: type[Exception] = ValueError) -> Objection:
    return Objection("invalid input", message, error)


def _tensor_objections(q: Tensor, k: Tensor, v: Tensor, names: Names) -> Iterator[Objection]:
    if q.dtype not in DTYPES:
        message = f"{names.q} has dtype {q.dtype}; accepted are float16, bfloat16 and float32"
        yield Objection(f"dtype {q.dtype}".replace("torch.", ""), message, TypeError)
    device = q.device
    for name, tensor in ((names.k, k), (names.v, v)):
        if tensor.dtype != q.dtype:
            yield invalid(f"{name} has dtype {tensor.dtype}, but {names.q} has {q.dtype}", TypeError)
        if tensor.device != device:
            yield invalid(f"{name} is on device {tensor.device}, but {names.q} is on {device}")


def _shape_objections(q: Tensor, k: Tensor, v: Tensor, names: Names) -> Iterator[Objection]:
    batch, heads, len_q, dim = q.shape
    k_batch, k_heads, len_k, k_dim = k.shape
    v_batch, v_heads, len_v, v_dim = v.shape
    if not batch == k_batch == v_batch:
        message = f"{names.q}, {names.k} and {names.v} have batch sizes {batch}, {k_batch} and {v_batch}"
        yield invalid(f"{message}; they must be equal")
    if k_heads != v_heads:
        yield invalid(f"{names.k} has {k_heads} heads, but {names.v} has {v_heads}; they must be equal")
    if heads != k_heads and (not 0 < k_heads < heads or heads % k_heads):
        yield invalid(f"{names.q} has {heads} heads, which is not a multiple of the {k_heads} heads of {names.k}")
    if len_k != len_v:
        yield invalid(f"{names.k} has length {len_k}, but {names.v} has length {len_v}")
    if dim != k_dim:
        yield invalid(f"{names.q} has head dim {dim}, but {names.k} has head dim {k_dim}")
    for name, size in ((names.q, dim), (names.v, v_dim)):
        if not 1 <= size <= MAX_HEAD_DIM:
            yield Objection("head dim", f"{name} has head dim {size}; accepted are 1 to {MAX_HEAD_DIM}")
    for name, size in ((names.q, len_q), (names.k, len_k)):
        if size > MAX_LENGTH:
            yield Objection("length", f"{name} has length {size}; accepted are up to {MAX_LENGTH}")


def _mask_objections(mask: Tensor, params: FwdParams, names: Names) -> Iterator[Objection]:
    q, k = params.q, params.k
    if mask.dtype not in ((torch.bool,) if params.scoring.bias is None else (torch.float32, q.dtype)):
        yield invalid(f"{names.mask} has dtype {mask.dtype}; accepted are bool, float32 and {names.q}'s", TypeError)
    if mask.device != q.device:
        yield invalid(f"{names.mask} is on device {mask.device}, but {names.q} is on {q.device}")
    scores = (*q.shape[:3], k.shape[2])
    if mask.dim() != 4 or any(size != 1 and size != full for size, full in zip(mask.shape, scores, strict=True)):
        yield invalid(f"{names.mask} has shape {tuple(mask.shape)}, which does not broadcast to {scores}")


def _feature_objections(params: FwdParams, names: Names) -> Iterator[Objection]:
    scoring, masking = params.scoring, params.masking
    if not abs(scoring.scale) < 2.0**126:
        kind = "too large for float32" if math.isfinite(scoring.scale) else "not finite"
        yield Objection("scale", f"{names.scale}={scoring.scale} is {kind}", ValueError)
    if params.dropout is not None and not 0 <= params.dropout.probability <= 1:
        yield invalid(f"{names.dropout} must be between 0 and 1, got {params.dropout.probability}")
    if masking.mask is not None and scoring.bias is not None:
        yield Objection("mask and bias", "a mask and a bias together are not supported yet")
    if scoring.softcap is not None:
        yield Objection("softcap", f"softcap={scoring.softcap}: only 0 is supported yet")
    for reason, name, value in (
        ("alibi", "alibi_slopes", scoring.alibi_slopes),
        ("sinks", "sinks", scoring.sinks),
        ("fp8", "descales", scoring.descales),
        ("segment ids", "segment_ids", masking.segment_ids),
        ("packed sequences", "cu_seqlens", params.query_sequences or params.key_sequences),
    ):
        if value is not None:
            yield Objection(reason, f"{name} is given: only None is supported yet")


def rank_objection(name: str, tensor: Tensor) -> Objection:
    return invalid(f"{name} has rank {tensor.dim()} (shape {tuple(tensor.shape)}); it must be 4")


def device_objection(name: str, device: torch.device) -> Objection:
    message = f"{name} is on device {device}; accepted are GPUs that Triton drives, and the CPU with TRITON_INTERPRET=1"
    return Objection(f"device {device.type}", message, ValueError)


def objections(params: FwdParams, names: Names) -> list[Objection]:
    """Every reason why our kernels cannot run a call."""
    q, k, v = params.q, params.k, params.v
    found = list(_tensor_objections(q, k, v, names))
    if q.dim() == k.dim() == v.dim() == 4:
        found += list(_shape_objections(q, k, v, names))
        if (mask := params.dense_mask) is not None:
            found += list(_mask_objections(mask, params, names))
    else:
        found += [rank_objection(n, t) for n, t in ((names.q, q), (names.k, k), (names.v, v)) if t.dim() != 4]
    found += list(_feature_objections(params, names))  # Dynamo cannot extend a list by a generator
    # A trace cannot ask the driver; there the planner refuses the device when the graph runs.
    if not torch.compiler.is_compiling() and describe(q.device) is None:
        found.append(device_objection(names.q, q.device))
    return found


def refuse(found: list[Objection]) -> None:
    if found:
        raise found[0].error("; ".join(objection.message for objection in found))
