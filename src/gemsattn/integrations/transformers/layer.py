"""The attention function: it runs in every layer, and only passes on what the mask function has prepared."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ...api.attention import attention
from ...core import invariance
from .alignment import SHIFTED_DOCUMENTS, refuse_where
from .documents import Prompt, find_documents
from .families import config_of, family_of, is_built_in, may_be_cross_attention, reads_text
from .lazy_mask import LazyMask
from .model_call import packed_batch_in_use
from .packing import attend_packed
from .paged_cache import CACHED_KEYS
from .windows import WINDOWS

# Models pass many keywords that are not meant for attention. These are, and we do not have them.
_UNSUPPORTED = {
    "sinks": "sinks that differ between queries",
    "indices": "a sparse choice of keys",
    "block_indices": "a sparse choice of key blocks",
}
# Continuous batching passes these, and its cache must have translated them.
_PAGED = ("block_table", "read_index")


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
    _check_keywords(module, keywords)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    arguments = _scoring(scaling, softcap, s_aux, dropout, keywords)
    if CACHED_KEYS in keywords:
        _check_unmasked(module, attention_mask, position_bias, "continuous batching")
        return keywords[CACHED_KEYS].attend(q, k, v, arguments).contiguous(), None
    if WINDOWS in keywords:
        _check_unmasked(module, attention_mask, position_bias, "packed windows")
        arguments.update(_band_of_layer(module, keywords))
        return attend_packed(q, k, v, arguments, keywords[WINDOWS]).contiguous(), None

    len_q, len_k = query.shape[2], key.shape[2]
    has_boundaries = keywords.get("cu_seq_lens_q") is not None or keywords.get("cu_seq_lens_k") is not None
    is_packed = has_boundaries and reads_text(module)
    position_ids = None if has_boundaries else keywords.get("position_ids")

    bias, boundaries = position_bias, keywords if is_packed else None
    if attention_mask is None:
        arguments.update(_band_of_layer(module, keywords))
        if position_ids is not None and 1 < len_q == len_k and _counts_own_tokens(module):
            documents = find_documents(position_ids, Prompt(len_q), query.shape[0], query.device)
            if documents is not None:
                arguments["q_segment_ids"] = arguments["kv_segment_ids"] = documents
                if invariance.is_on:
                    refuse_where(documents != 0, SHIFTED_DOCUMENTS)
    elif isinstance(attention_mask, LazyMask) and attention_mask.fits(len_q, len_k):
        is_prompt = attention_mask.prompt is not None and attention_mask.shape[2:] == (len_q, len_k)
        if position_ids is not None and is_prompt and _counts_own_tokens(module):
            attention_mask = attention_mask.separated_at(position_ids)
        if attention_mask.is_invariant and bias is None and not is_packed:
            masking, boundaries = attention_mask.aligned()
        else:  # the boundaries of a packed batch need the segment ids for themselves
            masking = attention_mask.arguments(beside_bias=bias is not None and not is_packed)
        arguments.update(masking)
    else:
        dense = _dense(attention_mask)
        if dense.dtype == torch.bool:
            arguments["mask"] = dense
        else:
            bias = dense if bias is None else bias + dense

    if bias is not None:
        arguments["bias"] = bias if bias.dtype == query.dtype else bias.float()

    if is_packed:
        _check_keys_are_queries(module, len_q, len_k)
    has_keywords = is_packed or (attention_mask is None and "q_segment_ids" in arguments)
    _report_to_batch(module, attention_mask, has_keywords, len_q, len_k)

    out = attention(q, k, v, **arguments) if boundaries is None else attend_packed(q, k, v, arguments, boundaries)
    return out.contiguous(), None  # models view it


def _scoring(
    scaling: float | None, softcap: float | None, s_aux: Tensor | None, dropout: float, keywords: dict[str, Any]
) -> dict[str, Any]:
    """Returns the arguments of `attention` that are the same for any layout of the tokens."""
    arguments: dict[str, Any] = {"scale": scaling}
    if softcap is not None:
        arguments["softcap"] = softcap
    if s_aux is not None:
        arguments["sinks"] = s_aux
    if dropout:
        arguments["dropout_p"] = dropout
    if keywords.get("deterministic"):
        arguments["deterministic"] = True
    return arguments


def _counts_own_tokens(module: torch.nn.Module) -> bool:
    """Says whether the position ids among the keywords are those of both this layer's queries and its keys."""
    return reads_text(module) and not may_be_cross_attention(module)


def _report_to_batch(module: torch.nn.Module, mask: object, has_keywords: bool, len_q: int, len_k: int) -> None:
    """Notes that this layer separates the caller's documents, or refuses them if the model has bypassed our mask."""
    batch = packed_batch_in_use()
    if batch is None or not batch.length == len_q == len_k:
        return
    if has_keywords and not batch.is_separated:  # usually set: a compiled checkpoint allows no side effects
        batch.is_separated = True
    is_separated = has_keywords or isinstance(mask, LazyMask) or batch.has_tensor_mask
    if not is_separated and is_built_in(config_of(module)) and _counts_own_tokens(module):
        batch.refuse("some of its layers get no mask, or one of its own making")


def _check_keys_are_queries(module: torch.nn.Module, len_q: int, len_k: int) -> None:
    """Refuses boundaries where one of transformers' own layers has other keys than the tokens that they count."""
    if len_q != len_k and is_built_in(config_of(module)):
        raise NotImplementedError(
            f"gemsattn cannot part the documents of {family_of(module)} by cu_seq_lens_q and cu_seq_lens_k: a layer "
            f"has {len_q} queries and {len_k} keys, as on a cache, in cross-attention or under logits_to_keep. "
            "Give each document a row of its own, with an attention_mask"
        )


def _check_unmasked(module: torch.nn.Module, mask: object, bias: Tensor | None, layout: str) -> None:
    if mask is not None or bias is not None:
        name = "attention_mask" if bias is None else "position_bias"
        raise NotImplementedError(f"gemsattn cannot combine {layout} with the `{name}` of {family_of(module)}'s layers")


def _check_keywords(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    for name, meaning in _UNSUPPORTED.items():
        if keywords.get(name) is not None:
            raise NotImplementedError(
                f"gemsattn does not support `{name}`, {meaning}, which {family_of(module)} passes: "
                'use attn_implementation="eager"'
            )
    for name in _PAGED:
        if keywords.get(name) is not None and CACHED_KEYS not in keywords:
            raise NotImplementedError(
                f"gemsattn cannot run continuous batching on {family_of(module)}: a layer passes `{name}`, but has "
                "not stored its keys in the paged cache. Use generate()"
            )
    if keywords.get("output_attentions"):
        warnings.warn(
            'gemsattn has no weights for output_attentions=True: use attn_implementation="eager"', stacklevel=3
        )


def _band_of_layer(module: torch.nn.Module, keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns the causality and the window that the layer declares. They count only where the model made no mask."""
    is_causal, width = keywords.get("is_causal"), keywords.get("sliding_window")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", False)
    band: dict[str, Any] = {"causal": True} if is_causal else {}
    # transformers' own layers pass a window for FlashAttention. Without a mask, eager attention and SDPA have none.
    if width is not None and not is_built_in(config_of(module)):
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
