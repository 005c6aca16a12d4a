"""Measuring `flex_attention` and `create_block_mask`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...api.block_mask import create_block_mask
from ...api.flex import flex_attention
from ...core import reference
from ...core.flex_compat import flex_module
from .calls import BoundCall, Inputs, make_inputs, output_and_grads, time_passes
from .flex_rows import OUR_SDPA, BlockMaskRow, FlexHostRow, FlexRow
from .host import Chain
from .implementations import SWITCHES, Attention
from .timing import BLOCK_MASKS, FLEX, HOST, OURS, STOCK, Result, median_seconds, wall_seconds
from .wall_clock import paired_medians


def bind(function: Callable[..., Any], row: FlexRow, device: torch.device) -> Callable[..., Any]:
    """Returns a `flex_attention` as a function of q, k, v and any learned table. PyTorch builds the block mask."""
    block_mask = flex_module().create_block_mask(
        row.mask_mod(device), None, None, row.call.len_q, row.call.len_k, device
    )
    fixed = row.weights(device)
    return lambda q, k, v, weights=fixed: function(q, k, v, row.score_mod(weights), block_mask)


def flex_inputs(row: FlexRow, device: torch.device) -> Inputs:
    qkv, dout, _ = make_inputs(row.call, device)
    return Inputs([*qkv, row.weights(device)] if row.score == "table" else qkv, dout, None)


def flex_calls(row: FlexRow, device: torch.device) -> dict[str, BoundCall]:
    """Returns the baseline's call and ours. PyTorch's is its own only while gemsattn is disabled."""
    inputs = flex_inputs(row, device)

    def our_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with SWITCHES[OURS]():
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    if row.baseline == FLEX:
        stock = flex_module().flex_attention
        compiled = torch.compile(stock, fullgraph=True, dynamic=False, disable=device.type != "cuda")
        baseline = BoundCall(bind(compiled, row, device), inputs)
    else:
        baseline = BoundCall(our_sdpa, inputs._replace(qkv=inputs.qkv[:3]))
    return {row.baseline: baseline, OURS: BoundCall(bind(flex_attention, row, device), inputs)}


def _unfused(row: FlexRow, q: Tensor, k: Tensor, v: Tensor, weights: Tensor | None = None) -> Tensor:
    """Computes the last head, and calls the functions on all its positions at once."""
    keys = torch.arange(row.call.len_k, device=q.device)
    batch, queries, scores = keys[:1], keys[:, None], q @ k.mT * row.call.dim**-0.5
    of_head = row.weights(q.device)[-1] if weights is None else weights[0]
    # Each query indexes the weights as a head of its own: a GPU sums the gradients of equal indices one by one.
    if score_mod := row.score_mod(of_head.expand(len(queries), *of_head.shape)):
        scores = score_mod(scores, batch, queries, queries, keys)
    visible = row.mask_mod(q.device)(batch, queries, queries, keys)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v


def _faults(row: FlexRow, attend: Attention, inputs: Inputs) -> list[str]:
    """Returns the errors of the last head against float64. A table's gradient sums over the whole batch."""

    def last(tensor: Tensor) -> Tensor:
        return tensor[:, -1:] if tensor.dim() == 4 else tensor[-1:]

    def unfused(dtype: torch.dtype) -> list[Tensor]:
        dout, *leaves = (last(t).to(torch.promote_types(t.dtype, dtype)) for t in (inputs.dout, *inputs.qkv))
        return output_and_grads(functools.partial(_unfused, row), Inputs(leaves, dout, None), trains)

    trains = "train" in row.call.passes
    got = [last(tensor) for tensor in output_and_grads(attend, inputs, trains)]
    return reference.compare(got, unfused(torch.float64), unfused(row.call.dtype), ("dq", "dk", "dv", "dtable"))


def measure_flex(row: FlexRow, device: torch.device, rounds: int) -> list[Result]:
    torch.compiler.reset()
    torch.manual_seed(0)
    results = [Result(row.name, timed, row.call.group, baseline=row.baseline) for timed in row.call.passes]
    with SWITCHES[STOCK]():
        return time_passes(results, flex_calls(row, device), functools.partial(_faults, row), device, rounds)


def measure_flex_host(row: FlexHostRow, device: torch.device) -> Result:
    """Times both chains in this process, since both are ours."""
    torch.manual_seed(0)
    (timed,), attend = row.host.call.passes, bind(flex_attention, row.flex, device)
    result = Result(row.name, timed, baseline=OUR_SDPA, section=HOST)
    chains = {OUR_SDPA: Chain(row.host, device)}
    if found := _faults(row.flex, attend, flex_inputs(row.flex, device)):
        result.mark_wrong(OURS, found)
    else:
        chains[OURS] = Chain(row.host, device, attend)
    with SWITCHES[OURS]():
        _warm_up, *rounds = (
            {n: chain.seconds(timed) for n, chain in chains.items()} for _ in range(1 + row.host.rounds)
        )
    result.seconds = paired_medians({name: [times[name] for times in rounds] for name in chains})
    return result


def measure_block_mask(row: BlockMaskRow, device: torch.device, rounds: int) -> Result:
    """Ours is timed only if all its lists equal PyTorch's."""
    arguments = row.mask_mod(device), None, None, row.tokens, row.tokens, device
    builders = {STOCK: flex_module().create_block_mask, OURS: create_block_mask}
    calls = {name: functools.partial(build, *arguments) for name, build in builders.items()}
    result = Result(row.name, "build", section=BLOCK_MASKS)
    stock, ours = (vars(call()) for call in calls.values())
    if found := [
        f"{name} differs" for name, its in stock.items() if torch.is_tensor(its) and not its.equal(ours[name])
    ]:
        result.mark_wrong(OURS, found)
        del calls[OURS]
    result.seconds = median_seconds(calls, wall_seconds, device, rounds)
    return result
