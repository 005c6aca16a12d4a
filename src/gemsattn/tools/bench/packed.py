"""Measuring `varlen_attn`, with and without gemsattn."""

import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...api.sdpa import translate
from ...core import reference
from .calls import BoundCall, Inputs, last_key_head, make_inputs, output_and_grads, time_passes
from .implementations import SWITCHES, Attention
from .rows import PackedRow
from .timing import Result


def _varlen(name: str, row: PackedRow, offsets: Tensor) -> Attention:
    from torch.nn.attention.varlen import varlen_attn

    call: Callable[..., Any] = functools.partial(varlen_attn, window_size=(-1, 0))
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 takes grouped heads unasked
        call = functools.partial(call, enable_gqa=True)
    longest = max(row.lengths())

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with SWITCHES[name]():
            return call(q, k, v, offsets, offsets, longest, longest)

    return attend


def _faults(row: PackedRow, attend: Attention, inputs: Inputs) -> list[str]:
    """Returns the errors of the last key head in the shortest, the longest and the last sequence."""
    lengths, got = row.lengths(), output_and_grads(attend, inputs, with_gradients=True)
    found = []
    for index in sorted({lengths.index(min(lengths)), lengths.index(max(lengths)), len(lengths) - 1}):
        q, k, v, dout, *part = (
            last_key_head(tensor.split(lengths)[index][None].transpose(1, 2), row.as_one_sequence(lengths[index]))
            for tensor in (*inputs.qkv, inputs.dout, *got)
        )
        found += reference.faults(part, translate(q, k, v, None, 0.0, True, None, True).params, dout)
    return found


def measure_packed(row: PackedRow, device: torch.device, rounds: int) -> list[Result]:
    torch.manual_seed(0)
    whole, lengths = row.as_one_sequence(row.tokens), row.lengths()
    dense = make_inputs(whole, device)
    *qkv, dout = (tensor[0].transpose(0, 1) for tensor in (*dense.qkv, dense.dout))
    inputs = Inputs(qkv, dout, None)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    parts = [row.as_one_sequence(length) for length in lengths]
    results = [Result(row.name, timed, flops=sum(part.flops(timed) or 0 for part in parts)) for timed in whole.passes]
    bound_calls = {name: BoundCall(_varlen(name, row, offsets), inputs) for name in SWITCHES}
    return time_passes(results, bound_calls, functools.partial(_faults, row), device, rounds)
