"""Measuring single attention calls."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ...api.sdpa import translate
from ...core import reference
from ...core.dropout import seeded
from ...patch.counters import stats
from .implementations import IMPLEMENTATIONS, Attention, mask_function
from .rows import CallRow, Pass
from .timing import FLEX, NON_STRICT, OURS, STOCK, Call, Result, gpu_seconds, median_seconds


class Inputs(NamedTuple):
    qkv: list[Tensor]
    dout: Tensor
    mask: Tensor | None


class BoundCall(NamedTuple):
    """Pairs an implementation's attention function with the inputs that it is timed on."""

    attend: Callable[..., Any]  # with a backward, it returns one tensor
    inputs: Inputs


def make_inputs(row: CallRow, device: torch.device) -> Inputs:
    def random(heads: int, length: int, dim: int) -> Tensor:
        order = (0, 2, 1, 3) if row.token_major else (0, 1, 2, 3)
        return torch.empty_permuted((row.batch, heads, length, dim), order, dtype=row.dtype, device=device).normal_()

    dim_v = row.dim_v or row.dim
    q = random(row.heads, row.len_q, row.dim)
    k, v = random(row.key_heads, row.len_k, row.dim), random(row.key_heads, row.len_k, dim_v)
    mask = None
    if visible := mask_function(row, device):
        batch, query, key = (torch.arange(size, device=device) for size in (row.batch, row.len_q, row.len_k))
        mask = visible(batch[:, None, None, None], batch.new_zeros(()), query[:, None], key)
        mask = mask.expand(row.batch, 1, 1 if row.key_mask else row.len_q, row.len_k).contiguous()
    elif row.bias:
        mask = torch.randn(1, row.heads, row.len_q, row.len_k, dtype=row.dtype, device=device)
    return Inputs([q, k, v], random(row.heads, row.len_q, dim_v), mask)


def timed_call(attend: Attention, inputs: Inputs, timed: Pass) -> Call:
    """Returns a function without arguments that runs the pass. For a backward, the forward runs here, untimed."""
    if timed == "forward":
        return functools.partial(attend, *inputs.qkv)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs.qkv]
    if timed == "train":
        return lambda: torch.autograd.grad(attend(*leaves), leaves, inputs.dout)
    return functools.partial(torch.autograd.grad, attend(*leaves), leaves, inputs.dout, retain_graph=True)


def output_and_grads(attend: Attention, inputs: Inputs, with_gradients: bool) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_(with_gradients) for tensor in inputs.qkv]
    out = attend(*leaves)
    return [out, *(torch.autograd.grad(out, leaves, inputs.dout) if with_gradients else ())]


def last_key_head(tensor: Tensor, row: CallRow) -> Tensor:
    """Returns the last key head of a tensor, or the query heads that share it."""
    return tensor[:, -(row.heads // row.key_heads if tensor.shape[1] == row.heads else 1) :]


def faults(attend: Attention, row: CallRow, inputs: Inputs, with_gradients: bool) -> list[str]:
    """Runs the whole call, and returns its errors against the float64 reference.

    Only the last key head of the last sequence is compared, because the reference for more would not fit in memory.
    """
    group = row.heads // row.key_heads
    torch.manual_seed(0)
    got = output_and_grads(attend, inputs, with_gradients)

    def last(tensor: Tensor) -> Tensor:
        return last_key_head(tensor[-1:], row)

    q, k, v = map(last, inputs.qkv)
    mask = None if inputs.mask is None else last(inputs.mask)
    torch.manual_seed(0)
    params = seeded(translate(q, k, v, mask, row.dropout, row.causal, None, True).params)
    flat_heads = torch.arange(row.batch * row.heads, device=q.device)[-group:]
    keep = None if params.dropout is None else reference.kept(params, params.dropout, flat_heads)
    return reference.faults([last(t) for t in got], params, last(inputs.dout) if with_gradients else None, keep)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].removeprefix("gemsattn is strict, and this call ") or repr(error)


def time_passes(
    results: list[Result],
    bound_calls: Mapping[str, BoundCall],
    find_faults: Callable[[Attention, Inputs], list[str]],
    device: torch.device,
    rounds: int,
) -> list[Result]:
    """Fills in the result of each pass. Ours is timed only if it is right."""
    found = find_faults(*bound_calls[OURS])
    for result in results:
        calls: dict[str, Call] = {}
        for name, bound in bound_calls.items():
            if name == OURS and found:
                result.mark_wrong(name, found)
                continue
            try:
                call = timed_call(*bound, cast(Pass, result.timed))
                call()
                calls[name] = call
            except NotImplementedError as error:  # PyTorch has no kernel for the CPU
                result.notes[name] = first_line(error).partition(". ")[0]
            except Exception as error:  # Inductor may fail in any way, as on a kernel that exceeds shared memory
                if name != FLEX:
                    raise
                result.notes[name] = f"its {result.timed} pass fails: {first_line(error)}"
        result.seconds = median_seconds(calls, gpu_seconds, device, rounds)
    return results


def measure_call(row: CallRow, libraries: Sequence[str], device: torch.device, rounds: int) -> list[Result]:
    if row.compiled or "flex" in libraries:
        torch.compiler.reset()  # or the rows together would exceed the limit on recompilations
    torch.manual_seed(0)
    inputs = make_inputs(row, device)
    results = [Result(row.name, timed, row.group, row.flops(timed)) for timed in row.passes]
    calls: list[dict[str, Call]] = [{} for _ in row.passes]
    for name in (STOCK, OURS, *(library for library in libraries if library in IMPLEMENTATIONS)):
        try:
            implementation = IMPLEMENTATIONS[name](row, inputs.mask)
            if implementation is None:
                continue
            if name == OURS and (found := faults(implementation.attend, row, inputs, len(row.passes) > 1)):
                for result in results:
                    result.mark_wrong(name, found)
                continue
            for timed, result, pass_calls in zip(row.passes, results, calls, strict=True):
                if timed == "forward" or implementation.has_backward:
                    call, fallbacks = timed_call(implementation.attend, inputs, timed), stats().fallbacks
                    call()
                    if name == NON_STRICT:
                        result.handed_back = stats().fallbacks > fallbacks
                        if result.wrong and not result.handed_back:  # these are the kernels that failed the check
                            result.notes[name] = result.notes[OURS]
                            continue
                    pass_calls[name] = call
        except Exception as error:  # another library may fail in any way; we may only refuse
            if name in (OURS, NON_STRICT) and not isinstance(error, NotImplementedError):
                raise
            for result, pass_calls in zip(results, calls, strict=True):
                if name not in pass_calls:
                    result.notes[name] = first_line(error)
    for result, pass_calls in zip(results, calls, strict=True):
        result.seconds = median_seconds(pass_calls, gpu_seconds, device, rounds)
    return results
