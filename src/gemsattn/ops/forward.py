"""The forward pass of a call that `support` has accepted."""

import torch
from torch import Tensor

from ..core.layout import deliver, empty_like_rows, readable, readable_bias, writable
from ..core.params import DECODING, FwdParams, Outputs, Sequences, output_dtype
from ..runtime.launch import scratch
from .plan import Plan, forward_plan, required_device


def empty_outputs(q: Tensor, v: Tensor, out: Tensor | None = None) -> Outputs:
    if out is None:
        out = empty_like_rows(q, v.shape[3], output_dtype(q))
    return Outputs(out, q.new_empty(q.shape[:3], dtype=torch.float32))


def with_packed_mask(params: FwdParams) -> FwdParams:
    mask = params.masking.mask
    if mask is None or mask.dtype != torch.bool or params.is_empty:
        return params
    from ..backends.helpers.block_masks import pack

    return params.with_dense_mask(pack(mask, params.longest[1], required_device(mask.device)))


def _readable_indices(sequences: Sequences | None) -> Sequences | None:
    if sequences is None:
        return None
    return Sequences._make(f.contiguous() if isinstance(f, Tensor) and f.stride(-1) != 1 else f for f in sequences)


def with_readable_sequences(params: FwdParams) -> FwdParams:
    queries, keys = _readable_indices(params.query_sequences), _readable_indices(params.key_sequences)
    return params._replace(query_sequences=queries, key_sequences=keys)


def with_readable_inputs(params: FwdParams) -> FwdParams:
    params = FwdParams(readable(params.q), readable(params.k), readable(params.v), *params[3:])
    if params.has_sequences:
        params = with_readable_sequences(params)
    if (bias := params.scoring.bias) is not None:
        params = params.with_dense_mask(readable_bias(bias, params.longest[1]))
    if (ids := params.masking.segment_ids) is not None:
        of_queries, of_keys = (each if each.stride(1) == 1 else each.contiguous() for each in ids)
        params = params._replace(masking=params.masking._replace(segment_ids=(of_queries, of_keys)))
    return with_packed_mask(params)


def _passes(params: FwdParams, plan: Plan) -> list[tuple[FwdParams, Plan]]:
    """Where prefill and decoding share a batch, each gets the kernel that suits it."""
    queries, keys = params.query_sequences, params.key_sequences
    on_a_cache = keys is not None and (keys.used is not None or params.is_paged)
    if queries is None or not on_a_cache or params.batch <= 1 or params.longest[0] <= DECODING or plan.tiles.pack_heads:
        return [(params, plan)]
    if params.has_lists:  # they would cut the long sequences to the decoding pass's size, and so let them in
        return [(params, plan)]
    # Most have one query, and the others take several tiles.
    decoding_plan = forward_plan(params._replace(query_sequences=queries._replace(max_length=1)))
    if not decoding_plan.tiles.pack_heads:
        return [(params, plan)]
    decoding = params._replace(query_sequences=queries._replace(max_length=DECODING))
    prefill = params._replace(query_sequences=queries._replace(min_length=DECODING + 1))
    return [(decoding, decoding_plan), (prefill, plan)]


def _fill_without_keys(lse: Tensor, params: FwdParams) -> None:
    sinks = params.scoring.sinks
    lse[:] = params.empty_lse if sinks is None else sinks[:, None]
    if sinks is not None and (offsets := params.query_offsets) is not None:
        rows = torch.arange(lse.shape[2], device=lse.device)
        lse.masked_fill_((rows < offsets[0]) | (rows >= offsets[-1]), params.empty_lse)


def forward(params: FwdParams, out: Tensor | None = None, plan: Plan | None = None) -> Outputs:
    outputs = empty_outputs(params.q, params.v, out)
    if params.is_empty:
        outputs.out.zero_()
        _fill_without_keys(outputs.lse, params)
        return outputs
    plan = plan or forward_plan(params)
    scratch(outputs.lse, optional=plan.tiles.family == "portable" and params.query_offsets is None)
    if out is None:
        scratch(outputs.out)
    params, written = with_readable_inputs(params), outputs if out is None else Outputs(writable(out), outputs.lse)
    if (offsets := params.query_offsets) is not None:
        from ..backends.helpers.launch import clear_outside

        clear_outside(written.out, offsets, plan.device, written.lse, params.empty_lse)
    for part, its in _passes(params, plan):
        its.run(its.family.forward(part, written, its.tiles, its.device), params.q.device)
    deliver(written.out, outputs.out)
    return outputs
