"""The implementations that are timed. Each turns a row into a function of q, k and v, or `None` if it cannot run it."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...patch.switch import Scope, disable, enable
from .rows import CallRow, unpadded_lengths
from .timing import FLASHINFER, FLASHMLA, NON_STRICT, OURS, STOCK

Attention = Callable[..., Tensor]  # of q, k, v and whatever else gets a gradient
OTHER_LIBRARIES = ("flex", "fa3", "fa4", FLASHINFER, FLASHMLA)
SWITCHES: dict[str, Callable[[], Scope]] = {STOCK: disable, OURS: functools.partial(enable, strict=True)}


class Implementation(NamedTuple):
    attend: Attention
    has_backward: bool = True


def mask_function(row: CallRow, device: torch.device) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None:
    """Returns the row's pattern as FlexAttention's `mask_mod`."""
    if (pattern := row.pattern) is None:
        return None
    used, length, first = unpadded_lengths(row.batch, row.len_k, device), row.len_k, row.len_k - row.len_q
    return lambda batch, _head, query, key: pattern(query + first if first else query, key, used[batch], length)


def _plain_sdpa(*args: Any, **kwargs: Any) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)


def _sdpa(switch: Callable[[], Scope], row: CallRow, mask: Tensor | None) -> Implementation:
    sdpa: Callable[..., Tensor] = _plain_sdpa
    if row.compiled and mask is not None:
        sdpa = torch.compile(sdpa, fullgraph=True, dynamic=False, backend="inductor" if mask.is_cuda else "aot_eager")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with switch():
            return sdpa(q, k, v, mask, row.dropout, row.causal, enable_gqa=row.heads != row.key_heads)

    return Implementation(attend)


def _flex(row: CallRow, mask: Tensor | None) -> Implementation | None:
    """Returns FlexAttention for a row with a mask or a bias. The block mask is built beforehand and not timed."""
    if mask is None or row.compiled:
        return None
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    options: dict[str, Any] = {"enable_gqa": row.heads != row.key_heads}
    if mask_mod := mask_function(row, mask.device):
        options["block_mask"] = create_block_mask(mask_mod, row.batch, None, row.len_q, row.len_k, mask.device)
    else:
        options["score_mod"] = lambda score, _batch, head, query, key: score + mask[0, head, query, key]
    flex: Callable[..., Any] = torch.compile(flex_attention, dynamic=False, disable=not mask.is_cuda)
    return Implementation(functools.partial(flex, **options), has_backward=mask.is_cuda)


def _flash(modules: dict[str, bool], row: CallRow, mask: Tensor | None) -> Implementation | None:
    """Returns FlashAttention from the first of `modules` that imports. Each value says whether it has a backward."""
    if mask is not None or row.dropout or row.dtype == torch.float32 or row.dim > 256:
        return None
    if row.causal and row.len_q != row.len_k:  # their diagonal ends bottom right, and SDPA's starts top left
        return None
    for name, has_backward in modules.items():
        try:
            function = importlib.import_module(name).flash_attn_func
        except ImportError:
            continue
        return Implementation(functools.partial(_token_major, function, row.causal), has_backward)
    return None


def _token_major(function: Callable[..., Any], causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal=causal)
    return (out[0] if isinstance(out, tuple) else out).transpose(1, 2)


IMPLEMENTATIONS: dict[str, Callable[[CallRow, Tensor | None], Implementation | None]] = {
    **{name: functools.partial(_sdpa, switch) for name, switch in SWITCHES.items()},
    NON_STRICT: functools.partial(_sdpa, enable),
    "flex": _flex,
    "fa3": functools.partial(_flash, {"flash_attn_interface": True, "fa3_fwd_interface": False}),
    "fa4": functools.partial(_flash, {"flash_attn.cute": True}),
}
