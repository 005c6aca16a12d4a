"""The hook on `aten::scaled_dot_product_attention`.

It takes plain eager calls, those that PyTorch would send to its math path included. Every other call decomposes as
PyTorch wishes and meets us again at a leaf, so a traced graph is the same with and without gemsattn.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..api.sdpa import translate
from ..ops import internals
from ..ops.autograd import attend_eagerly
from ..ops.support import Objection
from ..runtime.device import describe
from . import fallback, state
from .counters import count

SDPA = torch.ops.aten.scaled_dot_product_attention.default


def _unseen_by_leaves(args: tuple[Any, ...], scale: float | None, enable_gqa: bool) -> list[Objection]:
    """Why a call that the router passed on fell back, if no leaf of ours was there to tell."""
    query, key, value = args[:3]
    if not internals.is_real_call(query, key, value):
        return []
    if query.is_nested or key.is_nested or value.is_nested:
        return [fallback.NESTED]
    call = translate(*args, scale, enable_gqa)  # type: ignore[call-arg]
    has_leaves = (query.is_cuda or describe(query.device) is not None) and query.numel() > 0 and value.numel() > 0
    if has_leaves and not internals.pytorch_chooses_math(*args, scale=scale, enable_gqa=enable_gqa):
        return []
    if not internals.fused_backends_allowed():
        return [fallback.MATH_ONLY]
    return fallback.decide(*call, state.current.strict)[1] or [fallback.MATH_UNDER_MODE]


def router_kernel(composite: Any) -> Callable[..., Tensor]:
    @internals.hide_from_dynamo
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
        enabled, strict = state.current
        args = (query, key, value, attn_mask, dropout_p, is_causal)
        if enabled and not unknown and internals.is_plain_dispatch(keyset) and internals.fused_backends_allowed():
            params, found = translate(*args, scale, enable_gqa)
            plan, found = fallback.decide(params, found, strict)
            if not found:
                out = attend_eagerly(params, plan=plan).out
                count()
                return out
        result: Tensor = composite.call_boxed(keyset, *args, scale=scale, enable_gqa=enable_gqa, **unknown)
        if enabled and (found := _unseen_by_leaves(args, scale, enable_gqa)):
            fallback.report(found, strict)
        return result

    return route
