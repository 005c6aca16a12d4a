"""Converts the `(1, rows, H, K)` tensors of a block-diagonal mask to `attention`'s layouts, and the gradients back."""

from typing import Any

import torch
from torch import Tensor

from .description import Description, key_ranges


def count(mask: Description) -> int:
    return mask.queries.seqstart.shape[0] - 1


def _rows_in_use(rows: Any) -> int:
    if not hasattr(rows, "seqlen_py"):
        return rows.seqstart_py[-1]
    ranges = zip(rows.seqstart_py, rows.seqlen_py, strict=False)
    return max((start + length for start, length in ranges if length), default=0)


def _check_rows(name: str, tensor: Tensor, rows: Any) -> None:
    if tensor.shape[0] != 1:
        raise ValueError(f"{name} has batch size {tensor.shape[0]}; with a block-diagonal attn_bias it must be 1")
    # A trace that read the list would be good for one number of sequences only.
    is_short = rows is not None and not torch.compiler.is_compiling() and tensor.shape[1] < rows.seqstart_py[-1]
    if is_short and tensor.shape[1] < (needed := _rows_in_use(rows)):
        raise ValueError(f"{name} has {tensor.shape[1]} rows, but attn_bias describes {needed}")


def check(mask: Description, query: Tensor, key: Tensor) -> None:
    _check_rows("query", query, mask.queries)
    _check_rows("key", key, mask.keys if mask.block_table is None else None)
    if mask.block_table is not None and key.shape[1] % mask.page_size:
        raise ValueError(f"key has {key.shape[1]} rows, which is no multiple of attn_bias's page size {mask.page_size}")
    if (device := mask.queries.seqstart.device) != query.device:
        raise ValueError(f"attn_bias is on device {device}, but query is on {query.device}; use attn_bias.to(device)")


def mark_truncated(mask: Description, rows: int) -> Description:
    """Marks padded keys whose rows end before the padding does. No view makes a batch of those."""
    is_truncated = mask.layout == "padded" and mask.block_table is None and rows < count(mask) * mask.keys.padding
    return mask._replace(layout="truncated") if is_truncated else mask


def options(mask: Description, rows: int) -> dict[str, Any]:
    """Returns the arguments that tell `attention` where the sequences lie.

    A cache gets no `max_seqlen_k`: programs raise its lengths in place, which leaves the host's copy out of date.
    """
    queries = {"cu_seqlens_q": mask.queries.seqstart, "max_seqlen_q": mask.queries.max_seqlen}
    if mask.layout == "packed":
        return {**queries, "cu_seqlens_k": mask.keys.seqstart, "max_seqlen_k": mask.keys.max_seqlen}
    if mask.layout == "truncated":
        keys = {"cu_seqlens_k": mask.keys.seqstart.clamp(max=rows), "seqused_k": mask.keys.seqlen}
        return {**queries, **keys, "max_seqlen_k": mask.keys.padding}
    leftpad, used = key_ranges(mask) if mask.layout == "gappy" else (None, mask.keys.seqlen)
    return {**queries, "seqused_k": used, "leftpad_k": leftpad, "block_table": mask.block_table}


def view_keys(keys: Tensor, mask: Description) -> Tensor:
    """Views the keys or the values as packed rows, a batch or pages, as the mask's layout asks."""
    rows = keys.squeeze(0)
    if mask.block_table is not None:
        return rows.unflatten(0, (rows.shape[0] // mask.page_size, mask.page_size))
    if mask.layout == "gappy":  # any sequence may reach any key
        return keys.expand(count(mask), -1, -1, -1)
    if mask.layout == "padded":
        shape = count(mask), mask.keys.padding
        needed = shape[0] * shape[1]
        # The backward of a slice copies, even of a whole one.
        return (rows if needed == rows.shape[0] else rows[:needed]).unflatten(0, shape)
    return rows


def key_gradient(grad: Tensor, mask: Description, rows: int) -> Tensor:
    """Returns the gradient `(rows, H, K)` of keys or values, from that of their view or of their gathered pages."""
    if mask.layout in ("packed", "truncated"):
        return grad
    if mask.block_table is not None and rows:
        pool = grad.new_zeros(rows // mask.page_size, mask.page_size, *grad.shape[2:])
        pages = mask.block_table.clamp(0, pool.shape[0] - 1).flatten()
        return pool.index_put_((pages,), grad.reshape(-1, *pool.shape[1:]), accumulate=True).flatten(0, 1)
    if mask.layout == "gappy":
        return grad.sum(0)
    grad = grad.flatten(0, 1)
    return grad if grad.shape[0] == rows else torch.nn.functional.pad(grad, (0, 0, 0, 0, 0, rows - grad.shape[0]))
