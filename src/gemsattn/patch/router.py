"""The hook on `aten::scaled_dot_product_attention`.

It takes plain eager calls, those that PyTorch would send to its math path included, and in a checkpoint those alone.
Every other call decomposes as PyTorch wishes and meets us again at a leaf, so a traced graph is the same with and
without gemsattn. Only CUDA and ROCm have leaves: on other devices the router takes all of a checkpoint's calls, and
what it passes on stays with PyTorch.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..api.sdpa import translate
from ..core import torch_compat
from ..ops.autograd import attend_as_op, attend_eagerly
from ..ops.support import Objection
from ..runtime.device import interpreting
from ..runtime.replay import repeat
from . import fallback
from .counters import count
from .recomputation import state_for

SDPA = torch.ops.aten.scaled_dot_product_attention.default


def _is_nested(args: tuple[Any, ...]) -> bool:
    return any(tensor is not None and tensor.is_nested for tensor in args[:4])


def _has_leaves(query: Tensor) -> bool:
    return query.is_cuda or (query.is_cpu and interpreting())


def _goes_to_a_leaf(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> bool:
    """PyTorch is asked only where there are leaves: elsewhere it may have no kernel for the question."""
    return _has_leaves(args[0]) and not torch_compat.pytorch_chooses_math(*args, scale=scale, enable_gqa=enable_gqa)


def _is_checkpointed_past_leaves(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> bool:
    """No leaf would see such a call. The answer is the same in both passes, even if one of them runs under a mode."""
    return (
        torch_compat.has_saved_tensor_hooks()
        and not torch_compat.is_transformed()
        and torch_compat.is_real_call(*args[:4])
        and not _is_nested(args)
        and not _goes_to_a_leaf(args, scale, enable_gqa)
    )


def _math(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> Tensor:
    query, key, value, mask, *flags = args
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    return torch._scaled_dot_product_attention_math(
        query, key, value, mask, *flags, scale=scale, enable_gqa=enable_gqa
    )[0]


def _unseen_by_leaves(
    args: tuple[Any, ...], scale: float | None, enable_gqa: bool, unknown: Iterable[str], strict: bool
) -> list[Objection]:
    """Why a call that the router passed on fell back, if no leaf of ours was there to tell."""
    query, _, value = args[:3]
    if not torch_compat.is_real_call(*args[:4]):
        return []
    if _is_nested(args):
        return [fallback.NESTED]
    if query.numel() > 0 and value.numel() > 0 and _goes_to_a_leaf(args, scale, enable_gqa):
        return []
    if not torch_compat.fused_backends_allowed():
        return [fallback.MATH_ONLY]
    call = translate(*args, scale, enable_gqa)  # type: ignore[call-arg]
    if found := fallback.decide(call.params, call.objections, strict)[1]:
        return found
    if _has_leaves(query):
        return [fallback.MATH_UNDER_MODE]
    return [Objection(name, f"{name} is not supported") for name in unknown] or [fallback.MODE_WITHOUT_LEAVES]


def _attend_if_ours(*args: Any) -> Tensor | None:
    *sdpa_args, strict = args
    call = translate(*sdpa_args)
    plan, found = fallback.decide(call.params, call.objections, strict)
    return None if found else call.shaped(attend_eagerly(call.params, plan=plan).out)


def router_kernel(composite: Any) -> Callable[..., Tensor]:
    @torch_compat.hide_from_dynamo
    def route(
        keyset: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
        **unknown: Any,
    ) -> Tensor:
        enabled, strict = state_for(query, dropout_p)
        args = (query, key, value, attn_mask, dropout_p, is_causal)
        if enabled and not unknown and torch_compat.fused_backends_allowed():
            if torch_compat.is_plain_dispatch(keyset):
                if (out := repeat(_attend_if_ours, *args, scale, enable_gqa, strict)) is not None:
                    count()
                    return out
            elif _is_checkpointed_past_leaves(args, scale, enable_gqa):
                call = translate(*args, scale, enable_gqa)
                if not fallback.decide(call.params, call.objections, strict)[1]:
                    count()  # first: a checkpoint ends its recomputation by an exception
                    return call.shaped(attend_as_op(call.params).out)
            elif dropout_p and torch_compat.in_vmap_of_grad() and _has_leaves(query):
                out = _math(args, scale, enable_gqa)
                fallback.report([fallback.PER_SAMPLE_DROPOUT], strict)
                return out
        result: Tensor = composite.call_boxed(keyset, *args, scale=scale, enable_gqa=enable_gqa, **unknown)
        if enabled and (found := _unseen_by_leaves(args, scale, enable_gqa, unknown, strict)):
            fallback.report(found, strict)
        return result

    return route
