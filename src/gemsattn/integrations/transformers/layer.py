"""The attention function: it runs in every layer, and only passes on what the mask function has prepared."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ...api.attention import attention
from .lazy_mask import LazyMask
from .packing import attend_packed

# Models pass many keywords that are not meant for attention. These are, and we do not have them.
_UNSUPPORTED = {
    "sinks": "sinks that differ between queries",
    "indices": "a sparse choice of keys",
    "block_indices": "a sparse choice of key blocks",
    "block_table": "transformers' paged cache",
}


def attend_in_layer(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes `(B, H, L, D)` with the key heads as they are. Returns `(B, L, H, D)`, and None for the weights."""
    _check_keywords(keywords)
    is_packed = keywords.get("cu_seq_lens_q") is not None or keywords.get("cu_seq_lens_k") is not None

    arguments: dict[str, Any] = {"scale": scaling}
    bias = position_bias
    if attention_mask is None:
        arguments.update(_band_of_layer(module, keywords))
    elif isinstance(attention_mask, LazyMask) and attention_mask.fits(query.shape[2], key.shape[2]):
        # The boundaries of a packed batch need the segment ids for themselves.
        arguments.update(attention_mask.arguments(beside_bias=bias is not None and not is_packed))
    else:
        dense = _dense(attention_mask)
        if dense.dtype == torch.bool:
            arguments["mask"] = dense
        else:
            bias = dense if bias is None else bias + dense

    if bias is not None:
        arguments["bias"] = bias if bias.dtype == query.dtype else bias.float()
    if softcap is not None:
        arguments["softcap"] = softcap
    if s_aux is not None:
        arguments["sinks"] = s_aux
    if dropout:
        arguments["dropout_p"] = dropout
    if keywords.get("deterministic"):
        arguments["deterministic"] = True

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = attend_packed(q, k, v, arguments, keywords) if is_packed else attention(q, k, v, **arguments)
    return out.contiguous(), None  # models view it


def _check_keywords(keywords: dict[str, Any]) -> None:
    for name, meaning in _UNSUPPORTED.items():
        if keywords.get(name) is not None:
            raise NotImplementedError(f'gemsattn does not support `{name}`, {meaning}: use attn_implementation="eager"')
    if keywords.get("output_attentions"):
        warnings.warn(
            'gemsattn has no weights for output_attentions=True: use attn_implementation="eager"', stacklevel=3
        )


def _band_of_layer(module: torch.nn.Module, keywords: dict[str, Any]) -> dict[str, Any]:
    """What a layer says of itself counts only where the model has made no mask."""
    is_causal, width = keywords.get("is_causal"), keywords.get("sliding_window")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    band: dict[str, Any] = {"causal": True} if is_causal else {}
    if width is not None:
        left, right = width if isinstance(width, tuple | list) else (width - 1, width - 1)
        band["window"] = left, 0 if is_causal else right
    return band


def _dense(mask: object) -> Tensor:
    if isinstance(mask, LazyMask):
        return mask.tensor()
    if isinstance(mask, Tensor) and (mask.dtype == torch.bool or mask.is_floating_point()):
        return mask
    kind = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
    raise TypeError(f"a ready-made attention_mask must be a bool or floating-point tensor, not {kind}")
