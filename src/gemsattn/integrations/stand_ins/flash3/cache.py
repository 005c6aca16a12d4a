"""The calls of `flash_attn_with_kvcache` that flash-attn 2 cannot express: an append, and then `attention`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....api import checks
from ....api.kvcache import NAMES, append_to_kvcache, check_caches, is_first_columns
from ....core import invariance
from ....core.params import FLOAT8
from ....core.support import refuse, wrong_rank
from ..positions import sequences_and_positions
from ..rotary import apply_rotary
from .latent import as_latent, check_qv, lie_side_by_side, pages_in_use
from .translation import attend, check_call, window_of


class Appended(NamedTuple):
    """Holds the arguments that describe the new tokens, as the caller gave them."""

    k: Tensor | None
    v: Tensor | None
    cu_seqlens_k_new: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_seqlens: Tensor | None


class _Tokens(NamedTuple):
    """Lists the tokens of a batch or of packed sequences, one to a row."""

    rows: Tensor  # (tokens, 1, H, D)
    sequences: Tensor
    positions: Tensor  # in the sequence, or -1 outside all of them


def _tokens(x: Tensor, offsets_name: str, offsets: Tensor | None) -> _Tokens:
    if offsets is not None:
        return _Tokens(x[:, None], *sequences_and_positions(offsets_name, offsets, x.shape[0]))
    rows, length = torch.arange(x.shape[0] * x.shape[1], device=x.device), max(x.shape[1], 1)
    return _Tokens(x.flatten(0, 1)[:, None], rows // length, rows % length)


def _checked_rows(new: Appended, q: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """Returns k and v. Their heads and dims are left to the append."""
    k, v = new.k, new.v
    if k is None and v is None:
        given = next(name for name, tensor in new._asdict().items() if tensor is not None)
        raise ValueError(f"{given} needs new tokens, k and v")
    if k is None or v is None:
        raise ValueError("k and v must be given together")
    if (new.rotary_cos is None) != (new.rotary_sin is None):
        raise ValueError("rotary_cos and rotary_sin must be given together")
    if new.rotary_seqlens is not None:
        if new.rotary_cos is None:
            raise ValueError("rotary_seqlens needs rotary_cos and rotary_sin")
        checks.matches("rotary_seqlens", new.rotary_seqlens, (batch,), torch.int32, q.device)
    if new.cu_seqlens_k_new is not None:
        checks.matches("cu_seqlens_k_new", new.cu_seqlens_k_new, (batch + 1,), torch.int32, q.device)
    rank = 4 if new.cu_seqlens_k_new is None else 3
    if k.dim() != rank:
        refuse([wrong_rank("k", k, rank)])
    tokens = (batch, k.shape[1]) if rank == 4 else k.shape[:1]
    for name, rows in (("k", k), ("v", v)):
        checks.matches(name, rows, (*tokens, *rows.shape[-2:]), rows.dtype, q.device)
    return k, v


def _rotated(tokens: _Tokens, cos: Tensor, sin: Tensor, starts: Tensor, interleaved: bool) -> Tensor:
    """Rotates the tokens as the append kernel would, which saturates fp8."""
    positions = starts[tokens.sequences] + tokens.positions.clamp(min=0)
    rotated = apply_rotary(tokens.rows.float(), cos, sin, positions, interleaved=interleaved)
    if tokens.rows.dtype == FLOAT8:
        rotated = rotated.clamp(torch.finfo(FLOAT8).min, torch.finfo(FLOAT8).max)
    return rotated.to(tokens.rows.dtype)


def _append_by_token(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, keys: _Tokens, values: Tensor, lengths: Tensor, call: dict[str, Any]
) -> None:
    """Appends each token as a sequence of its own, since the kernel gives all sequences the same number of them."""
    starts = lengths[keys.sequences]
    append_to_kvcache(
        q.new_empty(q.shape[-2:]).expand(len(starts), 1, -1, -1),
        k_cache,
        v_cache,
        keys.rows,
        values,
        cache_seqlens=(starts + keys.positions).masked_fill((starts < 0) | (keys.positions < 0), -1).int(),
        cache_batch_idx=keys.sequences.int(),
        block_table=call["block_table"],
        **{name: call[name][keys.sequences] for name in ("k_descale", "v_descale") if call[name] is not None},
    )


def _append(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, new: Appended, interleaved: bool, call: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Appends for the arguments `call` of `attend`. Returns q with its rotation, and the new lengths."""
    lengths, of_queries, of_keys = call["seqused_k"], call["cu_seqlens_q"], new.cu_seqlens_k_new
    k, v = _checked_rows(new, q, len(lengths))
    rotates_each_query = call["causal"] or window_of(call["window_size"], call["attention_chunk"]) != (None, None)
    counts: Tensor | int = k.shape[1]
    if of_keys is not None:
        counts = of_keys.diff()
        # A negative length appends nothing, and makes the kernels return NaN.
        is_malformed = (of_keys < 0).any() | (counts < 0).any() | (of_keys[-1] > k.shape[0])
        lengths = lengths.masked_fill(is_malformed, -1)
    if of_queries is None and of_keys is None and new.rotary_seqlens is None:
        q = append_to_kvcache(
            q,
            k_cache,
            v_cache,
            k,
            v,
            cache_seqlens=lengths,
            block_table=call["block_table"],
            rotary_cos=new.rotary_cos,
            rotary_sin=new.rotary_sin,
            rotary_interleaved=interleaved,
            rotates_each_query=rotates_each_query,
            k_descale=call["k_descale"],
            v_descale=call["v_descale"],
        )
    else:
        keys = _tokens(k, "cu_seqlens_k_new", of_keys)
        # Flattening may copy, and a latent cache needs the values to stay a view of the keys.
        values = keys.rows[..., : v.shape[-1]] if is_first_columns(v, k) else v.flatten(0, -3)[:, None]
        if new.rotary_cos is not None and new.rotary_sin is not None:
            if invariance.is_on:
                invariance.refuse("RoPE is rounded differently with cu_seqlens_q, cu_seqlens_k_new or rotary_seqlens")
            check_caches(NAMES, k_cache, v_cache, k, v, new.rotary_cos, is_paged=call["block_table"] is not None)
            rotary = new.rotary_cos, new.rotary_sin, lengths if new.rotary_seqlens is None else new.rotary_seqlens
            queries = _tokens(q, "cu_seqlens_q", of_queries)
            if not rotates_each_query:
                queries = queries._replace(positions=torch.zeros_like(queries.positions))
            q = _rotated(queries, *rotary, interleaved).reshape(q.shape)
            keys = keys._replace(rows=_rotated(keys, *rotary, interleaved))
        _append_by_token(q, k_cache, v_cache, keys, values, lengths, call)
    return q, (lengths + counts).masked_fill(lengths < 0, -1)


def _lengths(cache_seqlens: Tensor | int | None, q: Tensor, batch: int, room: int) -> Tensor:
    """Returns the lengths as a tensor. One that all sequences share must leave room for the new tokens."""
    if isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    length = room if cache_seqlens is None else checks.integer("cache_seqlens", cache_seqlens)
    if not 0 <= length <= room:
        raise ValueError(f"cache_seqlens is {length}; it must be from 0 to {room}")
    return q.new_full((batch,), length, dtype=torch.int32)


@torch.no_grad()
def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    new: Appended,
    *,
    qv: Tensor | None,
    cache_seqlens: Tensor | int | None,
    cache_batch_idx: Tensor | None,
    page_table: Tensor | None,
    rotary_interleaved: bool,
    return_lse: bool,
    **call: Any,
) -> Any:
    """Appends the new tokens, if there are any, and runs `attend` with the arguments `call`."""
    of_queries, table = call["cu_seqlens_q"], page_table
    checks.dense(q=q, k_cache=k_cache)
    checks.dense_if_given(cu_seqlens_q=of_queries, cache_batch_idx=cache_batch_idx, page_table=table, **new._asdict())
    if qv is not None:
        check_qv(q, k_cache, v_cache, qv)
    if cache_batch_idx is not None:  # without a table, each entry of the cache is one page
        table = cache_batch_idx[:, None] if table is None else table.index_select(0, cache_batch_idx)
    room = k_cache.shape[1] * (1 if table is None else table.shape[1])
    if new.k is not None and new.k.dim() == 4:
        room -= new.k.shape[1]
    batch = q.shape[0] if of_queries is None else of_queries.shape[0] - 1
    if new.k is not None and cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens, which says where to append them")
    call.update(block_table=table, seqused_k=_lengths(cache_seqlens, q, batch, room))
    appends = any(tensor is not None for tensor in new)
    copies = qv is not None and not lie_side_by_side(v_cache, k_cache)
    if appends or copies:
        check_call(q, k_cache, v_cache, **call)  # before the cache is written or gathered
    if appends:
        interleaved = checks.flag("rotary_interleaved", rotary_interleaved)
        q, call["seqused_k"] = _append(q, k_cache, v_cache, new, interleaved, call)
    if copies:
        k_cache, v_cache, call["block_table"] = pages_in_use(k_cache, v_cache, table, batch)
    if qv is not None:
        q, k_cache, v_cache = as_latent(q, k_cache, v_cache, qv)
    return attend(q, k_cache, v_cache, return_lse=return_lse, **call)
