"""Measuring what SDPA cannot express: layers with sinks or a softcap, and the jagged op."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...api.attention import attention, translate
from ...api.jagged import jagged_dense_flash_attention
from ...core import reference
from .calls import BoundCall, Inputs, last_key_head, make_inputs, output_and_grads, time_passes
from .implementations import SWITCHES
from .rows import JaggedRow, LayerRow
from .timing import FLEX, OURS, STOCK, Result

PADDED = "padded"


def _as_layer(function: Callable[..., Any], row: LayerRow, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Any:
    window = None if row.window is None else (row.window - 1, 0)
    rows_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return function(*rows_first, causal=True, window=window, softcap=row.softcap, sinks=next(iter(sinks), None))


def _flex_layer(row: LayerRow, device: torch.device) -> Callable[..., Tensor]:
    """Returns the layer on FlexAttention.

    Sinks are applied from the log-sum-exp, in the same graph. The block mask is built beforehand and not timed.
    """
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

    length, window, cap = row.call.len_q, row.window, row.softcap

    def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query if window is None else (key <= query) & (query - key < window)

    flex: Callable[..., Any] = functools.partial(
        flex_attention,
        score_mod=None if cap is None else lambda score, *_: cap * torch.tanh(score / cap),
        block_mask=create_block_mask(visible, None, None, length, length, device),
        enable_gqa=True,
    )

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
        if sinks is None:
            return flex(q, k, v)
        out, aux = flex(q, k, v, return_aux=AuxRequest(lse=True))
        return (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(out.dtype)

    return torch.compile(attend, dynamic=False, disable=device.type != "cuda")


def layer_calls(row: LayerRow, device: torch.device) -> dict[str, BoundCall]:
    operands, dout, _ = make_inputs(row.call, device)
    sinks = [torch.randn(row.call.heads, dtype=row.call.dtype, device=device)] * row.sinks
    inputs = Inputs([*operands, *sinks], dout, None)
    return {
        FLEX: BoundCall(_flex_layer(row, device), inputs),
        OURS: BoundCall(lambda *tensors: _as_layer(attention, row, *tensors).transpose(1, 2), inputs),
    }


def _layer_faults(row: LayerRow, attend: Callable[..., Tensor], inputs: Inputs) -> list[str]:
    """Returns the errors of the last key head against the reference. A row has one sequence."""

    def last(tensor: Tensor) -> Tensor:
        return last_key_head(tensor, row.call) if tensor.dim() == 4 else last_key_head(tensor[None], row.call)[0]

    got = [last(tensor) for tensor in output_and_grads(attend, inputs, with_gradients=True)]
    params = _as_layer(translate, row, *(last(tensor).detach().requires_grad_() for tensor in inputs.qkv))
    return reference.faults(got, params, last(inputs.dout))


def measure_layer(row: LayerRow, device: torch.device, rounds: int) -> list[Result]:
    torch.compiler.reset()
    torch.manual_seed(0)
    bound_calls = layer_calls(row, device)
    results = [Result(row.name, timed, flops=row.flops(timed), baseline=FLEX) for timed in row.call.passes]
    return time_passes(results, bound_calls, functools.partial(_layer_faults, row), device, rounds)


def jagged_calls(row: JaggedRow, device: torch.device) -> dict[str, BoundCall]:
    """Returns the baseline's call and ours. SDPA gets its inputs padded, transposed and masked beforehand, untimed."""
    lengths = row.lengths()

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    q, v, dout = random(sum(lengths), row.dim), random(sum(lengths), row.dim), random(row.batch, row.width, row.dim)
    k, bias = random(row.batch, row.dim, row.width) * row.dim**-0.5, random(row.batch, row.longest, row.width)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    real = torch.arange(row.longest, device=device) < offsets.diff()[:, None]
    keys, values = (t.new_zeros(*real.shape, row.dim).index_put_((real,), t) for t in (q, v))
    padded = [t[:, None].contiguous() for t in (k.mT, keys, values, bias.masked_fill(~real[..., None], -torch.inf).mT)]

    def sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        with SWITCHES[STOCK]():
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=1.0)[:, 0]

    ours = functools.partial(jagged_dense_flash_attention, offsets=offsets, max_seq_len=row.longest)
    return {
        PADDED: BoundCall(sdpa, Inputs(padded, dout, None)),
        OURS: BoundCall(ours, Inputs([q, k, v, bias], dout, None)),
    }


def _jagged_faults(row: JaggedRow, attend: Callable[..., Tensor], inputs: Inputs) -> list[str]:
    """Returns the errors of the longest and the last sample against the reference."""
    lengths, (out, *grads) = row.lengths(), output_and_grads(attend, inputs, with_gradients=True)

    def as_dense(index: int, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> list[Tensor]:
        parts = k[index].T, q.split(lengths)[index], v.split(lengths)[index], bias[index, : lengths[index]].T
        return [part[None, None] for part in parts]

    found = []
    for index in sorted({lengths.index(max(lengths)), len(lengths) - 1}):
        *operands, bias = as_dense(index, *inputs.qkv)
        params = translate(*(t.transpose(1, 2) for t in operands), scale=1.0, bias=bias.detach().requires_grad_())
        got = [out[index, None, None], *as_dense(index, *grads)]
        found += reference.faults(got, params, inputs.dout[index, None, None])
    return found


def measure_jagged(row: JaggedRow, device: torch.device, rounds: int) -> list[Result]:
    torch.manual_seed(0)
    results = [Result(row.name, timed, baseline=PADDED) for timed in ("forward", "train")]
    return time_passes(results, jagged_calls(row, device), functools.partial(_jagged_faults, row), device, rounds)
