"""Checks a call's arguments, whatever its device, and gives the reasons why it is unsupported.

The same reasons serve the fallback to PyTorch, its counter and the error text. `ops.devices` adds those of the device.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .mods import graph
from .params import FLOAT8, MAX_LENGTH, BlockLists, FwdParams, Mod, Sequences, output_dtype

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_HEAD_DIM = 576  # of q and k: multi-head latent attention has 512 latent dims and 64 for RoPE
MAX_VALUE_DIM = 512
DESCALES = ("q_descale", "k_descale", "v_descale")


class UnsupportedReason(NamedTuple):
    label: str  # short and free of sizes: `stats()` counts by it
    message: str
    error: type[Exception] = NotImplementedError


class Names(NamedTuple):
    """Holds what an entry point calls its arguments, for error messages."""

    q: str = "q"
    k: str = "k"
    v: str = "v"
    scale: str = "softmax_scale"
    dropout: str = "dropout_p"
    causal: str = "causal"
    query_offsets: str = "cu_seqlens_q"
    key_offsets: str = "cu_seqlens_k"
    max_queries: str = "max_seqlen_q"
    max_keys: str = "max_seqlen_k"
    used: str = "seqused_k"
    leftpad: str = "leftpad_k"
    block_table: str = "block_table"
    batch_index: str = "cache_batch_idx"
    mask: str = "attn_mask"
    bias: str = "attn_mask"
    hook: str = ""  # through which the call came, if it is to count as handled


NONDETERMINISTIC_MOD = UnsupportedReason(
    "deterministic gradient of score_mod",
    "the gradients of tensors that score_mod captures are summed by atomics, so they cannot be deterministic",
)


def invalid(message: str, error: type[Exception] = ValueError) -> UnsupportedReason:
    return UnsupportedReason("invalid input", message, error)


def _tensor_reasons(q: Tensor, k: Tensor, v: Tensor, names: Names, float8: bool) -> Iterator[UnsupportedReason]:
    if float8:
        if q.dtype not in (FLOAT8, torch.float16, torch.bfloat16):
            yield invalid(f"{names.q} has dtype {q.dtype}; with fp8 keys it must be fp8 or have 16 bits", TypeError)
    elif q.dtype not in DTYPES:
        message = f"{names.q} has dtype {q.dtype}; accepted are float16, bfloat16 and float32"
        yield UnsupportedReason(f"dtype {q.dtype}".replace("torch.", ""), message, TypeError)
    device, (model, dtype) = q.device, (names.k, FLOAT8) if float8 else (names.q, q.dtype)
    for name, tensor in ((names.k, k), (names.v, v)):
        if tensor.dtype != dtype:
            yield invalid(f"{name} has dtype {tensor.dtype}, but {model} has {dtype}", TypeError)
        if tensor.device != device:
            yield invalid(f"{name} is on device {tensor.device}, but {names.q} is on {device}")


def _shape_reasons(q: Tensor, k: Tensor, v: Tensor, names: Names, dense_keys: bool) -> Iterator[UnsupportedReason]:
    batch, heads, len_q, dim = q.shape
    k_batch, k_heads, len_k, k_dim = k.shape
    v_batch, v_heads, len_v, v_dim = v.shape
    if k_batch != v_batch or (dense_keys and batch != k_batch):
        message = f"{names.q}, {names.k} and {names.v} have batch sizes {batch}, {k_batch} and {v_batch}"
        yield invalid(f"{message}; {'they' if dense_keys else 'the last two'} must be equal")
    if k_heads != v_heads:
        yield invalid(f"{names.k} has {k_heads} heads, but {names.v} has {v_heads}; they must be equal")
    if heads != k_heads and (not 0 < k_heads < heads or heads % k_heads):
        yield invalid(f"{names.q} has {heads} heads, which is not a multiple of the {k_heads} heads of {names.k}")
    if len_k != len_v:
        yield invalid(f"{names.k} has length {len_k}, but {names.v} has length {len_v}")
    if dim != k_dim:
        yield invalid(f"{names.q} has head dim {dim}, but {names.k} has head dim {k_dim}")
    for name, size, most in ((names.q, dim, MAX_HEAD_DIM), (names.v, v_dim, MAX_VALUE_DIM)):
        if not 1 <= size <= most:
            yield UnsupportedReason("head dim", f"{name} has head dim {size}; accepted are 1 to {most}")
    for name, size in ((names.q, len_q), (names.k, len_k)):
        if size > MAX_LENGTH:
            yield UnsupportedReason("length", f"{name} has length {size}; accepted are up to {MAX_LENGTH}")


def _matrix_reasons(
    name: str, matrix: Tensor, dtypes: tuple[torch.dtype, ...], params: FwdParams, names: Names
) -> Iterator[UnsupportedReason]:
    q = params.q
    if matrix.dtype not in dtypes:
        accepted = " or ".join([str(dtype) for dtype in dtypes])
        if names.mask == names.bias:  # one argument is either
            accepted = "torch.bool or torch.float32" + (f" or {q.dtype}" if q.dtype in DTYPES[:2] else "")
        yield invalid(f"{name} has dtype {matrix.dtype}; it must be {accepted}", TypeError)
    if matrix.device != q.device:
        yield invalid(f"{name} is on device {matrix.device}, but {names.q} is on {q.device}")
    scores = (params.batch, q.shape[1], *params.longest)
    if matrix.dim() != 4 or any(size != 1 and size != full for size, full in zip(matrix.shape, scores, strict=True)):
        yield invalid(f"{name} has shape {tuple(matrix.shape)}, which does not broadcast to {scores}")


def _segment_reasons(ids: tuple[Tensor, Tensor], params: FwdParams) -> Iterator[UnsupportedReason]:
    dtype = torch.int64 if ids[0].dtype == torch.int64 else torch.int32
    for name, tensor, is_packed, length in (
        ("q_segment_ids", ids[0], params.query_offsets is not None, params.q.shape[2]),
        ("kv_segment_ids", ids[1], params.has_sequences and not params.has_cache, params.key_capacity),
    ):
        shapes: list[tuple[int, ...]] = [(1, length)] if is_packed else [(params.batch, length), (1, length)]
        yield from _side_reasons(name, tensor, dtype, shapes, params.q)


def mod_reasons(name: str, mod: Mod, device: torch.device) -> Iterator[UnsupportedReason]:
    for tensor in mod.tensors:
        if tensor.device != device:
            yield invalid(f"{name} captures a tensor on device {tensor.device}; it must be on {device}")
        if tensor.dtype not in graph.DTYPES:
            yield UnsupportedReason(f"op in {name}", f"{name} captures a tensor of {tensor.dtype}", TypeError)
            return
        if tensor.numel() == 0:
            yield invalid(f"{name} indexes an empty tensor of shape {tuple(tensor.shape)}", IndexError)
    if any(isinstance(number, int) and not -(2**63) <= number < 2**63 for number in mod.numbers):
        yield invalid(f"{name} uses an integer beyond int64", OverflowError)
    for fault in graph.type_faults(mod):
        yield UnsupportedReason(f"op in {name}", f"{name} {fault}", TypeError)


def _block_list_reasons(lists: BlockLists, params: FwdParams) -> Iterator[UnsupportedReason]:
    q, rows = params.q, (params.longest[0] + lists.block_size[0] - 1) // lists.block_size[0]
    for counts, columns in zip(lists.tensors[::2], lists.tensors[1::2], strict=True):
        if columns.dim() != 4 or counts.shape != columns.shape[:3] or counts.shape[2] < rows:
            shapes = f"block_mask has lists of shape {tuple(columns.shape)} with counts of shape {tuple(counts.shape)}"
            yield invalid(f"{shapes}; they must be (B, H, rows, n) and (B, H, rows), with at least {rows} rows")
        elif (counts.shape[0] != 1 and counts.shape[0] != params.batch) or (
            counts.shape[1] != 1 and counts.shape[1] != q.shape[1]
        ):
            message = "block_mask's batch and heads must each be 1 or those of the queries"
            yield UnsupportedReason("block mask shape", message, ValueError)
    for tensor in lists.tensors:
        if tensor.device != q.device:
            yield invalid(f"block_mask is on device {tensor.device}; it must be on {q.device}")
            return
        if tensor.dtype not in (torch.int32, torch.int64):
            yield invalid(f"block_mask holds a tensor of {tensor.dtype}; it must be int32 or int64", TypeError)


def _masking_reasons(params: FwdParams, names: Names) -> Iterator[UnsupportedReason]:
    masking, bias = params.masking, params.scoring.bias
    if params.scoring.score_mod is not None:
        yield from mod_reasons("score_mod", params.scoring.score_mod, params.q.device)
    if masking.mask_mod is not None:
        yield from mod_reasons("mask_mod", masking.mask_mod, params.q.device)
    if masking.block_lists is not None:
        yield from _block_list_reasons(masking.block_lists, params)
    if masking.mask is not None:
        yield from _matrix_reasons(names.mask, masking.mask, (torch.bool,), params, names)
    if bias is not None:
        dtype = output_dtype(params.q)
        dtypes = (dtype,) if dtype == torch.float32 else (dtype, torch.float32)
        yield from _matrix_reasons(names.bias, bias, dtypes, params, names)
    if masking.segment_ids is not None:
        yield from _segment_reasons(masking.segment_ids, params)


def _side_reasons(
    name: str, tensor: Tensor | None, dtype: torch.dtype, shapes: list[tuple[int, ...]], q: Tensor
) -> Iterator[UnsupportedReason]:
    """Checks the dtype, device and shape of a small tensor that goes with q, k and v."""
    if tensor is None:
        return
    if tensor.dtype != dtype:
        yield invalid(f"{name} has dtype {tensor.dtype}; it must be {dtype}", TypeError)
    if tensor.device != q.device:
        yield invalid(f"{name} is on device {tensor.device}; it must be on {q.device}")
    if not any(tensor.dim() == len(shape) and tensor.shape == shape for shape in shapes):
        yield invalid(f"{name} has shape {tuple(tensor.shape)}; it must be {' or '.join([str(s) for s in shapes])}")


def _packing_reasons(
    sequences: Sequences, offsets: str, maximum: str, params: FwdParams
) -> Iterator[UnsupportedReason]:
    if sequences.offsets is not None:
        yield from _side_reasons(offsets, sequences.offsets, torch.int32, [(params.batch + 1,)], params.q)
    if (sequences.offsets is not None) if sequences.max_length is None else sequences.max_length < 0:
        yield invalid(f"{maximum} must be 0 or more, got {sequences.max_length}")


def _query_reasons(queries: Sequences, params: FwdParams, names: Names) -> Iterator[UnsupportedReason]:
    others = (queries.used, queries.leftpad, queries.block_table, queries.batch_index)
    if queries.offsets is None or any(tensor is not None for tensor in others) or params.q.shape[0] != 1:
        yield invalid(f"{names.q} must be a dense batch, or packed by {names.query_offsets}")
    if params.key_sequences is None:
        yield invalid(f"{names.query_offsets} needs {names.key_offsets}")
    yield from _packing_reasons(queries, names.query_offsets, names.max_queries, params)


def _page_reasons(table: Tensor, is_indexed: bool, params: FwdParams, names: Names) -> Iterator[UnsupportedReason]:
    if table.dim() != 2:
        yield wrong_rank(names.block_table, table, 2)
        return
    rows = max(table.shape[0], min(params.batch, 1)) if is_indexed else params.batch
    yield from _side_reasons(names.block_table, table, torch.int32, [(rows, table.shape[1])], params.q)
    if params.key_capacity > MAX_LENGTH:
        message = f"{names.block_table} has room for {params.key_capacity} keys; accepted are up to {MAX_LENGTH}"
        yield UnsupportedReason("length", message)


def _key_reasons(keys: Sequences, params: FwdParams, names: Names) -> Iterator[UnsupportedReason]:
    batch, entries = params.batch, params.k.shape[0]
    if keys.offsets is not None and params.query_sequences is None:
        yield invalid(f"{names.key_offsets} needs {names.query_offsets}")
    yield from _packing_reasons(keys, names.key_offsets, names.max_keys, params)
    for name, tensor in ((names.used, keys.used), (names.leftpad, keys.leftpad), (names.batch_index, keys.batch_index)):
        yield from _side_reasons(name, tensor, torch.int32, [(batch,)], params.q)
    if keys.block_table is not None:
        yield from _page_reasons(keys.block_table, keys.batch_index is not None, params, names)
    elif keys.offsets is not None:
        if entries != 1 or keys.batch_index is not None:
            yield invalid(f"{names.k} is packed by {names.key_offsets}, so it cannot have a batch dimension or index")
    elif keys.batch_index is None and entries < batch:
        yield invalid(f"{names.k} has {entries} entries, too few for {batch} sequences")


def _batch_reasons(params: FwdParams, names: Names) -> Iterator[UnsupportedReason]:
    """Checks all that is given for each sequence or head."""
    q, scoring, queries = params.q, params.scoring, params.query_sequences
    if queries is not None:
        if (offsets := queries.offsets) is not None and (offsets.dim() != 1 or offsets.shape[0] == 0):
            yield invalid(f"{names.query_offsets} has shape {tuple(offsets.shape)}; it must be (sequences + 1,)")
            return
        yield from _query_reasons(queries, params, names)
    if params.key_sequences is not None:
        yield from _key_reasons(params.key_sequences, params, names)
    if scoring.alibi_slopes is not None:
        shapes: list[tuple[int, ...]] = [(q.shape[1],), (params.batch, q.shape[1])]
        yield from _side_reasons("alibi_slopes", scoring.alibi_slopes, torch.float32, shapes, q)
    if (sinks := scoring.sinks) is not None:
        yield from _side_reasons(
            "sinks", sinks, sinks.dtype if sinks.dtype in DTYPES else torch.float32, [(q.shape[1],)], q
        )
    for name, descale in zip(DESCALES, scoring.descales or (), strict=False):
        yield from _side_reasons(name, descale, torch.float32, [(params.batch, params.k.shape[1])], q)
        if descale is not None and params.k.dtype != FLOAT8:
            yield invalid(f"{name} needs {names.k} and {names.v} in {FLOAT8}, but {names.k} has {params.k.dtype}")


def _feature_reasons(params: FwdParams, names: Names) -> Iterator[UnsupportedReason]:
    scoring = params.scoring
    if not abs(scoring.scale) < 2.0**126:
        kind = "too large for float32" if math.isfinite(scoring.scale) else "not finite"
        yield UnsupportedReason("scale", f"{names.scale}={scoring.scale} is {kind}", ValueError)
    if params.dropout is not None:
        if not 0 <= params.dropout.probability <= 1:
            yield invalid(f"{names.dropout} must be between 0 and 1, got {params.dropout.probability}")
        if params.k.dtype == FLOAT8:
            yield UnsupportedReason("dropout with fp8", f"{names.dropout} must be 0 with fp8 keys")
    if scoring.softcap is not None and not 2.0**-120 <= scoring.softcap < 2.0**126:
        yield invalid(f"softcap must be 0 (off), or positive and finite as a float32; got {scoring.softcap}")
    if params.num_splits < 0:
        yield invalid(f"num_splits must be 0 (automatic) or more, got {params.num_splits}")


def wrong_rank(name: str, tensor: Tensor, rank: int = 4) -> UnsupportedReason:
    return invalid(f"{name} has rank {tensor.dim()} (shape {tuple(tensor.shape)}); it must be {rank}")


def has_float8_keys(params: FwdParams) -> bool:
    """Says whether the keys are in fp8, which an entry point allows by giving descales, even if all are None."""
    return params.scoring.descales is not None and params.k.dtype == FLOAT8


def argument_reasons(params: FwdParams, names: Names) -> list[UnsupportedReason]:
    """Returns every reason why no device could run this forward."""
    q, k, v = params.q, params.k, params.v
    found = list(_tensor_reasons(q, k, v, names, has_float8_keys(params)))
    if q.dim() == k.dim() == v.dim() == 4:
        found += list(_shape_reasons(q, k, v, names, params.key_sequences is None))
        of_batch = list(_batch_reasons(params, names))  # the shapes of masks follow from the sequences
        found += of_batch or list(_masking_reasons(params, names))
    else:
        found += [wrong_rank(n, t) for n, t in ((names.q, q), (names.k, k), (names.v, v)) if t.dim() != 4]
    found += list(_feature_reasons(params, names))  # Dynamo cannot extend a list by a generator
    return found


def no_backward_reasons(params: FwdParams, names: Names) -> list[UnsupportedReason]:
    """Returns the reasons why a call whose forward runs has no backward."""
    keys = params.key_sequences or Sequences()
    given = (
        (names.block_table, keys.block_table is not None),
        (names.batch_index, keys.batch_index is not None),
        (f"fp8 {names.k} and {names.v}", params.k.dtype == FLOAT8),
    )
    return [
        UnsupportedReason("no backward", f"attention with {name} has no backward")
        for name, is_given in given
        if is_given
    ]


def refuse(found: list[UnsupportedReason]) -> None:
    """Raises if there are any reasons, with the error type of the first and the messages of all."""
    if found:
        raise found[0].error("; ".join(reason.message for reason in found))
